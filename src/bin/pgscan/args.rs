//! The command line, and the libraries' options that it stands for.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use pagefile::readstream::{IoMethod, RateLimit, StreamOptions};
use pagefile::{MajorVersion, OpenOptions, ScanOptions};

use crate::size::Size;

const EXIT_STATUS: &str = "\
Exit status:
  0  everything was read, or skipped with a reason
  1  something is damaged or unreadable
  2  could not run";

/// Exact statistics from PostgreSQL's files, without a server
#[derive(Parser)]
#[command(version, after_help = EXIT_STATUS)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Index statistics, as pgstatindex and pgstathashindex give them
    #[command(after_help = format!("\
Examples:
  pgscan index /backup/pgdata/base/16384/16402
  pgscan index 16402 --pg-version 16 --checksums on --format json

{EXIT_STATUS}"))]
    Index(IndexArgs),
}

#[derive(Args)]
pub struct IndexArgs {
    /// The index's file, as pg_relation_filepath() names it; later segments are found
    pub path: PathBuf,

    /// How to print the results
    #[arg(long, value_enum, default_value_t = Format::Table)]
    pub format: Format,

    /// Print the I/O counters under the table (JSON always has them)
    #[arg(long)]
    pub io_stats: bool,

    #[command(flatten)]
    pub input: InputArgs,

    #[command(flatten)]
    pub io: IoArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

#[derive(Clone, Copy, ValueEnum)]
enum Checksums {
    Auto,
    On,
    Off,
}

#[derive(Args)]
pub struct InputArgs {
    /// Whether to verify page checksums; auto does if the control file says that pages have them
    #[arg(long, value_enum, default_value_t = Checksums::Auto)]
    checksums: Checksums,

    /// The major version that wrote a lone file with no cluster around it
    #[arg(long, value_name = "N")]
    pg_version: Option<MajorVersion>,
}

impl InputArgs {
    pub fn options(&self) -> OpenOptions {
        let mut options = OpenOptions::new();
        if let Some(version) = self.pg_version {
            options = options.pg_version(version);
        }
        match self.checksums {
            Checksums::Auto => options,
            Checksums::On => options.checksums(true),
            Checksums::Off => options.checksums(false),
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Reading")]
pub struct IoArgs {
    /// auto falls back and says so; any other is an error if it cannot start
    #[arg(long, value_name = "METHOD", default_value = "auto")]
    #[arg(value_parser = PossibleValuesParser::new(["auto", "sync", "worker", "io_uring"])
        .try_map(|name| name.parse::<IoMethod>()))]
    io_method: IoMethod,

    /// The largest read: 1 to 128 blocks, or a size such as 256kB [default: 16]
    #[arg(long, value_name = "SIZE")]
    io_combine_limit: Option<Size>,

    /// The most reads in flight for each thread: 1 to 1000 [default: 4, or 32 with --direct]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(StreamOptions::MAX_IO_CONCURRENCY)))]
    io_concurrency: Option<u32>,

    /// Read with O_DIRECT, leaving the kernel's cache alone
    #[arg(long)]
    direct: bool,

    /// Threads [default: the CPUs available]
    #[arg(short, long, value_name = "N", value_parser = jobs)]
    jobs: Option<NonZeroUsize>,

    /// Read at most this much a second, such as 50MB
    #[arg(long, value_name = "SIZE", value_parser = rate)]
    max_rate: Option<NonZeroU64>,
}

fn jobs(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "expected a number from 1 up")
}

fn rate(text: &str) -> Result<NonZeroU64, &'static str> {
    let (Size::Bare(bytes) | Size::Bytes(bytes)) = text.parse()?;
    // Someone who types `50` means megabytes, and would wait for ever.
    NonZeroU64::new(bytes).filter(|_| bytes >= 1024).ok_or("expected 1kB or more, such as 50MB")
}

impl IoArgs {
    pub fn options(&self, block_size: usize) -> Result<ScanOptions, String> {
        let mut stream = StreamOptions::new().io_method(self.io_method).direct(self.direct);
        if let Some(limit) = self.io_combine_limit {
            stream = stream.io_combine_limit(combine_limit_blocks(limit, block_size as u64)?);
        }
        if let Some(reads) = self.io_concurrency {
            stream = stream.io_concurrency(reads);
        }
        if let Some(rate) = self.max_rate {
            stream = stream.rate_limit(&RateLimit::new(rate));
        }
        let options = ScanOptions::new().stream(stream);
        Ok(match self.jobs {
            Some(jobs) => options.jobs(jobs),
            None => options,
        })
    }
}

fn combine_limit_blocks(limit: Size, block_size: u64) -> Result<u32, String> {
    const MOST: u32 = StreamOptions::MAX_IO_COMBINE_LIMIT;
    let blocks = match limit {
        Size::Bare(blocks) => blocks,
        Size::Bytes(bytes) => bytes / block_size,
    };
    u32::try_from(blocks).ok().filter(|blocks| (1..=MOST).contains(blocks)).ok_or_else(|| {
        let (least, most) = (block_size / 1024, block_size / 1024 * u64::from(MOST));
        format!("--io-combine-limit must be 1 to {MOST} blocks ({least}kB to {most}kB)")
    })
}
