//! Single operations, timed by Criterion. It also counts the allocations of a stream that is under way.

use std::alloc::System;
use std::cell::LazyCell;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use criterion::{Criterion, Throughput};
use heapscan::{TableFold, Transactions};
use lab::{BLOCK_SIZE, Built, IndexKind, Lab, Order, Relation, RowShape, Table};
use pagefile::readstream::{
    AccessClass, BufferPool, FileId, IoMethod, Prewarm, ReadStream, StreamOptions,
};
use pagefile::{Fold, MajorVersion, Page};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const BLOCKS: u32 = 1024;

lab::main!("Single operations", measure);

fn measure(lab: &Lab) {
    let criterion = Criterion::default().warm_up_time(Duration::from_millis(300));
    let criterion = criterion.measurement_time(Duration::from_secs(1)).nresamples(10_000);
    // The lab applies the filters, and lists the cases.
    let criterion = &mut criterion.configure_from_args().with_filter("");
    let index = LazyCell::new(|| lab.index(IndexKind::Key, 1_000_000, Built::InOrder));

    for count in [1, 16].into_iter().filter(|count| lab.wants(&format!("verify/{count} pages"))) {
        checksums(criterion, &index.relation, count);
    }
    if lab.wants("fold/btree") {
        fold(criterion, "btree", &index.relation, index.fold());
    }
    if lab.wants("fold/hash") {
        let hash = lab.index(IndexKind::Hash, lab.size(5000, 1_000_000, 1_000_000), Built::InOrder);
        fold(criterion, "hash", &hash.relation, hash.fold());
    }
    if lab.wants("fold/table") {
        let [table, _] = lab.table_and_index(RowShape::One, 5000, Order::Sequential);
        let transactions = Arc::new(Transactions::unknown(MajorVersion::NEWEST));
        fold(criterion, "table", &table, TableFold::new(&transactions));
    }
    for way in ["direct", "stream"].into_iter().filter(|way| lab.wants(&format!("pool hit/{way}")))
    {
        pool_hit(criterion, &index.relation, way);
    }
    let mut table = Table::new("Allocations", ["method", "order", "pages", "allocations"]);
    for &method in lab.methods() {
        for (order, stride) in [("sequential", 1), ("scattered", 237)] {
            let name = format!("cached page/{method}/{order}");
            if lab.wants(&name) {
                let pages = lab.size(2000, 100_000, 100_000);
                let allocations =
                    cached_page(criterion, &name, &index.relation, method, stride, pages);
                table.row([
                    method.to_string(),
                    order.into(),
                    pages.to_string(),
                    allocations.to_string(),
                ]);
            }
        }
    }
    lab.table(&table);
}

fn first_pages(relation: &Relation) -> Vec<u8> {
    let mut pages = std::fs::read(&relation.files[0]).expect("cannot read");
    pages.truncate(16 * BLOCK_SIZE);
    pages
}

fn checksums(criterion: &mut Criterion, relation: &Relation, count: usize) {
    let pages = &first_pages(relation)[..count * BLOCK_SIZE];
    let mut group = criterion.benchmark_group("verify");
    group.throughput(Throughput::Bytes(pages.len() as u64));
    group.bench_function(format!("{count} pages"), |it| {
        it.iter(|| relation.verify(0, black_box(pages)))
    });
}

fn fold(criterion: &mut Criterion, name: &str, relation: &Relation, mut fold: impl Fold) {
    let pages = first_pages(relation);
    let page = &pages[BLOCK_SIZE..][..BLOCK_SIZE];
    let mut add = || assert!(fold.add(1, Page::parse(black_box(page)).expect("no page")).is_ok());
    criterion.bench_function(&format!("fold/{name}"), |it| it.iter(&mut add));
}

fn pool_hit(criterion: &mut Criterion, relation: &Relation, way: &str) {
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
    criterion.bench_function(&format!("pool hit/{way}"), |it| match way {
        "direct" => it.iter(&mut direct),
        _ => it.iter(&mut streamed),
    });
}

/// Also returns the number of allocations for `pages` more pages.
fn cached_page(
    criterion: &mut Criterion,
    name: &str,
    relation: &Relation,
    method: IoMethod,
    stride: u32,
    pages: u32,
) -> usize {
    let blocks = (0..BLOCKS).map(|index| index * stride % BLOCKS).cycle();
    let stream = StreamOptions::new().io_method(method).open(relation.fork.clone(), blocks);
    let mut stream = stream.expect("no stream");
    let mut next = || black_box(stream.next_page().expect("no page").expect("no end")[0]);
    criterion.bench_function(name, |it| it.iter(&mut next));

    (0..pages / 10).for_each(|_| _ = next());
    let region = Region::new(ALLOCATOR);
    (0..pages).for_each(|_| _ = next());
    region.change().allocations + region.change().reallocations
}
