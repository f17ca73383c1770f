//! The settings of a stream.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use crate::budget::{self, Lease};
use crate::io::MAX_BUFFERS_PER_READ;
use crate::look_ahead::{Fixed, LookAhead};
use crate::sim::SimulatedDisk;
use crate::{Caching, CancelToken, Error, IoMethod, MemoryBudget, RateLimit, ReadTrace, Workers};

type TraceFn = dyn Fn(&ReadTrace) + Send + Sync;
type NewPolicy = dyn Fn() -> Box<dyn LookAhead> + Send + Sync;

const DEFAULT_IO_COMBINE_LIMIT: u32 = 16;
pub(crate) const DEFAULT_MAX_GAP: usize = 32 << 10;
const DEFAULT_MEMORY_LIMIT: usize = 8 << 20;
const DEFAULT_OPEN_FILES: u32 = 16;
const MAX_OPEN_FILES: u32 = 4096;

/// The maximum look-ahead distance. It is low enough that sums of block counts cannot overflow.
const MAX_DISTANCE: usize = 1 << 20;
/// This limit keeps a combined read below 2 GiB, the maximum that Linux transfers in one call.
const MAX_BLOCK_SIZE: u64 = 8 << 20;

#[inline]
pub(crate) fn check_block_size(block_size: usize) -> Result<(), Error> {
    Error::check_setting("the block size", block_size as u64, 1, MAX_BLOCK_SIZE)
}

/// Settings for opening streams. One value can open any number of streams. The settings are
/// validated when a stream is opened.
#[derive(Clone)]
#[must_use]
pub struct StreamOptions {
    pub(crate) io_method: IoMethod,
    pub(crate) io_combine_limit: Option<u32>,
    pub(crate) io_concurrency: Option<u32>,
    pub(crate) memory_limit: Option<usize>,
    pub(crate) memory_budget: Option<MemoryBudget>,
    pub(crate) open_files: u32,
    pub(crate) caching: Caching,
    pub(crate) max_gap: Option<usize>,
    /// This is `None` for the default policy, which then needs no allocation.
    pub(crate) look_ahead: Option<Arc<NewPolicy>>,
    pub(crate) tokio_uring: bool,
    pub(crate) full_scan: bool,
    pub(crate) sequential: bool,
    maintenance: bool,
    pub(crate) pool_ring: bool,
    pub(crate) workers: Option<Workers>,
    pub(crate) simulated_disk: Option<SimulatedDisk>,
    pub(crate) rate_limit: Option<RateLimit>,
    pub(crate) cancel: Option<CancelToken>,
    pub(crate) trace: Option<Arc<TraceFn>>,
}

impl StreamOptions {
    /// The maximum value of [`io_combine_limit`](Self::io_combine_limit), which is 128.
    pub const MAX_IO_COMBINE_LIMIT: u32 = MAX_BUFFERS_PER_READ as u32;
    /// The maximum value of [`io_concurrency`](Self::io_concurrency).
    pub const MAX_IO_CONCURRENCY: u32 = 1000;

    /// Returns the default settings.
    pub const fn new() -> Self {
        Self {
            io_method: IoMethod::Auto,
            io_combine_limit: None,
            io_concurrency: None,
            memory_limit: None,
            memory_budget: None,
            open_files: DEFAULT_OPEN_FILES,
            caching: Caching::Buffered,
            max_gap: None,
            look_ahead: None,
            tokio_uring: false,
            full_scan: false,
            sequential: false,
            maintenance: false,
            pool_ring: false,
            workers: None,
            simulated_disk: None,
            rate_limit: None,
            cancel: None,
            trace: None,
        }
    }

    /// Sets how reads are carried out. The default is [`IoMethod::Auto`].
    pub fn io_method(self, io_method: IoMethod) -> Self {
        Self { io_method, ..self }
    }

    /// Sets the maximum number of blocks in one combined read, from 1 to 128.
    ///
    /// The default is 16, or 32 with both the [`sequential`](Self::sequential) and
    /// [`maintenance`](Self::maintenance) hints.
    pub fn io_combine_limit(self, blocks: u32) -> Self {
        Self { io_combine_limit: Some(blocks), ..self }
    }

    /// Sets the maximum number of reads in flight, from 1 to 1,000. This corresponds to
    /// `effective_io_concurrency` in PostgreSQL.
    ///
    /// The default depends on other settings:
    ///
    /// | Hint | Buffered | [`direct`](Self::direct) |
    /// |---|---|---|
    /// | none | 32 | 64 |
    /// | [`maintenance`](Self::maintenance) | 64 | 64 |
    /// | [`sequential`](Self::sequential), with or without `maintenance` | 4 | 16 |
    ///
    /// A stream on a pool can exceed the limit by one read, when it needs a block that another
    /// stream has claimed and then not read.
    #[doc(alias = "effective_io_concurrency")]
    pub fn io_concurrency(self, reads: u32) -> Self {
        Self { io_concurrency: Some(reads), ..self }
    }

    /// Sets the maximum number of bytes that a stream holds in buffers or pinned frames. The
    /// minimum is one block, and the default is 8 MiB.
    ///
    /// This limits both the look-ahead distance and the size of a read. Buffers are allocated only
    /// when they are needed.
    ///
    /// The pages that the consumer keeps do not count towards the limit.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// Limits the buffers of all streams together that get the same `budget`. Each stream's
    /// [`memory_limit`](Self::memory_limit) still applies. The frames of a pool do not count.
    ///
    /// By default, the streams of a process that have neither setting, and no rate limit, share a
    /// budget of 256 MiB. The reads of backends never wait for that one.
    pub fn memory_budget(self, budget: &MemoryBudget) -> Self {
        Self { memory_budget: Some(budget.clone()), ..self }
    }

    /// Sets the longest gap between two blocks or ranges that a combined read may include, in
    /// bytes. 0 means that gaps are never read. The default is 32 KiB, or what an
    /// [`AsyncBackend`](crate::AsyncBackend) states.
    ///
    /// The default policy reads across gaps only if the consumer has recently had to wait, so it
    /// does not do so on cached data. The bytes in a gap are neither checked nor delivered. A
    /// stream on a pool never reads across gaps.
    pub fn max_gap(self, bytes: usize) -> Self {
        Self { max_gap: Some(bytes), ..self }
    }

    /// Sets how many files a stream keeps open for later reads, from 1 to 4,096. The default is 16.
    /// A file with a read in flight stays open in addition to these.
    pub fn open_files(self, open_files: u32) -> Self {
        Self { open_files, ..self }
    }

    /// Sets whether to read with `O_DIRECT`, which bypasses the kernel's page cache. The default is
    /// `false`. If the file system refuses `O_DIRECT`, the stream uses buffered reads and reports a
    /// [`Fallback`](crate::Fallback).
    pub fn direct(self, direct: bool) -> Self {
        let caching = if direct { Caching::Direct } else { Caching::Buffered };
        Self { caching, ..self }
    }

    /// Sets the policy that chooses the look-ahead distance. Each stream gets its own clone. The
    /// default is [`Adaptive`](crate::look_ahead::Adaptive).
    pub fn look_ahead(self, policy: impl LookAhead + Clone + Sync) -> Self {
        Self { look_ahead: Some(Arc::new(move || Box::new(policy.clone()))), ..self }
    }

    /// Turns look-ahead off, so that each block is read only when the consumer asks for it.
    ///
    /// If the I/O method is [`IoMethod::Auto`] at this point, it becomes [`IoMethod::Sync`],
    /// because io_uring and threads cannot speed up a read that is needed immediately.
    pub fn without_look_ahead(mut self) -> Self {
        if self.io_method == IoMethod::Auto {
            self.io_method = IoMethod::Sync;
        }
        self.look_ahead(Fixed(1))
    }

    /// Hints that the consumer will take every page, so reads start at their maximum size. This
    /// corresponds to `READ_STREAM_FULL` in PostgreSQL.
    pub fn full_scan(self, full_scan: bool) -> Self {
        Self { full_scan, ..self }
    }

    /// Hints that the blocks are ascending and close enough together for the kernel's own
    /// read-ahead. This corresponds to `READ_STREAM_SEQUENTIAL` in PostgreSQL.
    ///
    /// Buffered reads then rely on the kernel: the stream calls `POSIX_FADV_SEQUENTIAL`, keeps
    /// fewer reads in flight by default, and does not call `POSIX_FADV_WILLNEED` for individual
    /// reads.
    pub fn sequential(self, sequential: bool) -> Self {
        Self { sequential, ..self }
    }

    /// Hints that this is bulk work, such as a vacuum, whose throughput matters more than the
    /// latency of other readers. This corresponds to `READ_STREAM_MAINTENANCE` in PostgreSQL.
    ///
    /// With [`sequential`](Self::sequential), it doubles the default
    /// [`io_combine_limit`](Self::io_combine_limit). Otherwise it raises the default
    /// [`io_concurrency`](Self::io_concurrency) to 64.
    pub fn maintenance(self, maintenance: bool) -> Self {
        Self { maintenance, ..self }
    }

    /// Makes a stream on a pool reuse a small ring of frames, at most an eighth of the pool, so
    /// that a bulk scan does not evict everything else. This corresponds to the buffer access
    /// strategy `BAS_BULKREAD` in PostgreSQL.
    pub fn pool_ring(self, pool_ring: bool) -> Self {
        Self { pool_ring, ..self }
    }

    /// Sets the threads for [`IoMethod::Worker`] and for backends. By default, all streams of the
    /// process share their threads.
    pub fn workers(self, workers: &Workers) -> Self {
        Self { workers: Some(workers.clone()), ..self }
    }

    /// Makes async streams and async gets read through the ring of the tokio-uring runtime that
    /// polls them, so that they need no thread. This requires the feature `tokio-uring`. Cached data
    /// is still copied directly, and [`IoMethod::Worker`] still uses threads.
    ///
    /// On any other runtime, the ring counts as not available. On a single-threaded Tokio runtime,
    /// finding that out makes tokio-uring panic once, which is caught but prints a message. With
    /// `panic = "abort"`, it ends the program.
    #[cfg(with_tokio_uring)]
    pub fn tokio_uring(self, tokio_uring: bool) -> Self {
        Self { tokio_uring, ..self }
    }

    /// Makes all reads go through a simulated disk instead of the I/O method. Async streams do not
    /// support this, and async backends bypass it.
    pub fn simulated_disk(self, disk: &SimulatedDisk) -> Self {
        Self { simulated_disk: Some(disk.clone()), ..self }
    }

    /// Limits the bytes read per second. All streams that get the same `limit` share it.
    #[doc(alias = "max_rate")]
    pub fn rate_limit(self, limit: &RateLimit) -> Self {
        Self { rate_limit: Some(limit.clone()), ..self }
    }

    /// Makes the streams stop when `token` is cancelled.
    pub fn cancel_token(self, token: &CancelToken) -> Self {
        Self { cancel: Some(token.clone()), ..self }
    }

    /// Sets a function that is called for each read, when the consumer reaches that read.
    pub fn trace(self, trace: impl Fn(&ReadTrace) + Send + Sync + 'static) -> Self {
        Self { trace: Some(Arc::new(trace)), ..self }
    }

    /// Returns the size in bytes of a read at the combine limit. Callers use this to divide memory
    /// among streams.
    pub fn largest_read_bytes(&self, block_size: usize) -> usize {
        block_size.saturating_mul(self.combine_limit() as usize)
    }

    #[inline]
    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_limit.unwrap_or(DEFAULT_MEMORY_LIMIT)
    }

    /// Returns whether the settings allow reading cached data without the engine's queue.
    #[inline]
    pub(crate) fn allows_cached_path(&self) -> bool {
        let observes_each_read =
            self.trace.is_some() || self.rate_limit.is_some() || self.simulated_disk.is_some();
        !observes_each_read && self.caching == Caching::Buffered
    }

    /// A stream with a rate limit would sleep during its turn, and so delay the others.
    #[inline]
    pub(crate) fn uses_default_budget(&self) -> bool {
        self.memory_budget.is_none() && self.memory_limit.is_none() && self.rate_limit.is_none()
    }

    #[inline]
    pub(crate) fn lease(&self) -> Lease {
        let by_default = || self.uses_default_budget().then(|| Cow::Borrowed(&*budget::DEFAULT));
        Lease::new(self.memory_budget.clone().map(Cow::Owned).or_else(by_default))
    }

    /// Returns the memory limit in blocks.
    #[inline]
    pub(crate) fn memory_blocks(&self, block_size: usize) -> usize {
        (self.memory_bytes() / block_size).min(MAX_DISTANCE)
    }

    #[inline]
    pub(crate) fn combine_limit(&self) -> u32 {
        let doubled = self.sequential && self.maintenance;
        self.io_combine_limit.unwrap_or(DEFAULT_IO_COMBINE_LIMIT << u32::from(doubled))
    }

    #[inline]
    pub(crate) fn concurrency(&self) -> u32 {
        self.io_concurrency.unwrap_or(match (self.sequential, self.caching) {
            // The kernel's read-ahead already keeps the disk busy. Reading far ahead of it made a
            // cold scan 15 to 40% slower.
            (true, Caching::Buffered) => 4,
            // Fewer reads saturate a disk when they are large. With 32, a scan was 10% slower.
            (true, Caching::Direct) => 16,
            (false, Caching::Buffered) => 32 << u32::from(self.maintenance),
            // On scattered blocks, 64 was up to 10% faster than 32, and more than 64 was no faster.
            (false, Caching::Direct) => 64,
        })
    }

    #[inline]
    pub(crate) fn validate(&self, block_size: usize) -> Result<(), Error> {
        check_block_size(block_size)?;
        for (name, value, max) in [
            ("io_combine_limit", self.combine_limit(), Self::MAX_IO_COMBINE_LIMIT),
            ("io_concurrency", self.concurrency(), Self::MAX_IO_CONCURRENCY),
            ("open_files", self.open_files, MAX_OPEN_FILES),
        ] {
            Error::check_setting(name, value.into(), 1, max.into())?;
        }
        Error::check_setting(
            "memory_limit",
            self.memory_bytes() as u64,
            block_size as u64,
            u64::MAX,
        )
    }
}

impl Default for StreamOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for StreamOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamOptions")
            .field("io_method", &self.io_method)
            .field("io_combine_limit", &self.combine_limit())
            .field("io_concurrency", &self.concurrency())
            .field("memory_limit", &self.memory_bytes())
            .field("caching", &self.caching)
            .finish_non_exhaustive()
    }
}
