//! Folding a fork's pages on several threads.
//!
//! The fork is cut into chunks at fixed block numbers. Each thread has one read stream, which takes
//! the next free chunk whenever it runs out, so look-ahead never restarts. Each chunk gets a fold of
//! its own, and they are merged in block order: the result cannot depend on the number of threads.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, iter, mem, panic, thread};

use readstream::{Counters, Error, Event, Fallback, IoMethod, StreamOptions};

use crate::{BlockNumber, Fork, Page, Problem, Problems};

/// 16 MB of 8 kB blocks: long enough for the kernel's read-ahead to get going, short enough for
/// threads to finish together.
const CHUNK_BLOCKS: BlockNumber = 2048;
const MAX_THREADS: usize = 64;

/// A statistic over pages in physical order. It does no I/O.
pub trait Fold: Send {
    /// What can be wrong with a page.
    type Error: fmt::Display;

    /// Takes in the next page.
    ///
    /// # Errors
    /// If the page makes no sense in this relation. The fold goes on without it.
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), Self::Error>;

    /// Takes in the fold of the blocks that follow its own.
    fn merge(&mut self, next: Self);
}

/// Computes nothing, for a scan that only looks for damage.
impl Fold for () {
    type Error = Infallible;

    fn add(&mut self, _: BlockNumber, _: Page<'_>) -> Result<(), Infallible> {
        Ok(())
    }

    fn merge(&mut self, (): ()) {}
}

/// How to scan.
#[derive(Clone, Debug)]
#[must_use]
pub struct ScanOptions {
    stream: StreamOptions,
    jobs: Option<NonZeroUsize>,
    memory_limit: usize,
}

impl ScanOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self { stream: StreamOptions::new(), jobs: None, memory_limit: 12 << 20 }
    }

    /// The settings of each thread's stream. The scan sets their memory limit and hints itself.
    pub fn stream(self, stream: StreamOptions) -> Self {
        Self { stream, ..self }
    }

    /// The most threads. Default: the CPUs available. No more than 64 are used, nor more than the
    /// fork has work for or the memory limit has a whole read for.
    pub fn jobs(self, jobs: NonZeroUsize) -> Self {
        Self { jobs: Some(jobs), ..self }
    }

    /// The bytes of buffers that all threads share. Default: 12 MiB.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// The settings for one stream, as given.
    pub fn stream_options(&self) -> &StreamOptions {
        &self.stream
    }

    fn threads(&self, chunks: u32, block_size: usize) -> usize {
        let affordable = self.memory_limit / self.stream.largest_read(block_size).max(1);
        let useful = affordable.min(chunks as usize).min(MAX_THREADS);
        if useful <= 1 {
            return 1;
        }
        useful
            .min(self.jobs.or_else(|| thread::available_parallelism().ok()).map_or(1, usize::from))
    }
}

impl Default for ScanOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// The outcome of [`Fork::scan`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Scan<F> {
    /// The fold of every sound page.
    pub fold: F,
    /// The fork's own problems, and the pages that are missing from the fold.
    pub problems: Problems,
    /// The reading that it took.
    pub io: IoReport,
}

/// The reading that a scan took, over all its threads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IoReport {
    /// The method used.
    pub method: IoMethod,
    /// The number of threads.
    pub threads: usize,
    /// The sum of their streams' counters.
    pub counters: Counters,
    /// What was refused, and done another way.
    pub fallbacks: Vec<Fallback>,
}

impl IoReport {
    /// The reading that one stream has done.
    pub fn of<S: readstream::BlockSource>(stream: &readstream::ReadStream<S>) -> Self {
        let (method, counters) = (stream.io_method(), stream.counters());
        Self { method, threads: 1, counters, fallbacks: stream.fallbacks() }
    }

    fn add(&mut self, other: Self) {
        self.threads += other.threads;
        self.counters += other.counters;
        for fallback in other.fallbacks {
            if !self.fallbacks.contains(&fallback) {
                self.fallbacks.push(fallback);
            }
        }
    }
}

impl Fork {
    /// Reads every block once and folds the pages, starting each chunk with `new_fold()`.
    ///
    /// # Errors
    /// If a stream cannot be opened, or fails as a whole. A bad block is one of the scan's problems.
    pub fn scan<F: Fold>(
        self: &Arc<Self>,
        options: &ScanOptions,
        new_fold: impl Fn() -> F + Sync,
    ) -> Result<Scan<F>, Error> {
        let chunks = self.block_count().div_ceil(CHUNK_BLOCKS);
        let threads = options.threads(chunks, self.layout().block_size());
        let stream = options.stream.clone().full_scan(true).sequential(true).open_files(1);
        let whole = (new_fold(), self.problems().clone());
        let job = Job {
            fork: self,
            stream: stream.memory_limit(options.memory_limit / threads),
            new_fold,
            next_chunk: AtomicU32::new(0),
            merged: Mutex::new(Merged { whole, chunks: 0, early: BTreeMap::new() }),
        };
        let io = thread::scope(|scope| {
            // If a thread cannot be had, the others take its chunks.
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, || job.work()).ok();
            let others: Vec<_> = (1..threads).map_while(spawn).collect();
            let mut io = job.work()?;
            for other in others {
                io.add(other.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?);
            }
            Ok::<_, Error>(io)
        })?;
        let (fold, problems) =
            job.merged.into_inner().unwrap_or_else(PoisonError::into_inner).whole;
        Ok(Scan { fold, problems, io })
    }
}

struct Job<'a, F, N> {
    fork: &'a Arc<Fork>,
    stream: StreamOptions,
    new_fold: N,
    next_chunk: AtomicU32,
    merged: Mutex<Merged<F>>,
}

struct Merged<F> {
    whole: (F, Problems),
    chunks: u32,
    /// Chunks that finished before their turn.
    early: BTreeMap<u32, (F, Problems)>,
}

impl<F: Fold, N: Fn() -> F> Job<'_, F, N> {
    fn work(&self) -> Result<IoReport, Error> {
        // After a failure the other threads should not read the rest for nothing.
        let no_more_chunks = BlockNumber::MAX / CHUNK_BLOCKS + 1;
        self.fold_chunks().inspect_err(|_| self.next_chunk.store(no_more_chunks, Ordering::Relaxed))
    }

    fn fold_chunks(&self) -> Result<IoReport, Error> {
        let end = self.fork.block_count();
        let claim = || {
            let first =
                self.next_chunk.fetch_add(1, Ordering::Relaxed).checked_mul(CHUNK_BLOCKS)?;
            (first < end).then(|| first..end.min(first.saturating_add(CHUNK_BLOCKS)))
        };
        let mut stream = self.stream.open(Arc::clone(self.fork), iter::from_fn(claim).flatten())?;
        let mut part = ((self.new_fold)(), Problems::default());
        loop {
            let (block, added) = match stream.next_event()? {
                Event::Page(page) => (page.block(), self.add(&mut part.0, page.block(), &page)),
                Event::Failed(error, ()) => (error.block().number, Err(error.into())),
                _ => break,
            };
            if let Err(problem) = added {
                part.1.push(problem);
            }
            if (block + 1) % CHUNK_BLOCKS == 0 || block + 1 == end {
                let fresh = ((self.new_fold)(), Problems::default());
                self.merge(block / CHUNK_BLOCKS, mem::replace(&mut part, fresh));
            }
        }
        Ok(IoReport::of(&stream))
    }

    fn add(&self, fold: &mut F, block: BlockNumber, bytes: &[u8]) -> Result<(), Problem> {
        let page = Page::parse(bytes).map_err(|error| self.fork.problem(block, error))?;
        fold.add(block, page).map_err(|error| self.fork.problem(block, error))
    }

    fn merge(&self, chunk: u32, part: (F, Problems)) {
        let mut merged = self.merged.lock().unwrap_or_else(PoisonError::into_inner);
        let Merged { whole, chunks, early } = &mut *merged;
        early.insert(chunk, part);
        while let Some((fold, problems)) = early.remove(chunks) {
            whole.0.merge(fold);
            whole.1.append(problems);
            *chunks += 1;
        }
    }
}
