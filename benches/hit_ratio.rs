//! Experiment 5: the hit ratio of an index's leaves beside its overall one, after Mircea Cadariu
//! (pgsql-hackers, November 2025), and the speed of searches that keep those counts.

use std::cell::LazyCell;
use std::sync::Arc;

use btree_stats::{Btree, Key, PageAccesses};
use fastrand::Rng;
use lab::cache::State;
use lab::{BLOCK_SIZE, Lab, Order, Relation, RowShape, Sample, Table};
use pagefile::readstream::StreamOptions;
use pagefile::{Column, Direction, IndexDescriptor, IndexKey, KeyOrder, KeyType, PageSource};

const POOL_MEBIBYTES: [usize; 6] = [1, 4, 16, 32, 64, 128];
const RANGE_KEYS: u64 = 1000;

/// The first key of a search, and the number of keys.
type Search = (u64, u64);

lab::main!("Experiment 5: the hit ratio of leaves", measure);

fn measure(lab: &Lab) {
    let rows = lab.size(32_000, 3_200_000, 3_200_000);
    let relations = LazyCell::new(|| lab.table_and_index(RowShape::One, rows, Order::Sequential));
    if lab.wants("ratios") {
        hit_ratios(lab, &relations[1], rows);
    }
    let searches = lab.size(100, 20_000, 20_000);
    for (workload, range_percent) in [("point", 0), ("range", 100), ("mixed", 10)] {
        let case = format!("{workload}, {} searches", lab::short(searches));
        if lab.wants(&case) {
            throughput(lab, case, relations.each_ref(), rows, searches, range_percent);
        }
    }
}

fn hit_ratios(lab: &Lab, index: &Relation, rows: u64) {
    let (mut random, lookups) = (Rng::with_seed(1), rows / 16);
    let lists: [(_, Vec<_>); 3] = [
        ("ascending", (1..=rows / 160).map(|i| i * 160 % rows).collect()),
        ("uniform", (0..lookups).map(|_| random.u64(..rows)).collect()),
        ("Zipf", zipf(&mut random, rows, lookups)),
    ];
    let columns = ["keys", "lookups", "pool MiB", "reads", "hits", "overall %", "leaves %"];
    let mut table = Table::new("Hit ratios from a cold pool", columns);
    for (name, keys) in lists {
        let searches: Vec<_> = keys.iter().map(|&key| (key, 1)).collect();
        for mebibytes in POOL_MEBIBYTES {
            let source = pooled(index, mebibytes);
            search(&source, &searches);
            let accesses = PageAccesses::of(source.pool().expect("it is pooled"));
            let reads = accesses.leaf_reads + accesses.internal_reads;
            let hits = accesses.leaf_hits + accesses.internal_hits;
            // The last key is 0. A pool that is smaller than the index has evicted its pages by
            // then.
            if (name, rows, mebibytes) == ("ascending", 3_200_000, 128) {
                assert_eq!((reads, hits), (8776, 51_225), "these are PostgreSQL 18's counts");
            }
            let counts =
                [keys.len() as u64, mebibytes as u64, reads, hits].map(|it| it.to_string());
            let ratios =
                [accesses.hit_ratio(), accesses.leaf_hit_ratio()].map(|it| format!("{it:.2}"));
            table.row([name.into()].into_iter().chain(counts).chain(ratios));
        }
    }
    lab.table(&table);
}

fn throughput(
    lab: &Lab,
    case: String,
    [table, index]: [&Relation; 2],
    rows: u64,
    count: u64,
    range_percent: u64,
) {
    // The keys are scattered by a formula that the server's query can use too.
    let draw = |i| {
        (i * 7_368_787 % (rows - RANGE_KEYS), if i % 100 < range_percent { RANGE_KEYS } else { 1 })
    };
    let searches: &Vec<Search> = &(0..count).map(draw).collect();

    let mut trial = State::Cached.trial(case, &index.files);
    let unpooled = PageSource::from(Arc::clone(&index.fork));
    trial.cell("no pool, so no counts", move || Sample::of(|| search(&unpooled, searches)).0);
    for mebibytes in [4, 128] {
        let source = pooled(index, mebibytes);
        search(&source, searches);
        trial.cell(format!("pool of {mebibytes} MiB"), move || {
            Sample::of(|| search(&source, searches)).0
        });
    }
    if let Some(server) = lab.server() {
        let query = format!(
            "SELECT sum((SELECT count(*) FROM {} WHERE k >= first AND k < first + keys))
             FROM (SELECT (i * 7368787 % {})::int AS first,
                          CASE WHEN i % 100 < {range_percent} THEN {RANGE_KEYS} ELSE 1 END AS keys
                   FROM generate_series(0, {count}::bigint - 1) i) searches;",
            table.name,
            rows - RANGE_KEYS
        );
        let script = format!(
            "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
             SELECT pg_prewarm('{}');\n{query}",
            index.name
        );
        let found = searches.iter().map(|(_, keys)| keys).sum::<u64>().to_string();
        server.add_cells(&mut trial, &script, move |row| assert_eq!(row, found));
    }
    lab.run(trial);
}

fn pooled(index: &Relation, mebibytes: usize) -> PageSource {
    PageSource::pooled(Arc::clone(&index.fork), (mebibytes << 20) / BLOCK_SIZE).expect("no pool")
}

/// Runs the searches, and checks that each key is found exactly once.
fn search(source: &PageSource, searches: &[Search]) {
    let (mut index, mut order) = (IndexDescriptor::default(), IndexKey::default());
    order.order = KeyOrder::Known(KeyType::Int4);
    index.columns.extend(Column::new("k", 23, 4, b'i'));
    index.keys.push(order);
    let mut tree = Btree::open(source.clone(), &index, &StreamOptions::new()).expect("no B-tree");
    let key = |k: u64| Key::new().value((k as i32).to_le_bytes());
    for &(first, keys) in searches {
        let leaves = match keys {
            1 => tree.lookup(&key(first)),
            _ => tree.range(key(first)..key(first + keys), Direction::Forward),
        };
        let found = leaves.expect("a bad key").map(|tids| tids.expect("damage").len() as u64);
        assert_eq!(found.sum::<u64>(), keys);
    }
}

/// The `n`th most popular key comes up in proportion to 1/`n`. Popular keys are not neighbours.
fn zipf(random: &mut Rng, rows: u64, count: u64) -> Vec<u64> {
    let mut by_rank: Vec<_> = (0..rows).collect();
    random.shuffle(&mut by_rank);
    let mut total = 0.0;
    let add = |rank| {
        total += 1.0 / rank as f64;
        total
    };
    let cumulative: Vec<f64> = (1..=rows).map(add).collect();
    let draw = |_| {
        let point = random.f64() * total;
        by_rank[cumulative.partition_point(|&below| below < point)]
    };
    (0..count).map(draw).collect()
}
