//! Decodes GIN, GiST, SP-GiST and BRIN pages as far as the checks need: the kind of a page, the
//! blocks that it links to, and the rows that it points to.
//!
//! The layouts are those of `ginblock.h`, `gist.h`, `spgist_private.h` and `brin_page.h`. `VACUUM`
//! never truncates these indexes, so even an outdated link must point to a block within the file.

use pagefile::{BlockNumber, Page, Tid};

use crate::gin::{
    GIN_DATA, GIN_DELETED, GIN_LEAF, GIN_LIST, GIN_META, GIN_TREE_POSTING, POSTING_ITEM_SIZE,
    RIGHT_BOUND_SIZE,
};
use crate::identify::{BRIN_METAPAGE, GIST_PAGE_ID, SPGIST_PAGE_ID};
use crate::nbtree::tuple::TID_SIZE;
use crate::tuple::{IndexTuple, SIZE_MASK};
use crate::{AccessMethod, IndexPageError, NO_BLOCK};

const GIN_KNOWN_FLAGS: u16 = 0xFF;
const GIN_ROOT: BlockNumber = 1;

const GIST_LEAF: u16 = 0x01;
const GIST_DELETED: u16 = 0x02;

const SPGIST_META: u16 = 0x01;
const SPGIST_LEAF: u16 = 0x04;
const SPGIST_MAGIC: u32 = 0xBA0B_ABEE;
/// The offset of `heapPtr` in `SpGistLeafTupleData`.
const SPGIST_HEAP_TID_OFFSET: usize = 6;
/// `SPGIST_ROOT_BLKNO` and `SPGIST_NULL_BLKNO`.
const SPGIST_ROOTS: [BlockNumber; 2] = [1, 2];

const BRIN_RANGE_MAP: u16 = 0xF092;
const BRIN_REGULAR: u16 = 0xF093;
const BRIN_MAGIC: u32 = 0xA810_9CFA;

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
        AccessMethod::Gin => gin_links(block, page, visit),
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
    let (is_leaf, tid_at) = match method {
        AccessMethod::Gist => (gist_special(page)?.1 & (GIST_LEAF | GIST_DELETED) == GIST_LEAF, 0),
        _ => (spgist_flags(page)? & SPGIST_LEAF != 0, SPGIST_HEAP_TID_OFFSET),
    };
    for (pointer, number) in page.line_pointers().zip(1..).take_while(|_| is_leaf) {
        let item = page.item_at(pointer);
        let tid = item.and_then(|item| item.get(tid_at..)?.first_chunk());
        let (item, tid) = item.zip(tid).ok_or(IndexPageError::Tuple(number))?;
        if !pointer.is_dead() && (method == AccessMethod::Gist || spgist_is_live(item)) {
            visit(number, tid);
        }
    }
    Ok(())
}

/// Reads a little-endian field, which must lie within `bytes`.
fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from(u16_at(bytes, at)) | u32::from(u16_at(bytes, at + 2)) << 16
}

fn item_numbers(page: Page<'_>) -> impl Iterator<Item = u16> + use<> {
    1..=page.line_pointers().len() as u16
}

/// Returns the special space, if it has `SIZE` bytes and `has_mark` accepts its last two.
fn special<const SIZE: usize>(
    page: Page<'_>,
    method: AccessMethod,
    has_mark: impl Fn(u16) -> bool,
) -> Result<&[u8; SIZE], IndexPageError> {
    let special = <&[u8; SIZE]>::try_from(page.special()).ok();
    special.filter(|it| has_mark(u16_at(*it, SIZE - 2))).ok_or(IndexPageError::Foreign(method))
}

/// Returns the first `SIZE` bytes of the metapage's data, or `None` for any other page. Block 0,
/// and no other block, must be marked as the metapage.
fn metadata<const SIZE: usize>(
    block: BlockNumber,
    page: Page<'_>,
    flags: u16,
    is_marked: bool,
) -> Result<Option<&[u8; SIZE]>, IndexPageError> {
    match (block, is_marked, page.contents().first_chunk()) {
        (0, true, Some(data)) => Ok(Some(data)),
        (0, ..) => Err(IndexPageError::NoMetapage),
        (_, true, _) => Err(IndexPageError::Flags(flags)),
        _ => Ok(None),
    }
}

fn check_magic(metadata: &[u8], expected: u32) -> Result<(), IndexPageError> {
    let magic = u32_at(metadata, 0);
    if magic == expected { Ok(()) } else { Err(IndexPageError::Magic(magic)) }
}

fn gin_links(
    block: BlockNumber,
    page: Page<'_>,
    visit: &mut impl FnMut(BlockNumber),
) -> Result<(), IndexPageError> {
    let special = special::<8>(page, AccessMethod::Gin, |flags| flags <= GIN_KNOWN_FLAGS)?;
    let (right, item_count, flags) = (u32_at(special, 0), u16_at(special, 4), u16_at(special, 6));
    if let Some(meta) = metadata::<8>(block, page, flags, flags & GIN_META != 0)? {
        let (pending_head, pending_tail) = (u32_at(meta, 0), u32_at(meta, 4));
        [GIN_ROOT, pending_head, pending_tail].into_iter().for_each(visit);
        return Ok(());
    } else if flags & GIN_DELETED != 0 {
        return Ok(());
    }
    visit(right);
    if flags & (GIN_DATA | GIN_LEAF) == GIN_DATA {
        let items = page.contents().get(RIGHT_BOUND_SIZE..).unwrap_or_default();
        let items = items.as_chunks::<POSTING_ITEM_SIZE>().0.get(..item_count.into());
        for item in items.ok_or(IndexPageError::Tuple(item_count))? {
            // A `BlockIdData` stores its high half first.
            visit(u32_at(item, 0).rotate_left(16));
        }
    } else if flags & (GIN_DATA | GIN_LIST) == 0 {
        for number in item_numbers(page) {
            let tid = IndexTuple::at(page, number)?.tid();
            if flags & GIN_LEAF == 0 || tid.offset == GIN_TREE_POSTING {
                visit(tid.block);
            }
        }
    }
    Ok(())
}

/// Returns the right link and the flags from `GISTPageOpaqueData`.
fn gist_special(page: Page<'_>) -> Result<(BlockNumber, u16), IndexPageError> {
    let special = special::<16>(page, AccessMethod::Gist, |mark| mark == GIST_PAGE_ID)?;
    Ok((u32_at(special, 8), u16_at(special, 12)))
}

fn gist_links(page: Page<'_>, visit: &mut impl FnMut(BlockNumber)) -> Result<(), IndexPageError> {
    let (right, flags) = gist_special(page)?;
    if flags & GIST_DELETED == 0 {
        visit(right);
    }
    if flags & (GIST_DELETED | GIST_LEAF) == 0 {
        for number in item_numbers(page) {
            visit(IndexTuple::at(page, number)?.tid().block);
        }
    }
    Ok(())
}

fn spgist_flags(page: Page<'_>) -> Result<u16, IndexPageError> {
    Ok(u16_at(special::<8>(page, AccessMethod::Spgist, |mark| mark == SPGIST_PAGE_ID)?, 0))
}

/// Whether a tuple's state is `SPGIST_LIVE`. The other states are redirect, dead and placeholder.
fn spgist_is_live(tuple: &[u8]) -> bool {
    tuple.first().is_some_and(|state| state & 3 == 0)
}

fn spgist_links(
    block: BlockNumber,
    page: Page<'_>,
    visit: &mut impl FnMut(BlockNumber),
) -> Result<(), IndexPageError> {
    let flags = spgist_flags(page)?;
    if let Some(meta) = metadata::<4>(block, page, flags, flags & SPGIST_META != 0)? {
        SPGIST_ROOTS.into_iter().for_each(visit);
        return check_magic(meta, SPGIST_MAGIC);
    }
    for (pointer, number) in page.line_pointers().zip(1..).take_while(|_| flags & SPGIST_LEAF == 0)
    {
        let links = page.item_at(pointer).and_then(|tuple| spgist_node_links(tuple, visit));
        links.ok_or(IndexPageError::Tuple(number))?;
    }
    Ok(())
}

/// Visits the children of an inner tuple, which consists of a header, a prefix, and an index tuple
/// for each node. Returns `None` if the tuple is malformed.
fn spgist_node_links(tuple: &[u8], visit: &mut impl FnMut(BlockNumber)) -> Option<()> {
    let (header, rest) = tuple.split_first_chunk::<8>()?;
    if !spgist_is_live(tuple) {
        return Some(());
    }
    let (node_count, prefix_size) = (u16_at(header, 0) >> 3, u16_at(header, 2));
    let mut nodes = rest.get(prefix_size.into()..)?;
    for _ in 0..node_count {
        // `IndexTuple` cannot parse a node: `spgFormNodeTuple` marks a node without a label as
        // NULL, but gives it no NULL bitmap.
        let &[tid @ .., low, high] = nodes.first_chunk::<8>()?;
        let child = Tid::from_bytes(tid);
        if child.offset != 0 {
            visit(child.block);
        }
        nodes = nodes.get(usize::from(u16::from_le_bytes([low, high]) & SIZE_MASK)..)?;
    }
    Some(())
}

fn brin_links(
    block: BlockNumber,
    page: Page<'_>,
    block_count: BlockNumber,
    visit: &mut impl FnMut(BlockNumber),
) -> Result<(), IndexPageError> {
    let is_known = |kind| (BRIN_METAPAGE..=BRIN_REGULAR).contains(&kind);
    let kind = u16_at(special::<8>(page, AccessMethod::Brin, is_known)?, 6);
    if let Some(meta) = metadata::<16>(block, page, kind, kind == BRIN_METAPAGE)? {
        // The range map occupies the blocks from 1 to `lastRevmapPage`.
        let last = u32_at(meta, 12);
        (1..last.min(block_count)).chain([last]).for_each(visit);
        return check_magic(meta, BRIN_MAGIC);
    } else if kind == BRIN_RANGE_MAP {
        let summaries = page.contents().as_chunks().0.iter().copied().map(Tid::from_bytes);
        summaries.filter(|tid| tid.offset != 0).for_each(|tid| visit(tid.block));
    }
    Ok(())
}
