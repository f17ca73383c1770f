//! The three fast paths. Each gives the page that [`Engine::step`] would have given, at less cost.
//!
//! | Path | Open when | Skips |
//! |---|---|---|
//! | [`Path::Queued`] | the head's read is finished and sound, and looking ahead would change nothing | the look-ahead |
//! | [`Path::PoolHits`] | nothing is queued, and the policy wants no distance | the queue |
//! | [`Path::Cached`] | the same without a pool, after reads that needed no wait; or a batch has met no miss | the queue and the I/O method |
//!
//! A path that meets anything unusual, such as a miss, an error or a rejected page, leaves its items
//! with the feed and gives `None`. The general path then takes them up, and reads them again.

use std::mem;
use std::task::Waker;
use std::time::Instant;

use super::feed::{Item, Source};
use super::queue::{Place, Queue};
use super::reads::Stage;
use super::{At, Engine, Found};
use crate::block::{Span, Unit};
use crate::buffer::Filled;
use crate::io::{self, Caller, Ticket};
use crate::look_ahead::Observation;
use crate::{BlockId, Caching, Descriptor, IoMethod, StreamOptions};

/// After this many prompt reads in a row, the cached path opens.
const READS_TO_OPEN: u32 = 2;
/// After this many, a thread uses plain `pread`, which is 4% faster than `RWF_NOWAIT` on small
/// reads but does not tell of a miss.
const READS_TO_TRUST: u32 = 64;
/// It still tests for a miss once in this many bytes, so it soon notices that it has left the cache.
const BYTES_BETWEEN_TESTS: usize = 256 << 10;

pub(super) struct FastPath {
    path: Path,
    /// `None` if the settings rule the cached path out.
    miss_test: Option<MissTest>,
    /// The cached path closes when the policy wants more than this.
    max_distance: u32,
    /// The last read of the cached path.
    pub buffer: Filled,
    span: Span,
    /// How many of the feed's named items are still to be delivered from it.
    pages_left: usize,
    untested_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Path {
    Queued,
    PoolHits,
    Cached,
}

/// How to find out whether a read came from the kernel's cache.
#[derive(Clone, Copy, PartialEq, Eq)]
enum MissTest {
    /// By `RWF_NOWAIT`, every time, since a task must not block.
    AlwaysNowait,
    /// By `RWF_NOWAIT`, or by the clock where that is refused.
    Nowait,
    /// By the clock, as the `sync` method does.
    Clock,
}

impl FastPath {
    pub fn new(options: &StreamOptions, caller: Caller) -> Self {
        let sees_each_read = options.trace.is_some()
            || options.rate_limit.is_some()
            || options.simulated_disk.is_some();
        let miss_test = match (caller, options.io_method) {
            _ if sees_each_read || options.caching == Caching::Direct => None,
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

    /// Whether pages have been read that are not in the queue.
    pub fn has_pages(&self) -> bool {
        self.pages_left > 0
    }

    /// Reads `len` bytes on the spot, and says whether that took a wait. `None` unless all were read.
    #[inline(always)]
    fn read(
        &mut self,
        descriptor: &Descriptor,
        position: u64,
        len: usize,
        prompt_reads: u32,
    ) -> Option<bool> {
        let (test, buffer) = (self.miss_test?, &mut self.buffer.bytes_mut()?[..len]);
        self.untested_bytes += len;
        if test != MissTest::AlwaysNowait
            && prompt_reads >= READS_TO_TRUST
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
        // Reading by the clock may block, which takes some evidence that it will not.
        let began = (prompt_reads >= READS_TO_OPEN).then(Instant::now)?;
        descriptor.read_whole(buffer, position).then(|| io::has_waited(began, len))
    }
}

impl<S: Source> Engine<S> {
    /// Opens the path that suits the stream's state. The general path calls this when it has finished.
    #[inline]
    pub(super) fn choose_fast_path(&mut self) {
        let queue = &self.queue;
        self.fast.max_distance = 1;
        let is_shallow =
            queue.is_empty() && queue.planner.window().distance <= 1 && !queue.reads.has_orphans;
        self.fast.path = match queue.pooled {
            Some(_) if is_shallow && self.feed.named(0).is_none() => Path::PoolHits,
            None if is_shallow
                && queue.prompt_reads >= READS_TO_OPEN
                && self.fast.miss_test.is_some() =>
            {
                Path::Cached
            }
            _ => Path::Queued,
        };
    }

    /// A batch starts all its reads at once, but only from the first that is not cached.
    pub(super) fn open_fast_path(&mut self) {
        self.choose_fast_path();
        let batch = self.queue.planner.own_limits().start_distance;
        let can_test = self.fast.miss_test.is_some_and(|test| test != MissTest::Clock);
        if batch > 1 && can_test && self.queue.pooled.is_none() {
            (self.fast.path, self.fast.max_distance) = (Path::Cached, batch);
        }
    }

    /// The general path calls this before it does anything.
    #[inline]
    pub(super) fn leave_fast_path(&mut self) {
        if mem::replace(&mut self.fast.path, Path::Queued) == Path::Cached {
            (self.fast.span, self.fast.pages_left) = (Span::default(), 0);
            self.queue.reads.spares.put(mem::take(&mut self.fast.buffer));
        }
    }

    /// Finds the next page, if a fast path has it. This is inlined into the consumer's loop.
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
        let (item, data) = (self.feed.take_named(), self.feed.delivered());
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

    /// Reads the next items from the kernel's cache, and says whether there is a page now.
    #[inline(never)]
    fn read_cached(&mut self) -> bool {
        let Some(first) = self.feed.peek_at(0, &mut self.queue.extents, Waker::noop()) else {
            return false;
        };
        let window = self.queue.planner.window();
        if window.distance > self.fast.max_distance || first.span.len() == 0 {
            return false;
        }
        if window.share_repeats && !first.fresh && self.fast.span.contains(first.span) {
            self.queue.counters.hits += u64::from(first.blocks);
            self.fast.pages_left = 1;
            return true;
        }
        if let Some(spent) = self.queue.reads.spent {
            if self.queue.reads[spent].plan.span.contains(first.span) {
                return false;
            }
            self.queue.retire_spent();
        }
        let run = self.gather(first);
        let is_read = self.queue.read_on_the_spot(&mut self.fast, first.block(), &run, S::UNIT);
        self.fast.pages_left = if is_read { run.items } else { 0 };
        is_read
    }

    /// Names the items that would join `first` in a pending read.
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

/// Named items that one read can serve.
struct Run {
    span: Span,
    items: usize,
    /// The blocks of those items: the ones that need reading, and the repeats.
    blocks: u32,
    repeats: u32,
}

impl Queue {
    /// The head's read, if that is finished and sound, and looking ahead would change nothing.
    #[inline(always)]
    fn ready_head(&self, feed_has_more: bool) -> Option<Ticket> {
        let Place::Read(ticket) = self.entries.front()?.place else { return None };
        let read = &self.reads[ticket];
        let is_ready = matches!(read.stage, Stage::Finished)
            && read.failures.is_empty()
            && self.reads.spent.is_none()
            && self.reads.pending.is_none()
            && !(feed_has_more && self.planner.wants_item());
        is_ready.then_some(ticket)
    }

    /// Reads and checks a run that begins with the item in `block`, and says whether all went well.
    #[inline(always)]
    fn read_on_the_spot(
        &mut self,
        fast: &mut FastPath,
        block: BlockId,
        run: &Run,
        unit: Unit,
    ) -> bool {
        let (span, len, block_size) = (run.span, run.span.len(), self.extents.block_size);
        // Any early return closes the path until the general one has had prompt reads again.
        let prompt_reads = mem::take(&mut self.prompt_reads);
        fast.span = Span::default();
        let Ok(extent) = self.extents.find(block) else { return false };
        let bounds = extent.bytes(block_size);
        if span.start < bounds.start
            || span.end > bounds.end
            || !extent.descriptor.is_buffered_file()
        {
            return false;
        }
        // A kept page holds its whole buffer, so a short range must not get a long one.
        let suits = |size: usize| len <= size && (unit == Unit::Blocks || size / 16 <= len);
        if !suits(fast.buffer.bytes().len()) || !fast.buffer.is_unshared() {
            let max_len = self.planner.own_limits().io_combine_limit as usize * block_size;
            self.reads.spares.put(mem::take(&mut fast.buffer));
            let size = self.planner.buffer_len(len, max_len);
            fast.buffer = Filled::Owned(self.reads.spares.take(size));
        }
        let position = extent.position_of(span.start, block_size);
        self.counters.system_calls += 1;
        let Some(waited) = fast.read(&extent.descriptor, position, len, prompt_reads) else {
            return false;
        };
        if self.reads.checks_blocks {
            let number =
                if run.items == 1 { block.number } else { (span.start / block_size as u64) as u32 };
            let mut is_sound = true;
            let pages = &fast.buffer.bytes()[..len];
            self.extents
                .storage
                .check(span.file.block(number), pages, &mut |_, _| is_sound = false);
            if !is_sound {
                return false;
            }
        }
        fast.span = span;
        self.prompt_reads = if waited { 0 } else { prompt_reads.saturating_add(1) };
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
