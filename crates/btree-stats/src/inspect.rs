//! Views of one page of an index: decoded field by field, with the names that the `pageinspect`
//! extension uses, or as a borrowed B-tree leaf from which callers can compute their own statistics.

use std::ops::Deref;

use pagefile::format::btree::{
    BTP_HAS_FULLXID, BTP_LEAF, BTP_ROOT, BtreeMeta, BtreeOpaque, BtreePage, BtreeRole, LeafTuple,
};
use pagefile::format::hash::{HashMetaData, HashOpaque};
use pagefile::format::index_tuple::IndexTuple;
use pagefile::{BlockNumber, LINE_POINTER_SIZE, Page, Tid};

use crate::{AccessMethod, GinStats, IndexPageError};

/// A decoded page.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum IndexPage {
    /// A B-tree's metapage, as `bt_metap` shows it.
    BtreeMeta(BtreeMeta),
    /// Any other B-tree page, as `bt_page_stats` and `bt_page_items` show it.
    #[non_exhaustive]
    Btree {
        /// The kind of page: `l` for a leaf, `i` for an internal page, `r` for a root that is not a
        /// leaf, `e` for a half-dead page and `d` for a deleted page. Since PostgreSQL 14, a
        /// deleted internal page has `D`.
        kind: char,
        /// The special space.
        links: BtreeOpaque,
        /// The items. A deleted page has none.
        items: PageItems,
    },
    /// A hash index's metapage, as `hash_metapage_info` shows it.
    HashMeta(Box<HashMetaData>),
    /// Any other hash page, as `hash_page_stats` shows it.
    #[non_exhaustive]
    Hash {
        /// The special space.
        links: HashOpaque,
        /// The items. Bitmap pages and unused pages have none.
        items: PageItems,
    },
    /// A GIN index's metapage, as `pgstatginindex` shows it.
    GinMeta(GinStats),
}

impl IndexPage {
    /// Decodes the page at `block` of an index. Returns `None` if the page is all zeros, or is of a
    /// kind that this crate does not decode.
    ///
    /// # Errors
    /// If the page is not valid in an index of this access method.
    pub fn decode(
        method: AccessMethod,
        block: BlockNumber,
        page: Page<'_>,
    ) -> Result<Option<Self>, IndexPageError> {
        Ok(Some(match (method, block) {
            _ if page.is_new() => return Ok(None),
            (AccessMethod::Btree, 0) => Self::BtreeMeta(BtreeMeta::parse(page)?),
            (AccessMethod::Btree, _) => Self::btree(page)?,
            (AccessMethod::Hash, 0) => Self::HashMeta(Box::new(*HashMetaData::of(page)?)),
            (AccessMethod::Hash, _) => {
                let (&links, role) = HashOpaque::of(page)?;
                Self::Hash { links, items: PageItems::of(page, role.has_entries())? }
            }
            (AccessMethod::Gin, 0) => Self::GinMeta(GinStats::parse(page)?),
            _ => return Ok(None),
        }))
    }

    /// The letters follow `GetBTPageStatistics`.
    fn btree(page: Page<'_>) -> Result<Self, IndexPageError> {
        let (role, links) = (BtreePage::parse(page)?.role, *BtreeOpaque::of(page)?);
        let flags = links.btpo_flags.get();
        let kind = match role {
            BtreeRole::Deleted if flags & (BTP_LEAF | BTP_HAS_FULLXID) == BTP_HAS_FULLXID => 'D',
            BtreeRole::Deleted => 'd',
            BtreeRole::HalfDead => 'e',
            BtreeRole::Leaf => 'l',
            BtreeRole::Internal if flags & BTP_ROOT != 0 => 'r',
            BtreeRole::Internal => 'i',
        };
        // A deleted page may store a transaction ID in place of its items.
        Ok(Self::Btree { kind, links, items: PageItems::of(page, role != BtreeRole::Deleted)? })
    }
}

/// The items of an index page.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageItems {
    /// The number of items that are not marked dead, including a B-tree page's high key.
    pub live_items: usize,
    /// The number of items that are marked dead.
    pub dead_items: usize,
    /// The mean size of the items in bytes, rounded down.
    pub avg_item_size: usize,
    /// The size of the page in bytes.
    pub page_size: usize,
    /// The size of the largest item that would still fit, as `PageGetFreeSpace` gives it.
    pub free_size: usize,
    /// All items, in the order of their line pointers.
    pub items: Vec<IndexItem>,
}

/// One item, as `bt_page_items` shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IndexItem {
    /// The number of the item's line pointer, counted from 1.
    pub itemoffset: u16,
    /// The TID of the row. A B-tree's pivots and posting lists store other information here.
    pub ctid: Tid,
    /// The size of the item in bytes.
    pub itemlen: usize,
    /// Whether the item has NULLs.
    pub nulls: bool,
    /// Whether the item has values of variable length.
    pub vars: bool,
    /// Whether the item is marked dead.
    pub dead: bool,
    /// The bytes that follow the item's header and NULL bitmap.
    pub data: Vec<u8>,
}

impl PageItems {
    fn of(page: Page<'_>, has_items: bool) -> Result<Self, IndexPageError> {
        let mut items = Vec::new();
        for (pointer, itemoffset) in page.line_pointers().zip(1..).filter(|_| has_items) {
            let tuple = IndexTuple::at(page, itemoffset)?;
            items.push(IndexItem {
                itemoffset,
                ctid: tuple.tid(),
                itemlen: tuple.bytes().len(),
                nulls: tuple.has_nulls(),
                vars: tuple.has_variable_widths(),
                dead: pointer.is_dead(),
                data: tuple.data().to_vec(),
            });
        }
        let dead_items = items.iter().filter(|item| item.dead).count();
        Ok(Self {
            live_items: items.len() - dead_items,
            dead_items,
            avg_item_size: items.iter().map(|item| item.itemlen).sum::<usize>()
                / items.len().max(1),
            page_size: page.bytes().len(),
            free_size: page.gap().saturating_sub(LINE_POINTER_SIZE),
            items,
        })
    }
}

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
    /// NULL takes no bytes, so use [`LeafTuple::values`] to find out which columns are NULL.
    #[inline]
    pub fn key_bytes(&self) -> &'a [u8] {
        self.entry.base().data()
    }
}

impl<'a> Deref for BtreeLeaf<'a> {
    type Target = BtreePage<'a>;

    #[inline]
    fn deref(&self) -> &BtreePage<'a> {
        &self.0
    }
}

impl<'a> Deref for LeafEntry<'a> {
    type Target = LeafTuple<'a>;

    #[inline]
    fn deref(&self) -> &LeafTuple<'a> {
        &self.entry
    }
}
