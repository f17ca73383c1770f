//! Decides the result of each check, and records what could not be checked and why.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use datadir::{Persistence, Recoverable};
use pagefile::parallel::lock;
use pagefile::{ProblemKind, Problems};

use crate::plan::{Survey, Target};
use crate::{Report, Status, Subject, Warning, WarningKind};

/// How much of one relation [`Job::verify`](crate::Job::verify) read. Damaged relations have these counts too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// The number of forks.
    pub forks: u32,
    /// The number of blocks in all forks.
    pub blocks: u64,
    /// The number of pages that are all zeros. Such a page is valid and has no checksum, so it may
    /// be either unused or lost.
    pub zero_pages: u64,
    /// The number of problems that may have a harmless cause, such as a page that was copied while
    /// the server wrote it. They are reported as warnings, and not as damage.
    pub doubts: u64,
}

/// The result of [`Job::verify`](crate::Job::verify).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verification {
    /// A row for each relation, with its problems.
    pub report: Report<Verified>,
    /// The result of each check.
    pub checks: Checks,
    /// The checks that could not be made on individual relations, with the reasons.
    pub omissions: Vec<Omission>,
    /// The number of blocks that were checked, including those of files that have no row.
    pub blocks: u64,
    /// The times to which the backup can be recovered, if its WAL archive was checked.
    pub recoverable: Option<Recoverable>,
    /// After [`Job::verify_all`](crate::Job::verify_all), the result for each backup, oldest first.
    /// Their reports have only the damaged rows.
    pub backups: Vec<Verification>,
}

/// The result of each check that [`Job::verify`](crate::Job::verify) makes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checks {
    /// Whether the files match the backup's manifest.
    pub manifest: CheckStatus,
    /// Whether every page matches its checksum.
    pub page_checksums: CheckStatus,
    /// Whether the WAL that makes the copy consistent is complete and undamaged.
    pub wal: CheckStatus,
    /// Whether the files of all relations exist, each page is of the right kind, and the links
    /// between pages and the visibility maps are consistent.
    pub structure: CheckStatus,
    /// Whether every tuple is valid. See [`VerifyOptions::deep`](crate::VerifyOptions::deep).
    pub deep: CheckStatus,
    /// Whether the copy has what a server reads before it accepts connections: its directories, the
    /// checkpoint record, the latest pages of `pg_xact` and `pg_multixact`, its state files and its
    /// configuration.
    pub startup: CheckStatus,
    /// Whether a default restore reaches the end of the WAL archive. See [`VerifyOptions::archive`].
    ///
    /// [`VerifyOptions::archive`]: crate::VerifyOptions::archive
    pub archive: CheckStatus,
}

impl Checks {
    /// Returns each result with the name of its field. Later releases may add more checks.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &CheckStatus)> {
        [
            ("manifest", &self.manifest),
            ("page_checksums", &self.page_checksums),
            ("wal", &self.wal),
            ("archive", &self.archive),
            ("startup", &self.startup),
            ("structure", &self.structure),
            ("deep", &self.deep),
        ]
        .into_iter()
    }

    /// Returns the results in the same order as [`Self::iter`].
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut CheckStatus> {
        let Self { manifest, page_checksums, wal, archive, startup, structure, deep } = self;
        [manifest, page_checksums, wal, archive, startup, structure, deep].into_iter()
    }

    pub(super) fn not_made(reason: &str) -> Self {
        let [manifest, page_checksums, wal, archive, startup, structure, deep] =
            std::array::from_fn(|_| CheckStatus::of(false, Some(reason)));
        Self { manifest, page_checksums, wal, archive, startup, structure, deep }
    }
}

/// The result of one check.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckStatus {
    /// The check found no damage. Relations that it could not cover are listed as [`Omission`]s.
    Passed,
    /// The check found damage.
    Failed,
    /// The check was not made, or it could not reach a conclusion.
    #[non_exhaustive]
    NotChecked {
        /// The reason, as text for people to read.
        reason: String,
    },
}

impl CheckStatus {
    /// Returns `passed`, `failed` or `not_checked`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::NotChecked { .. } => "not_checked",
        }
    }

    /// A check that found damage has failed, even if it is incomplete.
    pub(super) fn of(has_failed: bool, why_incomplete: Option<impl fmt::Display>) -> Self {
        match why_incomplete {
            _ if has_failed => Self::Failed,
            Some(reason) => Self::NotChecked { reason: reason.to_string() },
            None => Self::Passed,
        }
    }

    pub(super) fn replace_unless_failed(&mut self, later: Self) {
        if *self != Self::Failed {
            *self = later;
        }
    }
}

/// A check that was not made on one relation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Omission {
    /// The relation that was not checked.
    pub subject: Subject,
    /// The check that was not made.
    pub check: OmittedCheck,
    /// The reason, as text for people to read.
    pub reason: String,
}

/// The check that an [`Omission`] refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum OmittedCheck {
    /// The check of the links between the relation's pages.
    Structure,
    /// The check that an index's keys are in order.
    KeyOrder,
    /// The check that an index has an entry for every live row.
    IndexEntries,
    /// The check that each index entry has the same key as its row. The omission's subject is the
    /// index, or the table if only some of its rows could not be compared.
    KeyValues,
    /// The check of a table's tuples.
    Tuples,
    /// The comparison of the relation's files with the manifest.
    Manifest,
    /// The replay of the relation's WAL records.
    Wal,
}

impl OmittedCheck {
    /// Returns the name in snake case, such as `key_order`. These names never change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Structure => "structure",
            Self::KeyOrder => "key_order",
            Self::IndexEntries => "index_entries",
            Self::KeyValues => "key_values",
            Self::Tuples => "tuples",
            Self::Manifest => "manifest",
            Self::Wal => "wal",
        }
    }
}

const INCONSISTENT_COPY: &str = "pages were copied at different times and are inconsistent";
const DAMAGED_PAGES: &str = "some pages are damaged or missing";

/// The reasons why the checks are incomplete. Folds add to them from any thread.
#[derive(Default)]
pub(super) struct Coverage {
    omissions: Mutex<Vec<Omission>>,
    /// The checks that could not reach a conclusion.
    inconclusive: Mutex<BTreeSet<OmittedCheck>>,
    /// The warnings about keys that are out of order under another collation library.
    pub warnings: Mutex<Vec<Warning>>,
    pub has_unread_pages: bool,
}

impl Coverage {
    /// Records that a check does not cover this relation. The check as a whole can still pass.
    pub fn omit(&self, subject: &Subject, check: OmittedCheck, reason: impl fmt::Display) {
        let omission = Omission { subject: subject.clone(), check, reason: reason.to_string() };
        lock(&self.omissions).push(omission);
    }

    /// Records that the relation's pages are inconsistent, but are not exact. Only WAL replay could
    /// show whether it is damaged, so the check cannot pass unless the rest of the copy is exact.
    pub fn inconclusive(&self, subject: &Subject, check: OmittedCheck) {
        self.omit(subject, check, INCONSISTENT_COPY);
        // Recovery empties an unlogged relation (`ResetUnloggedRelations`), so it does not matter.
        if subject.entry().is_none_or(|it| it.persistence == Persistence::Permanent) {
            lock(&self.inconclusive).insert(check);
        }
    }

    /// Records that an index is out of order here, but may be in order on its server. `first` names a
    /// key, and `libraries` says how the libraries differ.
    pub fn blame_libraries(&self, index: &Subject, first: &str, libraries: &[String]) {
        let reason =
            "they are out of order under a collation library that may differ from the server's";
        self.omit(index, OmittedCheck::KeyOrder, reason);
        let message = format!(
            "{index} is either damaged or sorted by another collation library ({first}): {}; a server \
             on this machine would have to rebuild it",
            libraries.join(", and ")
        );
        lock(&self.warnings)
            .push(Warning::new(WarningKind::OtherCollationLibrary, message).not_verified());
    }

    /// Records that these problems of a relation turned out to be no evidence of damage.
    pub fn excuse(&self, subject: &Subject, problems: &Problems) {
        for (kind, check) in [
            (ProblemKind::Structure, OmittedCheck::Structure),
            (ProblemKind::Missing, OmittedCheck::Structure),
            (ProblemKind::FileLength, OmittedCheck::Structure),
            (ProblemKind::InvalidPage, OmittedCheck::Structure),
            (ProblemKind::PageChecksum, OmittedCheck::Structure),
            (ProblemKind::KeyOrder, OmittedCheck::KeyOrder),
            (ProblemKind::IndexEntries, OmittedCheck::IndexEntries),
            (ProblemKind::DuplicateKey, OmittedCheck::IndexEntries),
            (ProblemKind::Tuple, OmittedCheck::Tuples),
            (ProblemKind::Toast, OmittedCheck::Tuples),
            (ProblemKind::VisibilityMap, OmittedCheck::Structure),
        ] {
            if problems.has_kind(kind) {
                self.inconclusive(subject, check);
            }
        }
    }

    /// Returns the omissions in the order of the rows.
    pub fn into_omissions(self) -> Vec<Omission> {
        let mut all = self.omissions.into_inner().unwrap_or_else(PoisonError::into_inner);
        all.sort_by(|a, b| (a.subject.order(), a.check).cmp(&(b.subject.order(), b.check)));
        all.dedup_by(|a, b| {
            (a.subject.path(), a.check, &a.reason) == (b.subject.path(), b.check, &b.reason)
                && a.subject.path().is_some()
        });
        all
    }
}

/// Whether a relation or database was skipped because the server changed it during the copy.
fn changed_during_copy(target: &Target) -> bool {
    let is_expected = match &target.subject {
        Subject::Relation(entry) => {
            entry.persistence != Persistence::Permanent || target.subject.why_opaque().is_some()
        }
        Subject::Database(database) => database.as_ref().is_some_and(|it| it.is_half_dropped),
        Subject::File { .. } => target.is_hidden_if_sound,
    };
    matches!(target.fork, Err(Status::Skipped { .. })) && !is_expected
}

impl Checks {
    /// Decides the result of each check from the problems that the pages have shown. Unless they
    /// have failed, the other checks get the results of a single file.
    pub(super) fn of_pages(
        survey: &Survey,
        coverage: &Coverage,
        why_not_deep: Option<&str>,
    ) -> Self {
        use ProblemKind::*;
        let targets = &survey.targets;
        let found = |kinds: &[ProblemKind]| {
            let mut all = targets.iter().flat_map(Target::problems).filter(|it| !it.is_empty());
            all.any(|problems| kinds.iter().any(|&kind| problems.has_kind(kind)))
        };
        let first_fork = targets.iter().flat_map(Target::forks).next();
        let why_nothing = first_fork.is_none().then_some("no page was read");
        let has_checksums = first_fork.is_some_and(|fork| fork.verifies_checksums());
        let why_no_checksums = match first_fork.is_some_and(|fork| fork.are_checksums_unknown()) {
            true => "no control file says whether the cluster has them",
            false => "checksums are off",
        };

        let lacks_files = found(&[Missing, Unreadable, Tablespace, Archive]);
        let has_bad_pages = found(&[PageChecksum, InvalidPage, NewerPage]);
        let why_partial = match () {
            () if lacks_files || has_bad_pages => Some(DAMAGED_PAGES),
            () if coverage.has_unread_pages => Some("some pages could not be used"),
            () => why_nothing,
        };
        let inconclusive = lock(&coverage.inconclusive);
        let why_inconclusive = |is_inconclusive: bool| match is_inconclusive {
            _ if survey.trust().is_exact() => None,
            true => Some(INCONSISTENT_COPY),
            false => targets
                .iter()
                .any(changed_during_copy)
                .then_some("some files changed during the copy"),
        };
        let page_checksums = CheckStatus::of(
            found(&[PageChecksum])
                || has_checksums && coverage.has_unread_pages && found(&[InvalidPage]),
            why_nothing
                .or((!has_checksums).then_some(why_no_checksums))
                .or(why_partial.filter(|_| lacks_files || coverage.has_unread_pages)),
        );
        let structure = CheckStatus::of(
            lacks_files
                || found(&[FileLength, InvalidPage, NewerPage, Structure, Catalog, FileChecksum])
                || found(&[VisibilityMap])
                || why_not_deep.is_some() && found(&[Tuple]),
            why_partial
                .or_else(|| why_inconclusive(inconclusive.contains(&OmittedCheck::Structure))),
        );
        let deep = CheckStatus::of(
            why_not_deep.is_none()
                && found(&[KeyOrder, IndexEntries, DuplicateKey, Tuple, Toast, VisibilityMap]),
            why_not_deep
                .or(why_partial)
                .or(found(&[FileLength, Catalog]).then_some(DAMAGED_PAGES))
                .or_else(|| why_inconclusive(!inconclusive.is_empty())),
        );
        let of_file = |kinds, reason| CheckStatus::of(found(kinds), Some(reason));
        Self {
            manifest: of_file(&[Manifest, NewerBackup], "a single file has no manifest"),
            wal: of_file(&[Wal], "a single file has no WAL"),
            archive: of_file(&[], "a single file has no WAL"),
            startup: of_file(&[], "a single file is not a cluster"),
            page_checksums,
            structure,
            deep,
        }
    }
}
