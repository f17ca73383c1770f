//! The results, as Markdown.

use std::time::Duration;
use std::{fs, thread};

use crate::cases::Timing;
use crate::memory::Peak;
use crate::subject::Subject;

const PEAK_TARGET_MEBIBYTES: f64 = 32.0;

/// What was measured, and on what.
pub fn print_setup(subject: &Subject, rows: usize) {
    let version = subject.cluster.sql("SHOW server_version");
    let size = mebibytes(subject.index.count("index_size"));
    println!("PostgreSQL {version}; a B-tree of {rows} bigints, {size:.0} MiB, with checksums.");
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    println!("{}, {cpus} CPUs, Linux {}.", cpu_model(), kernel.trim());
}

/// The table of times.
pub fn print_timings(timings: &[Timing]) {
    println!("\nMedians in milliseconds, with the fastest and slowest run.\n");
    println!("| Case | Options | Runs | Server | pgscan | Ratio | Target | Result |");
    println!("|---|---|--:|--:|--:|--:|--:|---|");
    for timing in timings {
        let (server, pgscan) = (Spread::of(&timing.server), Spread::of(&timing.pgscan));
        let ratio = server.median / pgscan.median;
        let target = timing.target_ratio.map_or(String::new(), |target| format!("{target}x"));
        let result = timing.target_ratio.map_or("", |target| verdict(ratio >= target));
        let (case, options, runs) = (timing.case, label(timing.options), timing.pgscan.len());
        println!(
            "| {case} | {options} | {runs} | {server} | {pgscan} \
             | {ratio:.2}x | {target} | {result} |"
        );
    }
}

/// The table of peak memory.
pub fn print_peaks(peaks: &[Peak], floor_bytes: u64) {
    let floor = mebibytes(floor_bytes);
    println!("\nPeak resident memory in MiB; `true` measures {floor:.1} in the same way.\n");
    println!("| Options | Peak | Target | Result |");
    println!("|---|--:|--:|---|");
    for peak in peaks {
        let (options, size) = (label(peak.options), mebibytes(peak.bytes));
        let result = verdict(size <= PEAK_TARGET_MEBIBYTES);
        println!("| {options} | {size:.1} | {PEAK_TARGET_MEBIBYTES} | {result} |");
    }
}

/// A cell's times, in milliseconds.
struct Spread {
    fastest: f64,
    median: f64,
    slowest: f64,
}

impl Spread {
    fn of(times: &[Duration]) -> Self {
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

fn label(options: &str) -> String {
    if options.is_empty() { "default".into() } else { format!("`{options}`") }
}

fn verdict(met: bool) -> &'static str {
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
