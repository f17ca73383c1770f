//! The choice of I/O method, and its conversion from and to text.

use std::fmt;
use std::str::FromStr;

/// Selects how reads are carried out, like the setting `io_method` in PostgreSQL.
///
/// Its text forms, for `Display` and `FromStr`, are `auto`, `sync`, `worker` and `io_uring`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IoMethod {
    /// Uses `io_uring` where it works and is faster.
    ///
    /// If io_uring is not available, or stops working during a scan, the stream continues with
    /// `sync`. For direct reads and async streams, it continues with `worker`. It then reports a
    /// [`Fallback`](crate::Fallback) with the reason.
    ///
    /// Unless it is a [full scan](crate::StreamOptions::full_scan), a blocking stream uses `sync`
    /// until it has enough reads from the disk to run concurrently. A stream that is short, or
    /// whose data is cached, therefore does not pay for setting up a ring.
    ///
    /// Files on tmpfs, overlayfs and FUSE are not read with io_uring, which is slow or unreliable
    /// there.
    #[default]
    Auto,
    /// Calls `preadv` on the consumer's thread. Scattered reads are announced to the kernel in
    /// advance with `POSIX_FADV_WILLNEED`.
    Sync,
    /// Calls `preadv` on [`Workers`](crate::Workers). Cached data is read on the consumer's thread.
    Worker,
    /// Submits reads to io_uring in batches. This needs Linux 5.6 or later. A blocking stream has
    /// its own ring. The async streams of a thread share one.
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

/// The error for text that is not the name of an [`IoMethod`].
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
