//! The options that every command has, and the libraries' options that they stand for.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum, value_parser};
use datadir::WalReplay;
use pagefile::readstream::{IoMethod, RateLimit, StreamOptions};
use pagefile::{Layout, MajorVersion, ScanOptions};
use pgscan::{OpenOptions, Pattern, Selection};

use crate::output::Format;
use crate::size::Size;

#[derive(Args)]
pub struct CommonArgs {
    /// A data directory, a base backup, a tar archive, a pgBackRest, WAL-G or Barman repository, any of
    /// those at s3://BUCKET/PREFIX, or one relation's file
    pub path: PathBuf,

    /// Only these databases
    #[arg(short, long, value_name = "PATTERN")]
    database: Vec<Pattern>,

    /// Not these relations, nor what they bring along
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<Pattern>,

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

impl CommonArgs {
    pub fn selection(&self, patterns: &[Pattern]) -> Selection {
        let selection = patterns.iter().cloned().fold(Selection::new(), Selection::include);
        let selection = self.exclude.iter().cloned().fold(selection, Selection::exclude);
        self.database.iter().cloned().fold(selection, Selection::database)
    }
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

#[derive(Clone, Copy, ValueEnum)]
enum Switch {
    Auto,
    On,
    Off,
}

#[derive(Args)]
pub struct InputArgs {
    /// Whether to verify page checksums; auto does if the control file says that pages have them
    #[arg(long, value_enum, default_value_t = Switch::Auto)]
    checksums: Switch,

    /// The major version that wrote a lone file with no cluster around it
    #[arg(long, value_name = "N")]
    pg_version: Option<MajorVersion>,

    /// Read the tablespace that the copy says is in OLD from NEW; write an = in a path as \=
    #[arg(short = 'T', long, value_name = "OLD=NEW", value_parser = mapping)]
    tablespace_mapping: Vec<(PathBuf, PathBuf)>,

    /// Which backup of a repository, as `pgscan backups` lists them [default: the newest finished one]
    #[arg(long, value_name = "LABEL", conflicts_with = "prior")]
    pub backup: Option<String>,

    /// An earlier backup that an incremental one needs; repeat it back to the full one, in any order
    #[arg(long, value_name = "PATH")]
    prior: Vec<PathBuf>,

    /// Whether to replay the WAL of a copy that was not shut down; auto does if the WAL is there, and
    /// on fails if it is not
    #[arg(long, value_enum, default_value_t = Switch::Auto)]
    wal: Switch,

    /// A folder or archive with the copy's WAL, if that is kept elsewhere
    #[arg(long, value_name = "PATH")]
    wal_dir: Option<PathBuf>,
}

fn mapping(text: &str) -> Result<(PathBuf, PathBuf), &'static str> {
    // No argument can hold a zero byte.
    let text = text.replace("\\=", "\0");
    match text.split('=').map(|path| path.replace('\0', "=")).collect::<Vec<_>>()[..] {
        [ref old, ref new] if !old.is_empty() && !new.is_empty() => Ok((old.into(), new.into())),
        _ => Err("expected two directories with one = between them"),
    }
}

impl InputArgs {
    pub fn options(&self) -> OpenOptions {
        let mut options = self.prior.iter().fold(OpenOptions::new(), OpenOptions::prior);
        for (old, new) in &self.tablespace_mapping {
            options = options.tablespace_mapping(old, new);
        }
        if let Some(label) = &self.backup {
            options = options.backup(label);
        }
        if let Some(version) = self.pg_version {
            options = options.pg_version(version);
        }
        if let Some(path) = &self.wal_dir {
            options = options.wal_dir(path);
        }
        options = options.wal(match self.wal {
            Switch::Auto => WalReplay::Auto,
            Switch::On => WalReplay::On,
            Switch::Off => WalReplay::Off,
        });
        match self.checksums {
            Switch::Auto => options,
            Switch::On => options.checksums(true),
            Switch::Off => options.checksums(false),
        }
    }
}

const READING: &str = "Reading";

#[derive(Args)]
pub struct IoArgs {
    /// How to read; auto falls back and says so, any other is an error if it cannot start
    #[arg(help_heading = READING, long, value_name = "METHOD", default_value = "auto")]
    #[arg(value_parser = PossibleValuesParser::new(["auto", "sync", "worker", "io_uring"])
        .try_map(|name| name.parse::<IoMethod>()))]
    io_method: IoMethod,

    /// The largest read: 1 to 128 blocks, or a size such as 256kB [default: 16; 32 for 64MB or more]
    #[arg(help_heading = READING, long, value_name = "SIZE")]
    io_combine_limit: Option<Size>,

    /// The most reads in flight for each thread: 1 to 1000 [default: 32; fewer in a long file]
    #[arg(help_heading = READING, long, value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(StreamOptions::MAX_IO_CONCURRENCY)))]
    io_concurrency: Option<u32>,

    /// Read with O_DIRECT, leaving the kernel's cache alone
    #[arg(help_heading = READING, long)]
    pub direct: bool,

    /// The most threads [default: the CPUs available]
    #[arg(help_heading = READING, short, long, value_name = "N", value_parser = jobs)]
    jobs: Option<NonZeroUsize>,

    /// Read at most this much a second, such as 50MB
    #[arg(help_heading = READING, long, value_name = "SIZE", value_parser = rate)]
    max_rate: Option<NonZeroU64>,
}

fn jobs(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "expected a number from 1 up")
}

fn rate(text: &str) -> Result<NonZeroU64, &'static str> {
    let bytes = crate::size::bytes(text)?;
    // Someone who types `50` means megabytes, and would wait for ever.
    NonZeroU64::new(bytes).filter(|_| bytes >= 1024).ok_or("expected 1kB or more, such as 50MB")
}

impl IoArgs {
    pub fn options(&self, block_size: usize) -> Result<ScanOptions, String> {
        let limit = self.io_combine_limit.map(|it| combine_limit_blocks(it, block_size as u64));
        Ok(self.options_with(limit.transpose()?))
    }

    /// The combine limit cannot be judged until the block size is known.
    pub fn options_before_opening(&self) -> ScanOptions {
        self.options(Layout::default().block_size()).unwrap_or_else(|_| self.options_with(None))
    }

    fn options_with(&self, combine_limit_blocks: Option<u32>) -> ScanOptions {
        let mut stream = StreamOptions::new().io_method(self.io_method).direct(self.direct);
        if let Some(blocks) = combine_limit_blocks {
            stream = stream.io_combine_limit(blocks);
        }
        if let Some(reads) = self.io_concurrency {
            stream = stream.io_concurrency(reads);
        }
        if let Some(rate) = self.max_rate {
            stream = stream.rate_limit(&RateLimit::new(rate));
        }
        let options = ScanOptions::new().stream_options(stream);
        match self.jobs {
            Some(jobs) => options.threads(jobs),
            None => options,
        }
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
