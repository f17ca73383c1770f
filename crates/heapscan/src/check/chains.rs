//! Finding the live row of each HOT chain on a page. The walk follows `heap_get_root_tuples`, and
//! rejects the chains that amcheck's `verify_heapam` rejects.

use std::mem;

use pagefile::{BlockNumber, ItemState, Page};

use super::{RowError, RowState};
use crate::{HeapPage, HeapPageError, HeapTuple, Verdict, Visibility};

const XMIN_HINTS: u16 = 0x0300;
const XMIN_INVALID: u16 = 0x0200;

/// What a page holds. It is kept from page to page for its allocations.
#[derive(Clone, Debug, Default)]
pub(super) struct Chains {
    /// For each line pointer.
    pub states: Vec<RowState>,
    /// The root of each chain that has a live row, and that row's line pointer.
    pub live: Vec<(u16, u16)>,
    /// For each line pointer, whether a chain has led to it.
    is_reached: Vec<bool>,
    /// Whether a row counts as live if the copy does not know that its insertion committed.
    pub keeps_unknown_rows: bool,
}

impl Chains {
    #[inline]
    pub fn find(
        &mut self,
        block: BlockNumber,
        page: Page<'_>,
        visibility: &mut Visibility,
    ) -> Result<(), RowError> {
        let heap = HeapPage::parse(page)?;
        self.states.clear();
        self.live.clear();
        self.is_reached.clear();
        self.is_reached.resize(page.line_pointers().len(), false);
        let mut has_heap_only = false;
        for (pointer, root) in page.line_pointers().zip(1..) {
            let first = match pointer.state() {
                ItemState::Normal => match heap.tuple_at(root, pointer)? {
                    tuple if tuple.is_heap_only() => {
                        has_heap_only = true;
                        None
                    }
                    tuple => Some((root, tuple)),
                },
                ItemState::Redirect => {
                    let target = pointer.offset() as u16;
                    let tuple = heap.tuple(target)?.filter(HeapTuple::is_heap_only);
                    let tuple = tuple.ok_or(HeapPageError::Redirect(root))?;
                    self.reach(target)?;
                    Some((target, tuple))
                }
                ItemState::Dead | ItemState::Unused => None,
            };
            let state = match first {
                Some(first) => self.walk(block, heap, root, first, visibility)?,
                None if pointer.is_dead() => RowState::Dead,
                None => RowState::Absent,
            };
            self.states.push(state);
        }
        if has_heap_only { self.check_unreached(heap, visibility) } else { Ok(()) }
    }

    #[inline]
    fn walk<'a>(
        &mut self,
        block: BlockNumber,
        heap: HeapPage<'a>,
        root: u16,
        (mut number, mut tuple): (u16, HeapTuple<'a>),
        visibility: &mut Visibility,
    ) -> Result<RowState, RowError> {
        // A prepared update leaves two live versions. They have the same keys, so either will do.
        let mut live = None;
        loop {
            let verdict = visibility.verdict(tuple).map_err(|it| it.at(number))?;
            if verdict.is_live() || self.keeps_unknown_rows && verdict == Verdict::InsertionUnknown
            {
                live = Some(number);
            }
            if !tuple.is_hot_updated() || tuple.infomask() & XMIN_HINTS == XMIN_INVALID {
                break;
            }
            let updater = visibility.updater(tuple).map_err(|it| it.at(number))?;
            let (Some(updater), next) = (updater, tuple.ctid()) else { break };
            if next.block != block {
                return Err(HeapPageError::ChainLeavesPage(root).into());
            }
            // A version that was rolled back may have been pruned, and its place used again.
            let newer = heap.tuple(next.offset)?.filter(|it| it.xmin() == updater);
            let Some(newer) = newer.filter(|_| next.offset != number) else { break };
            if !newer.is_heap_only() {
                let why = format!("was HOT-updated, but tuple {} is not heap-only", next.offset);
                return Err(RowError::Tuple(number, why));
            }
            self.reach(next.offset)?;
            (number, tuple) = (next.offset, newer);
        }
        self.live.extend(live.map(|number| (root, number)));
        Ok(if live.is_some() { RowState::Live } else { RowState::Dead })
    }

    /// This also ends a chain that loops.
    fn reach(&mut self, number: u16) -> Result<(), RowError> {
        if mem::replace(&mut self.is_reached[usize::from(number) - 1], true) {
            return Err(RowError::Tuple(number, "follows two others in HOT chains".to_owned()));
        }
        Ok(())
    }

    fn check_unreached(
        &self,
        heap: HeapPage<'_>,
        visibility: &mut Visibility,
    ) -> Result<(), RowError> {
        for tuple in heap.tuples() {
            let (number, tuple) = tuple?;
            if tuple.is_heap_only()
                && !self.is_reached[usize::from(number) - 1]
                && visibility.is_live(tuple).map_err(|it| it.at(number))?
            {
                return Err(RowError::Unreachable(number));
            }
        }
        Ok(())
    }
}
