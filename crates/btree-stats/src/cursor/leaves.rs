//! The cursor, which returns the entries of a key range leaf by leaf. It corresponds to the
//! server's `_bt_first` and `_bt_readpage`.

use std::iter::FusedIterator;
use std::mem;
use std::ops::Range;

use pagefile::format::btree::{LeafTuple, Pivot};
use pagefile::{BlockNumber, Direction, ReadError, Tid};

use super::key::{KeyRange, ScanBound, SearchOrder};
use super::walk::{Node, VisitedBlocks, Walker, partition_point};
use crate::IndexPageError;

/// What all searches of one B-tree share.
#[derive(Debug)]
pub(super) struct OpenTree {
    pub walker: Walker,
    pub order: SearchOrder,
    pub reverses_posting_lists: bool,
}

/// An iterator over the TIDs that a search finds, in one batch for each leaf. A batch may be empty.
/// The iterator ends after an error.
///
/// The TIDs come in the same order as in the server's scan. In a backward scan, the TIDs of one
/// posting list are in ascending order, unless the index's descriptor comes from the catalogs of
/// PostgreSQL 19 or later. Entries that are marked `LP_DEAD` are left out. Only the table can show
/// whether the other entries point to visible rows.
#[derive(Debug)]
pub struct Cursor<'t> {
    tree: &'t mut OpenTree,
    range: KeyRange,
    direction: Direction,
    state: CursorState,
    visited: VisitedBlocks,
    parents: Parents,
}

#[derive(Debug)]
enum CursorState {
    Unstarted,
    /// On a leaf. `items` holds the numbers of its items that lie between the start and the end of
    /// the range.
    On {
        leaf: Node,
        items: Range<u16>,
        is_last: bool,
    },
    Finished,
}

impl<'t> Cursor<'t> {
    pub(super) fn new(tree: &'t mut OpenTree, range: KeyRange, direction: Direction) -> Self {
        let (state, visited) = (CursorState::Unstarted, VisitedBlocks::default());
        Self { tree, range, direction, state, visited, parents: Parents::Done }
    }

    /// Sets whether to prefetch leaves. The default is not to.
    ///
    /// Prefetching starts after the scan has had to read a few pages, and never runs further ahead
    /// than the number of leaves that the scan has passed. To predict the leaves, the cursor also
    /// reads their parents, which a server would not do.
    #[must_use]
    pub fn prefetch(mut self, prefetch: bool) -> Self {
        self.parents = if prefetch { Parents::new(&self.tree.walker) } else { Parents::Done };
        self
    }

    /// Moves to the next leaf. Returns `false` if there is none.
    pub(super) fn advance(&mut self) -> Result<bool, ReadError> {
        let mut next = match mem::replace(&mut self.state, CursorState::Finished) {
            CursorState::Unstarted => self.descend()?,
            CursorState::On { leaf, is_last: false, .. } => self.sibling(leaf)?,
            CursorState::On { leaf, items, .. }
                if self.direction == Direction::Backward
                    && items.start == leaf.view().data_items().start =>
            {
                let block = leaf.block();
                drop(leaf);
                self.tree.walker.check_is_first(block)?;
                None
            }
            CursorState::On { .. } | CursorState::Finished => None,
        };
        while let Some(removed) = next.take_if(|leaf| leaf.is_removed()) {
            next = self.sibling(removed)?;
        }
        let Some(leaf) = next else { return Ok(false) };
        let items = self.items_in_range(&leaf);
        let items = items.map_err(|why| self.tree.walker.fork.page_fault(leaf.block(), why))?;
        self.state = CursorState::On { is_last: self.ends_on(&leaf, &items)?, leaf, items };
        Ok(true)
    }

    /// Whether the current leaf is the last one of the search.
    pub(super) fn is_on_last_leaf(&self) -> bool {
        matches!(self.state, CursorState::On { is_last: true, .. })
    }

    /// Whether the current leaf has entries, but none of them is in the range. This can happen on
    /// the first and the last leaf of a search.
    pub(super) fn is_outside_range(&self) -> bool {
        matches!(&self.state, CursorState::On { leaf, items, .. }
            if items.is_empty() && !leaf.view().data_items().is_empty())
    }

    /// Calls `visit` for each matching entry on the current leaf. `visit` returns `false` if the
    /// entry is malformed.
    #[inline]
    pub(super) fn for_each_entry(
        &self,
        mut visit: impl FnMut(LeafTuple<'_>, &SearchOrder) -> bool,
    ) -> Result<(), ReadError> {
        let CursorState::On { leaf, items, .. } = &self.state else { return Ok(()) };
        let (page, order) = (leaf.view(), &self.tree.order);
        let one = |number| {
            if page.is_dead(number) {
                return Ok(());
            }
            let entry = page.entry(number)?;
            match self.range.matches(entry, order) {
                Ok(is_wanted) if !is_wanted || visit(entry, order) => Ok(()),
                _ => Err(IndexPageError::Tuple(number)),
            }
        };
        match self.direction {
            Direction::Forward => items.clone().try_for_each(one),
            Direction::Backward => items.clone().rev().try_for_each(one),
        }
        .map_err(|why| self.tree.walker.fork.page_fault(leaf.block(), why))
    }

    fn descend(&mut self) -> Result<Option<Node>, ReadError> {
        let OpenTree { walker, order, .. } = &mut *self.tree;
        walker.descend(0, |pivot| self.range.begins_right_of(pivot, self.direction, order))
    }

    fn sibling(&mut self, leaf: Node) -> Result<Option<Node>, ReadError> {
        self.parents.predict(self.tree, &self.range, self.direction, leaf.block());
        self.tree.walker.sibling(leaf, self.direction, &mut self.visited)
    }

    fn items_in_range(&self, leaf: &Node) -> Result<Range<u16>, IndexPageError> {
        let (page, order) = (leaf.view(), &self.tree.order);
        let all = page.data_items();
        let find = |bound: &ScanBound| {
            partition_point(all.clone(), |number| {
                order
                    .precedes(page.entry(number)?, bound)
                    .map_err(|_| IndexPageError::Tuple(number))
            })
        };
        let start = self.range.start.as_ref().map_or(Ok(all.start), find)?;
        Ok(start..self.range.end.as_ref().map_or(Ok(all.end), find)?)
    }

    /// Whether the search ends on `leaf`, whose matching items are `items`.
    fn ends_on(&self, leaf: &Node, items: &Range<u16>) -> Result<bool, ReadError> {
        let (OpenTree { walker, order, .. }, page) = (&*self.tree, leaf.view());
        if self.direction == Direction::Backward {
            return Ok(items.start > page.data_items().start || page.left_sibling().is_none());
        }
        // As in `_bt_readpage`, the high key often shows that the next leaf need not be read.
        let ends_before = |key: Pivot<'_>| self.range.ends_before(key, Direction::Forward, order);
        Ok(walker.test_high_key(leaf, ends_before)?.unwrap_or(true))
    }

    fn next_batch(&mut self) -> Result<Option<Vec<Tid>>, ReadError> {
        self.advance()?;
        let CursorState::On { items, .. } = &self.state else { return Ok(None) };
        let mut tids = Vec::with_capacity(items.len());
        let reverses = self.direction == Direction::Backward && self.tree.reverses_posting_lists;
        self.for_each_entry(|entry, _| {
            let first = tids.len();
            tids.extend(entry.tids());
            if reverses {
                tids[first..].reverse();
            }
            true
        })?;
        Ok(Some(tids))
    }
}

impl Iterator for Cursor<'_> {
    type Item = Result<Vec<Tid>, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_batch().inspect_err(|_| self.state = CursorState::Finished).transpose()
    }
}

impl FusedIterator for Cursor<'_> {}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        self.tree.walker.clear_predicted();
    }
}

/// A scan should not pay for a second descent and a stream if it is short, or if it finds its pages
/// in the pool. This number is more than the reads of one descent.
const READS_BEFORE_LOOKING_AHEAD: u64 = 8;
/// The next parent is read when fewer predicted leaves than this remain.
const MIN_PREDICTED: usize = 64;

/// A walk along level 1 of the tree, which predicts the leaves that a scan will reach. An error
/// here only ends the prefetching, because the scan itself reports any damage that it reaches.
#[derive(Debug)]
enum Parents {
    /// Prefetching starts when the tree has made `until_reads` reads. So far the scan has passed
    /// `leaves` leaves.
    Waiting {
        until_reads: u64,
        leaves: u32,
    },
    /// The children of this page have been predicted.
    On(Node, VisitedBlocks),
    Done,
}

impl Parents {
    fn new(walker: &Walker) -> Self {
        let until_reads = walker.io().counters.reads + READS_BEFORE_LOOKING_AHEAD;
        Self::Waiting { until_reads, leaves: 0 }
    }

    /// Predicts more leaves if they are needed. Call this when the scan is about to leave `leaf`.
    fn predict(
        &mut self,
        tree: &mut OpenTree,
        range: &KeyRange,
        direction: Direction,
        leaf: BlockNumber,
    ) {
        *self = match mem::replace(self, Self::Done) {
            Self::Waiting { until_reads, leaves }
                if tree.walker.io().counters.reads < until_reads =>
            {
                Self::Waiting { until_reads, leaves: leaves + 1 }
            }
            Self::Waiting { leaves, .. } => {
                Self::start(tree, range, direction, leaf, leaves).unwrap_or(Self::Done)
            }
            Self::On(parent, visited) if tree.walker.predicted() < MIN_PREDICTED => {
                Self::step(tree, range, direction, parent, visited).unwrap_or(Self::Done)
            }
            unchanged => unchanged,
        };
    }

    fn start(
        OpenTree { walker, order, .. }: &mut OpenTree,
        range: &KeyRange,
        direction: Direction,
        leaf: BlockNumber,
        passed: u32,
    ) -> Option<Self> {
        let mut parent =
            walker.descend(1, |it| range.begins_right_of(it, direction, order)).ok()??;
        let mut visited = VisitedBlocks::default();
        // The descent found the parent of the scan's first leaf. Every parent has at least one
        // child, so the parent of `leaf` is at most `passed` steps away.
        for _ in 0..=passed {
            let (children, is_last) = children(&parent, range, direction, order)?;
            if let Some(at) = children.iter().position(|&child| child == leaf) {
                walker.predict(&children[at + 1..]);
                return (!is_last).then_some(Self::On(parent, visited));
            }
            parent = walker.sibling(parent, direction, &mut visited).ok()??;
        }
        None
    }

    fn step(
        OpenTree { walker, order, .. }: &mut OpenTree,
        range: &KeyRange,
        direction: Direction,
        parent: Node,
        mut visited: VisitedBlocks,
    ) -> Option<Self> {
        let parent = walker.sibling(parent, direction, &mut visited).ok()??;
        let (children, is_last) = children(&parent, range, direction, order)?;
        walker.predict(&children);
        (!is_last).then_some(Self::On(parent, visited))
    }
}

/// Returns the children of `parent` in the scan's order, up to the end of the range. Also returns
/// whether the range ends among them.
fn children(
    parent: &Node,
    range: &KeyRange,
    direction: Direction,
    order: &SearchOrder,
) -> Option<(Vec<BlockNumber>, bool)> {
    let (page, mut children) = (parent.view(), Vec::new());
    let mut items = page.data_items();
    let first = items.start;
    while let Some(number) =
        if direction == Direction::Forward { items.next() } else { items.next_back() }
    {
        // A pivot separates its own child from the child before it.
        let pivot = page.pivot(number).ok()?;
        let is_end = number != first && range.ends_before(pivot, direction, order).ok()?;
        if !is_end || direction == Direction::Backward {
            children.push(pivot.child());
        }
        if is_end {
            return Some((children, true));
        }
    }
    Some((children, false))
}
