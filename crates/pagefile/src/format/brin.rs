//! The pages of a BRIN index, as in `access/brin_page.h`. The metapage is followed by the *range
//! map*, which has the TID of a summary tuple for each range of the table's blocks.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::index_page::{AccessMethod, IndexPageError, check_magic, metadata, special};
use crate::{Page, Tid};

/// The first word of the metapage's data.
pub const MAGIC: u32 = 0xA810_9CFA;
/// The type of the metapage.
pub const BRIN_PAGETYPE_META: u16 = 0xF091;
/// The type of a page of the range map.
pub const BRIN_PAGETYPE_REVMAP: u16 = 0xF092;
/// The type of a page with summary tuples.
pub const BRIN_PAGETYPE_REGULAR: u16 = 0xF093;

/// `BrinSpecialSpace`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields have PostgreSQL's names")]
pub struct BrinOpaque {
    padding: U32,
    pub flags: U16,
    pub page_type: U16,
}

/// `BrinMetaPageData`. The range map occupies the blocks from 1 to `last_revmap_page`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields have PostgreSQL's names")]
pub struct BrinMetaData {
    pub brin_magic: U32,
    pub brin_version: U32,
    pub pages_per_range: U32,
    pub last_revmap_page: U32,
}

const _: () = assert!(size_of::<BrinOpaque>() == 8 && size_of::<BrinMetaData>() == 16);

impl BrinOpaque {
    /// Returns the special space of a new page.
    pub fn new(page_type: u16) -> Self {
        Self { padding: U32::ZERO, flags: U16::ZERO, page_type: page_type.into() }
    }

    /// Returns the special space of a page.
    ///
    /// # Errors
    /// If the page is not a BRIN page.
    #[inline]
    pub fn of(page: Page<'_>) -> Result<&Self, IndexPageError> {
        let types = BRIN_PAGETYPE_META..=BRIN_PAGETYPE_REGULAR;
        special(page, AccessMethod::Brin, |it: &Self| types.contains(&it.page_type.get()))
    }
}

impl BrinMetaData {
    /// Returns the data of block 0.
    ///
    /// # Errors
    /// If the page is not the metapage of a BRIN index.
    pub fn of(page: Page<'_>) -> Result<&Self, IndexPageError> {
        let data: &Self = metadata(page, BrinOpaque::of(page)?.page_type == BRIN_PAGETYPE_META)?;
        check_magic(data.brin_magic.get(), MAGIC).map(|()| data)
    }
}

/// Returns the TIDs on a page of the range map. A range without a summary is left out.
pub fn summaries(page: Page<'_>) -> impl Iterator<Item = Tid> {
    page.contents().as_chunks().0.iter().copied().map(Tid::from_bytes).filter(|tid| tid.offset != 0)
}
