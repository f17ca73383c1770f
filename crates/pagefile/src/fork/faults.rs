//! From what went wrong in reading a fork to problems and doubts.

use std::{fmt, io};

use readstream::{Cause, Storage};

use super::segment_path;
use crate::{BlockNumber, Findings, Fork, Lsn, PageError, Problem, ProblemKind};

impl Fork {
    /// Describes a fault in one of its blocks or, with `None`, in the whole. Its kind is
    /// [`ProblemKind::InvalidPage`].
    pub fn problem(
        &self,
        block: impl Into<Option<BlockNumber>>,
        message: impl fmt::Display,
    ) -> Problem {
        let (block, message) = (block.into(), message.to_string());
        let path = self.path(block.unwrap_or(0).into());
        Problem { path, fork: self.kind, block, message, kind: ProblemKind::InvalidPage }
    }

    /// The same fork, as one that a server may have been writing to while it was copied.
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

    /// Files a block that a stream could not deliver: as a doubt if it may be torn, and only once
    /// for a segment that cannot be opened.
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
                    _ => ProblemKind::InvalidPage,
                };
                let problem = self.problem(block, cause).of_kind(kind);
                findings.push(problem, kind == ProblemKind::TornPage);
            }
            // A running server has truncated it since it was measured.
            Cause::Truncated => {
                let problem = self.problem(block, cause).of_kind(ProblemKind::FileLength);
                findings.push(problem, self.may_have_changed());
            }
            Cause::PastEnd { .. } => {
                findings.problems.push(self.problem(block, cause).of_kind(ProblemKind::FileLength));
            }
            Cause::Io(error) => {
                findings
                    .problems
                    .push(self.problem(block, error).of_kind(ProblemKind::of_io(error)));
            }
            _ => {
                findings.problems.push(self.problem(block, cause).of_kind(ProblemKind::Unreadable))
            }
        }
    }

    /// Files a fault of the segment that holds `block`, unless that was the last to be filed.
    pub(crate) fn record_file(&self, block: BlockNumber, why: &io::Error, findings: &mut Findings) {
        let segment = block / self.layout().segment_blocks();
        let problem = self.segment_problem(segment, ProblemKind::of_io(why), why);
        // A running server has dropped it since it was measured.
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
