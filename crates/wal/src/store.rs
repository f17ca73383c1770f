//! Sorts the changes to pages by block, using a bounded amount of memory.
//!
//! The WAL is ordered by time, but a scan needs all changes to a few blocks at once. Reading each
//! record again would cost a system call for a few dozen bytes. So the changes are copied into a
//! batch, and each full batch is sorted into a *run* while the next batch fills. The first runs
//! stay in memory, and the others go to an unnamed temporary file. Runs are never merged. A lookup
//! visits them one after another, which also returns the changes to a block in their original
//! order.
//!
//! A run leaves out the entries that a later image in its batch replaces. But a server logs an
//! image of a page only once between two checkpoints, so the next one is usually in another batch.
//! If the store holds the images themselves, it therefore *compacts* its runs from time to time: it
//! removes the entries that a later run replaces. Its size then follows the number of different
//! pages, and not the length of the WAL.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use pagefile::BlockNumber;

use crate::fields::FieldReader;

/// The minimum size of a chunk. Each run has an index with one entry for each chunk. The index
/// stays in memory, and takes 0.6% of the run's size.
const CHUNK_BYTES: usize = 4 << 10;
/// The maximum number of chunks that one system call reads.
const CHUNKS_PER_READ: usize = 64;
const WRITE_BYTES: usize = 256 << 10;
/// The batch size grows to the number of bytes sorted so far divided by this, so that the number of
/// runs stays small.
const BATCH_GROWTH_DIVISOR: u64 = 400;
const MAX_BATCH_BYTES: u64 = 1 << 30;

/// The memory limits of the store.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StoreLimits {
    /// The size of a batch. Two batches exist at a time.
    pub batch_bytes: usize,
    pub memory_bytes: usize,
}

impl StoreLimits {
    pub const DEFAULT: Self = Self { batch_bytes: 24 << 20, memory_bytes: 96 << 20 };
}

/// Identifies a block within one layer of a file's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BlockKey(u64);

impl BlockKey {
    pub fn new(layer: u32, block: BlockNumber) -> Self {
        Self(u64::from(layer) << 32 | u64::from(block))
    }
}

#[derive(Clone, Copy, Debug)]
struct EditPosition {
    key: BlockKey,
    at: u32,
    /// Whether the entry makes the earlier ones for its block irrelevant, as a page image does.
    replaces_page: bool,
}

/// Unsorted entries. In `bytes`, as in a run, each entry is preceded by its key and its length.
#[derive(Debug, Default)]
struct EditBatch {
    bytes: Vec<u8>,
    items: Vec<EditPosition>,
    /// Whether the store should compact its runs when this batch replaces enough of their entries.
    may_compact: bool,
}

const ENTRY_HEADER_SIZE: usize = 12;

#[derive(Clone, Copy, Debug)]
struct RunChunk {
    first: BlockKey,
    last: BlockKey,
    range: [u32; 2],
}

#[derive(Debug)]
struct SortedRun {
    /// The number of batches before this run's batch.
    number: u32,
    chunks: Vec<RunChunk>,
    /// The run's offset in the file, or `None` if it stays in memory.
    offset: Option<u64>,
    /// The entries that are not in the file.
    bytes: Vec<u8>,
}

/// The temporary file. It is created when the first run is written to it.
#[derive(Debug, Default)]
struct RunFile {
    file: Option<File>,
    /// The offset of the next write.
    end: u64,
}

impl RunFile {
    /// Appends `bytes`, and empties it.
    fn write(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        file.write_all_at(bytes, self.end)?;
        self.end += bytes.len() as u64;
        bytes.clear();
        Ok(())
    }
}

impl SortedRun {
    /// Starts an empty run. If it is to stay in memory, `memory_bytes` is its maximum size.
    fn new(number: u32, memory_bytes: Option<usize>, file: &RunFile) -> Self {
        let bytes = Vec::with_capacity(memory_bytes.unwrap_or(WRITE_BYTES));
        Self {
            number,
            chunks: Vec::new(),
            offset: memory_bytes.is_none().then_some(file.end),
            bytes,
        }
    }

    /// Returns the entries of some consecutive chunks. `group` must not be empty.
    #[inline]
    fn read<'a>(
        &'a self,
        group: &[RunChunk],
        file: &RunFile,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<FieldReader<'a>> {
        let range = group[0].range[0] as usize..group[group.len() - 1].range[1] as usize;
        Ok(FieldReader(match self.offset {
            None => &self.bytes[range],
            Some(offset) => {
                let file = file.file.as_ref().expect("a run was written to it");
                buffer.resize(range.len(), 0);
                file.read_exact_at(buffer, offset + range.start as u64)?;
                buffer
            }
        }))
    }

    /// Appends an entry, which includes its header. Entries must come in the order of their keys.
    #[inline]
    fn push(&mut self, key: BlockKey, entry: &[u8], file: &mut RunFile) -> io::Result<()> {
        self.bytes.extend_from_slice(entry);
        let start = self.chunks.last().map_or(0, |chunk| chunk.range[1]);
        let end = start + entry.len() as u32;
        match self.chunks.last_mut() {
            Some(chunk) if ((start - chunk.range[0]) as usize) < CHUNK_BYTES => {
                (chunk.last, chunk.range[1]) = (key, end);
            }
            _ => self.chunks.push(RunChunk { first: key, last: key, range: [start, end] }),
        }
        if self.offset.is_some() && self.bytes.len() >= WRITE_BYTES {
            file.write(&mut self.bytes)?;
        }
        Ok(())
    }

    /// Adds the run to `store`, unless it is empty.
    fn finish(mut self, store: &mut EditStore) -> io::Result<()> {
        if self.chunks.is_empty() {
            return Ok(());
        } else if self.offset.is_some() {
            store.file.write(&mut self.bytes)?;
        }
        self.bytes.shrink_to_fit();
        self.chunks.shrink_to_fit();
        store.memory_bytes += self.bytes.len();
        store.runs.push(self);
        Ok(())
    }
}

/// The sorted entries.
#[derive(Debug, Default)]
pub(crate) struct EditStore {
    runs: Vec<SortedRun>,
    batch_count: u32,
    memory_bytes: usize,
    file: RunFile,
    /// For each page that a batch with `may_compact` replaces, the number of the last such batch.
    /// This takes about 0.3% of the size of those pages, and is freed when the WAL has been read.
    last_replaced: BTreeMap<BlockKey, u32>,
    /// The number of times since the last compaction that such a page was replaced again.
    replaced_again: usize,
    /// The size of the runs after the last compaction.
    compacted_bytes: u64,
}

impl EditStore {
    /// Sorts a batch into a new run, and empties the batch.
    fn add_run(&mut self, batch: &mut EditBatch, limits: StoreLimits) -> io::Result<()> {
        let number = self.batch_count;
        self.batch_count += 1;
        batch.items.sort_by_key(|item| item.key);
        let blocks = || batch.items.chunk_by(|a, b| a.key == b.key);
        if batch.may_compact {
            for items in blocks().filter(|items| items.iter().any(|item| item.replaces_page)) {
                let earlier = self.last_replaced.insert(items[0].key, number);
                self.replaced_again += usize::from(earlier.is_some());
            }
            self.compact_if_worthwhile()?;
        }

        let in_memory = self.memory_bytes + batch.bytes.len() <= limits.memory_bytes;
        let mut run = SortedRun::new(number, in_memory.then_some(batch.bytes.len()), &self.file);
        for items in blocks() {
            let first_needed = items.iter().rposition(|item| item.replaces_page).unwrap_or(0);
            for item in &items[first_needed..] {
                let (key, entry) = next_entry(&mut FieldReader(&batch.bytes[item.at as usize..]))?;
                run.push(key, entry, &mut self.file)?;
            }
        }
        batch.bytes.clear();
        batch.items.clear();
        run.finish(self)
    }

    fn bytes(&self) -> u64 {
        self.memory_bytes as u64 + self.file.end
    }

    /// Removes the entries that a later run replaces, if there are enough of them. The runs must
    /// have grown by half since the last compaction, so all compactions together read at most three
    /// times as much as was ever added.
    ///
    /// The file is compacted in place. Its runs are in order and can only shrink, so no write
    /// reaches the bytes that are still to be read.
    fn compact_if_worthwhile(&mut self) -> io::Result<()> {
        if self.replaced_again <= self.last_replaced.len() / 4
            || self.bytes() < self.compacted_bytes / 2 * 3
        {
            return Ok(());
        }
        (self.memory_bytes, self.file.end) = (0, 0);
        let mut buffer = Vec::new();
        for run in mem::take(&mut self.runs) {
            let memory_bytes = run.offset.is_none().then_some(run.bytes.len());
            let mut kept = SortedRun::new(run.number, memory_bytes, &self.file);
            for group in run.chunks.chunks(CHUNKS_PER_READ) {
                let mut entries = run.read(group, &self.file, &mut buffer)?;
                while !entries.0.is_empty() {
                    let (key, entry) = next_entry(&mut entries)?;
                    if self.last_replaced.get(&key).is_none_or(|&last| last <= run.number) {
                        kept.push(key, entry, &mut self.file)?;
                    }
                }
            }
            kept.finish(self)?;
        }
        (self.replaced_again, self.compacted_bytes) = (0, self.bytes());
        self.file.file.as_ref().map_or(Ok(()), |file| file.set_len(self.file.end))
    }

    /// Calls `visit` for the entries of these blocks of a layer. The entries of each block come in
    /// their original order.
    pub fn visit(
        &self,
        layer: u32,
        blocks: Range<BlockNumber>,
        mut visit: impl FnMut(BlockNumber, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let keys = BlockKey::new(layer, blocks.start)..BlockKey::new(layer, blocks.end);
        if keys.is_empty() {
            return Ok(());
        }
        let mut buffer = Vec::new();
        for run in &self.runs {
            let chunks = &run.chunks[run.chunks.partition_point(|it| it.last < keys.start)..];
            let chunks = &chunks[..chunks.partition_point(|it| it.first < keys.end)];
            for group in chunks.chunks(CHUNKS_PER_READ) {
                let mut entries = run.read(group, &self.file, &mut buffer)?;
                while !entries.0.is_empty() {
                    match next_entry(&mut entries)? {
                        (key, _) if key >= keys.end => break,
                        (key, entry) if key >= keys.start => {
                            visit(key.0 as BlockNumber, &entry[ENTRY_HEADER_SIZE..])?
                        }
                        _ => {}
                    }
                }
            }
        }
        Ok(())
    }
}

/// Takes the next entry, and returns its key and its bytes, which include the header.
#[inline]
fn next_entry<'a>(entries: &mut FieldReader<'a>) -> io::Result<(BlockKey, &'a [u8])> {
    let mut header = *entries;
    let mut parse = || {
        let (key, len) = (header.u64()?, header.u32()?);
        entries.take(ENTRY_HEADER_SIZE + len as usize).map(|entry| (BlockKey(key), entry))
    };
    parse().map_err(|_| io::Error::other("the temporary file of WAL changes is damaged"))
}

/// Collects entries in the order of the WAL.
#[derive(Debug)]
pub(crate) struct StoreBuilder {
    limits: StoreLimits,
    filling: EditBatch,
    /// The store, and the batch that is being sorted into it.
    shared: Arc<Mutex<(EditStore, EditBatch)>>,
    sorter: Option<JoinHandle<io::Result<()>>>,
    may_use_thread: bool,
    sorted_bytes: u64,
    layer_count: u32,
}

impl StoreBuilder {
    pub fn new(limits: StoreLimits, threads: usize) -> Self {
        Self {
            limits,
            filling: EditBatch::default(),
            shared: Arc::default(),
            sorter: None,
            may_use_thread: threads > 1,
            sorted_bytes: 0,
            layer_count: 0,
        }
    }

    /// Returns a layer ID that is not yet in use.
    pub fn new_layer(&mut self) -> u32 {
        self.layer_count += 1;
        self.layer_count - 1
    }

    /// Adds an entry. `write` must append the entry's bytes to the vector.
    #[inline]
    pub fn push(&mut self, key: BlockKey, replaces_page: bool, write: impl FnOnce(&mut Vec<u8>)) {
        let EditBatch { bytes, items, .. } = &mut self.filling;
        let at = bytes.len();
        bytes.extend_from_slice(&key.0.to_le_bytes());
        bytes.extend_from_slice(&[0; 4]);
        write(bytes);
        let len = (bytes.len() - at - ENTRY_HEADER_SIZE) as u32;
        bytes[at + 8..at + ENTRY_HEADER_SIZE].copy_from_slice(&len.to_le_bytes());
        items.push(EditPosition { key, at: at as u32, replaces_page });
    }

    /// Lets the current batch and all later ones cause a compaction. This costs time and memory,
    /// and pays only if the entries hold page images.
    #[inline]
    pub fn enable_compaction(&mut self) {
        self.filling.may_compact = true;
    }

    /// Starts a new batch if the current one is full. Call it after each record.
    #[inline]
    pub fn make_room(&mut self) -> io::Result<()> {
        // Sorting needs a second buffer as large as the items.
        let used =
            self.filling.bytes.len() + 2 * size_of::<EditPosition>() * self.filling.items.len();
        if used < self.limits.batch_bytes { Ok(()) } else { self.sort(self.may_use_thread) }
    }

    fn sort(&mut self, in_background: bool) -> io::Result<()> {
        self.wait()?;
        self.sorted_bytes += self.filling.bytes.len() as u64;
        let grown = (self.sorted_bytes / BATCH_GROWTH_DIVISOR).min(MAX_BATCH_BYTES);
        self.limits.batch_bytes = self.limits.batch_bytes.max(grown as usize);
        let mut guard = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        guard.1.may_compact = self.filling.may_compact;
        mem::swap(&mut guard.1, &mut self.filling);
        drop(guard);

        let (shared, limits) = (Arc::clone(&self.shared), self.limits);
        let sort = move || {
            let (store, batch) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
            store.add_run(batch, limits)
        };
        if in_background {
            self.sorter = thread::Builder::new().spawn(sort.clone()).ok();
        }
        // Sort on this thread if there is no other, for example because the system refused to start
        // one.
        if self.sorter.is_none() { sort() } else { Ok(()) }
    }

    fn wait(&mut self) -> io::Result<()> {
        let Some(sorter) = self.sorter.take() else { return Ok(()) };
        sorter.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
    }

    pub fn finish(mut self) -> io::Result<EditStore> {
        self.sort(false)?;
        let store = mem::take(&mut self.shared.lock().unwrap_or_else(PoisonError::into_inner).0);
        Ok(EditStore { last_replaced: BTreeMap::new(), ..store })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn a_full_disk_is_an_error_on_any_thread() {
        for threads in [1, 2] {
            let mut builder =
                StoreBuilder::new(StoreLimits { batch_bytes: 100, memory_bytes: 0 }, threads);
            builder.shared.lock().unwrap().0.file.file =
                File::options().write(true).open("/dev/full").ok();
            builder.push(BlockKey::new(0, 0), false, |bytes| bytes.extend([0; 100]));
            let error = builder.make_room().and_then(|()| builder.finish()).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        }
    }

    /// Returns the largest size that the file reaches while each of `pages` pages gets an image and
    /// a small change in each of `rounds` rounds, and the size of one round.
    fn largest_file(pages: u32, rounds: u32) -> (u64, u64) {
        let mut builder =
            StoreBuilder::new(StoreLimits { batch_bytes: 200 << 10, memory_bytes: 0 }, 1);
        builder.enable_compaction();
        let mut largest = 0;
        for block in (0..rounds).flat_map(|_| 0..pages) {
            builder.push(BlockKey::new(0, block), true, |bytes| bytes.extend([1; 8192]));
            builder.push(BlockKey::new(0, block), false, |bytes| bytes.extend([2; 100]));
            builder.make_room().unwrap();
            let file = &builder.shared.lock().unwrap().0.file.file;
            largest = largest.max(file.as_ref().map_or(0, |it| it.metadata().unwrap().len()));
        }
        (largest, u64::from(pages) * (8192 + 100))
    }

    #[test]
    fn the_file_grows_with_the_number_of_pages_and_not_with_the_length_of_the_wal() {
        let (largest, round) = largest_file(500, 1);
        assert!(largest <= round * 101 / 100, "{largest} bytes for {round}");
        let (largest, round) = largest_file(500, 12);
        assert!((round..round * 16 / 10).contains(&largest), "{largest} bytes for {round}");
    }

    /// The model keeps a list of entries for each block. An entry that replaces the page clears the
    /// list.
    #[test]
    fn each_block_gets_its_entries_in_order_from_memory_and_from_the_file() {
        for (threads, compacts) in [(1, false), (2, false), (1, true), (2, true)] {
            let mut random = fastrand::Rng::with_seed(threads as u64);
            let limits = StoreLimits { batch_bytes: 600 << 10, memory_bytes: 1 << 20 };
            let mut builder = StoreBuilder::new(limits, threads);
            let mut expected = BTreeMap::<(u32, u32), Vec<Vec<u8>>>::new();
            for serial in 0..40_000_u32 {
                if compacts && serial == 5000 {
                    builder.enable_compaction();
                }
                let (layer, block) = (random.u32(..3), random.u32(..20) * random.u32(..20));
                let replaces = random.u8(..50) == 0;
                let filler = vec![7; random.usize(..200)];
                let entry = [&[replaces.into()][..], &serial.to_le_bytes(), &filler].concat();
                builder.push(BlockKey::new(layer, block), replaces, |bytes| bytes.extend(&entry));
                builder.make_room().unwrap();
                let entries = expected.entry((layer, block)).or_default();
                entries.retain(|_| !replaces);
                entries.push(entry);
            }
            let store = builder.finish().unwrap();
            assert!(store.memory_bytes > 0 && store.memory_bytes <= 1 << 20);
            assert!(store.file.end > 0);
            assert_eq!(store.compacted_bytes > 0, compacts);

            for step in [1, 16, 400] {
                let mut found = BTreeMap::<(u32, u32), Vec<Vec<u8>>>::new();
                for (layer, first) in
                    (0..3).flat_map(|a| (0..400).step_by(step).map(move |b| (a, b)))
                {
                    let collect = |block, entry: &[u8]| {
                        let entries = found.entry((layer, block)).or_default();
                        entries.retain(|_| entry[0] == 0);
                        entries.push(entry.to_vec());
                        Ok(())
                    };
                    store.visit(layer, first..first + step as u32, collect).unwrap();
                }
                assert!(found == expected, "{threads} threads, {step} blocks at a time");
            }
        }
    }
}
