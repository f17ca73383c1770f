//! Opening a data directory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::release::Release;
use pagefile::{Cluster, PageChecks, ScanOptions};

use crate::locate::{Located, locate, running_server};
use crate::rows::NAME_SIZE;
use crate::{DataDir, Note, OpenCause, OpenError, tablespace};

/// Whether [`OpenOptions::open`] takes a file for an archive: its content is a tar archive's or is
/// compressed, or it is named as one, though a failed backup has left it empty. Without the feature
/// `tar`, no file is.
pub fn is_archive(path: impl AsRef<Path>) -> bool {
    #[cfg(not(feature = "tar"))]
    let is_archive = |_: &Path| false;
    #[cfg(feature = "tar")]
    let is_archive = crate::archive::is_archive;
    is_archive(path.as_ref())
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
        self.try_open(path).map_err(|cause| OpenError::new(path, cause))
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
        let mut dir = DataDir::new(Arc::new(files), cluster, checks, notes);
        (dir.locations, dir.named_database) = (locations, database);
        Ok(dir)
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
