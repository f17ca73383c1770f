//! The subcommands. Each has a file that says how its figures are shown.

mod backups;
mod completions;
mod index;
mod list;
mod lookup;
mod man;
mod page;
mod prewarm;
mod report;
mod sample;
mod scan;
mod table;
mod verify;

use clap::{Parser, Subcommand};

use crate::args::Relations;
use crate::exit::{Exit, Outcome};
use crate::run::Run;

/// Exact statistics from PostgreSQL's files, without a server
///
/// pgscan reads a copy of a data directory, a base backup or one relation's file, from PostgreSQL 12
/// to 19, and never writes to it. Its figures are exact for a cluster that was shut down or whose WAL
/// is there to be replayed, and close for any other.
#[derive(Parser)]
#[command(version, after_help = examples(&[
    "report /backup/pgdata",
    "index /backup/pgdata shop.public.orders --format json",
    "verify /backup/base.tar.gz",
    "help report",
]) + "\n\n" + ENVIRONMENT + "\n\n" + Exit::HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Print only damage, errors and exceeded limits, so that cron stays silent
    #[arg(short, long, global = true, display_order = 900)]
    pub quiet: bool,
}

const ENVIRONMENT: &str = "\
Environment:
  NO_COLOR  if set, help and usage errors are plain, as all else always is
  TMPDIR    where the catalogs of a compressed archive are kept during a run
  PGBACKREST_REPO1_CIPHER_PASS, WALG_LIBSODIUM_KEY
            the key of an encrypted repository
  AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY
            how to reach S3";

#[derive(Subcommand)]
pub enum Command {
    /// Index statistics, as pgstatindex, pgstathashindex and pgstatginindex give them
    #[command(after_help = examples_and_status(&[
        "index /backup/pgdata shop.public.orders",
        "index /backup/pgdata -d shop --exclude 'pg_*.*' --format csv",
        "index 16402 --pg-version 16 --checksums on",
    ]))]
    Index(Relations),

    /// Live, dead and free space in tables, as pgstattuple gives them
    #[command(after_help = examples_and_status(&[
        "table /backup/pgdata 'shop.public.*'",
        "table /backup/pgdata shop.public.orders --sample 30000",
    ]))]
    Table(table::TableArgs),

    /// What each REINDEX would give back, ranked
    #[command(after_help = examples_and_status(&[
        "report /backup/pgdata",
        "report /backup/pgdata -d shop --sql reindex.sql --html report.html",
        "report /backup/pgdata --baseline last.json --json last.json --fail-above 10GB",
    ]))]
    Report(report::ReportArgs),

    /// Names, kinds, files and sizes
    #[command(after_help = examples_and_status(&["list /backup/pgdata 'order*'"]))]
    List(Relations),

    /// Find damage, as pg_verifybackup, pg_checksums and pg_amcheck do
    #[command(after_help = examples_and_status(&[
        "verify /backup/pgdata --deep",
        "verify /backup/pgdata --direct --max-rate 200MB",
    ]))]
    Verify(verify::VerifyArgs),

    /// The backups in a repository, with their kinds, times, sizes and parents
    #[command(after_help = examples_and_status(&[
        "backups /var/lib/pgbackrest",
    ]))]
    Backups(backups::BackupsArgs),

    /// One page, decoded as pageinspect does it
    #[command(after_help = examples_and_status(&[
        "page /backup/pgdata shop.public.orders_pkey --block 3",
        "page /backup/pgdata/base/16384/16402 --block 0",
    ]))]
    Page(page::PageArgs),

    /// A table's visible rows, as they lie or by an index, and the reading that they take
    #[command(after_help = examples_and_status(&[
        "scan /backup/pgdata shop.public.orders",
        "scan /backup/pgdata orders --index orders_pkey --from 1000 --to 2000 --io-stats",
        "scan /backup/pgdata orders --index orders_pkey --backward --limit 10 --tids",
    ]))]
    Scan(scan::ScanArgs),

    /// How much memory an index needs: its hit ratios for your keys, by the size of the pool
    #[command(after_help = examples_and_status(&[
        "lookup /backup/pgdata orders_pkey --keys ids.csv --pool-size 16MB 64MB 256MB",
    ]))]
    Lookup(lookup::LookupArgs),

    /// Load relations into the kernel's cache, as pg_prewarm does
    #[command(after_help = examples_and_status(&[
        "prewarm /var/lib/postgresql/18/main shop.public.orders",
    ]))]
    Prewarm(Relations),

    /// Print a shell's completion script
    #[command(after_help = examples(&[
        "completions bash > ~/.local/share/bash-completion/completions/pgscan",
        "completions zsh > ~/.zfunc/_pgscan",
        "completions fish > ~/.config/fish/completions/pgscan.fish",
    ]))]
    Completions(completions::CompletionsArgs),

    /// Print a manual page, or install them all
    #[command(after_help = examples(&[
        "man report > pgscan-report.1",
        "man --output-dir ~/.local/share/man/man1",
    ]))]
    Man(man::ManArgs),
}

fn examples(lines: &[&str]) -> String {
    let lines: String = lines.iter().map(|line| format!("\n  pgscan {line}")).collect();
    format!("Examples:{lines}")
}

/// The end of the help of a command that reads a copy.
fn examples_and_status(lines: &[&str]) -> String {
    format!("{}\n\n{}", examples(lines), Exit::HELP)
}

impl Command {
    pub fn run(&self) -> Outcome {
        match self {
            Self::Index(args) => Run::of(args).show(|job| job.index()),
            Self::Table(args) => args.run(),
            Self::Report(args) => args.run(),
            Self::List(args) => Run::of(args).show(|job| job.list()),
            Self::Verify(args) => args.run(),
            Self::Backups(args) => args.run(),
            Self::Page(args) => args.run(),
            Self::Scan(args) => args.run(),
            Self::Lookup(args) => args.run(),
            Self::Prewarm(args) => prewarm::run(args),
            Self::Completions(args) => args.run(),
            Self::Man(args) => args.run(),
        }
    }
}
