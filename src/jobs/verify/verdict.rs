//! What was checked, what was not, and why.

use std::collections::HashSet;
use std::fmt;

use datadir::Persistence;
use pagefile::{Problem, ProblemKind};

use super::passes::Verifier;
use super::{Verification, Verified};
use crate::survey::Target;
use crate::{Status, Subject};

/// How each of the checks of `verify` ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checks {
    /// The files, against the backup's manifest.
    pub manifest: CheckStatus,
    /// The checksum of every page.
    pub page_checksums: CheckStatus,
    /// The WAL that makes the copy consistent.
    pub wal: CheckStatus,
    /// The files that the catalogs name, the kind of each page, and the links between pages.
    pub structure: CheckStatus,
    /// Every tuple. See [`VerifyOptions::deep`](super::VerifyOptions::deep).
    pub deep: CheckStatus,
}

impl Checks {
    /// Each check with the name of its field. Later releases may add more.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &CheckStatus)> {
        [
            ("manifest", &self.manifest),
            ("page_checksums", &self.page_checksums),
            ("wal", &self.wal),
            ("structure", &self.structure),
            ("deep", &self.deep),
        ]
        .into_iter()
    }
}

/// How a check ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckStatus {
    /// It found nothing wrong. Any relations that it cannot cover are [`Omission`]s.
    Passed,
    /// It found damage.
    Failed,
    /// It was not made, or it could not reach a conclusion.
    #[non_exhaustive]
    NotChecked {
        /// Why not.
        reason: String,
    },
}

impl CheckStatus {
    /// `passed`, `failed` or `not_checked`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::NotChecked { .. } => "not_checked",
        }
    }

    /// Damage counts even if the check is incomplete.
    pub(super) fn of(has_failed: bool, why_incomplete: Option<impl fmt::Display>) -> Self {
        match why_incomplete {
            _ if has_failed => Self::Failed,
            Some(reason) => Self::NotChecked { reason: reason.to_string() },
            None => Self::Passed,
        }
    }
}

/// A check that was not made on one relation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Omission {
    /// The relation.
    pub subject: Subject,
    /// The check.
    pub check: OmittedCheck,
    /// Why it was not made.
    pub reason: String,
}

/// The check that an [`Omission`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum OmittedCheck {
    /// The links between its pages.
    Structure,
    /// The order of an index's keys.
    KeyOrder,
    /// That an index has an entry for every live row.
    IndexEntries,
    /// That the key of each entry is that of its row. The subject is the index or, if only some rows
    /// are left out, the table.
    KeyValues,
    /// The tuples of a table.
    Tuples,
}

impl OmittedCheck {
    /// Its name in snake case, such as `key_order`. A name never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Structure => "structure",
            Self::KeyOrder => "key_order",
            Self::IndexEntries => "index_entries",
            Self::KeyValues => "key_values",
            Self::Tuples => "tuples",
        }
    }
}

const UNSETTLED: &str = "pages that were copied at different times disagree";
const UNREAD: &str = "some pages are damaged or missing";

/// What keeps the checks from being complete.
#[derive(Default)]
pub(super) struct Gaps {
    omissions: Vec<Omission>,
    pub has_unread_pages: bool,
    is_structure_unsettled: bool,
    is_deep_unsettled: bool,
}

impl Gaps {
    /// Records a limit of the check. The check can still pass.
    pub fn omit(&mut self, subject: &Subject, check: OmittedCheck, reason: impl fmt::Display) {
        self.omissions.push(Omission {
            subject: subject.clone(),
            check,
            reason: reason.to_string(),
        });
    }

    /// Records that only the WAL could tell whether the relation is sound.
    pub fn unsettled(&mut self, subject: &Subject, check: OmittedCheck) {
        self.omit(subject, check, UNSETTLED);
        // Recovery empties an unlogged relation, so nothing depends on its pages.
        if subject.entry().is_none_or(|entry| entry.persistence == Persistence::Permanent) {
            match check {
                OmittedCheck::Structure => self.is_structure_unsettled = true,
                _ => self.is_deep_unsettled = true,
            }
        }
    }
}

/// Whether a running server has made a relation or a database unreadable for now.
fn is_in_flux(target: &Target) -> bool {
    let is_expected = match &target.subject {
        Subject::Relation(entry) => {
            entry.persistence != Persistence::Permanent || target.subject.why_opaque().is_some()
        }
        Subject::Database(database) => database.as_ref().is_some_and(|it| it.is_half_dropped),
        Subject::File { .. } => target.is_hidden_if_sound,
    };
    matches!(target.fork, Err(Status::Skipped { .. })) && !is_expected
}

impl Verifier<'_> {
    pub fn conclude(self, checks: Checks) -> Verification {
        let blocks_of =
            |target: &Target| target.forks().map(|it| u64::from(it.block_count())).sum();
        let blocks = self.survey.targets.iter().map(blocks_of).sum();
        let report = self.survey.finish_with(|position, target| {
            target.fork.is_ok().then(|| Verified {
                forks: target.forks().count() as u32,
                blocks: blocks_of(target),
                zero_pages: self.zero_counts.get(&position).copied().unwrap_or(0),
                doubts: target.findings.doubts.count(),
            })
        });
        let mut omissions = self.gaps.omissions;
        omissions.sort_by(|a, b| (a.subject.order(), a.check).cmp(&(b.subject.order(), b.check)));
        Verification { report, checks, omissions, blocks }
    }

    fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.survey.targets.iter().flat_map(|Target { fork, findings, .. }| {
            let of_file = match fork {
                Err(Status::Damaged(problems)) => problems.listed(),
                _ => &[],
            };
            of_file.iter().chain(findings.problems.listed())
        })
    }

    pub fn has_found_damage(&self) -> bool {
        self.problems().next().is_some()
    }

    /// `manifest` stands unless opening the copy has already shown a fault of the manifest.
    pub fn checks(
        &self,
        manifest: CheckStatus,
        wal: CheckStatus,
        why_not_deep: Option<&str>,
    ) -> Checks {
        use ProblemKind::*;
        let (targets, gaps) = (&self.survey.targets, &self.gaps);
        let kinds: HashSet<_> = self.problems().map(|problem| problem.kind).collect();
        let found = |wanted: &[ProblemKind]| wanted.iter().any(|kind| kinds.contains(kind));
        let first_fork = targets.iter().flat_map(Target::forks).next();
        let why_nothing = first_fork.is_none().then_some("no page was read");
        let has_checksums = first_fork.is_some_and(|fork| fork.verifies_checksums());

        let lacks_files = found(&[Missing, Unreadable, Tablespace, Archive]);
        let has_bad_pages = found(&[PageChecksum, InvalidPage, TornPage]);
        let why_partial = match () {
            () if lacks_files || has_bad_pages => Some(UNREAD),
            () if gaps.has_unread_pages => {
                Some("some pages may have been torn by a running server")
            }
            () => why_nothing,
        };
        let why_in_flux = |is_unsettled: bool| match is_unsettled {
            true => Some(UNSETTLED),
            false => targets.iter().any(is_in_flux).then_some("some files changed during the copy"),
        };
        let page_checksums = CheckStatus::of(
            found(&[PageChecksum]) || has_checksums && gaps.has_unread_pages && has_bad_pages,
            why_nothing
                .or((!has_checksums).then_some("checksums are off"))
                .or(why_partial.filter(|_| lacks_files || gaps.has_unread_pages)),
        );
        let structure = CheckStatus::of(
            lacks_files
                || found(&[FileLength, InvalidPage, Structure, Catalog])
                || why_not_deep.is_some() && found(&[Tuple]),
            why_partial.or_else(|| why_in_flux(gaps.is_structure_unsettled)),
        );
        let deep = CheckStatus::of(
            why_not_deep.is_none() && found(&[KeyOrder, IndexEntries, Tuple]),
            why_not_deep
                .or(why_partial)
                .or(found(&[FileLength, Catalog]).then_some(UNREAD))
                .or_else(|| why_in_flux(gaps.is_deep_unsettled || gaps.is_structure_unsettled)),
        );
        Checks {
            manifest: if found(&[Manifest]) { CheckStatus::Failed } else { manifest },
            page_checksums,
            wal,
            structure,
            deep,
        }
    }
}
