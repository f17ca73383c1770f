//! JSON. It is written a relation at a time, each on a line of its own.

use std::io::{self, Write};

use pagefile::parallel;
use pgscan::{Report, Row};
use serde_json::Value;

use super::fields::{self, Fields};
use super::{Figures, totals};

const ROWS_AT_ONCE: usize = 4096;

pub fn write<T: Figures>(report: &Report<T>, out: &mut dyn Write) -> io::Result<()> {
    let cluster = report.cluster.as_ref().map(|cluster| Value::from_iter(fields::cluster(cluster)));
    write!(out, "{{\n  \"pgscan_version\": \"{}\",", env!("CARGO_PKG_VERSION"))?;
    write!(out, "\n  \"cluster\": {},\n  \"relations\": ", Value::from(cluster))?;
    let threads = report.io.as_ref().map_or(1, |io| io.threads);
    let format = |row: &Row<T>| {
        let mut line = Vec::with_capacity(512);
        object(fields::row(row), &mut line).map(|()| line)
    };
    let lines =
        report.rows.chunks(ROWS_AT_ONCE).flat_map(|rows| parallel::map(rows, threads, format));
    let write_rows = || array(lines, |formatted, line| formatted.map(|it| line.extend(it)), out);
    let (written, of_databases) =
        parallel::join(threads, write_rows, || totals::of_databases(report));
    written?;
    write!(out, ",\n  \"totals\": {{\"databases\": ")?;
    array(of_databases, object, out)?;
    write!(out, ", \"partitioned\": ")?;
    array(totals::of_parents(report).into_iter().map(|(_, fields)| fields), object, out)?;
    write!(out, "}},\n  \"warnings\": ")?;
    array(&report.warnings, |warning, line| Ok(serde_json::to_writer(line, warning)?), out)?;
    writeln!(out, ",\n  \"io\": {}\n}}", Value::from_iter(fields::io(report.io.as_ref())))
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

/// The names need no escapes.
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
