//! The relations that the experiments read. A server builds them if there is one; otherwise they
//! are generated.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, iter};

use btree_stats::{AccessMethod, IndexFold, IndexStats};
use fastrand::Rng;
use pagefile::{Findings, Fork, Layout, MajorVersion, PageChecks};
use serde_json::{Value, json};

use crate::generate::btree::Built;
use crate::generate::heap::Heap;
use crate::generate::{btree, hash};
use crate::{Lab, Server, short};

/// This number has no factor in common with the row count of any table of experiment 4.
const JUMP: u64 = 7_919;
/// Increase this whenever the generators' output changes, so that files of earlier runs are not
/// reused.
const GENERATION: u32 = 2;
const OWN: &str = "own";

/// A table or an index.
#[derive(Debug)]
pub struct Relation {
    /// Its name on the server.
    pub name: String,
    /// The paths of its segment files.
    pub files: Vec<PathBuf>,
    /// The same files as a storage for read streams, which verifies checksums.
    pub fork: Arc<Fork>,
}

/// An index, with the statistics that the server or the generator gave for it.
#[derive(Debug)]
pub struct Index {
    /// The index.
    pub relation: Relation,
    access_method: AccessMethod,
    expected: Value,
}

/// The indexes of experiment 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexKind {
    /// A primary key of `bigint`.
    Key,
    /// On a timestamp.
    Timestamp,
    /// On a float.
    Float,
    /// On three columns.
    Three,
    /// A hash index on `bigint`.
    Hash,
}

/// How the order of an index's keys relates to the order of the table's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The orders are the same.
    Sequential,
    /// Consecutive keys are a fixed number of rows apart.
    Periodic,
    /// The orders are unrelated.
    Random,
}

/// The columns of the tables that are read through an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowShape {
    /// One integer.
    One,
    /// Three integers, all in the index.
    Three,
    /// A `bigint`, and 200 characters.
    WithPayload,
}

impl Relation {
    /// Returns the segment files of the fork whose first segment is `first`.
    pub fn segments(first: &Path) -> Vec<PathBuf> {
        let later = (1..).map(|segment| first.with_extension(segment.to_string()));
        iter::once(first.into()).chain(later.take_while(|it| it.exists())).collect()
    }

    fn open(name: &str, first: &Path, checksums: bool) -> Self {
        let fork = Fork::open(first, PageChecks::new(Layout::default()).checksums(checksums));
        let fork = fork.unwrap_or_else(|why| panic!("{}: {why}", first.display()));
        Self { name: name.into(), files: Self::segments(first), fork: fork.into() }
    }
}

impl Index {
    /// Returns whether this is the index named by `PGSCAN_BENCH_INDEX`.
    pub fn is_own(&self) -> bool {
        self.relation.name == OWN
    }

    /// Returns the server that has this index, if there is one.
    pub fn server<'a>(&self, lab: &'a Lab) -> Option<&'a Server> {
        if self.is_own() { None } else { lab.server() }
    }

    /// Panics unless a row of JSON has the expected statistics.
    pub fn check_row(&self, row: &Value) {
        let differences = testkit::differences(self.expected.as_object().expect("a row"), row);
        assert!(differences.is_empty(), "{}: {differences:#?}", self.relation.name);
    }

    /// Returns an empty fold for this index.
    pub fn fold(&self) -> IndexFold {
        IndexFold::new(self.access_method, MajorVersion::NEWEST).expect("it has statistics")
    }

    /// Panics unless a fold of all pages gives the expected statistics.
    pub fn check(&self, fold: &IndexFold) {
        let stats = fold.finish(&self.relation.fork, &mut Findings::default());
        self.check_row(&row(stats.expect("the index was found to be damaged")));
    }

    /// Returns the query that gives the server's statistics as a row of JSON.
    pub fn query(&self) -> String {
        let infix = if self.access_method == AccessMethod::Hash { "hash" } else { "" };
        format!("SELECT row_to_json(pgstat{infix}index('{}'));", self.relation.name)
    }

    /// Checks the result of [`query`](Self::query).
    pub fn check_text(&self, row: &str) {
        self.check_row(&serde_json::from_str(row).expect("the server gave no JSON"));
    }
}

fn row(stats: IndexStats) -> Value {
    macro_rules! columns {
        ($stats:ident: $($column:ident)*) => { json!({ $(stringify!($column): $stats.$column),* }) };
    }
    match stats {
        IndexStats::Btree(it) => columns!(it: version tree_level index_size root_block_no
            internal_pages leaf_pages empty_pages deleted_pages avg_leaf_density leaf_fragmentation),
        IndexStats::Hash(it) => columns!(it: version bucket_pages overflow_pages bitmap_pages
            unused_pages live_items dead_items free_percent),
        _ => panic!("the experiments are on B-tree and hash indexes"),
    }
}

impl Lab {
    /// Returns an index of experiment 3, which is built on first use.
    pub fn index(&self, kind: IndexKind, rows: u64, built: Built) -> Index {
        let table = format!("{kind}_{}_{built}", short(rows)).to_lowercase();
        let name = format!("{table}_index");
        let (path, expected) = if let Some(server) = self.server() {
            server.build(&table, &index_script(&table, kind, rows, built));
            (server.path(&name), json!(server.cluster().relation(&name).stats))
        } else {
            let tid_of = |row| Heap { rows, data_size: 8 }.tid(row);
            self.generated(&name, |path| match kind {
                IndexKind::Hash => hash::write(path, rows),
                IndexKind::Three => btree::write(path, rows, 24, built, tid_of),
                _ => btree::write(path, rows, 8, built, tid_of),
            })
        };
        let is_hash = kind == IndexKind::Hash;
        let access_method = if is_hash { AccessMethod::Hash } else { AccessMethod::Btree };
        Index { relation: Relation::open(&name, &path, true), access_method, expected }
    }

    /// Deletes an index of experiment 3 and its table, unless the data is to be kept.
    pub fn discard(&self, index: &Index) {
        if let Some(server) = index.server(self).filter(|_| !self.settings.keeps_data) {
            let table = index.relation.name.trim_end_matches("_index");
            server.sql(&format!("DROP TABLE {table}; CHECKPOINT"));
        }
    }

    /// Returns the index named by `PGSCAN_BENCH_INDEX`. There is no independent source for its
    /// statistics, so the benchmark can only check that all cells agree.
    pub fn own_index(&self) -> Option<Index> {
        let path = self.settings.own_index.as_ref()?;
        let stats = btree_stats::index_stats(path)
            .unwrap_or_else(|why| panic!("PGSCAN_BENCH_INDEX: {why}"));
        let checksums =
            pagefile::Relation::open(path).is_ok_and(|it| it.fork().verifies_checksums());
        let is_hash = matches!(stats, IndexStats::Hash(_));
        let access_method = if is_hash { AccessMethod::Hash } else { AccessMethod::Btree };
        let relation = Relation::open(OWN, path, checksums);
        Some(Index { relation, access_method, expected: row(stats) })
    }

    /// Returns a table whose column `k` has the numbers from 0 up, and an index on that column.
    pub fn table_and_index(&self, columns: RowShape, rows: u64, order: Order) -> [Relation; 2] {
        let table = format!("{columns:?}_{}_{order}_table", short(rows)).to_lowercase();
        let index = format!("{table}_index");
        let paths = if let Some(server) = self.server() {
            server.build(&table, &table_script(&table, columns, rows, order));
            [server.path(&table), server.path(&index)]
        } else {
            let (data_size, key_size) = match columns {
                RowShape::One => (4, 8),
                RowShape::Three => (12, 16),
                RowShape::WithPayload => (228, 8),
            };
            let heap = Heap { rows, data_size };
            let mut keys: Vec<_> = (0..rows).collect();
            match order {
                Order::Sequential => {}
                Order::Periodic => keys.iter_mut().for_each(|key| *key = *key * JUMP % rows),
                Order::Random => Rng::with_seed(1).shuffle(&mut keys),
            }
            let write_index = |path: &Path| {
                let mut by_key: Vec<_> = (0..rows).collect();
                by_key.sort_unstable_by_key(|&row| keys[row as usize]);
                let tid_of = |key| heap.tid(by_key[key as usize]);
                btree::write(path, rows, key_size, Built::InOrder, tid_of)
            };
            let write_table = |path: &Path| {
                heap.write(path, |row| keys[row as usize]);
                Value::Null
            };
            [self.generated(&table, write_table).0, self.generated(&index, write_index).0]
        };
        [Relation::open(&table, &paths[0], true), Relation::open(&index, &paths[1], true)]
    }

    /// Returns the path of a generated file and the result of `write`, which is called only if no
    /// earlier run has left the file.
    fn generated(&self, name: &str, write: impl FnOnce(&Path) -> Value) -> (PathBuf, Value) {
        let directory = self.directory(&format!("generated-{GENERATION}/{name}"));
        // The answer is written last, so its presence shows that the file is complete.
        let (path, answer) = (directory.join("16384"), directory.join("answer.json"));
        let known = fs::read(&answer).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let expected = known.unwrap_or_else(|| {
            let expected = write(&path);
            // Without this, the command would not know how to count free space.
            fs::write(directory.join("PG_VERSION"), MajorVersion::NEWEST.to_string())
                .expect("cannot write a file");
            fs::write(answer, expected.to_string()).expect("cannot write a file");
            expected
        });
        (path, expected)
    }
}

fn index_script(table: &str, kind: IndexKind, rows: u64, built: Built) -> String {
    let (values, method, columns) = match kind {
        IndexKind::Key => ("i AS a", "btree", "a"),
        IndexKind::Timestamp => ("timestamp '2025-01-01' + i * interval '1 s' AS a", "btree", "a"),
        IndexKind::Float => ("i * float8 '0.37' AS a", "btree", "a"),
        IndexKind::Three => ("i % 1000 AS a, i AS b, i * float8 '0.37' AS c", "btree", "a, b, c"),
        IndexKind::Hash => ("i AS a", "hash", "a"),
    };
    let unique = if kind == IndexKind::Key { "UNIQUE" } else { "" };
    let index =
        format!("CREATE {unique} INDEX {table}_index ON {table} USING {method} ({columns})");
    let select =
        format!("SELECT {values} FROM (SELECT generate_series(1::bigint, {rows}) i) numbers");
    match built {
        Built::InOrder => format!("CREATE TABLE {table} AS {select}; {index}"),
        Built::ByRandomInserts => format!(
            "CREATE TABLE {table} AS {select} WITH NO DATA; {index}; SET work_mem = '1GB';
             INSERT INTO {table} {select} ORDER BY hashint8extended(i, 1)"
        ),
    }
}

fn table_script(table: &str, columns: RowShape, rows: u64, order: Order) -> String {
    let k = match order {
        Order::Sequential => "i".into(),
        Order::Periodic => format!("i * {JUMP} % {rows}"),
        Order::Random => "row_number() OVER (ORDER BY hashint8extended(i, 1)) - 1".into(),
    };
    let (rest, key) = match columns {
        RowShape::One => ("::int AS k", "k"),
        RowShape::Three => ("::int AS k, hashint8(i) AS b, hashint8(-i) AS c", "k, b, c"),
        RowShape::WithPayload => (" AS k, i AS b, i AS c, repeat('x', 200) AS payload", "k"),
    };
    format!(
        "CREATE TABLE {table} AS SELECT ({k}){rest} FROM generate_series(0, {rows}::bigint - 1) i ORDER BY i;
         CREATE INDEX {table}_index ON {table} ({key})"
    )
}

impl fmt::Display for IndexKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
