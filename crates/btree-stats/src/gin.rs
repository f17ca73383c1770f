//! The statistics of `pgstatginindex`, and the constants of `access/ginblock.h`. Like
//! `pgstatginindex_internal`, the statistics need only the metapage.

use pagefile::{BlockNumber, Fold, Page};
use zerocopy::little_endian::{I64, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use crate::IndexPageError;
use crate::error::Inconsistency;

// The flags in `GinPageOpaqueData`.
pub(crate) const GIN_DATA: u16 = 0x01;
pub(crate) const GIN_LEAF: u16 = 0x02;
pub(crate) const GIN_DELETED: u16 = 0x04;
pub(crate) const GIN_META: u16 = 0x08;
pub(crate) const GIN_LIST: u16 = 0x10;
pub(crate) const GIN_COMPRESSED: u16 = 0x80;

/// If the offset in an entry's `t_tid` has this value, the block is the root of a posting tree.
pub(crate) const GIN_TREE_POSTING: u16 = 0xFFFF;
/// The size of `GinPageOpaqueData`.
pub(crate) const SPECIAL_SIZE: usize = 8;
/// The size of the right bound with which a page of a posting tree begins.
pub(crate) const RIGHT_BOUND_SIZE: usize = 8;
/// The size of a `PostingItem`, which is a downlink in a posting tree: a block and a TID.
pub(crate) const POSTING_ITEM_SIZE: usize = 10;
const GIN_CURRENT_VERSION: u32 = 2;

/// `GinMetaPageData`.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawMeta {
    head: U32,
    tail: U32,
    tail_free_size: U32,
    n_pending_pages: U32,
    n_pending_heap_tuples: I64,
    planner_statistics: [u8; 24],
    gin_version: U32,
}

const _: () = assert!(size_of::<RawMeta>() == 52);

/// The columns of `pgstatginindex`, under the server's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GinStats {
    /// The GIN version.
    pub version: u32,
    /// The number of pages in the pending list.
    pub pending_pages: u32,
    /// The number of table rows in the pending list.
    pub pending_tuples: i64,
}

impl GinStats {
    pub(crate) fn parse(page: Page<'_>) -> Result<Self, IndexPageError> {
        let is_meta = page.special().len() == SPECIAL_SIZE
            && page.special().ends_with(&GIN_META.to_le_bytes());
        let raw = RawMeta::ref_from_prefix(page.contents()).ok().filter(|_| is_meta);
        let (raw, _) = raw.ok_or(IndexPageError::NoMetapage)?;
        match raw.gin_version.get() {
            version @ ..=GIN_CURRENT_VERSION => Ok(Self {
                version,
                pending_pages: raw.n_pending_pages.get(),
                pending_tuples: raw.n_pending_heap_tuples.get(),
            }),
            version => Err(IndexPageError::Version(version)),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct GinFold(Option<GinStats>);

impl GinFold {
    pub fn finish(&self) -> Result<GinStats, Inconsistency> {
        Ok(self.0.ok_or(IndexPageError::NoMetapage)?)
    }
}

impl Fold for GinFold {
    type Error = IndexPageError;

    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            self.0 = Some(GinStats::parse(page)?);
        }
        Ok(())
    }

    fn merge(&mut self, next: Self) {
        self.0 = self.0.or(next.0);
    }
}
