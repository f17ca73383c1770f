//! Replays the WAL of a copy, and decides what it means if that is not possible.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::TemporarySpace;
use pagefile::{Cluster, ControlFile, Files, Problem, ProblemKind, Warning, WarningKind};
use wal::{RecoveryPoint, ReplayError, Replayed, WalProblem, WalSource};

use crate::error::OpenCause;
use crate::options::{OpenOptions, WalReplay};
use crate::source::{Backup, BackupWal};

/// What replay has to tell besides the trust that it gave the cluster.
#[derive(Debug, Default)]
pub(crate) struct ReplayOutcome {
    /// The files after replay, if there was one.
    pub files: Option<Arc<dyn Files>>,
    /// Where replay ended.
    pub point: Option<RecoveryPoint>,
    pub why_not: Option<String>,
    pub damage: Option<Problem>,
    /// The relations whose pages may be out of date, ordered by path.
    pub partly_replayed: Vec<PathBuf>,
    pub first_new_status_page: Option<u32>,
}

/// Why the WAL that a copy needs could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WalFailure {
    /// The WAL is switched off, is not found, or has a format that cannot be read. The warning says
    /// which.
    Unavailable(Warning),
    /// The WAL is damaged.
    Damaged(Problem),
}

impl OpenOptions {
    /// After a replay, `cluster` describes the replayed files.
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
                Some(Warning::new(WarningKind::WalTooShort, message).not_verified())
            }
            // The problem also gets a row, but a job that cannot read the catalogs has no rows.
            (Some(problem), _) => Warning::of_missing_replay(cluster, problem)
                .map(|warning| Warning::new(WarningKind::Damage(problem.kind), warning)),
            (None, Some(why)) => {
                Warning::of_missing_replay(cluster, why).map(|it| self.without_wal(it))
            }
            (None, None) => None,
        });
        Ok(replay)
    }

    /// Marks a warning about WAL that was not read, unless the caller has switched the WAL off.
    pub fn without_wal(&self, warning: Warning) -> Warning {
        if self.wal == WalReplay::Off { warning } else { warning.not_verified() }
    }

    fn replay(
        &self,
        backup: &mut Backup,
        cluster: &mut Cluster,
    ) -> Result<ReplayOutcome, OpenCause> {
        let wal = backup.wal(&cluster.control, self)?;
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
        let place = self.wal_place(backup);
        let result = wal::replay(Arc::clone(&backup.files), cluster, &wal, &self.scan);
        if let Some(why) = result.as_ref().err().and_then(|it| self.excuse(it, backup, &wal)) {
            return self.not_replayed(why);
        } else if self.wal == WalReplay::On
            && let Some(problem) = missing_file(&result)
        {
            return self.not_replayed(problem);
        }
        let problem = match result {
            Ok(replayed) => {
                let control = ControlFile::read_in(&*replayed.files, "global/pg_control".as_ref())?;
                if let Some(path) = wal.partial_in_archive(&replayed.point.segment_name(&control)) {
                    // Its option --partial-wal copies only a segment after the backup's last one.
                    let message = format!(
                        "the end of the backup is only in {} so far, so barman restore needs \
                         --get-wal",
                        path.display()
                    );
                    backup.warnings.push(Warning::new(WarningKind::UnfinishedSegment, message));
                }
                *cluster = cluster.clone().after_replay(control, replayed.lsn);
                return Ok(ReplayOutcome {
                    files: Some(replayed.files),
                    point: Some(replayed.point),
                    why_not: None,
                    damage: replayed.early_end.map(|it| wal_problem(&place, it)),
                    partly_replayed: replayed.partly_replayed,
                    first_new_status_page: replayed.first_new_status_page,
                });
            }
            Err(error @ ReplayError::NoWal { .. }) if is_required => wal_problem(&place, error),
            Err(error) => match damage_of(error, &place)? {
                Ok(problem) => problem,
                Err(why) => return self.not_replayed(why),
            },
        };
        backup.problems.push(problem.clone().into());
        Ok(ReplayOutcome { damage: Some(problem), ..ReplayOutcome::default() })
    }

    /// If replay lacks WAL that is probably elsewhere or still to come, and not lost, says so.
    fn excuse(&self, error: &ReplayError, backup: &Backup, wal: &BackupWal) -> Option<String> {
        let name = match error {
            ReplayError::NoWal { first_segment, .. } => first_segment,
            ReplayError::Incomplete(it)
                if it.is_file_missing || wal.partial_in_archive(&it.file).is_some() =>
            {
                &it.file
            }
            _ => return None,
        };
        // A gap before the last archived segment is damage, as it is for Barman's `check_backup`.
        let is_waiting = || backup.may_wait_for_wal && !wal.goes_past(name);
        backup.why_archive_not_found(wal, self).or_else(|| {
            is_waiting().then(|| {
                format!(
                    "it waits for the WAL file {name}, which has not been archived yet, and cannot \
                     be restored until then"
                )
            })
        })
    }

    /// Reads the last checkpoint of a cluster that was shut down.
    pub(crate) fn check_checkpoint(
        &self,
        backup: &Backup,
        cluster: &Cluster,
    ) -> Result<Option<WalFailure>, OpenCause> {
        let why = if self.wal == WalReplay::Off {
            "the WAL was switched off".to_owned()
        } else {
            match wal::check_checkpoint(
                &*backup.files,
                cluster,
                &backup.wal(&cluster.control, self)?,
                &self.scan,
            ) {
                Ok(()) => return Ok(None),
                Err(ReplayError::Incomplete(it)) if it.is_file_missing => it.to_string(),
                Err(error) => match damage_of(error, &self.wal_place(backup))? {
                    Ok(problem) => return Ok(Some(WalFailure::Damaged(problem))),
                    Err(why) => why,
                },
            }
        };
        self.not_replayed(&why)?;
        let message =
            format!("the last checkpoint was not read ({why}), and no server starts without it");
        let warning = self.without_wal(Warning::new(WarningKind::NoCheckpoint, message));
        Ok(Some(WalFailure::Unavailable(warning)))
    }

    /// Returns the folder that a message about the WAL names.
    pub(crate) fn wal_place(&self, backup: &Backup) -> PathBuf {
        let archive = backup.wal_archive.iter().flatten().next();
        let place = self.wal_dir.clone().or(archive.map(|it| it.folder.clone()));
        place.unwrap_or_else(|| backup.files.full_path("pg_wal".as_ref()))
    }

    fn not_replayed(&self, why: impl ToString) -> Result<ReplayOutcome, OpenCause> {
        match self.wal {
            WalReplay::On => Err(OpenCause::CannotReplay(why.to_string())),
            _ => Ok(ReplayOutcome { why_not: Some(why.to_string()), ..ReplayOutcome::default() }),
        }
    }
}

fn wal_problem(path: &Path, why: impl std::fmt::Display) -> Problem {
    Problem::of_file(path, why).with_kind(ProblemKind::Wal)
}

/// Returns the damage that an error shows in the WAL at `place`, or else why the WAL is unavailable.
pub(crate) fn damage_of(
    error: ReplayError,
    place: &Path,
) -> Result<Result<Problem, String>, OpenCause> {
    Ok(match error {
        ReplayError::NoWal { .. } | ReplayError::Unsupported(_) => Err(error.to_string()),
        ReplayError::TemporaryFile { source, .. } => {
            return Err(OpenCause::TemporaryFile(TemporarySpace(source)));
        }
        ReplayError::InvalidStart { path, cause, .. } => Ok(wal_problem(&path, cause)),
        ReplayError::Read { name, source, .. } => {
            let error = OpenCause::from(source).into_file_error()?;
            let why = format!("{name} cannot be read: {error}");
            match error.kind() {
                io::ErrorKind::Unsupported | io::ErrorKind::PermissionDenied => Err(why),
                _ => Ok(wal_problem(place, why)),
            }
        }
        error => Ok(wal_problem(place, error)),
    })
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
