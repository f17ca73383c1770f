//! Searching a B-tree.
//!
//! [`span`] turns what was asked for into two [`Cut`](order::Cut)s of the key space, [`walk`] finds
//! the leaf at one and steps along its siblings, and [`leaves`] takes the entries up to the other.

mod accesses;
mod ahead;
mod compression;
mod extreme;
mod key;
mod leaves;
mod order;
mod parents;
mod span;
mod walk;

use std::cmp::Ordering;
use std::ops::RangeBounds;

use pagefile::readstream::StreamOptions;
use pagefile::{Direction, IndexDescriptor, IoReport, PageSource, ReadError};

pub use self::accesses::PageAccesses;
pub use self::compression::decompress;
pub use self::extreme::{End, Probe};
pub use self::key::{Key, KeyError};
pub use self::leaves::Cursor;
pub(crate) use self::order::{Order, contents};
use self::span::Span;
use self::walk::Walker;

/// One thread's way into a B-tree. It reads a page at a time, and the metapage only once.
///
/// ```
/// use std::sync::Arc;
///
/// use btree_stats::pagefile::readstream::StreamOptions;
/// use btree_stats::pagefile::{Column, Direction, IndexDescriptor, IndexKey, Relation};
/// use btree_stats::{Btree, Key};
///
/// # let path = testkit::fixtures::for_major(18).path("ordered");
/// // The catalogs know this; the `datadir` crate reads them.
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
    /// Reads the metapage. `source` is an `Arc<Fork>`, or a [`PageSource`] with a pool.
    ///
    /// The default [`IndexDescriptor`] will do for [`scan`](Self::scan).
    ///
    /// # Errors
    /// If the metapage is unreadable or no B-tree's, or a stream cannot be opened.
    pub fn open(
        source: impl Into<PageSource>,
        index: &IndexDescriptor,
        options: &StreamOptions,
    ) -> Result<Self, ReadError> {
        let (walker, version) = Walker::open(&source.into(), options)?;
        let reverses_posting_lists = index.reverses_posting_lists;
        Ok(Self { walker, order: Order::new(index, version), reverses_posting_lists })
    }

    /// Supplies the ascending order of key `column`, counted from 0. `compare` gets a stored value
    /// and a [`Key`]'s, or two of the latter. Neither is NULL or compressed, or has a length header.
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

    /// Every entry. This compares nothing, so it works on any B-tree.
    pub fn scan(&mut self, direction: Direction) -> Cursor<'_> {
        Cursor::new(self, Span::default(), direction)
    }

    /// The entries whose first columns equal `key`. A NULL in it matches NULL.
    ///
    /// # Errors
    /// If the key does not fit the index, or one of its columns has no known order.
    pub fn lookup(&mut self, key: &Key) -> Result<Cursor<'_>, KeyError> {
        let span = Span::equal_to(key, &self.order)?;
        Ok(Cursor::new(self, span, Direction::Forward))
    }

    /// The entries within `bounds`, in the sense of SQL's `(a, b) >= (1, 2) AND (a, b) < (3, 4)`.
    ///
    /// So the lower bound is the lower value even in a `DESC` column, and a NULL that would decide
    /// a comparison rules its entry out. A bound may have fewer columns than the index.
    ///
    /// # Errors
    /// If a bound does not fit the index or has a NULL, or one of its columns has no known order.
    pub fn range(
        &mut self,
        bounds: impl RangeBounds<Key>,
        direction: Direction,
    ) -> Result<Cursor<'_>, KeyError> {
        let span = Span::between(bounds.start_bound(), bounds.end_bound(), &self.order)?;
        Ok(Cursor::new(self, span, direction))
    }

    /// The reading so far.
    pub fn io(&self) -> IoReport {
        self.walker.io()
    }
}
