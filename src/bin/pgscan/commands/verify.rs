//! How `verify` shows its findings.

use std::io::{self, Write};

use pgscan::{Report, Status, Verified};

use crate::output::{Fields, Figures, count, fields_of, sums_of, table};

impl Figures for Verified {
    const NAMES: &[&str] = &["forks", "blocks", "zero_pages", "doubts"];

    fn totals(all: &[&Self]) -> Fields {
        sums_of!(all => forks, blocks, zero_pages, doubts)
    }

    fn fields(&self) -> Fields {
        fields_of!(self => forks, blocks, zero_pages, doubts)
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
            _ => format!("{damaged} damaged, with {}", count(problems, "problem")),
        };
        let skipped = report.rows.iter().filter(|row| matches!(row.status, Status::Skipped { .. }));
        let sum = |field: fn(Self) -> u64| read().map(field).sum::<u64>();
        let (doubts, zeros) = (sum(|it| it.doubts), sum(|it| it.zero_pages));
        // The rows leave out the sound files that no catalog names.
        let blocks = report.io.as_ref().map_or(0, |io| io.counters.blocks).max(sum(|it| it.blocks));
        writeln!(out, "Relations: {} read, {} skipped.", read().count(), skipped.count())?;
        writeln!(out, "Pages: {blocks} read, {doubts} in doubt, {zeros} all zeros.")?;
        writeln!(out, "Result: {verdict}.")
    }
}
