//! Reading the targets.

use std::sync::Arc;

use pagefile::{Findings, Fold, Folded, Fork, IoReport, scan_forks};

use super::rows::Survey;
use super::target::Target;
use crate::{Error, Job, Report, Subject};

/// Defines what a scan does with each fork.
pub(crate) trait Task: Sync {
    type Fold: Fold;
    type Figures: Send;

    /// Returns the part of the fork to read, or the reason to skip the relation.
    fn plan(&self, subject: &Subject, fork: &Arc<Fork>) -> Result<Arc<Fork>, String>;

    /// Returns an empty fold for a relation that was not skipped.
    fn fold(&self, subject: &Subject, fork: &Fork) -> Self::Fold;

    /// Turns the fold into figures. This is called even if the fork is damaged. If it returns
    /// `None` and the findings have no problem, the relation is skipped, with the last doubt as the
    /// reason.
    fn finish(
        &self,
        subject: &Subject,
        fork: &Fork,
        fold: Self::Fold,
        findings: &mut Findings,
    ) -> Option<Self::Figures>;
}

impl<T> Survey<T> {
    /// Reads all forks of the targets that `is_wanted` accepts, in one parallel scan, and adds to
    /// their findings. A job can scan several times, for example tables first and then indexes.
    ///
    /// Returns the figures of each fork in order, with its target's position in `targets`.
    pub fn scan<K: Task>(
        &mut self,
        job: &Job<'_>,
        task: &K,
        is_wanted: impl Fn(&Target) -> bool,
    ) -> Result<Vec<(usize, K::Figures)>, Error> {
        let (mut owners, mut forks) = (Vec::new(), Vec::new());
        for (position, target) in self.targets.iter_mut().enumerate() {
            if !is_wanted(target) {
                continue;
            }
            let planned = target
                .forks()
                .try_for_each(|fork| task.plan(&target.subject, fork).map(|part| forks.push(part)));
            match planned {
                Ok(()) => owners.resize(forks.len(), position),
                Err(reason) => {
                    forks.truncate(owners.len());
                    target.skip(reason);
                }
            }
        }
        if forks.is_empty() {
            return job.input.check_storage().map(|()| Vec::new());
        }

        let subject = |at: usize| &self.targets[owners[at]].subject;
        let new_fold = |at: usize| task.fold(subject(at), &forks[at]);
        let finish = |at: usize, Folded { fold, mut findings, .. }: Folded<K::Fold>| {
            let figures = task.finish(subject(at), &forks[at], fold, &mut findings);
            // Most forks have no findings, and the box keeps their results small.
            (figures, (findings != Findings::default()).then(|| Box::new(findings)))
        };
        let (results, io) = scan_forks(&forks, &job.scan, new_fold, finish)?;
        job.input.check_storage()?;
        self.add_io(Some(io));

        let keep_findings = |((figures, findings), owner): ((_, Option<Box<_>>), usize)| {
            if let Some(findings) = findings {
                self.targets[owner].findings.append(*findings);
            }
            Some((owner, figures?))
        };
        Ok(results.into_iter().zip(owners).filter_map(keep_findings).collect())
    }

    /// Runs a whole job that scans each main fork once.
    pub fn run(mut self, job: &Job<'_>, task: &impl Task<Figures = T>) -> Result<Report<T>, Error> {
        let figures = self.scan(job, task, |_| true)?;
        Ok(self.finish_with_statistics(figures))
    }

    /// Runs a whole job that reads each main fork in its own way, one after another. `read` adds to
    /// the findings, and returns the figures and its I/O counters.
    pub fn run_each(
        mut self,
        mut read: impl FnMut(&Arc<Fork>, &mut Findings) -> Result<(Option<T>, IoReport), Error>,
    ) -> Result<Report<T>, Error> {
        let mut all = Vec::new();
        for position in 0..self.targets.len() {
            let Target { fork: Ok(fork), findings, .. } = &mut self.targets[position] else {
                continue;
            };
            let (figures, io) = read(fork, findings)?;
            all.extend(figures.map(|figures| (position, figures)));
            self.add_io(Some(io));
        }
        Ok(self.finish_with_statistics(all))
    }

    /// Makes the rows. The statistics of a damaged relation would be wrong, so they are left out.
    fn finish_with_statistics(self, figures: Vec<(usize, T)>) -> Report<T> {
        let mut figures = figures.into_iter().peekable();
        self.finish_with(|position, target| {
            let (_, own) = figures.next_if(|(owner, _)| *owner == position)?;
            target.findings.problems.is_empty().then_some(own)
        })
    }
}
