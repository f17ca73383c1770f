//! Replays the WAL of a copy, if the copy needs replay and its WAL is available.

use std::io;
use std::path::Path;
use std::sync::Arc;

use pagefile::span::TemporarySpace;
use pagefile::{Cluster, ControlFile, Problem, ProblemKind, Warning, WarningKind};
use wal::{PartlyReplayed, ReplayError, Replayed, WalProblem, WalSource};

use crate::error::OpenCause;
use crate::options::{OpenOptions, WalReplay};
use crate::source::Backup;

/// What replay has to tell besides the trust that it gave the cluster.
#[derive(Debug, Default)]
pub(crate) struct ReplayOutcome {
    pub why_not: Option<String>,
    pub damage: Option<Problem>,
    /// The relations whose pages may be out of date, ordered by path.
    pub partly_replayed: Vec<PartlyReplayed>,
}

impl OpenOptions {
    /// After a replay, `backup` has the replayed files and `cluster` describes them.
    pub(crate) fn recover(
        &self,
        backup: &mut Backup,
        cluster: &mut Cluster,
        has_server: bool,
    ) -> Result<ReplayOutcome, OpenCause> {
        let replay = match self.wal {
            _ if cluster.trust.is_exact() => ReplayOutcome::default(),
            WalReplay::Off => self.not_replayed("replay was switched off")?,
            _ if has_server => self.not_replayed("a server is running on it")?,
            _ => self.replay(backup, cluster)?,
        };
        backup.warnings.extend(match (&replay.damage, &replay.why_not) {
            (Some(problem), _) if cluster.trust.is_exact() => {
                let message = format!(
                    "{problem}; replay stopped there, as it would on a server, but more WAL \
                     follows, so transactions are probably lost"
                );
                Some(Warning::new(WarningKind::Doubt(problem.kind), message))
            }
            // The problem also gets a row, but a job that cannot read the catalogs has no rows.
            (Some(problem), _) => Warning::of_missing_replay(cluster, problem)
                .map(|warning| Warning::new(WarningKind::Damage(problem.kind), warning)),
            (None, why) => why.as_ref().and_then(|why| Warning::of_missing_replay(cluster, why)),
        });
        Ok(replay)
    }

    fn replay(
        &self,
        backup: &mut Backup,
        cluster: &mut Cluster,
    ) -> Result<ReplayOutcome, OpenCause> {
        let wal = backup.wal(self).map_err(|error| match (error, &self.wal_dir) {
            // Without the path, the message would seem to be about the copy.
            (OpenCause::Io(error), Some(path)) => {
                OpenCause::CannotReplay(format!("{}: {error}", path.display()))
            }
            (error, _) => error,
        })?;
        // For a backup in a repository, missing WAL is damage: the backup cannot be restored.
        let is_required = backup.wal_archive.is_some() && self.wal != WalReplay::On;
        match wal.names() {
            Ok(names) if names.is_empty() && !is_required => {
                return self.not_replayed("no WAL was found with it");
            }
            // The repository's WAL archive cannot be opened, so no WAL file can be found.
            Err(error) if self.wal == WalReplay::On && backup.wal_archive.is_some() => {
                return self.not_replayed(error);
            }
            _ => {}
        }
        let archive = backup.wal_archive.iter().flatten().next();
        let place = self.wal_dir.clone().or(archive.map(|it| it.folder.clone()));
        let place = place.unwrap_or_else(|| backup.files.full_path("pg_wal".as_ref()));
        let problem_at = |path: &Path, why: &dyn std::fmt::Display| {
            Problem::of_file(path, why).with_kind(ProblemKind::Wal)
        };
        let result = wal::replay(Arc::clone(&backup.files), cluster, &wal, &self.scan);
        if self.wal == WalReplay::On
            && let Some(problem) = missing_file(&result)
        {
            return self.not_replayed(problem);
        }
        let problem = match result {
            Ok(replayed) => {
                let control = ControlFile::read_in(&*replayed.files, "global/pg_control".as_ref())?;
                *cluster = cluster.clone().after_replay(control, replayed.lsn);
                backup.files = replayed.files;
                return Ok(ReplayOutcome {
                    why_not: None,
                    damage: replayed.early_end.map(|it| problem_at(&place, &it)),
                    partly_replayed: replayed.partly_replayed,
                });
            }
            Err(error @ ReplayError::NoWal { .. }) if is_required => problem_at(&place, &error),
            Err(error @ (ReplayError::NoWal { .. } | ReplayError::Unsupported(_))) => {
                return self.not_replayed(error);
            }
            Err(ReplayError::TemporaryFile { source, .. }) => {
                return Err(OpenCause::TemporaryFile(TemporarySpace(source)));
            }
            Err(ReplayError::InvalidStart { path, cause, .. }) => problem_at(&path, &cause),
            Err(ReplayError::Read { name, source, .. }) => {
                let error = OpenCause::from(source).into_file_error()?;
                let why = format!("{name} cannot be read: {error}");
                if error.kind() == io::ErrorKind::Unsupported {
                    return self.not_replayed(why);
                }
                problem_at(&place, &why)
            }
            Err(error) => problem_at(&place, &error),
        };
        backup.problems.push(problem.clone().into());
        Ok(ReplayOutcome { damage: Some(problem), ..ReplayOutcome::default() })
    }

    fn not_replayed(&self, why: impl ToString) -> Result<ReplayOutcome, OpenCause> {
        match self.wal {
            WalReplay::On => Err(OpenCause::CannotReplay(why.to_string())),
            _ => Ok(ReplayOutcome { why_not: Some(why.to_string()), ..ReplayOutcome::default() }),
        }
    }
}

/// Returns the problem if replay stopped at a missing WAL file. For a crash copy, this is the case
/// only if later WAL exists, because the WAL must end somewhere.
fn missing_file(result: &Result<Replayed, ReplayError>) -> Option<&WalProblem> {
    let problem = match result {
        Ok(replayed) => replayed.early_end.as_ref(),
        Err(ReplayError::Incomplete(problem)) => Some(problem),
        Err(_) => None,
    };
    problem.filter(|problem| problem.is_file_missing)
}
