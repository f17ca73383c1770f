//! The trait that every statistic implements, and the result of running one.

use std::convert::Infallible;
use std::ops::Range;
use std::{fmt, io};

use readstream::Cause;

use crate::{BlockNumber, Findings, Fork, Lsn, Page, PageError, ProblemKind};

/// A statistic that is computed from a relation's pages, in block order.
pub trait Fold: Send {
    /// The error for a page that this statistic cannot use.
    type Error: fmt::Display;

    /// Adds the next page.
    ///
    /// # Errors
    /// Fails if the page is not valid in this relation. The fold must then be left unchanged.
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), Self::Error>;

    /// Records that a block could not be read or added.
    fn skip(&mut self, block: BlockNumber) {
        let _ = block;
    }

    /// Appends `next`, which is the fold of the blocks that directly follow those of this one.
    fn merge(&mut self, next: Self);

    /// Returns the kind of problem under which `error` is reported.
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

/// A finished fold, with the problems of the pages that were left out of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Folded<F> {
    /// The fold of every sound page.
    pub fold: F,
    /// The findings about the fork as a whole, followed by those about its blocks.
    pub findings: Findings,
    /// The number of blocks that were read and found damaged.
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
                // If the checksum was verified, the page cannot be torn.
                Err(error) if !fork.verifies_checksums() && fork.checks().may_be_torn(page) => {
                    let message = format!("{error}; {}", PageError::MayBeTorn);
                    (fork.problem(block, message).with_kind(ProblemKind::TornPage), true)
                }
                Err(error) => {
                    (fork.problem(block, &error).with_kind(F::problem_kind(&error)), false)
                }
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

    /// Records that these blocks of one segment could not be read.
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
