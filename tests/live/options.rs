//! Combinations of the I/O options, none of which may change a result.

use std::process::Command;
use std::sync::LazyLock;

use fastrand::Rng;

const JOBS: [u32; 6] = [1, 2, 3, 4, 7, 64];
const CONCURRENCIES: [u32; 5] = [1, 2, 5, 16, 64];
const MAX_COMBINE_LIMIT: usize = 128;

/// The values of `--io-method` that this machine can run.
static METHODS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let mut methods = vec!["auto", "sync", "worker"];
    match why_io_uring_is_refused() {
        Some(refusal) => testkit::skip("io_uring", refusal),
        None => methods.push("io_uring"),
    }
    methods
});

/// One combination of options.
#[derive(Debug)]
pub struct Options {
    pub method: &'static str,
    direct: bool,
    combine_limit_blocks: usize,
    concurrency: u32,
    jobs: u32,
}

impl Options {
    /// Returns each method both buffered and direct, with random values for the other options.
    pub fn every_method(rng: &mut Rng) -> Vec<Self> {
        (0..2 * METHODS.len()).map(|turn| Self::random(turn, rng)).collect()
    }

    /// Returns options such that consecutive values of `turn` cover every method and every combine
    /// limit.
    pub fn in_rotation(turn: usize, rng: &mut Rng) -> Self {
        Self { combine_limit_blocks: 1 + turn % MAX_COMBINE_LIMIT, ..Self::random(turn, rng) }
    }

    fn random(turn: usize, rng: &mut Rng) -> Self {
        // Bugs are most likely at the ends of the range, so those values are chosen often.
        let limits = [1, MAX_COMBINE_LIMIT, rng.usize(2..=16), rng.usize(17..MAX_COMBINE_LIMIT)];
        Self {
            method: METHODS[turn % METHODS.len()],
            direct: turn / METHODS.len() % 2 == 1,
            combine_limit_blocks: limits[rng.usize(..limits.len())],
            concurrency: CONCURRENCIES[rng.usize(..CONCURRENCIES.len())],
            jobs: JOBS[rng.usize(..JOBS.len())],
        }
    }

    /// Adds these options to a `pgscan` command.
    pub fn add_to(&self, command: &mut Command) {
        command
            .args(["--io-method", self.method])
            .args(["--io-combine-limit", &self.combine_limit_blocks.to_string()])
            .args(["--io-concurrency", &self.concurrency.to_string()])
            .args(["-j", &self.jobs.to_string()])
            .args(self.direct.then_some("--direct"));
    }
}

/// Returns pgscan's error if it cannot use io_uring, which containers often forbid.
fn why_io_uring_is_refused() -> Option<String> {
    let file = testkit::fixtures::for_major(18).path("ordered");
    let mut command = crate::compare::pgscan_index(&file);
    let output = command.args(["--io-method", "io_uring"]).output().expect("cannot run pgscan");
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    let refused = output.status.code() == Some(2)
        && message.contains("io_uring")
        && message.contains("os error");
    refused.then_some(message)
}
