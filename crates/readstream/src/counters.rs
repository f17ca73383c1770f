//! What a stream reports about its own work: counters, traces and fallbacks.

use std::fmt;
use std::ops::{AddAssign, Range};
use std::time::Duration;

use crate::{BlockNumber, FileId, IoMethod};

/// Statistics about the reads of a stream. Use `+=` to add up the counters of several streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The number of finished reads. A combined read counts once.
    pub reads: u64,
    /// The number of requested blocks in those reads. Gaps that were read across do not count. A
    /// byte range counts as its length in blocks, rounded up.
    pub blocks: u64,
    /// The number of bytes read, including gaps and the padding for `O_DIRECT`.
    pub bytes: u64,
    /// The number of blocks that needed no read of their own, because they were in the pool or
    /// repeated a recent block.
    pub hits: u64,
    /// The number of calls to `pread`, `preadv`, `preadv2`, `posix_fadvise` and `io_uring_enter`.
    /// Calls by a tokio-uring runtime or by the thread of a shared ring are not included.
    pub system_calls: u64,
    /// The number of reads that the consumer had to wait for.
    pub waits: u64,
    /// The maximum number of blocks that were queued when a read started.
    pub greatest_distance: u32,
    /// The maximum number of reads in flight. A read counts from its start until the consumer
    /// reaches it.
    pub greatest_in_flight: u32,
    distance_sum: u64,
    distance_samples: u64,
}

impl Counters {
    /// Returns the mean number of blocks that were queued when a read started, or 0 if no read has
    /// started.
    pub fn mean_distance(&self) -> f64 {
        self.distance_sum as f64 / self.distance_samples.max(1) as f64
    }

    #[inline]
    pub(crate) fn sample(&mut self, distance: u32, reads_in_flight: u32) {
        self.distance_sum += u64::from(distance);
        self.distance_samples += 1;
        self.greatest_distance = self.greatest_distance.max(distance);
        self.greatest_in_flight = self.greatest_in_flight.max(reads_in_flight);
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.reads += other.reads;
        self.blocks += other.blocks;
        self.bytes += other.bytes;
        self.hits += other.hits;
        self.system_calls += other.system_calls;
        self.waits += other.waits;
        self.greatest_distance = self.greatest_distance.max(other.greatest_distance);
        self.greatest_in_flight = self.greatest_in_flight.max(other.greatest_in_flight);
        self.distance_sum += other.distance_sum;
        self.distance_samples += other.distance_samples;
    }
}

/// Describes one read to the callback of [`StreamOptions::trace`](crate::StreamOptions::trace).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadTrace {
    /// The file that was read.
    pub file: FileId,
    /// The blocks that were read, including any gaps.
    pub blocks: Range<BlockNumber>,
    /// When the read started, measured from the opening of the stream. On a simulated disk, this is
    /// the time on the disk's clock.
    pub started: Duration,
    /// The time from the start of the read until the stream noticed that it had finished.
    pub elapsed: Duration,
    /// Whether the consumer had to wait for the read.
    pub waited: bool,
    /// The number of blocks that were queued when the read started.
    pub distance: u32,
}

/// Reports that a feature was not available, and what the stream uses instead. It displays as a
/// message that you can show to users.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// The preferred I/O method is not available, has stopped working, or is not safe for a file.
    #[non_exhaustive]
    Method {
        /// The method that could not be used.
        refused: IoMethod,
        /// The method that is used instead.
        used: IoMethod,
        /// The reason why the preferred method could not be used.
        reason: String,
    },
    /// `O_DIRECT` was refused for at least one file, which is read through the page cache instead.
    #[non_exhaustive]
    Direct {
        /// The error from the operating system.
        reason: String,
    },
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Method { refused, used, reason } => {
                write!(
                    f,
                    "fell back to I/O method {used} because {refused} is not available: {reason}"
                )
            }
            Self::Direct { reason } => {
                write!(f, "fell back to buffered reads because O_DIRECT was refused: {reason}")
            }
        }
    }
}

/// Implements `Debug` and the methods that report a stream's work. The last argument is the path
/// from the stream to its engine.
macro_rules! impl_reports {
    ($name:ident $(<$source:ident: $bound:path>)?, $($engine:tt).+) => {
        impl<$($source: $bound)?> $name<$($source)?> {
            /// Returns statistics about the reads so far.
            pub fn counters(&self) -> $crate::Counters {
                self.$($engine).+.counters()
            }

            /// Returns the I/O method in use. With [`IoMethod::Auto`](crate::IoMethod::Auto) it can
            /// change while the stream runs. On a simulated disk the result is unspecified.
            pub fn io_method(&self) -> $crate::IoMethod {
                self.$($engine).+.io_method()
            }

            /// Returns the features that turned out to be unavailable, and what is used instead.
            pub fn fallbacks(&self) -> Vec<$crate::Fallback> {
                self.$($engine).+.fallbacks()
            }
        }

        impl<$($source: $bound)?> std::fmt::Debug for $name<$($source)?> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut stream = f.debug_struct(stringify!($name));
                stream.field("io_method", &self.io_method()).finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use impl_reports;
