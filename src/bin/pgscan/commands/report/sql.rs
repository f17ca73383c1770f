//! The heading and the comments of the psql script.

use std::io::{self, Write};

use pgscan::{Advice, Report, Row};

use super::figures::{duplicate_of, gain, rewrite};
use super::overview::{describe_copy, words};
use crate::size::human;

pub fn write(report: &Report<Advice>, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "-- Written by pgscan {}. Run it with psql -f.", env!("CARGO_PKG_VERSION"))?;
    writeln!(out, "-- {}", describe_copy(report.cluster.as_ref(), false))?;
    out.write_all(report.psql_script(|row| Some(comment(row))).as_bytes())
}

fn comment(row: &Row<Advice>) -> String {
    if let (Some(table), Some(space)) =
        (rewrite(row), row.figures.as_ref().and_then(|it| it.with_toast))
    {
        let new_size = human(table.rewritten_size_with_toast.unwrap_or(table.rewritten_size));
        let about = if table.approximate { "about " } else { "" };
        return format!(
            "{} to {about}{new_size}, which must be free on the disk, plus its indexes",
            human(space.size)
        );
    }
    let covered = duplicate_of(row)
        .map(|it| format!(", covered by {}", it.qualified_name()))
        .unwrap_or_default();
    let Some(index) = gain(row).filter(|index| index.is_worthwhile) else {
        return human(row.size) + &covered;
    };
    format!(
        "{} to {}{}: {}{}{covered}",
        human(row.size),
        if index.approximate { "about " } else { "" },
        human(index.rebuilt_size),
        index.cause.map(words).unwrap_or_default(),
        if index.grows_back { ", will grow back" } else { "" },
    )
}
