//! Tests rate limits, cancellation, traces, the use of the page cache, and streams on Tokio.

mod common;

use std::num::{NonZeroU64, NonZeroUsize};
use std::thread;
use std::time::{Duration, Instant};

use futures_lite::StreamExt;
use futures_lite::future::block_on;
use readstream::look_ahead::Fixed;
use readstream::sim::{Profile, SimulatedDisk};
use readstream::{
    BufferPool, CancelToken, Error, IoMethod, Origin, RateLimit, StreamOptions, Workers,
};

use crate::common::{BLOCK, TestFile, Trace, drain, each_method};

fn blocks_per_second(blocks: u64) -> RateLimit {
    RateLimit::new(NonZeroU64::new(blocks * BLOCK as u64).unwrap())
}

/// This asserts only a lower bound on the time, so a busy machine cannot make it fail.
#[test]
fn streams_share_a_rate_limit() {
    let file = TestFile::random(216);
    let options = StreamOptions::new().rate_limit(&blocks_per_second(2000));
    let began = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| drain(&mut options.open(file.storage.clone(), 0..216).unwrap()));
        let stream = options.open_async(file.storage.clone(), 0..216).unwrap();
        assert_eq!(block_on(stream.map(Result::unwrap).count()), 216);
    });
    // The limit applies to all blocks but those of the last read of each stream.
    assert!(began.elapsed() >= Duration::from_millis(180));
}

#[test]
fn another_thread_cancels_a_stream_even_while_it_is_throttled() {
    let file = TestFile::random(100);
    for options in each_method() {
        let token = CancelToken::new();
        let limit = RateLimit::new(NonZeroU64::MIN);
        let options = options.cancel_token(&token).rate_limit(&limit);
        let mut stream = options.open(file.storage.clone(), 0..100).unwrap();
        stream.next_page().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(20));
                token.cancel();
            });
            assert!(matches!(stream.next_page(), Err(Error::Cancelled)));
        });
        let items = block_on(
            options
                .io_method(IoMethod::Auto)
                .open_async(file.storage.clone(), 0..9)
                .unwrap()
                .collect::<Vec<_>>(),
        );
        assert!(matches!(items[..], [Err(Error::Cancelled)]));
    }
}

#[test]
fn the_trace_and_the_counters_report_every_read() {
    let file = TestFile::random(100);
    let (disk, trace) = (SimulatedDisk::new(Profile::CLOUD_VOLUME, 1), Trace::default());
    let options = trace.attach(StreamOptions::new().simulated_disk(&disk).look_ahead(Fixed(1)));
    let mut stream = options.open(file.storage.clone(), [5, 50, 6].into_iter()).unwrap();
    drain(&mut stream);
    assert_eq!(trace.ranges(), [5..6, 50..51, 6..7]);
    let mut clock = Duration::ZERO;
    for read in trace.reads() {
        assert!(read.started == clock && read.waited && read.distance == 1);
        assert!((750..1260).contains(&read.elapsed.as_micros()));
        clock += read.elapsed;
    }
    assert_eq!(clock, disk.elapsed());
    let it = stream.counters();
    assert_eq!(
        [it.reads, it.blocks, it.bytes, it.system_calls, it.waits],
        [3, 3, 3 * BLOCK as u64, 3, 3]
    );
}

#[test]
fn async_streams_move_between_tokio_threads_and_can_be_collected() {
    let file = TestFile::random(500);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(3).build().unwrap();
    let options =
        StreamOptions::new().workers(&Workers::new(NonZeroUsize::MIN)).memory_limit(8 * BLOCK);
    let pool = BufferPool::new(file.storage.clone(), 32).unwrap();
    let origins = [Origin::from(file.storage.clone()), (&pool).into(), (&pool).into()];
    let tasks = origins.map(|origin| {
        runtime.spawn(options.open_async(origin, 0..500).unwrap().collect::<Vec<_>>())
    });
    for task in tasks {
        let pages = runtime.block_on(task).unwrap();
        assert_eq!(pages.len(), 500);
        for (page, block) in pages.into_iter().zip(0..) {
            assert!(page.unwrap().into_bytes() == file.pread(block));
        }
    }
}

#[test]
fn an_async_stream_rejects_the_sync_method() {
    let file = TestFile::random(1);
    let opened =
        StreamOptions::new().io_method(IoMethod::Sync).open_async(file.storage.clone(), 0..1);
    assert!(matches!(opened, Err(Error::Method { method: IoMethod::Sync, .. })));
}

#[test]
fn auto_uses_io_uring_for_a_full_scan_or_for_concurrent_reads() {
    let file = TestFile::random(400);
    let method_after = |options: StreamOptions, blocks: u32| {
        let scattered = (0..blocks).map(|index| index * 37 % 400);
        let mut stream = options.open(file.storage.clone(), scattered).unwrap();
        assert_eq!(drain(&mut stream).len(), blocks as usize);
        stream.io_method()
    };
    if !common::has_nowait(&file.path) {
        return;
    }
    let has_ring = common::has_io_uring();
    let ring_or = |fallback| if has_ring { IoMethod::IoUring } else { fallback };
    let (buffered, direct) = (StreamOptions::new(), StreamOptions::new().direct(true));
    assert_eq!(method_after(buffered.clone(), 1), IoMethod::Sync);
    assert_eq!(method_after(buffered.full_scan(true), 1), ring_or(IoMethod::Sync));
    assert_eq!(method_after(direct.clone(), 1), IoMethod::Sync);
    assert_eq!(method_after(direct, 400), ring_or(IoMethod::Worker));
}

#[cfg(target_os = "linux")]
#[test]
fn cached_blocks_need_neither_a_ring_nor_a_wait() {
    let file = TestFile::random(400);
    let scan = |method| {
        let options = StreamOptions::new().io_method(method);
        let mut stream =
            options.open(file.storage.clone(), (0..400).map(|it| it * 37 % 400)).unwrap();
        drain(&mut stream);
        (stream.io_method(), stream.counters().waits)
    };
    if !common::has_nowait(&file.path) {
        return;
    }
    assert_eq!(scan(IoMethod::Auto), (IoMethod::Sync, 0));
    assert_eq!(scan(IoMethod::Worker), (IoMethod::Worker, 0));
    common::evict(&file.path);
    assert_ne!(scan(IoMethod::Auto).1, 0, "reading a cold file should cause a wait");
}

/// This uses Linux's count of the bytes that each thread has read from a device.
#[cfg(target_os = "linux")]
#[test]
fn prewarm_fills_the_kernels_cache_and_direct_reads_do_not() {
    use readstream::{FileId, Prewarm};

    let fetched = || -> Option<u64> {
        let text = std::fs::read_to_string("/proc/thread-self/io").ok()?;
        text.lines().find_map(|line| line.strip_prefix("read_bytes: "))?.parse().ok()
    };
    let file = TestFile::random(1024);
    let sync = StreamOptions::new().io_method(IoMethod::Sync);
    let fetched_after = |prepare: &dyn Fn()| {
        common::evict(&file.path);
        prepare();
        let before = fetched()?;
        std::fs::read(&file.path).unwrap();
        Some(fetched()? - before)
    };
    let whole = 1024 * BLOCK as u64;
    if fetched_after(&|| ()).is_none_or(|bytes| bytes < whole) {
        return testkit::skip(
            "the kernel's cache",
            "this system cannot evict files or does not count reads",
        );
    }
    for mode in [Prewarm::Advise, Prewarm::Read] {
        let prewarm = || sync.prewarm(file.storage.clone(), FileId(0), 0..1024, mode).unwrap();
        assert!(fetched_after(&prewarm) < Some(whole / 10), "{mode:?}");
    }
    for options in each_method() {
        let scan = || {
            drop(drain(
                &mut options.clone().direct(true).open(file.storage.clone(), 0..1024).unwrap(),
            ))
        };
        assert!(fetched_after(&scan) >= Some(whole));
    }
}

#[test]
fn an_async_scan_that_never_waits_still_yields_to_the_runtime() {
    use futures_lite::future;

    let file = TestFile::random(1000);
    let mut stream = StreamOptions::new().open_async(file.storage.clone(), 0..1000).unwrap();
    let scan = async { while stream.next_page().await.unwrap().is_some() {} };
    assert!(future::block_on(future::poll_once(scan)).is_none());
}

#[test]
fn a_stream_still_works_after_its_source_has_panicked() {
    let file = TestFile::random(40);
    let blocks = (0..40).inspect(|&block| assert_ne!(block, 5, "a deliberate panic in the source"));
    let mut stream =
        StreamOptions::new().full_scan(true).open(file.storage.clone(), blocks).unwrap();
    let first = std::panic::AssertUnwindSafe(|| stream.next_page().is_ok());
    assert!(std::panic::catch_unwind(first).is_err());
    for block in (0..40).filter(|&block| block != 5) {
        assert!(*stream.next_page().unwrap().unwrap() == file.pread(block));
    }
}
