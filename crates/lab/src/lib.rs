//! The harness and the data of the benchmarks in `benches/`. `docs/benchmarks.md` tells how to run them.
//!
//! A benchmark is a function that receives a [`Lab`]. The lab supplies the data, runs each
//! [`Trial`], and writes the tables and plots. A trial compares several ways of doing one job,
//! which are called its cells.
//!
//! Any failure, including a wrong answer, panics with a message that names the cause.

// Evicting files from the cache, and checking that, needs Linux.
#![cfg(target_os = "linux")]
#![allow(clippy::missing_panics_doc, reason = "everything here panics on failure")]

pub mod bare;
mod baseline;
pub mod by_hand;
pub mod cache;
mod data;
mod generate;
mod machine;
mod plot;
pub mod process;
mod report;
mod server;
mod settings;
mod trial;
pub mod words;

use std::cell::{self, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, SystemTime};
use std::{env, fs};

use pagefile::readstream::{FileStorage, IoMethod, StreamOptions};
use serde_json::Value;

use crate::baseline::Baselines;
pub use crate::data::{Index, IndexKind, Order, Relation, RowShape};
pub use crate::generate::btree::Built;
pub use crate::machine::cpus;
pub use crate::plot::Plot;
pub use crate::process::Sample;
use crate::report::Results;
pub use crate::report::Table;
pub use crate::server::Server;
use crate::settings::{Settings, Size};
pub use crate::trial::{Cell, Goal, Outcome, Trial, verdict};

/// The block size of all the data.
pub const BLOCK_SIZE: usize = 8192;
const SEGMENT_BLOCKS: u32 = 131_072;

/// The settings, data and report of one benchmark.
#[derive(Debug)]
pub struct Lab {
    settings: Settings,
    report: Results,
    baselines: Baselines,
    has_matched: cell::Cell<bool>,
    /// The directories that have been asked for.
    directories: RefCell<BTreeSet<PathBuf>>,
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

/// Builds the command `pgscan COMMAND PATH --format json`. Further arguments are split at spaces.
#[macro_export]
macro_rules! pgscan {
    ($command:expr, $path:expr, $more:expr) => {{
        let mut pgscan = testkit::runner::command($command);
        pgscan.arg($path).args(["--format", "json"]).args($more.split_whitespace());
        pgscan
    }};
}

/// Runs a benchmark, and leaves its results in `output`.
pub fn run(title: &str, output: &Path, measure: fn(&Lab)) -> ExitCode {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    if arguments.first().is_some_and(|first| first == process::LAUNCHER_FLAG) {
        return process::launch(&arguments[1..]);
    }
    match Settings::read(&arguments).and_then(|settings| run_with(title, output, settings, measure))
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("{message}");
            ExitCode::FAILURE
        }
    }
}

fn run_with(
    title: &str,
    output: &Path,
    settings: Settings,
    measure: fn(&Lab),
) -> Result<(), String> {
    let (is_check, is_filtered) =
        (settings.size == Size::Tiny, !settings.arguments.filters.is_empty());
    // A run under `cargo test` must not replace real results.
    let output = if is_check { &settings.directory.join("out") } else { output };
    let size = format!("{:?}", settings.size).to_lowercase();
    let now = jiff::Timestamp::UNIX_EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let run = format!("`{size}`, {now:.3}");
    let lab = Lab {
        report: Results::new(output, run, !is_check, is_filtered),
        baselines: Baselines::open(output, &size, &settings.arguments)?,
        settings,
        has_matched: false.into(),
        directories: RefCell::default(),
        server: OnceCell::new(),
        methods: OnceCell::new(),
    };
    let Lab { settings, report, .. } = &lab;
    if settings.arguments.list {
        measure(&lab);
        return Ok(());
    }
    report.text(&format!("# {title}\n\n{settings}\n\n{}", machine::describe(&settings.directory)));
    measure(&lab);
    if is_filtered && !lab.has_matched.get() {
        let filters = settings.arguments.filters.join(" ");
        return Err(format!(
            "no case of this benchmark matches `{filters}`; --list shows its cases"
        ));
    }
    lab.baselines.comparison().inspect(|table| lab.table(table));
    report.finish();
    Ok(())
}

impl Lab {
    /// Chooses a value by the size of this run: `cargo test`, the set `quick`, or the set `full`.
    pub fn size<T>(&self, tiny: T, quick: T, full: T) -> T {
        match self.settings.size {
            Size::Tiny => tiny,
            Size::Quick => quick,
            Size::Full => full,
        }
    }

    /// Returns whether to measure this case. With `--list`, it prints the name and returns `false`,
    /// so call it before making the case's data.
    pub fn wants(&self, case: &str) -> bool {
        let arguments = &self.settings.arguments;
        if !arguments.selects(case) {
            return false;
        }
        if arguments.list {
            println!("{case}: benchmark");
        }
        self.has_matched.set(true);
        !arguments.list
    }

    /// Returns whether a server builds the data, and the server and fio are measured too.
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

    /// A directory on the disk under test. It is kept between runs, except by the set `full`.
    pub fn directory(&self, name: &str) -> PathBuf {
        let directory = self.settings.directory.join(name);
        fs::create_dir_all(&directory).expect("cannot make a directory");
        self.directories.borrow_mut().insert(directory.clone());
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

    /// Returns fio's engine for asynchronous reads, if this run compares with fio.
    pub fn fio_engine(&self) -> Option<&'static str> {
        if self.has_peers() && !testkit::process::exists("fio") {
            self.skip("fio", "it is not installed");
            return None;
        }
        let has_ring = self.methods().contains(&IoMethod::IoUring);
        self.has_peers().then_some(if has_ring { "io_uring" } else { "libaio" })
    }

    /// Reports that a measurement is skipped.
    pub fn skip(&self, what: &str, why: impl std::fmt::Display) {
        if !self.settings.arguments.list {
            self.report.once(&format!("SKIPPED {what}: {why}"));
        }
    }

    /// Runs a trial, and writes its table.
    pub fn run(&self, trial: Trial<'_>) -> Outcome {
        let (runs, seconds) = self.size((1, 0), (7 * trial.times, 1), (7 * trial.times, 2));
        let min_time = Duration::from_secs(seconds);
        let outcome = trial.run(self.settings.runs.unwrap_or(runs), min_time);
        self.report.times(outcome.table());
        outcome
            .medians()
            .for_each(|(case, cell, milliseconds)| self.record(case, cell, milliseconds));
        outcome
    }

    /// Returns a command's peak resident memory over a few runs, in MiB. `check` receives its JSON.
    pub fn peak(&self, command: &Command, check: impl Fn(&Value)) -> f64 {
        let run = |_| {
            let (mebibytes, document) = process::peak(command);
            check(&document);
            mebibytes
        };
        (0..self.size(1, 3, 3)).map(run).fold(0.0, f64::max)
    }

    /// Writes a table of named peaks, each beside the allowed maximum.
    pub fn peaks(&self, case: &str, most: f64, peaks: impl IntoIterator<Item = (String, f64)>) {
        let title = format!("{case}: peak resident memory");
        let mut table = Table::new(&title, ["cell", "MiB", "target", "result"]);
        for (name, peak) in peaks {
            let result = verdict(peak <= most).into();
            table.row([name, format!("{peak:.1}"), format!("{most:.1}"), result]);
        }
        self.table(&table);
    }

    /// Saves a time in a baseline, or compares it with one. [`run`](Self::run) does this for a
    /// trial.
    pub fn record(&self, case: &str, cell: &str, milliseconds: f64) {
        self.baselines.record(case, cell, milliseconds);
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

impl Drop for Lab {
    fn drop(&mut self) {
        // The server must stop before its files are deleted.
        self.server.take();
        if !self.settings.keeps_data {
            self.directories.get_mut().iter().for_each(|it| _ = fs::remove_dir_all(it));
        }
    }
}

/// Ends a benchmark whose settings or input are wrong.
pub fn refuse(why: impl std::fmt::Display) -> ! {
    eprintln!("{why}");
    std::process::exit(1)
}

/// Formats a count for the name of a case, such as `50M` or `100k`.
pub fn short(count: u64) -> String {
    match count {
        _ if count.is_multiple_of(1_000_000) => format!("{}M", count / 1_000_000),
        _ if count.is_multiple_of(1000) => format!("{}k", count / 1000),
        _ => count.to_string(),
    }
}
