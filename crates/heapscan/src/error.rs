//! The errors for a table's pages and for transaction status.

use pagefile::ProblemKind;
use pagefile::format::xact::Xid;

/// Why a page with a valid header is not a valid table page, or why the visibility of one of its
/// tuples cannot be determined.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HeapPageError {
    /// The page has special space, as an index page does.
    #[error("not a table page: it has special space, and a table page has none")]
    Foreign,
    /// The tuple of this line pointer lies outside the page, or has an invalid header.
    #[error("tuple {0} is malformed: its position, its length or its header length is not valid")]
    Tuple(u16),
    /// The status of one of a tuple's transactions cannot be read.
    #[error("tuple {offset}: {cause}")]
    #[non_exhaustive]
    Status {
        /// The number of the tuple's line pointer.
        offset: u16,
        /// The reason why the status cannot be read.
        cause: StatusError,
    },
    /// This line pointer is a redirect, but its target is not a heap-only tuple.
    #[error("line pointer {0} is a redirect, but its target is not a heap-only tuple")]
    Redirect(u16),
    /// The HOT chain that begins at this line pointer leads to another page.
    #[error("the HOT chain of line pointer {0} leaves the page, but it must stay on one page")]
    ChainLeavesPage(u16),
    /// The HOT chain that begins at this line pointer forms a loop.
    #[error("the HOT chain of line pointer {0} loops back to one of its own tuples")]
    ChainLoops(u16),
}

/// Why the status of a transaction cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StatusError {
    /// The cluster was shut down before it assigned this transaction ID.
    #[error("transaction {0} is in the future: according to pg_control, it was never assigned")]
    Future(Xid),
    /// The file that holds the transaction's status is missing, too short or unreadable.
    #[error("the status of transaction {xid} cannot be read: {why}")]
    #[non_exhaustive]
    Transaction {
        /// The transaction ID.
        xid: Xid,
        /// The path of the file, and what is wrong with it.
        why: Box<str>,
    },
    /// The members of a multixact cannot be read, or are not valid.
    #[error("the members of multixact {multi} cannot be read: {why}")]
    #[non_exhaustive]
    Multixact {
        /// The multixact ID.
        multi: u32,
        /// A description of the problem.
        why: Box<str>,
    },
}

impl HeapPageError {
    /// Returns the kind of problem that this error is reported as.
    pub fn kind(&self) -> ProblemKind {
        if *self == Self::Foreign { ProblemKind::InvalidPage } else { ProblemKind::Tuple }
    }
}

impl StatusError {
    /// Converts this into an error of a page. `offset` is the line pointer of the tuple whose
    /// visibility was being determined.
    #[inline]
    pub fn at(self, offset: u16) -> HeapPageError {
        HeapPageError::Status { offset, cause: self }
    }
}
