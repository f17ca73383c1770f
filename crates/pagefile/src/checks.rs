//! The checks that a page must pass before a reader receives it.

use readstream::BoxError;

use crate::checksum::{BATCH, checksums};
use crate::{BlockNumber, Layout, Lsn, Page, PageError, Trust, Unverified};

/// This is more WAL than any server writes during one copy. A page with an LSN further ahead is
/// damaged, not torn.
const MAX_WAL_BYTES_DURING_COPY: u64 = 1 << 42;
/// Disks write a sector atomically.
const SECTOR_BYTES: usize = 512;

/// The checks for the pages of a fork. Page headers are always checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct PageChecks {
    pub(crate) layout: Layout,
    pub(crate) checksums: bool,
    pub(crate) trust: Trust,
    /// The range of LSNs that a page can have if the copy caught the server writing it.
    torn: Option<(Lsn, Lsn)>,
    /// The end of the WAL, if it is possible that later WAL is missing.
    pub(crate) wal_end: Option<Lsn>,
}

impl PageChecks {
    /// Returns the checks for files that did not change while they were copied. Checksums are not
    /// verified.
    pub fn new(layout: Layout) -> Self {
        Self { layout, ..Self::default() }
    }

    /// Sets whether to verify checksums.
    pub fn checksums(self, verify: bool) -> Self {
        Self { checksums: verify, ..self }
    }

    /// Declares that the server was writing during the copy, from LSN `start` to LSN `end`, if the
    /// end is known. A page in this range with a wrong checksum gives [`PageError::MayBeTorn`].
    pub fn changing(self, start: Lsn, end: Option<Lsn>) -> Self {
        let end = end.unwrap_or(Lsn(start.0.saturating_add(MAX_WAL_BYTES_DURING_COPY)));
        Self { torn: Some((start, end)), ..self.not_verified(Unverified::NotReplayed) }
    }

    /// Declares that the pages may be from different moments. This does not mean that a page can be
    /// torn, except in a map.
    pub fn not_verified(self, reason: Unverified) -> Self {
        Self { trust: Trust::NotVerified(reason), ..self }
    }

    /// Declares that the pages can change without getting a new LSN. This is true for unlogged
    /// relations, free space maps and visibility maps.
    pub fn unlogged(self) -> Self {
        Self { torn: self.torn.map(|(_, last)| (Lsn(0), last)), wal_end: None, ..self }
    }

    /// Declares that the WAL was replayed to its end at `lsn`. A newer page shows that WAL was
    /// lost, and is reported as a doubt.
    pub(crate) fn wal_ends_at(self, lsn: Lsn) -> Self {
        Self { wal_end: Some(lsn), ..self }
    }

    /// Whether the page may be a mix of an old and a new version.
    pub(crate) fn may_be_torn(&self, page: Page<'_>) -> bool {
        let is_map = self.trust == Trust::NotVerified(Unverified::MapNotReplayed);
        let is_in_range =
            self.torn.is_some_and(|(first, last)| (first..=last).contains(&page.lsn()));
        (is_map || is_in_range) && has_whole_first_sector(page)
    }

    pub(crate) fn check(
        &self,
        mut block: BlockNumber,
        pages: &[u8],
        reject: &mut dyn FnMut(BlockNumber, BoxError),
    ) {
        let block_size = self.layout.block_size();
        for batch in pages.chunks(BATCH * block_size) {
            let computed = self.checksums.then(|| checksums(batch, block_size, block));
            for (index, page) in batch.chunks_exact(block_size).enumerate() {
                if let Err(error) = verify(page, computed.map(|computed| computed[index])) {
                    reject(block, self.explain(page, error));
                }
                block += 1;
            }
        }
    }

    #[cold]
    fn explain(&self, bytes: &[u8], error: PageError) -> BoxError {
        let (looks_torn, may_be_torn) = match Page::parse(bytes) {
            Ok(page) => (
                matches!(error, PageError::Checksum { .. }) && has_whole_first_sector(page),
                self.may_be_torn(page),
            ),
            // This can be a new page that was copied while the server wrote it for the first time.
            Err(_) => (bytes[..bytes.len() / 2].iter().all(|&it| it == 0), !self.trust.is_exact()),
        };
        match looks_torn {
            true if may_be_torn => PageError::MayBeTorn.into(),
            true if self.wal_end.is_some() => LooksTorn(error).into(),
            _ => error.into(),
        }
    }
}

/// The error of a page that is damaged if the replayed WAL is complete, and otherwise may be torn.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(crate) struct LooksTorn(pub PageError);

/// The first sector of a torn page is still consistent in itself, unlike random bytes after a valid
/// header.
pub(crate) fn has_whole_first_sector(page: Page<'_>) -> bool {
    page.has_valid_pointers_within(SECTOR_BYTES)
}

#[inline]
fn verify(bytes: &[u8], computed: Option<u16>) -> Result<(), PageError> {
    let page = Page::parse(bytes)?;
    match (computed.filter(|_| !page.is_new()), page.stored_checksum()) {
        (Some(_), None) => Err(PageError::NoChecksum),
        (Some(computed), Some(stored)) if stored != computed => {
            Err(PageError::Checksum { stored, computed })
        }
        _ => Ok(()),
    }
}
