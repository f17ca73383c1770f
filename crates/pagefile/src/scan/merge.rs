//! Merges the folds of chunks in block order, whatever the order in which they were computed.
//!
//! The chunks of each segment are merged first, and then the segments. An archive stores segments
//! in any order, and with two levels only one fold per segment has to wait for its turn.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use readstream::Error;

use super::round::Chunk;
use crate::parallel::lock;
use crate::{BlockNumber, Fold, Folded, Fork};

pub(super) struct Merger<'a, F, R> {
    forks: &'a [Arc<Fork>],
    new_fold: &'a (dyn Fn(usize) -> F + Sync),
    finish: &'a (dyn Fn(usize, Folded<F>) -> R + Sync),
    should_stop: &'a (dyn Fn() -> bool + Sync),
    unfinished: Mutex<HashMap<usize, Unfinished<F>>>,
    results: Mutex<Vec<Option<R>>>,
}

struct Unfinished<F> {
    /// Merges the segments that are complete.
    fork: Sequence<F>,
    /// Merges the chunks of each segment that is not yet complete. The key is its first block.
    segments: HashMap<BlockNumber, Sequence<F>>,
}

/// Parts that are merged from the first to the last.
struct Sequence<F> {
    /// The blocks that are not yet merged into `whole`.
    missing: Range<BlockNumber>,
    whole: Option<Folded<F>>,
    /// The parts that arrived early. The key is a part's first block, and the value has its end.
    early: BTreeMap<BlockNumber, (BlockNumber, Folded<F>)>,
}

impl<F: Fold> Sequence<F> {
    fn of(blocks: Range<BlockNumber>) -> Self {
        Self { missing: blocks, whole: None, early: BTreeMap::new() }
    }

    /// Adds a part. If it was the last one missing, returns the merged fold.
    fn add(&mut self, blocks: &Range<BlockNumber>, part: Folded<F>) -> Option<Folded<F>> {
        self.early.insert(blocks.start, (blocks.end, part));
        while let Some((end, next)) = self.early.remove(&self.missing.start) {
            self.missing.start = end;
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
        Self { forks, new_fold, finish, should_stop, unfinished: Mutex::default(), results }
    }

    /// Returns an empty fold for each reader of the chunk's fork.
    pub fn start(&self, chunk: &Chunk) -> impl Iterator<Item = Folded<F>> {
        chunk.readers.clone().map(|at| Folded::new((self.new_fold)(at)))
    }

    /// Takes the folds that [`Self::start`] returned, after they have seen the chunk. Fails if the
    /// caller wants the scan to stop.
    pub fn add(&self, chunk: &Chunk, parts: impl Iterator<Item = Folded<F>>) -> Result<(), Error> {
        for (at, part) in chunk.readers.clone().zip(parts) {
            let is_whole = chunk.blocks == (0..self.forks[at].block_count());
            let whole = if is_whole { Some(part) } else { self.join(at, &chunk.blocks, part) };
            if let Some(whole) = whole {
                let result = self.conclude(at, whole);
                lock(&self.results)[at] = Some(result);
            }
        }
        if (self.should_stop)() { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Adds a chunk. If it was the last one missing, returns the fold of the whole fork.
    fn join(&self, at: usize, blocks: &Range<BlockNumber>, part: Folded<F>) -> Option<Folded<F>> {
        let fork = &self.forks[at];
        let (end, segment_blocks) = (fork.block_count(), fork.layout().segment_blocks());
        let first = blocks.start - blocks.start % segment_blocks;
        let segment = first..first.saturating_add(segment_blocks).min(end);

        let mut unfinished = lock(&self.unfinished);
        let begin = || Unfinished { fork: Sequence::of(0..end), segments: HashMap::new() };
        let Unfinished { fork, segments } = unfinished.entry(at).or_insert_with(begin);
        let chunks = segments.entry(first).or_insert_with(|| Sequence::of(segment.clone()));
        let part = chunks.add(blocks, part)?;
        segments.remove(&first);
        let whole = fork.add(&segment, part)?;
        unfinished.remove(&at);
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
