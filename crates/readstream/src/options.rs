//! A stream's settings, and the ways to open one.

use std::fmt;
use std::sync::Arc;

use crate::engine::{Blocks, Engine};
use crate::io::Caller;
use crate::look_ahead::{Adaptive, Fixed, LookAhead};
use crate::sim::SimulatedDisk;
use crate::{
    AsyncReadStream, BlockSource, Caching, CancelToken, Error, IoMethod, Origin, RateLimit,
    ReadStream, ReadTrace, Workers,
};

pub(crate) type TraceFn = dyn Fn(&ReadTrace) + Send + Sync;

const DEFAULT_IO_COMBINE_LIMIT: u32 = 16;
const DEFAULT_MAX_GAP: usize = 32 << 10;
/// Keeps the largest read under the 2 GiB that Linux transfers in one call.
const MAX_BLOCK_SIZE: u64 = 8 << 20;

pub(crate) fn check_block_size(block_size: usize) -> Result<(), Error> {
    Error::check_setting("the block size", block_size as u64, 1, MAX_BLOCK_SIZE)
}

/// Settings from which any number of streams can be opened. They are checked on opening.
#[derive(Clone)]
#[must_use]
pub struct StreamOptions {
    pub(crate) io_method: IoMethod,
    pub(crate) io_combine_limit: Option<u32>,
    pub(crate) io_concurrency: Option<u32>,
    pub(crate) memory_limit: usize,
    pub(crate) open_files: u32,
    pub(crate) caching: Caching,
    pub(crate) max_gap: usize,
    pub(crate) look_ahead: Arc<dyn Fn() -> Box<dyn LookAhead> + Send + Sync>,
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
    /// The greatest [`io_combine_limit`](Self::io_combine_limit).
    pub const MAX_IO_COMBINE_LIMIT: u32 = 128;
    /// The greatest [`io_concurrency`](Self::io_concurrency).
    pub const MAX_IO_CONCURRENCY: u32 = 1000;

    /// The defaults.
    pub fn new() -> Self {
        Self {
            io_method: IoMethod::Auto,
            io_combine_limit: None,
            io_concurrency: None,
            memory_limit: 8 << 20,
            open_files: 16,
            caching: Caching::Buffered,
            max_gap: DEFAULT_MAX_GAP,
            look_ahead: Arc::new(|| Box::new(Adaptive::default())),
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

    /// How reads are carried out. Default: [`IoMethod::Auto`].
    pub fn io_method(self, io_method: IoMethod) -> Self {
        Self { io_method, ..self }
    }

    /// The most blocks in one read: 1 to 128. Default: 16, but see [`maintenance`](Self::maintenance).
    pub fn io_combine_limit(self, blocks: u32) -> Self {
        Self { io_combine_limit: Some(blocks), ..self }
    }

    /// The most reads in flight: 1 to 1,000. Default: 32, or 64 for [`direct`](Self::direct) reads and for
    /// [`maintenance`](Self::maintenance); for [`sequential`](Self::sequential) reads 4, or 16 if
    /// they are direct.
    ///
    /// With a pool there can be one more, for a block that another stream has left unread.
    #[doc(alias = "effective_io_concurrency")]
    pub fn io_concurrency(self, reads: u32) -> Self {
        Self { io_concurrency: Some(reads), ..self }
    }

    /// The most bytes of buffers, or of pinned frames, that a stream holds; at least one block.
    /// It bounds the distance and the size of a read. Buffers are allocated as they are needed, and
    /// kept pages do not count, nor up to as much again that dropped ones have handed back for reuse.
    /// Default: 8 MiB.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// The longest gap between two blocks or ranges that one read may cover, in bytes; 0 for none.
    /// Default: 32 KiB.
    ///
    /// The default policy reads across gaps only while the consumer has recently had to wait, and so
    /// never on cached data. What lies in a gap is neither checked nor delivered. A stream on a pool
    /// reads no gaps.
    pub fn max_gap(self, bytes: usize) -> Self {
        Self { max_gap: bytes, ..self }
    }

    /// How many files a stream keeps open for later, beside those with a read in flight: 1 to
    /// 4,096. Default: 16.
    pub fn open_files(self, open_files: u32) -> Self {
        Self { open_files, ..self }
    }

    /// Reads with `O_DIRECT`, past the kernel's cache. Where that is refused, reads are buffered and
    /// the stream has a [`Fallback`](crate::Fallback).
    ///
    /// The buffers then lie in huge pages of 2 MiB, which all streams share.
    /// A huge page is freed only with the last of its buffers, so a stream whose reads
    /// change in size can hold its [memory limit](Self::memory_limit) twice, and the rest of one page.
    pub fn direct(self, direct: bool) -> Self {
        let caching = if direct { Caching::Direct } else { Caching::Buffered };
        Self { caching, ..self }
    }

    /// The policy of which each stream gets a clone. Default: [`Adaptive`].
    pub fn look_ahead(self, policy: impl LookAhead + Clone + Sync) -> Self {
        Self { look_ahead: Arc::new(move || Box::new(policy.clone())), ..self }
    }

    /// Reads each block only when the consumer comes for it. If the method so far is
    /// [`IoMethod::Auto`], it becomes `sync`, as a read that is needed at once gains nothing from a ring or a thread.
    pub fn without_look_ahead(mut self) -> Self {
        if self.io_method == IoMethod::Auto {
            self.io_method = IoMethod::Sync;
        }
        self.look_ahead(Fixed(1))
    }

    /// Hint: the consumer will take every page, so reads start at full size.
    pub fn full_scan(self, full_scan: bool) -> Self {
        Self { full_scan, ..self }
    }

    /// Hint: blocks ascend closely enough for the kernel's own read-ahead. Buffered reads then rely on
    /// that: it is told to go further, fewer reads are in flight, and `sync` advises no single blocks.
    pub fn sequential(self, sequential: bool) -> Self {
        Self { sequential, ..self }
    }

    /// Hint: this is bulk work, such as a vacuum, whose throughput matters more than the latency of
    /// others. It doubles the default [`io_combine_limit`](Self::io_combine_limit) if the reads are
    /// [`sequential`](Self::sequential), and raises the default [`io_concurrency`](Self::io_concurrency) to 64 if not.
    pub fn maintenance(self, maintenance: bool) -> Self {
        Self { maintenance, ..self }
    }

    /// With a pool: uses a few frames over and over, at most an eighth of them, so that a bulk scan
    /// does not flush the rest.
    pub fn pool_ring(self, pool_ring: bool) -> Self {
        Self { pool_ring, ..self }
    }

    /// The threads for [`IoMethod::Worker`] and for backends, in place of the process's common ones.
    pub fn workers(self, workers: &Workers) -> Self {
        Self { workers: Some(workers.clone()), ..self }
    }

    /// Reads through a simulated disk, in place of any I/O method. For blocking streams only.
    pub fn simulated_disk(self, disk: &SimulatedDisk) -> Self {
        Self { simulated_disk: Some(disk.clone()), ..self }
    }

    /// Shares a limit on bytes read a second.
    #[doc(alias = "max_rate")]
    pub fn rate_limit(self, limit: &RateLimit) -> Self {
        Self { rate_limit: Some(limit.clone()), ..self }
    }

    /// Lets `token` stop the streams.
    pub fn cancel_token(self, token: &CancelToken) -> Self {
        Self { cancel: Some(token.clone()), ..self }
    }

    /// Calls `trace` for each read, when the consumer reaches it.
    pub fn trace(self, trace: impl Fn(&ReadTrace) + Send + Sync + 'static) -> Self {
        Self { trace: Some(Arc::new(trace)), ..self }
    }

    /// The bytes of one read at the combine limit, for dividing memory among streams.
    #[doc(hidden)]
    pub fn largest_read_bytes(&self, block_size: usize) -> usize {
        block_size.saturating_mul(self.combine_limit() as usize)
    }

    /// Opens a blocking stream. Nothing is read until it is asked for a page.
    ///
    /// # Errors
    /// [`Error::Setting`], or [`Error::Method`] if a method other than `Auto` cannot start.
    #[doc(alias = "read_stream_begin_relation")]
    pub fn open<S: BlockSource>(
        &self,
        origin: impl Into<Origin>,
        source: S,
    ) -> Result<ReadStream<S>, Error> {
        Engine::new(self, origin.into(), Blocks(source), Caller::Thread).map(ReadStream)
    }

    /// Opens a stream for any async runtime. It is `Send` if its source and data are.
    ///
    /// What is not in the kernel's cache is read through an io_uring that a background thread drives.
    /// [`IoMethod::Auto`] uses [`Workers`] instead if io_uring is refused, or if
    /// [`workers`](Self::workers) were given.
    ///
    /// # Errors
    /// [`Error::Setting`], or [`Error::Method`] if a method other than `Auto` cannot start, or if
    /// `Sync` or a simulated disk was chosen.
    pub fn open_async<S: BlockSource>(
        &self,
        origin: impl Into<Origin>,
        source: S,
    ) -> Result<AsyncReadStream<S>, Error> {
        Engine::new(self, origin.into(), Blocks(source), Caller::Task).map(AsyncReadStream::new)
    }

    /// Opens a stream for a tokio-uring runtime. Needs the feature `tokio-uring`.
    ///
    /// It is [`open_async`](Self::open_async) by another name, and does not use the runtime's own ring:
    /// that submits reads only when its thread has nothing else to do, so a busy task could hold the
    /// stream up for ever.
    ///
    /// # Errors
    /// As for [`open_async`](Self::open_async).
    #[cfg(with_tokio_uring)]
    pub fn open_tokio_uring<S: BlockSource>(
        &self,
        origin: impl Into<Origin>,
        source: S,
    ) -> Result<AsyncReadStream<S>, Error> {
        self.open_async(origin, source)
    }

    /// The memory limit in blocks, kept low enough for sums of blocks not to overflow.
    pub(crate) fn memory_blocks(&self, block_size: usize) -> usize {
        (self.memory_limit / block_size).min(1 << 20)
    }

    pub(crate) fn combine_limit(&self) -> u32 {
        let doubled = self.sequential && self.maintenance;
        self.io_combine_limit.unwrap_or(DEFAULT_IO_COMBINE_LIMIT << u32::from(doubled))
    }

    pub(crate) fn concurrency(&self) -> u32 {
        self.io_concurrency.unwrap_or(match (self.sequential, self.caching) {
            // The kernel's read-ahead gives such a scan its depth. Reads that run far ahead of it made
            // a cold scan 15 to 40% slower.
            (true, Caching::Buffered) => 4,
            // Large reads fill a disk sooner, and 32 were a tenth slower.
            (true, Caching::Direct) => 16,
            (false, Caching::Buffered) => 32 << u32::from(self.maintenance),
            // On scattered blocks 64 were up to a tenth faster than 32, and more gained nothing.
            (false, Caching::Direct) => 64,
        })
    }

    pub(crate) fn validate(&self, block_size: usize) -> Result<(), Error> {
        check_block_size(block_size)?;
        for (name, value, max) in [
            ("io_combine_limit", self.combine_limit(), Self::MAX_IO_COMBINE_LIMIT),
            ("io_concurrency", self.concurrency(), Self::MAX_IO_CONCURRENCY),
            ("open_files", self.open_files, 4096),
        ] {
            Error::check_setting(name, value.into(), 1, max.into())?;
        }
        Error::check_setting("memory_limit", self.memory_limit as u64, block_size as u64, u64::MAX)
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
            .field("memory_limit", &self.memory_limit)
            .field("caching", &self.caching)
            .finish_non_exhaustive()
    }
}
