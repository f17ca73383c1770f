//! Storage for plain files.

use std::path::{Path, PathBuf};
use std::sync::RwLock;
use std::{fmt, fs, io};

use crate::{
    BlockId, BlockNumber, BoxError, Caching, Cause, Descriptor, Extent, FileId, Storage, unpoisoned,
};

type Check = dyn Fn(BlockId, &[u8]) -> Result<(), BoxError> + Send + Sync;

/// Plain files of equal-sized blocks.
///
/// It holds paths and lengths, not descriptors, so it can name any number of files. A last block
/// that is incomplete counts, and fails with [`Cause::Truncated`] when it is read.
pub struct FileStorage {
    block_size: usize,
    files: RwLock<Vec<(PathBuf, BlockNumber)>>,
    check: Option<Box<Check>>,
}

impl FileStorage {
    /// A storage with no files yet.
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
        let block_count = self.measure(&path)?;
        let mut files = unpoisoned(self.files.write());
        let file = FileId(files.len().try_into().map_err(io::Error::other)?);
        files.push((path, block_count));
        Ok(file)
    }

    /// The length of a file when it was added or last [refreshed](Storage::refresh); 0 for an
    /// unknown one.
    pub fn block_count(&self, file: FileId) -> BlockNumber {
        self.entry(file).map_or(0, |(_, block_count)| block_count)
    }

    fn entry(&self, file: FileId) -> io::Result<(PathBuf, BlockNumber)> {
        let entry = unpoisoned(self.files.read()).get(file.0 as usize).cloned();
        entry.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "no such file in the storage"))
    }

    fn measure(&self, path: &Path) -> io::Result<BlockNumber> {
        let named = |kind: io::ErrorKind, cause: &dyn fmt::Display| {
            io::Error::new(kind, format!("{}: {cause}", path.display()))
        };
        let metadata = fs::metadata(path).map_err(|error| named(error.kind(), &error))?;
        if !metadata.is_file() {
            return Err(named(io::ErrorKind::InvalidInput, &"not a regular file"));
        }
        if self.block_size == 0 {
            return Err(named(io::ErrorKind::InvalidInput, &"the block size is 0"));
        }
        let blocks = metadata.len().div_ceil(self.block_size as u64);
        blocks.try_into().map_err(|_| named(io::ErrorKind::FileTooLarge, &"too many blocks"))
    }
}

impl Storage for FileStorage {
    fn block_size(&self) -> usize {
        self.block_size
    }

    fn refresh(&self, file: FileId) -> io::Result<BlockNumber> {
        let block_count = self.measure(&self.entry(file)?.0)?;
        unpoisoned(self.files.write())[file.0 as usize].1 = block_count;
        Ok(block_count)
    }

    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause> {
        let (path, block_count) = self.entry(block.file)?;
        if block.number >= block_count {
            return Err(Cause::PastEnd { block_count });
        }
        Ok(Extent::new(Descriptor::open(path, caching)?, 0..block_count, 0))
    }

    fn path(&self, block: BlockId) -> PathBuf {
        self.entry(block.file).map_or_else(|_| format!("file {}", block.file.0).into(), |e| e.0)
    }

    fn check(&self, first: BlockId, pages: &[u8], reject: &mut dyn FnMut(BlockNumber, BoxError)) {
        let Some(check) = &self.check else { return };
        for (page, number) in pages.chunks_exact(self.block_size).zip(first.number..) {
            if let Err(error) = check(first.file.block(number), page) {
                reject(number, error);
            }
        }
    }
}

impl fmt::Debug for FileStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileStorage")
            .field("block_size", &self.block_size)
            .field("files", &self.files)
            .finish_non_exhaustive()
    }
}
