//! A data directory, and the files of its relations.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::source::{Backup, BackupInfo, Manifests, Storage};
use heapscan::Transactions;
use pagefile::release::Release;
use pagefile::{
    Cluster, Files, Fork, ForkKind, Lsn, Oid, PageChecks, Problem, ProblemKind, Problems,
};

use crate::recovery::Recovery;
use crate::{Entry, OpenCause, OpenError, OpenOptions, Persistence, StoredRelation};

/// An opened copy of a cluster: a data directory, an archive, or a backup in a repository.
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
    /// For a compressed copy, the path of its archive and a shell command that unpacks it.
    unpacking: Option<(PathBuf, String)>,
    /// The storage that holds the copy, and the path that the caller gave.
    pub(crate) storage: (Storage, PathBuf),
}

/// A fact about a [`DataDir`] that the user should be told.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Note {
    /// The given path is above or inside a data directory. That data directory, at this path, is
    /// read instead.
    FoundAt(PathBuf),
    /// A server with this process ID is running on the data directory.
    ServerRunning(u32),
    /// A tablespace is read from this path, which seems to belong to the original cluster and not
    /// to the copy.
    TablespaceNotCopied(PathBuf),
    /// A tablespace mapping was given for this path, but no tablespace has this path.
    UnusedMapping(PathBuf),
    /// This manifest is ignored, because a server has run on the copy since it was written.
    StaleManifest(PathBuf),
    /// A manifest cannot be used, so files that the backup has lost may go unnoticed.
    DamagedManifest(Problem),
    /// No label was given, so this backup of the repository was chosen.
    BackupChosen(BackupInfo),
    /// The backup with this label is newer than the chosen one, but is not finished.
    UnfinishedBackup(String),
}

// `Note` is public API with cases of its own, whereas the backups crate has no public API and
// cannot depend on this crate. That is why there are two types.
#[doc(hidden)]
impl From<crate::source::Note> for Note {
    fn from(note: crate::source::Note) -> Self {
        match note {
            crate::source::Note::TablespaceNotCopied(path) => Self::TablespaceNotCopied(path),
            crate::source::Note::UnusedMapping(path) => Self::UnusedMapping(path),
            crate::source::Note::StaleManifest(path) => Self::StaleManifest(path),
            crate::source::Note::DamagedManifest(problem) => Self::DamagedManifest(problem),
            crate::source::Note::BackupChosen(backup) => Self::BackupChosen(backup),
            crate::source::Note::UnfinishedBackup(label) => Self::UnfinishedBackup(label),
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
        // The manifest does not apply after replay, which may have removed files that it lists.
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
    /// The same as for [`OpenOptions::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        OpenOptions::new().open(path)
    }

    /// The cluster's control file and its state when it was copied.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The commit status of the cluster's transactions.
    pub fn transactions(&self) -> &Arc<Transactions> {
        &self.transactions
    }

    /// The cluster's files, after WAL replay if there was one.
    pub fn files(&self) -> &Arc<dyn Files> {
        &self.files
    }

    /// If the given path was the directory of one database, the OID of that database.
    pub fn named_database(&self) -> Option<Oid> {
        self.named_database
    }

    /// The facts that were noticed while the data directory was opened.
    pub fn notes(&self) -> &[Note] {
        &self.notes
    }

    /// The outcome of WAL replay.
    #[doc(hidden)]
    pub fn recovery(&self) -> &Recovery {
        &self.recovery
    }

    /// The backup manifests against which the files can be checked.
    #[doc(hidden)]
    pub fn manifests(&self) -> &Manifests {
        &self.manifests
    }

    /// The problems that do not belong to a single relation. There is one list for each archive
    /// that is truncated or damaged, one if a backup has lost its label, and one if the WAL is
    /// damaged or incomplete.
    pub fn archive_problems(&self) -> &[Problems] {
        &self.archive_problems
    }

    /// Checks that blocks can be read in any order. If they cannot, forks can be read only with
    /// [`pagefile::scan_forks`].
    ///
    /// # Errors
    /// Fails with [`OpenCause::Compressed`] for a compressed archive.
    pub fn check_random_access(&self) -> Result<(), OpenError> {
        let Some((path, command)) = self.unpacking.clone() else { return Ok(()) };
        Err(OpenError::new(path, OpenCause::Compressed(command)))
    }

    /// Checks that every request to S3 has succeeded so far.
    ///
    /// Call this before you report any damage. After a failed request, files that could not be
    /// fetched may have been reported as unreadable.
    ///
    /// # Errors
    /// Fails with [`OpenCause::Remote`] if a request has failed.
    pub fn check_storage(&self) -> Result<(), OpenError> {
        crate::find::unless_failed(&self.storage.0, &self.storage.1, Ok(()))
    }

    /// Opens one fork of a relation.
    ///
    /// # Errors
    /// Fails if the fork does not exist, or if its size cannot be read.
    pub fn fork(&self, entry: &Entry, kind: ForkKind) -> io::Result<Fork> {
        let path = entry.path.as_deref().ok_or(io::ErrorKind::NotFound)?;
        let is_logged = entry.persistence == Persistence::Permanent;
        let checks = if is_logged { self.checks_of(kind) } else { self.checks_of(kind).unlogged() };
        if !self.recovery.is_partial(path) {
            return entry.segments.open(&*self.files, path, kind, checks);
        }
        let fork = entry.segments.open(&*self.files, path, kind, checks.partly_replayed())?;
        // For these access methods, no figure depends on the pages that replay leaves out of date.
        let is_expected = |name| ["gin", "gist", "spgist", "brin"].contains(&name);
        Ok(match entry.access_method.as_deref().is_some_and(is_expected) {
            true => fork,
            false => fork.with_doubt_of(
                ProblemKind::Wal,
                "some of its WAL records come from an extension and were not replayed, so its pages may be out of date",
            ),
        })
    }

    /// Like [`fork`](Self::fork), but for files that were found without the catalogs.
    ///
    /// # Errors
    /// Fails if the fork does not exist, or if its size cannot be read.
    pub fn stored_fork(&self, stored: &StoredRelation, kind: ForkKind) -> io::Result<Fork> {
        stored.segments.open(&*self.files, &stored.path, kind, self.checks_of(kind).unlogged())
    }

    fn checks_of(&self, kind: ForkKind) -> PageChecks {
        let is_map = matches!(kind, ForkKind::FreeSpaceMap | ForkKind::VisibilityMap);
        match self.cluster.replayed_to {
            // A torn page in a map is not damage. The WAL has no images of most map pages, and a
            // server zeroes a torn one when it reads it.
            Some(_) if is_map => self.checks.changing(Lsn(0), None),
            _ => self.checks,
        }
    }
}
