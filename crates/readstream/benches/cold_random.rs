//! Random direct reads through a stream, beside fio's io_uring engine at the same depth.
//!
//! `READSTREAM_BENCH_DIR` puts the 1 GiB file on another disk.

use std::hint::black_box;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, iter};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use readstream::{FileStorage, IoMethod, StreamOptions};

const PAIRS: usize = 9;
const PAIR_TIME: Duration = Duration::from_secs(1);

fn fio_reads_per_second(path: &Path, depth: u32) -> Option<f64> {
    let output = Command::new("fio")
        .args(["--name=peer", "--readonly", "--rw=randread", "--bs=8k", "--direct=1"])
        .args(["--ioengine=io_uring", "--norandommap", "--randrepeat=0", "--gtod_reduce=1"])
        .args(["--time_based", "--output-format=terse"])
        .arg(format!("--runtime={}ms", PAIR_TIME.as_millis()))
        .arg(format!("--iodepth={depth}"))
        .arg(format!("--filename={}", path.display()))
        .output();
    // The eighth field of the terse format is the read IOPS.
    String::from_utf8(output.ok()?.stdout).ok()?.split(';').nth(7)?.parse().ok()
}

fn cold_random(criterion: &mut Criterion) {
    let is_measuring = env::args().any(|argument| argument == "--bench");
    let blocks: u32 = if is_measuring { 131_072 } else { 1024 };
    let directory =
        env::var_os("READSTREAM_BENCH_DIR").unwrap_or(env!("CARGO_TARGET_TMPDIR").into());
    let mut file = tempfile::NamedTempFile::new_in(directory).unwrap();
    let mut megabyte = vec![0; 1 << 20];
    for _ in 0..blocks / 128 {
        fastrand::fill(&mut megabyte);
        file.write_all(&megabyte).unwrap();
    }
    file.as_file().sync_all().unwrap();
    let storage = Arc::new(FileStorage::open(file.path(), 8192).unwrap());

    let mut group = criterion.benchmark_group("cold_random");
    group.throughput(Throughput::Elements(1));
    group.warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(2));
    for depth in [4, 16, 64] {
        let options =
            StreamOptions::new().io_method(IoMethod::IoUring).direct(true).io_concurrency(depth);
        let random = iter::repeat_with(|| fastrand::u32(..blocks));
        let mut stream = match options.open(storage.clone(), random) {
            Ok(stream) => stream,
            Err(error) => return println!("SKIPPED: {error}"),
        };
        stream.next_page().unwrap();
        if let Some(fallback) = stream.fallbacks().first() {
            return println!("SKIPPED: {fallback}");
        }
        group.bench_function(format!("depth_{depth}"), |bencher| {
            bencher.iter(|| black_box(stream.next_page().unwrap().unwrap()[0]));
        });
        if !is_measuring {
            continue;
        }
        let pair = |_| {
            let theirs = fio_reads_per_second(file.path(), depth)?;
            // Reads, not pages: a repeat that shares a read would flatter the stream.
            let (began, before) = (Instant::now(), stream.counters().reads);
            while began.elapsed() < PAIR_TIME {
                (0..64).for_each(|_| drop(stream.next_page().unwrap()));
            }
            let ours = (stream.counters().reads - before) as f64 / began.elapsed().as_secs_f64();
            Some((ours / theirs * 100.0, ours, theirs))
        };
        let Some(mut pairs) = (0..PAIRS).map(pair).collect::<Option<Vec<_>>>() else {
            println!("SKIPPED the comparison: fio is not installed, or failed\n");
            continue;
        };
        pairs.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (percent, ours, theirs) = pairs[PAIRS / 2];
        println!(
            "depth {depth}, median of {PAIRS} pairs: {percent:.0}% of fio ({ours:.0} and {theirs:.0} \
             reads a second; target: 90%)\n"
        );
    }
    group.finish();
}

criterion_group!(benches, cold_random);
criterion_main!(benches);
