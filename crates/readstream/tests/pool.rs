//! Tests the buffer pool: sharing, eviction, counters, invalidation and exhaustion.

mod common;

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::{fs, thread};

use futures_lite::future::{block_on, poll_once};
use readstream::look_ahead::Fixed;
use readstream::sim::{Profile, SimulatedDisk};
use readstream::{
    AccessClass, BlockRequest, BufferPool, Cause, Error, FileId, FileStorage, PoolReader, Prewarm,
    StreamOptions,
};

use crate::common::{BLOCK, TestFile, Trace, drain, each_method};

const FILE: FileId = FileId(0);
const ANY: AccessClass = AccessClass(0);

fn set_up(blocks: u32, frames: usize) -> (TestFile, BufferPool, PoolReader) {
    let file = TestFile::random(blocks);
    let pool = BufferPool::new(file.storage.clone(), frames).unwrap();
    let reader = PoolReader::new(&pool, &StreamOptions::new()).unwrap();
    (file, pool, reader)
}

fn on_slow_disk() -> StreamOptions {
    StreamOptions::new().simulated_disk(&SimulatedDisk::new(Profile::CLOUD_VOLUME, 1))
}

fn cached(pool: &BufferPool, blocks: std::ops::Range<u32>) -> Vec<u32> {
    blocks.filter(|&block| pool.get(block, ANY).is_some()).collect()
}

#[test]
fn a_range_is_one_vectored_read_until_a_hit_ends_it() {
    for options in each_method() {
        let (file, pool, mut warmer) = set_up(40, 200);
        warmer.read(7, ANY).unwrap();
        let trace = Trace::default();
        let options = trace.attach(options).look_ahead(Fixed(100));
        let mut stream = options.open(&pool, (2..12).chain(20..24)).unwrap();
        for block in (2..12).chain(20..24) {
            assert!(*stream.next_page().unwrap().unwrap() == file.pread(block));
        }
        assert_eq!(trace.ranges(), [2..7, 8..12, 20..24]);
    }
}

#[test]
fn a_failed_read_does_not_affect_the_next() {
    let (file, pool, mut reader) = set_up(40, 16);
    assert!(matches!(reader.read(40, ANY), Err(Error::Block(error)) if error.block() == 40));
    let pins: Vec<_> = (0..16).map(|block| reader.read(block, ANY).unwrap()).collect();
    assert!(matches!(reader.read(20, ANY), Err(Error::PoolExhausted { .. })));
    drop(pins);
    assert_eq!(*reader.read(21, ANY).unwrap(), file.pread(21));
    assert_eq!(pool.pinned_frames(), 0);
}

#[test]
fn a_reader_pins_a_block_that_an_idle_async_stream_has_begun_to_read() {
    let (file, pool, mut reader) = set_up(400, 400);
    let options = StreamOptions::new().direct(true).look_ahead(Fixed(50));
    let mut idle = options.open_async(&pool, (0..400).step_by(10)).unwrap();
    block_on(idle.next_page()).unwrap();
    for block in (0..400).step_by(10) {
        assert!(*reader.read(block, ANY).unwrap() == file.pread(block));
    }
}

#[test]
fn pinned_pages_exhaust_the_pool_even_beside_an_idle_read() {
    let (_file, pool, mut reader) = set_up(400, 16);
    let mut idle = StreamOptions::new().direct(true).open_async(&pool, 399..400).unwrap();
    drop(block_on(poll_once(idle.next_page())));
    let pins = Vec::from_iter((0..300).map_while(|block| reader.read(block, ANY).ok()));
    assert!((15..=17).contains(&pins.len()), "{}", pins.len());
}

#[test]
fn more_streams_than_frames_all_finish() {
    let file = TestFile::random(4000);
    let pool = BufferPool::new(file.storage.clone(), 512).unwrap();
    let blocks = |stream: u32| (0..4).map(move |index| index * 1000 + stream);
    let options = StreamOptions::new().direct(true);
    let mut streams =
        Vec::from_iter((0..1000).map(|it| options.open_async(&pool, blocks(it)).unwrap()));
    // Each stream pins a frame for its first block before any page is delivered.
    let first = Vec::from_iter(streams.iter_mut().map(|it| block_on(poll_once(it.next_page()))));
    for ((mut stream, mut first), number) in streams.into_iter().zip(first).zip(0..) {
        for block in blocks(number) {
            let page = first.take().unwrap_or_else(|| block_on(stream.next_page()));
            assert!(*page.unwrap().unwrap() == file.pread(block));
        }
    }
}

#[test]
fn another_stream_finishes_the_reads_of_an_idle_stream() {
    for (first, second) in
        each_method().iter().flat_map(|a| each_method().into_iter().map(move |b| (a, b)))
    {
        let (file, pool, _) = set_up(64, 400);
        let mut idle = first.clone().look_ahead(Fixed(40)).open(&pool, 0..64).unwrap();
        idle.start_reads().unwrap();
        let mut busy = second.open(&pool, 0..64).unwrap();
        for stream in [&mut busy, &mut idle] {
            for block in 0..64 {
                assert_eq!(*stream.next_page().unwrap().unwrap(), file.pread(block));
            }
        }
        assert_eq!(idle.counters().blocks + busy.counters().blocks, 64);
        assert_eq!((pool.counters().blocks_read, pool.counters().hits), (64, 64));
    }
}

#[test]
fn async_streams_share_reads_too() {
    let (file, pool, _) = set_up(64, 400);
    let options = StreamOptions::new().look_ahead(Fixed(48)).direct(true);
    let mut idle = options.open_async(&pool, 0..64).unwrap();
    let mut busy = options.open_async(&pool, 0..64).unwrap();
    block_on(idle.next_page()).unwrap();
    for block in 0..64 {
        assert_eq!(*block_on(busy.next_page()).unwrap().unwrap(), file.pread(block));
    }
    assert_eq!(idle.counters().blocks + busy.counters().blocks, 64);
}

#[test]
fn threads_that_miss_the_same_blocks_read_each_once() {
    for options in each_method() {
        let (_file, pool, _) = set_up(2000, 4000);
        let start = Barrier::new(6);
        let scan = || {
            let mut stream = options.open(&pool, 0..2000).unwrap();
            start.wait();
            assert_eq!(drain(&mut stream).len(), 2000);
            stream.counters().blocks
        };
        let read: u64 = thread::scope(|scope| {
            [(); 6].map(|()| scope.spawn(scan)).into_iter().map(|it| it.join().unwrap()).sum()
        });
        assert_eq!((read, pool.counters().blocks_read), (2000, 2000));
    }
}

#[test]
fn many_threads_can_share_a_pool_barely_larger_than_their_pins() {
    const THREADS: usize = 12;
    for frames in [THREADS + 2, THREADS * 6] {
        let (file, pool, _) = set_up(200, frames);
        let (bytes, methods) = (fs::read(&file.path).unwrap(), each_method());
        let all_open = Barrier::new(THREADS);
        let work = |seed: usize| {
            let mut random = fastrand::Rng::with_seed(seed as u64);
            let blocks: Vec<_> = (0..3000)
                .flat_map(|_| {
                    let first = random.u32(..196);
                    first..first + random.u32(1..5)
                })
                .collect();
            let options = methods[seed % methods.len()].clone().pool_ring(seed % 4 == 1);
            let mut stream = options.open(&pool, blocks.into_iter()).unwrap();
            all_open.wait();
            while let Some(page) = stream.next_page().unwrap() {
                assert!(*page == bytes[page.block() as usize * BLOCK..][..BLOCK]);
                drop(page);
                match random.u32(..300) {
                    0 => stream.reset(),
                    1 => pool.invalidate(FILE, 20..random.u32(20..200)),
                    2..30 => thread::yield_now(),
                    _ => {}
                }
            }
        };
        thread::scope(|scope| (0..THREADS).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        assert_eq!(pool.pinned_frames(), 0);
        assert!(pool.counters().evictions > 1000 && pool.counters().hits > 0);
    }
}

#[test]
fn look_ahead_adapts_to_the_free_frames_until_the_pool_is_exhausted() {
    let (file, pool, mut reader) = set_up(100, 20);
    let mut pins: Vec<_> = (80..99).map(|block| reader.read(block, ANY).unwrap()).collect();
    let mut stream = StreamOptions::new().look_ahead(Fixed(50)).open(&pool, 0..50).unwrap();
    for block in 0..10 {
        assert_eq!(*stream.next_page().unwrap().unwrap(), file.pread(block));
    }
    stream.next_page().unwrap();
    pins.extend(pool.get(10, ANY));
    let error = stream.next_page().unwrap_err();
    assert!(
        matches!(&error, Error::PoolExhausted { block, path, .. } if block.number == 11 && *path == file.path)
    );
    pins.pop();
    assert_eq!(drain(&mut stream), Vec::from_iter(11..50));
    assert!(pins.iter().all(|page| **page == file.pread(page.block())));
}

#[test]
fn the_clock_sweep_keeps_frequently_used_blocks() {
    let (_file, pool, mut reader) = set_up(300, 16);
    for block in 4..300 {
        reader.read(block % 4, ANY).unwrap();
        reader.read(block, ANY).unwrap();
    }
    assert_eq!((pool.counters().blocks_read, pool.counters().evictions), (300, 300 - 16));
}

#[test]
fn a_ring_keeps_a_bulk_scan_from_flushing_the_pool() {
    for (ring, survivors) in [(true, 200), (false, 0)] {
        let (_file, pool, _) = set_up(3000, 256);
        StreamOptions::new().prewarm(&pool, FILE, 0..200, Prewarm::Pool).unwrap();
        drain(&mut StreamOptions::new().pool_ring(ring).open(&pool, 200..3000).unwrap());
        assert_eq!(cached(&pool, 0..200).len(), survivors);
    }
}

#[test]
fn a_ring_protects_the_pool_on_a_slow_disk_while_the_consumer_keeps_a_page() {
    let (_file, pool, _) = set_up(4000, 1024);
    StreamOptions::new().prewarm(&pool, FILE, 0..512, Prewarm::Pool).unwrap();
    let mut stream = on_slow_disk().pool_ring(true).open(&pool, 512..4000).unwrap();
    let mut _previous = None;
    while let Some(page) = stream.next_page().unwrap() {
        _previous = Some(page.into_bytes());
    }
    assert_eq!(cached(&pool, 0..512).len(), 512);
}

#[test]
fn the_first_stream_leaves_frames_for_the_look_ahead_of_a_second() {
    let file = TestFile::sparse(4000, BLOCK);
    let pool = BufferPool::new(file.storage.clone(), 512).unwrap();
    let mut first = on_slow_disk().open(&pool, 0..2000).unwrap();
    (0..500).for_each(|_| drop(first.next_page().unwrap()));
    let mut second = on_slow_disk().open(&pool, 2000..4000).unwrap();
    drain(&mut second);
    assert!(second.counters().reads < 2000 / 16 + 8, "{:?}", second.counters());
}

#[test]
fn a_pending_read_does_not_cache_blocks_of_a_replaced_file() {
    let (file, pool, _) = set_up(200, 900);
    let mut stream = StreamOptions::new().look_ahead(Fixed(20)).open(&pool, 0..200).unwrap();
    (0..2).for_each(|_| drop(stream.next_page().unwrap()));
    fs::remove_file(&file.path).unwrap();
    fs::write(&file.path, vec![9; 200 * BLOCK]).unwrap();
    pool.invalidate_file(FILE);
    drain(&mut stream);
    let pages: Vec<_> = (0..200).filter_map(|block| pool.get(block, ANY)).collect();
    assert!(pages.len() > 170 && pages.iter().all(|page| **page == [9; BLOCK]));
}

#[test]
fn a_check_that_panics_in_another_stream_does_not_hang_the_owner_of_the_read() {
    for options in each_method() {
        let (file, first_call) = (TestFile::random(8), AtomicBool::new(true));
        let storage = FileStorage::open(&file.path, BLOCK).unwrap().with_check(move |_, _| {
            assert!(
                !first_call.swap(false, Ordering::Relaxed),
                "the panic that this test is about"
            );
            Ok(())
        });
        let pool = BufferPool::new(Arc::new(storage), 100).unwrap();
        let mut owner = options.clone().look_ahead(Fixed(9)).open(&pool, 0..8).unwrap();
        owner.start_reads().unwrap();
        let mut helper = options.open(&pool, 0..8).unwrap();
        assert!(thread::spawn(move || drain(&mut helper)).join().is_err());
        assert_eq!(drain(&mut owner), Vec::from_iter(0..8));
    }
}

#[test]
fn counters_are_kept_by_file_and_class() {
    let (file, pool, mut reader) = set_up(10, 3);
    let (other, leaf) = (file.storage.add(&file.path).unwrap(), AccessClass(1));
    for (block, class) in [(FILE.block(0), ANY), (FILE.block(0), leaf), (FILE.block(0), leaf)] {
        reader.read(block, class).unwrap();
    }
    let _pinned = reader.read(0, ANY).unwrap();
    (0..5).for_each(|block| drop(reader.read(other.block(block), leaf).unwrap()));
    let counts = |it: readstream::PoolCounters| (it.hits, it.blocks_read, it.evictions);
    assert_eq!(counts(pool.class_counters(FILE, ANY)), (1, 1, 0));
    assert_eq!(counts(pool.class_counters(FILE, leaf)), (2, 0, 0));
    assert_eq!(counts(pool.class_counters(other, leaf)), (0, 5, 3));
    assert_eq!(counts(pool.counters()), (3, 6, 3));
}

#[test]
fn hits_are_counted_while_a_stream_is_open_and_after_it_is_dropped() {
    let (_file, pool, _) = set_up(10, 50);
    StreamOptions::new().prewarm(&pool, FILE, 0..10, Prewarm::Pool).unwrap();
    let request =
        |index: u32| BlockRequest::new(index % 10, ()).class(AccessClass(index as u8 % 3));
    let mut stream = StreamOptions::new().open(&pool, (0..100).map(request)).unwrap();
    drain(&mut stream);
    let hits = || [0, 1, 2].map(|class| pool.class_counters(FILE, AccessClass(class)).hits);
    assert_eq!(hits(), [34, 33, 33]);
    drop(stream);
    assert_eq!(hits(), [34, 33, 33]);
}

#[test]
fn invalidate_and_refresh_make_writes_visible() {
    let (file, pool, mut reader) = set_up(10, 50);
    StreamOptions::new().prewarm(&pool, FILE, 0..10, Prewarm::Pool).unwrap();
    let (pinned, old) = (reader.read(3, ANY).unwrap(), file.pread(3));
    file.writable().write_all_at(&[7; BLOCK], 3 * BLOCK as u64).unwrap();
    pool.invalidate(FILE, 3..5);
    assert_eq!(cached(&pool, 0..10), [0, 1, 2, 5, 6, 7, 8, 9]);
    assert!(*reader.read(3, ANY).unwrap() == [7; BLOCK] && *pinned == old);

    let is_past_end = |result| matches!(result, Err(Error::Block(it)) if matches!(it.cause(), Cause::PastEnd { .. }));
    file.writable().write_all_at(&[8; BLOCK], 10 * BLOCK as u64).unwrap();
    assert!(is_past_end(reader.read(10, ANY)));
    assert_eq!(pool.refresh(FILE).unwrap(), 11);
    assert!(*reader.read(10, ANY).unwrap() == [8; BLOCK]);

    file.writable().set_len(6 * BLOCK as u64).unwrap();
    assert_eq!(pool.refresh(FILE).unwrap(), 6);
    assert!(is_past_end(reader.read(6, ANY)));

    // Make sure that the reader has the old file open.
    reader.read(4, ANY).unwrap();
    fs::remove_file(&file.path).unwrap();
    fs::write(&file.path, [9; 6 * BLOCK]).unwrap();
    pool.invalidate_file(FILE);
    assert!(*reader.read(4, ANY).unwrap() == [9; BLOCK]);
}

#[test]
fn prewarm_loads_the_pool_only_when_asked() {
    let (file, pool, _) = set_up(100, 200);
    let trace = Trace::default();
    let options = trace.attach(StreamOptions::new());
    options.prewarm(&pool, FILE, 0..20, Prewarm::Read).unwrap();
    options.prewarm(&pool, FILE, 50..70, Prewarm::Pool).unwrap();
    assert_eq!(trace.ranges(), [0..16, 16..20, 50..66, 66..70]);
    assert_eq!(cached(&pool, 0..100), Vec::from_iter(50..70));
    let no_pool = options.prewarm(file.storage.clone(), FILE, 0..1, Prewarm::Pool);
    assert!(matches!(no_pool, Err(Error::NoPool)));
    for mode in [Prewarm::Advise, Prewarm::Read, Prewarm::Pool] {
        let past_end = options.prewarm(&pool, FILE, 100..101, mode);
        assert!(matches!(past_end, Err(Error::Block(error)) if error.block() == 100));
    }
}
