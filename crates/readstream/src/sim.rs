//! A simulated disk, for tests and for comparing policies.
//!
//! The bytes come from the real files. The timing is made up, on a virtual clock that moves only when
//! a consumer waits, so an hour on a spinning disk takes a moment and the same seed gives the same run.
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

use crate::io::{Completion, Device, Request, Ticket};
use crate::{BlockId, FileId, unpoisoned};

/// How fast a simulated disk is. Start from a preset. A setting of 0 counts as 1.
///
/// A read waits for one of `queue_depth` places and for its turn under `iops`, shares the bandwidth,
/// and then takes the latency, give or take a quarter. So reads complete out of order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// The mean time of a read, apart from its transfer.
    pub latency: Duration,
    /// Added for a read that does not begin where the one before ended.
    pub seek: Duration,
    /// The bandwidth.
    pub bytes_per_second: u64,
    /// The most reads a second.
    pub iops: u32,
    /// The most reads served at once.
    pub queue_depth: u32,
}

impl Profile {
    /// 80 µs, 256 in flight, 500,000 IOPS, 3,000 MB/s.
    pub const NVME: Self = Self::new(80, 0, 3000, 500_000, 256);
    /// 1 ms, 64 in flight, 16,000 IOPS, 1,000 MB/s.
    pub const CLOUD_VOLUME: Self = Self::new(1000, 0, 1000, 16_000, 64);
    /// 8 ms a seek, one read at a time, 200 MB/s.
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

/// What goes wrong on a simulated disk. By default, nothing.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Faults {
    short_read_percent: u8,
    interrupt_percent: u8,
    error_percent: u8,
    bad_blocks: BTreeSet<BlockId>,
}

impl Faults {
    /// No faults.
    pub fn new() -> Self {
        Self::default()
    }

    /// This share of reads stops early, at any byte.
    pub fn short_read_percent(self, short_read_percent: u8) -> Self {
        Self { short_read_percent, ..self }
    }

    /// This share of reads ends with `EINTR`.
    pub fn interrupt_percent(self, interrupt_percent: u8) -> Self {
        Self { interrupt_percent, ..self }
    }

    /// This share of reads ends with `EIO`, whatever they cover.
    pub fn error_percent(self, error_percent: u8) -> Self {
        Self { error_percent, ..self }
    }

    /// Every read that touches this block ends with `EIO`.
    pub fn bad_block(mut self, block: impl Into<BlockId>) -> Self {
        self.bad_blocks.insert(block.into());
        self
    }
}

/// A disk on a virtual clock. Clones are the same disk, and its streams compete for it.
#[derive(Clone, Debug)]
pub struct SimulatedDisk(Arc<Mutex<Disk>>);

#[derive(Debug)]
struct Disk {
    profile: Profile,
    faults: Faults,
    random: fastrand::Rng,
    now: Duration,
    /// When each place in the queue that has been used is free again.
    places: BinaryHeap<Reverse<Duration>>,
    next_turn: Duration,
    bandwidth_free: Duration,
    head: Option<(FileId, u64)>,
}

impl SimulatedDisk {
    /// A disk without faults, at time zero.
    pub fn new(profile: Profile, seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Disk {
            profile,
            faults: Faults::new(),
            random: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            places: BinaryHeap::new(),
            next_turn: Duration::ZERO,
            bandwidth_free: Duration::ZERO,
            head: None,
        })))
    }

    /// Sets the faults of the reads that complete from now on.
    pub fn set_faults(&self, faults: Faults) {
        self.device().faults = faults;
    }

    /// The time on the virtual clock.
    pub fn elapsed(&self) -> Duration {
        self.device().now
    }

    /// Lets time pass, to stand for the consumer's own work.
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
    /// Books the device for a request, and returns when it will be done.
    fn schedule(&mut self, request: &Request) -> Duration {
        let Profile { latency, seek, bytes_per_second, iops, queue_depth } = self.profile;
        let mut start = self.now.max(self.next_turn);
        if self.places.len() >= queue_depth as usize
            && let Some(Reverse(free)) = self.places.pop()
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
        self.places.push(Reverse(done));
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
            // A direct read stops between sectors.
            let unit = if request.descriptor.is_direct() { 4096 } else { 1 };
            let kept = random.usize(1..=request.window.len()).next_multiple_of(unit);
            request.window.end = request.window.end.min(request.window.start + kept);
        }
        request.read_now()
    }
}

/// One stream's reads on the disk.
struct Attached {
    disk: SimulatedDisk,
    /// By the time of completion, and then of submission.
    in_flight: BTreeMap<(Duration, u64), Request>,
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
    fn submit(&mut self, request: Request) {
        self.submitted += 1;
        let done = self.disk.device().schedule(&request);
        self.in_flight.insert((done, self.submitted), request);
    }

    fn reap(&mut self) -> Option<Completion> {
        let ((done, _), _) = self.in_flight.first_key_value()?;
        if *done <= self.disk.elapsed() { self.complete_first() } else { None }
    }

    fn wait(&mut self, _: Ticket) -> io::Result<(Completion, bool)> {
        Ok((self.complete_first().expect("an outstanding read"), true))
    }

    fn system_calls(&self) -> u64 {
        self.submitted
    }

    fn virtual_time(&self) -> Option<Duration> {
        Some(self.disk.elapsed())
    }
}
