//! Debian's pgBackRest. The fixtures cover the features of newer versions: raw bundles and block
//! maps.

use serde_json::Value;

use super::answers::assert_sound;
use super::{ArchivingServer, verify};

/// The newest PostgreSQL that Debian 12's pgBackRest 2.45 supports.
pub const MAJOR: u32 = 15;

/// Creates the stanza, and returns the start of a command line.
pub fn configure(source: &ArchivingServer) -> String {
    let home = source.home.display();
    let settings = format!(
        "[global]\nrepo1-path={home}/repository\nlock-path={home}/lock\nlog-level-file=off\n\
             spool-path={home}/spool\nstart-fast=y\ncompress-type=lz4\nrepo1-retention-full=99\n\
             [shop]\npg1-path={home}/data\npg1-socket-path={home}\npg1-user=postgres\n"
    );
    std::fs::write(source.home.join("pgbackrest.conf"), settings).unwrap();
    let pgbackrest = format!("pgbackrest --config={home}/pgbackrest.conf --stanza=shop");
    source.sh(&format!("{pgbackrest} stanza-create"));
    pgbackrest
}

fn start(prepare: &str) -> (ArchivingServer, String) {
    let mut pgbackrest = String::new();
    let source = ArchivingServer::start(MAJOR, |source| {
        source.sh(prepare);
        pgbackrest = configure(source);
        source.cluster.set("archive_command", &format!("{pgbackrest} archive-push %p"));
    });
    (source, pgbackrest)
}

/// Takes a backup while a client writes, restores it, and returns the restored server's answers.
fn back_up(source: &ArchivingServer, pgbackrest: &str, options: &str) -> Value {
    source.while_writing(|| source.sh(&format!("{pgbackrest} backup {options}")));
    let restored = source.home.join("restored/data");
    let pgbackrest = format!("{pgbackrest} --pg1-path={}", restored.display());
    let restore = format!("{pgbackrest} restore --tablespace-map-all=$PWD/restored/spaces");
    source.answers_after(source.shell(&restore), &format!("{pgbackrest} archive-get %f %p"))
}

#[test]
#[ignore = "needs PostgreSQL and scripts/install-backup-tools"]
fn every_kind_of_backup_agrees_with_its_restore() {
    if !testkit::is_selected(MAJOR) {
        return;
    }
    let (source, pgbackrest) = start("true");
    for options in [
        "--type=full --compress-type=none --archive-copy",
        "--type=incr --compress-type=none",
        "--type=full --compress-type=lz4 --repo1-bundle",
        "--type=diff --compress-type=lz4 --repo1-bundle",
        "--type=full --compress-type=bz2 --compress-level=1",
    ] {
        let answers = back_up(&source, &pgbackrest, options);
        assert_sound(&answers, |command| _ = command.arg(source.home.join("repository")));
    }
}

#[test]
#[ignore = "needs PostgreSQL and scripts/install-backup-tools"]
fn backups_and_archive_on_two_disks_agree_with_their_restore() {
    if !testkit::is_selected(MAJOR) {
        return;
    }
    let (source, pgbackrest) = start(
        "mkdir -p repository disk1/files disk2/wal
         ln -s ../disk1/files repository/backup; ln -s $PWD/disk2/wal repository/archive",
    );
    let answers = back_up(&source, &pgbackrest, "--type=full --repo1-bundle");
    let at = |path: &str| source.home.join(path);
    for path in ["repository", "repository/backup/shop", "repository/backup/shop/latest"] {
        assert_sound(&answers, |command| _ = command.arg(at(path)));
    }
    // From the first disk, nothing leads to the second.
    verify(|it| _ = it.arg(at("disk1/files"))).assert_not_verified("--wal-dir");
    assert_sound(&answers, |it| {
        _ = it.arg(at("disk1/files")).arg("--wal-dir").arg(at("disk2/wal"))
    });
    // The second disk is not mounted.
    source.sh("mv disk2/wal disk2/away; mkdir disk2/wal");
    verify(|it| _ = it.arg(at("repository"))).assert_not_verified("repository/archive/shop");
}
