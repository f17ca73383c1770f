//! A table of aligned columns that is made to fit the width of the terminal.

use std::borrow::Cow;
use std::io::{self, Write};

use pgscan::printable;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The number of spaces between two columns.
const GAP: usize = 2;
/// A text column is never cut to less than this, so that names can still be told apart.
const MIN_TEXT_WIDTH: usize = 24;

/// If the grid is too wide, these parts are removed in order: optional number columns, the database
/// and schema in the first column, optional text columns, and the middle of the widest text column.
pub struct Grid {
    columns: Vec<GridColumn>,
    /// The first row is the header.
    rows: Vec<Vec<String>>,
    after_blank_line: bool,
}

struct GridColumn {
    index: usize,
    width: usize,
    /// The width that the names need without their database and schema. Only the first column has
    /// it.
    own_width: usize,
    is_number: bool,
    is_optional: bool,
}

impl Grid {
    /// Each column is given as its title, whether it is aligned right, and whether it is optional.
    pub fn new(columns: impl IntoIterator<Item = (impl Into<String>, bool, bool)>) -> Self {
        let mut titles = Vec::new();
        let describe = |(index, (title, is_number, is_optional))| {
            titles.push(Into::into(title));
            GridColumn { index, width: 0, own_width: 0, is_number, is_optional }
        };
        let columns = columns.into_iter().enumerate().map(describe).collect();
        let mut grid = Self { columns, rows: Vec::new(), after_blank_line: false };
        grid.push(titles);
        grid
    }

    pub fn after_blank_line(self) -> Self {
        Self { after_blank_line: true, ..self }
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = String>) {
        let clean = |cell: String| match printable(&cell) {
            Cow::Borrowed(_) => cell,
            Cow::Owned(escaped) => escaped,
        };
        let row: Vec<_> = cells.into_iter().map(clean).collect();
        for (column, cell) in self.columns.iter_mut().zip(&row) {
            column.width = column.width.max(width(cell));
            if column.index == 0 {
                column.own_width = column.own_width.max(1 + width(own_name(cell)));
            }
        }
        self.rows.push(row);
    }

    pub fn has_rows(&self) -> bool {
        self.rows.len() > 1
    }

    pub fn write(mut self, out: &mut dyn Write) -> io::Result<()> {
        if let Some(available) = terminal_width() {
            self.fit(available);
        }
        let mut line = String::from(if self.after_blank_line { "\n" } else { "" });
        for row in &self.rows {
            for column in &self.columns {
                let cell = row.get(column.index).map_or("", |cell| cell);
                let shorten = if column.index == 0 { shorten_name } else { shorten };
                let cell = shorten(cell, column.width);
                let padding = column.width.saturating_sub(width(&cell));
                let (before, after) =
                    if column.is_number { (padding, GAP) } else { (0, padding + GAP) };
                line.extend(std::iter::repeat_n(' ', before));
                line.push_str(&cell);
                line.extend(std::iter::repeat_n(' ', after));
            }
            writeln!(out, "{}", line.trim_end_matches(' '))?;
            line.clear();
        }
        Ok(())
    }

    fn fit(&mut self, available: usize) {
        loop {
            let needed: usize = self.columns.iter().map(|column| column.width + GAP).sum();
            let Some(excess @ 1..) = needed.checked_sub(available + GAP) else { return };
            let last_optional = |is_number| {
                self.columns.iter().rposition(|it| it.is_optional && it.is_number == is_number)
            };
            let (number, text, first) =
                (last_optional(true), last_optional(false), &self.columns[0]);
            let own_width = first.own_width.max(MIN_TEXT_WIDTH);
            let is_first_widest =
                self.columns.iter().all(|it| it.is_number || it.width <= first.width);
            if number.is_none() && first.index == 0 && is_first_widest && first.width > own_width {
                self.columns[0].width = first.width.saturating_sub(excess).max(own_width);
                continue;
            } else if let Some(optional) = number.or(text) {
                self.columns.remove(optional);
                continue;
            }
            let texts =
                self.columns.iter_mut().filter(|it| !it.is_number && it.width > MIN_TEXT_WIDTH);
            let Some(widest) = texts.max_by_key(|column| column.width) else { return };
            widest.width = widest.width.saturating_sub(excess).max(MIN_TEXT_WIDTH);
        }
    }
}

/// Returns `None` if stdout is a pipe or a file. Nothing is cut then.
fn terminal_width() -> Option<usize> {
    terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0.into())
}

fn width(text: &str) -> usize {
    if text.is_ascii() { text.len() } else { text.width() }
}

/// Returns the text after the last dot outside quotes: the relation's name without its database and
/// schema, and any note in parentheses. A file's path is returned whole.
fn own_name(text: &str) -> &str {
    let (mut start, mut is_quoted) = (0, false);
    for (at, character) in text.char_indices() {
        match character {
            '"' => is_quoted = !is_quoted,
            '.' if !is_quoted => start = at + 1,
            ' ' | '/' if !is_quoted => return if character == '/' { text } else { &text[start..] },
            _ => {}
        }
    }
    &text[start..]
}

/// Shortens a qualified name. The database and schema are cut before the relation's own name.
fn shorten_name(text: &str, max_width: usize) -> Cow<'_, str> {
    let own = own_name(text);
    match max_width.checked_sub(width(own) + 1) {
        _ if width(text) <= max_width => text.into(),
        Some(room) => format!("{}…{own}", &text[..bytes_within(text.chars(), room)]).into(),
        None => shorten(own, max_width),
    }
}

/// Returns the length in bytes of the leading `characters` that fit into `room` terminal columns.
fn bytes_within(characters: impl Iterator<Item = char>, mut room: usize) -> usize {
    let fits =
        |it: &char| room.checked_sub(it.width().unwrap_or(0)).map(|left| room = left).is_some();
    characters.take_while(fits).map(char::len_utf8).sum()
}

/// Removes the middle of a text, because names differ most at their start and end.
fn shorten(text: &str, max_width: usize) -> Cow<'_, str> {
    if width(text) <= max_width {
        return text.into();
    }
    let head = bytes_within(text.chars(), max_width / 3);
    let tail = bytes_within(text.chars().rev(), max_width.saturating_sub(max_width / 3 + 1));
    format!("{}…{}", &text[..head], &text[text.len() - tail..]).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_database_and_schema_are_cut_before_the_name_of_the_relation() {
        let own = "orders_customer_id_created_at_status_idx";
        let name = format!("production_eu.\"sales.2026\".{own}");
        let fitted = |available| {
            let columns = [("Index", false, false), ("size", true, true), ("cause", false, true)];
            let mut grid = Grid::new(columns);
            grid.push([name.clone(), "22.4 MB".into(), "sparse leaves".into()]);
            grid.fit(available);
            (shorten_name(&name, grid.columns[0].width).into_owned(), grid.columns.len())
        };
        assert_eq!(fitted(100), (name.clone(), 3));
        assert_eq!(fitted(60), (format!("prod…{own}"), 2));
        assert_eq!(fitted(45), (format!("…{own}"), 1));
        assert_eq!(fitted(30), ("orders_cus…eated_at_status_idx".into(), 1));
    }
}
