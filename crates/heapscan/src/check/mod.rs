//! One pass over a table that tells what every index entry should lead to.
//!
//! An entry holds the TID of the *root* of a HOT chain. [`RowFold`] follows the chains of each page and
//! records, in a [`RowMap`], which line pointers are roots and whether their chain has a live row. It
//! passes the live rows to a [`RowVisitor`], and can check every tuple on the way.

mod chains;
mod fold;
mod map;
mod sequence;
mod tuples;
mod visibility_map;

use pagefile::ProblemKind;

pub use self::fold::{RowFold, RowVisitor};
pub use self::map::{RowMap, RowState};
pub use self::sequence::check_sequence;
pub use self::tuples::TupleRules;
pub use self::visibility_map::all_visible_blocks;
use crate::HeapPageError;

/// What is wrong with a page of a table or a sequence.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RowError {
    /// A fault that any scan of the page would meet.
    #[error(transparent)]
    Page(#[from] HeapPageError),
    /// The page has this many line pointers.
    #[error("the page has {0} line pointers, which is more than a table's page can have")]
    TooManyPointers(usize),
    /// The tuple with this number is not valid.
    #[error("tuple {0} {1}")]
    Tuple(u16, String),
    /// The tuple with this number is live, but cannot be reached from any index.
    #[error("tuple {0} is live and heap-only, but no HOT chain leads to it")]
    Unreachable(u16),
    /// The page should hold a sequence.
    #[error("not a sequence's page")]
    NotSequence,
}

impl RowError {
    /// The number of the line pointer that is at fault.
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

    /// The kind of problem that it is reported as.
    pub fn kind(&self) -> ProblemKind {
        if self.item().is_some() { ProblemKind::Tuple } else { ProblemKind::InvalidPage }
    }

    /// Whether it could come from an outdated `pg_xact` or `pg_multixact`.
    fn depends_on_transactions(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Page(HeapPageError::Status { .. }))
    }
}
