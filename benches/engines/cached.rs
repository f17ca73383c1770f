//! Reads from the kernel's cache or a pool. There is no wait to hide, so this shows a stream's
//! overhead.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use fastrand::Rng;
use lab::cache::State;
use lab::{BLOCK_SIZE, Goal, Lab, Trial, bare, words};
use readstream::{
    AccessClass, BufferPool, FileId, FileStorage, Prewarm, ReadStream, StreamOptions,
};

use crate::{Data, offset, sum_of, sum_pages, timed};

const PEER: &str = "pread loop";

fn open(path: &std::path::PathBuf) -> File {
    File::open(path).expect("cannot open a file")
}

/// Every read goes into the same aligned buffer, which is the best case for the loop.
fn pread<'a>(buffer: &mut [u8], reads: impl Iterator<Item = (&'a File, Range<u64>)>) -> u64 {
    let read = |(file, range): (&File, Range<u64>)| {
        let bytes = &mut buffer[..(range.end - range.start) as usize];
        file.read_exact_at(bytes, range.start).expect("cannot read");
        words::first(bytes)
    };
    reads.map(read).sum()
}

fn bytes_of(block: u32) -> Range<u64> {
    offset(block)..offset(block + 1)
}

/// Reads `blocks` with a new stream for each `batch` of them.
fn blocks(lab: &Lab, case: &str, data: &Data, blocks: &[u32], batch: usize, goal: f64) {
    let (file, mut buffer, expected) = (open(&data.files[0]), bare::buffer(1), sum_of(blocks));
    let options = StreamOptions::new();
    let mut trial = State::Cached.trial(case, &data.files).bytes(offset(blocks.len() as u32));
    let reads = || blocks.iter().map(|&block| (&file, bytes_of(block)));
    trial.cell(PEER, || timed(expected, || pread(&mut buffer, reads())));
    let stream = |batch: &[u32]| {
        sum_pages(
            &mut options.open(data.storage.clone(), batch.iter().copied()).expect("no stream"),
        )
    };
    trial
        .cell("stream", || timed(expected, || blocks.chunks(batch).map(stream).sum()))
        .against(PEER, Goal::Speed(goal));
    lab.run(trial);
}

pub fn random(lab: &Lab, case: &str, data: &Data) {
    blocks(lab, case, data, &data.random(1), usize::MAX, 0.95);
}

pub fn half(lab: &Lab, case: &str, data: &Data) {
    blocks(lab, case, data, &data.half(), usize::MAX, 1.0);
}

pub fn batches(lab: &Lab, case: &str, data: &Data) {
    blocks(lab, case, data, &data.random(2), 8, 0.95);
}

pub fn many_files(lab: &Lab, case: &str, data: &Data) {
    const FILES: u32 = 200;
    let (directory, each) = (lab.directory("engines"), data.blocks / FILES);
    let paths: Vec<_> = (0..FILES)
        .map(|file| words::file(&directory, &format!("{file}.sst"), offset(each)))
        .collect();
    let (files, storage) =
        (Vec::from_iter(paths.iter().map(open)), Arc::new(FileStorage::new(BLOCK_SIZE)));
    paths.iter().for_each(|path| _ = storage.add(path).expect("cannot add a file"));
    let mut random = Rng::with_seed(1);
    let blocks: Vec<_> =
        (0..data.blocks).map(|_| FileId(random.u32(..FILES)).block(random.u32(..each))).collect();
    let (expected, mut buffer) = (blocks.iter().map(|it| offset(it.number)).sum(), bare::buffer(1));

    let mut trial = State::Cached.trial(case, &paths).bytes(offset(data.blocks));
    let reads = || blocks.iter().map(|it| (&files[it.file.0 as usize], bytes_of(it.number)));
    trial.cell(PEER, || timed(expected, || pread(&mut buffer, reads())));
    let stream = || ReadStream::open(storage.clone(), blocks.iter().copied()).expect("no stream");
    trial
        .cell("stream", || timed(expected, || sum_pages(&mut stream())))
        .against(PEER, Goal::Speed(0.95));
    lab.run(trial);
}

/// Reads ranges of 1 kB to 1 MB, whose sizes are evenly spread on a logarithmic scale.
pub fn ranges(lab: &Lab, case: &str, data: &Data) {
    ranges_up_to(lab, case, data, 10.0, data.blocks / 16);
}

/// Reads ranges of 1 kB to 4 kB, where the fixed cost per range matters most.
pub fn short_ranges(lab: &Lab, case: &str, data: &Data) {
    ranges_up_to(lab, case, data, 2.0, data.blocks);
}

fn ranges_up_to(lab: &Lab, case: &str, data: &Data, doublings: f64, count: u32) {
    let mut random = Rng::with_seed(1);
    let range = |_| {
        let len = (1024.0 * (random.f64() * doublings).exp2()) as u64;
        let start = random.u64(..offset(data.blocks) - len) / 8 * 8;
        start..start + len
    };
    let ranges: Vec<_> = (0..count).map(range).collect();
    let (file, mut buffer) = (open(&data.files[0]), bare::buffer(128));
    let expected = ranges.iter().map(|range| range.start).sum();
    let options = StreamOptions::new();
    let bytes = ranges.iter().map(|range| range.end - range.start).sum();

    let mut trial = State::Cached.trial(case, &data.files).bytes(bytes);
    let reads = || ranges.iter().map(|range| (&file, range.clone()));
    trial.cell(PEER, || timed(expected, || pread(&mut buffer, reads())));
    let stream = || {
        let stream = StreamOptions::new().open_ranges(data.storage.clone(), ranges.iter().cloned());
        stream.expect("no stream").map(|bytes| words::first(&bytes.expect("cannot read"))).sum()
    };
    trial.cell("stream", || timed(expected, stream)).against(PEER, Goal::Speed(0.95));
    let get = |range: &Range<u64>| {
        words::first(&options.read_range(data.storage.clone(), range.clone()).expect("cannot read"))
    };
    trial
        .cell("a call each", || timed(expected, || ranges.iter().map(get).sum()))
        .against(PEER, None);
    lab.run(trial);
}

/// Reads the whole file through `BufRead`. The peer has no `O_DIRECT`, so it starts cold instead.
pub fn reader(lab: &Lab, case: &str, data: &Data) {
    fn sum(mut reader: impl BufRead) -> u64 {
        let mut sum = 0;
        while let bytes @ [_, ..] = reader.fill_buf().expect("cannot read") {
            let len = bytes.len();
            sum += bytes.chunks(BLOCK_SIZE).map(words::first).sum::<u64>();
            reader.consume(len);
        }
        sum
    }
    let (expected, len) = (sum_of(&data.random(1)), offset(data.blocks));
    for state in State::ALL {
        let options = StreamOptions::new().direct(state == State::Direct);
        let mut trial = state.trial(format!("{case}, {state}"), &data.files).bytes(len);
        let peer = || sum(BufReader::with_capacity(128 << 10, open(&data.files[0])));
        trial.cell("BufReader of 128 kB", || timed(expected, peer));
        let reader = || sum(options.open_reader(data.storage.clone(), 0..len).expect("no reader"));
        trial
            .cell("open_reader", || timed(expected, reader))
            .against("BufReader", Goal::Speed(0.95));
        lab.run(trial);
    }
}

/// The pool is small enough for its table and page headers to stay in the CPU's cache.
pub fn pool_hits(lab: &Lab, case: &str, data: &Data) {
    let frames = data.blocks.min(1024);
    let pool = BufferPool::new(data.storage.clone(), frames as usize).expect("no pool");
    StreamOptions::new().prewarm(&pool, FileId(0), 0..frames, Prewarm::Pool).expect("cannot read");
    let mut random = Rng::with_seed(1);
    let blocks: Vec<_> = (0..data.blocks * 8).map(|_| random.u32(..frames)).collect();
    let expected = sum_of(&blocks);

    let mut trial = Trial::new(case).finer(3);
    let get =
        |&block: &u32| words::first(&pool.get(block, AccessClass::default()).expect("a miss"));
    trial.cell("BufferPool::get", || timed(expected, || blocks.iter().map(get).sum()));
    let stream = || ReadStream::open(&pool, blocks.iter().copied()).expect("no stream");
    trial
        .cell("stream", || timed(expected, || sum_pages(&mut stream())))
        .against("BufferPool", Goal::Speed(0.95));
    lab.run(trial);
}
