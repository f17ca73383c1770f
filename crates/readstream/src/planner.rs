//! When to ask for another block, and when to start a read. No system calls, no buffers.
//!
//! ```text
//!  consumer <- [ 7 8 9 | 20 21 | 40 41 42 ] <- source
//!                 \_ started _/  \ pending /
//!               \________ queued ________/
//! ```
//!
//! Neighbouring blocks gather in one *pending* read. It starts when it is full, when a block arrives
//! that cannot join it, when the source has no more to say, or when the consumer needs it. Otherwise
//! it waits to grow: above, 43 would join it, and 50 would start it and open the next.
//!
//! The source is asked only while the pending read could start. So whatever it answers can be
//! queued, and no block has to be put back for want of an I/O slot or of memory.

use std::ops::Range;

use crate::block::Run;
use crate::look_ahead::{Limits, LookAhead, Observation, Window};
use crate::{BlockId, BlockNumber};

pub(crate) struct Planner {
    policy: Box<dyn LookAhead>,
    limits: Limits,
    /// The combine limit of the pending read, which depends on its extent.
    read_limit: u32,
    window: Window,
    memory_blocks: u32,
    queued: u32,
    reads_in_flight: u32,
    held_blocks: u32,
    pending: Option<Pending>,
}

struct Pending {
    run: Run,
    extent: Range<BlockNumber>,
    /// Queued blocks that the consumer takes before it needs this read.
    ahead: u32,
}

impl Planner {
    pub fn new(mut policy: Box<dyn LookAhead>, limits: Limits, memory_blocks: u32) -> Self {
        let window = policy.observe(Observation::Start, &limits);
        Self {
            policy,
            limits,
            read_limit: limits.io_combine_limit,
            window,
            memory_blocks,
            queued: 0,
            reads_in_flight: 0,
            held_blocks: 0,
            pending: None,
        }
    }

    #[inline]
    pub fn queued(&self) -> u32 {
        self.queued
    }

    pub fn reads_in_flight(&self) -> u32 {
        self.reads_in_flight
    }

    #[inline]
    pub fn window(&self) -> Window {
        self.window
    }

    #[inline]
    pub fn pending(&self) -> Option<Run> {
        self.pending.as_ref().map(|pending| pending.run)
    }

    /// Buffers come in few sizes, so that they can be used again.
    #[inline]
    pub fn buffer_blocks(&self, read_blocks: u32) -> u32 {
        read_blocks.next_power_of_two().min(self.read_limit).max(read_blocks)
    }

    /// Whether there is an I/O slot, and memory for the pending read.
    #[inline]
    pub fn can_start(&self) -> bool {
        let needed = self.pending().map_or(0, |run| self.buffer_blocks(run.len));
        self.reads_in_flight < self.limits.io_concurrency
            && self.held_blocks + needed <= self.memory_blocks
    }

    #[inline]
    pub fn wants_block(&self) -> bool {
        let growing =
            |pending: &Pending| pending.ahead == 0 && pending.run.len < self.window.read_blocks;
        self.queued == 0
            || (self.queued < self.window.distance || self.pending.as_ref().is_some_and(growing))
                && self.queued < self.limits.distance
                && self.can_start()
    }

    #[inline]
    pub fn pending_is_full(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| {
            pending.run.len == self.read_limit || pending.run.len as usize == pending.extent.len()
        })
    }

    #[inline]
    pub fn pending_is_needed(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.ahead == 0)
    }

    /// Adds `block` to the pending read, if it lies at either end of it, and returns that read.
    #[inline]
    pub fn merge(&mut self, block: BlockId) -> Option<Run> {
        let Pending { run, extent, .. } = self.pending.as_mut()?;
        if block.file != run.first.file
            || run.len == self.read_limit
            || !extent.contains(&block.number)
        {
            return None;
        }
        if self.window.merge_descending && block.number + 1 == run.first.number {
            run.first = block;
        } else if block.number != run.first.number + run.len {
            return None;
        }
        run.len += 1;
        Some(*run)
    }

    /// How many more blocks [`wants_block`](Self::wants_block) is sure to want, and
    /// [`merge`](Self::merge) to take, if each follows the end of the pending read.
    #[inline]
    pub fn room_to_extend(&self) -> u32 {
        let Some(Pending { run, extent, ahead }) = &self.pending else { return 0 };
        let limit = self.read_limit;
        if self.reads_in_flight >= self.limits.io_concurrency
            || self.held_blocks + limit > self.memory_blocks
        {
            return 0;
        }
        let to_grow = if *ahead == 0 { self.window.read_blocks.saturating_sub(run.len) } else { 0 };
        let wanted = self.window.distance.saturating_sub(self.queued).max(to_grow);
        let fits = (limit - run.len).min(extent.end - (run.first.number + run.len));
        wanted.min(fits).min(self.limits.distance.saturating_sub(self.queued))
    }

    /// Queues that many blocks, or fewer, and returns the read.
    #[inline]
    pub fn extend(&mut self, blocks: u32) -> Run {
        let run = &mut self.pending.as_mut().expect("there was room in it").run;
        run.len += blocks;
        self.queued += blocks;
        *run
    }

    pub fn open(&mut self, block: BlockId, extent: Range<BlockNumber>) {
        debug_assert!(self.pending.is_none());
        self.pending = Some(Pending { run: Run::single(block), extent, ahead: self.queued });
    }

    /// Sets the combine limit of the next read, and adopts the depth of a backend that overlaps.
    pub fn adopt(&mut self, read_limit: u32, depth: Option<u32>) {
        self.read_limit = read_limit.min(self.limits.distance).max(1);
        let Some(io_concurrency) = depth else { return };
        let limits = Limits {
            io_combine_limit: self.read_limit,
            io_concurrency,
            always_waits: true,
            ..self.limits
        };
        if limits != self.limits {
            self.limits = limits;
            self.observe(Observation::NewLimits);
        }
    }

    pub fn take_pending(&mut self) -> Option<Run> {
        self.pending.take().map(|pending| pending.run)
    }

    #[inline]
    pub fn enqueued(&mut self) {
        self.queued += 1;
    }

    #[inline]
    pub fn delivered(&mut self) {
        self.queued -= 1;
        if let Some(pending) = &mut self.pending {
            pending.ahead -= 1;
        }
    }

    pub fn started(&mut self, buffer_blocks: u32) {
        self.reads_in_flight += 1;
        self.held_blocks += buffer_blocks;
    }

    pub fn finished(&mut self) {
        self.reads_in_flight -= 1;
    }

    pub fn released(&mut self, buffer_blocks: u32) {
        self.held_blocks -= buffer_blocks;
    }

    #[inline]
    pub fn hit(&mut self, ends_read: bool) {
        self.observe(Observation::Hit { reads_in_flight: self.reads_in_flight, ends_read });
    }

    #[inline]
    pub fn observe(&mut self, seen: Observation) {
        self.window = self.policy.observe(seen, &self.limits);
    }

    /// Forgets the queue. Reads in flight still have to finish.
    pub fn reset(&mut self) {
        self.queued = 0;
        self.pending = None;
        self.observe(Observation::Reset);
    }
}
