//! Estimates the size of a rebuilt hash index.
//!
//! `hashbuild` takes the number of rows from the planner's `estimate_rel_size`, and `_hash_init`
//! creates buckets for that many. It does so even if the index's `WHERE` clause excludes most rows.
//! A bucket that receives more entries than fit on a page gets overflow pages. The hash codes in
//! the existing index show which buckets these will be.

use pagefile::format::hash::{
    HashMetaData, HashOpaque, HashRole, buckets_at, hash_code, split_point_for,
};
use pagefile::format::index_tuple::{HEADER_SIZE, IndexTuple};
use pagefile::format::page::ALIGNMENT;
use pagefile::{BlockNumber, LINE_POINTER_SIZE, Page};

use super::model::BlockUse;
use super::model::{
    IndexInfo, ModelResult, OptionalDeadRows, RebuildOptions, Waste, is_dead, item_space,
};
use crate::IndexPageError;

/// `HASH_DEFAULT_FILLFACTOR`.
const DEFAULT_FILLFACTOR: u8 = 75;
const MIN_FILLFACTOR: u8 = 10;
/// The minimum of `hashm_ffactor`.
const MIN_ENTRIES_PER_BUCKET: u64 = 10;
/// The size of an entry: a tuple header, a padded hash code and a line pointer.
const ENTRY_SIZE: u64 = (HEADER_SIZE + ALIGNMENT + LINE_POINTER_SIZE) as u64;
const MAX_BUCKETS: u64 = 1 << 30;

/// Up to this number of buckets, the entries of every bucket are counted. With more buckets, only a
/// sample of them is counted.
const MAX_COUNTERS: u64 = 8192;
/// A smaller sample of buckets is no better than assuming that all buckets are equally full.
const MIN_SAMPLED_BUCKETS: u64 = 64;

#[derive(Clone, Debug)]
pub(super) struct HashModel {
    info: IndexInfo,
    table_rows: Option<u64>,
    live_rows: Option<u64>,
    dead_rows: OptionalDeadRows,
    /// `hashm_ffactor`: a bucket is added when the average bucket has more entries than this.
    /// Without a descriptor, the value comes from the metapage.
    entries_per_bucket: Option<u64>,
    /// One in every `stride` buckets is counted.
    stride: u64,
    /// The length of `counts` once it has been allocated. Like `stride`, it is a power of two.
    counters: u64,
    /// The number of entries for each value of `code / stride % counters`. Only hash codes that are
    /// multiples of `stride` are counted.
    counts: Vec<u32>,
    entries: u64,
    dead: u64,
    freed: u64,
}

impl HashModel {
    pub fn new(info: IndexInfo, options: &RebuildOptions) -> Self {
        // This follows `_hash_init`.
        let per_bucket = |fillfactor: u8| {
            (info.block_size as u64 * u64::from(fillfactor) / 100 / ENTRY_SIZE)
                .max(MIN_ENTRIES_PER_BUCKET)
        };
        let fillfactor = options.fillfactor().unwrap_or(DEFAULT_FILLFACTOR);
        let entries_per_bucket = options.descriptor.as_ref().map(|_| per_bucket(fillfactor));
        let max_entries = u64::from(info.block_count) * page_capacity(info);
        let max_buckets = max_entries.max(options.live_rows.or(options.table_rows).unwrap_or(0))
            / entries_per_bucket.unwrap_or(per_bucket(MIN_FILLFACTOR));
        let span = (max_buckets + 1).clamp(2, MAX_BUCKETS).next_power_of_two();
        Self {
            info,
            table_rows: options.table_rows,
            live_rows: options.live_rows,
            dead_rows: options.dead_rows.clone(),
            entries_per_bucket,
            stride: span.div_ceil(MAX_COUNTERS),
            counters: span.min(MAX_COUNTERS),
            counts: Vec::new(),
            entries: 0,
            dead: 0,
            freed: 0,
        }
    }

    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<BlockUse, IndexPageError> {
        if page.is_new() {
            return Ok(BlockUse::UNUSED);
        } else if block == 0 {
            let stored =
                u64::from(HashMetaData::of(page)?.hashm_ffactor.get()).max(MIN_ENTRIES_PER_BUCKET);
            self.entries_per_bucket.get_or_insert(stored);
            return Ok(BlockUse::INTERNAL);
        }
        Ok(match HashOpaque::of(page)?.1 {
            HashRole::Bucket | HashRole::Overflow => BlockUse::leaf(page, self.add_entries(page)?),
            HashRole::Bitmap | HashRole::Meta => BlockUse::INTERNAL,
            HashRole::Unused => {
                self.freed += 1;
                BlockUse::UNUSED
            }
        })
    }

    /// Counts the entries of a page, and returns the total size of the dead ones.
    fn add_entries(&mut self, page: Page<'_>) -> Result<u64, IndexPageError> {
        let total = page.line_pointers().len() as u64;
        if total > page_capacity(self.info) {
            return Err(IndexPageError::Overlap);
        }
        let entries = || {
            let unmarked = page.line_pointers().zip(1..).filter(|(pointer, _)| !pointer.is_dead());
            unmarked.map(|(pointer, number)| {
                let tuple = page.item_at(pointer).and_then(IndexTuple::parse);
                let entry = tuple.and_then(|it| Some((it.tid(), hash_code(it)?)));
                entry.ok_or(IndexPageError::Tuple(number))
            })
        };
        // Check all entries first, so that a damaged page leaves the counts unchanged.
        entries().try_for_each(|entry| entry.map(drop))?;
        self.counts.resize(self.counters as usize, 0);
        let (shift, mut live) = (self.stride.trailing_zeros(), 0);
        for (_, code) in entries().flatten().filter(|&(tid, _)| !is_dead(&self.dead_rows, tid)) {
            live += 1;
            if code.trailing_zeros() >= shift {
                let slot = (code >> shift) as usize & (self.counters as usize - 1);
                self.counts[slot] = self.counts[slot].saturating_add(1);
            }
        }
        self.entries += live;
        self.dead += total - live;
        Ok((total - live) * ENTRY_SIZE)
    }

    pub fn merge(&mut self, next: Self) {
        self.counts.resize(self.counts.len().max(next.counts.len()), 0);
        for (ours, theirs) in self.counts.iter_mut().zip(next.counts) {
            *ours = ours.saturating_add(theirs);
        }
        self.entries_per_bucket = self.entries_per_bucket.or(next.entries_per_bucket);
        self.entries += next.entries;
        self.dead += next.dead;
        self.freed += next.freed;
    }

    pub fn finish(self) -> ModelResult {
        let block_size = self.info.block_size as u64;
        let per_bucket = self.entries_per_bucket.unwrap_or(page_capacity(self.info));
        let buckets_for = |rows: u64| allocated_buckets(rows / per_bucket);
        let planned = buckets_for(self.live_rows.or(self.table_rows).unwrap_or(self.entries));
        let is_planner_right = self.table_rows.map(buckets_for) == Some(planned);
        let buckets = planned.max(self.entries.div_ceil(per_bucket)).min(MAX_BUCKETS);
        let counted = self.overflow_pages(buckets);
        let even = self.entries.div_ceil(page_capacity(self.info)).saturating_sub(buckets);
        let overflow = counted.unwrap_or(even);
        // A bitmap page uses half of its bytes for bits, and one of those bits is for the page
        // itself.
        let bitmaps = (overflow + 1).div_ceil(block_size * 4);
        ModelResult {
            pages: 1 + allocated_buckets(buckets) + overflow + bitmaps,
            entries: self.entries,
            // If buckets are split during a build (`_hash_expandtable`), freed pages remain. Their
            // number depends on the order of the rows, so the result is then approximate.
            is_exact: is_planner_right && counted.is_some() && buckets == planned,
            needs_analyze: !is_planner_right && self.live_rows.is_some(),
            waste: Waste {
                deleted_pages: self.freed * block_size,
                dead_entries: self.dead * block_size / per_bucket,
                ..Waste::default()
            },
        }
    }

    /// Returns the number of overflow pages, or `None` if too few buckets were counted.
    fn overflow_pages(&self, buckets: u64) -> Option<u64> {
        let sampled = buckets.div_ceil(self.stride);
        if sampled > self.counters || (self.stride > 1 && sampled < MIN_SAMPLED_BUCKETS) {
            return None;
        }
        let (span, capacity) = (sampled.next_power_of_two(), page_capacity(self.info));
        let mut sizes = vec![0; sampled as usize];
        for (slot, &count) in (0..).zip(&self.counts) {
            // As in `_hash_hashkey2bucket`, a code whose bucket does not exist yet goes to the
            // bucket that would be split to create it.
            let bucket = if slot % span < sampled { slot % span } else { slot % (span / 2) };
            sizes[bucket as usize] += u64::from(count);
        }
        // Only the last page of each chain is estimated from the sample, and all other entries are
        // on full pages. This keeps the result stable whether or not the sample includes the few
        // keys that have most of the rows.
        let on_last_pages: u64 =
            sizes.iter().filter(|&&size| size > 0).map(|size| (size - 1) % capacity + 1).sum();
        let on_full_pages = self.entries.saturating_sub(on_last_pages * buckets / sampled);
        Some((on_full_pages + capacity / 2) / capacity)
    }
}

fn page_capacity(info: IndexInfo) -> u64 {
    item_space(info.block_size) as u64 / ENTRY_SIZE
}

/// Returns the number of bucket pages that a new index allocates for `buckets` buckets.
fn allocated_buckets(buckets: u64) -> u64 {
    buckets_at(split_point_for(buckets))
}
