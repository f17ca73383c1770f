//! barman-cloud, and a Barman server that keeps its backups in the cloud.
//!
//! The tests of the S3 and Azure servers call these, because such a server is slow to start.

use std::process::Command;

use testkit::process;

use super::answers::assert_sound;
use super::barman::{self, MAJOR};
use super::seaweed::Seaweed;
use super::{ArchivingServer, tools, verify};

/// Backs a new server up with barman-cloud, and compares the backup at `url` with its restore.
///
/// `place` is Barman's way to name that URL, `connect` sets the endpoint and the keys, and
/// `compressions` are the options for the backup and for the WAL.
pub fn agrees_with_its_restore(
    url: &str,
    place: &str,
    connect: impl Fn(&mut Command) -> &mut Command,
    compressions: [&str; 2],
) {
    let bin = tools("barman");
    let cloud = |program: &str| format!("{}/barman-cloud-{program} {place} shop", bin.display());
    let source = ArchivingServer::start(MAJOR, |source| source.archive_to("wal"));
    let shell = |script: &str| {
        let mut shell = source.shell(script);
        connect(&mut shell);
        shell
    };
    // The size limit makes the data directory continue in a second archive.
    let options = "--immediate-checkpoint --max-archive-size 9MB";
    let backup = format!("{} {} {options}", cloud("backup"), compressions[0]);
    source.while_writing(|| process::run(&mut shell(&backup)));
    source.switch_wal();
    let last = source.sh("sed -n 's/STOP WAL.*file \\(.*\\))/\\1/p' wal/*.backup");
    let upload = |files: &str| {
        let each = format!("{} wal/$file {}", cloud("wal-archive"), compressions[1]);
        process::run(&mut shell(&format!("for file in {files}; do {each}; done")));
    };
    let earlier = source.sh(&format!("ls wal | grep -B1 -x {last} | head -1"));
    upload(&earlier);
    verify(|it| _ = connect(it).arg(url)).assert_not_verified("waits for the WAL file");
    upload(&last);

    let restore = format!(
        "{} latest $PWD/restored/data --tablespace fast:$PWD/restored/fast
         for file in {earlier} {last}; do {} $file $PWD/restored/$file; done",
        cloud("restore"),
        cloud("wal-restore"),
    );
    let answers = source.answers_after(shell(&restore), "cp ../%f %p");
    assert_sound(&answers, |command| _ = connect(command).arg(url));
}

pub fn in_s3(s3: &Seaweed) {
    const URL: &str = "s3://backups/cloud";
    let place = format!("--endpoint-url {} {URL}", s3.endpoint());
    agrees_with_its_restore(URL, &place, |it| s3.configure(it), ["--gzip", "--snappy"]);
}

pub fn incremental_backups_in_s3(s3: &Seaweed) {
    const URL: &str = "s3://backups/server";
    let source = ArchivingServer::start(MAJOR, |source| {
        source.archive_to("repository/shop/incoming");
        source.cluster.set("summarize_wal", "on");
    });
    let settings = format!(
        "backup_method = postgres\ncompression = xz\ncompression_level = 1\n\
         basebackups_directory = {URL}\nwals_directory = {URL}\ncloud_staging_directory = {}/staging",
        source.home.display()
    );
    let barman = barman::configure(&source, "repository", &settings);
    let shell = |script: &str| {
        let mut shell = source.shell(script);
        s3.configure(&mut shell);
        shell
    };
    process::run(&mut shell(&format!("{barman} switch-wal --force --archive shop")));
    for options in ["", "--incremental latest"] {
        let backup = format!("{barman} backup --wait {options} shop");
        source.while_writing(|| process::run(&mut shell(&backup)));
    }
    // Barman's restore leaves WAL in the cloud, for the server to fetch.
    let restore = format!(
        "{}; mkdir -p restored/data/barman_wal
         for file in $(sed -nE 's/^(begin|end)_wal=//p' repository/shop/meta/*.info | sort -u); do
             {barman} cloud-wal-restore shop $file $PWD/restored/data/barman_wal/$file
         done",
        barman::restore(&barman, "latest")
    );
    let answers = barman::answers_after(&source, shell(&restore));
    let server = source.home.join("repository");
    assert_sound(&answers, |it| _ = s3.configure(it).arg(URL));
    assert_sound(&answers, |it| {
        s3.configure(it).arg(&server).args(["--base-dir", URL, "--wal-dir", URL]);
    });
    let checks = verify(|it| _ = s3.configure(it).arg(URL)).json()["checks"].take();
    assert_eq!(checks["manifest"]["result"], "passed", "{checks}");
    verify(|it| _ = s3.configure(it).arg(&server)).assert_could_not_run("--base-dir");
}
