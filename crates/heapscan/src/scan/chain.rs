//! From an index's TID to the version of its row that a query would see.
//!
//! An update that changes no indexed column and stays on its page makes no index entry. The new
//! version is *heap-only*, and is reached from the entry's line pointer along a HOT chain. Pruning
//! turns the head of the chain into a redirect, or marks it dead.

use pagefile::{Fork, ItemState, Page, ReadError, Tid};

use crate::{HeapPage, HeapPageError, HeapTuple, Visibility};

const HOT_UPDATED: u16 = 0x4000;
const HEAP_ONLY: u16 = 0x8000;

fn is_heap_only(tuple: HeapTuple<'_>) -> bool {
    tuple.infomask2() & HEAP_ONLY != 0
}

/// The line pointer of the visible tuple in the chain that begins at `tid`, which lies on `page`.
#[inline]
pub(super) fn visible_version(
    fork: &Fork,
    page: Page<'_>,
    tid: Tid,
    visibility: &mut Visibility,
) -> Result<Option<u16>, ReadError> {
    let fault = |why: HeapPageError| fork.page_fault(tid.block, why);
    // VACUUM removes index entries before it frees their line pointers, so none is left dangling.
    let dangling =
        |what| fork.link_fault(tid.block, format_args!("the index leads to {tid}, {what}"));
    let heap = HeapPage::parse(page).map_err(fault)?;
    let Some(head) = page.line_pointer(tid.offset) else {
        return Err(dangling("past the page's last line pointer"));
    };
    let mut offset = match head.state() {
        ItemState::Normal => tid.offset,
        ItemState::Redirect => head.offset() as u16,
        ItemState::Dead => return Ok(None),
        ItemState::Unused => return Err(dangling("which is unused")),
    };
    let mut tuple = match (head.state(), heap.tuple(offset).map_err(fault)?) {
        (ItemState::Normal, Some(tuple)) if !is_heap_only(tuple) => tuple,
        (ItemState::Normal, _) => return Err(dangling("which is a heap-only tuple")),
        (_, Some(tuple)) if is_heap_only(tuple) => tuple,
        _ => return Err(fault(HeapPageError::Redirect(tid.offset))),
    };
    for _ in 0..page.line_pointers().len() {
        let unknown = |why| fault(HeapPageError::Status(offset, why));
        if visibility.is_visible(tuple).map_err(unknown)? {
            return Ok(Some(offset));
        } else if tuple.infomask2() & HOT_UPDATED == 0 {
            return Ok(None);
        }
        let (updater, next) = (visibility.updater(tuple).map_err(unknown)?, tuple.ctid());
        if updater.is_some() && next.block != tid.block {
            return Err(fault(HeapPageError::Chain(tid.offset, "leaves the page")));
        }
        // A version that was rolled back may have been pruned, and its place used again.
        match heap.tuple(next.offset).map_err(fault)? {
            Some(newer) if Some(newer.xmin()) == updater => (offset, tuple) = (next.offset, newer),
            _ => return Ok(None),
        }
    }
    Err(fault(HeapPageError::Chain(tid.offset, "loops")))
}
