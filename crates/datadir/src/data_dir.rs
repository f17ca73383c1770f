//! A data directory, and the files of its relations.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use backups::{Backup, BackupInfo, Manifests, Storage};
use heapscan::Transactions;
use pagefile::release::Release;
use pagefile::{
    Cluster, Files, Fork, ForkKind, Lsn, Oid, PageChecks, Problem, ProblemKind, Problems,
};

use crate::recovery::Recovery;
use crate::{Entry, OpenCause, OpenError, OpenOptions, Persistence, StoredRelation};

/// A copy of a cluster.
#[derive(Debug)]
pub struct DataDir {
    pub(crate) files: Arc<dyn Files>,
    pub(crate) release: &'static Release,
    pub(crate) checks: PageChecks,
    cluster: Cluster,
    transactions: Arc<Transactions>,
    pub(crate) named_database: Option<Oid>,
    pub(crate) notes: Vec<Note>,
    manifests: Manifests,
    recovery: Recovery,
    archive_problems: Vec<Problems>,
    /// If it is compressed: its archive, and the command that unpacks it.
    unpacking: Option<(PathBuf, String)>,
    /// What finds its files, and the path that it was opened by.
    pub(crate) storage: (Storage, PathBuf),
}

/// Something about a [`DataDir`] that its user should be told.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Note {
    /// The path given lies above or within this data directory, which is read in its place.
    FoundAt(PathBuf),
    /// A server with this process id is running on it.
    ServerRunning(u32),
    /// A tablespace is read from here, which seems to be where the original cluster keeps it.
    TablespaceNotCopied(PathBuf),
    /// This path was mapped, but no tablespace has it.
    UnusedMapping(PathBuf),
    /// This manifest is ignored, because a server has run on the copy since it was written.
    StaleManifest(PathBuf),
    /// A manifest cannot be used, so files that the backup has lost may go unnoticed.
    DamagedManifest(Problem),
    /// This backup of a repository is read, as no label was given.
    BackupChosen(BackupInfo),
    /// The backup with this label is newer than the one that is read, but is not finished.
    UnfinishedBackup(String),
}

#[doc(hidden)]
impl From<backups::Note> for Note {
    fn from(note: backups::Note) -> Self {
        match note {
            backups::Note::TablespaceNotCopied(path) => Self::TablespaceNotCopied(path),
            backups::Note::UnusedMapping(path) => Self::UnusedMapping(path),
            backups::Note::StaleManifest(path) => Self::StaleManifest(path),
            backups::Note::DamagedManifest(problem) => Self::DamagedManifest(problem),
            backups::Note::BackupChosen(backup) => Self::BackupChosen(backup),
            backups::Note::UnfinishedBackup(label) => Self::UnfinishedBackup(label),
        }
    }
}

impl DataDir {
    pub(crate) fn new(
        backup: Backup,
        cluster: Cluster,
        checks: PageChecks,
        recovery: Recovery,
    ) -> Self {
        let Backup { files, manifests, problems, notes, unpacking, .. } = backup;
        let transactions = Transactions::open(Arc::clone(&files), &cluster);
        // Replay may have removed files that the manifest lists.
        let transactions = match manifests.lister().filter(|_| !cluster.consistent) {
            Some(lists) => transactions.with_manifest(lists),
            None => transactions,
        };
        Self {
            release: Release::nearest(cluster.control.version),
            transactions: Arc::new(transactions),
            files,
            checks,
            cluster,
            notes: notes.into_iter().map(Note::from).collect(),
            named_database: None,
            manifests,
            recovery,
            archive_problems: problems,
            unpacking,
            storage: Default::default(),
        }
    }

    /// Opens a data directory with the default [`OpenOptions`].
    ///
    /// # Errors
    /// As for [`OpenOptions::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        OpenOptions::new().open(path)
    }

    /// The state in which it was copied.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// What became of its transactions.
    pub fn transactions(&self) -> &Arc<Transactions> {
        &self.transactions
    }

    /// Its files.
    pub fn files(&self) -> &Arc<dyn Files> {
        &self.files
    }

    /// The database whose folder it was opened by.
    pub fn named_database(&self) -> Option<Oid> {
        self.named_database
    }

    /// What was noticed in opening it.
    pub fn notes(&self) -> &[Note] {
        &self.notes
    }

    /// What became of its WAL.
    #[doc(hidden)]
    pub fn recovery(&self) -> &Recovery {
        &self.recovery
    }

    /// What its files can be checked against.
    #[doc(hidden)]
    pub fn manifests(&self) -> &Manifests {
        &self.manifests
    }

    /// The faults that concern no single relation: one list for each archive that is cut off or
    /// damaged, one for a backup that has lost its label, and one for WAL that is broken.
    pub fn archive_problems(&self) -> &[Problems] {
        &self.archive_problems
    }

    /// Whether its forks can be read in any way, and not only by [`pagefile::scan_forks`].
    ///
    /// # Errors
    /// [`OpenCause::Compressed`].
    pub fn check_random_access(&self) -> Result<(), OpenError> {
        let Some((path, command)) = self.unpacking.clone() else { return Ok(()) };
        Err(OpenError::new(path, OpenCause::Compressed(command)))
    }

    /// Whether every request to S3 has succeeded so far. Ask this before you believe in any damage: after
    /// a failure, files that could not be fetched may have been reported as unreadable.
    ///
    /// # Errors
    /// [`OpenCause::Remote`].
    pub fn check_storage(&self) -> Result<(), OpenError> {
        crate::find::unless_failed(&self.storage.0, &self.storage.1, Ok(()))
    }

    /// Measures one of a relation's forks.
    ///
    /// # Errors
    /// If it has no such file, or that cannot be measured.
    pub fn fork(&self, entry: &Entry, kind: ForkKind) -> io::Result<Fork> {
        let path = entry.path.as_deref().ok_or(io::ErrorKind::NotFound)?;
        let is_logged = entry.persistence == Persistence::Permanent;
        let checks = if is_logged { self.checks_of(kind) } else { self.checks_of(kind).unlogged() };
        if !self.recovery.is_partial(path) {
            return entry.segments.open(&*self.files, path, kind, checks);
        }
        let fork = entry.segments.open(&*self.files, path, kind, checks.partly_replayed())?;
        // No figure rests on the pages of these that replay leaves out.
        let is_expected = |name| ["gin", "gist", "spgist", "brin"].contains(&name);
        Ok(match entry.access_method.as_deref().is_some_and(is_expected) {
            true => fork,
            false => fork.with_doubt_of(
                ProblemKind::Wal,
                "some of its WAL records are an extension's and were not replayed, so its pages may be out of date",
            ),
        })
    }

    /// Like [`fork`](Self::fork), for files that no catalog is known to name.
    ///
    /// # Errors
    /// If there is no such file, or it cannot be measured.
    pub fn stored_fork(&self, stored: &StoredRelation, kind: ForkKind) -> io::Result<Fork> {
        stored.segments.open(&*self.files, &stored.path, kind, self.checks_of(kind).unlogged())
    }

    fn checks_of(&self, kind: ForkKind) -> PageChecks {
        let is_map = matches!(kind, ForkKind::FreeSpaceMap | ForkKind::VisibilityMap);
        match self.cluster.replayed_to {
            // The WAL has no images of most of their pages, and a server zeroes one that is torn.
            Some(_) if is_map => self.checks.changing(Lsn(0), None),
            _ => self.checks,
        }
    }
}
