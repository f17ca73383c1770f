//! Runs a [`Fold`] over the pages of any number of forks, on several threads.
//!
//! Each fork is cut into chunks at fixed block numbers. Each chunk gets its own fold, and the folds
//! are merged in block order (`merge.rs`). The result therefore does not depend on the number of
//! threads, or on the order in which the chunks are stored.
//!
//! Chunks that allow random access go through a read stream (`worker.rs`). The chunks of a
//! container, and small neighbours in a remote object, form a *sweep*, which one thread reads in
//! stored order (`sweep.rs`).
//!
//! A fork can wait for the result of another, as an index does for its table. A scan therefore has
//! up to two *rounds* (`round.rs`). Going back to a container costs a whole pass, so the first
//! round also takes the waiting chunks that a sweep passes:
//!
//! ```text
//! archive:   index of b | table a | index of a | table b
//! round 1:   copy         fold      fold         fold
//! round 2:   fold the copy
//! ```
//!
//! If the copies would take too much temporary space, the second round makes a second pass instead.

mod fold;
mod merge;
mod round;
mod sweep;
mod worker;

use std::sync::Arc;
use std::{fmt, slice};

use readstream::Error;

pub use self::fold::{Fold, Folded};
use self::merge::{Folds, Merger};
use self::round::{Chunk, Round};
use crate::{FileSpan, Fork, IoReport, ScanOptions};

/// A scan of forks, some of which may need the results of others. It reads each block once.
#[must_use]
pub struct Scan<'a> {
    forks: &'a [Arc<Fork>],
    after: Vec<Option<usize>>,
    watched: Vec<FileSpan>,
    max_copied_bytes: u64,
    should_stop: &'a (dyn Fn() -> bool + Sync),
}

impl<'a> Scan<'a> {
    /// The number of blocks that one fold gets, except at the end of a segment.
    pub const CHUNK_BLOCKS: u32 = round::CHUNK_BLOCKS;

    /// Returns a scan of `forks`, which are named by their positions. If the same `Arc` stands at
    /// consecutive positions, it is read once, and each position gets folds and a result of its own.
    pub fn new(forks: &'a [Arc<Fork>]) -> Self {
        Self {
            forks,
            after: vec![None; forks.len()],
            watched: Vec::new(),
            max_copied_bytes: 4 << 30,
            should_stop: &|| false,
        }
    }

    /// Starts no fold of `fork` until `first` is finished. `first` must not wait for a fork itself.
    ///
    /// If a compressed archive stores `fork` too early, it is copied to temporary space. See
    /// [`limit_copies`](Self::limit_copies).
    ///
    /// # Panics
    /// Panics if there is no such position.
    pub fn wait(&mut self, fork: usize, first: usize) {
        self.after[fork] = Some(first);
    }

    /// Limits the temporary space for forks that are stored too early. The default is 4 GiB. If they
    /// need more than this, or more than half of the free space, none is copied, and their archives
    /// are decompressed a second time.
    pub fn limit_copies(&mut self, bytes: u64) {
        self.max_copied_bytes = bytes;
    }

    /// Shows the bytes of these files to their [observers](crate::span::Observer), if the scan
    /// decompresses their container anyway.
    pub fn watch(&mut self, files: Vec<FileSpan>) {
        self.watched = files;
    }

    /// Calls `should_stop` after each chunk, and fails with [`Error::Cancelled`] if it returns `true`.
    pub fn stop_if(&mut self, should_stop: &'a (dyn Fn() -> bool + Sync)) {
        self.should_stop = should_stop;
    }

    /// Reads the forks, and returns the result of `finish` for each.
    ///
    /// Both closures receive the fork's position. `new_fold` is called at the start of each chunk of
    /// up to 2,048 blocks. `finish` is called as soon as a fork is complete, so only the forks that
    /// are being read keep a fold in memory.
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened, if the whole stream fails, or if there is no
    /// temporary space. A bad block is not an error: it is recorded in the findings of its fork.
    ///
    /// # Panics
    /// Panics if the forks have different block sizes, if a fork waits for one that waits, or if a
    /// fold or one of the closures panics.
    pub fn run<F: Fold, R: Send>(
        self,
        options: &ScanOptions,
        new_fold: impl Fn(usize) -> F + Sync,
        finish: impl Fn(usize, Folded<F>) -> R + Sync,
    ) -> Result<(Vec<R>, IoReport), Error> {
        let merger = Merger::new(self.forks, &new_fold, &finish, self.should_stop);
        let io = self.read(options, &merger)?;
        Ok((merger.into_results(), io))
    }

    fn read(self, options: &ScanOptions, folds: &dyn Folds) -> Result<IoReport, Error> {
        let Self { forks, after, watched, max_copied_bytes, .. } = self;
        assert!(after.iter().flatten().all(|&first| after[first].is_none()), "a chain of waits");
        // An empty fork has one chunk without blocks, which needs no reading.
        let (empty, chunks): (Vec<_>, _) = Chunk::all(forks).partition(|it| it.blocks.is_empty());
        let finish_empty = |do_wait: bool| {
            let mut folds = folds.for_thread();
            empty.iter().filter(|it| it.waits(&after) == do_wait).try_for_each(|chunk| {
                folds.start(chunk);
                folds.finish(chunk)
            })
        };

        finish_empty(false)?;
        let (first, mut later) = Round::first(forks, chunks, &after, max_copied_bytes, options);
        let mut io = worker::run(&first, folds, watched)?;
        later.extend(first.into_copied());
        if !later.is_empty() {
            io += worker::run(&Round::second(forks, later, options), folds, Vec::new())?;
        }
        finish_empty(true)?;
        Ok(io)
    }
}

impl fmt::Debug for Scan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scan").field("forks", &self.forks.len()).finish_non_exhaustive()
    }
}

impl Fork {
    /// Scans this fork alone.
    ///
    /// In a compressed archive, each call decompresses everything up to the fork. To read several
    /// forks, give them all to one [`Scan`].
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened, or if the whole stream fails.
    pub fn scan<F: Fold>(
        self: &Arc<Self>,
        options: &ScanOptions,
        new_fold: impl Fn() -> F + Sync,
    ) -> Result<(Folded<F>, IoReport), Error> {
        let (mut all, io) =
            Scan::new(slice::from_ref(self)).run(options, |_| new_fold(), |_, it| it)?;
        Ok((all.remove(0), io))
    }
}
