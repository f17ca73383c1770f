//! The trait that every statistic implements, and the result of running one.

use std::convert::Infallible;
use std::ops::Range;
use std::{fmt, io};

use readstream::Cause;

use crate::span::io_error_of;
use crate::{BlockNumber, Findings, Fork, Page, PageError, ProblemKind, Trust, Unverified};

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
    fn problem_kind(error: &Self::Error) -> ProblemKind {
        let _ = error;
        ProblemKind::InvalidPage
    }

    /// Returns whether a server can cause `error` by writing other files during the copy. It is
    /// then damage only if the copy is [exact](crate::Trust).
    fn needs_exact_copy(error: &Self::Error) -> bool {
        let _ = error;
        false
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
}

impl<F: Fold> Folded<F> {
    pub(super) fn new(fold: F) -> Self {
        Self { fold, findings: Findings::default(), unreadable: 0 }
    }

    /// Adds a block that has passed its fork's checks.
    #[inline]
    pub(super) fn add(&mut self, fork: &Fork, block: BlockNumber, bytes: &[u8]) {
        match Page::parse(bytes) {
            Ok(page) => match self.fold.add(block, page) {
                Ok(()) => return,
                Err(error) => self.add_refusal(fork, block, &error),
            },
            Err(error) => self.findings.problems.push(fork.problem(block, error)),
        }
        self.fold.skip(block);
    }

    #[cold]
    fn add_refusal(&mut self, fork: &Fork, block: BlockNumber, error: &F::Error) {
        // If the checksum was verified, the page cannot be torn.
        let is_whole = fork.verifies_checksums();
        let problem = fork.problem(block, error).with_kind(F::problem_kind(error));
        if !is_whole && fork.checks().may_be_torn() {
            let message = format!("{error}; {}", PageError::MayBeTorn);
            self.findings
                .doubts
                .push(fork.problem(block, message).with_kind(ProblemKind::TornPage));
        } else if F::needs_exact_copy(error) || (!is_whole && fork.checks().is_end_open) {
            self.findings.push(problem, fork.trust());
        } else {
            self.findings.problems.push(problem);
        }
    }

    pub(super) fn add_failure(&mut self, fork: &Fork, block: BlockNumber, cause: &Cause) {
        self.fold.skip(block);
        let error = match cause {
            Cause::Rejected(why) => why.downcast_ref::<PageError>(),
            _ => None,
        };
        // A server zeroes a torn page of a free space map (`fsm_readbuf`), so nothing is lost.
        if error == Some(&PageError::MayBeTorn)
            && fork.trust() == Trust::NotVerified(Unverified::MapNotReplayed)
        {
            return;
        }
        let before = self.findings.problems.count();
        fork.record_cause(block, cause, &mut self.findings);
        let is_invalid = matches!(cause, Cause::Rejected(_))
            && io_error_of(cause).is_none()
            && !matches!(error, Some(PageError::Newer { .. }));
        self.unreadable += u32::from(is_invalid && self.findings.problems.count() > before);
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
        self.fold.merge(next.fold);
        self.findings.append(next.findings);
    }
}
