//! Aligned columns that fit the terminal.

use std::borrow::Cow;
use std::io::{self, Write};

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::printable;

const GAP: usize = 2;
/// Any narrower, and names cannot be told apart.
const NARROWEST: usize = 24;

/// When it is too wide, optional columns go, and then the widest text is shortened.
pub struct Grid {
    columns: Vec<GridColumn>,
    /// The header first.
    rows: Vec<Vec<String>>,
    after_blank_line: bool,
}

struct GridColumn {
    index: usize,
    width: usize,
    is_number: bool,
    is_optional: bool,
}

impl Grid {
    /// Each column is a title, whether it is aligned right, and whether it is optional.
    pub fn new(columns: impl IntoIterator<Item = (String, bool, bool)>) -> Self {
        let describe = |(index, (title, is_number, is_optional))| {
            (title, GridColumn { index, width: 0, is_number, is_optional })
        };
        let (titles, columns): (Vec<_>, _) = columns.into_iter().enumerate().map(describe).unzip();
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
            Cow::Owned(spelt) => spelt,
        };
        let row: Vec<_> = cells.into_iter().map(clean).collect();
        for (column, cell) in self.columns.iter_mut().zip(&row) {
            column.width = column.width.max(width(cell));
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
                let cell = shorten(row.get(column.index).map_or("", |cell| cell), column.width);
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
            if let Some(last) = self.columns.iter().rposition(|column| column.is_optional) {
                self.columns.remove(last);
                continue;
            }
            let texts = self.columns.iter_mut().filter(|it| !it.is_number && it.width > NARROWEST);
            let Some(widest) = texts.max_by_key(|column| column.width) else { return };
            widest.width = widest.width.saturating_sub(excess).max(NARROWEST);
        }
    }
}

/// `None` for a pipe or a file, which get everything.
fn terminal_width() -> Option<usize> {
    terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0.into())
}

fn width(text: &str) -> usize {
    if text.is_ascii() { text.len() } else { text.width() }
}

/// Cuts out of the middle, as the ends of a name tell the most.
fn shorten(text: &str, most: usize) -> Cow<'_, str> {
    if width(text) <= most {
        return text.into();
    }
    let bytes_within = |characters: &mut dyn Iterator<Item = char>, mut room: usize| {
        let fits =
            |it: &char| room.checked_sub(it.width().unwrap_or(0)).map(|left| room = left).is_some();
        characters.take_while(fits).map(char::len_utf8).sum::<usize>()
    };
    let head = bytes_within(&mut text.chars(), most / 3);
    let tail = bytes_within(&mut text.chars().rev(), most.saturating_sub(most / 3 + 1));
    format!("{}…{}", &text[..head], &text[text.len() - tail..]).into()
}
