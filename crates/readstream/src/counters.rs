//! What a stream tells about its own work.

use std::fmt;
use std::ops::{AddAssign, Range};
use std::time::Duration;

use crate::{BlockNumber, FileId, IoMethod};

/// The work of one stream. Add them up with `+=`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Finished reads, each of one or more neighbouring blocks.
    pub reads: u64,
    /// The blocks that those reads were made for, which leaves out gaps that were read across. A byte
    /// range counts as its length in blocks, rounded up.
    pub blocks: u64,
    /// The bytes that they brought, gaps and padding included.
    pub bytes: u64,
    /// Blocks that needed no read of their own: pool hits and repeats.
    pub hits: u64,
    /// Calls of `pread`, `preadv`, `preadv2`, `posix_fadvise` and `io_uring_enter`, except those of
    /// the ring that async streams share.
    pub system_calls: u64,
    /// Reads that the consumer had to wait for.
    pub waits: u64,
    /// The most blocks queued when a read started.
    pub greatest_distance: u32,
    /// The most reads started and not yet reached by the consumer.
    pub greatest_in_flight: u32,
    distance_sum: u64,
    distance_samples: u64,
}

impl Counters {
    /// The mean number of blocks queued when a read started; 0 if none did.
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

/// One read, as given to the callback of [`StreamOptions::trace`](crate::StreamOptions::trace).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadTrace {
    /// The file.
    pub file: FileId,
    /// The blocks, with any gaps that were read across.
    pub blocks: Range<BlockNumber>,
    /// When it started: since the stream was opened, or on a simulated disk's clock.
    pub started: Duration,
    /// How long it took until the stream saw it finished.
    pub elapsed: Duration,
    /// Whether the consumer waited for it.
    pub waited: bool,
    /// The blocks queued when it started.
    pub distance: u32,
}

/// Something that was refused and done another way. Its `Display` is a sentence for the user.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// [`IoMethod::Auto`] could not have its first choice, or that stopped working.
    #[non_exhaustive]
    Method {
        /// The method that is not in use.
        refused: IoMethod,
        /// The one in use.
        used: IoMethod,
        /// Why.
        reason: String,
    },
    /// `O_DIRECT` was refused for at least one file.
    #[non_exhaustive]
    Direct {
        /// Why.
        reason: String,
    },
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Method { refused, used, reason } => {
                write!(f, "fell back to I/O method {used}, as {refused} is not available: {reason}")
            }
            Self::Direct { reason } => {
                write!(f, "fell back to buffered reads, as O_DIRECT was refused: {reason}")
            }
        }
    }
}
