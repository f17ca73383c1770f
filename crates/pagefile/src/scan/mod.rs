//! Folding the pages of any number of forks on several threads.
//!
//! Each fork is cut into chunks at fixed block numbers, and the threads take work from one plan.
//! Chunks that lie in a container make one piece of work, as a container can only be read forwards.
//! Any other chunk is a piece of its own: a thread's read stream takes the next whenever it runs
//! out, so look-ahead restarts neither at a chunk nor at a fork.
//!
//! Each chunk gets a fold of its own, and they are merged in block order. So the result depends
//! neither on the number of threads nor on the order in which a container yields the chunks.

mod fold;
mod merge;
mod packed;
mod plan;
mod worker;

use std::sync::Arc;
use std::{slice, thread};

use readstream::Error;

pub use self::fold::{Fold, Folded};
use self::merge::Merger;
use self::plan::Plan;
use self::worker::Worker;
use crate::{Fork, IoReport, ScanOptions, parallel};

/// Reads every block of `forks` once, and returns what `finish` makes of each fork's pages.
///
/// Both closures are given the fork's position. `new_fold` starts each chunk. `finish` is called as
/// soon as a fork is complete, so only the folds of the forks in hand take memory.
///
/// # Errors
/// If a stream cannot be opened, or fails as a whole. A bad block is among its fork's findings.
///
/// # Panics
/// If the forks differ in their block size, or a fold or one of the closures panics.
pub fn scan_forks<F: Fold, R: Send>(
    forks: &[Arc<Fork>],
    options: &ScanOptions,
    new_fold: impl Fn(usize) -> F + Sync,
    finish: impl Fn(usize, Folded<F>) -> R + Sync,
) -> Result<(Vec<R>, IoReport), Error> {
    let plan = Plan::new(forks, options);
    let merger = Merger::new(forks, &new_fold, &finish);
    let worker = Worker { plan: &plan, merger: &merger };
    let threads = thread::scope(|scope| {
        // If a thread cannot be had, the others take its chunks.
        let spawn = |_| parallel::spawn(scope, || worker.run());
        let others: Vec<_> = (1..plan.threads).map_while(spawn).collect();
        let threads = 1 + others.len();
        worker.run()?;
        others.into_iter().try_for_each(parallel::result).map(|()| threads)
    })?;
    let io = plan.options.take_io().expect("every thread opens a stream");
    Ok((merger.into_results(), IoReport { threads: threads.max(plan.threads_lent() + 1), ..io }))
}

impl Fork {
    /// [`scan_forks`] for this fork alone.
    ///
    /// # Errors
    /// If a stream cannot be opened, or fails as a whole.
    pub fn scan<F: Fold>(
        self: &Arc<Self>,
        options: &ScanOptions,
        new_fold: impl Fn() -> F + Sync,
    ) -> Result<(Folded<F>, IoReport), Error> {
        let (mut all, io) = scan_forks(slice::from_ref(self), options, |_| new_fold(), |_, it| it)?;
        Ok((all.remove(0), io))
    }
}
