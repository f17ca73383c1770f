//! Writes the results of jobs as the JSON of the `pgscan` command. This module needs the feature
//! `baseline`.
//!
//! | Result of | Written by |
//! |---|---|
//! | [`Job::verify`](crate::Job::verify), [`Job::verify_all`](crate::Job::verify_all) | [`Verification::write_json`] |
//! | [`Job::report_and_verify`](crate::Job::report_and_verify) | [`Report::write_json_with_checks`] |
//! | any other job | [`Report::write_json`] |
//! | [`datadir::list_backups`] | [`write_backups`] |
//!
//! ```
//! use pgscan::{Baseline, Input, Job, ReportOptions};
//!
//! # let (copy, _) = testkit::cluster_fixtures::unpack(18);
//! # let path = &copy.path;
//! let input = Input::open(path)?;
//! let mut json = Vec::new();
//! Job::new(&input).report(&ReportOptions::new())?.write_json(&mut json)?;
//! let baseline = Baseline::from_json(&json[..])?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each relation is written separately, on its own line, so wrap a file in a
//! [`BufWriter`](io::BufWriter). Warnings are written as the report has them. The command first
//! appends a hint to those that one of its flags can resolve.
//!
//! The other functions here return the same names and values as [`Fields`], for other formats.

mod figures;

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::SystemTime;

use datadir::{BackupInfo, Database, Entry, Recoverable};
use jiff::civil::{DateTime, date};
use pagefile::{Cluster, IoReport, parallel};
use serde_json::{Value, json};

use crate::{Advice, CheckStatus, Omission, Report, Row, Status, Subject, Totals, Verification};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// This limits the memory for lines that are formatted but not yet written.
const ROWS_AT_ONCE: usize = 4096;
/// Starting a thread for fewer rows than this would cost more than it saves.
const ROWS_PER_PIECE: usize = 256;
const BETWEEN_ELEMENTS: &str = ",\n    ";

impl<T: Figures> Report<T> {
    /// Writes the report as [JSON](crate::json), as the command of the same name as the job does.
    ///
    /// # Errors
    /// Returns the writer's error.
    pub fn write_json(&self, mut out: impl Write) -> io::Result<()> {
        write(self, [], Fields::new(), &mut out)
    }
}

impl Report<Advice> {
    /// Writes both results of [`Job::report_and_verify`](crate::Job::report_and_verify) as
    /// [JSON](crate::json), as `pgscan report --verify` does. This adds the checks and omissions of
    /// `verification`, and those of its warnings that the report lacks.
    ///
    /// # Errors
    /// Returns the writer's error.
    pub fn write_json_with_checks(
        &self,
        verification: &Verification,
        mut out: impl Write,
    ) -> io::Result<()> {
        let known: HashSet<_> = self.warnings.iter().map(ToString::to_string).collect();
        let warnings = verification.report.warnings.iter().map(ToString::to_string);
        write(
            self,
            warnings.filter(|it| !known.contains(it)),
            verdict_fields(verification),
            &mut out,
        )
    }
}

impl Verification {
    /// Writes the report, the checks and the omissions as [JSON](crate::json), as `pgscan verify`
    /// does.
    ///
    /// # Errors
    /// Returns the writer's error.
    pub fn write_json(&self, mut out: impl Write) -> io::Result<()> {
        write(&self.report, [], verdict_fields(self), &mut out)
    }
}

/// Writes a list of backups, as `pgscan backups` does.
///
/// # Errors
/// Returns the writer's error.
pub fn write_backups(backups: &[BackupInfo], mut out: impl Write) -> io::Result<()> {
    let object = |backup| Value::from_iter(BACKUP_COLUMNS.into_iter().zip(backup_values(backup)));
    let backups: Value = backups.iter().map(object).collect();
    writeln!(out, "{:#}", json!({"pgscan_version": VERSION, "backups": backups}))
}

fn write<T: Figures>(
    report: &Report<T>,
    more_warnings: impl IntoIterator<Item = String>,
    more_fields: Fields,
    out: &mut dyn Write,
) -> io::Result<()> {
    let cluster = report
        .cluster
        .as_ref()
        .map(|cluster| Value::from_iter(cluster_fields(cluster, report.backup.as_deref())));
    write!(out, "{{\n  \"pgscan_version\": \"{VERSION}\",")?;
    write!(out, "\n  \"cluster\": {},\n  \"relations\": ", Value::from(cluster))?;
    let threads = report.io.as_ref().map_or(1, |io| io.threads);
    // With many small relations, formatting on one thread would take longer than reading them.
    let format = |rows: &[Row<T>]| {
        parallel::map_each(&Vec::from_iter(rows.chunks(ROWS_PER_PIECE)), threads, |it| {
            format_rows(it)
        })
    };
    let pieces = report.rows.chunks(ROWS_AT_ONCE).flat_map(format);
    array(pieces, |piece, line| piece.map(|it| line.extend(it)), out)?;
    write!(out, ",\n  \"totals\": {{\"databases\": ")?;
    array(database_totals(report), object, out)?;
    write!(out, ", \"partitioned\": ")?;
    array(partitioned_totals(report).into_iter().map(|(.., fields)| fields), object, out)?;
    write!(out, "}},\n  \"warnings\": ")?;
    let warnings = report.warnings.iter().map(ToString::to_string).chain(more_warnings);
    array(warnings, |warning, line| Ok(serde_json::to_writer(line, &warning)?), out)?;
    write!(out, ",\n  \"not_verified\": ")?;
    array(report.not_verified(), |it, line| Ok(serde_json::to_writer(line, &it.message)?), out)?;
    for (name, value) in more_fields {
        write!(out, ",\n  \"{name}\": {value}")?;
    }
    writeln!(out, ",\n  \"io\": {}\n}}", Value::from_iter(io_fields(report.io.as_ref())))
}

/// Formats consecutive elements of an array.
fn format_rows<T: Figures>(rows: &[Row<T>]) -> io::Result<Vec<u8>> {
    let mut lines = Vec::with_capacity(512 * rows.len());
    for row in rows {
        lines.extend(if lines.is_empty() { "" } else { BETWEEN_ELEMENTS }.as_bytes());
        object(row_fields(row), &mut lines)?;
    }
    Ok(lines)
}

fn array<T>(
    items: impl IntoIterator<Item = T>,
    write: impl Fn(T, &mut Vec<u8>) -> io::Result<()>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (mut line, mut before, mut end) = (Vec::new(), "[\n    ", "[]");
    for item in items {
        line.clear();
        line.extend(before.as_bytes());
        write(item, &mut line)?;
        out.write_all(&line)?;
        (before, end) = (BETWEEN_ELEMENTS, "\n  ]");
    }
    out.write_all(end.as_bytes())
}

/// Writes one object. The field names must not need escaping.
fn object(fields: Fields, line: &mut Vec<u8>) -> io::Result<()> {
    let mut before = "{\"";
    for (name, value) in &fields {
        [before, name, "\":"].iter().for_each(|part| line.extend(part.as_bytes()));
        serde_json::to_writer(&mut *line, value)?;
        before = ",\"";
    }
    line.push(b'}');
    Ok(())
}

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

    /// Returns the text of the field `reason`, for a row whose status gives none.
    fn reason(&self) -> Option<&str> {
        None
    }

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
use {fields_of, names};

const SUBJECT_COLUMNS: [&str; 10] =
    names!(database schema name kind access_method table parent toast_of tablespace valid);
const ROW_COLUMNS: [&str; 5] = names!(path size status reason problems);

/// The names of a backup's fields, in the order of [`backup_values`].
pub const BACKUP_COLUMNS: [&str; 10] =
    names!(label kind start end size parent finished tool path stored_size);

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
        Status::Ok => ("ok", row.figures.as_ref().and_then(T::reason).map(str::to_owned), &[][..]),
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

fn database_totals<T: Figures>(report: &Report<T>) -> Vec<Fields> {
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

fn cluster_fields(cluster: &Cluster, backup: Option<&str>) -> Fields {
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

/// Returns the fields `checks`, `omissions` and `recoverable`, and `backups` if there are several.
fn verdict_fields(verification: &Verification) -> Fields {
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
    let recoverable = |it: Recoverable| {
        let (from, to, to_lsn) = (timestamp(it.from), timestamp(it.to), it.to_lsn.to_string());
        json!({"from": from, "to": to, "to_lsn": to_lsn, "timeline": it.timeline})
    };
    let mut fields = vec![
        ("checks", Value::from_iter(verification.checks.iter().map(check))),
        ("omissions", verification.omissions.iter().map(omission).collect()),
        ("recoverable", verification.recoverable.map(recoverable).into()),
    ];
    if !verification.backups.is_empty() {
        fields.push(("backups", verification.backups.iter().map(backup_verdict).collect()));
    }
    fields
}

/// Returns one element of `backups` in the JSON of `pgscan verify --all`.
fn backup_verdict(verification: &Verification) -> Value {
    let report = &verification.report;
    let damaged = report.rows.iter().map(|row| Value::from_iter(row_fields(row)));
    let fields = [
        ("label", json!(report.backup)),
        ("as_of", json!(report.cluster.as_ref().map(|it| timestamp(it.as_of)))),
        ("damaged", damaged.collect()),
        ("not_verified", report.not_verified().map(|it| &*it.message).collect()),
    ];
    fields.into_iter().chain(verdict_fields(verification)).collect()
}

/// Returns the values of one element of `backups`. [`BACKUP_COLUMNS`] has their names.
pub fn backup_values(backup: &BackupInfo) -> [Value; 10] {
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
        json!(backup.stored_size),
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
