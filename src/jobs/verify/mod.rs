//! The `verify` job, which looks for damage.
//!
//! The first pass reads every fork once (`fold.rs`). A deep check adds its own folds to that pass,
//! and reads each table before its indexes (`deep/`). For a cluster without damage, that is usually
//! all. If the first pass notices an inconsistency, the fork is read again to find the blocks that
//! cause it.

mod deep;
mod fold;
mod lost_pages;
mod manifest;
mod passes;
mod recovery;
mod targets;
mod verdict;

use std::sync::Arc;

use datadir::{Columns, DataDir};
use pagefile::Relation;

use self::passes::Verifier;
pub use self::verdict::{CheckStatus, Checks, Omission, OmittedCheck};
use crate::input::Source;
use crate::survey::{Survey, Target, Wanted};
use crate::{Error, Job, Report, WarningKind};

const NOT_REQUESTED: &str = "not requested";

/// How much of one relation [`Job::verify`] read. Damaged relations have these counts too.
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

/// The settings of [`Job::verify_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct VerifyOptions {
    deep: bool,
}

impl VerifyOptions {
    /// Selects the same checks as [`Job::verify`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether to check every tuple as well, as `pg_amcheck` does. The default is `false`.
    ///
    /// A deep check covers the order of index keys, each index against its table, tuple headers and
    /// HOT chains. It reads the table of every selected index, even if that table is not selected.
    pub fn deep(mut self, deep: bool) -> Self {
        self.deep = deep;
        self
    }
}

/// The result of [`Job::verify_with`].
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
}

impl Job<'_> {
    /// Checks the page headers and checksums of every fork and the structure of every index. If the
    /// input is a backup, this also checks its files against its manifest.
    ///
    /// Unless the selection has patterns to include, files that the catalogs do not mention are
    /// checked too, so a damaged catalog cannot hide other damage. Such a file has a row in the
    /// report only if it is damaged.
    ///
    /// # Errors
    /// The same as for [any job](Job), except that an unreadable list of databases is not an error.
    pub fn verify(&self) -> Result<Report<Verified>, Error> {
        Ok(self.verify_with(&VerifyOptions::new())?.report)
    }

    /// Like [`verify`](Self::verify), but takes options and also returns the result of each check.
    ///
    /// ```
    /// use pgscan::{CheckStatus, Input, Job, VerifyOptions};
    ///
    /// # let (copy, _) = testkit::cluster_fixtures::unpack(18);
    /// # let path = &copy.path;
    /// let input = Input::open(path)?;
    /// let found = Job::new(&input).verify_with(&VerifyOptions::new().deep(true))?;
    /// assert!(!found.report.found_damage());
    /// assert_eq!(found.checks.deep, CheckStatus::Passed);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// The same as for [`verify`](Self::verify).
    pub fn verify_with(&self, options: &VerifyOptions) -> Result<Verification, Error> {
        match &self.input.source {
            Source::File(file) => self.verify_file(file, options),
            Source::Cluster(dir) => {
                let verification = self.verify_cluster(dir, options);
                self.input.check_storage().and(verification)
            }
        }
    }

    fn verify_file(&self, file: &Relation, options: &VerifyOptions) -> Result<Verification, Error> {
        let mut survey = Survey::empty(self);
        survey.add_file(self, file, Wanted::All)?;
        survey.targets[0].side_forks.extend(file.side_forks().map(Arc::new));
        let mut verifier = Verifier::new(self, survey);
        verifier.read_all(None)?;
        let why_not_deep =
            if options.deep { "a single file has no catalogs" } else { NOT_REQUESTED };
        let no_manifest = CheckStatus::of(false, Some("a single file has no manifest"));
        let no_wal = CheckStatus::of(false, Some("a single file has no WAL"));
        let checks = verifier.checks(no_manifest, no_wal, Some(why_not_deep));
        Ok(verifier.conclude(checks))
    }

    fn verify_cluster(
        &self,
        dir: &DataDir,
        options: &VerifyOptions,
    ) -> Result<Verification, Error> {
        // From here on, every read also feeds the manifest's checksums, so that files need not be
        // read a second time for them.
        let file_check = dir.manifests().start_check();
        let job = self.clone().scan_options(file_check.scan_options(&self.scan));
        let read = |trusts_replay: bool| {
            let mut survey = Survey::empty(&job);
            let columns = if options.deep { Columns::All } else { Columns::None };
            let scope = job.add_cluster(dir, columns, &mut survey)?;
            if !trusts_replay {
                recovery::treat_as_not_replayed(&mut survey);
            }
            let mut verifier = Verifier::new(&job, survey);
            verifier.read_all(options.deep.then_some(dir))?;
            Ok::<_, Error>((verifier, scope))
        };
        let (mut verifier, mut scope) = read(true)?;
        // If the WAL ends too early, pages can disagree although nothing is damaged. Check again,
        // with the rules for a copy of a running server.
        if verifier.is_wal_too_short() && verifier.has_found_damage() {
            drop(verifier);
            (verifier, scope) = read(false)?;
        }
        // Decide the other checks first, so that the manifest's problems do not make them fail.
        let (wal, why_not_deep) =
            (verifier.check_wal(dir), (!options.deep).then_some(NOT_REQUESTED));
        let mut checks = verifier.checks(CheckStatus::Passed, wal, why_not_deep);
        let manifest = verifier.finish_manifest(dir, file_check, &scope)?;
        if checks.manifest == CheckStatus::Passed {
            checks.manifest = manifest;
        }
        Ok(verifier.conclude(checks))
    }
}

impl Verifier<'_> {
    /// Makes all passes over the pages. `deep` is the cluster, if a deep check was requested.
    fn read_all(&mut self, deep: Option<&DataDir>) -> Result<(), Error> {
        let first = self.survey.targets.iter().flat_map(Target::forks).next();
        if first.is_some_and(|fork| !fork.verifies_checksums()) {
            let warning = "checksums are off, so some corruption cannot be detected";
            self.survey.report.warn(WarningKind::ChecksumsOff, warning);
        }
        match deep {
            Some(dir) => self.read_with_deep_check(dir)?,
            None => self.read_without_deep_check(&Vec::from_iter(0..self.survey.targets.len()))?,
        }
        self.search_suspects()?;
        self.find_lost_pages()
    }
}
