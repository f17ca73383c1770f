//! Sources of bytes that are not files.

use std::io;

/// Anything that can read bytes at an offset: memory, a decrypting layer, a remote store.
///
/// [`Descriptor::from_backend`](crate::Descriptor::from_backend) lets it stand wherever a file does.
/// Its reads overlap on worker threads, whatever the stream's [`IoMethod`](crate::IoMethod), except
/// that an explicit `sync` reads everything on the consumer's thread.
///
/// [`read_size`](Self::read_size) and [`depth`](Self::depth) are asked once, when the descriptor is
/// made. They replace the stream's defaults. A limit that was set in
/// [`StreamOptions`](crate::StreamOptions), and the memory limit, still bound them.
///
/// Any method that a later release adds will have a default.
pub trait Backend: Send + Sync + 'static {
    /// Reads into the start of `buffer`, as `pread` does, and returns the number of bytes read.
    /// That may be fewer than were asked for, and is 0 at the end.
    ///
    /// # Errors
    /// An error or a panic fails the blocks of that read, and the stream goes on. After
    /// [`InvalidData`](io::ErrorKind::InvalidData) or `EIO`, or any error at depth 1, the blocks are first tried
    /// one by one, so that only the bad ones fail. [`Interrupted`](io::ErrorKind::Interrupted) and
    /// [`WouldBlock`](io::ErrorKind::WouldBlock) are retried for a while, and then become
    /// [`Error::Method`](crate::Error::Method).
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// The most bytes that one read should cover. Default: 128 KiB.
    fn read_size(&self) -> usize {
        128 << 10
    }

    /// The number of reads that a stream should keep in flight. Default: 32.
    ///
    /// Answer 1 if a read never waits, as for bytes in memory. It then runs on the consumer's own
    /// thread, and does not limit the stream's other reads.
    fn depth(&self) -> u32 {
        32
    }
}
