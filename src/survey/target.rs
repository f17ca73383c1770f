//! From an entry of the catalogs to its files, or to the reason why they are not to be read.

use std::io;
use std::sync::Arc;

use datadir::{DataDir, Entry, Persistence};
use pagefile::{Fork, ForkKind, Problem};

use crate::{Status, Subject};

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

pub(crate) fn target(dir: &DataDir, entry: &Arc<Entry>) -> Target {
    let (subject, fork) = (Subject::Relation(Arc::clone(entry)), dir.fork(entry, ForkKind::Main));
    if entry.persistence == Persistence::Temporary {
        let reason = "a temporary relation, whose pages only its own session has".to_owned();
        let size = fork.map_or(0, |fork| fork.size());
        return Target { subject, size, fork: Err(Status::skipped(reason)) };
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
    let message = match (&entry.tablespace.unreachable, error.kind()) {
        (Some(why), _) => format!(
            "its tablespace {} cannot be reached ({why}); if that was copied elsewhere, give \
             --tablespace-mapping",
            entry.tablespace.name
        ),
        (None, io::ErrorKind::NotFound) if !dir.cluster().consistent => {
            return Status::skipped(match entry.persistence {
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
