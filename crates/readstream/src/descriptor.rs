//! Open files and backends, and how their reads use the kernel's page cache.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::unix::fs::FileExt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use crate::backend::BackendLimits;
use crate::memory::ALIGNMENT;
use crate::{AsyncBackend, Backend, Depth, kernel};

/// A file seems to be cached after this many consecutive reads from the page cache.
pub(crate) const CACHED_STREAK: i32 = 64;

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

/// A file that is open for reading, a [`Backend`] or an [`AsyncBackend`]. Clones share the same file, and a read in
/// flight keeps it open.
#[derive(Clone, Debug)]
pub struct Descriptor(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    medium: Medium,
    backend_limits: Option<BackendLimits>,
    caching: Caching,
    /// The error message, if `O_DIRECT` was requested and refused.
    direct_refusal: OnceLock<String>,
    /// Whether the file system accepts `RWF_NOWAIT`. It is set by the first attempt.
    has_nowait: OnceLock<bool>,
    is_on_fuse: OnceLock<bool>,
    advised_sequential: AtomicBool,
    /// The number of consecutive reads, by any stream, that `RWF_NOWAIT` served from the page cache.
    /// It is negative for consecutive reads that were not served so.
    streak: AtomicI32,
}

/// What a descriptor reads from.
pub(crate) enum Medium {
    File(File),
    Backend(Arc<dyn Backend>),
    AsyncBackend(Arc<dyn AsyncBackend>, Depth),
}

// A panic in a backend is caught and reported as an error, so it never unwinds into the caller.
impl UnwindSafe for Medium {}
impl RefUnwindSafe for Medium {}

impl fmt::Debug for Medium {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => file.fmt(f),
            Self::Backend(_) => f.write_str("Backend"),
            Self::AsyncBackend(..) => f.write_str("AsyncBackend"),
        }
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
        Ok(Self::of_file(file, caching, direct_refusal))
    }

    /// Creates a descriptor that reads from `backend` instead of a file.
    pub fn from_backend(backend: Arc<dyn Backend>) -> Self {
        let (read_size, depth) = (backend.read_size(), backend.depth().max(1));
        let limits = BackendLimits { read_size, max_gap: None, depth, is_inline: depth == 1 };
        Self::new(Medium::Backend(backend), Some(limits), Caching::Buffered, None)
    }

    /// Creates a descriptor that reads from an async `backend` instead of a file.
    pub fn from_async_backend(backend: Arc<dyn AsyncBackend>) -> Self {
        let (read_size, max_gap, depth) = (backend.read_size(), backend.max_gap(), backend.depth());
        let limits = BackendLimits {
            read_size,
            max_gap: Some(max_gap),
            depth: depth.get(),
            is_inline: false,
        };
        Self::new(Medium::AsyncBackend(backend, depth), Some(limits), Caching::Buffered, None)
    }

    fn of_file(file: File, caching: Caching, direct_refusal: Option<io::Error>) -> Self {
        Self::new(Medium::File(file), None, caching, direct_refusal)
    }

    fn new(
        medium: Medium,
        backend_limits: Option<BackendLimits>,
        caching: Caching,
        direct_refusal: Option<io::Error>,
    ) -> Self {
        Self(Arc::new(Shared {
            medium,
            backend_limits,
            caching,
            direct_refusal: direct_refusal.map(|it| it.to_string().into()).unwrap_or_default(),
            has_nowait: OnceLock::new(),
            is_on_fuse: OnceLock::new(),
            advised_sequential: AtomicBool::new(false),
            streak: AtomicI32::new(0),
        }))
    }

    /// Returns a descriptor for the same file with the given caching mode. This also works for a
    /// file that has been unlinked.
    pub(crate) fn reopen(&self, caching: Caching) -> io::Result<Self> {
        let Some(file) = self.file().filter(|_| caching != self.0.caching) else {
            return Ok(self.clone());
        };
        Ok(match (system::reopen(file, caching), caching) {
            (Ok(file), _) => Self::of_file(file, caching, None),
            (Err(why), Caching::Direct) => Self::of_file(file.try_clone()?, caching, Some(why)),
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
            Medium::Backend(_) | Medium::AsyncBackend(..) => None,
        }
    }

    /// Returns the limits of a backend, or `None` for a file.
    #[inline]
    pub(crate) fn backend_limits(&self) -> Option<BackendLimits> {
        self.0.backend_limits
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

    /// Returns whether so many reads have missed the page cache that the next one should not try.
    /// Every 256th read tries anyway, and so notices when the file has become cached.
    #[inline]
    pub(crate) fn seems_cold(&self) -> bool {
        let streak = self.0.streak.load(Ordering::Relaxed);
        streak <= -4 && streak % 256 != 0
    }

    #[inline]
    pub(crate) fn seems_cached(&self) -> bool {
        self.0.streak.load(Ordering::Relaxed) >= CACHED_STREAK
    }

    /// Counts a read that missed the page cache, or did not try. The streak is only a hint, so
    /// updates may get lost.
    pub(crate) fn count_miss(&self) {
        let streak = self.0.streak.load(Ordering::Relaxed);
        self.0.streak.store(streak.min(0).wrapping_sub(1).min(0), Ordering::Relaxed);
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
        let bytes = result.ok().filter(|&bytes| bytes > 0);
        // The limit keeps cores that read cached data from writing to the same cache line.
        let streak = self.0.streak.load(Ordering::Relaxed);
        if bytes.is_none() {
            self.count_miss();
        } else if streak < CACHED_STREAK {
            self.0.streak.store(streak.max(0) + 1, Ordering::Relaxed);
        }
        bytes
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
        Self::of_file(file, caching, None)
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
