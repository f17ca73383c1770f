//! A scan's settings.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::{fmt, thread};

use readstream::StreamOptions;

/// How to read whole forks: on how many threads, in how much memory, and with what streams.
#[derive(Clone)]
#[must_use]
pub struct ScanOptions {
    pub(super) stream: StreamOptions,
    pub(super) threads: Option<NonZeroUsize>,
    pub(super) memory_limit: usize,
    pub(super) progress: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
}

impl ScanOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self { stream: StreamOptions::new(), threads: None, memory_limit: 12 << 20, progress: None }
    }

    /// The settings of each thread's stream. The scan sets their memory limit and hints itself.
    pub fn stream_options(self, stream: StreamOptions) -> Self {
        Self { stream, ..self }
    }

    /// The most threads. Default: the CPUs available. No more than 48 are used, nor more than
    /// there is work for or the memory limit has a whole read for.
    #[doc(alias = "jobs")]
    pub fn threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The bytes of buffers that all threads share. Default: 12 MiB.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// Calls `progress` now and then, from any thread, with the bytes read and the bytes in all.
    /// Each pass over a compressed archive counts that file's bytes, from 0.
    pub fn progress(self, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(progress)), ..self }
    }

    pub(crate) fn report_progress(&self, done: u64, total: u64) {
        if let Some(progress) = &self.progress {
            progress(done, total);
        }
    }
}

#[doc(hidden)]
impl ScanOptions {
    /// The settings for one stream, as given.
    pub fn per_stream(&self) -> &StreamOptions {
        &self.stream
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
