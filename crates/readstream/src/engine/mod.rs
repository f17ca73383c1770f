//! The state machine behind every stream, whether it is blocking or async, and whether it reads
//! blocks or byte ranges.
//!
//! # The queue
//!
//! The source requests *items*. An item is a block or a piece of a byte range, and covers a
//! [`Span`] of bytes. Items wait in a queue and are delivered in the same order. Each queue entry
//! records the [`Place`] where the item's bytes will be.
//!
//! ```text
//!              finished    started      pending   unqueued
//! consumer <- [ 7 8 9  | 20 21 | 33 | 40 41 42 ]     50     <- source
//!              \______________ queued _________/
//! ```
//!
//! Adjacent items are combined in the *pending* read, of which there is at most one. In the
//! picture, block 43 would have extended it. Block 50 cannot, so the pending read starts, and 50
//! begins a new pending read. If the limits do not allow that yet, 50 waits in the [`Feed`] as an
//! *unqueued* item. The number of queued blocks is the *look-ahead distance*.
//!
//! Each call by the consumer ([`Engine::step`]) first looks ahead, and then waits for the head of
//! the queue. Looking ahead comes first because the consumer has just released the previous page,
//! so that page's buffer can be used for the next read. All state is kept in the engine and none in
//! a future, so an async call can be cancelled at any point.
//!
//! # The life of a read
//!
//! | Stage | Begins when | The read holds |
//! |---|---|---|
//! | pending | an item can neither share nor extend another read | a reservation of memory |
//! | started | it is full, the next item cannot extend it, the source stops, or the consumer needs it | a buffer and an I/O slot |
//! | finished | the consumer reaches it; the storage prepares its blocks, and the policy is told whether the consumer waited | a buffer |
//! | consumed | its last queued item is delivered | a buffer, which the consumer is borrowing |
//! | released | the consumer calls again | nothing |
//!
//! With a pool, a read fills frames instead of a buffer, and the queued items pin those frames.
//!
//! A reset leaves started reads that no item needs. These are called *orphans*. The engine waits
//! for them and releases them before it does anything else.
//!
//! # Repeated blocks
//!
//! With a pool, a repeated block is simply a hit, because it already has a frame.
//!
//! Without a pool, an item shares the buffer of an earlier read if all of these hold:
//!
//! - The policy allows sharing.
//! - The earlier read covers the item, and the item is not in one of its gaps.
//! - The read is not known to have failed. If it has, a second attempt might succeed.
//! - The read still has queued items. The consumer knows that queued data can be older than its own
//!   writes, so sharing it is safe. Or else the read is the consumed one, the queue is empty, and
//!   the item does not have [`needs_fresh_read`](Item::needs_fresh_read) set.
//!
//! # The parts of the engine
//!
//! | Type | Responsible for |
//! |---|---|
//! | [`Feed`] | the source, its status, the unqueued items, and the per-block data |
//! | [`Queue`] | the queued items and their places; it carries out the planner's decisions |
//! | [`Planner`](planner::Planner) | the policy, the span of the pending read, and the limits on distance, I/O slots and memory |
//! | [`Reads`](reads::Reads) | the stage, buffer and failures of each read |
//! | [`Extents`] | the storage and the open files |
//! | [`Reader`](crate::io::Reader) | the reads that are in flight |
//! | [`FastPath`] | which fast path is active, and the buffer for cached reads |
//!
//! Debug builds check that these parts are consistent (`invariants.rs`). The fast paths (`fast.rs`)
//! are only an optimization, so you can skip them on a first reading.
//!
//! # For readers of PostgreSQL's `read_stream.c`
//!
//! | PostgreSQL | Here |
//! |---|---|
//! | `read_stream_begin_relation` | [`Engine::new`] |
//! | `read_stream_next_buffer` | [`Engine::step`] |
//! | `read_stream_look_ahead` | [`Queue::look_ahead`] |
//! | `read_stream_get_block` | [`Items::peek`], then [`Items::accept`] |
//! | `read_stream_unget_block` | not calling [`Items::accept`] |
//! | `read_stream_start_pending_read`, `StartReadBuffers` | [`Queue::start_pending`] |
//! | `WaitReadBuffers` | [`Queue::wait_for_head`] |
//! | `read_stream_reset` | [`Engine::reset`], then [`Queue::drain_orphans`] |
//! | `distance`, and the rules that change it | a [`LookAhead`](crate::look_ahead::LookAhead) policy |
//! | `pinned_buffers`, `ios_in_progress`, `pending_read_*` | the planner |
//! | `buffers[]`, `ios[]`, `per_buffer_data` | the queue, the reads, the feed |
//! | `fast_path` | [`Engine::next_fast`] |

mod extents;
mod fast;
mod feed;
mod invariants;
mod planner;
mod pooled;
mod queue;
mod reads;
mod repeats;

use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::thread;
use std::time::Duration;

pub(crate) use self::extents::Extents;
use self::fast::FastPath;
pub(crate) use self::feed::{Answer, Blocks, Item, Source, Stop};
use self::feed::{Feed, Items};
#[cfg(doc)]
use self::queue::Place;
use self::queue::Queue;
#[cfg(doc)]
use crate::block::Span;
use crate::io::{Caller, Ticket, Wait};
use crate::page::Contents;
use crate::pool::Frame;
use crate::sleep::Timer;
use crate::{
    BlockId, CancelToken, Counters, Error, Event, Fallback, IoMethod, Origin, Page, StreamOptions,
};

pub(crate) struct Engine<S: Source> {
    feed: Feed<S>,
    queue: Queue,
    fast: FastPath,
    cancel: Option<CancelToken>,
    timer: Timer,
}

/// Describes the next page without borrowing the engine. The general path and all fast paths return
/// this type, and [`Engine::page`] turns it into a [`Page`]. That function is inlined into the
/// consumer's loop, so the `Page` can stay in registers.
pub(crate) struct Found<D> {
    block: BlockId,
    data: D,
    at: At,
}

/// Where the bytes of the next page are.
enum At {
    /// In the buffer of a finished read.
    Read(Ticket, Range<usize>),
    /// In the buffer of the fast path for cached data.
    Cached(Range<usize>),
    Frame(Arc<Frame>),
    Empty,
}

/// The result of [`Engine::step`].
pub(crate) type Step<D> = Event<Found<D>, D>;

impl<S: Source> Engine<S> {
    pub fn new(
        options: &StreamOptions,
        origin: Origin,
        source: S,
        caller: Caller,
    ) -> Result<Self, Error> {
        options.validate(origin.storage.block_size())?;
        let mut engine = Self {
            queue: Queue::new(options, origin, caller, S::UNIT, source.known_len())?,
            feed: Feed::new(source),
            fast: FastPath::new(options, caller),
            cancel: options.cancel.clone(),
            timer: Timer::default(),
        };
        engine.choose_first_fast_path();
        Ok(engine)
    }

    /// Looks ahead, and waits for the next event. This is the *general path*, which handles every
    /// case. For a blocking stream, it returns `Pending` only if the source does.
    pub fn step(&mut self, wait: Wait<'_>) -> Poll<Result<Step<S::Data>, Error>> {
        self.check_cancelled()?;
        self.leave_fast_path();
        ready!(self.queue.drain_orphans(wait))?;
        loop {
            self.look_ahead(wait.waker);
            if self.queue.is_empty() {
                return self.explain_empty_queue();
            }
            if ready!(self.queue.wait_for_head(wait))? {
                break;
            }
            self.queue.reads.flush()?;
            ready!(self.sleep(self.queue.throttled().unwrap_or_default(), wait))?;
            self.check_cancelled()?;
        }
        // Waiting also submits the batch, so flushing after the wait can save a system call.
        self.queue.flush_if_due(self.feed.has_run_out())?;
        Poll::Ready(Ok(self.take_head()))
    }

    fn take_head(&mut self) -> Step<S::Data> {
        let (entry, data) = (self.queue.pop(), self.feed.delivered());
        self.choose_fast_path();
        let block = entry.item.block();
        match self.queue.locate(entry) {
            Ok(at) => Event::Page(Found { block, data, at }),
            Err(error) => Event::Failed(error, data),
        }
    }

    /// Returns the page that `found` describes. The page borrows its bytes from the engine.
    #[inline(always)]
    pub fn page(&mut self, Found { block, data, at }: Found<S::Data>) -> Page<'_, S::Data> {
        let contents = match at {
            At::Read(ticket, bytes) => self.queue.reads.contents(ticket, bytes),
            At::Cached(bytes) => {
                Contents::Read(&mut self.fast.buffer, bytes, &self.queue.reads.free_buffers)
            }
            At::Frame(frame) => Contents::Frame(frame, &self.queue.pooled_mut().share.pool),
            At::Empty => Contents::Empty,
        };
        Page::new(block, data, contents)
    }

    fn look_ahead(&mut self, waker: &Waker) {
        self.feed.poll_again();
        self.queue.look_ahead(&mut self.feed, waker);
        if cfg!(debug_assertions) {
            self.queue.check_invariants(self.feed.accepted());
        }
    }

    /// Returns the reason why nothing could be queued: the pool is exhausted, or the source has
    /// stopped.
    #[cold]
    fn explain_empty_queue(&mut self) -> Poll<Result<Step<S::Data>, Error>> {
        if let Some(item) = self.feed.unqueued(0) {
            return Poll::Ready(Err(self.queue.pool_exhausted(item.block())));
        }
        self.queue.release_consumed();
        let stop = self.feed.take_stop();
        self.choose_fast_path();
        Poll::Ready(match stop {
            Stop::Waiting => return Poll::Pending,
            Stop::Yielded => Ok(Event::Yielded),
            Stop::Paused => Ok(Event::Paused),
            Stop::Ended => Ok(Event::End),
            Stop::Failed(error) => Err(Error::Source(error)),
        })
    }

    /// Starts the reads that the policy wants, without waiting for any of them.
    pub fn start_reads(&mut self) -> Result<(), Error> {
        self.check_cancelled()?;
        if !self.queue.reads.has_orphans && !self.fast.has_pages() {
            self.leave_fast_path();
            self.look_ahead(Waker::noop());
        }
        self.queue.reads.flush()
    }

    pub fn resume(&mut self) {
        self.feed.resume();
    }

    /// Discards all queued and unqueued items. Reads that have started become orphans.
    pub fn reset(&mut self) {
        self.leave_fast_path();
        self.feed.reset();
        self.queue.reset();
    }

    /// Like [`reset`](Self::reset), but also blocks until the orphans have finished.
    pub fn reset_and_wait(&mut self) {
        self.reset();
        // If the I/O method has failed, the next call finds the same orphans and reports the error.
        let _ = self.queue.drain_orphans(Wait::THREAD);
        self.choose_fast_path();
    }

    /// Waits for the reads in flight. A blocking stream calls this when it is dropped.
    pub fn close(&mut self) {
        // During a panic, do not run the caller's check and trace functions. The `Drop`
        // implementations of the I/O methods are enough for memory safety.
        if !thread::panicking() {
            self.reset_and_wait();
        }
    }

    pub fn sleep(&mut self, delay: Duration, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        self.timer
            .sleep(delay, wait)
            .map_err(|cause| Error::Method { method: self.io_method(), cause })
    }

    pub fn source(&self) -> &S {
        self.feed.source()
    }

    pub fn source_mut(&mut self) -> &mut S {
        self.feed.source_mut()
    }

    pub fn counters(&self) -> Counters {
        let mut counters = self.queue.counters;
        counters += self.queue.reads.reader.lock().counters();
        counters
    }

    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.queue.reads.reader.lock().fallbacks()
    }

    pub fn io_method(&self) -> IoMethod {
        self.queue.reads.reader.lock().io_method()
    }

    #[inline]
    fn check_cancelled(&self) -> Result<(), Error> {
        if self.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }

    #[inline]
    fn is_cancelled(&self) -> bool {
        self.cancel.as_ref().is_some_and(CancelToken::is_cancelled)
    }
}
