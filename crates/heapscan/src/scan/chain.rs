//! From an index's TID to the version of its row that a query would see.
//!
//! An update that changes no indexed column and stays on its page makes no index entry. The new
//! version is *heap-only*, and is reached from the entry's line pointer along a HOT chain. Pruning
//! turns the head of the chain into a redirect, or marks it dead.

use std::fmt::Display;

use pagefile::{BlockNumber, Fork, ItemState, Page, ProblemKind, ReadError, Tid};

use crate::{HeapPage, HeapPageError, StatusError, UnknownRows, Verdict, Visibility};

/// The line pointer of the visible tuple in the chain that begins at `tid`, which lies on `page`.
/// The chain is one row, so it adds at most one to `unknown`.
#[inline]
pub(super) fn visible_version(
    fork: &Fork,
    page: Page<'_>,
    tid: Tid,
    visibility: &mut Visibility,
    unknown: &mut UnknownRows,
) -> Result<Option<u16>, ReadError> {
    let fault =
        |why: HeapPageError| ReadError::Damaged(fork.problem(tid.block, &why).of_kind(why.kind()));
    // VACUUM removes index entries before it frees their line pointers, so none is left dangling.
    let dangling =
        |what| entry_fault(fork, tid.block, format_args!("the index leads to {tid}, {what}"));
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
        (ItemState::Normal, Some(tuple)) if !tuple.is_heap_only() => tuple,
        (ItemState::Normal, _) => return Err(dangling("which is a heap-only tuple")),
        (_, Some(tuple)) if tuple.is_heap_only() => tuple,
        _ => return Err(fault(HeapPageError::Redirect(tid.offset))),
    };
    let mut may_be_row = false;
    for _ in 0..page.line_pointers().len() {
        let unreadable = |why: StatusError| fault(why.at(offset));
        let verdict = visibility.verdict(tuple).map_err(unreadable)?;
        may_be_row |= verdict == Verdict::InsertionUnknown;
        if verdict.is_visible() {
            unknown.count(verdict);
            return Ok(Some(offset));
        } else if !tuple.is_hot_updated() {
            unknown.counted_dead += u64::from(may_be_row);
            return Ok(None);
        }
        let (updater, next) = (visibility.updater(tuple).map_err(unreadable)?, tuple.ctid());
        if updater.is_some() && next.block != tid.block {
            return Err(fault(HeapPageError::ChainLeavesPage(tid.offset)));
        }
        // A version that was rolled back may have been pruned, and its place used again.
        match heap.tuple(next.offset).map_err(fault)? {
            Some(newer) if Some(newer.xmin()) == updater => (offset, tuple) = (next.offset, newer),
            _ => {
                unknown.counted_dead += u64::from(may_be_row);
                return Ok(None);
            }
        }
    }
    Err(fault(HeapPageError::ChainLoops(tid.offset)))
}

/// Refuses a TID whose block the table does not have.
pub(super) fn check_block(fork: &Fork, tid: Tid) -> Result<(), ReadError> {
    let blocks = fork.block_count();
    if tid.block < blocks {
        return Ok(());
    }
    let why = format_args!("the index leads to {tid}, past the end: the table has {blocks} blocks");
    Err(entry_fault(fork, tid.block, why))
}

/// The index disagrees with the table. That is no proof of damage if they were copied at different times.
#[cold]
fn entry_fault(fork: &Fork, block: BlockNumber, why: impl Display) -> ReadError {
    let problem = fork.problem(block, why).of_kind(ProblemKind::IndexEntries);
    if fork.may_have_changed() { ReadError::Doubtful(problem) } else { ReadError::Damaged(problem) }
}
