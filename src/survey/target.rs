//! From an entry of the catalogs to its files, or to the reason why they are not to be read.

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
    /// The main fork, or why it is not to be read.
    pub fork: Result<Arc<Fork>, Status>,
    /// Further forks that a job has added. They are read even if the main fork is not.
    pub side_forks: Vec<Arc<Fork>>,
    /// What has been found so far. Any problem here makes the row a damaged one.
    pub findings: Findings,
    /// Whether it only gets a row if `findings` has a problem.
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

    /// A damaged file that belongs to no relation.
    pub fn damaged_file(path: PathBuf, problems: Problems) -> Self {
        let subject = Subject::File { path, database: None, kind: None, access_method: None };
        Self::new(subject, Err(Status::Damaged(problems)))
    }

    /// The forks to read, the main one first.
    pub fn forks(&self) -> impl Iterator<Item = &Arc<Fork>> {
        self.fork.iter().chain(&self.side_forks)
    }

    /// Reads none of its forks from now on. An earlier reason not to read it is kept.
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
        let reason = "a temporary relation, whose pages only its own session has".to_owned();
        let size = fork.map_or(0, |fork| fork.size());
        return Target { size, ..Target::new(subject, Err(Status::skipped(reason))) };
    }
    let fork = fork.map_err(|error| without_file(dir, entry, &error));
    Target::new(subject, fork.and_then(|fork| check_length(entry, fork)).map(Arc::new))
}

/// Whether a table has fewer blocks than `relpages` says. That is no proof of a loss, because restored
/// statistics can describe other data.
pub(crate) fn is_shorter_than_expected(entry: &Entry, fork: &Fork) -> bool {
    // `VACUUM FULL pg_class` leaves that table's own `relpages` as it was (`copy_table_data`).
    const PG_CLASS: Oid = 1259;
    fork.block_count() < entry.estimated_pages
        && entry.oid != PG_CLASS
        && entry.kind.is_table()
        && entry.persistence == Persistence::Permanent
}

/// A table's file does not record its length. A running server can truncate a table at any block, so
/// its copy is only suspect if it is empty or ends at a segment boundary.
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

fn without_file(dir: &DataDir, entry: &Entry, error: &io::Error) -> Status {
    let (kind, message) = match (&entry.tablespace.unreachable, error.kind()) {
        (Some(why), _) => (
            ProblemKind::Tablespace,
            format!("its tablespace {} cannot be reached ({why})", entry.tablespace.name),
        ),
        (None, io::ErrorKind::NotFound) if !dir.cluster().consistent => {
            return Status::skipped(match entry.persistence {
                Persistence::Unlogged => {
                    "an unlogged relation, which base backups leave out".into()
                }
                _ => "no file: it was made, dropped or rewritten while the copy was taken".into(),
            });
        }
        (None, io::ErrorKind::NotFound) => (ProblemKind::Missing, "the file is missing".to_owned()),
        (None, _) => (ProblemKind::of_io(error), error.to_string()),
    };
    let path = dir.files().full_path(entry.path.as_deref().unwrap_or("".as_ref()));
    Status::Damaged(Problem::of_file(path, message).of_kind(kind).into())
}
