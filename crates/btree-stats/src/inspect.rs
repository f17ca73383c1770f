//! One page of an index, field by field, under the names of the `pageinspect` extension.

use pagefile::{BlockNumber, Page, Tid};

use crate::tuple::IndexTuple;
use crate::{AccessMethod, GinStats, IndexPageError, hash, nbtree};

/// A decoded page.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum IndexPage {
    /// `bt_metap`.
    BtreeMeta(BtreeMeta),
    /// `bt_page_stats`.
    #[non_exhaustive]
    Btree {
        /// The special space.
        links: BtreeLinks,
        /// The items. A deleted page has none.
        items: PageItems,
    },
    /// `hash_metapage_info`.
    HashMeta(HashMeta),
    /// `hash_page_stats`.
    #[non_exhaustive]
    Hash {
        /// The special space.
        links: HashLinks,
        /// The items. A bitmap page or an unused one has none.
        items: PageItems,
    },
    /// `pgstatginindex`.
    GinMeta(GinStats),
}

impl IndexPage {
    /// Decodes block `block` of an index. `None` if it is all zeros, or of a kind that is not decoded.
    ///
    /// # Errors
    /// If the page makes no sense in such an index.
    pub fn decode(
        method: AccessMethod,
        block: BlockNumber,
        page: Page<'_>,
    ) -> Result<Option<Self>, IndexPageError> {
        Ok(Some(match (method, block) {
            _ if page.is_new() => return Ok(None),
            (AccessMethod::Btree, 0) => Self::BtreeMeta(nbtree::inspect_metapage(page)?),
            (AccessMethod::Btree, _) => {
                let (links, has_items) = nbtree::inspect(page)?;
                Self::Btree { links, items: PageItems::of(page, has_items)? }
            }
            (AccessMethod::Hash, 0) => Self::HashMeta(hash::inspect_metapage(page)?),
            (AccessMethod::Hash, _) => {
                let (links, has_items) = hash::inspect(page)?;
                Self::Hash { links, items: PageItems::of(page, has_items)? }
            }
            (AccessMethod::Gin, 0) => Self::GinMeta(GinStats::parse(page)?),
            _ => return Ok(None),
        }))
    }
}

/// A B-tree's metapage.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct BtreeMeta {
    /// The mark of a B-tree.
    pub magic: u32,
    /// The B-tree version.
    pub version: u32,
    /// The root's block; 0 if there is none yet.
    pub root: BlockNumber,
    /// Its level.
    pub level: u32,
    /// The lowest page that is alone on its level, where searches start.
    pub fastroot: BlockNumber,
    /// Its level.
    pub fastlevel: u32,
    /// The deleted pages that the last VACUUM could not yet recycle. Until PostgreSQL 13 this is
    /// `oldest_xact`, the oldest transaction among them.
    pub last_cleanup_num_delpages: u32,
    /// The table's rows at the last cleanup, or -1.
    pub last_cleanup_num_tuples: f64,
    /// Whether equal keys are equal bit for bit, so that they can be deduplicated.
    pub allequalimage: bool,
}

/// The special space of a B-tree page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BtreeLinks {
    /// `l` for a leaf, `i` internal, `r` the root, `e` half-dead, `d` deleted, and from
    /// PostgreSQL 14 on `D` for a deleted internal page.
    pub r#type: char,
    /// The left sibling, or 0.
    pub btpo_prev: BlockNumber,
    /// The right sibling, or 0.
    pub btpo_next: BlockNumber,
    /// The level. Until PostgreSQL 13 a deleted page has a transaction id here.
    pub btpo_level: u32,
    /// The flags.
    pub btpo_flags: u16,
}

/// A hash index's metapage.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct HashMeta {
    /// The mark of a hash index.
    pub magic: u32,
    /// The hash index version.
    pub version: u32,
    /// The entries, as last counted.
    pub ntuples: f64,
    /// The entries for each bucket at which one is split.
    pub ffactor: u16,
    /// The bytes of a page between its header and its special space.
    pub bsize: u16,
    /// The highest bucket.
    pub maxbucket: u32,
    /// The split point at which overflow pages are allocated.
    pub ovflpoint: u32,
    /// The lowest overflow page that may be free.
    pub firstfree: u32,
    /// The bitmap pages.
    pub nmaps: u32,
}

/// The special space of a hash page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HashLinks {
    /// The page before it in its bucket. A bucket's first has the highest bucket at its last split.
    pub hasho_prevblkno: u32,
    /// The page after it, or 4294967295.
    pub hasho_nextblkno: u32,
    /// Its bucket.
    pub hasho_bucket: u32,
    /// 1 for an overflow page, 2 a bucket's first, 4 a bitmap; higher bits tell of splits.
    pub hasho_flag: u16,
    /// The mark of a hash page.
    pub hasho_page_id: u16,
}

/// The items of an index page.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageItems {
    /// Those that are not marked dead, with a B-tree's high key.
    pub live_items: usize,
    /// Those that are.
    pub dead_items: usize,
    /// Their mean size in bytes, rounded down.
    pub avg_item_size: usize,
    /// The bytes in the page.
    pub page_size: usize,
    /// The largest item that would fit.
    pub free_size: usize,
    /// Each of them.
    pub items: Vec<IndexItem>,
}

/// One item, as in `bt_page_items`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IndexItem {
    /// Its line pointer, counted from 1.
    pub itemoffset: u16,
    /// Its row. A B-tree's pivots and posting lists keep other things here.
    pub ctid: Tid,
    /// Its size in bytes.
    pub itemlen: usize,
    /// Whether it has NULLs.
    pub nulls: bool,
    /// Whether it has values whose length varies.
    pub vars: bool,
    /// Whether it is marked dead.
    pub dead: bool,
    /// All that follows its header.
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
            free_size: page.gap().saturating_sub(4),
            items,
        })
    }
}
