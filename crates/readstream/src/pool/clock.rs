//! Which frame gives way: a clock sweep, or a bulk scan's own ring.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Frame;
use super::table::Table;
use crate::{AccessClass, BlockId, memory};

pub(super) const MAX_USAGE: u8 = 5;

/// Other threads pin and unpin while the hand moves, so one lap that meets only pins proves little.
const LAPS_WITHOUT_USAGE: usize = 8;

pub(super) struct Clock {
    frames: Vec<Arc<Frame>>,
    hand: usize,
}

/// The frames that one bulk scan uses over and over.
pub(crate) struct Ring {
    slots: Vec<Option<usize>>,
    next: usize,
}

impl Ring {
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

    /// Gives `block` a frame, empty and pinned. `None` if all are pinned.
    pub fn assign(
        &mut self,
        table: &Table,
        block: BlockId,
        class: AccessClass,
        ring: Option<&mut Ring>,
    ) -> Option<Arc<Frame>> {
        let index = match ring {
            None => self.sweep(table)?,
            Some(ring) => {
                // A frame that someone else has taken a liking to is left to the pool.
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
        // Pinned before it can be found, or a lookup would take it for abandoned.
        let pin = Arc::clone(frame);
        table.shard(block).insert(Arc::clone(frame));
        Some(pin)
    }

    fn sweep(&mut self, table: &Table) -> Option<usize> {
        let count = self.frames.len();
        // Hits may raise usage as fast as the hand lowers it, so the last laps ignore it.
        let patient_steps = count * usize::from(MAX_USAGE + 1);
        for step in 0..patient_steps + count * LAPS_WITHOUT_USAGE {
            let index = self.hand;
            self.hand = (index + 1) % count;
            let frame = &self.frames[index];
            if frame.is_pinned() {
                continue;
            }
            let usage = frame.usage.load(Relaxed);
            if usage > 0 && step < patient_steps {
                frame.usage.store(usage - 1, Relaxed);
            } else if self.evict(index, table) {
                return Some(index);
            }
        }
        None
    }

    fn evict(&self, index: usize, table: &Table) -> bool {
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
