//! `pgstatginindex`, which reads only the metapage of `access/ginblock.h`.

use pagefile::{BlockNumber, Fold, Page};
use zerocopy::little_endian::{I64, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use crate::IndexPageError;
use crate::error::Inconsistency;

pub(crate) const GIN_META: u16 = 0x0008;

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
    /// The pages of the pending list.
    pub pending_pages: u32,
    /// The rows in the pending list.
    pub pending_tuples: i64,
}

impl GinStats {
    pub(crate) fn parse(page: Page<'_>) -> Result<Self, IndexPageError> {
        let is_meta =
            page.special().len() == 8 && page.special().ends_with(&GIN_META.to_le_bytes());
        let raw = RawMeta::ref_from_prefix(page.contents()).ok().filter(|_| is_meta);
        let (raw, _) = raw.ok_or(IndexPageError::NoMetapage)?;
        match raw.gin_version.get() {
            version @ ..=2 => Ok(Self {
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
