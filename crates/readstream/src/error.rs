//! The errors of a single block and of a whole stream.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{error, fmt, io};

use crate::{BlockId, BlockNumber, FileId, IoMethod};

/// An error from the caller's code: from a block source or from a page check.
pub type BoxError = Box<dyn error::Error + Send + Sync>;

/// The reason why a stream could not be opened or could not deliver a page.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One block or byte range failed. The stream continues with the next one.
    #[error(transparent)]
    Block(#[from] BlockError),
    /// A setting is out of range.
    #[error("{name} must be {}, not {value}", describe_range(*min, *max))]
    #[non_exhaustive]
    Setting {
        /// The name of the method or argument that sets the value.
        name: &'static str,
        /// The value that was given.
        value: u64,
        /// The minimum value.
        min: u64,
        /// The maximum value.
        max: u64,
    },
    /// The I/O method could not start, or has stopped working. This does not mean that the file is
    /// damaged.
    #[error("I/O method {method} is not available: {cause}")]
    #[non_exhaustive]
    Method {
        /// The I/O method that failed.
        method: IoMethod,
        /// The error from the operating system.
        cause: io::Error,
    },
    /// The block source failed. All blocks that it requested before have been delivered.
    #[error("the block source failed: {0}")]
    Source(BoxError),
    /// Consumers have pinned the frames of the pool. Release a page and call the stream again.
    #[error("{}: block {}: all {frames} frames of the buffer pool are pinned", path.display(), block.number)]
    #[non_exhaustive]
    PoolExhausted {
        /// The block for which no frame was free.
        block: BlockId,
        /// The path of the block's file.
        path: PathBuf,
        /// The number of frames in the pool.
        frames: usize,
    },
    /// [`Prewarm::Pool`](crate::Prewarm::Pool) was used with a storage instead of a pool.
    #[error("cannot prewarm a buffer pool, because a storage was given instead of a pool")]
    NoPool,
    /// The stream's [`CancelToken`](crate::CancelToken) was cancelled.
    #[error("the stream was cancelled")]
    Cancelled,
}

fn describe_range(min: u64, max: u64) -> String {
    if max == u64::MAX { format!("at least {min}") } else { format!("from {min} to {max}") }
}

impl Error {
    #[inline]
    pub(crate) fn check_setting(
        name: &'static str,
        value: u64,
        min: u64,
        max: u64,
    ) -> Result<(), Self> {
        if (min..=max).contains(&value) {
            Ok(())
        } else {
            Err(Self::Setting { name, value, min, max })
        }
    }
}

/// Wraps the error in an [`io::Error`] of the closest [`io::ErrorKind`].
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Block(block) => match block.cause() {
                Cause::PastEnd { .. } | Cause::Truncated => io::ErrorKind::UnexpectedEof,
                Cause::Io(cause) => cause.kind(),
                Cause::Rejected(_) => io::ErrorKind::InvalidData,
            },
            Error::Setting { .. } | Error::NoPool => io::ErrorKind::InvalidInput,
            // `Read::read_exact` and similar functions would retry `Interrupted` forever.
            Error::Method { cause, .. } if cause.kind() != io::ErrorKind::Interrupted => {
                cause.kind()
            }
            Error::PoolExhausted { .. } => io::ErrorKind::ResourceBusy,
            Error::Method { .. } | Error::Source(_) | Error::Cancelled => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// The reason why one block could not be delivered.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The block is past the end of the file. Implementations of [`Storage`](crate::Storage)
    /// construct this variant, so no fields will be added to it.
    #[error("past the end: the file has {block_count} blocks")]
    PastEnd {
        /// The number of blocks in the file.
        block_count: BlockNumber,
    },
    /// The file ends before the end of the block. Either its last block is incomplete, or the file
    /// has shrunk since it was measured.
    #[error("the file ends before the end of this block")]
    Truncated,
    /// The file could not be opened or read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The block was read, but [`Storage::check`](crate::Storage::check) or
    /// [`Storage::prepare`](crate::Storage::prepare) rejected it.
    #[error("{0}")]
    Rejected(BoxError),
}

/// A logical byte range that cannot be delivered, and the cause.
pub(crate) struct FailedRange {
    pub bytes: Range<u64>,
    pub cause: Arc<Cause>,
}

/// The error for a block or a byte range that could not be delivered. It displays as
/// `PATH: block N: CAUSE` or as `PATH: bytes START..END: CAUSE`.
#[derive(Clone, Debug)]
pub struct BlockError(Arc<Failure>);

#[derive(Clone, Debug)]
struct Failure {
    block: BlockId,
    range: Option<Range<u64>>,
    path: PathBuf,
    cause: Arc<Cause>,
}

impl BlockError {
    pub(crate) fn new(block: BlockId, path: PathBuf, cause: impl Into<Arc<Cause>>) -> Self {
        Self(Arc::new(Failure { block, range: None, path, cause: cause.into() }))
    }

    #[cold]
    pub(crate) fn in_range(mut self, range: Range<u64>) -> Self {
        Arc::make_mut(&mut self.0).range = Some(range);
        self
    }

    /// Returns the number of the block. For a byte range, it is one of the range's blocks that failed.
    pub fn block(&self) -> BlockNumber {
        self.0.block.number
    }

    /// Returns the byte range that was requested, or `None` if a block was.
    pub fn range(&self) -> Option<Range<u64>> {
        self.0.range.clone()
    }

    /// Returns the file that the block belongs to.
    pub fn file(&self) -> FileId {
        self.0.block.file
    }

    /// Returns the path of the file that contains the block, or that should contain it.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Returns the reason for the failure.
    pub fn cause(&self) -> &Cause {
        &self.0.cause
    }
}

impl fmt::Display for BlockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Failure { range, cause, .. }, block) = (&*self.0, self.block());
        write!(f, "{}: ", self.path().display())?;
        let Some(range) = range else { return write!(f, "block {block}: {cause}") };
        match &**cause {
            Cause::PastEnd { .. } | Cause::Truncated => {
                write!(f, "bytes {range:?}: the file ends before the end of this range")
            }
            Cause::Rejected(_) => write!(f, "bytes {range:?}: block {block}: {cause}"),
            Cause::Io(_) => write!(f, "bytes {range:?}: {cause}"),
        }
    }
}

impl error::Error for BlockError {}
