//! Places that hold several backups: the repositories of pgBackRest, WAL-G and Barman, and folders of
//! plain backups.
//!
//! Each tool lists its backups and opens one. `locate` finds the repository that a path means, and
//! `choose` picks a backup with its parents. Nothing outside this module knows of any tool.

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
use crate::backup::Backup;
use crate::error::Error;
use crate::options::Options;
use crate::storage::is_url;

/// The backups of one cluster.
trait Repository: fmt::Debug {
    /// The name of the program that writes it.
    fn tool(&self) -> &'static str;

    fn path(&self) -> &Path;

    /// The oldest comes first. Those that are not finished are among them.
    fn backups(&self) -> Result<Vec<BackupInfo>, Error>;

    /// Opens the first backup of `chain`, which its parents follow.
    fn open(&self, chain: &[&BackupInfo], options: &Options) -> Result<Backup, Error>;

    /// Whether a backup is of no use without its parents.
    fn needs_parents(&self) -> bool {
        true
    }

    /// Refuses a backup that uses `feature`, and names the line for the shell that restores it.
    fn unsupported(&self, feature: &str, restore: &str) -> Error {
        let tool = self.tool();
        Error::Unsupported(format!(
            "this {tool} backup uses {feature}, which pgscan does not read; restore it with: {restore}"
        ))
    }
}

/// The path in a form whose ancestors are the folders above it. It is changed only if it must be.
fn resolved(path: &Path) -> PathBuf {
    let is_plain = |it: &Path| it.file_name().is_some() && !it.is_symlink();
    let is_deep_enough = path.ancestors().take(4).filter(|it| is_plain(it)).count() == 4;
    if is_url(path) || is_deep_enough {
        return path.to_owned();
    }
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

/// A path as one word for the shell.
fn quote(path: &Path) -> String {
    crate::tar::quote(&path.to_string_lossy())
}
