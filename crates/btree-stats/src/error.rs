//! The errors for an index and for its pages.

use std::path::PathBuf;

use pagefile::{BlockNumber, OpenError, ProblemKind, Problems, readstream};

use crate::{AccessMethod, PageOwner};

/// The reason why there are no statistics for an index.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be opened as a relation.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// The read stream could not start, or failed as a whole.
    #[error(transparent)]
    Stream(#[from] readstream::Error),
    /// The file is empty.
    #[error(
        "{}: the file is empty, but an index always has a metapage; it may be an empty table, an \
         index that was dropped or never built, or a failed copy", .0.display()
    )]
    Empty(PathBuf),
    /// The file belongs to a table or a sequence.
    #[error("{}: this is the file of a {owner}, not of an index", path.display())]
    #[non_exhaustive]
    NotAnIndex {
        /// The path of the file.
        path: PathBuf,
        /// The kind of relation that the file belongs to.
        owner: PageOwner,
    },
    /// This crate has no statistics for the index's access method.
    #[error("{}: there are no statistics for {access_method} indexes", path.display())]
    #[non_exhaustive]
    Unsupported {
        /// The path of the file.
        path: PathBuf,
        /// The index's access method.
        access_method: AccessMethod,
    },
    /// The index is damaged, so any figures would be wrong.
    #[error("{0}")]
    Damaged(Problems),
}

/// Why a page with a valid header is not a valid page of its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IndexPageError {
    /// The page's special space does not have the size or the page ID of this access method.
    #[error("not a {0} page: its special space has the wrong size or page ID")]
    Foreign(AccessMethod),
    /// Block 0 is not a metapage, or was never added to the fold.
    #[error("the metapage is missing: block 0 must be a metapage, but it is not")]
    NoMetapage,
    /// The metapage has this magic number, which is wrong for its access method.
    #[error("the metapage has the wrong magic number {0:#x}")]
    Magic(u32),
    /// The metapage has this version, which is not supported.
    #[error("the metapage has the unsupported version {0}")]
    Version(u32),
    /// A field of the metapage has an impossible value.
    #[error("the metapage's {name} is {value}, which is not a valid value")]
    #[non_exhaustive]
    MetapageField {
        /// A description of the field.
        name: &'static str,
        /// The value that was found.
        value: u32,
    },
    /// The page has these flags, which are unknown, contradict the rest of the page, or mark it as
    /// a second metapage.
    #[error("the page has the flags {0:#06x}, which are not valid for this page")]
    Flags(u16),
    /// The item of this line pointer lies outside the page, or its length or contents are not
    /// valid.
    #[error("item {0} is malformed: its position, its length or its contents are not valid")]
    Tuple(u16),
    /// The total size of the page's items is more than the page can hold.
    #[error("the page's items overlap: together they are larger than the page")]
    Overlap,
}

/// A contradiction between the pages of an index, which is found after all of them have been read.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Inconsistency {
    #[error(transparent)]
    Metapage(#[from] IndexPageError),
    #[error("the file is empty, but an index always has a first page")]
    Empty,
    #[error("the first page is all zeros, but it should be a metapage or a root page")]
    ZeroFirstPage,
    /// The metapage points to a block that does not exist.
    #[error("the root, block {root}, lies past the end of the index ({block_count} blocks)")]
    RootPastEnd { root: BlockNumber, block_count: BlockNumber },
    /// The metapage does not point to the page that is marked as the root.
    #[error(
        "the root is block {root} at level {level}, but the metapage has another block or level"
    )]
    OtherRoot { root: BlockNumber, level: u32 },
    /// A B-tree has this many all-zero pages.
    #[error(
        "{0} of its pages are all zeros, and are counted as internal pages, as on the server; \
         a crash can leave such pages, but so can a failed copy"
    )]
    ZeroPages(u64),
    /// This many of a hash index's buckets have no page.
    #[error("{0} of its buckets have no page, so their entries are not counted")]
    MissingBuckets(u64),
    /// A page refers to a block that does not exist.
    #[error(
        "it refers to block {referred}, but the index has only {block_count} blocks: the file may \
         be truncated, or its last segment may be missing"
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
