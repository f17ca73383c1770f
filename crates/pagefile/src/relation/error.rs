//! The errors in opening a relation.

use std::io;
use std::path::PathBuf;

use crate::ForkKind;

/// The error in opening a relation. The `datadir` crate uses it for data directories, with its own
/// type of cause. It displays as `path: cause`.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}{detail}", path.display())]
#[non_exhaustive]
pub struct OpenError<C = OpenCause> {
    /// The path that was given.
    pub path: PathBuf,
    /// The reason why the path cannot be opened.
    pub cause: C,
    /// Additional text for the message, for a cause whose released type has no field for it.
    detail: String,
}

impl<C> OpenError<C> {
    /// Creates an error from a path and a cause.
    #[doc(hidden)]
    pub fn new(path: impl Into<PathBuf>, cause: C) -> Self {
        Self { path: path.into(), cause, detail: String::new() }
    }

    /// Adds a clause to the message.
    #[doc(hidden)]
    #[must_use]
    pub fn with_detail(self, detail: &str) -> Self {
        Self { detail: format!("; {detail}"), ..self }
    }
}

/// The reason why a file cannot be opened as a relation.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenCause {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The path is a directory.
    #[error("this is a directory; name one relation file in it")]
    Directory,
    /// The file is not the first segment of its relation.
    #[error("this is segment {segment} of a relation; name its first segment, {}, to read all segments", first.display())]
    #[non_exhaustive]
    LaterSegment {
        /// The file's segment number.
        segment: u32,
        /// The path of the first segment.
        first: PathBuf,
    },
    /// The file is not the main fork of its relation.
    #[error("this is a relation's {fork}; name its main fork, {}", main.display())]
    #[non_exhaustive]
    SideFork {
        /// The fork that the file belongs to.
        fork: ForkKind,
        /// The path of the main fork.
        main: PathBuf,
    },
    /// The file is not a relation file. The text says what it is instead.
    #[error("not a PostgreSQL relation file: {0}")]
    NotARelation(String),
    /// Checksum verification was requested, but the relation has no checksums. This is known from
    /// the control file or, if there is none, from the first page.
    #[error("checksums cannot be verified, as its pages have none")]
    NoChecksums,
}
