//! Writes the results of jobs as the JSON of the `pgscan` command. This module needs the feature
//! `baseline`.
//!
//! | Result of | Written by |
//! |---|---|
//! | [`Job::verify`](crate::Job::verify) | [`Verification::write_json`] |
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

mod fields;
mod figures;

use std::collections::HashSet;
use std::io::{self, Write};
use std::{panic, thread};

use datadir::BackupInfo;
use serde_json::{Value, json};

pub use self::fields::{
    BACKUP_COLUMNS, Fields, Figures, backup_values, columns, io_fields, partitioned_totals,
    row_fields, row_lines, timestamp,
};
use self::fields::{cluster_fields, database_totals, verdict_fields};
use crate::{Advice, Report, Row, Verification};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// This limits the memory for lines that are formatted but not yet written.
const ROWS_AT_ONCE: usize = 4096;
/// Starting a thread for fewer rows than this would cost more than it saves.
const MIN_ROWS_PER_THREAD: usize = 256;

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
    let lines = report.rows.chunks(ROWS_AT_ONCE).flat_map(|rows| format_rows(rows, threads));
    array(lines, |formatted, line| formatted.map(|it| line.extend(it)), out)?;
    write!(out, ",\n  \"totals\": {{\"databases\": ")?;
    array(database_totals(report), object, out)?;
    write!(out, ", \"partitioned\": ")?;
    array(partitioned_totals(report).into_iter().map(|(.., fields)| fields), object, out)?;
    write!(out, "}},\n  \"warnings\": ")?;
    let warnings = report.warnings.iter().map(ToString::to_string).chain(more_warnings);
    array(warnings, |warning, line| Ok(serde_json::to_writer(line, &warning)?), out)?;
    for (name, value) in more_fields {
        write!(out, ",\n  \"{name}\": {value}")?;
    }
    writeln!(out, ",\n  \"io\": {}\n}}", Value::from_iter(io_fields(report.io.as_ref())))
}

/// Formats rows on several threads. With many small relations, formatting on one thread would take
/// longer than reading them.
fn format_rows<T: Figures>(rows: &[Row<T>], threads: usize) -> Vec<io::Result<Vec<u8>>> {
    let format = |row: &Row<T>| {
        let mut line = Vec::with_capacity(512);
        object(row_fields(row), &mut line).map(|()| line)
    };
    let format_all = |share: &[Row<T>]| share.iter().map(format).collect::<Vec<_>>();
    let share_size = rows.len().div_ceil(threads.max(1)).max(MIN_ROWS_PER_THREAD);
    if share_size >= rows.len() {
        return format_all(rows);
    }
    thread::scope(|scope| {
        let spawn = |share| thread::Builder::new().spawn_scoped(scope, move || format_all(share));
        let started: Vec<_> = rows.chunks(share_size).map(|share| (share, spawn(share))).collect();
        let lines = started.into_iter().flat_map(|(share, thread)| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)),
            // The system could not start a thread, so this thread does the work.
            Err(_) => format_all(share),
        });
        lines.collect()
    })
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
        (before, end) = (",\n    ", "\n  ]");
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
