//! Objects that are read through a [`Backend`].

use std::io::{self, Read};
use std::sync::{Arc, Mutex, Weak};

use readstream::Backend;

use crate::parallel::lock;

/// A backend, and the ranges of it that are in memory at the moment.
pub(super) struct Remote {
    backend: Arc<dyn Backend>,
    pub is_memory: bool,
    downloads: Mutex<Vec<Weak<Download>>>,
}

/// A range of a remote object. While this exists, reads within the range need no request.
pub(super) struct Download {
    pub start: u64,
    pub bytes: Vec<u8>,
}

impl Remote {
    pub fn new(backend: Arc<dyn Backend>, is_memory: bool) -> Self {
        Self { backend, is_memory, downloads: Mutex::default() }
    }

    pub fn serve_from(&self, download: &Arc<Download>) {
        let mut downloads = lock(&self.downloads);
        downloads.retain(|it| it.strong_count() > 0);
        downloads.push(Arc::downgrade(download));
    }
}

impl Backend for Remote {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let holds =
            |it: &Arc<Download>| (it.start..it.start + it.bytes.len() as u64).contains(&offset);
        let download = lock(&self.downloads).iter().filter_map(Weak::upgrade).find(holds);
        match download {
            Some(it) => (&it.bytes[(offset - it.start) as usize..]).read(buffer),
            None => self.backend.read_at(buffer, offset),
        }
    }

    fn read_size(&self) -> usize {
        self.backend.read_size()
    }

    fn depth(&self) -> u32 {
        self.backend.depth()
    }
}

pub(super) struct Memory(pub Vec<u8>);

impl Backend for Memory {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.0.get(offset as usize..).unwrap_or_default().read(buffer)
    }

    fn depth(&self) -> u32 {
        1
    }
}
