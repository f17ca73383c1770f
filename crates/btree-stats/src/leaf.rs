//! A borrowed view of a B-tree leaf, from which callers can compute their own statistics.

use pagefile::format::btree::{BtreeOpaque, BtreePage, BtreeRole, LeafTuple, Pivot};
use pagefile::{BlockNumber, Column, Page, Tid, Values};

use crate::IndexPageError;

/// A leaf of a B-tree. Nothing is copied, and an item is decoded only when it is asked for.
///
/// ```
/// use btree_stats::pagefile::{BlockNumber, Fold, Page, Relation, ScanOptions};
/// use btree_stats::{BtreeLeaf, IndexPageError};
///
/// /// The maximum number of rows that one entry points to.
/// struct LongestList(usize);
///
/// impl Fold for LongestList {
///     type Error = IndexPageError;
///
///     fn add(&mut self, _: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
///         let Some(leaf) = BtreeLeaf::parse(page)? else { return Ok(()) };
///         self.0 = leaf.entries().try_fold(self.0, |max, it| Ok(max.max(it?.tids().len())))?;
///         Ok(())
///     }
///
///     fn merge(&mut self, next: Self) {
///         self.0 = self.0.max(next.0);
///     }
/// }
///
/// # let path = testkit::fixtures::for_major(18).path("ordered");
/// let (folded, _) = Relation::open(path)?.fork().scan(&ScanOptions::new(), || LongestList(0))?;
/// assert_eq!(folded.fold.0, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct BtreeLeaf<'a>(BtreePage<'a>);

impl<'a> BtreeLeaf<'a> {
    /// Interprets `page` as a leaf. Returns `None` for the other pages of a B-tree: the metapage,
    /// and pages that are internal, half-dead, deleted or all zeros.
    ///
    /// # Errors
    /// If the page is not a B-tree page, or has invalid flags.
    #[inline]
    pub fn parse(page: Page<'a>) -> Result<Option<Self>, IndexPageError> {
        if page.is_new() || BtreeOpaque::of(page)?.is_metapage() {
            return Ok(None);
        }
        let node = BtreePage::parse(page)?;
        Ok((node.role == BtreeRole::Leaf).then_some(Self(node)))
    }

    /// Returns the block of the previous leaf in key order, if there is one.
    #[inline]
    pub fn left_sibling(&self) -> Option<BlockNumber> {
        self.0.left_sibling()
    }

    /// Returns the block of the next leaf in key order, if there is one.
    #[inline]
    pub fn right_sibling(&self) -> Option<BlockNumber> {
        self.0.right_sibling()
    }

    /// Returns the upper bound of the leaf's keys. The rightmost leaf has none. The bound may be
    /// truncated to the columns that separate this leaf from the next (see `_bt_truncate`).
    ///
    /// # Errors
    /// If the high key is malformed.
    #[inline]
    pub fn high_key(&self) -> Result<Option<Pivot<'a>>, IndexPageError> {
        self.0.high_key()
    }

    /// Returns the entries in key order, including those that are marked dead. A malformed entry is
    /// returned as an error.
    #[inline]
    pub fn entries(
        &self,
    ) -> impl DoubleEndedIterator<Item = Result<LeafEntry<'a>, IndexPageError>>
    + ExactSizeIterator
    + use<'a> {
        let node = self.0;
        node.data_items().map(move |number| {
            Ok(LeafEntry { entry: node.entry(number)?, number, is_dead: node.is_dead(number) })
        })
    }
}

/// One entry of a [`BtreeLeaf`]: a key, and one or more rows that have this key.
#[derive(Clone, Copy, Debug)]
pub struct LeafEntry<'a> {
    entry: LeafTuple<'a>,
    number: u16,
    is_dead: bool,
}

impl<'a> LeafEntry<'a> {
    /// Returns the number of the entry's line pointer, counted from 1.
    #[inline]
    pub fn number(&self) -> u16 {
        self.number
    }

    /// Whether the entry is marked `LP_DEAD`, which means that no transaction can see any of its
    /// rows.
    #[inline]
    pub fn is_dead(&self) -> bool {
        self.is_dead
    }

    /// Returns the columns as they are stored, with their padding and with any `INCLUDE` columns. A
    /// NULL takes no bytes, so use [`values`](Self::values) to find out which columns are NULL.
    #[inline]
    pub fn key_bytes(&self) -> &'a [u8] {
        self.entry.base().data()
    }

    /// Returns the values of `columns`, which must be the index's first columns.
    #[inline]
    pub fn values<'c>(&self, columns: &'c [Column]) -> Values<'a, 'c> {
        self.entry.values(columns)
    }

    /// Returns the TIDs of the rows in ascending order. There are several if the entry has a
    /// posting list, and otherwise there is one.
    #[inline]
    pub fn tids(&self) -> impl DoubleEndedIterator<Item = Tid> + ExactSizeIterator + use<'a> {
        self.entry.tids()
    }
}
