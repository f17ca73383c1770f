//! Lists the folds that `verify` needs, and follows up on what they find.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use datadir::{Columns, DataDir, Recoverable, SharedChecks, WalFailure};
use heapscan::{Transactions, Visibility};
use pagefile::parallel::lock;
use pagefile::release::Release;
use pagefile::{FileSpan, Findings, Fork, ForkKind, Problem, Problems, Trust, Unverified};

use super::deep::{DeepCheck, DeepFold, DeepOutcome, DeepStep};
use super::fold::{ForkSummary, VerifyFold, why_no_structure};
use super::index::{StructureOutcome, StructureSearch};
use super::manifest::{Scope, finish_manifest};
use super::shared::Shared;
use super::startup::{self, Obstacles};
use super::verdict::{CheckStatus, Checks, Coverage, OmittedCheck, Verification, Verified};
use super::visibility_map::{self, MapCheck};
use crate::plan::{Either, Plan, Results, Step, Survey, Target, lost_pages, manifest};
use crate::selection::{SearchedDatabase, Selected};
use crate::{Error, Job, WarningKind};

/// The settings of [`Job::verify`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct VerifyOptions {
    deep: bool,
    skips_archive: bool,
}

impl VerifyOptions {
    /// Returns the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether to check every tuple as well, as `pg_amcheck` does. The default is `false`.
    ///
    /// A deep check covers the order of index keys, unique keys, each index against its table, tuple
    /// headers, HOT chains, TOAST pointers, and the visibility map against the rows. It reads the table of every selected index, even if that table is not selected.
    pub fn deep(mut self, deep: bool) -> Self {
        self.deep = deep;
        self
    }

    /// Sets whether to check the WAL after the end of a backup, and to find out up to which time the
    /// backup can be recovered. The default is `true`.
    ///
    /// The check needs a repository, or [`OpenOptions::wal_dir`](crate::OpenOptions::wal_dir).
    pub fn archive(mut self, archive: bool) -> Self {
        self.skips_archive = !archive;
        self
    }
}

impl Job<'_> {
    /// Checks the page headers and checksums of every fork and the structure of every index, and
    /// what a server reads when it starts. If the input is a backup, this also checks its files
    /// against its manifest, and its WAL archive.
    ///
    /// The copy has passed only if the report has no [damage](crate::Report::found_damage) and
    /// lacks no [evidence](crate::Report::not_verified).
    ///
    /// Unless the selection has patterns to include, files that the catalogs do not mention are
    /// checked too, so a damaged catalog cannot hide other damage. Such a file has a row in the
    /// report only if it is damaged.
    ///
    /// ```
    /// use pgscan::{CheckStatus, Input, Job, VerifyOptions};
    ///
    /// # let (copy, _) = testkit::cluster_fixtures::unpack(18);
    /// # let path = &copy.path;
    /// let input = Input::open(path)?;
    /// let found = Job::new(&input).verify(&VerifyOptions::new().deep(true))?;
    /// assert!(!found.report.found_damage());
    /// assert_eq!(found.checks.deep, CheckStatus::Passed);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// The same as for [any job](Job), except that an unreadable list of databases is not an error.
    pub fn verify(&self, options: &VerifyOptions) -> Result<Verification, Error> {
        self.verify_with(options, None)
    }

    pub(super) fn verify_with(
        &self,
        options: &VerifyOptions,
        shared: Option<&mut Shared>,
    ) -> Result<Verification, Error> {
        self.run_with(true, |plan| {
            let columns = if options.deep { Columns::All } else { Columns::None };
            let mut verifier = Verifier::new(plan, options, columns, shared)?;
            verifier.selected = None;
            let results = verifier.survey.read(
                plan,
                &verifier.steps,
                verifier.watched_files(),
                |at| verifier.fold(at),
                |at, fold, findings| verifier.finish(at, fold, findings),
            )?;
            verifier.conclude(results)
        })
    }
}

/// The state of one run of `verify`. A target is identified by its position in `survey.targets`.
pub(crate) struct Verifier<'a> {
    plan: &'a Plan<'a>,
    pub survey: Survey,
    pub steps: Vec<Step>,
    /// The selected relations, for another job to take.
    pub selected: Option<Selected>,
    /// The files to compare with the manifest, unless the input is a single file.
    scope: Option<Scope>,
    /// The deep check, or the reason why there is none.
    deep: Result<DeepCheck, &'static str>,
    /// The directories of the selected databases.
    databases: Vec<PathBuf>,
    /// The status of transactions, if `pg_xact` has gaps.
    gappy_transactions: Option<Arc<Transactions>>,
    /// For each table and index, the table's blocks in which the deep check has missed a row.
    dangling: BTreeMap<(usize, usize), Vec<u64>>,
    coverage: Coverage,
    skips_archive: bool,
    /// What the checks of other backups have found, if there are any, and the fingerprints of the
    /// forks that this one reads, each with its target.
    shared: Option<(&'a mut Shared, Vec<(usize, u64)>)>,
}

/// What a step found, apart from problems. Most steps find nothing.
pub(crate) struct Observed(Option<Box<(ForkSummary, DeepOutcome)>>);

/// A reason to read a fork again.
type FollowUp = Either<StructureSearch, DeepStep>;

impl<'a> Verifier<'a> {
    pub fn new(
        plan: &'a Plan<'a>,
        options: &VerifyOptions,
        columns: Columns,
        shared: Option<&'a mut Shared>,
    ) -> Result<Self, Error> {
        let (mut survey, mut selected) = Survey::of_all_forks(plan, columns)?;
        (survey.has_all_evidence, survey.needs_exact_pages) = (true, false);
        // Figures can do without these, but a copy that lacks them may not be the one to restore.
        survey.report.require(|kind| {
            matches!(kind, WarningKind::UnfinishedBackup | WarningKind::TablespaceNotCopied(_))
        });
        let coverage = Coverage::default();
        let deep = match plan.dir() {
            _ if !options.deep => Err("not requested"),
            Some(dir) => Ok(DeepCheck::new(plan, dir, &mut survey.targets, &coverage)?),
            None => Err("a single file has no catalogs"),
        };
        let has_gaps = |it: &Arc<Transactions>| {
            deep.is_err() && survey.trust().is_exact() && it.has_gaps(plan.scan.max_threads())
        };
        let gappy_transactions = plan.dir().map(|dir| dir.transactions().clone()).filter(has_gaps);
        let mut steps = survey.all_forks();
        let shared = shared.map(|shared| {
            if let Some(check) = &plan.file_check {
                check.accept_shared(&shared.checks);
            }
            // These checks depend on more than the bytes of one fork.
            let read = match deep.is_ok() || gappy_transactions.is_some() {
                true => Vec::new(),
                false => shared.leave_out(&survey.targets, &mut steps),
            };
            (shared, read)
        });
        if let Ok(deep) = &deep {
            deep.order(&mut steps);
        }
        for step in steps.iter().filter(|it| it.fork.kind() == ForkKind::Main) {
            survey.targets[step.target].is_read = true;
        }
        survey.inquiry.compares_indexes = deep.is_ok();
        survey.call_witnesses(plan, &steps);
        let databases = selected.iter().flat_map(|it| &it.databases);
        let databases = databases.filter(|it| it.is_readable && !it.database.is_half_dropped);
        let directory = |SearchedDatabase { database, .. }: &SearchedDatabase| {
            let release = Release::nearest(plan.input.version());
            release.tablespace_directory(database.tablespace.oid).join(database.oid.to_string())
        };
        Ok(Self {
            databases: databases.map(directory).collect(),
            scope: selected.as_mut().map(Scope::of),
            skips_archive: options.skips_archive,
            gappy_transactions,
            shared,
            dangling: BTreeMap::new(),
            plan,
            survey,
            steps,
            selected,
            deep,
            coverage,
        })
    }

    /// Returns the files of compressed archives that the manifest's check needs to see.
    pub fn watched_files(&self) -> Vec<FileSpan> {
        let check =
            self.plan.file_check.as_ref().filter(|_| self.plan.check_random_access().is_err());
        check.zip(self.scope.as_ref()).map_or_else(Vec::new, |(check, scope)| {
            scope.with_filter(&self.survey.targets, |only| check.packed_files(only))
        })
    }

    fn deep_step(&self, step: &Step) -> Option<(&DeepCheck, DeepStep)> {
        let deep = self.deep.as_ref().ok().filter(|_| step.fork.kind() == ForkKind::Main)?;
        Some((deep, deep.first_step(step.target)?))
    }

    pub fn fold(&self, at: usize) -> VerifyFold<DeepFold<'_>> {
        let step = &self.steps[at];
        VerifyFold::new(
            &self.survey.targets[step.target].subject,
            &step.fork,
            self.plan.input.version(),
            self.gappy_transactions.as_ref(),
            self.deep_step(step).map(|(deep, step)| deep.fold(&step)),
            MapCheck::of(&self.survey.targets[step.target], &step.fork, &self.plan.scratch, || {
                self.visibility()
            }),
        )
    }

    /// Returns `None` unless the check is deep.
    fn visibility(&self) -> Option<Visibility> {
        self.plan.dir().filter(|_| self.deep.is_ok()).map(|dir| Visibility::new(dir.transactions()))
    }

    pub fn finish(
        &self,
        at: usize,
        fold: VerifyFold<DeepFold<'_>>,
        findings: &mut Findings,
    ) -> Observed {
        let step = &self.steps[at];
        let (summary, fold) = fold.finish(&step.fork, findings);
        let outcome = self
            .deep_step(step)
            .zip(fold)
            .map(|((deep, step), fold)| deep.finish(&step, fold, findings, &self.coverage));
        let outcome = outcome.unwrap_or_default();
        Observed((!summary.is_empty() || !outcome.is_empty()).then(|| Box::new((summary, outcome))))
    }

    pub fn conclude(mut self, results: Results<Observed>) -> Result<Verification, Error> {
        let steps = std::mem::take(&mut self.steps);
        let (mut follow_ups, mut outcomes, mut maps) = (Vec::new(), Vec::new(), Vec::new());
        for (step, Observed(observed)) in steps.iter().zip(self.survey.absorb(&steps, results)) {
            let subject = &self.survey.targets[step.target].subject;
            if let Some(reason) =
                why_no_structure(subject).filter(|_| step.fork.kind() == ForkKind::Main)
            {
                self.coverage.omit(subject, OmittedCheck::Structure, reason);
            }
            if step.fork.trust() == Trust::NotVerified(Unverified::ExtensionNotReplayed) {
                self.coverage.omit(subject, OmittedCheck::Wal, Unverified::ExtensionNotReplayed);
            }
            let Some((summary, outcome)) = observed.map(|it| *it) else { continue };
            self.coverage.has_unread_pages |= summary.has_unread_pages;
            maps.extend(summary.map.map(|map| (step.target, map)));
            match summary.outcome {
                Some(StructureOutcome::NotVerified) => {
                    self.coverage.inconclusive(subject, OmittedCheck::Structure);
                }
                Some(StructureOutcome::NeedsSecondPass(search)) => {
                    follow_ups.push((Step { after: None, ..step.clone() }, Either::Left(search)));
                }
                _ => {}
            }
            outcomes.push(outcome);
        }
        outcomes.extend(self.deep.iter().flat_map(|deep| deep.compare_toast(&self.coverage)));
        self.follow_up(follow_ups, outcomes)?;
        for ((table, index), blocks) in std::mem::take(&mut self.dangling) {
            let witness = format!("the index {}", self.survey.targets[index].subject);
            lost_pages::report(&mut self.survey.targets[table], blocks, &witness);
        }
        self.survey.look_for_lost_pages(self.plan)?;
        let visibility = self.visibility();
        visibility_map::compare(self.plan, &mut self.survey, maps, visibility)?;
        let mut warnings = std::mem::take(&mut *lock(&self.coverage.warnings));
        warnings.sort_by(|a, b| a.message.cmp(&b.message));
        self.survey.report.warnings.extend(warnings);
        self.survey.settle(|subject, excused| self.coverage.excuse(subject, &excused));

        let (checks, recoverable) = self.checks()?;
        let blocks_of =
            |it: &Target| it.forks().map(|fork| u64::from(fork.block_count())).sum::<u64>();
        let blocks = steps.iter().map(|step| u64::from(step.fork.block_count())).sum();
        let zero_pages_of =
            |fork: &Arc<Fork>| fork.zero_pages().into_iter().flatten().count() as u64;
        let report = self.survey.finish_with(self.plan, |_, target| {
            target.fork.is_ok().then(|| Verified {
                forks: target.forks().count() as u32,
                blocks: blocks_of(target),
                zero_pages: target.forks().map(zero_pages_of).sum(),
                doubts: target.findings.doubts.count(),
            })
        })?;
        let omissions = self.coverage.into_omissions();
        Ok(Verification { report, checks, omissions, blocks, recoverable, backups: Vec::new() })
    }

    /// Reads the inconsistent forks again, all together, to find the blocks that are at fault.
    fn follow_up(
        &mut self,
        mut wanted: Vec<(Step, FollowUp)>,
        mut outcomes: Vec<DeepOutcome>,
    ) -> Result<(), Error> {
        loop {
            for DeepOutcome { dangling, next } in outcomes.drain(..) {
                for it in dangling {
                    self.dangling.entry((it.table, it.index)).or_default().push(it.block.into());
                }
                let mut after = None;
                for (step, task) in next {
                    wanted.push((Step { after, ..step }, Either::Right(task)));
                    after = Some(wanted.len() - 1);
                }
            }
            if wanted.is_empty() {
                return Ok(());
            }
            let (steps, tasks): (Vec<_>, Vec<_>) = wanted.drain(..).unzip();
            let deep = || self.deep.as_ref().expect("only a deep check has deep steps");
            let new_fold = |at: usize| match &tasks[at] {
                Either::Left(search) => Either::Left(search.clone()),
                Either::Right(task) => Either::Right(deep().fold(task)),
            };
            let finish = |at: usize, fold, findings: &mut Findings| {
                // The first reading has reported these pages, unless the file has changed since.
                findings.doubts = Default::default();
                if !self.survey.targets[steps[at].target].findings.problems.is_empty() {
                    findings.problems = Default::default();
                }
                let mut added = Findings::default();
                let outcome = match (fold, &tasks[at]) {
                    (Either::Right(fold), Either::Right(task)) => {
                        deep().finish(task, fold, &mut added, &self.coverage)
                    }
                    (Either::Left(search), _) => {
                        StructureSearch::finish(search, &steps[at].fork, &mut added);
                        DeepOutcome::default()
                    }
                    _ => unreachable!("a fold is of its task's kind"),
                };
                findings.append(added);
                outcome
            };
            let results = self.plan.read(&steps, Vec::new(), new_fold, finish)?;
            outcomes = self.survey.absorb(&steps, results);
        }
    }

    fn checks(&mut self) -> Result<(Checks, Option<Recoverable>), Error> {
        let why_not_deep = self.deep.as_ref().err().copied();
        // These are decided first, so that the problems of the other checks do not make them fail.
        let mut checks = Checks::of_pages(&self.survey, &self.coverage, why_not_deep);
        let (Some(dir), Some(check), Some(scope)) =
            (self.plan.dir(), &self.plan.file_check, &self.scope)
        else {
            return Ok((checks, None));
        };
        let manifest =
            finish_manifest(&mut self.survey, check, scope, &self.coverage, &self.plan.scan)?;
        checks.manifest.replace_unless_failed(manifest);
        checks.wal.replace_unless_failed(self.check_wal(dir));
        checks.startup = self.check_startup(dir)?;
        if let Some((shared, read)) = &mut self.shared {
            shared.remember(&self.survey, read, check);
        }
        let recoverable;
        (checks.archive, recoverable) = self.check_archive(dir)?;
        Ok((checks, recoverable))
    }

    fn check_archive(
        &mut self,
        dir: &DataDir,
    ) -> Result<(CheckStatus, Option<Recoverable>), Error> {
        if self.skips_archive {
            return Ok((CheckStatus::of(false, Some("it was switched off")), None));
        }
        let mut own = SharedChecks::new();
        let shared = self.shared.as_mut().map_or(&mut own, |(shared, _)| &mut shared.checks);
        let checked = dir.check_archive(shared, &self.plan.scan)?;
        let status = CheckStatus::of(!checked.problems.is_empty(), checked.not_checked);
        let row = |problem: Problem| Target::damaged_file(problem.path.clone(), problem.into());
        self.survey.targets.extend(checked.problems.into_iter().map(row));
        self.survey.report.warnings.extend(checked.warnings);
        Ok((status, checked.recoverable))
    }

    /// If replay stopped early at damage, this also adds a row for the damaged file.
    fn check_wal(&mut self, dir: &DataDir) -> CheckStatus {
        let was_replayed = dir.cluster().replayed_to.is_some();
        if let Some(problem) = dir.wal_damage() {
            let row = || Target::damaged_file(problem.path.clone(), problem.clone().into());
            self.survey.targets.extend(was_replayed.then(row));
            return CheckStatus::Failed;
        }
        match self.survey.trust() {
            Trust::NotVerified(Unverified::NotReplayed) => {
                CheckStatus::of(false, dir.why_not_replayed())
            }
            Trust::NotVerified(reason) => CheckStatus::of(false, Some(reason)),
            Trust::Exact => {
                CheckStatus::of(false, (!was_replayed).then_some("the copy needs no WAL replay"))
            }
        }
    }

    fn check_startup(&mut self, dir: &DataDir) -> Result<CheckStatus, Error> {
        let Obstacles { problems: found, warnings } = startup::check(dir, &self.databases);
        let mut has_failed = !found.is_empty();
        // The manifest or a catalog may have reported the same file already.
        let known =
            self.survey.targets.iter().flat_map(Target::problems).flat_map(Problems::listed);
        let known: BTreeSet<_> = known.filter(|_| has_failed).map(|it| it.path.clone()).collect();
        let new = found.into_iter().filter(|(_, problem)| !known.contains(&problem.path));
        manifest::assign(&mut self.survey.targets, new.map(|(at, it)| (Some(at), it)).collect());

        let mut is_complete = dir.cluster().trust.is_exact();
        match dir.check_checkpoint()? {
            Some(WalFailure::Damaged(problem)) => {
                self.survey
                    .targets
                    .push(Target::damaged_file(problem.path.clone(), problem.into()));
                has_failed = true;
            }
            Some(WalFailure::Unavailable(warning)) => {
                self.survey.report.warnings.push(warning);
                is_complete = false;
            }
            _ => {}
        }
        let why_incomplete = (!is_complete).then_some("the checkpoint record was not read");
        let why_incomplete =
            why_incomplete.or(warnings.first().map(|_| "a configuration file is not in the copy"));
        self.survey.report.warnings.extend(warnings);
        Ok(CheckStatus::of(has_failed, why_incomplete))
    }
}
