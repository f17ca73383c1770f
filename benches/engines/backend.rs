//! Compares a stream with plain threads, on a backend that has the latency of a remote store.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use lab::cache::State;
use lab::{BLOCK_SIZE, Goal, Lab, words};
use readstream::{Backend, FileStorage, ReadStream};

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
