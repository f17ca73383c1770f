//! The time of a page from the kernel's cache, and the allocations of a stream in its stride.

use std::alloc::System;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use readstream::{FileStorage, IoMethod, StreamOptions};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const BLOCKS: u32 = 8192;
const PAGES_COUNTED: u32 = 200_000;

fn steady(criterion: &mut Criterion) {
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(&file, vec![1; BLOCKS as usize * 8192]).unwrap();
    let storage = Arc::new(FileStorage::open(file.path(), 8192).unwrap());

    let mut group = criterion.benchmark_group("cached_page");
    group.throughput(Throughput::Bytes(8192));
    group.warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(2));
    for method in [IoMethod::Sync, IoMethod::Worker, IoMethod::IoUring] {
        for (order, stride) in [("sequential", 1), ("scattered", 1237)] {
            let blocks = (0..BLOCKS).map(|index| index * stride % BLOCKS).cycle();
            let mut stream =
                match StreamOptions::new().io_method(method).open(storage.clone(), blocks) {
                    Ok(stream) => stream,
                    Err(error) => {
                        println!("SKIPPED: {error}");
                        continue;
                    }
                };
            let mut next = || black_box(stream.next_page().unwrap().unwrap()[0]);
            group.bench_function(format!("{method}/{order}"), |bencher| bencher.iter(&mut next));

            (0..BLOCKS).for_each(|_| _ = next());
            let region = Region::new(ALLOCATOR);
            (0..PAGES_COUNTED).for_each(|_| _ = next());
            let change = region.change();
            let allocations = change.allocations + change.reallocations;
            println!("{method}/{order}: {allocations} allocations in {PAGES_COUNTED} pages\n");
        }
    }
    group.finish();
}

criterion_group!(benches, steady);
criterion_main!(benches);
