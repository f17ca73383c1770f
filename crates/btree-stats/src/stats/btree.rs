//! The statistics of `pgstatindex`. They follow `pgstatindex_impl`.

use pagefile::format::btree::{BtreeMeta, BtreePage, BtreeRole};
use pagefile::{BlockNumber, MajorVersion, Page, two_decimals};

use crate::{Inconsistency, IndexPageError};

/// The columns of `pgstatindex`, under the server's names.
#[derive(Clone, Copy, Debug, PartialEq)]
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

/// Folds a B-tree's pages into [`BtreeStats`].
#[derive(Clone, Debug, Default)]
pub(super) struct BtreeFold {
    /// The metapage and the block size.
    metapage: Option<(BtreeMeta, usize)>,
    internal: u64,
    leaves: u64,
    half_dead: u64,
    deleted: u64,
    zero: u64,
    leaf_bytes: u64,
    free_leaf_bytes: u64,
    fragments: u64,
    /// The highest block that any sibling link points to, and the block that has this link.
    highest_link: (BlockNumber, BlockNumber),
    /// The level and block of the first page that is marked as the root. No page is marked while
    /// the root is being split.
    marked_root: Option<(u32, BlockNumber)>,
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
            self.zero += 1;
            return Ok(());
        }
        let node = BtreePage::parse(page)?;
        match node.role {
            BtreeRole::Deleted => self.deleted += 1,
            BtreeRole::HalfDead => self.half_dead += 1,
            BtreeRole::Internal => self.internal += 1,
            BtreeRole::Leaf => {
                self.leaves += 1;
                self.leaf_bytes += page.contents().len() as u64;
                self.free_leaf_bytes += page.free_space(version) as u64;
                self.fragments += u64::from(node.right_sibling().is_some_and(|next| next < block));
            }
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
        self.internal += next.internal;
        self.leaves += next.leaves;
        self.half_dead += next.half_dead;
        self.deleted += next.deleted;
        self.zero += next.zero;
        self.leaf_bytes += next.leaf_bytes;
        self.free_leaf_bytes += next.free_leaf_bytes;
        self.fragments += next.fragments;
        self.marked_root = self.marked_root.or(next.marked_root);
        self.highest_link = self.highest_link.max(next.highest_link);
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
        let fragmented_percent = self.fragments as f64 / self.leaves as f64 * 100.0;
        Ok(BtreeStats {
            version,
            tree_level: level,
            index_size: u64::from(block_count) * block_size as u64,
            root_block_no: root,
            internal_pages: self.internal + self.zero,
            leaf_pages: self.leaves,
            empty_pages: self.half_dead,
            deleted_pages: self.deleted,
            avg_leaf_density: two_decimals(100.0 - free_percent),
            leaf_fragmentation: two_decimals(fragmented_percent),
            zero_pages: self.zero,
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

    /// Returns a warning if there are all-zero pages. A checksum cannot show whether they were
    /// overwritten, and the figures still equal the server's, so this is not reported as damage.
    pub fn sign_of_lost_pages(&self) -> Option<String> {
        (self.zero > 0).then(|| {
            format!(
                "{} of its pages are all zeros, and are counted as internal pages, as on the \
                 server; a crash can leave such pages, but so can a failed copy",
                self.zero
            )
        })
    }
}
