//! Open files, and their relation to the kernel's cache.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use crate::Backend;

/// Whether reads go through the kernel's cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Caching {
    /// Ordinary reads.
    #[default]
    Buffered,
    /// `O_DIRECT`, or ordinary reads and a [`Fallback`](crate::Fallback) where that is refused.
    Direct,
}

/// A file open for reading, or a [`Backend`]. Clones share it, and a read in flight keeps it open.
#[derive(Clone, Debug)]
pub struct Descriptor(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    source: Source,
    caching: Caching,
    direct_refusal: OnceLock<String>,
    advised_sequential: AtomicBool,
}

pub(crate) enum Source {
    File(File),
    Backend { backend: Arc<dyn Backend>, read_size: usize, depth: u32 },
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => file.fmt(f),
            Self::Backend { .. } => f.debug_struct("Backend").finish_non_exhaustive(),
        }
    }
}

impl Descriptor {
    /// Opens `path`, for reading only.
    ///
    /// # Errors
    /// If the file cannot be opened. A refusal of `O_DIRECT` alone is no error.
    pub fn open(path: impl AsRef<Path>, caching: Caching) -> io::Result<Self> {
        let path = path.as_ref();
        let (file, direct_refusal) = match caching {
            Caching::Buffered => (File::open(path)?, OnceLock::new()),
            Caching::Direct => match system::open_direct(path) {
                Ok(file) => (file, OnceLock::new()),
                Err(refusal) => (File::open(path)?, OnceLock::from(refusal.to_string())),
            },
        };
        Ok(Self::new(Source::File(file), caching, direct_refusal))
    }

    /// Lets a backend stand where a file does.
    pub fn from_backend(backend: Arc<dyn Backend>) -> Self {
        let (read_size, depth) = (backend.read_size(), backend.depth().max(1));
        Self::new(Source::Backend { backend, read_size, depth }, Caching::Buffered, OnceLock::new())
    }

    fn new(source: Source, caching: Caching, direct_refusal: OnceLock<String>) -> Self {
        Self(Arc::new(Shared { source, caching, direct_refusal, advised_sequential: false.into() }))
    }

    pub(crate) fn source(&self) -> &Source {
        &self.0.source
    }

    /// A backend's read size and depth.
    pub(crate) fn preference(&self) -> Option<(usize, u32)> {
        match self.0.source {
            Source::File(_) => None,
            Source::Backend { read_size, depth, .. } => Some((read_size, depth)),
        }
    }

    pub(crate) fn file(&self) -> &File {
        match &self.0.source {
            Source::File(file) => file,
            Source::Backend { .. } => unreachable!("a backend's reads never reach the kernel"),
        }
    }

    #[cfg(with_tokio_uring)]
    pub(crate) fn same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.0.caching == Caching::Direct && self.direct_refusal().is_none()
    }

    pub(crate) fn direct_refusal(&self) -> Option<&str> {
        self.0.direct_refusal.get().map(String::as_str)
    }

    /// Turns to buffered reads. Some file systems accept `O_DIRECT` and then refuse the reads, for
    /// example when a block is smaller than a sector.
    pub(crate) fn give_up_direct(&self, refusal: &io::Error) -> io::Result<()> {
        system::clear_direct(self.file())?;
        self.0.direct_refusal.get_or_init(|| refusal.to_string());
        Ok(())
    }

    /// Tells the kernel that reads will ascend. Linux then doubles its read-ahead.
    pub(crate) fn expect_sequential(&self) {
        if let Source::File(file) = self.source()
            && !self.0.advised_sequential.swap(true, Ordering::Relaxed)
        {
            // Only a hint: the reads work without it.
            let _ = system::advise_sequential(file);
        }
    }

    /// Asks the kernel to start reading a range into its cache.
    pub(crate) fn will_need(&self, offset: u64, len: usize) -> io::Result<()> {
        match self.source() {
            Source::File(file) => system::will_need(file, offset, len),
            Source::Backend { .. } => Ok(()),
        }
    }
}

/// Takes a file that is already open, without `O_DIRECT`.
impl From<File> for Descriptor {
    fn from(file: File) -> Self {
        Self::new(Source::File(file), Caching::Buffered, OnceLock::new())
    }
}

#[cfg(with_cache_control)]
mod system {
    use std::os::unix::fs::OpenOptionsExt;

    use nix::fcntl::{FcntlArg, OFlag, PosixFadviseAdvice, fcntl, posix_fadvise};

    use super::{File, Path, io};

    pub fn open_direct(path: &Path) -> io::Result<File> {
        File::options().read(true).custom_flags(OFlag::O_DIRECT.bits()).open(path)
    }

    pub fn clear_direct(file: &File) -> io::Result<()> {
        fcntl(file, FcntlArg::F_SETFL(OFlag::empty()))?;
        Ok(())
    }

    pub fn advise_sequential(file: &File) -> io::Result<()> {
        Ok(posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_SEQUENTIAL)?)
    }

    pub fn will_need(file: &File, offset: u64, len: usize) -> io::Result<()> {
        let offset = offset.try_into().map_err(io::Error::other)?;
        let len = len.try_into().map_err(io::Error::other)?;
        Ok(posix_fadvise(file, offset, len, PosixFadviseAdvice::POSIX_FADV_WILLNEED)?)
    }
}

#[cfg(not(with_cache_control))]
mod system {
    use super::{File, Path, io};

    pub fn open_direct(_: &Path) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn clear_direct(_: &File) -> io::Result<()> {
        Ok(())
    }

    pub fn advise_sequential(_: &File) -> io::Result<()> {
        Ok(())
    }

    pub fn will_need(_: &File, _: u64, _: usize) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
