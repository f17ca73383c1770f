//! Policies that decide how far a stream looks ahead.
//!
//! The *look-ahead distance* is the number of blocks that the source has requested and the consumer
//! has not yet received. A longer distance allows larger combined reads and more reads in flight,
//! but uses more memory and may read blocks that are never needed.
//!
//! A policy receives an [`Observation`] for each event in its stream, and returns a [`Window`]. The
//! stream also enforces its own limits, so no policy can exceed `io_combine_limit`,
//! `io_concurrency` or `memory_limit`.
//!
//! ```
//! use readstream::StreamOptions;
//! use readstream::look_ahead::{Limits, LookAhead, Observation, Window};
//!
//! /// Looks one block further ahead after each wait.
//! #[derive(Clone)]
//! struct Additive(u32);
//!
//! impl LookAhead for Additive {
//!     fn observe(&mut self, seen: Observation, limits: &Limits) -> Window {
//!         if let Observation::Read { waited: true, .. } = seen {
//!             self.0 = limits.distance.min(self.0 + 1);
//!         }
//!         Window::new(self.0)
//!     }
//! }
//!
//! let options = StreamOptions::new().look_ahead(Additive(1));
//!
//! // A policy can be tested without a stream.
//! let window = Additive(1).observe(Observation::read(4, true), &Limits::default());
//! assert_eq!(window.distance(), 2);
//! ```

use std::mem;

/// A policy that decides how far a stream looks ahead.
///
/// Any method that a later release adds will have a default implementation.
pub trait LookAhead: Send + 'static {
    /// Handles one event, and returns the window that applies from now on.
    fn observe(&mut self, seen: Observation, limits: &Limits) -> Window;
}

/// An event that a stream reports to its policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Observation {
    /// The stream was opened. This is the first observation, and it is made only once.
    Start,
    /// The source requested a block that is already in the pool. To keep long runs of hits fast,
    /// this is not reported while the distance is 1 and nothing is queued.
    #[non_exhaustive]
    Hit {
        /// The number of reads that have started and that the consumer has not yet reached.
        reads_in_flight: u32,
        /// Whether the block directly follows the read that was being combined, so that the hit
        /// ends that read.
        ends_read: bool,
    },
    /// The consumer reached the first block of a read.
    #[non_exhaustive]
    Read {
        /// The number of requested blocks in the read.
        blocks: u32,
        /// Whether the consumer had to wait for the read.
        waited: bool,
    },
    /// The consumer reset the stream.
    Reset,
    /// The [`Limits`] have changed, because the stream has started or stopped reading from a
    /// [`Backend`](crate::Backend).
    NewLimits,
}

impl Observation {
    /// Creates an [`Observation::Hit`], for testing a policy.
    pub fn hit(reads_in_flight: u32, ends_read: bool) -> Self {
        Self::Hit { reads_in_flight, ends_read }
    }

    /// Creates an [`Observation::Read`], for testing a policy.
    pub fn read(blocks: u32, waited: bool) -> Self {
        Self::Read { blocks, waited }
    }
}

/// The limits within which a policy works. They come from the stream's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The maximum number of blocks in one combined read.
    pub io_combine_limit: u32,
    /// The maximum number of reads in flight.
    pub io_concurrency: u32,
    /// The maximum look-ahead distance, in blocks.
    pub distance: u32,
    /// Whether the [`full_scan`](crate::StreamOptions::full_scan) hint is set.
    pub full_scan: bool,
    /// A distance that is known to be useful before any read has been made. It covers the whole
    /// source if that is short, the maximum distance for a [`Backend`](crate::Backend) with a depth
    /// above 1, and 1 otherwise.
    pub start_distance: u32,
}

/// Returns the limits of a stream with default settings and 8 KiB blocks. To test a policy with
/// other limits, change the fields.
impl Default for Limits {
    fn default() -> Self {
        Self {
            io_combine_limit: 16,
            io_concurrency: 32,
            distance: 1024,
            full_scan: false,
            start_distance: 1,
        }
    }
}

/// A policy's decision: how far to look ahead, and which blocks to combine into one read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub(crate) distance: u32,
    pub(crate) read_blocks: u32,
    pub(crate) merge_descending: bool,
    pub(crate) share_repeats: bool,
    pub(crate) bridge_gaps: bool,
}

impl Window {
    /// Creates a window that keeps `distance` blocks queued, including the next block to be
    /// delivered. A distance of 0 is treated as 1.
    pub fn new(distance: u32) -> Self {
        Self {
            distance,
            read_blocks: 1,
            merge_descending: true,
            share_repeats: true,
            bridge_gaps: false,
        }
    }

    /// Returns the number of blocks to keep queued.
    pub fn distance(&self) -> u32 {
        self.distance
    }

    /// Lets the read that the consumer needs next grow to this many blocks, even if that exceeds
    /// the distance. The default is 1.
    #[must_use]
    pub fn read_blocks(self, read_blocks: u32) -> Self {
        Self { read_blocks, ..self }
    }

    /// Sets whether a read may grow backwards, to include the block just before it. The default is
    /// `true`.
    #[must_use]
    pub fn merge_descending(self, merge_descending: bool) -> Self {
        Self { merge_descending, ..self }
    }

    /// Sets whether a block that is requested again is served from its earlier read. That is
    /// possible while the read still has queued pages, or if it supplied the last page. The default
    /// is `true`. With a pool, repeated blocks are always shared.
    #[must_use]
    pub fn share_repeats(self, share_repeats: bool) -> Self {
        Self { share_repeats, ..self }
    }

    /// Sets whether a combined read may include a gap of up to
    /// [`max_gap`](crate::StreamOptions::max_gap) bytes between two blocks. The default is `false`.
    #[must_use]
    pub fn bridge_gaps(self, bridge_gaps: bool) -> Self {
        Self { bridge_gaps, ..self }
    }
}

/// The default policy. The read size doubles after every read, but the distance doubles only after
/// the consumer has had to wait.
///
/// The two are separate because large reads save system calls even on cached data, while a long
/// distance there only wastes CPU cache.
///
/// After a wait, the distance is held until as many blocks as the maximum distance have passed
/// without another wait. Only then does it start to shrink, so a mix of hits and misses does not
/// wear it down. A reset keeps the distance and the read size.
///
/// While the distance is held, reads also include short gaps. On a disk, the number of reads
/// matters more than their size. For cached data, the opposite is true.
#[derive(Clone, Debug, Default)]
pub struct Adaptive {
    distance: u32,
    read_blocks: u32,
    /// The number of blocks that must still pass without a wait before the distance may shrink.
    hold_blocks: u32,
}

impl Adaptive {
    /// Each step of shrinking removes this fraction of the distance, rounded up.
    const DECAY_DIVISOR: u32 = 32;

    fn passed_without_wait(&mut self, blocks: u32) {
        if self.hold_blocks > 0 {
            self.hold_blocks = self.hold_blocks.saturating_sub(blocks);
        } else if self.distance > 1 {
            self.distance -= self.distance.div_ceil(Self::DECAY_DIVISOR);
        }
    }
}

impl LookAhead for Adaptive {
    #[inline(always)]
    fn observe(&mut self, seen: Observation, limits: &Limits) -> Window {
        match seen {
            Observation::Start => {
                self.distance = limits.start_distance;
                let takes_all = limits.full_scan || limits.start_distance > 1;
                self.read_blocks = if takes_all { limits.io_combine_limit } else { 1 };
            }
            Observation::Hit { reads_in_flight: 0, .. } => self.passed_without_wait(1),
            Observation::NewLimits if limits.start_distance > 1 => {
                self.distance = self.distance.max(limits.start_distance);
                self.hold_blocks = limits.distance;
            }
            Observation::Hit { .. } | Observation::Reset | Observation::NewLimits => {}
            Observation::Read { blocks, waited } => {
                self.read_blocks = limits.io_combine_limit.min(self.read_blocks * 2);
                if waited {
                    self.distance = limits.distance.min(self.distance.max(blocks) * 2);
                    self.hold_blocks = limits.distance;
                } else {
                    self.passed_without_wait(blocks);
                }
            }
        }
        Window::new(self.distance).read_blocks(self.read_blocks).bridge_gaps(self.hold_blocks > 0)
    }
}

/// The look-ahead rules of PostgreSQL 18, for comparison.
///
/// - One distance controls both the size and the number of reads.
/// - It doubles after every read, whether or not the consumer waited (`read_stream_next_buffer`).
/// - It decreases by one for every hit (`read_stream_start_pending_read`).
/// - It returns to 1 after a reset (`read_stream_reset`).
/// - Only the next higher block can extend a read (`read_stream_look_ahead`).
#[derive(Clone, Debug, Default)]
pub struct Postgres18 {
    distance: u32,
    /// Hits that are applied after the next read. PostgreSQL looks blocks up only when it starts a
    /// read (`StartReadBuffers`), so it counts a hit that ends a read, and the hits that follow,
    /// later than this stream finds them.
    late_hits: u32,
}

impl LookAhead for Postgres18 {
    fn observe(&mut self, seen: Observation, limits: &Limits) -> Window {
        // This is `max_pinned_buffers` in `read_stream_begin_impl`.
        let pin_cap = limits.distance.min((limits.io_concurrency + 1) * limits.io_combine_limit);
        let wanted = match seen {
            Observation::Start if limits.full_scan => limits.io_combine_limit,
            Observation::Start | Observation::Reset => 1,
            Observation::Hit { ends_read, .. } if ends_read || self.late_hits > 0 => {
                self.late_hits += 1;
                return self.window();
            }
            Observation::Hit { .. } => self.distance.saturating_sub(1),
            Observation::NewLimits => self.distance,
            Observation::Read { .. } => self.distance * 2,
        };
        self.distance = wanted.min(pin_cap).saturating_sub(mem::take(&mut self.late_hits)).max(1);
        self.window()
    }
}

impl Postgres18 {
    fn window(&self) -> Window {
        Window::new(self.distance).merge_descending(false).share_repeats(false)
    }
}

/// A constant distance, in blocks. `Fixed(1)` reads one block at a time, without look-ahead.
#[derive(Clone, Copy, Debug)]
pub struct Fixed(pub u32);

impl LookAhead for Fixed {
    fn observe(&mut self, _: Observation, _: &Limits) -> Window {
        Window::new(self.0)
    }
}
