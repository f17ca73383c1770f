//! Tests sources that wait, batches, gaps, and the change from cached to cold data.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use futures_lite::{future, stream};
use readstream::sim::{Faults, Profile, SimulatedDisk};
use readstream::{
    Cause, Error, FileStorage, Next, ReadStream, StreamOptions, from_fn, from_stream,
};

use crate::common::{self, BLOCK, TestFile, Trace, drain};

/// The producer sends each block only after the previous page has arrived. A stream that waited for
/// more blocks before it delivered a page would hang.
#[test]
fn a_source_can_wait_for_a_channel_without_being_polled() {
    let file = TestFile::random(10);
    for is_async in [false, true] {
        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel::<u32>();
        let (arrived, pages) = std::sync::mpsc::channel();
        let polls = AtomicU32::new(0);
        let source = from_stream(stream::poll_fn(|context| {
            polls.fetch_add(1, Ordering::Relaxed);
            receiver.poll_recv(context)
        }));
        thread::scope(|scope| {
            let file = &file;
            scope.spawn(move || {
                for block in [3, 9, 4] {
                    thread::sleep(Duration::from_millis(20));
                    sender.send(block).unwrap();
                    assert!(pages.recv() == Ok(file.pread(block)));
                }
            });
            if is_async {
                let mut stream =
                    StreamOptions::new().open_async(file.storage.clone(), source).unwrap();
                while let Some(page) = future::block_on(stream.next_page()).unwrap() {
                    arrived.send(page.to_vec()).unwrap();
                }
            } else {
                let mut stream = ReadStream::open(file.storage.clone(), source).unwrap();
                while let Some(page) = stream.next_page().unwrap() {
                    arrived.send(page.to_vec()).unwrap();
                }
            }
        });
        assert!(polls.into_inner() < 200);
    }
}

/// This asserts only an upper bound on the calls, so a busy machine cannot make it fail. A stream
/// that never slept would make millions of calls.
#[test]
fn a_source_that_keeps_yielding_is_not_asked_in_a_tight_loop() {
    let file = TestFile::random(1);
    for is_async in [false, true] {
        let (began, mut calls) = (Instant::now(), 0);
        let source = from_fn(|| {
            calls += 1;
            Ok(if began.elapsed() < Duration::from_millis(200) {
                Next::<()>::Yield
            } else {
                Next::End
            })
        });
        if is_async {
            let mut stream = StreamOptions::new().open_async(file.storage.clone(), source).unwrap();
            assert!(future::block_on(stream.next_page()).unwrap().is_none());
        } else {
            assert!(drain(&mut ReadStream::open(file.storage.clone(), source).unwrap()).is_empty());
        }
        assert!(calls < 40_000, "{calls}");
    }
}

#[test]
fn a_short_source_of_known_length_starts_all_its_reads_at_once() {
    let file = TestFile::sparse(1000, BLOCK);
    let disk = SimulatedDisk::new(Profile::CLOUD_VOLUME, 1);
    let options = StreamOptions::new().simulated_disk(&disk);
    let blocks = [700, 20, 310, 990, 150, 480, 60, 820];
    drain(&mut options.open(file.storage.clone(), blocks.into_iter()).unwrap());
    let ranges = blocks.map(|block| u64::from(block) * 4096..u64::from(block) * 4096 + 9000);
    assert_eq!(options.open_ranges(file.storage.clone(), ranges).unwrap().flatten().count(), 8);
    // A read takes about 1 ms. If the distance started at 1, each stream would wait for four reads
    // in a row.
    assert!(disk.elapsed() < Duration::from_micros(3500), "{:?}", disk.elapsed());
}

#[test]
fn a_batch_starts_all_its_other_reads_at_its_first_miss() {
    let file = TestFile::random(4000);
    if !common::has_nowait(&file.path) {
        return;
    }
    let blocks: Vec<_> = (0..32).map(|index| index * 1237 % 4000).collect();
    let reads_in_flight = || {
        let first = file.pread(0);
        let mut stream = ReadStream::open(file.storage.clone(), blocks.iter().copied()).unwrap();
        assert!(*stream.next_page().unwrap().unwrap() == first);
        assert_eq!(stream.counters().greatest_in_flight, 1);
        common::evict(&file.path);
        assert_eq!(drain(&mut stream), blocks[1..]);
        stream.counters().greatest_in_flight
    };
    // On a busy machine, a read may finish before `RWF_NOWAIT` returns. That hides the cache miss,
    // so try several times.
    assert!((0..200).any(|_| reads_in_flight() > 24));
}

#[test]
fn gaps_are_read_on_a_slow_disk_and_are_neither_checked_nor_reported() {
    let file = TestFile::sparse(4000, BLOCK);
    let checked = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&checked);
    let storage =
        Arc::new(FileStorage::open(&file.path, BLOCK).unwrap().with_check(move |block, _| {
            log.lock().unwrap().push(block.number);
            Ok(())
        }));
    let disk = SimulatedDisk::new(Profile::CLOUD_VOLUME, 1);
    disk.set_faults(Faults::new().bad_block(2000));
    let wanted: Vec<_> = (0..4000).step_by(3).collect();
    // Every third block is requested, so each gap is two blocks, and a read of 16 blocks covers six
    // requested blocks.
    for (max_gap, reads) in [(2 * BLOCK, 222..230), (2 * BLOCK - 1, 1334..1335)] {
        let options = StreamOptions::new().simulated_disk(&disk).max_gap(max_gap);
        let mut stream = options.open(storage.clone(), wanted.iter().copied()).unwrap();
        assert_eq!(drain(&mut stream), wanted);
        assert_eq!(std::mem::take(&mut *checked.lock().unwrap()), wanted);
        let counters = stream.counters();
        assert!(reads.contains(&counters.reads) && counters.blocks == 1334, "{counters:?}");
    }
}

#[test]
fn cached_data_is_read_without_gaps_and_a_change_to_cold_data_is_noticed() {
    let file = TestFile::random(6000);
    if !common::has_nowait(&file.path) {
        return;
    }
    let reads_in_flight = || {
        fs::read(&file.path).unwrap();
        let blocks = (0..3000).step_by(3).chain((3000..6000).rev().step_by(10));
        let mut stream = ReadStream::open(file.storage.clone(), blocks).unwrap();
        (0..1000).for_each(|_| drop(stream.next_page().unwrap()));
        let cached = stream.counters();
        assert_eq!((cached.bytes, cached.greatest_in_flight), (1000 * BLOCK as u64, 1));
        common::evict(&file.path);
        drain(&mut stream);
        stream.counters().greatest_in_flight
    };
    // On a busy machine, a read may finish before `RWF_NOWAIT` returns. That hides the cache miss,
    // so try several times.
    assert!((0..20).any(|_| reads_in_flight() > 1));
}

/// A trace disables the fast path for cached data, so the two streams take different paths.
#[test]
fn cached_data_takes_the_same_reads_and_has_the_same_failures_on_either_path() {
    let file = TestFile::with(BLOCK, |path| fs::write(path, vec![1; 900 * BLOCK + 5]).unwrap());
    if !common::has_nowait(&file.path) {
        return;
    }
    let storage = FileStorage::open(&file.path, BLOCK).unwrap();
    let storage = Arc::new(storage.with_check(|block, _| match block.number {
        700 => Err("bad".into()),
        _ => Ok(()),
    }));
    let scattered = (0..300).flat_map(|it| [it * 37 % 600; 2]);
    let blocks: Vec<_> = scattered.chain((0..600).rev()).chain(600..903).collect();
    let run = |options: StreamOptions| {
        let mut stream = options.open(storage.clone(), blocks.iter().copied()).unwrap();
        let failure = |_| match stream.next_page() {
            Err(Error::Block(it)) => Some((it.block(), matches!(it.cause(), Cause::Rejected(_)))),
            other => other.map(|_| None).unwrap(),
        };
        let failed: Vec<_> = blocks.iter().filter_map(failure).collect();
        assert_eq!(failed, [(700, true), (900, false), (901, false), (902, false)]);
        let counters = stream.counters();
        (counters.reads, counters.blocks, counters.hits)
    };
    assert_eq!(run(StreamOptions::new()), run(Trace::default().attach(StreamOptions::new())));
}

#[test]
fn a_range_is_not_copied() {
    let file = TestFile::random(300);
    let ranges = [1000..5000, 5000..9000, 20_000..1_000_000];
    let options = StreamOptions::new().full_scan(true);
    let mut stream = options.open_ranges(file.storage.clone(), ranges).unwrap();
    let bytes: Vec<_> = stream.by_ref().map(Result::unwrap).collect();
    assert_eq!(bytes[0].as_ptr_range().end, bytes[1].as_ptr());
    assert_eq!((stream.counters().reads, stream.counters().bytes), (2, 988_000));
}
