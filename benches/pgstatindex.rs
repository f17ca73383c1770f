//! Experiment 3: index statistics through a stream, compared with one read per block. It follows
//! Xuneng Zhou (pgsql-hackers, October 2025).
//!
//! Every cell verifies checksums and computes the same statistics. The cell `default` uses pgscan's
//! defaults, and so every CPU. The others use one thread, as the server does.

use std::cell::{LazyCell, OnceCell};
use std::num::NonZeroUsize;

use btree_stats::IndexFold;
use futures_lite::future;
use lab::cache::State;
use lab::{Built, Goal, Index, IndexKind, Lab, Sample, Trial, bare};
use pagefile::readstream::{
    AccessClass, AsyncReadStream, BlockSource, BufferPool, FileId, IoMethod, Prewarm, StreamOptions,
};
use pagefile::{Fold, Page, ScanOptions};

const BASELINE: &str = "one read per block";

lab::main!("Experiment 3: pgstatindex on the read stream", measure);

fn measure(lab: &Lab) {
    if let Some(index) = lab.own_index() {
        return in_each_state(lab, "own", || index);
    }
    use IndexKind::{Float, Hash, Key, Three, Timestamp};
    let sizes: &[u64] =
        lab.size(&[5000], &[1_000_000, 10_000_000], &[1_000_000, 10_000_000, 50_000_000]);
    for &rows in sizes {
        for kind in [Key, Timestamp, Float, Three, Hash] {
            for built in [Built::InOrder, Built::ByRandomInserts] {
                // Generated indexes on timestamps and floats equal the one on keys, and a generated
                // hash index does not depend on the order of inserts.
                let is_quick = match (kind, built) {
                    (Key, Built::InOrder) => true,
                    (Key, _) | (Three | Hash, Built::InOrder) => rows <= 1_000_000,
                    _ => false,
                };
                if lab.size(is_quick || lab.has_peers() && built == Built::InOrder, is_quick, true)
                {
                    let name = format!("{kind}, {} rows, {built}", lab::short(rows));
                    in_each_state(lab, &name, || lab.index(kind, rows, built));
                }
            }
        }
    }
}

fn in_each_state(lab: &Lab, name: &str, build: impl FnOnce() -> Index) {
    let built = OnceCell::new();
    let index = LazyCell::new(|| built.get_or_init(build));
    for state in State::ALL {
        let case = format!("{name}, {state}");
        if lab.wants(&case) {
            from_files(lab, case, &index, state);
        }
    }
    let case = format!("{name}, pooled");
    if lab.wants(&case) {
        from_pool(lab, case, &index);
    }
    built.get().inspect(|index| lab.discard(index));
}

fn from_files(lab: &Lab, case: String, index: &Index, state: State) {
    let (fork, options) =
        (&index.relation.fork, StreamOptions::new().direct(state == State::Direct));
    let for_tasks = &options.clone().full_scan(true).sequential(true);
    let mut trial = state.trial(case, &index.relation.files).bytes(fork.size());
    trial.cell(BASELINE, || time(index, || by_single_reads(index, state)));

    let scan = |options: StreamOptions| ScanOptions::new().stream_options(options);
    let alone = |options| scan(options).threads(NonZeroUsize::MIN);
    for (name, scan) in [("default", scan(options.clone())), ("auto", alone(options.clone()))] {
        let cell = trial.cell(name, move || time(index, || by_scan(index, &scan)));
        cell.against(BASELINE, Goal::NoLoss).against("PostgreSQL", None);
        if state == State::Direct {
            cell.against(BASELINE, Goal::Speed(5.0));
        }
    }
    let published =
        options.clone().io_method(IoMethod::Worker).io_combine_limit(16).io_concurrency(500);
    let methods = lab.methods().iter().map(|&it| (it.to_string(), options.clone().io_method(it)));
    for (name, options) in methods.chain([("worker, limit 16, concurrency 500".into(), published)])
    {
        let scan = alone(options);
        trial.cell(name, move || time(index, || by_scan(index, &scan)));
    }

    let blocks = || 0..fork.block_count();
    for &method in lab.methods().iter().filter(|&&it| it != IoMethod::Sync) {
        let options = for_tasks.clone().io_method(method);
        trial.cell(format!("async, {method}"), move || {
            let open = || options.open_async(fork.clone(), blocks()).expect("no stream");
            time(index, || future::block_on(by_task(index, open())))
        });
    }
    if let Some(server) = index.server(lab).filter(|_| state != State::Direct) {
        let script = format!("SET effective_io_concurrency = 500;\n{}", index.query());
        server.add_cells(&mut trial, &script, |row| index.check_text(row));
    }
    lab.run(trial);
}

/// With every page in a buffer pool, a stream can only add to the cost of looking them up.
fn from_pool(lab: &Lab, case: String, index: &Index) {
    let (fork, options) = (&index.relation.fork, StreamOptions::new());
    let pool = BufferPool::new(fork.clone(), fork.block_count() as usize).expect("no pool");
    let blocks = || 0..fork.block_count();
    options.prewarm(&pool, FileId::default(), blocks(), Prewarm::Pool).expect("cannot prewarm");

    let by_lookups = || {
        let mut fold = index.fold();
        for block in blocks() {
            add(&mut fold, block, &pool.get(block, AccessClass::default()).expect("a miss"));
        }
        (fold, Some(0))
    };
    let by_stream = || {
        let (mut fold, mut stream) =
            (index.fold(), options.open(&pool, blocks()).expect("no stream"));
        while let Some(page) = stream.next_page().expect("cannot read") {
            add(&mut fold, page.block(), &page);
        }
        (fold, Some(stream.counters().system_calls))
    };
    let mut trial = Trial::new(case).bytes(fork.size());
    trial.cell("one lookup per block", || time(index, by_lookups));
    trial.cell("default", || time(index, by_stream)).against("one lookup", Goal::NoLoss);
    lab.run(trial);
}

/// A fold of the whole index, and the system calls that reading it took, if they are known.
type Answer = (IndexFold, Option<u64>);

fn time(index: &Index, work: impl FnOnce() -> Answer) -> Sample {
    let (sample, (fold, calls)) = Sample::of(work);
    index.check(&fold);
    calls.map_or(sample, |calls| sample.system_calls(calls))
}

#[inline]
fn add(fold: &mut IndexFold, block: u32, page: &[u8]) {
    fold.add(block, Page::parse(page).expect("no page")).expect("no page of this index");
}

fn by_single_reads(index: &Index, state: State) -> Answer {
    let (relation, mut page, mut fold) = (&index.relation, bare::buffer(1), index.fold());
    let files = relation.open_files(state);
    for block in 0..relation.fork.block_count() {
        bare::read(&files, block, &mut page);
        relation.verify(block, &page);
        add(&mut fold, block, &page);
    }
    (fold, Some(relation.fork.block_count().into()))
}

fn by_scan(index: &Index, options: &ScanOptions) -> Answer {
    let (folded, io) = index.relation.fork.scan(options, || index.fold()).expect("cannot scan");
    (folded.fold, Some(io.counters.system_calls))
}

async fn by_task(index: &Index, mut stream: AsyncReadStream<impl BlockSource>) -> Answer {
    let mut fold = index.fold();
    while let Some(page) = stream.next_page().await.expect("cannot read") {
        add(&mut fold, page.block(), &page);
    }
    (fold, None)
}
