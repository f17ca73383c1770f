//! Page splits and page deletions that a crash interrupted must not be reported as damage.
//!
//! Each case recovers a backup up to a WAL record in the middle of such an operation, shuts the
//! server down, and verifies its files.

use std::fs::File;
use std::process::Command;

use testkit::Cluster;

use super::pages::{FLAGS, Pages};
use super::{assert_passes_deep_check, rounds};

/// The WAL records at which recovery stops: the resource manager, the record type, an index, and a
/// flag that one of the index's pages must have afterwards.
const STOPS: [(&str, &str, &str, usize); 8] = [
    ("Btree", "SPLIT_", "t_wide", 0x80),
    // This stops just before the NEWROOT record, after the split of the old root.
    ("Btree", "NEWROOT", "t_wide", 0x80),
    ("Btree", "MARK_PAGE_HALFDEAD", "t_wide", 0x10),
    // This stops at the first step of deleting a branch of several levels.
    ("Btree", "UNLINK_PAGE", "t_wide", 0x10),
    ("Hash", "SPLIT_ALLOCATE_PAGE", "t_hash", 0x10),
    ("Hash", "SPLIT_PAGE", "t_hash", 0x10),
    ("Hash", "SPLIT_COMPLETE", "t_hash", 0x40),
    ("Gist", "PAGE_SPLIT", "t_gist", 0x08),
];

crate::test_each_major!(is_not_damage: pg13 13, pg18 18);

fn is_not_damage(major: u32) {
    let mut rng = crate::rng(major);
    let cluster = Cluster::builder(major).setting("wal_keep_size", "1GB").start();
    cluster.sql(
        "CREATE TABLE t (k int, wide text);
         ALTER TABLE t ALTER wide SET STORAGE PLAIN;
         CREATE INDEX t_wide ON t (wide);
         CREATE INDEX t_hash ON t USING hash (k) WITH (fillfactor = 10);
         CREATE INDEX t_gist ON t USING gist (point(k, k));",
    );
    let backup = cluster.base_backup(&[]);
    // Each row is committed separately, so that the rows inserted before the stop are live.
    let start = cluster.sql("SELECT pg_current_wal_insert_lsn()");
    let end = cluster.sql(
        "SELECT format('INSERT INTO t VALUES (%s, %L)', n, to_char(n * 7 % 900, '000') || repeat('x', 900))
         FROM generate_series(1, 900) n \\gexec
         SELECT format('INSERT INTO t SELECT generate_series(%s, %s)', 100 * n, 100 * n + 99)
         FROM generate_series(10, 29) n \\gexec
         DELETE FROM t WHERE wide BETWEEN ' 100' AND ' 800';
         VACUUM t;
         SELECT pg_current_wal_insert_lsn();",
    );
    cluster.sql("SELECT pg_switch_wal()");
    let wal = cluster.data_dir().join("pg_wal");
    let mut waldump = cluster.installation().command("pg_waldump");
    let records =
        waldump.args(["--start", &start, "--end", &end, "--path"]).arg(&wal).output().unwrap();
    let records = String::from_utf8(records.stdout).unwrap();

    for (manager, record, index, flag) in STOPS.into_iter().cycle().take(STOPS.len() * rounds()) {
        let lines: Vec<_> =
            records.lines().filter(|it| it.starts_with(&format!("rmgr: {manager}"))).collect();
        let is = |at: usize, record: &str| lines[at].contains(&format!("desc: {record}"));
        let stops = (1..lines.len() - 1).filter(|&at| match record {
            "NEWROOT" => is(at + 1, record) && is(at, "SPLIT_"),
            "UNLINK_PAGE" => is(at, record) && is(at + 1, record),
            // A split of the root is complete in one record, so it cannot be interrupted.
            "PAGE_SPLIT" => is(at, record) && !lines[at].contains("blkref #3"),
            _ => is(at, record),
        });
        let stop =
            lines[rng.choice(stops.collect::<Vec<_>>()).unwrap_or_else(|| panic!("no {record}"))];
        let lsn = stop.split_once("lsn: ").unwrap().1.split(',').next().unwrap();

        let home = tempfile::tempdir().unwrap();
        assert!(
            Command::new("cp")
                .arg("-a")
                .arg(backup.home().join("."))
                .arg(home.path())
                .status()
                .unwrap()
                .success()
        );
        File::create(home.path().join("data/recovery.signal")).unwrap();
        let mut recovered = Cluster::builder(major)
            .persistent(home.path())
            .setting("restore_command", &format!("cp {}/%f %p", wal.display()))
            .setting("recovery_target_lsn", lsn)
            .setting("recovery_target_action", "promote")
            .start();
        recovered.wait_until("NOT pg_is_in_recovery()");
        let file = recovered.sql(&format!("SELECT pg_relation_filepath('{index}')"));
        recovered.stop();

        let pages = Pages::read(&recovered.data_dir().join(file));
        assert!(
            (1..pages.count()).any(|it| pages.u16(it, FLAGS) & flag != 0),
            "no page has the expected flag after {stop}"
        );
        println!("{stop}");
        assert_passes_deep_check(recovered.data_dir());
    }
}
