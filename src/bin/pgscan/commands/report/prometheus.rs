//! The figures in Prometheus's text format. Dashboards depend on the names.

use std::collections::HashSet;
use std::io::{self, Write};
use std::time::SystemTime;

use pgscan::{Advice, AdviceTotals, Report, Row, Status};

use super::figures::{duplicate_of, gain, is_invalid, rewrite};

/// A gauge's name after `pgscan_`, its help, and its value for a relation that has one.
type Gauge = (&'static str, &'static str, fn(&Row<Advice>) -> Option<u64>);

const OF_RELATIONS: [Gauge; 10] = [
    ("relation_size_bytes", "Size of the main fork.", |row| Some(row.size)),
    ("relation_damaged", "Present if the relation is damaged or unreadable.", |row| {
        is_damaged(row).then_some(1)
    }),
    ("index_rebuilt_size_bytes", "Size after REINDEX.", |row| Some(gain(row)?.rebuilt_size)),
    ("index_reclaimable_bytes", "What REINDEX would reclaim.", |row| {
        Some(gain(row)?.reclaimable_bytes)
    }),
    ("index_recommended_bytes", "What REINDEX would reclaim if it is advised, or else 0.", |row| {
        Some(gain(row)?.recommended_bytes())
    }),
    ("index_invalid", "Present if the index is invalid.", |row| is_invalid(row).then_some(1)),
    ("index_redundant", "Present if another index can do its work.", |row| {
        duplicate_of(row).map(|_| 1)
    }),
    ("table_rewritten_size_bytes", "Size of the main fork after VACUUM FULL.", |row| {
        Some(rewrite(row)?.rewritten_size)
    }),
    ("table_reclaimable_bytes", "What VACUUM FULL would reclaim from the main fork.", |row| {
        Some(rewrite(row)?.reclaimable_bytes)
    }),
    (
        "table_recommended_bytes",
        "What VACUUM FULL would reclaim, with TOAST, if it is advised, or else 0.",
        |row| Some(rewrite(row)?.recommended_bytes),
    ),
];

pub fn write(report: &Report<Advice>, out: &mut dyn Write) -> io::Result<()> {
    let seconds =
        |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).ok().map(|it| it.as_secs());
    let totals = AdviceTotals::of(report.rows.iter().flat_map(|row| &row.figures));
    let cluster = report.cluster.as_ref();
    let damaged = report.rows.iter().filter(|row| is_damaged(row)).count() as u64;
    // The identifier keeps the files of several clusters apart in one collector's directory.
    let identifier = cluster.map(|it| it.control.system_identifier.to_string()).unwrap_or_default();
    let common = format!("system_identifier=\"{identifier}\"");
    for (name, help, value) in [
        ("report_timestamp_seconds", "When this report was written.", seconds(SystemTime::now())),
        (
            "copy_timestamp_seconds",
            "When the copy was taken.",
            cluster.and_then(|it| seconds(it.as_of)),
        ),
        (
            "copy_consistent",
            "1 if the files are what the server would show.",
            cluster.map(|it| it.consistent.into()),
        ),
        ("damaged_relations", "Relations and files that are damaged or unreadable.", Some(damaged)),
        (
            "rebuild_recommended_bytes",
            "What all advised rebuilds would reclaim.",
            Some(totals.recommended_bytes),
        ),
        (
            "rewrite_recommended_bytes",
            "What all advised rewrites would reclaim from tables.",
            Some(totals.rewrite_recommended_bytes),
        ),
    ] {
        write_gauge(name, help, value.map(|value| (&*common, value)).into_iter(), out)?;
    }

    // A copy of a running server can hold two relations of one name, and a series must be unique.
    let mut seen = HashSet::new();
    let labelled = report.rows.iter().map(|row| (format!("{common},{}", labels(row)), row));
    let labelled: Vec<_> = labelled.filter(|(labels, _)| seen.insert(labels.clone())).collect();
    for (name, help, value) in OF_RELATIONS {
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

fn is_damaged(row: &Row<Advice>) -> bool {
    matches!(row.status, Status::Damaged(_))
}

/// What has no name in the catalogs goes by its path.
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
