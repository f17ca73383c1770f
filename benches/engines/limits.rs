//! What streams cost the rest of a service: the delay of its timers, and its memory.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use bytes::Bytes;
use futures_util::future::join_all;
use lab::{BLOCK_SIZE, Lab, Table, cache, words};
use readstream::{FileId, FileStorage, MemoryBudget, StreamOptions};

use crate::{Data, offset};

const MIB: u64 = 1 << 20;
const CHILD_FLAG: &str = "--measure-memory";

/// Reads `count` scattered ranges of `len` bytes with one stream, and returns every `keep`th.
async fn ranges(
    options: &StreamOptions,
    storage: &Arc<FileStorage>,
    count: u64,
    len: u64,
    keep: usize,
) -> Vec<Bytes> {
    let room = storage.byte_count(FileId(0)).saturating_sub(len) / 4096;
    let starts = Vec::from_iter((0..count).map(|_| fastrand::u64(..=room) * 4096));
    let ranges = Vec::from_iter(starts.iter().map(|&start| start..start + len));
    let mut stream = options.open_ranges_async(storage.clone(), ranges).expect("no stream");
    let mut kept = Vec::new();
    for (index, start) in starts.into_iter().enumerate() {
        let bytes = stream.next_range().await.expect("cannot read").expect("a range");
        assert_eq!(words::first(&bytes), start);
        kept.extend((index % keep == keep - 1).then_some(bytes));
    }
    kept
}

/// Reads `blocks` with one stream, and returns every `keep`th page.
async fn pages(
    options: &StreamOptions,
    storage: &Arc<FileStorage>,
    blocks: impl Iterator<Item = u32>,
    keep: u32,
) -> Vec<Bytes> {
    let mut stream = options.open_async(storage.clone(), blocks).expect("no stream");
    let mut kept = Vec::new();
    while let Some(page) = stream.next_page().await.expect("cannot read") {
        assert_eq!(words::first(&page), offset(page.block()));
        kept.extend((page.block() % keep == keep - 1).then(|| page.into_bytes()));
    }
    kept
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().build().expect("no runtime")
}

/// Runs a timer of 1 ms on the same thread as tasks that only read cached data.
pub fn timer(lab: &Lab, _: &str, data: &Data) {
    cache::load(&data.files);
    let columns = ["workload", "tasks", "median ms late", "most ms late", "target", "result"];
    let mut table = Table::new("A timer of 1 ms", columns);
    let (duration, blocks) = (Duration::from_millis(lab.size(20, 1000, 1000)), data.blocks);
    let large = offset(blocks).min(32 * MIB);
    let workloads = [
        ("none", 0, 0),
        ("gets of 8 blocks", 8, 4096),
        ("a scan", 0, 0),
        ("ranges of 1 MiB", 8, MIB),
        ("ranges of 32 MiB", 1, large),
    ];
    for ((name, count, len), tasks) in workloads.into_iter().flat_map(|it| [(it, 1), (it, 32)]) {
        let runtime = runtime();
        for _ in (0..tasks).filter(|_| name != "none") {
            let (options, storage) = (StreamOptions::new(), data.storage.clone());
            runtime.spawn(async move {
                loop {
                    match count {
                        0 => pages(&options, &storage, 0..blocks, u32::MAX).await,
                        _ => ranges(&options, &storage, count, len, usize::MAX).await,
                    };
                }
            });
        }
        let ticks = runtime.spawn(async move {
            let (began, mut late) = (Instant::now(), Vec::new());
            while began.elapsed() < duration {
                let due = Instant::now() + Duration::from_millis(1);
                tokio::time::sleep_until(due.into()).await;
                late.push(due.elapsed().as_secs_f64() * 1000.0);
            }
            late
        });
        let mut late = runtime.block_on(ticks).expect("the timer panicked");
        late.sort_by(f64::total_cmp);
        let [median, most] = [late[late.len() / 2], late[late.len() - 1]];
        let figures = [median, most].map(|it| format!("{it:.2}"));
        let verdict = ["5 ms".to_owned(), lab::verdict(most <= 5.0).into()];
        table.row([name.into(), tasks.to_string()].into_iter().chain(figures).chain(verdict));
    }
    lab.table(&table);
}

const KEEPING: [&str; 4] = [
    "direct gets of 8 blocks, keeping a page of every 64th",
    "a direct scan, keeping every 100th page",
    "a cached scan, keeping every 100th page",
    "cached ranges of 530 kB, keeping all",
];
const MANY_STREAMS: [&str; 2] = ["1,000 direct scans", "1,000 direct streams of ranges of 1 MiB"];

fn status_bytes(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").expect("no status");
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix(field)).expect("no such field");
    1024 * kibibytes.trim_end_matches("kB").trim().parse::<u64>().expect("no number")
}

/// If the arguments are `--measure-memory FILE WORKLOAD`, runs the workload, prints the bytes that
/// it kept and the memory that it took, and returns true.
pub fn run_as_child() -> bool {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let [flag, path, workload] = &arguments[..] else { return false };
    if flag != CHILD_FLAG {
        return false;
    }
    let storage = Arc::new(FileStorage::open(path, BLOCK_SIZE).expect("cannot open the file"));
    let (blocks, cached) = (storage.block_count(FileId(0)), StreamOptions::new());
    let direct = StreamOptions::new().direct(true);
    let budgeted = direct.clone().memory_budget(&MemoryBudget::new(64 << 20));
    let (runtime, before) = (runtime(), status_bytes("VmRSS:"));
    let position = KEEPING.iter().chain(&MANY_STREAMS).position(|it| workload == *it);
    let kept = runtime.block_on(async {
        match position.expect("no such workload") {
            0 => {
                let mut kept = Vec::new();
                for get in 0..blocks / 8 {
                    let mut all = pages(&direct, &storage, get * 8..get * 8 + 8, 1).await;
                    kept.extend(all.pop().filter(|_| get % 64 == 0));
                }
                kept
            }
            1 => pages(&direct, &storage, 0..blocks, 100).await,
            2 => pages(&cached, &storage, 0..blocks, 100).await,
            3 => ranges(&cached, &storage, u64::from(blocks) / 256, 530_000, 1).await,
            many => {
                let task = |index: u32| {
                    let (options, storage) = (budgeted.clone(), storage.clone());
                    let first = index * 31 % (blocks - blocks / 64);
                    tokio::spawn(async move {
                        match many {
                            4 => {
                                pages(&options, &storage, first..first + blocks / 64, u32::MAX)
                                    .await
                            }
                            _ => {
                                ranges(&options, &storage, 4, offset(blocks) / 256, usize::MAX)
                                    .await
                            }
                        }
                    })
                };
                join_all((0..1000).map(task))
                    .await
                    .into_iter()
                    .flat_map(|it| it.expect("a panic"))
                    .collect()
            }
        }
    });
    let after = status_bytes(if kept.is_empty() { "VmHWM:" } else { "VmRSS:" });
    println!("{} {}", kept.iter().map(Bytes::len).sum::<usize>(), after.saturating_sub(before));
    true
}

/// Each workload has its own process, so that it finds no buffers in the caches.
pub fn memory(lab: &Lab, _: &str, data: &Data) {
    let mut table = Table::new("Memory", ["workload", "MiB kept", "MiB taken", "target", "result"]);
    for workload in KEEPING.into_iter().chain(MANY_STREAMS) {
        let mut child = Command::new(env::current_exe().expect("no path of its own"));
        let output =
            child.arg(CHILD_FLAG).arg(&data.files[0]).arg(workload).output().expect("no child");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let text = String::from_utf8_lossy(&output.stdout);
        let (kept, taken) = text.trim().split_once(' ').expect("two numbers");
        let [kept, taken] =
            [kept, taken].map(|it| it.parse::<f64>().expect("a number") / MIB as f64);
        let target = if KEEPING.contains(&workload) { 2.0 * kept + 8.0 } else { 96.0 };
        let figures = [kept, taken, target].map(|it| format!("{it:.1}"));
        table.row(
            [workload.into()]
                .into_iter()
                .chain(figures)
                .chain([lab::verdict(taken <= target).into()]),
        );
    }
    lab.table(&table);
}
