//! Where blocks lie.

use std::ops::Range;
use std::path::PathBuf;
use std::{fmt, io};

use crate::{BlockId, BlockNumber, BoxError, Caching, Cause, Descriptor, FileId};

/// Maps blocks to places in files. [`FileStorage`](crate::FileStorage) is the plain case; a file
/// made of segments, or one inside an archive, is another.
///
/// Any method that a later release adds will have a default.
pub trait Storage: Send + Sync + 'static {
    /// The size of every block, in bytes.
    fn block_size(&self) -> usize;

    /// The number of blocks that `file` has now. A storage that remembers lengths measures again.
    ///
    /// # Errors
    /// If the file is unknown or cannot be measured.
    fn refresh(&self, file: FileId) -> io::Result<BlockNumber>;

    /// Finds the longest extent that holds `block`.
    ///
    /// A stream keeps the extents that it used last, so this may well open a file on each call.
    ///
    /// # Errors
    /// If there is no such block, or its file cannot be opened. Only that block fails.
    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause>;

    /// The path to show in an error about `block`.
    fn path(&self, block: BlockId) -> PathBuf;

    /// Inspects blocks that have just been read, before anyone sees them.
    ///
    /// `pages` holds one or more whole blocks from `first` on, so that a checksum can work on
    /// several at once. Call `reject` for each that must not be delivered. The default accepts all.
    /// After a rejection, a stream may read and check the same blocks once more.
    fn check(&self, first: BlockId, pages: &[u8], reject: &mut dyn FnMut(BlockNumber, BoxError)) {
        let _ = (first, pages, reject);
    }

    /// Whether [`check`](Self::check) does anything. If so, which is the default, a byte range is read
    /// as whole blocks so that they can be checked. If not, only its own bytes are read, and it may lie
    /// in a last block that is incomplete.
    fn has_check(&self) -> bool {
        true
    }
}

impl fmt::Debug for dyn Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Storage").field("block_size", &self.block_size()).finish_non_exhaustive()
    }
}

/// Blocks that lie back to back behind one descriptor. No read crosses an extent's ends.
#[derive(Clone, Debug)]
pub struct Extent {
    pub(crate) descriptor: Descriptor,
    pub(crate) blocks: Range<BlockNumber>,
    offset: u64,
}

impl Extent {
    /// An extent of `blocks`, the first of which begins at byte `offset`.
    pub fn new(descriptor: Descriptor, blocks: Range<BlockNumber>, offset: u64) -> Self {
        Self { descriptor, blocks, offset }
    }

    /// The bytes that it holds, numbered as in a [`Span`](crate::block::Span).
    #[inline]
    pub(crate) fn bytes(&self, block_size: usize) -> Range<u64> {
        let Range { start, end } = self.blocks;
        u64::from(start) * block_size as u64..u64::from(end) * block_size as u64
    }

    /// Where such a byte lies behind the descriptor.
    #[inline]
    pub(crate) fn position_of(&self, byte: u64, block_size: usize) -> u64 {
        self.offset.wrapping_add(byte).wrapping_sub(self.bytes(block_size).start)
    }
}
