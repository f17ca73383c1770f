//! What a page must pass before anyone sees it.

use readstream::BoxError;

use crate::checksum::{BATCH, checksums};
use crate::{BlockNumber, Layout, Lsn, Page, PageError};

/// More WAL than a server writes while it is copied. An LSN further ahead is noise.
const MOST_WAL_BYTES: u64 = 1 << 42;
/// Disks write a sector whole.
const SECTOR_BYTES: usize = 512;

/// What to expect of a fork's pages. Headers are always checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct PageChecks {
    pub(crate) layout: Layout,
    pub(crate) checksums: bool,
    /// The first and last LSN of pages that may have been written during the copy.
    changing: Option<(Lsn, Lsn)>,
    /// Where the WAL ended, if it may have ended too early.
    pub(crate) wal_end: Option<Lsn>,
}

impl PageChecks {
    /// For files that were at rest, and have no checksums.
    pub fn new(layout: Layout) -> Self {
        Self { layout, checksums: false, changing: None, wal_end: None }
    }

    /// Whether to verify checksums.
    pub fn checksums(self, verify: bool) -> Self {
        Self { checksums: verify, ..self }
    }

    /// The server was still writing, from `start` until `end`, if that is known. A fault in a page that is so recent is
    /// [`PageError::MayBeTorn`].
    pub fn changing(self, start: Lsn, end: Option<Lsn>) -> Self {
        let end = end.unwrap_or(Lsn(start.0.saturating_add(MOST_WAL_BYTES)));
        Self { changing: Some((start, end)), ..self }
    }

    /// These pages can change without a new LSN, as those of unlogged relations and of maps do.
    pub fn unlogged(self) -> Self {
        Self { changing: self.changing.map(|(_, last)| (Lsn(0), last)), wal_end: None, ..self }
    }

    /// The WAL was replayed to its end at `lsn`. A page that is newer shows that WAL was lost, and gets
    /// a doubt.
    pub(crate) fn wal_ends_at(self, lsn: Lsn) -> Self {
        Self { wal_end: Some(lsn), ..self }
    }

    /// Each page is whole, but they may be of different ages, because replay could not apply some of
    /// their records.
    #[doc(hidden)]
    pub fn partly_replayed(self) -> Self {
        self.changing(Lsn(u64::MAX), None)
    }

    pub(crate) fn may_have_changed(&self) -> bool {
        self.changing.is_some()
    }

    /// Whether the page may be part old and part new. Its first sector is then still of one piece,
    /// which random bytes behind a header are not.
    pub(crate) fn may_be_torn(&self, page: Page<'_>) -> bool {
        self.changing.is_some_and(|(first, last)| (first..=last).contains(&page.lsn()))
            && page.could_begin_with(SECTOR_BYTES)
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
                    reject(block, self.excuse(page, error).into());
                }
                block += 1;
            }
        }
    }

    #[cold]
    fn excuse(&self, bytes: &[u8], error: PageError) -> PageError {
        let is_torn = match Page::parse(bytes) {
            Ok(page) => matches!(error, PageError::Checksum { .. }) && self.may_be_torn(page),
            // A new page, caught as it was written for the first time.
            Err(_) => {
                self.may_have_changed() && bytes[..bytes.len() / 2].iter().all(|&byte| byte == 0)
            }
        };
        if is_torn { PageError::MayBeTorn } else { error }
    }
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
