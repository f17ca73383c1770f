//! Why a backup cannot be opened, and what was noticed in opening one.

use std::io;
use std::path::PathBuf;

use pagefile::span::stream_failure;
use pagefile::{ControlError, Problem, Problems, readstream};

/// Why a backup cannot be opened. The `datadir` crate gives each of these its message.
#[derive(Debug)]
pub enum Error {
    /// It could not be read.
    Io(io::Error),
    /// It is something else, as described.
    NotADataDirectory(String),
    /// There are these candidates.
    Several(Vec<PathBuf>),
    /// Its control file cannot be used.
    Control(ControlError),
    /// It is an archive that is damaged or cut off before its control file.
    DamagedArchive(Problems),
    /// Random access is needed, and this line for the shell unpacks it.
    Compressed(String),
    /// It needs this Cargo feature.
    FeatureOff(&'static str),
    /// Files could not be copied to temporary space.
    TemporaryFile(io::Error),
    /// A read stream could not start, or failed as a whole.
    Stream(readstream::Error),
    /// It is incremental, and no prior backup was given. The text names the one that it needs.
    NoPrior(String),
    /// The prior backups do not make a chain with it, as described.
    Chain(String),
}

/// A failure to write to temporary space, inside an [`io::Error`].
#[derive(Debug, thiserror::Error)]
#[error("temporary space: {0}")]
pub(crate) struct TemporarySpace(pub io::Error);

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.downcast::<TemporarySpace>() {
            Ok(TemporarySpace(error)) => Self::TemporaryFile(error),
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => Self::Io(error),
            Err(error) => stream_failure(error).map_or_else(Self::Io, Self::Stream),
        }
    }
}

/// Something about a backup that its user should be told.
#[derive(Clone, Debug)]
pub enum Note {
    /// A tablespace is read from here, which seems to be where the original cluster keeps it.
    TablespaceNotCopied(PathBuf),
    /// This path was mapped, but no tablespace has it.
    UnusedMapping(PathBuf),
    /// This manifest is ignored, because a server has run on the copy since it was written.
    StaleManifest(PathBuf),
    /// A manifest cannot be used.
    DamagedManifest(Problem),
}
