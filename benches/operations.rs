//! Single operations, timed by Criterion. It also counts the allocations of a stream in its stride.

use std::alloc::System;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use criterion::{Criterion, Throughput};
use heapscan::{TableFold, Transactions};
use lab::{BLOCK_SIZE, Built, IndexKind, Lab, Order, Relation, Row, Sample, Table, Trial};
use pagefile::readstream::{AccessClass, BufferPool, FileId, Prewarm, ReadStream, StreamOptions};
use pagefile::{Fold, MajorVersion, Page};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const BLOCKS: u32 = 1024;

lab::main!("Single operations", measure);

fn measure(lab: &Lab) {
    let criterion = Criterion::default().warm_up_time(Duration::from_millis(300));
    let criterion = criterion.measurement_time(Duration::from_secs(1)).nresamples(10_000);
    let mut criterion = criterion.configure_from_args();
    let index = lab.index(IndexKind::Key, 1_000_000, Built::InOrder);
    let hash = lab.index(IndexKind::Hash, lab.size(5000, 1_000_000, 1_000_000), Built::InOrder);
    let [table, _] = lab.table_and_index(Row::One, 5000, Order::Sequential);
    let transactions = Arc::new(Transactions::unknown(MajorVersion::NEWEST));

    checksums(&mut criterion, &index.relation);
    fold(&mut criterion, "btree", &index.relation, index.fold());
    fold(&mut criterion, "hash", &hash.relation, hash.fold());
    fold(&mut criterion, "table", &table, TableFold::new(&transactions));
    pool_hit(lab, &mut criterion, &index.relation);
    cached_page(lab, &mut criterion, &index.relation);
}

fn first_pages(relation: &Relation) -> Vec<u8> {
    let mut pages = std::fs::read(&relation.files[0]).expect("cannot read");
    pages.truncate(16 * BLOCK_SIZE);
    pages
}

fn checksums(criterion: &mut Criterion, relation: &Relation) {
    let (pages, mut group) = (first_pages(relation), criterion.benchmark_group("verify"));
    for count in [1, 16] {
        let pages = &pages[..count * BLOCK_SIZE];
        group.throughput(Throughput::Bytes(pages.len() as u64));
        group.bench_function(format!("{count} pages"), |it| {
            it.iter(|| relation.verify(0, black_box(pages)))
        });
    }
}

fn fold(criterion: &mut Criterion, name: &str, relation: &Relation, mut fold: impl Fold) {
    let pages = first_pages(relation);
    let page = &pages[BLOCK_SIZE..][..BLOCK_SIZE];
    let mut add = || assert!(fold.add(1, Page::parse(black_box(page)).expect("no page")).is_ok());
    criterion.bench_function(&format!("fold/{name}"), |it| it.iter(&mut add));
}

fn pool_hit(lab: &Lab, criterion: &mut Criterion, relation: &Relation) {
    let pool = BufferPool::new(relation.fork.clone(), 2 * BLOCKS as usize).expect("no pool");
    StreamOptions::new()
        .prewarm(&pool, FileId::default(), 0..BLOCKS, Prewarm::Pool)
        .expect("cannot read");
    let mut blocks = (0..BLOCKS).cycle();
    let mut stream = ReadStream::open(&pool, blocks.clone()).expect("no stream");
    let mut direct = || {
        let block = blocks.next().expect("it has no end");
        black_box(pool.get(block, AccessClass::default()).expect("a miss").len());
    };
    let mut streamed =
        || _ = black_box(stream.next_page().expect("no page").expect("no end").len());
    criterion.bench_function("pool hit/direct", |it| it.iter(&mut direct));
    criterion.bench_function("pool hit/stream", |it| it.iter(&mut streamed));

    // Criterion times one after the other, and a machine drifts by more than they differ.
    let (case, hits) =
        ("pool hits, a million, so that ms are ns a hit", lab.size(10, 1_000_000, 1_000_000));
    if lab.wants(case) {
        let mut trial = Trial::new(case).finer(3);
        trial.cell("direct", || Sample::of(|| (0..hits).for_each(|_| direct())).0);
        trial.cell("stream", || Sample::of(|| (0..hits).for_each(|_| streamed())).0);
        lab.run(trial);
    }
}

fn cached_page(lab: &Lab, criterion: &mut Criterion, relation: &Relation) {
    let pages = lab.size(2000, 100_000, 100_000);
    let mut table = Table::new("Allocations", ["method", "order", "pages", "allocations"]);
    for &method in lab.methods() {
        for (order, stride) in [("sequential", 1), ("scattered", 237)] {
            let blocks = (0..BLOCKS).map(|index| index * stride % BLOCKS).cycle();
            let stream = StreamOptions::new().io_method(method).open(relation.fork.clone(), blocks);
            let mut stream = stream.expect("no stream");
            let mut next = || black_box(stream.next_page().expect("no page").expect("no end")[0]);
            criterion
                .bench_function(&format!("cached page/{method}/{order}"), |it| it.iter(&mut next));

            if !lab.wants("allocations") {
                continue;
            }
            (0..pages / 10).for_each(|_| _ = next());
            let region = Region::new(ALLOCATOR);
            (0..pages).for_each(|_| _ = next());
            let allocations = region.change().allocations + region.change().reallocations;
            table.row([
                method.to_string(),
                order.into(),
                pages.to_string(),
                allocations.to_string(),
            ]);
        }
    }
    lab.table(&table);
}
