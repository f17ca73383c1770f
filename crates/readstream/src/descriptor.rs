//! Open files and backends, and how their reads use the kernel's page cache.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::unix::fs::FileExt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use crate::kernel;
use crate::memory::ALIGNMENT;

/// Selects whether reads go through the kernel's page cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Caching {
    /// Ordinary reads through the page cache.
    #[default]
    Buffered,
    /// Reads with `O_DIRECT`. If that is refused, the stream uses ordinary reads and reports a
    /// [`Fallback`](crate::Fallback).
    Direct,
}

/// A source of bytes that is not a local file, such as memory, a decryption layer or a remote
/// store.
///
/// Pass it to [`FileStorage::add_backend`](crate::FileStorage::add_backend) or
/// [`Descriptor::from_backend`] to use it in place of a file. Its reads run concurrently on worker
/// threads. There are two exceptions, in which they run on the consumer's thread: its
/// [`depth`](Self::depth) is 1, or you have chosen [`IoMethod::Sync`](crate::IoMethod::Sync).
///
/// [`read_size`](Self::read_size) and [`depth`](Self::depth) are called once, when the descriptor
/// is created. They replace the stream's default combine limit and concurrency. The memory limit
/// still applies, and so do limits that you have set in [`StreamOptions`](crate::StreamOptions).
///
/// Any method that a later release adds will have a default implementation.
pub trait Backend: Send + Sync + 'static {
    /// Reads bytes from `offset` into the start of `buffer`, like `pread`, and returns their
    /// number. The result may be less than the length of `buffer`. It is 0 at the end of the data.
    ///
    /// # Errors
    /// An error or a panic makes the blocks of this read fail, and the stream continues. Two kinds
    /// of errors are retried first:
    ///
    /// - After [`InvalidData`](io::ErrorKind::InvalidData) or `EIO`, or after any error if the
    ///   depth is 1, the stream reads the blocks one by one, so that only the bad blocks fail.
    /// - After [`Interrupted`](io::ErrorKind::Interrupted),
    ///   [`WouldBlock`](io::ErrorKind::WouldBlock) or [`OutOfMemory`](io::ErrorKind::OutOfMemory),
    ///   the stream repeats the read up to 1,000 times or for 10 seconds. Then it returns
    ///   [`Error::Method`](crate::Error::Method).
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Returns the maximum number of bytes that one read should cover. The default is 128 KiB.
    fn read_size(&self) -> usize {
        128 << 10
    }

    /// Returns the number of reads that a stream should keep in flight. The default is 32.
    ///
    /// Return 1 if a read never waits, for example because the bytes are in memory. Reads then run
    /// on the consumer's thread, and do not count towards the stream's limit on reads in flight.
    fn depth(&self) -> u32 {
        32
    }
}

/// A file that is open for reading, or a [`Backend`]. Clones share the same file, and a read in
/// flight keeps it open.
#[derive(Clone, Debug)]
pub struct Descriptor(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    medium: Medium,
    caching: Caching,
    /// The error message, if `O_DIRECT` was requested and refused.
    direct_refusal: OnceLock<String>,
    /// Whether the file system accepts `RWF_NOWAIT`. It is set by the first attempt.
    has_nowait: OnceLock<bool>,
    is_on_fuse: OnceLock<bool>,
    advised_sequential: AtomicBool,
}

/// What a descriptor reads from.
pub(crate) enum Medium {
    File(File),
    Backend(Arc<dyn Backend>, BackendLimits),
}

// A panic in a backend is caught and reported as an error, so it never unwinds into the caller.
impl UnwindSafe for Medium {}
impl RefUnwindSafe for Medium {}

impl fmt::Debug for Medium {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => file.fmt(f),
            Self::Backend(_, backend_limits) => {
                f.debug_tuple("Backend").field(backend_limits).finish()
            }
        }
    }
}

/// The read size and the number of reads in flight that a backend asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BackendLimits {
    pub read_size: usize,
    pub depth: u32,
}

impl BackendLimits {
    /// Returns whether the backend's reads never wait, and therefore run on the consumer's thread.
    pub fn is_inline(self) -> bool {
        self.depth == 1
    }
}

impl Descriptor {
    /// Opens `path` for reading.
    ///
    /// # Errors
    /// Fails if the file cannot be opened. If only `O_DIRECT` is refused, the file is opened for
    /// buffered reads, and there is no error.
    pub fn open(path: impl AsRef<Path>, caching: Caching) -> io::Result<Self> {
        let path = path.as_ref();
        let (file, direct_refusal) = match caching {
            Caching::Buffered => (File::open(path)?, None),
            Caching::Direct => match system::open_direct(path) {
                Ok(file) => (file, None),
                Err(refusal) => (File::open(path)?, Some(refusal)),
            },
        };
        Ok(Self::new(Medium::File(file), caching, direct_refusal))
    }

    /// Creates a descriptor that reads from `backend` instead of a file.
    pub fn from_backend(backend: Arc<dyn Backend>) -> Self {
        let backend_limits =
            BackendLimits { read_size: backend.read_size(), depth: backend.depth().max(1) };
        Self::new(Medium::Backend(backend, backend_limits), Caching::Buffered, None)
    }

    fn new(medium: Medium, caching: Caching, direct_refusal: Option<io::Error>) -> Self {
        Self(Arc::new(Shared {
            medium,
            caching,
            direct_refusal: direct_refusal.map(|it| it.to_string().into()).unwrap_or_default(),
            has_nowait: OnceLock::new(),
            is_on_fuse: OnceLock::new(),
            advised_sequential: AtomicBool::new(false),
        }))
    }

    /// Returns a descriptor for the same file with the given caching mode. This also works for a
    /// file that has been unlinked.
    pub(crate) fn reopen(&self, caching: Caching) -> io::Result<Self> {
        let Some(file) = self.file().filter(|_| caching != self.0.caching) else {
            return Ok(self.clone());
        };
        Ok(match (system::reopen(file, caching), caching) {
            (Ok(file), _) => Self::new(Medium::File(file), caching, None),
            (Err(why), Caching::Direct) => {
                Self::new(Medium::File(file.try_clone()?), caching, Some(why))
            }
            (Err(_), Caching::Buffered) => self.clone(),
        })
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(crate) fn medium(&self) -> &Medium {
        &self.0.medium
    }

    #[inline]
    pub(crate) fn file(&self) -> Option<&File> {
        match self.medium() {
            Medium::File(file) => Some(file),
            Medium::Backend(..) => None,
        }
    }

    /// Returns the limits of a backend, or `None` for a file.
    #[inline]
    pub(crate) fn backend_limits(&self) -> Option<BackendLimits> {
        match self.0.medium {
            Medium::File(_) => None,
            Medium::Backend(_, backend_limits) => Some(backend_limits),
        }
    }

    #[inline]
    pub(crate) fn is_direct(&self) -> bool {
        self.0.caching == Caching::Direct && self.direct_refusal().is_none()
    }

    #[inline]
    pub(crate) fn is_buffered_file(&self) -> bool {
        self.file().is_some() && !self.is_direct()
    }

    #[inline]
    pub(crate) fn direct_refusal(&self) -> Option<&str> {
        self.0.direct_refusal.get().map(String::as_str)
    }

    /// Switches to buffered reads. Some file systems accept `O_DIRECT` when the file is opened and
    /// then refuse the reads, for example if a block is smaller than a sector.
    pub(crate) fn give_up_direct(&self, refusal: &io::Error) -> io::Result<()> {
        self.file().map_or(Ok(()), system::clear_direct)?;
        self.0.direct_refusal.get_or_init(|| refusal.to_string());
        Ok(())
    }

    /// Returns whether the file is known to end at or before `position`.
    pub(crate) fn ends_at_or_before(&self, position: u64) -> bool {
        self.file().and_then(|file| file.metadata().ok()).is_some_and(|it| it.len() <= position)
    }

    /// Calls `pread` once on a file, and returns whether that filled `buffer`.
    #[inline]
    pub(crate) fn read_whole(&self, buffer: &mut [u8], position: u64) -> bool {
        let len = buffer.len();
        self.file().is_some_and(|file| file.read_at(buffer, position).is_ok_and(|read| read == len))
    }

    /// Returns whether [`read_cached`](Self::read_cached) has a chance of succeeding.
    #[inline]
    pub(crate) fn may_try_nowait(&self) -> bool {
        self.is_buffered_file() && self.0.has_nowait.get() != Some(&false)
    }

    /// Reads the cached bytes that start at `position`, without waiting for the disk. Returns
    /// `None` if no byte could be read in this way.
    #[inline]
    pub(crate) fn read_cached(
        &self,
        slices: &mut [IoSliceMut<'_>],
        position: u64,
    ) -> Option<usize> {
        let result = kernel::read_cached(self.file()?, slices, position);
        let is_accepted =
            || result.as_ref().err().is_none_or(|it| it.kind() == io::ErrorKind::WouldBlock);
        self.0.has_nowait.get_or_init(is_accepted);
        // Some kernels return 0 for `RWF_NOWAIT` before the end of the file, so only an ordinary
        // read can detect the end.
        result.ok().filter(|&bytes| bytes > 0)
    }

    /// Returns whether the file system accepts `RWF_NOWAIT`. If that is not yet known, this tries a
    /// read far past the end of the file, which needs no I/O.
    pub(crate) fn supports_nowait(&self) -> bool {
        #[repr(align(4096))]
        struct Aligned([u8; ALIGNMENT]);
        const FAR_PAST_THE_END: u64 = 1 << 62;

        if self.0.has_nowait.get().is_none() {
            self.read_cached(
                &mut [IoSliceMut::new(&mut Aligned([0; ALIGNMENT]).0)],
                FAR_PAST_THE_END,
            );
        }
        self.0.has_nowait.get() == Some(&true)
    }

    pub(crate) fn is_on_fuse(&self) -> bool {
        *self.0.is_on_fuse.get_or_init(|| self.file().is_some_and(system::is_on_fuse))
    }

    /// Tells the kernel to expect sequential reads. Linux then doubles its read-ahead.
    pub(crate) fn expect_sequential(&self) {
        if let Some(file) = self.file()
            && !self.is_direct()
            && !self.0.advised_sequential.swap(true, Ordering::Relaxed)
        {
            // This is only a hint, so a failure does not matter.
            let _ = system::advise_sequential(file);
        }
    }

    /// Asks the kernel to start reading a range into its page cache. For a backend, this does
    /// nothing.
    pub(crate) fn will_need(&self, offset: u64, len: usize) -> io::Result<()> {
        self.file().map_or(Ok(()), |file| system::will_need(file, offset, len))
    }
}

/// Wraps a file that is already open, with or without `O_DIRECT`.
impl From<File> for Descriptor {
    fn from(file: File) -> Self {
        let caching = if system::is_direct(&file) { Caching::Direct } else { Caching::Buffered };
        Self::new(Medium::File(file), caching, None)
    }
}

#[cfg(with_cache_control)]
mod system {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;

    use nix::fcntl::{FcntlArg, OFlag, PosixFadviseAdvice, fcntl, posix_fadvise};

    use super::{Caching, File, Path, io};

    pub fn open_direct(path: &Path) -> io::Result<File> {
        File::options().read(true).custom_flags(OFlag::O_DIRECT.bits()).open(path)
    }

    /// Opens the file again through `/proc`. `dup` would not help, because a duplicate shares the
    /// `O_DIRECT` flag with the original.
    pub fn reopen(file: &File, caching: Caching) -> io::Result<File> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        if caching == Caching::Direct { open_direct(path.as_ref()) } else { File::open(path) }
    }

    pub fn is_direct(file: &File) -> bool {
        fcntl(file, FcntlArg::F_GETFL).is_ok_and(|flags| flags & OFlag::O_DIRECT.bits() != 0)
    }

    #[cfg(target_os = "linux")]
    pub fn is_on_fuse(file: &File) -> bool {
        use nix::sys::statfs::{FUSE_SUPER_MAGIC, fstatfs};
        fstatfs(file).is_ok_and(|it| it.filesystem_type() == FUSE_SUPER_MAGIC)
    }

    #[cfg(not(target_os = "linux"))]
    pub fn is_on_fuse(_: &File) -> bool {
        false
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
    use super::{Caching, File, Path, io};

    pub fn open_direct(_: &Path) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn reopen(_: &File, _: Caching) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn is_direct(_: &File) -> bool {
        false
    }

    pub fn is_on_fuse(_: &File) -> bool {
        false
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

#[cfg(test)]
impl Descriptor {
    /// Makes the file count as suitable for a ring, whatever its file system is.
    pub(crate) fn assume_nowait(&self) {
        self.0.has_nowait.get_or_init(|| true);
    }
}
