//! What every backup tool provides: a list of its backups, and a way to open one.

use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use super::needless_base_dir;
use crate::error::OpenCause;
use crate::options::OpenOptions;
use crate::source::backup::Backup;
use crate::source::codec::Codec;

/// The backups of one cluster.
pub(super) trait Repository: fmt::Debug {
    /// Returns the name of the backup tool.
    fn tool(&self) -> &'static str;

    /// Lists the backups, oldest first, including the unfinished ones.
    fn backups(&self) -> Result<Vec<BackupInfo>, OpenCause>;

    /// Like [`Self::backups`], but takes the time to find out all that a list should show.
    fn described_backups(&self) -> Result<Vec<BackupInfo>, OpenCause> {
        self.backups()
    }

    /// If the tool can keep its backups in another folder, returns the repository with the one that
    /// has them. `given` is the folder that the user has named.
    fn with_base_dir(&self, given: Option<&Path>) -> Result<Option<Rc<dyn Repository>>, OpenCause> {
        given.map_or(Ok(None), |_| Err(needless_base_dir()))
    }

    /// Opens `chain[0]`. The other elements are its parents, back to a full backup.
    fn open(&self, chain: &[&BackupInfo], options: &OpenOptions) -> Result<Backup, OpenCause>;

    /// If this backup was finished, and has since lost what is needed to open it, returns why.
    fn why_broken(&self, _backup: &BackupInfo) -> Option<&'static str> {
        None
    }

    /// Returns whether a backup can only be opened together with all its parents.
    fn needs_parents(&self) -> bool {
        true
    }

    /// Describes an unfinished backup, about which nothing more is known.
    fn unfinished(&self, label: &str, kind: BackupKind, path: PathBuf) -> BackupInfo {
        let (label, tool) = (label.to_owned(), self.tool());
        let (start, end, size, stored_size, parent) = (None, None, None, None, None);
        let is_finished = false;
        BackupInfo { label, kind, start, end, size, stored_size, parent, is_finished, tool, path }
    }

    /// Returns the compression that the extension of a backup's files stands for.
    fn compression(
        &self,
        extension: &str,
        restore: &str,
    ) -> Result<Option<&'static Codec>, OpenCause> {
        let extension = extension.trim_start_matches('.');
        match Codec::of_extension(extension) {
            None if !extension.is_empty() => {
                Err(self.unsupported(&format!("{extension} compression"), restore))
            }
            codec => Ok(codec),
        }
    }

    /// Makes the error for a backup that uses an unsupported `feature`. `restore` is the shell
    /// command that restores the backup.
    fn unsupported(&self, feature: &str, restore: &str) -> OpenCause {
        let tool = self.tool();
        OpenCause::Unsupported(format!(
            "this {tool} backup uses {feature}, which pgscan does not read; restore it \
             with: {restore}"
        ))
    }
}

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
    /// The bytes that this backup adds to the repository, without its WAL archive. If the tool has
    /// not recorded that, [`list_backups`](crate::list_backups) adds up the files of its folder.
    pub stored_size: Option<u64>,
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

pub(super) fn from_unix_seconds(seconds: u32) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into())
}

/// Parses a time in UTC or with an offset, such as `2026-01-31 02:00:07.5+01:00`.
pub(crate) fn parse_time(text: &str) -> Option<SystemTime> {
    let text = text.replace(" UTC", "Z").replace(" GMT", "Z").replace(" +", "+").replace(" -", "-");
    let seconds = text.parse::<jiff::Timestamp>().ok()?.as_second();
    seconds.try_into().ok().map(from_unix_seconds)
}
