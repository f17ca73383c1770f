//! Barman's methods of backup, on disk.

use std::process::Command;
use std::{env, fs};

use serde_json::{Map, Value};

use super::answers::assert_sound;
use super::{ArchivingServer, tools};

pub const MAJOR: u32 = 18;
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
    let (home, bin) = (source.home.display(), source.program(""));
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

/// Returns the command line that restores a backup to `restored/data`, with a copy of its WAL.
pub fn restore(barman: &str, label: &str) -> String {
    format!(
        "{barman} restore --no-get-wal --staging-location local --staging-path $PWD/restored \
         --tablespace fast:$PWD/restored/fast --target-immediate shop {label} $PWD/restored/data"
    )
}

pub fn answers_after(source: &ArchivingServer, restore: Command) -> Value {
    source.answers_after(restore, "cp barman_wal/%f %p")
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
        source.archive_to("repository/shop/incoming");
        source.cluster.set("summarize_wal", "on");
    });
    source.sh(&format!("{} switch-wal --force --archive shop", barman(&source, METHODS[0].1)));
    let mut all = Map::new();
    for (name, method, options) in METHODS {
        let barman = barman(&source, method);
        source.while_writing(|| source.sh(&format!("{barman} backup --wait {options} shop")));
        let label = source.sh("ls repository/shop/base | tail -1");
        let answers = answers_after(&source, source.shell(&restore(&barman, &label)));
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
