//! Which frame holds which block, and the counters that lookups keep.

use std::ops::{AddAssign, Range};
use std::sync::atomic::Ordering::Relaxed;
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
pub(super) struct Table([Padded; SHARDS]);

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
        unpoisoned(self.0[index].0.lock())
    }

    fn shards(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.0.iter().map(|shard| unpoisoned(shard.0.lock()))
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

    pub fn sum(&self, wanted: impl Fn(FileId, AccessClass) -> bool) -> PoolCounters {
        let mut sum = PoolCounters::default();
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
