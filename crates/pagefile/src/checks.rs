//! The checks that a page must pass before a reader receives it.

use readstream::BoxError;

use crate::checksum::{BATCH, checksums};
use crate::{BlockNumber, Layout, Lsn, Page, PageError, Trust, Unverified};

/// The checks for the pages of a fork. Page headers are always checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct PageChecks {
    pub(crate) layout: Layout,
    pub(crate) checksums: bool,
    /// Whether nothing says if the cluster has checksums. They are then verified where a page has
    /// one, but a wrong one can be left over from before they were turned off.
    pub(crate) are_checksums_unknown: bool,
    pub(crate) trust: Trust,
    /// Whether the copy may have caught the server writing a page.
    is_changing: bool,
    /// No page of the copy was changed after this LSN.
    end: Option<Lsn>,
    /// Whether `end` is only where the WAL happens to end, so that later WAL may be missing.
    pub(crate) is_end_open: bool,
}

impl PageChecks {
    /// Returns the checks for files that did not change while they were copied. Checksums are not
    /// verified.
    pub fn new(layout: Layout) -> Self {
        Self { layout, ..Self::default() }
    }

    /// Sets whether to verify checksums.
    pub fn checksums(self, verify: bool) -> Self {
        Self { checksums: verify, are_checksums_unknown: false, ..self }
    }

    pub(crate) fn unknown_checksums(self) -> Self {
        Self { checksums: false, are_checksums_unknown: true, ..self }
    }

    /// Declares that the server was writing during the copy. A page with a wrong checksum then
    /// gives [`PageError::MayBeTorn`].
    pub fn changing(self) -> Self {
        Self { is_changing: true, ..self.not_verified(Unverified::NotReplayed) }
    }

    /// Declares that the pages may be from different moments. This does not mean that a page can be
    /// torn, except in a free space map.
    pub fn not_verified(self, reason: Unverified) -> Self {
        Self { trust: Trust::NotVerified(reason), ..self }
    }

    /// Declares that the LSNs of the pages are not positions in the WAL, as in an unlogged GiST
    /// index (`gistGetFakeLSN`), or that they are to be ignored.
    pub fn without_end(self) -> Self {
        Self { end: None, ..self }
    }

    /// Declares that a page with a later LSN than `end` does not belong to the copy.
    pub(crate) fn ends_at(self, end: Option<Lsn>, is_end_open: bool) -> Self {
        Self { end, is_end_open, ..self }
    }

    /// Whether a page may be a mix of an old and a new version.
    pub(crate) fn may_be_torn(&self) -> bool {
        self.is_changing || self.trust == Trust::NotVerified(Unverified::MapNotReplayed)
    }

    pub(crate) fn check(
        &self,
        mut block: BlockNumber,
        pages: &[u8],
        reject: &mut dyn FnMut(BlockNumber, BoxError),
    ) {
        let block_size = self.layout.block_size();
        let needs_checksums = self.checksums || self.are_checksums_unknown;
        for batch in pages.chunks(BATCH * block_size) {
            let computed = needs_checksums.then(|| checksums(batch, block_size, block));
            for (index, page) in batch.chunks_exact(block_size).enumerate() {
                if let Err(error) = self.verify(page, computed.map(|computed| computed[index])) {
                    reject(block, self.explain(page, error));
                }
                block += 1;
            }
        }
    }

    #[inline]
    fn verify(&self, bytes: &[u8], computed: Option<u16>) -> Result<(), PageError> {
        let page = Page::parse(bytes)?;
        match (computed.filter(|_| !page.is_new()), page.stored_checksum(), self.end) {
            (Some(_), None, _) if self.checksums => Err(PageError::NoChecksum),
            (Some(computed), Some(stored), _) if stored != computed => {
                Err(PageError::Checksum { stored, computed })
            }
            (.., Some(end)) if page.lsn() > end => Err(PageError::Newer { lsn: page.lsn(), end }),
            _ => Ok(()),
        }
    }

    /// A torn page has the header of one of its two versions. The older one is all zeros if the
    /// server was writing the page for the first time.
    #[cold]
    fn explain(&self, bytes: &[u8], error: PageError) -> BoxError {
        let has_a_real_header = match error {
            PageError::Checksum { .. } => true,
            PageError::NotZero => bytes[..bytes.len() / 2].iter().all(|&it| it == 0),
            _ => false,
        };
        match has_a_real_header {
            true if self.may_be_torn() => PageError::MayBeTorn.into(),
            true if self.is_end_open => TornIfWalIsShort(error).into(),
            _ => error.into(),
        }
    }
}

/// The error of a page that is damaged if the replayed WAL is complete, and otherwise may be torn.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(crate) struct TornIfWalIsShort(pub PageError);
