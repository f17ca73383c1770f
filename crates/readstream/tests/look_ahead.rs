//! Tests which reads each policy makes. Times come from the simulated disk's clock, so they are
//! deterministic.

mod common;

use std::time::Duration;

use readstream::look_ahead::{Adaptive, Fixed, Limits, LookAhead, Observation, Postgres18, Window};
use readstream::sim::{Profile, SimulatedDisk};
use readstream::{
    AccessClass, BufferPool, FileId, Next, Origin, PoolReader, StreamOptions, from_fn,
};

use crate::common::{TestFile, Trace, drain, each_method};

fn on_cloud_volume() -> (StreamOptions, SimulatedDisk) {
    let disk = SimulatedDisk::new(Profile::CLOUD_VOLUME, 1);
    // These tests read every second block to get scattered reads, so gaps must not be read.
    (StreamOptions::new().simulated_disk(&disk).io_concurrency(64).max_gap(0), disk)
}

fn reads_of(
    options: StreamOptions,
    origin: impl Into<Origin>,
    blocks: impl Iterator<Item = u32>,
) -> Trace {
    let trace = Trace::default();
    drain(&mut trace.attach(options).open(origin, blocks).unwrap());
    trace
}

#[test]
fn consecutive_blocks_are_read_at_the_limit_after_ramp_up() {
    let file = TestFile::sparse(3000, 4096);
    for options in each_method().into_iter().chain([on_cloud_volume().0]) {
        for limit in [1, 3, 16, 128] {
            let options = options.clone().io_combine_limit(limit as u32);
            let up = reads_of(options.clone(), file.storage.clone(), 0..3000).sizes();
            let down = reads_of(options.clone(), file.storage.clone(), (0..3000).rev()).sizes();
            for sizes in [up, down] {
                assert_eq!(sizes[0], 1);
                assert!(sizes[7..sizes.len() - 1].iter().all(|&size| size == limit), "{sizes:?}");
            }
            let full = reads_of(options.full_scan(true), file.storage.clone(), 0..3000).sizes();
            assert_eq!(full.len(), 3000_usize.div_ceil(limit));
        }
    }
}

#[test]
fn reads_in_flight_reach_the_limit_on_a_slow_disk() {
    let file = TestFile::sparse(4000, 4096);
    for (options, expected) in [
        (on_cloud_volume().0.io_concurrency(5), 5),
        (StreamOptions::new().simulated_disk(&on_cloud_volume().1), 32),
        (StreamOptions::new().simulated_disk(&on_cloud_volume().1).maintenance(true), 64),
    ] {
        let mut stream =
            options.max_gap(0).open(file.storage.clone(), (0..4000).step_by(2)).unwrap();
        drain(&mut stream);
        assert_eq!(stream.counters().greatest_in_flight, expected);
        assert!(stream.counters().mean_distance() > f64::from(expected) / 2.0);
    }
}

#[test]
fn the_distance_grows_only_after_a_wait() {
    let file = TestFile::sparse(4000, 4096);
    let (options, disk) = on_cloud_volume();
    let mut stream = options.open(file.storage.clone(), (0..4000).step_by(2)).unwrap();
    while stream.next_page().unwrap().is_some() {
        // The consumer is so slow that a few reads in flight hide the disk's latency.
        disk.advance(Duration::from_millis(1));
    }
    let counters = stream.counters();
    assert!(counters.greatest_distance <= 8 && counters.waits <= 5, "{counters:?}");
}

#[test]
fn the_distance_falls_again_on_cached_data() {
    let file = TestFile::sparse(2000, 4096);
    let pool = BufferPool::new(file.storage.clone(), 8000).unwrap();
    let (options, _) = on_cloud_volume();
    let mut stream = options.open(&pool, (0..2000).cycle().take(10_000)).unwrap();
    let mut max_pinned = [0; 5];
    for index in 0..10_000 {
        stream.next_page().unwrap().unwrap();
        if index % 100 == 0 {
            max_pinned[index / 2000] = max_pinned[index / 2000].max(pool.pinned_frames());
        }
    }
    assert!(max_pinned[0] > 100 && max_pinned[4] == 0, "{max_pinned:?}");
}

#[test]
fn repeats_share_one_read() {
    let file = TestFile::random(100);
    for options in each_method() {
        for options in [options.clone(), options.io_combine_limit(1)] {
            let mut stream = options.open(file.storage.clone(), (0..500).map(|it| it / 5)).unwrap();
            assert_eq!(drain(&mut stream).len(), 500);
            assert_eq!((stream.counters().blocks, stream.counters().hits), (100, 400));
        }
    }
    let apart = [9, 50, 9, 70, 50, 9].into_iter();
    let trace = reads_of(StreamOptions::new().look_ahead(Fixed(8)), file.storage.clone(), apart);
    assert_eq!(trace.ranges(), [9..10, 50..51, 70..71]);
}

/// A policy that raises the distance after the given number of reads, as `Adaptive` does when a
/// read happens to be slow.
#[derive(Clone)]
struct GrowsAfter(u32);

impl LookAhead for GrowsAfter {
    fn observe(&mut self, seen: Observation, _: &Limits) -> Window {
        if let Observation::Read { .. } = seen {
            self.0 = self.0.saturating_sub(1);
        }
        Window::new(if self.0 == 0 { 8 } else { 1 })
    }
}

#[test]
fn repeats_share_one_read_when_the_distance_grows_between_them() {
    let file = TestFile::random(100);
    for options in each_method() {
        for reads in 1..10 {
            let options = options.clone().look_ahead(GrowsAfter(reads));
            let mut stream = options.open(file.storage.clone(), (0..500).map(|it| it / 5)).unwrap();
            assert_eq!(drain(&mut stream).len(), 500);
            assert_eq!((stream.counters().blocks, stream.counters().hits), (100, 400), "{reads}");
        }
    }
}

#[test]
fn the_adaptive_distance_survives_a_pause_and_a_reset() {
    let file = TestFile::sparse(4000, 4096);
    for (options, reset, min, max) in [
        (on_cloud_volume().0, false, 64, u32::MAX),
        (on_cloud_volume().0, true, 64, u32::MAX),
        (on_cloud_volume().0.look_ahead(Postgres18::default()), true, 1, 1),
    ] {
        let asked = std::cell::Cell::new(0);
        let source = from_fn(|| {
            asked.set(asked.get() + 1);
            Ok(if asked.get() == 500 { Next::Pause } else { Next::block(asked.get() * 2, ()) })
        });
        let mut stream = options.open(file.storage.clone(), source).unwrap();
        assert_eq!(drain(&mut stream).len(), 499);
        if reset {
            stream.reset()
        } else {
            stream.resume()
        }
        stream.next_page().unwrap().unwrap();
        assert!((min..=max).contains(&(asked.get() - 500)), "{}", asked.get());
    }
}

#[test]
fn look_ahead_continues_across_files() {
    let file = TestFile::sparse(2, 4096);
    let files: Vec<_> = (0..3000).map(|_| file.storage.add(&file.path).unwrap()).collect();
    let (options, disk) = on_cloud_volume();
    let blocks = files.iter().flat_map(|file| [file.block(0), file.block(1)]);
    assert_eq!(drain(&mut options.open(file.storage.clone(), blocks).unwrap()).len(), 6000);
    // Reading one file at a time would take 3 s.
    assert!(disk.elapsed() < Duration::from_millis(220), "{:?}", disk.elapsed());
}

#[test]
fn sync_advises_scattered_blocks_only() {
    let file = TestFile::sparse(200, 4096);
    let sync = StreamOptions::new().io_method(readstream::IoMethod::Sync).look_ahead(Fixed(8));
    let advice = |options: StreamOptions, step| {
        let mut stream = options.open(file.storage.clone(), (0..200).step_by(step)).unwrap();
        drain(&mut stream);
        stream.counters().system_calls - stream.counters().reads
    };
    assert_eq!(advice(sync.clone(), 1), 0);
    assert_eq!(advice(sync.clone().sequential(true), 2), 0);
    if cfg!(with_cache_control) {
        // Every read gets advice except the first, which is needed immediately.
        assert_eq!(advice(sync, 2), 99);
    }
}

const BLOCKS: u32 = 20_000;

/// Returns the virtual time of a scan. If `alternate` is set, the even blocks are loaded into a
/// pool first.
fn seconds(
    file: &TestFile,
    blocks: &[u32],
    alternate: bool,
    policy: impl Fn(StreamOptions) -> StreamOptions,
) -> f64 {
    let mut origin = Origin::from(file.storage.clone());
    if alternate {
        let pool = BufferPool::new(file.storage.clone(), BLOCKS as usize).unwrap();
        let mut reader = PoolReader::new(&pool, &StreamOptions::new()).unwrap();
        for even in (0..BLOCKS).step_by(2) {
            reader.read(FileId(0).block(even), AccessClass::default()).unwrap();
        }
        origin = (&pool).into();
    }
    let (options, disk) = on_cloud_volume();
    assert_eq!(drain(&mut policy(options).open(origin, blocks.iter().copied()).unwrap()), blocks);
    disk.elapsed().as_secs_f64()
}

/// To see the times, run `cargo test -p readstream --test look_ahead cloud -- --nocapture`.
#[test]
fn adaptive_keeps_up_with_the_best_fixed_distance_on_a_cloud_volume() {
    let file = TestFile::sparse(BLOCKS, 8192);
    let ascending: Vec<_> = (0..BLOCKS).collect();
    let descending: Vec<_> = (0..BLOCKS).rev().collect();
    let mut random = ascending.clone();
    fastrand::Rng::with_seed(1).shuffle(&mut random);

    for (name, blocks, alternate, min_speedup) in [
        ("sequential", &ascending, false, 0.9),
        ("descending", &descending, false, 3.0),
        ("random", &random, false, 0.9),
        ("alternating", &ascending, true, 3.0),
    ] {
        let fixed =
            |power: u32| seconds(&file, blocks, alternate, |it| it.look_ahead(Fixed(1 << power)));
        let best_fixed = (0..=10).map(fixed).fold(f64::MAX, f64::min);
        let adaptive = seconds(&file, blocks, alternate, |it| it.look_ahead(Adaptive::default()));
        let postgres = seconds(&file, blocks, alternate, |it| it.look_ahead(Postgres18::default()));
        let (share, speedup) = (best_fixed / adaptive, postgres / adaptive);
        println!("| {name} | {:.0} | {:.1}% | {speedup:.1}x |", adaptive * 1e3, share * 100.0);
        assert!(share >= 0.9 && speedup >= min_speedup, "{name}");
    }
}

#[test]
fn simulated_disks_have_the_speed_of_their_profiles() {
    let file = TestFile::sparse(8000, 8192);
    let rate = |profile, step, distance| {
        let disk = SimulatedDisk::new(profile, 3);
        let options = StreamOptions::new().simulated_disk(&disk).io_concurrency(1000);
        let mut stream = options
            .look_ahead(Fixed(distance))
            .open(file.storage.clone(), (0..8000).step_by(step))
            .unwrap();
        drain(&mut stream).len() as f64 / disk.elapsed().as_secs_f64()
    };
    let mut shallow = Profile::CLOUD_VOLUME;
    shallow.queue_depth = 4;
    for (what, blocks_per_second, expected) in [
        ("latency", rate(Profile::CLOUD_VOLUME, 2, 1), 1e3),
        ("IOPS", rate(Profile::CLOUD_VOLUME, 2, 500), 16e3),
        ("bandwidth", rate(Profile::CLOUD_VOLUME, 1, 1000), 1e9 / 8192.0),
        ("queue depth", rate(shallow, 2, 500), 4e3),
        ("seeks", rate(Profile::SPINNING_DISK, 2, 500), 125.0),
    ] {
        assert!(
            (0.95..1.02).contains(&(blocks_per_second / expected)),
            "{what}: {blocks_per_second}"
        );
    }
}
