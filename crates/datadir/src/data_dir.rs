//! Opening a data directory, and the files of its relations.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use heapscan::Transactions;
use pagefile::release::Release;
use pagefile::{Cluster, Files, Fork, Oid, PageChecks, Problems, ScanOptions, SideFork};

use crate::locate::{Located, locate, running_server};
use crate::rows::NAME_SIZE;
use crate::tablespace::{self, Locations};
use crate::{Entry, OpenCause, OpenError, Persistence, StoredRelation};

/// A copy of a cluster.
#[derive(Debug)]
pub struct DataDir {
    pub(crate) files: Arc<dyn Files>,
    pub(crate) release: &'static Release,
    pub(crate) checks: PageChecks,
    pub(crate) locations: Locations,
    cluster: Cluster,
    transactions: Arc<Transactions>,
    named_database: Option<Oid>,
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

/// How to open a [`DataDir`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    checksums: Option<bool>,
    pub(crate) mappings: Vec<(PathBuf, PathBuf)>,
    #[cfg_attr(not(feature = "tar"), expect(dead_code, reason = "only archives use it"))]
    pub(crate) scan: ScanOptions,
    #[cfg_attr(not(feature = "tar"), expect(dead_code, reason = "only archives use it"))]
    pub(crate) random_access: bool,
}

impl OpenOptions {
    /// Leaves everything to the copy.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to verify checksums. By default they are if the control file says that pages have them.
    pub fn checksums(self, verify: bool) -> Self {
        Self { checksums: Some(verify), ..self }
    }

    /// Looks in `new` for the tablespace that the copy says is in `old`. If the copy is an archive,
    /// `new` may be one too.
    pub fn tablespace_mapping(mut self, old: impl Into<PathBuf>, new: impl Into<PathBuf>) -> Self {
        self.mappings.push((old.into(), new.into()));
        self
    }

    /// How to read a compressed archive in opening it, which takes a pass over all of it.
    pub fn scan_options(self, scan: ScanOptions) -> Self {
        Self { scan, ..self }
    }

    /// Whether to refuse a compressed archive, and so spare that pass. See
    /// [`DataDir::check_random_access`].
    pub fn random_access(self, random_access: bool) -> Self {
        Self { random_access, ..self }
    }

    /// Opens the data directory at `path`, or the only one beneath it, or the one in which it is a
    /// database's folder. Nothing of it is ever opened for writing.
    ///
    /// With the feature `tar`, `path` may also be a tar archive of one, or the directory that
    /// `pg_basebackup --format=tar` has made. The features `gzip`, `lz4` and `zstd` add those
    /// compressions. The catalogs of such an archive are copied to a temporary file that has no name.
    ///
    /// # Errors
    /// If there is none, or it is of a version or kind that cannot be read.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<DataDir, OpenError> {
        let path = path.as_ref();
        self.try_open(path).map_err(|cause| OpenError { path: path.to_owned(), cause })
    }

    fn try_open(&self, given: &Path) -> Result<DataDir, OpenCause> {
        #[cfg(feature = "tar")]
        if let Some(archive) = crate::archive::locate(given)? {
            return crate::archive::open(&archive, self);
        }
        let Located { root, database } = locate(given)?;
        let cluster = Cluster::read(&pagefile::Directory::new(&root))?;
        let checks = self.check(&cluster)?;
        let mut notes = Vec::new();
        notes.extend((root != given).then(|| Note::FoundAt(root.clone())));
        notes.extend(running_server(&root).map(Note::ServerRunning));
        let release = Release::nearest(cluster.control.version);
        let (files, locations) = tablespace::resolve(&root, release, &self.mappings, &mut notes);
        let dir = DataDir::new(Arc::new(files), cluster, checks, notes);
        Ok(DataDir { locations, named_database: database, ..dir })
    }

    pub(crate) fn check(&self, cluster: &Cluster) -> Result<PageChecks, OpenCause> {
        let control = &cluster.control;
        if cluster.is_incremental {
            Err(OpenCause::Incremental)
        } else if control.name_size as usize != NAME_SIZE {
            Err(OpenCause::NameSize(control.name_size))
        } else if self.checksums == Some(true) && !control.checksums {
            Err(OpenCause::NoChecksums)
        } else {
            Ok(cluster.page_checks().checksums(self.checksums.unwrap_or(control.checksums)))
        }
    }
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
        Err(OpenError { path, cause: OpenCause::Compressed(command) })
    }

    /// Measures a relation's main fork or, with `side`, another.
    ///
    /// # Errors
    /// If it has no such file, or that cannot be measured.
    pub fn fork(&self, entry: &Entry, side: Option<SideFork>) -> io::Result<Fork> {
        let path = entry.path.as_deref().ok_or(io::ErrorKind::NotFound)?;
        let is_logged = entry.persistence == Persistence::Permanent;
        let checks = if is_logged { self.checks } else { self.checks.unlogged() };
        entry.segments.open(&*self.files, path, side, checks)
    }

    /// Like [`fork`](Self::fork), for files that no catalog is known to name.
    ///
    /// # Errors
    /// If there is no such file, or it cannot be measured.
    pub fn stored_fork(&self, stored: &StoredRelation, side: Option<SideFork>) -> io::Result<Fork> {
        stored.segments.open(&*self.files, &stored.path, side, self.checks.unlogged())
    }
}
