//! How `verify` shows its findings.

use std::io::{self, Write};

use pgscan::{Report, Status, Verified};

use crate::output::{Fields, Figures, Total, fields_of, table};

impl Figures for Verified {
    const NAMES: &[&str] = &["forks", "blocks", "zero_pages"];
    const TOTALS: &[(&str, Total)] =
        &[("forks", Total::Sum), ("blocks", Total::Sum), ("zero_pages", Total::Sum)];

    fn fields(&self) -> Fields {
        fields_of!(self => forks, blocks, zero_pages)
    }

    /// Sound relations are only counted.
    fn table(report: &Report<Self>, out: &mut dyn Write) -> io::Result<()> {
        if table::exceptions(report, out)? {
            writeln!(out)?;
        }
        let read = || report.rows.iter().filter_map(|row| row.figures);
        let (mut damaged, mut problems) = (0, 0);
        for row in &report.rows {
            if let Status::Damaged(found) = &row.status {
                (damaged, problems) = (damaged + 1, problems + found.count());
            }
        }
        let verdict = match damaged {
            0 => "no damage".to_owned(),
            _ => format!("{damaged} damaged, with {}", table::count(problems, "problem")),
        };
        writeln!(
            out,
            "Checked {} in {} of {}: {verdict}.",
            table::count(read().map(|it| it.blocks).sum(), "block"),
            table::count(read().map(|it| u64::from(it.forks)).sum(), "fork"),
            table::count(read().count() as u64, "relation"),
        )
    }
}
