//! The options that most commands share, and the steps that follow from them: open the input, run
//! one job on it, and print the report.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum, value_parser};
use datadir::WalReplay;
use pagefile::readstream::{IoMethod, RateLimit, StreamOptions};
use pagefile::{Layout, MajorVersion, ScanOptions};
use pgscan::{CollationLibraries, Error, Job, OpenOptions, Pattern, Report, Selection};

use crate::messages::Progress;
use crate::output::{Format, Tabular};
use crate::process::{Exit, Failure, Outcome};
use crate::size::Size;
use crate::{messages, output, process, size};

#[derive(Args)]
pub struct CommonArgs {
    /// What to read: a data directory, a base backup, a tar archive, a pgBackRest, WAL-G or Barman
    /// repository, or the file of one relation. All but the last can also be in the cloud, as
    /// s3://BUCKET/PREFIX, az://CONTAINER/PREFIX or gs://BUCKET/PREFIX
    pub path: PathBuf,

    /// Read only the databases that match this pattern; can be repeated
    #[arg(short, long, value_name = "PATTERN")]
    database: Vec<Pattern>,

    /// Leave out the relations that match this pattern, with their indexes, partitions and TOAST
    /// tables; can be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<Pattern>,

    /// The format of the output
    #[arg(long, value_enum, default_value_t = Format::Table)]
    pub format: Format,

    /// Also print the I/O counters (JSON always includes them)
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

    /// The relations to read, as [[database.]schema.]name with psql's wildcards and quoting. A
    /// table includes its indexes, partitions and TOAST table [default: every relation]
    #[arg(value_name = "PATTERN")]
    pub patterns: Vec<Pattern>,
}

/// The aliases are other spellings of a Boolean value in postgresql.conf.
#[derive(Clone, Copy, ValueEnum)]
enum Switch {
    Auto,
    #[value(aliases = ["true", "yes"])]
    On,
    #[value(aliases = ["false", "no"])]
    Off,
}

#[derive(Args)]
pub struct InputArgs {
    /// Whether to verify page checksums; auto verifies them if the cluster has checksums enabled
    #[arg(long, value_enum, default_value_t = Switch::Auto)]
    checksums: Switch,

    /// The major version of PostgreSQL, for a single file outside its data directory
    #[arg(long, value_name = "N")]
    pg_version: Option<MajorVersion>,

    /// Read the tablespace whose original directory was OLD from the directory NEW; can be
    /// repeated. Write \= for an = in a path
    #[arg(short = 'T', long, value_name = "OLD=NEW", value_parser = mapping)]
    tablespace_mapping: Vec<(PathBuf, PathBuf)>,

    /// Which backup of a repository to read; `pgscan backups` lists the labels [default: the newest
    /// finished backup]
    #[arg(long, value_name = "LABEL", conflicts_with = "prior")]
    pub backup: Option<String>,

    /// An earlier backup that an incremental backup depends on. Repeat the option for each one back
    /// to the full backup, in any order
    #[arg(long, value_name = "PATH")]
    prior: Vec<PathBuf>,

    /// Whether to replay the WAL if the cluster was not shut down cleanly. With `--wal auto`, a
    /// copy without any WAL is not verified, and a gap in the WAL is damage. With `--wal on`, both
    /// are errors. With `--wal off`, the files are accepted as they are
    #[arg(long, value_enum, default_value_t = Switch::Auto)]
    wal: Switch,

    /// Where the WAL is, if it is not stored with the backup: a directory, a tar archive, or the WAL
    /// archive of pgBackRest, WAL-G or Barman
    #[arg(long, value_name = "PATH")]
    wal_dir: Option<PathBuf>,

    /// Barman's basebackups_directory, if it is outside the server's folder
    #[arg(long, value_name = "PATH", conflicts_with = "prior")]
    base_dir: Option<PathBuf>,
}

fn mapping(text: &str) -> Result<(PathBuf, PathBuf), &'static str> {
    // A zero byte can stand for an escaped `=`, because no argument can contain one.
    let text = text.replace("\\=", "\0");
    match text.split('=').map(|path| path.replace('\0', "=")).collect::<Vec<_>>()[..] {
        [ref old, ref new] if !old.is_empty() && !new.is_empty() => Ok((old.into(), new.into())),
        _ => Err("expected OLD=NEW, two directories with one = between them"),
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
        if let Some(path) = &self.base_dir {
            options = options.base_dir(path);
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

/// The option of the commands that compare keys.
#[derive(Args)]
pub struct IcuArgs {
    /// The ICU library (libicui18n, or its directory) that compares text under ICU collations
    /// [default: the newest one on this machine]
    #[arg(long, value_name = "PATH")]
    icu_library: Option<PathBuf>,
}

const READING: &str = "Reading";

#[derive(Clone, Copy, ValueEnum)]
enum Method {
    Auto,
    Sync,
    Worker,
    #[value(name = "io_uring", aliases = ["io-uring", "iouring"])]
    IoUring,
}

#[derive(Args)]
pub struct IoArgs {
    /// How to read files. With auto, a method that is not available is replaced by another, with a
    /// warning. A method that you name must be available
    #[arg(help_heading = READING, long, value_name = "METHOD")]
    #[arg(value_enum, default_value_t = Method::Auto)]
    io_method: Method,

    /// The maximum size of one read: 1 to 128 blocks, or a size such as 256kB [default: 16 blocks,
    /// or 32 in a scan of 64MB or more]
    #[arg(help_heading = READING, long, value_name = "SIZE", value_parser = size::blocks_or_bytes)]
    io_combine_limit: Option<Size>,

    /// The maximum number of reads that each thread has in flight: 1 to 1000 [default: 32, or 64
    /// with --direct; for a large file that is read in order, 4, or 16 with --direct]
    #[arg(help_heading = READING, long, value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(StreamOptions::MAX_IO_CONCURRENCY)))]
    io_concurrency: Option<u32>,

    /// Read with O_DIRECT, which bypasses the kernel's page cache
    #[arg(help_heading = READING, long)]
    pub direct: bool,

    /// The maximum number of threads [default: the number of CPUs available]
    #[arg(help_heading = READING, short, long, value_name = "N", value_parser = jobs)]
    jobs: Option<NonZeroUsize>,

    /// Read at most this much per second, such as 50MB or 50MB/s
    #[arg(help_heading = READING, long, value_name = "SIZE", value_parser = size::rate)]
    max_rate: Option<NonZeroU64>,
}

fn jobs(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "expected a whole number of at least 1")
}

impl IoArgs {
    pub fn options(&self, block_size: usize) -> Result<ScanOptions, String> {
        let limit = self.io_combine_limit.map(|it| combine_limit_blocks(it, block_size as u64));
        Ok(self.options_with(limit.transpose()?))
    }

    /// The options for opening the input. The block size is not known yet, so a combine limit that
    /// seems invalid is ignored here. [`options`](Self::options) checks it later.
    pub fn options_before_opening(&self) -> ScanOptions {
        self.options(Layout::default().block_size()).unwrap_or_else(|_| self.options_with(None))
    }

    fn options_with(&self, combine_limit_blocks: Option<u32>) -> ScanOptions {
        let method = match self.io_method {
            Method::Auto => IoMethod::Auto,
            Method::Sync => IoMethod::Sync,
            Method::Worker => IoMethod::Worker,
            Method::IoUring => IoMethod::IoUring,
        };
        let mut stream = StreamOptions::new().io_method(method).direct(self.direct);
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
    const MAX: u32 = StreamOptions::MAX_IO_COMBINE_LIMIT;
    let blocks = match limit {
        Size::Bare(blocks) => blocks,
        Size::Bytes(bytes) => bytes / block_size,
    };
    u32::try_from(blocks).ok().filter(|blocks| (1..=MAX).contains(blocks)).ok_or_else(|| {
        let (min_kb, max_kb) = (block_size / 1024, block_size / 1024 * u64::from(MAX));
        format!("--io-combine-limit must be 1 to {MAX} blocks ({min_kb}kB to {max_kb}kB)")
    })
}

/// The input and the patterns of a job, before anything is opened.
pub struct Runner<'a> {
    args: &'a CommonArgs,
    patterns: &'a [Pattern],
    random_access: bool,
    icu_library: Option<&'a Path>,
}

impl<'a> Runner<'a> {
    pub fn new(args: &'a CommonArgs, patterns: &'a [Pattern]) -> Self {
        Self { args, patterns, random_access: false, icu_library: None }
    }

    pub fn of(relations: &'a Relations) -> Self {
        Self::new(&relations.common, &relations.patterns)
    }

    /// Marks a job that cannot read a compressed archive. Such an archive is then refused at once,
    /// and not after a pass over all of it.
    pub fn random_access(self) -> Self {
        Self { random_access: true, ..self }
    }

    pub fn icu(self, args: &'a IcuArgs) -> Self {
        Self { icu_library: args.icu_library.as_deref(), ..self }
    }

    /// Opens the input and runs the job, with a progress bar.
    pub fn job<T>(&self, job: impl FnOnce(&Job<'_>) -> Result<T, Error>) -> Result<T, Failure> {
        process::reserve_descriptors()?;
        let libraries = match self.icu_library {
            Some(path) => CollationLibraries::with_icu(path)
                .map_err(|error| format!("--icu-library {}: {error}", path.display()))?,
            None => CollationLibraries::new(),
        };
        let CommonArgs { path, input, io, .. } = self.args;
        let (progress, options) = Progress::attach(io.options_before_opening());
        let options = input.options().random_access(self.random_access).scan_options(options);
        let input = pgscan::Input::open_with(path, &options)?;
        drop(progress);
        let (progress, options) = Progress::attach(io.options(input.layout().block_size())?);
        let selection = self.args.selection(self.patterns);
        let settings = Job::new(&input).selection(selection).scan_options(options);
        let result = job(&settings.collation_libraries(libraries));
        drop(progress);
        // The input's warnings can explain a failure, for example why a name was not found.
        Ok(result.inspect_err(|_| messages::warnings(input.warnings()))?)
    }

    /// Runs the job, and prints its warnings, its problems and its report.
    pub fn show<T: Tabular>(
        &self,
        job: impl FnOnce(&Job<'_>) -> Result<Report<T>, Error>,
    ) -> Outcome {
        let mut report = self.job(job)?;
        messages::announce(&mut report, &[]);
        let CommonArgs { format, io_stats, .. } = *self.args;
        output::print(
            &report,
            format,
            io_stats,
            |out| T::table(&report, out),
            |out| report.write_json(out),
        )?;
        let exit = Exit::of(&report);
        // The process is about to end, and freeing every row would only delay that.
        std::mem::forget(report);
        Ok(exit)
    }
}
