//! Writes a report in Prometheus's text format.
//!
//! Dashboards and alerts depend on the names of the metrics and labels, so never change them. A
//! condition is written as 0 or 1, and not left out when it is false, as Prometheus recommends.

use std::collections::HashSet;
use std::io::{self, Write};
use std::time::SystemTime;

use datadir::Kind;
use pgscan::{Advice, AdviceTotals, Checks, Report, Row};

use super::listing::{duplicate_of, index_estimate, is_damaged, is_invalid, table_estimate};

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
    checks: Option<&Checks>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let seconds =
        |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).ok().map(|it| it.as_secs());
    let totals = AdviceTotals::of(report.rows.iter().flat_map(|row| &row.figures));
    let cluster = report.cluster.as_ref();
    let damaged = report.rows.iter().filter(|row| is_damaged(row)).count() as u64;
    // With this label, one collector can read the files of several clusters.
    let identifier = cluster.map(|it| it.control.system_identifier.to_string()).unwrap_or_default();
    let common = format!("system_identifier=\"{identifier}\"");
    for (name, help, value) in [
        (
            "report_timestamp_seconds",
            "Unix time at which this report was written.",
            seconds(SystemTime::now()),
        ),
        (
            "copy_timestamp_seconds",
            "Unix time at which the copy was taken.",
            cluster.and_then(|it| seconds(it.as_of)),
        ),
        (
            "copy_consistent",
            "1 if the cluster was shut down cleanly or its WAL was replayed, otherwise 0.",
            cluster.map(|it| it.trust.is_exact().into()),
        ),
        (
            "damaged_relations",
            "Number of relations and files that are damaged or unreadable.",
            Some(damaged),
        ),
        (
            "rebuild_recommended_bytes",
            "Space that all recommended rebuilds would reclaim from indexes.",
            Some(totals.recommended_bytes),
        ),
        (
            "rewrite_recommended_bytes",
            "Space that all recommended rewrites would reclaim from tables.",
            Some(totals.rewrite_recommended_bytes),
        ),
    ] {
        write_gauge(name, help, value.map(|value| (&*common, value)).into_iter(), out)?;
    }

    let mut results = Vec::new();
    for (check, status) in checks.into_iter().flat_map(Checks::iter) {
        for result in ["passed", "failed", "not_checked"] {
            let labels = format!("{common},check=\"{check}\",result=\"{result}\"");
            results.push((labels, u64::from(status.name() == result)));
        }
    }
    let help = "1 if the check of --verify had this result, otherwise 0.";
    write_gauge("check_result", help, results.iter().map(|(labels, it)| (&**labels, *it)), out)?;

    // A series must be unique, but a copy of a running server can have two relations with one name.
    let mut seen = HashSet::new();
    let labelled = report.rows.iter().map(|row| (format!("{common},{}", labels(row)), row));
    let labelled: Vec<_> = labelled.filter(|(labels, _)| seen.insert(labels.clone())).collect();
    for (name, help, value) in RELATION_GAUGES {
        let samples = labelled.iter().filter_map(|(labels, row)| Some((&**labels, value(row)?)));
        write_gauge(name, help, samples, out)?;
    }
    Ok(())
}

fn write_gauge<'a>(
    name: &str,
    help: &str,
    samples: impl Iterator<Item = (&'a str, u64)>,
    out: &mut dyn Write,
) -> io::Result<()> {
    for (number, (labels, value)) in samples.enumerate() {
        if number == 0 {
            writeln!(out, "# HELP pgscan_{name} {help}\n# TYPE pgscan_{name} gauge")?;
        }
        writeln!(out, "pgscan_{name}{{{labels}}} {value}")?;
    }
    Ok(())
}

fn is_index(row: &Row<Advice>) -> bool {
    row.subject.kind() == Some(Kind::Index)
}

/// A file that the catalogs do not name has its path as the label `name`.
fn labels(Row { subject, .. }: &Row<Advice>) -> String {
    let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let entry = subject.entry();
    format!(
        "database=\"{}\",schema=\"{}\",name=\"{}\",kind=\"{}\"",
        escape(subject.database().map_or("", |it| &it.name)),
        escape(entry.map_or("", |it| &it.schema)),
        escape(&entry.map_or_else(|| subject.to_string(), |it| it.name.clone())),
        subject.kind().map(|kind| kind.to_string()).unwrap_or_default(),
    )
}
