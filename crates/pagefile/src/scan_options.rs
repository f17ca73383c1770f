//! A scan's settings.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, thread};

use readstream::StreamOptions;

use crate::io_report::IoReport;

/// How to read whole forks: on how many threads, in how much memory, and with what streams.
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

/// What all the threads of one piece of work have read.
struct Meter {
    total_bytes: u64,
    done_bytes: AtomicU64,
    io: Mutex<Option<IoReport>>,
}

impl ScanOptions {
    /// The defaults.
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

    /// The settings of each thread's stream. The scan sets their memory limit and hints itself.
    pub fn stream_options(self, stream: StreamOptions) -> Self {
        Self { stream, ..self }
    }

    /// The most threads. Default: the CPUs available, and at least 8 for compressed files in S3. No
    /// more than 48 are used, nor more than there is work for or the memory limit has a whole
    /// read for.
    #[doc(alias = "jobs")]
    pub fn threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The bytes of buffers that all threads share. Default: 12 MiB.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// Calls `progress` now and then, from any thread, with the bytes read and the bytes in all.
    /// Each pass over compressed archives counts their stored bytes, from 0.
    pub fn progress(self, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(progress)), ..self }
    }

    /// Counts bytes that have been read, if the work is [metered](Self::metered).
    pub(crate) fn advance(&self, bytes: u64) {
        if let (Some(progress), Some(meter), 1..) = (&self.progress, &self.meter, bytes) {
            let done = meter.done_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
            progress(done.min(meter.total_bytes), meter.total_bytes);
        }
    }

    /// Adds the reading of a stream that has ended.
    pub(crate) fn add_io(&self, more: IoReport) {
        let Some(meter) = &self.meter else { return };
        match &mut *meter.io.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(io) => *io += more,
            none => *none = Some(more),
        }
    }

    /// The reading of all the streams that have ended.
    pub(crate) fn take_io(&self) -> Option<IoReport> {
        self.meter.as_ref()?.io.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

#[doc(hidden)]
impl ScanOptions {
    /// The same options for one piece of work of this size. Its readers share one count of progress.
    pub fn metered(&self, total_bytes: u64) -> Self {
        let meter = Meter { total_bytes, done_bytes: AtomicU64::new(0), io: Mutex::new(None) };
        Self { meter: Some(Arc::new(meter)), ..self.clone() }
    }

    /// Reports that metered work starts from 0.
    pub fn announce_start(&self) {
        if let (Some(progress), Some(meter)) = (&self.progress, &self.meter) {
            progress(0, meter.total_bytes);
        }
    }

    /// Whether one thread reads all of a segment, so that an observer sees its bytes in order.
    pub fn segments_in_order(self, segments_in_order: bool) -> Self {
        Self { segments_in_order, ..self }
    }

    /// The settings for one stream, as given.
    pub fn per_stream(&self) -> &StreamOptions {
        &self.stream
    }

    /// The threads for work that mostly waits for a network.
    pub fn threads_for_waiting(&self) -> usize {
        self.threads.map_or_else(|| self.most_threads().max(8), usize::from)
    }

    /// The threads that were asked for, or else the CPUs available.
    pub fn most_threads(&self) -> usize {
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
