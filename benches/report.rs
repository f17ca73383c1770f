//! `pgscan report` beside PostgreSQL 18's plain `pgstatindex`: `cargo bench --bench report`.
//!
//! It reads the index of the `pgstatindex` benchmark, whose bigints `PGSCAN_BENCH_ROWS` sets.

#[allow(dead_code, reason = "the rest is for `pgscan index`")]
#[path = "pgstatindex/subject.rs"]
mod subject;
mod support;

use std::process::{ExitCode, Output};

use crate::subject::Subject;
use crate::support::memory::Peak;
use crate::support::report::{self, Timing, label};
use crate::support::{Settings, cache};

/// pgscan's options, and how many times faster than the server they should be.
const CELLS: [(&str, Option<f64>); 3] =
    [("", Some(2.0)), ("-j1", None), ("--html /dev/null", None)];
const MEMORY_CELLS: [&str; 4] = ["", "-j1", "-j64", "--html /dev/null"];
const PEAK_TARGET_MEBIBYTES: u64 = 128;

fn main() -> ExitCode {
    support::main("report", measure)
}

fn measure(settings: &Settings) -> Result<(), String> {
    let rows = support::setting("PGSCAN_BENCH_ROWS", 50_000_000)?;
    let subject = Subject::open(settings, rows);
    let size = subject.index.count("index_size");
    let pgscan = |options| support::pgscan("report", &subject.path(), options);
    let check = |output: &Output| {
        subject.check(output);
        // The server has just built it, so that is the size of a rebuild.
        let rebuilt = support::json(output)["relations"][0]["rebuilt_size"].as_u64().unwrap_or(0);
        assert!(rebuilt.abs_diff(size) <= size / 1000, "{rebuilt} bytes, not {size}");
    };

    cache::load(&subject.files());
    subject.time_server();
    let mut timings = CELLS.map(|(options, target)| Timing::new("kernel's cache", options, target));
    for _ in 0..settings.runs {
        let server = subject.time_server();
        for timing in &mut timings {
            let (elapsed, output) = support::time(&mut pgscan(timing.options));
            check(&output);
            timing.add(server, elapsed);
        }
    }
    let peaks = MEMORY_CELLS.map(|options| Peak::of(label(options), &pgscan(options), check));

    report::print_setup(
        &subject.cluster,
        &format!("a B-tree of {rows} bigints, {} MiB", size >> 20),
    );
    report::print_timings(&timings);
    report::print_peaks(&peaks, PEAK_TARGET_MEBIBYTES);
    Ok(())
}
