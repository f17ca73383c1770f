//! Tests backends: on which thread their reads run, how many run concurrently, and how their errors
//! are reported.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use futures_lite::{StreamExt, future};
use readstream::{
    Backend, BufferPool, Cause, Error, FileId, FileStorage, IoMethod, StreamOptions, Workers,
};

use crate::common::{BLOCK, TestFile, drain, has_io_uring};

const BLOCKS: u32 = 4000;

type Fault = fn(u64, usize) -> io::Result<()>;

/// A backend in which every byte is the number of its block, modulo 256.
struct Mock {
    depth: u32,
    read_size: usize,
    /// No read returns until this many reads have been in flight at the same time.
    rendezvous: usize,
    fault: Fault,
    seen: Mutex<Seen>,
    arrived: Condvar,
}

#[derive(Default)]
struct Seen {
    in_flight: usize,
    greatest_in_flight: usize,
    reads: Vec<(usize, ThreadId)>,
}

impl Mock {
    fn new(depth: u32) -> Self {
        let (seen, arrived) = Default::default();
        Self { depth, read_size: 64 * BLOCK, rendezvous: 0, fault: |_, _| Ok(()), seen, arrived }
    }

    fn add_to(self, storage: &FileStorage) -> (Arc<Self>, FileId) {
        let mock = Arc::new(self);
        let len = u64::from(BLOCKS) * BLOCK as u64;
        (Arc::clone(&mock), storage.add_backend("mock", mock, len).unwrap())
    }

    fn alone(self) -> (Arc<Self>, Arc<FileStorage>) {
        let storage = Arc::new(FileStorage::new(BLOCK));
        (self.add_to(&storage).0, storage)
    }
}

impl Backend for Mock {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut seen = self.seen.lock().unwrap();
        seen.in_flight += 1;
        seen.greatest_in_flight = seen.greatest_in_flight.max(seen.in_flight);
        seen.reads.push((buffer.len() / BLOCK, thread::current().id()));
        self.arrived.notify_all();
        let too_few = |seen: &mut Seen| seen.greatest_in_flight < self.rendezvous;
        let (mut seen, waited) =
            self.arrived.wait_timeout_while(seen, Duration::from_secs(20), too_few).unwrap();
        seen.in_flight -= 1;
        drop(seen);
        assert!(!waited.timed_out(), "the reads do not overlap");
        (self.fault)(offset / BLOCK as u64, buffer.len() / BLOCK)?;
        for (page, block) in buffer.chunks_mut(BLOCK).zip(offset / BLOCK as u64..) {
            page.fill(block as u8);
        }
        Ok(buffer.len())
    }

    fn read_size(&self) -> usize {
        self.read_size
    }

    fn depth(&self) -> u32 {
        self.depth
    }
}

fn scattered() -> impl Iterator<Item = u32> + Clone {
    (0..BLOCKS).step_by(20)
}

#[test]
fn a_backend_is_read_at_full_depth_from_the_start_even_between_files() {
    let ring = has_io_uring().then_some(IoMethod::IoUring);
    for method in [IoMethod::Auto, IoMethod::Worker].into_iter().chain(ring) {
        for (is_async, depth) in [(false, 40), (true, 40), (false, 3)] {
            let file = TestFile::sparse(BLOCKS, BLOCK);
            let mock = Mock { rendezvous: depth, ..Mock::new(depth as u32) };
            let (mock, id) = mock.add_to(&file.storage);
            let of_file = || scattered().map(|number| FileId(0).block(number));
            let blocks = of_file().chain(scattered().map(|it| id.block(it))).chain(of_file());
            let options = StreamOptions::new().io_method(method);
            let count = if is_async {
                let stream = options.open_async(file.storage.clone(), blocks).unwrap();
                future::block_on(stream.map(Result::unwrap).count())
            } else {
                drain(&mut options.open(file.storage.clone(), blocks).unwrap()).len()
            };
            assert_eq!((count, mock.seen.lock().unwrap().greatest_in_flight), (600, depth));
        }
    }
}

#[test]
fn settings_limit_the_read_size_and_depth_of_a_backend() {
    let new = StreamOptions::new;
    for (options, read_blocks) in
        [(new(), 300), (new().io_combine_limit(8), 8), (new().memory_limit(400 * BLOCK), 100)]
    {
        let (mock, storage) = Mock { read_size: 300 * BLOCK, ..Mock::new(32) }.alone();
        let mut stream = options.io_concurrency(2).open(storage, 0..BLOCKS).unwrap();
        drain(&mut stream);
        let seen = mock.seen.lock().unwrap();
        assert_eq!(seen.reads.iter().map(|read| read.0).max(), Some(read_blocks));
        assert_eq!(stream.counters().greatest_in_flight, 2);
    }
}

#[test]
fn a_read_into_a_pools_frames_is_one_call() {
    let (mock, storage) = Mock { read_size: 300 * BLOCK, ..Mock::new(4) }.alone();
    let pool = BufferPool::new(storage, 4000).unwrap();
    let mut stream = StreamOptions::new().open(&pool, 0..600).unwrap();
    for block in 0..600 {
        assert_eq!(*stream.next_page().unwrap().unwrap(), [block as u8; BLOCK]);
    }
    assert_eq!(mock.seen.lock().unwrap().reads.len(), 2);
}

#[test]
fn depth_one_and_the_method_sync_read_on_the_consumers_thread() {
    for (depth, method) in [(1, IoMethod::Auto), (1, IoMethod::Worker), (32, IoMethod::Sync)] {
        let (mock, storage) = Mock::new(depth).alone();
        drain(&mut StreamOptions::new().io_method(method).open(storage, scattered()).unwrap());
        let reads = &mock.seen.lock().unwrap().reads;
        assert!(reads.len() == 200 && reads.iter().all(|it| it.1 == thread::current().id()));
    }
}

fn failed_blocks(depth: u32, fault: Fault) -> Vec<u32> {
    let (_, storage) = Mock { fault, read_size: 4 * BLOCK, ..Mock::new(depth) }.alone();
    let mut stream = StreamOptions::new().open(storage, 0..12).unwrap();
    let failed = |_| match stream.next_page() {
        Err(Error::Block(error)) if matches!(error.cause(), Cause::Io(_)) => Some(error.block()),
        other => other.map(|_| None).unwrap(),
    };
    (0..12).filter_map(failed).collect()
}

fn if_block_5(first: u64, len: usize, error: fn() -> io::Error) -> io::Result<()> {
    if (first..first + len as u64).contains(&5) { Err(error()) } else { Ok(()) }
}

#[test]
fn invalid_data_fails_one_block_and_other_errors_fail_the_whole_read() {
    let bad_data: Fault = |first, len| if_block_5(first, len, || ErrorKind::InvalidData.into());
    let timeout: Fault = |first, len| if_block_5(first, len, || ErrorKind::TimedOut.into());
    let panic: Fault =
        |first, len| if_block_5(first, len, || panic!("a deliberate panic in the backend"));
    assert_eq!(failed_blocks(8, bad_data), [5]);
    for fault in [timeout, panic] {
        assert_eq!(failed_blocks(8, fault), [4, 5, 6, 7]);
        assert_eq!(failed_blocks(1, fault), [5]);
    }
}

#[test]
fn a_transient_eagain_is_retried() {
    use std::sync::atomic::{AtomicU32, Ordering};

    static CALLS: AtomicU32 = AtomicU32::new(0);
    let busy_at_first: Fault = |_, _| match CALLS.fetch_add(1, Ordering::Relaxed) {
        ..20 => Err(ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    };
    assert_eq!(failed_blocks(8, busy_at_first), [0; 0]);
}

#[test]
fn a_backend_that_stays_busy_fails_its_own_blocks_after_a_few_calls() {
    let (mock, storage) =
        Mock { fault: |_, _| Err(ErrorKind::WouldBlock.into()), ..Mock::new(8) }.alone();
    let mut stream = StreamOptions::new().open_async(storage, 3..4).unwrap();
    let error = future::block_on(stream.next_page()).unwrap_err();
    assert_eq!(error.to_string(), "mock: block 3: operation would block");
    assert_eq!(mock.seen.lock().unwrap().reads.len(), 11);
}

#[test]
fn dropping_a_stream_cancels_the_reads_that_wait_for_a_thread() {
    static GATE: Mutex<()> = Mutex::new(());
    let closed = GATE.lock().unwrap();
    let wait_at_gate: Fault = |_, _| GATE.lock().map(drop).map_err(|_| ErrorKind::Other.into());
    let (mock, storage) = Mock { fault: wait_at_gate, ..Mock::new(32) }.alone();
    let options = StreamOptions::new().workers(&Workers::new(4.try_into().unwrap()));
    for _ in 0..100 {
        let mut stream = options.open_async(storage.clone(), scattered()).unwrap();
        assert!(future::block_on(future::poll_once(stream.next_page())).is_none());
    }
    drop(closed);
    // The threads take their jobs in order, so this read would come after all others.
    drain(&mut options.open(storage, 0..1).unwrap());
    assert!(mock.seen.lock().unwrap().reads.len() <= 5);
}
