//! Plans the next read. The planner decides when to ask the source for another item, whether that
//! item extends the pending read, and when the pending read may start. It makes no system calls and
//! touches no buffers.
//!
//! It enforces three limits:
//!
//! - The *distance*, which the policy sets, limits the number of queued blocks.
//! - A read occupies an *I/O slot* from its start until the consumer reaches it.
//! - *Memory* is reserved for the pending read as it grows, so that the read can always start. The
//!   memory is held until the read is released. It counts towards the stream's limit and budget.

#[cfg(test)]
mod tests;

use std::mem;
use std::ops::Range;

use crate::StreamOptions;
use crate::backend::BackendLimits;
use crate::block::{Span, Unit};
use crate::budget::Lease;
use crate::buffer::Buffer;
use crate::look_ahead::{Adaptive, Limits, LookAhead, Observation, Window};
use crate::memory::ALIGNMENT;
use crate::options::DEFAULT_MAX_GAP;

/// A backend's read size is limited so that this many reads fit in the stream's memory.
const MIN_BACKEND_READS_IN_MEMORY: u32 = 4;

pub(super) struct Planner {
    /// The policy is `adaptive` unless the user has chosen one.
    policy: Option<Box<dyn LookAhead>>,
    adaptive: Adaptive,
    window: Window,
    /// The limits for reading files.
    own_limits: Limits,
    /// The limits that were last passed to the policy. They may be those of a backend.
    limits: Limits,
    /// The maximum number of blocks in a read, and of reads in flight, that a backend may ask for.
    max_backend_limits: (u32, u32),
    block_size: usize,
    /// What the buffers hold. This is `None` with a pool, because reads then fill frames.
    buffers: Option<Unit>,
    /// The longest gap, if the user has set it or if gaps cannot be read.
    max_gap: Option<usize>,
    memory_limit: usize,

    pub lease: Lease,
    queued_blocks: u32,
    reads_in_flight: u32,
    held_bytes: usize,
    pending: Option<Pending>,
    /// The parts of the pending read that no item has requested.
    gaps: Vec<Range<u64>>,
}

/// Describes the extent in which an item is stored.
#[derive(Clone)]
pub(super) struct Location {
    /// The logical bytes of the extent. A read must stay within them.
    pub extent: Range<u64>,
    /// This is set if the extent is in a backend.
    pub backend_limits: Option<BackendLimits>,
    /// This is set if reads must be padded for `O_DIRECT`. Adding it to a logical offset, with
    /// wrapping, gives the physical offset in the file.
    pub direct_offset: Option<u64>,
}

struct Pending {
    span: Span,
    location: Location,
    max_len: usize,
    max_gap: u64,
    /// The memory that is reserved for the read.
    buffer_len: usize,
    /// The number of requested blocks in the read, not counting repeats.
    blocks: u32,
    /// The number of queued blocks that the consumer will take before it needs this read.
    blocks_ahead: u32,
}

/// Describes a read that is ready to start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct PlannedRead {
    pub span: Span,
    /// The number of requested blocks in the read.
    pub blocks: u32,
    /// Whether the read is padded to the alignment that `O_DIRECT` needs.
    pub is_padded: bool,
    /// The number of padding bytes before the span.
    pub front_padding: usize,
    /// The number of bytes to read, including the padding before and after the span.
    pub len: usize,
    /// The size of the read's buffer, or 0 if the read fills frames.
    pub buffer_len: usize,
    pub takes_slot: bool,
}

/// The result of trying to add an item to the pending read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    /// The read was extended to cover the item.
    Joined,
    /// The read already covered the item.
    Repeat,
    /// The read could cover the item, but only after an earlier read has released its memory.
    NoMemory,
    /// The item needs a separate read, or there is no pending read.
    Separate,
}

impl Planner {
    /// Creates a planner. `max_pins` is set if reads fill the frames of a pool, and `batch` is the
    /// length of a short source. The caller must have validated `options`.
    #[inline(always)]
    pub fn new(
        options: &StreamOptions,
        block_size: usize,
        unit: Unit,
        max_pins: Option<usize>,
        batch: Option<usize>,
        lease: Lease,
    ) -> Self {
        let memory_blocks = options.memory_blocks(block_size);
        let distance = max_pins.unwrap_or(memory_blocks) as u32;
        let limits = Limits {
            io_combine_limit: options.combine_limit().min(distance),
            io_concurrency: options.concurrency(),
            distance,
            full_scan: options.full_scan,
            start_distance: match (batch, unit) {
                // Asking for one more block reveals the end, which starts the last read.
                (Some(len @ 2..), Unit::Blocks) => distance.min(len as u32 + 1),
                (Some(2..), Unit::Bytes) => distance,
                _ => 1,
            },
        };
        // Unless the user has set a combine limit, a backend may use larger reads, as long as
        // several of them fit in memory together.
        let max_blocks = match options.io_combine_limit {
            Some(_) => limits.io_combine_limit,
            None => limits.io_combine_limit.max(distance / MIN_BACKEND_READS_IN_MEMORY),
        };
        let (mut policy, mut adaptive) =
            (options.look_ahead.as_ref().map(|new| new()), Adaptive::default());
        let max_depth = options.io_concurrency.unwrap_or(StreamOptions::MAX_IO_CONCURRENCY);
        let window = observe(&mut policy, &mut adaptive, Observation::Start, &{ limits });
        Self {
            window,
            policy,
            adaptive,
            own_limits: limits,
            limits,
            max_backend_limits: (max_blocks, max_depth),
            block_size,
            buffers: max_pins.is_none().then_some(unit),
            // A pool has no frames for the blocks in a gap, so gaps cannot be read.
            max_gap: if max_pins.is_some() { Some(0) } else { options.max_gap },
            memory_limit: memory_blocks * block_size,
            lease,
            queued_blocks: 0,
            reads_in_flight: 0,
            held_bytes: 0,
            pending: None,
            gaps: Vec::new(),
        }
    }

    /// Returns whether to ask the source for another item. If this is true, the pending read is
    /// able to start, which is necessary if the new item does not extend it.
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

    /// Returns whether fewer blocks are queued than the policy's distance.
    #[inline]
    pub fn is_short_of_distance(&self) -> bool {
        self.queued_blocks < self.window.distance.max(1)
    }

    #[inline]
    fn has_free_slot(&self) -> bool {
        self.reads_in_flight < self.limits.io_concurrency
    }

    /// Extends the pending read to cover an item, if that is possible.
    pub fn join(&mut self, item: Span, blocks: u32) -> Fit {
        let Some(pending @ Pending { span, location, .. }) = &self.pending else {
            return Fit::Separate;
        };
        if item.file != span.file
            || item.start < location.extent.start
            || item.end > location.extent.end
        {
            return Fit::Separate;
        }
        if span.contains(item) && !self.gaps.iter().any(|gap| item.overlaps(gap)) {
            return if self.window.share_repeats { Fit::Repeat } else { Fit::Separate };
        }
        let gap = span.end.min(item.end)..span.start.max(item.start);
        let max_gap = if self.window.bridge_gaps { pending.max_gap } else { 0 };
        let joined =
            Span { start: span.start.min(item.start), end: span.end.max(item.end), ..item };
        if gap.end.saturating_sub(gap.start) > max_gap
            || joined.end - joined.start > pending.max_len as u64
            || item.start < span.start && !self.window.merge_descending
        {
            return Fit::Separate;
        }
        let (span, buffer_len) = (*span, self.buffer_len(pad(joined, location).1, pending.max_len));
        if !self.reserve(buffer_len) {
            return Fit::NoMemory;
        }
        if gap.start < gap.end {
            self.gaps.push(gap);
        } else if item.overlaps(&(span.start..span.end)) {
            remove_from(&mut self.gaps, item);
        }
        let pending = self.pending.as_mut().expect("there is a pending read");
        (pending.span, pending.blocks) = (joined, pending.blocks + blocks);
        pending.buffer_len = buffer_len;
        Fit::Joined
    }

    /// Begins a new pending read with `item`. Returns false if there is no memory for it yet.
    pub fn open(&mut self, item: Span, blocks: u32, location: Location) -> bool {
        debug_assert!(self.pending.is_none() && self.gaps.is_empty());
        let limits = self.limits_for(location.backend_limits);
        let max_len = limits.io_combine_limit as usize * self.block_size;
        let buffer_len = self.buffer_len(pad(item, &location).1, max_len);
        let has_memory = match self.queued_blocks {
            0 => self.lease.allows_needed_read(
                buffer_len,
                self.memory_limit,
                location.backend_limits.is_some(),
            ),
            _ => self.reserve(buffer_len),
        };
        if !has_memory {
            return false;
        }
        // A backend that never waits needs no look-ahead, so it does not change the limits.
        if limits != self.limits && !location.backend_limits.is_some_and(|it| it.is_inline) {
            self.limits = limits;
            self.observe(Observation::NewLimits);
        }
        let blocks_ahead = self.queued_blocks;
        let stated_gap = location.backend_limits.and_then(|it| it.max_gap);
        let max_gap =
            self.max_gap.into_iter().chain(stated_gap).min().unwrap_or(DEFAULT_MAX_GAP) as u64;
        self.pending = Some(Pending {
            span: item,
            location,
            max_len,
            max_gap,
            buffer_len,
            blocks,
            blocks_ahead,
        });
        true
    }

    fn limits_for(&self, backend_limits: Option<BackendLimits>) -> Limits {
        let Some(BackendLimits { read_size, depth, .. }) = backend_limits else {
            return self.own_limits;
        };
        let (max_blocks, max_depth) = self.max_backend_limits;
        Limits {
            io_combine_limit: (read_size / self.block_size).clamp(1, max_blocks as usize) as u32,
            io_concurrency: depth.min(max_depth),
            start_distance: self.own_limits.distance,
            ..self.own_limits
        }
    }

    /// Returns whether the pending read may have a buffer of this size.
    fn reserve(&mut self, buffer_len: usize) -> bool {
        let bytes = self.held_bytes + buffer_len;
        self.buffers.is_none() || bytes <= self.memory_limit && self.lease.grow_to(bytes)
    }

    /// Returns the buffer size for a read of `len` bytes. There are only a few sizes, so that
    /// buffers can be reused. `len` exceeds `max_len` only for a long or padded byte range.
    #[inline]
    pub fn buffer_len(&self, len: usize, max_len: usize) -> usize {
        let size = match self.buffers {
            None => 0,
            Some(Unit::Blocks) if len == self.block_size => len,
            Some(Unit::Blocks) => (len / self.block_size).next_power_of_two() * self.block_size,
            Some(Unit::Bytes) => Buffer::size_for_range(len),
        };
        if len <= max_len { size.min(max_len) } else { size }
    }

    /// Returns whether the pending read should start now. `source_ran_out` means that no further
    /// item will arrive soon.
    #[inline]
    pub fn is_due(&self, source_ran_out: bool) -> bool {
        self.is_needed()
            || (source_ran_out && self.pending.is_some() || self.is_full()) && self.has_free_slot()
    }

    /// Returns whether the pending read cannot grow any further and an I/O slot is free for it.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.pending.as_ref().is_some_and(|Pending { span, location, max_len, .. }| {
            span.len() >= *max_len || (span.start..span.end) == location.extent
        }) && self.has_free_slot()
    }

    /// Returns whether the item at the head of the queue belongs to the pending read.
    #[inline]
    pub fn is_needed(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.blocks_ahead == 0)
    }

    /// Removes the pending read, returns its plan, and moves its gaps into `gaps`, which must be
    /// empty. If the caller then starts the read, it must call [`started`](Self::started).
    pub fn take_pending(&mut self, gaps: &mut Vec<Range<u64>>) -> PlannedRead {
        let Pending { span, location, buffer_len, blocks, .. } =
            self.pending.take().expect("there is a pending read");
        mem::swap(gaps, &mut self.gaps);
        let (front_padding, len) = pad(span, &location);
        let takes_slot = !location.backend_limits.is_some_and(|it| it.is_inline);
        let is_padded = location.direct_offset.is_some();
        PlannedRead { span, blocks, is_padded, front_padding, len, buffer_len, takes_slot }
    }

    pub fn started(&mut self, plan: &PlannedRead) {
        self.reads_in_flight += u32::from(plan.takes_slot);
        self.held_bytes += plan.buffer_len;
    }

    pub fn finished(&mut self, plan: &PlannedRead) {
        self.reads_in_flight -= u32::from(plan.takes_slot);
    }

    pub fn released(&mut self, buffer_len: usize) {
        self.held_bytes -= buffer_len;
        self.lease.shrink_to(self.held_bytes + self.pending.as_ref().map_or(0, |it| it.buffer_len));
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

    /// Reports an event to the policy, and stores the new window.
    #[inline(always)]
    pub fn observe(&mut self, seen: Observation) {
        self.window = observe(&mut self.policy, &mut self.adaptive, seen, &self.limits);
    }

    /// Forgets the queue. Reads that have started must still be finished and released.
    pub fn reset(&mut self) {
        self.queued_blocks = 0;
        self.pending = None;
        self.gaps.clear();
        self.lease.end_turn();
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

#[inline(always)]
fn observe(
    policy: &mut Option<Box<dyn LookAhead>>,
    default: &mut Adaptive,
    seen: Observation,
    limits: &Limits,
) -> Window {
    match policy {
        Some(policy) => policy.observe(seen, limits),
        None => default.observe(seen, limits),
    }
}

/// Returns the padding before `span`, and the length of the read with all padding.
fn pad(span: Span, location: &Location) -> (usize, usize) {
    let Some(direct_offset) = location.direct_offset else { return (0, span.len()) };
    let front_padding = (span.start.wrapping_add(direct_offset) % ALIGNMENT as u64) as usize;
    (front_padding, (front_padding + span.len()).next_multiple_of(ALIGNMENT))
}

/// Removes the bytes of `item` from the gaps.
fn remove_from(gaps: &mut Vec<Range<u64>>, item: Span) {
    while let Some(found) = gaps.iter().position(|gap| item.overlaps(gap)) {
        let gap = gaps.swap_remove(found);
        let rest = [gap.start..item.start, item.end..gap.end];
        gaps.extend(rest.into_iter().filter(|part| !part.is_empty()));
    }
}
