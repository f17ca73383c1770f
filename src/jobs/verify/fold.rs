//! Checking pages beyond their headers and checksums.

use btree_stats::IndexFold;
use datadir::Kind;
use heapscan::HeapPage;
use pagefile::readstream::BoxError;
use pagefile::{BlockNumber, Findings, Fold, Fork, ForkKind, MajorVersion, Page};

use crate::Subject;
use crate::jobs::index::IndexTask;

pub(super) struct VerifyFold {
    structure: Structure,
    zero_pages: u64,
}

/// What can be checked beyond a page's header and checksum.
enum Structure {
    Unknown,
    Heap,
    Index(IndexFold),
}

impl VerifyFold {
    pub fn new(subject: &Subject, fork: &Fork, version: MajorVersion) -> Self {
        let structure = match subject.kind() {
            _ if fork.kind() != ForkKind::Main => Structure::Unknown,
            Some(Kind::Index) => {
                IndexTask(version).try_fold(subject).map_or(Structure::Unknown, Structure::Index)
            }
            // Looking at each tuple costs more than a checksum, and shows less.
            Some(_) if subject.may_be_heap() && !fork.verifies_checksums() => Structure::Heap,
            _ => Structure::Unknown,
        };
        Self { structure, zero_pages: 0 }
    }

    /// Adds what an index's pages say against each other, and returns the number of all-zero pages.
    pub fn finish(&self, fork: &Fork, findings: &mut Findings) -> u64 {
        if let Structure::Index(index) = &self.structure {
            index.finish(fork, findings);
        }
        self.zero_pages
    }
}

impl Fold for VerifyFold {
    type Error = BoxError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), BoxError> {
        match &mut self.structure {
            Structure::Unknown => {}
            Structure::Heap => HeapPage::parse(page)?.tuples().try_for_each(|it| it.map(drop))?,
            Structure::Index(fold) => fold.add(block, page)?,
        }
        self.zero_pages += u64::from(page.is_new());
        Ok(())
    }

    fn skip(&mut self, block: BlockNumber) {
        if let Structure::Index(fold) = &mut self.structure {
            fold.skip(block);
        }
    }

    fn merge(&mut self, next: Self) {
        self.zero_pages += next.zero_pages;
        if let (Structure::Index(fold), Structure::Index(next)) =
            (&mut self.structure, next.structure)
        {
            fold.merge(next);
        }
    }
}
