//! The results, as Markdown.

use std::time::Duration;
use std::{fs, thread};

use testkit::Cluster;

use super::memory::{self, Peak};

/// One row of the result: pgscan beside a peer. They take turns, so that both meet the same noise.
pub struct Timing {
    pub case: String,
    pub options: &'static str,
    /// How many times faster than its peer pgscan should be.
    pub target_ratio: Option<f64>,
    pub peer: Vec<Duration>,
    pub pgscan: Vec<Duration>,
}

impl Timing {
    pub fn new(case: impl Into<String>, options: &'static str, target_ratio: Option<f64>) -> Self {
        Self { case: case.into(), options, target_ratio, peer: Vec::new(), pgscan: Vec::new() }
    }

    pub fn add(&mut self, peer: Duration, pgscan: Duration) {
        self.peer.push(peer);
        self.pgscan.push(pgscan);
    }
}

/// What was measured, and on what.
pub fn print_setup(running: &Cluster, data: &str) {
    println!("PostgreSQL {}; {data}, with checksums.", running.sql("SHOW server_version"));
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    println!("{}, {cpus} CPUs, Linux {}.", cpu_model(), kernel.trim());
}

/// The table of times.
pub fn print_timings(timings: &[Timing]) {
    println!("\nMedians in milliseconds, with the fastest and slowest run.\n");
    println!("| Case | Options | Runs | Peer | pgscan | Ratio | Target | Result |");
    println!("|---|---|--:|--:|--:|--:|--:|---|");
    for timing in timings {
        let (peer, pgscan) = (Spread::of(&timing.peer), Spread::of(&timing.pgscan));
        let ratio = peer.median / pgscan.median;
        let target = timing.target_ratio.map_or(String::new(), |target| format!("{target}x"));
        let result = timing.target_ratio.map_or("", |target| verdict(ratio >= target));
        let (case, options, runs) = (&timing.case, label(timing.options), timing.pgscan.len());
        println!(
            "| {case} | {options} | {runs} | {peer} | {pgscan} \
             | {ratio:.2}x | {target} | {result} |"
        );
    }
}

/// The table of peak memory.
pub fn print_peaks(peaks: &[Peak], target_mebibytes: u64) {
    let floor = mebibytes(memory::floor_bytes());
    println!("\nPeak resident memory in MiB; `true` measures {floor:.1} in the same way.\n");
    println!("| Case | Peak | Target | Result |");
    println!("|---|--:|--:|---|");
    for peak in peaks {
        let (case, size) = (&peak.case, mebibytes(peak.bytes));
        let result = verdict(peak.bytes <= target_mebibytes << 20);
        println!("| {case} | {size:.1} | {target_mebibytes} | {result} |");
    }
}

/// A cell's times, in milliseconds.
pub struct Spread {
    fastest: f64,
    pub median: f64,
    slowest: f64,
}

impl Spread {
    pub fn of(times: &[Duration]) -> Self {
        let mut sorted: Vec<f64> = times.iter().map(|time| time.as_secs_f64() * 1000.0).collect();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        Self { fastest: sorted[0], median, slowest: sorted[last] }
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.1} ({:.0} to {:.0})", self.median, self.fastest, self.slowest)
    }
}

pub fn label(options: &str) -> String {
    if options.is_empty() { "default".into() } else { format!("`{options}`") }
}

pub fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "**missed**" }
}

fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

fn cpu_model() -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into()
}
