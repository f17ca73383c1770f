//! `verify`.
//!
//! One pass reads every fork (`fold.rs`). A deep check reads each table before its indexes, and adds
//! its own folds to that pass (`deep/`). A sound cluster needs nothing more. A fork is read again only
//! to name the blocks of a fault that the first pass has noticed.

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

/// What [`Job::verify`] read of one relation, damaged or not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// Its forks.
    pub forks: u32,
    /// The blocks in all of them.
    pub blocks: u64,
    /// How many of those are all zeros. No checksum tells whether they should be.
    pub zero_pages: u64,
    /// The faults that can have a harmless cause, such as pages that may be torn. They are warnings.
    pub doubts: u64,
}

/// The settings of [`Job::verify_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct VerifyOptions {
    deep: bool,
}

impl VerifyOptions {
    /// The checks of [`Job::verify`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to look at every tuple as well: the order of keys, each index against its table, and
    /// the headers and HOT chains of rows. The table of a selected index is then read too.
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
    /// Which checks were made, and how they ended.
    pub checks: Checks,
    /// The relations that were read, but that some check could not cover.
    pub omissions: Vec<Omission>,
    /// The blocks that were checked, including those of files that have no row.
    pub blocks: u64,
}

impl Job<'_> {
    /// Checks the headers and checksums of every fork, the structure of every index, and the files of a
    /// backup against its manifest.
    ///
    /// Unless patterns are included, it checks the files that no catalog names as well, so a damaged
    /// catalog hides nothing. Of those, only the damaged ones have a row.
    ///
    /// # Errors
    /// As for [any job](Job), but it does without a list of databases.
    pub fn verify(&self) -> Result<Report<Verified>, Error> {
        Ok(self.verify_with(&VerifyOptions::new())?.report)
    }

    /// Like [`verify`](Self::verify), with options, and with a list of what was and was not checked.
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
    /// As for [`verify`](Self::verify).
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
        let absent = CheckStatus::of(false, Some("a single file has none"));
        let checks = verifier.checks(absent.clone(), absent, Some(why_not_deep));
        Ok(verifier.conclude(checks))
    }

    fn verify_cluster(
        &self,
        dir: &DataDir,
        options: &VerifyOptions,
    ) -> Result<Verification, Error> {
        // From here on, all that is read counts towards the checksums of the manifest.
        let file_check = dir.manifests().start_check();
        let job = self.clone().scan_options(file_check.scan_options(&self.scan));
        let read = |trusts_replay: bool| {
            let mut survey = Survey::empty(&job);
            let columns = if options.deep { Columns::All } else { Columns::None };
            let scope = job.add_cluster(dir, columns, &mut survey)?;
            if !trusts_replay {
                recovery::distrust_replay(&mut survey);
            }
            let mut verifier = Verifier::new(&job, survey);
            verifier.read_all(options.deep.then_some(dir))?;
            Ok::<_, Error>((verifier, scope))
        };
        let (mut verifier, mut scope) = read(true)?;
        if verifier.is_wal_too_short() && verifier.has_found_damage() {
            drop(verifier);
            (verifier, scope) = read(false)?;
        }
        // The other checks are judged before the manifest adds its problems.
        let (wal, why_not_deep) =
            (verifier.judge_wal(dir), (!options.deep).then_some(NOT_REQUESTED));
        let mut checks = verifier.checks(CheckStatus::Passed, wal, why_not_deep);
        let manifest = verifier.finish_manifest(dir, file_check, &scope)?;
        if checks.manifest == CheckStatus::Passed {
            checks.manifest = manifest;
        }
        Ok(verifier.conclude(checks))
    }
}

impl Verifier<'_> {
    /// Makes all passes over the pages. The check is a deep one if it is given the cluster.
    fn read_all(&mut self, deep: Option<&DataDir>) -> Result<(), Error> {
        let first = self.survey.targets.iter().flat_map(Target::forks).next();
        if first.is_some_and(|fork| !fork.verifies_checksums()) {
            let warning = "checksums are off, so some corruption cannot be detected";
            self.survey.report.warn(WarningKind::ChecksumsOff, warning);
        }
        match deep {
            Some(dir) => self.read_deeply(dir)?,
            None => self.read_plainly(&Vec::from_iter(0..self.survey.targets.len()))?,
        }
        self.search_suspects()?;
        self.find_lost_pages()
    }
}
