//! Tests invalid settings, blocks that cannot be read, and other failures.

mod common;

use std::sync::Arc;
use std::{fs, thread};

use readstream::look_ahead::Fixed;
use readstream::sim::{Faults, Profile, SimulatedDisk};
use readstream::{
    BlockSource, BufferPool, Cause, Error, Event, Fallback, FileStorage, Next, Origin, ReadStream,
    StreamOptions, from_fn,
};

use crate::common::{BLOCK, TestFile, drain, each_method};

/// Returns the blocks that fail, and checks that each has the expected cause.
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
fn the_error_for_a_setting_out_of_range_names_the_setting() {
    let file = TestFile::random(1);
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
    let message =
        |options: StreamOptions| options.open(file.storage.clone(), 0..1).unwrap_err().to_string();
    assert_eq!(message(new().open_files(0)), "open_files must be from 1 to 4096, not 0");
    assert_eq!(message(new().memory_limit(7)), "memory_limit must be at least 4096, not 7");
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
fn blocks_past_the_end_fail_without_affecting_others() {
    let file = TestFile::random(10);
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
            let file = TestFile::random(90);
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
    let file = TestFile::random(64);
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
fn endless_interruptions_are_a_method_error_and_not_a_block_error() {
    let file = TestFile::random(4);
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
    let file = TestFile::random(40);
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
fn the_blocks_of_a_deleted_file_fail() {
    let file = TestFile::random(3);
    fs::remove_file(&file.path).unwrap();
    let stream = ReadStream::open(file.storage.clone(), 0..3).unwrap();
    assert_eq!(failures(stream, |it| matches!(it, Cause::Io(_))), [0, 1, 2]);
}

#[test]
fn a_source_error_comes_after_the_pages_requested_before_it() {
    let file = TestFile::random(5);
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
    let file = TestFile::random(5);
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
fn a_block_is_read_again_after_a_failure_a_pause_or_a_yield() {
    let file = TestFile::random(1);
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
fn refused_direct_reads_are_buffered_and_report_a_fallback() {
    // No device supports direct reads of 100 bytes.
    let bytes = common::random_bytes(100 * 300, 2);
    let file = TestFile::with(100, |path| fs::write(path, &bytes).unwrap());
    if !common::refuses_direct_read(&file.path, 100, 100) {
        return testkit::skip(
            "the fallback from O_DIRECT",
            "this file system accepts unaligned direct reads",
        );
    }
    for options in each_method() {
        let mut stream =
            options.direct(true).look_ahead(Fixed(50)).open(file.storage.clone(), 1..300).unwrap();
        for expected in bytes.chunks(100).skip(1) {
            assert_eq!(*stream.next_page().unwrap().unwrap(), *expected);
        }
        let fallbacks = stream.fallbacks();
        assert!(matches!(fallbacks[..], [Fallback::Direct { .. }]), "{fallbacks:?}");
    }
}

#[test]
fn a_stream_outlives_the_threads_that_started_its_reads() {
    let file = TestFile::random(2000);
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

/// AddressSanitizer does not see writes by the kernel. So this test allocates memory that is likely
/// to reuse the stream's buffers, and checks that it does not change.
#[test]
fn reads_in_flight_do_not_write_to_memory_after_the_stream_is_dropped() {
    let file = TestFile::random(1000);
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
