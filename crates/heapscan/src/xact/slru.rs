//! Reads an SLRU: a directory of small segment files, such as `pg_xact`, in which the server
//! records transactions. The file names and layout follow `SlruFileName` and
//! `SlruPhysicalReadPage`.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{fmt, io};

use pagefile::Files;
use pagefile::release::SLRU_PAGES_PER_SEGMENT;

use super::cache::Cache;

/// This is 8 MiB with 8 kB pages. In `pg_xact`, it covers 33 million transactions.
const MAX_CACHED_PAGES: usize = 1024;

pub(super) type SlruPage = Result<Arc<[u8]>, Missing>;

/// A function that returns whether a backup's manifest lists a file.
#[derive(Clone)]
pub(super) struct Manifest(pub Arc<dyn Fn(&Path) -> bool + Send + Sync>);

impl fmt::Debug for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Manifest")
    }
}

/// The reason why an entry cannot be read.
#[derive(Clone, Debug)]
pub(super) struct Missing {
    pub why: Arc<str>,
    pub gap: Gap,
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

impl Missing {
    pub fn blank(why: &str) -> Self {
        Self { why: why.into(), gap: Gap::Blank }
    }
}

#[derive(Debug)]
pub(super) struct Slru {
    files: Arc<dyn Files>,
    directory: &'static str,
    pub page_size: usize,
    /// The minimum number of hexadecimal digits in a file name.
    pub name_digits: usize,
    pub manifest: Option<Manifest>,
    /// The number of possible segments. Segment numbers wrap around to 0 here.
    segment_count: u64,
    /// The numbers of the segments that exist. The directory is listed only when a segment is found
    /// to be missing.
    segments: OnceLock<Vec<u64>>,
    cache: Mutex<Cache<SlruPage>>,
}

impl Slru {
    /// `last_page` is the page that holds the highest possible entry.
    pub fn new(
        files: &Arc<dyn Files>,
        directory: &'static str,
        page_size: usize,
        last_page: u64,
    ) -> Self {
        Self {
            files: Arc::clone(files),
            directory,
            page_size,
            name_digits: 4,
            manifest: None,
            segment_count: last_page / SLRU_PAGES_PER_SEGMENT + 1,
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
        Path::new(self.directory).join(format!("{segment:00$X}", self.name_digits))
    }

    fn read(&self, page: u64) -> SlruPage {
        let (segment, page_size) = (page / SLRU_PAGES_PER_SEGMENT, self.page_size as u64);
        let (path, start) = (self.path(segment), page % SLRU_PAGES_PER_SEGMENT * page_size);
        let (cause, gap) = match self
            .files
            .find(&path)
            .and_then(|it| it.read(start..start + page_size))
        {
            Ok(bytes) if bytes.len() == self.page_size => return Ok(bytes.into()),
            Ok(_) => {
                let needed = start + page_size;
                (
                    io::Error::other(format!("the file is too short: {needed} bytes are needed")),
                    Gap::Unwritten,
                )
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => (error, self.gap_at(segment)),
            Err(error) => (error, Gap::Lost),
        };
        Err(Missing {
            why: format!("{}: {cause}", self.files.full_path(&path).display()).into(),
            gap,
        })
    }

    /// Classifies a missing segment by its position among the existing ones, allowing for
    /// wraparound.
    fn gap_at(&self, missing: u64) -> Gap {
        let is_listed = self.manifest.as_ref().map(|manifest| manifest.0(&self.path(missing)));
        let segments = self.segments.get_or_init(|| {
            let names = self.files.list(Path::new(self.directory)).unwrap_or_default();
            let numbers = names.iter().filter_map(|it| u64::from_str_radix(it.to_str()?, 16).ok());
            numbers.filter(|&number| number < self.segment_count).collect()
        });
        let count = self.segment_count;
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
