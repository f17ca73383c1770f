//! Look-ahead policies on the simulated disks. The clock is virtual, so the figures repeat exactly.
//!
//! To try a policy of your own, add it to [`policies`].

use std::cell::LazyCell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use lab::{Built, IndexKind, Lab, Plot, Relation, Table};
use pagefile::readstream::look_ahead::{Adaptive, Fixed, Postgres18};
use pagefile::readstream::sim::{Profile, SimulatedDisk};
use pagefile::readstream::{AccessClass, BufferPool, Origin, PoolReader, StreamOptions};

const DISKS: [(&str, Profile); 3] = [
    ("NVMe", Profile::NVME),
    ("cloud", Profile::CLOUD_VOLUME),
    ("spinning", Profile::SPINNING_DISK),
];
/// What the consumer spends on a page.
const WORK: Duration = Duration::from_micros(2);

fn policies() -> Vec<(&'static str, StreamOptions)> {
    vec![
        ("Adaptive", StreamOptions::new().look_ahead(Adaptive::default())),
        ("Postgres18", StreamOptions::new().look_ahead(Postgres18::default())),
    ]
}

struct Pattern {
    name: &'static str,
    blocks: Vec<u32>,
    /// The blocks that are already in the pool.
    hits: Vec<u32>,
}

lab::main!("Look-ahead policies on simulated disks", measure);

fn measure(lab: &Lab) {
    let rows = lab.size(100_000, 10_000_000, 10_000_000);
    let index = LazyCell::new(|| lab.index(IndexKind::Key, rows, Built::InOrder));
    let columns = "disk|blocks|policy|ms|speed-up|best fixed distance|% of its speed";
    let mut table =
        Table::new("Virtual time, and speed-up over one read per block", columns.split('|'));
    for (disk, profile) in DISKS {
        for pattern in patterns(lab.size(200, 20_000, 20_000)) {
            let case = format!("{disk}, {}", pattern.name);
            if !lab.wants(&case) {
                continue;
            }
            let millis = |options| run(&index.relation, &pattern, profile, options);
            let fixed =
                |distance| (millis(StreamOptions::new().look_ahead(Fixed(distance))), distance);
            let fixed: Vec<_> = (0..=10).map(|power| fixed(1 << power)).collect();
            let best = fixed.iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are some");

            let title = format!("Distance over time, {disk}, {}", pattern.name);
            let mut plot = Plot::new(title, "virtual milliseconds", "blocks queued");
            for (name, options) in policies() {
                let trace = Arc::new(Mutex::new(Vec::new()));
                let points = Arc::clone(&trace);
                let own = millis(options.trace(move |read| {
                    let point = (read.started.as_secs_f64() * 1000.0, f64::from(read.distance));
                    points.lock().expect("no panic").push(point);
                }));
                lab.record(&case, name, own);
                plot.line(name, outline(&trace.lock().expect("no panic")));
                let figures = [own, fixed[0].0 / own, best.1.into(), 100.0 * best.0 / own];
                let figures = figures
                    .into_iter()
                    .zip([1, 1, 0, 1])
                    .map(|(it, decimals)| format!("{it:.decimals$}"));
                table.row([disk, pattern.name, name].map(String::from).into_iter().chain(figures));
            }
            lab.plot(&plot);
        }
    }
    lab.table(&table);
}

fn patterns(count: u32) -> [Pattern; 5] {
    let ascending: Vec<_> = (0..count).collect();
    let mut random = ascending.clone();
    Rng::with_seed(1).shuffle(&mut random);
    let pattern = |name, blocks: &[u32], is_hit: &dyn Fn(u32) -> bool| {
        let hits = (0..).zip(blocks).filter(|&(place, _)| is_hit(place)).map(|(_, &block)| block);
        Pattern { name, blocks: blocks.into(), hits: hits.collect() }
    };
    [
        pattern("sequential", &ascending, &|_| false),
        pattern("descending", &Vec::from_iter((0..count).rev()), &|_| false),
        pattern("random", &random, &|_| false),
        pattern("alternating", &ascending, &|place| place % 2 == 0),
        // The runs of hits are long enough for a policy to shrink its look-ahead distance.
        pattern("phases", &random, &|place| place / (count / 5) % 2 == 1),
    ]
}

/// Returns the virtual milliseconds. The checksums show that each page is the one that was named.
fn run(relation: &Relation, pattern: &Pattern, profile: Profile, options: StreamOptions) -> f64 {
    let mut origin = Origin::from(relation.fork.clone());
    if !pattern.hits.is_empty() {
        let pool = BufferPool::new(relation.fork.clone(), pattern.blocks.len()).expect("no pool");
        let mut reader = PoolReader::new(&pool, &StreamOptions::new()).expect("no reader");
        for &block in &pattern.hits {
            reader.read(block, AccessClass::default()).expect("cannot read");
        }
        origin = (&pool).into();
    }
    let (disk, blocks) = (SimulatedDisk::new(profile, 1), pattern.blocks.iter().copied());
    let mut stream = options.simulated_disk(&disk).open(origin, blocks.clone()).expect("no stream");
    for block in blocks {
        assert_eq!(stream.next_page().expect("cannot read").map(|page| page.block()), Some(block));
        disk.advance(WORK);
    }
    disk.elapsed().as_secs_f64() * 1000.0
}

/// Keeps a few hundred points, which draw the same line in a much smaller file.
fn outline(points: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let extremes = |stretch: &[(f64, f64)]| {
        let by_height = |a: &&(f64, f64), b: &&(f64, f64)| a.1.total_cmp(&b.1);
        let mut both = [stretch.iter().min_by(by_height), stretch.iter().max_by(by_height)]
            .map(|point| *point.expect("a stretch has points"));
        both.sort_by(|a, b| a.0.total_cmp(&b.0));
        both
    };
    points.chunks(points.len().div_ceil(400).max(1)).flat_map(extremes).collect()
}
