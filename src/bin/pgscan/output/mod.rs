//! Printing a report as a table, JSON or CSV.

mod csv;
mod fields;
pub mod files;
mod grid;
pub mod json;
pub mod table;
mod text;
mod totals;

use std::io::{self, BufWriter, Write};

use clap::ValueEnum;
use pgscan::Report;
pub use pgscan::printable;

pub(crate) use self::fields::{Fields, fields_of, sums_of};
pub use self::grid::Grid;
pub use self::table::{Column, Section};
pub use self::text::{count, text, timestamp};
use crate::exit::Failure;
use crate::messages;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

/// Defines how a job's figures for one relation are shown. Scripts depend on the field names.
pub trait Figures: Sized + Sync {
    /// All names that `fields` can return. They make up the CSV header.
    const NAMES: &[&str] = &[];
    /// The tables that are printed when there are several relations.
    const SECTIONS: &[Section] = &[];

    /// Override this instead of `NAMES` if the names are combined from those of other figures.
    fn names() -> Vec<&'static str> {
        Self::NAMES.to_vec()
    }

    fn fields(&self) -> Fields;

    /// Returns the totals of a database or a partitioned relation. The list is never empty.
    fn totals(_: &[&Self]) -> Fields {
        Fields::new()
    }

    /// Returns the additional fields of each CSV line. A relation has several lines if its figures
    /// contain a list.
    fn csv_lines(&self) -> Vec<Fields> {
        vec![Fields::new()]
    }

    fn table(report: &Report<Self>, out: &mut dyn Write) -> io::Result<()> {
        match &report.rows[..] {
            [row] if report.partitioned.is_empty() => table::expanded(report, row, out),
            _ => table::sections(report, out),
        }
    }
}

pub fn print<T: Figures>(
    report: &Report<T>,
    format: Format,
    io_stats: bool,
) -> Result<(), Failure> {
    print_with(report, format, io_stats, &Fields::new(), |out| T::table(report, out))
}

/// Like [`print`], but JSON gets `extra` as additional top-level fields, and `write_table` writes
/// the table.
pub fn print_with<T: Figures>(
    report: &Report<T>,
    format: Format,
    io_stats: bool,
    extra: &Fields,
    write_table: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    to_stdout(|out| match format {
        Format::Table if messages::is_quiet() => Ok(()),
        Format::Table if io_stats => write_table(out).and_then(|()| table::io_stats(report, out)),
        Format::Table => write_table(out),
        Format::Json => json::write_with(report, extra, out),
        Format::Csv => csv::write(report, out),
    })?;
    if io_stats && format == Format::Csv {
        messages::io_stats(report);
    }
    Ok(())
}

pub fn to_stdout(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    stream(io::stdout().lock(), write)
        .map_err(|error| format!("cannot write to stdout: {error}").into())
}

/// Writes through a buffer. It is not an error if the reader closes the pipe early, as `head` does.
fn stream(
    sink: impl Write,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, sink);
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}
