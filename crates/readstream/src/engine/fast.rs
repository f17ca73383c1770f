//! The state of the three fast paths, and their work on the queue. Each path returns the same page
//! as [`Engine::step`](super::Engine::step) would, with less work.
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

use std::io::IoSliceMut;
use std::mem;
use std::time::Instant;

use super::planner::Planner;
use super::queue::{Place, Queue};
use super::reads::Stage;
use crate::block::{Span, Ticket, Unit};
use crate::buffer::{Buffer, ReadBuffer};
use crate::descriptor::CACHED_STREAK;
use crate::io::has_waited;
use crate::look_ahead::Observation;
use crate::wait::Caller;
use crate::{BlockId, Descriptor, IoMethod, StreamOptions, yielding};

/// The cached path is used after this many consecutive reads without a wait.
pub(super) const MIN_READS_FOR_CACHED_PATH: u32 = 2;
/// While a file seems to be cached, a blocking stream uses a plain `pread`, which is 7% faster than
/// `RWF_NOWAIT` for small reads. It still tests for a miss once in this many bytes, so that it soon
/// notices when the data is no longer cached.
const BYTES_BETWEEN_TESTS: usize = 256 << 10;
/// A buffer is reused for a byte range only if it is at most this many times as long as the range.
const MAX_BUFFER_TO_RANGE_RATIO: usize = 16;

pub(super) struct FastPath {
    pub path: Path,
    /// This is `None` if the settings do not allow the cached path.
    pub miss_test: Option<MissTest>,
    /// The stream leaves the cached path when the policy wants a longer distance than this.
    pub max_distance: u32,
    /// The buffer of the last read on the cached path. It holds the bytes of `span`.
    pub buffer: ReadBuffer,
    pub span: Span,
    /// The number of unqueued items that are still to be delivered from `buffer`.
    pub pages_left: usize,
    untested_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Path {
    Queued,
    PoolHits,
    Cached,
}

/// How to detect that a read was not served from the kernel's page cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MissTest {
    /// Use `RWF_NOWAIT` for every read, because an async task must not block.
    AlwaysNowait,
    /// Use `RWF_NOWAIT`, or time the read if the file system does not support that.
    Nowait,
    /// Time the read, as the `sync` method does.
    Clock,
}

impl FastPath {
    /// A batch begins on the cached path, and starts all its remaining reads together at the first
    /// cache miss.
    #[inline(always)]
    pub fn new(
        options: &StreamOptions,
        caller: Caller,
        planner: &Planner,
        is_pooled: bool,
        is_batch: bool,
    ) -> Self {
        let miss_test = match (caller, options.io_method) {
            _ if !options.allows_cached_path() => None,
            (Caller::Task, _) => Some(MissTest::AlwaysNowait),
            (Caller::Thread, IoMethod::Auto | IoMethod::Worker) => Some(MissTest::Nowait),
            (Caller::Thread, IoMethod::Sync) => Some(MissTest::Clock),
            (Caller::Thread, IoMethod::IoUring) => None,
        };
        let can_test = miss_test.is_some_and(|test| test != MissTest::Clock);
        let (path, max_distance) = match is_pooled {
            true if planner.window().distance <= 1 => (Path::PoolHits, 1),
            false if is_batch && can_test => (Path::Cached, planner.own_limits().start_distance),
            _ => (Path::Queued, 1),
        };
        let (buffer, span) = Default::default();
        // Short streams would otherwise all test at the same position, or never.
        let untested_bytes =
            if caller == Caller::Task { 0 } else { fastrand::usize(..BYTES_BETWEEN_TESTS) };
        Self { path, miss_test, max_distance, buffer, span, pages_left: 0, untested_bytes }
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
            && (descriptor.seems_cached() || reads_without_wait >= CACHED_STREAK as u32)
            && self.untested_bytes < BYTES_BETWEEN_TESTS
        {
            return descriptor.read_whole(buffer, position).then_some(false);
        }
        self.untested_bytes = 0;
        if test == MissTest::AlwaysNowait || test == MissTest::Nowait && descriptor.may_try_nowait()
        {
            let read = descriptor.read_cached(&mut [IoSliceMut::new(buffer)], position);
            return (read == Some(len)).then_some(false);
        }
        // A timed read may block, so try it only if the last reads did not.
        let began = (reads_without_wait >= MIN_READS_FOR_CACHED_PATH).then(Instant::now)?;
        descriptor.read_whole(buffer, position).then(|| has_waited(began, len))
    }
}

/// Consecutive unqueued items that one read can serve.
pub(super) struct ItemRun {
    pub span: Span,
    pub items: usize,
    /// The number of blocks that have to be read. Repeated blocks are counted in `repeats` instead.
    pub blocks: u32,
    pub repeats: u32,
}

impl Queue {
    /// Returns the read at the head of the queue, if it has finished without failures and looking
    /// ahead would change nothing.
    #[inline(always)]
    pub fn ready_head(&self, feed_has_more: bool) -> Option<Ticket> {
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
    pub fn read_immediately(
        &mut self,
        fast: &mut FastPath,
        block: BlockId,
        run: &ItemRun,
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
            || fast.miss_test == Some(MissTest::AlwaysNowait)
                && (extent.descriptor.seems_cold() || !yielding::may_copy(len))
        {
            return false;
        }
        // A kept page keeps its whole buffer alive, so a short range must not get a large buffer.
        let suits = |size: usize| {
            len <= size && (unit == Unit::Blocks || size / MAX_BUFFER_TO_RANGE_RATIO <= len)
        };
        if !suits(fast.buffer.bytes().len()) || !fast.buffer.is_unshared() {
            let max_len = self.planner.own_limits().io_combine_limit as usize * block_size;
            // If the consumer keeps nothing, fewer sizes are better: they stay in the CPU's cache.
            let is_reused =
                unit == Unit::Bytes && reads_without_wait > 0 && fast.buffer.is_unshared();
            let size = if is_reused { len.next_power_of_two() } else { len };
            let size = self.planner.buffer_len(size, max_len);
            fast.buffer = ReadBuffer::default();
            if !self.planner.lease.grow_to(size) {
                return false;
            }
            fast.buffer = ReadBuffer::Owned(Buffer::new(size, false));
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
