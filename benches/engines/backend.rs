//! Compares a stream with plain threads and futures, on backends that have the latency of a remote store.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use lab::cache::State;
use lab::{BLOCK_SIZE, Goal, Lab, Trial, words};
use readstream::{
    AsyncBackend, Backend, BackendRead, Depth, FileStorage, ReadStream, StreamOptions,
};

use crate::{Data, offset, sum_of, sum_pages, timed};

const THREADS: usize = 32;
const BLOCKS: usize = 128;

struct Slow(File);

impl Backend for Slow {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        thread::sleep(Duration::from_millis(10));
        self.0.read_at(buffer, offset)
    }
}

pub fn measure(lab: &Lab, case: &str, data: &Data) {
    let slow = Arc::new(Slow(File::open(&data.files[0]).expect("cannot open the file")));
    let storage = Arc::new(FileStorage::new(BLOCK_SIZE));
    storage.add_backend("slow", slow.clone(), offset(data.blocks)).expect("cannot add the backend");
    let blocks = &data.random(1)[..BLOCKS];

    let read = |&block: &u32| {
        let mut page = [0; BLOCK_SIZE];
        slow.read_at(&mut page, offset(block)).expect("cannot read");
        words::first(&page)
    };
    let by_threads = || {
        thread::scope(|scope| {
            let shares = blocks.chunks(BLOCKS / THREADS);
            let threads: Vec<_> =
                shares.map(|it| scope.spawn(|| it.iter().map(read).sum::<u64>())).collect();
            threads.into_iter().map(|thread| thread.join().expect("a thread panicked")).sum()
        })
    };
    let stream = || ReadStream::open(storage.clone(), blocks.iter().copied()).expect("no stream");

    let mut trial = State::Cached.trial(case, &data.files);
    trial.cell("32 threads", || timed(sum_of(blocks), by_threads));
    let cell = trial.cell("stream", || timed(sum_of(blocks), || sum_pages(&mut stream())));
    cell.against("32 threads", Goal::Time(1.25));
    lab.run(trial);
}

const STREAMS: usize = 100;

/// Allows as many requests as the peer makes.
struct Store(Bytes);

impl AsyncBackend for Store {
    fn read_range(&self, range: Range<u64>) -> BackendRead {
        let bytes = self.0.slice(range.start as usize..range.end as usize);
        Box::pin(async {
            tokio::time::sleep(Duration::from_millis(10)).await;
            Ok(bytes)
        })
    }

    fn depth(&self) -> Depth {
        Depth::new((STREAMS * THREADS) as u32)
    }
}

/// Each of 100 tasks reads its own random blocks.
pub fn async_store(lab: &Lab, case: &str, data: &Data) {
    let store = Arc::new(Store(std::fs::read(&data.files[0]).expect("cannot read").into()));
    let storage = Arc::new(FileStorage::new(BLOCK_SIZE));
    storage.add_async_backend("store", store.clone(), offset(data.blocks)).expect("cannot add it");
    let blocks = data.random(1);
    let shares = || blocks.chunks_exact(blocks.len() / STREAMS).map(<[u32]>::to_vec);
    let expected = shares().map(|share| sum_of(&share)).sum();
    let runtime = tokio::runtime::Runtime::new().expect("no runtime");
    let join = |tasks: Vec<tokio::task::JoinHandle<u64>>| -> u64 {
        tasks.into_iter().map(|task| runtime.block_on(task).expect("a task panicked")).sum()
    };
    let by_futures = |share: Vec<u32>| {
        let store = Arc::clone(&store);
        let reads = stream::iter(share).map(move |it| store.read_range(offset(it)..offset(it + 1)));
        let add = |sum, bytes: io::Result<Bytes>| async move {
            sum + words::first(&bytes.expect("no bytes"))
        };
        runtime.spawn(reads.buffered(THREADS).fold(0, add))
    };
    let by_stream = |share: Vec<u32>| {
        let mut pages =
            StreamOptions::new().open_async(storage.clone(), share.into_iter()).expect("no stream");
        runtime.spawn(async move {
            let mut sum = 0;
            while let Some(page) = pages.next_page().await.expect("cannot read") {
                sum += words::first(&page);
            }
            sum
        })
    };

    let mut trial = Trial::new(case);
    trial.cell("buffered(32)", || timed(expected, || join(shares().map(by_futures).collect())));
    let cell = trial.cell("streams", || {
        let before = threads();
        let sample = timed(expected, || join(shares().map(by_stream).collect()));
        assert!(threads() <= before, "the streams have started a thread");
        sample
    });
    cell.against("buffered", Goal::Speed(0.95));
    lab.run(trial);
}

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").expect("no list of threads").count()
}
