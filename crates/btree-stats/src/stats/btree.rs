//! The statistics of a B-tree.

use pagefile::format::btree::{BtreeMeta, BtreePage, BtreeRole};
use pagefile::{BlockNumber, MajorVersion, Page, two_decimals};

use super::links::LinkBalance;
use crate::{Inconsistency, IndexPageError};

/// The columns of `pgstatindex`, under the server's names. They follow `pgstatindex_impl`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct BtreeStats {
    /// The B-tree version: 2, 3 or 4.
    pub version: u32,
    /// The level of the root. Leaves are on level 0.
    pub tree_level: u32,
    /// The size of the index in bytes.
    pub index_size: u64,
    /// The block of the root, or 0 if there is no root yet.
    pub root_block_no: BlockNumber,
    /// The number of pages above the leaves. As on the server, all-zero pages are counted here too.
    pub internal_pages: u64,
    /// The number of leaves, with or without entries.
    pub leaf_pages: u64,
    /// The number of half-dead pages, which `VACUUM` has begun to delete.
    pub empty_pages: u64,
    /// The number of deleted pages.
    pub deleted_pages: u64,
    /// The percentage of the space in the leaves that is used, rounded to two decimals. It is NaN
    /// if there are no leaves.
    pub avg_leaf_density: f64,
    /// The percentage of leaves whose right sibling is at a lower block number, rounded to two
    /// decimals. It is NaN if there are no leaves.
    pub leaf_fragmentation: f64,
    /// How many of the `internal_pages` are all zeros. The server has no such column.
    pub zero_pages: u64,
}

impl BtreeStats {
    /// Adds the counters of another index, such as another partition. The other fields do not change.
    pub fn add_counters(&mut self, other: &Self) {
        self.index_size += other.index_size;
        self.internal_pages += other.internal_pages;
        self.leaf_pages += other.leaf_pages;
        self.empty_pages += other.empty_pages;
        self.deleted_pages += other.deleted_pages;
        self.zero_pages += other.zero_pages;
    }
}

/// Folds a B-tree's pages into [`BtreeStats`].
#[derive(Clone, Debug, Default)]
pub(super) struct BtreeFold {
    /// The metapage and the block size.
    metapage: Option<(BtreeMeta, usize)>,
    /// The numbers of pages so far. The other fields are filled in at the end.
    sums: BtreeStats,
    leaf_bytes: u64,
    free_leaf_bytes: u64,
    fragments: u64,
    /// The highest block that any sibling link points to, and the block that has this link.
    highest_link: (BlockNumber, BlockNumber),
    /// The level and block of the first page that is marked as the root. No page is marked while
    /// the root is being split.
    marked_root: Option<(u32, BlockNumber)>,
    siblings: LinkBalance,
    /// One bit for each level that has a page.
    levels: u64,
}

impl BtreeFold {
    /// Counts free space as a server of `version` does.
    #[inline]
    pub fn add(
        &mut self,
        block: BlockNumber,
        page: Page<'_>,
        version: MajorVersion,
    ) -> Result<(), IndexPageError> {
        if block == 0 {
            self.metapage = Some((BtreeMeta::parse(page)?, page.bytes().len()));
            return Ok(());
        } else if page.is_new() {
            self.sums.zero_pages += 1;
            self.sums.internal_pages += 1;
            return Ok(());
        }
        let node = BtreePage::parse(page)?;
        match node.role {
            BtreeRole::Deleted => self.sums.deleted_pages += 1,
            BtreeRole::HalfDead => self.sums.empty_pages += 1,
            BtreeRole::Internal => self.sums.internal_pages += 1,
            BtreeRole::Leaf => {
                self.sums.leaf_pages += 1;
                self.leaf_bytes += page.contents().len() as u64;
                self.free_leaf_bytes += page.free_space(version) as u64;
                self.fragments += u64::from(node.right_sibling().is_some_and(|next| next < block));
            }
        }
        if let Some(level) = node.level() {
            self.siblings.add(block, (node.left_sibling(), node.right_sibling()));
            self.levels |= 1 << level.min(u64::BITS - 1);
        }
        if let Some(level) = node.root_level() {
            self.marked_root = self.marked_root.or(Some((level, block)));
        }
        if let Some(link) = node.left_sibling().max(node.right_sibling()) {
            self.highest_link = self.highest_link.max((link, block));
        }
        Ok(())
    }

    pub fn merge(&mut self, next: Self) {
        self.metapage = self.metapage.or(next.metapage);
        self.sums.add_counters(&next.sums);
        self.leaf_bytes += next.leaf_bytes;
        self.free_leaf_bytes += next.free_leaf_bytes;
        self.fragments += next.fragments;
        self.marked_root = self.marked_root.or(next.marked_root);
        self.highest_link = self.highest_link.max(next.highest_link);
        self.siblings.merge(next.siblings);
        self.levels |= next.levels;
    }

    pub fn figures(&self, block_count: BlockNumber) -> Result<BtreeStats, Inconsistency> {
        let (BtreeMeta { version, root, level, .. }, block_size) =
            self.metapage.ok_or(IndexPageError::NoMetapage)?;
        if root >= block_count {
            return Err(Inconsistency::RootPastEnd { root, block_count });
        }
        if level >= block_count {
            return Err(IndexPageError::MetapageField { name: "level", value: level }.into());
        }
        // The operations are in the same order as in `pgstatindex_impl`, because the order affects
        // the last bit of the result. Without leaves, 0 / 0 gives NaN, as on the server.
        let free_percent = self.free_leaf_bytes as f64 / self.leaf_bytes as f64 * 100.0;
        let fragmented_percent = self.fragments as f64 / self.sums.leaf_pages as f64 * 100.0;
        Ok(BtreeStats {
            version,
            tree_level: level,
            index_size: u64::from(block_count) * block_size as u64,
            root_block_no: root,
            avg_leaf_density: two_decimals(100.0 - free_percent),
            leaf_fragmentation: two_decimals(fragmented_percent),
            ..self.sums
        })
    }

    /// Checks that no link points past the end, and that the metapage points to the root.
    pub fn check_links(&self, block_count: BlockNumber) -> Result<(), Inconsistency> {
        let (referred, from) = self.highest_link;
        match self.metapage.zip(self.marked_root) {
            _ if referred >= block_count => {
                Err(Inconsistency::ReferencePastEnd { from, referred, block_count })
            }
            Some(((meta, _), (level, root))) if (meta.level, meta.root) != (level, root) => {
                Err(Inconsistency::OtherRoot { root, level })
            }
            _ => Ok(()),
        }
    }

    pub fn zero_pages(&self) -> u64 {
        self.sums.zero_pages
    }

    /// Whether the tree has all its pages. A crash can leave all-zero pages, but no link leads to
    /// those.
    pub fn is_complete(&self) -> bool {
        let levels = self.metapage.filter(|it| it.0.root != 0).map_or(0, |it| it.0.level + 1);
        self.siblings.is_even() && self.levels.trailing_ones() >= levels
    }
}
