//! Finds the live row of each HOT chain on a page. The walk follows `heap_get_root_tuples`, and it
//! rejects the same chains as amcheck's `verify_heapam`.

use std::mem;

use pagefile::format::heap::{HEAP_XMIN_FROZEN, HEAP_XMIN_INVALID};
use pagefile::{BlockNumber, ItemState, Page};

use crate::{HeapPage, HeapPageError, HeapTuple, Verdict, Visibility};

/// What an index entry finds in the table at its TID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowState {
    /// A live row.
    Live,
    /// A live row that the caller has singled out. [`Chains::find`] never gives this state.
    Marked,
    /// A chain of dead rows, or a dead line pointer. `VACUUM` and `REINDEX` remove the entry.
    Dead,
    /// No valid target for an index entry: an unused line pointer, a heap-only tuple, or a TID past
    /// the end of the page or of the table.
    Absent,
}

/// The HOT chains of one page. The same value is used for page after page, to reuse its memory.
///
/// An index entry holds the TID of the *root* of a chain. A row is live if `pgstattuple` would
/// count it as live.
#[derive(Clone, Debug, Default)]
pub struct Chains {
    /// The state of each line pointer.
    pub states: Vec<RowState>,
    /// For each chain that has a live row: the line pointers of its root and of that row.
    pub live: Vec<(u16, u16)>,
    /// For each line pointer, whether a chain has reached it.
    is_reached: Vec<bool>,
    /// Whether to count a row as live when the copy does not show if its insertion committed.
    pub keeps_unknown_rows: bool,
}

impl Chains {
    /// Replaces the contents with the chains of `page`, which is block `block` of its table.
    ///
    /// # Errors
    /// If a tuple or a chain is not valid, or the visibility of a tuple cannot be determined.
    #[inline]
    pub fn find(
        &mut self,
        block: BlockNumber,
        page: Page<'_>,
        visibility: &mut Visibility,
    ) -> Result<(), HeapPageError> {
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

    /// Follows the chain of line pointer `root` from its first tuple, and returns the root's state.
    #[inline]
    fn walk<'a>(
        &mut self,
        block: BlockNumber,
        heap: HeapPage<'a>,
        root: u16,
        (mut number, mut tuple): (u16, HeapTuple<'a>),
        visibility: &mut Visibility,
    ) -> Result<RowState, HeapPageError> {
        // An update by a prepared transaction leaves two live versions. A HOT update changes no
        // indexed column, so either version can be compared with the indexes.
        let mut live = None;
        loop {
            let verdict = visibility.verdict(tuple).map_err(|it| it.at(number))?;
            if verdict.is_live() || self.keeps_unknown_rows && verdict == Verdict::InsertionUnknown
            {
                live = Some(number);
            }
            // As in `HeapTupleHeaderIsHotUpdated`, an aborted tuple has no next version.
            if !tuple.is_hot_updated() || tuple.infomask() & HEAP_XMIN_FROZEN == HEAP_XMIN_INVALID {
                break;
            }
            let updater = visibility.updater(tuple).map_err(|it| it.at(number))?;
            let (Some(updater), next) = (updater, tuple.ctid()) else { break };
            if next.block != block {
                return Err(HeapPageError::ChainLeavesPage(root));
            }
            // If the update was rolled back, the new version may have been pruned and its line
            // pointer reused. As on the server, the chain ends where xmin does not match.
            let newer = heap.tuple(next.offset)?.filter(|it| it.xmin() == updater);
            let Some(newer) = newer.filter(|_| next.offset != number) else { break };
            if !newer.is_heap_only() {
                let why = format!(
                    "was HOT-updated, but its next version, tuple {}, is not heap-only",
                    next.offset
                );
                return Err(HeapPageError::InvalidTuple(number, why));
            }
            self.reach(next.offset)?;
            (number, tuple) = (next.offset, newer);
        }
        self.live.extend(live.map(|number| (root, number)));
        Ok(if live.is_some() { RowState::Live } else { RowState::Dead })
    }

    /// Marks a tuple as reached. Reaching it twice is an error, which also stops a chain that
    /// loops.
    fn reach(&mut self, number: u16) -> Result<(), HeapPageError> {
        if mem::replace(&mut self.is_reached[usize::from(number) - 1], true) {
            let why = "has two predecessors in HOT chains, but can only have one";
            return Err(HeapPageError::InvalidTuple(number, why.to_owned()));
        }
        Ok(())
    }

    /// Checks that every live heap-only tuple belongs to a chain. Otherwise no index scan finds it.
    fn check_unreached(
        &self,
        heap: HeapPage<'_>,
        visibility: &mut Visibility,
    ) -> Result<(), HeapPageError> {
        for tuple in heap.tuples() {
            let (number, tuple) = tuple?;
            if tuple.is_heap_only()
                && !self.is_reached[usize::from(number) - 1]
                && visibility.verdict(tuple).map_err(|it| it.at(number))?.is_live()
            {
                return Err(HeapPageError::Unreachable(number));
            }
        }
        Ok(())
    }
}
