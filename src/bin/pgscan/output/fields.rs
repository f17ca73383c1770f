//! The fields that the output of every command has. Scripts depend on their names.

use datadir::Entry;
use pagefile::{Cluster, IoReport};
use pgscan::{Row, Status, Subject};
use serde_json::{Value, json};

use super::{Figures, timestamp};

/// Named values, in the order in which they are shown. NaN is stored as `null`.
pub type Fields = Vec<(&'static str, Value)>;

/// Makes [`Fields`] from fields of a struct, with the same names.
macro_rules! fields_of {
    ($from:expr => $($field:ident),+ $(,)?) => {
        vec![$((stringify!($field), serde_json::Value::from($from.$field))),+]
    };
}
pub(crate) use fields_of;

/// Makes [`Fields`] from the sums of fields over a list of structs, with the same names.
macro_rules! sums_of {
    ($all:expr => $($field:ident),+ $(,)?) => {
        vec![$((stringify!($field), $all.iter().map(|it| u64::from(it.$field)).sum::<u64>().into())),+]
    };
}
pub(crate) use sums_of;

pub fn get<'a>(fields: &'a Fields, name: &str) -> Option<&'a Value> {
    fields.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
}

/// Returns the name of the status, and the reason if the status is not `ok`.
pub fn status(status: &Status) -> (&'static str, Option<String>) {
    match status {
        Status::Skipped { reason, .. } => ("skipped", Some(reason.clone())),
        Status::Damaged(problems) => ("damaged", Some(problems.to_string())),
        _ => ("ok", None),
    }
}

pub const SUBJECT_NAMES: [&str; 10] = [
    "database",
    "schema",
    "name",
    "kind",
    "access_method",
    "table",
    "parent",
    "toast_of",
    "tablespace",
    "valid",
];
pub const ROW_NAMES: [&str; 5] = ["path", "size", "status", "reason", "problems"];

/// The fields that come from the catalogs are null for a single file.
pub fn subject(subject: &Subject) -> impl Iterator<Item = (&'static str, Value)> {
    let entry = subject.entry();
    let named =
        |other: Option<&std::sync::Arc<Entry>>| Value::from(other.map(|it| it.qualified_name()));
    let kind = match subject {
        Subject::Database(_) => Some("database".to_owned()),
        _ => subject.kind().map(|kind| kind.to_string()),
    };
    SUBJECT_NAMES.into_iter().zip([
        subject.database().map(|database| &*database.name).into(),
        entry.map(|entry| &*entry.schema).into(),
        entry.map(|entry| &*entry.name).into(),
        kind.into(),
        subject.access_method().into(),
        named(entry.and_then(|entry| entry.table())),
        named(entry.and_then(|entry| entry.parent.as_ref())),
        named(entry.and_then(|entry| entry.toast_of())),
        entry.map(|entry| &*entry.tablespace.name).into(),
        entry.and_then(|entry| Some(entry.index.as_ref()?.valid)).into(),
    ])
}

pub fn row<T: Figures>(row: &Row<T>) -> Fields {
    let (name, reason) = status(&row.status);
    let problems = match &row.status {
        Status::Damaged(problems) => problems.listed(),
        _ => &[],
    };
    let problems = problems.iter().map(|problem| {
        let (fork, file) = (problem.fork.name(), problem.path.to_string_lossy());
        let (block, message, kind) = (problem.block, &problem.message, problem.kind.name());
        json!({"fork": fork, "block": block, "message": message, "file": file, "kind": kind})
    });
    let path = row.subject.path().map(|path| path.to_string_lossy());
    let own = [path.into(), row.size.into(), name.into(), reason.into(), problems.collect()];
    let mut fields = Fields::with_capacity(SUBJECT_NAMES.len() + ROW_NAMES.len() + T::NAMES.len());
    fields.extend(subject(&row.subject).chain(ROW_NAMES.into_iter().zip(own)));
    fields.extend(row.figures.iter().flat_map(T::fields));
    fields
}

pub fn cluster(cluster: &Cluster, backup: Option<&str>) -> Fields {
    let Cluster { control, consistent, as_of, replayed_to, .. } = cluster;
    vec![
        ("version", json!(control.version.0)),
        // This is a string, because many JSON parsers would round such a large number.
        ("system_identifier", json!(control.system_identifier.to_string())),
        ("as_of", json!(timestamp(*as_of))),
        ("state", json!(control.state.to_string())),
        ("consistent", json!(consistent)),
        ("checksums", json!(control.checksums)),
        ("replayed_to", json!(replayed_to.map(|lsn| lsn.to_string()))),
        ("backup", json!(backup)),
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
