//! The statistics of a hash index.

use pagefile::format::hash::{HashMetaData, HashOpaque, HashRole, MAGIC, VERSION, buckets_at};
use pagefile::format::index_page::NO_BLOCK;
use pagefile::{BlockNumber, Page};

use super::links::LinkBalance;
use crate::{Inconsistency, IndexPageError};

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
pub(super) struct HashFold {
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

    pub fn zero_pages(&self) -> u64 {
        self.sums.zero_pages
    }

    /// Whether every page is there that the metapage or a bucket's chain refers to.
    pub fn is_complete(&self) -> bool {
        let HashStats { bucket_pages, bitmap_pages, .. } = self.sums;
        let has_all = |it: Metapage| bucket_pages >= it.buckets && bitmap_pages >= it.bitmap_pages;
        self.chains.is_even() && self.metapage.is_some_and(has_all)
    }

    /// Checks that the file has the last block that the metapage has allocated.
    pub fn check_length(&self, block_count: BlockNumber) -> Result<(), Inconsistency> {
        let referred = self.metapage.ok_or(IndexPageError::NoMetapage)?.last_block;
        let error = Inconsistency::ReferencePastEnd { from: 0, referred, block_count };
        if referred < block_count { Ok(()) } else { Err(error) }
    }
}
