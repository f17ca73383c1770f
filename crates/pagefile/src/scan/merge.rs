//! Merges the folds of chunks in block order, whatever the order in which they were computed.
//!
//! The chunks of each segment are merged first, and then the segments. An archive stores segments
//! in any order, and with two levels only one fold per segment has to wait for its turn.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use readstream::{Cause, Error};

use super::round::Chunk;
use crate::parallel::lock;
use crate::{BlockNumber, Fold, Folded, Fork};

/// The folds of a scan. Their type is hidden, so that the code which reads is compiled only once.
pub(super) trait Folds: Sync {
    fn for_thread(&self) -> Box<dyn ChunkFolds + '_>;
}

/// The folds of the chunk that a thread is reading, one for each reader of its fork.
pub(super) trait ChunkFolds {
    fn start(&mut self, chunk: &Chunk);
    fn add(&mut self, fork: &Fork, block: BlockNumber, page: &[u8]);
    fn add_failure(&mut self, fork: &Fork, block: BlockNumber, cause: &Cause);
    fn add_lost(&mut self, fork: &Fork, blocks: Range<BlockNumber>, why: &io::Error);
    /// Hands the folds in. Fails if the caller wants the scan to stop.
    fn finish(&mut self, chunk: &Chunk) -> Result<(), Error>;
}

pub(super) struct Merger<'a, F, R> {
    forks: &'a [Arc<Fork>],
    new_fold: &'a (dyn Fn(usize) -> F + Sync),
    finish: &'a (dyn Fn(usize, Folded<F>) -> R + Sync),
    should_stop: &'a (dyn Fn() -> bool + Sync),
    unfinished: Mutex<Vec<Option<Box<Unfinished<F>>>>>,
    results: Mutex<Vec<Option<R>>>,
}

struct Unfinished<F> {
    /// Merges the segments that are complete.
    fork: Sequence<F>,
    /// Merges the chunks of each segment that has begun and is not yet complete.
    segments: Vec<Option<Box<Sequence<F>>>>,
}

/// Parts that are merged from the first to the last.
struct Sequence<F> {
    /// The blocks that are not yet merged into `whole`.
    missing: Range<BlockNumber>,
    whole: Option<Folded<F>>,
    /// The parts that arrived early, in the order of their blocks.
    early: VecDeque<(Range<BlockNumber>, Folded<F>)>,
}

impl<F: Fold> Sequence<F> {
    fn of(blocks: Range<BlockNumber>) -> Self {
        Self { missing: blocks, whole: None, early: VecDeque::new() }
    }

    /// Adds a part. If it was the last one missing, returns the merged fold.
    fn add(&mut self, blocks: &Range<BlockNumber>, part: Folded<F>) -> Option<Folded<F>> {
        let place = self.early.partition_point(|it| it.0.start < blocks.start);
        self.early.insert(place, (blocks.clone(), part));
        while self.early.front().is_some_and(|it| it.0.start == self.missing.start) {
            let (blocks, next) = self.early.pop_front()?;
            self.missing.start = blocks.end;
            match &mut self.whole {
                Some(whole) => whole.merge(next),
                None => self.whole = Some(next),
            }
        }
        self.whole.take_if(|_| self.missing.is_empty())
    }
}

impl<'a, F: Fold, R> Merger<'a, F, R> {
    pub fn new(
        forks: &'a [Arc<Fork>],
        new_fold: &'a (dyn Fn(usize) -> F + Sync),
        finish: &'a (dyn Fn(usize, Folded<F>) -> R + Sync),
        should_stop: &'a (dyn Fn() -> bool + Sync),
    ) -> Self {
        let results = Mutex::new(forks.iter().map(|_| None).collect());
        let unfinished = Mutex::new(forks.iter().map(|_| None).collect());
        Self { forks, new_fold, finish, should_stop, unfinished, results }
    }

    /// Adds a chunk. If it was the last one missing, returns the fold of the whole fork.
    fn join(&self, at: usize, blocks: &Range<BlockNumber>, part: Folded<F>) -> Option<Folded<F>> {
        let fork = &self.forks[at];
        let (end, segment_blocks) = (fork.block_count(), fork.layout().segment_blocks());
        let first = blocks.start - blocks.start % segment_blocks;
        let segment = first..first.saturating_add(segment_blocks).min(end);

        let mut unfinished = lock(&self.unfinished);
        let begin = || {
            let segments = (0..end.div_ceil(segment_blocks)).map(|_| None).collect();
            Box::new(Unfinished { fork: Sequence::of(0..end), segments })
        };
        let Unfinished { fork, segments } = &mut **unfinished[at].get_or_insert_with(begin);
        let chunks = &mut segments[(first / segment_blocks) as usize];
        let begin = || Box::new(Sequence::of(segment.clone()));
        let part = chunks.get_or_insert_with(begin).add(blocks, part)?;
        *chunks = None;
        let whole = fork.add(&segment, part)?;
        unfinished[at] = None;
        Some(whole)
    }

    fn conclude(&self, fork: usize, mut whole: Folded<F>) -> R {
        let (mut findings, blocks) =
            (self.forks[fork].findings().clone(), self.forks[fork].block_count());
        if blocks > 1 && whole.unreadable == blocks {
            let message = format!(
                "none of its {blocks} pages can be read: it may be encrypted, or not a PostgreSQL file"
            );
            findings.problems.push(self.forks[fork].problem(None, message));
        }
        findings.append(std::mem::take(&mut whole.findings));
        (self.finish)(fork, Folded { findings, ..whole })
    }

    /// Returns the results, after every chunk has been added.
    pub fn into_results(self) -> Vec<R> {
        let results = self.results.into_inner().unwrap_or_else(PoisonError::into_inner);
        results.into_iter().map(|it| it.expect("a chunk was left out")).collect()
    }
}

impl<F: Fold, R: Send> Folds for Merger<'_, F, R> {
    fn for_thread(&self) -> Box<dyn ChunkFolds + '_> {
        Box::new(Parts { merger: self, parts: Vec::new() })
    }
}

struct Parts<'a, 'scan, F, R> {
    merger: &'a Merger<'scan, F, R>,
    parts: Vec<Folded<F>>,
}

impl<F: Fold, R> ChunkFolds for Parts<'_, '_, F, R> {
    fn start(&mut self, chunk: &Chunk) {
        self.parts.extend(chunk.readers.clone().map(|at| Folded::new((self.merger.new_fold)(at))));
    }

    fn add(&mut self, fork: &Fork, block: BlockNumber, page: &[u8]) {
        self.parts.iter_mut().for_each(|it| it.add(fork, block, page));
    }

    fn add_failure(&mut self, fork: &Fork, block: BlockNumber, cause: &Cause) {
        self.parts.iter_mut().for_each(|it| it.add_failure(fork, block, cause));
    }

    fn add_lost(&mut self, fork: &Fork, blocks: Range<BlockNumber>, why: &io::Error) {
        self.parts.iter_mut().for_each(|it| it.add_lost(fork, blocks.clone(), why));
    }

    fn finish(&mut self, chunk: &Chunk) -> Result<(), Error> {
        let merger = self.merger;
        for (at, part) in chunk.readers.clone().zip(self.parts.drain(..)) {
            let is_whole = chunk.blocks == (0..merger.forks[at].block_count());
            let whole = if is_whole { Some(part) } else { merger.join(at, &chunk.blocks, part) };
            if let Some(whole) = whole {
                let result = merger.conclude(at, whole);
                lock(&merger.results)[at] = Some(result);
            }
        }
        if (merger.should_stop)() { Err(Error::Cancelled) } else { Ok(()) }
    }
}
