//! The `collations` command: its options, and the output of its results.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use pgscan::{CollationImpact, CollationVerdict, Report, Row};

use crate::args::{IcuArgs, Relations, Runner};
use crate::output::documents::{Document, Documents, HEADING as OUTPUT};
use crate::output::{Grid, count, table};
use crate::process::{Exit, Outcome};
use crate::size::human;
use crate::{messages, process};

#[derive(Args)]
pub struct CollationsArgs {
    #[command(flatten)]
    relations: Relations,

    #[command(flatten)]
    icu: IcuArgs,

    /// Write a psql script that rebuilds the indexes that are not unchanged, and then refreshes the
    /// versions of the collations
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    sql: Option<PathBuf>,

    /// Write the result as JSON
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    json: Option<PathBuf>,
}

impl CollationsArgs {
    pub fn run(&self) -> Outcome {
        let files = [(Document::Json, &self.json), (Document::Sql, &self.sql)];
        let documents = Documents::check(&self.relations.common, files, None)?;
        let mut found = process::keep_signals_from_new_threads(|| {
            Runner::of(&self.relations).icu(&self.icu).job(|job| job.collations())
        })?;
        messages::announce(&mut found.report, &[]);
        let report = &found.report;
        documents.write(report, |document, out| match document {
            Document::Json => report.write_json(out),
            Document::Sql => write!(out, "{SCRIPT_HEADER}{}", found.psql_script()),
            _ => write_text(report, out),
        })?;
        let is_affected = impacts(report).any(|(_, it)| it.verdict != CollationVerdict::Unchanged);
        let alert = is_affected.then(|| summary(report));
        alert.iter().for_each(messages::alert);
        Ok(Exit::with_limits(report, alert.as_slice()))
    }
}

const SCRIPT_HEADER: &str = "\
-- Written by pgscan collations. Run it with psql -f, as a superuser, once the server runs with the
-- new libraries and before applications write to it. It covers the indexes and the keys of the copy
-- that was read.
";

fn impacts(
    report: &Report<CollationImpact>,
) -> impl Iterator<Item = (&Row<CollationImpact>, &CollationImpact)> {
    report.rows.iter().filter_map(|row| Some((row, row.figures.as_ref()?)))
}

fn write_text(report: &Report<CollationImpact>, out: &mut dyn Write) -> io::Result<()> {
    let (name, place) = table::names(report);
    let titles =
        [(format!("Relation{place}"), false), ("size".into(), true), ("verdict".into(), false)];
    let titles = titles.into_iter().map(|(title, is_number)| (title, is_number, false));
    let (mut grid, mut versions) =
        (Grid::new(titles.chain([("collation".into(), false, true)])), BTreeSet::new());
    for (row, impact) in impacts(report) {
        let mut names = Vec::new();
        for (collation, current) in &impact.collations {
            let [recorded, current] =
                [&collation.version, current].map(|it| it.as_deref().unwrap_or("none"));
            versions.insert(format!(
                "{collation} ({}): recorded {recorded}, here {current}",
                collation.provider
            ));
            names.push(if collation.schema.is_some() {
                &*collation.name
            } else {
                &collation.locale
            });
        }
        let label = row.subject.entry().map(|it| name(it)).unwrap_or_default();
        grid.push([
            label,
            human(row.size),
            impact.verdict.name().replace('_', " "),
            names.join(", "),
        ]);
    }
    if grid.has_rows() {
        grid.write(out)?;
        writeln!(out)?;
    }
    table::paragraph("Versions", Vec::from_iter(versions), out)?;
    for (title, verdict) in
        [("Rebuild", CollationVerdict::Rebuild), ("Not checked", CollationVerdict::NotChecked)]
    {
        let rows = impacts(report).filter(|(_, it)| it.verdict == verdict);
        table::paragraph(
            title,
            rows.map(|(row, it)| format!("{}: {}", row.subject, it.reason)).collect(),
            out,
        )?;
    }
    table::skipped(report, out)?;
    table::damaged(report, out)?;
    writeln!(out, "Result: {}.", summary(report))
}

fn summary(report: &Report<CollationImpact>) -> String {
    use CollationVerdict::{NotChecked, Rebuild, Unchanged};
    let number = |verdict| impacts(report).filter(|(_, it)| it.verdict == verdict).count() as u64;
    let is_complete = !report.found_damage() && report.not_verified().next().is_none();
    let result = match [Rebuild, NotChecked, Unchanged].map(number) {
        [0, 0, 0] => "no index or partition depends on a collation library".to_owned(),
        [rebuild, not_checked, unchanged] => format!(
            "of {} that a collation library can affect, {rebuild} must be rebuilt on this machine, \
             {not_checked} could not be checked, and {unchanged} can stay",
            count(rebuild + not_checked + unchanged, "relation")
        ),
    };
    if is_complete {
        result
    } else {
        format!("the copy is damaged or not verified; as far as it shows, {result}")
    }
}
