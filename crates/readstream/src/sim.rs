//! A simulated disk, for tests and for comparing look-ahead policies.
//!
//! The bytes come from real files, but the timing is simulated. The disk has a virtual clock that
//! advances when a consumer waits for a read. An hour on a spinning disk therefore takes only a
//! moment, and the same seed always gives the same run.
//!
//! ```
//! use readstream::sim::{Faults, Profile, SimulatedDisk};
//! use readstream::{FileStorage, StreamOptions};
//!
//! # let file = tempfile::NamedTempFile::new()?;
//! # file.as_file().set_len(1000 * 8192)?;
//! # let path = file.path();
//! let disk = SimulatedDisk::new(Profile::CLOUD_VOLUME, 7);
//! disk.set_faults(Faults::new().short_read_percent(20).bad_block(500));
//!
//! let storage = FileStorage::open(path, 8192)?;
//! let mut stream = StreamOptions::new().simulated_disk(&disk).open(storage, 0..1000)?;
//! let failed = (0..1000).filter(|_| stream.next_page().is_err()).count();
//! assert_eq!(failed, 1);
//! println!("took {:?} of virtual time", disk.elapsed());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use nix::libc::{EINTR, EIO};

use crate::block::Ticket;
use crate::io::{Completion, Device, Request};
use crate::memory::ALIGNMENT;
use crate::{BlockId, FileId, unpoisoned};

/// The speed of a simulated disk. Start from one of the constants and change its fields. A rate or
/// a queue depth of 0 is treated as 1.
///
/// A read first waits for one of the `queue_depth` slots, and for its turn under the `iops` limit.
/// It then shares the bandwidth with other reads. Finally it takes the latency, which varies
/// randomly by up to 25%, so reads complete out of order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// The mean duration of a read, without the time to transfer its bytes.
    pub latency: Duration,
    /// The extra time for a read that does not begin where the previous read ended.
    pub seek: Duration,
    /// The maximum number of bytes per second.
    pub bytes_per_second: u64,
    /// The maximum number of reads per second.
    pub iops: u32,
    /// The maximum number of reads that the disk serves at the same time.
    pub queue_depth: u32,
}

impl Profile {
    /// A local SSD: 80 µs of latency, 256 reads in flight, 500,000 IOPS and 3,000 MB/s.
    pub const NVME: Self = Self::new(80, 0, 3000, 500_000, 256);
    /// A network volume: 1 ms of latency, 64 reads in flight, 16,000 IOPS and 1,000 MB/s.
    pub const CLOUD_VOLUME: Self = Self::new(1000, 0, 1000, 16_000, 64);
    /// A hard disk: 8 ms per seek, one read at a time, and 200 MB/s.
    pub const SPINNING_DISK: Self = Self::new(50, 8000, 200, 20_000, 1);

    const fn new(latency_us: u64, seek_us: u64, mb_per_second: u64, iops: u32, depth: u32) -> Self {
        Self {
            latency: Duration::from_micros(latency_us),
            seek: Duration::from_micros(seek_us),
            bytes_per_second: mb_per_second * 1_000_000,
            iops,
            queue_depth: depth,
        }
    }
}

/// The faults that a simulated disk injects. By default there are none.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Faults {
    short_read_percent: u8,
    interrupt_percent: u8,
    error_percent: u8,
    bad_blocks: BTreeSet<BlockId>,
}

impl Faults {
    /// Creates an empty set of faults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes this percentage of reads stop early, at a random byte.
    pub fn short_read_percent(self, short_read_percent: u8) -> Self {
        Self { short_read_percent, ..self }
    }

    /// Makes this percentage of reads fail with `EINTR`.
    pub fn interrupt_percent(self, interrupt_percent: u8) -> Self {
        Self { interrupt_percent, ..self }
    }

    /// Makes this percentage of reads fail with `EIO`, whichever blocks they cover.
    pub fn error_percent(self, error_percent: u8) -> Self {
        Self { error_percent, ..self }
    }

    /// Makes every read that includes this block fail with `EIO`.
    pub fn bad_block(mut self, block: impl Into<BlockId>) -> Self {
        self.bad_blocks.insert(block.into());
        self
    }
}

/// A disk with a virtual clock. Clones refer to the same disk, and all streams that use it compete
/// for its capacity.
#[derive(Clone, Debug)]
pub struct SimulatedDisk(Arc<Mutex<Disk>>);

#[derive(Debug)]
struct Disk {
    profile: Profile,
    faults: Faults,
    random: fastrand::Rng,
    now: Duration,
    /// For each queue slot that has been used, the time at which it becomes free.
    slots: BinaryHeap<Reverse<Duration>>,
    /// The earliest time at which the IOPS limit allows another read.
    next_turn: Duration,
    /// The time at which all scheduled transfers will have ended.
    bandwidth_free: Duration,
    /// The position at which the last read ended.
    head: Option<(FileId, u64)>,
}

impl SimulatedDisk {
    /// Creates a disk without faults, with its clock at zero.
    pub fn new(profile: Profile, seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Disk {
            profile,
            faults: Faults::new(),
            random: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            slots: BinaryHeap::new(),
            next_turn: Duration::ZERO,
            bandwidth_free: Duration::ZERO,
            head: None,
        })))
    }

    /// Sets the faults for all reads that complete from now on.
    pub fn set_faults(&self, faults: Faults) {
        self.device().faults = faults;
    }

    /// Returns the time on the virtual clock.
    pub fn elapsed(&self) -> Duration {
        self.device().now
    }

    /// Advances the virtual clock, to simulate time that the consumer spends on its own work.
    pub fn advance(&self, time: Duration) {
        self.device().now += time;
    }

    pub(crate) fn attach(&self) -> Box<dyn Device> {
        Box::new(Attached { disk: self.clone(), in_flight: BTreeMap::new(), submitted: 0 })
    }

    fn device(&self) -> MutexGuard<'_, Disk> {
        unpoisoned(self.0.lock())
    }
}

impl Disk {
    /// Reserves the disk's capacity for a request, and returns the time at which it completes.
    fn schedule(&mut self, request: &Request) -> Duration {
        let Profile { latency, seek, bytes_per_second, iops, queue_depth } = self.profile;
        let mut start = self.now.max(self.next_turn);
        if self.slots.len() >= queue_depth as usize
            && let Some(Reverse(free)) = self.slots.pop()
        {
            start = start.max(free);
        }
        self.next_turn = start + Duration::from_secs(1) / iops.max(1);

        let (file, bytes) = (request.span.file, request.window.len() as u64);
        if self.head.replace((file, request.position() + bytes)) != Some((file, request.position()))
        {
            start += seek;
        }
        let transfer = Duration::from_secs_f64(bytes as f64 / bytes_per_second.max(1) as f64);
        self.bandwidth_free = start.max(self.bandwidth_free) + transfer;
        let done = self.bandwidth_free + latency.mul_f64(0.75 + self.random.f64() / 2.0);
        self.slots.push(Reverse(done));
        done
    }

    fn perform(&mut self, request: &mut Request) -> io::Result<usize> {
        let Self { faults, random, .. } = self;
        let (bytes, block_size) = (request.span_bytes(&request.window), request.block_size as u64);
        let [first, end] = [bytes.start / block_size, bytes.end.div_ceil(block_size)]
            .map(|number| request.span.file.block(number as u32));
        if random.u8(..100) < faults.interrupt_percent {
            return Err(io::Error::from_raw_os_error(EINTR));
        }
        if random.u8(..100) < faults.error_percent
            || faults.bad_blocks.range(first..end).next().is_some()
        {
            return Err(io::Error::from_raw_os_error(EIO));
        }
        if random.u8(..100) < faults.short_read_percent {
            // A direct read can stop only at a sector boundary.
            let unit = if request.descriptor.is_direct() { ALIGNMENT } else { 1 };
            let kept = random.usize(1..=request.window.len()).next_multiple_of(unit);
            request.window.end = request.window.end.min(request.window.start + kept);
        }
        request.read_now()
    }
}

/// One stream's connection to the disk.
struct Attached {
    disk: SimulatedDisk,
    /// The requests, ordered by completion time and then by order of submission.
    in_flight: BTreeMap<(Duration, u64), Box<Request>>,
    submitted: u64,
}

impl Attached {
    fn complete_first(&mut self) -> Option<Completion> {
        let ((done, _), mut request) = self.in_flight.pop_first()?;
        let mut device = self.disk.device();
        device.now = device.now.max(done);
        let result = device.perform(&mut request);
        Some(Completion { request, result })
    }
}

impl Device for Attached {
    fn submit(&mut self, request: Box<Request>) {
        self.submitted += 1;
        let done = self.disk.device().schedule(&request);
        self.in_flight.insert((done, self.submitted), request);
    }

    fn reap(&mut self) -> Option<Completion> {
        let ((done, _), _) = self.in_flight.first_key_value()?;
        if *done <= self.disk.elapsed() { self.complete_first() } else { None }
    }

    fn wait(&mut self, _: Ticket) -> io::Result<Option<(Completion, bool)>> {
        Ok(Some((self.complete_first().expect("an outstanding read"), true)))
    }

    fn system_calls(&self) -> u64 {
        self.submitted
    }

    fn virtual_time(&self) -> Option<Duration> {
        Some(self.disk.elapsed())
    }
}
