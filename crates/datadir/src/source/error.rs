//! The errors and notes that result from opening a backup.

use std::io;
use std::path::{Path, PathBuf};

use pagefile::span::{Fault, stream_failure};
use pagefile::{ControlError, FileSpan, Problem, Problems, readstream};

use crate::source::backup::MAX_CHAIN_LENGTH;
use crate::source::repository::BackupInfo;

/// The reason why a backup cannot be opened. The `datadir` crate turns it into a message.
#[derive(Debug)]
pub enum Error {
    /// A file or folder could not be read.
    Io(io::Error),
    /// The path is not a data directory. The text says what it is instead.
    NotADataDirectory(String),
    /// The folder has several base archives, which are listed here.
    Several(Vec<PathBuf>),
    /// The control file cannot be used.
    Control(ControlError),
    /// The archive is damaged or cut off before its control file.
    DamagedArchive(Problems),
    /// The caller needs random access, but the backup is compressed. The text is a shell command
    /// that unpacks it.
    Compressed(String),
    /// The backup needs this Cargo feature, which is off.
    FeatureOff(&'static str),
    /// Files could not be copied to temporary space.
    TemporaryFile(io::Error),
    /// A read stream could not start, or failed as a whole.
    Stream(readstream::Error),
    /// The backup is incremental, and no prior backup was given. The text describes the one that is
    /// needed.
    NoPrior(String),
    /// The prior backups do not form a chain with the backup. The text says why.
    Chain(String),
    /// No backup can be chosen: the label is unknown, the backup is not finished, or the path is
    /// ambiguous.
    NoSuchBackup(String),
    /// The backup cannot be opened, because a part of the repository is missing or damaged.
    Damaged(String),
    /// The backup is encrypted, and the key is missing or wrong.
    Key(String),
    /// The backup uses a format that is not supported, or exceeds a limit.
    Unsupported(String),
    /// The backup is in S3, and the Cargo feature `s3` is off.
    NoS3,
}

impl Error {
    /// Refuses the file or folder at `path`, because it exceeds a limit.
    pub(crate) fn over_limit(path: &Path, why: impl std::fmt::Display) -> Self {
        Self::Unsupported(format!("{} exceeds a limit of pgscan: {why}", path.display()))
    }

    pub(crate) fn chain_too_long() -> Self {
        Self::Unsupported(format!(
            "the chain has more than {MAX_CHAIN_LENGTH} backups, which is the limit"
        ))
    }

    /// Converts an error of [`Backup::open`](crate::source::Backup::open) for a chain in a repository. The
    /// user did not choose the parents there, so a broken chain means a damaged repository.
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

/// Returns whether an error comes from a decoder or a parser, and so means that the file is
/// damaged. Any other error either has a complete message already, or is not caused by the file's
/// contents.
pub(crate) fn is_about_contents(error: &io::Error) -> bool {
    let is_internal =
        error.get_ref().is_some_and(|it| it.is::<readstream::Error>() || it.is::<TemporarySpace>());
    let is_system_error = error.raw_os_error().is_some()
        || matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::NotFound);
    !is_internal && !is_system_error && !Fault::is_in(error)
}

/// Makes the error for input that exceeds one of our limits. Such input need not be damaged.
pub(crate) fn over_limit(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}

/// Refuses a file of metadata that is larger than `max_bytes`, without reading it.
pub(crate) fn check_size(file: &FileSpan, max_bytes: u64) -> io::Result<()> {
    if file.size() <= max_bytes {
        return Ok(());
    }
    Err(over_limit(format!("it is larger than {} MB", max_bytes >> 20)))
}

/// Marks an [`io::Error`] as a failure to write to temporary space.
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
    /// A tablespace is read from this path, which seems to belong to the original cluster.
    TablespaceNotCopied(PathBuf),
    /// A tablespace mapping was given for this path, but no tablespace has it.
    UnusedMapping(PathBuf),
    /// This manifest is ignored, because a server has run on the copy since it was written.
    StaleManifest(PathBuf),
    /// A manifest cannot be used.
    DamagedManifest(Problem),
    /// No label was given, and this backup of the repository was chosen.
    BackupChosen(BackupInfo),
    /// This backup is newer than the one that was chosen, but is not finished.
    UnfinishedBackup(String),
}
