//! The state machine behind every stream, whether it is blocking or async, and whether it reads
//! blocks or byte ranges.
//!
//! # The queue
//!
//! The source requests *items*. An item is a block or a piece of a byte range, and covers a
//! [`Span`] of bytes. Items wait in a queue and are delivered in the same order. Each queue entry
//! records the [`Place`](queue::Place) where the item's bytes will be.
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
//!   the item does not have [`needs_fresh_read`](SourceItem::needs_fresh_read) set.
//!
//! # The parts of the engine
//!
//! | Type | Responsible for |
//! |---|---|
//! | [`Feed`] | the source, its status, the unqueued items, and the per-block data |
//! | [`Queue`] | the queued items and their places; it carries out the planner's decisions |
//! | [`Pooled`] | the pins of a stream on a pool; it replaces the queue's search for an item's place |
//! | [`Planner`] | the policy, the span of the pending read, and the limits on distance, I/O slots and memory |
//! | [`Reads`] | the stage, buffer and failures of each read |
//! | [`Extents`] | the storage and the open files |
//! | [`SharedReader`](crate::io::SharedReader) | the reads that are in flight |
//! | [`FastPath`] | which fast path is active, and the buffer for cached reads |
//!
//! Debug builds check that these parts are consistent (`invariants.rs`). The fast paths (`fast.rs`
//! and the end of this file) are only an optimization, so you can skip them on a first reading.
//!
//! # For readers of PostgreSQL's `read_stream.c`
//!
//! | PostgreSQL | Here |
//! |---|---|
//! | `read_stream_begin_relation` | [`Engine::open`] |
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

use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Duration;
use std::{mem, thread};

pub(crate) use self::extents::Extents;
use self::fast::{FastPath, ItemRun, MIN_READS_FOR_CACHED_PATH, Path};
pub(crate) use self::feed::{Answer, Blocks, FeedPause, ItemSource, SourceItem};
use self::feed::{Feed, Items};
use self::planner::Planner;
use self::pooled::Pooled;
use self::queue::Queue;
use self::reads::{At, Reads};
use crate::block::{Span, Unit};
use crate::buffer::ReadBuffer;
use crate::page::Contents;
use crate::wait::{Caller, Timer, Wait};
use crate::{
    BlockId, CancelToken, Counters, Error, Event, Fallback, IoMethod, Origin, Page, StreamOptions,
    yielding,
};

/// A source that is known to have at most this many items is treated as a batch. The consumer is
/// assumed to want all of them, so their reads start together.
const MAX_BATCH: usize = 64;

pub(crate) struct Engine<S: ItemSource> {
    feed: Feed<S>,
    queue: Queue,
    pooled: Option<Pooled>,
    fast: FastPath,
    timer: Timer,
}

/// Describes the next page without borrowing the engine. The general path and all fast paths return
/// this type, and [`Engine::page`] turns it into a [`Page`]. That function is inlined into the
/// consumer's loop, so the `Page` can stay in registers.
pub(crate) struct Found<D> {
    block: BlockId,
    pub data: D,
    at: At,
}

/// The result of [`Engine::step`].
pub(crate) type StepResult<D> = Event<Found<D>, D>;

impl<S: ItemSource> Engine<S> {
    /// Creates an engine, and passes it to `wrap`. Everything that can fail or panic comes first, so
    /// that the compiler builds the result in place. Moving it took a fifth of a cached get.
    #[inline(always)]
    pub fn open<T>(
        options: &StreamOptions,
        Origin { storage, pool }: Origin,
        source: S,
        caller: Caller,
        wrap: impl FnOnce(Self) -> T,
    ) -> Result<T, Error> {
        let (block_size, checks_blocks) = (storage.block_size(), storage.has_check());
        options.validate(block_size)?;
        let reader = Reads::start_method(options, &pool, caller)?;
        let pooled = pool.as_ref().map(|pool| Pooled::new(Arc::clone(pool), options));
        let max_pins = pooled.as_ref().map(|pooled| pooled.max_pins);
        let batch = source.known_len().filter(|&len| len <= MAX_BATCH);
        let (lease, feed) = (options.lease(), Feed::new(source));
        let planner = Planner::new(options, block_size, S::UNIT, max_pins, batch, lease);
        let fast = FastPath::new(options, caller, &planner, pooled.is_some(), batch.is_some());
        let extents = Extents::new(storage, block_size, options);
        let reads = Reads::new(options.clone(), reader, pool, caller, block_size, checks_blocks);
        let queue = Queue::new(planner, reads, extents, S::UNIT);
        Ok(wrap(Self { feed, queue, pooled, fast, timer: Timer::default() }))
    }

    /// Makes a task yield to its runtime if its thread has done enough work without having to wait.
    #[inline(always)]
    pub fn poll_proceed(&self, waker: &Waker) -> Poll<()> {
        yielding::poll_proceed(&self.queue.reads.options, waker)
    }

    /// Looks ahead, and waits for the next event. This is the *general path*, which handles every
    /// case. For a blocking stream, it returns `Pending` only while it waits for its source or budget.
    pub fn step(&mut self, wait: Wait<'_>) -> Poll<Result<StepResult<S::Data>, Error>> {
        self.check_cancelled()?;
        if self.is_on_cached_path() && self.feed.has_ended() {
            return Poll::Ready(Ok(Event::End));
        }
        self.leave_fast_path();
        ready!(self.queue.drain_orphans(wait))?;
        loop {
            self.look_ahead(wait.waker);
            if self.queue.is_empty() {
                match (self.feed.unqueued(0), &self.pooled) {
                    (None, _) => return self.explain_stop(),
                    (Some(item), Some(pooled)) => {
                        return Poll::Ready(Err(pooled.exhausted(item.block())));
                    }
                    (Some(_), None) => ready!(self.queue.planner.lease.poll_turn(wait.waker)),
                }
                continue;
            }
            let is_read = match &mut self.pooled {
                Some(pooled) => pooled.wait_for_head(&mut self.queue, wait),
                None => self.queue.wait_for_head(wait),
            };
            if ready!(is_read)? {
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

    fn take_head(&mut self) -> StepResult<S::Data> {
        let (entry, data) = (self.queue.pop(), self.feed.delivered());
        self.queue.planner.lease.end_turn();
        self.return_pins();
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
            At::Cached(bytes) => Contents::Read(&mut self.fast.buffer, bytes),
            At::Frame(frame) => {
                Contents::Frame(frame, &self.pooled.as_ref().expect("it has a pool").share.pool)
            }
            At::Empty => Contents::Empty,
        };
        Page::new(block, data, contents)
    }

    /// Gives the pool back the part of the stream's allowance of pins that the queue does not need.
    #[inline(always)]
    fn return_pins(&mut self) {
        if let Some(pooled) = &mut self.pooled {
            pooled.share.shrink_to(self.queue.planner.queued_blocks());
        }
    }

    /// Releases the last read if the budget does not cover it. The consumer must have kept its page.
    #[inline(always)]
    pub fn release_if_over_budget(&mut self) {
        if !self.queue.planner.lease.covers(self.queue.planner.held_bytes()) {
            self.queue.release_consumed();
        }
    }

    fn look_ahead(&mut self, waker: &Waker) {
        self.feed.poll_again();
        self.queue.look_ahead(&mut self.feed, self.pooled.as_mut(), waker);
        if cfg!(debug_assertions) {
            self.queue.check_invariants(self.feed.accepted(), self.pooled.is_some());
        }
    }

    /// Returns the reason why the source has stopped, when nothing is queued.
    fn explain_stop(&mut self) -> Poll<Result<StepResult<S::Data>, Error>> {
        self.queue.release_consumed();
        let stop = self.feed.take_stop();
        self.choose_fast_path();
        Poll::Ready(match stop {
            FeedPause::Waiting => return Poll::Pending,
            FeedPause::Yielded => Ok(Event::Yielded),
            FeedPause::Paused => Ok(Event::Paused),
            FeedPause::Ended => Ok(Event::End),
            FeedPause::Failed(error) => Err(Error::Source(error)),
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
        self.return_pins();
    }

    /// Like [`reset`](Self::reset), but also blocks until the orphans have finished.
    pub fn reset_and_wait(&mut self) {
        self.reset();
        // If the I/O method has failed, the next call finds the same orphans and reports the error.
        let _ = self.queue.drain_orphans(Wait::THREAD);
        self.choose_fast_path();
    }

    /// Waits for the reads in flight. A blocking stream calls this when it is dropped.
    #[inline]
    pub fn close(&mut self) {
        // During a panic, do not run the caller's check and trace functions. The `Drop`
        // implementations of the I/O methods are enough for memory safety.
        if !self.queue.reads.tickets().is_empty() && !thread::panicking() {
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
        self.queue.reads.reader_if_started().inspect(|reader| counters += reader.lock().counters());
        counters
    }

    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.queue.reads.reader().lock().fallbacks()
    }

    pub fn io_method(&self) -> IoMethod {
        self.queue.reads.reader().lock().io_method()
    }

    #[inline]
    fn check_cancelled(&self) -> Result<(), Error> {
        if self.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }

    #[inline]
    fn is_cancelled(&self) -> bool {
        self.queue.reads.options.cancel.as_ref().is_some_and(CancelToken::is_cancelled)
    }
}

/// The fast paths, which [`fast`] describes.
impl<S: ItemSource> Engine<S> {
    /// Selects the fast path that fits the state of the stream. The general path calls this at its
    /// end.
    #[inline]
    fn choose_fast_path(&mut self) {
        let queue = &self.queue;
        self.fast.max_distance = 1;
        let is_shallow =
            queue.is_empty() && queue.planner.window().distance <= 1 && !queue.reads.has_orphans;
        self.fast.path = match self.pooled {
            Some(_) if is_shallow && self.feed.unqueued(0).is_none() => Path::PoolHits,
            None if is_shallow
                && queue.reads_without_wait >= MIN_READS_FOR_CACHED_PATH
                && self.fast.miss_test.is_some() =>
            {
                Path::Cached
            }
            _ => Path::Queued,
        };
    }

    #[inline]
    pub fn is_on_cached_path(&self) -> bool {
        self.fast.path == Path::Cached
    }

    /// Ends the fast path. The general path calls this before it does anything else.
    #[inline]
    fn leave_fast_path(&mut self) {
        if mem::replace(&mut self.fast.path, Path::Queued) == Path::Cached {
            (self.fast.span, self.fast.pages_left) = (Span::default(), 0);
            self.fast.buffer = ReadBuffer::default();
            self.queue.planner.released(0);
        }
    }

    /// Returns the next page, if a fast path can supply it. This is inlined into the consumer's
    /// loop.
    #[inline(always)]
    pub fn next_fast(&mut self) -> Option<Found<S::Data>> {
        if self.is_cancelled() {
            return None;
        }
        match self.fast.path {
            Path::PoolHits => self.next_pool_hit(),
            Path::Cached => self.next_cached(),
            Path::Queued => self.next_queued(),
        }
    }

    #[inline(always)]
    fn next_queued(&mut self) -> Option<Found<S::Data>> {
        let ticket = self.queue.ready_head(self.feed.may_have_more())?;
        let (item, data) = (self.queue.pop().item, self.feed.delivered());
        if self.queue.is_empty() {
            self.choose_fast_path();
        }
        Some(Found { block: item.block(), data, at: self.queue.reads.locate(ticket, item.span) })
    }

    #[inline(always)]
    fn next_cached(&mut self) -> Option<Found<S::Data>> {
        if !self.fast.has_pages() && !self.read_cached() {
            return None;
        }
        self.fast.pages_left -= 1;
        let (item, data) = (self.feed.take_unqueued(), self.feed.delivered());
        let start = (item.span.start - self.fast.span.start) as usize;
        Some(Found { block: item.block(), data, at: At::Cached(start..start + item.span.len()) })
    }

    #[inline(always)]
    fn next_pool_hit(&mut self) -> Option<Found<S::Data>> {
        let (item, data) = self.feed.ask(&mut self.queue.extents, Waker::noop())?;
        let Some(frame) =
            self.pooled.as_mut().and_then(|it| it.share.pin_hit(item.block(), item.class))
        else {
            self.feed.keep(item, data);
            return None;
        };
        self.queue.counters.hits += 1;
        Some(Found { block: item.block(), data, at: At::Frame(frame) })
    }

    /// Reads the next items from the kernel's page cache, and returns whether a page is now
    /// available.
    #[inline(never)]
    fn read_cached(&mut self) -> bool {
        let Some(first) = self.feed.peek_at(0, &mut self.queue.extents, Waker::noop()) else {
            return false;
        };
        let window = self.queue.planner.window();
        if first.span.len() == 0 {
            return false;
        }
        // Repeats come before the check of the distance. The general path cannot see this buffer,
        // and would read the block again.
        if window.share_repeats && !first.needs_fresh_read && self.fast.span.contains(first.span) {
            self.queue.counters.hits += u64::from(first.blocks);
            self.fast.pages_left = 1;
            return true;
        }
        if window.distance > self.fast.max_distance {
            return false;
        }
        if let Some(consumed) = self.queue.reads.consumed {
            if self.queue.reads[consumed].plan.span.contains(first.span) {
                return false;
            }
            self.queue.release_consumed();
        }
        let run = self.gather(first);
        let is_read = self.queue.read_immediately(&mut self.fast, first.block(), &run, S::UNIT);
        self.fast.pages_left = if is_read { run.items } else { 0 };
        is_read
    }

    /// Takes items from the source for as long as they can be combined with `first` in one read.
    #[inline(always)]
    fn gather(&mut self, first: SourceItem) -> ItemRun {
        let (window, limits) = (self.queue.planner.window(), self.queue.planner.own_limits());
        let (max_items, block_size) = (limits.distance as usize, self.queue.extents.block_size);
        let max_len = window.read_blocks.min(limits.io_combine_limit) as usize * block_size;
        let mut run = ItemRun { span: first.span, items: 1, blocks: first.blocks, repeats: 0 };
        while run.span.len() < max_len
            && run.items < max_items
            && let Some(next) = self.feed.peek_at(run.items, &mut self.queue.extents, Waker::noop())
            && next.span.file == run.span.file
        {
            let fits = S::UNIT == Unit::Blocks || run.span.len() + next.span.len() <= max_len;
            if next.span.start == run.span.end && fits {
                (run.span.end, run.blocks) = (next.span.end, run.blocks + next.blocks);
            } else if next.span.end == run.span.start && fits && window.merge_descending {
                (run.span.start, run.blocks) = (next.span.start, run.blocks + next.blocks);
            } else if run.span.contains(next.span) && window.share_repeats {
                run.repeats += next.blocks;
            } else {
                break;
            }
            run.items += 1;
        }
        run
    }
}
