//! Searches a B-tree.
//!
//! [`key`] turns the search condition into two bounds. [`walk`] finds the leaf at one bound and
//! moves along its siblings, and [`leaves`] returns the entries up to the other bound.

mod key;
mod leaves;
mod reads;
mod walk;

use std::cmp::Ordering;
use std::ops::RangeBounds;

use pagefile::readstream::StreamOptions;
use pagefile::{Direction, IndexDescriptor, IoReport, PageSource, ReadError, Tid};

pub use self::key::{Key, KeyError};
use self::key::{KeyRange, SearchOrder};
pub use self::leaves::Cursor;
use self::leaves::OpenTree;
pub use self::reads::PageAccesses;
use self::walk::Walker;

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
pub struct Btree(OpenTree);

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
        let (walker, version) = Walker::open(&source.into(), options)?;
        let reverses_posting_lists = index.reverses_posting_lists;
        Ok(Self(OpenTree {
            walker,
            order: SearchOrder::new(index, version),
            reverses_posting_lists,
        }))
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
        self.0.order.sort.compare_with(column, compare);
    }

    /// Returns every entry. This compares no keys, so it works on any B-tree.
    pub fn scan(&mut self, direction: Direction) -> Cursor<'_> {
        Cursor::new(&mut self.0, KeyRange::default(), direction)
    }

    /// Returns the entries whose first columns equal `key`. A NULL in the key matches NULL.
    ///
    /// # Errors
    /// If the key does not match the index's columns, or the order of one of its columns is not
    /// known.
    pub fn lookup(&mut self, key: &Key) -> Result<Cursor<'_>, KeyError> {
        let range = KeyRange::equal_to(key, &self.0.order)?;
        Ok(Cursor::new(&mut self.0, range, Direction::Forward))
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
        let range = KeyRange::between(bounds.start_bound(), bounds.end_bound(), &self.0.order)?;
        Ok(Cursor::new(&mut self.0, range, direction))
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
        let is_at_start = (end == End::Lowest) != self.0.order.sort.keys()[0].descending;
        let direction = if is_at_start { Direction::Forward } else { Direction::Backward };
        let range = KeyRange::not_null(&self.0.order);
        let mut cursor = Cursor::new(&mut self.0, range, direction);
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
        self.0.walker.io()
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
