//! The names of blocks.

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

/// Neighbouring blocks of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub first: BlockId,
    pub len: u32,
}

impl Run {
    pub fn single(first: BlockId) -> Self {
        Self { first, len: 1 }
    }

    #[inline]
    pub fn contains(&self, block: BlockId) -> bool {
        block.file == self.first.file && block.number.wrapping_sub(self.first.number) < self.len
    }

    pub fn nth(&self, index: usize) -> BlockId {
        self.first.file.block(self.first.number + index as u32)
    }
}
