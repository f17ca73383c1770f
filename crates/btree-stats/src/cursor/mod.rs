//! Searches a B-tree.
//!
//! [`key`] turns the search condition into two bounds. [`walk`] finds the leaf at one bound and
//! moves along its siblings, and a [`Cursor`] returns the entries up to the other bound, like the
//! server's `_bt_first` and `_bt_readpage`.

mod key;
mod walk;

use std::cmp::Ordering;
use std::iter::FusedIterator;
use std::mem;
use std::ops::{Range, RangeBounds};

use pagefile::format::btree::{LeafTuple, Pivot};
use pagefile::readstream::StreamOptions;
use pagefile::{BlockNumber, Direction, IndexDescriptor, IoReport, PageSource, ReadError, Tid};

pub use self::key::{Key, KeyError};
use self::key::{KeyRange, ScanBound, SearchOrder};
pub use self::walk::PageAccesses;
use self::walk::{TreePage, VisitedBlocks, Walker, partition_point};
use crate::{CollationLibraries, IndexPageError, SortOrder};

/// A B-tree that one thread has opened for searching. It reads one page at a time, and reads the
/// metapage only once.
///
/// ```
/// use std::sync::Arc;
///
/// use btree_stats::pagefile::readstream::StreamOptions;
/// use btree_stats::pagefile::{Column, Direction, IndexDescriptor, IndexKey, Relation};
/// use btree_stats::{Btree, Key};
///
/// # let path = testkit::fixtures::for_major(18).path("ordered");
/// // The `datadir` crate can read this description from the catalogs.
/// let mut index = IndexDescriptor::default();
/// index.columns.extend(Column::new("k", 23, 4, b'i'));
/// index.keys.push(IndexKey::default());
///
/// let fork = Arc::clone(Relation::open(path)?.fork());
/// let mut tree = Btree::open(fork, &index, &StreamOptions::new())?;
/// let int4 = |bytes: &[u8]| bytes.try_into().map(i32::from_le_bytes).ok();
/// tree.compare_with(0, move |a, b| int4(a).cmp(&int4(b)));
///
/// let key = |k: i32| Key::new().value(k.to_le_bytes());
/// let leaves = tree.range(key(100)..key(200), Direction::Backward)?;
/// assert_eq!(leaves.collect::<Result<Vec<_>, _>>()?.concat().len(), 100);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Btree {
    walker: Walker,
    order: SearchOrder,
    reverses_posting_lists: bool,
}

impl Btree {
    /// Opens a B-tree and reads its metapage. `source` is an `Arc<Fork>`, or a [`PageSource`] with
    /// a buffer pool.
    ///
    /// If you only call [`scan`](Self::scan), the default [`IndexDescriptor`] is enough.
    ///
    /// # Errors
    /// If the metapage is unreadable or is not a B-tree metapage, or if a stream cannot be opened.
    pub fn open(
        source: impl Into<PageSource>,
        index: &IndexDescriptor,
        options: &StreamOptions,
    ) -> Result<Self, ReadError> {
        Self::open_with(source, index, &CollationLibraries::new(), options)
    }

    /// Like [`open`](Self::open), but text is compared by `libraries`.
    ///
    /// A search is only right if the index is in order under those libraries. That is not certain if
    /// the server had [other versions](CollationLibraries::is_recorded_version).
    ///
    /// # Errors
    /// The same as for [`open`](Self::open).
    pub fn open_with(
        source: impl Into<PageSource>,
        index: &IndexDescriptor,
        libraries: &CollationLibraries,
        options: &StreamOptions,
    ) -> Result<Self, ReadError> {
        let (walker, version) = Walker::open(&source.into(), options)?;
        let order = SearchOrder::new(index, SortOrder::with_libraries(index, libraries), version);
        Ok(Self { walker, order, reverses_posting_lists: index.reverses_posting_lists })
    }

    /// Supplies the ascending sort order of key `column`, counted from 0. `compare` receives either
    /// a stored value and a value from a [`Key`], or two values from keys. The values are never
    /// NULL or compressed, and have no length header.
    ///
    /// # Panics
    /// If the index has no such key column.
    pub fn compare_with(
        &mut self,
        column: usize,
        compare: impl Fn(&[u8], &[u8]) -> Ordering + Send + Sync + 'static,
    ) {
        self.order.sort.compare_with(column, compare);
    }

    /// Returns every entry. This compares no keys, so it works on any B-tree.
    pub fn scan(&mut self, direction: Direction) -> Cursor<'_> {
        Cursor::new(self, KeyRange::default(), direction)
    }

    /// Returns the entries whose first columns equal `key`. A NULL in the key matches NULL.
    ///
    /// # Errors
    /// If the key does not match the index's columns, or the order of one of its columns is not
    /// known.
    pub fn lookup(&mut self, key: &Key) -> Result<Cursor<'_>, KeyError> {
        let range = KeyRange::equal_to(key, &self.order)?;
        Ok(Cursor::new(self, range, Direction::Forward))
    }

    /// Returns the entries within `bounds`. Bounds are compared like rows in SQL, as in
    /// `(a, b) >= (1, 2) AND (a, b) < (3, 4)`.
    ///
    /// The lower bound is therefore the lower value even in a `DESC` column, and an entry is left
    /// out if a NULL would decide the comparison. A bound may have fewer columns than the index.
    ///
    /// # Errors
    /// If a bound does not match the index's columns or contains a NULL, or if the order of one of
    /// its columns is not known.
    pub fn range(
        &mut self,
        bounds: impl RangeBounds<Key>,
        direction: Direction,
    ) -> Result<Cursor<'_>, KeyError> {
        let range = KeyRange::between(bounds.start_bound(), bounds.end_bound(), &self.order)?;
        Ok(Cursor::new(self, range, direction))
    }

    /// Looks for the lowest or highest live entry, and examines at most `leaves` leaves. NULLs are
    /// skipped. No values are compared, so this works for any type.
    ///
    /// The index of a queue table can have thousands of leaves of dead entries at one end. For a
    /// planner, a guess is better than reading them all, so it should pass 1. `is_live` is called
    /// for each entry that is not marked `LP_DEAD`, and usually looks the row up in the table. The
    /// server's `get_actual_variable_endpoint` does the same job.
    ///
    /// # Errors
    /// If a page is damaged, or `is_live` fails.
    ///
    /// # Panics
    /// If the tree was opened without a description of its first column.
    pub fn probe(
        &mut self,
        end: End,
        mut leaves: u32,
        mut is_live: impl FnMut(Tid) -> Result<bool, ReadError>,
    ) -> Result<Probe, ReadError> {
        let is_at_start = (end == End::Lowest) != self.order.sort.keys()[0].descending;
        let direction = if is_at_start { Direction::Forward } else { Direction::Backward };
        let range = KeyRange::not_null(&self.order);
        let mut cursor = Cursor::new(self, range, direction);
        while !cursor.is_on_last_leaf() {
            if leaves == 0 {
                return Ok(Probe::GaveUp);
            } else if !cursor.advance()? {
                break;
            }
            leaves -= u32::from(!cursor.is_outside_range());
            let mut candidates = Vec::new();
            cursor.for_each_entry(|entry, order| {
                let Ok(Some(value)) = order.first_value(entry) else { return false };
                candidates.push((value.into_owned(), entry.tids().collect::<Vec<_>>()));
                true
            })?;
            for (value, tids) in candidates {
                for tid in tids {
                    if is_live(tid)? {
                        return Ok(Probe::Found { tid, value });
                    }
                }
            }
        }
        Ok(Probe::Empty)
    }

    /// Returns the I/O statistics so far.
    pub fn io(&self) -> IoReport {
        self.walker.io()
    }
}

/// One end of the range of values in the first column, regardless of whether the column is sorted
/// `ASC` or `DESC`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    /// The value that `min` would return.
    Lowest,
    /// The value that `max` would return.
    Highest,
}

/// The result of [`Btree::probe`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Probe {
    /// The lowest or highest live entry.
    #[non_exhaustive]
    Found {
        /// The TID of the entry's row.
        tid: Tid,
        /// The entry's first column, in the same form as the values of a [`Key`].
        value: Vec<u8>,
    },
    /// The index has no live entry whose first column is not NULL.
    Empty,
    /// The allowed number of leaves had no live entry. Later leaves may have one.
    GaveUp,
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
    tree: &'t mut Btree,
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
        leaf: TreePage,
        items: Range<u16>,
        is_last: bool,
    },
    Finished,
}

impl<'t> Cursor<'t> {
    fn new(tree: &'t mut Btree, range: KeyRange, direction: Direction) -> Self {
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
    fn advance(&mut self) -> Result<bool, ReadError> {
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
    fn is_on_last_leaf(&self) -> bool {
        matches!(self.state, CursorState::On { is_last: true, .. })
    }

    /// Whether the current leaf has entries, but none of them is in the range. This can happen on
    /// the first and the last leaf of a search.
    fn is_outside_range(&self) -> bool {
        matches!(&self.state, CursorState::On { leaf, items, .. }
            if items.is_empty() && !leaf.view().data_items().is_empty())
    }

    /// Calls `visit` for each matching entry on the current leaf. `visit` returns `false` if the
    /// entry is malformed.
    #[inline]
    fn for_each_entry(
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

    fn descend(&mut self) -> Result<Option<TreePage>, ReadError> {
        let Btree { walker, order, .. } = &mut *self.tree;
        walker.descend(0, |pivot| self.range.begins_right_of(pivot, self.direction, order))
    }

    fn sibling(&mut self, leaf: TreePage) -> Result<Option<TreePage>, ReadError> {
        self.parents.predict(self.tree, (&self.range, self.direction), leaf.block());
        self.tree.walker.sibling(leaf, self.direction, &mut self.visited)
    }

    fn items_in_range(&self, leaf: &TreePage) -> Result<Range<u16>, IndexPageError> {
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
    fn ends_on(&self, leaf: &TreePage, items: &Range<u16>) -> Result<bool, ReadError> {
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
    On(TreePage, VisitedBlocks),
    Done,
}

impl Parents {
    fn new(walker: &Walker) -> Self {
        let until_reads = walker.io().counters.reads + READS_BEFORE_LOOKING_AHEAD;
        Self::Waiting { until_reads, leaves: 0 }
    }

    /// Predicts more leaves if they are needed. Call this when the scan is about to leave `leaf`.
    fn predict(&mut self, tree: &mut Btree, scan: ScanRange<'_>, leaf: BlockNumber) {
        *self = match mem::replace(self, Self::Done) {
            Self::Waiting { until_reads, leaves }
                if tree.walker.io().counters.reads < until_reads =>
            {
                Self::Waiting { until_reads, leaves: leaves + 1 }
            }
            Self::Waiting { leaves, .. } => {
                Self::start(tree, scan, leaf, leaves).unwrap_or(Self::Done)
            }
            Self::On(parent, visited) if tree.walker.predicted() < MIN_PREDICTED => {
                Self::step(tree, scan, parent, visited).unwrap_or(Self::Done)
            }
            unchanged => unchanged,
        };
    }

    fn start(
        tree: &mut Btree,
        scan: ScanRange<'_>,
        leaf: BlockNumber,
        passed: u32,
    ) -> Option<Self> {
        let (Btree { walker, order, .. }, (range, direction)) = (tree, scan);
        let mut parent =
            walker.descend(1, |it| range.begins_right_of(it, direction, order)).ok()??;
        let mut visited = VisitedBlocks::default();
        // The descent found the parent of the scan's first leaf. Every parent has at least one
        // child, so the parent of `leaf` is at most `passed` steps away.
        for _ in 0..=passed {
            let (children, is_last) = children(&parent, scan, order)?;
            if let Some(at) = children.iter().position(|&child| child == leaf) {
                walker.predict(&children[at + 1..]);
                return (!is_last).then_some(Self::On(parent, visited));
            }
            parent = walker.sibling(parent, direction, &mut visited).ok()??;
        }
        None
    }

    fn step(
        tree: &mut Btree,
        scan: ScanRange<'_>,
        parent: TreePage,
        mut visited: VisitedBlocks,
    ) -> Option<Self> {
        let parent = tree.walker.sibling(parent, scan.1, &mut visited).ok()??;
        let (children, is_last) = children(&parent, scan, &tree.order)?;
        tree.walker.predict(&children);
        (!is_last).then_some(Self::On(parent, visited))
    }
}

/// The range of a scan, and its direction.
type ScanRange<'a> = (&'a KeyRange, Direction);

/// Returns the children of `parent` in the scan's order, up to the end of the range. Also returns
/// whether the range ends among them.
fn children(
    parent: &TreePage,
    (range, direction): ScanRange<'_>,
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
