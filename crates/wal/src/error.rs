//! Why a copy cannot be replayed.

use std::path::PathBuf;
use std::{fmt, io};

use pagefile::Lsn;

/// The place where the WAL cannot be followed any further.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Break {
    /// The name of the WAL file that is missing or has the fault.
    pub file: String,
    /// The start of the first record that cannot be used.
    pub lsn: Lsn,
    /// What is wrong there, in words.
    pub cause: String,
}

impl fmt::Display for Break {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WAL file {} at LSN {}: {}", self.file, self.lsn, self.cause)
    }
}

/// Why a copy cannot be replayed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// There is no WAL from the copy's start on, as after `pg_basebackup --wal-method=none`. This is
    /// not damage.
    #[error("the WAL that this copy needs, from segment {first_segment} on, is not there")]
    #[non_exhaustive]
    Absent {
        /// The name of the first segment that is needed.
        first_segment: String,
    },
    /// The WAL is there, but is damaged or ends before the copy is consistent. A server could not
    /// recover the copy from it either.
    #[error("{0}; the copy cannot be recovered without the WAL from there on")]
    Broken(Break),
    /// The backup label or the control file does not say how to recover the copy.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Start {
        /// That file.
        path: PathBuf,
        /// What is wrong with it, in words.
        cause: String,
    },
    /// The copy may be sound, but this build cannot replay it, for the reason given.
    #[error("{0}")]
    Unsupported(String),
    /// A file could not be read, or reading was cancelled.
    #[error("cannot read {name}: {source}")]
    #[non_exhaustive]
    Read {
        /// What was being read.
        name: String,
        /// The cause.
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
        /// Where the file was to be.
        directory: PathBuf,
        /// The cause.
        source: io::Error,
    },
}

impl ReplayError {
    pub(crate) fn read(name: impl fmt::Display, source: io::Error) -> Self {
        Self::Read { name: name.to_string(), source }
    }

    pub(crate) fn temporary_file(source: io::Error) -> Self {
        Self::TemporaryFile { directory: tempfile::env::temp_dir(), source }
    }
}
