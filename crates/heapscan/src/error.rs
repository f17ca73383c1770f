//! What can be wrong with a table's page.

use crate::Xid;

/// Why a page with a sound header makes no sense in a table, or cannot be judged.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HeapPageError {
    /// It has an index's special space.
    #[error("not a table's page")]
    Foreign,
    /// The item of this line pointer lies outside the page, or has an impossible header.
    #[error("tuple {0} is malformed")]
    Tuple(u16),
    /// What became of a transaction of this line pointer's tuple is not known.
    #[error("tuple {0}: {1}")]
    Status(u16, StatusError),
    /// This line pointer is a redirect, and its target is no heap-only tuple.
    #[error("line pointer {0} redirects to no heap-only tuple")]
    Redirect(u16),
    /// The HOT chain that begins at this line pointer is broken, as described.
    #[error("the HOT chain of line pointer {0} {1}")]
    Chain(u16, &'static str),
}

/// Why the fate of a transaction is not known.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StatusError {
    /// The cluster was shut down before it gave out this id.
    #[error("transaction {0} lies in the future")]
    Future(Xid),
    /// The file that would tell of this transaction is missing, short or unreadable, as described.
    #[error("the status of transaction {0} cannot be read: {1}")]
    Transaction(Xid, Box<str>),
    /// The members of this multixact cannot be read or make no sense, as described.
    #[error("the members of multixact {0} cannot be read: {1}")]
    Multixact(u32, Box<str>),
}
