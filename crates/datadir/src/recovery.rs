//! The stage that replays a copy's WAL, if the copy needs that and has it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use backups::{Backup, WalFiles};
use pagefile::{Cluster, ControlFile, FileSpan, Problem, ProblemKind};
use wal::{ReplayError, Unapplied, WalSource};

use crate::error::OpenCause;

/// Whether to replay the WAL of a copy that was not shut down. Nothing is ever written to the copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WalReplay {
    /// Replay it if it is there. Otherwise read the files as they are.
    #[default]
    Auto,
    /// Replay it, and fail with [`OpenCause::NoWal`] if it is not there.
    On,
    /// Read the files as they are.
    Off,
}

/// What became of a copy's WAL.
#[derive(Clone, Debug)]
pub enum Recovery {
    /// The cluster was shut down.
    NotNeeded,
    /// It was not replayed, for this reason. That is no damage.
    NotReplayed(String),
    /// It is damaged or too short. The problem is among the copy's `archive_problems`.
    Broken(Problem),
    /// It was replayed.
    Replayed {
        /// The fault at which the WAL of a crash copy ended, if more WAL follows it.
        early_end: Option<Problem>,
        /// The relations whose pages are not exact, ordered by path.
        unapplied: Vec<Unapplied>,
    },
}

impl Recovery {
    /// Whether replay could not apply some records of the relation whose first segment is `path`.
    pub fn is_partial(&self, path: &Path) -> bool {
        let Self::Replayed { unapplied, .. } = self else { return false };
        unapplied.binary_search_by(|it| it.path.as_path().cmp(path)).is_ok()
    }
}

/// How to recover one copy.
pub(crate) struct Recover<'a> {
    pub mode: WalReplay,
    pub wal_dir: Option<&'a Path>,
    pub options: &'a backups::Options,
    pub has_server: bool,
}

struct Source(Box<dyn WalFiles>);

impl WalSource for Source {
    fn names(&self) -> io::Result<Vec<String>> {
        self.0.names()
    }

    fn open(&self, name: &str) -> io::Result<FileSpan> {
        self.0.open(name)
    }
}

impl Recover<'_> {
    /// After a replay, `backup` has the replayed files and `cluster` describes them.
    pub fn run(&self, backup: &mut Backup, cluster: &mut Cluster) -> Result<Recovery, OpenCause> {
        if cluster.consistent {
            return Ok(Recovery::NotNeeded);
        } else if self.mode == WalReplay::Off {
            return self.not_replayed("replay was switched off");
        } else if self.has_server {
            return self.not_replayed("a server is running on it");
        }
        let wal =
            Source(backup.wal(self.wal_dir, self.options).map_err(|error| self.in_wal_dir(error))?);
        // A repository cannot restore a backup whose WAL it has lost.
        let is_required = backup.wal_archive.is_some() && self.mode != WalReplay::On;
        if !is_required && wal.names().is_ok_and(|names| names.is_empty()) {
            return self.not_replayed("no WAL was found with it");
        }
        let place = self.wal_dir.map(PathBuf::from).or(backup.wal_archive.clone());
        let place = place.unwrap_or_else(|| backup.files.full_path("pg_wal".as_ref()));
        let fault = |path: &Path, why: &dyn std::fmt::Display| {
            Problem::of_file(path, why).of_kind(ProblemKind::Wal)
        };
        let problem =
            match wal::replay(Arc::clone(&backup.files), cluster, &wal, &self.options.scan) {
                Ok(replayed) => {
                    let control =
                        ControlFile::read_in(&*replayed.files, "global/pg_control".as_ref())?;
                    *cluster = cluster.clone().after_replay(control, replayed.lsn);
                    backup.files = replayed.files;
                    return Ok(Recovery::Replayed {
                        early_end: replayed.early_end.map(|it| fault(&place, &it)),
                        unapplied: replayed.unapplied,
                    });
                }
                Err(error @ ReplayError::Absent { .. }) if is_required => fault(&place, &error),
                Err(error @ (ReplayError::Absent { .. } | ReplayError::Unsupported(_))) => {
                    return self.not_replayed(error);
                }
                Err(ReplayError::TemporaryFile { source, .. }) => {
                    return Err(OpenCause::TemporaryFile(source));
                }
                Err(ReplayError::Start { path, cause, .. }) => fault(&path, &cause),
                Err(ReplayError::Read { name, source, .. }) => match backups::Error::from(source) {
                    backups::Error::Io(error) if error.kind() == io::ErrorKind::Unsupported => {
                        return self.not_replayed(format_args!("{name} cannot be read: {error}"));
                    }
                    backups::Error::Io(error) if error.kind() != io::ErrorKind::OutOfMemory => {
                        fault(&place, &format_args!("{name} cannot be read: {error}"))
                    }
                    other => return Err(other.into()),
                },
                Err(error) => fault(&place, &error),
            };
        backup.problems.push(problem.clone().into());
        Ok(Recovery::Broken(problem))
    }

    fn not_replayed(&self, why: impl ToString) -> Result<Recovery, OpenCause> {
        match self.mode {
            WalReplay::On => Err(OpenCause::NoWal(why.to_string())),
            _ => Ok(Recovery::NotReplayed(why.to_string())),
        }
    }

    /// The message would otherwise seem to be about the copy.
    fn in_wal_dir(&self, error: backups::Error) -> OpenCause {
        match (error, self.wal_dir) {
            (backups::Error::Io(error), Some(path)) => {
                OpenCause::NoWal(format!("{}: {error}", path.display()))
            }
            (error, _) => error.into(),
        }
    }
}
