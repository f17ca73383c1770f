//! The Prometheus metrics of a report. Dashboards and alerts depend on their names.

use std::collections::HashSet;
use std::io::{self, Write};

use datadir::Kind;
use pgscan::{Advice, AdviceTotals, Report, Row, Verification};

use super::listing::{duplicate_of, index_estimate, is_damaged, is_invalid, table_estimate};
use crate::output::prometheus::{Metrics, escape};

/// A gauge's name without the prefix `pgscan_`, its help text, and the function that returns its
/// value. The function returns `None` if the gauge does not apply to the relation.
type Gauge = (&'static str, &'static str, fn(&Row<Advice>) -> Option<u64>);

const RELATION_GAUGES: [Gauge; 10] = [
    ("relation_size_bytes", "Size of the relation's main fork.", |row| Some(row.size)),
    ("relation_damaged", "1 if the relation is damaged or unreadable, otherwise 0.", |row| {
        Some(is_damaged(row).into())
    }),
    ("index_rebuilt_size_bytes", "Estimated size of the index after REINDEX.", |row| {
        Some(index_estimate(row)?.rebuilt_size)
    }),
    ("index_reclaimable_bytes", "Bloat that REINDEX would reclaim from the index.", |row| {
        Some(index_estimate(row)?.reclaimable_bytes)
    }),
    (
        "index_recommended_bytes",
        "Reclaimable space of the index if a rebuild is recommended, otherwise 0.",
        |row| Some(index_estimate(row)?.recommended_bytes()),
    ),
    ("index_invalid", "1 if the index is invalid, otherwise 0.", |row| {
        is_index(row).then(|| is_invalid(row).into())
    }),
    ("index_redundant", "1 if another index can replace the index, otherwise 0.", |row| {
        is_index(row).then(|| duplicate_of(row).is_some().into())
    }),
    (
        "table_rewritten_size_bytes",
        "Estimated size of the table's main fork after VACUUM FULL.",
        |row| Some(table_estimate(row)?.rewritten_size),
    ),
    (
        "table_reclaimable_bytes",
        "Bloat that VACUUM FULL would reclaim from the table's main fork.",
        |row| Some(table_estimate(row)?.reclaimable_bytes),
    ),
    (
        "table_recommended_bytes",
        "Reclaimable space of the table and its TOAST table if a rewrite is recommended, otherwise 0.",
        |row| Some(table_estimate(row)?.recommended_bytes),
    ),
];

pub fn write(
    report: &Report<Advice>,
    verification: Option<&Verification>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut metrics = Metrics::start("report", report, verification, out)?;
    let totals = AdviceTotals::of(report.rows.iter().flat_map(|row| &row.figures));
    let help = "Space that all recommended rebuilds would reclaim from indexes.";
    metrics.single("rebuild_recommended_bytes", help, Some(totals.recommended_bytes))?;
    let help = "Space that all recommended rewrites would reclaim from tables.";
    metrics.single("rewrite_recommended_bytes", help, Some(totals.rewrite_recommended_bytes))?;

    // A series must be unique, but a copy of a running server can have two relations with one name.
    let mut seen = HashSet::new();
    let labelled = report.rows.iter().map(|row| (labels(row), row));
    let labelled: Vec<_> = labelled.filter(|(labels, _)| seen.insert(labels.clone())).collect();
    for (name, help, value) in RELATION_GAUGES {
        let samples = labelled.iter().filter_map(|(labels, row)| Some((labels, value(row)?)));
        metrics.gauge(name, help, samples)?;
    }
    Ok(())
}

fn is_index(row: &Row<Advice>) -> bool {
    row.subject.kind() == Some(Kind::Index)
}

/// A file that the catalogs do not name has its path as the label `name`.
fn labels(Row { subject, .. }: &Row<Advice>) -> String {
    let entry = subject.entry();
    format!(
        ",database=\"{}\",schema=\"{}\",name=\"{}\",kind=\"{}\"",
        escape(subject.database().map_or("", |it| &it.name)),
        escape(entry.map_or("", |it| &it.schema)),
        escape(&entry.map_or_else(|| subject.to_string(), |it| it.name.clone())),
        subject.kind().map(|kind| kind.to_string()).unwrap_or_default(),
    )
}
