//! The default output: tables for people to read.

use std::io::{self, Write};

use datadir::Quoted;
use pgscan::{Report, Row, Status};
use serde_json::Value;

use super::fields::{self, Fields, get};
use super::{Figures, Grid, count, printable, text, totals};
use crate::size::human;

/// One table of the output.
pub struct Section {
    /// The title of the first column, which holds the names.
    pub title: &'static str,
    /// A row belongs to this table if it has this field.
    pub having: &'static str,
    pub columns: &'static [Column],
}

pub struct Column {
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

impl Column {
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
    match fields::status(&row.status) {
        (status, Some(reason)) => writeln!(out, "  {status}: {}", printable(&reason)),
        (_, None) => Ok(()),
    }
}

/// Writes one field per line, like psql's expanded display.
pub fn expanded<T: Figures>(
    report: &Report<T>,
    row: &Row<T>,
    out: &mut dyn Write,
) -> io::Result<()> {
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
fn names<T>(report: &Report<T>) -> (impl Fn(&datadir::Entry) -> String, String) {
    let mut databases = report.rows.iter().map(|row| row.subject.database().map(|it| &it.name));
    let only = databases.next().flatten().filter(|first| databases.all(|it| it == Some(first)));
    let is_short = only.is_some();
    let name = move |entry: &datadir::Entry| {
        if is_short { entry.qualified_name() } else { entry.to_string() }
    };
    (name, only.map(|name| format!(" in {}", Quoted(name))).unwrap_or_default())
}

/// Writes a table for each section, then the skipped and damaged relations, then a line of totals.
pub fn sections<T: Figures>(report: &Report<T>, out: &mut dyn Write) -> io::Result<()> {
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
        add(label, &fields::row(row));
    }
    for (parent, totals, fields) in totals::of_parents(report) {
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
    if exceptions(report, out)? {
        writeln!(out)?;
    }
    let relations = report.rows.iter().filter(|row| row.subject.path().is_some()).count();
    let size = human(report.rows.iter().map(|row| row.size).sum());
    writeln!(out, "{}, {size}.", count(relations as u64, "relation"))
}

/// Lists the rows that are skipped or damaged. Returns whether there are any.
pub fn exceptions<T>(report: &Report<T>, out: &mut dyn Write) -> io::Result<bool> {
    let mut any = false;
    for (title, wanted) in [("Skipped", "skipped"), ("Damaged", "damaged")] {
        let rows = report.rows.iter().map(|row| (row, fields::status(&row.status)));
        for (index, (row, (_, reason))) in rows.filter(|(_, (it, _))| *it == wanted).enumerate() {
            if index == 0 {
                writeln!(out, "{}{title}", if any { "\n" } else { "" })?;
            }
            writeln!(
                out,
                "  {}",
                printable(&format!("{}: {}", row.subject, reason.unwrap_or_default()))
            )?;
            any = true;
        }
    }
    Ok(any)
}

pub fn io_stats<T>(report: &Report<T>, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "\nI/O")?;
    let counters = fields::io(report.io.as_ref());
    lines(counters.iter().filter(|(_, it)| !it.is_null()).map(|(name, value)| (*name, value)), out)
}
