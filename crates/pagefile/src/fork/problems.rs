//! Turns errors in reading a fork into problems and doubts.

use std::{fmt, io};

use readstream::{Cause, Storage};

use super::segment_path;
use crate::span::UnconfirmedZeros;
use crate::{BlockNumber, Findings, Fork, Lsn, PageError, Problem, ProblemKind};

impl Fork {
    /// Creates a problem for one block of the fork, or for the whole fork if `block` is `None`. Its
    /// kind is [`ProblemKind::InvalidPage`].
    pub fn problem(
        &self,
        block: impl Into<Option<BlockNumber>>,
        message: impl fmt::Display,
    ) -> Problem {
        let (block, message) = (block.into(), message.to_string());
        let path = self.path(block.unwrap_or(0).into());
        Problem { path, fork: self.kind, block, message, kind: ProblemKind::InvalidPage }
    }

    /// Returns the same fork, marked as one that a server may have changed while it was copied.
    #[doc(hidden)]
    pub fn of_running_server(&self) -> Self {
        Self { checks: self.checks.changing(Lsn(0), Some(Lsn(u64::MAX))), ..self.clone() }
    }

    pub(super) fn segment_problem(
        &self,
        segment: u32,
        kind: ProblemKind,
        message: impl fmt::Display,
    ) -> Problem {
        Problem { path: segment_path(&self.path, segment), kind, ..self.problem(None, message) }
    }

    /// Records why a stream could not read a block. A page that may be torn is a doubt. A segment
    /// that cannot be opened is recorded only once.
    pub(crate) fn record_cause(&self, block: BlockNumber, cause: &Cause, findings: &mut Findings) {
        match cause {
            Cause::Io(cause) if is_about_the_file(cause) => {
                self.record_file(block, cause, findings)
            }
            Cause::Rejected(cause) => {
                let kind = match cause.downcast_ref() {
                    Some(PageError::MayBeTorn) => ProblemKind::TornPage,
                    Some(PageError::Checksum { .. } | PageError::NoChecksum) => {
                        ProblemKind::PageChecksum
                    }
                    _ => match cause.downcast_ref() {
                        Some(UnconfirmedZeros(error)) => ProblemKind::of_io(error),
                        None => ProblemKind::InvalidPage,
                    },
                };
                let problem = self.problem(block, cause).with_kind(kind);
                findings.push(problem, kind == ProblemKind::TornPage);
            }
            // A running server may have truncated the file since it was opened.
            Cause::Truncated => {
                let problem = self.problem(block, cause).with_kind(ProblemKind::FileLength);
                findings.push(problem, self.may_have_changed());
            }
            Cause::PastEnd { .. } => {
                findings
                    .problems
                    .push(self.problem(block, cause).with_kind(ProblemKind::FileLength));
            }
            Cause::Io(error) => {
                findings
                    .problems
                    .push(self.problem(block, error).with_kind(ProblemKind::of_io(error)));
            }
            _ => findings
                .problems
                .push(self.problem(block, cause).with_kind(ProblemKind::Unreadable)),
        }
    }

    /// Records an error of the segment that holds `block`, unless the same error was just recorded.
    pub(crate) fn record_file(&self, block: BlockNumber, why: &io::Error, findings: &mut Findings) {
        let segment = block / self.layout().segment_blocks();
        let problem = self.segment_problem(segment, ProblemKind::of_io(why), why);
        // A running server may have dropped the relation since it was opened.
        let is_gone = why.kind() == io::ErrorKind::NotFound && self.may_have_changed();
        let list = if is_gone { &mut findings.doubts } else { &mut findings.problems };
        if list.listed().last() != Some(&problem) {
            list.push(problem);
        }
    }
}

fn is_about_the_file(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound)
}
