//! Warnings, and how the observations of the other crates are turned into them.

use std::fmt;
use std::path::PathBuf;

use datadir::{DataDir, Recovery};
use heapscan::Transactions;
use pagefile::{
    Cluster, ClusterState, MajorVersion, Note, Problem, ProblemKind, Problems, Relation,
};

use self::WarningKind as Kind;

/// The maximum number of warnings for one relation. More would hide those about other relations.
const MAX_DOUBTS: usize = 10;

/// A warning with its kind. It is displayed as its message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Warning {
    /// The kind, for programs to match on.
    pub kind: WarningKind,
    /// One sentence for people to read. The wording can change in any release.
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
    /// The version cannot be determined, so one is assumed. See
    /// [`pg_version`](crate::OpenOptions::pg_version).
    VersionAssumed,
    /// The control file contradicts the version that was given.
    VersionOverruled,
    /// It is not known whether pages have checksums. See
    /// [`checksums`](crate::OpenOptions::checksums).
    ChecksumsUnknown,
    /// Checksums are not verified, so some damage cannot be detected.
    ChecksumsOff,
    /// The data directory is above or below the path that was given.
    DirectoryFound,
    /// A server is running on the data directory.
    ServerRunning,
    /// The cluster was not shut down cleanly and its WAL was not replayed, so its files may lack
    /// recent changes. See [`wal_dir`](crate::OpenOptions::wal_dir).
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
    /// No backup of the repository was named, so the one with this label is read. See
    /// [`backup`](crate::OpenOptions::backup).
    BackupChosen(String),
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
    /// Backslashes in keys were read as escapes. [`KeyFormat::Csv`](crate::KeyFormat::Csv) keeps
    /// them.
    KeyBackslashes,
    /// Quotes in keys were read as in CSV. [`KeyFormat::Text`](crate::KeyFormat::Text) keeps them.
    KeyQuotes,
    /// Something else was assumed about how keys are written.
    KeySyntax,
    /// Fewer than half of the keys are in the index, so the hit ratios may be misleading.
    FewKeysFound,
    /// The baseline comes from another cluster.
    ForeignBaseline,
    /// Tables that inherit from a selected table were not selected themselves.
    ChildrenNotSelected,
    /// None of the above, such as a text that the caller added to
    /// [`warnings`](crate::Report::warnings).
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

pub(crate) fn of_file(file: &Relation) -> Vec<Warning> {
    let version = file.version();
    let explain = |note: &Note| {
        Some(match note {
            Note::UnusableControlFile { path, cause, .. } => Warning::new(
                Kind::UnusableControlFile,
                format!("{} is not used: {cause}", path.display()),
            ),
            Note::VersionFrom(path) => Warning::new(
                Kind::VersionInferred,
                format!("assuming PostgreSQL {version}, from {}", path.display()),
            ),
            Note::VersionAssumed => Warning::new(
                Kind::VersionAssumed,
                format!(
                    "the version that wrote the file is unknown: assuming PostgreSQL {version}"
                ),
            ),
            Note::VersionOverruled(asked) => overruled(*asked, version),
            Note::ChecksumsUnknown => Warning::new(
                Kind::ChecksumsUnknown,
                "checksums are not verified, because no control file says whether the cluster has \
                 them",
            ),
            _ => return None,
        })
    };
    let why = "no WAL is replayed for a single file";
    let state = file.cluster().and_then(|cluster| of_state(cluster, why));
    file.notes().iter().filter_map(explain).chain(state).collect()
}

pub(crate) fn of_data_dir(dir: &DataDir, asked: Option<MajorVersion>) -> Vec<Warning> {
    use datadir::Note;
    let explain = |note: &Note| {
        Some(match note {
            Note::FoundAt(root) => {
                let part = if dir.named_database().is_some() { "one database of " } else { "" };
                let message = format!("reading {part}the data directory {}", root.display());
                Warning::new(Kind::DirectoryFound, message)
            }
            Note::ServerRunning(pid) => Warning::new(
                Kind::ServerRunning,
                format!(
                    "a server (process {pid}) is running on this directory, so files can change \
                     while they are read, and pgscan competes with the server for I/O"
                ),
            ),
            Note::TablespaceNotCopied(place) => Warning::new(
                Kind::TablespaceNotCopied(place.clone()),
                format!(
                    "a tablespace is read from {}, which seems to hold the original cluster's \
                     files and not the copy's",
                    place.display()
                ),
            ),
            Note::UnusedMapping(old) => Warning::new(
                Kind::UnusedMapping,
                format!("a mapping is not used: no tablespace is in {}", old.display()),
            ),
            Note::StaleManifest(path) => Warning::new(
                Kind::StaleManifest,
                format!(
                    "{} is ignored, because a server has run on the copy since it was written",
                    path.display()
                ),
            ),
            Note::DamagedManifest(problem) => Warning::new(
                Kind::DamagedManifest,
                format!("{problem}; without the manifest, missing files may go unnoticed"),
            ),
            Note::BackupChosen(backup) => Warning::new(
                Kind::BackupChosen(backup.label.clone()),
                format!("reading the {} backup {}", backup.tool, backup.label),
            ),
            Note::UnfinishedBackup(label) => Warning::new(
                Kind::UnfinishedBackup,
                format!("the backup {label} is newer, but it is not finished"),
            ),
            _ => return None,
        })
    };
    let version = dir.cluster().control.version;
    let asked = asked.filter(|&asked| asked != version).map(|asked| overruled(asked, version));
    dir.notes().iter().filter_map(explain).chain(asked).chain(of_recovery(dir)).collect()
}

fn of_recovery(dir: &DataDir) -> Option<Warning> {
    match dir.recovery() {
        Recovery::NotNeeded => None,
        Recovery::NotReplayed(why) => of_state(dir.cluster(), why),
        // The problem also gets a row, but a job that cannot read the catalogs fails without any
        // rows.
        Recovery::Broken(problem) => of_state(dir.cluster(), &problem.to_string())
            .map(|warning| Warning { kind: Kind::Damage(problem.kind), ..warning }),
        Recovery::Replayed { early_end, .. } => early_end.as_ref().map(|fault| {
            let message = format!(
                "{fault}; replay stopped there, as it would on a server, but more WAL follows, so \
                 transactions are probably lost"
            );
            Warning::new(Kind::Doubt(fault.kind), message)
        }),
    }
}

fn overruled(asked: MajorVersion, version: MajorVersion) -> Warning {
    let message = format!("version {asked} is ignored: the control file says PostgreSQL {version}");
    Warning::new(Kind::VersionOverruled, message)
}

/// Returns a warning if the cluster needed WAL replay. `why` is the reason why it was not replayed.
fn of_state(cluster: &Cluster, why: &str) -> Option<Warning> {
    let state = cluster.control.state;
    let what = match state {
        _ if cluster.is_backup => "is a base backup".to_owned(),
        ClusterState::ShutDown => return None,
        state => format!("is \"{state}\""),
    };
    let message = format!(
        "the cluster {what} and was not recovered ({why}), so its figures may lack recent changes"
    );
    Some(Warning::new(Kind::NotShutDown, message))
}

/// Returns the warnings of a job that has checked the visibility of tuples.
pub(crate) fn of_transactions(transactions: &Transactions) -> Vec<Warning> {
    let assumed = transactions.has_assumed().then(|| {
        "there is no pg_xact to read, so transactions without hint bits are assumed to have \
         committed; for exact figures, name the data directory"
            .to_owned()
    });
    let unread = transactions.problems().iter().map(|problem| {
        format!("{problem}; rows that prepared transactions inserted may count as dead")
    });
    unread.chain(assumed).map(|message| Warning::new(Kind::TransactionsAssumed, message)).collect()
}

/// Returns a warning about `count` rows that were written by transactions whose outcome is unknown.
pub(crate) fn of_unknown_rows(count: u64) -> Option<Warning> {
    let rows = if count == 1 { "row belongs" } else { "rows belong" };
    let message = format!(
        "{count} {rows} to transactions that had not ended when their status was copied; without \
         the WAL their outcome is unknown, so they are assumed to have rolled back"
    );
    (count > 0).then(|| Warning::new(Kind::UnknownRows, message))
}

/// Returns a warning for each doubt. `prefix` is empty, or the name of a relation and a colon.
pub(crate) fn of_doubts(prefix: &str, doubts: &Problems) -> Vec<Warning> {
    let warning =
        |doubt: &Problem| Warning::new(Kind::Doubt(doubt.kind), format!("{prefix}{doubt}"));
    let mut warnings: Vec<_> = doubts.listed().iter().take(MAX_DOUBTS).map(warning).collect();
    if let (more @ 1.., Some(last)) = (doubts.count() - warnings.len() as u64, warnings.last_mut())
    {
        last.message.push_str(&format!(" (and {more} more)"));
    }
    warnings
}

/// Returns one warning for all `problems`, with the kind of the first. `prefix` says how the damage
/// affects the job.
pub(crate) fn of_damage(prefix: &str, problems: &Problems) -> Option<Warning> {
    let kind = Kind::Damage(problems.listed().first()?.kind);
    Some(Warning::new(kind, format!("{prefix}{problems}")))
}
