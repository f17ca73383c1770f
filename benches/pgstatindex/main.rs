//! `pgscan index` beside PostgreSQL 18's `pgstatindex`: `cargo bench --bench pgstatindex`.
//!
//! `PGSCAN_BENCH_ROWS` sets the bigints in the index; the default is 50,000,000.

mod bare;
mod cases;
mod subject;
#[path = "../support/mod.rs"]
mod support;

use std::process::ExitCode;

use crate::subject::Subject;
use crate::support::{Settings, report};

const PEAK_TARGET_MEBIBYTES: u64 = 32;

fn main() -> ExitCode {
    support::main("pgstatindex", measure)
}

fn measure(settings: &Settings) -> Result<(), String> {
    let rows = support::setting("PGSCAN_BENCH_ROWS", 50_000_000)?;
    let mut subject = Subject::open(settings, rows);
    let mut timings = cases::in_kernel_cache(&mut subject, settings.runs);
    let peaks = cases::peaks(&subject);
    timings.extend(cases::in_shared_buffers(&mut subject, settings.runs));
    timings.extend(cases::cold(&mut subject, settings.runs));

    let size = subject.index.count("index_size") >> 20;
    report::print_setup(&subject.cluster, &format!("a B-tree of {rows} bigints, {size} MiB"));
    report::print_timings(&timings);
    report::print_peaks(&peaks, PEAK_TARGET_MEBIBYTES);
    Ok(())
}
