//! Chooses the frame to evict, by a clock sweep or from the buffer ring of a bulk scan.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Frame;
use super::table::FrameTable;
use crate::{AccessClass, BlockId, memory};

/// The maximum usage count of a frame, like `BM_MAX_USAGE_COUNT` in PostgreSQL.
pub(super) const MAX_USAGE: u8 = 5;

/// The number of extra laps before the sweep gives up. Other threads pin and unpin frames while the
/// hand moves, so one lap that finds only pinned frames does not prove that all are pinned.
const LAPS_WITHOUT_USAGE: usize = 8;

pub(super) struct Clock {
    frames: Vec<Arc<Frame>>,
    hand: usize,
}

/// The frames that one bulk scan reuses, like a `BufferAccessStrategy` in PostgreSQL.
pub(crate) struct BufferRing {
    slots: Vec<Option<usize>>,
    next: usize,
}

impl BufferRing {
    pub fn new(frames: usize) -> Self {
        Self { slots: vec![None; frames], next: 0 }
    }
}

impl Clock {
    pub fn new(frame_count: usize, block_size: usize) -> Self {
        let mut memory = memory::for_frames(frame_count * block_size);
        let frames = (0..frame_count).map(|_| Arc::new(Frame::new(memory.split_to(block_size))));
        Self { frames: frames.collect(), hand: 0 }
    }

    pub fn pinned(&self) -> usize {
        self.frames.iter().filter(|frame| frame.is_pinned()).count()
    }

    pub fn frames(&self) -> usize {
        self.frames.len()
    }

    pub fn frames_being_read(&self) -> usize {
        self.frames.iter().filter(|frame| frame.loaded().is_none() && frame.is_pinned()).count()
    }

    /// Adds a frame, which the next sweep finds first.
    pub fn grow(&mut self, block_size: usize) {
        self.hand = self.frames.len();
        self.frames.push(Arc::new(Frame::new(memory::aligned(block_size))));
    }

    /// Assigns an empty frame to `block` and pins it. Returns `None` if all frames are pinned.
    pub fn assign(
        &mut self,
        table: &FrameTable,
        block: BlockId,
        class: AccessClass,
        ring: Option<&mut BufferRing>,
    ) -> Option<Arc<Frame>> {
        let index = match ring {
            None => self.sweep(table)?,
            Some(ring) => {
                // As in `GetBufferFromRing`, a frame that another reader has used in the meantime
                // stays in the pool, and the ring takes a new one.
                let reusable = ring.slots[ring.next].filter(|&index| {
                    self.frames[index].usage.load(Relaxed) <= 1 && self.evict(index, table)
                });
                let index = reusable.or_else(|| self.sweep(table))?;
                ring.slots[ring.next] = Some(index);
                ring.next = (ring.next + 1) % ring.slots.len();
                index
            }
        };
        let frame = &mut self.frames[index];
        Arc::get_mut(frame).expect("an evicted frame has no pins").reassign(block, class);
        // Pin the frame before it enters the table. Otherwise, a lookup would consider it
        // abandoned.
        let pin = Arc::clone(frame);
        table.shard(block).insert(Arc::clone(frame));
        Some(pin)
    }

    /// Evicts the next unpinned frame whose usage count is 0, and decrements the counts on the way.
    /// This follows `StrategyGetBuffer` in PostgreSQL.
    fn sweep(&mut self, table: &FrameTable) -> Option<usize> {
        let count = self.frames.len();
        // Hits may raise the usage counts as fast as the hand lowers them, so the last laps ignore
        // the counts.
        let steps_with_usage = count * usize::from(MAX_USAGE + 1);
        for step in 0..steps_with_usage + count * LAPS_WITHOUT_USAGE {
            let index = self.hand;
            self.hand = (index + 1) % count;
            let frame = &self.frames[index];
            if frame.is_pinned() {
                continue;
            }
            let usage = frame.usage.load(Relaxed);
            if usage > 0 && step < steps_with_usage {
                frame.usage.store(usage - 1, Relaxed);
            } else if self.evict(index, table) {
                return Some(index);
            }
        }
        None
    }

    fn evict(&self, index: usize, table: &FrameTable) -> bool {
        let frame = &self.frames[index];
        let mut shard = table.shard(frame.block);
        if frame.is_pinned() {
            return false;
        }
        if shard.remove(frame) && frame.is_good() {
            shard.counters(frame.block.file, frame.class).evictions += 1;
        }
        true
    }
}
