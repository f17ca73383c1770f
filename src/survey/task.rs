//! Reading every target in one scan.

use std::sync::Arc;

use pagefile::{Findings, Fold, Fork, scan_forks};

use super::{Survey, Target};
use crate::{Error, Job, Report, Status, Subject};

/// Figures that take one pass over each relation's main fork.
pub(crate) trait Task: Sync {
    type Fold: Fold;
    type Figures: Send;

    /// The blocks to read, or why the relation is skipped.
    fn plan(&self, subject: &Subject, fork: &Arc<Fork>) -> Result<Arc<Fork>, String>;

    /// The fold of no pages, for a relation that was not skipped.
    fn fold(&self, subject: &Subject) -> Self::Fold;

    /// Called whatever the findings. With `None` and no problem, the last doubt is the reason.
    fn finish(
        &self,
        subject: &Subject,
        fork: &Fork,
        fold: Self::Fold,
        findings: &mut Findings,
    ) -> Option<Self::Figures>;
}

impl<T> Survey<T> {
    /// Reads all the targets in one scan.
    pub fn run(mut self, job: &Job<'_>, task: &impl Task<Figures = T>) -> Result<Report<T>, Error>
    where
        T: Send,
    {
        let (mut targets, mut subjects, mut forks) =
            (std::mem::take(&mut self.targets), Vec::new(), Vec::new());
        for Target { subject, fork, .. } in &mut targets {
            match fork.as_ref().map(|fork| task.plan(subject, fork)) {
                Ok(Ok(part)) => {
                    subjects.push(&*subject);
                    forks.push(part);
                }
                Ok(Err(reason)) => *fork = Err(Status::skipped(reason)),
                Err(_) => {}
            }
        }
        let finish = |at: usize, mut folded: pagefile::Folded<_>| {
            let figures = task.finish(subjects[at], &forks[at], folded.fold, &mut folded.findings);
            let is_clean = folded.findings == Findings::default();
            (
                figures.filter(|_| folded.findings.problems.is_empty()),
                (!is_clean).then(|| Box::new(folded.findings)),
            )
        };
        let (results, io) = scan_forks(&forks, &job.scan, |at| task.fold(subjects[at]), finish)?;
        self.add_io(Some(io).filter(|_| !forks.is_empty()));
        let mut results = results.into_iter();
        self.report.rows.reserve_exact(targets.len());
        for target in targets {
            let result = target.fork.is_ok().then(|| results.next()).flatten();
            let (figures, findings) = result.unwrap_or_default();
            self.add_row(target, figures, findings.map(|it| *it).unwrap_or_default());
        }
        Ok(self.finish())
    }
}
