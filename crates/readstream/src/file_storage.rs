//! The [`Storage`] for ordinary files.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, RwLock};
use std::time::SystemTime;
use std::{fmt, fs, io};

use nix::libc::{EMFILE, ENFILE};
use nix::sys::resource::{Resource, getrlimit};
use rustc_hash::FxHashMap;

use crate::{
    AsyncBackend, Backend, BlockId, BlockNumber, BoxError, Caching, Cause, Descriptor, Extent,
    FileId, Storage, unpoisoned,
};

type Check = dyn Fn(BlockId, &[u8]) -> Result<(), BoxError> + Send + Sync;

/// The number of descriptors that all storages of the process keep open for later reads.
static KEPT_DESCRIPTORS: AtomicUsize = AtomicUsize::new(0);

/// A [`Storage`] of ordinary files or backends, all with the same block size.
///
/// It can hold any number of files. A file that was added by its path is opened when it is first
/// read, and then stays open for later streams. All storages together use at most a quarter of the
/// process's limit on open files for this. Other files are reopened when they are needed.
///
/// A [`FileId`] refers to the file that was added, not to its path. If the path is replaced by
/// another file, reads return the old file's bytes for as long as that file is open, and fail after
/// that. Call [`refresh`](Storage::refresh) to switch to the new file.
///
/// An incomplete last block is included in the block count, but reading it as a block fails with
/// [`Cause::Truncated`]. Read it as a [byte range](crate::StreamOptions::read_range) instead.
pub struct FileStorage {
    block_size: usize,
    files: RwLock<FileTable>,
    check: Option<Box<Check>>,
}

#[derive(Debug, Default)]
struct FileTable {
    entries: FxHashMap<FileId, StoredFile>,
    next_id: u32,
    /// The descriptors of this storage that are counted in [`KEPT_DESCRIPTORS`].
    kept: Vec<(FileId, Caching)>,
}

#[derive(Debug)]
struct StoredFile {
    path: PathBuf,
    len: u64,
    block_count: BlockNumber,
    source: FileSource,
    /// The open descriptors, indexed by [`Caching`].
    descriptors: [Option<Descriptor>; 2],
}

#[derive(Clone, Debug)]
enum FileSource {
    Path(Identity),
    /// An open file or a backend. The storage holds it until the file is removed.
    Open(Descriptor),
}

/// Identifies a file. The creation time is included because file systems reuse an inode number as
/// soon as it is free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Identity {
    device: u64,
    inode: u64,
    created: Option<SystemTime>,
}

impl Identity {
    fn of(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino(), created: metadata.created().ok() }
    }
}

impl FileStorage {
    /// Creates a storage without files. To read only byte ranges, use [`default`](Self::default).
    pub fn new(block_size: usize) -> Self {
        Self { block_size, files: RwLock::default(), check: None }
    }

    /// Creates a storage that contains one file, as `FileId(0)`.
    ///
    /// # Errors
    /// See [`add`](Self::add).
    pub fn open(path: impl Into<PathBuf>, block_size: usize) -> io::Result<Self> {
        let storage = Self::new(block_size);
        storage.add(path)?;
        Ok(storage)
    }

    /// Sets a function that verifies every block when it is read. A block for which it returns an
    /// error fails with [`Cause::Rejected`], and is never cached in a pool.
    #[must_use]
    pub fn with_check(
        mut self,
        check: impl Fn(BlockId, &[u8]) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.check = Some(Box::new(check));
        self
    }

    /// Adds a file and records its size. Files are numbered from 0, in the order in which they are
    /// added.
    ///
    /// # Errors
    /// Fails if the path does not lead to a regular file, if the file has 2³² blocks or more, or if
    /// the block size is 0.
    pub fn add(&self, path: impl Into<PathBuf>) -> io::Result<FileId> {
        let path = path.into();
        let metadata = require_regular_file(&path, fs::metadata(&path))?;
        self.insert(path, metadata.len(), FileSource::Path(Identity::of(&metadata)))
    }

    /// Adds a file that is open for reading, and records its size. The file stays open until it is
    /// removed, so it may be renamed or unlinked. Errors show `name` as its path.
    ///
    /// # Errors
    /// See [`add`](Self::add).
    pub fn add_file(&self, name: impl Into<PathBuf>, file: File) -> io::Result<FileId> {
        let name = name.into();
        let len = require_regular_file(&name, file.metadata())?.len();
        self.insert(name, len, FileSource::Open(file.into()))
    }

    /// Adds a backend that holds `len` bytes. Errors show `name` as its path.
    ///
    /// # Errors
    /// Fails if the backend has 2³² blocks or more, or if the block size is 0.
    pub fn add_backend(
        &self,
        name: impl Into<PathBuf>,
        backend: Arc<dyn Backend>,
        len: u64,
    ) -> io::Result<FileId> {
        self.insert(name.into(), len, FileSource::Open(Descriptor::from_backend(backend)))
    }

    /// Like [`add_backend`](Self::add_backend), for an async backend.
    ///
    /// # Errors
    /// See [`add_backend`](Self::add_backend).
    pub fn add_async_backend(
        &self,
        name: impl Into<PathBuf>,
        backend: Arc<dyn AsyncBackend>,
        len: u64,
    ) -> io::Result<FileId> {
        self.insert(name.into(), len, FileSource::Open(Descriptor::from_async_backend(backend)))
    }

    /// Removes a file from the storage, and returns whether it was there. Its [`FileId`] is never
    /// reused.
    ///
    /// A stream that has the file open can still read it, and the file is closed when no stream
    /// uses it any more. A pool keeps the file's blocks until you call
    /// [`invalidate_file`](crate::BufferPool::invalidate_file).
    pub fn remove(&self, file: FileId) -> bool {
        let mut files = unpoisoned(self.files.write());
        files.close(|kept| kept == file);
        files.entries.remove(&file).is_some()
    }

    /// Returns the number of blocks that a file had when it was added or last
    /// [refreshed](Storage::refresh), or 0 if the file is unknown.
    pub fn block_count(&self, file: FileId) -> BlockNumber {
        self.with_entry(file, |entry| entry.block_count).unwrap_or(0)
    }

    /// Like [`block_count`](Self::block_count), but returns the size in bytes.
    pub fn byte_count(&self, file: FileId) -> u64 {
        self.with_entry(file, |entry| entry.len).unwrap_or(0)
    }

    fn insert(&self, path: PathBuf, len: u64, source: FileSource) -> io::Result<FileId> {
        let block_count = self.count_blocks(&path, len)?;
        let mut files = unpoisoned(self.files.write());
        let file = FileId(files.next_id);
        files.next_id = file
            .0
            .checked_add(1)
            .ok_or_else(|| io::Error::other("the storage has too many files"))?;
        files
            .entries
            .insert(file, StoredFile { path, len, block_count, source, descriptors: [None, None] });
        Ok(file)
    }

    #[inline]
    fn with_entry<T>(&self, file: FileId, get: impl FnOnce(&StoredFile) -> T) -> io::Result<T> {
        unpoisoned(self.files.read()).entries.get(&file).map(get).ok_or_else(unknown_file)
    }

    fn count_blocks(&self, path: &Path, len: u64) -> io::Result<BlockNumber> {
        if self.block_size == 0 {
            return Err(error_with_path(path, io::ErrorKind::InvalidInput, &"the block size is 0"));
        }
        let blocks = len.div_ceil(self.block_size as u64);
        blocks.try_into().map_err(|_| {
            error_with_path(path, io::ErrorKind::FileTooLarge, &"the file has too many blocks")
        })
    }

    /// Opens a file, and keeps it open for later if the limit on descriptors allows that.
    #[cold]
    fn open_entry(&self, file: FileId, caching: Caching) -> io::Result<Descriptor> {
        let (path, source) = self.with_entry(file, |it| (it.path.clone(), it.source.clone()))?;
        let open = || match &source {
            FileSource::Path(_) => Descriptor::open(&path, caching),
            FileSource::Open(descriptor) => descriptor.reopen(caching),
        };
        let descriptor = open().or_else(|error| {
            if !matches!(error.raw_os_error(), Some(EMFILE | ENFILE)) {
                return Err(error);
            }
            unpoisoned(self.files.write()).close(|_| true);
            open()
        })?;
        let opened = match (&source, descriptor.file()) {
            (FileSource::Path(_), Some(opened)) => Some(Identity::of(&opened.metadata()?)),
            _ => None,
        };

        // Compare the identities under the lock, because another thread may have refreshed the file
        // in the meantime.
        let mut files = unpoisoned(self.files.write());
        let entry = files.entries.get_mut(&file).ok_or_else(unknown_file)?;
        match &entry.source {
            FileSource::Path(expected) if opened != Some(*expected) => {
                let why = "the file was replaced by another file after it was added";
                return Err(io::Error::new(io::ErrorKind::StaleNetworkFileHandle, why));
            }
            // The storage holds this descriptor anyway, so it does not count towards the limit.
            FileSource::Open(given) if given.is_same(&descriptor) => {
                entry.descriptors[caching as usize] = Some(descriptor.clone());
            }
            _ if entry.descriptors[caching as usize].is_none() => {
                files.keep(file, caching, &descriptor)
            }
            _ => {}
        }
        Ok(descriptor)
    }
}

/// Creates a storage without files, for byte ranges. Its blocks have 8 KiB, which for ranges is only
/// the unit of the combine limit and of the counters.
impl Default for FileStorage {
    fn default() -> Self {
        Self::new(8192)
    }
}

impl FileTable {
    fn keep(&mut self, file: FileId, caching: Caching, descriptor: &Descriptor) {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft / 4);
        let limit = usize::try_from(limit).unwrap_or(usize::MAX);
        let add_one = |kept: usize| (kept < limit).then_some(kept + 1);
        if KEPT_DESCRIPTORS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add_one).is_err() {
            if self.kept.is_empty() {
                return;
            }
            // Close a random file. Unlike LRU, this needs no bookkeeping for each read, and there
            // is no access pattern that always misses.
            let (victim, caching) = self.kept.swap_remove(fastrand::usize(..self.kept.len()));
            set_descriptor(&mut self.entries, victim, caching, None);
        }
        self.kept.push((file, caching));
        set_descriptor(&mut self.entries, file, caching, Some(descriptor.clone()));
    }

    /// Releases the kept descriptors of the files for which `is_chosen` returns true.
    fn close(&mut self, is_chosen: impl Fn(FileId) -> bool) {
        for (file, caching) in self.kept.extract_if(.., |(file, _)| is_chosen(*file)) {
            set_descriptor(&mut self.entries, file, caching, None);
            KEPT_DESCRIPTORS.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Drop for FileTable {
    fn drop(&mut self) {
        self.close(|_| true);
    }
}

fn set_descriptor(
    entries: &mut FxHashMap<FileId, StoredFile>,
    file: FileId,
    caching: Caching,
    descriptor: Option<Descriptor>,
) {
    entries.get_mut(&file).expect("a kept file has an entry").descriptors[caching as usize] =
        descriptor;
}

fn unknown_file() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "no such file in the storage")
}

fn error_with_path(path: &Path, kind: io::ErrorKind, cause: &dyn fmt::Display) -> io::Error {
    io::Error::new(kind, format!("{}: {cause}", path.display()))
}

fn require_regular_file(path: &Path, metadata: io::Result<Metadata>) -> io::Result<Metadata> {
    match metadata {
        Ok(metadata) if metadata.is_file() => Ok(metadata),
        Ok(_) => Err(error_with_path(path, io::ErrorKind::InvalidInput, &"not a regular file")),
        Err(error) => Err(error_with_path(path, error.kind(), &error)),
    }
}

impl Storage for FileStorage {
    fn block_size(&self) -> usize {
        self.block_size
    }

    /// If the file was added by its path, this also switches to the file that has the path now.
    fn refresh(&self, file: FileId) -> io::Result<BlockNumber> {
        let (path, source) = self.with_entry(file, |it| (it.path.clone(), it.source.clone()))?;
        let metadata = match &source {
            FileSource::Path(_) => fs::metadata(&path),
            FileSource::Open(descriptor) => match descriptor.file() {
                Some(open) => open.metadata(),
                None => return Ok(self.block_count(file)),
            },
        };
        let metadata = require_regular_file(&path, metadata)?;
        let block_count = self.count_blocks(&path, metadata.len())?;

        let mut files = unpoisoned(self.files.write());
        let entry = files.entries.get_mut(&file).ok_or_else(unknown_file)?;
        (entry.len, entry.block_count) = (metadata.len(), block_count);
        if let FileSource::Path(identity) = &mut entry.source
            && *identity != Identity::of(&metadata)
        {
            *identity = Identity::of(&metadata);
            files.close(|kept| kept == file);
        }
        Ok(block_count)
    }

    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause> {
        let (block_count, kept) = self.with_entry(block.file, |entry| {
            (entry.block_count, entry.descriptors[caching as usize].clone())
        })?;
        if block.number >= block_count {
            return Err(Cause::PastEnd { block_count });
        }
        let descriptor = kept.map_or_else(|| self.open_entry(block.file, caching), Ok)?;
        Ok(Extent::new(descriptor, 0..block_count, 0))
    }

    fn path(&self, block: BlockId) -> PathBuf {
        let path = self.with_entry(block.file, |entry| entry.path.clone());
        path.unwrap_or_else(|_| format!("file {}", block.file.0).into())
    }

    fn check(&self, first: BlockId, pages: &[u8], reject: &mut dyn FnMut(BlockNumber, BoxError)) {
        let Some(check) = &self.check else { return };
        for (page, number) in pages.chunks_exact(self.block_size).zip(first.number..) {
            if let Err(error) = check(first.file.block(number), page) {
                reject(number, error);
            }
        }
    }

    fn has_check(&self) -> bool {
        self.check.is_some()
    }
}

impl fmt::Debug for FileStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileStorage")
            .field("block_size", &self.block_size)
            .field("files", &unpoisoned(self.files.read()).entries.len())
            .finish_non_exhaustive()
    }
}
