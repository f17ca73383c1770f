//! Objects that are read through a backend.

use std::io::{self, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use readstream::bytes::Bytes;
use readstream::{
    AsyncBackend, Backend, BackendRead, Depth, Descriptor, FileStorage, StreamOptions,
};

use super::file_span::{FileSpan, Holder};
use super::stream::into_io;
use crate::parallel::lock;

pub(super) enum Remote {
    /// Bytes in memory, or bytes that are made when they are read.
    Local {
        backend: Arc<dyn Backend>,
        is_memory: bool,
    },
    Object(Arc<Object>),
}

impl Remote {
    pub fn descriptor(&self) -> Descriptor {
        match self {
            Self::Local { backend, .. } => Descriptor::from_backend(Arc::clone(backend)),
            Self::Object(object) => Descriptor::from_async_backend(object.clone()),
        }
    }

    pub fn object(&self) -> Option<&Arc<Object>> {
        match self {
            Self::Local { .. } => None,
            Self::Object(object) => Some(object),
        }
    }
}

/// An object in a remote store, and the ranges of it that are in memory at the moment.
pub(super) struct Object {
    pub address: Option<PathBuf>,
    backend: Arc<dyn AsyncBackend>,
    depth: Depth,
    downloads: Mutex<Vec<Weak<Download>>>,
}

/// A range of a remote object.
pub(super) struct Download {
    pub start: u64,
    pub bytes: Bytes,
}

impl Download {
    /// Returns the bytes from `offset` on, if there are any.
    pub fn from(&self, offset: u64) -> Option<Bytes> {
        let skipped = usize::try_from(offset.checked_sub(self.start)?).ok()?;
        (skipped < self.bytes.len()).then(|| self.bytes.slice(skipped..))
    }
}

impl Object {
    pub fn new(backend: Arc<dyn AsyncBackend>, address: Option<PathBuf>) -> Self {
        Self { address, depth: backend.depth(), backend, downloads: Mutex::default() }
    }

    /// Reads a range, which must be within the object.
    pub fn download(self: &Arc<Self>, range: Range<u64>) -> io::Result<Download> {
        let (storage, start) = (FileStorage::default(), range.start);
        storage.add_async_backend("", self.clone(), range.end)?;
        // The caller limits the range. With a limit of its own, the read never waits for a budget.
        let options = StreamOptions::new().memory_limit(usize::MAX);
        Ok(Download {
            start,
            bytes: options.read_range(Arc::new(storage), range).map_err(into_io)?,
        })
    }

    /// Returns the bytes from `offset` on that are in memory.
    pub fn downloaded(&self, offset: u64) -> Option<Bytes> {
        lock(&self.downloads).iter().find_map(|download| download.upgrade()?.from(offset))
    }
}

impl FileSpan {
    /// Downloads the span if it is part of one remote object. While the result exists, reads within
    /// the span need no request.
    pub(super) fn download(&self) -> io::Result<Option<Arc<Download>>> {
        let Holder::Remote(remote) = &self.holder else { return Ok(None) };
        let Some(object) = remote.object() else { return Ok(None) };
        let download = Arc::new(object.download(self.offset..self.offset + self.size)?);
        let mut downloads = lock(&object.downloads);
        downloads.retain(|it| it.strong_count() > 0);
        downloads.push(Arc::downgrade(&download));
        Ok(Some(download))
    }
}

impl AsyncBackend for Object {
    fn read_range(&self, range: Range<u64>) -> BackendRead {
        let Some(mut bytes) = self.downloaded(range.start) else {
            return self.backend.read_range(range);
        };
        bytes.truncate((range.end - range.start) as usize);
        Box::pin(std::future::ready(Ok(bytes)))
    }

    fn read_size(&self) -> usize {
        self.backend.read_size()
    }

    fn max_gap(&self) -> usize {
        self.backend.max_gap()
    }

    fn depth(&self) -> Depth {
        self.depth.clone()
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
