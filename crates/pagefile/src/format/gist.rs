//! The pages of a GiST index, as in `access/gist.h`. Block 0 is the root. The `t_tid` of a tuple is
//! a row on a leaf, and a downlink on any other page.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::index_page::{AccessMethod, IndexPageError, special};
use crate::Page;

/// The last two bytes of every page.
pub const PAGE_ID: u16 = 0xFF81;
/// The page is a leaf.
pub const F_LEAF: u16 = 0x01;
/// The page is not in use.
pub const F_DELETED: u16 = 0x02;
/// Tuples have been deleted from the leaf.
pub const F_TUPLES_DELETED: u16 = 0x04;
/// The page was split, and its parent has no downlink to the right half yet.
pub const F_FOLLOW_RIGHT: u16 = 0x08;
/// Some of the page's tuples are marked as dead.
pub const F_HAS_GARBAGE: u16 = 0x10;

/// `GISTPageOpaqueData`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields have PostgreSQL's names")]
pub struct GistOpaque {
    pub nsn: [U32; 2],
    pub rightlink: U32,
    pub flags: U16,
    pub gist_page_id: U16,
}

const _: () = assert!(size_of::<GistOpaque>() == 16);

impl GistOpaque {
    /// Returns the special space of a page.
    ///
    /// # Errors
    /// If the page is not a GiST page.
    #[inline]
    pub fn of(page: Page<'_>) -> Result<&Self, IndexPageError> {
        special(page, AccessMethod::Gist, |it: &Self| it.gist_page_id == PAGE_ID)
    }
}
