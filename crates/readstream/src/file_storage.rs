//! Storage for plain files.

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
    Backend, BlockId, BlockNumber, BoxError, Caching, Cause, Descriptor, Extent, FileId, Storage,
    unpoisoned,
};

type Check = dyn Fn(BlockId, &[u8]) -> Result<(), BoxError> + Send + Sync;

/// The descriptors that all storages of the process keep open and could close.
static KEPT: AtomicUsize = AtomicUsize::new(0);

/// Plain files, or [`Backend`]s, of equal-sized blocks.
///
/// It can name any number of files. One that was added by its path is opened when it is first read,
/// and is kept open for later streams. All storages together keep at most a quarter of the process's
/// limit on open files in this way, and open the rest again as needed.
///
/// A [`FileId`] stands for the file that was added, not for its path. If another file takes over the
/// path, reads give the old file's bytes while that is still open, and fail otherwise.
/// [`refresh`](Storage::refresh) moves on to the new file.
///
/// A last block that is incomplete counts as a block. Read it as a
/// [byte range](crate::StreamOptions::open_ranges): as a block it fails with [`Cause::Truncated`].
pub struct FileStorage {
    block_size: usize,
    files: RwLock<Files>,
    check: Option<Box<Check>>,
}

#[derive(Debug, Default)]
struct Files {
    entries: FxHashMap<FileId, Entry>,
    next_id: u32,
    /// The descriptors that count towards [`KEPT`].
    kept: Vec<(FileId, Caching)>,
}

#[derive(Debug)]
struct Entry {
    path: PathBuf,
    len: u64,
    block_count: BlockNumber,
    origin: Origin,
    /// By [`Caching`].
    descriptors: [Option<Descriptor>; 2],
}

#[derive(Clone, Debug)]
enum Origin {
    Path(Identity),
    /// An open file or a backend, which the storage holds until it is removed.
    Given(Descriptor),
}

/// File systems use an inode number again as soon as it is free, so the time of birth counts too.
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
    /// A storage with no files yet.
    ///
    /// If it is only for byte ranges, `block_size` is just the unit of the streams' settings, and
    /// 4,096 or 8,192 is a good choice.
    pub fn new(block_size: usize) -> Self {
        Self { block_size, files: RwLock::default(), check: None }
    }

    /// A storage of one file.
    ///
    /// # Errors
    /// As for [`add`](Self::add).
    pub fn open(path: impl Into<PathBuf>, block_size: usize) -> io::Result<Self> {
        let storage = Self::new(block_size);
        storage.add(path)?;
        Ok(storage)
    }

    /// Has every block inspected when it is read. One that is refused fails with
    /// [`Cause::Rejected`], and never enters a pool.
    #[must_use]
    pub fn with_check(
        mut self,
        check: impl Fn(BlockId, &[u8]) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.check = Some(Box::new(check));
        self
    }

    /// Measures a file and adds it. Files are numbered from 0, in the order of adding.
    ///
    /// # Errors
    /// If it is not a regular file or has 2³² blocks or more, or if the block size is 0.
    pub fn add(&self, path: impl Into<PathBuf>) -> io::Result<FileId> {
        let path = path.into();
        let metadata = regular(&path, fs::metadata(&path))?;
        self.insert(path, metadata.len(), Origin::Path(Identity::of(&metadata)))
    }

    /// Measures a file that is open for reading, and adds it. It stays open until it is removed, so
    /// it may be renamed or unlinked. `name` is shown in errors.
    ///
    /// # Errors
    /// As for [`add`](Self::add).
    pub fn add_file(&self, name: impl Into<PathBuf>, file: File) -> io::Result<FileId> {
        let name = name.into();
        let len = regular(&name, file.metadata())?.len();
        self.insert(name, len, Origin::Given(file.into()))
    }

    /// Adds a backend that holds `len` bytes. `name` is shown in errors.
    ///
    /// # Errors
    /// If it has 2³² blocks or more, or if the block size is 0.
    pub fn add_backend(
        &self,
        name: impl Into<PathBuf>,
        backend: Arc<dyn Backend>,
        len: u64,
    ) -> io::Result<FileId> {
        self.insert(name.into(), len, Origin::Given(Descriptor::from_backend(backend)))
    }

    /// Forgets a file, and says whether it was there. Its number is never used again.
    ///
    /// A stream that has the file open can still read it, and the file is closed when the last such
    /// stream lets go. A pool keeps its blocks until
    /// [`invalidate_file`](crate::BufferPool::invalidate_file) is called.
    pub fn remove(&self, file: FileId) -> bool {
        let mut files = unpoisoned(self.files.write());
        files.close(|kept| kept == file);
        files.entries.remove(&file).is_some()
    }

    /// The length of a file in blocks when it was added or last [refreshed](Storage::refresh); 0 for
    /// an unknown one.
    pub fn block_count(&self, file: FileId) -> BlockNumber {
        self.with_entry(file, |entry| entry.block_count).unwrap_or(0)
    }

    /// The same in bytes.
    pub fn byte_count(&self, file: FileId) -> u64 {
        self.with_entry(file, |entry| entry.len).unwrap_or(0)
    }

    fn insert(&self, path: PathBuf, len: u64, origin: Origin) -> io::Result<FileId> {
        let block_count = self.count_blocks(&path, len)?;
        let mut files = unpoisoned(self.files.write());
        let file = FileId(files.next_id);
        files.next_id = file.0.checked_add(1).ok_or_else(|| io::Error::other("too many files"))?;
        files
            .entries
            .insert(file, Entry { path, len, block_count, origin, descriptors: [None, None] });
        Ok(file)
    }

    #[inline]
    fn with_entry<T>(&self, file: FileId, get: impl FnOnce(&Entry) -> T) -> io::Result<T> {
        unpoisoned(self.files.read()).entries.get(&file).map(get).ok_or_else(unknown_file)
    }

    fn count_blocks(&self, path: &Path, len: u64) -> io::Result<BlockNumber> {
        if self.block_size == 0 {
            return Err(named(path, io::ErrorKind::InvalidInput, &"the block size is 0"));
        }
        let blocks = len.div_ceil(self.block_size as u64);
        blocks.try_into().map_err(|_| named(path, io::ErrorKind::FileTooLarge, &"too many blocks"))
    }

    /// Opens a file, and keeps it open if the limit allows.
    #[cold]
    fn open_entry(&self, file: FileId, caching: Caching) -> io::Result<Descriptor> {
        let (path, origin) = self.with_entry(file, |it| (it.path.clone(), it.origin.clone()))?;
        let open = || match &origin {
            Origin::Path(_) => Descriptor::open(&path, caching),
            Origin::Given(descriptor) => descriptor.reopen(caching),
        };
        let descriptor = open().or_else(|error| {
            if !matches!(error.raw_os_error(), Some(EMFILE | ENFILE)) {
                return Err(error);
            }
            unpoisoned(self.files.write()).close(|_| true);
            open()
        })?;
        let opened = match (&origin, descriptor.file()) {
            (Origin::Path(_), Some(opened)) => Some(Identity::of(&opened.metadata()?)),
            _ => None,
        };

        // The comparison is made under the lock, because the file may have been refreshed meanwhile.
        let mut files = unpoisoned(self.files.write());
        let entry = files.entries.get_mut(&file).ok_or_else(unknown_file)?;
        match &entry.origin {
            Origin::Path(expected) if opened != Some(*expected) => {
                let why = "another file has taken the place of the one that was added";
                return Err(io::Error::new(io::ErrorKind::StaleNetworkFileHandle, why));
            }
            // It is open anyway, so keeping it costs nothing.
            Origin::Given(given) if given.is_same(&descriptor) => {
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

impl Files {
    fn keep(&mut self, file: FileId, caching: Caching, descriptor: &Descriptor) {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft / 4);
        let limit = usize::try_from(limit).unwrap_or(usize::MAX);
        let add_one = |kept: usize| (kept < limit).then_some(kept + 1);
        if KEPT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add_one).is_err() {
            if self.kept.is_empty() {
                return;
            }
            // A random choice needs no bookkeeping on the way to a read, and no order of reads defeats it.
            let (victim, caching) = self.kept.swap_remove(fastrand::usize(..self.kept.len()));
            set_descriptor(&mut self.entries, victim, caching, None);
        }
        self.kept.push((file, caching));
        set_descriptor(&mut self.entries, file, caching, Some(descriptor.clone()));
    }

    /// Lets go of the kept descriptors of some files.
    fn close(&mut self, is_chosen: impl Fn(FileId) -> bool) {
        for (file, caching) in self.kept.extract_if(.., |(file, _)| is_chosen(*file)) {
            set_descriptor(&mut self.entries, file, caching, None);
            KEPT.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        self.close(|_| true);
    }
}

fn set_descriptor(
    entries: &mut FxHashMap<FileId, Entry>,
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

fn named(path: &Path, kind: io::ErrorKind, cause: &dyn fmt::Display) -> io::Error {
    io::Error::new(kind, format!("{}: {cause}", path.display()))
}

fn regular(path: &Path, metadata: io::Result<Metadata>) -> io::Result<Metadata> {
    match metadata {
        Ok(metadata) if metadata.is_file() => Ok(metadata),
        Ok(_) => Err(named(path, io::ErrorKind::InvalidInput, &"not a regular file")),
        Err(error) => Err(named(path, error.kind(), &error)),
    }
}

impl Storage for FileStorage {
    fn block_size(&self) -> usize {
        self.block_size
    }

    /// For a file that was added by its path, this also moves on to whatever file has that path now.
    fn refresh(&self, file: FileId) -> io::Result<BlockNumber> {
        let (path, origin) = self.with_entry(file, |it| (it.path.clone(), it.origin.clone()))?;
        let metadata = match &origin {
            Origin::Path(_) => fs::metadata(&path),
            Origin::Given(descriptor) => match descriptor.file() {
                Some(open) => open.metadata(),
                None => return Ok(self.block_count(file)),
            },
        };
        let metadata = regular(&path, metadata)?;
        let block_count = self.count_blocks(&path, metadata.len())?;

        let mut files = unpoisoned(self.files.write());
        let entry = files.entries.get_mut(&file).ok_or_else(unknown_file)?;
        (entry.len, entry.block_count) = (metadata.len(), block_count);
        if let Origin::Path(identity) = &mut entry.origin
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
