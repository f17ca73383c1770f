//! Compares `readstream`, with its default settings, with what a storage engine would use instead.

mod backend;
mod cached;
mod depth;
mod direct;
mod gets;
mod limits;
mod parquet;

use std::cell::LazyCell;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;

use fastrand::Rng;
use lab::{BLOCK_SIZE, Lab, Sample, words};
use readstream::{BlockSource, FileStorage, ReadStream};

type Case = fn(&Lab, &str, &Data);

const CASES: [(&str, Case); 23] = [
    ("cached, random", cached::random),
    ("cached, half", cached::half),
    ("cached, 200 files", cached::many_files),
    ("cached, ranges", cached::ranges),
    ("cached, short ranges", cached::short_ranges),
    ("cached, batches", cached::batches),
    ("pool hits", cached::pool_hits),
    ("direct, sequential", direct::sequential),
    ("direct, random", direct::random),
    ("direct, half", direct::half),
    ("direct, batches", direct::batches),
    ("direct, 32 tasks, scans", direct::tasks_that_scan),
    ("direct, 32 tasks, batches", direct::tasks_with_batches),
    ("gets, cached", gets::cached),
    ("gets, cold", gets::cold),
    ("gets, direct", gets::direct),
    ("reader", cached::reader),
    ("backend", backend::measure),
    ("async store", backend::async_store),
    ("timer", limits::timer),
    ("memory", limits::memory),
    ("parquet", parquet::measure),
    ("instructions", depth::measure),
];

fn main() -> ExitCode {
    if depth::run_as_child() || limits::run_as_child() {
        return ExitCode::SUCCESS;
    }
    let output = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("lab").join("engines");
    lab::run("readstream for storage engines", &output, measure)
}

fn measure(lab: &Lab) {
    let data = LazyCell::new(|| Data::new(lab));
    for (name, case) in CASES.into_iter().filter(|(name, _)| lab.wants(name)) {
        case(lab, name, &data);
    }
}

/// Builds a crate outside the workspace, if it was asked for, and returns the directory of its programs.
fn build_peer(lab: &Lab, name: &str, directory: &str) -> Option<PathBuf> {
    let variable = format!("PGSCAN_BENCH_{}", name.to_uppercase());
    if std::env::var_os(&variable).is_none() {
        lab.skip(name, format!("set {variable}=1 to have it built"));
        return None;
    }
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name(name);
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--release", "--target-dir"]).arg(&target);
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(directory));
    assert!(cargo.status().is_ok_and(|status| status.success()), "cannot build {name}");
    Some(target.join("release"))
}

/// One plain file.
struct Data {
    files: [PathBuf; 1],
    storage: Arc<FileStorage>,
    blocks: u32,
}

impl Data {
    fn new(lab: &Lab) -> Self {
        let blocks = lab.size(400, 32_768, 32_768);
        let path = words::file(&lab.directory("engines"), "one", offset(blocks));
        let storage = Arc::new(FileStorage::open(&path, BLOCK_SIZE).expect("cannot open the file"));
        Self { files: [path], storage, blocks }
    }

    /// Returns one in `one_in` blocks, in random order and without repeats.
    fn random(&self, one_in: u32) -> Vec<u32> {
        let mut blocks = Vec::from_iter(0..self.blocks);
        Rng::with_seed(1).shuffle(&mut blocks);
        blocks.truncate((self.blocks / one_in) as usize);
        blocks
    }

    /// A random half of the blocks, ascending, as a bitmap scan reads them.
    fn half(&self) -> Vec<u32> {
        let mut blocks = self.random(2);
        blocks.sort_unstable();
        blocks
    }
}

fn offset(block: u32) -> u64 {
    u64::from(block) * BLOCK_SIZE as u64
}

/// What [`sum_pages`] must give for these blocks.
fn sum_of(blocks: &[u32]) -> u64 {
    blocks.iter().copied().map(offset).sum()
}

fn sum_pages<S: BlockSource>(stream: &mut ReadStream<S>) -> u64 {
    let mut sum = 0;
    while let Some(page) = stream.next_page().expect("cannot read") {
        sum += words::first(&page);
    }
    sum
}

/// Times `read`, and checks its sum.
fn timed(expected: u64, read: impl FnOnce() -> u64) -> Sample {
    let (sample, sum) = Sample::of(read);
    assert_eq!(sum, expected, "the wrong bytes were read");
    sample
}
