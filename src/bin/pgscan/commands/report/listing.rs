//! A titled list, in a form that the terminal and the page can both show.

use crate::size::human;

pub struct Listing {
    pub title: String,
    pub columns: &'static [Heading],
    pub rows: Vec<Vec<Cell>>,
    pub notes: Vec<String>,
}

/// A column's title, and what it holds.
pub type Heading = (&'static str, Content);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Text,
    Number,
    /// A number that a narrow terminal can do without.
    Detail,
    /// A text that it can do without.
    Remark,
}

impl Content {
    pub fn is_number(self) -> bool {
        matches!(self, Self::Number | Self::Detail)
    }

    pub fn is_optional(self) -> bool {
        matches!(self, Self::Detail | Self::Remark)
    }
}

#[derive(Default)]
pub struct Cell {
    pub text: String,
    /// What a number sorts by.
    pub value: Option<i128>,
    /// The position of the report's row that it names.
    pub row: Option<usize>,
    /// What the page shows on a click: a title, and lines of SQL or of partitions.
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

    pub fn percent(part: u64, whole: u64) -> Self {
        let percent = 100.0 * part as f64 / whole.max(1) as f64;
        Self::number(format!("{percent:.0}%"), (percent * 100.0) as u64)
    }

    pub fn change(bytes: Option<i64>) -> Self {
        let Some(bytes) = bytes else { return Self::number(String::new(), 0) };
        let size = human(bytes.unsigned_abs());
        Self::number(format!("{}{size}", ["-", "", "+"][(bytes.signum() + 1) as usize]), bytes)
    }
}

impl Listing {
    /// Keeps the first `most` rows. A note has the total gain of the others, so that all adds up.
    pub fn new(
        title: impl Into<String>,
        columns: &'static [Heading],
        rows: impl ExactSizeIterator<Item = Vec<Cell>>,
        most: usize,
    ) -> Self {
        let mut rows = rows;
        let shown = rows.by_ref().take(most).collect();
        let notes = match (rows.len(), columns.iter().position(|&(title, _)| title == "gain")) {
            (0, _) => Vec::new(),
            (more, None) => vec![format!("... and {more} more.")],
            (more, Some(gain)) => {
                let bytes: i128 = rows.filter_map(|row| row[gain].value).sum();
                vec![format!("... and {more} more, with a gain of {}.", human(bytes as u64))]
            }
        };
        Self { title: title.into(), columns, rows: shown, notes }
    }

    pub fn note(mut self, applies: bool, note: impl Into<String>) -> Self {
        self.notes.extend(applies.then(|| note.into()));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.notes.is_empty()
    }
}
