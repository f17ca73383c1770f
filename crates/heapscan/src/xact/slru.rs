//! The directories of small segments in which a server keeps what it knows of transactions.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use pagefile::Files;
use pagefile::release::SLRU_PAGES_PER_SEGMENT;

/// 8 MiB of 8 kB pages. In `pg_xact` that is 33 million transactions.
const MOST_CACHED_PAGES: usize = 1024;

pub(super) type SlruPage = Result<Arc<[u8]>, Lack>;

/// Why an entry cannot be had.
#[derive(Clone, Debug)]
pub(super) struct Lack {
    pub why: Arc<str>,
    /// Whether it would be explained by a copy that was taken before the entry was written.
    pub may_be_unwritten: bool,
}

impl Lack {
    pub fn unwritten(why: &str) -> Self {
        Self { why: why.into(), may_be_unwritten: true }
    }
}

#[derive(Debug)]
pub(super) struct Slru {
    files: Arc<dyn Files>,
    directory: &'static str,
    pub name_digits: usize,
    pub page_size: usize,
    cached: Mutex<HashMap<u64, SlruPage>>,
}

impl Slru {
    pub fn new(files: &Arc<dyn Files>, directory: &'static str, page_size: usize) -> Self {
        Self {
            files: Arc::clone(files),
            directory,
            name_digits: 4,
            page_size,
            cached: Mutex::default(),
        }
    }

    /// The page that holds entry `number`, if each has `per_page`, and the entry's place in it.
    pub fn page_of(&self, number: u32, per_page: usize) -> (SlruPage, usize) {
        (self.page(u64::from(number) / per_page as u64), number as usize % per_page)
    }

    pub fn page(&self, page: u64) -> SlruPage {
        let mut cached = self.cached.lock().unwrap_or_else(PoisonError::into_inner);
        if cached.len() == MOST_CACHED_PAGES
            && !cached.contains_key(&page)
            && let Some(&any) = cached.keys().next()
        {
            cached.remove(&any);
        }
        cached.entry(page).or_insert_with(|| self.read(page)).clone()
    }

    /// Entry `number` of a directory of 32-bit words.
    pub fn word(&self, number: u32) -> Result<u32, Lack> {
        let (page, place) = self.page_of(number, self.page_size / 4);
        Ok(u32::from_le_bytes(page?.as_chunks().0[place]))
    }

    fn read(&self, page: u64) -> SlruPage {
        let path = |segment: u64| {
            Path::new(self.directory).join(format!("{segment:00$X}", self.name_digits))
        };
        let (segment, place) = (page / SLRU_PAGES_PER_SEGMENT, page % SLRU_PAGES_PER_SEGMENT);
        let range = place * self.page_size as u64..(place + 1) * self.page_size as u64;
        let (cause, may_be_unwritten) =
            match self.files.find(&path(segment)).and_then(|it| it.read(range)) {
                Ok(bytes) if bytes.len() == self.page_size => return Ok(bytes.into()),
                Ok(_) => (io::Error::other("the file is too short"), true),
                Err(error) => {
                    let is_next = error.kind() == io::ErrorKind::NotFound
                        && self.files.find(&path(segment.wrapping_sub(1))).is_ok()
                        && self.files.find(&path(segment + 1)).is_err();
                    (error, is_next)
                }
            };
        let why = format!("{}: {cause}", self.files.full_path(&path(segment)).display()).into();
        Err(Lack { why, may_be_unwritten })
    }
}
