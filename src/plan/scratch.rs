//! The memory that a job may use for what it remembers between pages, and the temporary file that
//! takes the rest.

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use pagefile::FileSpan;
use pagefile::parallel::lock;
use pagefile::span::{Spool, TemporarySpace, copy_error};

/// A limit on memory that several folds share.
#[derive(Debug)]
pub(crate) struct Budget {
    limit: usize,
    used: AtomicUsize,
}

/// A part of a [`Budget`]. It is given back when this is dropped.
#[derive(Debug)]
pub(crate) struct Charge(Arc<Budget>, usize);

impl Budget {
    fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    /// Returns `None` if less than `bytes` is left.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        let add = |used: usize| Some(used + bytes).filter(|&sum| sum <= self.limit);
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok()?;
        Some(Charge(Arc::clone(self), bytes))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Ordering::Relaxed);
    }
}

/// A fold cannot fail, so an error of the temporary file is remembered here, and the plan stops the
/// job. Until then, the methods return empty results.
#[derive(Debug)]
pub struct Scratch {
    /// The memory for bytes that wait for a later fork, such as row maps.
    waiting: Arc<Budget>,
    /// The memory for those parts of spilled row maps that the current indexes need.
    pub(crate) loaded: Arc<Budget>,
    /// The memory for keys that wait for a sibling page, and for the rows that a GIN index has.
    pub(crate) keys: Arc<Budget>,
    spool: Spool,
    failure: Mutex<Option<io::Error>>,
}

/// Bytes that are in memory if there was room for them.
#[derive(Debug)]
pub(crate) enum Kept {
    Memory(Box<[u8]>, #[expect(dead_code, reason = "it is held for its drop")] Charge),
    File(FileSpan),
}

impl Scratch {
    /// Together with the scan's buffers and the rebuild models, this stays within 256 MiB.
    pub(crate) const MEMORY_BYTES: usize = 128 << 20;

    /// Divides `memory_bytes` among the budgets.
    pub fn new(memory_bytes: usize) -> Arc<Self> {
        let [waiting, loaded, keys] =
            [3, 3, 2].map(|eighths| Budget::new(memory_bytes / 8 * eighths));
        Arc::new(Self { waiting, loaded, keys, spool: Spool::default(), failure: Mutex::default() })
    }

    pub(crate) fn keep(&self, bytes: Vec<u8>) -> Kept {
        match self.waiting.charge(bytes.len()) {
            Some(charge) => Kept::Memory(bytes.into(), charge),
            None => Kept::File(self.spill(&bytes)),
        }
    }

    pub(crate) fn fetch<'a>(&self, kept: &'a Kept) -> Cow<'a, [u8]> {
        match kept {
            Kept::Memory(bytes, _) => Cow::Borrowed(bytes),
            Kept::File(file) => Cow::Owned(self.read(file, 0..file.size())),
        }
    }

    /// The result is shorter than `range` if the bytes end within it.
    pub(crate) fn fetch_part(&self, kept: &Kept, Range { start, end }: Range<usize>) -> Vec<u8> {
        match kept {
            Kept::Memory(bytes, _) => {
                bytes.get(start..end.min(bytes.len())).unwrap_or_default().into()
            }
            Kept::File(file) => self.read(file, start as u64..end as u64),
        }
    }

    pub(crate) fn spill(&self, bytes: &[u8]) -> FileSpan {
        self.spool.write(bytes).unwrap_or_else(|error| {
            self.first_failure().get_or_insert(error);
            FileSpan::from_bytes(Vec::new())
        })
    }

    /// The result is shorter than `range` if the file ends within it.
    pub(crate) fn read(&self, file: &FileSpan, range: Range<u64>) -> Vec<u8> {
        file.read(range).unwrap_or_else(|error| {
            self.first_failure().get_or_insert(error);
            Vec::new()
        })
    }

    pub(crate) fn failure(&self) -> Option<TemporarySpace> {
        Some(copy_error(self.first_failure().as_ref()?).downcast().unwrap_or_else(TemporarySpace))
    }

    fn first_failure(&self) -> MutexGuard<'_, Option<io::Error>> {
        lock(&self.failure)
    }
}
