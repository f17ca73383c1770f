//! Finding the repositories that someone means by a path: at it, around it, or beneath it.

use std::io;
use std::path::Path;

use super::barman::Server;
use super::pgbackrest::Stanza;
use super::plain::Folder;
use super::walg::Prefix;
use super::{Repository, resolved};
use crate::error::Error;
use crate::storage::{Listing, Storage, is_url};

/// As in `BUCKET/PREFIX/backup/STANZA`.
const DEEPEST: usize = 3;
/// Someone who names `/` or a large bucket should not wait for a search of it.
const MAX_SEARCHED: usize = 200;
/// As in Barman's `SERVER/base/ID/data`.
const HIGHEST: usize = 3;

/// The repositories that a path leads to. There is at least one.
#[derive(Debug)]
pub struct Repositories {
    pub(super) all: Vec<Box<dyn Repository>>,
    /// The label of the backup whose folder the path is.
    pub(super) named: Option<String>,
}

impl Repositories {
    /// `None` if the path is something else.
    ///
    /// Unless a repository `is_expected`, a path also means something else if it has a cluster's own
    /// data directory beneath it, or just one backup that is a data directory.
    ///
    /// # Errors
    /// If it is in S3, and cannot be listed.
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
        if let Some(found) = around(storage, path) {
            return Ok(Some(found));
        } else if is_copy(&names) {
            return Ok(None);
        }
        let all = match at(storage, path, &names) {
            Some(one) => vec![one],
            None => match beneath(storage, path, &names) {
                (all, has_cluster) if !all.is_empty() && (is_expected || !has_cluster) => all,
                _ => Vec::from_iter(Folder::at(storage, path, &names, is_expected)?.map(boxed)),
            },
        };
        Ok((!all.is_empty()).then_some(Self { all, named: None }))
    }
}

fn boxed(repository: impl Repository + 'static) -> Box<dyn Repository> {
    Box::new(repository)
}

/// Whether a folder is a data directory or a base backup in tar format.
pub(super) fn is_copy(names: &Listing) -> bool {
    names.has_folder("global") || names.files.iter().any(|name| name.starts_with("base.t"))
}

fn at(storage: &Storage, path: &Path, names: &Listing) -> Option<Box<dyn Repository>> {
    let stanza = Stanza::at(storage, path, names).map(boxed);
    let prefix = || Prefix::at(storage, path, names).map(boxed);
    stanza.or_else(prefix).or_else(|| Server::at(storage, path, names).map(boxed))
}

/// A folder above is listed only if the names on the way are those of a repository, as the user may
/// have no right to list it.
fn around(storage: &Storage, path: &Path) -> Option<Repositories> {
    let path = resolved(path);
    path.ancestors().skip(1).take(HIGHEST).find_map(|top| {
        let within = path.strip_prefix(top).ok()?.iter().map(|name| name.to_str());
        let within: Vec<_> = within.collect::<Option<_>>()?;
        let mut tools = [Stanza::label_in, Prefix::label_in, Server::label_in].into_iter();
        let label = tools.find_map(|label_in| label_in(&within))?;
        // In S3 a refused request is final, and a data directory has a `base` too.
        if is_url(top) && label.is_none() && within == ["base"] {
            return None;
        }
        let repository = at(storage, top, &storage.list(top).ok()?)?;
        Some(Repositories { all: vec![repository], named: label.map(str::to_owned) })
    })
}

/// Goes level by level. Also returns whether it met a data directory outside the repositories.
fn beneath(storage: &Storage, top: &Path, names: &Listing) -> (Vec<Box<dyn Repository>>, bool) {
    let (mut found, mut has_cluster, mut budget) = (Vec::new(), false, MAX_SEARCHED);
    let folders = |path: &Path, names: &Listing| {
        // pgBackRest's WAL has thousands of folders.
        let is_wal = |name: &str| name == "archive" && names.has_folder("backup");
        Vec::from_iter(names.folders.iter().filter(|it| !is_wal(it)).map(|name| path.join(name)))
    };
    let mut level = folders(top, names);
    for _ in 0..DEEPEST {
        level.truncate(budget);
        budget -= level.len();
        for path in std::mem::take(&mut level) {
            let Ok(names) = storage.list(&path) else { continue };
            match at(storage, &path, &names) {
                Some(repository) => found.push(repository),
                None if is_copy(&names) => has_cluster |= names.has_folder("global"),
                None => level.extend(folders(&path, &names)),
            }
        }
    }
    (found, has_cluster)
}
