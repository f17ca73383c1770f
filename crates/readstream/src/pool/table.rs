//! Which frame holds which block, and the counters that lookups keep.

use std::ops::{AddAssign, Range};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use super::Frame;
use crate::{AccessClass, BlockId, BlockNumber, FileId, unpoisoned};

const SHARDS: usize = 32;

/// What a [`BufferPool`](crate::BufferPool) has done for some of its blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolCounters {
    /// Accesses that found their block in the pool, or on its way there.
    pub hits: u64,
    /// Blocks read into the pool.
    pub blocks_read: u64,
    /// Blocks that made room for another.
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
pub(super) struct Table {
    shards: [Padded; SHARDS],
    /// This lock is taken before any shard's.
    tallies: Mutex<Vec<Arc<Tally>>>,
}

/// One stream's hits on one file and class. Counting them here spares each a lookup in its shard's
/// counters. It has a cache line to itself.
#[repr(align(128))]
pub(super) struct Tally {
    pub key: (FileId, AccessClass),
    hits: AtomicU64,
}

impl Tally {
    /// Only its stream writes to it, so this needs no atomic addition.
    #[inline]
    pub fn add_hit(&self) {
        self.hits.store(self.hits.load(Relaxed) + 1, Relaxed);
    }
}

/// Keeps two shards' locks out of one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Padded(Mutex<Shard>);

#[derive(Default)]
pub(super) struct Shard {
    frames: FxHashMap<BlockId, Arc<Frame>>,
    counters: FxHashMap<(FileId, AccessClass), PoolCounters>,
}

impl Table {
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
            let doomed = |at: &BlockId, _: &mut _| at.file == file && blocks.contains(&at.number);
            shard.frames.extract_if(doomed).for_each(|(_, frame)| mark_unmapped(&frame));
        }
    }

    pub fn open_tally(&self, file: FileId, class: AccessClass) -> Arc<Tally> {
        let tally = Arc::new(Tally { key: (file, class), hits: AtomicU64::new(0) });
        unpoisoned(self.tallies.lock()).push(Arc::clone(&tally));
        tally
    }

    /// Moves a tally's hits into a shard's counters.
    pub fn close_tally(&self, tally: &Arc<Tally>) {
        let (mut tallies, (file, class)) = (unpoisoned(self.tallies.lock()), tally.key);
        tallies.retain(|open| !Arc::ptr_eq(open, tally));
        self.shard(file.block(0)).counters(file, class).hits += tally.hits.load(Relaxed);
    }

    pub fn sum(&self, wanted: impl Fn(FileId, AccessClass) -> bool) -> PoolCounters {
        let (mut sum, tallies) = (PoolCounters::default(), unpoisoned(self.tallies.lock()));
        for tally in tallies.iter().filter(|it| wanted(it.key.0, it.key.1)) {
            sum.hits += tally.hits.load(Relaxed);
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

    /// Returns whether the frame was mapped.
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
