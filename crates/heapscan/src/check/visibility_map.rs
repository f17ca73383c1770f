//! The visibility map, as evidence of the pages that a table must have.

use pagefile::{BlockNumber, Page};

/// Each of a table's pages has two bits, of which the lower says that it is all-visible.
const BLOCKS_PER_WORD: u64 = 32;
const ALL_VISIBLE_BITS: u64 = 0x5555_5555_5555_5555;

/// The table's blocks that block `block` of its visibility map marks as all-visible, in order.
///
/// The server never sets the bit of a page that is all zeros, and `visibilitymap_prepare_truncate`
/// clears the bits of the pages that it cuts off.
pub fn all_visible_blocks(
    block: BlockNumber,
    page: Page<'_>,
) -> impl DoubleEndedIterator<Item = u64> {
    let (words, _) = page.contents().as_chunks();
    let first = u64::from(block) * words.len() as u64 * BLOCKS_PER_WORD;
    let words = words.iter().map(|&word| u64::from_le_bytes(word) & ALL_VISIBLE_BITS);
    words.enumerate().filter(|&(_, word)| word != 0).flat_map(move |(index, word)| {
        let set = (0..BLOCKS_PER_WORD).filter(move |bit| word >> (2 * bit) & 1 == 1);
        set.map(move |bit| first + index as u64 * BLOCKS_PER_WORD + bit)
    })
}
