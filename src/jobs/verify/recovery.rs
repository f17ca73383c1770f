//! The result of the WAL check, and what to do when the WAL ends too early.

use std::sync::Arc;

use datadir::{DataDir, Recovery};
use pagefile::{Problem, ProblemKind};

use super::passes::Verifier;
use super::{CheckStatus, Verified};
use crate::survey::{Survey, Target};
use crate::{Status, Subject};

impl Verifier<'_> {
    fn wal_doubts(&self) -> impl Iterator<Item = &Problem> {
        let doubts = self.survey.targets.iter().flat_map(|it| it.findings.doubts.listed());
        doubts.filter(|doubt| doubt.kind == ProblemKind::Wal)
    }

    /// Whether any page is newer than the end of the WAL, in which case WAL replay has not made the
    /// copy consistent. This happens when `cp` copies `pg_wal` before the other files.
    pub fn is_wal_too_short(&self) -> bool {
        self.wal_doubts().any(|doubt| doubt.block.is_some())
    }

    /// Returns the result of the WAL check. If the WAL is damaged before its end, this also adds a
    /// row for the damaged file.
    pub fn check_wal(&mut self, dir: &DataDir) -> CheckStatus {
        let reason = match dir.recovery() {
            Recovery::Broken(_) => return CheckStatus::Failed,
            Recovery::Replayed { early_end: Some(problem), .. } => {
                let row = Target::damaged_file(problem.path.clone(), problem.clone().into());
                self.survey.targets.push(row);
                return CheckStatus::Failed;
            }
            Recovery::NotNeeded => Some("the copy needs no WAL replay"),
            Recovery::NotReplayed(reason) => Some(reason.as_str()),
            _ if self.is_wal_too_short() => Some("some pages are newer than the end of the WAL"),
            _ => self.wal_doubts().next().map(|_| "an extension's records were not replayed"),
        };
        CheckStatus::of(false, reason)
    }
}

/// Treats the targets as copies from a running server whose WAL was not replayed, so that
/// inconsistencies between them are not reported as damage.
pub(super) fn treat_as_not_replayed(survey: &mut Survey<Verified>) {
    for target in &mut survey.targets {
        for fork in target.fork.iter_mut().chain(&mut target.side_forks) {
            *fork = Arc::new(fork.of_running_server());
        }
        let Err(Status::Damaged(problems)) = &target.fork else { continue };
        let has = |kind| problems.has_kind(kind);
        let reason = match target.subject {
            _ if has(ProblemKind::Unreadable) || has(ProblemKind::Tablespace) => continue,
            Subject::Relation(_) if has(ProblemKind::Missing) => {
                "it has no file; it may have been dropped or rewritten after the end of the WAL"
                    .to_owned()
            }
            Subject::Database(_) => {
                format!("its catalogs may have changed after the end of the WAL: {problems}")
            }
            _ => continue,
        };
        target.fork = Err(Status::skipped(reason));
    }
}
