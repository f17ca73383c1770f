//! The errors of WAL replay.

use std::path::PathBuf;
use std::{fmt, io};

use pagefile::Lsn;

use crate::read::records::MISSING_SEGMENT;

/// A missing or damaged WAL file, and the position at which it stops replay.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WalProblem {
    /// The name of the WAL file, such as `000000010000000000000002`.
    pub file: String,
    /// The start of the first record that could not be replayed.
    pub lsn: Lsn,
    /// A description of the problem, for people to read.
    pub cause: String,
    /// Whether the file is missing. Otherwise it is damaged, or ends too early.
    pub is_file_missing: bool,
    /// Whether a server that restores from an archive stops here with an error, as it does for a
    /// segment of the wrong size. It takes most damage for the end of the WAL.
    pub stops_the_server: bool,
}

impl WalProblem {
    pub(crate) fn new(file: String, lsn: Lsn, cause: impl fmt::Display) -> Self {
        let cause = cause.to_string();
        Self {
            file,
            lsn,
            is_file_missing: cause == MISSING_SEGMENT.0,
            cause,
            stops_the_server: false,
        }
    }
}

impl fmt::Display for WalProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WAL file {} at LSN {}: {}", self.file, self.lsn, self.cause)
    }
}

/// The reason why a copy cannot be replayed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// There is no WAL at or after the position where replay must start. This is normal after
    /// `pg_basebackup --wal-method=none`, and is not damage.
    #[error("the WAL that this copy needs is missing, starting with segment {first_segment}")]
    #[non_exhaustive]
    NoWal {
        /// The name of the first segment that replay needs.
        first_segment: String,
    },
    /// There is some WAL, but a damaged or missing file stops replay before the copy is consistent.
    /// A server could not recover the copy from this WAL either.
    #[error("{0}; the copy cannot be recovered without the rest of the WAL")]
    Incomplete(WalProblem),
    /// The backup label or the control file is invalid, so it is not known where replay must start.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    InvalidStart {
        /// The path of the invalid file.
        path: PathBuf,
        /// A description of the problem, for people to read.
        cause: String,
    },
    /// This build cannot replay the WAL, or the WAL exceeds a limit. The text gives the reason.
    /// This is not a sign of damage.
    #[error("{0}")]
    Unsupported(String),
    /// A file could not be read, there was not enough memory for a record, or reading was
    /// cancelled.
    #[error("cannot read {name}: {source}")]
    #[non_exhaustive]
    Read {
        /// A description of the file that was being read.
        name: String,
        /// The underlying error.
        source: io::Error,
    },
    /// The changes that do not fit in memory could not be written to a temporary file.
    #[error(
        "cannot write the WAL's changes to a temporary file in {}: {source}; set TMPDIR to a \
         directory with free space",
        directory.display()
    )]
    #[non_exhaustive]
    TemporaryFile {
        /// The directory for temporary files.
        directory: PathBuf,
        /// The underlying error.
        source: io::Error,
    },
}

impl ReplayError {
    pub(crate) fn read(name: impl fmt::Display, source: io::Error) -> Self {
        Self::Read { name: name.to_string(), source }
    }

    pub(crate) fn large_history(name: &str) -> Self {
        Self::Unsupported(format!("the timeline history {name} is larger than the limit of 1 MiB"))
    }

    pub(crate) fn temporary_file(source: io::Error) -> Self {
        Self::TemporaryFile { directory: tempfile::env::temp_dir(), source }
    }
}
