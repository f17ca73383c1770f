//! Reads clusters in which prepared transactions have changed the definitions of tables, and have
//! then written rows. These clusters are sound, whether the transactions commit or not.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use testkit::Cluster;

use super::{number, row, rows};
use crate::run_json;

/// The name of each table, and its DDL, in which `@` stands for that name.
const CHANGES: [(&str, &str); 15] = [
    ("untouched", "LOCK @"),
    ("added", "ALTER TABLE @ ADD extra int DEFAULT 7"),
    ("nested", "SAVEPOINT s; ALTER TABLE @ ADD extra int; SAVEPOINT t; DROP INDEX @_a"),
    ("narrowed", "ALTER TABLE @ DROP b"),
    ("relabelled", "ALTER TABLE @ ALTER b TYPE varchar"),
    ("retyped", "ALTER TABLE @ ALTER a TYPE bigint"),
    ("indexed", "CREATE INDEX ON @ (c)"),
    ("unindexed", "DROP INDEX @_a, @_b"),
    ("unconstrained", "ALTER TABLE @ DROP CONSTRAINT @_pkey"),
    ("reindexed", "REINDEX TABLE @"),
    ("moved", "ALTER TABLE @ SET TABLESPACE elsewhere"),
    ("shifted", "ALTER INDEX @_a SET TABLESPACE elsewhere"),
    ("truncated", "TRUNCATE @"),
    ("clustered", "CLUSTER @ USING @_a"),
    ("unlogged", "ALTER TABLE @ SET UNLOGGED"),
];

/// The tables whose new rows are in the file that the committed catalogs name.
const IN_PLACE: [&str; 10] = [
    "untouched",
    "added",
    "nested",
    "narrowed",
    "relabelled",
    "indexed",
    "unindexed",
    "unconstrained",
    "reindexed",
    "shifted",
];

crate::test_each_major!(uncommitted_ddl_is_neither_damage_nor_bloat);

fn uncommitted_ddl_is_neither_damage_nor_bloat(major: u32) {
    let builder = Cluster::builder(major).checksums(false);
    let mut cluster = builder.setting("max_prepared_transactions", "20").start();
    cluster.create_tablespace("elsewhere");
    let create = "CREATE TABLE @ (k int PRIMARY KEY, a int, b text, c int) WITH (fillfactor = 90);
        INSERT INTO @ SELECT k, k, k, k FROM generate_series(1, 1000) k;
        CREATE INDEX @_a ON @ (a); CREATE INDEX @_b ON @ USING hash (b);";
    cluster.sql(&CHANGES.map(|(name, _)| create.replace('@', name)).concat());
    let paths =
        ["untouched_a", "added_a"].map(|it| format!("SELECT pg_relation_filepath('{it}');"));
    let paths = cluster.sql(&paths.concat());
    cluster
        .sql("CREATE TABLE wide (k int, s text); CREATE TABLE toasted (k int, s text); CHECKPOINT");
    let old_indexes = Vec::from_iter(
        paths.lines().map(|it| cluster.data_dir().join(it)).map(|it| (fs::read(&it).unwrap(), it)),
    );
    for (name, ddl) in CHANGES {
        // Without its index, the update of `a` is a HOT update that changes the key.
        let transaction = format!(
            "BEGIN; {ddl}; UPDATE @ SET a = -a WHERE k % 100 = 0;
             INSERT INTO @ (k, a) SELECT k, k FROM generate_series(1001, 2000) k;
             PREPARE TRANSACTION '@';"
        );
        cluster.sql(&transaction.replace('@', name));
    }
    for (name, rows, repeats) in [("wide", 2000, 30), ("toasted", 200, 400)] {
        cluster.sql(&format!(
            "BEGIN; ALTER TABLE {name} ADD extra text; ALTER TABLE {name} ALTER extra SET STORAGE EXTERNAL;
             INSERT INTO {name} SELECT k, '', repeat(md5(k::text), {repeats}) FROM generate_series(1, {rows}) k;
             PREPARE TRANSACTION '{name}';"
        ));
    }
    // Here the prepared transactions are only in the WAL. After the shutdown they are in files.
    cluster.crash();
    let replayed = check(cluster.data_dir());
    cluster.start();
    cluster.stop();
    let stopped = check(cluster.data_dir());

    // An index that a prepared transaction has left alone must still have its entries.
    let current = Vec::from_iter(old_indexes.iter().map(|(_, it)| (fs::read(it).unwrap(), it)));
    old_indexes.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    let (status, found) = run_json("verify", cluster.data_dir(), &["--deep", "postgres.public.*"]);
    let damaged = rows(&found).iter().filter(|row| row["status"] == "damaged");
    let damaged = Vec::from_iter(damaged.map(|row| &row["name"]));
    assert_eq!((status, json!(damaged)), (1, json!(["added_a", "untouched_a"])));
    current.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());

    cluster.start();
    cluster.sql("SELECT format('COMMIT PREPARED %L', gid) FROM pg_prepared_xacts \\gexec");
    // The TOAST pointers in the new column cannot be read, so that estimate is approximate.
    for (name, is_approximate) in [("wide", false), ("toasted", true)] {
        let real = cluster.sql(&format!(
            "VACUUM FULL {name}; SELECT pg_relation_size(oid) + pg_relation_size(reltoastrelid)
             FROM pg_class WHERE relname = '{name}'"
        ));
        let real: u64 = real.parse().unwrap();
        for table in [&replayed, &stopped].map(|report| row(report, name)) {
            let error = number(table, "rewritten_size_with_toast").abs_diff(real);
            assert!(error <= if is_approximate { real / 10 } else { 0 }, "not {real}: {table}");
            assert_eq!(table["rewrite_approximate"], is_approximate, "{table}");
        }
    }
}

/// Checks the results of `verify --deep` and `table`, and returns the report.
fn check(data: &Path) -> Value {
    let (status, found) = run_json("verify", data, &["--deep"]);
    let damaged = Vec::from_iter(rows(&found).iter().filter(|row| row["status"] == "damaged"));
    assert!(status == 0 && damaged.is_empty(), "{damaged:#?}");
    assert_eq!(found["checks"]["deep"]["result"], "passed");
    let omissions = found["omissions"].to_string();
    assert!(omissions.contains("a prepared transaction has"), "{omissions}");

    // As in pgstattuple, both versions of a row that a prepared transaction has updated are live.
    let (_, tables) = run_json("table", data, &["postgres.public.*"]);
    for (name, _) in CHANGES {
        let expected = if IN_PLACE.contains(&name) { 2010 } else { 1000 };
        let counts = ["tuple_count", "dead_tuple_count"].map(|it| number(row(&tables, name), it));
        assert_eq!(counts, [expected, 0], "{name}");
    }
    let report = super::json(data, &["postgres.public.*", "--min-size=100kB"]);
    for row in rows(&report) {
        assert_eq!(json!([row["action"], row["withheld"]]), json!(["none", null]), "{row}");
    }
    report
}
