//! The visibility map, as `visibilitymap.c` writes it.

use crate::{BlockNumber, Page};

/// The map has two bits for each page of the table. The lower one is `VISIBILITYMAP_ALL_VISIBLE`.
const BLOCKS_PER_WORD: u64 = 32;
const ALL_VISIBLE_BITS: u64 = 0x5555_5555_5555_5555;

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
    let (words, _) = page.contents().as_chunks();
    let first = u64::from(block) * words.len() as u64 * BLOCKS_PER_WORD;
    let words = words.iter().map(|&word| u64::from_le_bytes(word) & ALL_VISIBLE_BITS);
    words.enumerate().filter(|&(_, word)| word != 0).flat_map(move |(index, word)| {
        let set = (0..BLOCKS_PER_WORD).filter(move |bit| word >> (2 * bit) & 1 == 1);
        set.map(move |bit| first + index as u64 * BLOCKS_PER_WORD + bit)
    })
}
