//! What can go wrong: with one block, or with the stream.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{error, fmt, io};

use crate::{BlockId, BlockNumber, FileId, IoMethod};

/// Any error of the caller's: from a block source or a page check.
pub type BoxError = Box<dyn error::Error + Send + Sync>;

/// Why a stream could not be opened or could not deliver a page.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One block failed. The stream goes on with the next.
    #[error(transparent)]
    Block(#[from] BlockError),
    /// A setting is out of range.
    #[error("{name} must be from {min} to {max}, not {value}")]
    #[non_exhaustive]
    Setting {
        /// The name of the method or argument that sets it.
        name: &'static str,
        /// What it was given.
        value: u64,
        /// Its least value.
        min: u64,
        /// Its greatest value.
        max: u64,
    },
    /// The I/O method could not start, or has stopped working. That says nothing about the file.
    #[error("I/O method {method} is not available: {cause}")]
    #[non_exhaustive]
    Method {
        /// The method.
        method: IoMethod,
        /// What the system said.
        cause: io::Error,
    },
    /// The block source failed. The pages that it named before have been delivered.
    #[error("the block source failed: {0}")]
    Source(BoxError),
    /// Every frame of the pool is pinned. Release a page and ask again.
    #[error("{}: block {}: all {frames} frames of the buffer pool are pinned", path.display(), block.number)]
    #[non_exhaustive]
    PoolExhausted {
        /// The block that found no frame.
        block: BlockId,
        /// Its file.
        path: PathBuf,
        /// The size of the pool.
        frames: usize,
    },
    /// [`Prewarm::Pool`](crate::Prewarm::Pool) was asked of a storage without a pool.
    #[error("there is no buffer pool to load into")]
    NoPool,
    /// The stream's [`CancelToken`](crate::CancelToken) was cancelled.
    #[error("the stream was cancelled")]
    Cancelled,
}

impl Error {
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

/// Keeps the error as the inner one, under the nearest kind.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Block(block) => match block.cause() {
                Cause::PastEnd { .. } | Cause::Truncated => io::ErrorKind::UnexpectedEof,
                Cause::Io(cause) => cause.kind(),
                Cause::Rejected(_) => io::ErrorKind::InvalidData,
            },
            Error::Setting { .. } | Error::NoPool => io::ErrorKind::InvalidInput,
            // `Read::read_exact` and its like would retry an interruption for ever.
            Error::Method { cause, .. } if cause.kind() != io::ErrorKind::Interrupted => {
                cause.kind()
            }
            Error::PoolExhausted { .. } => io::ErrorKind::ResourceBusy,
            Error::Method { .. } | Error::Source(_) | Error::Cancelled => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// Why one block could not be delivered.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The file has no such block. Storages make this variant, so it will gain no fields.
    #[error("past the end: the file has {block_count} blocks")]
    PastEnd {
        /// The file's length.
        block_count: BlockNumber,
    },
    /// The file ended before the block did: it was cut, or has shrunk since it was measured.
    #[error("the file ends before this block does")]
    Truncated,
    /// The file could not be opened or read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The block was read, and [`Storage::check`](crate::Storage::check) refused it.
    #[error("{0}")]
    Rejected(BoxError),
}

/// A block that could not be delivered, with its file and the cause.
#[derive(Clone, Debug)]
pub struct BlockError(Arc<(BlockId, PathBuf, Arc<Cause>)>);

impl BlockError {
    pub(crate) fn new(block: BlockId, path: PathBuf, cause: impl Into<Arc<Cause>>) -> Self {
        Self(Arc::new((block, path, cause.into())))
    }

    /// The block's number.
    pub fn block(&self) -> BlockNumber {
        self.0.0.number
    }

    /// The block's file.
    pub fn file(&self) -> FileId {
        self.0.0.file
    }

    /// The file that holds it, or should.
    pub fn path(&self) -> &Path {
        &self.0.1
    }

    /// What went wrong.
    pub fn cause(&self) -> &Cause {
        &self.0.2
    }
}

impl fmt::Display for BlockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (block, path, cause) = &*self.0;
        write!(f, "{}: block {}: {cause}", path.display(), block.number)
    }
}

impl error::Error for BlockError {}
