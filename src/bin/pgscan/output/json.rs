//! The JSON output. It is written one relation at a time, each on its own line.

use std::io::{self, Write};
use std::{panic, thread};

use pgscan::{Report, Row};
use serde_json::Value;

use super::fields::{self, Fields};
use super::{Figures, totals};

/// This limits the memory for lines that are formatted but not yet written.
const ROWS_AT_ONCE: usize = 4096;
/// Starting a thread for fewer rows than this would cost more than it saves.
const MIN_ROWS_PER_THREAD: usize = 256;

pub fn write<T: Figures>(report: &Report<T>, out: &mut dyn Write) -> io::Result<()> {
    write_with(report, &Fields::new(), out)
}

/// Like [`write`], with `extra` as additional top-level fields. Their names must not need escaping.
pub fn write_with<T: Figures>(
    report: &Report<T>,
    extra: &Fields,
    out: &mut dyn Write,
) -> io::Result<()> {
    let cluster = report
        .cluster
        .as_ref()
        .map(|cluster| Value::from_iter(fields::cluster(cluster, report.backup.as_deref())));
    write!(out, "{{\n  \"pgscan_version\": \"{}\",", env!("CARGO_PKG_VERSION"))?;
    write!(out, "\n  \"cluster\": {},\n  \"relations\": ", Value::from(cluster))?;
    let threads = report.io.as_ref().map_or(1, |io| io.threads);
    let lines = report.rows.chunks(ROWS_AT_ONCE).flat_map(|rows| format_rows(rows, threads));
    array(lines, |formatted, line| formatted.map(|it| line.extend(it)), out)?;
    write!(out, ",\n  \"totals\": {{\"databases\": ")?;
    array(totals::of_databases(report), object, out)?;
    write!(out, ", \"partitioned\": ")?;
    array(totals::of_parents(report).into_iter().map(|(.., fields)| fields), object, out)?;
    write!(out, "}},\n  \"warnings\": ")?;
    array(&report.warnings, |warning, line| Ok(serde_json::to_writer(line, warning)?), out)?;
    for (name, value) in extra {
        write!(out, ",\n  \"{name}\": {value}")?;
    }
    writeln!(out, ",\n  \"io\": {}\n}}", Value::from_iter(fields::io(report.io.as_ref())))
}

/// Formats rows on several threads. With many small relations, formatting on one thread would take
/// longer than reading them.
fn format_rows<T: Figures>(rows: &[Row<T>], threads: usize) -> Vec<io::Result<Vec<u8>>> {
    let format = |row: &Row<T>| {
        let mut line = Vec::with_capacity(512);
        object(fields::row(row), &mut line).map(|()| line)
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
