//! Finds the blocks and the rows that a GIN, GiST, SP-GiST or BRIN page points to.
//!
//! `VACUUM` never truncates these indexes, so even an outdated link must point to a block within
//! the file.

use btree_stats::{AccessMethod, IndexPageError};
use pagefile::format::brin::{self, BrinMetaData, BrinOpaque};
use pagefile::format::gin;
use pagefile::format::gist::{F_DELETED, F_LEAF, GistOpaque};
use pagefile::format::index_page::NO_BLOCK;
use pagefile::format::index_tuple::{IndexTuple, TID_SIZE};
use pagefile::format::spgist::{self, SPGIST_LEAF, SPGIST_META, SpgistOpaque};
use pagefile::{BlockNumber, Page};

/// Calls `visit` with each block that a page links to. The page must not be all zeros.
pub(super) fn for_each_link(
    method: AccessMethod,
    block: BlockNumber,
    page: Page<'_>,
    block_count: BlockNumber,
    mut visit: impl FnMut(BlockNumber),
) -> Result<(), IndexPageError> {
    let visit = &mut |link| {
        if link != NO_BLOCK {
            visit(link);
        }
    };
    match method {
        AccessMethod::Gin => gin::for_each_link(block, page, visit),
        AccessMethod::Gist => gist_links(page, visit),
        AccessMethod::Spgist => spgist_links(block, page, visit),
        AccessMethod::Brin => brin_links(block, page, block_count, visit),
        _ => Ok(()),
    }
}

/// Calls `visit` with the item number and the row's TID of each live entry in a GiST or SP-GiST
/// leaf.
pub(super) fn for_each_row<'a>(
    method: AccessMethod,
    page: Page<'a>,
    mut visit: impl FnMut(u16, &'a [u8; TID_SIZE]),
) -> Result<(), IndexPageError> {
    let is_gist = method == AccessMethod::Gist;
    let is_leaf = match is_gist {
        true => GistOpaque::of(page)?.flags.get() & (F_LEAF | F_DELETED) == F_LEAF,
        false => SpgistOpaque::of(page)?.flags.get() & SPGIST_LEAF != 0,
    };
    for (pointer, number) in page.line_pointers().zip(1..).take_while(|_| is_leaf) {
        let item = page.item_at(pointer).ok_or(IndexPageError::Tuple(number))?;
        let tid = if is_gist { item.first_chunk() } else { spgist::heap_tid(item) };
        let tid = tid.ok_or(IndexPageError::Tuple(number))?;
        if !pointer.is_dead() && (is_gist || spgist::is_live(item)) {
            visit(number, tid);
        }
    }
    Ok(())
}

fn gist_links(page: Page<'_>, visit: &mut impl FnMut(BlockNumber)) -> Result<(), IndexPageError> {
    let opaque = GistOpaque::of(page)?;
    if opaque.flags.get() & F_DELETED == 0 {
        visit(opaque.rightlink.get());
    }
    if opaque.flags.get() & (F_DELETED | F_LEAF) == 0 {
        for number in 1..=page.line_pointers().len() as u16 {
            visit(IndexTuple::at(page, number)?.tid().block);
        }
    }
    Ok(())
}

fn spgist_links(
    block: BlockNumber,
    page: Page<'_>,
    visit: &mut impl FnMut(BlockNumber),
) -> Result<(), IndexPageError> {
    let flags = SpgistOpaque::of(page)?.flags.get();
    if block == 0 {
        return spgist::check_metapage(page).map(|()| spgist::ROOTS.into_iter().for_each(visit));
    } else if flags & SPGIST_META != 0 {
        return Err(IndexPageError::Flags(flags));
    }
    let is_inner = flags & SPGIST_LEAF == 0;
    for (pointer, number) in page.line_pointers().zip(1..).take_while(|_| is_inner) {
        let tuple = page.item_at(pointer);
        let links = tuple.and_then(|it| spgist::for_each_child(it, |child| visit(child.block)));
        links.ok_or(IndexPageError::Tuple(number))?;
    }
    Ok(())
}

fn brin_links(
    block: BlockNumber,
    page: Page<'_>,
    block_count: BlockNumber,
    visit: &mut impl FnMut(BlockNumber),
) -> Result<(), IndexPageError> {
    match BrinOpaque::of(page)?.page_type.get() {
        _ if block == 0 => {
            let last = BrinMetaData::of(page)?.last_revmap_page.get();
            (1..last.min(block_count)).chain([last]).for_each(visit);
        }
        kind @ brin::BRIN_PAGETYPE_META => return Err(IndexPageError::Flags(kind)),
        brin::BRIN_PAGETYPE_REVMAP => brin::summaries(page).for_each(|tid| visit(tid.block)),
        _ => {}
    }
    Ok(())
}
