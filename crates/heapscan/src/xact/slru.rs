//! The directories of small segment files in which a server records its transactions. PostgreSQL
//! calls them SLRUs.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{fmt, io};

use pagefile::Files;
use pagefile::release::SLRU_PAGES_PER_SEGMENT;

use super::cache::Cache;

/// 8 MiB of 8 kB pages. In `pg_xact` that is 33 million transactions.
const MAX_CACHED_PAGES: usize = 1024;

pub(super) type SlruPage = Result<Arc<[u8]>, Missing>;

/// Tells whether a backup's manifest lists a file.
#[derive(Clone)]
pub(super) struct Manifest(pub Arc<dyn Fn(&Path) -> bool + Send + Sync>);

impl fmt::Debug for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Manifest")
    }
}

/// Why an entry cannot be read.
#[derive(Clone, Debug)]
pub(super) struct Missing {
    pub why: Arc<str>,
    pub gap: Gap,
}

/// Where a missing entry lies, which tells whether a running server could be the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gap {
    /// Its page is there, but the entry is not valid. The server may have been about to write it.
    Blank,
    /// After the end of its file or of the last file. The server may not have written it yet.
    Unwritten,
    /// Before the first file. `VACUUM` may have removed it.
    BeforeFirst,
    /// Before the first file, and the manifest shows that the backup never had it.
    Truncated,
    /// The directory has no files at all.
    NoFiles,
    /// Between two files, or in a file that cannot be read or that the manifest lists.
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
    /// The least number of digits in a file's name.
    pub name_digits: usize,
    pub manifest: Option<Manifest>,
    /// Segment numbers wrap around at this one.
    segment_count: u64,
    /// The numbers of the segments that exist. They are listed when one is found missing.
    segments: OnceLock<Vec<u64>>,
    cache: Mutex<Cache<SlruPage>>,
}

impl Slru {
    /// `last_page` is the page of the highest possible entry.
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

    /// The file is read without the lock, so other threads can use the cache meanwhile.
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
        let (cause, gap) =
            match self.files.find(&path).and_then(|it| it.read(start..start + page_size)) {
                Ok(bytes) if bytes.len() == self.page_size => return Ok(bytes.into()),
                Ok(_) => (io::Error::other("the file is too short"), Gap::Unwritten),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    (error, self.gap_at(segment))
                }
                Err(error) => (error, Gap::Lost),
            };
        Err(Missing {
            why: format!("{}: {cause}", self.files.full_path(&path).display()).into(),
            gap,
        })
    }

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
