//! An index scan with prefetching against one without: the experiment of Peter Geoghegan and
//! Alexandre Felipe on pgsql-hackers, February 2026, and the same on a simulated cloud volume.
//!
//! It calls the libraries, as a pool must outlive a scan to be warm.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use btree_stats::Btree;
use datadir::DataDir;
use fastrand::Rng;
use heapscan::{Table, Transactions};
use pagefile::readstream::sim::{Profile, SimulatedDisk};
use pagefile::readstream::{FileId, StreamOptions};
use pagefile::{Direction, Fork, IndexDescriptor, PageSource};

use crate::support::report::{Spread, verdict};
use crate::support::{Settings, cache};

const ROWS: u64 = 100_000;
/// Coprime to `ROWS`.
const JUMP: u64 = 7_919;
const COLUMNS: [&str; 3] = ["sequential", "periodic", "random"];
/// The server's default `shared_buffers`.
const POOL_FRAMES: usize = 16_384;
/// A run takes only milliseconds, and a difference of 5% has to show.
const PAIRS_PER_RUN: usize = 5;
const RESAMPLES: usize = 2000;

/// What prefetching may cost, as a ratio of times, and the upper end of its interval.
const MOST_LOSS: (f64, f64) = (1.05, 1.15);

#[derive(Clone, Copy, PartialEq)]
enum Start {
    Warm,
    PoolEvicted,
    Cold,
    CloudVolume,
}

/// With what is evicted, and the speed-up wanted for the random column.
const STARTS: [(Start, &str, Option<f64>); 4] = [
    (Start::Warm, "nothing", None),
    (Start::PoolEvicted, "the pool", None),
    (Start::Cold, "the kernel's cache too", Some(2.5)),
    (Start::CloudVolume, "all, on the simulated cloud volume", Some(10.0)),
];

struct Subject {
    transactions: Arc<Transactions>,
    /// The table, and then the index.
    files: [PathBuf; 2],
    sources: [PageSource; 2],
}

pub fn measure(settings: &Settings) {
    let indexes = COLUMNS.map(|it| format!("CREATE INDEX IF NOT EXISTS {it} ON orders ({it});"));
    let build = format!(
        "CREATE TABLE IF NOT EXISTS orders AS
             SELECT i AS sequential, i * {JUMP} % {ROWS} AS periodic,
                    row_number() OVER (ORDER BY md5(i::text)) AS random, repeat('x', 200) AS payload
             FROM generate_series(1, {ROWS}::bigint) i ORDER BY i;
         {} VACUUM orders;",
        indexes.concat()
    );
    let mut cluster = settings.cluster("prefetch", &build);
    let path = |name| {
        cluster.data_dir().join(cluster.sql(&format!("SELECT pg_relation_filepath('{name}')")))
    };
    let files = COLUMNS.map(|index| [path("orders"), path(index)]);
    cluster.stop();
    let dir = DataDir::open(cluster.data_dir()).expect("cannot open the cluster");

    println!(
        "\nMedians in milliseconds. The ratio is the median over pairs of runs, with its 95% interval.\n"
    );
    println!("| Column | Evicted | Without | With | With / without | No loss | Speed-up |");
    println!("|---|---|--:|--:|--:|---|---|");
    let mut random = Rng::with_seed(1);
    for (column, files) in COLUMNS.into_iter().zip(files) {
        let subject = Subject::open(&dir, files);
        for (start, evicted, target) in STARTS {
            // The simulated clock gives the same time on every run.
            let pairs = if start == Start::CloudVolume { 1 } else { settings.runs * PAIRS_PER_RUN };
            print!("| {column} | {evicted} ");
            let times = subject.pairs(start, pairs, &mut random);
            print_cell(&times, target.filter(|_| column == "random"), &mut random);
        }
    }
}

fn print_cell([without, with]: &[Vec<Duration>; 2], target: Option<f64>, random: &mut Rng) {
    let ratios: Vec<_> = with.iter().zip(without).map(|(a, b)| a.div_duration_f64(*b)).collect();
    let mut resample = || (0..ratios.len()).map(|_| ratios[random.usize(..ratios.len())]).collect();
    let medians: Vec<_> = (0..RESAMPLES).map(|_| quantile(resample(), 0.5)).collect();
    let [low, high] = [0.025, 0.975].map(|share| quantile(medians.clone(), share));
    let ratio = quantile(ratios, 0.5);

    let no_loss = verdict(ratio <= MOST_LOSS.0 && high < MOST_LOSS.1);
    let target = target.map(|it| format!(" (target {it}x: {})", verdict(1.0 / ratio >= it)));
    let [without, with] = [without, with].map(|times| Spread::of(times).median);
    println!(
        "| {without:.1} | {with:.1} | {ratio:.3} ({low:.3} to {high:.3}) | {no_loss} | {:.1}x{} |",
        1.0 / ratio,
        target.unwrap_or_default()
    );
}

fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

impl Subject {
    fn open(dir: &DataDir, files: [PathBuf; 2]) -> Self {
        let sources = files.each_ref().map(|file| {
            let fork = Fork::open(file, dir.cluster().page_checks()).expect("cannot open the file");
            PageSource::pooled(Arc::new(fork), POOL_FRAMES).expect("cannot make a pool")
        });
        Self { transactions: Arc::clone(dir.transactions()), files, sources }
    }

    /// The times without prefetching and with it. Chance decides which goes first in each pair.
    fn pairs(&self, start: Start, pairs: usize, random: &mut Rng) -> [Vec<Duration>; 2] {
        cache::load(&self.files);
        self.scan(&StreamOptions::new(), true);
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..pairs {
            let first = random.bool();
            for prefetch in [first, !first] {
                times[usize::from(prefetch)].push(self.time(start, prefetch));
            }
        }
        times
    }

    fn time(&self, start: Start, prefetch: bool) -> Duration {
        if start != Start::Warm {
            let pools = self.sources.iter().filter_map(PageSource::pool);
            pools.for_each(|pool| pool.invalidate_file(FileId::default()));
        }
        if start == Start::Cold {
            cache::evict(&self.files);
        } else if start == Start::CloudVolume {
            let disk = SimulatedDisk::new(Profile::CLOUD_VOLUME, 1);
            self.scan(&StreamOptions::new().simulated_disk(&disk), prefetch);
            return disk.elapsed();
        }
        let began = Instant::now();
        self.scan(&StreamOptions::new(), prefetch);
        began.elapsed()
    }

    /// As `pgscan scan --index` does it.
    fn scan(&self, options: &StreamOptions, prefetch: bool) {
        let options = if prefetch { options.clone() } else { options.clone().without_look_ahead() };
        let [table, index] = self.sources.clone();
        let mut tree =
            Btree::open(index, &IndexDescriptor::default(), &options).expect("no B-tree");
        let leaves = tree.scan(Direction::Forward);
        let leaves = if prefetch { leaves.prefetch() } else { leaves };
        let table = Table::new(table, &self.transactions);
        let (mut scan, mut rows) = (table.fetch(leaves, &options).expect("no stream"), 0);
        while scan.next_row().expect("the files are damaged").is_some() {
            rows += 1;
        }
        assert_eq!(rows, ROWS);
    }
}
