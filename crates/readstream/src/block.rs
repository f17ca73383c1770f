//! Identifiers for files, blocks, ranges of bytes and reads.

use std::ops::Range;

/// The position of a block in its file, counted from 0.
pub type BlockNumber = u32;

/// Identifies a file of a [`Storage`](crate::Storage). The default value is the first file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId(pub u32);

/// Identifies a block of a file. A [`BlockNumber`] converts into that block of the first file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId {
    /// The file that contains the block.
    pub file: FileId,
    /// The position of the block in that file.
    pub number: BlockNumber,
}

impl FileId {
    /// Returns the identifier of block `number` of this file.
    #[inline]
    pub const fn block(self, number: BlockNumber) -> BlockId {
        BlockId { file: self, number }
    }
}

impl From<BlockNumber> for BlockId {
    #[inline]
    fn from(number: BlockNumber) -> Self {
        FileId::default().block(number)
    }
}

/// A label by which a [`BufferPool`](crate::BufferPool) groups its counters. The caller chooses the
/// labels, for example one for leaf pages and one for internal pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AccessClass(pub u8);

/// Whether a stream's source requests blocks or byte ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Blocks,
    Bytes,
}

/// A contiguous range of bytes in one file.
///
/// Its offsets are *logical*: block `n` begins at `n * block_size`, wherever its extent is really
/// stored. [`Extent::position_of`](crate::Extent::position_of) gives the physical offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub file: FileId,
    pub start: u64,
    pub end: u64,
}

impl Span {
    #[inline]
    pub fn of_block(block: BlockId, block_size: usize) -> Self {
        let start = u64::from(block.number) * block_size as u64;
        Self { file: block.file, start, end: start + block_size as u64 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        (self.end - self.start) as usize
    }

    #[inline]
    pub fn contains(&self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end && self.file == other.file
    }

    #[inline]
    pub fn overlaps(&self, bytes: &Range<u64>) -> bool {
        self.start < bytes.end && bytes.start < self.end
    }
}

/// Identifies a read within one stream. Tickets are small indexes, and are reused.
pub(crate) type Ticket = usize;
