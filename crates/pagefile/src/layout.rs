//! The block size and the segment size, which are fixed when a server is compiled.

use crate::BlockNumber;

const DEFAULT_SEGMENT_BYTES: usize = 1 << 30;

/// The size of a block and of a segment. The default is PostgreSQL's: 8 kB and 1 GB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    block_size: usize,
    segment_blocks: BlockNumber,
}

impl Layout {
    /// Returns `None` unless `block_size` is a power of two from 1 kB to 32 kB and `segment_blocks`
    /// is at least 1.
    pub fn new(block_size: usize, segment_blocks: BlockNumber) -> Option<Self> {
        (is_block_size(block_size) && segment_blocks > 0)
            .then_some(Self { block_size, segment_blocks })
    }

    /// Returns the layout with this block size and the default segment size.
    pub(crate) fn with_block_size(block_size: usize) -> Option<Self> {
        Self::new(block_size, DEFAULT_SEGMENT_BYTES.checked_div(block_size)? as BlockNumber)
    }

    /// The size of a block in bytes.
    pub fn block_size(self) -> usize {
        self.block_size
    }

    /// The number of blocks in a full segment.
    pub fn segment_blocks(self) -> BlockNumber {
        self.segment_blocks
    }

    /// The highest possible segment number. A file with a higher suffix is not a segment. It may be
    /// a manual copy with a date in its name.
    pub(crate) fn last_segment(self) -> u32 {
        BlockNumber::MAX / self.segment_blocks
    }

    pub(crate) fn segment_bytes(self) -> u64 {
        u64::from(self.segment_blocks) * self.block_size as u64
    }
}

impl Default for Layout {
    fn default() -> Self {
        Self { block_size: 8192, segment_blocks: 131_072 }
    }
}

#[inline]
pub(crate) fn is_block_size(bytes: usize) -> bool {
    bytes.is_power_of_two() && (1024..=32768).contains(&bytes)
}
