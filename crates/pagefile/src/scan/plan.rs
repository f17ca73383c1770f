//! Dividing the work of a scan, and its budgets of memory and open files.

use std::cmp::Reverse;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::{io, iter};

use readstream::{BlockId, BoxError, Caching, Cause, Extent, FileId, Storage, StreamOptions};

use crate::{BlockNumber, Fork, Layout, ScanOptions};

/// 16 MB of 8 kB blocks: long enough for the kernel's read-ahead to get going, short enough for
/// threads to finish together.
const CHUNK_BLOCKS: BlockNumber = 2048;
/// The kernel's read-ahead does nothing for a fork this short, and does not cross into the next.
const SHORT_FORK_BLOCKS: BlockNumber = 128;
/// From this much on, a scan is bulk work. Its larger reads save 5% on cached files.
const BULK_BLOCKS: u64 = 4 * CHUNK_BLOCKS as u64;
/// Opening a file costs about as much as reading this many cached blocks.
const BLOCKS_PER_OPEN: u64 = 8;

/// For all threads together. It leaves room under `ulimit -n 256`.
const OPEN_FILES: usize = 192;
/// Beside those of its queued chunks, a stream may hold a ring and the files that it used last.
const OPEN_FILES_PER_STREAM: usize = 3;
const MAX_THREADS: usize = OPEN_FILES / (OPEN_FILES_PER_STREAM + 1);

/// The blocks that one fold is given.
#[derive(Clone, Debug)]
pub(super) struct Chunk {
    pub fork: usize,
    pub blocks: Range<BlockNumber>,
}

/// Cuts are counted from the start of each segment, so that segments can be read in any order.
fn chunks(index: usize, fork: &Fork) -> impl Iterator<Item = Chunk> + use<> {
    let (end, segment_blocks, mut first) = (fork.block_count(), fork.layout().segment_blocks(), 0);
    iter::from_fn(move || {
        let len = CHUNK_BLOCKS.min(segment_blocks - first % segment_blocks).min(end - first);
        first += len;
        (len > 0).then(|| Chunk { fork: index, blocks: first - len..first })
    })
}

/// Chunks that threads take in turn.
#[derive(Default)]
pub(super) struct Queue {
    chunks: Vec<Chunk>,
    next: AtomicUsize,
}

impl Queue {
    pub fn take(&self) -> Option<&Chunk> {
        self.chunks.get(self.next.fetch_add(1, Ordering::Relaxed))
    }

    pub fn is_empty(&self) -> bool {
        self.next.load(Ordering::Relaxed) >= self.chunks.len()
    }

    pub fn abandon(&self) {
        self.next.store(self.chunks.len(), Ordering::Relaxed);
    }
}

pub(super) struct Plan {
    pub forks: Arc<ForkSet>,
    /// Longest fork first, so that the short ones fill the gaps at the end.
    pub long: Queue,
    pub short: Queue,
    /// The chunks that no read stream can reach. They count in nothing below.
    pub compressed: Vec<Chunk>,
    /// For the streams of the long forks, and of the short ones.
    pub streams: [StreamOptions; 2],
    pub threads: usize,
    /// The most chunks that one stream may have queued, as each can hold a file open.
    pub chunks_ahead: usize,
    pub total_bytes: u64,
    pub done_bytes: AtomicU64,
}

impl Plan {
    pub fn new(forks: &[Arc<Fork>], options: &ScanOptions) -> Self {
        let block_size = forks.first().map_or(Layout::default(), |it| it.layout()).block_size();
        assert!(forks.iter().all(|fork| fork.block_size() == block_size), "block sizes differ");
        let (mut long, mut short, mut compressed) = (Queue::default(), Queue::default(), vec![]);
        for (index, fork) in forks.iter().enumerate() {
            let queue = if fork.block_count() > SHORT_FORK_BLOCKS { &mut long } else { &mut short };
            for chunk in chunks(index, fork) {
                match fork.in_compressed(chunk.blocks.start) {
                    Some(_) => compressed.push(chunk),
                    None => queue.chunks.push(chunk),
                }
            }
        }
        long.chunks.sort_by_key(|chunk| Reverse(forks[chunk.fork].block_count()));

        let blocks: u64 =
            long.chunks.iter().chain(&short.chunks).map(|it| it.blocks.len() as u64).sum();
        let work = blocks + short.chunks.len() as u64 * BLOCKS_PER_OPEN;
        let scattered = options.stream.clone().full_scan(true).open_files(1).sequential(false);
        let sequential = scattered.clone().sequential(true);
        let sequential =
            if blocks >= BULK_BLOCKS { sequential.maintenance(true) } else { sequential };
        let affordable = options.memory_limit / sequential.largest_read_bytes(block_size).max(1);
        let threads = match affordable.min(work.div_ceil(CHUNK_BLOCKS.into()) as usize) {
            ..=1 => 1,
            useful => useful.min(MAX_THREADS).min(options.most_threads()),
        };
        Self {
            forks: Arc::new(ForkSet { forks: forks.to_vec(), block_size }),
            long,
            short,
            compressed,
            streams: [sequential, scattered]
                .map(|it| it.memory_limit(options.memory_limit / threads)),
            threads,
            chunks_ahead: OPEN_FILES / threads - OPEN_FILES_PER_STREAM,
            total_bytes: blocks * block_size as u64,
            done_bytes: AtomicU64::new(0),
        }
    }
}

/// Forks as the files of one storage.
pub(super) struct ForkSet {
    forks: Vec<Arc<Fork>>,
    block_size: usize,
}

impl ForkSet {
    #[inline]
    pub fn get(&self, file: FileId) -> &Fork {
        &self.forks[file.0 as usize]
    }
}

impl Storage for ForkSet {
    fn block_size(&self) -> usize {
        self.block_size
    }

    fn refresh(&self, file: FileId) -> io::Result<BlockNumber> {
        Ok(self.get(file).block_count())
    }

    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause> {
        self.get(block.file).locate(block.number.into(), caching)
    }

    fn path(&self, block: BlockId) -> PathBuf {
        self.get(block.file).path(block.number.into())
    }

    fn check(&self, first: BlockId, pages: &[u8], reject: &mut dyn FnMut(BlockNumber, BoxError)) {
        self.get(first.file).check(first.number.into(), pages, reject);
    }
}
