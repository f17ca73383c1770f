//! The statistics of a GIN index.

use pagefile::format::gin::{self, GIN_META, GinMetaData, GinOpaque};
use pagefile::{BlockNumber, Page};

use crate::{Inconsistency, IndexPageError};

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
        if !GinOpaque::of(page).is_ok_and(|it| it.flags == GIN_META) {
            return Err(IndexPageError::NoMetapage);
        }
        let raw = GinMetaData::of(page)?;
        match raw.gin_version.get() {
            version @ ..=gin::VERSION => Ok(Self {
                version,
                pending_pages: raw.n_pending_pages.get(),
                pending_tuples: raw.n_pending_heap_tuples.get(),
            }),
            version => Err(IndexPageError::Version(version)),
        }
    }
}

/// Takes [`GinStats`] from the metapage, like `pgstatginindex_internal`. The other pages show
/// whether the file is whole.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct GinFold {
    stats: Option<GinStats>,
    /// The highest block that any page refers to, and the block of that page.
    highest_link: (BlockNumber, BlockNumber),
}

impl GinFold {
    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        let mut highest = 0;
        if block == 0 {
            self.stats = Some(GinStats::parse(page)?);
            // A GIN index never shrinks, so the counts of the last `VACUUM` are a lower bound.
            // `nTotalPages` is not: it includes new pages that were never logged, which a standby lacks.
            let counts = GinMetaData::of(page)?;
            highest = counts.n_entry_pages.get().saturating_add(counts.n_data_pages.get());
        }
        if !page.is_new() {
            gin::for_each_link(block, page, |link| highest = highest.max(link))?;
        }
        self.highest_link = self.highest_link.max((highest, block));
        Ok(())
    }

    pub fn merge(&mut self, next: Self) {
        self.stats = self.stats.or(next.stats);
        self.highest_link = self.highest_link.max(next.highest_link);
    }

    pub fn figures(&self) -> Result<GinStats, IndexPageError> {
        self.stats.ok_or(IndexPageError::NoMetapage)
    }

    /// Checks that no page refers to a block past the end.
    pub fn check_length(&self, block_count: BlockNumber) -> Result<(), Inconsistency> {
        let (referred, from) = self.highest_link;
        let error = Inconsistency::ReferencePastEnd { from, referred, block_count };
        if referred < block_count { Ok(()) } else { Err(error) }
    }
}
