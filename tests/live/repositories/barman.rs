//! Barman on disk, and barman-cloud in S3.

use std::process::Command;
use std::{env, fs};

use serde_json::Map;

use super::answers::assert_sound;
use super::seaweed::Seaweed;
use super::{ArchivingServer, tools};

const MAJOR: u32 = 18;
/// The name, the settings and the options of each backup. The fixture has the first three.
const METHODS: [(&str, &str, &str); 4] = [
    ("rsync", "backup_method = local-rsync\nbackup_options = concurrent_backup", ""),
    ("full", "backup_method = postgres", ""),
    ("incremental", "backup_method = postgres", "--incremental latest"),
    ("compressed", "backup_method = postgres\nbackup_compression = zstd", ""),
];

/// Writes Barman's settings, and returns the start of a command line. `repository` is the name of its
/// folder.
pub fn configure(source: &ArchivingServer, repository: &str, method: &str) -> String {
    let (home, bin) = (
        source.home.display(),
        source.cluster.sql("SELECT setting FROM pg_config WHERE name = 'BINDIR'"),
    );
    let connection = format!("host={home} user=postgres dbname=postgres");
    let settings = format!(
        "[barman]\nbarman_home = {home}/{repository}\nbarman_user = {}\nlog_file = {home}/barman.log\n\
         [shop]\nconninfo = {connection}\nstreaming_conninfo = {connection}\npath_prefix = {bin}\n\
         archiver = on\nimmediate_checkpoint = true\n{method}\n",
        source.sh("id -un")
    );
    fs::write(source.home.join("barman.conf"), settings).unwrap();
    format!("{} -c {home}/barman.conf", tools("barman").join("barman").display())
}

fn barman(source: &ArchivingServer, method: &str) -> String {
    configure(source, "repository", &format!("compression = gzip\n{method}"))
}

#[test]
#[ignore = "needs PostgreSQL and scripts/install-backup-tools"]
fn every_method_agrees_with_its_restore() {
    if !testkit::is_selected(MAJOR) {
        return;
    }
    let source = ArchivingServer::start(MAJOR, |source| {
        source.sh("mkdir -p repository/shop/incoming");
        let incoming = source.home.join("repository/shop/incoming");
        source.cluster.set(
            "archive_command",
            &format!("cp %p {0}/%f.tmp && mv {0}/%f.tmp {0}/%f", incoming.display()),
        );
        source.cluster.set("summarize_wal", "on");
    });
    source.sh(&format!("{} switch-wal --force --archive shop", barman(&source, METHODS[0].1)));
    let mut all = Map::new();
    for (name, method, options) in METHODS {
        let barman = barman(&source, method);
        source.while_writing(|| source.sh(&format!("{barman} backup --wait {options} shop")));
        let label = source.sh("ls repository/shop/base | tail -1");
        let restore = format!(
            "{barman} restore --no-get-wal --staging-location local --staging-path $PWD/restored \
             --tablespace fast:$PWD/restored/fast --target-immediate shop {label} $PWD/restored/data"
        );
        let answers = source.answers_after(source.shell(&restore), "cp barman_wal/%f %p");
        assert_sound(&answers, |command| _ = command.arg(source.home.join("repository")));
        all.insert(label, answers);
        if name == "incremental" && env::var_os("PGSCAN_REMAKE_BARMAN").is_some() {
            fs::write(source.home.join("expected.json"), serde_json::to_vec_pretty(&all).unwrap())
                .unwrap();
            let mut tar = Command::new("tar");
            tar.args(["--owner=0", "--group=0", "--sort=name", "-I", "zstd -12 --long=26", "-cf"]);
            tar.arg(testkit::fixtures::path("repositories/barman.tar.zst"));
            testkit::process::run(
                tar.args(["expected.json", "repository"]).current_dir(&source.home),
            );
        }
    }
}

/// The test of the fixtures calls this, so that both share one S3 server, which is slow to start.
pub fn cloud_agrees_with_its_restore(s3: &Seaweed) {
    let (bin, endpoint) = (tools("barman"), s3.endpoint());
    let cloud = |program: &str| {
        format!(
            "{}/barman-cloud-{program} --endpoint-url {endpoint} s3://backups/cloud shop",
            bin.display()
        )
    };
    let source = ArchivingServer::start(MAJOR, |source| {
        source.sh("mkdir wal");
        source.cluster.set("archive_command", &format!("cp %p {}/wal/%f", source.home.display()));
    });
    let shell = |script: &str| {
        let mut shell = source.shell(script);
        s3.configure(&mut shell);
        shell
    };
    // The size limit makes the data directory continue in a second archive.
    let backup =
        format!("{} --gzip --immediate-checkpoint --max-archive-size 9MB", cloud("backup"));
    source.while_writing(|| testkit::process::run(&mut shell(&backup)));
    testkit::process::run(&mut shell(&format!(
        "for file in $(ls wal/* | grep -v backup | tail -2); do {} $file --gzip; done",
        cloud("wal-archive")
    )));
    let restore = format!(
        "{} latest $PWD/restored/data --tablespace fast:$PWD/restored/fast",
        cloud("restore")
    );
    let answers =
        source.answers_after(shell(&restore), &format!("cp {}/wal/%f %p", source.home.display()));
    assert_sound(&answers, |command| _ = s3.configure(command).arg("s3://backups/cloud"));
}
