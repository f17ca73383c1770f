//! The directories of small segments in which a server keeps what it knows of transactions.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use pagefile::Files;

const PAGES_PER_SEGMENT: u32 = 32;
/// 8 MiB of 8 kB pages. In `pg_xact` that is 33 million transactions.
const MOST_CACHED_PAGES: usize = 1024;

/// A page, or a sentence on why it cannot be had.
pub(super) type SlruPage = Result<Arc<[u8]>, Arc<str>>;

#[derive(Debug)]
pub(super) struct Slru {
    files: Arc<dyn Files>,
    directory: &'static str,
    page_size: usize,
    cached: Mutex<HashMap<u32, SlruPage>>,
}

impl Slru {
    pub fn new(files: &Arc<dyn Files>, directory: &'static str, page_size: usize) -> Self {
        Self { files: Arc::clone(files), directory, page_size, cached: Mutex::default() }
    }

    /// The page that holds entry `number`, if each has `per_page`, and the entry's place in it.
    pub fn page_of(&self, number: u32, per_page: usize) -> (SlruPage, usize) {
        let (page, place) = (number / per_page as u32, number as usize % per_page);
        let mut cached = self.cached.lock().unwrap_or_else(PoisonError::into_inner);
        if cached.len() == MOST_CACHED_PAGES
            && !cached.contains_key(&page)
            && let Some(&any) = cached.keys().next()
        {
            cached.remove(&any);
        }
        (cached.entry(page).or_insert_with(|| self.read(page)).clone(), place)
    }

    /// Entry `number` of a directory of 32-bit words.
    pub fn word(&self, number: u32) -> Result<u32, Arc<str>> {
        let (page, place) = self.page_of(number, self.page_size / 4);
        Ok(u32::from_le_bytes(page?.as_chunks().0[place]))
    }

    fn read(&self, page: u32) -> SlruPage {
        let path = Path::new(self.directory).join(format!("{:04X}", page / PAGES_PER_SEGMENT));
        let (size, place) = (self.page_size as u64, u64::from(page % PAGES_PER_SEGMENT));
        let bytes = self.files.find(&path).and_then(|it| it.read(place * size..(place + 1) * size));
        match bytes {
            Ok(bytes) if bytes.len() == self.page_size => Ok(bytes.into()),
            other => {
                let cause =
                    other.err().unwrap_or_else(|| io::Error::other("the file is too short"));
                Err(format!("{}: {cause}", self.files.full_path(&path).display()).into())
            }
        }
    }
}
