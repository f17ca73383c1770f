//! The three fast paths. Each returns the same page as [`Engine::step`] would, with less work.
//!
//! | Path | Used when | Skips |
//! |---|---|---|
//! | [`Path::Queued`] | the read at the head of the queue has finished without failures, and looking ahead would change nothing | the look-ahead |
//! | [`Path::PoolHits`] | the stream has a pool, nothing is queued, and the distance is 1 | the queue |
//! | [`Path::Cached`] | the stream has no pool, nothing is queued, the distance is 1, and the last reads needed no wait; or a batch has had no miss yet | the queue and the I/O method |
//!
//! `PoolHits` corresponds to `fast_path` in PostgreSQL's `read_stream_next_buffer`.
//!
//! If a fast path meets anything unusual, such as a cache miss, an error or a rejected page, it
//! leaves its items in the feed and returns `None`. The general path then queues those items and
//! reads them again.

use std::mem;
use std::task::Waker;
use std::time::Instant;

use super::feed::{Item, Source};
use super::queue::{Place, Queue};
use super::reads::Stage;
use super::{At, Engine, Found};
use crate::block::{Span, Unit};
use crate::buffer::ReadBuffer;
use crate::io::{self, Caller, Ticket};
use crate::look_ahead::Observation;
use crate::{BlockId, Caching, Descriptor, IoMethod, StreamOptions};

/// The cached path is used after this many consecutive reads without a wait.
const MIN_READS_FOR_CACHED_PATH: u32 = 2;
/// After this many consecutive reads without a wait, a blocking stream uses a plain `pread`. That
/// is 4% faster than `RWF_NOWAIT` for small reads, but it does not report a cache miss.
const MIN_READS_FOR_PLAIN_PREAD: u32 = 64;
/// With plain `pread`, the stream still tests for a miss once in this many bytes, so that it soon
/// notices when the data is no longer cached.
const BYTES_BETWEEN_TESTS: usize = 256 << 10;
/// A buffer is reused for a byte range only if it is at most this many times as long as the range.
const MAX_BUFFER_TO_RANGE_RATIO: usize = 16;

pub(super) struct FastPath {
    path: Path,
    /// This is `None` if the settings do not allow the cached path.
    miss_test: Option<MissTest>,
    /// The stream leaves the cached path when the policy wants a longer distance than this.
    max_distance: u32,
    /// The buffer of the last read on the cached path. It holds the bytes of `span`.
    pub buffer: ReadBuffer,
    span: Span,
    /// The number of unqueued items that are still to be delivered from `buffer`.
    pages_left: usize,
    untested_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Path {
    Queued,
    PoolHits,
    Cached,
}

/// How to detect that a read was not served from the kernel's page cache.
#[derive(Clone, Copy, PartialEq, Eq)]
enum MissTest {
    /// Use `RWF_NOWAIT` for every read, because an async task must not block.
    AlwaysNowait,
    /// Use `RWF_NOWAIT`, or time the read if the file system does not support that.
    Nowait,
    /// Time the read, as the `sync` method does.
    Clock,
}

impl FastPath {
    pub fn new(options: &StreamOptions, caller: Caller) -> Self {
        let observes_each_read = options.trace.is_some()
            || options.rate_limit.is_some()
            || options.simulated_disk.is_some();
        let miss_test = match (caller, options.io_method) {
            _ if observes_each_read || options.caching == Caching::Direct => None,
            (Caller::Task, _) => Some(MissTest::AlwaysNowait),
            (Caller::Thread, IoMethod::Auto | IoMethod::Worker) => Some(MissTest::Nowait),
            (Caller::Thread, IoMethod::Sync) => Some(MissTest::Clock),
            (Caller::Thread, IoMethod::IoUring) => None,
        };
        let (buffer, span) = Default::default();
        Self {
            path: Path::Queued,
            miss_test,
            max_distance: 1,
            buffer,
            span,
            pages_left: 0,
            untested_bytes: 0,
        }
    }

    /// Returns whether the cached path has read pages that are not yet delivered.
    pub fn has_pages(&self) -> bool {
        self.pages_left > 0
    }

    /// Reads `len` bytes on this thread, and returns whether the read had to wait. Returns `None`
    /// if not all bytes were read.
    #[inline(always)]
    fn read(
        &mut self,
        descriptor: &Descriptor,
        position: u64,
        len: usize,
        reads_without_wait: u32,
    ) -> Option<bool> {
        let (test, buffer) = (self.miss_test?, &mut self.buffer.bytes_mut()?[..len]);
        self.untested_bytes += len;
        if test != MissTest::AlwaysNowait
            && reads_without_wait >= MIN_READS_FOR_PLAIN_PREAD
            && self.untested_bytes < BYTES_BETWEEN_TESTS
        {
            return descriptor.read_whole(buffer, position).then_some(false);
        }
        self.untested_bytes = 0;
        if test == MissTest::AlwaysNowait || test == MissTest::Nowait && descriptor.may_try_nowait()
        {
            let read = descriptor.read_cached(&mut [std::io::IoSliceMut::new(buffer)], position);
            return (read == Some(len)).then_some(false);
        }
        // A timed read may block, so try it only if the last reads did not.
        let began = (reads_without_wait >= MIN_READS_FOR_CACHED_PATH).then(Instant::now)?;
        descriptor.read_whole(buffer, position).then(|| io::has_waited(began, len))
    }
}

impl<S: Source> Engine<S> {
    /// Selects the fast path that fits the state of the stream. The general path calls this at its
    /// end.
    #[inline]
    pub(super) fn choose_fast_path(&mut self) {
        let queue = &self.queue;
        self.fast.max_distance = 1;
        let is_shallow =
            queue.is_empty() && queue.planner.window().distance <= 1 && !queue.reads.has_orphans;
        self.fast.path = match queue.pooled {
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

    /// Selects the first fast path. A batch begins on the cached path, and starts all its remaining
    /// reads together at the first cache miss.
    pub(super) fn choose_first_fast_path(&mut self) {
        self.choose_fast_path();
        let batch = self.queue.planner.own_limits().start_distance;
        let can_test = self.fast.miss_test.is_some_and(|test| test != MissTest::Clock);
        if batch > 1 && can_test && self.queue.pooled.is_none() {
            (self.fast.path, self.fast.max_distance) = (Path::Cached, batch);
        }
    }

    /// Ends the fast path. The general path calls this before it does anything else.
    #[inline]
    pub(super) fn leave_fast_path(&mut self) {
        if mem::replace(&mut self.fast.path, Path::Queued) == Path::Cached {
            (self.fast.span, self.fast.pages_left) = (Span::default(), 0);
            self.queue.reads.free_buffers.put(mem::take(&mut self.fast.buffer));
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
        let Some(frame) = self.queue.pooled_mut().share.pin_hit(item.block(), item.class) else {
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
    fn gather(&mut self, first: Item) -> Run {
        let (window, limits) = (self.queue.planner.window(), self.queue.planner.own_limits());
        let (max_items, block_size) = (limits.distance as usize, self.queue.extents.block_size);
        let max_len = window.read_blocks.min(limits.io_combine_limit) as usize * block_size;
        let mut run = Run { span: first.span, items: 1, blocks: first.blocks, repeats: 0 };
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

/// Consecutive unqueued items that one read can serve.
struct Run {
    span: Span,
    items: usize,
    /// The number of blocks that have to be read. Repeated blocks are counted in `repeats` instead.
    blocks: u32,
    repeats: u32,
}

impl Queue {
    /// Returns the read at the head of the queue, if it has finished without failures and looking
    /// ahead would change nothing.
    #[inline(always)]
    fn ready_head(&self, feed_has_more: bool) -> Option<Ticket> {
        let Place::Read(ticket) = self.entries.front()?.place else { return None };
        let read = &self.reads[ticket];
        let is_ready = matches!(read.stage, Stage::Finished)
            && read.failures.is_empty()
            && self.reads.consumed.is_none()
            && self.reads.pending.is_none()
            && !(feed_has_more && self.planner.wants_item());
        is_ready.then_some(ticket)
    }

    /// Reads and prepares a run whose first item is in `block`. Returns whether that succeeded.
    #[inline(always)]
    fn read_immediately(
        &mut self,
        fast: &mut FastPath,
        block: BlockId,
        run: &Run,
        unit: Unit,
    ) -> bool {
        let (span, len, block_size) = (run.span, run.span.len(), self.extents.block_size);
        // After an early return, the counter stays at 0. That disables the cached path until the
        // general path has again seen reads without a wait.
        let reads_without_wait = mem::take(&mut self.reads_without_wait);
        fast.span = Span::default();
        let Ok(extent) = self.extents.find(block) else { return false };
        let bounds = extent.bytes(block_size);
        if span.start < bounds.start
            || span.end > bounds.end
            || !extent.descriptor.is_buffered_file()
        {
            return false;
        }
        // A kept page keeps its whole buffer alive, so a short range must not get a large buffer.
        let suits = |size: usize| {
            len <= size && (unit == Unit::Blocks || size / MAX_BUFFER_TO_RANGE_RATIO <= len)
        };
        if !suits(fast.buffer.bytes().len()) || !fast.buffer.is_unshared() {
            let max_len = self.planner.own_limits().io_combine_limit as usize * block_size;
            self.reads.free_buffers.put(mem::take(&mut fast.buffer));
            let size = self.planner.buffer_len(len, max_len);
            fast.buffer = ReadBuffer::Owned(self.reads.free_buffers.take(size));
        }
        let position = extent.position_of(span.start, block_size);
        self.counters.system_calls += 1;
        let Some(waited) = fast.read(&extent.descriptor, position, len, reads_without_wait) else {
            return false;
        };
        if self.reads.checks_blocks {
            let number =
                if run.items == 1 { block.number } else { (span.start / block_size as u64) as u32 };
            let mut is_valid = true;
            let Some(bytes) = fast.buffer.bytes_mut() else { return false };
            let (storage, first) = (&self.extents.storage, span.file.block(number));
            storage.prepare(first, &mut bytes[..len], &mut |_, _| is_valid = false);
            if !is_valid {
                return false;
            }
        }
        fast.span = span;
        self.reads_without_wait = if waited { 0 } else { reads_without_wait.saturating_add(1) };
        let counters = &mut self.counters;
        counters.reads += 1;
        counters.blocks += u64::from(run.blocks);
        counters.bytes += len as u64;
        counters.hits += u64::from(run.repeats);
        counters.waits += u64::from(waited);
        counters.sample(run.blocks + run.repeats, 1);
        self.planner.observe(Observation::Read { blocks: run.blocks, waited });
        true
    }
}
