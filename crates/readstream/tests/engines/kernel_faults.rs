//! Tests streams whose system calls fail. Each test runs itself in a child process, in which
//! `strace` injects the errors.

use futures_lite::future::block_on;
use readstream::{BufferPool, Error, Fallback, IoMethod, Origin, StreamOptions};

use crate::common::{self, BLOCK, TestFile, has_io_uring, is_child, run_in_child};

const BLOCKS: u32 = 2000;

/// In the parent process, runs the test once with each fault and returns `None`. In the child
/// process, returns the file to test with.
fn with_faults(test: &str, faults: &[&str]) -> Option<TestFile> {
    if is_child() {
        return Some(TestFile::random(BLOCKS));
    }

    match std::process::Command::new("strace").args(["-o", "/dev/null", "true"]).status() {
        Ok(status) if status.success() => {}
        _ => {
            testkit::skip(test, "strace is not installed, or may not trace here");
            return None;
        }
    }
    for fault in faults {
        let (call, _) = fault.split_once(':').unwrap();
        let (trace, inject) = (format!("trace={call}"), format!("inject={fault}"));
        run_in_child(
            &format!("kernel_faults::{test}"),
            &["strace", "-f", "-o", "/dev/null", "-e", &trace, "-e", &inject],
        );
    }
    None
}

/// Like [`with_faults`], for a test whose stream has to read through a ring.
fn with_ring_and_faults(test: &str, faults: &[&str]) -> Option<TestFile> {
    // The child must not probe, because its system calls fail.
    let can_run = is_child() || has_io_uring() && common::has_nowait(&TestFile::random(1).path);
    if can_run { with_faults(test, faults) } else { None }
}

fn scattered() -> impl Iterator<Item = u32> {
    (0..BLOCKS).map(|index| index * 137 % BLOCKS)
}

fn page_of(whole: &[u8], block: u32) -> &[u8] {
    &whole[block as usize * BLOCK..][..BLOCK]
}

fn assert_fell_back(fallbacks: &[Fallback], expected: IoMethod) {
    assert!(
        matches!(fallbacks, [Fallback::Method { refused: IoMethod::IoUring, used, .. }] if *used == expected),
        "{fallbacks:?}"
    );
}

/// strace counts the calls of each thread separately. The fifth and all later calls fail.
const RING_FAULTS: [&str; 2] =
    ["io_uring_enter:error=EPERM:when=5+", "io_uring_enter:error=EINTR:when=5+"];

#[test]
fn auto_continues_with_preadv_when_its_ring_fails_during_a_scan() {
    let test = "auto_continues_with_preadv_when_its_ring_fails_during_a_scan";
    let Some(file) = with_ring_and_faults(test, &RING_FAULTS) else { return };
    let whole = std::fs::read(&file.path).unwrap();
    let pool = BufferPool::new(file.storage.clone(), 500).unwrap();
    let scan = |origin: Origin, direct: bool| {
        common::evict(&file.path);
        let options = StreamOptions::new().full_scan(true).direct(direct);
        let mut stream = options.open(origin, scattered()).unwrap();
        assert_eq!(stream.io_method(), IoMethod::IoUring);
        for block in scattered() {
            assert!(*stream.next_page().unwrap().unwrap() == *page_of(&whole, block));
        }
        let expected = if direct { IoMethod::Worker } else { IoMethod::Sync };
        assert_eq!(stream.io_method(), expected);
        assert_fell_back(&stream.fallbacks(), expected);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| scan(file.storage.clone().into(), false)).join().unwrap()
    });
    std::thread::scope(|scope| scope.spawn(|| scan((&pool).into(), true)).join().unwrap());
}

#[test]
fn an_async_stream_continues_with_workers_when_the_shared_ring_fails() {
    let test = "an_async_stream_continues_with_workers_when_the_shared_ring_fails";
    let Some(file) = with_ring_and_faults(test, &RING_FAULTS[..1]) else { return };
    let whole = std::fs::read(&file.path).unwrap();
    let mut stream =
        StreamOptions::new().direct(true).open_async(file.storage.clone(), scattered()).unwrap();
    assert_eq!(stream.io_method(), IoMethod::IoUring);
    for block in scattered() {
        assert!(*block_on(stream.next_page()).unwrap().unwrap() == *page_of(&whole, block));
    }
    assert_fell_back(&stream.fallbacks(), IoMethod::Worker);
}

#[test]
fn a_failure_of_explicit_io_uring_is_a_method_error() {
    let test = "a_failure_of_explicit_io_uring_is_a_method_error";
    let Some(file) = with_ring_and_faults(test, &RING_FAULTS[..1]) else { return };
    let options = StreamOptions::new().io_method(IoMethod::IoUring).direct(true);
    let mut stream = options.open(file.storage.clone(), scattered()).unwrap();
    let error = scattered().find_map(|_| stream.next_page().err());
    assert!(matches!(error, Some(Error::Method { method: IoMethod::IoUring, .. })), "{error:?}");
}

#[test]
fn eagain_from_preadv_is_retried() {
    let faults = ["preadv:error=EAGAIN:when=1..30"];
    let Some(file) = with_faults("eagain_from_preadv_is_retried", &faults) else { return };
    let mut stream =
        StreamOptions::new().io_method(IoMethod::Sync).open(file.storage.clone(), 7..8).unwrap();
    assert!(*stream.next_page().unwrap().unwrap() == file.pread(7));
    assert_eq!(stream.counters().system_calls, 31);
}

/// tmpfs, overlayfs and FUSE refuse `RWF_NOWAIT` in the same way.
#[test]
fn auto_does_not_use_the_ring_for_a_file_that_refuses_nowait() {
    let test = "auto_does_not_use_the_ring_for_a_file_that_refuses_nowait";
    let Some(file) = with_ring_and_faults(test, &["preadv2:error=EOPNOTSUPP"]) else { return };
    for (direct, expected) in [(false, IoMethod::Sync), (true, IoMethod::Worker)] {
        let options = StreamOptions::new().full_scan(true).direct(direct);
        let mut stream = options.open(file.storage.clone(), 0..100).unwrap();
        assert_eq!(common::drain(&mut stream).len(), 100);
        assert_eq!((stream.io_method(), stream.fallbacks()), (expected, Vec::new()));
    }
}
