//! `report`: its options, and the outputs of its one scan.

mod destination;
mod figures;
mod html;
mod lister;
mod listing;
mod overview;
mod picture;
mod prometheus;
mod sql;
mod terminal;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::Args;
use pgscan::{Advice, AdviceTotals, Baseline, Report, ReportOptions};

use self::overview::Overview;
use crate::args::Relations;
use crate::exit::{Exit, Failure, Outcome};
use crate::output::{self, Format, files, table};
use crate::run::Run;
use crate::size::{self, human};
use crate::{limits, messages, signals};

const ADVICE: &str = "Advice";
const OUTPUT: &str = "Further output (- is stdout, in place of the table)";

#[derive(Args)]
pub struct ReportArgs {
    /// The rows in each list of the table; JSON and CSV hold every table and index
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,

    #[command(flatten)]
    relations: Relations,

    /// Advise a rebuild or rewrite that would reclaim this much, and --min-percent
    #[arg(help_heading = ADVICE, long, value_name = "SIZE", default_value = "1MB")]
    #[arg(value_parser = size::bytes)]
    min_size: u64,

    /// Advise one that would reclaim this share of the relation, and --min-size
    #[arg(help_heading = ADVICE, long, value_name = "N", default_value = "20")]
    #[arg(value_parser = percent)]
    min_percent: f64,

    /// An earlier run's JSON: show what has grown since
    #[arg(help_heading = ADVICE, long, value_name = "FILE")]
    baseline: Option<PathBuf>,

    /// Exit with 3 if the indexes worth rebuilding would give back more than this in all
    #[arg(help_heading = ADVICE, long, value_name = "SIZE", value_parser = size::bytes)]
    fail_above: Option<u64>,

    /// Exit with 3 if the copy is older than this, such as 36h or 7d
    #[arg(help_heading = ADVICE, long, value_name = "DURATION", value_parser = duration)]
    max_age: Option<Duration>,

    /// Write the JSON, which a later --baseline can read
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Write a psql script that does what the report advises
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    sql: Option<PathBuf>,

    /// Write one self-contained page, with a map of each large relation
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Write the figures in Prometheus's text format
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|it| (0.0..=100.0).contains(it)).ok_or("expected a number from 0 to 100")
}

fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|error| format!("expected a duration such as 36h or 7d: {error}"))
}

#[derive(Clone, Copy)]
enum Document {
    Table,
    Json,
    Sql,
    Html,
    Prometheus,
}

impl ReportArgs {
    pub fn run(&self) -> Outcome {
        let common = &self.relations.common;
        let (to_stdout, to_files): (Vec<_>, Vec<_>) =
            self.documents().partition(|(_, path)| path.as_os_str() == "-");
        if to_stdout.len() + usize::from(common.format != Format::Table) > 1 {
            return Err(
                "only one of --json, --sql, --html, --prometheus and --format can have stdout"
                    .into(),
            );
        }
        // A scan can take hours, so all that can fail without it comes first.
        let kept = self.baseline.as_deref().filter(|_| self.baseline != self.json);
        let inputs: Vec<_> = kept.into_iter().chain([&*common.path]).collect();
        destination::check(to_files.iter().map(|(_, path)| path.as_path()), &inputs)?;
        let baseline = self.read_baseline()?;

        let report = signals::keep_from_new_threads(|| self.scan(baseline.as_ref()))?;

        let write =
            |document, out: &mut dyn Write| self.write(document, &report, baseline.as_ref(), out);
        files::write(&to_files, write)?;
        match to_stdout.first() {
            None if common.format != Format::Table => {
                output::print(&report, common.format, common.io_stats)?;
            }
            None if messages::is_quiet() => {}
            None => output::to_stdout(|out| write(Document::Table, out))?,
            Some(&(document, _)) => {
                output::to_stdout(|out| write(document, out))?;
                if common.io_stats {
                    messages::io_stats(&report);
                }
            }
        }
        Ok(self.exit(&report))
    }

    fn documents(&self) -> impl Iterator<Item = (Document, &PathBuf)> {
        [
            (Document::Json, &self.json),
            (Document::Sql, &self.sql),
            (Document::Html, &self.html),
            (Document::Prometheus, &self.prometheus),
        ]
        .into_iter()
        .filter_map(|(document, path)| Some((document, path.as_ref()?)))
    }

    fn scan(&self, baseline: Option<&Baseline>) -> Result<Report<Advice>, Failure> {
        let options = ReportOptions::new()
            .min_size(self.min_size)
            .min_percent(self.min_percent)
            .block_maps(if self.html.is_some() { html::MOST_MAPS } else { 0 });
        Run::of(&self.relations).report(|job| {
            let mut report = job.report(&options)?;
            if let Some(baseline) = baseline {
                baseline.compare(&mut report);
            }
            Ok(report)
        })
    }

    fn read_baseline(&self) -> Result<Option<Baseline>, Failure> {
        let Some(path) = &self.baseline else { return Ok(None) };
        // The first run of a job that keeps its own baseline.
        if self.json == self.baseline && matches!(path.try_exists(), Ok(false)) {
            messages::warning(format_args!("{}: there is no baseline yet", path.display()));
            return Ok(None);
        }
        let in_file = |error| format!("--baseline {}: {error}", path.display());
        Ok(Some(limits::open_baseline(path).and_then(Baseline::from_json).map_err(in_file)?))
    }

    fn write(
        &self,
        document: Document,
        report: &Report<Advice>,
        baseline: Option<&Baseline>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let overview =
            |limits| Overview::new(report, baseline, (self.min_size, self.min_percent), limits);
        match document {
            Document::Table => {
                terminal::write(&overview(terminal::limits(self.top)), out)?;
                if self.relations.common.io_stats { table::io_stats(report, out) } else { Ok(()) }
            }
            Document::Json => output::json::write(report, out),
            Document::Sql => sql::write(report, out),
            Document::Prometheus => prometheus::write(report, out),
            Document::Html => {
                let common = &self.relations.common;
                let chosen = report.typed_warnings().into_iter().find_map(|it| match it.kind {
                    pgscan::WarningKind::BackupChosen(label) => Some(label),
                    _ => None,
                });
                let backup = common.input.backup.clone().or(chosen);
                let origin = html::origin(&common.path, backup.as_deref(), report.cluster.as_ref());
                let page = html::page(
                    &origin,
                    &overview(html::LIMITS),
                    &picture::of_all(report),
                    &report.warnings,
                );
                out.write_all(page.as_bytes())
            }
        }
    }

    fn exit(&self, report: &Report<Advice>) -> Exit {
        let gain =
            AdviceTotals::of(report.rows.iter().flat_map(|row| &row.figures)).recommended_bytes;
        let too_much = self.fail_above.filter(|&limit| gain > limit).map(|limit| {
            format!("{} to reclaim is above --fail-above {}", human(gain), human(limit))
        });
        let exceeded = Vec::from_iter(too_much.into_iter().chain(self.why_too_old(report)));
        exceeded.iter().for_each(messages::alert);
        if exceeded.is_empty() || report.found_damage() {
            Exit::of(report)
        } else {
            Exit::AboveLimit
        }
    }

    fn why_too_old(&self, report: &Report<Advice>) -> Option<String> {
        let limit = self.max_age?;
        let Some(cluster) = &report.cluster else {
            return Some("the age of a lone file is unknown, so it cannot meet --max-age".into());
        };
        let age =
            SystemTime::now().duration_since(cluster.as_of).ok().filter(|&age| age > limit)?;
        let [age, limit] =
            [Duration::from_secs(age.as_secs()), limit].map(humantime::format_duration);
        let as_of = humantime::format_rfc3339_seconds(cluster.as_of);
        Some(format!("the copy is from {as_of}, and its age of {age} is above --max-age {limit}"))
    }
}
