//! The names of the I/O methods.

use std::fmt;
use std::str::FromStr;

/// How reads are carried out. Parses from and displays as `auto`, `sync`, `worker` and `io_uring`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IoMethod {
    /// `io_uring` where it works. Otherwise `sync`, or `worker` for direct reads, which advice
    /// cannot help; the stream then has a [`Fallback`](crate::Fallback) that says why. The same
    /// happens if io_uring stops working in mid-scan. An async stream falls back to `worker`.
    ///
    /// Unless it is a [full scan](crate::StreamOptions::full_scan), a stream is `sync` until it has enough
    /// reads from the disk to overlap, so one that is short or finds all cached never pays for a ring.
    /// Files on tmpfs, overlayfs or FUSE, where io_uring is slow or unreliable, are not read through it.
    #[default]
    Auto,
    /// `preadv` on the consumer's thread, with `POSIX_FADV_WILLNEED` ahead of scattered reads.
    Sync,
    /// `preadv` on [`Workers`](crate::Workers), for what is not in the kernel's cache.
    Worker,
    /// An io_uring with batched submission. Needs Linux 5.6. A blocking stream has a ring of its own,
    /// and async streams share one that a background thread drives.
    IoUring,
}

impl IoMethod {
    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Sync => "sync",
            Self::Worker => "worker",
            Self::IoUring => "io_uring",
        }
    }
}

impl fmt::Display for IoMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The text names no [`IoMethod`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the I/O methods are auto, sync, worker and io_uring")]
#[non_exhaustive]
pub struct ParseIoMethodError;

impl FromStr for IoMethod {
    type Err = ParseIoMethodError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Auto, Self::Sync, Self::Worker, Self::IoUring]
            .into_iter()
            .find(|method| method.name() == text)
            .ok_or(ParseIoMethodError)
    }
}
