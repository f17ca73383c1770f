//! Decides which chunks a round reads and in which order, and divides its memory and open files
//! among its threads.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::{env, iter};

use nix::sys::statvfs::statvfs;
use readstream::{Storage, StreamOptions};

use crate::span::{Spool, Sweep, in_stored_order};
use crate::{BlockNumber, FileSpan, Fork, Layout, ScanOptions};

/// A chunk is 16 MB with the usual block size. That is long enough for the kernel's read-ahead to
/// take effect, and short enough that the threads finish at about the same time.
pub(super) const CHUNK_BLOCKS: BlockNumber = 2048;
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
    /// The positions of the fork in the scan. Each has a fold of its own.
    pub readers: Range<usize>,
    pub blocks: Range<BlockNumber>,
    /// This is `Some` if the first round copies the chunk instead of folding it. The cell then gets
    /// the copy of its stored bytes, unless they cannot be read.
    pub copy: Option<Box<OnceLock<FileSpan>>>,
}

impl Chunk {
    /// Cuts the forks into chunks. No chunk crosses a segment boundary, so segments can be read in
    /// any order.
    pub fn all(forks: &[Arc<Fork>]) -> impl Iterator<Item = Self> {
        let mut position = 0;
        forks.chunk_by(Arc::ptr_eq).flat_map(move |same| {
            position += same.len();
            let readers = position - same.len()..position;
            let (end, segment_blocks) = (same[0].block_count(), same[0].layout().segment_blocks());
            let from = move |first: BlockNumber| {
                first
                    ..first
                        + CHUNK_BLOCKS.min(segment_blocks - first % segment_blocks).min(end - first)
            };
            iter::successors(Some(from(0)), move |last| (last.end < end).then(|| from(last.end)))
                .map(move |blocks| Self { readers: readers.clone(), blocks, copy: None })
        })
    }

    pub fn fork<'a>(&self, forks: &'a [Arc<Fork>]) -> &'a Fork {
        &forks[self.readers.start]
    }

    /// Returns the segment that holds the chunk, and the chunk's bytes in it.
    pub fn place<'a>(&self, forks: &'a [Arc<Fork>]) -> (&'a FileSpan, Range<u64>) {
        let (span, start) = self.fork(forks).place_of(self.blocks.start);
        (span, start..start + (self.blocks.len() * self.fork(forks).block_size()) as u64)
    }

    pub fn waits(&self, after: &[Option<usize>]) -> bool {
        after[self.readers.clone()].iter().any(Option::is_some)
    }

    pub fn copied(&self) -> Option<&FileSpan> {
        self.copy.as_ref()?.get()
    }
}

/// A list of work from which each thread takes the next item.
pub(super) struct WorkList<T> {
    items: Vec<T>,
    next: AtomicUsize,
}

impl<T> WorkList<T> {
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

pub(super) struct Round<'a> {
    pub forks: &'a [Arc<Fork>],
    /// The scan's options, which also count the round's progress.
    pub options: ScanOptions,
    /// Sweeps are taken first, from the largest to the smallest, because threads cannot share one.
    pub sweeps: WorkList<Sweep<Chunk>>,
    pub spool: Spool,
    /// The chunks of long forks come next, so that short ones keep the threads busy at the end. Each item
    /// is a range of `chunks`: either one chunk, or a whole segment if that must be read in order.
    pub long: WorkList<Range<usize>>,
    pub short: WorkList<Range<usize>>,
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

impl<'a> Round<'a> {
    /// Returns the first round, and the chunks that it leaves to the second without copying them.
    pub fn first(
        forks: &'a [Arc<Fork>],
        chunks: Vec<Chunk>,
        after: &[Option<usize>],
        max_copied_bytes: u64,
        options: &ScanOptions,
    ) -> (Self, Vec<Chunk>) {
        let (free, mut sweeps) = divide(forks, chunks);
        let (mut later, free): (Vec<_>, _) = free.into_iter().partition(|it| it.waits(after));
        let mut copied_bytes = 0;
        for sweep in &mut sweeps {
            // A local file of a bundle can be read later at no extra cost.
            let is_one_way = !sweep.has_neighbours || sweep.stored.is_remote();
            if is_one_way && !sweep.items.iter().all(|it| it.waits(after)) {
                copied_bytes += mark_early_chunks(forks, &mut sweep.items, after);
            } else {
                later.extend(sweep.items.extract_if(.., |it| it.waits(after)));
            }
        }
        if copied_bytes > 0 && copied_bytes > max_copied_bytes.min(free_temporary_bytes() / 2) {
            for sweep in &mut sweeps {
                later.extend(sweep.items.extract_if(.., |it| it.copy.is_some()));
            }
        }
        sweeps.retain(|sweep| !sweep.items.is_empty());
        (Self::new(forks, free, sweeps, options), later)
    }

    /// Returns the chunks that this round was to copy.
    pub fn into_copied(self) -> impl Iterator<Item = Chunk> {
        self.sweeps.items.into_iter().flat_map(|it| it.items).filter(|it| it.copy.is_some())
    }

    pub fn second(forks: &'a [Arc<Fork>], mut chunks: Vec<Chunk>, options: &ScanOptions) -> Self {
        for chunk in &mut chunks {
            chunk.copy.take_if(|copy| copy.get().is_none());
        }
        let (free, sweeps) = divide(forks, chunks);
        Self::new(forks, free, sweeps, options)
    }

    fn new(
        forks: &'a [Arc<Fork>],
        chunks: Vec<Chunk>,
        sweeps: Vec<Sweep<Chunk>>,
        options: &ScanOptions,
    ) -> Self {
        let block_size = forks.first().map_or(Layout::default(), |it| it.layout()).block_size();
        assert!(forks.iter().all(|fork| fork.block_size() == block_size), "block sizes differ");
        let length = |item: &Range<usize>| chunks[item.start].fork(forks).block_count();
        let (mut long, mut short): (Vec<_>, Vec<_>) =
            items(&chunks, forks, options.segments_in_order)
                .partition(|item| length(item) > SHORT_FORK_BLOCKS);
        long.sort_by_key(|item| Reverse(length(item)));
        for items in [&mut long, &mut short] {
            sort_archive_members(items, &chunks, forks);
        }

        let blocks: u64 = chunks.iter().map(|it| it.blocks.len() as u64).sum();
        let work = blocks + short.len() as u64 * BLOCKS_PER_OPEN;
        let scattered =
            options.per_stream().clone().full_scan(true).open_files(1).sequential(false);
        let sequential = scattered.clone().sequential(true);
        let sequential =
            if blocks >= BULK_BLOCKS { sequential.maintenance(true) } else { sequential };
        let affordable = options.memory_limit / sequential.largest_read_bytes(block_size).max(1);
        let useful = work.div_ceil(CHUNK_BLOCKS.into()) as usize + sweeps.len();
        // Asking for the number of CPUs costs more than a small scan.
        let max_threads = match affordable.min(useful) {
            ..=1 if sweeps.is_empty() => 1,
            _ if sweeps.iter().any(|it| it.stored.is_remote()) => {
                options.threads_for_waiting().min(MAX_THREADS)
            }
            _ => options.max_threads().min(MAX_THREADS),
        };
        let threads = affordable.min(useful).clamp(1, max_threads);

        // A remote backend's latency is hidden only if there is memory for all its reads in flight.
        let remote =
            chunks.iter().filter_map(|it| it.copied().unwrap_or(it.place(forks).0).remote_reads());
        let remote_bytes = remote.max().map_or(0, |(size, depth)| size * depth.max(4) as usize);
        let stream_bytes = options.memory_limit.max(remote_bytes) / threads;
        let stored_bytes: u64 = sweeps.iter().map(|it| it.stored.size()).sum();
        let options = options.metered(blocks * block_size as u64 + stored_bytes);
        if !sweeps.is_empty() {
            options.announce_start();
        }
        Self {
            forks,
            options,
            sweeps: WorkList::new(sweeps),
            spool: Spool::default(),
            long: WorkList::new(long),
            short: WorkList::new(short),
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
        self.sweeps.abandon();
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

/// Returns the chunks that a read stream reads, in the order of forks and blocks, and the sweeps.
fn divide(forks: &[Arc<Fork>], mut chunks: Vec<Chunk>) -> (Vec<Chunk>, Vec<Sweep<Chunk>>) {
    let is_packed = |chunk: &Chunk| {
        let (span, bytes) = chunk.place(forks);
        span.is_packed() && span.packed_range(bytes).is_some()
    };
    // One request for each short fork would take longer than the download.
    let is_small_and_remote = |chunk: &Chunk| {
        chunk.fork(forks).block_count() <= SHORT_FORK_BLOCKS && chunk.place(forks).0.is_remote()
    };
    let in_sweep = |it: &mut Chunk| it.copy.is_none() && (is_packed(it) || is_small_and_remote(it));
    let mut sweeps = in_stored_order(chunks.extract_if(.., in_sweep).map(|chunk| {
        let (span, bytes) = chunk.place(forks);
        (chunk, span.slice(bytes))
    }));
    let is_alone = |it: &mut Sweep<Chunk>| !it.has_neighbours && !is_packed(&it.items[0]);
    chunks.extend(sweeps.extract_if(.., is_alone).flat_map(|sweep| sweep.items));
    chunks.sort_by_key(|it| (it.readers.start, it.blocks.start));
    // The sweeps of a bundle are at most a few megabytes long, and keep their order.
    sweeps.sort_by_key(|it| Reverse(it.stored.size() >> 23));
    (chunks, sweeps)
}

/// Marks the chunks of a sweep that must be copied, because the fork that they wait for is not
/// complete when the sweep reaches them. Returns their size in bytes.
fn mark_early_chunks(forks: &[Arc<Fork>], sweep: &mut [Chunk], after: &[Option<usize>]) -> u64 {
    let (mut blocks_seen, mut bytes) = (HashMap::<usize, usize>::new(), 0);
    for chunk in sweep {
        let is_complete = |&first: &usize| {
            blocks_seen.get(&first).copied().unwrap_or(0) == forks[first].block_count() as usize
        };
        if !after[chunk.readers.clone()].iter().flatten().all(is_complete) {
            chunk.copy = Some(Box::default());
            bytes += (chunk.blocks.len() * chunk.fork(forks).block_size()) as u64;
        }
        for reader in chunk.readers.clone() {
            *blocks_seen.entry(reader).or_default() += chunk.blocks.len();
        }
    }
    bytes
}

#[allow(clippy::useless_conversion, reason = "the types depend on the system")]
fn free_temporary_bytes() -> u64 {
    statvfs(&env::temp_dir())
        .map_or(0, |it| u64::from(it.blocks_available()).saturating_mul(it.fragment_size().into()))
}

/// Sorts the forks that are in archives by where they begin there. The items of a fork stay in block
/// order, because a fold that is finished early has to wait in memory for those before it.
fn sort_archive_members(items: &mut [Range<usize>], chunks: &[Chunk], forks: &[Arc<Fork>]) {
    let place = |chunk: &Chunk| {
        let (span, bytes) = chunk.place(forks);
        let (file, offset) =
            chunk.copied().map_or(span.stored_at(bytes.start), |it| it.stored_at(0))?;
        (offset != bytes.start).then_some((file, offset))
    };
    if items.iter().any(|item| place(&chunks[item.start]).is_some()) {
        let mut starts = HashMap::new();
        for chunk in items.iter().map(|item| &chunks[item.start]) {
            starts.entry(chunk.readers.start).or_insert_with(|| place(chunk));
        }
        items.sort_by_cached_key(|item| starts[&chunks[item.start].readers.start]);
    }
}

/// Groups `chunks` into the items of a queue.
fn items(
    chunks: &[Chunk],
    forks: &[Arc<Fork>],
    by_segment: bool,
) -> impl Iterator<Item = Range<usize>> {
    let are_together = move |last: &Chunk, next: &Chunk| {
        let begins_segment =
            next.blocks.start.is_multiple_of(next.fork(forks).layout().segment_blocks());
        by_segment && last.readers == next.readers && !begins_segment
    };
    chunks.chunk_by(are_together).scan(0, |end, group| {
        *end += group.len();
        Some(*end - group.len()..*end)
    })
}
