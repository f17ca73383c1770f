//! The other backups of a repository, and what their checks have in common.

use wal::ArchiveCheck;

use crate::source::Repositories;
use crate::{BackupInfo, DataDir, OpenError, OpenOptions};

/// What the checks of some backups of one repository have found, so that those of the other backups
/// need not read the same bytes again. It saves the most if the newest backup is checked first.
///
/// See [`FileCheck::share`](crate::FileCheck::share) and [`DataDir::check_archive`].
#[derive(Debug, Default)]
pub struct SharedChecks {
    pub(crate) archives: Vec<ArchiveCheck>,
    /// A hash of the place and the checksum of each stored file that matches its manifest.
    pub(crate) intact_files: foldhash::HashSet<u64>,
}

impl SharedChecks {
    /// Returns a value that knows nothing yet.
    pub fn new() -> Self {
        Self::default()
    }
}

impl DataDir {
    /// Lists the other backups of the repository from which this one was opened, oldest first. Of the
    /// unfinished ones, it has only those before this one, because opening has reported the others.
    ///
    /// # Errors
    /// Fails if the path that was given is not a repository, or if that cannot be listed.
    pub fn other_backups(&self) -> Result<Vec<BackupInfo>, OpenError> {
        let (options, path) = &self.opened_as;
        let own = self.backup().map(|it| &*it.label);
        let list = Repositories::expect(&options.store, path)
            .and_then(|it| it.backups_beside(own, options));
        self.check_remote()?;
        let mut backups = list.map_err(|cause| OpenError::new(path, cause))?;
        let position = backups.iter().position(|it| Some(&*it.label) == own);
        let newer = backups.split_off(position.unwrap_or(0));
        backups.extend(newer.into_iter().filter(|it| it.is_finished && Some(&*it.label) != own));
        Ok(backups)
    }

    /// Opens one of the [other backups](Self::other_backups) with the same options. The archives and
    /// manifests that it shares with a backup that is still open are not read again.
    ///
    /// # Errors
    /// The same as for [`OpenOptions::open`].
    pub fn open_other(&self, backup: &BackupInfo) -> Result<Self, OpenError> {
        let (options, path) = &self.opened_as;
        let (label, store) = (Some(backup.label.clone()), options.store.for_another_backup());
        OpenOptions { label, store, ..options.clone() }.open_in_store(path)
    }
}
