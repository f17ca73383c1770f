//! What every job does first and last: finding its relations' files, and making rows of the findings.

mod one;
mod target;
mod task;

use std::sync::Arc;

use datadir::{Columns, DataDir, Entry, Kind};
use pagefile::{Findings, IoReport, parallel};

pub(crate) use self::target::{Target, target};
pub(crate) use self::task::Task;
use crate::input::Source;
use crate::selection::{Selected, Visit};
use crate::{Error, Job, Report, Row, Status, Subject, warnings};

/// The kinds of relation that a job is for.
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

/// A job under way: its report, and the relations that are yet to become rows.
pub(crate) struct Survey<T> {
    pub targets: Vec<Target>,
    pub report: Report<T>,
    /// For a job on one relation: that, and all that it brings along.
    pub selected: Vec<Arc<Entry>>,
    threads: usize,
}

impl<T> Survey<T> {
    pub fn new(job: &Job<'_>, wanted: Wanted, columns: Columns) -> Result<Self, Error> {
        let mut survey = Self::empty(job);
        match &job.input.source {
            Source::File(file) => survey.add_file(job, file, wanted)?,
            Source::Cluster(dir) => {
                let selected = job.select(dir, columns)?;
                if job.selection.has_patterns()
                    && !selected.entries.iter().any(|it| wanted.has(it.kind))
                {
                    let what = match wanted {
                        Wanted::Indexes => "index",
                        Wanted::Tables => "table",
                        Wanted::All => "relation",
                    };
                    survey.report.warnings.push(format!("no {what} is among what was selected"));
                }
                survey.add_selected(dir, selected, wanted);
            }
        }
        Ok(survey)
    }

    pub fn empty(job: &Job<'_>) -> Self {
        let (cluster, warnings) = (job.input.cluster().cloned(), job.input.warnings.clone());
        let report =
            Report { cluster, rows: Vec::new(), partitioned: Vec::new(), warnings, io: None };
        Self { targets: Vec::new(), report, selected: Vec::new(), threads: job.scan.most_threads() }
    }

    pub fn add_selected(&mut self, dir: &DataDir, selected: Selected, wanted: Wanted) {
        for problems in dir.archive_problems() {
            let path = problems.listed()[0].path.clone();
            let subject = Subject::File { path, database: None, kind: None, access_method: None };
            self.targets.push(Target::new(subject, Err(Status::Damaged(problems.clone()))));
        }
        let unused = selected.unused_exclusions.iter();
        self.report.warnings.extend(unused.map(|it| format!("--exclude {it} excludes nothing")));
        if let status @ Status::Damaged(_) = self.judge("", true, selected.shared) {
            self.targets.push(Target::new(Subject::Database(None), Err(status)));
        }
        for visit in selected.databases {
            let target = self.unread_database(visit);
            self.targets.extend(Some(target).filter(|it| !matches!(it.fork, Err(Status::Ok))));
        }
        let entries = selected.entries.into_iter().filter(|entry| wanted.has(entry.kind));
        let (partitioned, mut stored): (_, Vec<_>) =
            entries.partition(|it| it.kind.is_partitioned());
        // Rows are large. In this order, sorting them has little to move.
        stored.sort_by(|a, b| Subject::order_of(a).cmp(&Subject::order_of(b)));
        self.report.partitioned = partitioned;
        self.targets.extend(parallel::map(&stored, self.threads, |entry| target(dir, entry)));
    }

    fn unread_database(&mut self, Visit { database, is_readable, findings }: Visit) -> Target {
        let is_half_dropped = database.is_half_dropped;
        let subject = Subject::Database(Some(database));
        let status = if is_half_dropped {
            Status::skipped("its DROP DATABASE was interrupted; drop it again".to_owned())
        } else {
            self.judge(&format!("{subject}: "), is_readable, findings)
        };
        Target::new(subject, Err(status))
    }

    /// Doubts become warnings, which begin with `about`.
    fn judge(&mut self, about: &str, has_result: bool, findings: Findings) -> Status {
        self.report.warnings.extend(warnings::of_doubts(about, &findings.doubts));
        match findings.doubts.listed().last() {
            _ if !findings.problems.is_empty() => Status::Damaged(findings.problems),
            Some(doubt) if !has_result => Status::skipped(format!(
                "it may have changed while the copy was taken: {}",
                doubt.message
            )),
            _ => Status::Ok,
        }
    }

    /// Makes the row of a relation that was read.
    pub fn add_row(&mut self, target: Target, figures: Option<T>, findings: Findings) {
        let Target { subject, size, fork } = target;
        let status = match fork {
            Err(Status::Skipped { .. }) if !findings.problems.is_empty() => {
                Status::Damaged(findings.problems)
            }
            Err(status) => status,
            Ok(_) if findings.doubts.is_empty() => self.judge("", true, findings),
            Ok(_) => {
                let about = subject.entry().map(|entry| format!("{entry}: ")).unwrap_or_default();
                self.judge(&about, figures.is_some(), findings)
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

    pub fn finish(self) -> Report<T> {
        let mut report = self.report;
        report.rows.sort_by(|a, b| a.subject.order().cmp(&b.subject.order()));
        report.partitioned.sort_by_cached_key(|it| {
            (it.database.as_ref().map(|it| it.name.clone()), it.schema.clone(), it.name.clone())
        });
        report
            .warnings
            .extend(report.io.iter().flat_map(|io| &io.fallbacks).map(|it| it.to_string()));
        report
    }
}
