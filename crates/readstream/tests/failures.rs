//! Bad settings, bad blocks and bad luck.

mod common;

use std::sync::Arc;
use std::{fs, thread};

use readstream::look_ahead::Fixed;
use readstream::sim::{Faults, Profile, SimulatedDisk};
use readstream::{
    BlockSource, BufferPool, Cause, Error, Event, Fallback, FileStorage, Next, Origin, ReadStream,
    StreamOptions, from_fn,
};

use crate::common::{BLOCK, Plain, drain, each_method};

/// The blocks that fail, each of which must be for the expected cause.
fn failures<S: BlockSource>(mut stream: ReadStream<S>, expected: fn(&Cause) -> bool) -> Vec<u32> {
    let mut failed = Vec::new();
    loop {
        match stream.next_event().unwrap() {
            Event::Failed(error, _) => {
                let place = format!("{}: block {}: ", error.path().display(), error.block());
                assert!(
                    expected(error.cause()) && error.to_string().starts_with(&place),
                    "{error}"
                );
                failed.push(error.block());
            }
            Event::End => return failed,
            _ => {}
        }
    }
}

fn with_and_without_pool(storage: &Arc<FileStorage>) -> [Origin; 2] {
    [storage.clone().into(), (&BufferPool::new(storage.clone(), 200).unwrap()).into()]
}

#[test]
fn settings_out_of_range_are_named() {
    let file = Plain::random(1);
    let new = StreamOptions::new;
    for (options, expected) in [
        (new().io_combine_limit(0), "io_combine_limit"),
        (new().io_combine_limit(129), "io_combine_limit"),
        (new().io_concurrency(0), "io_concurrency"),
        (new().io_concurrency(1001), "io_concurrency"),
        (new().memory_limit(BLOCK - 1), "memory_limit"),
        (new().open_files(0), "open_files"),
    ] {
        let error = options.open(file.storage.clone(), 0..1).unwrap_err();
        assert!(matches!(error, Error::Setting { name, .. } if name == expected), "{error}");
    }
    assert!(matches!(new().open(FileStorage::new(0), 0..1), Err(Error::Setting { .. })));
    for frames in [0, usize::MAX] {
        assert!(matches!(
            BufferPool::new(file.storage.clone(), frames),
            Err(Error::Setting { .. })
        ));
    }
    let mut unlimited = new().memory_limit(usize::MAX).open(file.storage.clone(), 0..1).unwrap();
    assert_eq!(drain(&mut unlimited), [0]);
}

#[test]
fn blocks_past_the_end_fail_alone() {
    let file = Plain::random(10);
    for origin in with_and_without_pool(&file.storage) {
        let stream = ReadStream::open(origin, [8, 9, 10, u32::MAX, 0].into_iter()).unwrap();
        let past_end = |cause: &Cause| matches!(cause, Cause::PastEnd { block_count: 10 });
        assert_eq!(failures(stream, past_end), [10, u32::MAX]);
    }
}

#[test]
fn a_file_that_shrinks_mid_scan_fails_from_where_it_ends() {
    for options in each_method() {
        for (direct, pooled) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
            let file = Plain::random(90);
            let origin = with_and_without_pool(&file.storage)[pooled].clone();
            let mut stream = options.clone().direct(direct).open(origin, 0..90).unwrap();
            stream.next_page().unwrap();
            file.writable().set_len(70 * BLOCK as u64 + 100).unwrap();
            assert_eq!(
                failures(stream, |it| matches!(it, Cause::Truncated)),
                Vec::from_iter(70..90)
            );
        }
    }
}

#[test]
fn a_failed_combined_read_is_split() {
    let file = Plain::random(64);
    let disk = SimulatedDisk::new(Profile::NVME, 1);
    disk.set_faults(Faults::new().bad_block(0).bad_block(21).bad_block(22).bad_block(63));
    for origin in with_and_without_pool(&file.storage) {
        let options = StreamOptions::new().simulated_disk(&disk).full_scan(true);
        let failed =
            failures(options.open(origin, 0..64).unwrap(), |it| matches!(it, Cause::Io(_)));
        assert_eq!(failed, [0, 21, 22, 63]);
    }
}

#[test]
fn a_disk_that_is_always_interrupted_fails_the_method_and_no_block() {
    let file = Plain::random(4);
    let disk = SimulatedDisk::new(Profile::NVME, 1);
    disk.set_faults(Faults::new().interrupt_percent(100));
    let options = StreamOptions::new().simulated_disk(&disk);
    let mut stream = options.open(file.storage.clone(), 0..4).unwrap();
    assert!(matches!(stream.next_page(), Err(Error::Method { .. })));
    disk.set_faults(Faults::new());
    assert_eq!(drain(&mut stream), [0, 1, 2, 3]);
}

#[test]
fn a_rejected_page_is_never_delivered_or_cached() {
    let file = Plain::random(40);
    let bad = file.pread(17);
    let storage = FileStorage::open(&file.path, BLOCK).unwrap();
    let storage =
        storage.with_check(move |_, page| if page == bad { Err("bad".into()) } else { Ok(()) });
    for origin in with_and_without_pool(&Arc::new(storage)) {
        let stream = ReadStream::open(origin, (0..40).chain(0..40)).unwrap();
        assert_eq!(failures(stream, |it| matches!(it, Cause::Rejected(_))), [17, 17]);
    }
}

#[test]
fn a_file_that_has_gone_fails_its_blocks() {
    let file = Plain::random(3);
    fs::remove_file(&file.path).unwrap();
    let stream = ReadStream::open(file.storage.clone(), 0..3).unwrap();
    assert_eq!(failures(stream, |it| matches!(it, Cause::Io(_))), [0, 1, 2]);
}

#[test]
fn a_source_error_comes_after_the_pages_named_before_it() {
    let file = Plain::random(5);
    let mut blocks = 0..5;
    let source = from_fn(|| blocks.next().map(|block| Next::block(block, ())).ok_or("lost".into()));
    let mut stream =
        StreamOptions::new().look_ahead(Fixed(9)).open(file.storage.clone(), source).unwrap();
    (0..5).for_each(|block| assert_eq!(stream.next_page().unwrap().unwrap().block(), block));
    assert!(matches!(stream.next_page(), Err(Error::Source(error)) if error.to_string() == "lost"));
    assert!(stream.next_page().unwrap().is_none());
}

#[test]
fn a_reset_does_not_swallow_a_source_error() {
    let file = Plain::random(5);
    let mut answers =
        [Ok(Next::block(0, ())), Ok(Next::block(3, ())), Err("lost".into())].into_iter();
    let source = from_fn(|| answers.next().unwrap_or(Ok(Next::End)));
    let mut stream =
        StreamOptions::new().look_ahead(Fixed(9)).open(file.storage.clone(), source).unwrap();
    stream.next_page().unwrap();
    stream.reset();
    assert!(matches!(stream.next_page(), Err(Error::Source(_))));
}

#[test]
fn a_block_is_read_afresh_after_a_failure_a_pause_or_a_yield() {
    let file = Plain::random(1);
    let disk = SimulatedDisk::new(Profile::NVME, 1);
    let block = || Next::block(0, ());
    let options = StreamOptions::new().simulated_disk(&disk);
    let mut retrying = options
        .clone()
        .look_ahead(Fixed(1))
        .open(file.storage.clone(), [0, 0].into_iter())
        .unwrap();
    disk.set_faults(Faults::new().bad_block(0));
    assert!(retrying.next_page().is_err());
    disk.set_faults(Faults::new());
    assert!(retrying.next_page().is_ok());

    let mut answers = [block(), Next::Pause, block(), Next::Yield, block()].into_iter();
    let source = from_fn(|| Ok(answers.next().unwrap_or(Next::End)));
    let mut stream = options.look_ahead(Fixed(9)).open(file.storage.clone(), source).unwrap();
    for version in 0..3 {
        fs::write(&file.path, [version; BLOCK]).unwrap();
        if version == 1 {
            stream.resume();
        }
        assert_eq!(stream.next_page().unwrap().unwrap()[0], version);
    }
}

#[test]
fn refused_direct_reads_fall_back_and_say_so() {
    // No device takes direct reads of 100 bytes.
    let bytes = common::random_bytes(100 * 300, 2);
    let file = Plain::with(100, |path| fs::write(path, &bytes).unwrap());
    for options in each_method() {
        let mut stream =
            options.direct(true).look_ahead(Fixed(50)).open(file.storage.clone(), 1..300).unwrap();
        for expected in bytes.chunks(100).skip(1) {
            assert_eq!(*stream.next_page().unwrap().unwrap(), *expected);
        }
        match stream.fallbacks()[..] {
            [] => common::skipped(
                "the fallback's notice",
                &"this file system buffers such reads itself",
            ),
            ref fallbacks => assert!(matches!(fallbacks, [Fallback::Direct { .. }])),
        }
    }
}

#[test]
fn a_stream_outlives_the_threads_that_started_its_reads() {
    let file = Plain::random(2000);
    for options in each_method() {
        let options = options.direct(true).look_ahead(Fixed(64));
        let mut stream = options.open(file.storage.clone(), (0..2000).step_by(2)).unwrap();
        for first in (0..2000).step_by(40) {
            let take_some = || {
                for block in (first..first + 40).step_by(2) {
                    assert!(*stream.next_page().unwrap().unwrap() == file.pread(block));
                }
            };
            thread::scope(|scope| scope.spawn(take_some).join().unwrap());
        }
    }
}

/// This bites under AddressSanitizer too, but the kernel's writes are unseen there, so it also
/// watches memory that is likely to have been the buffers'.
#[test]
fn a_stream_dropped_with_reads_in_flight_writes_nowhere_afterwards() {
    let file = Plain::random(1000);
    for options in each_method() {
        let options = options.direct(true).look_ahead(Fixed(32));
        for _ in 0..20 {
            let mut stream = options.open(file.storage.clone(), (0..1000).step_by(9)).unwrap();
            stream.start_reads().unwrap();
            assert!(stream.counters().greatest_in_flight > 16);
            drop(stream);
            let canaries = vec![vec![0xAA_u8; 2 * BLOCK]; 64];
            thread::sleep(std::time::Duration::from_millis(2));
            assert!(std::hint::black_box(canaries).concat().iter().all(|&byte| byte == 0xAA));
        }
    }
}
