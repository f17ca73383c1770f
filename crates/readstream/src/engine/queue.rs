//! The queue of items. Look-ahead adds items at the tail, and the consumer takes them from the
//! head.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, Waker, ready};
use std::time::Duration;
use std::{mem, slice};

use super::extents::Extents;
use super::feed::{Items, SourceItem};
use super::planner::{Fit, Location, PlannedRead, Planner};
use super::reads::{At, Reads, Stage};
use crate::block::{Ticket, Unit};
use crate::look_ahead::Observation;
use crate::pool::{BufferRing, Frame, FrameStatus, Pool, PoolShare};
use crate::wait::{Caller, Wait};
use crate::{BlockError, BlockId, Counters, Error, Origin, RateLimit, StreamOptions};

/// A batch is submitted when it contains this fraction of the reads in flight.
const FLUSH_DIVISOR: u32 = 4;

pub(super) struct Queue {
    pub entries: VecDeque<QueuedItem>,
    pub planner: Planner,
    pub reads: Reads,
    pub extents: Extents,
    pub pooled: Option<Pooled>,
    pub unit: Unit,
    rate_limit: Option<RateLimit>,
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
    pub fn new(
        options: &StreamOptions,
        origin: Origin,
        caller: Caller,
        unit: Unit,
        known_len: Option<usize>,
    ) -> Result<Self, Error> {
        let Origin { storage, pool } = origin;
        let extents = Extents::new(storage, options);
        let reads = Reads::new(options, &extents, pool.clone(), caller, unit)?;
        let pooled = pool.map(|pool| Pooled::new(pool, options));
        let max_pins = pooled.as_ref().map(|pooled| pooled.max_pins);
        Ok(Self {
            entries: VecDeque::new(),
            planner: Planner::new(options, extents.block_size, unit, max_pins, known_len),
            reads,
            extents,
            pooled,
            unit,
            rate_limit: options.rate_limit.clone(),
            counters: Counters::default(),
            reads_without_wait: 0,
            check_countdown: 0,
        })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Queues as many items as the planner wants, and starts the reads that are due. This
    /// corresponds to `read_stream_look_ahead` in PostgreSQL.
    pub fn look_ahead(&mut self, feed: &mut dyn Items, waker: &Waker) {
        if !self.is_empty() {
            self.release_consumed();
        }
        while self.wants_item()
            && let Some(item) = feed.peek(&mut self.extents, waker)
            && let Some(place) = self.find_place(item)
        {
            feed.accept();
            self.push(item, place);
        }
        if self.planner.is_due(feed.has_run_out()) && self.throttled().is_none() {
            self.start_pending();
        }
    }

    fn wants_item(&mut self) -> bool {
        let queued = self.planner.queued_blocks();
        queued == 0
            || self.planner.wants_item()
                && self.throttled().is_none()
                && self.pooled.as_mut().is_none_or(|pooled| pooled.share.may_look_ahead(queued))
    }

    /// Returns how long the rate limit delays the next read, or `None` if it may start now.
    #[inline]
    pub fn throttled(&self) -> Option<Duration> {
        self.rate_limit.as_ref().and_then(RateLimit::delay)
    }

    /// Finds or creates the read that will supply an item's bytes. Returns `None` if the item
    /// cannot be queued yet.
    fn find_place(&mut self, item: SourceItem) -> Option<Place> {
        if let Some(pooled) = &mut self.pooled {
            let frame = pooled.share.pin(item.block(), item.class)?;
            return Some(self.place_in_pool(item, frame));
        }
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
    fn open_pending(&mut self, item: SourceItem) -> Result<Option<Ticket>, BlockError> {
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
        match &mut self.pooled {
            None => self.start(ticket, plan, &[], urgent),
            Some(pooled) => {
                let mut frames = mem::take(&mut pooled.pending_frames);
                self.start(ticket, plan, frames.make_contiguous(), urgent);
                frames.clear();
                self.pooled_mut().pending_frames = frames;
            }
        }
    }

    /// Starts a read into `frames`, or into a buffer if `frames` is empty.
    fn start(&mut self, ticket: Ticket, plan: PlannedRead, frames: &[Arc<Frame>], urgent: bool) {
        let distance = self.planner.queued_blocks();
        let Some(plan) = self.reads.start(ticket, plan, frames, distance, urgent) else { return };
        self.planner.started(&plan);
        self.counters.sample(distance, self.planner.reads_in_flight());
        if let Some(rate_limit) = &self.rate_limit {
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
        loop {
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
            match &self.entries[0].place {
                Place::Frame(frame, _) if frame.loaded().is_none() => {
                    if !ready!(self.load_head_frame(Arc::clone(frame), wait)) {
                        return Poll::Ready(Ok(false));
                    }
                }
                _ => return Poll::Ready(Ok(true)),
            }
        }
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
        if let Some(pooled) = &mut self.pooled {
            pooled.share.shrink_to(self.planner.queued_blocks());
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
    fn remove_user(&mut self, ticket: Ticket) {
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
        if let Some(pooled) = &mut self.pooled {
            pooled.pending_frames.clear();
        }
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
        if let Some(pooled) = &mut self.pooled {
            pooled.share.shrink_to(0);
        }
        Poll::Ready(Ok(()))
    }
}

/// The state that only a stream with a buffer pool has.
pub(super) struct Pooled {
    pub share: PoolShare,
    /// The maximum number of blocks that the stream may queue.
    max_pins: usize,
    /// The frames that the pending read will fill, in block order.
    pending_frames: VecDeque<Arc<Frame>>,
    /// The value of the pool's `file_epoch` when the stream opened its files.
    file_epoch: u64,
}

impl Pooled {
    fn new(pool: Arc<Pool>, options: &StreamOptions) -> Self {
        let mut max_pins = options.memory_blocks(pool.storage.block_size());
        let ring = options.pool_ring.then(|| {
            // `GetAccessStrategyWithSize` also limits a ring to an eighth of the pool.
            let frames = (max_pins * 2).min(pool.frame_count / 8).max(1);
            // Look-ahead uses only half of the ring. The other half gives the consumer time to
            // release its pages before their frames are reused.
            max_pins = max_pins.min(frames.div_ceil(2));
            BufferRing::new(frames)
        });
        let share = PoolShare::new(pool, ring);
        Self { share, max_pins, pending_frames: VecDeque::new(), file_epoch: 0 }
    }
}

/// The methods for a stream with a buffer pool.
impl Queue {
    #[inline]
    pub fn pooled_mut(&mut self) -> &mut Pooled {
        self.pooled.as_mut().expect("frames come from a pool")
    }

    /// Returns the place of a block whose frame is pinned. Unless the block is a hit, this adds it
    /// to the pending read or begins a new one.
    fn place_in_pool(&mut self, item: SourceItem, frame: Arc<Frame>) -> Place {
        let pending = self.planner.pending();
        if frame.loaded().is_some() || !matches!(frame.status(), FrameStatus::Empty) {
            let ends_read =
                pending.is_some_and(|it| (it.file, it.end) == (item.span.file, item.span.start));
            self.start_pending();
            self.counters.hits += 1;
            let reads_in_flight = self.planner.reads_in_flight();
            self.planner.observe(Observation::Hit { reads_in_flight, ends_read });
            return Place::Frame(frame, None);
        }
        if pending.is_some_and(|pending| pending.contains(item.span)) {
            self.counters.hits += 1;
            return Place::Frame(frame, self.reads.pending);
        }
        if self.files_have_changed() {
            self.start_pending();
            self.forget_files();
        }
        if self.planner.join(item.span, 1) != Fit::Joined {
            self.start_pending();
            if let Err(error) = self.open_pending(item) {
                return Place::Failed(error);
            }
        }
        let is_first = self.planner.pending().is_some_and(|it| it.start == item.span.start);
        let frames = &mut self.pooled_mut().pending_frames;
        frames.insert(if is_first { 0 } else { frames.len() }, Arc::clone(&frame));
        Place::Frame(frame, self.reads.pending)
    }

    /// Returns whether a file may have been replaced or resized since the stream opened it.
    fn files_have_changed(&mut self) -> bool {
        let pooled = self.pooled_mut();
        pooled.file_epoch != pooled.share.pool.file_epoch.load(Ordering::Acquire)
    }

    fn forget_files(&mut self) {
        let pooled = self.pooled_mut();
        pooled.file_epoch = pooled.share.pool.file_epoch.load(Ordering::Acquire);
        self.extents.clear();
    }

    /// Makes progress on the frame at the head of the queue, when this stream's own read has not
    /// filled it. That happens if another stream claimed the frame, whether or not it still holds
    /// the claim. Returns false if the rate limit prevents a read.
    #[cold]
    fn load_head_frame(&mut self, frame: Arc<Frame>, wait: Wait<'_>) -> Poll<bool> {
        let into_frame = match frame.status() {
            FrameStatus::Loaded => return Poll::Ready(true),
            FrameStatus::Reading(owner, _) => match owner.upgrade() {
                Some(owner) if ready!(owner.finish_read_of(&frame, wait)) => {
                    return Poll::Ready(true);
                }
                _ => false,
            },
            FrameStatus::Empty => true,
        };
        if self.throttled().is_some() {
            return Poll::Ready(false);
        }
        let place = self.read_single_block(self.entries[0].item, frame, into_frame);
        if let Some(finished) = mem::replace(&mut self.entries[0].place, place).ticket() {
            self.remove_user(finished);
        }
        Poll::Ready(true)
    }

    /// Starts a read of one block, either into its frame or into a private buffer. This does not
    /// wait for an I/O slot, because blocks later in the queue may occupy all slots.
    fn read_single_block(
        &mut self,
        item: SourceItem,
        frame: Arc<Frame>,
        into_frame: bool,
    ) -> Place {
        if self.files_have_changed() {
            // Do not update `file_epoch`. The next block must still see the change, so that it does
            // not extend a pending read of the old file.
            self.extents.clear();
        }
        let ticket = match self.extents.find(item.block()) {
            Ok(extent) => self.reads.open(extent.clone()),
            Err(error) => return Place::Failed(error),
        };
        self.reads[ticket].users = 1;
        let len = item.span.len();
        let plan = PlannedRead {
            span: item.span,
            blocks: 1,
            len,
            takes_slot: true,
            ..PlannedRead::default()
        };
        if into_frame {
            self.start(ticket, plan, slice::from_ref(&frame), true);
            Place::Frame(frame, Some(ticket))
        } else {
            self.start(ticket, PlannedRead { buffer_len: len, ..plan }, &[], true);
            Place::Read(ticket)
        }
    }

    /// Returns the error for a block that got no frame while the queue was empty.
    pub fn pool_exhausted(&mut self, block: BlockId) -> Error {
        let frames = self.pooled_mut().share.pool.frame_count;
        Error::PoolExhausted { block, path: self.extents.storage.path(block), frames }
    }
}
