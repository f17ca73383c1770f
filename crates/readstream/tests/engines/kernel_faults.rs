//! Streams whose system calls fail. Each test runs again in a process of its own, under `strace`.

use futures_lite::future::block_on;
use readstream::{BufferPool, Error, Fallback, IoMethod, Origin, StreamOptions};

use crate::common::{self, BLOCK, Plain, has_io_uring, is_child, run_in_child};

const BLOCKS: u32 = 2000;

/// In the parent, runs the test under each fault and returns `None`. In the child, returns a file.
fn under(test: &str, faults: &[&str]) -> Option<Plain> {
    if is_child() {
        return Some(Plain::random(BLOCKS));
    }
    if !has_io_uring() || !common::has_nowait(&Plain::random(1).path) {
        return None;
    }
    match std::process::Command::new("strace").args(["-o", "/dev/null", "true"]).status() {
        Ok(status) if status.success() => {}
        _ => {
            common::skipped(test, &"strace is not installed, or may not trace here");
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

/// Each thread's calls are counted apart, and fail from the fifth on.
const RING_FAULTS: [&str; 2] =
    ["io_uring_enter:error=EPERM:when=5+", "io_uring_enter:error=EINTR:when=5+"];

#[test]
fn auto_goes_on_by_preadv_when_its_ring_fails_in_mid_scan() {
    let test = "auto_goes_on_by_preadv_when_its_ring_fails_in_mid_scan";
    let Some(file) = under(test, &RING_FAULTS) else { return };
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
fn an_async_stream_goes_on_by_workers_when_the_shared_ring_fails() {
    let test = "an_async_stream_goes_on_by_workers_when_the_shared_ring_fails";
    let Some(file) = under(test, &RING_FAULTS[..1]) else { return };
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
fn a_chosen_ring_that_fails_is_an_error_of_the_method_and_of_no_block() {
    let test = "a_chosen_ring_that_fails_is_an_error_of_the_method_and_of_no_block";
    let Some(file) = under(test, &RING_FAULTS[..1]) else { return };
    let options = StreamOptions::new().io_method(IoMethod::IoUring).direct(true);
    let mut stream = options.open(file.storage.clone(), scattered()).unwrap();
    let error = scattered().find_map(|_| stream.next_page().err());
    assert!(matches!(error, Some(Error::Method { method: IoMethod::IoUring, .. })), "{error:?}");
}

#[test]
fn eagain_from_preadv_is_retried() {
    let faults = ["preadv:error=EAGAIN:when=1..30"];
    let Some(file) = under("eagain_from_preadv_is_retried", &faults) else { return };
    let mut stream =
        StreamOptions::new().io_method(IoMethod::Sync).open(file.storage.clone(), 7..8).unwrap();
    assert!(*stream.next_page().unwrap().unwrap() == file.pread(7));
    assert_eq!(stream.counters().system_calls, 31);
}

/// So do tmpfs, overlayfs and FUSE.
#[test]
fn auto_keeps_a_file_that_refuses_nowait_away_from_the_ring() {
    let test = "auto_keeps_a_file_that_refuses_nowait_away_from_the_ring";
    let Some(file) = under(test, &["preadv2:error=EOPNOTSUPP"]) else { return };
    for (direct, expected) in [(false, IoMethod::Sync), (true, IoMethod::Worker)] {
        let options = StreamOptions::new().full_scan(true).direct(direct);
        let mut stream = options.open(file.storage.clone(), 0..100).unwrap();
        assert_eq!(common::drain(&mut stream).len(), 100);
        assert_eq!((stream.io_method(), stream.fallbacks()), (expected, Vec::new()));
    }
}
