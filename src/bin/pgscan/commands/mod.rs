//! The command line and its help. The modules run the subcommands and format their output.

mod backups;
mod collations;
mod manuals;
mod many_relations;
mod one_relation;
mod report;
mod verify;

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::args::{Relations, Runner};
use crate::process::{Exit, Outcome};

/// Find bloat and damage in PostgreSQL's files, without a server
///
/// pgscan reads a backup or a copy of a data directory of PostgreSQL 12 to 19. It measures the
/// bloat of tables and indexes, tells you which ones are worth rebuilding, and checks the files for
/// damage. It never changes the files that it reads.
///
/// The statistics equal the server's if the cluster was shut down cleanly, or if the copy has the
/// WAL, which pgscan then replays in memory and temporary files. Otherwise they can lack recent
/// changes, so pgscan says that they are not verified and exits with status 4.
#[derive(Parser)]
#[command(version, after_help = examples(&[
    "report /backup/pgdata",
    "index /backup/pgdata shop.public.orders --format json",
    "verify /backup/base.tar.zst",
    "help report",
]) + "\n\n" + ENVIRONMENT + "\n\n" + Exit::HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Print only damage, errors, exceeded limits and what makes the result doubtful, so that a
    /// successful cron job prints nothing. JSON, CSV and output files are still written
    #[arg(short, long, global = true, display_order = 900)]
    pub quiet: bool,
}

impl Cli {
    /// Parses the arguments of the process, with the rules that hold for every option of a kind.
    pub fn from_arguments() -> Result<Self, clap::Error> {
        let mut command = Self::command().mut_subcommands(|it| it.mut_args(apply_common_rules));
        let matches = command.try_get_matches_from_mut(std::env::args_os())?;
        Self::from_arg_matches(&matches).map_err(|error| error.format(&mut command))
    }
}

/// A value from a fixed list can be in any letter case, and a `PATH` cannot be a pipe.
fn apply_common_rules(arg: Arg) -> Arg {
    if arg.get_value_names().is_some_and(|names| names == ["PATH"]) {
        arg.value_parser(PathBufValueParser::new().try_map(refuse_pipe))
    } else {
        let is_enumerated =
            arg.get_action().takes_values() && !arg.get_possible_values().is_empty();
        arg.ignore_case(is_enumerated)
    }
}

/// Even a tar archive is read more than once and out of order, because its catalogs can come last.
fn refuse_pipe(path: PathBuf) -> Result<PathBuf, &'static str> {
    let is_stream = match fs::metadata(&path).map(|it| it.file_type()) {
        Ok(kind) => kind.is_fifo() || kind.is_socket() || kind.is_char_device(),
        Err(_) => path == Path::new("-"),
    };
    if is_stream {
        return Err(
            "pgscan cannot read from a pipe, a terminal or standard input, because it reads \
                    its input out of order. Save the data to a file and name that file. A \
                    compressed tar archive can be named directly.",
        );
    }
    Ok(path)
}

const ENVIRONMENT: &str = "\
Environment:
  NO_COLOR  if set, the help and usage errors have no colors (other output never has any)
  LOCPATH   further directories in which the C library looks for locales
  TMPDIR    the directory for temporary files, which compressed archives and WAL replay need
  PGBACKREST_REPO1_CIPHER_PASS, WALG_LIBSODIUM_KEY
            the key of an encrypted repository
  AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY
            the address and credentials of S3
  AZURE_STORAGE_ACCOUNT, AZURE_STORAGE_KEY, AZURE_STORAGE_CONNECTION_STRING
            those of Azure
  GOOGLE_APPLICATION_CREDENTIALS
            the credentials of Google Cloud Storage
  AWS_CA_BUNDLE
            a PEM file with the certificate of a private CA, for any cloud";

#[derive(Subcommand)]
pub enum Command {
    /// Show index statistics, like pgstatindex, pgstathashindex and pgstatginindex
    #[command(after_help = examples_and_status(&[
        "index /backup/pgdata shop.public.orders",
        "index /backup/pgdata -d shop --exclude 'pg_*.*' --format csv",
        "index 16402 --pg-version 16 --checksums on",
    ]))]
    Index(Relations),

    /// Show the live rows, dead rows and free space of tables, like pgstattuple
    #[command(after_help = examples_and_status(&[
        "table /backup/pgdata 'shop.public.*'",
        "table /backup/pgdata shop.public.orders --sample 30000",
    ]))]
    Table(many_relations::TableArgs),

    /// Rank indexes and tables by bloat: the space that REINDEX or VACUUM FULL would reclaim
    #[command(after_help = examples_and_status(&[
        "report /backup/pgdata",
        "report /backup/pgdata -d shop --sql reindex.sql --html report.html",
        "report /backup/pgdata --baseline last.json --json last.json --fail-above 10GB",
        "report /backup/base.tar.zst --verify",
    ]))]
    Report(report::ReportArgs),

    /// List tables, indexes and other relations, with their files and sizes
    #[command(after_help = examples_and_status(&["list /backup/pgdata 'order*'"]))]
    List(Relations),

    /// Check whether a backup or a data directory will restore, and find damage (corruption)
    ///
    /// By default this checks the files against the backup's manifest, the checksum of every page,
    /// the WAL that the backup needs, what a server reads at startup, and the structure of every
    /// index. For a repository, and with --wal-dir, it also reads the WAL archive to its end, and
    /// says up to which time the backup can be recovered. Together with --deep, it covers most of what pg_verifybackup, pg_checksums and
    /// pg_amcheck check.
    ///
    /// The last line of the output says which checks passed, which failed, and which could not be
    /// made. If the copy lacks evidence that the verdict needs, such as its WAL, the exit status is 4.
    #[command(after_help = examples_and_status(&[
        "verify /backup/pgdata --deep",
        "verify /var/lib/pgbackrest --quiet --prometheus verify.prom",
        "verify /var/lib/pgbackrest --all",
        "verify /backup/pgdata --direct --max-rate 200MB",
    ]))]
    Verify(verify::VerifyArgs),

    /// Find the indexes that must be rebuilt after an upgrade of the C library (glibc) or of ICU
    ///
    /// Run this on the machine or in the image that you are moving to. It compares the keys of every
    /// index that depends on a collation, under the libraries that are installed there. An index is
    /// "unchanged" only if all its keys are in order and a collation affects nothing else.
    ///
    /// The exit status is 3 if any index must be rebuilt or could not be checked.
    #[command(after_help = examples_and_status(&[
        "collations /backup/pgdata",
        "collations /backup/pgdata -d shop --sql rebuild.sql",
        "collations /backup/pgdata shop.public.customers --format json",
    ]))]
    Collations(collations::CollationsArgs),

    /// List the backups in a pgBackRest, WAL-G or Barman repository
    #[command(after_help = examples_and_status(&[
        "backups /var/lib/pgbackrest",
    ]))]
    Backups(backups::BackupsArgs),

    /// Show the contents of one page, like pageinspect
    #[command(after_help = examples_and_status(&[
        "page /backup/pgdata shop.public.orders_pkey --block 3",
        "page /backup/pgdata/base/16384/16402 --block 0",
    ]))]
    Page(one_relation::PageArgs),

    /// Count the visible rows of a table with a sequential or index scan, and show the I/O
    #[command(after_help = examples_and_status(&[
        "scan /backup/pgdata shop.public.orders",
        "scan /backup/pgdata orders --index orders_pkey --from 1000 --to 2000 --io-stats",
        "scan /backup/pgdata orders --index orders_pkey --backward --limit 10 --tids",
    ]))]
    Scan(one_relation::ScanArgs),

    /// Find out how much cache an index needs: look up your keys and show the hit ratios
    #[command(after_help = examples_and_status(&[
        "lookup /backup/pgdata orders_pkey --keys ids.csv --pool-size 16MB 64MB 256MB",
    ]))]
    Lookup(one_relation::LookupArgs),

    /// Load relations into the kernel's page cache, like pg_prewarm
    #[command(after_help = examples_and_status(&[
        "prewarm /var/lib/postgresql/18/main shop.public.orders --wal off",
    ]))]
    Prewarm(Relations),

    /// Print a completion script for a shell
    #[command(after_help = examples(&[
        "completions bash > ~/.local/share/bash-completion/completions/pgscan",
        "completions zsh > ~/.zfunc/_pgscan",
        "completions fish > ~/.config/fish/completions/pgscan.fish",
    ]))]
    Completions(manuals::CompletionsArgs),

    /// Print a manual page, or write all of them to a directory
    #[command(after_help = examples(&[
        "man report > pgscan-report.1",
        "man --output-dir ~/.local/share/man/man1",
    ]))]
    Man(manuals::ManArgs),
}

fn examples(lines: &[&str]) -> String {
    let lines: String = lines.iter().map(|line| format!("\n  pgscan {line}")).collect();
    format!("Examples:{lines}")
}

/// Returns the last sections of the help of a command that reads a cluster.
fn examples_and_status(lines: &[&str]) -> String {
    format!("{}\n\n{}", examples(lines), Exit::HELP)
}

impl Command {
    pub fn run(&self) -> Outcome {
        match self {
            Self::Index(args) => Runner::of(args).show(|job| job.index()),
            Self::Table(args) => args.run(),
            Self::Report(args) => args.run(),
            Self::List(args) => Runner::of(args).show(|job| job.list()),
            Self::Verify(args) => args.run(),
            Self::Collations(args) => args.run(),
            Self::Backups(args) => args.run(),
            Self::Page(args) => args.run(),
            Self::Scan(args) => args.run(),
            Self::Lookup(args) => args.run(),
            Self::Prewarm(args) => many_relations::prewarm(args),
            Self::Completions(args) => args.run(Cli::command()),
            Self::Man(args) => args.run(Cli::command()),
        }
    }
}
