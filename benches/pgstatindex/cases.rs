//! The cases.

use std::thread;
use std::time::Duration;

use crate::bare;
use crate::subject::{INDEX, Subject};
use crate::support::memory::Peak;
use crate::support::report::{Timing, label};
use crate::support::{cache, restart};

/// In place of options: not pgscan, but the limit of its kind.
const BARE: &str = "bare pread loop";
const BARE_ALONE: &str = "bare pread loop -j1";

/// pgscan's options, and how many times faster than the server they should be.
const CACHED_CELLS: [(&str, Option<f64>); 7] = [
    ("", Some(7.0)),
    ("-j1", Some(4.0)),
    ("--io-method sync", None),
    ("--io-method worker", None),
    ("--io-method io_uring", None),
    (BARE, None),
    (BARE_ALONE, None),
];
const SHARED_BUFFERS_TARGET: f64 = 2.0;
const COLD_TARGET: f64 = 1.9;

const MEMORY_CELLS: [&str; 11] = [
    "",
    "-j1",
    "-j64",
    "-j1024",
    "--io-method sync",
    "--io-method worker",
    "--io-method io_uring",
    "--io-method sync --direct",
    "--io-method worker --direct",
    "--io-method io_uring --direct",
    "-j1024 --direct",
];

fn run(timing: &mut Timing, subject: &Subject, server: Duration) {
    let cpus = thread::available_parallelism().map_or(1, usize::from) as u64;
    timing.add(
        server,
        match timing.options {
            BARE => bare::time(&subject.files(), cpus),
            BARE_ALONE => bare::time(&subject.files(), 1),
            options => subject.time_pgscan(options),
        },
    );
}

/// Measures every choice of options that can run here.
pub fn peaks(subject: &Subject) -> Vec<Peak> {
    eprintln!("Measuring memory");
    let measure =
        |options| Peak::of(label(options), &subject.pgscan(options), |it| subject.check(it));
    MEMORY_CELLS.into_iter().filter(|options| subject.can_run(options)).map(measure).collect()
}

/// Both read from the kernel's cache and verify checksums.
pub fn in_kernel_cache(subject: &mut Subject, runs: usize) -> Vec<Timing> {
    eprintln!("Timing in the kernel's cache");
    restart(&mut subject.cluster);
    cache::load(&subject.files());
    // These first runs also bring both programs into the cache.
    subject.time_server();
    let mut timings: Vec<_> = CACHED_CELLS
        .into_iter()
        .filter(|(options, _)| options.starts_with(BARE) || subject.can_run(options))
        .map(|(options, target)| Timing::new("kernel's cache", options, target))
        .collect();
    take_turns(subject, &mut timings, runs);
    timings
}

fn take_turns(subject: &Subject, timings: &mut [Timing], runs: usize) {
    for _ in 0..runs {
        let server = subject.time_server();
        timings.iter_mut().for_each(|timing| run(timing, subject, server));
    }
}

/// The server holds the index in shared_buffers, where it verifies no checksums.
pub fn in_shared_buffers(subject: &mut Subject, runs: usize) -> [Timing; 2] {
    eprintln!("Timing against shared_buffers");
    let megabytes = (subject.index.count("index_size") >> 20) + 256;
    subject.cluster.set("shared_buffers", &format!("{megabytes}MB"));
    restart(&mut subject.cluster);
    let pages = subject.cluster.sql(&format!("SELECT pg_prewarm('{INDEX}')"));
    cache::load(&subject.files());

    let mut timings = [("--checksums off", Some(SHARED_BUFFERS_TARGET)), (BARE, None)]
        .map(|(options, target)| Timing::new("server in shared_buffers", options, target));
    take_turns(subject, &mut timings, runs);
    let held = subject.cluster.sql(&format!(
        "SELECT count(*) FROM pg_buffercache WHERE relfilenode = pg_relation_filenode('{INDEX}')"
    ));
    assert_eq!(held, pages, "the index did not stay in shared_buffers");
    subject.cluster.reset("shared_buffers");
    timings
}

/// Neither the kernel nor the server holds any of the index.
pub fn cold(subject: &mut Subject, runs: usize) -> [Timing; 3] {
    eprintln!("Timing cold");
    let files = subject.files();
    let mut timings = [("", Some(COLD_TARGET)), ("--direct", None), (BARE, None)]
        .map(|(options, target)| Timing::new("cold", options, target));
    for _ in 0..runs {
        restart(&mut subject.cluster);
        cache::evict(&files);
        let server = subject.time_server();
        for timing in &mut timings {
            cache::evict(&files);
            run(timing, subject, server);
        }
    }
    timings
}
