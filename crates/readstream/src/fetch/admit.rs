//! The source's end of the queue: finding each block a place, and starting reads.

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::reads::Stage;
use super::{Fetcher, Place};
use crate::block::Run;
use crate::io::{Request, Target, Ticket};
use crate::pool::{Frame, Status};
use crate::{BlockError, BlockId, BlockNumber, BlockRequest, Error, FileId, RateLimit, memory};

impl Fetcher {
    #[inline]
    pub fn wants_block(&mut self) -> bool {
        let queued = self.planner.queued();
        queued == 0
            || self.planner.wants_block()
                && self.throttled().is_none()
                && self.tenancy.as_mut().is_none_or(|tenancy| tenancy.may_look_ahead(queued))
    }

    /// How long the rate limit holds up the next read.
    #[inline]
    pub fn throttled(&self) -> Option<Duration> {
        self.rate_limit.as_ref().and_then(RateLimit::delay)
    }

    /// Whether a pool hit may go to the consumer without passing through the queue.
    #[inline]
    pub fn is_shallow_on_pool(&self) -> bool {
        self.tenancy.is_some() && self.planner.window().distance <= 1 && !self.has_orphans
    }

    /// `None` if there is no pool, or no frame free.
    #[inline(always)]
    pub fn pin<D>(&mut self, request: &BlockRequest<D>) -> Option<Arc<Frame>> {
        self.tenancy.as_mut()?.pin(request.block, request.class)
    }

    #[inline]
    pub fn count_unqueued_hit(&mut self) {
        self.counters.hits += 1;
    }

    /// Queues a block, with its frame if there is a pool. `wants_block` has just said yes.
    #[inline(always)]
    pub fn admit(&mut self, block: BlockId, frame: Option<Arc<Frame>>) -> Place {
        let place = match frame {
            Some(frame) => self.place_in_pool(frame),
            None => self.place_in_read(block),
        };
        if let Place::Read(ticket) | Place::Frame(_, Some(ticket)) = place {
            self.reads[ticket].users += 1;
        }
        self.planner.enqueued();
        self.start_if_full();
        place
    }

    /// The blocks that would simply lengthen the pending read, were the source to name them next, and
    /// that read. They can be queued without [`admit`](Self::admit)'s checks.
    #[inline]
    pub fn continuation(&self) -> Option<(FileId, Range<BlockNumber>, Ticket)> {
        let run = self
            .planner
            .pending()
            .filter(|_| self.tenancy.is_none() && self.rate_limit.is_none())?;
        // Beyond the high water there are no repeats.
        let last = self.high_water.filter(|&it| it == run.nth(run.len as usize - 1))?;
        let next = last.number + 1;
        Some((last.file, next..next + self.planner.room_to_extend(), self.pending))
    }

    /// Takes note that the first `blocks` of the continuation have been queued.
    #[inline]
    pub fn continued(&mut self, blocks: u32) {
        let (run, read) = (self.planner.extend(blocks), &mut self.reads[self.pending]);
        (read.run, read.users) = (run, read.users + blocks);
        self.high_water = Some(run.nth(run.len as usize - 1));
    }

    #[inline]
    pub fn start_if_full(&mut self) {
        if self.planner.pending_is_full() {
            self.try_start();
        }
    }

    #[inline(always)]
    fn place_in_read(&mut self, block: BlockId) -> Place {
        if Some(block) > self.high_water {
            self.high_water = Some(block);
        } else if self.planner.window().share_repeats
            && let Some(ticket) = self.read_to_share(block)
        {
            self.spent.take_if(|spent| *spent == ticket);
            self.retire_spent();
            if !self.planner.pending().is_some_and(|run| run.contains(block)) {
                // The older read stays alive past the pending one, which so must not outgrow the
                // memory that is free now.
                self.start_pending();
            }
            self.counters.hits += 1;
            return Place::Read(ticket);
        }
        self.join_pending(block).map_or_else(Place::Failed, Place::Read)
    }

    fn read_to_share(&mut self, block: BlockId) -> Option<Ticket> {
        if mem::take(&mut self.spent_is_stale) {
            self.retire_spent();
        }
        self.reads.holding(block)
    }

    fn place_in_pool(&mut self, frame: Arc<Frame>) -> Place {
        let block = frame.block;
        if frame.loaded().is_some() || !matches!(frame.status(), Status::Empty) {
            let ends_read =
                self.planner.pending().is_some_and(|run| run.nth(run.len as usize) == block);
            self.start_pending();
            self.counters.hits += 1;
            self.planner.hit(ends_read);
            return Place::Frame(frame, None);
        }
        if self.planner.pending().is_some_and(|run| run.contains(block)) {
            self.counters.hits += 1;
            return Place::Frame(frame, Some(self.pending));
        }
        if self.pending_epoch != self.file_epoch() {
            // Its descriptor may be that of a file that has been replaced.
            self.start_pending();
        }
        match self.join_pending(block) {
            Ok(ticket) => {
                if self.reads[ticket].run.first == block {
                    self.pending_frames.push_front(Arc::clone(&frame));
                } else {
                    self.pending_frames.push_back(Arc::clone(&frame));
                }
                Place::Frame(frame, Some(ticket))
            }
            Err(error) => Place::Failed(error),
        }
    }

    #[inline(always)]
    fn join_pending(&mut self, block: BlockId) -> Result<Ticket, BlockError> {
        if let Some(run) = self.planner.merge(block) {
            self.reads[self.pending].run = run;
            return Ok(self.pending);
        }
        self.open_pending(block)
    }

    fn open_pending(&mut self, block: BlockId) -> Result<Ticket, BlockError> {
        self.retire_spent();
        self.start_pending();
        self.pending_epoch = self.file_epoch();
        let (ticket, extent) = self.open_read(block)?;
        let Stage::Pending(located) = &self.reads[ticket].stage else { unreachable!("it is new") };
        let (max_blocks, max_depth) = self.backend_bounds;
        match located.descriptor.preference() {
            None => self.planner.adopt(self.combine_limit, None),
            Some((read_size, depth)) => {
                let blocks = (read_size / self.block_size).min(max_blocks as usize) as u32;
                self.planner.adopt(blocks, (depth > 1).then_some(depth.min(max_depth)));
            }
        }
        self.planner.open(block, extent);
        self.pending = ticket;
        Ok(ticket)
    }

    fn file_epoch(&self) -> u64 {
        self.tenancy.as_ref().map_or(0, |tenancy| tenancy.pool.file_epoch.load(Ordering::Acquire))
    }

    pub(super) fn open_read(
        &mut self,
        block: BlockId,
    ) -> Result<(Ticket, Range<BlockNumber>), BlockError> {
        let epoch = self.file_epoch();
        match self.extents.find(&*self.storage, block, epoch) {
            Ok(extent) => Ok((self.reads.open(block, extent.clone()), extent.blocks.clone())),
            Err(cause) => Err(BlockError::new(block, self.storage.path(block), cause)),
        }
    }

    /// Starts the pending read if it is due. `last` says that nothing more can join it for now.
    #[inline]
    pub fn start_if_due(&mut self, last: bool) {
        if self.planner.pending().is_some()
            && (last || self.planner.pending_is_full() || self.planner.pending_is_needed())
        {
            self.try_start();
        }
    }

    fn try_start(&mut self) {
        if (self.planner.can_start() || self.planner.pending_is_needed())
            && self.throttled().is_none()
        {
            self.start_pending();
        }
    }

    #[inline]
    fn start_pending(&mut self) {
        let urgent = self.planner.pending_is_needed();
        if self.planner.take_pending().is_some() {
            let mut frames = mem::take(&mut self.pending_frames);
            self.start(self.pending, frames.make_contiguous(), urgent);
            frames.clear();
            self.pending_frames = frames;
        }
    }

    /// Starts a read into `frames`, or into a buffer of the stream's if there are none.
    pub(super) fn start(&mut self, ticket: Ticket, frames: &[Arc<Frame>], urgent: bool) {
        let mut reader = self.reader.lock();
        let read = &mut self.reads[ticket];
        let Stage::Pending(extent) = mem::replace(&mut read.stage, Stage::Started) else {
            unreachable!("a read starts once");
        };
        let mut target: Target = mem::take(&mut read.target);
        let mut run = read.run;
        if frames.is_empty() {
            read.buffer_blocks = self.planner.buffer_blocks(run.len);
            target.buffers.push(self.spares.take(read.buffer_blocks as usize * self.block_size));
        } else {
            // Other streams may have claimed some frames by now. Take the first stretch that is
            // left; whatever is still empty later is read when the consumer gets to it.
            let claims =
                frames.iter().map(|frame| Some((frame, frame.claim(&self.reader, ticket)?)));
            for (frame, buffer) in claims.skip_while(Option::is_none).map_while(|claim| claim) {
                let lost = buffer.len() != self.block_size;
                target.buffers.push(if lost { memory::aligned(self.block_size) } else { buffer });
                target.frames.push(Arc::clone(frame));
            }
            let Some(first) = target.frames.first() else {
                read.stage = Stage::Finished(None);
                return;
            };
            run = Run { first: first.block, len: target.frames.len() as u32 };
        }
        let bytes = run.len as usize * self.block_size;
        if let Some(rate_limit) = &self.rate_limit {
            rate_limit.charge(bytes);
        }
        read.distance = self.planner.queued();
        self.planner.started(read.buffer_blocks);
        self.counters.sample(read.distance, self.planner.reads_in_flight());
        self.unflushed += 1;
        let offset = extent.offset_of(run, self.block_size);
        let descriptor = extent.descriptor;
        let (block_size, window) = (self.block_size, 0..bytes);
        reader.start(Request {
            ticket,
            run,
            block_size,
            descriptor,
            offset,
            target,
            window,
            urgent,
        });
    }

    /// Like [`flush`](Self::flush), but lets reads gather while plenty of others keep the disk busy.
    /// Submitting a batch costs little more than submitting one read.
    #[inline]
    pub fn flush_if_due(&mut self) -> Result<(), Error> {
        if self.unflushed * 4 < self.planner.reads_in_flight() { Ok(()) } else { self.flush() }
    }

    /// Hands the reads started since the last call to the kernel, as one batch.
    #[inline]
    pub fn flush(&mut self) -> Result<(), Error> {
        if mem::take(&mut self.unflushed) == 0 {
            return Ok(());
        }
        let mut reader = self.reader.lock();
        reader.flush().map_err(|cause| reader.failure(cause))
    }
}
