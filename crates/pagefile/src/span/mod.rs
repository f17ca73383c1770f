//! Where the bytes of a file come from.
//!
//! A [`FileSpan`] is one of four kinds:
//!
//! | Kind | Is | For example |
//! |---|---|---|
//! | local | an offset in a file | a file of a directory, or a member of a plain archive |
//! | remote | an offset in a [`readstream::AsyncBackend`], or in memory | an object in a remote store |
//! | packed | an offset in a [`Container`], which can only be read forwards | a member of a compressed archive |
//! | spliced | runs of zeros and of other spans, perhaps with a [`Patch`] | a sparse member, a file of an incremental backup, replayed pages |
//!
//! You need this module only to implement [`Files`](crate::Files) for a format of your own. Your
//! implementation builds spans, and everything else reads them.

mod fault;
mod file_span;
mod fill;
mod order;
mod remote;
mod spool;
mod stream;

pub use self::fault::{Fault, TemporarySpace, copy_error, stream_failure};
pub(crate) use self::fault::{io_error_of, stops_the_scan};
pub use self::file_span::{Container, FileSpan, Observer, Patch, Splice};
pub use self::fill::Filler;
pub use self::order::read_in_stored_order;
pub(crate) use self::order::{Sweep, in_stored_order};
pub use self::spool::Spool;
pub(crate) use self::stream::OpenFiles;
pub use self::stream::SpanReader;
