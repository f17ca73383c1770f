//! Chooses a backup of a repository, and finds the parents that it needs.

use super::{BackupInfo, Repositories, Repository};
use crate::source::backup::{Backup, MAX_CHAIN_LENGTH};
use crate::source::error::{Error, Note};
use crate::source::options::Options;

/// The maximum number of backups that an error message suggests.
const MAX_SUGGESTED: usize = 10;

impl Repositories {
    /// Lists the backups of each repository, oldest first. If the path was the folder of one
    /// backup, only that backup is listed.
    ///
    /// # Errors
    /// If a repository's list of backups cannot be read.
    pub fn backups(&self) -> Result<Vec<BackupInfo>, Error> {
        let mut all = Vec::new();
        for repository in &self.all {
            all.extend(repository.backups()?);
        }
        all.retain(|backup| self.named.as_ref().is_none_or(|label| backup.label == *label));
        Ok(all)
    }

    /// Opens the backup with this label. Without a label, it opens the backup that the path named,
    /// or else the newest finished one.
    ///
    /// # Errors
    /// If there is no such backup, it is not finished, or it cannot be opened. Other damage is
    /// recorded in [`Backup::problems`].
    pub fn open(&self, label: Option<&str>, options: &Options) -> Result<Backup, Error> {
        let is_asked_for = label.is_some();
        // The label may be a folder's name, to which a shell's completion adds a slash.
        let label = match (label.map(|it| it.trim_end_matches('/')), self.named.as_deref()) {
            (Some(asked), Some(named)) if asked != named => {
                let message = format!("this is the backup {named}, but {asked} was asked for");
                return Err(Error::NoSuchBackup(message));
            }
            (asked, named) => asked.or(named),
        };
        let repository = self.repository_with(label)?;
        let backups = repository.backups()?;
        let chosen = choose(repository, &backups, label)?;
        let mut backup = repository.open(&chain(repository, &backups, chosen)?, options)?;
        let later = backups.iter().skip_while(|it| it.label != chosen.label).skip(1);
        let unfinished =
            later.filter(|_| label.is_none()).map(|it| Note::UnfinishedBackup(it.label.clone()));
        let notes = (!is_asked_for).then(|| Note::BackupChosen(chosen.clone()));
        backup.notes.splice(..0, notes.into_iter().chain(unfinished));
        Ok(backup)
    }

    /// Returns the only repository or, if there are several, the only one that has this label.
    fn repository_with(&self, label: Option<&str>) -> Result<&dyn Repository, Error> {
        let mut candidates: Vec<_> = self.all.iter().map(|it| &**it).collect();
        if let (Some(label), 2..) = (label, candidates.len()) {
            candidates
                .retain(|it| it.backups().is_ok_and(|all| all.iter().any(|it| it.label == label)));
        }
        if let [one] = candidates[..] {
            return Ok(one);
        }
        let paths: Vec<_> = self.all.iter().map(|it| it.path().display().to_string()).collect();
        let what = if self.all[0].tool() == "pgBackRest" { "stanzas" } else { "servers" };
        let message =
            format!("it holds the backups of several {what}; name one of {}", paths.join(", "));
        Err(Error::NoSuchBackup(message))
    }
}

fn choose<'a>(
    repository: &dyn Repository,
    backups: &'a [BackupInfo],
    label: Option<&str>,
) -> Result<&'a BackupInfo, Error> {
    let finished = backups.iter().rev().filter(|it| it.is_finished);
    let labels: Vec<_> = finished.clone().take(MAX_SUGGESTED).map(|it| it.label.as_str()).collect();
    let others = match labels.len() {
        0 => "it has no finished backup".to_owned(),
        _ => format!("its newest finished backups are {}", labels.join(", ")),
    };
    let tool = repository.tool();
    let message = match label.map(|label| (label, backups.iter().find(|it| it.label == label))) {
        Some((_, Some(backup))) if backup.is_finished => return Ok(backup),
        Some((label, Some(_))) => {
            format!(
                "the backup {label} is not finished: {tool} is still writing it, or has \
                 failed; {others}"
            )
        }
        Some((label, None)) => format!("this {tool} repository has no backup {label}; {others}"),
        None => match finished.clone().next() {
            Some(newest) => return Ok(newest),
            None => format!("this {tool} repository has no finished backup"),
        },
    };
    Err(Error::NoSuchBackup(message))
}

/// Returns `newest` followed by its parents, back to a full backup.
fn chain<'a>(
    repository: &dyn Repository,
    backups: &'a [BackupInfo],
    newest: &'a BackupInfo,
) -> Result<Vec<&'a BackupInfo>, Error> {
    let (mut chain, mut child) = (vec![newest], newest);
    while let Some(label) = child.parent.as_ref().filter(|_| repository.needs_parents()) {
        let why = match backups.iter().find(|it| it.label == *label) {
            None => "is missing",
            Some(parent) if !parent.is_finished => "is not finished",
            Some(parent) if chain.contains(&parent) => "is based on that backup itself",
            Some(_) if chain.len() == MAX_CHAIN_LENGTH => return Err(Error::chain_too_long()),
            Some(parent) => {
                chain.push(parent);
                child = parent;
                continue;
            }
        };
        let child = &child.label;
        return Err(Error::Damaged(format!(
            "the backup {child} needs its parent {label}, which {why}"
        )));
    }
    Ok(chain)
}
