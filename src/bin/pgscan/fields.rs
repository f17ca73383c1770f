//! A report as named values: the one place that decides the names which scripts depend on.

use btree_stats::IndexStats;
use pagefile::{Cluster, IoReport};
use pgscan::{RelationReport, Status};
use serde_json::{Value, json};

/// Values in the order in which they are shown. NaN is `null`.
pub type Fields = Vec<(&'static str, Value)>;

/// Names the fields of a struct after themselves.
macro_rules! fields_of {
    ($from:expr => $($field:ident),+ $(,)?) => {
        vec![$((stringify!($field), json!($from.$field))),+]
    };
}

/// Defines `statistics`, and the list of every name that it can give.
macro_rules! statistics {
    ($($kind:ident => [$($field:ident),+]),+ $(,)?) => {
        /// With repeats, where access methods share a name.
        pub const STATISTIC_NAMES: &[&str] = &[$($(stringify!($field)),+),+];

        /// The server's columns; none unless the relation is sound.
        pub fn statistics(relation: &RelationReport) -> Fields {
            match &relation.status {
                $(Status::Ok(IndexStats::$kind(stats)) => fields_of!(stats => $($field),+),)+
                _ => Fields::new(),
            }
        }
    };
}

statistics! {
    Btree => [
        version, tree_level, index_size, root_block_no, internal_pages, leaf_pages, empty_pages,
        deleted_pages, avg_leaf_density, leaf_fragmentation, zero_pages
    ],
    Hash => [
        version, bucket_pages, overflow_pages, bitmap_pages, unused_pages, live_items, dead_items,
        free_percent, zero_pages
    ],
    Gin => [version, pending_pages, pending_tuples],
}

/// The status's name, and the reason if it needs one.
pub fn status(relation: &RelationReport) -> (&'static str, Option<String>) {
    match &relation.status {
        Status::Skipped(reason) => ("skipped", Some(reason.clone())),
        Status::Damaged(problems) => ("damaged", Some(problems.to_string())),
        _ => ("ok", None),
    }
}

/// What every command says of a relation. The catalogs' fields are null for a single file.
pub fn relation(relation: &RelationReport) -> Fields {
    let (status, reason) = status(relation);
    let problems = match &relation.status {
        Status::Damaged(problems) => problems.listed(),
        _ => &[],
    };
    let problems = problems.iter().map(|problem| {
        let file = problem.path.to_string_lossy();
        json!({"fork": "main", "block": problem.block, "message": problem.message, "file": file})
    });
    vec![
        ("database", Value::Null),
        ("schema", Value::Null),
        ("name", Value::Null),
        ("kind", json!("index")),
        ("access_method", json!(relation.access_method.map(|method| method.to_string()))),
        ("table", Value::Null),
        ("parent", Value::Null),
        ("toast_of", Value::Null),
        ("tablespace", Value::Null),
        ("valid", Value::Null),
        ("path", json!(relation.path.to_string_lossy())),
        ("size", json!(relation.size)),
        ("status", json!(status)),
        ("reason", json!(reason)),
        ("problems", problems.collect()),
    ]
}

pub fn cluster(Cluster { control, consistent, as_of, .. }: &Cluster) -> Fields {
    vec![
        ("version", json!(control.version.0)),
        // A string, as many readers of JSON would round a number this large.
        ("system_identifier", json!(control.system_identifier.to_string())),
        ("as_of", json!(humantime::format_rfc3339_seconds(*as_of).to_string())),
        ("state", json!(control.state.to_string())),
        ("consistent", json!(consistent)),
        ("checksums", json!(control.checksums)),
    ]
}

pub fn io(io: Option<&IoReport>) -> Fields {
    let counters = io.map(|io| io.counters).unwrap_or_default();
    let mut fields = vec![("method", json!(io.map(|io| io.method.to_string())))];
    fields.extend(fields_of!(counters => reads, blocks, bytes, system_calls, waits));
    fields.push(("mean_distance", json!((counters.mean_distance() * 10.0).round() / 10.0)));
    fields.extend(fields_of!(counters => greatest_distance, greatest_in_flight));
    fields.push(("threads", json!(io.map_or(0, |io| io.threads))));
    fields
}
