//! A relation that is known by the name of its file.

mod error;
mod open;
mod sniff;
mod surroundings;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::error::{OpenCause, OpenError};
pub use self::open::OpenOptions;
use crate::{BlockNumber, Cluster, ControlError, Fork, ForkKind, MajorVersion};

/// A relation's main fork, and what is known of the server that wrote it.
#[derive(Debug)]
pub struct Relation {
    fork: Arc<Fork>,
    path: PathBuf,
    /// The data directory, and the path within it.
    place: Option<(PathBuf, PathBuf)>,
    version: MajorVersion,
    cluster: Option<Cluster>,
    notes: Vec<Note>,
}

/// Something about a [`Relation`] that its user should be told.
#[derive(Debug)]
#[non_exhaustive]
pub enum Note {
    /// There is a control file, but it cannot be used.
    #[non_exhaustive]
    UnusableControlFile {
        /// Where it is.
        path: PathBuf,
        /// What is wrong with it.
        cause: ControlError,
    },
    /// With no control file, the version was taken from this file or directory.
    VersionFrom(PathBuf),
    /// Nothing gives the version, so the newest is assumed.
    VersionAssumed,
    /// This version was asked for, but the control file gives another.
    VersionOverruled(MajorVersion),
    /// The first page has a checksum, but none is verified: it may be left from a time when they
    /// were on, and no control file says.
    ChecksumsUnknown,
}

impl Relation {
    /// Opens a relation with the default [`OpenOptions`].
    ///
    /// # Errors
    /// As for [`OpenOptions::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        OpenOptions::new().open(path)
    }

    /// Its main fork.
    pub fn fork(&self) -> &Arc<Fork> {
        &self.fork
    }

    /// The other forks that lie beside it.
    pub fn side_forks(&self) -> impl Iterator<Item = Fork> {
        let kinds = [ForkKind::FreeSpaceMap, ForkKind::VisibilityMap, ForkKind::Init];
        kinds.into_iter().filter_map(|kind| self.fork.beside(kind).ok())
    }

    /// Its main fork, to open a read stream on.
    pub fn storage(&self) -> Arc<Fork> {
        Arc::clone(&self.fork)
    }

    /// The blocks in its main fork.
    pub fn block_count(&self) -> BlockNumber {
        self.fork.block_count()
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its path within its data directory, if it lies in one.
    pub fn relative_path(&self) -> Option<&Path> {
        self.place.as_ref().map(|(_, path)| &**path)
    }

    /// The data directory that it lies in, if any.
    pub fn data_directory(&self) -> Option<&Path> {
        self.place.as_ref().map(|(root, _)| &**root)
    }

    /// The major version whose rules apply.
    pub fn version(&self) -> MajorVersion {
        self.version
    }

    /// Its cluster, if a usable control file was found.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.cluster.as_ref()
    }

    /// What was assumed or ignored in opening it.
    pub fn notes(&self) -> &[Note] {
        &self.notes
    }
}
