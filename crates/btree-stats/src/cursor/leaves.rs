//! A span's entries, leaf by leaf.

use std::iter::FusedIterator;
use std::mem;
use std::ops::Range;

use pagefile::{Direction, ReadError, Tid};

use super::Btree;
use super::order::{Cut, Order};
use super::parents::Parents;
use super::span::Span;
use super::walk::{Node, Trail, partition_point};
use crate::IndexPageError;
use crate::nbtree::tuple::{Entry, Pivot};

/// The TIDs of a search, as one batch for each leaf. A batch may be empty. An error is the last item.
///
/// They come in the order of the server's scan. Going backward, the TIDs of one posting list ascend,
/// unless the index's descriptor comes from the catalogs of PostgreSQL 19 or later. Entries marked
/// `LP_DEAD` are left out. Whether the others lead to visible rows, only the table can tell.
#[derive(Debug)]
pub struct Cursor<'t> {
    tree: &'t mut Btree,
    span: Span,
    direction: Direction,
    state: State,
    trail: Trail,
    parents: Parents,
}

#[derive(Debug)]
enum State {
    Unstarted,
    /// On a leaf, with the numbers of its items that lie between the cuts.
    On {
        leaf: Node,
        items: Range<u16>,
        is_last: bool,
    },
    Finished,
}

impl<'t> Cursor<'t> {
    pub(super) fn new(tree: &'t mut Btree, span: Span, direction: Direction) -> Self {
        let (state, trail) = (State::Unstarted, Trail::default());
        Self { tree, span, direction, state, trail, parents: Parents::Done }
    }

    /// Reads leaves ahead once the scan has had to read a few, and never more than it has passed.
    /// To learn which, it also reads their parents, which a server would not. Default: no.
    #[must_use]
    pub fn prefetch(mut self, prefetch: bool) -> Self {
        self.parents = if prefetch { Parents::new(self.tree) } else { Parents::Done };
        self
    }

    /// Goes to the next leaf. `false` if there is none.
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
        let items = self.items_between_cuts(&leaf);
        let items = items.map_err(|why| self.tree.walker.fork.page_fault(leaf.block(), why))?;
        self.state = State::On { is_last: self.ends_on(&leaf, &items)?, leaf, items };
        Ok(true)
    }

    /// Whether the search ends with the leaf that it is on.
    pub(super) fn is_on_last_leaf(&self) -> bool {
        matches!(self.state, State::On { is_last: true, .. })
    }

    /// Whether that leaf has entries, but none between the cuts. The first or the last one may.
    pub(super) fn is_beside_span(&self) -> bool {
        matches!(&self.state, State::On { leaf, items, .. }
            if items.is_empty() && !leaf.view().data_items().is_empty())
    }

    /// Calls `visit` for each wanted entry of that leaf. It returns `false` for a malformed one.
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
            match self.span.admits(entry, order) {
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
        walker.descend(0, |pivot| self.span.begins_right_of(pivot, self.direction, order))
    }

    fn sibling(&mut self, leaf: Node) -> Result<Option<Node>, ReadError> {
        self.parents.foresee(self.tree, &self.span, self.direction, leaf.block());
        self.tree.walker.sibling(leaf, self.direction, &mut self.trail)
    }

    fn items_between_cuts(&self, leaf: &Node) -> Result<Range<u16>, IndexPageError> {
        let (page, order) = (leaf.view(), &self.tree.order);
        let all = page.data_items();
        let find = |cut: &Cut| {
            partition_point(all.clone(), |number| {
                order.precedes(page.entry(number)?, cut).map_err(|_| IndexPageError::Tuple(number))
            })
        };
        let start = self.span.start.as_ref().map_or(Ok(all.start), find)?;
        Ok(start..self.span.end.as_ref().map_or(Ok(all.end), find)?)
    }

    fn ends_on(&self, leaf: &Node, items: &Range<u16>) -> Result<bool, ReadError> {
        let (Btree { walker, order, .. }, page) = (&*self.tree, leaf.view());
        if self.direction == Direction::Backward {
            return Ok(items.start > page.data_items().start || page.left_sibling().is_none());
        }
        // The high key often shows that the next leaf need not be read.
        let ends_before = |key: Pivot<'_>| self.span.ends_before(key, Direction::Forward, order);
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
        self.tree.walker.forget_foreseen();
    }
}
