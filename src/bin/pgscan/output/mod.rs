//! A report as a table, JSON or CSV.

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
pub use self::text::{count, text};
use crate::exit::Failure;
use crate::messages;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

/// How a job's figures for one relation are shown. Scripts depend on the names.
pub trait Figures: Sized + Sync {
    /// Every name that `fields` can give, for CSV's header.
    const NAMES: &[&str] = &[];
    /// The tables for several relations.
    const SECTIONS: &[Section] = &[];

    /// For figures whose names are put together from those of others.
    fn names() -> Vec<&'static str> {
        Self::NAMES.to_vec()
    }

    fn fields(&self) -> Fields;

    /// The totals of a database or a partitioned relation. There is at least one item in the list.
    fn totals(_: &[&Self]) -> Fields {
        Fields::new()
    }

    /// Further fields for each of the relation's lines in CSV, where its figures hold a list.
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

/// Like [`print`], with `extra` as further top-level fields in JSON and `write_table` for the table.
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

/// Writes through a buffer. A reader that has seen enough, such as `head`, is no error.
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
