//! A cache of blocks that threads and streams share.

mod clock;
mod frame;
mod reader;
mod shared;
mod table;

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{fmt, io};

pub(crate) use self::clock::Ring;
pub(crate) use self::frame::{Frame, Status};
pub use self::reader::PoolReader;
pub(crate) use self::shared::{Pool, PoolShare};
pub use self::table::PoolCounters;
use crate::options::check_block_size;
use crate::{AccessClass, BlockId, BlockNumber, Error, FileId, Storage, memory, unpoisoned};

/// A fixed number of frames that cache one [`Storage`]'s blocks. Clones share them.
///
/// Open a stream or a [`PoolReader`] on the pool in place of the storage. Hits then need no I/O, and
/// streams that miss the same block share one read. (A blocking and an async stream cannot wait for
/// each other, so there the second reads for itself.) A page is *pinned* while anyone holds it;
/// unpinned ones are replaced by a clock sweep.
///
/// Look-ahead pins at most half of the frames, one stream's a quarter, and it stops
/// when it finds none free. Only a stream that
/// cannot have even its next page returns [`Error::PoolExhausted`]. Nobody waits for a frame.
#[derive(Clone)]
pub struct BufferPool(pub(crate) Arc<Pool>);

impl BufferPool {
    /// Allocates `frames` blocks of memory.
    ///
    /// # Errors
    /// [`Error::Setting`] if `frames` is 0 or beyond the address space, or the storage's block size
    /// is out of range.
    pub fn new(storage: Arc<dyn Storage>, frames: usize) -> Result<Self, Error> {
        check_block_size(storage.block_size())?;
        let most = (isize::MAX as usize / 2 / storage.block_size()).min(u32::MAX as usize);
        Error::check_setting("frames", frames as u64, 1, most as u64)?;
        Ok(Self(Arc::new(Pool::new(storage, frames))))
    }

    /// The number of frames.
    pub fn frames(&self) -> usize {
        self.0.frame_count
    }

    /// How many frames are pinned. It looks at each, so it is for tests and monitoring.
    pub fn pinned_frames(&self) -> usize {
        unpoisoned(self.0.clock.lock()).pinned()
    }

    /// Pins `block` if it is in the pool, and counts the hit. Never reads.
    #[inline]
    pub fn get(&self, block: impl Into<BlockId>, class: AccessClass) -> Option<PinnedPage> {
        self.0.find(block.into(), class, clock::MAX_USAGE, Frame::is_good).map(PinnedPage)
    }

    /// If `block` is in the pool, has the CPU fetch the bytes at the offsets that `choose` finds in
    /// it. It counts as no access.
    #[doc(hidden)]
    #[inline]
    pub fn warm<const N: usize>(&self, block: BlockId, choose: impl FnOnce(&[u8]) -> [usize; N]) {
        if let Some(loaded) = self.0.table.shard(block).get(block).and_then(|frame| frame.loaded())
        {
            let page = &loaded.buffer[..];
            choose(page).into_iter().filter_map(|at| page.get(at)).for_each(memory::prefetch);
        }
    }

    /// Forgets these blocks. Call it after writing them.
    ///
    /// Pages that are pinned, which includes those in a stream's queue, keep their old contents.
    pub fn invalidate(&self, file: FileId, blocks: Range<BlockNumber>) {
        self.0.table.forget(file, blocks, self.frames());
    }

    /// Forgets every block of a file, and has streams open it again. Call it after replacing or
    /// removing the file.
    pub fn invalidate_file(&self, file: FileId) {
        // The storage may have the old file open. If there is no new one, that is the reads' to report.
        let _ = self.0.storage.refresh(file);
        self.0.file_epoch.fetch_add(1, Ordering::Release);
        self.invalidate(file, 0..BlockNumber::MAX);
    }

    /// Measures a file that has grown or shrunk, forgets the blocks past its end, and returns its
    /// length in blocks.
    ///
    /// # Errors
    /// Those of [`Storage::refresh`].
    pub fn refresh(&self, file: FileId) -> io::Result<BlockNumber> {
        let block_count = self.0.storage.refresh(file)?;
        self.0.file_epoch.fetch_add(1, Ordering::Release);
        self.invalidate(file, block_count..BlockNumber::MAX);
        Ok(block_count)
    }

    /// The counters of all files and classes together.
    pub fn counters(&self) -> PoolCounters {
        self.0.table.sum(|_, _| true)
    }

    /// The counters of one file.
    pub fn file_counters(&self, file: FileId) -> PoolCounters {
        self.0.table.sum(|counted, _| counted == file)
    }

    /// The counters of one class of accesses to one file. An eviction counts under the class of
    /// the access that read the block.
    pub fn class_counters(&self, file: FileId, class: AccessClass) -> PoolCounters {
        self.0.table.sum(|counted_file, counted| (counted_file, counted) == (file, class))
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool").field("frames", &self.frames()).finish_non_exhaustive()
    }
}

/// A page that stays in its [`BufferPool`], unchanged, until this and its clones are dropped.
#[derive(Clone)]
pub struct PinnedPage(pub(crate) Arc<Frame>);

impl PinnedPage {
    /// The block's number.
    pub fn block(&self) -> BlockNumber {
        self.0.block.number
    }

    /// The block's file.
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
