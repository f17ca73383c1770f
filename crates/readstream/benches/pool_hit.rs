//! The cost of a pool hit through a stream, beside a direct lookup.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use readstream::{
    AccessClass, BufferPool, FileId, FileStorage, Prewarm, ReadStream, StreamOptions,
};

const BLOCKS: u32 = 1024;

/// Nanoseconds a call.
fn time(mut work: impl FnMut()) -> f64 {
    const CALLS: u32 = 100_000;
    let began = Instant::now();
    (0..CALLS).for_each(|_| work());
    began.elapsed().as_nanos() as f64 / f64::from(CALLS)
}

fn pool_hit(criterion: &mut Criterion) {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(u64::from(BLOCKS) * 8192).unwrap();
    let storage = Arc::new(FileStorage::open(file.path(), 8192).unwrap());
    let pool = BufferPool::new(storage, 2 * BLOCKS as usize).unwrap();
    StreamOptions::new().prewarm(&pool, FileId(0), 0..BLOCKS, Prewarm::Pool).unwrap();

    let mut blocks = (0..BLOCKS).cycle();
    let mut stream = ReadStream::open(&pool, blocks.clone()).unwrap();
    let mut direct = || {
        black_box(pool.get(blocks.next().unwrap(), AccessClass::default()).unwrap().len());
    };
    let mut streamed = || {
        black_box(stream.next_page().unwrap().unwrap().len());
    };

    let mut group = criterion.benchmark_group("pool_hit");
    group.measurement_time(Duration::from_secs(3));
    group.bench_function("direct", |bencher| bencher.iter(&mut direct));
    group.bench_function("stream", |bencher| bencher.iter(&mut streamed));
    group.finish();

    // Criterion times one after the other, and a machine drifts by more than they differ.
    let mut extra: Vec<_> = (0..101).map(|_| time(&mut streamed) - time(&mut direct)).collect();
    extra.sort_by(f64::total_cmp);
    println!("stream minus direct, median of 101 pairs: {:.1} ns (target: 10 or less)", extra[50]);
}

criterion_group!(benches, pool_hit);
criterion_main!(benches);
