//! Tests async backends and memory budgets, with a store that counts its requests and its bytes.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::{block_on, poll_once};
use readstream::{
    AsyncBackend, AsyncReadStream, BackendRead, BlockSource, Depth, Error, FileId, FileStorage,
    MemoryBudget, StreamOptions,
};

use crate::common::{BLOCK, is_child, run_in_child, thread_count};

const MIB: usize = 1 << 20;

/// Counts an amount for as long as it exists.
struct Counted(Arc<Gauge>, usize);

#[derive(Default)]
struct Gauge {
    now: AtomicUsize,
    peak: AtomicUsize,
}

impl Counted {
    fn new(gauge: &Arc<Gauge>, amount: usize) -> Self {
        gauge.peak.fetch_max(gauge.now.fetch_add(amount, SeqCst) + amount, SeqCst);
        Self(Arc::clone(gauge), amount)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.now.fetch_sub(self.1, SeqCst);
    }
}

struct Response(Vec<u8>, #[expect(dead_code, reason = "it only counts")] Counted);

impl AsRef<[u8]> for Response {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A store in which every byte is the number of its block, modulo 256. It needs a Tokio timer.
struct Store {
    depth: Depth,
    requests: Mutex<Vec<Range<u64>>>,
    in_flight: Arc<Gauge>,
    /// The bytes of the requests in flight and of the responses that are still alive.
    memory: Arc<Gauge>,
}

const BAD_BLOCK: u64 = 200_000;

impl AsyncBackend for Store {
    fn read_range(&self, range: Range<u64>) -> BackendRead {
        self.requests.lock().unwrap().push(range.clone());
        let len = (range.end - range.start) as usize;
        let (request, memory) = (Counted::new(&self.in_flight, 1), Counted::new(&self.memory, len));
        Box::pin(async move {
            tokio::time::sleep(Duration::from_millis(1)).await;
            drop(request);
            let blocks = range.start / BLOCK as u64..range.end.div_ceil(BLOCK as u64);
            match blocks.end {
                _ if blocks.contains(&BAD_BLOCK) => return Err(io::ErrorKind::InvalidData.into()),
                end if end == BAD_BLOCK + 100 => panic!("a deliberate panic in the backend"),
                _ => {}
            }
            let bytes = blocks.map(|block| [block as u8; BLOCK]).collect::<Vec<_>>().concat();
            let bytes = bytes[range.start as usize % BLOCK..][..len].to_vec();
            Ok(Bytes::from_owner(Response(bytes, memory)))
        })
    }

    fn max_gap(&self) -> usize {
        50 * BLOCK
    }

    fn depth(&self) -> Depth {
        self.depth.clone()
    }
}

fn store(depth: u32) -> (Arc<Store>, Arc<FileStorage>) {
    let (requests, in_flight, memory) = Default::default();
    let store = Arc::new(Store { depth: Depth::new(depth), requests, in_flight, memory });
    let storage = Arc::new(FileStorage::new(BLOCK));
    storage.add_async_backend("store", store.clone(), 1 << 30).unwrap();
    (store, storage)
}

/// Runs `test` on one thread, and fails if it hangs.
fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(120), test).await.unwrap() })
}

fn scattered() -> impl Iterator<Item = u32> {
    (0..40).map(|index| index * 1001)
}

async fn count_pages<S: BlockSource>(mut stream: AsyncReadStream<S>) -> usize {
    let mut count = 0;
    while let Some(page) = stream.next_page().await.unwrap() {
        assert!(*page == [page.block() as u8; BLOCK]);
        count += 1;
    }
    count
}

/// Opens streams, and polls each until it has requested its first blocks.
async fn started(
    count: usize,
    storage: &Arc<FileStorage>,
) -> Vec<AsyncReadStream<impl BlockSource + use<>>> {
    let mut streams = Vec::new();
    for _ in 0..count {
        let mut stream = StreamOptions::new().open_async(storage.clone(), scattered()).unwrap();
        assert!(poll_once(stream.next_page()).await.is_none());
        streams.push(stream);
    }
    streams
}

#[test]
fn streams_share_the_depth_and_start_no_thread() {
    if !is_child() {
        return run_in_child("async_backends::streams_share_the_depth_and_start_no_thread", &[]);
    }
    let ((store, storage), threads) = (store(70), thread_count());
    run(async {
        let open = |_| StreamOptions::new().open_async(storage.clone(), scattered()).unwrap();
        for task in Vec::from_iter((0..100).map(open).map(count_pages).map(tokio::spawn)) {
            assert_eq!((task.await.unwrap(), thread_count()), (40, threads));
        }
    });
    assert_eq!(store.in_flight.peak.load(SeqCst), 70);
}

#[test]
fn dropping_or_resetting_streams_cancels_their_reads() {
    let (store, storage) = store(16);
    run(async {
        let mut streams = started(100, &storage).await;
        streams[..50].iter_mut().for_each(AsyncReadStream::reset);
        streams.truncate(50);
        assert_eq!(store.in_flight.now.load(SeqCst), 0);
        let sent = store.requests.lock().unwrap().len();
        StreamOptions::new().read_range_async(storage.clone(), 0..10).await.unwrap();
        assert_eq!((sent, store.requests.lock().unwrap().len()), (16, 17));
    });
}

#[test]
fn idle_streams_that_occupy_the_depth_do_not_block_another() {
    let (store, storage) = store(8);
    run(async {
        for stream in started(5, &storage).await.into_iter().rev() {
            assert_eq!(count_pages(stream).await, 40);
        }
    });
    assert_eq!(store.in_flight.peak.load(SeqCst), 8);
}

#[test]
fn blocking_streams_on_many_threads_share_the_depth() {
    let (store, storage) = store(5);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let read = |thread: usize| {
        let _timers = runtime.enter();
        let mut stream = StreamOptions::new().open(storage.clone(), scattered()).unwrap();
        for block in scattered().take(thread * 5) {
            assert!(*stream.next_page().unwrap().unwrap() == [block as u8; BLOCK]);
        }
    };
    std::thread::scope(|scope| (1..=8).for_each(|it| drop(scope.spawn(move || read(it)))));
    assert_eq!((store.in_flight.peak.load(SeqCst), store.in_flight.now.load(SeqCst)), (5, 0));
}

#[test]
fn ranges_are_combined_up_to_the_stated_gap_and_are_not_copied() {
    let (store, storage) = store(8);
    let ranges = [0..300_000, 504_800..900_000, 1_104_801..1_200_000];
    let bytes = run(StreamOptions::new().read_ranges_async(storage, ranges)).unwrap();
    assert_eq!(*store.requests.lock().unwrap(), [0..900_000, 1_104_801..1_200_000]);
    assert_eq!((bytes[1][0], bytes[2][0]), (123, 13));
    // The last response is all that its range needs, so nothing else decides whether it is kept.
    let last = bytes.into_iter().next_back().unwrap();
    assert_eq!(store.memory.now.load(SeqCst), last.len());
}

#[test]
fn an_error_or_a_panic_fails_only_its_own_blocks() {
    let ((_, storage), bad) = (store(8), BAD_BLOCK as u32);
    let blocks = (bad - 2..bad + 2).chain([5, bad + 99, 7]);
    let mut stream = StreamOptions::new().open_async(storage, blocks).unwrap();
    let failed = run(async {
        let mut failed = Vec::new();
        for _ in 0..7 {
            failed.extend(stream.next_page().await.err().as_ref().map(Error::to_string));
        }
        failed
    });
    let expected =
        ["store: block 200000: invalid data", "store: block 200099: the backend panicked"];
    assert_eq!(failed, expected);
}

#[test]
fn kept_pages_hold_little_more_than_their_own_size() {
    let (store, storage) = store(8);
    let mut stream = StreamOptions::new().open_async(storage, 0..10_000).unwrap();
    let kept = run(async {
        let mut kept = Vec::new();
        while let Some(page) = stream.next_page().await.unwrap() {
            kept.extend((page.block() % 256 == 9).then(|| page.into_bytes()));
        }
        kept
    });
    assert!(kept.len() == 40 && kept.iter().all(|page| **page == [9; BLOCK]));
    assert!(store.memory.now.load(SeqCst) <= 4 * MIB);
}

#[test]
fn many_streams_of_blocks_or_ranges_stay_within_their_budget() {
    let (store, storage) = store(1000);
    let options = StreamOptions::new().memory_budget(&MemoryBudget::new(4 * MIB));
    let read = |index: u64| {
        let (options, storage) = (options.clone(), storage.clone());
        tokio::spawn(async move {
            if index.is_multiple_of(2) {
                return count_pages(options.open_async(storage, 0..100).unwrap()).await * BLOCK;
            }
            let ranges = (0..4).map(|it| it << 24..(it << 24) + 25 * BLOCK as u64);
            let (mut stream, mut len) = (options.open_ranges_async(storage, ranges).unwrap(), 0);
            while let Some(bytes) = stream.next_range().await.unwrap() {
                len += bytes.len();
            }
            len
        })
    };
    run(async {
        for task in Vec::from_iter((0..200).map(read)) {
            assert_eq!(task.await.unwrap(), 100 * BLOCK);
        }
    });
    // Each stream may use 16 KiB in addition. Without the budget, the streams would take 80 MiB.
    let peak = store.memory.peak.load(SeqCst);
    assert!((2 * MIB..4 * MIB + 200 * (16 << 10)).contains(&peak), "{peak}");
}

#[test]
fn idle_streams_that_occupy_the_budget_do_not_block_another() {
    let (_, storage) = store(100);
    let options = StreamOptions::new().memory_budget(&MemoryBudget::new(MIB));
    let open = |_| options.open_ranges_async(storage.clone(), [0..MIB as u64, 0..1]).unwrap();
    run(async {
        let mut streams = Vec::from_iter((0..10).map(open));
        for stream in &mut streams {
            assert!(block_on(poll_once(stream.next_range())).is_none());
        }
        for stream in streams.iter_mut().rev() {
            assert_eq!(stream.next_range().await.unwrap().unwrap().len(), MIB);
        }
    });
}

/// A store with one connection. It answers no request for its first bytes.
struct OneConnection(Arc<tokio::sync::Semaphore>, Depth);

impl AsyncBackend for OneConnection {
    fn read_range(&self, range: Range<u64>) -> BackendRead {
        let connection = Arc::clone(&self.0);
        Box::pin(async move {
            if range.start == 0 {
                std::future::pending::<()>().await;
            }
            let _connection = connection.acquire().await;
            tokio::time::sleep(Duration::from_millis(1)).await;
            Ok(vec![7; (range.end - range.start) as usize].into())
        })
    }

    fn depth(&self) -> Depth {
        self.1.clone()
    }
}

fn one_connection() -> Arc<FileStorage> {
    let store = OneConnection(tokio::sync::Semaphore::new(1).into(), Depth::new(1000));
    let storage = Arc::new(FileStorage::default());
    storage.add_async_backend("store", Arc::new(store), 1 << 30).unwrap();
    storage
}

#[test]
fn idle_streams_that_occupy_a_connection_do_not_block_another() {
    let storage = one_connection();
    let open =
        |_| StreamOptions::new().open_ranges_async(storage.clone(), [(FileId(0), 1, 1)]).unwrap();
    for live in 0..5 {
        run(async {
            let mut streams = Vec::from_iter((0..5).map(open));
            let mut live = streams.remove(live);
            for stream in &mut streams {
                assert!(poll_once(stream.next_range()).await.is_none());
            }
            assert_eq!(
                tokio::spawn(async move { live.next_range().await })
                    .await
                    .unwrap()
                    .unwrap()
                    .unwrap(),
                [7][..]
            );
        });
    }
}

#[test]
fn reads_of_a_store_never_wait_for_the_default_budget() {
    let ((store, storage), options) = (store(1000), StreamOptions::new());
    let get = |_| Box::pin(options.read_range_async(storage.clone(), 0..MIB as u64));
    run(async {
        let mut gets = Vec::from_iter((0..400).map(get));
        for get in &mut gets {
            assert!(poll_once(get).await.is_none());
        }
        assert_eq!(store.requests.lock().unwrap().len(), 400);
    });
}
