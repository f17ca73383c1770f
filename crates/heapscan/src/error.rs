//! What can be wrong with a table's page.

use pagefile::ProblemKind;

use crate::Xid;

/// Why a page with a sound header makes no sense in a table, or cannot be judged.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HeapPageError {
    /// It has an index's special space.
    #[error("not a table's page")]
    Foreign,
    /// The item of this line pointer lies outside the page, or has an impossible header.
    #[error("tuple {0} is malformed")]
    Tuple(u16),
    /// The status of one of a tuple's transactions cannot be read.
    #[error("tuple {offset}: {cause}")]
    #[non_exhaustive]
    Status {
        /// The number of the tuple's line pointer.
        offset: u16,
        /// Why not.
        cause: StatusError,
    },
    /// This line pointer is a redirect, and its target is no heap-only tuple.
    #[error("line pointer {0} redirects to no heap-only tuple")]
    Redirect(u16),
    /// The HOT chain that begins at this line pointer leads to another page.
    #[error("the HOT chain of line pointer {0} leaves the page")]
    ChainLeavesPage(u16),
    /// The HOT chain that begins at this line pointer has no end.
    #[error("the HOT chain of line pointer {0} loops")]
    ChainLoops(u16),
}

/// Why the status of a transaction cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StatusError {
    /// The cluster was shut down before it gave out this id.
    #[error("transaction {0} lies in the future")]
    Future(Xid),
    /// The file that would tell of a transaction is missing, short or unreadable.
    #[error("the status of transaction {xid} cannot be read: {why}")]
    #[non_exhaustive]
    Transaction {
        /// The transaction.
        xid: Xid,
        /// The file, and what is wrong with it.
        why: Box<str>,
    },
    /// The members of a multixact cannot be read or make no sense.
    #[error("the members of multixact {multi} cannot be read: {why}")]
    #[non_exhaustive]
    Multixact {
        /// The multixact's id.
        multi: u32,
        /// What is wrong.
        why: Box<str>,
    },
}

impl HeapPageError {
    /// The kind of problem that it is reported as.
    #[doc(hidden)]
    pub fn kind(&self) -> ProblemKind {
        if *self == Self::Foreign { ProblemKind::InvalidPage } else { ProblemKind::Tuple }
    }
}

impl StatusError {
    /// As the fault of a page, whose line pointer `offset` has the tuple that was being judged.
    #[inline]
    pub fn at(self, offset: u16) -> HeapPageError {
        HeapPageError::Status { offset, cause: self }
    }
}
