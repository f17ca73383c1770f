//! Places that hold several backups: the repositories of pgBackRest, WAL-G and Barman, and folders
//! of plain backups.
//!
//! Each tool has a module that implements [`Repository`]. The module `locate` finds the repository
//! for a path, and `choose` picks a backup and its parents. No code outside this module depends on
//! a particular tool.

pub(crate) mod barman;
mod choose;
mod info;
mod locate;
pub(crate) mod pgbackrest;
mod plain;
pub(crate) mod time;
mod wal;
pub(crate) mod walg;

use std::path::{Path, PathBuf};
use std::{fmt, fs};

pub use self::info::{BackupInfo, BackupKind};
pub use self::locate::Repositories;
pub(crate) use self::wal::WalArchive;
use crate::source::backup::Backup;
use crate::source::error::Error;
use crate::source::options::Options;
use crate::source::storage::is_url;

/// The backups of one cluster.
trait Repository: fmt::Debug {
    /// Returns the name of the backup tool.
    fn tool(&self) -> &'static str;

    fn path(&self) -> &Path;

    /// Lists the backups, oldest first, including the unfinished ones.
    fn backups(&self) -> Result<Vec<BackupInfo>, Error>;

    /// Opens `chain[0]`. The other elements are its parents, back to a full backup.
    fn open(&self, chain: &[&BackupInfo], options: &Options) -> Result<Backup, Error>;

    /// Returns whether a backup can only be opened together with all its parents.
    fn needs_parents(&self) -> bool {
        true
    }

    /// Makes the error for a backup that uses an unsupported `feature`. `restore` is the shell
    /// command that restores the backup.
    fn unsupported(&self, feature: &str, restore: &str) -> Error {
        let tool = self.tool();
        Error::Unsupported(format!(
            "this {tool} backup uses {feature}, which pgscan does not read; restore it \
             with: {restore}"
        ))
    }
}

/// Returns a form of the path whose `ancestors` are the folders above it. That is not so for `.` or
/// a symbolic link. Other paths are not changed, so that messages show them as they were typed.
fn resolved(path: &Path) -> PathBuf {
    let is_plain = |it: &Path| it.file_name().is_some() && !it.is_symlink();
    let is_deep_enough = path.ancestors().take(4).filter(|it| is_plain(it)).count() == 4;
    if is_url(path) || is_deep_enough {
        return path.to_owned();
    }
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

/// Quotes a path for the shell.
fn quote(path: &Path) -> String {
    crate::source::tar::quote(&path.to_string_lossy())
}
