//! Barman with its folders elsewhere, and with WAL that is still on its way.

use std::process::Stdio;
use std::thread;

use testkit::Cluster;
use testkit::runner::Run;

use super::answers::assert_sound;
use super::barman::{MAJOR, answers_after, configure, restore};
use super::{ArchivingServer, verify};

#[test]
#[ignore = "needs PostgreSQL and scripts/install-backup-tools"]
fn relocated_folders_agree_with_their_restore() {
    if !testkit::is_selected(MAJOR) {
        return;
    }
    let source = ArchivingServer::start(MAJOR, |it| it.archive_to("repository/shop/incoming"));
    let [server, files, wal] = ["repository", "files", "wal"].map(|it| source.home.join(it));
    let settings = format!(
        "backup_method = postgres\ncompression = snappy\n\
         basebackups_directory = {}\nwals_directory = {}",
        files.display(),
        wal.display()
    );
    let barman = configure(&source, "repository", &settings);
    source.sh(&format!("{barman} switch-wal --force --archive shop"));
    source.while_writing(|| source.sh(&format!("{barman} backup --wait shop")));
    let answers = answers_after(&source, source.shell(&restore(&barman, "latest")));

    verify(|it| _ = it.arg(&server)).assert_could_not_run("--base-dir");
    verify(|it| _ = it.arg(&server).arg("--base-dir").arg(&files)).assert_not_verified("--wal-dir");
    assert_sound(&answers, |it| {
        it.arg(&server).arg("--base-dir").arg(&files).arg("--wal-dir").arg(&wal);
    });
    assert_sound(&answers, |it| _ = it.arg(&files).arg("--wal-dir").arg(&wal));
}

#[test]
#[ignore = "needs PostgreSQL and scripts/install-backup-tools"]
fn a_backup_of_a_standby_is_sound_as_soon_as_barman_can_restore_it() {
    if !testkit::is_selected(MAJOR) {
        return;
    }
    let source = ArchivingServer::start(MAJOR, |it| it.archive_to("repository/shop/incoming"));
    source.sh(&format!(
        "mkdir standby; {} -R -c fast -D standby/data -T $PWD/tablespace-fast=$PWD/standby/fast",
        source.program("pg_basebackup")
    ));
    let standby = Cluster::builder(MAJOR)
        .persistent(source.home.join("standby"))
        // Barman asks for these, though a standby archives nothing with them.
        .setting("archive_mode", "on")
        .setting("archive_command", "true")
        .setting("primary_conninfo", &format!("host={} user=postgres", source.home.display()))
        .start();
    let socket = standby.sql("SHOW unix_socket_directories");
    let settings = format!(
        "backup_method = postgres\nconninfo = host={socket} user=postgres\n\
         streaming_conninfo = host={socket} user=postgres"
    );
    let barman = configure(&source, "repository", &settings);
    source.switch_wal();
    source.cluster.sql(&format!("{}; CHECKPOINT; {0}", super::WRITES));
    let written = source.cluster.sql("SELECT pg_current_wal_lsn()");
    standby.wait_until(&format!("pg_last_wal_replay_lsn() >= '{written}'"));
    source.sh(&format!("{barman} archive-wal shop; {barman} backup shop"));
    let repository = source.home.join("repository");
    let verify = || verify(|it| _ = it.arg(&repository));
    let is_waiting = || source.sh("cat repository/shop/meta/*.info").contains("=WAITING_FOR_WALS");

    // The primary has not finished the segment, so no server starts on Barman's restore.
    assert!(is_waiting() && verify().assert_not_verified("waits for the WAL").damaged().is_empty());
    let early = format!(
        "{barman} restore --tablespace fast:$PWD/early/fast shop latest $PWD/early/data
         rm -f early/data/standby.signal; {} --single -D early/data postgres </dev/null",
        source.program("postgres")
    );
    Run::lossy(&mut source.shell(&early)).assert_says("could not locate required checkpoint");

    // `pg_receivewal` brings the unfinished segment to `streaming`.
    let barman = configure(&source, "repository", &format!("{settings}\nstreaming_archiver = on"));
    let mut receive = source.shell(&format!("exec {barman} receive-wal shop"));
    let mut receiver = receive.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    standby.wait_until(&format!("bool_or(write_lsn >= '{written}') FROM pg_stat_replication"));
    // Barman waits until the process is gone, so it must be reaped meanwhile.
    thread::scope(|scope| {
        scope.spawn(|| receiver.wait().unwrap());
        source.sh(&format!("{barman} receive-wal --stop shop"));
    });
    // The standby's backup has this file, with which a server would wait for missing WAL forever.
    let as_primary = format!("{}; rm restored/data/standby.signal", restore(&barman, "latest"));
    let get_wal = source.shell(&as_primary.replace("--no-get-wal", "--get-wal"));
    let answers = source.answers_after(get_wal, &format!("{barman} get-wal -P shop %f >%p"));
    assert!(is_waiting());
    assert_sound(&answers, |it| _ = it.arg(&repository));
    verify().assert_says("--get-wal");

    // The primary brings the whole segment to `incoming`.
    source.sh("rm repository/shop/streaming/*");
    source.switch_wal();
    assert_sound(&answers, |it| _ = it.arg(&repository));
    assert_eq!(answers_after(&source, source.shell(&as_primary)), answers);
}
