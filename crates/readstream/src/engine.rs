//! The queue between a block source and a consumer, shared by the blocking and async front ends.
//!
//! Look-ahead happens at the start of a call, when the previous page has been given up: its buffer
//! can then serve the next read, and a consumer who stops early has paid for nothing more. All state
//! lives here, so a call that returns `Pending` can be abandoned.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::{Poll, ready};

use crate::fetch::{Fetcher, Place};
use crate::io::{Ticket, Wait};
use crate::nap::Alarm;
use crate::pool::Frame;
use crate::{BlockId, BlockRequest, BlockSource, BoxError, CancelToken, Error, Event, Next, Page};

pub(crate) struct Engine<S: BlockSource> {
    pub source: S,
    pub fetcher: Fetcher,
    feed: Feed,
    queue: VecDeque<Entry<S::Data>>,
    /// A block for which the pool had no frame.
    held_back: Option<BlockRequest<S::Data>>,
    cancel: Option<CancelToken>,
    alarm: Alarm,
}

enum Feed {
    Open,
    /// Until the consumer has had an answer.
    Yielded,
    Paused,
    Ended,
    Failed(BoxError),
}

struct Entry<D> {
    block: BlockId,
    data: D,
    place: Place,
}

/// A page that can be had without looking ahead.
pub(crate) enum InHand<D> {
    /// The head of the queue, in a read without failures.
    Head(Ticket),
    Hit(BlockId, D, Arc<Frame>),
}

/// An [`Event`] that borrows nothing yet.
pub(crate) enum Step {
    /// The head of the queue is ready.
    Head,
    Yielded,
    Paused,
    End,
}

impl<S: BlockSource> Engine<S> {
    pub fn new(source: S, fetcher: Fetcher, cancel: Option<CancelToken>) -> Self {
        Self {
            source,
            fetcher,
            feed: Feed::Open,
            queue: VecDeque::new(),
            held_back: None,
            cancel,
            alarm: Alarm::default(),
        }
    }

    /// The consumer may have written a block since it last saw it, and be about to name it again.
    pub fn source_mut(&mut self) -> &mut S {
        self.fetcher.retire_spent();
        &mut self.source
    }

    pub fn resume(&mut self) {
        self.fetcher.retire_spent();
        if matches!(self.feed, Feed::Paused | Feed::Ended) {
            self.feed = Feed::Open;
        }
    }

    pub fn reset(&mut self) {
        self.queue.clear();
        self.held_back = None;
        if !matches!(self.feed, Feed::Failed(_)) {
            self.feed = Feed::Open;
        }
        self.fetcher.reset();
    }

    /// Starts the reads that the policy wants, without waiting for any.
    pub fn start_reads(&mut self) -> Result<(), Error> {
        if self.is_cancelled() {
            return Err(Error::Cancelled);
        }
        if !self.fetcher.has_orphans {
            self.fill();
        }
        self.fetcher.flush()
    }

    /// The two common cases, which are inlined into the consumer's loop: a page of a read that is
    /// finished, and a pool hit with nothing queued and no distance to keep. They share no path with
    /// [`step`](Self::step), as its results travel through memory, which took half the time of a page.
    #[inline(always)]
    pub fn in_hand(&mut self) -> Option<InHand<S::Data>> {
        if self.is_cancelled() {
            return None;
        }
        let is_open = matches!(self.feed, Feed::Open);
        if let Some(head) = self.queue.front() {
            return self.fetcher.only_to_deliver(&head.place, is_open).map(InHand::Head);
        }
        if !is_open || self.held_back.is_some() || !self.fetcher.is_shallow_on_pool() {
            return None;
        }
        let request = self.ask()?;
        match self.fetcher.pin(&request) {
            Some(frame) if frame.is_good() => {
                self.fetcher.count_unqueued_hit();
                Some(InHand::Hit(request.block, request.data, frame))
            }
            frame => {
                self.enqueue(request, frame);
                None
            }
        }
    }

    #[inline(always)]
    pub fn page(&mut self, in_hand: InHand<S::Data>) -> Page<'_, S::Data> {
        match in_hand {
            InHand::Head(ticket) => {
                let Entry { block, data, .. } = self.pop_head();
                Page::new(block, data, self.fetcher.deliver_sound(block, ticket))
            }
            InHand::Hit(block, data, frame) => {
                Page::new(block, data, self.fetcher.pooled_contents(frame))
            }
        }
    }

    #[inline(always)]
    fn pop_head(&mut self) -> Entry<S::Data> {
        if matches!(self.feed, Feed::Yielded) {
            self.feed = Feed::Open;
            self.fetcher.spent_is_stale = true;
        }
        self.queue.pop_front().expect("a head")
    }

    /// Looks ahead, and waits for the next answer.
    pub fn step(&mut self, wait: Wait<'_>) -> Poll<Result<Step, Error>> {
        if self.is_cancelled() {
            return Poll::Ready(Err(Error::Cancelled));
        }
        if self.fetcher.has_orphans {
            ready!(self.fetcher.drain_orphans(wait))?;
        }
        loop {
            self.fill();
            let Some(head) = self.queue.front_mut() else { return Poll::Ready(self.run_dry()) };
            if ready!(self.fetcher.resolve(&mut head.place, wait))? {
                break;
            }
            self.fetcher.flush()?;
            ready!(self.alarm.nap(self.fetcher.throttled().unwrap_or_default(), wait))
                .map_err(|cause| Error::Method { method: self.fetcher.io_method(), cause })?;
            if self.is_cancelled() {
                return Poll::Ready(Err(Error::Cancelled));
            }
        }
        // Waiting submits the batch too, so flushing afterwards saves a system call.
        match self.feed {
            Feed::Open | Feed::Yielded => self.fetcher.flush_if_due()?,
            _ => self.fetcher.flush()?,
        }
        Poll::Ready(Ok(Step::Head))
    }

    pub fn event(&mut self, step: Step) -> Event<Page<'_, S::Data>, S::Data> {
        match step {
            Step::Head => {
                let Entry { block, data, place } = self.pop_head();
                match self.fetcher.deliver(block, place) {
                    Ok(contents) => Event::Page(Page::new(block, data, contents)),
                    Err(error) => Event::Failed(error, data),
                }
            }
            Step::Yielded => Event::Yielded,
            Step::Paused => Event::Paused,
            Step::End => Event::End,
        }
    }

    #[inline]
    fn is_cancelled(&self) -> bool {
        self.cancel.as_ref().is_some_and(CancelToken::is_cancelled)
    }

    /// Asks the source for as many blocks as the planner wants.
    fn fill(&mut self) {
        if !self.queue.is_empty() {
            self.fetcher.retire_spent();
        }
        while matches!(self.feed, Feed::Open) && self.fetcher.wants_block() {
            let Some(request) = self.held_back.take().or_else(|| self.ask()) else { break };
            let frame = self.fetcher.pin(&request);
            if !self.enqueue(request, frame) {
                break;
            }
            self.continue_read();
        }
        self.fetcher.start_if_due(!matches!(self.feed, Feed::Open | Feed::Yielded));
    }

    /// The fast path of a sequential scan: queues blocks for as long as each follows the last.
    #[inline(always)]
    fn continue_read(&mut self) {
        let Some((file, numbers, ticket)) = self.fetcher.continuation() else { return };
        // The source may panic, and the fetcher must still hear of what has been queued.
        struct Count<'a, S: BlockSource>(&'a mut Engine<S>, u32);
        impl<S: BlockSource> Drop for Count<'_, S> {
            fn drop(&mut self) {
                self.0.fetcher.continued(self.1);
            }
        }
        let (mut count, mut other) = (Count(self, 0), None);
        for block in numbers.map(|number| file.block(number)) {
            match count.0.ask() {
                // Where the queue cannot need to grow, the entry is written straight into it.
                Some(BlockRequest { block: named, data, .. })
                    if named == block && count.0.queue.len() < count.0.queue.capacity() =>
                {
                    count.0.queue.push_back(Entry { block, data, place: Place::Read(ticket) });
                    count.1 += 1;
                }
                request => {
                    other = request;
                    break;
                }
            }
        }
        drop(count);
        self.fetcher.start_if_full();
        if let Some(request) = other {
            self.enqueue(request, None);
        }
    }

    /// Queues a block, or holds it back if it needs a frame and has none.
    #[inline(always)]
    fn enqueue(&mut self, request: BlockRequest<S::Data>, frame: Option<Arc<Frame>>) -> bool {
        if frame.is_none() && self.fetcher.tenancy.is_some() {
            self.held_back = Some(request);
            return false;
        }
        let BlockRequest { block, data, .. } = request;
        let place = self.fetcher.admit(block, frame);
        self.queue.push_back(Entry { block, data, place });
        true
    }

    #[inline(always)]
    fn ask(&mut self) -> Option<BlockRequest<S::Data>> {
        self.feed = match self.source.next_block() {
            Ok(Next::Block(request)) => return Some(request),
            Ok(Next::Yield) => Feed::Yielded,
            Ok(Next::Pause) => Feed::Paused,
            Ok(Next::End) => Feed::Ended,
            Err(error) => Feed::Failed(error),
        };
        None
    }

    /// Says why the queue is empty.
    #[cold]
    fn run_dry(&mut self) -> Result<Step, Error> {
        // What is read after a pause or a resume is read afresh.
        self.fetcher.retire_spent();
        if let (Some(request), Some(tenancy)) = (&self.held_back, &self.fetcher.tenancy) {
            let (block, frames) = (request.block, tenancy.pool.frame_count);
            return Err(Error::PoolExhausted {
                block,
                path: self.fetcher.storage.path(block),
                frames,
            });
        }
        match self.feed {
            Feed::Open | Feed::Yielded => {
                self.feed = Feed::Open;
                Ok(Step::Yielded)
            }
            Feed::Paused => Ok(Step::Paused),
            Feed::Ended | Feed::Failed(_) => match mem::replace(&mut self.feed, Feed::Ended) {
                Feed::Failed(error) => Err(Error::Source(error)),
                _ => Ok(Step::End),
            },
        }
    }
}
