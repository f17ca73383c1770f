//! A report as a table, JSON or CSV.

mod csv;
mod fields;
mod grid;
pub mod json;
pub mod table;
mod totals;

use std::borrow::Cow;
use std::io::{self, BufWriter, Write};

use clap::ValueEnum;
use pgscan::Report;
use serde_json::Value;

pub(crate) use self::fields::{Fields, fields_of};
pub use self::grid::Grid;
pub use self::table::{Column, Section};
pub use self::totals::Total;
use crate::Failure;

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
    /// What stands under `totals`, for a database or a partitioned relation.
    const TOTALS: &[(&str, Total)] = &[];
    /// The tables for several relations.
    const SECTIONS: &[Section] = &[];

    /// For figures whose names are put together from those of others.
    fn names() -> Vec<&'static str> {
        Self::NAMES.to_vec()
    }

    fn fields(&self) -> Fields;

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
    to_stdout(|out| {
        match format {
            Format::Table => T::table(report, out)?,
            Format::Json => json::write(report, out)?,
            Format::Csv => csv::write(report, out)?,
        }
        match format {
            Format::Table if io_stats => table::io_stats(report, out),
            Format::Csv if io_stats => table::io_stats(report, &mut io::stderr()),
            _ => Ok(()),
        }
    })
}

pub fn to_stdout(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        // A reader that has seen enough, such as `head`, is no error.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write the results: {error}").into())
        }
        _ => Ok(()),
    }
}

/// As psql prints it: no quotes, and no `.0` on a whole number.
pub fn text<'a>(value: &'a Value, null: &'a str) -> Cow<'a, str> {
    match value {
        Value::Null => null.into(),
        Value::String(text) => text.into(),
        Value::Array(items) if items.is_empty() => "".into(),
        Value::Number(number) if number.is_f64() => {
            number.as_f64().unwrap_or_default().to_string().into()
        }
        other => other.to_string().into(),
    }
}

/// Whether a terminal would obey it: a control character, or one that reorders text.
pub fn is_obeyed(it: char) -> bool {
    it.is_control() || matches!(it, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

/// Spells out what a terminal would obey.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_obeyed) {
        return text.into();
    }
    let spell =
        |it: char| if is_obeyed(it) { it.escape_default().to_string() } else { it.to_string() };
    text.chars().map(spell).collect::<String>().into()
}
