//! The names of blocks, and of bytes.

use std::ops::Range;

/// The position of a block in its file, counted from 0.
pub type BlockNumber = u32;

/// One of a [`Storage`](crate::Storage)'s files. The default is the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId(pub u32);

/// A block of a file. A bare [`BlockNumber`] converts into a block of the first file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId {
    /// The file.
    pub file: FileId,
    /// The position in that file.
    pub number: BlockNumber,
}

impl FileId {
    /// Names a block of this file.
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

/// A label of the caller's choice, under which a [`BufferPool`](crate::BufferPool) counts an
/// access: leaf or internal page, say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AccessClass(pub u8);

/// What a stream's source names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Blocks,
    Bytes,
}

/// Neighbouring bytes of one file. They are numbered as if the file's blocks lay back to back from 0,
/// wherever its extents really are.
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
