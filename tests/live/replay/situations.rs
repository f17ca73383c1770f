//! Tests WAL replay on other copies than a primary's backup, and with settings that change what is
//! logged.
//!
//! Most of these tests run only on the oldest and the newest version. With `PGSCAN_REPLAY_ALL=1`,
//! they run on all versions.

use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use testkit::hot_backup::{Backup, HotCopy, recover, start, workload};
use testkit::{Cluster, MAJORS};

use super::recovered::{self, assert_equal};
use super::{has_checksums, open, replay};

/// Returns the versions that a test runs on: the newest and `older`. With `PGSCAN_REPLAY_ALL`,
/// these are all versions since `oldest`.
fn chosen(oldest: u32, older: Option<u32>) -> impl Iterator<Item = u32> {
    let wants_all = std::env::var_os("PGSCAN_REPLAY_ALL").is_some();
    let is_wanted = move |major| wants_all || Some(major) == older || MAJORS.last() == Some(&major);
    let majors = MAJORS.into_iter().filter(move |&it| it >= oldest && is_wanted(it));
    majors.filter(|&it| testkit::is_selected(it)).inspect(|major| println!("PostgreSQL {major}"))
}

fn majors(oldest: u32) -> impl Iterator<Item = u32> {
    chosen(oldest, Some(oldest))
}

/// Returns the versions for a test of something that is the same in all of them.
pub fn newest_major() -> impl Iterator<Item = u32> {
    chosen(MAJORS[0], None)
}

/// Runs the workload, crashes the server and replays its WAL. The server has so few buffers that
/// its files have pages from every stage of the workload.
fn crash_after_work(major: u32, settings: &[(&str, &str)]) {
    let mut rng = crate::rng(major);
    let settings = [settings, &[("shared_buffers", "1MB")]].concat();
    let mut cluster = start(major, !has_checksums(major), &settings);
    workload::prepare(&mut cluster, &mut rng);
    cluster.sql(&workload::without_checkpoints(&mut rng));
    let _open = cluster.session("postgres", workload::LEFT_OPEN);
    cluster.sql("CREATE TABLE flushes_the_wal ()");
    cluster.crash();
    assert!(assert_equal(&HotCopy::of_directory(cluster.data_dir()), major).reached_end_of_wal);
}

#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn a_crash() {
    majors(12).for_each(|major| crash_after_work(major, &[]));
}

#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn a_crash_with_minimal_wal() {
    let settings = [("wal_level", "minimal"), ("max_wal_senders", "0")];
    majors(12).for_each(|major| crash_after_work(major, &settings));
}

#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn a_crash_without_full_page_writes() {
    majors(12).for_each(|major| crash_after_work(major, &[("full_page_writes", "off")]));
}

#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn a_standby_backed_up_stopped_and_promoted() {
    for major in majors(12) {
        let mut rng = crate::rng(major);
        let mut primary = start(major, has_checksums(major), &[]);
        workload::prepare(&mut primary, &mut rng);
        primary.stop();
        let home = HotCopy::of_directory(primary.data_dir());
        primary.start();
        fs::write(home.path.join("standby.signal"), "").unwrap();
        let socket = primary.sql("SHOW unix_socket_directories");
        let mut standby = Cluster::builder(major)
            .persistent(home.home.path())
            .setting("primary_conninfo", &format!("host={socket} port=5432 user=postgres"))
            .setting("max_prepared_transactions", "10")
            .setting(if major >= 13 { "wal_keep_size" } else { "wal_keep_segments" }, "10000")
            // The checkpoint after the promotion must still be running when the server crashes.
            .setting("checkpoint_timeout", "1d")
            .start();
        let mut work = |standby: &Cluster, then: &str| {
            primary.sql(&workload::random_steps(&mut rng));
            let lsn = primary.sql(&format!("{then}; SELECT pg_current_wal_flush_lsn()"));
            standby.wait_until(&format!("pg_last_wal_replay_lsn() >= '{lsn}'"));
        };

        let backup = Backup::start(&standby);
        let before = HotCopy::of_files(&standby);
        work(&standby, "CHECKPOINT");
        standby.sql("CHECKPOINT");
        let after = HotCopy::of_files(&standby);
        let label = backup.stop();
        work(&standby, "");
        standby.stop();

        assert!(label.contains("BACKUP FROM: standby"), "{label}");
        let copy = HotCopy::mixed([&before, &before, &after], &mut crate::rng(major));
        copy.add_label(&label);
        copy.add_wal(&standby);
        let backup_end = assert_equal(&copy, major).lsn;
        let stopped_end = assert_equal(&HotCopy::of_directory(standby.data_dir()), major).lsn;
        assert!(backup_end < stopped_end, "the backup is replayed only to its own end");

        standby.start();
        work(&standby, "");
        standby.sql("SELECT pg_promote(); UPDATE plain SET few = 0 WHERE k < 2000");
        standby.crash();
        let promoted = HotCopy::of_directory(standby.data_dir());
        let recovery = open(&promoted.path).1.control.recovery;
        assert_eq!((recovery.timeline, recovery.min_recovery_timeline), (1, 2));
        assert_equal(&promoted, major);
        fs::remove_file(promoted.path.join("pg_wal/00000002.history")).unwrap();
        assert!(replay(&promoted.path).unwrap_err().to_string().contains("00000002.history"));
    }
}

#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn pg_basebackup_under_load_with_a_tablespace() {
    for major in majors(12) {
        let mut rng = crate::rng(major);
        let mut cluster = start(major, has_checksums(major), &[("shared_buffers", "1MB")]);
        cluster.create_tablespace("elsewhere");
        cluster.sql("ALTER DATABASE postgres SET default_tablespace = elsewhere");
        workload::prepare(&mut cluster, &mut rng);
        let is_done = AtomicBool::new(false);
        let backup = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    cluster.sql(&workload::random_steps(&mut rng));
                }
            });
            let backup = scope.spawn(|| cluster.base_backup(&["--max-rate=30M"])).join();
            is_done.store(true, Ordering::Relaxed);
            backup.unwrap()
        });
        let replayed = replay(&backup.path).unwrap();
        let recovered = recover(&backup.path, major);
        recovered::assert_same_files(&replayed, &recovered.path);
    }
}

/// The copy has no link to the new tablespace. All of its contents come from the WAL.
#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn a_tablespace_created_during_the_backup() {
    for major in majors(12) {
        let mut cluster = start(major, true, &[]);
        cluster.sql("CREATE DATABASE moved");
        let backup = Backup::start(&cluster);
        let copy = HotCopy::of_files(&cluster);
        cluster.create_tablespace("late");
        cluster.sql_in("moved", "CREATE TABLE t AS SELECT generate_series(1, 1000) k");
        cluster.sql(
            "CREATE TABLE far TABLESPACE late AS SELECT generate_series(1, 1000) k;
             ALTER DATABASE moved SET TABLESPACE late",
        );
        cluster.sql_in("moved", "DELETE FROM t WHERE k > 500");
        let location = cluster.sql("SELECT max(pg_tablespace_location(oid)) FROM pg_tablespace");
        copy.add_label(&backup.stop());
        cluster.crash();
        copy.add_wal(&cluster);
        // The recovering server will use the same location, which must be empty.
        for entry in fs::read_dir(location).unwrap() {
            fs::remove_dir_all(entry.unwrap().path()).unwrap();
        }
        assert_equal(&copy, major);
    }
}

#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn a_table_that_grows_into_a_second_segment() {
    for major in newest_major() {
        let mut cluster = start(major, true, &[]);
        let path = cluster.sql("CREATE TABLE wide (k int); SELECT pg_relation_filepath('wide')");
        cluster.stop();
        // The server treats the zeros as unused pages, and inserts new rows at the end.
        let file = File::options().write(true).open(cluster.data_dir().join(&path)).unwrap();
        file.set_len((1 << 30) - 3 * 8192).unwrap();
        cluster.start();
        let backup = Backup::start(&cluster);
        let copy = HotCopy::of_files(&cluster);
        cluster.sql("INSERT INTO wide SELECT generate_series(1, 3000)");
        copy.add_label(&backup.stop());
        cluster.crash();
        copy.add_wal(&cluster);
        let replayed = replay(&copy.path).unwrap();
        assert!(replayed.files.find(format!("{path}.1").as_ref()).unwrap().size() > 8192);
        recovered::assert_same_files(&replayed, &recover(&copy.path, major).path);
    }
}

#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn old_segments_of_transaction_state_are_removed() {
    for major in majors(12) {
        let mut cluster = start(major, true, &[]);
        workload::prepare(&mut cluster, &mut crate::rng(major));
        let backup = Backup::start(&cluster);
        let copy = HotCopy::of_files(&cluster);
        cluster.sql(&workload::transactions());
        cluster.sql(
            "COMMIT PREPARED 'before the backup'; COMMIT PREPARED 'still prepared';
             DO $$ BEGIN FOR i IN 1..200 LOOP PERFORM txid_current(); COMMIT; END LOOP; END $$;
             ALTER DATABASE template0 ALLOW_CONNECTIONS true",
        );
        for database in ["template0", "template1", "postgres"] {
            cluster.sql_in(database, "VACUUM FREEZE");
        }
        copy.add_label(&backup.stop());
        cluster.crash();
        copy.add_wal(&cluster);
        let replayed = assert_equal(&copy, major);
        for directory in ["pg_xact", "pg_multixact/offsets"] {
            assert!(copy.path.join(directory).join("0000").exists());
            let names = replayed.files.list(directory.as_ref()).unwrap();
            assert!(!names.contains(&"0000".into()), "{directory}: {names:?}");
        }
    }
}

/// The server loses the second half of a record in a crash, and later continues the WAL after the
/// first half with `XLOG_OVERWRITE_CONTRECORD`. PostgreSQL 12.3 does not have that record.
#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn a_record_that_a_crash_cut_off() {
    for major in majors(13) {
        let mut cluster = start(major, true, &[]);
        cluster.sql("CREATE TABLE t (k int PRIMARY KEY); CHECKPOINT");
        let copy = HotCopy::of_files(&cluster);
        cluster.sql("INSERT INTO t VALUES (1)");
        let last_segment = cluster.sql(
            "SELECT pg_walfile_name(pg_logical_emit_message(true, 'long', repeat('x',
                 16777216 - (pg_walfile_name_offset(pg_current_wal_insert_lsn())).file_offset)))",
        );
        cluster.crash();
        fs::remove_file(cluster.data_dir().join("pg_wal").join(last_segment)).unwrap();
        cluster.start();
        cluster.sql("INSERT INTO t VALUES (2)");
        cluster.crash();
        copy.add_wal(&cluster);
        assert_equal(&copy, major);

        let ((files, control, wal), mut overwrites) = (open(&copy.path), 0);
        let count = |record: &wal::inspect::RecordView<'_>| {
            // RM_XLOG_ID and XLOG_OVERWRITE_CONTRECORD.
            overwrites += u32::from((record.rmgr, record.info) == (0, 0xD0));
        };
        wal::inspect::for_each_record(&*files, &control, &wal, count).unwrap();
        assert_eq!(overwrites, 1);
    }
}
