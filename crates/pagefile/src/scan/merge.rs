//! Putting chunks back into block order, whatever the order in which they were folded.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::plan::Chunk;
use crate::{BlockNumber, Fold, Folded, Fork};

pub(super) struct Merger<'a, F, R> {
    forks: &'a [Arc<Fork>],
    new_fold: &'a (dyn Fn(usize) -> F + Sync),
    finish: &'a (dyn Fn(usize, Folded<F>) -> R + Sync),
    unfinished: Mutex<HashMap<usize, Unfinished<F>>>,
    results: Mutex<Vec<Option<R>>>,
}

struct Unfinished<F> {
    /// The fold of the blocks before `end`.
    whole: Option<Folded<F>>,
    end: BlockNumber,
    /// Chunks that came before their turn: by their first block, with their end.
    early: BTreeMap<BlockNumber, (BlockNumber, Folded<F>)>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'a, F: Fold, R> Merger<'a, F, R> {
    pub fn new(
        forks: &'a [Arc<Fork>],
        new_fold: &'a (dyn Fn(usize) -> F + Sync),
        finish: &'a (dyn Fn(usize, Folded<F>) -> R + Sync),
    ) -> Self {
        let results = Mutex::new(forks.iter().map(|_| None).collect());
        Self { forks, new_fold, finish, unfinished: Mutex::default(), results }
    }

    pub fn start(&self, fork: usize) -> Folded<F> {
        Folded::new((self.new_fold)(fork))
    }

    pub fn add(&self, chunk: &Chunk, part: Folded<F>) {
        let is_whole = chunk.blocks == (0..self.forks[chunk.fork].block_count());
        if let Some(whole) = if is_whole { Some(part) } else { self.join(chunk, part) } {
            let result = self.conclude(chunk.fork, whole);
            lock(&self.results)[chunk.fork] = Some(result);
        }
    }

    /// Returns the fork's whole fold, if this was the last part that it lacked.
    fn join(&self, chunk: &Chunk, part: Folded<F>) -> Option<Folded<F>> {
        let mut unfinished = lock(&self.unfinished);
        let Unfinished { whole, end, early } = unfinished
            .entry(chunk.fork)
            .or_insert_with(|| Unfinished { whole: None, end: 0, early: BTreeMap::new() });
        early.insert(chunk.blocks.start, (chunk.blocks.end, part));
        while let Some((next_end, next)) = early.remove(end) {
            *end = next_end;
            match whole {
                Some(whole) => whole.merge(next),
                None => *whole = Some(next),
            }
        }
        let is_complete = *end == self.forks[chunk.fork].block_count();
        is_complete.then(|| unfinished.remove(&chunk.fork)?.whole)?
    }

    fn conclude(&self, fork: usize, mut whole: Folded<F>) -> R {
        let (mut findings, blocks) =
            (self.forks[fork].findings().clone(), self.forks[fork].block_count());
        if blocks > 1 && whole.unreadable == blocks {
            let message = format!("none of its {blocks} pages can be read: it may be encrypted");
            findings.problems.push(self.forks[fork].problem(None, message));
        }
        findings.append(std::mem::take(&mut whole.findings));
        (self.finish)(fork, Folded { findings, ..whole })
    }

    /// Every chunk must have been added. A fork without blocks has none.
    pub fn into_results(self) -> Vec<R> {
        let results = std::mem::take(&mut *lock(&self.results));
        let of_empty = |fork: usize| {
            assert_eq!(self.forks[fork].block_count(), 0, "a chunk was left out");
            self.conclude(fork, self.start(fork))
        };
        results
            .into_iter()
            .enumerate()
            .map(|(fork, it)| it.unwrap_or_else(|| of_empty(fork)))
            .collect()
    }
}
