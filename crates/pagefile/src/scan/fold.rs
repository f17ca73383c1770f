//! The shape of a statistic.

use std::convert::Infallible;
use std::ops::Range;
use std::{fmt, io};

use readstream::Cause;

use crate::{BlockNumber, Findings, Fork, Lsn, Page, PageError, ProblemKind};

/// A statistic over pages in physical order.
pub trait Fold: Send {
    /// What can be wrong with a page.
    type Error: fmt::Display;

    /// Takes in the next page.
    ///
    /// # Errors
    /// If the page makes no sense in this relation. The fold must then be as it was.
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), Self::Error>;

    /// Takes note of a block that could not be read or added.
    fn skip(&mut self, block: BlockNumber) {
        let _ = block;
    }

    /// Takes in the fold of the blocks that follow its own.
    fn merge(&mut self, next: Self);

    /// The kind of the problem that `error` is reported as.
    #[doc(hidden)]
    fn problem_kind(error: &Self::Error) -> ProblemKind {
        let _ = error;
        ProblemKind::InvalidPage
    }
}

/// Computes nothing, for a scan that only looks for damage.
impl Fold for () {
    type Error = Infallible;

    fn add(&mut self, _: BlockNumber, _: Page<'_>) -> Result<(), Infallible> {
        Ok(())
    }

    fn merge(&mut self, (): ()) {}
}

/// A fold, and the pages that are missing from it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Folded<F> {
    /// The fold of every sound page.
    pub fold: F,
    /// The fork's own findings, and then those of its blocks.
    pub findings: Findings,
    /// The blocks that were read, and failed their checks without an excuse.
    pub(super) unreadable: BlockNumber,
    /// The first page that is newer than the end of the WAL, with its LSN.
    pub(super) past_wal: Option<(BlockNumber, Lsn)>,
}

impl<F: Fold> Folded<F> {
    pub(super) fn new(fold: F) -> Self {
        Self { fold, findings: Findings::default(), unreadable: 0, past_wal: None }
    }

    /// Adds a block that has passed its fork's checks.
    #[inline]
    pub(super) fn add(&mut self, fork: &Fork, block: BlockNumber, bytes: &[u8]) {
        let (problem, is_torn) = match Page::parse(bytes) {
            Ok(page) => match self.fold.add(block, page) {
                Ok(()) => {
                    if fork.checks().wal_end.is_some_and(|end| page.lsn() > end) {
                        self.past_wal.get_or_insert((block, page.lsn()));
                    }
                    return;
                }
                // A right checksum shows that the page is of one piece.
                Err(error) if !fork.verifies_checksums() && fork.checks().may_be_torn(page) => {
                    let message = format!("{error}; {}", PageError::MayBeTorn);
                    (fork.problem(block, message).of_kind(ProblemKind::TornPage), true)
                }
                Err(error) => (fork.problem(block, &error).of_kind(F::problem_kind(&error)), false),
            },
            Err(error) => (fork.problem(block, error), false),
        };
        self.findings.push(problem, is_torn);
        self.fold.skip(block);
    }

    pub(super) fn add_failure(&mut self, fork: &Fork, block: BlockNumber, cause: &Cause) {
        let before = self.findings.problems.count();
        fork.record_cause(block, cause, &mut self.findings);
        let is_damage = self.findings.problems.count() > before;
        self.unreadable += u32::from(is_damage && matches!(cause, Cause::Rejected(_)));
        self.fold.skip(block);
    }

    /// Blocks of one segment that cannot be reached.
    pub(super) fn add_lost(&mut self, fork: &Fork, blocks: Range<BlockNumber>, why: &io::Error) {
        if !blocks.is_empty() {
            fork.record_file(blocks.start, why, &mut self.findings);
        }
        blocks.for_each(|block| self.fold.skip(block));
    }

    pub(super) fn merge(&mut self, next: Self) {
        self.unreadable += next.unreadable;
        self.past_wal = self.past_wal.or(next.past_wal);
        self.fold.merge(next.fold);
        self.findings.append(next.findings);
    }
}
