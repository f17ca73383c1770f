//! `pgstatindex`.

use pagefile::{BlockNumber, Fold, MajorVersion, Page, two_decimals};

use super::page::{BtreePage, Metapage, Role};
use crate::IndexPageError;
use crate::error::Inconsistency;

/// The columns of `pgstatindex`, under the server's names.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct BtreeStats {
    /// The B-tree version: 2, 3 or 4.
    pub version: u32,
    /// The level of the root; leaves are at 0.
    pub tree_level: u32,
    /// The size in bytes.
    pub index_size: u64,
    /// The root's block; 0 if there is none yet.
    pub root_block_no: BlockNumber,
    /// Pages above the leaves. As on the server, all-zero pages count here too.
    pub internal_pages: u64,
    /// Leaves, with or without entries.
    pub leaf_pages: u64,
    /// Half-dead pages: those whose deletion VACUUM has begun.
    pub empty_pages: u64,
    /// Deleted pages.
    pub deleted_pages: u64,
    /// The percentage of the leaves' space that is used, to two decimals; NaN without leaves.
    pub avg_leaf_density: f64,
    /// The percentage of leaves whose right sibling lies before them, to two decimals; NaN without
    /// leaves.
    pub leaf_fragmentation: f64,
    /// How many of `internal_pages` are all zeros. The server has no such column.
    pub zero_pages: u64,
}

/// Folds a B-tree's pages into [`BtreeStats`].
#[derive(Clone, Debug)]
pub(crate) struct BtreeFold {
    pg_version: MajorVersion,
    /// With the block size.
    metapage: Option<(Metapage, usize)>,
    internal: u64,
    leaves: u64,
    half_dead: u64,
    deleted: u64,
    zero: u64,
    skipped: u64,
    leaf_bytes: u64,
    free_leaf_bytes: u64,
    fragments: u64,
    /// The highest block that is anyone's sibling, and whose it is.
    farthest_link: (BlockNumber, BlockNumber),
    /// The level and block of the first page that is marked as the root. None is while the root splits.
    marked_root: Option<(u32, BlockNumber)>,
}

impl BtreeFold {
    /// A fold of no pages, which counts free space as `pg_version` does.
    pub fn new(pg_version: MajorVersion) -> Self {
        Self {
            pg_version,
            metapage: None,
            internal: 0,
            leaves: 0,
            half_dead: 0,
            deleted: 0,
            zero: 0,
            skipped: 0,
            leaf_bytes: 0,
            free_leaf_bytes: 0,
            fragments: 0,
            farthest_link: (0, 0),
            marked_root: None,
        }
    }

    fn block_count(&self) -> BlockNumber {
        let counted = self.internal + self.leaves + self.half_dead + self.deleted + self.zero;
        let blocks = 1 + counted + self.skipped;
        blocks.try_into().unwrap_or(BlockNumber::MAX)
    }
}

impl Fold for BtreeFold {
    type Error = IndexPageError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            self.metapage = Some((Metapage::parse(page)?, page.bytes().len()));
            return Ok(());
        }
        if page.is_new() {
            self.zero += 1;
            return Ok(());
        }
        let node = BtreePage::parse(page)?;
        match node.role {
            Role::Deleted => self.deleted += 1,
            Role::HalfDead => self.half_dead += 1,
            Role::Internal => self.internal += 1,
            Role::Leaf => {
                self.leaves += 1;
                self.leaf_bytes += page.contents().len() as u64;
                self.free_leaf_bytes += page.free_space(self.pg_version) as u64;
                self.fragments += u64::from(node.right_sibling().is_some_and(|next| next < block));
            }
        }
        if let Some(level) = node.root_level() {
            self.marked_root = self.marked_root.or(Some((level, block)));
        }
        if let Some(link) = node.left_sibling().max(node.right_sibling()) {
            self.farthest_link = self.farthest_link.max((link, block));
        }
        Ok(())
    }

    fn skip(&mut self, block: BlockNumber) {
        self.skipped += u64::from(block > 0);
    }

    fn merge(&mut self, next: Self) {
        self.metapage = self.metapage.or(next.metapage);
        self.internal += next.internal;
        self.leaves += next.leaves;
        self.half_dead += next.half_dead;
        self.deleted += next.deleted;
        self.zero += next.zero;
        self.skipped += next.skipped;
        self.leaf_bytes += next.leaf_bytes;
        self.free_leaf_bytes += next.free_leaf_bytes;
        self.fragments += next.fragments;
        self.marked_root = self.marked_root.or(next.marked_root);
        self.farthest_link = self.farthest_link.max(next.farthest_link);
    }
}

impl BtreeFold {
    pub fn finish(&self) -> Result<BtreeStats, Inconsistency> {
        let (Metapage { version, root, level }, block_size) =
            self.metapage.ok_or(IndexPageError::NoMetapage)?;
        let block_count = self.block_count();
        if root >= block_count {
            return Err(Inconsistency::RootPastEnd { root, block_count });
        }
        if level >= block_count {
            return Err(IndexPageError::MetapageField { name: "level", value: level }.into());
        }
        // The order of the operations is the server's, as it decides the last bit. 0 / 0 is NaN.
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

    /// A page that the others contradict, and how.
    pub fn contradiction(&self) -> Option<(BlockNumber, Inconsistency)> {
        let ((referred, block), block_count) = (self.farthest_link, self.block_count());
        if referred >= block_count {
            return Some((block, Inconsistency::ReferencePastEnd { referred, block_count }));
        }
        let ((metapage, _), (level, root)) = (self.metapage?, self.marked_root?);
        ((metapage.level, metapage.root) != (level, root))
            .then_some((0, Inconsistency::OtherRoot { root, level }))
    }

    /// No checksum shows that pages were overwritten with zeros, and the figures are still the server's.
    pub fn sign_of_lost_pages(&self) -> Option<Inconsistency> {
        (self.zero > 0).then_some(Inconsistency::ZeroPages(self.zero))
    }
}
