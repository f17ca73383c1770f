//! What the pages of all index access methods have in common.
//!
//! Each method ends its pages with a *special space*, whose last two bytes identify the method.
//! Each method except GiST has a *metapage* in block 0.

use std::fmt;

use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::{BlockNumber, Page};

/// `InvalidBlockNumber`, which ends a chain of pages in every access method except B-tree.
pub const NO_BLOCK: BlockNumber = BlockNumber::MAX;

/// A kind of index. It is displayed as its name in `pg_am`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AccessMethod {
    /// B-tree.
    Btree,
    /// Hash.
    Hash,
    /// GIN.
    Gin,
    /// GiST.
    Gist,
    /// SP-GiST.
    Spgist,
    /// BRIN.
    Brin,
    /// An access method from an extension.
    Other,
}

impl AccessMethod {
    /// Returns the access method that has this name in `pg_am`, or [`Other`](Self::Other).
    pub fn from_name(name: &str) -> Self {
        NAMES.iter().find(|(_, known)| *known == name).map_or(Self::Other, |(method, _)| *method)
    }
}

const NAMES: [(AccessMethod, &str); 7] = [
    (AccessMethod::Btree, "btree"),
    (AccessMethod::Hash, "hash"),
    (AccessMethod::Gin, "gin"),
    (AccessMethod::Gist, "gist"),
    (AccessMethod::Spgist, "spgist"),
    (AccessMethod::Brin, "brin"),
    (AccessMethod::Other, "other"),
];

impl fmt::Display for AccessMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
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

/// Returns the special space, if it has the size of a `T` and `is_marked` accepts it.
#[inline]
pub(super) fn special<T: FromBytes + Immutable + KnownLayout>(
    page: Page<'_>,
    method: AccessMethod,
    is_marked: impl Fn(&T) -> bool,
) -> Result<&T, IndexPageError> {
    let special = T::ref_from_bytes(page.special()).ok();
    special.filter(|it| is_marked(it)).ok_or(IndexPageError::Foreign(method))
}

/// Returns the data of a metapage, which follows the page header.
pub(super) fn metadata<T: FromBytes + Immutable + KnownLayout>(
    page: Page<'_>,
    is_metapage: bool,
) -> Result<&T, IndexPageError> {
    let data = T::ref_from_prefix(page.contents()).ok().filter(|_| is_metapage);
    Ok(data.ok_or(IndexPageError::NoMetapage)?.0)
}

pub(super) fn check_magic(found: u32, expected: u32) -> Result<(), IndexPageError> {
    if found == expected { Ok(()) } else { Err(IndexPageError::Magic(found)) }
}
