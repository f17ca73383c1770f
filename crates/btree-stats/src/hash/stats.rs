//! The statistics of a hash index. They follow `pgstathashindex` and `GetHashPageStats`.

use pagefile::{BlockNumber, Fold, Page};

use super::page::{Metapage, Role, role};
use crate::IndexPageError;
use crate::error::Inconsistency;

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

/// Folds a hash index's pages into [`HashStats`].
#[derive(Clone, Debug, Default)]
pub(crate) struct HashFold {
    metapage: Option<Metapage>,
    buckets: u64,
    overflows: u64,
    bitmaps: u64,
    freed: u64,
    zero: u64,
    skipped: u64,
    items: u64,
    dead_items: u64,
    free_bytes: u64,
}

impl HashFold {
    fn add_items(&mut self, page: Page<'_>) {
        self.items += page.line_pointers().len() as u64;
        let dead: u32 = page.line_pointers().map(|pointer| u32::from(pointer.is_dead())).sum();
        self.dead_items += u64::from(dead);
        self.free_bytes += page.gap() as u64;
    }

    fn pages_for_items(&self) -> u64 {
        self.buckets + self.overflows + self.freed + self.zero
    }
}

impl Fold for HashFold {
    type Error = IndexPageError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            self.metapage = Some(Metapage::parse(page)?);
            return Ok(());
        }
        if page.is_new() {
            self.zero += 1;
            return Ok(());
        }
        match role(page)? {
            (Role::Meta, flags) => return Err(IndexPageError::Flags(flags)),
            (Role::Unused, _) => self.freed += 1,
            (Role::Bitmap, _) => self.bitmaps += 1,
            (Role::Bucket, _) => {
                self.buckets += 1;
                self.add_items(page);
            }
            (Role::Overflow, _) => {
                self.overflows += 1;
                self.add_items(page);
            }
        }
        Ok(())
    }

    fn skip(&mut self, block: BlockNumber) {
        self.skipped += u64::from(block > 0);
    }

    fn merge(&mut self, next: Self) {
        self.metapage = self.metapage.or(next.metapage);
        self.buckets += next.buckets;
        self.overflows += next.overflows;
        self.bitmaps += next.bitmaps;
        self.freed += next.freed;
        self.zero += next.zero;
        self.skipped += next.skipped;
        self.items += next.items;
        self.dead_items += next.dead_items;
        self.free_bytes += next.free_bytes;
    }
}

impl HashFold {
    pub fn finish(&self) -> Result<HashStats, Inconsistency> {
        let metapage = self.metapage.ok_or(IndexPageError::NoMetapage)?;
        let (capacity, unused_pages) = (u64::from(metapage.page_capacity), self.freed + self.zero);
        let free = self.free_bytes + unused_pages * capacity;
        let total = self.pages_for_items() * capacity;
        Ok(HashStats {
            version: metapage.version,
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
    pub fn sign_of_lost_pages(&self) -> Option<Inconsistency> {
        let missing = self.metapage?.buckets.saturating_sub(self.buckets + self.skipped);
        (missing > 0).then_some(Inconsistency::MissingBuckets(missing))
    }

    /// Returns an error for the metapage if the file ends before the last block that it has
    /// allocated.
    pub fn contradiction(&self) -> Option<(BlockNumber, Inconsistency)> {
        let referred = self.metapage?.last_block;
        let block_count =
            (1 + self.bitmaps + self.skipped + self.pages_for_items()).try_into().ok()?;
        (referred >= block_count)
            .then_some((0, Inconsistency::ReferencePastEnd { referred, block_count }))
    }
}
