//! Tests of copies whose `pg_xact` and `pg_multixact` are much older or newer than their tables.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use pgscan::datadir::{Columns, DataDir};
use pgscan::heapscan::{TableFold, TableStats};
use pgscan::pagefile::{Findings, ForkKind, ScanOptions};
use testkit::{Cluster, Copied, Counters};

// There is one version for each on-disk layout of multixacts.
crate::test_each_major!(rows_are_unknown_and_not_damaged: pg18 18, pg19 19);

const STATUS: [&str; 2] = ["pg_xact", "pg_multixact"];

fn rows_are_unknown_and_not_damaged(major: u32) {
    let mut cluster = Cluster::builder(major).start();
    cluster.sql(
        "CREATE TABLE grown AS SELECT generate_series(1, 1000) AS k;
         CREATE TABLE locked (k int PRIMARY KEY, v int);
         INSERT INTO locked VALUES (1, 0), (2, 0);
         CHECKPOINT;",
    );
    let early = cluster.copy();

    // These counters are at least two segments past the end of the early copy's files.
    let counters =
        Counters { next_xid: 2_200_000, next_multi: 135_000, next_multi_offset: 300_000 };
    cluster.set_counters(counters);
    let lock = cluster.session("postgres", "BEGIN; SELECT FROM locked FOR KEY SHARE;");
    cluster.sql(&"UPDATE locked SET v = v + 1 WHERE k = 1;".repeat(200));
    cluster.sql(
        "DELETE FROM grown WHERE k <= 30;
         INSERT INTO grown SELECT generate_series(1, 500);
         CREATE TABLE late (k int);
         CHECKPOINT;",
    );
    let late = cluster.copy();
    drop(lock);

    // With its own status files, the late copy has the status of every row.
    let stats = table_stats(&late, "grown");
    assert_eq!((stats.tuple_count, stats.dead_tuple_count, stats.unknown.total()), (1470, 30, 0));
    let stats = table_stats(&late, "locked");
    assert_eq!((stats.tuple_count, stats.unknown.total()), (2, 0));

    replace_status_files(&late, &early.path);
    assert_no_damage(&late);
    let stats = table_stats(&late, "grown");
    assert_eq!((stats.unknown.counted_live, stats.unknown.counted_dead), (30, 500));
    assert_eq!(stats.with_unknown_as_live().dead_tuple_count, 0);
    // Only the row that was never updated has a known status.
    let stats = table_stats(&late, "locked");
    assert_eq!((stats.tuple_count - stats.unknown.counted_live, stats.unknown.total()), (1, 201));

    // Now the reverse case: the tables are copied first, and then VACUUM freezes them and truncates
    // pg_xact.
    cluster.sql("ALTER DATABASE template0 ALLOW_CONNECTIONS true");
    for database in ["template0", "template1", "postgres"] {
        cluster.sql_in(database, "VACUUM FREEZE; CHECKPOINT");
    }
    assert!(!cluster.data_dir().join("pg_xact/0000").exists());
    replace_status_files(&early, cluster.data_dir());
    fs::copy(cluster.data_dir().join("global/pg_control"), early.path.join("global/pg_control"))
        .unwrap();
    assert_no_damage(&early);
}

fn replace_status_files(copy: &Copied, from: &Path) {
    for directory in STATUS {
        fs::remove_dir_all(copy.path.join(directory)).unwrap();
        let mut cp = Command::new("cp");
        assert!(cp.arg("-R").arg(from.join(directory)).arg(&copy.path).status().unwrap().success());
    }
}

fn assert_no_damage(copy: &Copied) {
    for command in super::COMMANDS {
        super::run(command, &copy.path, &["--database=postgres", "--wal=off"]);
    }
}

fn table_stats(copy: &Copied, name: &str) -> TableStats {
    let (dir, options) = (DataDir::open(&copy.path).unwrap(), ScanOptions::new());
    let databases = dir.databases(&options).unwrap().list;
    let database = databases.iter().find(|it| it.name == "postgres").unwrap();
    let catalog = dir.catalog(database, Columns::None, &options).unwrap();
    let entry = catalog.entries.iter().find(|it| it.name == name).unwrap();
    let fork = Arc::new(dir.fork(entry, ForkKind::Main).unwrap());
    let (folded, _) = fork.scan(&options, || TableFold::new(dir.transactions())).unwrap();
    assert!(folded.findings == Findings::default() && catalog.findings.problems.is_empty());
    folded.fold.finish(&fork)
}
