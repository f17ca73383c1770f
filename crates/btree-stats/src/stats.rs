//! The statistics of `pgstatindex`, `pgstathashindex` and `pgstatginindex`, and one fold for them.

use std::sync::Arc;

use pagefile::format::btree::{BtreeMeta, BtreePage, BtreeRole};
use pagefile::format::gin;
use pagefile::format::gin::{GIN_META, GinMetaData, GinOpaque};
use pagefile::format::hash::{HashMetaData, HashOpaque, HashRole, MAGIC, VERSION, buckets_at};
use pagefile::format::index_page::NO_BLOCK;
use pagefile::{
    BlockNumber, Findings, Fold, Fork, MajorVersion, Page, Problem, ProblemKind, two_decimals,
};

use crate::{AccessMethod, IndexPageError};

/// The statistics of an index.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum IndexStats {
    /// The result of `pgstatindex`.
    Btree(BtreeStats),
    /// The result of `pgstathashindex`.
    Hash(HashStats),
    /// The result of `pgstatginindex`.
    Gin(GinStats),
}

/// The columns of `pgstatginindex`, under the server's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GinStats {
    /// The GIN version.
    pub version: u32,
    /// The number of pages in the pending list.
    pub pending_pages: u32,
    /// The number of table rows in the pending list.
    pub pending_tuples: i64,
}

impl GinStats {
    /// A GIN index never shrinks, so the counts of the last `VACUUM` are a lower bound.
    fn last_block(raw: &GinMetaData) -> BlockNumber {
        let counted = raw.n_entry_pages.get().saturating_add(raw.n_data_pages.get());
        counted.max(if raw.tail.get() == NO_BLOCK { 0 } else { raw.tail.get() })
    }

    pub(crate) fn parse(page: Page<'_>) -> Result<Self, IndexPageError> {
        if !GinOpaque::of(page).is_ok_and(|it| it.flags == GIN_META) {
            return Err(IndexPageError::NoMetapage);
        }
        let raw = GinMetaData::of(page)?;
        match raw.gin_version.get() {
            version @ ..=gin::VERSION => Ok(Self {
                version,
                pending_pages: raw.n_pending_pages.get(),
                pending_tuples: raw.n_pending_heap_tuples.get(),
            }),
            version => Err(IndexPageError::Version(version)),
        }
    }
}

/// Folds an index's pages into [`IndexStats`]. The pages can come from anywhere:
///
/// ```
/// use btree_stats::pagefile::{Fold, MajorVersion, Page};
/// use btree_stats::{AccessMethod, IndexFold, IndexStats};
///
/// # let bytes = std::fs::read(testkit::fixtures::for_major(18).path("ordered"))?;
/// let mut fold = IndexFold::new(AccessMethod::Btree, MajorVersion(18)).unwrap();
/// for (block, page) in (0..).zip(bytes.chunks(8192)) {
///     fold.add(block, Page::parse(page)?)?;
/// }
/// let IndexStats::Btree(stats) = fold.stats()? else { unreachable!() };
/// assert_eq!(stats.index_size, bytes.len() as u64);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct IndexFold {
    method: MethodFold,
    version: MajorVersion,
    /// The numbers of blocks after the metapage.
    added: u64,
    skipped: u64,
}

#[derive(Clone, Debug)]
enum MethodFold {
    Btree(BtreeFold),
    Hash(HashFold),
    /// Like `pgstatginindex_internal`, these statistics need only the metapage.
    /// They come with the last block that the metapage implies.
    Gin(Option<(GinStats, BlockNumber)>),
}

impl IndexFold {
    /// Creates an empty fold that counts as a server of `version` does. Returns `None` if there are
    /// no statistics for `method`.
    pub fn new(method: AccessMethod, version: MajorVersion) -> Option<Self> {
        let method = match method {
            AccessMethod::Btree => MethodFold::Btree(BtreeFold::default()),
            AccessMethod::Hash => MethodFold::Hash(HashFold::default()),
            AccessMethod::Gin => MethodFold::Gin(None),
            _ => return None,
        };
        Some(Self { method, version, added: 0, skipped: 0 })
    }

    fn block_count(&self) -> BlockNumber {
        (1 + self.added + self.skipped).try_into().unwrap_or(BlockNumber::MAX)
    }

    /// Returns the part of the index that the statistics need. That is the metapage of a GIN index,
    /// and all of any other index.
    pub fn part_to_read(&self, fork: &Arc<Fork>) -> Arc<Fork> {
        match self.method {
            MethodFold::Gin(_) => Arc::new(fork.first_blocks(1)),
            _ => Arc::clone(fork),
        }
    }

    /// Returns the statistics. Call this after every block from 0 on has been added, skipped or
    /// merged in. The figures leave out the blocks that were skipped.
    ///
    /// # Errors
    /// If the metapage is missing, or the pages contradict each other.
    pub fn stats(&self) -> Result<IndexStats, Inconsistency> {
        let stats = self.figures()?;
        match &self.method {
            MethodFold::Btree(fold) => fold.check_links(self.block_count())?,
            MethodFold::Hash(fold) => fold.check_length(self.block_count())?,
            MethodFold::Gin(_) => {}
        }
        let (is_complete, zero_pages) = match &self.method {
            MethodFold::Btree(fold) => (fold.is_complete(), fold.sums.zero_pages),
            MethodFold::Hash(fold) => (fold.is_complete(), fold.sums.zero_pages),
            MethodFold::Gin(_) => (true, 0),
        };
        match is_complete || self.skipped > 0 {
            true => Ok(stats),
            false => Err(Inconsistency::BrokenLinks { zero_pages }),
        }
    }

    /// Like [`stats`](Self::stats), for the pages of `fork`. Contradictions between pages are added
    /// to `findings`.
    ///
    /// Returns `None` if `findings` has a problem. It also returns `None` if the index was copied
    /// from a running server before its metapage or its root had been written. The last entry of
    /// `findings.doubts` then says so.
    pub fn finish(&self, fork: &Fork, findings: &mut Findings) -> Option<IndexStats> {
        if !findings.problems.is_empty() {
            return None;
        }
        let stats = match (&self.method, fork.stored_block_count()) {
            (&MethodFold::Gin(Some((_, referred))), block_count) if referred >= block_count => {
                Err(Inconsistency::ReferencePastEnd { from: 0, referred, block_count })
            }
            _ => self.stats(),
        };
        match stats {
            Ok(stats) => return Some(stats),
            // Any page split during a copy gives this.
            Err(Inconsistency::BrokenLinks { .. }) if !fork.trust().is_exact() => {}
            Err(error @ Inconsistency::Metapage(why)) if why != IndexPageError::NoMetapage => {
                findings.problems.push(error.in_fork(fork));
            }
            Err(error) => findings.push(error.in_fork(fork), fork.trust()),
        }
        self.figures().ok().filter(|_| findings.problems.is_empty())
    }

    fn figures(&self) -> Result<IndexStats, Inconsistency> {
        Ok(match &self.method {
            MethodFold::Btree(fold) => IndexStats::Btree(fold.figures(self.block_count())?),
            MethodFold::Hash(fold) => IndexStats::Hash(fold.figures()?),
            MethodFold::Gin(stats) => IndexStats::Gin(stats.ok_or(IndexPageError::NoMetapage)?.0),
        })
    }
}

impl Fold for IndexFold {
    type Error = IndexPageError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        match &mut self.method {
            // An all-zero metapage may not have been written yet. `finish` decides whether it is
            // damage.
            _ if block == 0 && page.is_new() => Ok(()),
            MethodFold::Btree(fold) => fold.add(block, page, self.version),
            MethodFold::Hash(fold) => fold.add(block, page),
            MethodFold::Gin(stats) if block == 0 => {
                *stats =
                    Some((GinStats::parse(page)?, GinStats::last_block(GinMetaData::of(page)?)));
                Ok(())
            }
            MethodFold::Gin(_) => Ok(()),
        }?;
        self.added += u64::from(block > 0);
        Ok(())
    }

    fn skip(&mut self, block: BlockNumber) {
        self.skipped += u64::from(block > 0);
    }

    /// # Panics
    /// If the folds are of different access methods.
    fn merge(&mut self, next: Self) {
        self.added += next.added;
        self.skipped += next.skipped;
        match (&mut self.method, next.method) {
            (MethodFold::Btree(fold), MethodFold::Btree(next)) => fold.merge(next),
            (MethodFold::Hash(fold), MethodFold::Hash(next)) => fold.merge(next),
            (MethodFold::Gin(stats), MethodFold::Gin(next)) => *stats = stats.or(next),
            _ => panic!("folds of different access methods cannot be merged"),
        }
    }
}

/// A checksum of the links between pages, which needs no memory for them. The page at one end of a
/// link adds it, and the page at the other end subtracts it, so a page that is lost or out of date
/// leaves a rest.
#[derive(Clone, Copy, Debug, Default)]
struct LinkBalance(u64);

impl LinkBalance {
    /// `ends` are the blocks before and after `block` in its chain.
    #[inline]
    fn add(&mut self, block: BlockNumber, (before, after): (Option<u32>, Option<u32>)) {
        let hash = |from: u32, to: u32| {
            let mixed = (u64::from(from) << 32 | u64::from(to)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            mixed ^ mixed >> 29
        };
        let sum = self.0.wrapping_add(after.map_or(0, |after| hash(block, after)));
        self.0 = sum.wrapping_sub(before.map_or(0, |before| hash(before, block)));
    }

    fn merge(&mut self, next: Self) {
        self.0 = self.0.wrapping_add(next.0);
    }
}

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
struct BtreeFold {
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

    /// Whether the tree has all its pages. A crash can leave all-zero pages, but no link leads to
    /// those.
    pub fn is_complete(&self) -> bool {
        let levels = self.metapage.filter(|it| it.0.root != 0).map_or(0, |it| it.0.level + 1);
        self.siblings.0 == 0 && self.levels.trailing_ones() >= levels
    }
}

/// The columns of `pgstathashindex`, under the server's names. They follow `GetHashPageStats`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct HashStats {
    /// The hash index version.
    pub version: u32,
    /// The number of primary bucket pages.
    pub bucket_pages: u64,
    /// The number of overflow pages.
    pub overflow_pages: u64,
    /// The number of bitmap pages, which record the overflow pages that are free.
    pub bitmap_pages: u64,
    /// The number of freed overflow pages, plus the pages that are reserved for future buckets.
    pub unused_pages: u64,
    /// The number of entries that are not marked dead.
    pub live_items: u64,
    /// The number of entries that are marked dead.
    pub dead_items: u64,
    /// The percentage of free space on all pages except the metapage and the bitmap pages. It is
    /// not rounded.
    pub free_percent: f64,
    /// How many of the `unused_pages` are all zeros, which is normal. The server has no such
    /// column.
    pub zero_pages: u64,
}

impl HashStats {
    /// Adds the counters of another index, such as another partition. The other fields do not change.
    pub fn add_counters(&mut self, other: &Self) {
        self.bucket_pages += other.bucket_pages;
        self.overflow_pages += other.overflow_pages;
        self.bitmap_pages += other.bitmap_pages;
        self.unused_pages += other.unused_pages;
        self.live_items += other.live_items;
        self.dead_items += other.dead_items;
        self.zero_pages += other.zero_pages;
    }
}

#[derive(Clone, Copy, Debug)]
struct Metapage {
    /// The number of bytes between a page's header and its special space.
    page_capacity: u16,
    /// The last block that has been allocated.
    last_block: BlockNumber,
    buckets: u64,
    bitmap_pages: u64,
}

impl Metapage {
    fn parse(page: Page<'_>) -> Result<Self, IndexPageError> {
        let raw = HashMetaData::of(page)?;
        let (page_capacity, split_point) = (raw.hashm_bsize.get(), raw.hashm_ovflpoint.get());
        match (raw.hashm_magic.get(), raw.hashm_version.get()) {
            (MAGIC, VERSION) => {}
            (MAGIC, version) => return Err(IndexPageError::Version(version)),
            (magic, _) => return Err(IndexPageError::Magic(magic)),
        }
        if usize::from(page_capacity) != page.contents().len() {
            return Err(IndexPageError::MetapageField {
                name: "page size",
                value: page_capacity.into(),
            });
        }
        let spares = raw.hashm_spares.get(split_point as usize);
        let last_block = spares
            .and_then(|spares| (buckets_at(split_point) + u64::from(spares.get())).try_into().ok())
            .ok_or(IndexPageError::MetapageField { name: "split point", value: split_point })?;
        let buckets = u64::from(raw.hashm_maxbucket.get()) + 1;
        Ok(Self { page_capacity, last_block, buckets, bitmap_pages: raw.hashm_nmaps.get().into() })
    }
}

/// Folds a hash index's pages into [`HashStats`].
#[derive(Clone, Debug, Default)]
struct HashFold {
    metapage: Option<Metapage>,
    /// The numbers of pages and items so far. The other fields are filled in at the end.
    sums: HashStats,
    free_bytes: u64,
    chains: LinkBalance,
}

impl HashFold {
    #[inline]
    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            self.metapage = Some(Metapage::parse(page)?);
            return Ok(());
        } else if page.is_new() {
            self.sums.zero_pages += 1;
            self.sums.unused_pages += 1;
            return Ok(());
        }
        let (opaque, role) = HashOpaque::of(page)?;
        match role {
            HashRole::Meta => return Err(IndexPageError::Flags(opaque.hasho_flag.get())),
            HashRole::Unused => self.sums.unused_pages += 1,
            HashRole::Bitmap => self.sums.bitmap_pages += 1,
            HashRole::Bucket => self.sums.bucket_pages += 1,
            HashRole::Overflow => self.sums.overflow_pages += 1,
        }
        if role.has_entries() {
            let dead: u32 = page.line_pointers().map(|pointer| u32::from(pointer.is_dead())).sum();
            self.sums.dead_items += u64::from(dead);
            self.sums.live_items += page.line_pointers().len() as u64 - u64::from(dead);
            self.free_bytes += page.gap() as u64;
            let before = (role == HashRole::Overflow).then(|| opaque.hasho_prevblkno.get());
            let after = Some(opaque.hasho_nextblkno.get()).filter(|&it| it != NO_BLOCK);
            self.chains.add(block, (before, after));
        }
        Ok(())
    }

    pub fn merge(&mut self, next: Self) {
        self.metapage = self.metapage.or(next.metapage);
        self.sums.add_counters(&next.sums);
        self.free_bytes += next.free_bytes;
        self.chains.merge(next.chains);
    }

    pub fn figures(&self) -> Result<HashStats, Inconsistency> {
        let metapage = self.metapage.ok_or(IndexPageError::NoMetapage)?;
        let (capacity, sums) = (u64::from(metapage.page_capacity), self.sums);
        let free = self.free_bytes + sums.unused_pages * capacity;
        let total = (sums.bucket_pages + sums.overflow_pages + sums.unused_pages) * capacity;
        let free_percent = if total == 0 { 0.0 } else { 100.0 * free as f64 / total as f64 };
        Ok(HashStats { version: VERSION, free_percent, ..sums })
    }

    /// Whether every page is there that the metapage or a bucket's chain refers to.
    pub fn is_complete(&self) -> bool {
        let HashStats { bucket_pages, bitmap_pages, .. } = self.sums;
        let has_all = |it: Metapage| bucket_pages >= it.buckets && bitmap_pages >= it.bitmap_pages;
        self.chains.0 == 0 && self.metapage.is_some_and(has_all)
    }

    /// Checks that the file has the last block that the metapage has allocated.
    pub fn check_length(&self, block_count: BlockNumber) -> Result<(), Inconsistency> {
        let referred = self.metapage.ok_or(IndexPageError::NoMetapage)?.last_block;
        let error = Inconsistency::ReferencePastEnd { from: 0, referred, block_count };
        if referred < block_count { Ok(()) } else { Err(error) }
    }
}

/// A contradiction between the pages of an index, which is found after all of them have been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Inconsistency {
    /// The metapage is missing, or has an impossible value.
    #[error(transparent)]
    Metapage(#[from] IndexPageError),
    /// The index has no pages.
    #[error("the file is empty, but an index always has a first page")]
    Empty,
    /// Block 0 is all zeros.
    #[error("the first page is all zeros, but it should be a metapage or a root page")]
    ZeroFirstPage,
    /// The metapage points to a block that does not exist.
    #[error("the root, block {root}, lies past the end of the index ({block_count} blocks)")]
    RootPastEnd {
        /// The block that the metapage points to.
        root: BlockNumber,
        /// The number of blocks in the index.
        block_count: BlockNumber,
    },
    /// The metapage does not point to the page that is marked as the root.
    #[error(
        "the root is block {root} at level {level}, but the metapage has another block or level"
    )]
    OtherRoot {
        /// The block that is marked as the root.
        root: BlockNumber,
        /// The level of that block.
        level: u32,
    },
    /// Some pages are not what the links to them say.
    #[error(
        "the links between its pages are broken, so some are lost or out of date ({zero_pages} are all zeros)"
    )]
    BrokenLinks {
        /// The number of pages that are all zeros.
        zero_pages: u64,
    },
    /// A page refers to a block that does not exist.
    #[error(
        "it refers to block {referred}, but the index has only {block_count} blocks: the file may \
         be truncated, or its last segment may be missing"
    )]
    ReferencePastEnd {
        /// The block that has the link.
        from: BlockNumber,
        /// The block that the link points to.
        referred: BlockNumber,
        /// The number of blocks in the index.
        block_count: BlockNumber,
    },
}

impl Inconsistency {
    /// Describes this as a problem of `fork`, with its block and kind.
    pub fn in_fork(self, fork: &Fork) -> Problem {
        let (block, kind) = match self {
            Self::Empty => (None, ProblemKind::FileLength),
            Self::BrokenLinks { .. } => (None, ProblemKind::Structure),
            Self::Metapage(_) | Self::ZeroFirstPage => (Some(0), ProblemKind::InvalidPage),
            Self::RootPastEnd { .. } | Self::OtherRoot { .. } => (Some(0), ProblemKind::Structure),
            Self::ReferencePastEnd { from, .. } => (Some(from), ProblemKind::Structure),
        };
        fork.problem(block, self).with_kind(kind)
    }
}
