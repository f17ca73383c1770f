//! Places that hold several backups: the repositories of pgBackRest, WAL-G and Barman, and folders
//! of plain backups.
//!
//! Each tool has a module that implements [`Repository`]. This module finds the repositories at,
//! above or below a path, and picks a backup and its parents. No code outside it depends on a
//! particular tool.

pub(crate) mod barman;
pub(crate) mod pgbackrest;
mod plain;
pub(crate) mod tool;
pub(crate) mod walg;

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nix::errno::Errno;
use pagefile::{ControlFile, Lsn, Problem, ProblemKind, Warning, WarningKind};

use self::barman::Server;
use self::pgbackrest::Stanza;
use self::plain::BackupFolder;
use self::tool::Repository;
pub use self::tool::{BackupInfo, BackupKind};
use self::walg::Prefix;
use crate::error::OpenCause;
use crate::options::OpenOptions;
use crate::source::backup::{Backup, check_chain_length};
use crate::source::paths::{FolderListing, spellings};
use crate::source::store::{Address, Store, is_url};
use crate::source::wal::WalArchive;

/// The number of levels that are searched below a path. `BUCKET/PREFIX/backup/STANZA` needs three.
const MAX_LEVELS_BELOW: usize = 3;
/// Limits the search, so that a user who names `/` or a large bucket does not have to wait.
const MAX_SEARCHED_FOLDERS: usize = 200;
/// The number of levels that are searched above a path. WAL-G's `tar_partitions` needs three.
const MAX_LEVELS_ABOVE: usize = 3;

/// The repositories that a path leads to. There is at least one.
#[derive(Debug)]
pub(crate) struct Repositories {
    /// Each repository with its path.
    all: Vec<(PathBuf, Rc<dyn Repository>)>,
    /// The label of a backup, if the path was that backup's folder.
    named: Option<String>,
}

impl Repositories {
    /// Finds the repositories at, above or below `path`. Returns `None` if there are none.
    ///
    /// `is_expected` says that the user has asked for a repository. Without it, the result is also
    /// `None` if there is a data directory below the path that is not a backup, or if the only
    /// backup there is a plain data directory. The caller then opens that directory.
    ///
    /// Fails if the path is in an object store and cannot be listed, or has too many folders to search.
    pub fn locate(
        store: &Store,
        path: &Path,
        is_expected: bool,
    ) -> Result<Option<Self>, OpenCause> {
        if let Some(address) = Address::of(path) {
            address.check_feature()?;
        }
        let names = match store.list(path) {
            Ok(names) => names,
            Err(error) if is_url(path) && error.kind() != io::ErrorKind::NotFound => {
                return Err(error.into());
            }
            Err(_) => return Ok(None),
        };
        if let Some(found) = above(store, path) {
            return Ok(Some(found));
        } else if names.is_copy() {
            return Ok(None);
        }
        let only = |one| Self { all: vec![(path.to_owned(), one)], named: None };
        if let Some(one) = at(store, path, &names) {
            return Ok(Some(only(one)));
        }
        let search = below(store, path, &names);
        if search.found.is_empty() || (search.has_cluster && !is_expected) {
            return Ok(BackupFolder::at(store, path, &names, is_expected)?.map(shared).map(only));
        } else if search.is_incomplete {
            // The folders that were not searched may hold the repository that the user means.
            let why = format!(
                "it has more than {MAX_SEARCHED_FOLDERS} folders to search; name the \
                 repository itself"
            );
            return Err(OpenCause::over_limit(path, why));
        }
        Ok(Some(Self { all: search.found, named: None }))
    }

    /// Returns the repositories at `path`, and fails if there are none.
    pub fn expect(store: &Store, path: &Path) -> Result<Self, OpenCause> {
        if !is_url(path) {
            path.metadata()?;
        }
        let why = "it holds no backups to choose from: it is not a repository of pgBackRest, WAL-G \
                   or Barman, nor a directory of base backups";
        if let Some(found) = Self::locate(store, path, true)? {
            return Ok(found);
        }
        Self::check_readable(store, path)?;
        Err(OpenCause::NoSuchBackup(why.to_owned()))
    }

    /// Fails if a folder in which a repository could be cannot be listed for lack of permission.
    pub fn check_readable(store: &Store, path: &Path) -> io::Result<()> {
        match store.list(path) {
            Ok(names) => below(store, path, &names).denied.map_or(Ok(()), Err),
            Err(error) if is_denied(path, &error) => Err(Errno::EACCES.into()),
            Err(_) => Ok(()),
        }
    }
}

/// Only root may list `lost+found`, which is at the top of many disks.
fn is_denied(folder: &Path, error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied && !folder.ends_with("lost+found")
}

/// Returns the WAL archive of a backup tool that is at or just below `path`, for the cluster of
/// `control` from `start` on.
pub(crate) fn wal_archive_at(
    store: &Store,
    path: &Path,
    control: &ControlFile,
    start: Lsn,
) -> Result<Option<WalArchive>, OpenCause> {
    let Ok(names) = store.list(path) else { return Ok(None) };
    if let Some(archive) = pgbackrest::wal_archive_at(store, path, &names, control, start)? {
        return Ok(Some(archive));
    }
    let archive = walg::wal_archive_at(store, path, &names, start)?;
    Ok(archive.or_else(|| barman::wal_archive_at(store, path, &names, start)))
}

fn shared(repository: impl Repository + 'static) -> Rc<dyn Repository> {
    Rc::new(repository)
}

fn at(store: &Store, path: &Path, names: &FolderListing) -> Option<Rc<dyn Repository>> {
    let stanza = Stanza::at(store, path, names).map(shared);
    let prefix = || Prefix::at(store, path, names).map(shared);
    stanza.or_else(prefix).or_else(|| Server::at(store, path, names).map(shared))
}

/// Finds the repository that contains `path`. The user may have no right to list the folders above,
/// so one is listed only if the rest of the path looks like a part of a repository.
fn above(store: &Store, path: &Path) -> Option<Repositories> {
    let at_level = |path: &Path, top: &Path| {
        let within = path.strip_prefix(top).ok()?.iter().map(|name| name.to_str());
        let within: Vec<_> = within.collect::<Option<_>>()?;
        let mut tools = [Stanza::label_in, Prefix::label_in, Server::label_in].into_iter();
        let label = tools.find_map(|label_in| label_in(&within))?;
        let all = vec![(top.to_owned(), at(store, top, &store.list(top).ok()?)?)];
        Some(Repositories { all, named: label.map(str::to_owned) })
    };
    spellings(path).iter().find_map(|path| {
        path.ancestors().skip(1).take(MAX_LEVELS_ABOVE).find_map(|top| at_level(path, top))
    })
}

/// The result of a search below a path.
#[derive(Default)]
struct Search {
    found: Vec<(PathBuf, Rc<dyn Repository>)>,
    /// Whether there is a data directory outside the repositories.
    has_cluster: bool,
    /// Whether the search has stopped at [`MAX_SEARCHED_FOLDERS`].
    is_incomplete: bool,
    /// The error for the first folder that may not be listed.
    denied: Option<io::Error>,
}

/// Searches the folders below `top`, one level at a time.
fn below(store: &Store, top: &Path, names: &FolderListing) -> Search {
    let (mut search, mut budget) = (Search::default(), MAX_SEARCHED_FOLDERS);
    let folders = |path: &Path, names: &FolderListing| {
        // Skip pgBackRest's WAL archive, which has thousands of folders.
        let is_wal = |name: &str| name == "archive" && names.has_folder("backup");
        Vec::from_iter(names.folders.iter().filter(|it| !is_wal(it)).map(|name| path.join(name)))
    };
    let mut level = folders(top, names);
    for _ in 0..MAX_LEVELS_BELOW {
        search.is_incomplete |= level.len() > budget;
        level.truncate(budget);
        budget -= level.len();
        store.announce_folders(level.iter().cloned());
        for path in std::mem::take(&mut level) {
            let names = match store.list(&path) {
                Ok(names) => names,
                Err(error) => {
                    if is_denied(&path, &error) {
                        search.denied.get_or_insert(error);
                    }
                    continue;
                }
            };
            match at(store, &path, &names) {
                Some(repository) => search.found.push((path, repository)),
                None if names.is_copy() => search.has_cluster |= names.has_folder("global"),
                None => level.extend(folders(&path, &names)),
            }
        }
    }
    search
}

/// The maximum number of backups that an error message suggests.
const MAX_SUGGESTED: usize = 10;

impl Repositories {
    /// Lists the backups of each repository, oldest first. If the path was the folder of one
    /// backup, only that backup is listed.
    pub fn backups(&self) -> Result<Vec<BackupInfo>, OpenCause> {
        let mut all = Vec::new();
        for (_, repository) in &self.all {
            all.extend(repository.described_backups()?);
        }
        all.retain(|backup| self.named.as_ref().is_none_or(|label| backup.label == *label));
        Ok(all)
    }

    /// Lists the backups of the repository that has the backup `label`, as [`Self::backups`] does.
    pub fn backups_beside(
        &self,
        label: Option<&str>,
        options: &OpenOptions,
    ) -> Result<Vec<BackupInfo>, OpenCause> {
        let mut all = self.repository_with(label, options)?.backups()?;
        all.retain(|backup| self.named.as_ref().is_none_or(|label| backup.label == *label));
        Ok(all)
    }

    /// Opens the backup whose label is in `options`. Without a label, it opens the backup that the
    /// path named, or else the newest finished one.
    ///
    /// Damage that leaves the backup readable is recorded in [`Backup::problems`].
    pub fn open(&self, options: &OpenOptions) -> Result<(BackupInfo, Backup), OpenCause> {
        let label = options.label.as_deref();
        // The label may be a folder's name, to which a shell's completion adds a slash.
        let label = match (label.map(|it| it.trim_end_matches('/')), self.named.as_deref()) {
            (Some(asked), Some(named)) if asked != named => {
                let message = format!("this is the backup {named}, but {asked} was asked for");
                return Err(OpenCause::NoSuchBackup(message));
            }
            (asked, named) => asked.or(named),
        };
        let repository = &*self.repository_with(label, options)?;
        let backups = repository.backups()?;
        let chosen = choose(repository, &backups, label)?;
        let chain = chain(repository, &backups, chosen)?;
        chain.iter().for_each(|backup| options.store.remember(&backup.path));
        let mut backup = repository.open(&chain, options)?;
        let later = backups.iter().skip_while(|it| it.label != chosen.label).skip(1);
        for newer in later.filter(|_| label.is_none()) {
            let what = format!("the backup {} is newer than {}", newer.label, chosen.label);
            if let Some(why) = repository.why_broken(newer) {
                let problem = Problem::of_file(&newer.path, format!("{what}, but {why}"));
                backup.problems.push(problem.with_kind(ProblemKind::NewerBackup).into());
            } else {
                let message = format!("{what}, but it is still running or has failed");
                backup.warnings.push(Warning::new(WarningKind::UnfinishedBackup, message));
            }
        }
        Ok((chosen.clone(), backup))
    }

    /// Returns the only repository or, if there are several, the only one that has this label.
    fn repository_with(
        &self,
        label: Option<&str>,
        options: &OpenOptions,
    ) -> Result<Rc<dyn Repository>, OpenCause> {
        let mut candidates: Vec<_> = self.all.iter().map(|it| &it.1).collect();
        if let (Some(label), 2..) = (label, candidates.len()) {
            candidates
                .retain(|it| it.backups().is_ok_and(|all| all.iter().any(|it| it.label == label)));
        }
        if let [one] = candidates[..] {
            let moved = one.with_base_dir(options.base_dir.as_deref())?;
            return Ok(moved.unwrap_or_else(|| Rc::clone(one)));
        }
        let paths: Vec<_> = self.all.iter().map(|it| it.0.display().to_string()).collect();
        let what = if self.all[0].1.tool() == "pgBackRest" { "stanzas" } else { "servers" };
        let message =
            format!("it holds the backups of several {what}; name one of {}", paths.join(", "));
        Err(OpenCause::NoSuchBackup(message))
    }
}

pub(crate) fn needless_base_dir() -> OpenCause {
    let why = "a separate folder of backups is given, but this is not a server's folder of Barman";
    OpenCause::NoSuchBackup(why.to_owned())
}

fn choose<'a>(
    repository: &dyn Repository,
    backups: &'a [BackupInfo],
    label: Option<&str>,
) -> Result<&'a BackupInfo, OpenCause> {
    let mut finished = backups.iter().rev().filter(|it| it.is_finished);
    let labels: Vec<_> = finished.clone().take(MAX_SUGGESTED).map(|it| it.label.as_str()).collect();
    let others = match labels.len() {
        0 => "it has no finished backup".to_owned(),
        _ => format!("its newest finished backups are {}", labels.join(", ")),
    };
    let tool = repository.tool();
    let Some(label) = label else {
        let broken = |it: &BackupInfo| Some((it.label.clone(), repository.why_broken(it)?));
        let none = || match backups.iter().rev().find_map(broken) {
            Some((label, why)) => format!("the backup {label} cannot be opened, because {why}"),
            None => format!("this {tool} repository has no finished backup"),
        };
        return finished.next().ok_or_else(|| OpenCause::NoSuchBackup(none()));
    };
    Err(OpenCause::NoSuchBackup(match backups.iter().find(|it| it.label == label) {
        Some(backup) if backup.is_finished => return Ok(backup),
        Some(backup) => match repository.why_broken(backup) {
            Some(why) => {
                let why = format!("the backup {label} cannot be opened, because {why}; {others}");
                return Err(OpenCause::DamagedRepository(why));
            }
            None => format!(
                "the backup {label} is not finished: {tool} is still writing it, or has failed; \
                 {others}"
            ),
        },
        None => format!("this {tool} repository has no backup {label}; {others}"),
    }))
}

/// Returns `newest` followed by its parents, back to a full backup.
fn chain<'a>(
    repository: &dyn Repository,
    backups: &'a [BackupInfo],
    newest: &'a BackupInfo,
) -> Result<Vec<&'a BackupInfo>, OpenCause> {
    let (mut chain, mut child) = (vec![newest], newest);
    while let Some(label) = child.parent.as_ref().filter(|_| repository.needs_parents()) {
        let why = match backups.iter().find(|it| it.label == *label) {
            None => "is missing",
            Some(parent) if !parent.is_finished => "is not finished",
            Some(parent) if chain.contains(&parent) => "is based on that backup itself",
            Some(parent) => {
                chain.push(parent);
                check_chain_length(chain.len())?;
                child = parent;
                continue;
            }
        };
        let why = format!("the backup {} needs its parent {label}, which {why}", child.label);
        return Err(OpenCause::DamagedRepository(why));
    }
    Ok(chain)
}
