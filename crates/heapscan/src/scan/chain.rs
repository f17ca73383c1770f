//! Finds the visible version of the row that an index entry points to.
//!
//! If an update changes no indexed column and the new version fits on the same page, the server
//! adds no index entry. The new version is a *heap-only tuple* (HOT), and a scan reaches it by
//! following a chain from the entry's line pointer. Pruning later turns that line pointer into a
//! redirect, or marks it dead.

use std::fmt::Display;

use pagefile::{BlockNumber, Fork, ItemState, Page, ProblemKind, ReadError, Tid};

use super::page_problem;
use crate::{HeapPage, HeapPageError, StatusError, UnknownRows, Verdict, Visibility};

/// Returns the line pointer of the visible tuple in the HOT chain that begins at `tid`, which is on
/// `page`. Follows `heap_hot_search_buffer`.
///
/// A chain is a single row, so it adds at most one to `unknown`.
#[inline]
pub(super) fn visible_version(
    fork: &Fork,
    page: Page<'_>,
    tid: Tid,
    visibility: &mut Visibility,
    unknown: &mut UnknownRows,
) -> Result<Option<u16>, ReadError> {
    let damaged = |why: HeapPageError| ReadError::Damaged(page_problem(fork, tid.block, &why));
    // VACUUM removes index entries before it frees their line pointers, so an entry never points to
    // a line pointer that is missing or unused.
    let dangling =
        |what| entry_error(fork, tid.block, format_args!("an index entry points to {tid}, {what}"));
    let heap = HeapPage::parse(page).map_err(damaged)?;
    let Some(head) = page.line_pointer(tid.offset) else {
        return Err(dangling("which is past the page's last line pointer"));
    };
    let mut offset = match head.state() {
        ItemState::Normal => tid.offset,
        ItemState::Redirect => head.offset() as u16,
        ItemState::Dead => return Ok(None),
        ItemState::Unused => return Err(dangling("which is an unused line pointer")),
    };
    let mut tuple = match (head.state(), heap.tuple(offset).map_err(damaged)?) {
        (ItemState::Normal, Some(tuple)) if !tuple.is_heap_only() => tuple,
        (ItemState::Normal, _) => {
            return Err(dangling("which is a heap-only tuple and not the root of a HOT chain"));
        }
        (_, Some(tuple)) if tuple.is_heap_only() => tuple,
        _ => return Err(damaged(HeapPageError::Redirect(tid.offset))),
    };
    let mut may_be_visible = false;
    for _ in 0..page.line_pointers().len() {
        let unreadable = |why: StatusError| damaged(why.at(offset));
        let verdict = visibility.verdict(tuple).map_err(unreadable)?;
        may_be_visible |= verdict == Verdict::InsertionUnknown;
        if verdict.is_visible() {
            unknown.count(verdict);
            return Ok(Some(offset));
        } else if !tuple.is_hot_updated() {
            unknown.counted_dead += u64::from(may_be_visible);
            return Ok(None);
        }
        let (updater, next) = (visibility.updater(tuple).map_err(unreadable)?, tuple.ctid());
        if updater.is_some() && next.block != tid.block {
            return Err(damaged(HeapPageError::ChainLeavesPage(tid.offset)));
        }
        // If the update was rolled back, the new version may have been pruned and its line pointer
        // reused. As on the server, the chain ends where xmin does not match.
        match heap.tuple(next.offset).map_err(damaged)? {
            Some(newer) if Some(newer.xmin()) == updater => (offset, tuple) = (next.offset, newer),
            _ => {
                unknown.counted_dead += u64::from(may_be_visible);
                return Ok(None);
            }
        }
    }
    Err(damaged(HeapPageError::ChainLoops(tid.offset)))
}

/// Returns an error if the block of `tid` is past the end of the table.
pub(super) fn check_block(fork: &Fork, tid: Tid) -> Result<(), ReadError> {
    let blocks = fork.block_count();
    if tid.block < blocks {
        return Ok(());
    }
    let why = format_args!(
        "an index entry points to {tid}, past the end of the table, which has {blocks} blocks"
    );
    Err(entry_error(fork, tid.block, why))
}

/// Builds the error for an index entry that disagrees with the table. This does not prove damage if
/// a running server may have changed the two files while they were copied.
#[cold]
fn entry_error(fork: &Fork, block: BlockNumber, why: impl Display) -> ReadError {
    let problem = fork.problem(block, why).with_kind(ProblemKind::IndexEntries);
    if fork.may_have_changed() { ReadError::Doubtful(problem) } else { ReadError::Damaged(problem) }
}
