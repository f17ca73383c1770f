//! The public handles to a pool and to its pages, and the choice between a pool and a storage.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{fmt, io};

use super::clock::MAX_USAGE;
use super::frame::Frame;
use super::shared::Pool;
use super::table::PoolCounters;
use crate::options::check_block_size;
use crate::{AccessClass, BlockId, BlockNumber, Error, FileId, Storage, memory, unpoisoned};

/// A cache for the blocks of one [`Storage`], with a fixed number of frames. Each frame holds one
/// block. Clones share the same frames.
///
/// To use it, open a stream or a [`PoolReader`](crate::PoolReader) on the pool instead of the
/// storage. A block that is in the pool then needs no I/O, and streams that need the same missing
/// block share one read. The exception is a blocking stream and an async stream. They cannot wait
/// for each other, so the second of them reads the block again.
///
/// A page is *pinned* while anyone holds it. Unpinned pages are evicted by a clock sweep, as in
/// PostgreSQL's shared buffers.
///
/// Look-ahead pins at most half of the frames in total, and at most a quarter for one stream. It
/// also stops when no frame is free. A stream never waits for a frame. If there are so many streams
/// that their next pages do not fit, the pool grows by up to two frames for each. If instead
/// [`PinnedPage`]s hold the frames, the stream returns [`Error::PoolExhausted`].
#[derive(Clone)]
pub struct BufferPool(Arc<Pool>);

impl BufferPool {
    /// Creates a pool and allocates memory for `frames` blocks.
    ///
    /// # Errors
    /// Returns [`Error::Setting`] if `frames` is 0 or too large for the address space, or if the
    /// storage's block size is out of range.
    pub fn new(storage: Arc<dyn Storage>, frames: usize) -> Result<Self, Error> {
        check_block_size(storage.block_size())?;
        let max_frames = (isize::MAX as usize / 2 / storage.block_size()).min(u32::MAX as usize);
        Error::check_setting("frames", frames as u64, 1, max_frames as u64)?;
        Ok(Self(Arc::new(Pool::new(storage, frames))))
    }

    /// Returns the number of frames with which the pool was created.
    pub fn frames(&self) -> usize {
        self.0.frame_count
    }

    /// Returns the number of pinned frames. This visits every frame, so use it only for tests and
    /// monitoring.
    pub fn pinned_frames(&self) -> usize {
        unpoisoned(self.0.clock.lock()).pinned()
    }

    /// Pins `block` and counts a hit if the block is in the pool. This never reads from the
    /// storage.
    #[inline]
    pub fn get(&self, block: impl Into<BlockId>, class: AccessClass) -> Option<PinnedPage> {
        self.0.find(block.into(), class, MAX_USAGE, Frame::is_good).map(PinnedPage)
    }

    /// Prefetches parts of a page into the CPU cache, if `block` is in the pool. `choose` gets the
    /// page and returns the offsets to prefetch. This does not count as an access.
    #[inline]
    pub fn warm<const N: usize>(&self, block: BlockId, choose: impl FnOnce(&[u8]) -> [usize; N]) {
        if let Some(loaded) = self.0.table.shard(block).get(block).and_then(|frame| frame.loaded())
        {
            let page = &loaded.buffer[..];
            choose(page).into_iter().filter_map(|at| page.get(at)).for_each(memory::prefetch);
        }
    }

    /// Removes these blocks from the pool. Call this after you have written to them.
    ///
    /// Pinned pages keep their old contents. That includes the pages in a stream's queue.
    pub fn invalidate(&self, file: FileId, blocks: Range<BlockNumber>) {
        self.0.table.forget(file, blocks, self.frames());
    }

    /// Removes all blocks of a file from the pool, and makes streams reopen the file. Call this
    /// after you have replaced or removed the file.
    pub fn invalidate_file(&self, file: FileId) {
        // The storage may still have the old file open. If no new file exists, later reads will
        // report that.
        let _ = self.0.storage.refresh(file);
        self.0.file_epoch.fetch_add(1, Ordering::Release);
        self.invalidate(file, 0..BlockNumber::MAX);
    }

    /// Measures a file again after it has grown or shrunk, and returns its number of blocks. Blocks
    /// past the new end are removed from the pool.
    ///
    /// # Errors
    /// See [`Storage::refresh`].
    pub fn refresh(&self, file: FileId) -> io::Result<BlockNumber> {
        let block_count = self.0.storage.refresh(file)?;
        self.0.file_epoch.fetch_add(1, Ordering::Release);
        self.invalidate(file, block_count..BlockNumber::MAX);
        Ok(block_count)
    }

    /// Returns the sum of the counters of all files and classes.
    pub fn counters(&self) -> PoolCounters {
        self.0.table.sum(|_, _| true)
    }

    /// Returns the counters for one class of accesses to one file. An eviction is counted under the
    /// class of the access that read the evicted block.
    pub fn class_counters(&self, file: FileId, class: AccessClass) -> PoolCounters {
        self.0.table.sum(|counted_file, counted| (counted_file, counted) == (file, class))
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool").field("frames", &self.frames()).finish_non_exhaustive()
    }
}

/// A page that stays in its [`BufferPool`], unchanged, until this value and all its clones are
/// dropped. It dereferences to `[u8]`.
#[derive(Clone)]
pub struct PinnedPage(pub(crate) Arc<Frame>);

impl PinnedPage {
    /// Returns the number of the block.
    pub fn block(&self) -> BlockNumber {
        self.0.block.number
    }

    /// Returns the file that contains the block.
    pub fn file(&self) -> FileId {
        self.0.block.file
    }
}

impl Deref for PinnedPage {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl AsRef<[u8]> for PinnedPage {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for PinnedPage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PinnedPage").field(&self.0.block).finish()
    }
}

/// What a stream reads from: a [`Storage`], or a [`BufferPool`] that caches one.
///
/// You rarely need to name this type. A storage, an `Arc` of a storage and a reference to a pool
/// all convert into it.
#[derive(Clone)]
pub struct Origin {
    pub(crate) storage: Arc<dyn Storage>,
    pub(crate) pool: Option<Arc<Pool>>,
}

impl<T: Storage> From<T> for Origin {
    fn from(storage: T) -> Self {
        Arc::new(storage).into()
    }
}

impl<T: Storage> From<Arc<T>> for Origin {
    fn from(storage: Arc<T>) -> Self {
        Self { storage, pool: None }
    }
}

impl From<Arc<dyn Storage>> for Origin {
    fn from(storage: Arc<dyn Storage>) -> Self {
        Self { storage, pool: None }
    }
}

impl From<&BufferPool> for Origin {
    fn from(pool: &BufferPool) -> Self {
        Self { storage: Arc::clone(&pool.0.storage), pool: Some(Arc::clone(&pool.0)) }
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut origin = f.debug_struct("Origin");
        origin.field("storage", &self.storage).field("pooled", &self.pool.is_some()).finish()
    }
}
