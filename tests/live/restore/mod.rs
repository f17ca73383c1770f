//! A real restore is the judge of `verify`, and exit status 0 promises the right figures.
//!
//! The two sweeps run a seeded sample of their cases. `PGSCAN_FULL_SWEEP=1` runs all.

mod archive;
mod cases;
mod relations;
mod startup;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use fastrand::Rng;

const BLOCK: u64 = 8192;

/// Keeps `count` random cases, unless the full sweep is wanted.
fn sample<T>(mut cases: Vec<T>, count: usize, rng: &mut Rng) -> Vec<T> {
    if std::env::var_os("PGSCAN_FULL_SWEEP").is_none() {
        rng.shuffle(&mut cases);
        cases.truncate(count);
    }
    cases
}

fn writable(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

fn zero_blocks(path: &Path, blocks: std::ops::Range<u64>) {
    let zeros = vec![0; ((blocks.end - blocks.start) * BLOCK) as usize];
    writable(path).write_all_at(&zeros, blocks.start * BLOCK).unwrap();
}
