//! What can be wrong with an index.

use std::path::PathBuf;

use pagefile::{BlockNumber, OpenError, ProblemKind, Problems, readstream};

use crate::{AccessMethod, PageOwner};

/// Why there are no statistics.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be opened as a relation.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// The read stream could not start, or failed as a whole.
    #[error(transparent)]
    Stream(#[from] readstream::Error),
    /// The file has no bytes.
    #[error(
        "{}: the file is empty, and an index always has a metapage: this is an empty table, an \
         index that was dropped or never built, or a copy that failed", .0.display()
    )]
    Empty(PathBuf),
    /// The file is a table's or a sequence's.
    #[error("{}: this is the file of a {owner}, not of an index", path.display())]
    #[non_exhaustive]
    NotAnIndex {
        /// The file.
        path: PathBuf,
        /// What it is.
        owner: PageOwner,
    },
    /// The index is of a kind that has no statistics here.
    #[error("{}: there are no statistics for {access_method} indexes", path.display())]
    #[non_exhaustive]
    Unsupported {
        /// The file.
        path: PathBuf,
        /// Its kind.
        access_method: AccessMethod,
    },
    /// The index is damaged, so any figures would be wrong.
    #[error("{0}")]
    Damaged(Problems),
}

/// Why a page with a sound header makes no sense in its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IndexPageError {
    /// Its special space has another size or mark.
    #[error("not a {0} page")]
    Foreign(AccessMethod),
    /// Block 0 is not a metapage, or was never added to the fold.
    #[error("the metapage is missing")]
    NoMetapage,
    /// The metapage has this magic number, which is not its access method's.
    #[error("the metapage has the wrong magic number {0:#x}")]
    Magic(u32),
    /// The metapage has this version, which is not known.
    #[error("the metapage has the unsupported version {0}")]
    Version(u32),
    /// A field of the metapage has an impossible value.
    #[error("the metapage's {name} is {value}, which cannot be")]
    #[non_exhaustive]
    MetapageField {
        /// The field, in words.
        name: &'static str,
        /// Its value.
        value: u32,
    },
    /// These flags are unknown, contradict the page, or mark a second metapage.
    #[error("the page has the impossible flags {0:#06x}")]
    Flags(u16),
    /// The item of this line pointer lies outside the page, or is not as long as it says.
    #[error("item {0} is malformed")]
    Tuple(u16),
    /// The page's items add up to more than it has room for.
    #[error("the page's items overlap")]
    Overlap,
}

/// What an index's pages say against each other, once all have been seen.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Inconsistency {
    #[error(transparent)]
    Metapage(#[from] IndexPageError),
    #[error("the file is empty, but an index always has a first page")]
    Empty,
    #[error("the first page is all zeros")]
    ZeroFirstPage,
    /// The metapage leads to a block that is not there.
    #[error("the root, block {root}, lies past the end: the index has {block_count} blocks")]
    RootPastEnd { root: BlockNumber, block_count: BlockNumber },
    /// The metapage does not lead to the page that is marked as the root.
    #[error("the metapage does not lead to the root, which is block {root} at level {level}")]
    OtherRoot { root: BlockNumber, level: u32 },
    /// A B-tree has this many all-zero pages.
    #[error(
        "{0} of its pages are all zeros, and count as internal pages as on the server: a crash can \
         leave such pages, but so can a failed copy"
    )]
    ZeroPages(u64),
    /// This many of a hash index's buckets have no page.
    #[error("{0} of its buckets have no page, so their entries are not counted")]
    MissingBuckets(u64),
    /// The page knows of a block that is not there.
    #[error(
        "it refers to block {referred}, but the index has {block_count} blocks: the file may be \
         cut, or its last segment missing"
    )]
    ReferencePastEnd { referred: BlockNumber, block_count: BlockNumber },
}

impl Inconsistency {
    pub fn kind(self) -> ProblemKind {
        match self {
            Self::Metapage(_) | Self::ZeroFirstPage => ProblemKind::InvalidPage,
            Self::Empty => ProblemKind::FileLength,
            _ => ProblemKind::Structure,
        }
    }
}
