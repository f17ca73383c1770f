//! Applies the records of a table to its visibility map, as `visibilitymap.c` does.
//!
//! A record that sets bits names the map's page. One that clears bits does so only in recent minor
//! releases, such as 18.6. In others it has only a flag, and the page follows from the number of the
//! table's block. Such an *implied* change has no image, and leaves the page's LSN as it is.

use pagefile::format::visibility_map::BitPlace;
use pagefile::{BlockNumber, ForkKind, PAGE_HEADER_SIZE};

use super::heap;
use super::page::PageMut;
use crate::fields::{Result, TOO_SHORT};
use crate::format::Rules;
use crate::record::{BlockChange, BlockRef, IMPLIED_BLOCK_ID, Record};

/// What a record does to the two bits of one of the table's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BitChange {
    Set(u8),
    Clear(u8),
}

/// Adds the pages of the visibility map that the record changes without naming them.
#[inline]
pub(crate) fn add_implied_blocks(
    record: &Record<'_>,
    main: &[u8],
    page_size: usize,
    blocks: &mut Vec<BlockRef>,
) {
    let has_two_pages = blocks.get(1).is_some_and(|it| it.id == 1);
    let cleared = heap::cleared_bits(record.rmgr, record.info, main, has_two_pages);
    for (id, _) in cleared.into_iter().enumerate().filter(|&(_, bits)| bits != 0) {
        let Some(&BlockRef { locator, block, .. }) = blocks.get(id) else { continue };
        let (fork, block) = (ForkKind::VisibilityMap, BitPlace::of(block, page_size).block);
        if !blocks.iter().any(|it| (it.fork, it.block) == (fork, block)) {
            blocks.push(BlockRef::implied(locator, fork, block));
        }
    }
}

impl BlockChange<'_> {
    /// Like [`Self::apply`], for a page of the visibility map. That may be all zeros.
    pub fn apply_to_map(&self, bytes: &mut [u8], rules: Rules) -> Result<()> {
        let page = &mut PageMut::new(bytes, rules)?;
        for (id, change) in heap::bit_changes(self)?.into_iter().enumerate() {
            let place = self.other_block(id).map(|block| BitPlace::of(block, page.size()));
            let Some(place) = place.filter(|it| it.block == self.block) else { continue };
            if matches!(change, BitChange::Set(_)) && page.header().is_new() {
                page.init(&[]);
            }
            let byte = page.contents().get_mut(place.byte).ok_or(TOO_SHORT)?;
            let old = *byte;
            *byte = match change {
                BitChange::Set(bits) => old | bits << place.shift,
                BitChange::Clear(bits) => old & !(bits << place.shift),
            };
            if *byte != old && self.id != IMPLIED_BLOCK_ID {
                page.header().set_lsn(self.lsn);
            }
        }
        Ok(())
    }
}

/// Clears the bits from the table's new end on. Follows `visibilitymap_prepare_truncate`.
pub(crate) fn truncate_map(page: &mut [u8], table_blocks: BlockNumber) {
    let BitPlace { byte, shift, .. } = BitPlace::of(table_blocks, page.len());
    page[PAGE_HEADER_SIZE + byte] &= (1 << shift) - 1;
    page[PAGE_HEADER_SIZE + byte + 1..].fill(0);
}
