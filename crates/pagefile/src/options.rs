//! The settings of a scan, and its I/O statistics.

use std::num::NonZeroUsize;
use std::ops::AddAssign;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::{fmt, thread};

use readstream::{BlockSource, Counters, Fallback, IoMethod, ReadStream, StreamOptions};

use crate::parallel::lock;

/// The settings for scanning whole forks: the number of threads, the memory limit, and the options
/// of the read streams.
#[derive(Clone)]
#[must_use]
pub struct ScanOptions {
    stream: StreamOptions,
    threads: Option<NonZeroUsize>,
    pub(crate) memory_limit: usize,
    progress: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
    meter: Option<Arc<Meter>>,
    pub(crate) segments_in_order: bool,
}

/// The progress and I/O statistics that all threads of one task share.
struct Meter {
    total_bytes: u64,
    done_bytes: AtomicU64,
    io: Mutex<Option<IoReport>>,
}

impl ScanOptions {
    /// Returns the default options.
    pub fn new() -> Self {
        Self {
            stream: StreamOptions::new(),
            threads: None,
            memory_limit: 12 << 20,
            progress: None,
            meter: None,
            segments_in_order: false,
        }
    }

    /// Sets the options of each thread's read stream. The scan overrides their memory limit and
    /// access hints.
    pub fn stream_options(self, stream: StreamOptions) -> Self {
        Self { stream, ..self }
    }

    /// Sets the maximum number of threads.
    ///
    /// The default is the number of available CPUs, and at least 8 for compressed files in S3. A
    /// scan never uses more than 48 threads. It uses fewer if there is little work, or if the
    /// memory limit is too small to give each thread one combined read.
    #[doc(alias = "jobs")]
    pub fn threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Sets the total size of the buffers of all threads, in bytes. The default is 12 MiB.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// Calls `progress` from time to time, from any thread, with the number of bytes read and the
    /// total number of bytes. Each pass over compressed archives starts again at 0, and counts
    /// compressed bytes.
    pub fn progress(self, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(progress)), ..self }
    }

    /// Adds `bytes` to the progress, if the task is [metered](Self::metered).
    pub fn advance(&self, bytes: u64) {
        if let (Some(progress), Some(meter), 1..) = (&self.progress, &self.meter, bytes) {
            let done = meter.done_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
            progress(done.min(meter.total_bytes), meter.total_bytes);
        }
    }

    /// Adds the I/O statistics of a stream that has ended.
    pub(crate) fn add_io(&self, more: IoReport) {
        let Some(meter) = &self.meter else { return };
        match &mut *lock(&meter.io) {
            Some(io) => *io += more,
            none => *none = Some(more),
        }
    }

    /// Takes the I/O statistics of all streams that have ended.
    pub(crate) fn take_io(&self) -> Option<IoReport> {
        lock(&self.meter.as_ref()?.io).take()
    }

    /// Returns the same options for one task of this size. All readers of the task share one
    /// progress counter.
    pub fn metered(&self, total_bytes: u64) -> Self {
        let meter = Meter { total_bytes, done_bytes: AtomicU64::new(0), io: Mutex::new(None) };
        Self { meter: Some(Arc::new(meter)), ..self.clone() }
    }

    /// Reports a progress of 0 for a metered task.
    pub fn announce_start(&self) {
        if let (Some(progress), Some(meter)) = (&self.progress, &self.meter) {
            progress(0, meter.total_bytes);
        }
    }

    /// Sets whether each segment is read by a single thread, so that an observer sees its bytes in
    /// order.
    pub fn segments_in_order(self, segments_in_order: bool) -> Self {
        Self { segments_in_order, ..self }
    }

    /// The stream options that the caller gave.
    pub fn per_stream(&self) -> &StreamOptions {
        &self.stream
    }

    /// The number of threads for work that mostly waits for a network.
    pub(crate) fn threads_for_waiting(&self) -> usize {
        self.threads.map_or_else(|| self.max_threads().max(8), usize::from)
    }

    /// The number of threads that the caller set, or else the number of available CPUs.
    pub fn max_threads(&self) -> usize {
        self.threads.or_else(|| thread::available_parallelism().ok()).map_or(1, usize::from)
    }
}

impl Default for ScanOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ScanOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScanOptions")
            .field("stream", &self.stream)
            .field("threads", &self.threads)
            .field("memory_limit", &self.memory_limit)
            .finish_non_exhaustive()
    }
}

/// The I/O statistics of a scan, summed over all its threads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IoReport {
    /// The I/O method that was used.
    pub method: IoMethod,
    /// The number of threads.
    pub threads: usize,
    /// The sum of the counters of all streams.
    pub counters: Counters,
    /// The features that the system refused, so that the scan used an alternative.
    pub fallbacks: Vec<Fallback>,
}

impl IoReport {
    /// Returns the statistics of one stream.
    pub fn of<S: BlockSource>(stream: &ReadStream<S>) -> Self {
        let (method, counters) = (stream.io_method(), stream.counters());
        Self { method, threads: 1, counters, fallbacks: stream.fallbacks() }
    }
}

/// Adds the statistics of a scan that ran before or after this one.
impl AddAssign for IoReport {
    fn add_assign(&mut self, other: Self) {
        self.threads = self.threads.max(other.threads);
        self.counters += other.counters;
        for fallback in other.fallbacks {
            if !self.fallbacks.contains(&fallback) {
                self.fallbacks.push(fallback);
            }
        }
    }
}
