//! Why a path could not be opened.

use std::io;
use std::path::PathBuf;

use crate::ForkKind;

/// Why a path could not be opened: as a relation or, with the cause of the `datadir` crate, as a
/// data directory. It displays as `path: cause`.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}{detail}", path.display())]
#[non_exhaustive]
pub struct OpenError<C = OpenCause> {
    /// The path that was given.
    pub path: PathBuf,
    /// What is wrong with it.
    pub cause: C,
    /// More of the message, for a cause whose type has no room for it.
    detail: String,
}

impl<C> OpenError<C> {
    /// Puts a path to a cause.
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

/// What is wrong with a file that was to be opened as a relation.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenCause {
    /// It could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is a directory.
    #[error("this is a directory; name one relation file in it")]
    Directory,
    /// It is not its relation's first segment.
    #[error("this is segment {segment} of a relation; name its first, {}, and all are read", first.display())]
    #[non_exhaustive]
    LaterSegment {
        /// Its number.
        segment: u32,
        /// The first.
        first: PathBuf,
    },
    /// It is not its relation's main fork.
    #[error("this is a relation's {fork}; name its main fork, {}", main.display())]
    #[non_exhaustive]
    SideFork {
        /// The fork that it is.
        fork: ForkKind,
        /// The main one.
        main: PathBuf,
    },
    /// It is something else, as described.
    #[error("not a PostgreSQL relation file: {0}")]
    NotARelation(String),
    /// Checksums were to be verified, but the control file, or a lone file's first page, says
    /// that there are none.
    #[error("checksums cannot be verified, as its pages have none")]
    NoChecksums,
}
