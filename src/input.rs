//! What a path turns out to be.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use datadir::DataDir;
use heapscan::Transactions;
use pagefile::{Cluster, Directory, Layout, MajorVersion, Relation};

use crate::{Error, warnings};

/// A data directory, or one relation's file.
#[derive(Debug)]
pub struct Input {
    pub(crate) source: Source,
    pub(crate) warnings: Vec<String>,
}

#[derive(Debug)]
pub(crate) enum Source {
    File(Relation),
    Cluster(DataDir),
}

/// How to open an [`Input`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct InputOptions {
    file: pagefile::OpenOptions,
    directory: datadir::OpenOptions,
    pg_version: Option<MajorVersion>,
}

impl InputOptions {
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

    /// Opens a directory as [`datadir::OpenOptions::open`] does, and a file as
    /// [`pagefile::OpenOptions::open`] does.
    ///
    /// # Errors
    /// [`Error::Directory`] or [`Error::File`].
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Input, Error> {
        let path = path.as_ref();
        let (source, warnings) = if path.is_dir() {
            let cluster = self.directory.open(path)?;
            let warnings = warnings::of_data_dir(&cluster, self.pg_version);
            (Source::Cluster(cluster), warnings)
        } else {
            let file = self.file.open(path)?;
            let warnings = warnings::of_file(&file);
            (Source::File(file), warnings)
        };
        Ok(Input { source, warnings })
    }
}

impl Input {
    /// Opens a path with the default [`InputOptions`].
    ///
    /// # Errors
    /// As for [`InputOptions::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        InputOptions::new().open(path)
    }

    /// `None` for a file without a usable control file.
    pub fn cluster(&self) -> Option<&Cluster> {
        match &self.source {
            Source::File(file) => file.cluster(),
            Source::Cluster(dir) => Some(dir.cluster()),
        }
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

    pub(crate) fn transactions(&self) -> Arc<Transactions> {
        let file = match &self.source {
            Source::File(file) => file,
            Source::Cluster(dir) => return Arc::clone(dir.transactions()),
        };
        let root = file.data_directory().filter(|root| root.join("pg_xact").is_dir());
        Arc::new(match root.zip(file.cluster()) {
            Some((root, cluster)) => Transactions::open(Arc::new(Directory::new(root)), cluster),
            None => Transactions::unknown(file.version()),
        })
    }
}
