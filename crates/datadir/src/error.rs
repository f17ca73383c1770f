//! Why a path is no data directory that can be read.

use std::path::PathBuf;
use std::{fmt, io};

use pagefile::ControlError;

/// Why a data directory could not be opened.
#[derive(Debug)]
#[non_exhaustive]
pub struct OpenError {
    /// The path that was given.
    pub path: PathBuf,
    /// What is wrong with it.
    pub cause: OpenCause,
}

/// What is wrong with a path that was to be opened as a data directory.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenCause {
    /// It could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is something else, as described.
    #[error("not a PostgreSQL data directory: {0}")]
    NotADataDirectory(String),
    /// There are these data directories beneath it.
    #[error("there are several data directories here; name one of {}", joined(.0))]
    Several(Vec<PathBuf>),
    /// Its control file is unreadable, damaged, or from an unsupported version or platform.
    #[error("global/pg_control cannot be used: {0}")]
    Control(#[from] ControlError),
    /// Its server was compiled for names of this size, which moves every column of the catalogs.
    #[error("its server was built with a NAMEDATALEN of {0}, and only 64 is supported")]
    NameSize(u32),
    /// It is an incremental backup.
    #[error(
        "this is an incremental backup, which holds only the blocks that changed; run \
         pg_combinebackup and name its output"
    )]
    Incremental,
    /// Checksums were to be verified, but the control file says that there are none.
    #[error("checksums cannot be verified, as its pages have none")]
    NoChecksums,
}

fn joined(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.cause)
    }
}

impl std::error::Error for OpenError {}
