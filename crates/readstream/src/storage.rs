//! The traits that tell a stream where blocks are stored, and how to read them.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use crate::pool::Pool;
use crate::{BlockId, BlockNumber, BoxError, BufferPool, Caching, Cause, Descriptor, FileId};

/// Maps blocks to positions in files.
///
/// [`FileStorage`](crate::FileStorage) implements this for ordinary files. Implement it yourself
/// for other layouts, such as a file that is split into segments or stored inside an archive. It
/// plays the role of the storage manager (`smgr`) in PostgreSQL.
///
/// Any method that a later release adds will have a default implementation.
pub trait Storage: Send + Sync + 'static {
    /// Returns the size of a block in bytes. All blocks have the same size.
    fn block_size(&self) -> usize;

    /// Returns the current number of blocks in `file`. A storage that caches file sizes must
    /// measure the file again.
    ///
    /// # Errors
    /// Fails if the file is unknown or its size cannot be determined.
    fn refresh(&self, file: FileId) -> io::Result<BlockNumber>;

    /// Returns the longest extent that contains `block`. A stream panics if the extent does not
    /// contain the block.
    ///
    /// A stream caches the extents that it used last, so it is acceptable to open a file in each
    /// call.
    ///
    /// # Errors
    /// Fails if the block does not exist or its file cannot be opened. The stream reports the error
    /// for this block only, and continues.
    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause>;

    /// Returns the path to show in an error about `block`.
    fn path(&self, block: BlockId) -> PathBuf;

    /// Verifies blocks that have just been read, before they reach the consumer or a pool.
    ///
    /// `pages` contains one or more whole blocks, starting with `first`, so that several checksums
    /// can be computed at once. Call `reject` for each block that must not be delivered. The
    /// default implementation accepts all blocks.
    ///
    /// After a rejection, a stream may read and check the same blocks a second time.
    fn check(&self, first: BlockId, pages: &[u8], reject: &mut dyn FnMut(BlockNumber, BoxError)) {
        let _ = (first, pages, reject);
    }

    /// Turns blocks that have just been read into those that the consumer gets. The default
    /// implementation only calls [`check`](Self::check), which a stream never calls itself.
    ///
    /// Implement this to change blocks in place, for example to decrypt them, while they are still
    /// read with any I/O method. The arguments are those of `check`. If a stream calls this twice
    /// for a block, it has read the block again.
    ///
    /// A storage that wraps another one must forward this method and
    /// [`has_check`](Self::has_check). If it forwards only `check`, the blocks stay unchanged.
    fn prepare(
        &self,
        first: BlockId,
        pages: &mut [u8],
        reject: &mut dyn FnMut(BlockNumber, BoxError),
    ) {
        self.check(first, pages, reject);
    }

    /// Returns whether [`check`](Self::check) or [`prepare`](Self::prepare) does anything. The
    /// default is `true`.
    ///
    /// This matters only for byte ranges. If it is `true`, a range is widened to whole blocks so
    /// that they can be checked. If it is `false`, only the requested bytes are read, and a range
    /// may reach into an incomplete last block.
    fn has_check(&self) -> bool {
        true
    }
}

impl fmt::Debug for dyn Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Storage").field("block_size", &self.block_size()).finish_non_exhaustive()
    }
}

/// Consecutive blocks that are stored contiguously in one file or backend. A combined read never
/// crosses the boundary of an extent.
#[derive(Clone, Debug)]
pub struct Extent {
    pub(crate) descriptor: Descriptor,
    pub(crate) blocks: Range<BlockNumber>,
    offset: u64,
}

impl Extent {
    /// Creates an extent of `blocks`. The first of them begins at byte `offset` of `descriptor`.
    pub fn new(descriptor: Descriptor, blocks: Range<BlockNumber>, offset: u64) -> Self {
        Self { descriptor, blocks, offset }
    }

    /// Returns the logical byte range of the extent, as defined at [`Span`](crate::block::Span).
    #[inline]
    pub(crate) fn bytes(&self, block_size: usize) -> Range<u64> {
        let Range { start, end } = self.blocks;
        u64::from(start) * block_size as u64..u64::from(end) * block_size as u64
    }

    /// Converts a logical offset into the physical offset in the file or backend.
    #[inline]
    pub(crate) fn position_of(&self, byte: u64, block_size: usize) -> u64 {
        self.offset.wrapping_add(byte).wrapping_sub(self.bytes(block_size).start)
    }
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

/// What a stream reads from: a [`Storage`], or a [`BufferPool`] that caches one.
///
/// You rarely need to name this type. A storage, an `Arc` of a storage and a reference to a pool
/// all convert into it.
#[derive(Clone)]
pub struct Origin {
    pub(crate) storage: Arc<dyn Storage>,
    pub(crate) pool: Option<Arc<Pool>>,
}

impl<T: Storage> From<T> for Origin {
    fn from(storage: T) -> Self {
        Arc::new(storage).into()
    }
}

impl<T: Storage> From<Arc<T>> for Origin {
    fn from(storage: Arc<T>) -> Self {
        Self { storage, pool: None }
    }
}

impl From<Arc<dyn Storage>> for Origin {
    fn from(storage: Arc<dyn Storage>) -> Self {
        Self { storage, pool: None }
    }
}

impl From<&BufferPool> for Origin {
    fn from(pool: &BufferPool) -> Self {
        Self { storage: Arc::clone(&pool.0.storage), pool: Some(Arc::clone(&pool.0)) }
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut origin = f.debug_struct("Origin");
        origin.field("storage", &self.storage).field("pooled", &self.pool.is_some()).finish()
    }
}
