//! Parses the header of an `INCREMENTAL.` file, which PostgreSQL's `sendFile` writes.
//!
//! The header consists of 32-bit numbers: a magic number, the count of blocks, the truncation
//! length, and the number of each block within the segment. If there are any blocks, the header is
//! padded to a multiple of the block size, and their pages follow.

use std::io;

use pagefile::span::Fault;
use pagefile::{BlockNumber, FileSpan, Layout, ProblemKind};

const MAGIC: u32 = 0xD3AE_1F0D;
const FIXED_BYTES: u64 = 12;

/// An `INCREMENTAL.` file whose header has been checked.
#[derive(Debug)]
pub(crate) struct Incremental {
    /// The blocks that the file holds, in ascending order.
    pub blocks: Vec<BlockNumber>,
    /// A block below this length that the file does not hold comes from the prior backup.
    pub truncation_length: BlockNumber,
    /// The pages of `blocks`, one after another.
    pub pages: FileSpan,
}

impl Incremental {
    pub fn read(file: &FileSpan, layout: Layout) -> io::Result<Self> {
        let invalid =
            |why: &str| Fault::error(ProblemKind::Archive, format!("the incremental file {why}"));
        let (block_size, max_blocks) = (layout.block_size() as u64, layout.segment_blocks());
        let [magic, count, truncation_length] = numbers(&file.read(0..FIXED_BYTES)?)[..] else {
            return Err(invalid("is too short for its header"));
        };
        if magic != MAGIC {
            return Err(invalid("has a wrong magic number"));
        } else if count > max_blocks || truncation_length > max_blocks {
            return Err(invalid("has more blocks than a segment can have"));
        }
        let list_end = FIXED_BYTES + 4 * u64::from(count);
        let start = if count == 0 { list_end } else { list_end.next_multiple_of(block_size) };
        let (size, expected) = (file.size(), start + u64::from(count) * block_size);
        if size != expected {
            let why =
                format!("the incremental file has {size} bytes, but its header says {expected}");
            return Err(Fault::error(ProblemKind::FileLength, why));
        }
        let blocks =
            if count == 0 { Vec::new() } else { numbers(&file.read(FIXED_BYTES..list_end)?) };
        // `GetFileBackupMethod` sorts the block numbers.
        if !blocks.is_sorted_by(|a, b| a < b)
            || blocks.last().is_some_and(|&last| last >= max_blocks)
        {
            return Err(invalid("has an impossible list of blocks"));
        }
        Ok(Self { blocks, truncation_length, pages: file.slice(start..size) })
    }

    /// Returns the length of the whole file in blocks, as `find_reconstructed_block_length` does.
    pub fn length(&self) -> BlockNumber {
        self.blocks.last().map_or(0, |last| last + 1).max(self.truncation_length)
    }
}

fn numbers(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
}
