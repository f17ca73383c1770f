//! Compares small async reads, as a service makes them for each request, with tokio-uring's own.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use futures_util::future::join_all;
use lab::cache::State;
use lab::{Goal, Lab, bare, words};
use readstream::{FileStorage, StreamOptions};
use tokio_uring::buf::BoundedBuf;

use crate::{Data, offset, timed};

const BLOCK: usize = 4096;
const PEER: &str = "read_at";

#[derive(Clone, Copy)]
enum Way {
    /// Each task reuses its buffers, which is the best case for the peer.
    ReadAt,
    Stream,
    OneCall,
    /// A stream that does not know its runtime.
    AnyRuntime,
    /// Like `OneCall`, but the cores share a storage, and so a file descriptor.
    SharedStorage,
    /// Blocking calls, which show the least that the kernel needs for cached data.
    Pread,
}

#[derive(Clone, Copy)]
struct Shape {
    state: State,
    blocks_per_get: usize,
    tasks: usize,
    /// Each core has its own runtime, and they share the tasks.
    cores: usize,
}

pub fn cached(lab: &Lab, case: &str, data: &Data) {
    for (blocks_per_get, cores) in [(1, 1), (8, 1), (1, 2), (8, 2)] {
        measure(lab, case, data, Shape { state: State::Cached, blocks_per_get, tasks: 32, cores });
    }
}

pub fn cold(lab: &Lab, case: &str, data: &Data) {
    measure(lab, case, data, Shape { state: State::Cold, blocks_per_get: 8, tasks: 32, cores: 1 });
}

pub fn direct(lab: &Lab, case: &str, data: &Data) {
    for blocks_per_get in [1, 8] {
        measure(
            lab,
            case,
            data,
            Shape { state: State::Direct, blocks_per_get, tasks: 1, cores: 1 },
        );
    }
}

fn measure(lab: &Lab, case: &str, data: &Data, shape: Shape) {
    if let Err(why) = tokio_uring::Runtime::new(&tokio_uring::builder()) {
        return lab.skip("tokio-uring", why);
    }
    let Shape { state, blocks_per_get, tasks, cores } = shape;
    let mut blocks = Vec::from_iter(0..(offset(data.blocks) / BLOCK as u64) as u32);
    fastrand::Rng::with_seed(1).shuffle(&mut blocks);
    let one_in = match state {
        State::Cached => 1,
        State::Cold => 8,
        State::Direct => 128 / blocks_per_get,
    };
    blocks.truncate(blocks.len() / one_in);
    let expected = blocks.iter().map(|&block| u64::from(block) * BLOCK as u64).sum();
    let open = || Arc::new(FileStorage::open(&data.files[0], BLOCK).expect("cannot open the file"));
    let shared = open();

    let on_one_core = |way: Way, blocks: &[u32]| {
        let flags = if state == State::Direct { nix::libc::O_DIRECT } else { 0 };
        let file = File::options().read(true).custom_flags(flags).open(&data.files[0]);
        let file = file.expect("cannot open the file");
        // The peer's files cannot be shared, so each core opens the file for itself.
        let storage = if matches!(way, Way::SharedStorage) { shared.clone() } else { open() };
        if let Way::Pread = way {
            let mut buffer = bare::buffer(1);
            let read = |&block: &u32| {
                let read =
                    file.read_exact_at(&mut buffer[..BLOCK], u64::from(block) * BLOCK as u64);
                read.map(|()| words::first(&buffer)).expect("cannot read")
            };
            return blocks.iter().map(read).sum();
        }
        tokio_uring::start(async {
            let file = Rc::new(tokio_uring::fs::File::from_std(file));
            let task = |share: &[u32]| {
                let (file, storage, share) = (file.clone(), storage.clone(), share.to_vec());
                tokio_uring::spawn(async move {
                    match way {
                        Way::ReadAt => read_at(&file, &share, blocks_per_get).await,
                        _ => get(way, &storage, &share, shape).await,
                    }
                })
            };
            let tasks = join_all(blocks.chunks(blocks.len().div_ceil(tasks / cores)).map(task));
            tasks.await.into_iter().map(|sum| sum.expect("a task panicked")).sum::<u64>()
        })
    };
    let run = |way: Way| {
        thread::scope(|scope| {
            let shares = blocks.chunks(blocks.len().div_ceil(cores));
            let threads =
                Vec::from_iter(shares.map(|it| scope.spawn(move || on_one_core(way, it))));
            threads.into_iter().map(|thread| thread.join().expect("a thread panicked")).sum()
        })
    };

    let case = format!("{case}, blocks: {blocks_per_get}, tasks: {tasks}, cores: {cores}");
    let mut trial = state.trial(case, &data.files).finer(2).bytes((blocks.len() * BLOCK) as u64);
    trial.cell(PEER, || timed(expected, || run(Way::ReadAt)));
    let one_call = if state == State::Cached { 1.3 } else { 0.95 };
    for (name, way, goal) in [
        ("a stream each", Way::Stream, Some(Goal::Speed(0.95))),
        ("a call each", Way::OneCall, Some(Goal::Speed(one_call))),
        ("a stream each, for any runtime", Way::AnyRuntime, None),
        ("a call each, on one storage", Way::SharedStorage, None),
        ("a bare pread loop", Way::Pread, None),
    ] {
        match way {
            Way::SharedStorage if cores == 1 => continue,
            Way::Pread if state != State::Cached => continue,
            _ => {}
        }
        trial.cell(name, move || timed(expected, || run(way))).against(PEER, goal);
    }
    lab.run(trial);
}

async fn read_at(file: &tokio_uring::fs::File, blocks: &[u32], blocks_per_get: usize) -> u64 {
    let read = async |buffer: Vec<u8>, block: u32| {
        let start = buffer.as_ptr().align_offset(BLOCK);
        let position = u64::from(block) * BLOCK as u64;
        let (len, page) = file.read_at(buffer.slice(start..start + BLOCK), position).await;
        assert_eq!(len.expect("cannot read"), BLOCK);
        (words::first(&page), page.into_inner())
    };
    let (mut sum, mut buffers) = (0, vec![vec![0; 2 * BLOCK]; blocks_per_get]);
    for blocks in blocks.chunks(blocks_per_get) {
        if let [block] = *blocks {
            let (word, buffer) = read(buffers.pop().expect("a buffer"), block).await;
            sum += word;
            buffers.push(buffer);
        } else {
            let reads =
                buffers.drain(..blocks.len()).zip(blocks).map(|(it, &block)| read(it, block));
            for (word, buffer) in join_all(reads).await {
                sum += word;
                buffers.push(buffer);
            }
        }
    }
    sum
}

async fn get(way: Way, storage: &Arc<FileStorage>, blocks: &[u32], shape: Shape) -> u64 {
    let options = StreamOptions::new().direct(shape.state == State::Direct);
    let options = options.tokio_uring(!matches!(way, Way::AnyRuntime));
    let range = |&block: &u32| u64::from(block) * BLOCK as u64..u64::from(block + 1) * BLOCK as u64;
    let mut sum = 0;
    for blocks in blocks.chunks(shape.blocks_per_get) {
        match (way, blocks) {
            (Way::OneCall | Way::SharedStorage, [block]) => {
                let bytes = options.read_range_async(storage.clone(), range(block)).await;
                sum += words::first(&bytes.expect("cannot read"));
            }
            (Way::OneCall | Way::SharedStorage, _) => {
                let all =
                    options.read_ranges_async(storage.clone(), blocks.iter().map(range)).await;
                sum += all.expect("cannot read").iter().map(|it| words::first(it)).sum::<u64>();
            }
            _ => {
                let blocks = blocks.iter().copied();
                let mut pages = options.open_async(storage.clone(), blocks).expect("no stream");
                while let Some(page) = pages.next_page().await.expect("cannot read") {
                    sum += words::first(&page);
                }
            }
        }
    }
    sum
}
