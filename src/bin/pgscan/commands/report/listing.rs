//! The parts that the outputs of `report` are made of: accessors for the advice in a row, and a
//! list with a title and columns, which both the terminal and the HTML page can show.

use std::fmt::Display;

use datadir::Entry;
use pgscan::{Action, Advice, IndexGain, Row, Status, Subject, TableGain};

use crate::size::human;

pub fn action(row: &Row<Advice>) -> Action {
    row.figures.as_ref().map_or(Action::None, |advice| advice.action)
}

pub fn index_estimate(row: &Row<Advice>) -> Option<&IndexGain> {
    row.figures.as_ref()?.index.as_ref()
}

pub fn table_estimate(row: &Row<Advice>) -> Option<&TableGain> {
    row.figures.as_ref()?.rewrite.as_ref()
}

pub fn is_invalid(row: &Row<Advice>) -> bool {
    row.subject.entry().and_then(|entry| entry.index.as_ref()).is_some_and(|index| !index.valid)
}

pub fn why_withheld(row: &Row<Advice>) -> Option<&'static str> {
    row.figures.as_ref()?.why_withheld()
}

/// Returns the size and the reclaimable bytes of an index, or of a table with its TOAST table.
pub fn size_and_bloat(row: &Row<Advice>) -> Option<(u64, u64)> {
    if let Some(index) = index_estimate(row) {
        return Some((row.size, index.reclaimable_bytes));
    }
    let size = row.figures.as_ref()?.with_toast?.size;
    Some((size, size.saturating_sub(table_estimate(row)?.rewritten_size_with_toast?)))
}

pub fn is_damaged(row: &Row<Advice>) -> bool {
    matches!(row.status, Status::Damaged(_))
}

pub fn duplicate_of(row: &Row<Advice>) -> Option<&Entry> {
    row.figures.as_ref()?.duplicate_of.as_deref()
}

/// Returns the name to show. A TOAST relation is named after its owner, because its own name is
/// only a number.
pub fn label(subject: &Subject) -> String {
    match subject.entry().and_then(|entry| Some((entry, entry.toast_of()?))) {
        Some((entry, owner)) if entry.kind.is_index() => format!("{owner} (TOAST index)"),
        Some((_, owner)) => format!("{owner} (TOAST)"),
        None => subject.to_string(),
    }
}

/// Turns a name in snake case into words.
pub fn words(name: impl Display) -> String {
    name.to_string().replace('_', " ")
}

/// Returns the word to put before an approximate size.
pub fn about(is_approximate: bool) -> &'static str {
    if is_approximate { "about " } else { "" }
}

/// How much of a report to show.
#[derive(Clone, Copy)]
pub struct ShownRows {
    /// The maximum number of lines in the ranking of indexes.
    pub ranked_rows: usize,
    /// The maximum number of lines in each other list.
    pub other_rows: usize,
    /// The HTML page also shows SQL, partitions, and relations whose bloat is below the thresholds.
    pub is_page: bool,
}

/// The title of the column that is summed when a list is cut short.
pub const RECLAIMABLE: &str = "reclaimable";

pub struct Listing {
    pub title: String,
    pub columns: &'static [Heading],
    pub rows: Vec<Vec<Cell>>,
    pub notes: Vec<String>,
}

/// The title of a column and the kind of its content.
pub type Heading = (&'static str, Content);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Text,
    Number,
    /// A percentage. The HTML page leaves it out on a narrow screen, but the terminal does not.
    Percent,
    /// A number that is left out on a narrow screen.
    OptionalNumber,
    /// A text that is left out on a narrow screen.
    OptionalText,
}

impl Content {
    pub fn is_number(self) -> bool {
        matches!(self, Self::Number | Self::Percent | Self::OptionalNumber)
    }

    pub fn needs_wide_page(self) -> bool {
        self.is_optional() || self == Self::Percent
    }

    pub fn is_optional(self) -> bool {
        matches!(self, Self::OptionalNumber | Self::OptionalText)
    }
}

#[derive(Default)]
pub struct Cell {
    pub text: String,
    /// The value by which the HTML page sorts a number.
    pub value: Option<i128>,
    /// If the cell names a relation, the position of that relation's row in the report.
    pub row: Option<usize>,
    /// Sections that the HTML page opens on a click. Each has a title, and lines of SQL or of
    /// partitions.
    pub details: Vec<(&'static str, Vec<String>)>,
}

impl Cell {
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn number(text: String, value: impl Into<i128>) -> Self {
        Self { text, value: Some(value.into()), ..Self::default() }
    }

    pub fn bytes(bytes: u64) -> Self {
        Self::number(human(bytes), bytes)
    }

    pub fn estimate(bytes: u64, is_approximate: bool) -> Self {
        Self::number(format!("{}{}", if is_approximate { "~" } else { "" }, human(bytes)), bytes)
    }

    pub fn percent(part: u64, whole: u64) -> Self {
        let percent = 100.0 * part as f64 / whole.max(1) as f64;
        Self::number(format!("{percent:.0}%"), (percent * 100.0) as u64)
    }

    pub fn change(bytes: Option<i64>) -> Self {
        let Some(bytes) = bytes else { return Self::number(String::new(), 0) };
        let sign = match bytes {
            ..0 => "-",
            0 => "",
            1.. => "+",
        };
        Self::number(format!("{sign}{}", human(bytes.unsigned_abs())), bytes)
    }
}

impl Listing {
    /// Keeps the first `max_rows` rows. A note gives the reclaimable space of the other rows, so
    /// that the list still adds up to the headline.
    pub fn new(
        title: impl Into<String>,
        columns: &'static [Heading],
        mut rows: impl Iterator<Item = Vec<Cell>>,
        max_rows: usize,
    ) -> Self {
        let shown = rows.by_ref().take(max_rows).collect();
        let reclaimable = columns.iter().position(|&(title, _)| title == RECLAIMABLE);
        let value = |row: Vec<Cell>| reclaimable.and_then(|column| row[column].value).unwrap_or(0);
        let (more, bytes) = rows.fold((0, 0), |(more, bytes), row| (more + 1, bytes + value(row)));
        let with = reclaimable.map(|_| format!(", with {} reclaimable", human(bytes as u64)));
        let note = (more > 0).then(|| format!("... and {more} more{}.", with.unwrap_or_default()));
        let notes = Vec::from_iter(note);
        Self { title: title.into(), columns, rows: shown, notes }
    }

    /// Adds a line below the list if `applies` is true.
    pub fn note(mut self, applies: bool, note: impl Into<String>) -> Self {
        self.notes.extend(applies.then(|| note.into()));
        self
    }

    /// Adds a line below the list unless the list is empty.
    pub fn footnote(self, note: &str) -> Self {
        let applies = !self.is_empty();
        self.note(applies, note)
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.notes.is_empty()
    }
}
