//! Tests of collations, operator classes and encodings, and of finding an index's lowest and
//! highest keys.

use std::sync::Arc;

use pgscan::btree_stats::{Btree, End, Probe};
use pgscan::datadir::{Columns, DataDir};
use pgscan::heapscan::Table;
use pgscan::pagefile::readstream::StreamOptions;
use pgscan::pagefile::{ForkKind, ScanOptions};
use testkit::Cluster;

use super::{pgscan, row};

pub fn create(cluster: &Cluster) {
    let has_builtin = cluster.installation().major() >= 17;
    let builtin = if has_builtin { "pg_c_utf8" } else { "ucs_basic" };
    cluster.sql(&format!(
        "CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1;
         CREATE DATABASE local TEMPLATE template0 LC_COLLATE 'C.UTF-8';
         \\connect latin
         SET client_encoding = UTF8;
         CREATE TABLE t AS SELECT chr(n) AS k FROM generate_series(1, 255) n;
         CREATE INDEX plain ON t (k);
         \\connect local
         CREATE TABLE t AS SELECT chr(n) AS k, n, to_jsonb(n) AS d FROM generate_series(1, 255) n;
         CREATE COLLATION mine (locale = 'C.UTF-8');
         CREATE OPERATOR CLASS public.int4_ops FOR TYPE int USING btree AS
             OPERATOR 1 <, FUNCTION 1 btint4cmp(int, int);
         CREATE INDEX plain ON t (k);
         CREATE INDEX collated ON t (k COLLATE mine);
         CREATE INDEX classed ON t (n public.int4_ops);
         CREATE INDEX typed ON t (n, d);
         CREATE INDEX pattern ON t (k text_pattern_ops);
         CREATE INDEX posix ON t (k COLLATE \"POSIX\");
         CREATE INDEX basic ON t (k COLLATE ucs_basic);
         CREATE INDEX builtin ON t (k COLLATE {builtin});"
    ));
}

pub fn check_refusals_and_encodings(cluster: &Cluster) {
    let scan = |database: &str, index: &str, from: &str| {
        pgscan(
            cluster,
            "scan",
            &[&format!("{database}.public.t"), "--index", index, "--from", from],
        )
    };
    // The table has the characters 1 to 255 and é is 233, so 23 rows match.
    assert_eq!(row(scan("latin", "plain", "é"))["rows"], 23);
    for index in ["plain", "collated", "pattern", "posix", "basic", "builtin"] {
        assert_eq!(row(scan("local", index, "é"))["rows"], 23, "{index}");
    }
    assert_eq!(row(scan("local", "typed", "233"))["rows"], 23);
    for (database, index, from, words) in [
        ("latin", "plain", "€", "LATIN1"),
        ("local", "classed", "1", "operator class int4_ops"),
        ("local", "typed", "1,1", "type jsonb"),
    ] {
        let output = scan(database, index, from).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(words), "{index}: {message}");
    }
}

/// Returns the server's minimum and maximum of a column that has a descending index and NULLs.
pub fn extremes(cluster: &Cluster) -> String {
    cluster
        .sql("DELETE FROM int8s WHERE k0 < -8e18 OR k0 > 8e18; SELECT min(k0), max(k0) FROM int8s")
}

pub fn check_extremes(cluster: &Cluster, expected: &str) {
    let (dir, options) = (DataDir::open(cluster.data_dir()).unwrap(), ScanOptions::new());
    let databases = dir.databases(&options).unwrap().list;
    let database = databases.iter().find(|it| it.name == "postgres").unwrap();
    let entries = dir.catalog(database, Columns::OfIndexes, &options).unwrap().entries;
    let index = entries.iter().find(|it| it.name == "int8s_keys").unwrap();
    let fork = |entry| Arc::new(dir.fork(entry, ForkKind::Main).unwrap());

    let (descriptor, options) = (&index.index.as_ref().unwrap().descriptor, &StreamOptions::new());
    let mut tree = Btree::open(fork(index), descriptor, options).unwrap();
    let table = Table::new(fork(index.table().unwrap()), dir.transactions());
    let mut rows = table.reader(options).unwrap();
    let found = [End::Lowest, End::Highest].map(|end| {
        match tree.probe(end, 3, |tid| Ok(rows.fetch(tid)?.is_some())).unwrap() {
            Probe::Found { value, .. } => i64::from_le_bytes(value.try_into().unwrap()).to_string(),
            other => panic!("{other:?}"),
        }
    });
    assert_eq!(found.join("|"), expected);
}
