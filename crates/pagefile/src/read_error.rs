//! What stops a scan that goes row by row.

use crate::{Findings, Problem};

/// Why a scan could not go on to its next row or entry.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// A block cannot be read, or makes no sense where it was met.
    #[error("{0}")]
    Damaged(Problem),
    /// The same, but a server was writing while the files were copied, so recovery may mend it.
    #[error("{0}")]
    Doubtful(Problem),
    /// The read stream could not start, failed as a whole, or ran out of file descriptors.
    #[error(transparent)]
    Stream(#[from] readstream::Error),
}

impl ReadError {
    /// Adds the fault of a block to `findings`.
    ///
    /// # Errors
    /// The failure of the stream, if it is that.
    pub fn record(self, findings: &mut Findings) -> Result<(), readstream::Error> {
        match self {
            Self::Damaged(problem) => findings.problems.push(problem),
            Self::Doubtful(problem) => findings.doubts.push(problem),
            Self::Stream(error) => return Err(error),
        }
        Ok(())
    }
}
