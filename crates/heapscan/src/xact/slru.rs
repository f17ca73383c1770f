//! Reads and caches the pages of an SLRU, such as `pg_xact`, as `SlruPhysicalReadPage` does, and
//! decides which transactions and multixacts a copy must have a record of.
//!
//! A cluster that was shut down has a record of every ID. A copy of a running server may not,
//! because a backup copies `pg_xact` and the tables at different times, and `pg_control` last. A
//! table can therefore contain transactions that began after `pg_xact` was copied, and these can be
//! any number of segments past its end. A table can also contain old transactions that `VACUUM`
//! froze and removed from `pg_xact` after the table was copied.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{fmt, io};

use fastrand::Rng;
use pagefile::Files;
use pagefile::format::xact::{SLRU_PAGES_PER_SEGMENT, SlruLayout, Xid, precedes};

/// This is 8 MiB with 8 kB pages. In `pg_xact`, it covers 33 million transactions.
const MAX_CACHED_PAGES: usize = 1024;

type SlruPage = Result<Arc<[u8]>, Missing>;

/// A function that returns whether a backup's manifest lists a file.
#[derive(Clone)]
pub(super) struct IsListed(pub Arc<dyn Fn(&Path) -> bool + Send + Sync>);

impl fmt::Debug for IsListed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("IsListed")
    }
}

/// Why the status of a transaction cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StatusError {
    /// The cluster was shut down before it assigned this transaction ID.
    #[error("transaction {0} is in the future: according to pg_control, it was never assigned")]
    Future(Xid),
    /// The file that holds the transaction's status is missing, too short or unreadable.
    #[error("the status of transaction {xid} cannot be read: {why}")]
    #[non_exhaustive]
    Transaction {
        /// The transaction ID.
        xid: Xid,
        /// The path of the file, and what is wrong with it.
        why: Box<str>,
    },
    /// The members of a multixact cannot be read, or are not valid.
    #[error("the members of multixact {multi} cannot be read: {why}")]
    #[non_exhaustive]
    Multixact {
        /// The multixact ID.
        multi: u32,
        /// A description of the problem.
        why: Box<str>,
    },
}

/// The reason why an entry cannot be read.
#[derive(Clone, Debug)]
pub(super) struct Missing {
    pub why: Arc<str>,
    pub gap: Gap,
}

impl Missing {
    pub fn blank(why: &str) -> Self {
        Self { why: why.into(), gap: Gap::Blank }
    }
}

#[derive(Debug)]
pub(super) struct Slru {
    files: Arc<dyn Files>,
    pub layout: SlruLayout,
    pub manifest: Option<IsListed>,
    /// The numbers of the segments that exist. The directory is listed only when a segment is found
    /// to be missing.
    segments: OnceLock<Vec<u64>>,
    cache: Mutex<Cache<SlruPage>>,
}

impl Slru {
    pub fn new(files: &Arc<dyn Files>, layout: SlruLayout) -> Self {
        Self {
            files: Arc::clone(files),
            layout,
            manifest: None,
            segments: OnceLock::new(),
            cache: Mutex::new(Cache::new(MAX_CACHED_PAGES)),
        }
    }

    /// Returns a page from the cache, or reads it. The lock is not held during the read, so other
    /// threads can use the cache in the meantime.
    pub fn page(&self, number: u64) -> SlruPage {
        if let Some(page) = self.cache().get(number) {
            return page;
        }
        let page = self.read(number);
        self.cache().insert(number, page)
    }

    fn cache(&self) -> MutexGuard<'_, Cache<SlruPage>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn path(&self, segment: u64) -> PathBuf {
        Path::new(self.layout.directory).join(self.layout.file_name(segment))
    }

    fn read(&self, page: u64) -> SlruPage {
        let (segment, page_size) = (page / SLRU_PAGES_PER_SEGMENT, self.layout.page_size as u64);
        let (path, start) = (self.path(segment), page % SLRU_PAGES_PER_SEGMENT * page_size);
        let bytes = self.files.find(&path).and_then(|it| it.read(start..start + page_size));
        let (cause, gap) = match bytes {
            Ok(bytes) if bytes.len() == self.layout.page_size => return Ok(bytes.into()),
            Ok(_) => {
                let why = format!("the file is too short: {} bytes are needed", start + page_size);
                (io::Error::other(why), Gap::Unwritten)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => (error, self.gap_at(segment)),
            Err(error) => (error, Gap::Lost),
        };
        Err(Missing {
            why: format!("{}: {cause}", self.files.full_path(&path).display()).into(),
            gap,
        })
    }

    /// Whether the page exists and is all zeros.
    pub fn is_blank(&self, page: u64) -> bool {
        self.page(page).is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0))
    }

    /// Returns the path of a page's file, for messages.
    pub fn full_path(&self, page: u64) -> PathBuf {
        self.files.full_path(&self.path(page / SLRU_PAGES_PER_SEGMENT))
    }

    /// Whether any of these pages of one segment is missing or all zeros. The cache is not used.
    pub fn has_gap(&self, pages: &[u64]) -> bool {
        let (Some(first), page_size) = (pages.first(), self.layout.page_size) else { return false };
        let (start, len) =
            (first % SLRU_PAGES_PER_SEGMENT * page_size as u64, pages.len() * page_size);
        let file = self.files.find(&self.path(first / SLRU_PAGES_PER_SEGMENT));
        !file.and_then(|it| it.read(start..start + len as u64)).is_ok_and(|bytes| {
            bytes.len() == len && bytes.chunks(page_size).all(|it| it.iter().any(|&byte| byte != 0))
        })
    }

    /// Classifies a missing segment by its position among the existing ones, allowing for
    /// wraparound.
    fn gap_at(&self, missing: u64) -> Gap {
        let is_listed = self.manifest.as_ref().map(|manifest| manifest.0(&self.path(missing)));
        let segments = self.segments.get_or_init(|| {
            let names = self.files.list(Path::new(self.layout.directory)).unwrap_or_default();
            let numbers = names.iter().filter_map(|it| u64::from_str_radix(it.to_str()?, 16).ok());
            numbers.filter(|&number| number < self.layout.segment_count).collect()
        });
        let count = self.layout.segment_count;
        let later =
            segments.iter().filter(|&&it| (it + count - missing) % count < count / 2).count();
        match later {
            _ if is_listed == Some(true) => Gap::Lost,
            _ if segments.is_empty() => Gap::NoFiles,
            0 => Gap::Unwritten,
            _ if later < segments.len() => Gap::Lost,
            _ if is_listed.is_some() => Gap::Truncated,
            _ => Gap::BeforeFirst,
        }
    }
}

/// A cache with a fixed capacity.
///
/// When the cache is full, it evicts a random entry. If a scan cycles through slightly more pages
/// than fit, most lookups are then still hits. Evicting the oldest entry would make them all
/// misses.
#[derive(Debug)]
struct Cache<T> {
    entries: HashMap<u64, T>,
    /// The keys of `entries`, in a form that allows a random choice.
    keys: Vec<u64>,
    capacity: usize,
    random: Rng,
}

impl<T: Clone> Cache<T> {
    fn new(capacity: usize) -> Self {
        Self { entries: HashMap::new(), keys: Vec::new(), capacity, random: Rng::with_seed(0) }
    }

    fn get(&self, key: u64) -> Option<T> {
        self.entries.get(&key).cloned()
    }

    /// Inserts a value and returns it. If another thread has inserted this key first, its value is
    /// kept and returned instead, so that all threads see the same page.
    fn insert(&mut self, key: u64, value: T) -> T {
        if let Some(kept) = self.get(key) {
            return kept;
        }
        if self.keys.len() == self.capacity {
            let evicted = self.keys.swap_remove(self.random.usize(..self.capacity));
            self.entries.remove(&evicted);
        }
        self.keys.push(key);
        self.entries.insert(key, value.clone());
        value
    }
}

/// Where a missing entry should have been. This decides whether the activity of a running server
/// can explain why it is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gap {
    /// The page exists, but the entry is not valid. The server may have been about to write it.
    Blank,
    /// The entry is past the end of its file, or past the last file. The server may not have
    /// written it yet.
    Unwritten,
    /// The entry is before the first file. `VACUUM` may have removed it with `SimpleLruTruncate`.
    BeforeFirst,
    /// The entry is before the first file, and the manifest shows that the backup never had its
    /// file.
    Truncated,
    /// The directory has no files at all.
    NoFiles,
    /// The entry's file is missing between two others, or is missing although the manifest lists
    /// it, or cannot be read.
    Lost,
}

/// When `pg_xact` and `pg_multixact` were copied, relative to the control file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CopyTime {
    /// After the server was shut down. No ID from `next` on has been assigned.
    AfterShutdown,
    /// The WAL was replayed to its end, but a tool such as `cp` may have copied the WAL before the
    /// other files. The status of IDs before `next` is final, and later IDs can occur.
    AfterEndOfWal,
    /// After the checkpoint in the control file. That checkpoint wrote the pages of all IDs before
    /// `next`.
    AfterCheckpoint,
    /// At an unknown time, possibly before that checkpoint.
    Unknown,
}

/// The range of transaction IDs or multixact IDs that are in use according to the control file.
#[derive(Clone, Copy, Debug)]
pub(super) struct IdRange {
    pub oldest: u32,
    pub next: u32,
    pub copy_time: CopyTime,
}

impl IdRange {
    /// Whether the copy must have a record of the ID, and that record can no longer change.
    pub fn is_final(&self, id: u32) -> bool {
        match self.copy_time {
            CopyTime::AfterShutdown => true,
            CopyTime::AfterEndOfWal => precedes(id, self.next),
            CopyTime::AfterCheckpoint | CopyTime::Unknown => false,
        }
    }

    /// Whether the server cannot have assigned the ID.
    pub fn is_impossible(&self, id: u32) -> bool {
        self.is_final(id) && !precedes(id, self.next)
    }

    /// Whether an undamaged copy can lack the record of `id`, given where the record is missing.
    pub fn can_be_missing(&self, id: u32, gap: Gap) -> bool {
        let is_new = !precedes(id, self.next);
        !self.is_final(id)
            && match gap {
                Gap::Unwritten => is_new || self.copy_time == CopyTime::Unknown,
                Gap::BeforeFirst => is_new || precedes(id, self.oldest),
                Gap::Blank | Gap::Truncated => true,
                Gap::NoFiles => is_new,
                Gap::Lost => false,
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn misses(cache: &mut Cache<u64>, keys: impl Iterator<Item = u64>) -> usize {
        keys.filter(|&key| cache.get(key).is_none() && cache.insert(key, key) == key).count()
    }

    #[test]
    fn any_two_pages_stay_in_a_full_cache() {
        let mut cache = Cache::new(1024);
        assert_eq!(misses(&mut cache, 0..1024), 1024);
        let in_turn = |pair: u64| (0..100).map(move |turn| 2 * pair + turn % 2);
        let missed = misses(&mut cache, (1000..3000).flat_map(in_turn));
        // One page of a pair evicts the other in about one of 1,024 cases.
        assert!((4000..4020).contains(&missed), "{missed}");
        assert_eq!((cache.entries.len(), cache.keys.len()), (1024, 1024));
    }

    #[test]
    fn a_cycle_that_almost_fits_mostly_hits() {
        let missed = misses(&mut Cache::new(1024), (0..1100).cycle().take(110_000));
        assert!(missed < 22_000, "{missed}");
    }
}
