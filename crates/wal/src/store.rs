//! Sorts the changes to pages by block, using a bounded amount of memory.
//!
//! The WAL is ordered by time, but a scan needs all changes to a few blocks at once. Reading each
//! record again would cost a system call for a few dozen bytes. So the changes are copied into a
//! batch, and each full batch is sorted into a *run* while the next batch fills. The first runs
//! stay in memory, and the others go to an unnamed temporary file. Runs are never merged. A lookup
//! visits them one after another, which also returns the changes to a block in their original
//! order.

use std::fs::File;
use std::io;
use std::mem;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use pagefile::BlockNumber;

use crate::fields::Cursor;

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
pub(crate) struct Limits {
    /// The size of a batch. Two batches exist at a time.
    pub batch_bytes: usize,
    pub memory_bytes: usize,
}

impl Limits {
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
struct Item {
    key: BlockKey,
    at: u32,
    /// Whether the entry makes the earlier ones for its block irrelevant, as a page image does.
    replaces_page: bool,
}

/// Unsorted entries. In `bytes`, as in a run, each entry is preceded by its key and its length.
#[derive(Debug, Default)]
struct Batch {
    bytes: Vec<u8>,
    items: Vec<Item>,
}

const ENTRY_HEADER_SIZE: usize = 12;

#[derive(Clone, Copy, Debug)]
struct Chunk {
    first: BlockKey,
    last: BlockKey,
    range: [u32; 2],
}

#[derive(Debug)]
enum RunLocation {
    Memory(Vec<u8>),
    File { offset: u64 },
}

#[derive(Debug)]
struct Run {
    chunks: Vec<Chunk>,
    place: RunLocation,
}

/// The sorted entries.
#[derive(Debug, Default)]
pub(crate) struct Store {
    runs: Vec<Run>,
    memory_bytes: usize,
    file: Option<File>,
    file_bytes: u64,
}

impl Store {
    /// Sorts a batch into a new run, and empties the batch.
    fn add_run(&mut self, batch: &mut Batch, limits: Limits) -> io::Result<()> {
        let in_memory = self.memory_bytes + batch.bytes.len() <= limits.memory_bytes;
        let start = self.file_bytes;
        let mut out = Vec::with_capacity(if in_memory { batch.bytes.len() } else { WRITE_BYTES });
        let (mut chunks, mut len) = (Vec::<Chunk>::new(), 0);

        batch.items.sort_by_key(|item| item.key);
        for items in batch.items.chunk_by(|a, b| a.key == b.key) {
            let first_needed = items.iter().rposition(|item| item.replaces_page).unwrap_or(0);
            for &Item { key, at, .. } in &items[first_needed..] {
                let rest = &batch.bytes[at as usize..];
                let size = ENTRY_HEADER_SIZE + next_entry(&mut Cursor(rest))?.1.len();
                out.extend_from_slice(&rest[..size]);
                let end = len + size as u32;
                match chunks.last_mut() {
                    Some(chunk) if ((len - chunk.range[0]) as usize) < CHUNK_BYTES => {
                        (chunk.last, chunk.range[1]) = (key, end);
                    }
                    _ => chunks.push(Chunk { first: key, last: key, range: [len, end] }),
                }
                len = end;
                if !in_memory && out.len() >= WRITE_BYTES {
                    self.write(&mut out)?;
                }
            }
        }

        let place = if in_memory {
            out.shrink_to_fit();
            self.memory_bytes += out.len();
            RunLocation::Memory(out)
        } else {
            self.write(&mut out)?;
            RunLocation::File { offset: start }
        };
        chunks.shrink_to_fit();
        self.runs.push(Run { chunks, place });
        batch.bytes.clear();
        batch.items.clear();
        Ok(())
    }

    fn write(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        file.write_all_at(bytes, self.file_bytes)?;
        self.file_bytes += bytes.len() as u64;
        bytes.clear();
        Ok(())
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
                let range = group[0].range[0] as usize..group[group.len() - 1].range[1] as usize;
                let mut entries = Cursor(match (&run.place, &self.file) {
                    (RunLocation::Memory(bytes), _) => &bytes[range],
                    (RunLocation::File { offset }, file) => {
                        let file = file.as_ref().expect("a run was written to it");
                        buffer.resize(range.len(), 0);
                        file.read_exact_at(&mut buffer, offset + range.start as u64)?;
                        &buffer
                    }
                });
                while !entries.0.is_empty() {
                    match next_entry(&mut entries)? {
                        (key, _) if key >= keys.end => break,
                        (key, entry) if key >= keys.start => visit(key.0 as BlockNumber, entry)?,
                        _ => {}
                    }
                }
            }
        }
        Ok(())
    }
}

#[inline]
fn next_entry<'a>(entries: &mut Cursor<'a>) -> io::Result<(BlockKey, &'a [u8])> {
    let mut parse = || {
        let (key, len) = (entries.u64()?, entries.u32()?);
        entries.take(len as usize).map(|entry| (BlockKey(key), entry))
    };
    parse().map_err(|_| io::Error::other("the temporary file of WAL changes is damaged"))
}

/// Collects entries in the order of the WAL.
#[derive(Debug)]
pub(crate) struct StoreBuilder {
    limits: Limits,
    filling: Batch,
    /// The store, and the batch that is being sorted into it.
    shared: Arc<Mutex<(Store, Batch)>>,
    sorter: Option<JoinHandle<io::Result<()>>>,
    may_use_thread: bool,
    sorted_bytes: u64,
}

impl StoreBuilder {
    pub fn new(limits: Limits, threads: usize) -> Self {
        Self {
            limits,
            filling: Batch::default(),
            shared: Arc::default(),
            sorter: None,
            may_use_thread: threads > 1,
            sorted_bytes: 0,
        }
    }

    /// Adds an entry. `write` must append the entry's bytes to the vector.
    #[inline]
    pub fn push(&mut self, key: BlockKey, replaces_page: bool, write: impl FnOnce(&mut Vec<u8>)) {
        let Batch { bytes, items } = &mut self.filling;
        let at = bytes.len();
        bytes.extend_from_slice(&key.0.to_le_bytes());
        bytes.extend_from_slice(&[0; 4]);
        write(bytes);
        let len = (bytes.len() - at - ENTRY_HEADER_SIZE) as u32;
        bytes[at + 8..at + ENTRY_HEADER_SIZE].copy_from_slice(&len.to_le_bytes());
        items.push(Item { key, at: at as u32, replaces_page });
    }

    /// Starts a new batch if the current one is full. Call it after each record.
    #[inline]
    pub fn make_room(&mut self) -> io::Result<()> {
        // Sorting needs a second buffer as large as the items.
        let used = self.filling.bytes.len() + 2 * size_of::<Item>() * self.filling.items.len();
        if used < self.limits.batch_bytes { Ok(()) } else { self.sort(self.may_use_thread) }
    }

    fn sort(&mut self, in_background: bool) -> io::Result<()> {
        self.wait()?;
        self.sorted_bytes += self.filling.bytes.len() as u64;
        let grown = (self.sorted_bytes / BATCH_GROWTH_DIVISOR).min(MAX_BATCH_BYTES);
        self.limits.batch_bytes = self.limits.batch_bytes.max(grown as usize);
        let mut guard = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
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

    pub fn finish(mut self) -> io::Result<Store> {
        self.sort(false)?;
        Ok(mem::take(&mut self.shared.lock().unwrap_or_else(PoisonError::into_inner).0))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn a_full_disk_is_an_error_on_any_thread() {
        for threads in [1, 2] {
            let mut builder =
                StoreBuilder::new(Limits { batch_bytes: 100, memory_bytes: 0 }, threads);
            builder.shared.lock().unwrap().0.file =
                File::options().write(true).open("/dev/full").ok();
            builder.push(BlockKey::new(0, 0), false, |bytes| bytes.extend([0; 100]));
            let error = builder.make_room().and_then(|()| builder.finish()).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        }
    }

    /// The model keeps a list of entries for each block. An entry that replaces the page clears the
    /// list.
    #[test]
    fn each_block_gets_its_entries_in_order_from_memory_and_from_the_file() {
        for threads in [1, 2] {
            let mut random = fastrand::Rng::with_seed(threads as u64);
            let limits = Limits { batch_bytes: 600 << 10, memory_bytes: 1 << 20 };
            let mut builder = StoreBuilder::new(limits, threads);
            let mut expected = BTreeMap::<(u32, u32), Vec<Vec<u8>>>::new();
            for serial in 0..40_000_u32 {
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
            assert!(store.file_bytes > 0);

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
