//! The heading and the comments of the psql script.

use std::io::{self, Write};

use pgscan::{Advice, Report, Row};

use super::figures::gain;
use super::overview::{describe_copy, words};
use crate::size::human;

pub fn write(report: &Report<Advice>, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "-- Written by pgscan {}. Run it with psql -f.", env!("CARGO_PKG_VERSION"))?;
    writeln!(out, "-- {}", describe_copy(report.cluster.as_ref()))?;
    out.write_all(report.psql_script(|row| Some(comment(row))).as_bytes())
}

fn comment(row: &Row<Advice>) -> String {
    let Some(index) = gain(row) else { return human(row.size) };
    format!(
        "{} to {}{}: {}{}",
        human(row.size),
        if index.approximate { "about " } else { "" },
        human(index.rebuilt_size),
        index.cause.map(words).unwrap_or_default(),
        if index.grows_back { ", will grow back" } else { "" },
    )
}
