//! Why a backup cannot be opened, and what was noticed in opening one.

use std::io;
use std::path::PathBuf;

use pagefile::span::{Fault, stream_failure};
use pagefile::{ControlError, Problem, Problems, readstream};

use crate::repository::BackupInfo;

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
    /// The repository has no such backup, or none that is finished, or it is unclear which is meant.
    NoSuchBackup(String),
    /// The repository has lost something without which the backup cannot be opened.
    Damaged(String),
    /// The backup is encrypted, and the key is absent or wrong.
    Key(String),
    /// The backup uses something that is not read.
    Unsupported(String),
    /// It is in S3, which needs the Cargo feature `s3`.
    NoS3,
}

impl Error {
    /// For a chain that a repository has put together, where the user did not name the parents.
    pub(crate) fn in_chain((parent, error): (Option<PathBuf>, Self)) -> Self {
        let why = match (&parent, &error) {
            (_, Self::Chain(why) | Self::NoPrior(why)) => return Self::Damaged(why.clone()),
            (Some(_), Self::Control(error)) => format!("global/pg_control: {error}"),
            (Some(_), Self::DamagedArchive(problems)) => problems.to_string(),
            (Some(_), Self::NotADataDirectory(why)) => why.clone(),
            _ => return error,
        };
        Self::Damaged(format!(
            "its parent {} cannot be read: {why}",
            parent.unwrap_or_default().display()
        ))
    }
}

/// Whether an error comes from a decoder or a parser. Any other says enough already, or is no fault
/// of the file.
pub(crate) fn is_about_contents(error: &io::Error) -> bool {
    let is_ours =
        error.get_ref().is_some_and(|it| it.is::<readstream::Error>() || it.is::<TemporarySpace>());
    let is_systems = error.raw_os_error().is_some()
        || matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::NotFound);
    !is_ours && !is_systems && !Fault::is_in(error)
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
    /// This backup of a repository is read, as no label was given.
    BackupChosen(BackupInfo),
    /// This backup is newer than the one that was chosen, but is not finished.
    UnfinishedBackup(String),
}
