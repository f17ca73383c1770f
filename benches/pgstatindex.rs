//! `pgscan index` beside PostgreSQL 18's `pgstatindex`: `cargo bench --bench pgstatindex`.
//!
//! | Setting | Default | Meaning |
//! |---|---|---|
//! | `PGSCAN_BENCH_DIR` | /var/tmp/pgscan-bench | keeps the cluster between runs |
//! | `PGSCAN_BENCH_ROWS` | 50000000 | bigints in the index |
//! | `PGSCAN_BENCH_RUNS` | 11 | runs a cell |

#[path = "pgstatindex/bare.rs"]
mod bare;
#[path = "pgstatindex/cache.rs"]
mod cache;
#[path = "pgstatindex/cases.rs"]
mod cases;
#[path = "pgstatindex/memory.rs"]
mod memory;
#[path = "pgstatindex/report.rs"]
mod report;
#[path = "pgstatindex/subject.rs"]
mod subject;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use testkit::Installation;

use crate::subject::Subject;

fn main() -> ExitCode {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    if arguments.first().is_some_and(|first| first == memory::LAUNCHER_FLAG) {
        return memory::launch(&arguments[1..]);
    }
    if !arguments.iter().any(|argument| argument == "--bench") {
        eprintln!("pgstatindex: nothing measured; run `cargo bench --bench pgstatindex`");
        return ExitCode::SUCCESS;
    }
    match measure() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("{message}");
            ExitCode::FAILURE
        }
    }
}

fn measure() -> Result<(), String> {
    let directory = env::var_os("PGSCAN_BENCH_DIR").unwrap_or("/var/tmp/pgscan-bench".into());
    let rows = positive_setting("PGSCAN_BENCH_ROWS", 50_000_000)?;
    let runs = positive_setting("PGSCAN_BENCH_RUNS", 11)?;

    Installation::find(subject::MAJOR)?;

    let mut subject = Subject::open(&PathBuf::from(directory), rows);
    let mut timings = cases::in_kernel_cache(&mut subject, runs);
    let peaks = memory::peaks(&subject);
    timings.extend(cases::in_shared_buffers(&mut subject, runs));
    timings.extend(cases::cold(&mut subject, runs));

    report::print_setup(&subject, rows);
    report::print_timings(&timings);
    report::print_peaks(&peaks, memory::floor_bytes());
    Ok(())
}

fn positive_setting(name: &str, default: usize) -> Result<usize, String> {
    let Ok(text) = env::var(name) else { return Ok(default) };
    let number = text.replace([',', '_'], "").parse().ok().filter(|&number| number > 0);
    number.ok_or_else(|| format!("{name} must be a positive whole number, not {text:?}"))
}
