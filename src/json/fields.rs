//! The fields that the results of every job have.

use std::sync::Arc;
use std::time::SystemTime;

use datadir::{BackupInfo, Database, Entry};
use jiff::civil::{DateTime, date};
use pagefile::{Cluster, IoReport};
use serde_json::{Value, json};

use crate::{CheckStatus, Omission, Report, Row, Status, Subject, Totals, Verification};

/// Named values, in the order in which they are written. NaN is stored as `null`.
pub type Fields = Vec<(&'static str, Value)>;

/// The figures of one relation as [`Fields`]. The figures of every job implement this trait.
///
/// Scripts depend on the names. A name is written as it is, so it must not have a character that
/// JSON would escape.
pub trait Figures: Sized + Sync {
    /// The names of all fields that [`row_lines`] can return for these figures, in the order of the
    /// command's CSV columns.
    const COLUMNS: &[&str] = &[];

    /// Returns the fields that these figures add to the relation's object.
    fn fields(&self) -> Fields;

    /// Returns the totals of a database or a partitioned relation. `figures` is never empty.
    fn totals(_figures: &[&Self]) -> Fields {
        Fields::new()
    }

    /// Returns the additional fields of each of the [`row_lines`]. A relation has several lines if
    /// its figures contain a list.
    fn lines(&self) -> Vec<Fields> {
        vec![Fields::new()]
    }
}

/// Makes a list of names from words.
macro_rules! names {
    ($($name:ident)+) => {
        [$(stringify!($name)),+]
    };
}

/// Makes [`Fields`] from fields of a struct, with the same names.
macro_rules! fields_of {
    ($from:expr => $($field:ident),+ $(,)?) => {
        vec![$((stringify!($field), serde_json::Value::from($from.$field))),+]
    };
}
pub(super) use {fields_of, names};

const SUBJECT_COLUMNS: [&str; 10] =
    names!(database schema name kind access_method table parent toast_of tablespace valid);
const ROW_COLUMNS: [&str; 5] = names!(path size status reason problems);

/// The names of a backup's fields, in the order of [`backup_values`].
pub const BACKUP_COLUMNS: [&str; 9] = names!(label kind start end size parent finished tool path);

/// The fields that come from the catalogs are null for a single file.
fn subject_fields(subject: &Subject) -> impl Iterator<Item = (&'static str, Value)> {
    let entry = subject.entry();
    let named = |other: Option<&Arc<Entry>>| Value::from(other.map(|it| it.qualified_name()));
    let kind = match subject {
        Subject::Database(_) => Some("database".to_owned()),
        _ => subject.kind().map(|kind| kind.to_string()),
    };
    SUBJECT_COLUMNS.into_iter().zip([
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

/// Returns the fields of one element of `relations`.
pub fn row_fields<T: Figures>(row: &Row<T>) -> Fields {
    let (name, reason, problems) = match &row.status {
        Status::Ok => ("ok", None, &[][..]),
        Status::Skipped { reason } => ("skipped", Some(reason.clone()), &[][..]),
        Status::Damaged(problems) => ("damaged", Some(problems.to_string()), problems.listed()),
    };
    let problems = problems.iter().map(|problem| {
        let (fork, file) = (problem.fork.name(), problem.path.to_string_lossy());
        let (block, message, kind) = (problem.block, &problem.message, problem.kind.name());
        json!({"fork": fork, "block": block, "message": message, "file": file, "kind": kind})
    });
    let path = row.subject.path().map(|path| path.to_string_lossy());
    let own = [path.into(), row.size.into(), name.into(), reason.into(), problems.collect()];
    let mut fields =
        Fields::with_capacity(SUBJECT_COLUMNS.len() + ROW_COLUMNS.len() + T::COLUMNS.len());
    fields.extend(subject_fields(&row.subject).chain(ROW_COLUMNS.into_iter().zip(own)));
    fields.extend(row.figures.iter().flat_map(T::fields));
    fields
}

/// Returns a row for a flat format such as CSV: one line, or one for each element of a list in its
/// figures. A line need not have all of the [`columns`].
pub fn row_lines<T: Figures>(row: &Row<T>) -> impl Iterator<Item = Fields> {
    let lines = row.figures.as_ref().map_or_else(|| vec![Fields::new()], T::lines);
    lines.into_iter().map(|line| row_fields(row).into_iter().chain(line).collect())
}

/// Returns the columns of [`row_lines`]. They do not depend on the rows, so the outputs of several
/// runs can be concatenated.
pub fn columns<T: Figures>() -> Vec<&'static str> {
    [&SUBJECT_COLUMNS[..], &ROW_COLUMNS, T::COLUMNS].concat()
}

pub(super) fn database_totals<T: Figures>(report: &Report<T>) -> Vec<Fields> {
    let has_names = report.rows.iter().any(|row| row.subject.entry().is_some());
    let groups = report.by_database().into_iter().filter(|_| has_names);
    let describe = |(database, rows): (Option<&Database>, Vec<_>)| {
        [vec![("database", database.map(|it| &*it.name).into())], totals_of(&rows).1].concat()
    };
    groups.map(describe).collect()
}

/// Returns each partitioned relation with the totals of its partitions, and with its element of
/// `totals.partitioned`.
pub fn partitioned_totals<T: Figures>(report: &Report<T>) -> Vec<(&Entry, Totals, Fields)> {
    let parents = report.by_parent().into_iter().zip(&report.partitioned);
    let describe = |((entry, rows), shared): ((_, Vec<_>), _)| {
        let (subject, (totals, fields)) = (Subject::Relation(Arc::clone(shared)), totals_of(&rows));
        (entry, totals, subject_fields(&subject).chain(fields).collect())
    };
    parents.map(describe).collect()
}

fn totals_of<T: Figures>(rows: &[&Row<T>]) -> (Totals, Fields) {
    let totals = Totals::of(rows.iter().copied());
    let mut fields = fields_of!(totals => relations, skipped, damaged, size);
    let figures: Vec<_> = rows.iter().flat_map(|row| &row.figures).collect();
    if !figures.is_empty() {
        fields.extend(T::totals(&figures));
    }
    (totals, fields)
}

pub(super) fn cluster_fields(cluster: &Cluster, backup: Option<&str>) -> Fields {
    let Cluster { control, trust, as_of, replayed_to, .. } = cluster;
    vec![
        ("version", json!(control.version.0)),
        // This is a string, because many JSON parsers would round such a large number.
        ("system_identifier", json!(control.system_identifier.to_string())),
        ("as_of", json!(timestamp(*as_of))),
        ("state", json!(control.state.to_string())),
        ("consistent", json!(trust.is_exact())),
        ("checksums", json!(control.checksums)),
        ("replayed_to", json!(replayed_to.map(|lsn| lsn.to_string()))),
        ("backup", json!(backup)),
    ]
}

/// Returns the fields of `io`, from [`Report::io`].
pub fn io_fields(io: Option<&IoReport>) -> Fields {
    let counters = io.map(|io| io.counters).unwrap_or_default();
    let mut fields = vec![("method", json!(io.map(|io| io.method.to_string())))];
    fields.extend(fields_of!(counters => reads, blocks, bytes, system_calls, waits));
    fields.push(("mean_distance", json!((counters.mean_distance() * 10.0).round() / 10.0)));
    fields.extend(fields_of!(counters => greatest_distance, greatest_in_flight));
    fields.push(("threads", json!(io.map_or(0, |io| io.threads))));
    fields
}

/// Returns the top-level fields `checks` and `omissions`.
pub(super) fn verdict_fields(verification: &Verification) -> Fields {
    let check = |(name, status): (&'static str, &CheckStatus)| {
        let reason = match status {
            CheckStatus::NotChecked { reason } => Some(reason),
            _ => None,
        };
        (name, json!({"result": status.name(), "reason": reason}))
    };
    let omission = |Omission { subject, check, reason, .. }: &Omission| {
        json!({
            "database": subject.database().map(|it| &it.name),
            "schema": subject.entry().map(|it| &*it.schema),
            "name": subject.entry().map(|it| &it.name),
            "path": subject.path().map(|it| it.to_string_lossy()),
            "check": check.name(),
            "reason": reason,
        })
    };
    vec![
        ("checks", Value::from_iter(verification.checks.iter().map(check))),
        ("omissions", verification.omissions.iter().map(omission).collect()),
    ]
}

/// Returns the values of one element of `backups`. [`BACKUP_COLUMNS`] has their names.
pub fn backup_values(backup: &BackupInfo) -> [Value; 9] {
    [
        json!(backup.label),
        json!(backup.kind.name()),
        json!(backup.start.map(timestamp)),
        json!(backup.end.map(timestamp)),
        json!(backup.size),
        json!(backup.parent),
        json!(backup.is_finished),
        json!(backup.tool),
        json!(backup.path.to_string_lossy()),
    ]
}

/// Formats a time in UTC and whole seconds, as in `2026-01-31T02:00:07Z`. All times in the JSON
/// have this form.
pub fn timestamp(time: SystemTime) -> String {
    // A control file can hold any time up to the end of 9999, and `jiff::Timestamp` ends a day
    // earlier.
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let utc = DateTime::from(date(1970, 1, 1)).saturating_add(since_epoch);
    format!("{utc:.0}Z")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The expected values are those of `date -u -d @SECONDS +%FT%TZ`.
    #[test]
    fn timestamps_have_whole_seconds_up_to_the_year_9999() {
        for (milliseconds, text) in [
            (0, "1970-01-01T00:00:00Z"),
            (1_769_824_807_999, "2026-01-31T02:00:07Z"),
            (253_402_300_799_000, "9999-12-31T23:59:59Z"),
        ] {
            assert_eq!(
                timestamp(SystemTime::UNIX_EPOCH + Duration::from_millis(milliseconds)),
                text
            );
        }
    }
}
