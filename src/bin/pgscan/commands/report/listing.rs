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
}

pub struct Cell {
    pub text: String,
    /// What a number sorts by.
    pub value: Option<i128>,
    /// The position of the report's row that it names.
    pub row: Option<usize>,
}

impl Cell {
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), value: None, row: None }
    }

    pub fn number(text: String, value: impl Into<i128>) -> Self {
        Self { text, value: Some(value.into()), row: None }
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
    /// Keeps the first `most` rows.
    pub fn new(
        title: impl Into<String>,
        columns: &'static [Heading],
        rows: impl ExactSizeIterator<Item = Vec<Cell>>,
        most: usize,
    ) -> Self {
        let more = rows.len().checked_sub(most).filter(|&more| more > 0);
        let notes = Vec::from_iter(more.map(|more| format!("... and {more} more.")));
        Self { title: title.into(), columns, rows: rows.take(most).collect(), notes }
    }

    pub fn note(mut self, applies: bool, note: impl Into<String>) -> Self {
        self.notes.extend(applies.then(|| note.into()));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.notes.is_empty()
    }
}
