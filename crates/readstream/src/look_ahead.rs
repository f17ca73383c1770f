//! Policies that decide how far a stream looks ahead.
//!
//! A policy sees what happens to its stream and answers with a [`Window`]. The stream enforces its
//! own limits on top, so no policy can exceed `io_combine_limit`, `io_concurrency` or the memory.
//!
//! ```
//! use readstream::StreamOptions;
//! use readstream::look_ahead::{Limits, LookAhead, Observation, Window};
//!
//! /// One block further for each wait.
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

/// Decides how far a stream looks ahead. Any method that a later release adds will have a default.
pub trait LookAhead: Send + 'static {
    /// Takes note of one event and returns the window that holds from now on.
    fn observe(&mut self, seen: Observation, limits: &Limits) -> Window;
}

/// What a policy is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Observation {
    /// The stream was opened. This comes first, and once.
    Start,
    /// The source named a block that is in the pool. To keep runs of hits fast, this is left out
    /// while the distance is 1 and nothing is queued.
    #[non_exhaustive]
    Hit {
        /// Reads that have been started and that the consumer has not reached.
        reads_in_flight: u32,
        /// Whether it would have joined a read, had it been a miss.
        ends_read: bool,
    },
    /// The consumer reached a read.
    #[non_exhaustive]
    Read {
        /// Its size.
        blocks: u32,
        /// Whether the consumer had to wait for it.
        waited: bool,
    },
    /// The consumer reset the stream.
    Reset,
    /// The [`Limits`] have changed, because the stream has reached or left a
    /// [`Backend`](crate::Backend).
    NewLimits,
}

impl Observation {
    /// An [`Observation::Hit`], for testing a policy.
    pub fn hit(reads_in_flight: u32, ends_read: bool) -> Self {
        Self::Hit { reads_in_flight, ends_read }
    }

    /// An [`Observation::Read`], for testing a policy.
    pub fn read(blocks: u32, waited: bool) -> Self {
        Self::Read { blocks, waited }
    }
}

/// The bounds that a stream's settings give its policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most blocks in one read.
    pub io_combine_limit: u32,
    /// The most reads in flight.
    pub io_concurrency: u32,
    /// The most blocks queued.
    pub distance: u32,
    /// Whether the consumer has said that it will take every page.
    pub full_scan: bool,
    /// The distance that is known to pay before any read has been made: the length of a short
    /// source, the greatest distance for a [`Backend`](crate::Backend) that waits, and otherwise 1.
    pub start_distance: u32,
}

/// The limits of a stream with default settings and blocks of 8 kB. Change its fields to test a policy.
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

/// How far to look ahead, and what to merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub(crate) distance: u32,
    pub(crate) read_blocks: u32,
    pub(crate) merge_descending: bool,
    pub(crate) share_repeats: bool,
    pub(crate) bridge_gaps: bool,
}

impl Window {
    /// Keeps `distance` blocks queued, the next one to be delivered included. 0 counts as 1.
    pub fn new(distance: u32) -> Self {
        Self {
            distance,
            read_blocks: 1,
            merge_descending: true,
            share_repeats: true,
            bridge_gaps: false,
        }
    }

    /// The number of blocks to keep queued.
    pub fn distance(&self) -> u32 {
        self.distance
    }

    /// Lets the read that is needed next grow to this size, even beyond the distance. Default: 1.
    #[must_use]
    pub fn read_blocks(self, read_blocks: u32) -> Self {
        Self { read_blocks, ..self }
    }

    /// Whether the block just before a read may join it. Default: yes.
    #[must_use]
    pub fn merge_descending(self, merge_descending: bool) -> Self {
        Self { merge_descending, ..self }
    }

    /// Whether a block that is named again shares its first read, if that still has pages queued or
    /// gave the last page. Default: yes. With a pool it always does.
    #[must_use]
    pub fn share_repeats(self, share_repeats: bool) -> Self {
        Self { share_repeats, ..self }
    }

    /// Whether a read may cover a gap of up to [`max_gap`](crate::StreamOptions::max_gap) bytes
    /// between two blocks. Default: no.
    #[must_use]
    pub fn bridge_gaps(self, bridge_gaps: bool) -> Self {
        Self { bridge_gaps, ..self }
    }
}

/// The default policy: reads grow after any read, depth only after a wait.
///
/// Large reads pay even on cached data, where a deep queue only costs CPU cache. The distance
/// shrinks again once a whole greatest distance of blocks has passed without a wait, so a mix of
/// hits and misses does not wear it down. What it has learnt survives a reset.
///
/// Until then it also reads across gaps: on a disk the number of reads counts for more than their
/// size, and in the kernel's cache it is the other way round.
#[derive(Clone, Debug, Default)]
pub struct Adaptive {
    distance: u32,
    read_blocks: u32,
    /// Blocks still to pass before the distance may shrink.
    hold_blocks: u32,
}

impl Adaptive {
    fn passed_without_wait(&mut self, blocks: u32) {
        if self.hold_blocks > 0 {
            self.hold_blocks = self.hold_blocks.saturating_sub(blocks);
        } else if self.distance > 1 {
            self.distance -= self.distance.div_ceil(32);
        }
    }
}

impl LookAhead for Adaptive {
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

/// The rules of PostgreSQL 18, for comparison.
///
/// One distance doubles with every read, waited for or not, falls by one with every hit, and
/// returns to 1 on a reset. Only the next higher block joins a read.
#[derive(Clone, Debug, Default)]
pub struct Postgres18 {
    distance: u32,
    /// The server looks blocks up only as a read starts, so a hit that ends a read, and those
    /// behind it, count after that read.
    late_hits: u32,
}

impl LookAhead for Postgres18 {
    fn observe(&mut self, seen: Observation, limits: &Limits) -> Window {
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

/// Always this many blocks. `Fixed(1)` is one read a block, with no look-ahead.
#[derive(Clone, Copy, Debug)]
pub struct Fixed(pub u32);

impl LookAhead for Fixed {
    fn observe(&mut self, _: Observation, _: &Limits) -> Window {
        Window::new(self.0)
    }
}
