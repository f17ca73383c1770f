//! Finding the files of a selected relation, or the reason why it cannot be read.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use datadir::{DataDir, Entry, Persistence};
use pagefile::{Findings, Fork, ForkKind, Oid, Problem, ProblemKind, Problems};

use crate::{Status, Subject};

/// A relation or file that was selected and is not yet a row of the report.
pub(crate) struct Target {
    pub subject: Subject,
    pub size: u64,
    /// The main fork, or the status that explains why it is not read.
    pub fork: Result<Arc<Fork>, Status>,
    /// Additional forks that a job has added. They are read even if the main fork is not.
    pub side_forks: Vec<Arc<Fork>>,
    /// The findings so far. Any problem here gives the row the status "damaged".
    pub findings: Findings,
    /// Whether the target only gets a row if `findings` has a problem.
    pub is_hidden_if_sound: bool,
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
}

pub(crate) fn target(dir: &DataDir, entry: &Arc<Entry>) -> Target {
    let (subject, fork) = (Subject::Relation(Arc::clone(entry)), dir.fork(entry, ForkKind::Main));
    if entry.persistence == Persistence::Temporary {
        let reason =
            "it is a temporary relation, whose pages are private to one session".to_owned();
        let size = fork.map_or(0, |fork| fork.size());
        return Target { size, ..Target::new(subject, Err(Status::skipped(reason))) };
    }
    let fork = fork.map_err(|error| without_file(dir, entry, &error));
    Target::new(subject, fork.and_then(|fork| check_length(entry, fork)).map(Arc::new))
}

/// Returns whether a table has fewer blocks than `relpages` says. That does not prove a loss,
/// because statistics that were restored from a dump can describe other data.
pub(crate) fn is_shorter_than_expected(entry: &Entry, fork: &Fork) -> bool {
    // `VACUUM FULL pg_class` leaves that table's own `relpages` as it was (`copy_table_data`).
    const PG_CLASS: Oid = 1259;
    fork.block_count() < entry.estimated_pages
        && entry.oid != PG_CLASS
        && entry.kind.is_table()
        && entry.persistence == Persistence::Permanent
}

/// Adds a doubt if a table seems to have lost its end. A table's file does not record its length. A
/// running server can truncate a table at any block, so a copy of a running server is only suspect
/// if the table is empty or ends at a segment boundary.
fn check_length(entry: &Entry, fork: Fork) -> Result<Fork, Status> {
    let (blocks, expected) = (fork.block_count(), entry.estimated_pages);
    let is_suspect = is_shorter_than_expected(entry, &fork)
        && (blocks % fork.layout().segment_blocks() == 0 || !fork.may_have_changed());
    match blocks {
        _ if !is_suspect => Ok(fork),
        0 if fork.may_have_changed() => Err(Status::skipped(
            "its file is empty: it may have been truncated or rewritten since the last checkpoint"
                .into(),
        )),
        _ => Ok(fork.with_doubt(format_args!(
            "it has {blocks} blocks, but pg_class says {expected}: the rest may be lost"
        ))),
    }
}

/// Returns the status of a relation whose main fork cannot be opened.
fn without_file(dir: &DataDir, entry: &Entry, error: &io::Error) -> Status {
    let (kind, message) = match (&entry.tablespace.unreachable, error.kind()) {
        (Some(why), _) => (
            ProblemKind::Tablespace,
            format!("its tablespace {} cannot be reached ({why})", entry.tablespace.name),
        ),
        (None, io::ErrorKind::NotFound) if !dir.cluster().consistent => {
            return Status::skipped(match entry.persistence {
                Persistence::Unlogged => {
                    "it is an unlogged relation, and base backups leave those out".into()
                }
                _ => {
                    "it has no file: it was created, dropped or rewritten while the copy was taken"
                        .into()
                }
            });
        }
        (None, io::ErrorKind::NotFound) => (ProblemKind::Missing, "the file is missing".to_owned()),
        (None, _) => (ProblemKind::of_io(error), error.to_string()),
    };
    let path = dir.files().full_path(entry.path.as_deref().unwrap_or("".as_ref()));
    Status::Damaged(Problem::of_file(path, message).with_kind(kind).into())
}
