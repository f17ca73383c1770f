//! The statistics of a hash index. They follow `pgstathashindex` and `GetHashPageStats`.

use pagefile::format::hash::{HashMetaData, HashOpaque, HashRole, MAGIC, VERSION, buckets_at};
use pagefile::{BlockNumber, Page};

use crate::{Inconsistency, IndexPageError};

/// The columns of `pgstathashindex`, under the server's names.
#[derive(Clone, Copy, Debug, PartialEq)]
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

#[derive(Clone, Copy, Debug)]
struct Metapage {
    /// The number of bytes between a page's header and its special space.
    page_capacity: u16,
    /// The last block that has been allocated.
    last_block: BlockNumber,
    buckets: u64,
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
        Ok(Self { page_capacity, last_block, buckets })
    }
}

/// Folds a hash index's pages into [`HashStats`].
#[derive(Clone, Debug, Default)]
pub(super) struct HashFold {
    metapage: Option<Metapage>,
    buckets: u64,
    overflows: u64,
    bitmaps: u64,
    freed: u64,
    zero: u64,
    items: u64,
    dead_items: u64,
    free_bytes: u64,
}

impl HashFold {
    #[inline]
    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            self.metapage = Some(Metapage::parse(page)?);
            return Ok(());
        } else if page.is_new() {
            self.zero += 1;
            return Ok(());
        }
        let (opaque, role) = HashOpaque::of(page)?;
        match role {
            HashRole::Meta => return Err(IndexPageError::Flags(opaque.hasho_flag.get())),
            HashRole::Unused => self.freed += 1,
            HashRole::Bitmap => self.bitmaps += 1,
            HashRole::Bucket => self.buckets += 1,
            HashRole::Overflow => self.overflows += 1,
        }
        if role.has_entries() {
            self.items += page.line_pointers().len() as u64;
            let dead: u32 = page.line_pointers().map(|pointer| u32::from(pointer.is_dead())).sum();
            self.dead_items += u64::from(dead);
            self.free_bytes += page.gap() as u64;
        }
        Ok(())
    }

    pub fn merge(&mut self, next: Self) {
        self.metapage = self.metapage.or(next.metapage);
        self.buckets += next.buckets;
        self.overflows += next.overflows;
        self.bitmaps += next.bitmaps;
        self.freed += next.freed;
        self.zero += next.zero;
        self.items += next.items;
        self.dead_items += next.dead_items;
        self.free_bytes += next.free_bytes;
    }

    pub fn figures(&self) -> Result<HashStats, Inconsistency> {
        let metapage = self.metapage.ok_or(IndexPageError::NoMetapage)?;
        let (capacity, unused_pages) = (u64::from(metapage.page_capacity), self.freed + self.zero);
        let free = self.free_bytes + unused_pages * capacity;
        let total = (self.buckets + self.overflows + unused_pages) * capacity;
        Ok(HashStats {
            version: VERSION,
            bucket_pages: self.buckets,
            overflow_pages: self.overflows,
            bitmap_pages: self.bitmaps,
            unused_pages,
            live_items: self.items - self.dead_items,
            dead_items: self.dead_items,
            free_percent: if total == 0 { 0.0 } else { 100.0 * free as f64 / total as f64 },
            zero_pages: self.zero,
        })
    }

    /// Returns a warning if the metapage has more buckets than were found.
    pub fn sign_of_lost_pages(&self, skipped: u64) -> Option<String> {
        let missing = self.metapage?.buckets.saturating_sub(self.buckets + skipped);
        (missing > 0).then(|| {
            format!("{missing} of its buckets have no page, so their entries are not counted")
        })
    }

    /// Checks that the file has the last block that the metapage has allocated.
    pub fn check_length(&self, block_count: BlockNumber) -> Result<(), Inconsistency> {
        let referred = self.metapage.ok_or(IndexPageError::NoMetapage)?.last_block;
        let error = Inconsistency::ReferencePastEnd { from: 0, referred, block_count };
        if referred < block_count { Ok(()) } else { Err(error) }
    }
}
