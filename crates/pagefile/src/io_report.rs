//! The reading that was done.

use std::ops::AddAssign;

use readstream::{BlockSource, Counters, Fallback, IoMethod, ReadStream};

/// The reading that a scan took, over all its threads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IoReport {
    /// The method used.
    pub method: IoMethod,
    /// The number of threads.
    pub threads: usize,
    /// The sum of their streams' counters.
    pub counters: Counters,
    /// What was refused, and done another way.
    pub fallbacks: Vec<Fallback>,
}

impl IoReport {
    /// The reading that one stream has done.
    pub fn of<S: BlockSource>(stream: &ReadStream<S>) -> Self {
        let (method, counters) = (stream.io_method(), stream.counters());
        Self { method, threads: 1, counters, fallbacks: stream.fallbacks() }
    }
}

/// Adds reading that was done before or after this.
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
