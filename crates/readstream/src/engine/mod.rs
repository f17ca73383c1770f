//! The state machine behind every stream: blocking or async, of blocks or of byte ranges.
//!
//! # The queue
//!
//! The source names *items*: blocks, or pieces of byte ranges. Either is a [`Span`] of bytes. Items
//! wait in a queue, each with the [`Place`] where its bytes will be, and leave it in the same order.
//!
//! ```text
//!              finished    started      pending   named
//! consumer <- [ 7 8 9  | 20 21 | 33 | 40 41 42 ]   50  <- source
//!              \______________ queued _________/
//! ```
//!
//! Neighbouring items gather in the one *pending* read. Above, 43 would have joined it. 50 cannot, so
//! the pending read starts, and 50 opens the next. If there is no room for that yet, 50 stays *named*
//! in the [`Feed`] until there is. The number of queued blocks is the *distance*.
//!
//! A call by the consumer ([`Engine::step`]) first looks ahead, then waits for the head of the queue.
//! Looking ahead comes first because the previous page has just been given up, so its buffer can serve
//! the next read. All state lives here, so an async call can be abandoned at any point.
//!
//! # The life of a read
//!
//! | Stage | Begins when | Holds |
//! |---|---|---|
//! | pending | an item can neither share nor join another read | a promise of memory |
//! | started | it is full, the next item cannot join it, the source stops, or the consumer needs it | a buffer and an I/O slot |
//! | finished | the consumer reaches it; the storage checks its blocks, and the policy learns of any wait | a buffer |
//! | spent | its last queued item is delivered | a buffer, which the consumer is borrowing |
//! | retired | the consumer calls again | nothing |
//!
//! With a pool, a read fills frames instead of a buffer, and queued items pin those. After a reset,
//! started reads are *orphans*, which are waited for and retired before anything else happens.
//!
//! # When a repeated block shares a buffer
//!
//! Without a pool, an item needs no read of its own if the policy allows sharing and an earlier read
//! covers it, not counting gaps that were read across. That read must not have a known failure, since
//! a second try may succeed, and it must be
//!
//! - pending, started or finished: it still has queued items, so the consumer must expect it to be
//!   older than any write of its own; or
//! - spent, with nothing queued, and the item is not [`fresh`](Item::fresh).
//!
//! With a pool, the pool decides: a block that has a frame is a hit.
//!
//! # Who owns what
//!
//! | Type | Owns |
//! |---|---|
//! | [`Feed`] | the source, its status, the named items, and the data that travels with each item |
//! | [`Queue`] | the queued items and their places; it carries out what the planner decides |
//! | [`Planner`](planner::Planner) | the policy, the extent of the pending read, and the use of distance, I/O slots and memory |
//! | [`Reads`](reads::Reads) | each read's stage, buffer and failures |
//! | [`Extents`] | the storage and the open files |
//! | [`Reader`](crate::io::Reader) | reads while an I/O method has them |
//! | [`FastPath`] | which shortcut is open, and the buffer of cached reads |
//!
//! Debug builds check that these agree (`invariants.rs`). The fast paths (`fast.rs`) only save time:
//! leave them out on a first reading.
//!
//! # For readers of PostgreSQL's `read_stream.c`
//!
//! | PostgreSQL | Here |
//! |---|---|
//! | `read_stream_begin_relation` | [`Engine::new`] |
//! | `read_stream_next_buffer` | [`Engine::step`] |
//! | `read_stream_look_ahead` | [`Queue::look_ahead`] |
//! | `read_stream_get_block`, `read_stream_unget_block` | [`Items::peek`], and not calling [`Items::accept`] |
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
use crate::nap::Alarm;
use crate::page::Contents;
use crate::pool::Frame;
use crate::{
    BlockId, CancelToken, Counters, Error, Event, Fallback, IoMethod, Origin, Page, StreamOptions,
};

pub(crate) struct Engine<S: Source> {
    feed: Feed<S>,
    queue: Queue,
    fast: FastPath,
    cancel: Option<CancelToken>,
    alarm: Alarm,
}

/// The next page, which borrows nothing yet. Every path gives one of these, and [`Engine::page`] is
/// inlined into the consumer's loop, so that the page itself can stay in registers.
pub(crate) struct Found<D> {
    block: BlockId,
    data: D,
    at: At,
}

enum At {
    /// Some bytes of a finished read.
    Read(Ticket, Range<usize>),
    /// Some bytes of the fast path's buffer.
    Cached(Range<usize>),
    Frame(Arc<Frame>),
    Empty,
}

/// An answer of the general path.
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
            alarm: Alarm::default(),
        };
        engine.open_fast_path();
        Ok(engine)
    }

    /// Looks ahead, and waits for the next answer. A thread gets `Pending` only while it has to wait
    /// for the source.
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
            ready!(self.nap(self.queue.throttled().unwrap_or_default(), wait))?;
            self.check_cancelled()?;
        }
        // Waiting submits the batch too, so flushing only now saves a system call.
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

    /// Lends the consumer the page that has just been found.
    #[inline(always)]
    pub fn page(&mut self, Found { block, data, at }: Found<S::Data>) -> Page<'_, S::Data> {
        let contents = match at {
            At::Read(ticket, bytes) => self.queue.reads.contents(ticket, bytes),
            At::Cached(bytes) => {
                Contents::Read(&mut self.fast.buffer, bytes, &self.queue.reads.spares)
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

    #[cold]
    fn explain_empty_queue(&mut self) -> Poll<Result<Step<S::Data>, Error>> {
        if let Some(item) = self.feed.named(0) {
            return Poll::Ready(Err(self.queue.pool_exhausted(item.block())));
        }
        self.queue.retire_spent();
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

    /// Starts the reads that the policy wants, without waiting for any.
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

    /// Gives up every named and queued item. The reads that have started become orphans.
    pub fn reset(&mut self) {
        self.leave_fast_path();
        self.feed.reset();
        self.queue.reset();
    }

    /// [`reset`](Self::reset) for a thread, which waits for the orphans.
    pub fn reset_and_wait(&mut self) {
        self.reset();
        // If the I/O method has failed, the next call finds the same orphans and reports it.
        let _ = self.queue.drain_orphans(Wait::THREAD);
        self.choose_fast_path();
    }

    /// What dropping a blocking stream does.
    pub fn close(&mut self) {
        // While unwinding, leave the caller's checks and traces alone. The I/O methods' own drops
        // are enough to keep memory safe.
        if !thread::panicking() {
            self.reset_and_wait();
        }
    }

    pub fn nap(&mut self, delay: Duration, wait: Wait<'_>) -> Poll<Result<(), Error>> {
        self.alarm
            .nap(delay, wait)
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
