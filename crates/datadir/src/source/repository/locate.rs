//! Finds the repositories that a user means by a path. They may be at the path, above it or below
//! it.

use std::io;
use std::path::Path;

use super::barman::Server;
use super::pgbackrest::Stanza;
use super::plain::Folder;
use super::walg::Prefix;
use super::{Repository, resolved};
use crate::source::error::Error;
use crate::source::storage::{Listing, Storage, is_url};

/// The number of levels that are searched below a path. `BUCKET/PREFIX/backup/STANZA` needs three.
const MAX_LEVELS_BELOW: usize = 3;
/// Limits the search, so that a user who names `/` or a large bucket does not have to wait.
const MAX_SEARCHED_FOLDERS: usize = 200;
/// The number of levels that are searched above a path. Barman's `SERVER/base/ID/data` needs three.
const MAX_LEVELS_ABOVE: usize = 3;

/// The repositories that a path leads to. There is at least one.
#[derive(Debug)]
pub struct Repositories {
    pub(super) all: Vec<Box<dyn Repository>>,
    /// The label of a backup, if the path was that backup's folder.
    pub(super) named: Option<String>,
}

impl Repositories {
    /// Finds the repositories at, above or below `path`. Returns `None` if there are none.
    ///
    /// `is_expected` says that the user has asked for a repository. Without it, the result is also
    /// `None` if there is a data directory below the path that is not a backup, or if the only
    /// backup there is a plain data directory. The caller then opens that directory.
    ///
    /// # Errors
    /// If the path is in S3 and cannot be listed, or has too many folders to search.
    pub fn locate(
        storage: &Storage,
        path: &Path,
        is_expected: bool,
    ) -> Result<Option<Self>, Error> {
        if is_url(path) && !cfg!(feature = "s3") {
            return Err(Error::NoS3);
        }
        let names = match storage.list(path) {
            Ok(names) => names,
            Err(error) if is_url(path) && error.kind() != io::ErrorKind::NotFound => {
                return Err(error.into());
            }
            Err(_) => return Ok(None),
        };
        if let Some(found) = above(storage, path) {
            return Ok(Some(found));
        } else if is_copy(&names) {
            return Ok(None);
        }
        let all = match at(storage, path, &names) {
            Some(one) => vec![one],
            None => match below(storage, path, &names) {
                search if search.found.is_empty() || (search.has_cluster && !is_expected) => {
                    Vec::from_iter(Folder::at(storage, path, &names, is_expected)?.map(boxed))
                }
                // The folders that were not searched may hold the repository that the user means.
                Search { is_incomplete: true, .. } => {
                    let why = format!(
                        "it has more than {MAX_SEARCHED_FOLDERS} folders to search; name \
                         the repository itself"
                    );
                    return Err(Error::over_limit(path, why));
                }
                search => search.found,
            },
        };
        Ok((!all.is_empty()).then_some(Self { all, named: None }))
    }
}

fn boxed(repository: impl Repository + 'static) -> Box<dyn Repository> {
    Box::new(repository)
}

/// Returns whether a folder with these entries is a data directory or a base backup in tar format.
pub(super) fn is_copy(names: &Listing) -> bool {
    names.has_folder("global") || names.files.iter().any(|name| name.starts_with("base.t"))
}

fn at(storage: &Storage, path: &Path, names: &Listing) -> Option<Box<dyn Repository>> {
    let stanza = Stanza::at(storage, path, names).map(boxed);
    let prefix = || Prefix::at(storage, path, names).map(boxed);
    stanza.or_else(prefix).or_else(|| Server::at(storage, path, names).map(boxed))
}

/// Finds the repository that contains `path`. The user may have no right to list the folders above,
/// so one is listed only if the rest of the path looks like a part of a repository.
fn above(storage: &Storage, path: &Path) -> Option<Repositories> {
    let path = resolved(path);
    path.ancestors().skip(1).take(MAX_LEVELS_ABOVE).find_map(|top| {
        let within = path.strip_prefix(top).ok()?.iter().map(|name| name.to_str());
        let within: Vec<_> = within.collect::<Option<_>>()?;
        let mut tools = [Stanza::label_in, Prefix::label_in, Server::label_in].into_iter();
        let label = tools.find_map(|label_in| label_in(&within))?;
        // A data directory has a `base` too. Do not try to list the folder above it in S3, where
        // one refused request ends the run.
        if is_url(top) && label.is_none() && within == ["base"] {
            return None;
        }
        let repository = at(storage, top, &storage.list(top).ok()?)?;
        Some(Repositories { all: vec![repository], named: label.map(str::to_owned) })
    })
}

/// The result of a search below a path.
#[derive(Default)]
struct Search {
    found: Vec<Box<dyn Repository>>,
    /// Whether there is a data directory outside the repositories.
    has_cluster: bool,
    /// Whether the search has stopped at [`MAX_SEARCHED_FOLDERS`].
    is_incomplete: bool,
}

/// Searches the folders below `top`, one level at a time.
fn below(storage: &Storage, top: &Path, names: &Listing) -> Search {
    let (mut search, mut budget) = (Search::default(), MAX_SEARCHED_FOLDERS);
    let folders = |path: &Path, names: &Listing| {
        // Skip pgBackRest's WAL archive, which has thousands of folders.
        let is_wal = |name: &str| name == "archive" && names.has_folder("backup");
        Vec::from_iter(names.folders.iter().filter(|it| !is_wal(it)).map(|name| path.join(name)))
    };
    let mut level = folders(top, names);
    for _ in 0..MAX_LEVELS_BELOW {
        search.is_incomplete |= level.len() > budget;
        level.truncate(budget);
        budget -= level.len();
        for path in std::mem::take(&mut level) {
            let Ok(names) = storage.list(&path) else { continue };
            match at(storage, &path, &names) {
                Some(repository) => search.found.push(repository),
                None if is_copy(&names) => search.has_cluster |= names.has_folder("global"),
                None => level.extend(folders(&path, &names)),
            }
        }
    }
    search
}
