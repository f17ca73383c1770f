//! Dividing the work of a scan, and its budgets of memory and open files.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, iter};

use readstream::{BlockId, BoxError, Caching, Cause, Extent, FileId, Storage, StreamOptions};

use crate::span::Container;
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

/// Work that threads take in turn.
pub(super) struct Queue<T> {
    items: Vec<T>,
    next: AtomicUsize,
}

impl<T> Queue<T> {
    fn new(items: Vec<T>) -> Self {
        Self { items, next: AtomicUsize::new(0) }
    }

    pub fn take(&self) -> Option<&T> {
        self.items.get(self.next.fetch_add(1, Ordering::Relaxed))
    }

    pub fn is_empty(&self) -> bool {
        self.next.load(Ordering::Relaxed) >= self.items.len()
    }

    fn abandon(&self) {
        self.next.store(self.items.len(), Ordering::Relaxed);
    }
}

/// The chunks that need one container, in the order in which they lie there.
pub(super) struct Packed {
    pub container: Arc<dyn Container>,
    /// Each with the range of the container that it needs.
    pub chunks: Vec<(Chunk, Range<u64>)>,
}

pub(super) struct Plan {
    pub forks: Arc<ForkSet>,
    /// The scan's options, with its meter.
    pub options: ScanOptions,
    /// These are taken first, the largest one first, as no other thread can share in a container.
    pub packed: Queue<Packed>,
    /// Longest fork first, so that the short ones fill the gaps at the end. Each item is a range of
    /// `chunks`: one chunk, or all of a segment if that must be read in order.
    pub long: Queue<Range<usize>>,
    pub short: Queue<Range<usize>>,
    pub chunks: Vec<Chunk>,
    /// For the streams of the long forks, and of the short ones.
    pub streams: [StreamOptions; 2],
    pub threads: usize,
    /// The most chunks that one stream may have queued, as each can hold a file open.
    pub chunks_ahead: usize,
    /// How many more threads the options allow than are at work.
    spare_threads: AtomicUsize,
    threads_lent: AtomicUsize,
}

impl Plan {
    pub fn new(forks: &[Arc<Fork>], options: &ScanOptions) -> Self {
        let block_size = forks.first().map_or(Layout::default(), |it| it.layout()).block_size();
        assert!(forks.iter().all(|fork| fork.block_size() == block_size), "block sizes differ");
        let (chunks, packed) = divide(forks);
        let (mut long, short): (Vec<_>, Vec<_>) = items(&chunks, forks, options.segments_in_order)
            .partition(|item| forks[chunks[item.start].fork].block_count() > SHORT_FORK_BLOCKS);
        long.sort_by_key(|item| Reverse(forks[chunks[item.start].fork].block_count()));

        let blocks: u64 = chunks.iter().map(|it| it.blocks.len() as u64).sum();
        let work = blocks + short.len() as u64 * BLOCKS_PER_OPEN;
        let scattered =
            options.per_stream().clone().full_scan(true).open_files(1).sequential(false);
        let sequential = scattered.clone().sequential(true);
        let sequential =
            if blocks >= BULK_BLOCKS { sequential.maintenance(true) } else { sequential };
        let affordable = options.memory_limit / sequential.largest_read_bytes(block_size).max(1);
        let useful = work.div_ceil(CHUNK_BLOCKS.into()) as usize + packed.len();
        // Asking for the number of CPUs costs more than a small scan.
        let most_threads = match affordable.min(useful) {
            ..=1 if packed.is_empty() => 1,
            _ if packed.iter().any(|it| it.container.is_remote()) => {
                options.threads_for_waiting().min(MAX_THREADS)
            }
            _ => options.most_threads().min(MAX_THREADS),
        };
        let threads = affordable.min(useful).clamp(1, most_threads);

        // Latency is hidden only if each stream has room for the reads that the backend asks for.
        let remote = chunks
            .iter()
            .filter_map(|it| forks[it.fork].place_of(it.blocks.start).0.remote_reads());
        let remote_bytes = remote.max().map_or(0, |(size, depth)| size * depth.max(4) as usize);
        let stream_bytes = options.memory_limit.max(remote_bytes) / threads;
        let stored_bytes: u64 = packed.iter().map(|it| it.container.stored_size()).sum();
        let options = options.metered(blocks * block_size as u64 + stored_bytes);
        if !packed.is_empty() {
            options.announce_start();
        }
        Self {
            forks: Arc::new(ForkSet { forks: forks.to_vec(), block_size }),
            options,
            packed: Queue::new(packed),
            long: Queue::new(long),
            short: Queue::new(short),
            chunks,
            streams: [sequential, scattered].map(|it| it.memory_limit(stream_bytes)),
            threads,
            chunks_ahead: OPEN_FILES / threads - OPEN_FILES_PER_STREAM,
            spare_threads: AtomicUsize::new(most_threads - threads),
            threads_lent: AtomicUsize::new(0),
        }
    }

    /// After a failure the other threads should not read the rest for nothing.
    pub fn abandon(&self) {
        self.packed.abandon();
        self.long.abandon();
        self.short.abandon();
    }

    /// Notes that a thread has run out of work.
    pub fn return_thread(&self) {
        self.spare_threads.fetch_add(1, Ordering::Relaxed);
    }

    /// Whether the caller may start one more thread, until it calls [`Self::return_thread`].
    pub fn borrow_thread(&self) -> bool {
        let take = |spare: usize| spare.checked_sub(1);
        let taken = self.spare_threads.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        self.threads_lent.fetch_max(taken.is_ok().into(), Ordering::Relaxed);
        taken.is_ok()
    }

    /// One if a thread was ever borrowed.
    pub fn threads_lent(&self) -> usize {
        self.threads_lent.load(Ordering::Relaxed)
    }
}

/// Returns the chunks that a read stream can reach, and the others by container.
fn divide(forks: &[Arc<Fork>]) -> (Vec<Chunk>, Vec<Packed>) {
    let (mut free, mut packed) = (Vec::with_capacity(forks.len()), HashMap::new());
    for (index, fork) in forks.iter().enumerate() {
        for chunk in chunks(index, fork) {
            let (span, start) = fork.place_of(chunk.blocks.start);
            let end = start + (chunk.blocks.len() * fork.block_size()) as u64;
            let Some((container, range)) = span.packed_range(start..end) else {
                free.push(chunk);
                continue;
            };
            let new = || Packed { container: Arc::clone(container), chunks: Vec::new() };
            let all = packed.entry(Arc::as_ptr(container).addr()).or_insert_with(new);
            all.chunks.push((chunk, range));
        }
    }
    let mut packed: Vec<_> = packed.into_values().collect();
    packed.iter_mut().for_each(|it| it.chunks.sort_by_key(|(_, range)| range.start));
    packed.sort_by_key(|it| Reverse(it.container.stored_size()));
    (free, packed)
}

/// Groups `chunks` into the items of a queue.
fn items(
    chunks: &[Chunk],
    forks: &[Arc<Fork>],
    by_segment: bool,
) -> impl Iterator<Item = Range<usize>> {
    let are_together = move |_: &Chunk, next: &Chunk| {
        by_segment && !next.blocks.start.is_multiple_of(forks[next.fork].layout().segment_blocks())
    };
    chunks.chunk_by(are_together).scan(0, |end, group| {
        *end += group.len();
        Some(*end - group.len()..*end)
    })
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
