//! Compares streams under `O_DIRECT` with plain io_uring, glommio, and tokio's blocking threads.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use lab::cache::State;
use lab::{BLOCK_SIZE, Goal, Lab, Sample, bare, by_hand, words};
use readstream::look_ahead::Fixed;
use readstream::{BlockSource, BoxError, Next, StreamOptions};

use crate::{Data, build_peer, offset, sum_of, sum_pages, timed};

const BATCH: usize = 8;
const TASKS: usize = 32;

fn options() -> StreamOptions {
    StreamOptions::new().direct(true)
}

fn open(data: &Data) -> File {
    let mut direct = File::options();
    direct.read(true).custom_flags(nix::libc::O_DIRECT).open(&data.files[0]).expect("no O_DIRECT")
}

pub fn sequential(lab: &Lab, case: &str, data: &Data) {
    scan(lab, case, data, &Vec::from_iter(0..data.blocks), false);
}

pub fn random(lab: &Lab, case: &str, data: &Data) {
    scan(lab, case, data, &data.random(4), false);
}

pub fn half(lab: &Lab, case: &str, data: &Data) {
    scan(lab, case, data, &data.half(), true);
}

fn scan(lab: &Lab, case: &str, data: &Data, blocks: &[u32], has_gaps: bool) {
    let (expected, file) = (sum_of(blocks), &open(data));
    let mut trial =
        State::Direct.trial(case, &data.files).finer(3).bytes(offset(blocks.len() as u32));
    let stream =
        || options().open(data.storage.clone(), blocks.iter().copied()).expect("no stream");
    let cell = trial.cell("stream", || timed(expected, || sum_pages(&mut stream())));
    cell.against("glommio", Goal::Speed(1.15));
    cell.against("io_uring by hand", Goal::Speed(0.95));
    // The stream is compared with whichever depth is faster.
    for depth in [32, 128] {
        let Some(mut ring) = by_hand::Ring::new(depth) else {
            lab.skip("io_uring by hand", "io_uring is not available");
            break;
        };
        let mut read = move || {
            let mut sum = 0;
            ring.read(file, blocks, |page| sum += words::first(page));
            sum
        };
        trial.cell(format!("io_uring by hand, depth {depth}"), move || timed(expected, &mut read));
    }
    if let Some(programs) = build_peer(lab, "glommio", "crates/lab/peers/glommio") {
        let list = lab.directory("engines").join("blocks.txt");
        fs::write(&list, String::from_iter(blocks.iter().map(|it| format!("{it}\n"))))
            .expect("cannot write");
        // The stream is compared with whichever of these is faster.
        for max_gap in [0, 32 << 10].into_iter().take(1 + usize::from(has_gaps)) {
            let (program, list) = (programs.join("glommio-peer"), list.clone());
            trial.cell(format!("glommio, gaps of {max_gap} bytes"), move || {
                time_glommio(&program, &data.files[0], &list, max_gap, expected)
            });
        }
    }
    lab.run(trial);
}

fn time_glommio(program: &Path, file: &Path, list: &Path, max_gap: usize, expected: u64) -> Sample {
    let mut peer = Command::new(program);
    peer.arg(file).arg(max_gap.to_string()).stdin(File::open(list).expect("the list has gone"));
    let output = peer.output().expect("cannot run glommio");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8_lossy(&output.stdout);
    let (nanoseconds, sum) = text.trim().split_once(' ').expect("two numbers");
    assert_eq!(sum.parse(), Ok(expected), "glommio read the wrong bytes");
    Sample::reported(Duration::from_nanos(nanoseconds.parse().expect("a time")))
}

/// A source of blocks that pauses the stream when it is empty.
struct Refilled(VecDeque<u32>);

impl BlockSource for Refilled {
    type Data = ();

    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        Ok(self.0.pop_front().map_or(Next::Pause, |block| Next::block(block, ())))
    }
}

pub fn batches(lab: &Lab, case: &str, data: &Data) {
    const PEER: &str = "one stream, Fixed(8)";
    let blocks = data.random(16);
    let expected = sum_of(&blocks);
    let reused = options().look_ahead(Fixed(BATCH as u32));
    let mut reused =
        reused.open(data.storage.clone(), Refilled(VecDeque::new())).expect("no stream");
    let mut refill = |batch: &[u32]| {
        reused.source_mut().0.extend(batch);
        reused.resume();
        sum_pages(&mut reused)
    };
    let mut trial =
        State::Direct.trial(case, &data.files).finer(3).bytes(offset(blocks.len() as u32));
    trial.cell(PEER, || timed(expected, || blocks.chunks(BATCH).map(&mut refill).sum()));
    let open = |batch: &[u32]| {
        sum_pages(
            &mut options().open(data.storage.clone(), batch.iter().copied()).expect("no stream"),
        )
    };
    let cell =
        trial.cell("a stream each", || timed(expected, || blocks.chunks(BATCH).map(open).sum()));
    cell.against(PEER, Goal::Speed(0.9));
    lab.run(trial);
}

/// Each task reads its share of random blocks through one stream.
pub fn tasks_that_scan(lab: &Lab, case: &str, data: &Data) {
    tasks(lab, case, data, usize::MAX);
}

/// Each task serves requests for eight random blocks, with a stream for each request.
pub fn tasks_with_batches(lab: &Lab, case: &str, data: &Data) {
    tasks(lab, case, data, BATCH);
}

fn tasks(lab: &Lab, case: &str, data: &Data, batch: usize) {
    const PEER: &str = "spawn_blocking";
    let (blocks, file) = (data.random(4), Arc::new(open(data)));
    let runtime = tokio::runtime::Builder::new_multi_thread().build().expect("no runtime");
    let shares = || blocks.chunks(blocks.len().div_ceil(TASKS)).map(<[u32]>::to_vec);
    let join = |tasks: Vec<tokio::task::JoinHandle<u64>>| -> u64 {
        tasks.into_iter().map(|task| runtime.block_on(task).expect("a task panicked")).sum()
    };
    // One call reads `each` blocks, one after the other.
    let by_threads = |each: usize| {
        let task = |share: Vec<u32>| {
            let file = Arc::clone(&file);
            runtime.spawn(async move {
                let (mut sum, mut buffer) = (0, bare::buffer(1));
                for blocks in share.chunks(each).map(<[u32]>::to_vec) {
                    let file = Arc::clone(&file);
                    let read = move || {
                        let pread = |block| {
                            file.read_exact_at(&mut buffer[..BLOCK_SIZE], offset(block))
                                .expect("cannot read");
                            words::first(&buffer)
                        };
                        (sum + blocks.into_iter().map(pread).sum::<u64>(), buffer)
                    };
                    (sum, buffer) = tokio::task::spawn_blocking(read).await.expect("a panic");
                }
                sum
            })
        };
        join(shares().map(task).collect())
    };
    let by_streams = || {
        let task = |share: Vec<u32>| {
            let storage = data.storage.clone();
            runtime.spawn(async move {
                let mut sum = 0;
                for blocks in share.chunks(batch).map(<[u32]>::to_vec) {
                    let mut stream = options()
                        .open_async(storage.clone(), blocks.into_iter())
                        .expect("no stream");
                    while let Some(page) = stream.next_page().await.expect("cannot read") {
                        sum += words::first(&page);
                    }
                }
                sum
            })
        };
        join(shares().map(task).collect())
    };

    let expected = sum_of(&blocks);
    let mut trial =
        State::Direct.trial(case, &data.files).finer(3).bytes(offset(blocks.len() as u32));
    trial.cell("spawn_blocking for each pread", || timed(expected, || by_threads(1)));
    trial.cell("spawn_blocking for eight preads", || timed(expected, || by_threads(BATCH)));
    trial.cell("streams", || timed(expected, by_streams)).against(PEER, Goal::Speed(1.2));
    lab.run(trial);
}
