//! Finding the copy or the repository that someone means by a path or an S3 address.

use std::path::Path;

use backups::{BackupInfo, Location, Repositories, Storage, is_url};
use pagefile::Oid;

use crate::error::{OpenCause, OpenError};
use crate::locate::{Located, locate};

/// Lists the backups of a pgBackRest, WAL-G or Barman repository, or of a folder of plain backups.
///
/// `path` is as for [`OpenOptions::open`](crate::OpenOptions::open). The oldest backup of each stanza
/// or server comes first, and those that are not finished are listed too.
///
/// # Errors
/// If there is no repository, or its list of backups cannot be read.
pub fn backups(path: impl AsRef<Path>) -> Result<Vec<BackupInfo>, OpenError> {
    let (path, storage) = (path.as_ref(), Storage::default());
    let list = || Ok(expected_repositories(&storage, path)?.backups()?);
    unless_failed(&storage, path, list().map_err(|cause| OpenError::new(path, cause)))
}

/// The repositories at `path`, which must have some.
pub(crate) fn expected_repositories(
    storage: &Storage,
    path: &Path,
) -> Result<Repositories, OpenCause> {
    if !is_url(path) {
        path.metadata()?;
    }
    Repositories::locate(storage, path, true)?.ok_or_else(|| {
        let message = "it holds no backups to choose from: it is not a repository of pgBackRest, WAL-G or \
                       Barman, nor a folder of base backups";
        OpenCause::NoSuchBackup(message.to_owned())
    })
}

/// The copy at `given`, and the database whose folder it is.
pub(crate) fn copy(storage: &Storage, given: &Path) -> Result<(Location, Option<Oid>), OpenError> {
    let find = || match backups::locate_archive(storage, given)? {
        Some(archive) => Ok((Location::Archive(archive), None)),
        None if is_url(given) => Ok((backups::locate_in_s3(storage, given)?, None)),
        None => {
            locate(given).map(|Located { root, database }| (Location::Directory(root), database))
        }
    };
    find().map_err(|cause| OpenError::new(given, cause))
}

/// After a failed request, neither a result nor another error can be trusted.
pub(crate) fn unless_failed<T>(
    storage: &Storage,
    path: &Path,
    outcome: Result<T, OpenError>,
) -> Result<T, OpenError> {
    storage.failure().map_or(outcome, |why| Err(OpenError::new(path, OpenCause::Remote(why))))
}
