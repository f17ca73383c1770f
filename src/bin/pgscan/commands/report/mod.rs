//! `report`: its options, and the outputs of its one scan.

mod baseline;
mod destination;
mod figures;
mod html;
mod listings;
mod overview;
mod picture;
mod sql;
mod terminal;

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use pgscan::{Report, ReportOptions};

use self::baseline::Baseline;
use self::figures::Finding;
use self::overview::{Limits, Overview};
use super::Relations;
use crate::output::{self, Format};
use crate::size::{self, human};
use crate::{DAMAGED, Failure, messages};

const ABOVE_LIMIT: u8 = 3;

const ADVICE: &str = "Advice";
const OUTPUT: &str = "Further output (- is stdout, in place of the table)";

#[derive(Args)]
pub struct ReportArgs {
    /// The rows in each list of the table; JSON and CSV hold every relation
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,

    #[command(flatten)]
    relations: Relations,

    /// An index is worth rebuilding if it would give back this much, and --min-percent
    #[arg(help_heading = ADVICE, long, value_name = "SIZE", default_value = "1MB")]
    #[arg(value_parser = size::bytes)]
    min_size: u64,

    /// An index is worth rebuilding if it would give back this share of itself, and --min-size
    #[arg(help_heading = ADVICE, long, value_name = "N", default_value = "20")]
    #[arg(value_parser = percent)]
    min_percent: f64,

    /// An earlier run's JSON: show what has grown since
    #[arg(help_heading = ADVICE, long, value_name = "FILE")]
    baseline: Option<PathBuf>,

    /// Exit with 3 if the indexes worth rebuilding would give back more than this in all
    #[arg(help_heading = ADVICE, long, value_name = "SIZE", value_parser = size::bytes)]
    fail_above: Option<u64>,

    /// Write the JSON, which a later --baseline can read
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Write a psql script that does what the report advises
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    sql: Option<PathBuf>,

    /// Write one self-contained page, with a map of each large index
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    html: Option<PathBuf>,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|it| (0.0..=100.0).contains(it)).ok_or("expected a number from 0 to 100")
}

#[derive(Clone, Copy)]
enum Document {
    Json,
    Sql,
    Html,
}

impl ReportArgs {
    pub fn run(&self) -> Result<u8, Failure> {
        let Relations { common, patterns } = &self.relations;
        let (to_stdout, to_files): (Vec<_>, Vec<_>) =
            self.documents().partition(|(_, path)| path.as_os_str() == "-");
        if to_stdout.len() + usize::from(common.format != Format::Table) > 1 {
            return Err("only one of --json, --sql, --html and --format can have stdout".into());
        }
        // A scan can take hours, so all that can fail without it comes first.
        let kept = self.baseline.as_deref().filter(|_| self.baseline != self.json);
        let inputs: Vec<_> = kept.into_iter().chain([&*common.path]).collect();
        destination::check(to_files.iter().map(|(_, path)| path.as_path()), &inputs)?;
        let baseline = self.read_baseline()?;

        let report = super::run(common, patterns, |job| {
            let mut report = job.report(&self.options())?;
            report.warnings.extend(baseline.iter().filter_map(|it| it.warning(&report.cluster)));
            Ok(report)
        })?;
        let report = Finding::of_all(report, baseline.as_ref());

        let write = |document, out: &mut dyn Write| self.write(document, &report, &baseline, out);
        for (document, path) in to_files {
            destination::write(path, |out| write(document, out))?;
        }
        match to_stdout.first() {
            None if common.format != Format::Table => {
                output::print(&report, common.format, common.io_stats)?;
            }
            Some(&(document, _)) => output::to_stdout(|out| {
                write(document, out)?;
                self.io_stats(&report, &mut io::stderr())
            })?,
            None => output::to_stdout(|out| {
                terminal::write(
                    &self.overview(&report, &baseline, terminal::limits(self.top)),
                    out,
                )?;
                self.io_stats(&report, out)
            })?,
        }
        Ok(self.status(&report))
    }

    fn documents(&self) -> impl Iterator<Item = (Document, &PathBuf)> {
        [(Document::Json, &self.json), (Document::Sql, &self.sql), (Document::Html, &self.html)]
            .into_iter()
            .filter_map(|(document, path)| Some((document, path.as_ref()?)))
    }

    fn options(&self) -> ReportOptions {
        let maps = if self.html.is_some() { html::MOST_MAPS } else { 0 };
        ReportOptions::new().min_size(self.min_size).min_percent(self.min_percent).block_maps(maps)
    }

    fn read_baseline(&self) -> Result<Option<Baseline>, Failure> {
        let Some(path) = &self.baseline else { return Ok(None) };
        // The first run of a job that keeps its own baseline.
        if self.json == self.baseline && matches!(path.try_exists(), Ok(false)) {
            messages::say("warning", format_args!("{}: there is no baseline yet", path.display()));
            return Ok(None);
        }
        let in_file = |error| format!("--baseline {}: {error}", path.display());
        Ok(Some(Baseline::read(path).map_err(in_file)?))
    }

    fn overview(
        &self,
        report: &Report<Finding>,
        baseline: &Option<Baseline>,
        limits: Limits,
    ) -> Overview {
        Overview::new(report, baseline.as_ref(), (self.min_size, self.min_percent), limits)
    }

    fn write(
        &self,
        document: Document,
        report: &Report<Finding>,
        baseline: &Option<Baseline>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        match document {
            Document::Json => output::json::write(report, out),
            Document::Sql => sql::write(report, out),
            Document::Html => {
                let overview = self.overview(report, baseline, html::LIMITS);
                let page = html::page(&overview, &picture::of_all(report), &report.warnings);
                out.write_all(page.as_bytes())
            }
        }
    }

    fn io_stats(&self, report: &Report<Finding>, out: &mut dyn Write) -> io::Result<()> {
        if self.relations.common.io_stats { output::table::io_stats(report, out) } else { Ok(()) }
    }

    fn status(&self, report: &Report<Finding>) -> u8 {
        let gain = report.rows.iter().flat_map(|row| &row.figures).map(Finding::recommended).sum();
        let exceeded = self.fail_above.filter(|&limit| gain > limit);
        if let Some(limit) = exceeded {
            let (gain, limit) = (human(gain), human(limit));
            messages::say(
                "warning",
                format_args!("{gain} to reclaim is above --fail-above {limit}"),
            );
        }
        match exceeded {
            _ if report.found_damage() => DAMAGED,
            Some(_) => ABOVE_LIMIT,
            None => 0,
        }
    }
}
