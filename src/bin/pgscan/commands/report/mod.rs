//! The `report` command: its options, and the outputs that it writes from a single scan.

mod gauges;
mod html;
mod lister;
mod listing;
mod overview;

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use pgscan::{Advice, AdviceTotals, Baseline, Report, ReportOptions, Verification, VerifyOptions};

use self::listing::ShownRows;
use self::overview::Overview;
use super::verify;
use crate::age::MaxAge;
use crate::args::{IcuArgs, Relations, Runner};
use crate::output::documents::{Document, Documents, HEADING as OUTPUT};
use crate::output::{files, table};
use crate::process::{Exit, Failure, Outcome};
use crate::size::{self, human};
use crate::{messages, process};

const ADVICE: &str = "Advice";

#[derive(Args)]
pub struct ReportArgs {
    /// Show at most N lines in each list; JSON and CSV always have every table and index
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,

    #[command(flatten)]
    relations: Relations,

    /// Also check for damage as `pgscan verify --deep` does, in the same passes over the files. A
    /// damaged relation gets no advice to rebuild or rewrite it
    #[arg(long)]
    verify: bool,

    /// With --verify, do not check the WAL after the backup's end
    #[arg(long, requires = "verify")]
    no_archive: bool,

    #[command(flatten)]
    icu: IcuArgs,

    /// Advise a rebuild or rewrite only if at least this much space is reclaimable
    #[arg(help_heading = ADVICE, long, value_name = "SIZE", default_value = "1MB")]
    #[arg(value_parser = size::bytes)]
    min_size: u64,

    /// Advise a rebuild or rewrite only if at least N percent of the relation is bloat
    #[arg(help_heading = ADVICE, long, value_name = "N", default_value = "20")]
    #[arg(value_parser = percent)]
    min_percent: f64,

    /// Compare with the JSON of an earlier run, and show the relations whose size or bloat has grown
    #[arg(help_heading = ADVICE, long, value_name = "FILE")]
    baseline: Option<PathBuf>,

    /// Exit with status 3 if the advised rebuilds and rewrites would reclaim more than SIZE in total
    #[arg(help_heading = ADVICE, long, value_name = "SIZE", value_parser = size::bytes)]
    fail_above: Option<u64>,

    /// Exit with status 3 if the copy is older than DURATION, such as 36h or 7d
    #[arg(help_heading = ADVICE, long, value_name = "DURATION", value_parser = MaxAge::parse)]
    max_age: Option<MaxAge>,

    /// Write the report as JSON, which a later run can use as its --baseline
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Write a psql script that removes the bloat, as the report advises
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    sql: Option<PathBuf>,

    /// Write a self-contained HTML page, with a map of each large relation
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Write metrics in Prometheus's text format
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|it| (0.0..=100.0).contains(it)).ok_or("expected a number from 0 to 100")
}

/// Everything that the documents are written from.
struct ReportData {
    report: Report<Advice>,
    verification: Option<Verification>,
    baseline: Option<Baseline>,
}

impl ReportArgs {
    pub fn run(&self) -> Outcome {
        let options = [
            (Document::Json, &self.json),
            (Document::Sql, &self.sql),
            (Document::Html, &self.html),
            (Document::Prometheus, &self.prometheus),
        ];
        let read_only = self.baseline.as_deref().filter(|_| !self.overwrites_baseline());
        let documents = Documents::check(&self.relations.common, options, read_only)?;
        let baseline = self.read_baseline()?;
        let found = process::keep_signals_from_new_threads(|| self.scan(baseline))?;
        documents.write(&found.report, |document, out| self.write(document, &found, out))?;
        Ok(self.exit(&found))
    }

    fn scan(&self, baseline: Option<Baseline>) -> Result<ReportData, Failure> {
        let options = ReportOptions::new()
            .min_size(self.min_size)
            .min_percent(self.min_percent)
            .block_maps(if self.html.is_some() { html::MAX_MAPS } else { 0 });
        let (mut report, mut verification) =
            Runner::of(&self.relations).icu(&self.icu).job(|job| {
                if !self.verify {
                    return Ok((job.report(&options)?, None));
                }
                let checks = VerifyOptions::new().deep(true).archive(!self.no_archive);
                let (report, found) = job.report_and_verify(&options, &checks)?;
                Ok((report, Some(found)))
            })?;
        if let Some(baseline) = &baseline {
            baseline.compare(&mut report);
        }
        // The report takes over these warnings, so that every output has each of them once.
        let warnings = verification.as_mut().map(|it| std::mem::take(&mut it.report.warnings));
        messages::announce(&mut report, &warnings.unwrap_or_default());
        if let Some(verification) = &mut verification {
            verification.report.warnings.extend(report.not_verified().cloned());
        }
        Ok(ReportData { report, verification, baseline })
    }

    fn overwrites_baseline(&self) -> bool {
        let paths = self.json.as_ref().zip(self.baseline.as_ref());
        paths.is_some_and(|(json, baseline)| files::is_same_file(json, baseline))
    }

    fn read_baseline(&self) -> Result<Option<Baseline>, Failure> {
        let Some(path) = &self.baseline else { return Ok(None) };
        // A job that overwrites its own baseline has none on its first run.
        if self.overwrites_baseline() && matches!(path.try_exists(), Ok(false)) {
            messages::warning(format_args!("{}: there is no baseline yet", path.display()));
            return Ok(None);
        }
        let in_file = |error| format!("--baseline {}: {error}", path.display());
        Ok(Some(process::open_baseline(path).and_then(Baseline::from_json).map_err(in_file)?))
    }

    fn write(&self, document: Document, found: &ReportData, out: &mut dyn Write) -> io::Result<()> {
        let (report, verification) = (&found.report, found.verification.as_ref());
        let thresholds = (self.min_size, self.min_percent);
        let overview = |limits| Overview::new(report, found.baseline.as_ref(), thresholds, limits);
        match document {
            Document::Table => {
                let limits =
                    ShownRows { ranked_rows: self.top, other_rows: self.top, is_page: false };
                overview(limits).write_text(out)?;
                let Some(verification) = verification else { return Ok(()) };
                // The overview has listed the damaged relations.
                writeln!(out)?;
                table::skipped(&verification.report, out)?;
                verify::write_verdict(verification, out)
            }
            Document::Json => match verification {
                Some(verification) => report.write_json_with_checks(verification, out),
                None => report.write_json(out),
            },
            Document::Sql => overview::write_script(report, out),
            Document::Prometheus => gauges::write(report, verification, out),
            Document::Html => {
                let (path, verdict) =
                    (&self.relations.common.path, verification.map(verify::result));
                let page =
                    html::of_report(path, report, &overview(html::LIMITS), verdict.as_deref());
                out.write_all(page.as_bytes())
            }
        }
    }

    fn exit(&self, ReportData { report, verification, .. }: &ReportData) -> Exit {
        let totals = AdviceTotals::of(report.rows.iter().flat_map(|row| &row.figures));
        let reclaimable = totals.recommended_bytes + totals.rewrite_recommended_bytes;
        let too_much = self.fail_above.filter(|&limit| reclaimable > limit).map(|limit| {
            let (reclaimable, limit) = (human(reclaimable), human(limit));
            format!("the reclaimable bloat of {reclaimable} is above --fail-above {limit}")
        });
        let too_old = self.max_age.as_ref().and_then(|it| it.why_exceeded(report.cluster.as_ref()));
        let exceeded = Vec::from_iter(too_much.into_iter().chain(too_old));
        exceeded.iter().for_each(messages::alert);
        match verification.iter().any(|it| it.report.found_damage()) {
            true => Exit::Damaged,
            false => Exit::with_limits(report, &exceeded),
        }
    }
}
