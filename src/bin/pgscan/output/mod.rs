//! Printing a report as a table, JSON or CSV.

pub mod documents;
pub mod files;
mod grid;
pub mod prometheus;
pub mod table;

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

use clap::ValueEnum;
use pgscan::json::{self, Figures};
use pgscan::{Report, printable};
use serde_json::Value;

pub use self::grid::Grid;
pub use self::table::{Section, Tabular, TextColumn, count, text};
use crate::messages;
use crate::process::Failure;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

/// Prints a report. The two functions write the formats that differ between commands.
pub fn print<T: Figures>(
    report: &Report<T>,
    format: Format,
    io_stats: bool,
    write_table: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    write_json: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    to_stdout(|out| match format {
        Format::Table if messages::is_quiet() => Ok(()),
        Format::Table => {
            table::preface(report, out)?;
            write_table(out)?;
            if io_stats { table::io_stats(report, out) } else { Ok(()) }
        }
        Format::Json => write_json(out),
        Format::Csv => write_csv(report, out),
    })?;
    if io_stats && format == Format::Csv {
        messages::io_stats(report);
    }
    Ok(())
}

pub fn to_stdout(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    files::stream(io::stdout().lock(), write)
        .map_err(|error| format!("cannot write to stdout: {error}").into())
}

fn write_csv<T: Figures>(report: &Report<T>, out: &mut dyn Write) -> io::Result<()> {
    let names = json::columns::<T>();
    let is_for_terminal = io::stdout().is_terminal();
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(&names).map_err(to_io)?;
    for line in report.rows.iter().flat_map(json::row_lines) {
        for value in names.iter().map(|name| table::get(&line, name).unwrap_or(&Value::Null)) {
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
