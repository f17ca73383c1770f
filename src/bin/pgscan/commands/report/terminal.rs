//! The overview as text.

use std::io::{self, Write};

use super::overview::{Limits, Overview};
use crate::output::{Grid, printable};

pub fn limits(top: usize) -> Limits {
    Limits { ranked_rows: top, other_rows: top, is_page: false }
}

pub fn write(overview: &Overview, out: &mut dyn Write) -> io::Result<()> {
    for line in [&overview.copy].into_iter().chain(&overview.verdict) {
        writeln!(out, "{}", printable(line))?;
    }
    for listing in &overview.listings {
        writeln!(out)?;
        let mut grid = Grid::new(listing.columns.iter().map(|&(title, content)| {
            (title.to_owned(), content.is_number(), content.is_optional())
        }));
        for row in &listing.rows {
            grid.push(row.iter().map(|cell| cell.text.clone()));
        }
        if grid.has_rows() {
            grid.write(out)?;
        }
        listing.notes.iter().try_for_each(|note| writeln!(out, "{}", printable(note)))?;
    }
    Ok(())
}
