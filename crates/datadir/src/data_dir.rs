//! A data directory, and the files of its relations.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use heapscan::Transactions;
use pagefile::release::Release;
use pagefile::{Cluster, Files, Fork, ForkKind, Oid, PageChecks, Problems};

use crate::tablespace::Locations;
use crate::{Entry, OpenCause, OpenError, OpenOptions, Persistence, StoredRelation};

/// A copy of a cluster.
#[derive(Debug)]
pub struct DataDir {
    pub(crate) files: Arc<dyn Files>,
    pub(crate) release: &'static Release,
    pub(crate) checks: PageChecks,
    pub(crate) locations: Locations,
    cluster: Cluster,
    transactions: Arc<Transactions>,
    pub(crate) named_database: Option<Oid>,
    notes: Vec<Note>,
    pub(crate) archive_problems: Vec<Problems>,
    /// If it is compressed: its archive, and the command that unpacks it.
    pub(crate) unpacking: Option<(PathBuf, String)>,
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
}

impl DataDir {
    pub(crate) fn new(
        files: Arc<dyn Files>,
        cluster: Cluster,
        checks: PageChecks,
        notes: Vec<Note>,
    ) -> Self {
        Self {
            release: Release::nearest(cluster.control.version),
            transactions: Arc::new(Transactions::open(Arc::clone(&files), &cluster)),
            files,
            checks,
            cluster,
            notes,
            locations: Locations::new(),
            named_database: None,
            archive_problems: Vec::new(),
            unpacking: None,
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

    /// For each of its archives that is cut off or damaged, what is wrong with it.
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

    /// Measures one of a relation's forks.
    ///
    /// # Errors
    /// If it has no such file, or that cannot be measured.
    pub fn fork(&self, entry: &Entry, kind: ForkKind) -> io::Result<Fork> {
        let path = entry.path.as_deref().ok_or(io::ErrorKind::NotFound)?;
        let is_logged = entry.persistence == Persistence::Permanent;
        let checks = if is_logged { self.checks } else { self.checks.unlogged() };
        entry.segments.open(&*self.files, path, kind, checks)
    }

    /// Like [`fork`](Self::fork), for files that no catalog is known to name.
    ///
    /// # Errors
    /// If there is no such file, or it cannot be measured.
    pub fn stored_fork(&self, stored: &StoredRelation, kind: ForkKind) -> io::Result<Fork> {
        stored.segments.open(&*self.files, &stored.path, kind, self.checks.unlogged())
    }
}
