//! I/O statistics.

use std::ops::AddAssign;

use readstream::{BlockSource, Counters, Fallback, IoMethod, ReadStream};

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
