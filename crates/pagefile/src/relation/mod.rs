//! A relation that is opened by the path of its file, without the catalogs.

mod context;
mod error;
mod identify;
mod open;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::error::{OpenCause, OpenError};
pub use self::open::OpenOptions;
use crate::{BlockNumber, Cluster, ControlError, Fork, ForkKind, MajorVersion};

/// A relation's main fork, together with the known facts about the server that wrote it.
#[derive(Debug)]
pub struct Relation {
    fork: Arc<Fork>,
    path: PathBuf,
    /// The data directory, and the relation's path within it.
    place: Option<(PathBuf, PathBuf)>,
    version: MajorVersion,
    cluster: Option<Cluster>,
    notes: Vec<Note>,
}

/// A fact about a [`Relation`] that the user should be told.
#[derive(Debug)]
#[non_exhaustive]
pub enum Note {
    /// There is a control file, but it cannot be used.
    #[non_exhaustive]
    UnusableControlFile {
        /// The path of the control file.
        path: PathBuf,
        /// The reason why it cannot be used.
        cause: ControlError,
    },
    /// There is no usable control file, so the version was taken from this file or directory.
    VersionFrom(PathBuf),
    /// The version is not known, so the newest version is assumed.
    VersionAssumed,
    /// The caller gave this version, but the control file has another one, which is used.
    VersionOverruled(MajorVersion),
    /// The first page has a checksum, but checksums are not verified. Without a control file, it is
    /// not known whether they were turned off after the page was written.
    ChecksumsUnknown,
}

impl Relation {
    /// Opens a relation with the default [`OpenOptions`].
    ///
    /// # Errors
    /// The same as for [`OpenOptions::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        OpenOptions::new().open(path)
    }

    /// The relation's main fork.
    pub fn fork(&self) -> &Arc<Fork> {
        &self.fork
    }

    /// Opens the relation's other forks, if they exist in the same directory.
    pub fn side_forks(&self) -> impl Iterator<Item = Fork> {
        let kinds = [ForkKind::FreeSpaceMap, ForkKind::VisibilityMap, ForkKind::Init];
        kinds.into_iter().filter_map(|kind| self.fork.beside(kind).ok())
    }

    /// The main fork, as storage on which a read stream can be opened.
    pub fn storage(&self) -> Arc<Fork> {
        Arc::clone(&self.fork)
    }

    /// The number of blocks in the main fork.
    pub fn block_count(&self) -> BlockNumber {
        self.fork.block_count()
    }

    /// The path that the caller gave.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path relative to the data directory, if the file is in one.
    pub fn relative_path(&self) -> Option<&Path> {
        self.place.as_ref().map(|(_, path)| &**path)
    }

    /// The data directory that contains the file, if any.
    pub fn data_directory(&self) -> Option<&Path> {
        self.place.as_ref().map(|(root, _)| &**root)
    }

    /// The major version whose rules apply.
    pub fn version(&self) -> MajorVersion {
        self.version
    }

    /// The relation's cluster, if a usable control file was found.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.cluster.as_ref()
    }

    /// The facts that were assumed or ignored while the relation was opened.
    pub fn notes(&self) -> &[Note] {
        &self.notes
    }
}
