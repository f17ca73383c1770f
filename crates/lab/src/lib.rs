//! The harness and the data of the benchmarks in `benches/`. `docs/benchmarks.md` tells how to run them.
//!
//! A benchmark is a function that is given a [`Lab`]. It asks that for its data, which is generated
//! or built by a server, and has it run each [`Trial`]: several ways of doing one job, which take
//! turns. The lab writes the tables and the plots.
//!
//! Whatever goes wrong panics with the cause, a wrong answer above all.

// Eviction and its check are Linux's.
#![cfg(target_os = "linux")]
#![allow(clippy::missing_panics_doc, reason = "everything here panics on failure")]

pub mod bare;
pub mod cache;
mod data;
pub mod fio;
mod generate;
mod interval;
mod machine;
mod memory;
mod plot;
pub mod process;
mod report;
mod sample;
mod server;
mod settings;
mod table;
mod trial;

use std::cell::OnceCell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use pagefile::readstream::{FileStorage, IoMethod, StreamOptions};

pub use crate::data::{Built, Index, IndexKind, Order, Relation, Row};
pub use crate::plot::Plot;
use crate::report::Report;
pub use crate::sample::Sample;
pub use crate::server::Server;
use crate::settings::{Settings, Size};
pub use crate::table::Table;
pub use crate::trial::{Cell, Goal, Outcome, Trial};

/// The block size of all the data.
pub const BLOCK_SIZE: usize = 8192;
const SEGMENT_BLOCKS: u32 = 131_072;

/// What a benchmark works in.
#[derive(Debug)]
pub struct Lab {
    settings: Settings,
    report: Report,
    server: OnceCell<Server>,
    methods: OnceCell<Vec<IoMethod>>,
}

/// Defines the `main` of a benchmark, from its title and its function.
#[macro_export]
macro_rules! main {
    ($title:literal, $measure:path) => {
        fn main() -> std::process::ExitCode {
            let target = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("lab");
            $crate::run($title, &target.join(env!("CARGO_CRATE_NAME")), $measure)
        }
    };
}

/// `pgscan COMMAND PATH --format json`, with more arguments that are split at spaces.
#[macro_export]
macro_rules! pgscan {
    ($command:expr, $path:expr, $more:expr) => {{
        let mut pgscan = std::process::Command::new(env!("CARGO_BIN_EXE_pgscan"));
        pgscan.arg($command).arg($path).args(["--format", "json"]).args($more.split_whitespace());
        pgscan
    }};
}

/// Runs a benchmark, and leaves its results in `output`.
pub fn run(title: &str, output: &Path, measure: fn(&Lab)) -> ExitCode {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    if arguments.first().is_some_and(|first| first == memory::LAUNCHER_FLAG) {
        return memory::launch(&arguments[1..]);
    }
    let settings = match Settings::read(&arguments) {
        Ok(settings) => settings,
        Err(message) => {
            eprintln!("{message}");
            return ExitCode::FAILURE;
        }
    };
    // A check of the benchmarks must not replace anyone's results.
    let output = if settings.size == Size::Tiny { &settings.directory.join("out") } else { output };
    let report = Report::new(output, settings.size != Size::Tiny);
    report.text(&format!("# {title}\n\n{settings}\n\n{}", machine::describe(&settings.directory)));
    let lab = Lab { settings, report, server: OnceCell::new(), methods: OnceCell::new() };
    measure(&lab);
    lab.report.finish();
    ExitCode::SUCCESS
}

impl Lab {
    /// Chooses by the size of this run: a check, the quick subset, or the published one.
    pub fn size<T>(&self, tiny: T, quick: T, full: T) -> T {
        match self.settings.size {
            Size::Tiny => tiny,
            Size::Quick => quick,
            Size::Full => full,
        }
    }

    /// Whether the command line selects the case of this name. The name must have each of its words,
    /// and lack each that follows `no-`.
    pub fn wants(&self, case: &str) -> bool {
        let words: Vec<_> = case.split([' ', ',']).collect();
        let has = |wanted: &str| words.contains(&wanted);
        let selects = |filter: &String| match filter.strip_prefix("no-") {
            Some(unwanted) => !has(unwanted),
            None => has(filter),
        };
        self.settings.filters.iter().all(selects)
    }

    /// Whether a server builds the data, and it and fio are peers.
    pub fn has_peers(&self) -> bool {
        self.settings.with_peers
    }

    /// The server that holds the experiments' data, if there are peers.
    pub fn server(&self) -> Option<&Server> {
        self.has_peers().then(|| self.server.get_or_init(|| self.start_server("experiments")))
    }

    /// Starts the cluster that is kept under this name.
    pub fn start_server(&self, name: &str) -> Server {
        let server = Server::start(&self.directory(name), self.settings.size == Size::Tiny);
        self.report.once(&format!("The server is PostgreSQL {}.", server.version()));
        server.refusals().iter().for_each(|why| self.skip("an `io_method` of the server", why));
        server
    }

    /// A directory on the disk under test, which is kept between runs.
    pub fn directory(&self, name: &str) -> PathBuf {
        let directory = self.settings.directory.join(name);
        fs::create_dir_all(&directory).expect("cannot make a directory");
        directory
    }

    /// The I/O methods that work here. Containers often forbid io_uring.
    pub fn methods(&self) -> &[IoMethod] {
        let works = |&method: &IoMethod| {
            let opened = StreamOptions::new().io_method(method).open(FileStorage::new(1), 0..0);
            opened.inspect_err(|why| self.skip(&method.to_string(), why)).is_ok()
        };
        let all = [IoMethod::Sync, IoMethod::Worker, IoMethod::IoUring];
        self.methods.get_or_init(|| all.into_iter().filter(works).collect())
    }

    /// Says that something is left out.
    pub fn skip(&self, what: &str, why: impl std::fmt::Display) {
        self.report.once(&format!("SKIPPED {what}: {why}"));
    }

    /// Runs a trial, and writes its table.
    pub fn run(&self, trial: Trial<'_>) -> Outcome {
        let (runs, seconds) = self.size((1, 0), (7 * trial.times, 1), (7 * trial.times, 2));
        let least_time = Duration::from_secs(seconds);
        let outcome = trial.run(self.settings.runs.unwrap_or(runs), least_time);
        self.report.outcome(&outcome);
        outcome
    }

    /// Writes a table of something other than times.
    pub fn table(&self, table: &Table) {
        self.report.table(table);
    }

    /// Writes a plot.
    pub fn plot(&self, plot: &Plot) {
        self.report.plot(plot);
    }
}

/// The threads that pgscan uses by default.
pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A count as the cases' names have it: `50M`, `100k`.
pub fn short(count: u64) -> String {
    match count {
        _ if count.is_multiple_of(1_000_000) => format!("{}M", count / 1_000_000),
        _ if count.is_multiple_of(1000) => format!("{}k", count / 1000),
        _ => count.to_string(),
    }
}

/// The word for a target that is met, or is not.
pub fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}
