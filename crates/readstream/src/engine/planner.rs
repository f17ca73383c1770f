//! Decides the next read: when to ask for another item, whether it joins the pending read, and when
//! that read may start. It makes no system calls and touches no buffers.
//!
//! Three things are rationed. The *distance* is set by the policy. A read takes an *I/O slot* from
//! its start until the consumer reaches it. *Memory* is promised to the pending read as it grows, so
//! that it can always start, and is held until the read is retired.

#[cfg(test)]
mod tests;

use std::mem;
use std::ops::Range;

use crate::StreamOptions;
use crate::block::{Span, Unit};
use crate::descriptor::Preference;
use crate::look_ahead::{Limits, LookAhead, Observation, Window};
use crate::memory::ALIGNMENT;

/// A source that is known to have at most this many items is taken for a batch, all of which is
/// wanted. Its reads start together.
const MAX_BATCH: usize = 64;
/// The size of the smallest buffer for byte ranges.
const MIN_RANGE_BUFFER: usize = 1024;

pub(super) struct Planner {
    policy: Box<dyn LookAhead>,
    window: Window,
    /// The limits for files.
    own_limits: Limits,
    /// The limits that the policy was told last, which may be a backend's.
    limits: Limits,
    /// The most that a backend may ask for.
    max_preference: Preference,
    block_size: usize,
    /// Buffers come in powers of two of this size, so that they can be used again. It is 0 with a
    /// pool, where reads need no buffers.
    buffer_unit: usize,
    max_gap: u64,
    memory_limit: usize,

    queued_blocks: u32,
    reads_in_flight: u32,
    held_bytes: usize,
    pending: Option<Pending>,
    /// The parts of the pending read that no item has asked for.
    gaps: Vec<Range<u64>>,
}

/// Where an item lies.
#[derive(Clone)]
pub(super) struct Site {
    /// The bytes of its extent, which no read may leave.
    pub extent: Range<u64>,
    /// Set for a backend.
    pub preference: Option<Preference>,
    /// Set if reads must be widened for `O_DIRECT`: what to add to a byte's number, modulo the
    /// alignment, to get its position in the file.
    pub skew: Option<u64>,
}

struct Pending {
    span: Span,
    site: Site,
    max_len: usize,
    /// The blocks that it reads for items, repeats excluded.
    blocks: u32,
    /// Queued blocks that the consumer takes before it needs this read.
    blocks_ahead: u32,
}

/// A read that is to start now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Plan {
    pub span: Span,
    /// The blocks that it reads for items.
    pub blocks: u32,
    /// Whether it is widened to the alignment of `O_DIRECT`.
    pub is_padded: bool,
    /// The padding before the span.
    pub lead: usize,
    /// The bytes to read, with that padding and any after the span.
    pub len: usize,
    /// The size of its buffer; 0 if it fills frames.
    pub buffer_len: usize,
    pub takes_slot: bool,
}

/// What the pending read can do for an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    /// It has grown to cover the item.
    Joined,
    /// It was already going to read the item.
    Repeat,
    /// It could cover the item, once an earlier read has given back its memory.
    NoMemory,
    /// Nothing, or there is no pending read.
    Apart,
}

impl Planner {
    /// `max_pins` is set if reads fill a pool's frames. `options` have been validated.
    pub fn new(
        options: &StreamOptions,
        block_size: usize,
        unit: Unit,
        max_pins: Option<usize>,
        known_len: Option<usize>,
    ) -> Self {
        let memory_blocks = options.memory_blocks(block_size);
        let distance = max_pins.unwrap_or(memory_blocks) as u32;
        let limits = Limits {
            io_combine_limit: options.combine_limit().min(distance),
            io_concurrency: options.concurrency(),
            distance,
            full_scan: options.full_scan,
            start_distance: match (known_len.filter(|&len| len <= MAX_BATCH), unit) {
                (Some(len), Unit::Blocks) => distance.min(len as u32).max(1),
                (Some(2..), Unit::Bytes) => distance,
                _ => 1,
            },
        };
        // Unless the user has chosen, leave a backend the memory for four reads to overlap.
        let max_blocks = match options.io_combine_limit {
            Some(_) => limits.io_combine_limit,
            None => limits.io_combine_limit.max(distance / 4),
        };
        let mut policy = (options.look_ahead)();
        Self {
            window: policy.observe(Observation::Start, &limits),
            policy,
            own_limits: limits,
            limits,
            max_preference: Preference {
                read_size: max_blocks as usize * block_size,
                depth: options.io_concurrency.unwrap_or(StreamOptions::MAX_IO_CONCURRENCY),
            },
            block_size,
            buffer_unit: match (max_pins, unit) {
                (Some(_), _) => 0,
                (None, Unit::Blocks) => block_size,
                (None, Unit::Bytes) => MIN_RANGE_BUFFER,
            },
            // A pool has no frames for the blocks in a gap.
            max_gap: if max_pins.is_some() { 0 } else { options.max_gap as u64 },
            memory_limit: memory_blocks * block_size,
            queued_blocks: 0,
            reads_in_flight: 0,
            held_bytes: 0,
            pending: None,
            gaps: Vec::new(),
        }
    }

    /// Whether to ask the source for another item. If so, the pending read can start, should that
    /// item not join it.
    #[inline]
    pub fn wants_item(&self) -> bool {
        let is_growing = |pending: &Pending| {
            pending.blocks_ahead == 0
                && pending.span.len() / self.block_size < self.window.read_blocks as usize
        };
        self.queued_blocks == 0
            || (self.is_short_of_distance() || self.pending.as_ref().is_some_and(is_growing))
                && self.queued_blocks < self.limits.distance
                && self.has_free_slot()
    }

    /// Whether the policy wants more blocks queued, apart from making the next read larger.
    #[inline]
    pub fn is_short_of_distance(&self) -> bool {
        self.queued_blocks < self.window.distance.max(1)
    }

    #[inline]
    fn has_free_slot(&self) -> bool {
        self.reads_in_flight < self.limits.io_concurrency
    }

    /// Has the pending read cover an item, if it can.
    pub fn join(&mut self, item: Span, blocks: u32) -> Fit {
        let Some(pending @ Pending { span, site, .. }) = &self.pending else { return Fit::Apart };
        if item.file != span.file || item.start < site.extent.start || item.end > site.extent.end {
            return Fit::Apart;
        }
        if span.contains(item) && !self.gaps.iter().any(|gap| item.overlaps(gap)) {
            return if self.window.share_repeats { Fit::Repeat } else { Fit::Apart };
        }
        let gap = span.end.min(item.end)..span.start.max(item.start);
        let max_gap = if self.window.bridge_gaps { self.max_gap } else { 0 };
        let joined =
            Span { start: span.start.min(item.start), end: span.end.max(item.end), ..item };
        if gap.end.saturating_sub(gap.start) > max_gap
            || joined.end - joined.start > pending.max_len as u64
            || item.start < span.start && !self.window.merge_descending
        {
            return Fit::Apart;
        }
        if !self.has_memory_for(joined, site, pending.max_len) {
            return Fit::NoMemory;
        }
        if gap.start < gap.end {
            self.gaps.push(gap);
        } else if item.overlaps(&(span.start..span.end)) {
            remove_from(&mut self.gaps, item);
        }
        let pending = self.pending.as_mut().expect("it was there above");
        (pending.span, pending.blocks) = (joined, pending.blocks + blocks);
        Fit::Joined
    }

    /// Opens the next pending read, unless there is no memory for it yet.
    pub fn open(&mut self, item: Span, blocks: u32, site: Site) -> bool {
        debug_assert!(self.pending.is_none() && self.gaps.is_empty());
        let limits = self.limits_for(site.preference);
        let max_len = limits.io_combine_limit as usize * self.block_size;
        if self.queued_blocks > 0 && !self.has_memory_for(item, &site, max_len) {
            return false;
        }
        // A backend that never waits needs no look-ahead, so it leaves the stream's limits alone.
        if limits != self.limits && !site.preference.is_some_and(Preference::is_inline) {
            self.limits = limits;
            self.observe(Observation::NewLimits);
        }
        let blocks_ahead = self.queued_blocks;
        self.pending = Some(Pending { span: item, site, max_len, blocks, blocks_ahead });
        true
    }

    fn limits_for(&self, preference: Option<Preference>) -> Limits {
        let Some(Preference { read_size, depth }) = preference else { return self.own_limits };
        let blocks = read_size.min(self.max_preference.read_size) / self.block_size;
        Limits {
            io_combine_limit: blocks.max(1) as u32,
            io_concurrency: depth.min(self.max_preference.depth),
            start_distance: self.own_limits.distance,
            ..self.own_limits
        }
    }

    fn has_memory_for(&self, span: Span, site: &Site, max_len: usize) -> bool {
        self.held_bytes + self.buffer_len(pad(span, site).1, max_len) <= self.memory_limit
    }

    /// The size of the buffer for a read of `len` bytes. Only a long range exceeds `max_len`.
    #[inline]
    pub fn buffer_len(&self, len: usize, max_len: usize) -> usize {
        let mut size = self.buffer_unit;
        while size < len && size > 0 {
            size *= 2;
        }
        if len <= max_len { size.min(max_len) } else { size }
    }

    /// Whether the pending read should start now. `source_ran_out` says that no item will join it soon.
    #[inline]
    pub fn is_due(&self, source_ran_out: bool) -> bool {
        self.is_needed()
            || (source_ran_out && self.pending.is_some() || self.is_full()) && self.has_free_slot()
    }

    /// Whether the pending read can grow no further, and has an I/O slot to start in.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.pending.as_ref().is_some_and(|Pending { span, site, max_len, .. }| {
            span.len() >= *max_len || (span.start..span.end) == site.extent
        }) && self.has_free_slot()
    }

    /// Whether the head of the queue lies in the pending read.
    #[inline]
    pub fn is_needed(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.blocks_ahead == 0)
    }

    /// Ends the pending read's growth, and puts its gaps into the empty list `gaps`. Call
    /// [`started`](Self::started) unless nothing is left to read.
    pub fn take_pending(&mut self, gaps: &mut Vec<Range<u64>>) -> Plan {
        let Pending { span, site, max_len, blocks, .. } =
            self.pending.take().expect("there is a pending read");
        mem::swap(gaps, &mut self.gaps);
        let (lead, len) = pad(span, &site);
        let takes_slot = !site.preference.is_some_and(Preference::is_inline);
        let (is_padded, buffer_len) = (site.skew.is_some(), self.buffer_len(len, max_len));
        Plan { span, blocks, is_padded, lead, len, buffer_len, takes_slot }
    }

    pub fn started(&mut self, plan: &Plan) {
        self.reads_in_flight += u32::from(plan.takes_slot);
        self.held_bytes += plan.buffer_len;
    }

    pub fn finished(&mut self, plan: &Plan) {
        self.reads_in_flight -= u32::from(plan.takes_slot);
    }

    pub fn retired(&mut self, buffer_len: usize) {
        self.held_bytes -= buffer_len;
    }

    #[inline]
    pub fn enqueued(&mut self, blocks: u32) {
        self.queued_blocks += blocks;
    }

    #[inline]
    pub fn delivered(&mut self, blocks: u32) {
        self.queued_blocks -= blocks;
        if let Some(pending) = &mut self.pending {
            pending.blocks_ahead -= blocks;
        }
    }

    /// Tells the policy what has happened.
    #[inline]
    pub fn observe(&mut self, seen: Observation) {
        self.window = self.policy.observe(seen, &self.limits);
    }

    /// Forgets the queue. Reads that have started still have to finish and be retired.
    pub fn reset(&mut self) {
        self.queued_blocks = 0;
        self.pending = None;
        self.gaps.clear();
        self.observe(Observation::Reset);
    }

    #[inline]
    pub fn window(&self) -> Window {
        self.window
    }

    #[inline]
    pub fn own_limits(&self) -> &Limits {
        &self.own_limits
    }

    #[inline]
    pub fn pending(&self) -> Option<Span> {
        self.pending.as_ref().map(|pending| pending.span)
    }

    #[inline]
    pub fn queued_blocks(&self) -> u32 {
        self.queued_blocks
    }

    pub fn reads_in_flight(&self) -> u32 {
        self.reads_in_flight
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn memory_limit(&self) -> usize {
        self.memory_limit
    }
}

/// The padding before a span, and the length with all padding.
fn pad(span: Span, site: &Site) -> (usize, usize) {
    let Some(skew) = site.skew else { return (0, span.len()) };
    let lead = (span.start.wrapping_add(skew) % ALIGNMENT as u64) as usize;
    (lead, (lead + span.len()).next_multiple_of(ALIGNMENT))
}

/// Takes an item's bytes out of the gaps.
fn remove_from(gaps: &mut Vec<Range<u64>>, item: Span) {
    while let Some(found) = gaps.iter().position(|gap| item.overlaps(gap)) {
        let gap = gaps.swap_remove(found);
        let rest = [gap.start..item.start, item.end..gap.end];
        gaps.extend(rest.into_iter().filter(|part| !part.is_empty()));
    }
}
