//! The two outputs in plain text: the overview for a terminal, and the psql script.

use std::io::{self, Write};

use pgscan::{Advice, Report, Row};

use super::figures::{duplicate_of, index_estimate, table_estimate};
use super::overview::{Overview, about, describe_copy, words};
use crate::output::{Grid, printable};
use crate::size::human;

pub fn write_overview(overview: &Overview, out: &mut dyn Write) -> io::Result<()> {
    let Overview { copy, headline, remarks, listings } = overview;
    for line in [copy].into_iter().chain(headline).chain(remarks) {
        writeln!(out, "{}", printable(line))?;
    }
    for listing in listings {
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

pub fn write_script(report: &Report<Advice>, out: &mut dyn Write) -> io::Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    writeln!(out, "-- pgscan {version} wrote this script to remove bloat. Run it with psql -f.")?;
    writeln!(out, "-- {}", describe_copy(report.cluster.as_ref(), false))?;
    out.write_all(report.psql_script(|row| Some(statement_comment(row))).as_bytes())
}

fn statement_comment(row: &Row<Advice>) -> String {
    let space = row.figures.as_ref().and_then(|it| it.with_toast);
    if let Some((table, space)) = table_estimate(row).zip(space) {
        let (size, about) = (human(space.size), about(table.approximate));
        let new_size = human(table.rewritten_size_with_toast.unwrap_or(table.rewritten_size));
        return format!(
            "shrinks from {size} to {about}{new_size}; needs that much free disk space, and more for \
             its indexes"
        );
    }
    let redundant = duplicate_of(row).map(|it| format!("; duplicate of {}", it.qualified_name()));
    let redundant = redundant.unwrap_or_default();
    let Some(index) = index_estimate(row).filter(|index| index.is_worthwhile) else {
        return human(row.size) + &redundant;
    };
    format!(
        "shrinks from {} to {}{}; cause of bloat: {}{}{redundant}",
        human(row.size),
        about(index.approximate),
        human(index.rebuilt_size),
        index.cause.map(words).unwrap_or_default(),
        if index.grows_back { "; will grow back" } else { "" },
    )
}
