//! Runs a [`Fold`] over the pages of any number of forks, on several threads.
//!
//! Each fork is cut into chunks at fixed block numbers, and the threads take their work from one
//! shared plan. A container, such as a compressed archive, can only be read forwards, so all the
//! chunks in it are one piece of work. Every other chunk is a piece of work of its own. A thread's
//! read stream takes the next chunk whenever it runs out of blocks, so look-ahead continues across
//! chunks and forks.
//!
//! Each chunk gets its own fold, and the folds are merged in block order. The result therefore does
//! not depend on the number of threads, or on the order of the chunks in a container.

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

/// Reads every block of `forks` once, and returns the result of `finish` for each fork.
///
/// Both closures receive the fork's position in `forks`. `new_fold` is called at the start of each
/// chunk. `finish` is called as soon as a fork is complete, so only the forks that are being read
/// keep a fold in memory.
///
/// # Errors
/// Fails if a read stream cannot be opened, or if the whole stream fails. A bad block is not an
/// error: it is recorded in the findings of its fork.
///
/// # Panics
/// Panics if the forks have different block sizes, or if a fold or one of the closures panics.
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
        // If the system refuses to start a thread, the other threads do its share.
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
    /// Runs [`scan_forks`] on this fork alone.
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened, or if the whole stream fails.
    pub fn scan<F: Fold>(
        self: &Arc<Self>,
        options: &ScanOptions,
        new_fold: impl Fn() -> F + Sync,
    ) -> Result<(Folded<F>, IoReport), Error> {
        let (mut all, io) = scan_forks(slice::from_ref(self), options, |_| new_fold(), |_, it| it)?;
        Ok((all.remove(0), io))
    }
}
