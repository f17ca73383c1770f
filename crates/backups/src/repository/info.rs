//! What a repository says of one backup.

use std::path::PathBuf;
use std::time::SystemTime;

use super::Repository;

/// A backup in a repository, or in a folder of backups.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupInfo {
    /// The name that its tool gave it, or that of its folder.
    pub label: String,
    /// Whether it holds everything, or only what changed.
    pub kind: BackupKind,
    /// When it began, if that is known.
    pub start: Option<SystemTime>,
    /// When it ended, if that is known.
    pub end: Option<SystemTime>,
    /// The bytes of the cluster, as its tool recorded them.
    pub size: Option<u64>,
    /// The label of the backup that it builds on.
    pub parent: Option<String>,
    /// Whether its tool has finished it. No other backup can be opened.
    pub is_finished: bool,
    /// `pgBackRest`, `WAL-G`, `Barman` or `pg_basebackup`.
    pub tool: &'static str,
    /// Its folder, by which it can be opened.
    pub path: PathBuf,
}

/// How much of a cluster a backup holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackupKind {
    /// All of it.
    Full,
    /// What changed since a full backup. Only pgBackRest has this kind.
    Differential,
    /// What changed since any earlier backup. WAL-G calls it a delta.
    Incremental,
}

impl BackupKind {
    /// Its name in lower case. A name never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Differential => "differential",
            Self::Incremental => "incremental",
        }
    }
}

impl BackupInfo {
    /// One that is not finished.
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
