//! Decodes one page of an index field by field, with the names that the `pageinspect` extension
//! uses.

use pagefile::format::btree::{
    BTP_HAS_FULLXID, BTP_LEAF, BTP_ROOT, BtreeMeta, BtreeOpaque, BtreePage, BtreeRole,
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
        /// The special space.
        links: BtreeLinks,
        /// The items. A deleted page has none.
        items: PageItems,
    },
    /// A hash index's metapage, as `hash_metapage_info` shows it.
    HashMeta(HashMeta),
    /// Any other hash page, as `hash_page_stats` shows it.
    #[non_exhaustive]
    Hash {
        /// The special space.
        links: HashLinks,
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
            (AccessMethod::Hash, 0) => Self::hash_metapage(HashMetaData::of(page)?),
            (AccessMethod::Hash, _) => Self::hash(page)?,
            (AccessMethod::Gin, 0) => Self::GinMeta(GinStats::parse(page)?),
            _ => return Ok(None),
        }))
    }

    /// The letters follow `GetBTPageStatistics`.
    fn btree(page: Page<'_>) -> Result<Self, IndexPageError> {
        let (role, opaque) = (BtreePage::parse(page)?.role, BtreeOpaque::of(page)?);
        let flags = opaque.btpo_flags.get();
        let links = BtreeLinks {
            r#type: match role {
                BtreeRole::Deleted if flags & (BTP_LEAF | BTP_HAS_FULLXID) == BTP_HAS_FULLXID => {
                    'D'
                }
                BtreeRole::Deleted => 'd',
                BtreeRole::HalfDead => 'e',
                BtreeRole::Leaf => 'l',
                BtreeRole::Internal if flags & BTP_ROOT != 0 => 'r',
                BtreeRole::Internal => 'i',
            },
            btpo_prev: opaque.btpo_prev.get(),
            btpo_next: opaque.btpo_next.get(),
            btpo_level: opaque.btpo_level.get(),
            btpo_flags: flags,
        };
        // A deleted page may store a transaction ID in place of its items.
        Ok(Self::Btree { links, items: PageItems::of(page, role != BtreeRole::Deleted)? })
    }

    fn hash_metapage(raw: &HashMetaData) -> Self {
        Self::HashMeta(HashMeta {
            magic: raw.hashm_magic.get(),
            version: raw.hashm_version.get(),
            ntuples: raw.hashm_ntuples.get(),
            ffactor: raw.hashm_ffactor.get(),
            bsize: raw.hashm_bsize.get(),
            maxbucket: raw.hashm_maxbucket.get(),
            ovflpoint: raw.hashm_ovflpoint.get(),
            firstfree: raw.hashm_firstfree.get(),
            nmaps: raw.hashm_nmaps.get(),
        })
    }

    fn hash(page: Page<'_>) -> Result<Self, IndexPageError> {
        let (raw, role) = HashOpaque::of(page)?;
        let links = HashLinks {
            hasho_prevblkno: raw.hasho_prevblkno.get(),
            hasho_nextblkno: raw.hasho_nextblkno.get(),
            hasho_bucket: raw.hasho_bucket.get(),
            hasho_flag: raw.hasho_flag.get(),
            hasho_page_id: raw.hasho_page_id.get(),
        };
        Ok(Self::Hash { links, items: PageItems::of(page, role.has_entries())? })
    }
}

/// The special space of a B-tree page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BtreeLinks {
    /// The kind of page: `l` for a leaf, `i` for an internal page, `r` for a root that is not a
    /// leaf, `e` for a half-dead page and `d` for a deleted page. Since PostgreSQL 14, a deleted
    /// internal page has `D`.
    pub r#type: char,
    /// The block of the left sibling, or 0 if there is none.
    pub btpo_prev: BlockNumber,
    /// The block of the right sibling, or 0 if there is none.
    pub btpo_next: BlockNumber,
    /// The level of the page. In PostgreSQL 13 and earlier, a deleted page has a transaction ID
    /// here.
    pub btpo_level: u32,
    /// The `BTP_*` flags.
    pub btpo_flags: u16,
}

/// A hash index's metapage.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct HashMeta {
    /// The magic number of a hash index.
    pub magic: u32,
    /// The hash index version.
    pub version: u32,
    /// The number of entries when they were last counted.
    pub ntuples: f64,
    /// The average number of entries per bucket above which a bucket is split.
    pub ffactor: u16,
    /// The number of bytes between a page's header and its special space.
    pub bsize: u16,
    /// The number of the highest bucket.
    pub maxbucket: u32,
    /// The split point at which overflow pages are currently allocated.
    pub ovflpoint: u32,
    /// The number of the lowest overflow page that may be free.
    pub firstfree: u32,
    /// The number of bitmap pages.
    pub nmaps: u32,
}

/// The special space of a hash page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HashLinks {
    /// The previous page in the bucket's chain. In a bucket's primary page, this is instead the
    /// number of the highest bucket at the time when this bucket was last split.
    pub hasho_prevblkno: u32,
    /// The next page in the bucket's chain, or 4294967295 if there is none.
    pub hasho_nextblkno: u32,
    /// The number of the bucket that the page belongs to.
    pub hasho_bucket: u32,
    /// The kind of page: 1 for an overflow page, 2 for a bucket's primary page and 4 for a bitmap
    /// page. Higher bits record the progress of a split.
    pub hasho_flag: u16,
    /// The ID that marks a page of a hash index.
    pub hasho_page_id: u16,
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
