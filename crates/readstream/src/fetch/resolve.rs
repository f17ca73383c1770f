//! The consumer's end of the queue: waiting for a page, and handing it out.

use std::slice;
use std::sync::{Arc, Weak};
use std::task::{Poll, ready};

use super::reads::Stage;
use super::{Fetcher, Place};
use crate::block::Run;
use crate::buffer::Filled;
use crate::io::{Finished, SharedReader, Ticket, Wait};
use crate::look_ahead::Observation;
use crate::page::Contents;
use crate::pool::{Frame, Status};
use crate::{BlockError, BlockId, Cause, Error, ReadTrace};

impl Fetcher {
    /// Waits until the place at the head of the queue holds its page or its failure. `false` if the
    /// rate limit keeps its read from starting.
    pub fn resolve(&mut self, place: &mut Place, wait: Wait<'_>) -> Poll<Result<bool, Error>> {
        if self.planner.pending_is_needed() {
            return Poll::Ready(Ok(false));
        }
        loop {
            if let Place::Read(ticket) | Place::Frame(_, Some(ticket)) = *place
                && matches!(self.reads[ticket].stage, Stage::Started)
            {
                let (blocks, waited) = ready!(self.finish(ticket, wait))?;
                self.counters.waits += u64::from(waited);
                self.planner.observe(Observation::Read { blocks, waited });
            }
            let (frame, ticket) = match place {
                Place::Frame(frame, ticket) if frame.loaded().is_none() => (frame, *ticket),
                _ => return Poll::Ready(Ok(true)),
            };
            // Another stream has claimed the frame, and may have given it up again.
            let into_frame = match frame.status() {
                Status::Loaded => continue,
                Status::Reading(owner, _) if ready!(self.help(&owner, frame, wait)) => continue,
                Status::Reading(..) => false,
                Status::Empty => true,
            };
            if self.throttled().is_some() {
                return Poll::Ready(Ok(false));
            }
            if let Some(finished) = ticket {
                self.leave(finished);
            }
            *place = self.read_alone(frame, into_frame);
        }
    }

    /// Starts a read of one block: into its frame, or past the pool. It does not wait for an I/O
    /// slot, as those may all be taken by blocks that come later.
    #[cold]
    fn read_alone(&mut self, frame: &Arc<Frame>, into_frame: bool) -> Place {
        let ticket = match self.open_read(frame.block) {
            Ok((ticket, _)) => ticket,
            Err(error) => return Place::Failed(error),
        };
        self.reads[ticket].users = 1;
        self.start(ticket, if into_frame { slice::from_ref(frame) } else { &[] }, true);
        if into_frame { Place::Frame(Arc::clone(frame), Some(ticket)) } else { Place::Read(ticket) }
    }

    /// Finishes another stream's read of `frame`. `false` if that cannot be done from here.
    fn help(&self, owner: &Weak<SharedReader>, frame: &Frame, wait: Wait<'_>) -> Poll<bool> {
        let Some(shared) = owner.upgrade().filter(|owner| owner.domain == self.reader.domain)
        else {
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

    /// Waits for a started read. Returns its size, and whether there was a wait.
    fn finish(&mut self, ticket: Ticket, wait: Wait<'_>) -> Poll<Result<(u32, bool), Error>> {
        let mut reader = self.reader.lock();
        ready!(reader.drive(ticket, wait)).map_err(|cause| reader.failure(cause))?;
        let Finished { mut target, run, mut failures, waited, started, ended } =
            reader.take(ticket);
        drop(reader);
        self.planner.finished();

        let mut filled = target.buffers.pop().map(Filled::Owned);
        if let (Some(run), Some(Filled::Owned(buffer))) = (run, &mut filled) {
            // A runtime that shuts down takes the buffer with it, and fails every block.
            buffer.resize(self.reads[ticket].buffer_blocks as usize * self.block_size, 0);
            self.check(run, buffer, &mut failures);
        }
        let read = &mut self.reads[ticket];
        (read.stage, read.target, read.failures) = (Stage::Finished(filled), target, failures);
        if let (Some(trace), Some(Run { first, len })) = (&self.trace, run) {
            let (file, blocks) = (first.file, first.number..first.number + len);
            let (elapsed, distance) = (ended.saturating_sub(started), read.distance);
            trace(&ReadTrace { file, blocks, started, elapsed, waited, distance });
        }
        Poll::Ready(Ok((read.run.len, waited)))
    }

    /// Has the storage check each stretch of blocks that was read.
    fn check(&self, run: Run, buffer: &[u8], failures: &mut Vec<BlockError>) {
        let unread = failures.len();
        let mut from = 0;
        for index in 0..=unread {
            let to = match failures[..unread].get(index) {
                Some(failure) => (failure.block() - run.first.number) as usize,
                None => run.len as usize,
            };
            if from < to {
                let pages = &buffer[from * self.block_size..to * self.block_size];
                self.storage.check(run.nth(from), pages, &mut |number, why| {
                    let block = run.first.file.block(number);
                    let path = self.storage.path(block);
                    failures.push(BlockError::new(block, path, Cause::Rejected(why)));
                });
            }
            from = to + 1;
        }
    }

    /// The head's read, if that is finished and sound, and looking ahead would change nothing.
    #[inline(always)]
    pub fn only_to_deliver(&self, head: &Place, source_is_open: bool) -> Option<Ticket> {
        let Place::Read(ticket) = *head else { return None };
        let read = &self.reads[ticket];
        let is_ready = matches!(read.stage, Stage::Finished(_))
            && read.failures.is_empty()
            && self.tenancy.is_none()
            && self.spent.is_none()
            && self.planner.pending().is_none()
            && !(source_is_open && self.planner.wants_block());
        is_ready.then_some(ticket)
    }

    /// [`deliver`](Self::deliver) for that case.
    #[inline(always)]
    pub fn deliver_sound(&mut self, block: BlockId, ticket: Ticket) -> Contents<'_> {
        self.planner.delivered();
        self.leave(ticket);
        self.read_contents(block, ticket)
    }

    #[inline(always)]
    fn read_contents(&mut self, block: BlockId, ticket: Ticket) -> Contents<'_> {
        let read = &mut self.reads[ticket];
        let Stage::Finished(Some(filled)) = &mut read.stage else {
            unreachable!("a resolved read has its bytes");
        };
        let start = (block.number - read.run.first.number) as usize * self.block_size;
        Contents::Read(filled, start..start + self.block_size, &self.spares)
    }

    #[inline]
    fn leave(&mut self, ticket: Ticket) {
        self.reads[ticket].users -= 1;
        if self.reads[ticket].users == 0 {
            self.retire_spent();
            self.spent = Some(ticket);
        }
    }

    /// Takes a resolved place off the queue, and gives its page.
    #[inline(always)]
    pub fn deliver(&mut self, block: BlockId, place: Place) -> Result<Contents<'_>, BlockError> {
        self.planner.delivered();
        if let Place::Read(ticket) | Place::Frame(_, Some(ticket)) = place {
            self.leave(ticket);
        }
        if let Some(tenancy) = &mut self.tenancy {
            tenancy.shrink_to(self.planner.queued());
        }
        match place {
            Place::Read(ticket) => {
                match self.reads[ticket].failures.iter().find(|it| it.block() == block.number) {
                    Some(failure) => Err(failure.clone()),
                    None => Ok(self.read_contents(block, ticket)),
                }
            }
            Place::Frame(frame, _) => {
                if let Some(failure) = frame.loaded().and_then(|loaded| loaded.failure.as_ref()) {
                    return Err(failure.clone());
                }
                Ok(self.pooled_contents(frame))
            }
            Place::Failed(error) => Err(error),
        }
    }

    #[inline]
    pub fn pooled_contents(&self, frame: Arc<Frame>) -> Contents<'_> {
        Contents::Frame(frame, &self.tenancy.as_ref().expect("frames come from a pool").pool)
    }

    /// Waits for the reads that a reset has left, and recycles them.
    pub fn drain_orphans(&mut self, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        while let Some(ticket) = self.reads.first_open() {
            if matches!(self.reads[ticket].stage, Stage::Started) {
                ready!(self.finish(ticket, wait))?;
            }
            self.retire(ticket);
        }
        self.has_orphans = false;
        if let Some(tenancy) = &mut self.tenancy {
            tenancy.shrink_to(0);
        }
        Poll::Ready(Ok(()))
    }
}
