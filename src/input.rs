//! What a path turns out to be.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use datadir::{DataDir, OpenCause, OpenError, WalReplay};
use heapscan::Transactions;
use pagefile::{Cluster, Layout, MajorVersion, Relation, ScanOptions};

use crate::{Error, Warning, warnings};

/// A data directory, an archive of one, or one relation's file.
#[derive(Debug)]
pub struct Input {
    pub(crate) source: Source,
    warnings: Vec<Warning>,
    warning_texts: Vec<String>,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a run has only one")]
pub(crate) enum Source {
    File(Relation),
    Cluster(DataDir),
}

/// How to open an [`Input`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    file: pagefile::OpenOptions,
    directory: datadir::OpenOptions,
    pg_version: Option<MajorVersion>,
    has_prior: bool,
    has_label: bool,
    needs_wal: bool,
}

impl OpenOptions {
    /// Leaves everything to the control file.
    pub fn new() -> Self {
        Self::default()
    }

    /// The version of a file that has no usable control file.
    pub fn pg_version(self, version: MajorVersion) -> Self {
        Self { file: self.file.pg_version(version), pg_version: Some(version), ..self }
    }

    /// Whether to verify checksums. By default they are if the control file says that pages have them.
    pub fn checksums(self, verify: bool) -> Self {
        let (file, directory) = (self.file.checksums(verify), self.directory.checksums(verify));
        Self { file, directory, ..self }
    }

    /// Looks in `new` for the tablespace that the copy says is in `old`.
    pub fn tablespace_mapping(self, old: impl Into<PathBuf>, new: impl Into<PathBuf>) -> Self {
        Self { directory: self.directory.tablespace_mapping(old, new), ..self }
    }

    /// Adds an earlier backup that an incremental one needs. Give all of them, back to the full
    /// backup, in any order.
    pub fn prior(self, path: impl Into<PathBuf>) -> Self {
        Self { directory: self.directory.prior(path), has_prior: true, ..self }
    }

    /// Which backup of a repository to open, by its tool's own label. Default: the newest finished one.
    pub fn backup(self, label: impl Into<String>) -> Self {
        Self { directory: self.directory.backup(label), has_label: true, ..self }
    }

    /// Whether to replay the WAL of a copy that was not shut down. By default it is, if it is there.
    /// None is replayed for a single file.
    pub fn wal(self, wal: WalReplay) -> Self {
        Self { directory: self.directory.wal(wal), needs_wal: wal == WalReplay::On, ..self }
    }

    /// Looks for WAL in this folder or archive before the copy's own. Each file may be compressed.
    pub fn wal_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { directory: self.directory.wal_dir(path), ..self }
    }

    /// How to read the WAL in opening it, and a compressed archive, which takes a pass over all of it.
    pub fn scan_options(self, scan: ScanOptions) -> Self {
        Self { directory: self.directory.scan_options(scan), ..self }
    }

    /// Whether to refuse a compressed archive at once. A job that needs random access would, but only
    /// after that pass.
    pub fn random_access(self, random_access: bool) -> Self {
        Self { directory: self.directory.random_access(random_access), ..self }
    }

    /// Opens a directory, an archive, a repository or an S3 address as
    /// [`datadir::OpenOptions::open`] does, and another file as
    /// [`pagefile::OpenOptions::open`] does.
    ///
    /// # Errors
    /// [`Error::Directory`], [`Error::File`] or [`Error::PriorWithFile`].
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Input, Error> {
        let path = path.as_ref();
        let is_cluster =
            path.is_dir() || path.starts_with("s3:") || self.has_label || datadir::is_archive(path);
        let (source, warnings) = if is_cluster {
            let cluster = self.directory.open(path)?;
            let warnings = warnings::of_data_dir(&cluster, self.pg_version);
            (Source::Cluster(cluster), warnings)
        } else if self.has_prior && path.is_file() {
            return Err(Error::PriorWithFile(path.to_owned()));
        } else {
            let file = self.file.open(path)?;
            if self.needs_wal && !file.cluster().is_some_and(|cluster| cluster.consistent) {
                let why = "a single file was named, and not its data directory".to_owned();
                return Err(OpenError::new(path, OpenCause::NoWal(why)).into());
            }
            let warnings = warnings::of_file(&file);
            (Source::File(file), warnings)
        };
        let warning_texts = warnings.iter().map(Warning::to_string).collect();
        Ok(Input { source, warnings, warning_texts })
    }
}

impl Input {
    /// Opens a path with the default [`OpenOptions`].
    ///
    /// # Errors
    /// As for [`OpenOptions::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        OpenOptions::new().open(path)
    }

    /// `None` for a file without a usable control file.
    pub fn cluster(&self) -> Option<&Cluster> {
        match &self.source {
            Source::File(file) => file.cluster(),
            Source::Cluster(dir) => Some(dir.cluster()),
        }
    }

    /// What was noticed in opening it. Every report begins with these.
    pub fn warnings(&self) -> &[String] {
        &self.warning_texts
    }

    /// Each of [`warnings`](Self::warnings) with its kind, in the same order.
    pub fn typed_warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// The major version whose rules apply.
    pub fn version(&self) -> MajorVersion {
        match &self.source {
            Source::File(file) => file.version(),
            Source::Cluster(dir) => dir.cluster().control.version,
        }
    }

    /// The sizes of its blocks and segments.
    pub fn layout(&self) -> Layout {
        match &self.source {
            Source::File(file) => file.fork().layout(),
            Source::Cluster(dir) => dir.cluster().control.layout,
        }
    }

    /// Each job ends with this: after a failed request to S3, a file that could not be read is not
    /// damage.
    pub(crate) fn check_storage(&self) -> Result<(), Error> {
        match &self.source {
            Source::File(_) => Ok(()),
            Source::Cluster(dir) => Ok(dir.check_storage()?),
        }
    }

    /// For each job that does anything but read whole forks once.
    pub(crate) fn check_random_access(&self) -> Result<(), Error> {
        match &self.source {
            Source::File(_) => Ok(()),
            Source::Cluster(dir) => Ok(dir.check_random_access()?),
        }
    }

    pub(crate) fn transactions(&self) -> Arc<Transactions> {
        match &self.source {
            Source::File(file) => Arc::new(Transactions::of(file)),
            Source::Cluster(dir) => Arc::clone(dir.transactions()),
        }
    }
}
