//! The trait that tells a stream where blocks are stored.

use std::ops::Range;
use std::path::PathBuf;
use std::{fmt, io};

use crate::{BlockId, BlockNumber, BoxError, Caching, Cause, Descriptor, FileId};

/// Maps blocks to positions in files.
///
/// [`FileStorage`](crate::FileStorage) implements this for ordinary files. Implement it yourself
/// for other layouts, such as a file that is split into segments or stored inside an archive. It
/// plays the role of the storage manager (`smgr`) in PostgreSQL.
///
/// Any method that a later release adds will have a default implementation.
pub trait Storage: Send + Sync + 'static {
    /// Returns the size of a block in bytes. All blocks have the same size.
    fn block_size(&self) -> usize;

    /// Returns the current number of blocks in `file`. A storage that caches file sizes must
    /// measure the file again.
    ///
    /// # Errors
    /// Fails if the file is unknown or its size cannot be determined.
    fn refresh(&self, file: FileId) -> io::Result<BlockNumber>;

    /// Returns the longest extent that contains `block`. A stream panics if the extent does not
    /// contain the block.
    ///
    /// A stream caches the extents that it used last, so it is acceptable to open a file in each
    /// call.
    ///
    /// # Errors
    /// Fails if the block does not exist or its file cannot be opened. The stream reports the error
    /// for this block only, and continues.
    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause>;

    /// Returns the path to show in an error about `block`.
    fn path(&self, block: BlockId) -> PathBuf;

    /// Verifies blocks that have just been read, before they reach the consumer or a pool.
    ///
    /// `pages` contains one or more whole blocks, starting with `first`, so that several checksums
    /// can be computed at once. Call `reject` for each block that must not be delivered. The
    /// default implementation accepts all blocks.
    ///
    /// After a rejection, a stream may read and check the same blocks a second time.
    fn check(&self, first: BlockId, pages: &[u8], reject: &mut dyn FnMut(BlockNumber, BoxError)) {
        let _ = (first, pages, reject);
    }

    /// Turns blocks that have just been read into those that the consumer gets. The default
    /// implementation only calls [`check`](Self::check), which a stream never calls itself.
    ///
    /// Implement this to change blocks in place, for example to decrypt them, while they are still
    /// read with any I/O method. The arguments are those of `check`. If a stream calls this twice
    /// for a block, it has read the block again.
    ///
    /// A storage that wraps another one must forward this method and
    /// [`has_check`](Self::has_check). If it forwards only `check`, the blocks stay unchanged.
    fn prepare(
        &self,
        first: BlockId,
        pages: &mut [u8],
        reject: &mut dyn FnMut(BlockNumber, BoxError),
    ) {
        self.check(first, pages, reject);
    }

    /// Returns whether [`check`](Self::check) or [`prepare`](Self::prepare) does anything. The
    /// default is `true`.
    ///
    /// If it is `true`, a byte range is widened to whole blocks so that they can be checked. If it
    /// is `false`, a stream may skip those methods. It then reads only the requested bytes of a
    /// range, which may reach into an incomplete last block.
    fn has_check(&self) -> bool {
        true
    }
}

impl fmt::Debug for dyn Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Storage").field("block_size", &self.block_size()).finish_non_exhaustive()
    }
}

/// Consecutive blocks that are stored contiguously in one file or backend. A combined read never
/// crosses the boundary of an extent.
#[derive(Clone, Debug)]
pub struct Extent {
    pub(crate) descriptor: Descriptor,
    pub(crate) blocks: Range<BlockNumber>,
    offset: u64,
}

impl Extent {
    /// Creates an extent of `blocks`. The first of them begins at byte `offset` of `descriptor`.
    pub fn new(descriptor: Descriptor, blocks: Range<BlockNumber>, offset: u64) -> Self {
        Self { descriptor, blocks, offset }
    }

    /// Returns the logical byte range of the extent, as defined at [`Span`](crate::block::Span).
    #[inline]
    pub(crate) fn bytes(&self, block_size: usize) -> Range<u64> {
        let Range { start, end } = self.blocks;
        u64::from(start) * block_size as u64..u64::from(end) * block_size as u64
    }

    /// Converts a logical offset into the physical offset in the file or backend.
    #[inline]
    pub(crate) fn position_of(&self, byte: u64, block_size: usize) -> u64 {
        self.offset.wrapping_add(byte).wrapping_sub(self.bytes(block_size).start)
    }
}
