//! Debian's pgBackRest. The fixtures cover the features of newer versions: raw bundles and block
//! maps.

use super::ArchivingServer;
use super::answers::assert_sound;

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

#[test]
#[ignore = "needs PostgreSQL and scripts/install-backup-tools"]
fn every_kind_of_backup_agrees_with_its_restore() {
    if !testkit::is_selected(MAJOR) {
        return;
    }
    let mut pgbackrest = String::new();
    let source = ArchivingServer::start(MAJOR, |source| {
        pgbackrest = configure(source);
        source.cluster.set("archive_command", &format!("{pgbackrest} archive-push %p"));
    });
    for options in [
        "--type=full --compress-type=none --archive-copy",
        "--type=incr --compress-type=none",
        "--type=full --compress-type=lz4 --repo1-bundle",
        "--type=diff --compress-type=lz4 --repo1-bundle",
        "--type=full --compress-type=bz2 --compress-level=1",
    ] {
        source.while_writing(|| source.sh(&format!("{pgbackrest} backup {options}")));
        let label = source.sh("readlink repository/backup/shop/latest");
        let restore = format!(
            "{pgbackrest} restore --pg1-path=$PWD/restored/data --tablespace-map-all=$PWD/restored/spaces --set={label}"
        );
        let restored = source.home.join("restored/data");
        let get = format!("{pgbackrest} --pg1-path={} archive-get %f %p", restored.display());
        let answers = source.answers_after(source.shell(&restore), &get);
        assert_sound(&answers, |command| _ = command.arg(source.home.join("repository")));
    }
}
