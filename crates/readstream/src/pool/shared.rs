//! The internals of the pool, as streams use them.
//!
//! A hit takes only the lock of one shard of the table. A miss first takes the clock's lock as
//! well. Frames enter the table only under the clock's lock, so two concurrent misses of the same
//! block get the same frame.

use std::mem;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::clock::{BufferRing, Clock, MAX_USAGE};
use super::frame::{Frame, Loaded};
use super::table::{FrameTable, HitCounter};
use crate::block::Span;
use crate::error::FailedRange;
use crate::io::ReadTarget;
use crate::{AccessClass, BlockError, BlockId, Cause, Storage, memory, unpoisoned};

pub(crate) struct Pool {
    pub storage: Arc<dyn Storage>,
    pub frame_count: usize,
    pub(super) table: FrameTable,
    pub(super) clock: Mutex<Clock>,
    /// This is incremented when files may have been replaced or resized. Streams then locate their
    /// files again.
    pub file_epoch: AtomicU64,
    streams: AtomicUsize,
    /// The number of pins that look-ahead holds, not counting the first pin of each stream.
    look_ahead_pins: AtomicUsize,
    /// The number of pins that consumers hold as `Bytes`.
    kept_pins: AtomicUsize,
}

/// Increments `counter` unless it has reached `limit`, and returns whether it did.
fn take_one(counter: &AtomicUsize, limit: usize) -> bool {
    let add = |taken: usize| (taken < limit).then_some(taken + 1);
    counter.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok()
}

/// Pins a frame and increments its usage count, like `PinBuffer` in PostgreSQL. The caller must
/// hold the lock of the frame's shard.
#[inline(always)]
fn pin(frame: &Arc<Frame>, max_usage: u8) -> Arc<Frame> {
    frame.loaded().inspect(|loaded| memory::prefetch_ends(&loaded.buffer));
    let usage = frame.usage.load(Ordering::Relaxed);
    if usage < max_usage {
        frame.usage.store(usage + 1, Ordering::Relaxed);
    }
    Arc::clone(frame)
}

impl Pool {
    pub(super) fn new(storage: Arc<dyn Storage>, frame_count: usize) -> Self {
        Self {
            clock: Mutex::new(Clock::new(frame_count, storage.block_size())),
            storage,
            frame_count,
            table: FrameTable::default(),
            file_epoch: AtomicU64::new(0),
            streams: AtomicUsize::new(0),
            look_ahead_pins: AtomicUsize::new(0),
            kept_pins: AtomicUsize::new(0),
        }
    }

    /// Pins the frame of `block`, if there is one and `accept` returns true for it.
    #[inline(always)]
    pub(super) fn find(
        &self,
        block: BlockId,
        class: AccessClass,
        max_usage: u8,
        accept: impl Fn(&Frame) -> bool,
    ) -> Option<Arc<Frame>> {
        let mut shard = self.table.shard(block);
        let found = shard.get(block).filter(|frame| accept(frame))?;
        // An empty, unpinned frame was abandoned before its read started, so it is not a hit.
        let is_hit = found.loaded().is_some() || found.is_pinned();
        let frame = pin(found, max_usage);
        shard.counters(block.file, class).hits += u64::from(is_hit);
        Some(frame)
    }

    /// Prepares the pages of a finished read, and makes its frames visible to all streams.
    pub fn publish(&self, target: &mut ReadTarget, failures: &[FailedRange]) {
        while let Some((frame, buffer)) = target.frames.last_mut() {
            let block = frame.block;
            let span = Span::of_block(block, buffer.len());
            let mut failure = (failures.iter().find(|failure| span.overlaps(&failure.bytes)))
                .map(|it| BlockError::new(block, self.storage.path(block), Arc::clone(&it.cause)));
            if failure.is_none() {
                self.storage.prepare(block, buffer, &mut |_, why| {
                    let path = self.storage.path(block);
                    failure = Some(BlockError::new(block, path, Cause::Rejected(why)));
                });
            }
            let mut shard = self.table.shard(block);
            shard.counters(block.file, frame.class).blocks_read += 1;
            if failure.is_some() {
                // Streams that have already pinned the frame get the same error. The next access
                // reads the block again.
                shard.remove(frame);
            }
            drop(shard);
            frame.publish(Loaded { buffer: mem::take(buffer), failure });
            target.frames.pop();
        }
    }

    /// Converts a page into `Bytes` that pin its frame. Once such pins hold a quarter of the pool,
    /// the page is copied instead, so that a consumer that keeps every page cannot use up all
    /// frames.
    pub fn keep(self: &Arc<Self>, frame: Arc<Frame>) -> Bytes {
        if take_one(&self.kept_pins, self.frame_count / 4) {
            Bytes::from_owner(KeptPin { frame, pool: Arc::clone(self) })
        } else {
            Bytes::copy_from_slice(frame.bytes())
        }
    }
}

struct KeptPin {
    frame: Arc<Frame>,
    pool: Arc<Pool>,
}

impl AsRef<[u8]> for KeptPin {
    fn as_ref(&self) -> &[u8] {
        self.frame.bytes()
    }
}

impl Drop for KeptPin {
    fn drop(&mut self) {
        self.pool.kept_pins.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The state of one stream that uses a pool.
pub(crate) struct PoolShare {
    pub pool: Arc<Pool>,
    ring: Option<BufferRing>,
    max_usage: u8,
    /// Counts the hits that have the same file and class as the stream's first hit.
    hit_counter: Option<Arc<HitCounter>>,
    look_ahead_pins: usize,
}

impl PoolShare {
    pub fn new(pool: Arc<Pool>, ring: Option<BufferRing>) -> Self {
        pool.streams.fetch_add(1, Ordering::Relaxed);
        // A bulk scan should not make a page stay in the pool. `PinBuffer` has the same rule for a
        // buffer access strategy.
        let max_usage = if ring.is_some() { 1 } else { MAX_USAGE };
        Self { pool, ring, max_usage, hit_counter: None, look_ahead_pins: 0 }
    }

    /// Pins the frame of `block`, and assigns an empty frame if the block has none. Returns `None`
    /// if all frames are pinned. This corresponds to `BufferAlloc` in PostgreSQL.
    ///
    /// If the block `is_needed` next, and the streams themselves have pinned the frames, the pool
    /// grows instead. Waiting could deadlock, because those streams may be idle.
    #[inline(always)]
    pub fn pin(
        &mut self,
        block: BlockId,
        class: AccessClass,
        is_needed: bool,
    ) -> Option<Arc<Frame>> {
        let max_usage = self.max_usage;
        self.pool
            .find(block, class, max_usage, |_| true)
            .or_else(|| self.miss(block, class, is_needed))
    }

    /// Pins `block` if its page is loaded. If it is not, no access is counted.
    #[inline(always)]
    pub fn pin_hit(&mut self, block: BlockId, class: AccessClass) -> Option<Arc<Frame>> {
        let Some(hit_counter) =
            self.hit_counter.as_ref().filter(|it| it.key == (block.file, class))
        else {
            return self.pin_hit_without_counter(block, class);
        };
        let shard = self.pool.table.shard(block);
        let frame = pin(shard.get(block).filter(|frame| frame.is_good())?, self.max_usage);
        drop(shard);
        hit_counter.add_hit();
        Some(frame)
    }

    #[inline(never)]
    fn pin_hit_without_counter(
        &mut self,
        block: BlockId,
        class: AccessClass,
    ) -> Option<Arc<Frame>> {
        let frame = self.pool.find(block, class, self.max_usage, Frame::is_good)?;
        self.hit_counter.get_or_insert_with(|| self.pool.table.open_hit_counter(block.file, class));
        Some(frame)
    }

    /// This is not inlined, so that it does not slow down the code for hits.
    #[inline(never)]
    fn miss(&mut self, block: BlockId, class: AccessClass, is_needed: bool) -> Option<Arc<Frame>> {
        let (pool, max_usage) = (&*self.pool, self.max_usage);
        let mut clock = unpoisoned(pool.clock.lock());
        pool.find(block, class, max_usage, |_| true)
            .or_else(|| clock.assign(&pool.table, block, class, self.ring.as_mut()))
            .or_else(|| {
                // Look-ahead and kept pages leave a quarter of the pool. Each stream needs two
                // frames of that: for the page that it has delivered, and for the next one. Streams
                // that have been dropped are no longer counted, but may still have reads in flight.
                let needed = 2 * (pool.streams.load(Ordering::Relaxed) - 1);
                let spare = needed.saturating_sub(pool.frame_count / 4);
                let is_busy =
                    clock.frames() < pool.frame_count + spare.max(clock.frames_being_read());
                (is_needed && is_busy).then(|| clock.grow(pool.storage.block_size()))?;
                clock.assign(&pool.table, block, class, None)
            })
    }

    /// Returns whether a stream with `queued` blocks may pin one more. It has the purpose of
    /// `GetAdditionalPinLimit` in PostgreSQL.
    ///
    /// Look-ahead may use only half of the pool, so that idle streams cannot starve the others. The
    /// streams share that half equally. A single stream gets only half of it, which leaves room for
    /// a second stream.
    #[inline]
    pub fn may_look_ahead(&mut self, queued: u32) -> bool {
        let budget = self.pool.frame_count / 2;
        if queued as usize >= budget / self.pool.streams.load(Ordering::Relaxed).max(2) {
            return false;
        } else if queued as usize <= self.look_ahead_pins {
            return true;
        }
        let granted = take_one(&self.pool.look_ahead_pins, budget);
        self.look_ahead_pins += usize::from(granted);
        granted
    }

    /// Returns the part of the stream's pin allowance that a queue of this length does not need.
    #[inline]
    pub fn shrink_to(&mut self, queued: u32) {
        if let Some(surplus @ 1..) = self.look_ahead_pins.checked_sub(queued as usize) {
            self.pool.look_ahead_pins.fetch_sub(surplus, Ordering::Relaxed);
            self.look_ahead_pins -= surplus;
        }
    }
}

impl Drop for PoolShare {
    fn drop(&mut self) {
        self.shrink_to(0);
        self.hit_counter
            .iter()
            .for_each(|hit_counter| self.pool.table.close_hit_counter(hit_counter));
        self.pool.streams.fetch_sub(1, Ordering::Relaxed);
    }
}
