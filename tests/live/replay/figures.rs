//! What the commands say about a hot copy.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use testkit::Cluster;
use wal::Replayed;

use super::copies::{Backup, Copy};
use super::recovered::{assert_equal, recover};
use super::situations::newest_major;
use super::start;

const BLOCK: usize = 8192;

/// The exit status and the JSON.
fn pgscan(command: &str, path: &Path, args: &[&str]) -> (i32, Value) {
    let mut pgscan = Command::new(env!("CARGO_BIN_EXE_pgscan"));
    let output = pgscan.arg(command).arg(path).args(args).arg("--format=json").output().unwrap();
    let document = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{pgscan:?}: {}", String::from_utf8_lossy(&output.stderr)));
    (output.status.code().unwrap(), document)
}

fn rows(document: &Value) -> &[Value] {
    document["relations"].as_array().unwrap()
}

/// Every figure of the copy must be that of the files which a server recovered from it. Other tests
/// hold the figures of such a stopped cluster to the server's answers.
pub fn assert_same(copy: &Path, recovered: &Path, replayed: &Replayed) {
    let unapplied = |row: &Value| {
        let path = Path::new(row["path"].as_str()?);
        replayed.unapplied.iter().find(|it| it.path == path)
    };
    for command in ["index", "table", "report"] {
        let ((status, ours), (_, theirs)) =
            (pgscan(command, copy, &[]), pgscan(command, recovered, &[]));
        assert_eq!(status, 0, "{command}: {}", ours["problems"]);
        assert_eq!(ours["cluster"]["consistent"], true);
        assert_eq!(ours["cluster"]["replayed_to"], replayed.lsn.to_string());
        assert!(!rows(&ours).is_empty() && rows(&ours).len() == rows(&theirs).len(), "{command}");
        // An estimate can change the order of `report`.
        let [ours, theirs] = [&ours, &theirs].map(|document| {
            let mut rows: Vec<_> = rows(document).iter().collect();
            rows.sort_by_key(|row| row["path"].as_str());
            rows
        });
        for (ours, theirs) in ours.into_iter().zip(theirs) {
            match unapplied(theirs).map(|it| it.has_exact_metapage) {
                Some(false) => {}
                // A GIN index's rebuilt size rests on more than its metapage.
                Some(true) if command == "report" => {
                    assert_ne!(ours["approximate"], false, "{ours}")
                }
                _ => assert_eq!(ours, theirs, "{command}"),
            }
        }
    }
    // `cloned` is a file copy of a database that changed afterwards. If the backup read that database
    // in the middle of those changes, a server recovers a mixture of old and new pages too.
    let damaged = |path| {
        let (_, verified) = pgscan("verify", path, &[]);
        let damaged = rows(&verified).iter().filter(|row| row["status"] == "damaged");
        let paths = damaged.map(|row| {
            assert_eq!(row["database"], "cloned", "{row}");
            row["path"].clone()
        });
        paths.collect::<Vec<_>>()
    };
    assert_eq!(damaged(copy), damaged(recovered));
}

/// A backup whose files were copied between the work `early` and the work `late`.
fn backup(cluster: &mut Cluster, early: &str, late: &str) -> Copy {
    let backup = Backup::start(cluster);
    cluster.sql(early);
    let copy = Copy::of_files(cluster);
    cluster.sql(late);
    copy.add_label(&backup.stop());
    cluster.stop();
    copy.add_wal(cluster);
    cluster.start();
    copy
}

#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn work_during_a_backup_counts() {
    for major in newest_major() {
        let mut cluster = start(major, true, &[("shared_buffers", "1MB")]);
        cluster.sql(
            "CREATE TABLE grown (id int PRIMARY KEY); INSERT INTO grown SELECT generate_series(1, 20000);
             CREATE TABLE purged (id int PRIMARY KEY); INSERT INTO purged SELECT generate_series(1, 100000);
             CREATE TABLE locked (id int PRIMARY KEY, v int); INSERT INTO locked VALUES (1, 0), (2, 0);
             VACUUM ANALYZE",
        );
        // With so few buffers the new rows reach their files, and their commits do not reach pg_xact.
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
            let row = &pgscan("table", &copy.path, &[table]).1["relations"][0];
            assert_eq!(row["tuple_count"], count, "{table}");
            assert!(table == "locked" || row["dead_tuple_count"] == 0, "{row}");
        }
        let (_, without_wal) = pgscan("table", &copy.path, &["grown", "--wal=off"]);
        assert_ne!(rows(&without_wal)[0]["tuple_count"], 150_000, "this copy needs no replay");
        let status = |index| pgscan("report", &copy.path, &[index, "--fail-above=1MB"]).0;
        assert_eq!((status("grown_pkey"), status("purged_pkey")), (0, 3));
    }
}

/// The same fault is harmless in a page that the WAL replaces, and is damage in any other.
#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn only_the_wal_excuses_a_torn_page() {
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
        let (status, verified) = pgscan("verify", &copy.path, &["t"]);
        assert_eq!((status, damaged_blocks(&verified)), (1, vec![10]), "{verified}");
        let recovered = recover(&copy.path, major);
        assert!(fs::read(recovered.path.join(&path)).unwrap()[10 * BLOCK..] == file[10 * BLOCK..]);
    }
}

/// Without images, a record is applied to the copied page, and must not hide what is wrong with it.
#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn damaged_pages_under_records_are_named_one_by_one() {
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
        let (status, verified) = pgscan("verify", cluster.data_dir(), &["t"]);
        assert_eq!((status, damaged_blocks(&verified)), (1, vec![3, 7]), "{verified}");
    }
}

fn damaged_blocks(verified: &Value) -> Vec<u64> {
    let problems = rows(verified).iter().flat_map(|row| row["problems"].as_array().unwrap());
    problems.map(|problem| problem["block"].as_u64().unwrap()).collect()
}
