//! Where the bytes of a file come from.
//!
//! A [`FileSpan`] is one of four kinds:
//!
//! | Kind | Is | For example |
//! |---|---|---|
//! | local | an offset in a file | a file of a directory, or a member of a plain archive |
//! | remote | an offset in a [`readstream::Backend`] | an object in a remote store |
//! | packed | an offset in a [`Container`], which can only be read forwards | a member of a compressed archive |
//! | spliced | runs of zeros and of other spans, perhaps with a [`Patch`] | a sparse member, a file of an incremental backup, replayed pages |
//!
//! The crates that understand a backup format build spans. This module only reads them.

mod extent;
mod fault;
mod fill;
mod pass;
mod reader;
mod splice;
mod types;

pub use self::fault::{Fault, copy as copy_error, stream_failure};
pub(crate) use self::fault::{UnconfirmedZeros, stops_the_scan};
pub use self::fill::Filler;
pub use self::reader::SpanReader;
pub use self::splice::Splice;
pub use self::types::{Container, FileSpan, Observer, Patch};
