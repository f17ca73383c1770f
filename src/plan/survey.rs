//! A job in progress: how it finds its targets, and how they become the rows of a report.

use std::mem;
use std::sync::Arc;

use btree_stats::{PageOwner, scan_index};
use datadir::{Columns, DataDir, Entry, Kind};
use pagefile::{
    ClusterState, FileSpan, Findings, Fold, Fork, ForkKind, IoReport, ProblemKind, Problems,
    Relation, Trust, Unverified, Warning, parallel,
};

use super::lost_pages::Inquiry;
use super::manifest;
use super::read::{Plan, Results, Step};
use super::target::{NO_FILE, Target};
use crate::job::Opened;
use crate::selection::{SearchedDatabase, Selected};
use crate::{Error, Report, Row, Status, Subject, WarningKind, warnings};

/// The kinds of relation that a job reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    Indexes,
    Tables,
    All,
}

impl Wanted {
    fn has(self, kind: Kind) -> bool {
        match self {
            Self::Indexes => kind.is_index(),
            Self::Tables => kind.is_table(),
            Self::All => true,
        }
    }
}

/// A job in progress: its report so far, and the targets that are not yet rows.
pub(crate) struct Survey {
    pub targets: Vec<Target>,
    pub report: Report<()>,
    /// The selected relations of every kind. A table comes with its indexes, partitions and TOAST
    /// table.
    pub selected: Vec<Arc<Entry>>,
    /// Whether the manifest and the witnesses of lost pages have had their say.
    pub has_all_evidence: bool,
    /// Whether the job makes figures from the contents of pages.
    pub needs_exact_pages: bool,
    pub inquiry: Inquiry,
}

impl Survey {
    fn empty(plan: &Plan<'_>) -> Self {
        Self {
            targets: Vec::new(),
            report: Report::new(plan.input),
            selected: Vec::new(),
            has_all_evidence: false,
            needs_exact_pages: true,
            inquiry: Inquiry::default(),
        }
    }

    /// Starts a job for the main forks of the selected relations.
    pub fn new(plan: &Plan<'_>, wanted: Wanted, columns: Columns) -> Result<Self, Error> {
        let dir = match &plan.input.opened {
            Opened::File(file) => return Self::of_file(plan, file, wanted),
            Opened::Cluster(dir) => dir,
        };
        let selected = plan.select(dir, columns)?;
        let mut survey = Self::empty(plan);
        if plan.selection.has_patterns() && !selected.entries.iter().any(|it| wanted.has(it.kind)) {
            let what = match wanted {
                Wanted::Indexes => "index",
                Wanted::Tables => "table",
                Wanted::All => "relation",
            };
            let message = format!("the selected relations include no {what}");
            survey.report.warn(WarningKind::NothingSelected, message);
        }
        Ok(survey.with_selected(plan, dir, selected, wanted))
    }

    /// Starts a job for the main forks of relations that are already selected.
    pub fn of_selected(plan: &Plan<'_>, dir: &DataDir, selected: Selected) -> Self {
        Self::empty(plan).with_selected(plan, dir, selected, Wanted::All)
    }

    /// Starts a job for all forks of the selected relations, and for [the files that the catalogs do
    /// not mention](Target::uncataloged). Also returns the selection, unless the input is a file.
    pub fn of_all_forks(
        plan: &Plan<'_>,
        columns: Columns,
    ) -> Result<(Self, Option<Selected>), Error> {
        let dir = match &plan.input.opened {
            Opened::Cluster(dir) => dir,
            Opened::File(file) => {
                let mut survey = Self::of_file(plan, file, Wanted::All)?;
                survey.targets[0].side_forks.extend(file.side_forks().map(Arc::new));
                return Ok((survey, None));
            }
        };
        let selected =
            plan.selection.resolve(dir, columns, &plan.scan, !plan.selection.has_patterns())?;
        let mut survey = Self::of_selected(plan, dir, selected.clone());
        survey.targets.iter_mut().for_each(|target| target.add_side_forks(dir));
        survey.targets.extend(Target::uncataloged(dir, &selected));
        Ok((survey, Some(selected)))
    }

    fn with_selected(
        mut self,
        plan: &Plan<'_>,
        dir: &DataDir,
        selected: Selected,
        wanted: Wanted,
    ) -> Self {
        for problems in dir.archive_problems() {
            let path = problems.listed()[0].path.clone();
            self.targets.push(Target::damaged_file(path, problems.clone()));
        }
        for pattern in &selected.unused_exclusions {
            let message = format!("the pattern {pattern} excludes nothing");
            self.report.warn(WarningKind::UnusedExclusion, message);
        }
        if let status @ Status::Damaged(_) = self.judge("", true, selected.shared) {
            self.targets.push(Target::new(Subject::Database(None), Err(status)));
        }
        for searched in selected.databases {
            let target = self.database_target(searched);
            self.targets.extend(Some(target).filter(|it| !matches!(it.fork, Err(Status::Ok))));
        }
        self.selected = selected.entries;
        let entries = self.selected.iter().filter(|entry| wanted.has(entry.kind)).cloned();
        let (partitioned, mut stored): (_, Vec<_>) =
            entries.partition(|it| it.kind.is_partitioned());
        // Sorting the entries now is cheap. The rows are large, and are then already in order.
        stored.sort_by(|a, b| Subject::order_of(a).cmp(&Subject::order_of(b)));
        self.report.partitioned = partitioned;
        let threads = plan.scan.max_threads();
        self.targets.extend(parallel::map(&stored, threads, |entry| Target::of(dir, entry)));
        self
    }

    /// Returns a target for the database itself. Its status is `Ok` if its catalogs have no
    /// problem.
    fn database_target(
        &mut self,
        SearchedDatabase { database, is_readable, findings }: SearchedDatabase,
    ) -> Target {
        let is_half_dropped = database.is_half_dropped;
        let subject = Subject::Database(Some(database));
        let status = if is_half_dropped {
            Status::skipped("its DROP DATABASE was interrupted; drop it again".to_owned())
        } else {
            self.judge(&format!("{subject}: "), is_readable, findings)
        };
        Target::new(subject, Err(status))
    }

    /// Starts a job for exactly one relation. A pattern must match that relation by its own name.
    pub fn of_one(
        plan: &Plan<'_>,
        wanted: Wanted,
        columns: Columns,
    ) -> Result<(Self, Target), Error> {
        plan.check_random_access()?;
        match &plan.input.opened {
            Opened::File(file) => {
                let mut survey = Self::of_file(plan, file, wanted)?;
                let target = survey.targets.remove(0);
                Ok((survey, target))
            }
            Opened::Cluster(dir) => {
                let mut survey = Self::empty(plan);
                let target = survey.named(plan, dir, wanted, columns)?;
                Ok((survey, target))
            }
        }
    }

    fn named(
        &mut self,
        plan: &Plan<'_>,
        dir: &DataDir,
        wanted: Wanted,
        columns: Columns,
    ) -> Result<Target, Error> {
        if !plan.selection.has_patterns() {
            return Err(Error::NotOne { choices: Vec::new() });
        }
        let damage = dir.archive_problems().iter().filter_map(|it| warnings::of_damage("", it));
        self.report.warnings.extend(damage);
        let mut selected = plan.select(dir, columns)?;
        if let [other] = &selected.named[..]
            && !wanted.has(other.kind)
        {
            let wanted = if wanted == Wanted::Tables { "a table" } else { "an index" };
            return Err(Error::WrongKind { relation: other.to_string(), wanted });
        }
        selected.named.retain(|entry| wanted.has(entry.kind));
        self.selected = selected.entries;
        let choices: Vec<&Arc<Entry>> = match &selected.named[..] {
            [one] if !one.kind.is_partitioned() => return Ok(Target::of(dir, one)),
            [parent] => {
                let is_partition =
                    |it: &&Arc<Entry>| it.ancestors().any(|it| Arc::ptr_eq(it, parent));
                self.selected.iter().filter(is_partition).collect()
            }
            [] => match selected.databases.into_iter().find(|it| !it.is_readable) {
                Some(searched) => return Ok(self.database_target(searched)),
                None => Vec::new(),
            },
            several => several.iter().collect(),
        };
        Err(Error::NotOne { choices: choices.iter().map(|it| it.to_string()).collect() })
    }

    fn of_file(plan: &Plan<'_>, file: &Relation, wanted: Wanted) -> Result<Self, Error> {
        if !plan.selection.is_everything() {
            return Err(Error::NoNames(file.path().to_owned()));
        }
        let mut survey = Self::empty(plan);
        let (mut kind, mut access_method, mut fork) = (None, None, Ok(file.storage()));
        match (PageOwner::read(file, &plan.scan)?, wanted) {
            (Some(PageOwner::Index(_)), Wanted::Tables) => {
                return Err(Error::NotATable(file.path().to_owned()));
            }
            (Some(PageOwner::Index(method)), _) => {
                (kind, access_method) = (Some(Kind::Index), Some(method));
            }
            (_, Wanted::Indexes) => {
                // Either this is not an index, and `scan_index` returns an error, or its first page
                // is damaged.
                let scan = scan_index(file, &plan.scan)?;
                (kind, fork) = (Some(Kind::Index), Err(survey.judge("", false, scan.findings)));
                survey.add_io(scan.io);
            }
            (Some(PageOwner::Sequence), _) => kind = Some(Kind::Sequence),
            (Some(_), _) | (None, Wanted::Tables) => kind = Some(Kind::Table),
            (None, Wanted::All) => {}
        }
        let path = file.relative_path().unwrap_or(file.path()).to_owned();
        let subject = Subject::File { path, database: None, kind, access_method };
        survey.targets.push(Target { size: file.fork().size(), ..Target::new(subject, fork) });
        Ok(survey)
    }

    pub fn add_io(&mut self, io: Option<IoReport>) {
        match (&mut self.report.io, io) {
            (Some(earlier), Some(io)) => *earlier += io,
            (earlier, io) => *earlier = earlier.take().or(io),
        }
    }

    /// Adds the findings of each step to its target, and returns the steps' own results.
    pub fn absorb<T>(&mut self, steps: &[Step], results: Results<T>) -> Vec<T> {
        self.add_io(results.io);
        let keep_findings = |(step, (result, findings)): (&Step, (T, _))| {
            self.targets[step.target].findings.append(findings);
            result
        };
        steps.iter().zip(results.steps).map(keep_findings).collect()
    }

    /// Runs a whole job that makes figures from each main fork with one fold. `why_skip` can give
    /// a reason to skip the relation. `finish` is called even if the fork is damaged.
    pub fn fold_each<F: Fold, T: Send>(
        mut self,
        plan: &Plan<'_>,
        why_skip: impl Fn(&Subject) -> Option<String>,
        new_fold: impl Fn(&Subject) -> F + Sync,
        finish: impl Fn(F, &Fork, &mut Findings) -> Option<T> + Sync,
    ) -> Result<Report<T>, Error> {
        let steps = self.main_forks(why_skip);
        let watched = self.prepare(plan, &steps);
        let results = self.read(
            plan,
            &steps,
            watched,
            |at| new_fold(&self.targets[steps[at].target].subject),
            |at, fold, findings| finish(fold, &steps[at].fork, findings),
        )?;
        let figures = self.absorb(&steps, results);
        self.finish_with_statistics(plan, &steps, figures)
    }

    /// Returns a step for the main fork of each target, unless `why_skip` gives a reason.
    pub fn main_forks(&mut self, why_skip: impl Fn(&Subject) -> Option<String>) -> Vec<Step> {
        let step = |(position, target): (usize, &mut Target)| {
            let fork = Arc::clone(target.fork.as_ref().ok()?);
            if let Some(reason) = why_skip(&target.subject) {
                target.skip(reason);
                return None;
            }
            Some(Step { target: position, fork, after: None })
        };
        self.targets.iter_mut().enumerate().filter_map(step).collect()
    }

    /// Notes which targets the steps are about to read, and returns the files that [`Self::read`]
    /// should watch.
    pub fn prepare(&mut self, plan: &Plan<'_>, steps: &[Step]) -> Vec<FileSpan> {
        for step in steps.iter().filter(|it| it.fork.kind() == ForkKind::Main) {
            let target = &mut self.targets[step.target];
            (target.is_read, target.is_read_whole) = (true, true);
        }
        if self.needs_exact_pages {
            self.call_witnesses(plan, steps);
        }
        manifest::files_to_watch(plan, &self.targets)
    }

    /// Decides which indexes and visibility maps [`Self::read`] asks about lost pages.
    pub fn call_witnesses(&mut self, plan: &Plan<'_>, steps: &[Step]) {
        self.inquiry.call_witnesses(plan, (&self.targets, &self.selected), steps);
    }

    /// Makes the job's main pass. The arguments are those of [`Plan::read`].
    pub fn read<F: Fold, T: Send>(
        &self,
        plan: &Plan<'_>,
        steps: &[Step],
        watched: Vec<FileSpan>,
        new_fold: impl Fn(usize) -> F + Sync,
        finish: impl Fn(usize, F, &mut Findings) -> T + Sync,
    ) -> Result<Results<T>, Error> {
        plan.read_with_witnesses(&self.inquiry.witnesses, steps, watched, new_fold, finish)
    }

    /// Returns a step for every fork of every target.
    pub fn all_forks(&self) -> Vec<Step> {
        let steps = self.targets.iter().enumerate().flat_map(|(target, it)| {
            it.forks().map(move |fork| Step { target, fork: Arc::clone(fork), after: None })
        });
        steps.collect()
    }

    /// The trust of the whole copy. A single file without a control file is taken as it is.
    pub fn trust(&self) -> Trust {
        self.report.cluster.as_ref().map_or(Trust::Exact, |cluster| cluster.trust)
    }

    /// One page from after the end of the WAL shows that no fork is exact.
    fn lower_trust(report: &mut Report<()>, doubts: &Problems) {
        if let Some(cluster) = report.cluster.as_mut().filter(|it| it.trust.is_exact())
            && doubts.has_kind(ProblemKind::NewerPage)
        {
            cluster.trust = Trust::NotVerified(Unverified::WalTooShort);
            report.warnings.push(warnings::of_newer_page(doubts));
        }
    }

    /// Asks the visibility maps and indexes of suspect tables whether they have lost pages.
    pub fn look_for_lost_pages(&mut self, plan: &Plan<'_>) -> Result<(), Error> {
        self.targets.iter().for_each(|it| Self::lower_trust(&mut self.report, &it.findings.doubts));
        if self.trust().is_exact() {
            let (warnings, io) =
                mem::take(&mut self.inquiry).run(plan, &mut self.targets, &self.selected)?;
            self.report.warnings.extend(warnings);
            self.add_io(io);
        }
        Ok(())
    }

    /// Uses the evidence that lies outside the pages that the job has read, unless that is done.
    pub fn gather_evidence(&mut self, plan: &Plan<'_>) -> Result<(), Error> {
        if !mem::replace(&mut self.has_all_evidence, true) {
            manifest::compare_read_files(plan, &mut self.targets, &self.selected)?;
            self.look_for_lost_pages(plan)?;
        }
        Ok(())
    }

    /// Decides the trust of the copy, after all pages have been read.
    ///
    /// If the WAL has turned out to end too early, the problems that a running server can explain
    /// become doubts, and `on_excuse` gets those of each target.
    pub fn settle(&mut self, mut on_excuse: impl FnMut(&Subject, Problems)) {
        self.targets.iter().for_each(|it| Self::lower_trust(&mut self.report, &it.findings.doubts));
        if self.trust() == Trust::NotVerified(Unverified::WalTooShort) {
            for target in &mut self.targets {
                let excused = target.excuse();
                on_excuse(&target.subject, excused);
            }
        }
    }

    /// Returns the status that follows from the findings. Doubts become warnings that start with
    /// `prefix`. If there is no result and no problem, the last doubt is the reason for that.
    fn judge(&mut self, prefix: &str, has_result: bool, findings: Findings) -> Status {
        let has_no_control = self.report.cluster.is_none();
        self.report.warnings.extend(warnings::of_doubts(prefix, &findings.doubts, has_no_control));
        Self::lower_trust(&mut self.report, &findings.doubts);
        match findings.doubts.listed().last() {
            _ if !findings.problems.is_empty() => Status::Damaged(findings.problems),
            Some(doubt) if !has_result => Status::skipped(format!(
                "it may have changed while the copy was taken: {}",
                doubt.message
            )),
            _ => Status::Ok,
        }
    }

    fn row(&mut self, mut target: Target, mut figures: Option<usize>) -> Row<usize> {
        if target.findings.doubts.has_kind(ProblemKind::NewerPage) {
            target.skip("some of its pages are newer than the end of the WAL".to_owned());
            figures = None;
        }
        self.warn_if_unverified(&target, figures.is_some());
        let Target { subject, size, fork, findings, .. } = target;
        let trust = fork.as_ref().map_or(Trust::Exact, |it| it.trust()).and(self.trust());
        let status = match fork {
            Err(Status::Damaged(mut problems)) => {
                problems.append(findings.problems);
                Status::Damaged(problems)
            }
            Err(_) if !findings.problems.is_empty() => Status::Damaged(findings.problems),
            Err(status) => status,
            Ok(_) if findings.doubts.is_empty() => self.judge("", true, findings),
            Ok(_) => {
                let prefix = subject.entry().map(|entry| format!("{entry}: ")).unwrap_or_default();
                self.judge(&prefix, figures.is_some(), findings)
            }
        };
        Row { subject, size, status, trust, figures }
    }

    /// Warns about a relation whose result lacks evidence, even if the copy as a whole is accepted.
    fn warn_if_unverified(&mut self, Target { subject, fork, .. }: &Target, has_figures: bool) {
        let was_stopped = self.report.cluster.as_ref().is_some_and(|it| {
            it.control.state == ClusterState::ShutDownInRecovery && !it.is_backup
        });
        let (kind, why) = match fork {
            // No file changed during this copy. But a standby does not write its catalogs when it
            // stops (`CreateRestartPoint`), so they can still have a table that it has dropped.
            Err(Status::Skipped { reason }) if was_stopped && reason == NO_FILE => {
                (ProblemKind::Missing, NO_FILE)
            }
            Ok(fork)
                if fork.trust() == Trust::NotVerified(Unverified::ExtensionNotReplayed)
                    && has_figures
                    && self.needs_exact_pages =>
            {
                let why = "some of its WAL records come from an extension and were not replayed, \
                           so its pages may be out of date; read a copy that a server has recovered";
                (ProblemKind::Wal, why)
            }
            _ => return,
        };
        let warning = Warning::new(WarningKind::Doubt(kind), format!("{subject}: {why}"));
        self.report.warnings.push(warning.not_verified());
    }

    /// Makes the rows from the figures of each step. Those of a damaged relation would be wrong, so
    /// they are left out.
    pub fn finish_with_statistics<T>(
        self,
        plan: &Plan<'_>,
        steps: &[Step],
        figures: Vec<Option<T>>,
    ) -> Result<Report<T>, Error> {
        let mut figures = steps.iter().zip(figures).peekable();
        self.finish_with(plan, |position, target| {
            let (_, own) = figures.next_if(|(step, _)| step.target == position)?;
            own.filter(|_| target.findings.problems.is_empty())
        })
    }

    /// Finishes a job for one relation. Damage takes away its figures if it [is
    /// read](Target::is_read).
    pub fn finish_one<T>(
        mut self,
        plan: &Plan<'_>,
        mut target: Target,
        mut figures: Option<T>,
        findings: Findings,
    ) -> Result<Report<T>, Error> {
        target.findings.append(findings);
        self.targets = vec![target];
        self.finish_with(plan, |_, target| {
            figures.take().filter(|_| !target.is_read || target.findings.problems.is_empty())
        })
    }

    /// Makes the rows of all targets. `figures` is called for each in order, with its position.
    pub fn finish_with<T>(
        mut self,
        plan: &Plan<'_>,
        mut figures: impl FnMut(usize, &Target) -> Option<T>,
    ) -> Result<Report<T>, Error> {
        self.gather_evidence(plan)?;
        self.settle(|_, _| {});
        let all = self.targets.iter().enumerate().map(|(at, target)| figures(at, target));
        let mut all = Vec::from_iter(all);
        let report = self.into_report(plan, &|at| all[at].is_some());
        Ok(report.map(|_, _, at| all[at?].take()))
    }

    /// Makes a report in which each row has its target's position in place of figures. Most of the
    /// work is thus compiled once, and not for each type of figures.
    fn into_report(
        mut self,
        plan: &Plan<'_>,
        has_figures: &dyn Fn(usize) -> bool,
    ) -> Report<usize> {
        let mut rows = Vec::with_capacity(self.targets.len());
        for (at, target) in mem::take(&mut self.targets).into_iter().enumerate() {
            if !target.is_hidden_if_sound || !target.findings.problems.is_empty() {
                rows.push(self.row(target, has_figures(at).then_some(at)));
            }
        }
        rows.sort_by(|a, b| a.subject.order().cmp(&b.subject.order()));
        let mut report = Report { rows, ..self.report.map(|_, _, _| None) };
        report.partitioned.sort_by(|a, b| Subject::order_of(a).cmp(&Subject::order_of(b)));
        for fallback in report.io.as_ref().map(|io| io.fallbacks.clone()).unwrap_or_default() {
            report.warn(WarningKind::IoFallback, fallback);
        }
        if let Some(problem) = plan.input.transactions().blank_page() {
            let message = format!(
                "{problem}, so it is unknown whether the rows of its transactions are live, and a \
                 server would take them for dead; unless they are all subtransactions of one \
                 transaction that never committed, restore this file from another backup"
            );
            report.warnings.push(Warning::new(WarningKind::UnknownRows, message).not_verified());
        }
        report
    }
}
