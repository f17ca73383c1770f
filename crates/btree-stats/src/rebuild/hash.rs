//! The size of a rebuilt hash index.
//!
//! A build makes buckets for the rows that the planner expects in the table, whatever the index's
//! `WHERE` clause leaves of them, and chains overflow pages to those that get too many. The stored
//! hash codes say which these are.

use pagefile::{BlockNumber, Page};

use super::map::{BlockKind, BlockUse};
use super::{Dead, Estimate, RebuildOptions, Subject, Waste, is_dead, item_space};
use crate::IndexPageError;
use crate::hash::page::{Role, buckets_at, inspect_metapage, role};
use crate::tuple::IndexTuple;

const DEFAULT_FILLFACTOR: u8 = 75;
const LOWEST_FILLFACTOR: u8 = 10;
/// A header, a padded hash code and a line pointer.
const ENTRY_SIZE: u64 = 20;
const MOST_BUCKETS: u64 = 1 << 30;

/// Up to this many buckets each is counted. Beyond that, a sample is.
const COUNTERS: u64 = 8192;
/// A smaller sample is no better than taking the buckets to be even.
const SMALLEST_SAMPLE: u64 = 64;

#[derive(Clone, Debug)]
pub(super) struct HashModel {
    subject: Subject,
    table_rows: Option<u64>,
    live_rows: Option<u64>,
    dead_rows: Dead,
    /// The entries at which a bucket is added. Without a descriptor it comes from the metapage.
    entries_per_bucket: Option<u64>,
    /// One bucket in `stride` is counted.
    stride: u64,
    /// The length of `counts`, once it has an entry. A power of two, as `stride` is.
    counters: u64,
    /// The entries by `code / stride % counters`, of the codes that `stride` divides.
    counts: Vec<u32>,
    entries: u64,
    dead: u64,
    freed: u64,
}

impl HashModel {
    pub fn new(subject: Subject, options: &RebuildOptions) -> Self {
        let per_bucket = |fillfactor: u8| {
            (subject.block_size as u64 * u64::from(fillfactor) / 100 / ENTRY_SIZE).max(10)
        };
        let fillfactor = options.fillfactor().unwrap_or(DEFAULT_FILLFACTOR);
        let entries_per_bucket = options.descriptor.as_ref().map(|_| per_bucket(fillfactor));
        let most_entries = u64::from(subject.block_count) * page_capacity(subject);
        let most_buckets = most_entries.max(options.live_rows.or(options.table_rows).unwrap_or(0))
            / entries_per_bucket.unwrap_or(per_bucket(LOWEST_FILLFACTOR));
        let span = (most_buckets + 1).clamp(2, MOST_BUCKETS).next_power_of_two();
        Self {
            subject,
            table_rows: options.table_rows,
            live_rows: options.live_rows,
            dead_rows: options.dead_rows.clone(),
            entries_per_bucket,
            stride: span.div_ceil(COUNTERS),
            counters: span.min(COUNTERS),
            counts: Vec::new(),
            entries: 0,
            dead: 0,
            freed: 0,
        }
    }

    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<BlockUse, IndexPageError> {
        if page.is_new() {
            return Ok(BlockUse::whole(BlockKind::Unused));
        } else if block == 0 {
            let stored = u64::from(inspect_metapage(page)?.ffactor).max(10);
            self.entries_per_bucket.get_or_insert(stored);
            return Ok(BlockUse::whole(BlockKind::Internal));
        }
        Ok(match role(page)?.0 {
            Role::Bucket | Role::Overflow => BlockUse::leaf(page, self.add_entries(page)?),
            Role::Bitmap | Role::Meta => BlockUse::whole(BlockKind::Internal),
            Role::Unused => {
                self.freed += 1;
                BlockUse::whole(BlockKind::Unused)
            }
        })
    }

    /// Returns the bytes of the dead ones.
    fn add_entries(&mut self, page: Page<'_>) -> Result<u64, IndexPageError> {
        let total = page.line_pointers().len() as u64;
        if total > page_capacity(self.subject) {
            return Err(IndexPageError::Overlap);
        }
        let entries = || {
            let unmarked = page.line_pointers().zip(1..).filter(|(pointer, _)| !pointer.is_dead());
            unmarked.map(|(pointer, number)| {
                let tuple = page.item_at(pointer).and_then(IndexTuple::parse);
                let entry = tuple.and_then(|it| Some((it.tid(), *it.data().first_chunk()?)));
                entry.ok_or(IndexPageError::Tuple(number))
            })
        };
        // All are checked first, so that a bad page adds nothing.
        entries().try_for_each(|entry| entry.map(drop))?;
        self.counts.resize(self.counters as usize, 0);
        let (shift, mut live) = (self.stride.trailing_zeros(), 0);
        for (_, code) in entries().flatten().filter(|&(tid, _)| !is_dead(&self.dead_rows, tid)) {
            let code = u32::from_le_bytes(code);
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

    pub fn finish(self) -> Estimate {
        let block_size = self.subject.block_size as u64;
        let per_bucket = self.entries_per_bucket.unwrap_or(page_capacity(self.subject));
        let buckets_for = |rows: u64| allocated_buckets(rows / per_bucket);
        let planned = buckets_for(self.live_rows.or(self.table_rows).unwrap_or(self.entries));
        let is_planner_right = self.table_rows.map(buckets_for) == Some(planned);
        let buckets = planned.max(self.entries.div_ceil(per_bucket)).min(MOST_BUCKETS);
        let counted = self.overflow_pages(buckets);
        let even = self.entries.div_ceil(page_capacity(self.subject)).saturating_sub(buckets);
        let overflow = counted.unwrap_or(even);
        // A bitmap page uses half of its bytes, and has a bit for itself.
        let bitmaps = (overflow + 1).div_ceil(block_size * 4);
        Estimate {
            pages: 1 + allocated_buckets(buckets) + overflow + bitmaps,
            entries: self.entries,
            // Splits during a build leave freed pages behind, in numbers that depend on row order.
            is_exact: is_planner_right && counted.is_some() && buckets == planned,
            needs_analyze: !is_planner_right && self.live_rows.is_some(),
            waste: Waste {
                deleted_pages: self.freed * block_size,
                dead_entries: self.dead * block_size / per_bucket,
                ..Waste::default()
            },
        }
    }

    /// `None` if too few of the buckets were counted.
    fn overflow_pages(&self, buckets: u64) -> Option<u64> {
        let sampled = buckets.div_ceil(self.stride);
        if sampled > self.counters || (self.stride > 1 && sampled < SMALLEST_SAMPLE) {
            return None;
        }
        let (span, capacity) = (sampled.next_power_of_two(), page_capacity(self.subject));
        let mut sizes = vec![0; sampled as usize];
        for (slot, &count) in (0..).zip(&self.counts) {
            // A code whose bucket does not exist yet belongs to the one that would split for it.
            let bucket = if slot % span < sampled { slot % span } else { slot % (span / 2) };
            sizes[bucket as usize] += u64::from(count);
        }
        // Every other entry is on a full page. Sampling only each chain's last page keeps the result
        // steady, whether or not the sample meets the few keys that have most of the rows.
        let on_last_pages: u64 =
            sizes.iter().filter(|&&size| size > 0).map(|size| (size - 1) % capacity + 1).sum();
        let on_full_pages = self.entries.saturating_sub(on_last_pages * buckets / sampled);
        Some((on_full_pages + capacity / 2) / capacity)
    }
}

fn page_capacity(subject: Subject) -> u64 {
    item_space(subject.block_size) as u64 / ENTRY_SIZE
}

/// The blocks that are set aside when there are to be `buckets`.
fn allocated_buckets(buckets: u64) -> u64 {
    (1..).map(buckets_at).find(|&it| it >= buckets.min(MOST_BUCKETS)).unwrap_or(MOST_BUCKETS)
}
