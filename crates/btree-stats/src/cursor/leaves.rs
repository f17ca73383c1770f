//! The cursor, which returns the entries of a key range leaf by leaf. It corresponds to the
//! server's `_bt_first` and `_bt_readpage`.

use std::iter::FusedIterator;
use std::mem;
use std::ops::Range;

use pagefile::{Direction, ReadError, Tid};

use super::Btree;
use super::key_range::KeyRange;
use super::order::{Order, ScanBound};
use super::parents::Parents;
use super::walk::{Node, VisitedBlocks, partition_point};
use crate::IndexPageError;
use crate::nbtree::tuple::{Entry, Pivot};

/// An iterator over the TIDs that a search finds, in one batch for each leaf. A batch may be empty.
/// The iterator ends after an error.
///
/// The TIDs come in the same order as in the server's scan. In a backward scan, the TIDs of one
/// posting list are in ascending order, unless the index's descriptor comes from the catalogs of
/// PostgreSQL 19 or later. Entries that are marked `LP_DEAD` are left out. Only the table can show
/// whether the other entries point to visible rows.
#[derive(Debug)]
pub struct Cursor<'t> {
    tree: &'t mut Btree,
    range: KeyRange,
    direction: Direction,
    state: State,
    visited: VisitedBlocks,
    parents: Parents,
}

#[derive(Debug)]
enum State {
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
    pub(super) fn new(tree: &'t mut Btree, range: KeyRange, direction: Direction) -> Self {
        let (state, visited) = (State::Unstarted, VisitedBlocks::default());
        Self { tree, range, direction, state, visited, parents: Parents::Done }
    }

    /// Sets whether to prefetch leaves. The default is not to.
    ///
    /// Prefetching starts after the scan has had to read a few pages, and never runs further ahead
    /// than the number of leaves that the scan has passed. To predict the leaves, the cursor also
    /// reads their parents, which a server would not do.
    #[must_use]
    pub fn prefetch(mut self, prefetch: bool) -> Self {
        self.parents = if prefetch { Parents::new(self.tree) } else { Parents::Done };
        self
    }

    /// Moves to the next leaf. Returns `false` if there is none.
    pub(super) fn advance(&mut self) -> Result<bool, ReadError> {
        let mut next = match mem::replace(&mut self.state, State::Finished) {
            State::Unstarted => self.descend()?,
            State::On { leaf, is_last: false, .. } => self.sibling(leaf)?,
            State::On { leaf, items, .. }
                if self.direction == Direction::Backward
                    && items.start == leaf.view().data_items().start =>
            {
                let block = leaf.block();
                drop(leaf);
                self.tree.walker.check_is_first(block)?;
                None
            }
            State::On { .. } | State::Finished => None,
        };
        while let Some(removed) = next.take_if(|leaf| leaf.is_removed()) {
            next = self.sibling(removed)?;
        }
        let Some(leaf) = next else { return Ok(false) };
        let items = self.items_in_range(&leaf);
        let items = items.map_err(|why| self.tree.walker.fork.page_fault(leaf.block(), why))?;
        self.state = State::On { is_last: self.ends_on(&leaf, &items)?, leaf, items };
        Ok(true)
    }

    /// Whether the current leaf is the last one of the search.
    pub(super) fn is_on_last_leaf(&self) -> bool {
        matches!(self.state, State::On { is_last: true, .. })
    }

    /// Whether the current leaf has entries, but none of them is in the range. This can happen on
    /// the first and the last leaf of a search.
    pub(super) fn is_outside_range(&self) -> bool {
        matches!(&self.state, State::On { leaf, items, .. }
            if items.is_empty() && !leaf.view().data_items().is_empty())
    }

    /// Calls `visit` for each matching entry on the current leaf. `visit` returns `false` if the
    /// entry is malformed.
    #[inline]
    pub(super) fn for_each_entry(
        &self,
        mut visit: impl FnMut(Entry<'_>, &Order) -> bool,
    ) -> Result<(), ReadError> {
        let State::On { leaf, items, .. } = &self.state else { return Ok(()) };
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
        let Btree { walker, order, .. } = &mut *self.tree;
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
        let (Btree { walker, order, .. }, page) = (&*self.tree, leaf.view());
        if self.direction == Direction::Backward {
            return Ok(items.start > page.data_items().start || page.left_sibling().is_none());
        }
        // As in `_bt_readpage`, the high key often shows that the next leaf need not be read.
        let ends_before = |key: Pivot<'_>| self.range.ends_before(key, Direction::Forward, order);
        Ok(walker.test_high_key(leaf, ends_before)?.unwrap_or(true))
    }

    fn next_batch(&mut self) -> Result<Option<Vec<Tid>>, ReadError> {
        self.advance()?;
        let State::On { items, .. } = &self.state else { return Ok(None) };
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
        self.next_batch().inspect_err(|_| self.state = State::Finished).transpose()
    }
}

impl FusedIterator for Cursor<'_> {}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        self.tree.walker.clear_predicted();
    }
}
