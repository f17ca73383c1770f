//! The ways in which the pages of an index can contradict each other.

use pagefile::{BlockNumber, Fork, Problem, ProblemKind};

use crate::IndexPageError;

/// A contradiction between the pages of an index, which is found after all of them have been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Inconsistency {
    /// The metapage is missing, or has an impossible value.
    #[error(transparent)]
    Metapage(#[from] IndexPageError),
    /// The index has no pages.
    #[error("the file is empty, but an index always has a first page")]
    Empty,
    /// Block 0 is all zeros.
    #[error("the first page is all zeros, but it should be a metapage or a root page")]
    ZeroFirstPage,
    /// The metapage points to a block that does not exist.
    #[error("the root, block {root}, lies past the end of the index ({block_count} blocks)")]
    RootPastEnd {
        /// The block that the metapage points to.
        root: BlockNumber,
        /// The number of blocks in the index.
        block_count: BlockNumber,
    },
    /// The metapage does not point to the page that is marked as the root.
    #[error(
        "the root is block {root} at level {level}, but the metapage has another block or level"
    )]
    OtherRoot {
        /// The block that is marked as the root.
        root: BlockNumber,
        /// The level of that block.
        level: u32,
    },
    /// Some pages are not what the links to them say.
    #[error(
        "the links between its pages are broken, so some are lost or out of date ({zero_pages} are all zeros)"
    )]
    BrokenLinks {
        /// The number of pages that are all zeros.
        zero_pages: u64,
    },
    /// A page refers to a block that does not exist.
    #[error(
        "it refers to block {referred}, but the index has only {block_count} blocks: the file may \
         be truncated, or its last segment may be missing"
    )]
    ReferencePastEnd {
        /// The block that has the link.
        from: BlockNumber,
        /// The block that the link points to.
        referred: BlockNumber,
        /// The number of blocks in the index.
        block_count: BlockNumber,
    },
}

impl Inconsistency {
    /// Describes this as a problem of `fork`, with its block and kind.
    pub fn in_fork(self, fork: &Fork) -> Problem {
        let (block, kind) = match self {
            Self::Empty => (None, ProblemKind::FileLength),
            Self::BrokenLinks { .. } => (None, ProblemKind::Structure),
            Self::Metapage(_) | Self::ZeroFirstPage => (Some(0), ProblemKind::InvalidPage),
            Self::RootPastEnd { .. } | Self::OtherRoot { .. } => (Some(0), ProblemKind::Structure),
            Self::ReferencePastEnd { from, .. } => (Some(from), ProblemKind::Structure),
        };
        fork.problem(block, self).with_kind(kind)
    }
}
