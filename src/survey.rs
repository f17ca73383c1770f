//! What every job does first and last: finding its relations' files, and making rows of the findings.

use std::io;
use std::sync::Arc;

use btree_stats::{PageOwner, scan_index};
use datadir::{Columns, DataDir, Entry, Kind, Persistence};
use pagefile::{Findings, Fold, Fork, IoReport, Problem, Relation, scan_forks};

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

/// A row to be.
pub(crate) struct Target {
    pub subject: Subject,
    pub size: u64,
    /// The main fork, or why it is not to be read.
    pub fork: Result<Arc<Fork>, Status>,
}

impl Target {
    pub fn new(subject: Subject, fork: Result<Arc<Fork>, Status>) -> Self {
        Self { subject, size: fork.as_ref().map_or(0, |fork| fork.size()), fork }
    }
}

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

/// A job under way: its report, and the relations that are yet to become rows.
pub(crate) struct Survey<T> {
    pub targets: Vec<Target>,
    pub report: Report<T>,
    /// For a job on one relation: that, and all that it brings along.
    pub selected: Vec<Arc<Entry>>,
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

    /// For a job on one relation, which a pattern must match by its own name.
    pub fn of_one(
        job: &Job<'_>,
        wanted: Wanted,
        columns: Columns,
    ) -> Result<(Self, Target), Error> {
        job.input.check_random_access()?;
        let mut survey = Self::empty(job);
        let target = match &job.input.source {
            Source::File(file) => {
                survey.add_file(job, file, wanted)?;
                survey.targets.remove(0)
            }
            Source::Cluster(_) if !job.selection.has_patterns() => {
                return Err(Error::NotOne(Vec::new()));
            }
            Source::Cluster(dir) => {
                let faults = dir.archive_problems().iter().map(ToString::to_string);
                survey.report.warnings.extend(faults);
                let mut selected = job.select(dir, columns)?;
                if let [other] = &selected.named[..]
                    && !wanted.has(other.kind)
                {
                    let wanted = if wanted == Wanted::Tables { "a table" } else { "an index" };
                    return Err(Error::WrongKind { relation: other.to_string(), wanted });
                }
                selected.named.retain(|entry| wanted.has(entry.kind));
                survey.selected.clone_from(&selected.entries);
                let partitions = selected.entries.iter().filter(|it| {
                    it.ancestors().any(|it| selected.named.iter().any(|one| Arc::ptr_eq(it, one)))
                });
                match &selected.named[..] {
                    [one] if !one.kind.is_partitioned() => target(dir, one),
                    [_] => {
                        return Err(Error::NotOne(partitions.map(|it| it.to_string()).collect()));
                    }
                    named => match selected.databases.into_iter().find(|it| !it.is_readable) {
                        Some(visit) if named.is_empty() => survey.unread_database(visit),
                        _ => {
                            return Err(Error::NotOne(
                                named.iter().map(|it| it.to_string()).collect(),
                            ));
                        }
                    },
                }
            }
        };
        Ok((survey, target))
    }

    pub fn empty(job: &Job<'_>) -> Self {
        let (cluster, warnings) = (job.input.cluster().cloned(), job.input.warnings.clone());
        let report =
            Report { cluster, rows: Vec::new(), partitioned: Vec::new(), warnings, io: None };
        Self { targets: Vec::new(), report, selected: Vec::new() }
    }

    pub fn add_file(
        &mut self,
        job: &Job<'_>,
        file: &Relation,
        wanted: Wanted,
    ) -> Result<(), Error> {
        if !job.selection.is_everything() {
            return Err(Error::NoNames(file.path().to_owned()));
        }
        let (mut kind, mut access_method, mut fork) = (None, None, Ok(file.storage()));
        match (PageOwner::read(file, &job.scan)?, wanted) {
            (Some(PageOwner::Index(_)), Wanted::Tables) => {
                return Err(Error::NotATable(file.path().to_owned()));
            }
            (Some(PageOwner::Index(method)), _) => {
                (kind, access_method) = (Some(Kind::Index), Some(method));
            }
            (_, Wanted::Indexes) => {
                // It is something else, which is an error, or its first page is lost.
                let scan = scan_index(file, &job.scan)?;
                (kind, fork) = (Some(Kind::Index), Err(self.judge("", false, scan.findings)));
                self.add_io(scan.io);
            }
            (Some(PageOwner::Sequence), _) => kind = Some(Kind::Sequence),
            (Some(_), _) | (None, Wanted::Tables) => kind = Some(Kind::Table),
            (None, Wanted::All) => {}
        }
        let path = file.relative_path().unwrap_or(file.path()).to_owned();
        let subject = Subject::File { path, database: None, kind, access_method };
        self.targets.push(Target { subject, size: file.fork().size(), fork });
        Ok(())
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
        for entry in selected.entries.iter().filter(|entry| wanted.has(entry.kind)) {
            if entry.kind.is_partitioned() {
                self.report.partitioned.push(Arc::clone(entry));
            } else {
                self.targets.push(target(dir, entry));
            }
        }
    }

    fn unread_database(&mut self, Visit { database, is_readable, findings }: Visit) -> Target {
        let is_half_dropped = database.is_half_dropped;
        let subject = Subject::Database(Some(database));
        let status = if is_half_dropped {
            Status::Skipped("its DROP DATABASE was interrupted; drop it again".to_owned())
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
            Some(doubt) if !has_result => Status::Skipped(format!(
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
            Err(Status::Skipped(_)) if !findings.problems.is_empty() => {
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
            (Some(earlier), Some(io)) => earlier.add(io),
            (earlier, io) => *earlier = earlier.take().or(io),
        }
    }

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
                Ok(Err(reason)) => *fork = Err(Status::Skipped(reason)),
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

pub(crate) fn target(dir: &DataDir, entry: &Arc<Entry>) -> Target {
    let (subject, fork) = (Subject::Relation(Arc::clone(entry)), dir.fork(entry, None));
    if entry.persistence == Persistence::Temporary {
        let reason = "a temporary relation, whose pages only its own session has".to_owned();
        let size = fork.map_or(0, |fork| fork.size());
        return Target { subject, size, fork: Err(Status::Skipped(reason)) };
    }
    let fork = fork.map_err(|error| without_file(dir, entry, &error));
    Target::new(subject, fork.and_then(|fork| check_length(entry, fork)).map(Arc::new))
}

/// A table's file does not know its length. Where it is empty or ends with a segment, `relpages` is the
/// only witness, and no sure one: restored statistics can be those of other data.
fn check_length(entry: &Entry, fork: Fork) -> Result<Fork, Status> {
    let (blocks, expected) = (fork.block_count(), entry.estimated_pages);
    let is_suspect = blocks < expected
        && blocks % fork.layout().segment_blocks() == 0
        && entry.kind.is_table()
        && entry.persistence == Persistence::Permanent;
    match blocks {
        _ if !is_suspect => Ok(fork),
        0 if fork.may_have_changed() => Err(Status::Skipped(
            "its file is empty: it may have been truncated, dropped or rewritten since the catalogs were written".into(),
        )),
        _ => Ok(fork.with_doubt(format_args!(
            "it has {blocks} blocks, but had {expected} when last vacuumed or analyzed: the rest may be lost"
        ))),
    }
}

fn without_file(dir: &DataDir, entry: &Entry, error: &io::Error) -> Status {
    let message = match (&entry.tablespace.unreachable, error.kind()) {
        (Some(why), _) => format!(
            "its tablespace {} cannot be reached ({why}); if that was copied elsewhere, give \
             --tablespace-mapping",
            entry.tablespace.name
        ),
        (None, io::ErrorKind::NotFound) if !dir.cluster().consistent => {
            return Status::Skipped(match entry.persistence {
                Persistence::Unlogged => {
                    "an unlogged relation, which base backups leave out".into()
                }
                _ => "no file: it was made, dropped or rewritten while the copy was taken".into(),
            });
        }
        (None, io::ErrorKind::NotFound) => "the file is missing".to_owned(),
        (None, _) => error.to_string(),
    };
    let path = dir.files().full_path(entry.path.as_deref().unwrap_or("".as_ref()));
    Status::Damaged(Problem::of_file(path, message).into())
}
