//! The traits for sources of bytes that are not local files.

use std::io;
use std::ops::Range;
use std::pin::Pin;

use bytes::Bytes;

use crate::Depth;

/// A source of bytes that is read with blocking calls, such as memory or a decryption layer. For a
/// remote store with an async client, implement [`AsyncBackend`] instead.
///
/// Pass it to [`FileStorage::add_backend`](crate::FileStorage::add_backend) or
/// [`Descriptor::from_backend`](crate::Descriptor::from_backend) to use it in place of a file. Its
/// reads run concurrently on worker threads. There are two exceptions, in which they run on the
/// consumer's thread: its [`depth`](Self::depth) is 1, or you have chosen
/// [`IoMethod::Sync`](crate::IoMethod::Sync).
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
    /// - After [`InvalidData`](io::ErrorKind::InvalidData) or `EIO`, or after other errors if the
    ///   depth is 1, the stream reads the blocks one by one, so that only the bad blocks fail.
    /// - After [`Interrupted`](io::ErrorKind::Interrupted),
    ///   [`WouldBlock`](io::ErrorKind::WouldBlock) or [`OutOfMemory`](io::ErrorKind::OutOfMemory),
    ///   the stream repeats the read up to ten times within a second.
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

/// The future of one read of an [`AsyncBackend`].
pub type BackendRead = Pin<Box<dyn Future<Output = io::Result<Bytes>> + Send>>;

/// A source of bytes that is read with futures, such as an object in a remote store.
///
/// Pass it to [`FileStorage::add_async_backend`](crate::FileStorage::add_async_backend) or
/// [`Descriptor::from_async_backend`](crate::Descriptor::from_async_backend). Blocking streams can
/// read it too. No thread is started: the streams that share a [`Depth`] poll each other's futures
/// during their calls. So if a future needs a runtime and a stream might run outside it, spawn the
/// work on that runtime. Dropping or resetting a stream drops its futures.
///
/// The consumer gets the backend's own bytes, unless they go into a pool, are changed or checked
/// while the backend still shares them, or arrive in several parts.
///
/// The methods other than `read_range` are called once, when the descriptor is created. Any method
/// that a later release adds will have a default implementation.
pub trait AsyncBackend: Send + Sync + 'static {
    /// Starts to read a range, which is never empty and may reach past the end of the data. The
    /// future may return only the first part of the range, and returns no bytes at the end.
    ///
    /// An error or a panic makes the blocks of this read fail, and the stream continues. After
    /// [`InvalidData`](io::ErrorKind::InvalidData) or `EIO`, the stream reads the blocks one by one.
    /// It retries no other error.
    fn read_range(&self, range: Range<u64>) -> BackendRead;

    /// Returns the maximum number of bytes that one read should cover. The default is 1 MiB.
    fn read_size(&self) -> usize {
        1 << 20
    }

    /// Returns the longest gap between two blocks or ranges that is cheaper to read than to skip
    /// with another request. The default is 128 KiB.
    fn max_gap(&self) -> usize {
        128 << 10
    }

    /// Returns the limit on the reads in flight of all streams together. The objects of one store
    /// should return clones of one value. The default is a separate limit of 256 for this backend.
    fn depth(&self) -> Depth {
        Depth::new(256)
    }
}

/// The settings that a backend asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BackendLimits {
    pub read_size: usize,
    /// Only an async backend states a gap.
    pub max_gap: Option<usize>,
    pub depth: u32,
    /// Whether the backend's reads never wait, and therefore run on the consumer's thread.
    pub is_inline: bool,
}
