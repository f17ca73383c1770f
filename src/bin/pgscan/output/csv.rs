//! The CSV output.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

use pgscan::Report;
use serde_json::Value;

use super::fields::{self, ROW_NAMES, SUBJECT_NAMES};
use super::{Figures, printable, text};

/// The columns do not depend on the rows, so the outputs of several runs can be concatenated.
pub fn write<T: Figures>(report: &Report<T>, out: &mut dyn Write) -> io::Result<()> {
    let names = [&SUBJECT_NAMES[..], &ROW_NAMES, &T::names()].concat();
    let is_for_terminal = io::stdout().is_terminal();
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(&names).map_err(to_io)?;
    let lines = report.rows.iter().flat_map(|row| {
        let lines = row.figures.as_ref().map_or(vec![Vec::new()], T::csv_lines);
        lines.into_iter().map(|line| fields::row(row).into_iter().chain(line).collect())
    });
    for row in lines {
        for value in names.iter().map(|name| fields::get(&row, name).unwrap_or(&Value::Null)) {
            let cell = cell(value);
            let cell = if is_for_terminal { printable(&cell) } else { Cow::from(&*cell) };
            writer.write_field(cell.as_bytes()).map_err(to_io)?;
        }
        writer.write_record(None::<&[u8]>).map_err(to_io)?;
    }
    writer.flush()
}

/// A spreadsheet would run a name such as `=1+1` as a formula. A leading apostrophe prevents that.
fn cell(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(name) if name.starts_with(['=', '+', '-', '@', '\t', '\r']) => {
            format!("'{name}").into()
        }
        _ => text(value, ""),
    }
}

/// Keeps the kind of an I/O error, so that the caller can recognize a closed pipe.
fn to_io(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    }
}
