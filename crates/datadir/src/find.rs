//! Finds the copy or the repository that a path or an S3 address refers to.

use std::path::Path;

use crate::source::{BackupInfo, Location, Repositories, Storage, is_url};
use pagefile::Oid;

use crate::error::{OpenCause, OpenError};
use crate::locate::{Located, locate};

/// Lists the backups in a pgBackRest, WAL-G or Barman repository, or in a directory of base
/// backups.
///
/// `path` can be anything that [`OpenOptions::open`](crate::OpenOptions::open) accepts as a
/// repository. Within each stanza or server, the oldest backup comes first. Unfinished backups are
/// included.
///
/// # Errors
/// Fails if there is no repository at `path`, or if its list of backups cannot be read.
pub fn list_backups(path: impl AsRef<Path>) -> Result<Vec<BackupInfo>, OpenError> {
    let (path, storage) = (path.as_ref(), Storage::default());
    let list = || Ok(expected_repositories(&storage, path)?.backups()?);
    unless_failed(&storage, path, list().map_err(|cause| OpenError::new(path, cause)))
}

/// Returns the repositories at `path`, and fails if there are none.
pub(crate) fn expected_repositories(
    storage: &Storage,
    path: &Path,
) -> Result<Repositories, OpenCause> {
    if !is_url(path) {
        path.metadata()?;
    }
    Repositories::locate(storage, path, true)?.ok_or_else(|| {
        let message = "it holds no backups to choose from: it is not a repository of pgBackRest, WAL-G or \
                       Barman, nor a directory of base backups";
        OpenCause::NoSuchBackup(message.to_owned())
    })
}

/// Returns the location of the copy. If `given` is the directory of one database, also returns that
/// database's OID.
pub(crate) fn copy(storage: &Storage, given: &Path) -> Result<(Location, Option<Oid>), OpenError> {
    let find = || match crate::source::locate_archive(storage, given)? {
        Some(archive) => Ok((Location::Archive(archive), None)),
        None if is_url(given) => Ok((crate::source::locate_in_s3(storage, given)?, None)),
        None => {
            locate(given).map(|Located { root, database }| (Location::Directory(root), database))
        }
    };
    find().map_err(|cause| OpenError::new(given, cause))
}

/// Returns `outcome`, unless a request to S3 has failed. After such a failure, neither a result nor
/// another error is reliable.
pub(crate) fn unless_failed<T>(
    storage: &Storage,
    path: &Path,
    outcome: Result<T, OpenError>,
) -> Result<T, OpenError> {
    storage.failure().map_or(outcome, |why| Err(OpenError::new(path, OpenCause::Remote(why))))
}
