//! The default output: tables for people to read.

use std::borrow::Cow;
use std::io::{self, Write};

use datadir::Quoted;
use pgscan::json::{self, Fields, Figures};
use pgscan::{Report, Row, Status, printable};
use serde_json::Value;

use super::grid::Grid;
use crate::size::human;

/// Defines how a job's figures are shown to people.
pub trait Tabular: Figures {
    /// The tables that are printed when there are several relations.
    const SECTIONS: &[Section] = &[];

    fn table(report: &Report<Self>, out: &mut dyn Write) -> io::Result<()> {
        match &report.rows[..] {
            [row] if report.partitioned.is_empty() => expanded(report, row, out),
            _ => sections(report, out),
        }
    }
}

/// One table of the output.
pub struct Section {
    /// The title of the first column, which holds the names.
    pub title: &'static str,
    /// A row belongs to this table if it has this field.
    pub having: &'static str,
    pub columns: &'static [TextColumn],
}

pub struct TextColumn {
    title: &'static str,
    field: &'static str,
    style: Style,
    is_optional: bool,
}

#[derive(PartialEq)]
enum Style {
    Text,
    Number,
    Bytes,
    Percent,
}

impl TextColumn {
    pub const fn text(title: &'static str, field: &'static str) -> Self {
        Self { title, field, style: Style::Text, is_optional: false }
    }

    pub const fn number(title: &'static str, field: &'static str) -> Self {
        Self { style: Style::Number, ..Self::text(title, field) }
    }

    pub const fn bytes(title: &'static str, field: &'static str) -> Self {
        Self { style: Style::Bytes, ..Self::text(title, field) }
    }

    pub const fn percent(title: &'static str, field: &'static str) -> Self {
        Self { style: Style::Percent, ..Self::text(title, field) }
    }

    /// Lets the column be left out if the terminal is too narrow.
    pub const fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    fn cell(&self, fields: &Fields) -> String {
        match (&self.style, get(fields, self.field)) {
            (_, None) => String::new(),
            (Style::Bytes, Some(value)) => value.as_u64().map(human).unwrap_or_default(),
            (Style::Percent, Some(value)) => {
                value.as_f64().map_or("NaN".into(), |it| format!("{it:.2}%"))
            }
            (_, Some(value)) => text(value, "").into_owned(),
        }
    }
}

/// Writes what a reader must know before any figure: which backup it is from, and what evidence it
/// lacks.
pub fn preface<T>(report: &Report<T>, out: &mut dyn Write) -> io::Result<()> {
    const MAX_REASONS: usize = 5;
    let reasons = report.not_verified().take(MAX_REASONS).map(|it| format!("Not verified: {it}."));
    let more = report.not_verified().count().checked_sub(MAX_REASONS).filter(|&it| it > 0);
    let more = more.map(|it| format!("There are {it} more such reasons; --format json has all."));
    let backup = report.backup.as_ref().map(|label| format!("Backup: {label}"));
    let lines: Vec<_> = reasons.chain(more).chain(backup).collect();
    lines.iter().try_for_each(|line| writeln!(out, "{}", printable(line)))?;
    if lines.is_empty() { Ok(()) } else { writeln!(out) }
}

/// Writes the relation's name and kind, and its status unless that is `ok`.
pub fn heading<T>(report: &Report<T>, row: &Row<T>, out: &mut dyn Write) -> io::Result<()> {
    let subject = &row.subject;
    let kind = subject.kind().map(|kind| match subject.access_method() {
        Some(method) if kind.is_index() => format!("{method} index"),
        _ => kind.to_string().replace('_', " "),
    });
    let file = subject.entry().and(subject.path()).map(|path| path.display().to_string());
    let version = report.cluster.as_ref().map(|it| format!("PostgreSQL {}", it.control.version));
    let about: Vec<_> = [kind, file, version].into_iter().flatten().collect();
    let about = if about.is_empty() { String::new() } else { format!(" ({})", about.join(", ")) };
    writeln!(out, "{}", printable(&format!("{subject}{about}")))?;
    match &row.status {
        Status::Skipped { reason, .. } => writeln!(out, "  skipped: {}", printable(reason)),
        Status::Damaged(problems) => {
            writeln!(out, "  damaged: {}", printable(&problems.to_string()))
        }
        _ => Ok(()),
    }
}

/// Writes one field per line, like psql's expanded display.
fn expanded<T: Figures>(report: &Report<T>, row: &Row<T>, out: &mut dyn Write) -> io::Result<()> {
    heading(report, row, out)?;
    let figures = row.figures.as_ref().map(T::fields).unwrap_or_default();
    lines(figures.iter().map(|(name, value)| (*name, value)), out)
}

pub fn lines<'a>(
    fields: impl Iterator<Item = (&'a str, &'a Value)> + Clone,
    out: &mut dyn Write,
) -> io::Result<()> {
    let width = fields.clone().map(|(name, _)| name.len()).max().unwrap_or(0);
    fields
        .into_iter()
        .try_for_each(|(name, value)| writeln!(out, "  {name:width$}  {}", text(value, "NaN")))
}

/// Returns a function that names a relation, and a suffix for titles. If all relations are in one
/// database, its name moves from the relations' names to that suffix.
pub fn names<T>(report: &Report<T>) -> (impl Fn(&datadir::Entry) -> String, String) {
    let mut databases = report.rows.iter().map(|row| row.subject.database().map(|it| &it.name));
    let only = databases.next().flatten().filter(|first| databases.all(|it| it == Some(first)));
    let is_short = only.is_some();
    let name = move |entry: &datadir::Entry| {
        if is_short { entry.qualified_name() } else { entry.to_string() }
    };
    (name, only.map(|name| format!(" in {}", Quoted(name))).unwrap_or_default())
}

/// Writes a table for each section, then the skipped and damaged relations, then a line of totals.
pub fn sections<T: Tabular>(report: &Report<T>, out: &mut dyn Write) -> io::Result<()> {
    let (name, place) = names(report);
    let new_grid = |section: &Section| {
        let columns = section
            .columns
            .iter()
            .map(|it| (it.title.into(), it.style != Style::Text, it.is_optional));
        Grid::new([(format!("{}{place}", section.title), false, false)].into_iter().chain(columns))
    };
    let mut grids: Vec<_> = T::SECTIONS.iter().map(new_grid).collect();
    let mut add = |label: String, fields: &Fields| {
        let mut sections = T::SECTIONS.iter().zip(&mut grids);
        if let Some((section, grid)) = sections.find(|(it, _)| get(fields, it.having).is_some()) {
            grid.push([label].into_iter().chain(section.columns.iter().map(|it| it.cell(fields))));
        }
    };
    for row in report.rows.iter().filter(|row| row.status == Status::Ok) {
        let label = match row.subject.entry() {
            Some(entry) => match entry.toast_of() {
                Some(owner) => format!("{} (of {})", name(entry), Quoted(&owner.name)),
                None => name(entry),
            },
            None => row.subject.to_string(),
        };
        add(label, &json::row_fields(row));
    }
    for (parent, totals, fields) in json::partitioned_totals(report) {
        let partitions = count(totals.relations, "partition");
        let label = match totals.skipped + totals.damaged {
            0 => format!("{} ({partitions})", name(parent)),
            unread => format!("{} ({partitions}, {unread} not read)", name(parent)),
        };
        add(label, &fields);
    }
    for grid in grids.into_iter().filter(Grid::has_rows) {
        grid.write(out)?;
        writeln!(out)?;
    }
    skipped(report, out)?;
    damaged(report, out)?;
    let relations = report.rows.iter().filter(|row| row.subject.path().is_some()).count();
    let size = human(report.rows.iter().map(|row| row.size).sum());
    writeln!(out, "{}, {size}.", count(relations as u64, "relation"))
}

pub fn skipped<T>(report: &Report<T>, out: &mut dyn Write) -> io::Result<()> {
    let line = |row: &Row<T>| match &row.status {
        Status::Skipped { reason, .. } => Some(format!("{}: {reason}", row.subject)),
        _ => None,
    };
    paragraph("Skipped", report.rows.iter().filter_map(line).collect(), out)
}

pub fn damaged<T>(report: &Report<T>, out: &mut dyn Write) -> io::Result<()> {
    let line = |row: &Row<T>| match &row.status {
        Status::Damaged(problems) => Some(format!("{}: {problems}", row.subject)),
        _ => None,
    };
    paragraph("Damaged", report.rows.iter().filter_map(line).collect(), out)
}

/// Writes a title, the lines and a blank line, or nothing if there are no lines.
pub fn paragraph(title: &str, lines: Vec<String>, out: &mut dyn Write) -> io::Result<()> {
    if lines.is_empty() {
        return Ok(());
    }
    writeln!(out, "{title}")?;
    lines.iter().try_for_each(|line| writeln!(out, "  {}", printable(line)))?;
    writeln!(out)
}

pub fn io_stats<T>(report: &Report<T>, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "\nI/O")?;
    let counters = json::io_fields(report.io.as_ref());
    lines(counters.iter().filter(|(_, it)| !it.is_null()).map(|(name, value)| (*name, value)), out)
}

pub fn get<'a>(fields: &'a Fields, name: &str) -> Option<&'a Value> {
    fields.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
}

/// Formats a number and a noun, as in `1 block` or `3 blocks`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Formats a value as psql would: without quotes, and without `.0` after a whole number.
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
