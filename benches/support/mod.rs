//! What the benchmarks of the command share.
//!
//! | Setting | Default | Meaning |
//! |---|---|---|
//! | `PGSCAN_BENCH_DIR` | /var/tmp/pgscan-bench | keeps the clusters between runs |
//! | `PGSCAN_BENCH_RUNS` | 11 | runs a cell |

#![allow(dead_code, reason = "each benchmark uses a part")]

pub mod cache;
pub mod memory;
pub mod report;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Output};
use std::time::{Duration, Instant};
use std::{env, iter};

use serde_json::Value;
use testkit::{Cluster, Installation};

/// The server to compare with.
pub const MAJOR: u32 = 18;

pub struct Settings {
    pub directory: PathBuf,
    pub runs: usize,
}

/// The `main` of a benchmark that needs a server.
pub fn main(name: &str, measure: fn(&Settings) -> Result<(), String>) -> ExitCode {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    if arguments.first().is_some_and(|first| first == memory::LAUNCHER_FLAG) {
        return memory::launch(&arguments[1..]);
    }
    if !arguments.iter().any(|argument| argument == "--bench") {
        eprintln!("{name}: nothing measured; run `cargo bench --bench {name}`");
        return ExitCode::SUCCESS;
    }
    let run = || {
        Installation::find(MAJOR)?;
        let directory = env::var_os("PGSCAN_BENCH_DIR").unwrap_or("/var/tmp/pgscan-bench".into());
        measure(&Settings { directory: directory.into(), runs: setting("PGSCAN_BENCH_RUNS", 11)? })
    };
    run()
        .inspect_err(|message| eprintln!("{message}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// A positive number from the environment.
pub fn setting(name: &str, default: usize) -> Result<usize, String> {
    let Ok(text) = env::var(name) else { return Ok(default) };
    let number = text.replace([',', '_'], "").parse().ok().filter(|&number| number > 0);
    number.ok_or_else(|| format!("{name} must be a positive whole number, not {text:?}"))
}

impl Settings {
    /// Starts the cluster that is kept under this name. `build` must make only what is not there yet.
    pub fn cluster(&self, name: &str, build: &str) -> Cluster {
        let directory = self.directory.join(name);
        eprintln!("Preparing {}", directory.display());
        let mut cluster = Cluster::builder(MAJOR)
            .checksums(true)
            .persistent(directory)
            // Spares the build from writing everything to the WAL as well.
            .setting("wal_level", "minimal")
            .setting("max_wal_senders", "0")
            .start();
        cluster.sql(build);
        restart(&mut cluster);
        // Otherwise the files would be written back in the middle of the measurements.
        nix::unistd::sync();
        cluster
    }
}

/// Empties shared_buffers.
pub fn restart(cluster: &mut Cluster) {
    cluster.stop();
    cluster.start();
}

/// The segment files of the fork that begins with `first`.
pub fn segments(first: &Path) -> Vec<PathBuf> {
    let later = (1..).map(|segment| first.with_extension(segment.to_string()));
    iter::once(first.to_owned()).chain(later.take_while(|path| path.exists())).collect()
}

/// The time of a script's last statement on a new connection, as psql reports it, and its rows.
/// Connecting is not counted.
pub fn time_sql(cluster: &Cluster, script: &str) -> (Duration, String) {
    let output = cluster.sql(&format!("\\timing on\n{script}"));
    let (rows, time) = output.rsplit_once("Time: ").expect("psql gave no time");
    let milliseconds = time.split(' ').next().and_then(|number| number.parse::<f64>().ok());
    let rows = rows.lines().filter(|line| !line.starts_with("Time: ")).collect::<Vec<_>>();
    (Duration::from_secs_f64(milliseconds.expect("a number") / 1000.0), rows.join("\n"))
}

/// `pgscan COMMAND PATH --format json`, with more arguments that are split at spaces.
pub fn pgscan(command: &str, path: &Path, more: &str) -> Command {
    let mut pgscan = Command::new(env!("CARGO_BIN_EXE_pgscan"));
    pgscan.arg(command).arg(path).args(["--format", "json"]).args(more.split_whitespace());
    pgscan
}

/// The time of a whole process, from before its start until after its exit. It must succeed.
pub fn time(command: &mut Command) -> (Duration, Output) {
    let start = Instant::now();
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let elapsed = start.elapsed();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    (elapsed, output)
}

pub fn json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).expect("pgscan printed no JSON")
}
