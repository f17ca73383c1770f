//! Finding the forks of a selected relation, or the reason why it cannot be read.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use btree_stats::{AccessMethod, IndexFold};
use datadir::{DataDir, Entry, Persistence, StoredRelation};
use pagefile::{Findings, Fork, ForkKind, MajorVersion, Problem, ProblemKind, Problems};

use crate::selection::Selected;
use crate::{Status, Subject};

/// A relation or file that was selected and is not yet a row of the report.
pub(crate) struct Target {
    pub subject: Subject,
    pub size: u64,
    /// The main fork, or the status that explains why it is not read.
    pub fork: Result<Arc<Fork>, Status>,
    /// The other forks, if the job wants them. They are read even if the main fork is not.
    pub side_forks: Vec<Arc<Fork>>,
    /// The findings so far. Any problem here gives the row the status "damaged".
    pub findings: Findings,
    /// Whether the target only gets a row if `findings` has a problem.
    pub is_hidden_if_sound: bool,
    /// Whether the job's result depends on the pages of the main fork.
    pub is_read: bool,
    /// Whether the job reads all of the main fork, so that its files are compared with the manifest.
    pub is_read_whole: bool,
}

impl Target {
    pub fn new(subject: Subject, fork: Result<Arc<Fork>, Status>) -> Self {
        Self {
            subject,
            size: fork.as_ref().map_or(0, |fork| fork.size()),
            fork,
            side_forks: Vec::new(),
            findings: Findings::default(),
            is_hidden_if_sound: false,
            is_read: false,
            is_read_whole: false,
        }
    }

    /// Returns a target for a damaged file that belongs to no relation.
    pub fn damaged_file(path: PathBuf, problems: Problems) -> Self {
        let subject = Subject::File { path, database: None, kind: None, access_method: None };
        Self::new(subject, Err(Status::Damaged(problems)))
    }

    /// Returns the forks to read, starting with the main fork.
    pub fn forks(&self) -> impl Iterator<Item = &Arc<Fork>> {
        self.fork.iter().chain(&self.side_forks)
    }

    /// Stops any further reading of the target. An earlier reason not to read it is kept.
    pub fn skip(&mut self, reason: String) {
        self.side_forks.clear();
        if self.fork.is_ok() {
            self.fork = Err(Status::skipped(reason));
        }
    }

    /// Returns the target of a relation, with its main fork.
    pub fn of(dir: &DataDir, entry: &Arc<Entry>) -> Self {
        let (subject, fork) =
            (Subject::Relation(Arc::clone(entry)), dir.fork(entry, ForkKind::Main));
        if entry.persistence == Persistence::Temporary {
            let reason = "it is a temporary relation, whose pages are private to one session";
            let size = fork.map_or(0, |fork| fork.size());
            return Self { size, ..Self::new(subject, Err(Status::skipped(reason.to_owned()))) };
        }
        let fork = fork.map_err(|error| without_file(dir, entry, &error));
        Self::new(subject, fork.and_then(|fork| check_length(entry, fork)).map(Arc::new))
    }

    /// Adds the other forks of a relation. Those of an unlogged relation are included, because a
    /// backup contains its init fork.
    pub fn add_side_forks(&mut self, dir: &DataDir) {
        let has_files = |it: &&Arc<Entry>| it.persistence != Persistence::Temporary;
        if let Some(reason) = self.subject.why_opaque() {
            self.skip(reason);
        } else if let Some(entry) = self.subject.entry().filter(has_files).cloned() {
            for kind in entry.side_forks() {
                self.add_fork(dir, kind, dir.fork(&entry, kind));
            }
        }
    }

    /// If the fork could not be opened, this records the error instead.
    fn add_fork(&mut self, dir: &DataDir, kind: ForkKind, fork: io::Result<Fork>) {
        let error = match fork {
            Ok(fork) => return self.side_forks.push(Arc::new(fork)),
            Err(error) => error,
        };
        let main = dir.files().full_path(self.subject.path().unwrap_or("".as_ref()));
        let mut problem = Problem::of_file(kind.path(&main), &error);
        (problem.fork, problem.kind) = (kind, ProblemKind::of_io(&error));
        match problem.kind {
            ProblemKind::Missing => self.findings.push(problem, dir.cluster().trust),
            _ => self.findings.problems.push(problem),
        }
    }

    /// Returns a target for each relation file of the selected databases that the catalogs do not
    /// mention, so that a damaged catalog cannot hide anything. There are none unless `selected`
    /// has the paths of the other relations.
    pub fn uncataloged(dir: &DataDir, selected: &Selected) -> Vec<Self> {
        let Some(other_paths) = &selected.other_paths else { return Vec::new() };
        let paths = selected.entries.iter().filter_map(|entry| entry.path.as_ref());
        let named: HashSet<_> = paths.chain(other_paths).map(|path| path.as_os_str()).collect();
        let databases: HashMap<_, _> =
            selected.databases.iter().map(|it| (it.database.oid, &it.database)).collect();

        let (stored, unlisted) = dir.stored_relations();
        // The files in such a directory cannot be checked, so the result must not be "no damage".
        let unlisted = unlisted.listed().iter().cloned().map(|mut problem| {
            problem.message = format!("the directory cannot be listed: {}", problem.message);
            Self::damaged_file(problem.path.clone(), problem.into())
        });
        let open = |stored: &StoredRelation| {
            let database = stored.database.and_then(|oid| databases.get(&oid).copied().cloned());
            let is_wanted =
                database.as_ref().map_or(!selected.is_narrowed, |it| !it.is_half_dropped);
            let path = stored.path.clone();
            let subject = Subject::File { path, database, kind: None, access_method: None };
            is_wanted.then(|| Self::of_files(dir, subject, stored))
        };
        let others = stored.iter().filter(|it| !named.contains(it.path.as_os_str()));
        unlisted.chain(others.filter_map(open)).collect()
    }

    fn of_files(dir: &DataDir, subject: Subject, stored: &StoredRelation) -> Self {
        let mut target = Self::new(subject, Err(Status::skipped("it has no files".into())));
        for kind in [ForkKind::Main].into_iter().chain(stored.side_forks()) {
            match dir.stored_fork(stored, kind) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                fork => target.add_fork(dir, kind, fork),
            }
        }
        // The first fork that exists takes the place of the main fork, whatever its kind.
        if !target.side_forks.is_empty() {
            let first = target.side_forks.remove(0);
            (target.size, target.fork) = (first.size(), Ok(first));
        }
        Self { is_hidden_if_sound: true, ..target }
    }

    /// Returns the lists of problems: those of opening the main fork, and those of reading.
    pub fn problems(&self) -> impl Iterator<Item = &Problems> {
        let of_opening = match &self.fork {
            Err(Status::Damaged(problems)) => Some(problems),
            _ => None,
        };
        of_opening.into_iter().chain([&self.findings.problems])
    }

    pub fn is_damaged(&self) -> bool {
        self.problems().any(|it| !it.is_empty())
    }

    /// Turns the problems that a running server can explain into doubts, and returns them. Call
    /// this when the WAL has turned out to end too early.
    pub fn excuse(&mut self) -> Problems {
        use ProblemKind::{InvalidPage, PageChecksum, Tablespace, Unreadable};
        if let Err(Status::Damaged(problems)) = &self.fork
            && ![Unreadable, Tablespace, InvalidPage, PageChecksum]
                .iter()
                .any(|&it| problems.has_certain(it))
        {
            let reason = match self.subject {
                Subject::Relation(_) if problems.has_kind(ProblemKind::Missing) => Some(
                    "it has no file; it may have been dropped or rewritten after the end of the WAL".to_owned(),
                ),
                Subject::Database(_) => {
                    Some(format!("its catalogs may have changed after the end of the WAL: {problems}"))
                }
                _ => None,
            };
            reason.into_iter().for_each(|reason| self.fork = Err(Status::skipped(reason)));
        }
        let excused = self.findings.excuse();
        self.findings.doubts.append(excused.clone());
        excused
    }
}

/// Skips a table whose rows may be in another file, which only the WAL would lead to.
fn check_length(entry: &Entry, fork: Fork) -> Result<Fork, Status> {
    let had_rows = entry.kind.is_table() && entry.estimated_pages > 0;
    let is_logged = entry.persistence == Persistence::Permanent;
    match fork.block_count() {
        0 if had_rows && is_logged && !fork.trust().is_exact() => Err(Status::skipped(
            "its file is empty: it may have been truncated or rewritten since the last checkpoint"
                .into(),
        )),
        _ => Ok(fork),
    }
}

/// The reason to skip a relation that has no file in a copy that is not exact.
pub(super) const NO_FILE: &str =
    "it has no file, and only the WAL could show whether it was dropped or rewritten";

/// Returns the status of a relation whose main fork cannot be opened.
fn without_file(dir: &DataDir, entry: &Entry, error: &io::Error) -> Status {
    let (kind, message) = match (&entry.tablespace.unreachable, error.kind()) {
        (Some(why), _) => (
            ProblemKind::Tablespace,
            format!("its tablespace {} cannot be reached ({why})", entry.tablespace.name),
        ),
        (None, io::ErrorKind::NotFound) if !dir.cluster().trust.is_exact() => {
            return Status::skipped(match entry.persistence {
                Persistence::Unlogged => {
                    "it is an unlogged relation, and base backups leave those out".into()
                }
                _ => NO_FILE.into(),
            });
        }
        (None, io::ErrorKind::NotFound) => (ProblemKind::Missing, "the file is missing".to_owned()),
        (None, _) => (ProblemKind::of_io(error), error.to_string()),
    };
    let path = dir.files().full_path(entry.path.as_deref().unwrap_or("".as_ref()));
    Status::Damaged(Problem::of_file(path, message).with_kind(kind).into())
}

/// Returns an empty fold for the index, or the reason why it has no statistics.
pub(crate) fn index_fold(subject: &Subject, version: MajorVersion) -> Result<IndexFold, String> {
    match subject.entry().map(|entry| entry.index.as_deref()) {
        Some(None) => return Err("pg_index has no row for it".to_owned()),
        Some(Some(index)) if !index.valid => {
            return Err(
                "the index is invalid: its concurrent build failed or had not finished".into()
            );
        }
        _ => subject.why_opaque().map_or(Ok(()), Err)?,
    }
    let method = subject.index_method().unwrap_or(AccessMethod::Other);
    IndexFold::new(method, version).ok_or_else(|| {
        match (subject.entry(), subject.access_method()) {
            (None, _) if method == AccessMethod::Other => {
                "its access method is not built into PostgreSQL".to_owned()
            }
            (_, name) => {
                format!("there are no statistics for {} indexes", name.unwrap_or("such".into()))
            }
        }
    })
}
