//! Warnings: facts that the user should be told, but that do not stop the work.

use std::fmt;
use std::path::PathBuf;

use crate::{Cluster, ClusterState, MajorVersion, ProblemKind};

/// A warning with its kind. It is displayed as its message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Warning {
    /// The kind, for programs to match on.
    pub kind: WarningKind,
    /// One sentence for people to read. The wording can change in any release.
    pub message: String,
    /// Whether the result needs evidence that is missing. It is then approximate or not verified.
    pub lacks_evidence: bool,
}

/// The kind of a [`Warning`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WarningKind {
    /// The control file near a single file cannot be used.
    UnusableControlFile,
    /// The version was taken from a file or directory name, and not from a control file.
    VersionInferred,
    /// The version cannot be determined, so one is assumed.
    VersionAssumed,
    /// The control file contradicts the version that was given.
    VersionOverruled,
    /// A page has a wrong checksum, but it is not known whether the cluster has checksums.
    ChecksumsUnknown,
    /// The data directory is above or below the path that was given.
    DirectoryFound,
    /// A server is running on the data directory.
    ServerRunning,
    /// The cluster was not shut down cleanly and its WAL was not replayed, so its files may lack
    /// recent changes.
    NotShutDown,
    /// A page is newer than the end of the WAL, or the WAL goes on after a gap.
    WalTooShort,
    /// The cluster was shut down, but the WAL with its last checkpoint was not found.
    NoCheckpoint,
    /// The WAL after the end of a backup is not found, or has a format that cannot be read.
    ArchiveNotRead,
    /// A segment at the end of the WAL archive is not complete yet.
    UnfinishedSegment,
    /// A timeline that a default restore leaves has later commits than the one that it follows.
    LaterTimeline,
    /// One of the other backups of a repository could not be checked.
    BackupNotChecked,
    /// A tablespace is read from this directory, which the original cluster uses too.
    TablespaceNotCopied(PathBuf),
    /// A tablespace mapping matches no tablespace.
    UnusedMapping,
    /// A backup manifest is ignored, because a server has run on the copy since it was written.
    StaleManifest,
    /// A backup manifest cannot be used, so missing files may go unnoticed.
    DamagedManifest,
    /// There is a newer backup than the one that is read, but it is not finished.
    UnfinishedBackup,
    /// An excluded pattern matches no selected relation.
    UnusedExclusion,
    /// The selection has no relation of the kind that the job reads.
    NothingSelected,
    /// The outcome of some transactions is unknown and was assumed.
    TransactionsAssumed,
    /// It is unknown whether some rows are live, because the WAL was not replayed.
    UnknownRows,
    /// A sign of damage that can have a harmless cause.
    Doubt(ProblemKind),
    /// Damage outside the report's rows that affects the job.
    Damage(ProblemKind),
    /// A slower way of reading was used, because the preferred one is not available.
    IoFallback,
    /// An index's file was read without its catalogs, so its definition is assumed.
    NoCatalogs,
    /// A partitioned index is invalid.
    InvalidPartitionedIndex,
    /// The index of a scan is partial, so some rows are left out.
    PartialIndex,
    /// Backslashes in keys were read as escapes. The CSV format keeps them.
    KeyBackslashes,
    /// Quotes in keys were read as in CSV. The text format keeps them.
    KeyQuotes,
    /// Something else was assumed about how keys are written.
    KeySyntax,
    /// Fewer than half of the keys are in the index, so the hit ratios may be misleading.
    FewKeysFound,
    /// The baseline comes from another cluster.
    ForeignBaseline,
    /// Tables that inherit from a selected table were not selected themselves.
    ChildrenNotSelected,
    /// Keys are out of order under a collation library that may differ from the server's.
    OtherCollationLibrary,
}

impl Warning {
    /// Returns a warning if the cluster needed WAL replay. `why` is the reason why it was not
    /// replayed.
    pub fn of_missing_replay(cluster: &Cluster, why: impl fmt::Display) -> Option<Warning> {
        let state = cluster.control.state;
        let what = match state {
            _ if cluster.is_backup => "is a base backup".to_owned(),
            ClusterState::ShutDown => return None,
            state => format!("is \"{state}\""),
        };
        let message = format!(
            "the cluster {what} and was not recovered ({why}), so its files may lack recent changes"
        );
        Some(Warning::new(WarningKind::NotShutDown, message))
    }

    /// Creates a warning.
    pub fn new(kind: WarningKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), lacks_evidence: false }
    }

    /// Returns the same warning, with [`lacks_evidence`](Self::lacks_evidence) set.
    #[must_use]
    pub fn not_verified(self) -> Self {
        Self { lacks_evidence: true, ..self }
    }

    /// Returns a warning if the user gave a version that differs from the control file's.
    pub fn of_version(given: Option<MajorVersion>, actual: MajorVersion) -> Option<Self> {
        let given = given.filter(|&given| given != actual)?;
        let message =
            format!("version {given} is ignored: the control file says PostgreSQL {actual}");
        Some(Self::new(WarningKind::VersionOverruled, message))
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.message)
    }
}
