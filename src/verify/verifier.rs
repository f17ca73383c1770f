//! Lists the folds that `verify` needs, and follows up on what they find.

use std::collections::HashMap;
use std::sync::Arc;

use datadir::{Columns, DataDir, FileCheck};
use pagefile::{FileSpan, Findings, Fork, ForkKind, Trust, Unverified};

use super::deep::{DeepCheck, DeepFold, DeepOutcome, DeepStep};
use super::fold::{ForkSummary, VerifyFold, why_no_structure};
use super::index::{StructureOutcome, StructureSearch};
use super::lost_pages::LostPages;
use super::manifest::{Scope, finish_manifest};
use super::verdict::{CheckStatus, Checks, Coverage, OmittedCheck, Verification, Verified};
use crate::plan::{Either, Plan, Results, Step, Survey, Target};
use crate::selection::Selected;
use crate::{Error, Job, WarningKind};

/// The settings of [`Job::verify`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct VerifyOptions {
    deep: bool,
}

impl VerifyOptions {
    /// Returns the default settings.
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

impl Job<'_> {
    /// Checks the page headers and checksums of every fork and the structure of every index. If the
    /// input is a backup, this also checks its files against its manifest.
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
        self.run(|plan| {
            let columns = if options.deep { Columns::All } else { Columns::None };
            let mut verifier = Verifier::new(plan, options, columns)?;
            verifier.selected = None;
            let results = verifier.plan.read(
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
    /// Its options are those that the check of the manifest needs.
    pub plan: Plan<'a>,
    pub survey: Survey,
    pub steps: Vec<Step>,
    /// The selected relations, for another job to take.
    pub selected: Option<Selected>,
    manifest: Option<(FileCheck<'a>, Scope)>,
    /// The deep check, or the reason why there is none.
    deep: Result<DeepCheck, &'static str>,
    lost_pages: LostPages,
    coverage: Coverage,
}

/// What a step found, apart from problems. Most steps find nothing.
pub(crate) struct Observed(Option<Box<(ForkSummary, DeepOutcome)>>);

/// A reason to read a fork again.
type FollowUp = Either<StructureSearch, DeepStep>;

impl<'a> Verifier<'a> {
    pub fn new(plan: &Plan<'a>, options: &VerifyOptions, columns: Columns) -> Result<Self, Error> {
        // From here on, every read also feeds the manifest's checksums, so that files need not be
        // read a second time for them.
        let file_check = plan.dir().map(|dir| dir.manifests().start_check());
        let mut plan = plan.clone();
        file_check.iter().for_each(|check| plan.scan = check.scan_options(&plan.scan));

        let (mut survey, mut selected) = Survey::of_all_forks(&plan, columns)?;
        let first = survey.targets.iter().flat_map(Target::forks).next();
        if first.is_some_and(|fork| !fork.verifies_checksums()) {
            let warning = "checksums are off, so some corruption cannot be detected";
            survey.report.warn(WarningKind::ChecksumsOff, warning);
        }
        let coverage = Coverage::default();
        let deep = match plan.dir() {
            _ if !options.deep => Err("not requested"),
            Some(dir) => Ok(DeepCheck::new(&plan, dir, &mut survey.targets, &coverage)?),
            None => Err("a single file has no catalogs"),
        };
        let mut steps = survey.all_forks();
        if let Ok(deep) = &deep {
            deep.order(&mut steps);
        }
        Ok(Self {
            manifest: file_check.zip(selected.as_mut().map(Scope::of)),
            lost_pages: LostPages::new(&survey.targets),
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
        let manifest = self.manifest.as_ref().filter(|_| self.plan.check_random_access().is_err());
        manifest.map_or_else(Vec::new, |(check, scope)| {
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
            &self.survey.targets[step.target],
            &step.fork,
            self.plan.input.version(),
            self.lost_pages.fold_for(step, &self.plan.scratch),
            self.deep_step(step).map(|(deep, step)| deep.fold(&step)),
        )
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
        let (mut zero_counts, mut follow_ups, mut outcomes) =
            (HashMap::new(), Vec::new(), Vec::new());
        for (step, Observed(observed)) in steps.iter().zip(self.survey.absorb(&steps, results)) {
            let subject = &self.survey.targets[step.target].subject;
            if let Some(reason) =
                why_no_structure(subject).filter(|_| step.fork.kind() == ForkKind::Main)
            {
                self.coverage.omit(subject, OmittedCheck::Structure, reason);
            }
            let Some((mut summary, outcome)) = observed.map(|it| *it) else { continue };
            self.coverage.has_unread_pages |= summary.has_unread_pages;
            *zero_counts.entry(step.target).or_default() +=
                summary.zero_pages.iter().map(|run| run.len() as u64).sum::<u64>();
            match summary.outcome.take() {
                Some(StructureOutcome::NotVerified) => {
                    self.coverage.inconclusive(subject, OmittedCheck::Structure);
                }
                Some(StructureOutcome::NeedsSecondPass(search)) => {
                    follow_ups.push((Step { after: None, ..step.clone() }, Either::Left(search)));
                }
                _ => {}
            }
            self.lost_pages.remember(step, summary);
            outcomes.push(outcome);
        }
        self.follow_up(follow_ups, outcomes)?;
        self.lost_pages.report(&mut self.survey.targets);
        self.survey.settle(|subject, excused| self.coverage.excuse(subject, &excused));

        let checks = self.checks()?;
        let blocks_of = |it: &Target| it.forks().map(|fork| u64::from(fork.block_count())).sum();
        let blocks = self.survey.targets.iter().map(blocks_of).sum();
        let report = self.survey.finish_with(|position, target| {
            target.fork.is_ok().then(|| Verified {
                forks: target.forks().count() as u32,
                blocks: blocks_of(target),
                zero_pages: zero_counts.get(&position).copied().unwrap_or(0),
                doubts: target.findings.doubts.count(),
            })
        });
        Ok(Verification { report, checks, omissions: self.coverage.into_omissions(), blocks })
    }

    /// Reads the inconsistent forks again, all together, to find the blocks that are at fault.
    fn follow_up(
        &mut self,
        mut wanted: Vec<(Step, FollowUp)>,
        mut outcomes: Vec<DeepOutcome>,
    ) -> Result<(), Error> {
        loop {
            for DeepOutcome { dangling, next } in outcomes.drain(..) {
                self.lost_pages.add_dangling(dangling);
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

    fn checks(&mut self) -> Result<Checks, Error> {
        let why_not_deep = self.deep.as_ref().err().copied();
        let Some((dir, (check, scope))) = self.plan.dir().zip(self.manifest.take()) else {
            let results = ["a single file has no manifest", "a single file has no WAL"];
            let results = results.map(|reason| CheckStatus::of(false, Some(reason)));
            return Ok(Checks::of(&self.survey.targets, &self.coverage, results, why_not_deep));
        };
        // Decide the other checks first, so that the manifest's problems do not make them fail.
        let results = [CheckStatus::Passed, self.check_wal(dir)];
        let mut checks = Checks::of(&self.survey.targets, &self.coverage, results, why_not_deep);
        let manifest = finish_manifest(&mut self.survey, dir, check, &scope, &self.plan.scan)?;
        if checks.manifest == CheckStatus::Passed {
            checks.manifest = manifest;
        }
        Ok(checks)
    }

    /// If replay stopped early at damage, this also adds a row for the damaged file.
    fn check_wal(&mut self, dir: &DataDir) -> CheckStatus {
        let was_replayed = dir.cluster().replayed_to.is_some();
        if let Some(problem) = dir.wal_damage() {
            let row = || Target::damaged_file(problem.path.clone(), problem.clone().into());
            self.survey.targets.extend(was_replayed.then(row));
            return CheckStatus::Failed;
        }
        let lacks_records = |fork: &&Arc<Fork>| {
            fork.trust() == Trust::NotVerified(Unverified::ExtensionNotReplayed)
        };
        let of_forks = self.survey.targets.iter().flat_map(Target::forks).find(lacks_records);
        match self.survey.trust().and(of_forks.map_or(Trust::Exact, |fork| fork.trust())) {
            Trust::NotVerified(Unverified::NotReplayed) => {
                CheckStatus::of(false, dir.why_not_replayed())
            }
            Trust::NotVerified(reason) => CheckStatus::of(false, Some(reason)),
            Trust::Exact => {
                CheckStatus::of(false, (!was_replayed).then_some("the copy needs no WAL replay"))
            }
        }
    }
}
