//! What an I/O error says about the file that was being read.

use std::{fmt, io};

use readstream::{Cause, Error};

use crate::problem::ProblemKind;

/// Damage of a known kind, inside an [`io::Error`].
///
/// It is never [`io::ErrorKind::NotFound`], which callers excuse in a copy of a running server.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    kind: ProblemKind,
    message: String,
}

impl Fault {
    /// Makes the error.
    pub fn error(kind: ProblemKind, message: impl fmt::Display) -> io::Error {
        io::Error::other(Self { kind, message: message.to_string() })
    }

    /// Whether `error` is one.
    pub fn is_in(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|inner| inner.is::<Self>())
    }
}

#[doc(hidden)]
impl ProblemKind {
    /// The kind of a failure to open or read a file.
    pub fn of_io(error: &io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref::<Fault>()) {
            Some(fault) => fault.kind,
            None if error.kind() == io::ErrorKind::NotFound => Self::Missing,
            None => Self::Unreadable,
        }
    }
}

/// Sorts out the errors that are no fault of the file: the stream failed or was cancelled, or we ran
/// out of descriptors or memory. Such an error must stop the work instead of being called damage.
///
/// # Errors
/// Any other error is given back.
pub fn stream_failure(error: io::Error) -> Result<Error, io::Error> {
    match error.downcast::<Error>() {
        Ok(error) => Ok(error),
        Err(error) if is_our_limit(&error) => Ok(Error::Source(error.into())),
        Err(error) => Err(error),
    }
}

/// The same test for a block that a stream could not deliver.
pub(crate) fn stops_the_scan(cause: &Cause) -> bool {
    let holds_failure = |error: &io::Error| error.get_ref().is_some_and(|it| it.is::<Error>());
    matches!(cause, Cause::Io(error) if is_our_limit(error) || holds_failure(error))
}

fn is_our_limit(error: &io::Error) -> bool {
    // They are the same on every Unix, and have no `io::ErrorKind`.
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    matches!(error.raw_os_error(), Some(ENFILE | EMFILE))
        || matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock)
}

/// Another error with the same meaning, as an [`io::Error`] cannot be cloned.
pub fn copy(error: &io::Error) -> io::Error {
    let inner = error.get_ref();
    if let Some(code) = error.raw_os_error() {
        io::Error::from_raw_os_error(code)
    } else if let Some(fault) = inner.and_then(|it| it.downcast_ref::<Fault>()) {
        Fault::error(fault.kind, fault)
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
