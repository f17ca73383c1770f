//! Experiment 4: an index scan with prefetching against one without, after Peter Geoghegan and
//! Alexandre Felipe (pgsql-hackers, February 2026), and the same on a simulated cloud volume.
//!
//! It calls the libraries instead of the command, because a warm pool must outlive a scan.

use std::cell::LazyCell;
use std::sync::Arc;

use btree_stats::Btree;
use heapscan::{Table, Transactions};
use lab::cache::State;
use lab::{Goal, Lab, Order, Relation, RowShape, Sample, Trial};
use pagefile::readstream::sim::{Profile, SimulatedDisk};
use pagefile::readstream::{FileId, StreamOptions};
use pagefile::{Direction, IndexDescriptor, MajorVersion, PageSource};

/// The server's default `shared_buffers`.
const POOL_FRAMES: usize = 16_384;
const BASELINE: &str = "without prefetching";

/// Where the pages are when a scan starts.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    Pooled,
    Cached,
    Cold,
    Simulated,
}

struct Subject {
    name: String,
    transactions: Arc<Transactions>,
    files: Vec<std::path::PathBuf>,
    /// The table, and then the index.
    sources: [PageSource; 2],
}

lab::main!("Experiment 4: index prefetching", measure);

fn measure(lab: &Lab) {
    let rows = lab.size(2000, 100_000, 100_000);
    let starts = [
        ("pooled", Start::Pooled),
        ("cached", Start::Cached),
        ("cold", Start::Cold),
        ("simulated", Start::Simulated),
    ];
    for order in [Order::Sequential, Order::Periodic, Order::Random] {
        let subject =
            LazyCell::new(|| Subject::new(lab.table_and_index(RowShape::WithPayload, rows, order)));
        for limit in [rows, 1000, 10, 1] {
            let extent = if limit == rows { "all".into() } else { format!("LIMIT {limit}") };
            for (evicted, start) in starts {
                let case = format!("{order}, {extent}, {evicted}");
                let goal = match start {
                    _ if order != Order::Random || limit != rows => None,
                    Start::Cold => Some(Goal::Speed(2.5)),
                    Start::Simulated => Some(Goal::Speed(10.0)),
                    _ => None,
                };
                if lab.wants(&case) {
                    lab.run(subject.trial(lab, case, start, limit, goal));
                }
            }
        }
    }
}

impl Subject {
    fn new(relations: [Relation; 2]) -> Self {
        let pooled = |it: &Relation| PageSource::pooled(Arc::clone(&it.fork), POOL_FRAMES);
        Self {
            name: relations[0].name.clone(),
            // Every row is frozen.
            transactions: Arc::new(Transactions::unknown(MajorVersion::NEWEST)),
            sources: relations.each_ref().map(|it| pooled(it).expect("no pool")),
            files: relations.map(|it| it.files).concat(),
        }
    }

    fn trial<'a>(
        &'a self,
        lab: &'a Lab,
        case: String,
        start: Start,
        limit: u64,
        goal: Option<Goal>,
    ) -> Trial<'a> {
        let state = if start == Start::Cold { State::Cold } else { State::Cached };
        let mut trial = state.trial(case, &self.files).finer(2);
        let options = StreamOptions::new();
        self.scan(&options, true, limit);

        let plain = options.clone().without_look_ahead();
        trial.cell(BASELINE, move || self.time(start, &plain, false, limit));
        let default = trial.cell("default", move || self.time(start, &options, true, limit));
        default.against(BASELINE, Goal::NoLoss);
        if goal.is_some() {
            default.against(BASELINE, goal);
        }
        if matches!(start, Start::Cached | Start::Cold) {
            for &method in lab.methods() {
                let options = StreamOptions::new().io_method(method);
                trial.cell(method.to_string(), move || self.time(start, &options, true, limit));
            }
            // For a few rows, the server's time would be mostly planning on a new connection.
            if let Some(server) = lab.server().filter(|_| limit > 1000) {
                let script = format!(
                    "SET enable_seqscan = off; SET enable_sort = off; SET jit = off;
                     SET max_parallel_workers_per_gather = 0;
                     SELECT count(payload) FROM (SELECT payload FROM {} ORDER BY k LIMIT {limit}) scan",
                    self.name
                );
                server
                    .add_cells(&mut trial, &script, move |row| assert_eq!(row, limit.to_string()));
            }
        }
        trial
    }

    fn time(&self, start: Start, options: &StreamOptions, prefetch: bool, limit: u64) -> Sample {
        if start != Start::Pooled {
            let pools = self.sources.iter().filter_map(PageSource::pool);
            pools.for_each(|pool| pool.invalidate_file(FileId::default()));
        }
        if start == Start::Simulated {
            let disk = SimulatedDisk::new(Profile::CLOUD_VOLUME, 1);
            self.scan(&options.clone().simulated_disk(&disk), prefetch, limit);
            return Sample::reported(disk.elapsed());
        }
        Sample::of(|| self.scan(options, prefetch, limit)).0
    }

    /// Scans in the same way as `pgscan scan --index`.
    fn scan(&self, options: &StreamOptions, prefetch: bool, limit: u64) {
        let [table, index] = self.sources.clone();
        let mut tree = Btree::open(index, &IndexDescriptor::default(), options).expect("no B-tree");
        let leaves = tree.scan(Direction::Forward).prefetch(prefetch);
        let table = Table::new(table, &self.transactions);
        let mut scan = table.fetch(leaves, options).expect("no stream");
        for key in 0..limit as u32 {
            let row = scan.next_row().expect("the files are damaged").expect("too few rows");
            assert_eq!(row.tuple.data()[..4], key.to_le_bytes(), "the rows are out of order");
        }
    }
}
