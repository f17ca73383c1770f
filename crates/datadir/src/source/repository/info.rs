//! The description of one backup in a repository.

use std::path::PathBuf;
use std::time::SystemTime;

use super::Repository;

/// A backup in a repository, or in a folder of backups.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupInfo {
    /// The name that the backup tool gave the backup, or else the name of its folder.
    pub label: String,
    /// Whether the backup holds the whole cluster or only changes.
    pub kind: BackupKind,
    /// The time at which the backup began, if it is known.
    pub start: Option<SystemTime>,
    /// The time at which the backup ended, if it is known.
    pub end: Option<SystemTime>,
    /// The size of the cluster in bytes, as the backup tool recorded it.
    pub size: Option<u64>,
    /// The label of the backup on which this one is based.
    pub parent: Option<String>,
    /// Whether the backup tool has finished the backup. An unfinished one cannot be opened.
    pub is_finished: bool,
    /// The name of the backup tool: `pgBackRest`, `WAL-G`, `Barman` or `pg_basebackup`.
    pub tool: &'static str,
    /// The backup's folder. Opening this path opens the backup.
    pub path: PathBuf,
}

/// How much of a cluster a backup holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackupKind {
    /// The backup holds the whole cluster.
    Full,
    /// The backup holds the changes since a full backup. Only pgBackRest has this kind.
    Differential,
    /// The backup holds the changes since an earlier backup of any kind. WAL-G calls it a delta.
    Incremental,
}

impl BackupKind {
    /// Returns the name in lower case, such as `full`. The names are stable.
    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Differential => "differential",
            Self::Incremental => "incremental",
        }
    }
}

impl BackupInfo {
    /// Describes an unfinished backup, about which nothing more is known.
    pub(super) fn new(
        repository: &dyn Repository,
        label: &str,
        kind: BackupKind,
        path: PathBuf,
    ) -> Self {
        Self {
            label: label.to_owned(),
            kind,
            start: None,
            end: None,
            size: None,
            parent: None,
            is_finished: false,
            tool: repository.tool(),
            path,
        }
    }
}
