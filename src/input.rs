//! Opening the input of a job.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use datadir::{DataDir, OpenCause, OpenError, WalReplay};
use heapscan::Transactions;
use pagefile::{Cluster, Layout, MajorVersion, Relation, ScanOptions};

use crate::{Error, Warning, WarningKind, warnings};

/// An opened data directory, backup, archive, repository, or file of one relation.
#[derive(Debug)]
pub struct Input {
    pub(crate) source: Source,
    /// The label of the backup, if the input is a repository.
    pub(crate) backup: Option<String>,
    warnings: Vec<Warning>,
    warning_texts: Vec<String>,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a run has only one")]
pub(crate) enum Source {
    File(Relation),
    Cluster(DataDir),
}

/// The options for opening an [`Input`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    file: pagefile::OpenOptions,
    directory: datadir::OpenOptions,
    pg_version: Option<MajorVersion>,
    has_prior: bool,
    label: Option<String>,
    needs_wal: bool,
}

impl OpenOptions {
    /// Returns the default options, with which the control file decides the version and the
    /// checksums.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the major version of a single file that has no usable control file.
    pub fn pg_version(self, version: MajorVersion) -> Self {
        Self { file: self.file.pg_version(version), pg_version: Some(version), ..self }
    }

    /// Sets whether page checksums are verified. By default they are verified if the control file
    /// says that the cluster has them.
    pub fn checksums(self, verify: bool) -> Self {
        let (file, directory) = (self.file.checksums(verify), self.directory.checksums(verify));
        Self { file, directory, ..self }
    }

    /// Reads the tablespace whose original directory was `old` from the directory `new`.
    pub fn tablespace_mapping(self, old: impl Into<PathBuf>, new: impl Into<PathBuf>) -> Self {
        Self { directory: self.directory.tablespace_mapping(old, new), ..self }
    }

    /// Adds an earlier backup that an incremental backup depends on. Add all of them, back to the
    /// full backup, in any order.
    pub fn prior(self, path: impl Into<PathBuf>) -> Self {
        Self { directory: self.directory.prior(path), has_prior: true, ..self }
    }

    /// Chooses a backup of a repository, by the label that the backup tool gave it. The default is
    /// the newest finished backup.
    pub fn backup(self, label: impl Into<String>) -> Self {
        let label = label.into();
        Self { directory: self.directory.backup(&label), label: Some(label), ..self }
    }

    /// Sets whether to replay the WAL of a cluster that was not shut down cleanly. By default the
    /// WAL is replayed if it is present. It is never replayed for a single file.
    pub fn wal(self, wal: WalReplay) -> Self {
        Self { directory: self.directory.wal(wal), needs_wal: wal == WalReplay::On, ..self }
    }

    /// Looks for WAL in this directory or tar archive first, and then in the input. Each WAL file
    /// can be compressed.
    pub fn wal_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { directory: self.directory.wal_dir(path), ..self }
    }

    /// Sets the I/O options for the reading that is done while opening: WAL replay, and the first
    /// pass over a compressed archive.
    pub fn scan_options(self, scan: ScanOptions) -> Self {
        Self { directory: self.directory.scan_options(scan), ..self }
    }

    /// Declares that the job will need random access, so that a compressed archive is refused at
    /// once. Otherwise the job refuses it, but only after opening has read the whole archive.
    pub fn random_access(self, random_access: bool) -> Self {
        Self { directory: self.directory.random_access(random_access), ..self }
    }

    /// Opens a directory, an archive, a repository or an S3 address with
    /// [`datadir::OpenOptions::open`], and any other file with [`pagefile::OpenOptions::open`].
    ///
    /// # Errors
    /// Returns [`Error::Directory`], [`Error::File`] or [`Error::PriorWithFile`].
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Input, Error> {
        let path = path.as_ref();
        let is_cluster = path.is_dir()
            || path.starts_with("s3:")
            || self.label.is_some()
            || datadir::is_archive(path);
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
                return Err(OpenError::new(path, OpenCause::CannotReplay(why)).into());
            }
            let warnings = warnings::of_file(&file);
            (Source::File(file), warnings)
        };
        let warning_texts = warnings.iter().map(Warning::to_string).collect();
        let chosen = warnings.iter().find_map(|warning| match &warning.kind {
            WarningKind::BackupChosen(label) => Some(label.as_str()),
            _ => None,
        });
        // A shell completes a label that is also the name of a directory with a slash.
        let named = self.label.as_deref().map(|label| label.trim_end_matches('/'));
        let backup = chosen.or(named).map(str::to_owned);
        Ok(Input { source, backup, warnings, warning_texts })
    }
}

impl Input {
    /// Opens a path with the default [`OpenOptions`].
    ///
    /// # Errors
    /// See [`OpenOptions::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        OpenOptions::new().open(path)
    }

    /// Returns the state of the cluster, or `None` for a single file without a usable control file.
    pub fn cluster(&self) -> Option<&Cluster> {
        match &self.source {
            Source::File(file) => file.cluster(),
            Source::Cluster(dir) => Some(dir.cluster()),
        }
    }

    /// Returns the warnings from opening the input. The warnings of every report start with these.
    pub fn warnings(&self) -> &[String] {
        &self.warning_texts
    }

    /// Returns the same warnings as [`warnings`](Self::warnings), each with its kind.
    pub fn typed_warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// Returns the major version of PostgreSQL that the input is read as.
    pub fn version(&self) -> MajorVersion {
        match &self.source {
            Source::File(file) => file.version(),
            Source::Cluster(dir) => dir.cluster().control.version,
        }
    }

    /// Returns the block size and the segment size.
    pub fn layout(&self) -> Layout {
        match &self.source {
            Source::File(file) => file.fork().layout(),
            Source::Cluster(dir) => dir.cluster().control.layout,
        }
    }

    /// Fails if a request to S3 has failed. Every job calls this at its end, because a file that
    /// could not be downloaded must not be reported as damaged.
    pub(crate) fn check_storage(&self) -> Result<(), Error> {
        match &self.source {
            Source::File(_) => Ok(()),
            Source::Cluster(dir) => Ok(dir.check_storage()?),
        }
    }

    /// Fails for a compressed archive. Every job calls this unless it only reads whole forks once.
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
