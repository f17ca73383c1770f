//! The hash table that maps blocks to frames, and the pool's counters.

use std::ops::{AddAssign, Range};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use super::Frame;
use crate::{AccessClass, BlockId, BlockNumber, FileId, unpoisoned};

const SHARDS: usize = 32;

/// Statistics about accesses to a [`BufferPool`](crate::BufferPool).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolCounters {
    /// The number of accesses that found their block in the pool, or already being read.
    pub hits: u64,
    /// The number of blocks that were read into the pool.
    pub blocks_read: u64,
    /// The number of blocks that were evicted to make room for another block.
    pub evictions: u64,
}

impl AddAssign for PoolCounters {
    fn add_assign(&mut self, other: Self) {
        self.hits += other.hits;
        self.blocks_read += other.blocks_read;
        self.evictions += other.evictions;
    }
}

#[derive(Default)]
pub(super) struct FrameTable {
    shards: [Padded; SHARDS],
    /// To avoid deadlocks, take this lock before the lock of any shard.
    hit_counters: Mutex<Vec<Arc<HitCounter>>>,
}

/// Counts one stream's hits on one file and class. This saves a lookup in the shard's counters for
/// each hit. The alignment gives it its own cache line.
#[repr(align(128))]
pub(super) struct HitCounter {
    pub key: (FileId, AccessClass),
    hits: AtomicU64,
}

impl HitCounter {
    /// Only one stream writes to the counter, so this needs no atomic addition.
    #[inline]
    pub fn add_hit(&self) {
        self.hits.store(self.hits.load(Relaxed) + 1, Relaxed);
    }
}

/// The alignment keeps the locks of two shards in different cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Padded(Mutex<Shard>);

#[derive(Default)]
pub(super) struct Shard {
    frames: FxHashMap<BlockId, Arc<Frame>>,
    counters: FxHashMap<(FileId, AccessClass), PoolCounters>,
}

impl FrameTable {
    #[inline]
    pub fn shard(&self, block: BlockId) -> MutexGuard<'_, Shard> {
        let index = block.number.wrapping_add(block.file.0) as usize % SHARDS;
        unpoisoned(self.shards[index].0.lock())
    }

    fn shards(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.shards.iter().map(|shard| unpoisoned(shard.0.lock()))
    }

    pub fn forget(&self, file: FileId, blocks: Range<BlockNumber>, frame_count: usize) {
        if blocks.len() < frame_count {
            for block in blocks.map(|number| file.block(number)) {
                self.shard(block).frames.remove(&block).inspect(|frame| mark_unmapped(frame));
            }
            return;
        }
        for mut shard in self.shards() {
            let is_in_range =
                |at: &BlockId, _: &mut _| at.file == file && blocks.contains(&at.number);
            shard.frames.extract_if(is_in_range).for_each(|(_, frame)| mark_unmapped(&frame));
        }
    }

    pub fn open_hit_counter(&self, file: FileId, class: AccessClass) -> Arc<HitCounter> {
        let hit_counter = Arc::new(HitCounter { key: (file, class), hits: AtomicU64::new(0) });
        unpoisoned(self.hit_counters.lock()).push(Arc::clone(&hit_counter));
        hit_counter
    }

    /// Removes a stream's counter, and adds its hits to the counters of a shard.
    pub fn close_hit_counter(&self, hit_counter: &Arc<HitCounter>) {
        let (mut hit_counters, (file, class)) =
            (unpoisoned(self.hit_counters.lock()), hit_counter.key);
        hit_counters.retain(|open| !Arc::ptr_eq(open, hit_counter));
        self.shard(file.block(0)).counters(file, class).hits += hit_counter.hits.load(Relaxed);
    }

    pub fn sum(&self, wanted: impl Fn(FileId, AccessClass) -> bool) -> PoolCounters {
        let (mut sum, hit_counters) =
            (PoolCounters::default(), unpoisoned(self.hit_counters.lock()));
        for hit_counter in hit_counters.iter().filter(|it| wanted(it.key.0, it.key.1)) {
            sum.hits += hit_counter.hits.load(Relaxed);
        }
        for shard in self.shards() {
            let matching = shard.counters.iter().filter(|((file, class), _)| wanted(*file, *class));
            matching.for_each(|(_, counters)| sum += *counters);
        }
        sum
    }
}

impl Shard {
    #[inline]
    pub fn get(&self, block: BlockId) -> Option<&Arc<Frame>> {
        self.frames.get(&block)
    }

    pub fn insert(&mut self, frame: Arc<Frame>) {
        self.frames.insert(frame.block, frame);
    }

    /// Removes a frame from the table, and returns whether it was there.
    pub fn remove(&mut self, frame: &Frame) -> bool {
        let was_mapped = frame.mapped.load(Relaxed);
        if was_mapped {
            self.frames.remove(&frame.block);
            mark_unmapped(frame);
        }
        was_mapped
    }

    #[inline]
    pub fn counters(&mut self, file: FileId, class: AccessClass) -> &mut PoolCounters {
        self.counters.entry((file, class)).or_default()
    }
}

fn mark_unmapped(frame: &Frame) {
    frame.mapped.store(false, Relaxed);
    frame.usage.store(0, Relaxed);
}
