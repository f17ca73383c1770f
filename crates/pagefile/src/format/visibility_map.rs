//! The visibility map, as `visibilitymap.c` writes it.

use crate::{BlockNumber, PAGE_HEADER_SIZE, Page};

/// The lower of the two bits that the map has for each page of the table.
pub const VISIBILITYMAP_ALL_VISIBLE: u8 = 0x01;
/// The higher of the two bits.
pub const VISIBILITYMAP_ALL_FROZEN: u8 = 0x02;
/// Both bits.
pub const VISIBILITYMAP_VALID_BITS: u8 = 0x03;

/// The number of the table's blocks that each of the [`words`] covers.
pub const BLOCKS_PER_WORD: u64 = 32;

const BLOCKS_PER_BYTE: usize = 4;
const ALL_VISIBLE_BITS: u64 = 0x5555_5555_5555_5555;

/// Where the map keeps the bits of one of the table's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BitPlace {
    /// The block of the map.
    pub block: BlockNumber,
    /// The byte within that page's contents, which follow its header.
    pub byte: usize,
    /// The position of the lower bit within that byte.
    pub shift: u32,
}

impl BitPlace {
    /// Returns the place for this block of a table whose pages have `page_size` bytes.
    #[inline]
    pub fn of(table_block: BlockNumber, page_size: usize) -> Self {
        let per_page = ((page_size - PAGE_HEADER_SIZE) * BLOCKS_PER_BYTE) as BlockNumber;
        let within = (table_block % per_page) as usize;
        let shift = 2 * (within % BLOCKS_PER_BYTE) as u32;
        Self { block: table_block / per_page, byte: within / BLOCKS_PER_BYTE, shift }
    }
}

/// Returns the 64-bit words of one page of the map, each with its position in the whole map.
pub fn words(block: BlockNumber, page: Page<'_>) -> impl DoubleEndedIterator<Item = (u64, u64)> {
    let (words, _) = page.contents().as_chunks();
    let first = u64::from(block) * words.len() as u64;
    words.iter().enumerate().map(move |(at, &word)| (first + at as u64, u64::from_le_bytes(word)))
}

/// Returns the table's blocks that one page of its visibility map marks as all-visible, in
/// ascending order. `block` is the position of `page` in the map.
///
/// These blocks must exist and must not be all zeros. The server never sets the bit of an all-zero
/// page, and `visibilitymap_prepare_truncate` clears the bits of the pages that a truncation
/// removes.
pub fn all_visible_blocks(
    block: BlockNumber,
    page: Page<'_>,
) -> impl DoubleEndedIterator<Item = u64> {
    words(block, page).filter(|&(_, word)| word & ALL_VISIBLE_BITS != 0).flat_map(
        |(index, word)| {
            let set = (0..BLOCKS_PER_WORD).filter(move |bit| word >> (2 * bit) & 1 == 1);
            set.map(move |bit| index * BLOCKS_PER_WORD + bit)
        },
    )
}
