//! What a stream on a buffer pool does differently: it pins a frame for each block, reads only the
//! frames that are empty, and waits for frames that other streams are reading.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, ready};

use super::feed::SourceItem;
use super::planner::{Fit, PlannedRead};
use super::queue::{Place, Queue};
use crate::look_ahead::Observation;
use crate::pool::{BufferRing, Frame, FrameStatus, Pool, PoolShare};
use crate::wait::Wait;
use crate::{BlockId, Error, StreamOptions};

pub(super) struct Pooled {
    pub share: PoolShare,
    /// The maximum number of blocks that the stream may queue.
    pub max_pins: usize,
    /// The value of the pool's `file_epoch` when the stream opened its files.
    file_epoch: u64,
}

impl Pooled {
    pub fn new(pool: Arc<Pool>, options: &StreamOptions) -> Self {
        let mut max_pins = options.memory_blocks(pool.storage.block_size());
        let ring = options.pool_ring.then(|| {
            // `GetAccessStrategyWithSize` also limits a ring to an eighth of the pool.
            let frames = (max_pins * 2).min(pool.frame_count / 8).max(1);
            // Look-ahead uses only half of the ring. The other half gives the consumer time to
            // release its pages before their frames are reused.
            max_pins = max_pins.min(frames.div_ceil(2));
            BufferRing::new(frames)
        });
        Self { share: PoolShare::new(pool, ring), max_pins, file_epoch: 0 }
    }

    /// Pins the frame of a block. Unless the block is a hit, this adds it to the pending read or
    /// begins a new one. Returns `None` if the block cannot be queued yet.
    pub fn find_place(&mut self, queue: &mut Queue, item: SourceItem) -> Option<Place> {
        let frame = self.share.pin(item.block(), item.class, queue.is_empty())?;
        let pending = queue.planner.pending();
        if frame.loaded().is_some() || !matches!(frame.status(), FrameStatus::Empty) {
            let ends_read =
                pending.is_some_and(|it| (it.file, it.end) == (item.span.file, item.span.start));
            queue.start_pending();
            queue.counters.hits += 1;
            let reads_in_flight = queue.planner.reads_in_flight();
            queue.planner.observe(Observation::Hit { reads_in_flight, ends_read });
            return Some(Place::Frame(frame, None));
        }
        if pending.is_some_and(|pending| pending.contains(item.span)) {
            queue.counters.hits += 1;
            return Some(Place::Frame(frame, queue.reads.pending));
        }
        let file_epoch = self.current_file_epoch();
        if mem::replace(&mut self.file_epoch, file_epoch) != file_epoch {
            queue.start_pending();
            queue.extents.clear();
        }
        if queue.planner.join(item.span, 1) != Fit::Joined {
            queue.start_pending();
            if let Err(error) = queue.open_pending(item) {
                return Some(Place::Failed(error));
            }
        }
        let ticket = queue.reads.pending.expect("frames need no memory, so a read has begun");
        let is_first = queue.planner.pending().is_some_and(|it| it.start == item.span.start);
        let frames = &mut queue.reads[ticket].frames;
        frames.insert(if is_first { 0 } else { frames.len() }, Arc::clone(&frame));
        Some(Place::Frame(frame, Some(ticket)))
    }

    /// The epoch changes when a file may have been replaced or resized.
    fn current_file_epoch(&self) -> u64 {
        self.share.pool.file_epoch.load(Ordering::Acquire)
    }

    /// Like [`Queue::wait_for_head`], but also waits for a frame that this stream's own read has not
    /// filled. That happens if another stream claimed the frame, whether or not it still holds the
    /// claim.
    pub fn wait_for_head(
        &mut self,
        queue: &mut Queue,
        wait: Wait<'_>,
    ) -> Poll<Result<bool, Error>> {
        while ready!(queue.wait_for_head(wait))? {
            let frame = match &queue.entries[0].place {
                Place::Frame(frame, _) if frame.loaded().is_none() => Arc::clone(frame),
                _ => return Poll::Ready(Ok(true)),
            };
            let into_frame = match frame.status() {
                FrameStatus::Loaded => continue,
                FrameStatus::Reading(owner, _) => match owner.upgrade() {
                    Some(owner) if ready!(owner.finish_read_of(&frame, wait)) => continue,
                    _ => false,
                },
                FrameStatus::Empty => true,
            };
            if queue.throttled().is_some() {
                break;
            }
            let place = self.read_head(queue, frame, into_frame);
            if let Some(finished) = mem::replace(&mut queue.entries[0].place, place).ticket() {
                queue.remove_user(finished);
            }
        }
        Poll::Ready(Ok(false))
    }

    /// Starts a read of the block at the head of the queue, either into its frame or into a private
    /// buffer. This does not wait for an I/O slot, because later blocks may occupy all slots.
    #[cold]
    fn read_head(&self, queue: &mut Queue, frame: Arc<Frame>, into_frame: bool) -> Place {
        if self.file_epoch != self.current_file_epoch() {
            // Do not update `file_epoch`. The next block must still see the change, so that it does
            // not extend a pending read of the old file.
            queue.extents.clear();
        }
        let item = queue.entries[0].item;
        let ticket = match queue.extents.find(item.block()) {
            Ok(extent) => queue.reads.open(extent.clone()),
            Err(error) => return Place::Failed(error),
        };
        queue.reads[ticket].users = 1;
        queue.reads[ticket].frames.extend(into_frame.then(|| Arc::clone(&frame)));
        let (span, len) = (item.span, item.span.len());
        let buffer_len = if into_frame { 0 } else { len };
        let plan = PlannedRead { span, blocks: 1, len, buffer_len, ..PlannedRead::default() };
        queue.start(ticket, PlannedRead { takes_slot: true, ..plan }, true);
        if into_frame { Place::Frame(frame, Some(ticket)) } else { Place::Read(ticket) }
    }

    /// Returns the error for a block that got no frame while the queue was empty.
    pub fn exhausted(&self, block: BlockId) -> Error {
        let pool = &self.share.pool;
        Error::PoolExhausted { block, path: pool.storage.path(block), frames: pool.frame_count }
    }
}
