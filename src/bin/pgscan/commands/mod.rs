//! The subcommands. Each has a file that says how its figures are shown.

mod index;
mod list;
mod lookup;
mod page;
mod report;
mod sample;
mod scan;
mod table;
mod verify;

use clap::{Args, Subcommand};
use pgscan::{InputOptions, Job, Pattern, Report};

use crate::args::CommonArgs;
use crate::output::{self, Figures};
use crate::progress::Progress;
use crate::{DAMAGED, EXIT_STATUS, Failure, messages};

#[derive(Subcommand)]
pub enum Command {
    /// Index statistics, as pgstatindex, pgstathashindex and pgstatginindex give them
    #[command(after_help = examples(&[
        "index /backup/pgdata shop.public.orders",
        "index /backup/pgdata -d shop --exclude 'pg_*.*' --format csv",
        "index 16402 --pg-version 16 --checksums on",
    ]))]
    Index(Relations),

    /// Live, dead and free space in tables, as pgstattuple gives them
    #[command(after_help = examples(&[
        "table /backup/pgdata 'shop.public.*'",
        "table /backup/pgdata shop.public.orders --sample 30000",
    ]))]
    Table(sample::TableArgs),

    /// What each REINDEX would give back, ranked
    #[command(after_help = examples(&[
        "report /backup/pgdata",
        "report /backup/pgdata -d shop --sql reindex.sql --html report.html",
        "report /backup/pgdata --baseline last.json --json last.json --fail-above 10GB",
    ]) + "\n  3  there is more to reclaim than --fail-above allows")]
    Report(report::ReportArgs),

    /// Names, kinds, files and sizes
    #[command(after_help = examples(&["list /backup/pgdata 'order*'"]))]
    List(Relations),

    /// Damaged pages in every fork, as pg_checksums --check finds them
    #[command(after_help = examples(&["verify /backup/pgdata --direct --max-rate 200MB"]))]
    Verify(Relations),

    /// One page, decoded as pageinspect does it
    #[command(after_help = examples(&[
        "page /backup/pgdata shop.public.orders_pkey --block 3",
        "page /backup/pgdata/base/16384/16402 --block 0",
    ]))]
    Page(page::PageArgs),

    /// A table's visible rows, as they lie or by an index, and the reading that they take
    #[command(after_help = examples(&[
        "scan /backup/pgdata shop.public.orders",
        "scan /backup/pgdata orders --index orders_pkey --from 1000 --to 2000 --io-stats",
        "scan /backup/pgdata orders --index orders_pkey --backward --limit 10 --tids",
    ]))]
    Scan(scan::ScanArgs),

    /// How much memory an index needs: its hit ratios for your keys, by the size of the pool
    #[command(after_help = examples(&[
        "lookup /backup/pgdata orders_pkey --keys ids.csv --pool-size 16MB 64MB 256MB",
    ]))]
    Lookup(lookup::LookupArgs),

    /// Load relations into the kernel's cache, as pg_prewarm does
    #[command(after_help = examples(&["prewarm /var/lib/postgresql/18/main shop.public.orders"]))]
    Prewarm(Relations),
}

fn examples(lines: &[&str]) -> String {
    let lines: String = lines.iter().map(|line| format!("  pgscan {line}\n")).collect();
    format!("Examples:\n{lines}\n{EXIT_STATUS}")
}

/// The arguments of a command that takes any number of relations.
#[derive(Args)]
pub struct Relations {
    #[command(flatten)]
    pub common: CommonArgs,

    /// [[database.]schema.]name, with psql's wildcards and quoting; a table brings its indexes,
    /// partitions and TOAST along [default: every relation]
    #[arg(value_name = "PATTERN")]
    pub patterns: Vec<Pattern>,
}

impl Command {
    /// Returns the exit status.
    pub fn run(&self) -> Result<u8, Failure> {
        match self {
            Self::Index(args) => args.show(|job| job.index()),
            Self::Table(args) => args.run(),
            Self::Report(args) => args.run(),
            Self::List(args) => args.show(|job| job.list()),
            Self::Verify(args) => args.show(|job| job.verify()),
            Self::Page(args) => args.run(),
            Self::Scan(args) => args.run(),
            Self::Lookup(args) => args.run(),
            Self::Prewarm(args) if args.common.io.direct => {
                Err("--direct reads past the kernel's cache, so it would load nothing".into())
            }
            Self::Prewarm(args) => args.show_at_random(|job| job.prewarm()),
        }
    }
}

type Outcome<T> = Result<Report<T>, pgscan::Error>;

impl Relations {
    fn show<T: Figures>(&self, job: impl FnOnce(&Job<'_>) -> Outcome<T>) -> Result<u8, Failure> {
        show(&self.common, run(&self.common, &self.patterns, job)?)
    }

    fn show_at_random<T: Figures>(
        &self,
        job: impl FnOnce(&Job<'_>) -> Outcome<T>,
    ) -> Result<u8, Failure> {
        show(&self.common, run_at_random(&self.common, &self.patterns, job)?)
    }
}

/// Runs a job under a progress bar, and tells its warnings and problems.
fn run<T>(
    args: &CommonArgs,
    patterns: &[Pattern],
    job: impl FnOnce(&Job<'_>) -> Outcome<T>,
) -> Result<Report<T>, Failure> {
    run_with(args.input.options(), args, patterns, job)
}

/// The same, for a job that would refuse a compressed archive.
fn run_at_random<T>(
    args: &CommonArgs,
    patterns: &[Pattern],
    job: impl FnOnce(&Job<'_>) -> Outcome<T>,
) -> Result<Report<T>, Failure> {
    run_with(args.input.options().random_access(true), args, patterns, job)
}

fn run_with<T>(
    input: InputOptions,
    args: &CommonArgs,
    patterns: &[Pattern],
    job: impl FnOnce(&Job<'_>) -> Outcome<T>,
) -> Result<Report<T>, Failure> {
    let (progress, options) = Progress::attach(args.io.options_before_opening());
    let input = input.scan_options(options).open(&args.path)?;
    drop(progress);
    let (progress, options) = Progress::attach(args.io.options(input.layout().block_size())?);
    let report = job(&Job::new(&input).selection(args.selection(patterns)).scan_options(options));
    drop(progress);
    // The state of the copy may be why a name is not found.
    let tell = |_: &_| input.warnings().iter().for_each(|it| messages::say("warning", it));
    let report = report.inspect_err(tell)?;
    messages::findings(&report);
    Ok(report)
}

/// Prints a report, and returns the exit status.
fn show<T: Figures>(args: &CommonArgs, report: Report<T>) -> Result<u8, Failure> {
    output::print(&report, args.format, args.io_stats)?;
    let status = if report.found_damage() { DAMAGED } else { 0 };
    // The process ends here, and freeing each row would only delay that.
    std::mem::forget(report);
    Ok(status)
}
