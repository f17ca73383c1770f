//! Something that the reader of a report should know.

use std::fmt;
use std::path::PathBuf;

use pagefile::ProblemKind;

/// A warning with its kind. It displays as its message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Warning {
    /// What it is about, for a program.
    pub kind: WarningKind,
    /// One sentence, for a person. The wording can change in any release.
    pub message: String,
}

/// The kind of a [`Warning`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WarningKind {
    /// The control file near a single file cannot be used.
    UnusableControlFile,
    /// The version was taken from a file or directory name, and not from a control file.
    VersionInferred,
    /// Nothing shows the version, so one is assumed. See [`pg_version`](crate::OpenOptions::pg_version).
    VersionAssumed,
    /// The control file contradicts the version that was given.
    VersionOverruled,
    /// It is not known whether pages have checksums. See [`checksums`](crate::OpenOptions::checksums).
    ChecksumsUnknown,
    /// Checksums are not verified, so some damage cannot be detected.
    ChecksumsOff,
    /// The data directory is above or below the path that was given.
    DirectoryFound,
    /// A server is running on the data directory.
    ServerRunning,
    /// The cluster was not shut down cleanly and its WAL was not replayed, so its files may lack recent
    /// changes. See [`wal_dir`](crate::OpenOptions::wal_dir).
    NotShutDown,
    /// A tablespace is read from this directory, which seems to belong to the original cluster.
    /// See [`tablespace_mapping`](crate::OpenOptions::tablespace_mapping).
    TablespaceNotCopied(PathBuf),
    /// A tablespace mapping matches no tablespace.
    UnusedMapping,
    /// A backup manifest is ignored, because a server has run on the copy since it was written.
    StaleManifest,
    /// A backup manifest cannot be used, so missing files may go unnoticed.
    DamagedManifest,
    /// This backup of a repository is read, as none was named. See [`backup`](crate::OpenOptions::backup).
    BackupChosen(String),
    /// A newer backup than the one that is read is not finished.
    UnfinishedBackup,
    /// An excluded pattern matches no selected relation.
    UnusedExclusion,
    /// The selection has no relation of the kind that the job reads.
    NothingSelected,
    /// The outcome of some transactions is unknown and was assumed.
    TransactionsAssumed,
    /// The copy does not know whether some rows are live, because its WAL was not replayed.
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
    /// Backslashes in keys were read as escapes. [`KeyFormat::Csv`](crate::KeyFormat::Csv) keeps them.
    KeyBackslashes,
    /// Quotes in keys were read as in CSV. [`KeyFormat::Text`](crate::KeyFormat::Text) keeps them.
    KeyQuotes,
    /// Something else was assumed about how keys are written.
    KeySyntax,
    /// The baseline comes from another cluster.
    ForeignBaseline,
    /// Tables that inherit from a selected table were not selected themselves.
    ChildrenNotSelected,
    /// None of the above, such as a text that the caller added to [`warnings`](crate::Report::warnings).
    Other,
}

impl Warning {
    pub(crate) fn new(kind: WarningKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.message)
    }
}
