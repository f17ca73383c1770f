//! Checks the pages of a table, and records what each index entry should find in it.
//!
//! An index entry holds the TID of the *root* of a HOT chain. [`RowFold`] follows the chains on
//! each page. It records in a [`RowMap`] which line pointers are roots, and whether each chain has
//! a live row. It passes the live rows to a [`RowVisitor`], and can also check every tuple against
//! [`TupleRules`].

mod chains;
mod fold;
mod map;
mod tuples;
mod visibility_map;

use pagefile::{Page, ProblemKind};

pub use self::fold::{RowFold, RowVisitor};
pub use self::map::{RowMap, RowState};
pub use self::tuples::TupleRules;
pub use self::visibility_map::all_visible_blocks;
pub use crate::plain::PlainPage;
use crate::{HeapPage, HeapPageError};

/// Checks the page of a sequence for what `read_seq_tuple` relies on: the magic number, and a tuple
/// at the first line pointer.
///
/// # Errors
/// If the page lacks either of them.
pub fn check_sequence(page: Page<'_>) -> Result<(), RowError> {
    let sequence = HeapPage::parse(page).ok().filter(|_| !page.special().is_empty());
    sequence.ok_or(RowError::NotSequence)?.tuple(1)?.ok_or(HeapPageError::Tuple(1))?;
    Ok(())
}

/// A problem on a page of a table or a sequence.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RowError {
    /// A problem that an ordinary scan of the page would also report.
    #[error(transparent)]
    Page(#[from] HeapPageError),
    /// The page has more line pointers than `MaxHeapTuplesPerPage`.
    #[error("the page has {found} line pointers, but a table page can have at most {max}")]
    TooManyPointers {
        /// The number of line pointers on the page.
        found: usize,
        /// The maximum for this block size.
        max: usize,
    },
    /// The tuple with this number is not valid, for the reason given.
    #[error("tuple {0} {1}")]
    Tuple(u16, String),
    /// The tuple with this number is live, but cannot be reached from any index.
    #[error(
        "tuple {0} is live and heap-only, but no HOT chain leads to it, so no index can find it"
    )]
    Unreachable(u16),
    /// The page belongs to a sequence, but does not have a sequence's special space.
    #[error("not a sequence page: it does not have the magic number of a sequence")]
    NotSequence,
}

impl RowError {
    /// Returns the number of the line pointer that has the problem, if the problem is in one item.
    pub fn item(&self) -> Option<u16> {
        use HeapPageError as Page;
        match *self {
            Self::Tuple(item, _)
            | Self::Unreachable(item)
            | Self::Page(
                Page::Tuple(item)
                | Page::Status { offset: item, .. }
                | Page::Redirect(item)
                | Page::ChainLeavesPage(item)
                | Page::ChainLoops(item),
            ) => Some(item),
            _ => None,
        }
    }

    /// Returns the kind of problem that this error is reported as.
    pub fn kind(&self) -> ProblemKind {
        if self.item().is_some() { ProblemKind::Tuple } else { ProblemKind::InvalidPage }
    }

    /// Whether an outdated copy of `pg_xact` or `pg_multixact` could cause this error.
    fn depends_on_transactions(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Page(HeapPageError::Status { .. }))
    }
}
