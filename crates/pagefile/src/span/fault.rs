//! Tells damage to a file from failures that have nothing to do with the file.

use std::{env, fmt, io};

use readstream::{Cause, Error};

use crate::problem::ProblemKind;

/// Damage of a known kind, inside an [`io::Error`].
///
/// Its kind is never [`io::ErrorKind::NotFound`], because callers accept missing files in a copy of
/// a running server.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    kind: ProblemKind,
    message: String,
}

impl Fault {
    /// Returns an I/O error that contains a fault.
    pub fn error(kind: ProblemKind, message: impl fmt::Display) -> io::Error {
        io::Error::other(Self { kind, message: message.to_string() })
    }

    /// Returns whether `error` contains a fault.
    pub fn is_in(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|inner| inner.is::<Self>())
    }
}

/// A failure to write or read a temporary file, inside an [`io::Error`] or [`Error::Source`]. It
/// stops the work, because it says nothing about the input.
#[derive(Debug, thiserror::Error)]
#[error("the temporary file in {} cannot be written: {}; set TMPDIR", env::temp_dir().display(), .0)]
pub struct TemporarySpace(pub io::Error);

impl ProblemKind {
    /// Returns the kind of problem for a failure to open or read a file.
    pub fn of_io(error: &io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref::<Fault>()) {
            Some(fault) => fault.kind,
            None if error.kind() == io::ErrorKind::NotFound => Self::Missing,
            None => Self::Unreadable,
        }
    }
}

/// Recognizes the errors that the file did not cause: the stream failed or was cancelled, or this
/// process ran out of file descriptors, memory or temporary space. Such an error must stop the
/// work, and must not be reported as damage.
///
/// # Errors
/// Any other error is returned unchanged.
pub fn stream_failure(error: io::Error) -> Result<Error, io::Error> {
    match error.downcast::<Error>().map_err(io::Error::downcast::<TemporarySpace>) {
        Ok(error) => Ok(error),
        Err(Ok(no_space)) => Ok(Error::Source(no_space.into())),
        Err(Err(error)) if is_our_limit(&error) => Ok(Error::Source(error.into())),
        Err(Err(error)) => Err(error),
    }
}

/// Applies the test of [`stream_failure`] to a block that a stream could not deliver.
pub(crate) fn stops_the_scan(cause: &Cause) -> bool {
    io_error_of(cause).is_some_and(|error| stream_failure(copy_error(error)).is_ok())
}

/// Returns the error of the read, or that of a patch or an observer which rejected the block.
pub(crate) fn io_error_of(cause: &Cause) -> Option<&io::Error> {
    match cause {
        Cause::Io(error) => Some(error),
        Cause::Rejected(why) => why.downcast_ref(),
        _ => None,
    }
}

fn is_our_limit(error: &io::Error) -> bool {
    // These numbers are the same on every Unix, and have no `io::ErrorKind`.
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    matches!(error.raw_os_error(), Some(ENFILE | EMFILE))
        || matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock)
}

/// Returns an error with the same meaning. An [`io::Error`] cannot be cloned.
pub fn copy_error(error: &io::Error) -> io::Error {
    let inner = error.get_ref();
    if let Some(code) = error.raw_os_error() {
        io::Error::from_raw_os_error(code)
    } else if let Some(fault) = inner.and_then(|it| it.downcast_ref::<Fault>()) {
        Fault::error(fault.kind, fault)
    } else if let Some(TemporarySpace(cause)) = inner.and_then(|it| it.downcast_ref()) {
        io::Error::other(TemporarySpace(copy_error(cause)))
    } else if let Some(failure) = inner.and_then(|it| it.downcast_ref::<Error>()) {
        io::Error::other(match failure {
            Error::Cancelled => Error::Cancelled,
            Error::Source(cause) => Error::Source(cause.to_string().into()),
            other => Error::Source(other.to_string().into()),
        })
    } else {
        io::Error::new(error.kind(), error.to_string())
    }
}
