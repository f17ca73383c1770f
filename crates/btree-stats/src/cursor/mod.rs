//! Searches a B-tree.
//!
//! [`key_range`] turns the search condition into two [`ScanBound`](order::ScanBound)s. [`walk`]
//! finds the leaf at one bound and moves along its siblings, and [`leaves`] returns the entries up
//! to the other bound.

mod accesses;
mod compression;
mod key;
mod key_range;
mod leaves;
mod order;
mod parents;
mod prefetch;
mod probe;
mod walk;

use std::cmp::Ordering;
use std::ops::RangeBounds;

use pagefile::readstream::StreamOptions;
use pagefile::{Direction, IndexDescriptor, IoReport, PageSource, ReadError};

pub use self::accesses::PageAccesses;
pub use self::compression::decompress;
pub use self::key::{Key, KeyError};
use self::key_range::KeyRange;
pub use self::leaves::Cursor;
pub(crate) use self::order::{Order, contents};
pub use self::probe::{End, Probe};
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
pub struct Btree {
    walker: Walker,
    order: Order,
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
        let (walker, version) = Walker::open(&source.into(), options)?;
        let reverses_posting_lists = index.reverses_posting_lists;
        Ok(Self { walker, order: Order::new(index, version), reverses_posting_lists })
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
        self.order.supply(column, Box::new(compare));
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

    /// Returns the I/O statistics so far.
    pub fn io(&self) -> IoReport {
        self.walker.io()
    }
}
