//! A job in progress, and how its targets become the rows of a report.

use std::mem;
use std::sync::Arc;

use datadir::Entry;
use pagefile::{Findings, IoReport, Problem, ProblemKind};

use super::target::Target;
use crate::{Job, Report, Row, Status, WarningKind, warnings};

/// A job in progress: its report so far, and the targets that are not yet rows.
pub(crate) struct Survey<T> {
    pub targets: Vec<Target>,
    pub report: Report<T>,
    /// In a job for one relation, this is that relation with its indexes, partitions and TOAST
    /// table.
    pub selected: Vec<Arc<Entry>>,
    pub(super) threads: usize,
}

impl<T> Survey<T> {
    pub fn empty(job: &Job<'_>) -> Self {
        let mut report = Report::new(job.input);
        report.add_warnings(job.input.typed_warnings().iter().cloned());
        Self { targets: Vec::new(), report, selected: Vec::new(), threads: job.scan.max_threads() }
    }

    /// Returns the status that follows from the findings. Doubts, which are signs of damage that
    /// can have a harmless cause, become warnings that start with `prefix`.
    pub(super) fn judge(&mut self, prefix: &str, has_result: bool, findings: Findings) -> Status {
        self.report.add_warnings(warnings::of_doubts(prefix, &findings.doubts));
        // A page that is newer than the end of the WAL shows that replay was not complete.
        let is_past_wal = |doubt: &Problem| doubt.kind == ProblemKind::Wal && doubt.block.is_some();
        if let Some(cluster) = &mut self.report.cluster {
            cluster.consistent &= !findings.doubts.listed().iter().any(is_past_wal);
        }
        match findings.doubts.listed().last() {
            _ if !findings.problems.is_empty() => Status::Damaged(findings.problems),
            Some(doubt) if !has_result => Status::skipped(format!(
                "it may have changed while the copy was taken: {}",
                doubt.message
            )),
            _ => Status::Ok,
        }
    }

    /// Adds the row of a target. The `later` findings are appended to the target's own.
    pub fn add_row(&mut self, target: Target, figures: Option<T>, later: Findings) {
        let Target { subject, size, fork, mut findings, .. } = target;
        findings.append(later);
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
        self.report.rows.push(Row { subject, size, status, figures });
    }

    pub fn add_io(&mut self, io: Option<IoReport>) {
        match (&mut self.report.io, io) {
            (Some(earlier), Some(io)) => *earlier += io,
            (earlier, io) => *earlier = earlier.take().or(io),
        }
    }

    /// Makes the rows of all targets. `figures` is called for each in order, with its position.
    pub fn finish_with(
        mut self,
        mut figures: impl FnMut(usize, &Target) -> Option<T>,
    ) -> Report<T> {
        self.report.rows.reserve_exact(self.targets.len());
        for (position, target) in mem::take(&mut self.targets).into_iter().enumerate() {
            let figures = figures(position, &target);
            if !target.is_hidden_if_sound || !target.findings.problems.is_empty() {
                self.add_row(target, figures, Findings::default());
            }
        }
        self.finish()
    }

    /// Sorts the rows and returns the report. The job must have added its rows already.
    pub fn finish(self) -> Report<T> {
        let mut report = self.report;
        report.rows.sort_by(|a, b| a.subject.order().cmp(&b.subject.order()));
        report.partitioned.sort_by_cached_key(|it| {
            (it.database.as_ref().map(|it| it.name.clone()), it.schema.clone(), it.name.clone())
        });
        for fallback in report.io.as_ref().map(|io| io.fallbacks.clone()).unwrap_or_default() {
            report.warn(WarningKind::IoFallback, fallback);
        }
        report
    }
}
