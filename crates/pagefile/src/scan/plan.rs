//! Divides a scan's work, memory and open files among its threads.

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

/// A chunk is 16 MB with the usual block size. That is long enough for the kernel's read-ahead to
/// take effect, and short enough that the threads finish at about the same time.
const CHUNK_BLOCKS: BlockNumber = 2048;
/// The kernel's read-ahead does not help a fork this short, because it stops at the end of each
/// file.
const SHORT_FORK_BLOCKS: BlockNumber = 128;
/// A scan of at least this many blocks uses larger reads, which save 5% on cached files.
const BULK_BLOCKS: u64 = 4 * CHUNK_BLOCKS as u64;
/// Opening a file costs about as much as reading this many cached blocks.
const BLOCKS_PER_OPEN: u64 = 8;

/// The maximum for all threads together. It stays below `ulimit -n 256`.
const OPEN_FILES: usize = 192;
/// In addition to the files of its queued chunks, a stream may keep open an io_uring ring and the
/// files that it used last.
const OPEN_FILES_PER_STREAM: usize = 3;
const MAX_THREADS: usize = OPEN_FILES / (OPEN_FILES_PER_STREAM + 1);

/// The range of blocks that goes into one fold.
#[derive(Clone, Debug)]
pub(super) struct Chunk {
    pub fork: usize,
    pub blocks: Range<BlockNumber>,
}

/// Cuts a fork into chunks. No chunk crosses a segment boundary, so segments can be read in any
/// order.
fn chunks(index: usize, fork: &Fork) -> impl Iterator<Item = Chunk> + use<> {
    let (end, segment_blocks, mut first) = (fork.block_count(), fork.layout().segment_blocks(), 0);
    iter::from_fn(move || {
        let len = CHUNK_BLOCKS.min(segment_blocks - first % segment_blocks).min(end - first);
        first += len;
        (len > 0).then(|| Chunk { fork: index, blocks: first - len..first })
    })
}

/// A list of work from which each thread takes the next item.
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

/// The chunks that are stored in one container, in the order in which they are stored.
pub(super) struct Packed {
    pub container: Arc<dyn Container>,
    /// Each chunk comes with the byte range of the container that holds it.
    pub chunks: Vec<(Chunk, Range<u64>)>,
}

pub(super) struct Plan {
    pub forks: Arc<ForkSet>,
    /// The scan's options, which also count its progress.
    pub options: ScanOptions,
    /// Containers are taken first, from the largest to the smallest, because threads cannot share
    /// one.
    pub packed: Queue<Packed>,
    /// The longest fork comes first, so that short ones keep the threads busy at the end. Each item
    /// is a range of `chunks`: either one chunk, or a whole segment if that must be read in order.
    pub long: Queue<Range<usize>>,
    pub short: Queue<Range<usize>>,
    pub chunks: Vec<Chunk>,
    /// The stream options for the long forks and for the short ones.
    pub streams: [StreamOptions; 2],
    pub threads: usize,
    /// The maximum number of chunks that one stream may queue, because each can keep a file open.
    pub chunks_ahead: usize,
    /// The number of threads that the options allow and that are not working now.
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
        let max_threads = match affordable.min(useful) {
            ..=1 if packed.is_empty() => 1,
            _ if packed.iter().any(|it| it.container.is_remote()) => {
                options.threads_for_waiting().min(MAX_THREADS)
            }
            _ => options.max_threads().min(MAX_THREADS),
        };
        let threads = affordable.min(useful).clamp(1, max_threads);

        // A remote backend's latency is hidden only if there is memory for all its reads in flight.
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
            spare_threads: AtomicUsize::new(max_threads - threads),
            threads_lent: AtomicUsize::new(0),
        }
    }

    /// Empties the queues after a failure, so that the other threads stop early.
    pub fn abandon(&self) {
        self.packed.abandon();
        self.long.abandon();
        self.short.abandon();
    }

    /// Records that a thread has run out of work.
    pub fn return_thread(&self) {
        self.spare_threads.fetch_add(1, Ordering::Relaxed);
    }

    /// Returns whether the caller may start one more thread. If so, it must call
    /// [`Self::return_thread`] when that thread has ended.
    pub fn borrow_thread(&self) -> bool {
        let take = |spare: usize| spare.checked_sub(1);
        let taken = self.spare_threads.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        self.threads_lent.fetch_max(taken.is_ok().into(), Ordering::Relaxed);
        taken.is_ok()
    }

    /// Returns 1 if a thread was ever borrowed, and 0 otherwise.
    pub fn threads_lent(&self) -> usize {
        self.threads_lent.load(Ordering::Relaxed)
    }
}

/// Returns the chunks that a read stream can read directly, and the others grouped by container.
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

/// Presents the forks to a read stream as the files of one storage.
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
