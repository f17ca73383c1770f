//! The pool as streams use it.
//!
//! A hit takes one shard's lock. A miss takes the clock's as well, first: frames enter the table
//! only under it, so two misses of one block end up with one frame.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::clock::{Clock, MAX_USAGE, Ring};
use super::frame::{Frame, Loaded};
use super::table::{Table, Tally};
use crate::block::Span;
use crate::io::{Failure, Target};
use crate::{AccessClass, BlockError, BlockId, Cause, Storage, memory, unpoisoned};

pub(crate) struct Pool {
    pub storage: Arc<dyn Storage>,
    pub frame_count: usize,
    pub(super) table: Table,
    pub(super) clock: Mutex<Clock>,
    /// Rises when files may have been replaced or resized, so that streams locate them again.
    pub file_epoch: AtomicU64,
    streams: AtomicUsize,
    /// Pins held by look-ahead, beyond each stream's first.
    look_ahead_pins: AtomicUsize,
    /// Pins held as `Bytes`.
    kept_pins: AtomicUsize,
}

/// Adds one to `counter`, unless it has reached `limit`.
fn take_one(counter: &AtomicUsize, limit: usize) -> bool {
    let add = |taken: usize| (taken < limit).then_some(taken + 1);
    counter.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok()
}

/// The caller holds the lock of the frame's shard.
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
            table: Table::default(),
            file_epoch: AtomicU64::new(0),
            streams: AtomicUsize::new(0),
            look_ahead_pins: AtomicUsize::new(0),
            kept_pins: AtomicUsize::new(0),
        }
    }

    /// Pins `block` if it has a frame that `accept`s it.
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
        // An empty frame that nobody holds was abandoned before its read.
        let is_hit = found.loaded().is_some() || found.is_pinned();
        let frame = pin(found, max_usage);
        shard.counters(block.file, class).hits += u64::from(is_hit);
        Some(frame)
    }

    /// Checks the frames of a finished read and makes them visible.
    pub fn publish(&self, target: &mut Target, failures: &[Failure]) {
        while let (Some(frame), Some(buffer)) = (target.frames.last(), target.buffers.last()) {
            let block = frame.block;
            let span = Span::of_block(block, buffer.len());
            let mut failure = (failures.iter().find(|failure| span.overlaps(&failure.bytes)))
                .map(|it| BlockError::new(block, self.storage.path(block), Arc::clone(&it.cause)));
            if failure.is_none() {
                self.storage.check(block, buffer, &mut |_, why| {
                    let path = self.storage.path(block);
                    failure = Some(BlockError::new(block, path, Cause::Rejected(why)));
                });
            }
            let mut shard = self.table.shard(block);
            shard.counters(block.file, frame.class).blocks_read += 1;
            if failure.is_some() {
                // Those who hold it now share the failure. The next access tries again.
                shard.remove(frame);
            }
            drop(shard);
            frame.publish(Loaded { buffer: target.buffers.pop().unwrap_or_default(), failure });
            target.frames.pop();
        }
    }

    /// A page as `Bytes`: a pin, or a copy once such pins hold a quarter of the pool. A consumer
    /// who keeps every page must not starve the streams.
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

/// One stream's use of a pool.
pub(crate) struct PoolShare {
    pub pool: Arc<Pool>,
    ring: Option<Ring>,
    max_usage: u8,
    /// For the file and class of the stream's first hit.
    tally: Option<Arc<Tally>>,
    look_ahead_pins: usize,
}

impl PoolShare {
    pub fn new(pool: Arc<Pool>, ring: Option<Ring>) -> Self {
        pool.streams.fetch_add(1, Ordering::Relaxed);
        // A bulk scan's visit is no reason to keep a page.
        let max_usage = if ring.is_some() { 1 } else { MAX_USAGE };
        Self { pool, ring, max_usage, tally: None, look_ahead_pins: 0 }
    }

    /// Pins `block`'s frame, which may be new and empty. `None` if all frames are pinned.
    #[inline(always)]
    pub fn pin(&mut self, block: BlockId, class: AccessClass) -> Option<Arc<Frame>> {
        let max_usage = self.max_usage;
        self.pool
            .find(block, class, max_usage, |_| true)
            .or_else(|| self.miss(block, class, max_usage))
    }

    /// Pins `block` if its page is ready. Otherwise it counts as no access.
    #[inline(always)]
    pub fn pin_hit(&mut self, block: BlockId, class: AccessClass) -> Option<Arc<Frame>> {
        let Some(tally) = self.tally.as_ref().filter(|it| it.key == (block.file, class)) else {
            return self.pin_untallied_hit(block, class);
        };
        let shard = self.pool.table.shard(block);
        let frame = pin(shard.get(block).filter(|frame| frame.is_good())?, self.max_usage);
        drop(shard);
        tally.add_hit();
        Some(frame)
    }

    #[inline(never)]
    fn pin_untallied_hit(&mut self, block: BlockId, class: AccessClass) -> Option<Arc<Frame>> {
        let frame = self.pool.find(block, class, self.max_usage, Frame::is_good)?;
        self.tally.get_or_insert_with(|| self.pool.table.open_tally(block.file, class));
        Some(frame)
    }

    /// Kept apart, so that a hit does not pay for its registers.
    #[inline(never)]
    fn miss(&mut self, block: BlockId, class: AccessClass, max_usage: u8) -> Option<Arc<Frame>> {
        let pool = &*self.pool;
        let mut clock = unpoisoned(pool.clock.lock());
        pool.find(block, class, max_usage, |_| true)
            .or_else(|| clock.assign(&pool.table, block, class, self.ring.as_mut()))
    }

    /// Whether a stream that has `queued` blocks may pin one more. Look-ahead gets half of the
    /// pool, so that streams which lie idle cannot starve the others. They share that equally, and
    /// one alone leaves a share for the next.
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

    /// Gives back the allowance that a queue of this length does not use.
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
        self.tally.iter().for_each(|tally| self.pool.table.close_tally(tally));
        self.pool.streams.fetch_sub(1, Ordering::Relaxed);
    }
}
