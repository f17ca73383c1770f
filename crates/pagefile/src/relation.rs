//! Opening a relation by the name of its file.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use crate::name::FileName;
use crate::sniff::sniff;
use crate::surroundings::Surroundings;
use crate::{BlockNumber, Cluster, ControlError, Fork, Layout, MajorVersion, PageChecks, SideFork};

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
    /// There is a control file at this path, but it cannot be used.
    UnusableControlFile(PathBuf, ControlError),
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

/// Why a file could not be opened as a relation.
#[derive(Debug)]
#[non_exhaustive]
pub struct OpenError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub cause: OpenCause,
}

/// What is wrong with a file that was to be opened as a relation.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenCause {
    /// It could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is a directory.
    #[error("this is a directory; name one relation file in it")]
    Directory,
    /// It is this segment of the relation that begins at this path.
    #[error("this is segment {} of a relation; name its first, {}, and all are read", .0, .1.display())]
    LaterSegment(u32, PathBuf),
    /// It is this fork of the relation at this path.
    #[error("this is a relation's {}; name its main fork, {}", .0, .1.display())]
    SideFork(SideFork, PathBuf),
    /// It is something else, as described.
    #[error("not a PostgreSQL relation file: {0}")]
    NotARelation(String),
    /// Checksums were to be verified, but the control file, or a lone file's first page, says
    /// that there are none.
    #[error("checksums cannot be verified, as its pages have none")]
    NoChecksums,
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.cause)
    }
}

impl std::error::Error for OpenError {}

/// How to open a [`Relation`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    pg_version: Option<MajorVersion>,
    checksums: Option<bool>,
}

impl OpenOptions {
    /// Leaves everything to the control file.
    pub fn new() -> Self {
        Self::default()
    }

    /// The version of a file that has no usable control file.
    pub fn pg_version(self, version: MajorVersion) -> Self {
        Self { pg_version: Some(version), ..self }
    }

    /// Whether to verify checksums. By default they are if the control file says that pages have them.
    pub fn checksums(self, verify: bool) -> Self {
        Self { checksums: Some(verify), ..self }
    }

    /// Opens the relation whose first segment is `path`. Nothing is ever opened for writing.
    ///
    /// The control file is sought in the data directory above the file, and then beside it. Without
    /// one, the block size comes from the first page, segments are taken to be 1 GB, and the
    /// relation's [`notes`](Relation::notes) say what else was assumed.
    ///
    /// # Errors
    /// If the file is unreadable, or is not the start of a relation's main fork. Damage is no error.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Relation, OpenError> {
        let path = path.as_ref();
        self.try_open(path).map_err(|cause| OpenError { path: path.to_owned(), cause })
    }

    fn try_open(&self, given: &Path) -> Result<Relation, OpenCause> {
        let metadata = fs::metadata(given)?;
        if metadata.is_dir() {
            return Err(OpenCause::Directory);
        } else if !metadata.is_file() {
            return Err(OpenCause::NotARelation("it is not a regular file".to_owned()));
        }
        // The other segments lie beside a link's target, unless this one alone was moved.
        let is_linked = given.is_symlink() && !given.with_extension("1").exists();
        let path = if is_linked { fs::canonicalize(given)? } else { given.to_owned() };
        let name = path.file_name().and_then(|name| FileName::parse(name.to_str()?));
        match name {
            Some(FileName { main, fork: Some(fork), .. }) => {
                return Err(OpenCause::SideFork(fork, path.with_file_name(main)));
            }
            Some(FileName { main, segment: segment @ 1.., .. })
                if segment <= Layout::default().last_segment() =>
            {
                return Err(OpenCause::LaterSegment(segment, path.with_file_name(main)));
            }
            _ => {}
        }
        let sniffed = if metadata.len() == 0 { None } else { sniff(&path, name.is_some())? };

        let Surroundings { cluster, unusable_control, place, version_hint } =
            Surroundings::of(given, self.pg_version);
        let control = cluster.as_ref().map(|cluster| &cluster.control);
        let mut notes = Vec::new();
        notes.extend(unusable_control.map(|(path, error)| Note::UnusableControlFile(path, error)));
        let version = self.settle_version(control.map(|it| it.version), version_hint, &mut notes);
        let has_checksum = sniffed.map(|sniffed| sniffed.has_checksum);
        let verify = match (self.checksums, control.map(|control| control.checksums)) {
            (Some(true), said) if said.or(has_checksum) == Some(false) => {
                return Err(OpenCause::NoChecksums);
            }
            (Some(verify), _) | (None, Some(verify)) => verify,
            (None, None) => {
                notes.extend(has_checksum.filter(|&has| has).map(|_| Note::ChecksumsUnknown));
                false
            }
        };
        let checks = match &cluster {
            Some(cluster) => cluster.page_checks(),
            None => PageChecks::new(sniffed.map(|it| it.layout).unwrap_or_default()),
        };
        let fork = Arc::new(Fork::open(path, checks.checksums(verify))?);
        Ok(Relation { fork, path: given.to_owned(), place, version, cluster, notes })
    }

    fn settle_version(
        &self,
        control: Option<MajorVersion>,
        hint: Option<(MajorVersion, PathBuf)>,
        notes: &mut Vec<Note>,
    ) -> MajorVersion {
        let (version, note) = match (control, self.pg_version, hint) {
            (Some(version), asked, _) => {
                (version, asked.filter(|&asked| asked != version).map(Note::VersionOverruled))
            }
            (None, Some(version), _) => (version, None),
            (None, None, Some((version, path))) => (version, Some(Note::VersionFrom(path))),
            (None, None, None) => (MajorVersion::NEWEST, Some(Note::VersionAssumed)),
        };
        notes.extend(note);
        version
    }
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
        let sides = [SideFork::FreeSpaceMap, SideFork::VisibilityMap, SideFork::Init];
        sides.into_iter().filter_map(|side| self.fork.beside(side).ok())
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
