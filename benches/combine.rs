//! Experiment 2: three consumers of a stream over the combine limits, after pganalyze's "Waiting for
//! Postgres 17: Streaming I/O for sequential scans & ANALYZE".
//!
//! `count(*)`, `ANALYZE`'s sample and `pg_prewarm` into a pool, of a table of integers, on one thread.

use std::cell::LazyCell;
use std::num::NonZeroUsize;
use std::sync::Arc;

use heapscan::{SampleOptions, Table, Transactions};
use lab::cache::State;
use lab::{BLOCK_SIZE, Lab, Order, Plot, Relation, RowShape, Sample};
use pagefile::readstream::{AccessClass, BufferPool, FileId, Prewarm, StreamOptions};
use pagefile::{MajorVersion, ScanOptions};

const LIMITS: [u32; 8] = [1, 2, 4, 8, 16, 32, 64, 128];

#[derive(Clone, Copy)]
enum Consumer {
    Count,
    Sample,
    Prewarm,
}

struct Subject {
    relation: Relation,
    rows: u64,
    table: Table,
    pool: BufferPool,
}

lab::main!("Experiment 2: combined reads", measure);

fn measure(lab: &Lab) {
    let rows = lab.size(50_000, 2_000_000, 10_000_000);
    let subject = LazyCell::new(|| {
        let [relation, _] = lab.table_and_index(RowShape::One, rows, Order::Sequential);
        Subject::new(relation, rows)
    });
    let consumers =
        [("count", Consumer::Count), ("sample", Consumer::Sample), ("prewarm", Consumer::Prewarm)];
    for state in State::ALL {
        let title = format!("Throughput by combine limit, {state}");
        let mut plot = Plot::new(title, "io_combine_limit, in blocks", "MiB/s").doubling();
        for (name, consumer) in consumers {
            let case = format!("{name}, {} rows, {state}", lab::short(rows));
            if lab.wants(&case) {
                plot.line(name, compare(lab, case, &subject, consumer, state));
            }
        }
        lab.plot(&plot);
    }
}

/// Returns the throughput at each limit.
fn compare(
    lab: &Lab,
    case: String,
    subject: &Subject,
    consumer: Consumer,
    state: State,
) -> [(f64, f64); 8] {
    let mut trial = state
        .trial(case, &subject.relation.files)
        .bytes(subject.blocks(consumer) * BLOCK_SIZE as u64);
    let options = StreamOptions::new().direct(state == State::Direct);
    let plain = options.clone().without_look_ahead().io_combine_limit(1);
    trial.cell("one read per block", move || subject.time(consumer, &plain));
    for limit in LIMITS {
        let options = options.clone().io_combine_limit(limit);
        trial.cell(format!("limit {limit}"), move || subject.time(consumer, &options));
    }
    if let Some(server) = lab.server().filter(|_| state != State::Direct) {
        let (name, blocks) = (&subject.relation.name, subject.relation.fork.block_count());
        let (script, answer) = match consumer {
            Consumer::Count => (
                format!("SET max_parallel_workers_per_gather = 0;\nSELECT count(*) FROM {name}"),
                subject.rows.to_string(),
            ),
            Consumer::Sample => (format!("ANALYZE {name}"), String::new()),
            Consumer::Prewarm => (format!("SELECT pg_prewarm('{name}')"), blocks.to_string()),
        };
        server.add_cells(&mut trial, &script, move |row| assert_eq!(row, answer));
    }
    let outcome = lab.run(trial);
    LIMITS.map(|limit| (limit.into(), outcome.throughput(&format!("limit {limit}"))))
}

impl Subject {
    fn new(relation: Relation, rows: u64) -> Self {
        // Every row is frozen.
        let transactions = Arc::new(Transactions::unknown(MajorVersion::NEWEST));
        let table = Table::new(Arc::clone(&relation.fork), &transactions);
        let frames = relation.fork.block_count() as usize;
        let pool = BufferPool::new(relation.fork.clone(), frames).expect("no pool");
        Self { relation, rows, table, pool }
    }

    /// Returns the number of blocks that are read. The sample has the same share of the rows as
    /// `ANALYZE`'s 30,000 of 10 million, and reads one block for each row.
    fn blocks(&self, consumer: Consumer) -> u64 {
        match consumer {
            Consumer::Sample => self.rows * 3 / 1000,
            Consumer::Count | Consumer::Prewarm => self.relation.fork.block_count().into(),
        }
    }

    fn time(&self, consumer: Consumer, options: &StreamOptions) -> Sample {
        match consumer {
            Consumer::Count => {
                let options =
                    ScanOptions::new().stream_options(options.clone()).threads(NonZeroUsize::MIN);
                let (sample, counted) = Sample::of(|| self.table.count(&options));
                let (counted, io) = counted.expect("cannot count");
                assert_eq!(counted.fold.rows(), self.rows);
                sample.system_calls(io.counters.system_calls)
            }
            Consumer::Sample => {
                let wanted = SampleOptions::new(self.blocks(consumer)).seed(1);
                let (sample, taken) = Sample::of(|| self.table.sample(&wanted, options));
                let taken = taken.expect("cannot sample");
                // All blocks but the last have the same number of rows.
                assert!(taken.estimated_live_rows.abs_diff(self.rows) < self.rows / 100);
                assert_eq!(u64::from(taken.sampled_blocks), self.blocks(consumer));
                sample.system_calls(taken.io.counters.system_calls)
            }
            Consumer::Prewarm => {
                let (file, mut blocks) = (FileId::default(), 0..self.relation.fork.block_count());
                self.pool.invalidate_file(file);
                let load = || options.prewarm(&self.pool, file, blocks.clone(), Prewarm::Pool);
                let (sample, loaded) = Sample::of(load);
                loaded.expect("cannot prewarm");
                assert!(blocks.all(|block| self.pool.get(block, AccessClass::default()).is_some()));
                sample
            }
        }
    }
}
