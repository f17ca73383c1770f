//! The parts of the queue that are specific to a stream with a buffer pool.

use std::collections::VecDeque;
use std::slice;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::{Poll, ready};

use super::feed::Item;
use super::planner::{Fit, Plan};
use super::queue::{Place, Queue};
use crate::io::{SharedReader, Wait};
use crate::look_ahead::Observation;
use crate::pool::{Frame, Pool, PoolShare, Ring, Status};
use crate::{BlockId, Error, StreamOptions};

pub(super) struct Pooled {
    pub share: PoolShare,
    /// The maximum number of blocks that the stream may queue.
    pub max_pins: usize,
    /// The frames that the pending read will fill, in block order.
    pub pending_frames: VecDeque<Arc<Frame>>,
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
            Ring::new(frames)
        });
        let share = PoolShare::new(pool, ring);
        Self { share, max_pins, pending_frames: VecDeque::new(), file_epoch: 0 }
    }
}

impl Queue {
    #[inline]
    pub fn pooled_mut(&mut self) -> &mut Pooled {
        self.pooled.as_mut().expect("frames come from a pool")
    }

    /// Returns the place of a block whose frame is pinned. Unless the block is a hit, this adds it
    /// to the pending read or begins a new one.
    pub fn place_in_pool(&mut self, item: Item, frame: Arc<Frame>) -> Place {
        let pending = self.planner.pending();
        if frame.loaded().is_some() || !matches!(frame.status(), Status::Empty) {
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
    pub fn load_head_frame(&mut self, frame: Arc<Frame>, wait: Wait<'_>) -> Poll<bool> {
        let into_frame = match frame.status() {
            Status::Loaded => return Poll::Ready(true),
            Status::Reading(owner, _)
                if ready!(self.finish_read_of_other_stream(&owner, &frame, wait)) =>
            {
                return Poll::Ready(true);
            }
            Status::Reading(..) => false,
            Status::Empty => true,
        };
        if self.throttled().is_some() {
            return Poll::Ready(false);
        }
        let place = self.read_single_block(self.entries[0].item, frame, into_frame);
        if let Some(finished) = std::mem::replace(&mut self.entries[0].place, place).ticket() {
            self.remove_user(finished);
        }
        Poll::Ready(true)
    }

    /// Finishes another stream's read of `frame`. Returns false if this stream cannot do that.
    ///
    /// This has the purpose of `WaitIO` in PostgreSQL, where any backend can complete the I/O of
    /// another.
    fn finish_read_of_other_stream(
        &self,
        owner: &Weak<SharedReader>,
        frame: &Frame,
        wait: Wait<'_>,
    ) -> Poll<bool> {
        // Both streams must be of the same kind. A task must not block on a thread's read. A thread
        // must not block on a task's read, because it might be the thread that has to run the task.
        let Some(shared) = owner.upgrade().filter(|owner| owner.caller == wait.caller) else {
            return Poll::Ready(false);
        };
        let mut reader = shared.lock();
        match frame.status() {
            Status::Reading(still, ticket) if still.ptr_eq(owner) => {
                reader.drive(ticket, wait).map(|driven| driven.is_ok())
            }
            _ => Poll::Ready(true),
        }
    }

    /// Starts a read of one block, either into its frame or into a private buffer. This does not
    /// wait for an I/O slot, because blocks later in the queue may occupy all slots.
    fn read_single_block(&mut self, item: Item, frame: Arc<Frame>, into_frame: bool) -> Place {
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
        let plan = Plan { span: item.span, blocks: 1, len, takes_slot: true, ..Plan::default() };
        if into_frame {
            self.start(ticket, plan, slice::from_ref(&frame), true);
            Place::Frame(frame, Some(ticket))
        } else {
            self.start(ticket, Plan { buffer_len: len, ..plan }, &[], true);
            Place::Read(ticket)
        }
    }

    /// Returns the error for a block that got no frame while the queue was empty.
    pub fn pool_exhausted(&mut self, block: BlockId) -> Error {
        let frames = self.pooled_mut().share.pool.frame_count;
        Error::PoolExhausted { block, path: self.extents.storage.path(block), frames }
    }
}
