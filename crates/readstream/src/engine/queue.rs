//! The queue of items. Look-ahead adds items at the tail, and the consumer takes them from the
//! head.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use super::extents::Extents;
use super::feed::{Items, SourceItem};
use super::planner::{Fit, Location, PlannedRead, Planner};
use super::pooled::Pooled;
use super::reads::{At, Reads, Stage};
use crate::block::{Ticket, Unit};
use crate::look_ahead::Observation;
use crate::pool::Frame;
use crate::wait::Wait;
use crate::{BlockError, Counters, Error, RateLimit};

/// A batch is submitted when it contains this fraction of the reads in flight.
const FLUSH_DIVISOR: u32 = 4;

pub(super) struct Queue {
    pub entries: VecDeque<QueuedItem>,
    pub planner: Planner,
    pub reads: Reads,
    pub extents: Extents,
    pub unit: Unit,
    /// The counters that the queue maintains. The `Reader` maintains the others.
    pub counters: Counters,
    /// The number of consecutive reads that had neither a wait nor a failure.
    pub reads_without_wait: u32,
    /// The number of calls until the next full check of the invariants.
    pub check_countdown: usize,
}

pub(super) struct QueuedItem {
    pub item: SourceItem,
    pub place: Place,
}

/// Where the bytes of a queued item are, or will be.
pub(super) enum Place {
    /// In the buffer of one of the stream's reads.
    Read(Ticket),
    /// In a frame of the pool. The ticket is set if one of this stream's reads fills the frame.
    Frame(Arc<Frame>, Option<Ticket>),
    /// The item is an empty byte range.
    Empty,
    /// The storage could not locate the item.
    Failed(BlockError),
}

impl Place {
    #[inline]
    pub fn ticket(&self) -> Option<Ticket> {
        match *self {
            Self::Read(ticket) => Some(ticket),
            Self::Frame(_, ticket) => ticket,
            Self::Empty | Self::Failed(_) => None,
        }
    }
}

impl Queue {
    #[inline(always)]
    pub fn new(planner: Planner, reads: Reads, extents: Extents, unit: Unit) -> Self {
        let (entries, counters, reads_without_wait, check_countdown) = Default::default();
        Self {
            entries,
            planner,
            reads,
            extents,
            unit,
            counters,
            reads_without_wait,
            check_countdown,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Queues as many items as the planner wants, and starts the reads that are due. This
    /// corresponds to `read_stream_look_ahead` in PostgreSQL.
    pub fn look_ahead(
        &mut self,
        feed: &mut dyn Items,
        mut pooled: Option<&mut Pooled>,
        waker: &Waker,
    ) {
        if !self.is_empty() {
            self.release_consumed();
        }
        while self.wants_item(pooled.as_deref_mut())
            && let Some(item) = feed.peek(&mut self.extents, waker)
            && let Some(place) = match &mut pooled {
                Some(pooled) => pooled.find_place(self, item),
                None => self.find_place(item),
            }
        {
            feed.accept();
            self.push(item, place);
        }
        if self.planner.is_due(feed.has_run_out()) && self.throttled().is_none() {
            self.start_pending();
        }
    }

    fn wants_item(&self, pooled: Option<&mut Pooled>) -> bool {
        let queued = self.planner.queued_blocks();
        queued == 0
            || self.planner.wants_item()
                && self.throttled().is_none()
                && pooled.is_none_or(|pooled| pooled.share.may_look_ahead(queued))
    }

    /// Returns how long the rate limit delays the next read, or `None` if it may start now.
    #[inline]
    pub fn throttled(&self) -> Option<Duration> {
        self.reads.options.rate_limit.as_ref().and_then(RateLimit::delay)
    }

    /// Finds or creates the read that will supply an item's bytes. Returns `None` if the item
    /// cannot be queued yet.
    fn find_place(&mut self, item: SourceItem) -> Option<Place> {
        if item.span.len() == 0 {
            return Some(Place::Empty);
        }
        if item.needs_fresh_read {
            self.release_consumed();
        }
        if self.planner.window().share_repeats
            && let Some(ticket) = self.reads.share(item.span)
        {
            self.release_consumed();
            self.counters.hits += u64::from(item.blocks);
            return Some(Place::Read(ticket));
        }
        match self.planner.join(item.span, item.blocks) {
            Fit::Joined => {}
            Fit::Repeat => self.counters.hits += u64::from(item.blocks),
            Fit::NoMemory => return None,
            Fit::Separate => {
                self.start_pending();
                // The planner may have asked for this item only to extend the read that has just
                // started. In that case, the item is beyond the distance and has to wait.
                if !self.planner.is_short_of_distance() {
                    return None;
                }
                return match self.open_pending(item) {
                    Ok(opened) => opened.map(Place::Read),
                    Err(error) => Some(Place::Failed(error)),
                };
            }
        }
        self.reads.pending.map(Place::Read)
    }

    /// Begins a new pending read with `item`. Returns `None` if there is no memory for it yet.
    pub fn open_pending(&mut self, item: SourceItem) -> Result<Option<Ticket>, BlockError> {
        self.release_consumed();
        let block_size = self.extents.block_size;
        let extent = self.extents.find(item.block())?;
        let is_padded = self.unit == Unit::Bytes && extent.descriptor.is_direct();
        let location = Location {
            extent: extent.bytes(block_size),
            backend_limits: extent.descriptor.backend_limits(),
            direct_offset: is_padded.then(|| extent.position_of(0, block_size)),
        };
        if self.planner.open(item.span, item.blocks, location) {
            self.reads.pending = Some(self.reads.open(extent.clone()));
        }
        Ok(self.reads.pending)
    }

    fn push(&mut self, item: SourceItem, place: Place) {
        if let Some(ticket) = place.ticket() {
            self.reads[ticket].users += 1;
        }
        self.entries.push_back(QueuedItem { item, place });
        self.planner.enqueued(item.blocks);
        if self.planner.is_full() && self.throttled().is_none() {
            self.start_pending();
        }
    }

    /// Starts the pending read, if there is one. This corresponds to
    /// `read_stream_start_pending_read` in PostgreSQL.
    pub fn start_pending(&mut self) {
        let Some(ticket) = self.reads.pending.take() else { return };
        let urgent = self.planner.is_needed();
        let plan = self.planner.take_pending(&mut self.reads[ticket].gaps);
        self.start(ticket, plan, urgent);
    }

    pub fn start(&mut self, ticket: Ticket, plan: PlannedRead, urgent: bool) {
        let distance = self.planner.queued_blocks();
        let Some(plan) = self.reads.start(ticket, plan, distance, urgent) else { return };
        self.planner.started(&plan);
        self.counters.sample(distance, self.planner.reads_in_flight());
        if let Some(rate_limit) = &self.reads.options.rate_limit {
            rate_limit.charge(plan.len);
        }
    }

    /// Submits the started reads to the kernel, unless enough other reads keep the disk busy.
    /// Collecting reads saves time, because submitting a batch costs little more than submitting
    /// one read.
    pub fn flush_if_due(&mut self, source_ran_out: bool) -> Result<(), Error> {
        let is_due = source_ran_out
            || self.reads.unflushed * FLUSH_DIVISOR >= self.planner.reads_in_flight();
        if is_due { self.reads.flush() } else { Ok(()) }
    }

    /// Waits until the item at the head of the queue has been read or has failed. Returns false if
    /// the rate limit prevents its read from starting. This corresponds to `WaitReadBuffers` in
    /// PostgreSQL.
    pub fn wait_for_head(&mut self, wait: Wait<'_>) -> Poll<Result<bool, Error>> {
        if self.planner.is_needed() {
            return Poll::Ready(Ok(false));
        }
        if let Some(ticket) = self.entries[0].place.ticket()
            && matches!(self.reads[ticket].stage, Stage::Started)
        {
            let waited = ready!(self.finish(ticket, wait))?;
            let read = &self.reads[ticket];
            let is_immediate = !waited && read.failures.is_empty();
            self.reads_without_wait =
                if is_immediate { self.reads_without_wait.saturating_add(1) } else { 0 };
            self.counters.waits += u64::from(waited);
            self.planner.observe(Observation::Read { blocks: read.plan.blocks, waited });
        }
        Poll::Ready(Ok(true))
    }

    /// Finishes a started read, and returns whether the consumer had to wait for it.
    fn finish(&mut self, ticket: Ticket, wait: Wait<'_>) -> Poll<Result<bool, Error>> {
        let outcome = ready!(self.reads.wait(ticket, wait))?;
        self.planner.finished(&self.reads[ticket].plan);
        self.reads.inspect(ticket, &*self.extents.storage, &outcome);
        Poll::Ready(Ok(outcome.waited))
    }

    /// Removes the head of the queue. Its read must have finished.
    #[inline(always)]
    pub fn pop(&mut self) -> QueuedItem {
        let entry = self.entries.pop_front().expect("the queue has a head");
        self.planner.delivered(entry.item.blocks);
        if let Some(ticket) = entry.place.ticket() {
            self.remove_user(ticket);
        }
        entry
    }

    /// Returns where the bytes of an entry are, or its error. The entry must be the one that was
    /// popped last.
    pub fn locate(&self, QueuedItem { item, place }: QueuedItem) -> Result<At, BlockError> {
        match place {
            Place::Read(ticket) => match self.reads[ticket].failure_of(item.span) {
                Some((byte, cause)) => {
                    let number = byte / self.extents.block_size as u64;
                    Err(self.extents.error(item.span.file.block(number as u32), cause))
                }
                None => Ok(self.reads.locate(ticket, item.span)),
            },
            Place::Frame(frame, _) => match frame.loaded().and_then(|it| it.failure.as_ref()) {
                Some(failure) => Err(failure.clone()),
                None => Ok(At::Frame(frame)),
            },
            Place::Empty => Ok(At::Empty),
            Place::Failed(error) => Err(error),
        }
    }

    /// Records that one queued item no longer needs the read. After its last item, the read becomes
    /// the consumed read.
    #[inline]
    pub fn remove_user(&mut self, ticket: Ticket) {
        self.reads[ticket].users -= 1;
        if self.reads[ticket].users == 0 {
            self.release_consumed();
            self.reads.consumed = Some(ticket);
        }
    }

    #[inline]
    pub fn release_consumed(&mut self) {
        if let Some(ticket) = self.reads.consumed.take() {
            self.planner.released(self.reads.release(ticket));
        }
    }

    pub fn reset(&mut self) {
        self.entries.clear();
        self.planner.reset();
        self.reads.orphan_all();
    }

    /// Waits for the reads that were in flight at a reset, and releases them.
    pub fn drain_orphans(&mut self, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        if !self.reads.has_orphans {
            return Poll::Ready(Ok(()));
        }
        for ticket in self.reads.tickets() {
            match self.reads[ticket].stage {
                Stage::Released => continue,
                Stage::Started => _ = ready!(self.finish(ticket, wait))?,
                Stage::Pending(_) | Stage::Finished => {}
            }
            self.planner.released(self.reads.release(ticket));
        }
        self.reads.has_orphans = false;
        Poll::Ready(Ok(()))
    }
}
