//! Checks the results of pgscan's commands on copies of a running server.

use std::fs;
use std::path::Path;

use serde_json::Value;
use testkit::Cluster;
use testkit::hot_backup::{Backup, HotCopy, recover, start};
use wal::Replayed;

use super::recovered::assert_equal;
use super::situations::newest_major;
use crate::run_json;

const BLOCK: usize = 8192;
/// This is a file copy of a database that changed afterwards. If the backup read that database in
/// the middle of those changes, a real server also recovers a mixture of old and new pages.
const CLONED: &str = "cloned";

fn rows(document: &Value) -> &[Value] {
    document["relations"].as_array().unwrap()
}

/// Asserts that pgscan gives the same results for `copy` as for the files that a server recovered
/// from it. Other tests compare the results for such a stopped cluster with the server's.
pub fn assert_same(copy: &Path, recovered: &Path, replayed: &Replayed) {
    for command in ["index", "table", "report"] {
        let ((status, ours), (expected, theirs)) =
            (run_json(command, copy, &[]), run_json(command, recovered, &[]));
        let mut damaged = rows(&ours).iter().filter(|row| row["status"] == "damaged");
        assert_eq!(
            (status, expected),
            (damaged.clone().count().min(1) as i32, status),
            "{command}"
        );
        assert!(damaged.all(|row| row["database"] == CLONED), "{command}: {ours}");
        assert_eq!(ours["cluster"]["consistent"], true);
        assert_eq!(ours["cluster"]["replayed_to"], replayed.lsn.to_string());
        assert!(!rows(&ours).is_empty() && rows(&ours).len() == rows(&theirs).len(), "{command}");
        // Sort the rows, because an estimate can change their order in `report`.
        let [ours, theirs] = [&ours, &theirs].map(|document| {
            let mut rows: Vec<_> = rows(document).iter().collect();
            rows.sort_by_key(|row| row["path"].as_str());
            rows
        });
        for (ours, theirs) in ours.into_iter().zip(theirs) {
            // The messages about damage have the paths of the two copies.
            match ours["status"] == "damaged" {
                true => assert_eq!(theirs["status"], "damaged"),
                false => assert_eq!(ours, theirs, "{command}"),
            }
        }
    }
    // A server before 12.7 that is promoted with a prepared transaction goes on writing to the WAL
    // file of the old timeline. It cannot start again, and `verify` says so.
    let is_12 = std::fs::read(recovered.join("PG_VERSION")).unwrap() == b"12\n";
    let lost_checkpoint = is_12.then(|| recovered.join("pg_wal"));
    let damaged = |path| {
        let (_, verified) = run_json("verify", path, &["--deep"]);
        let result = |check: &str| verified["checks"][check]["result"].clone();
        if !rows(&verified).iter().any(|row| row["status"] == "damaged") {
            assert_eq!(
                [result("structure"), result("deep")],
                ["passed"; 2],
                "{}",
                verified["checks"]
            );
        }
        let damaged = rows(&verified).iter().filter(|row| {
            row["status"] == "damaged" && row["path"].as_str().map(Into::into) != lost_checkpoint
        });
        let paths = damaged.map(|row| {
            assert_eq!(row["database"], CLONED, "{row}");
            row["path"].clone()
        });
        paths.collect::<Vec<_>>()
    };
    assert_eq!(damaged(copy), damaged(recovered));
}

/// Takes a backup whose files are copied after the script `early` and before the script `late`.
fn backup(cluster: &mut Cluster, early: &str, late: &str) -> HotCopy {
    let backup = Backup::start(cluster);
    cluster.sql(early);
    let copy = HotCopy::of_files(cluster);
    cluster.sql(late);
    copy.add_label(&backup.stop());
    cluster.stop();
    copy.add_wal(cluster);
    cluster.start();
    copy
}

#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn changes_during_a_backup_are_counted() {
    for major in newest_major() {
        let mut cluster = start(major, true, &[("shared_buffers", "1MB")]);
        cluster.sql(
            "CREATE TABLE grown (id int PRIMARY KEY); INSERT INTO grown SELECT generate_series(1, 20000);
             CREATE TABLE purged (id int PRIMARY KEY); INSERT INTO purged SELECT generate_series(1, 100000);
             CREATE TABLE locked (id int PRIMARY KEY, v int); INSERT INTO locked VALUES (1, 0), (2, 0);
             VACUUM ANALYZE",
        );
        // With so few buffers, the new rows are written to their files, but their commits are not
        // written to pg_xact.
        let early = format!(
            "BEGIN; SELECT FROM locked FOR KEY SHARE; PREPARE TRANSACTION 'locker';
             {} COMMIT PREPARED 'locker';
             INSERT INTO grown SELECT generate_series(20001, 150000);",
            "UPDATE locked SET v = v + 1 WHERE id = 1;".repeat(200)
        );
        let copy =
            backup(&mut cluster, &early, "DELETE FROM purged WHERE id % 10 > 0; VACUUM purged");
        assert_equal(&copy, major);

        for (table, count) in [("grown", 150_000), ("purged", 10_000), ("locked", 2)] {
            let row = &run_json("table", &copy.path, &[table]).1["relations"][0];
            assert_eq!(row["tuple_count"], count, "{table}");
            assert!(table == "locked" || row["dead_tuple_count"] == 0, "{row}");
        }
        let (_, without_wal) = run_json("table", &copy.path, &["grown", "--wal=off"]);
        let count = rows(&without_wal)[0]["tuple_count"].as_u64().unwrap();
        assert_ne!(count, 150_000, "the test is too weak: the copy is correct without WAL replay");
        let status = |index| run_json("report", &copy.path, &[index, "--fail-above=1MB"]).0;
        assert_eq!((status("grown_pkey"), status("purged_pkey")), (0, 3));
    }
}

/// A torn page is harmless if the WAL replaces it. Otherwise it is damage.
#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn a_torn_page_is_damage_unless_the_wal_replaces_it() {
    for major in newest_major() {
        let mut cluster = start(major, true, &[]);
        let path = cluster.sql(
            "CREATE TABLE t (id int) WITH (fillfactor = 50); INSERT INTO t SELECT generate_series(1, 3000);
             VACUUM t; SELECT pg_relation_filepath('t')",
        );
        let copy = backup(&mut cluster, "", "UPDATE t SET id = -id WHERE ctid = '(5,1)'");
        let mut file = fs::read(copy.path.join(&path)).unwrap();
        let second_half = 5 * BLOCK + BLOCK / 2..6 * BLOCK;
        let newer = fs::read(cluster.data_dir().join(&path)).unwrap();
        assert!(file[second_half.clone()] != newer[second_half.clone()]);
        file[second_half.clone()].copy_from_slice(&newer[second_half]);
        fs::write(copy.path.join(&path), &file).unwrap();
        assert_equal(&copy, major);

        file[10 * BLOCK..][..BLOCK / 2].fill(0);
        fs::write(copy.path.join(&path), &file).unwrap();
        let (status, verified) = run_json("verify", &copy.path, &["t"]);
        assert_eq!((status, damaged_blocks(&verified)), (1, vec![10]), "{verified}");
        let recovered = recover(&copy.path, major);
        assert!(fs::read(recovered.path.join(&path)).unwrap()[10 * BLOCK..] == file[10 * BLOCK..]);
    }
}

/// Without full-page images, a record is applied to the copied page. That must not hide damage in
/// the page.
#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn replay_does_not_hide_damaged_pages() {
    for major in newest_major() {
        let mut cluster = start(major, true, &[("full_page_writes", "off")]);
        let path = cluster.sql(
            "CREATE TABLE t AS SELECT generate_series(1, 5000) id; CHECKPOINT;
             DELETE FROM t WHERE id % 100 = 0; SELECT pg_relation_filepath('t')",
        );
        cluster.crash();
        let path = cluster.data_dir().join(path);
        let mut file = fs::read(&path).unwrap();
        file[4 * BLOCK - 8] ^= 1;
        file[7 * BLOCK..][..BLOCK].fill(0);
        fs::write(path, file).unwrap();
        let (status, verified) = run_json("verify", cluster.data_dir(), &["t"]);
        assert_eq!((status, damaged_blocks(&verified)), (1, vec![3, 7]), "{verified}");
    }
}

fn damaged_blocks(verified: &Value) -> Vec<u64> {
    let problems = rows(verified).iter().flat_map(|row| row["problems"].as_array().unwrap());
    problems.map(|problem| problem["block"].as_u64().unwrap()).collect()
}
