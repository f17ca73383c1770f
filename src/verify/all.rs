//! Checks every backup of a repository, and merges the results.

use datadir::BackupInfo;
use datadir::OpenCause::{
    CannotReplay, Control, DamagedArchive, DamagedRepository, NoSuchBackup, NotADataDirectory,
    Remote, Removed, Stream, TemporaryFile,
};
use pagefile::{Problem, ProblemKind, Problems, Trust};

use super::shared::Shared;
use super::verdict::{CheckStatus, Checks, Verification, Verified};
use crate::job::Opened;
use crate::{Error, Input, Job, Report, Row, Status, Subject, VerifyOptions, Warning, WarningKind};

impl Job<'_> {
    /// Like [`verify`](Self::verify), and also checks every other finished backup of the input's
    /// repository, with the WAL after it.
    ///
    /// The result is that of the input, with a row for each other backup that is damaged. A check has
    /// failed if it has for any backup. [`Verification::backups`] has the result of each.
    ///
    /// A relation that is stored in the same bytes as in a later backup, where it was sound, is not
    /// read again unless the check is [deep](VerifyOptions::deep).
    ///
    /// # Errors
    /// The same as for `verify`. It also fails if the input is not in a repository.
    pub fn verify_all(&self, options: &VerifyOptions) -> Result<Verification, Error> {
        let Opened::Cluster(dir) = &self.input.opened else { return Err(Error::NoRepository) };
        let (others, mut shared) = (dir.other_backups()?, Shared::default());
        let mut merged = self.verify_with(options, Some(&mut shared))?;
        let mut backups = vec![merged.clone().without_sound_rows()];
        // The last backup stays open, because the next one is probably its parent.
        let mut last = None;
        for backup in others.iter().rev() {
            let found = dir.open_other(backup).map_err(Error::from).and_then(|opened| {
                let input = last.insert(Input::of_cluster(opened));
                Job { input, ..self.clone() }.verify_with(options, Some(&mut shared))
            });
            let found = match found {
                // It has failed or is still running, or it has expired since the backups were listed.
                Err(Error::Directory(error))
                    if matches!(error.cause, NoSuchBackup(_) | Removed(_)) =>
                {
                    merged.report.warn(WarningKind::BackupNotChecked, error.cause);
                    continue;
                }
                found => found.or_else(|error| unopened(backup, error))?.without_sound_rows(),
            };
            merge(&mut merged, backup, &found);
            backups.push(found);
        }
        backups.reverse();
        Ok(Verification { backups, ..merged })
    }
}

impl Verification {
    fn without_sound_rows(mut self) -> Self {
        self.report.rows.retain(|row| matches!(row.status, Status::Damaged(_)));
        self.report.rows.shrink_to_fit();
        Self { report: Report { partitioned: Vec::new(), ..self.report }, ..self }
    }
}

/// Returns the result for a backup whose check could not run, unless that must end the whole job.
fn unopened(backup: &BackupInfo, error: Error) -> Result<Verification, Error> {
    let mut report = Report::empty(Some(backup.label.clone()));
    let mut checks = Checks::not_made("the backup cannot be opened");
    let cause = match &error {
        Error::Directory(error) => Some(&error.cause),
        _ => None,
    };
    match (cause, &error) {
        (
            Some(
                cause @ (DamagedRepository(_) | DamagedArchive(_) | Control(_)
                | NotADataDirectory(_)),
            ),
            _,
        ) => {
            let problem = Problem::of_file(&backup.path, cause).with_kind(ProblemKind::Manifest);
            report.rows.push(damaged_row(backup, problem.into()));
            checks.manifest = CheckStatus::Failed;
        }
        (Some(Remote(_) | TemporaryFile(_) | Stream(_) | CannotReplay(_)), _) => return Err(error),
        (Some(_), _) | (None, Error::NoMatch { .. }) => {
            let warning = Warning::new(WarningKind::BackupNotChecked, &error);
            report.warnings.push(warning.not_verified());
        }
        (None, _) => return Err(error),
    }
    let (omissions, backups) = (Vec::new(), Vec::new());
    Ok(Verification { report, checks, omissions, blocks: 0, recoverable: None, backups })
}

fn damaged_row(backup: &BackupInfo, problems: Problems) -> Row<Verified> {
    let path = backup.path.clone();
    let subject = Subject::File { path, database: None, kind: None, access_method: None };
    Row { subject, size: 0, status: Status::Damaged(problems), trust: Trust::Exact, figures: None }
}

/// Adds what was found in another backup.
fn merge(merged: &mut Verification, backup: &BackupInfo, found: &Verification) {
    let (label, mut problems) = (&backup.label, Problems::default());
    for row in &found.report.rows {
        let Status::Damaged(of_row) = &row.status else { continue };
        let relation = row.subject.entry().map(|it| format!("{it} in ")).unwrap_or_default();
        for mut problem in of_row.listed().iter().cloned() {
            problem.message = format!("{} ({relation}backup {label})", problem.message);
            problems.push(problem);
        }
    }
    if !problems.is_empty() {
        merged.report.rows.insert(0, damaged_row(backup, problems));
    }
    for mut warning in found.report.warnings.iter().cloned() {
        if !merged.report.warnings.contains(&warning) {
            warning.message = format!("backup {label}: {}", warning.message);
            merged.report.warnings.push(warning);
        }
    }
    for (all, (_, own)) in merged.checks.iter_mut().zip(found.checks.iter()) {
        match (&*all, own) {
            (_, CheckStatus::Failed) => *all = CheckStatus::Failed,
            (CheckStatus::Passed, CheckStatus::NotChecked { reason }) => {
                *all = CheckStatus::NotChecked { reason: format!("in backup {label}, {reason}") };
            }
            _ => {}
        }
    }
    merged.blocks += found.blocks;
    if let (Some(all), Some(io)) = (&mut merged.report.io, &found.report.io) {
        *all += io.clone();
    }
}
