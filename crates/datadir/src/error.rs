//! The errors in opening a data directory.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use pagefile::span::{Fault, TemporarySpace, stream_failure};
use pagefile::{ControlError, Problem, ProblemKind, Problems, readstream};

/// The error in opening a data directory. It has the `path` that was given, and the `cause`.
pub type OpenError = pagefile::OpenError<OpenCause>;

/// The reason why a path cannot be opened as a data directory.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenCause {
    /// The path could not be read.
    #[error(transparent)]
    Io(io::Error),
    /// The path is not a data directory. The text says what it is instead.
    #[error("not a PostgreSQL data directory: {0}")]
    NotADataDirectory(String),
    /// The path contains several data directories, which are listed.
    #[error("there are several data directories here; name one of {}", joined(.0))]
    Several(Vec<PathBuf>),
    /// The control file is unreadable, damaged, or from an unsupported version or platform.
    #[error("global/pg_control cannot be used: {0}")]
    Control(#[from] ControlError),
    /// The server was built with this `NAMEDATALEN`, which changes the layout of the catalogs.
    #[error("its server was built with a NAMEDATALEN of {0}, and only 64 is supported")]
    NameSize(u32),
    /// The path is an incremental backup, and no [prior](crate::OpenOptions::prior) backup was
    /// given.
    #[error(
        "this is an incremental backup, which holds only the blocks that changed{}",
        needs.as_ref().map(|it| format!("; it needs {it}")).unwrap_or_default()
    )]
    #[non_exhaustive]
    Incremental {
        /// A description of the prior backup, if that is known.
        needs: Option<String>,
    },
    /// Checksum verification was requested, but the control file says that the cluster has no
    /// checksums.
    #[error("checksums cannot be verified, as its pages have none")]
    NoChecksums,
    /// The path is an archive that is damaged or truncated before its control file.
    #[error("{}; global/pg_control is lost, and the cluster cannot be read without it", messages(.0))]
    DamagedArchive(Problems),
    /// Random access is needed, but the path is a compressed archive. The text is a shell command
    /// that unpacks it.
    #[error(
        "this needs random access, which a compressed archive does not allow; unpack it with: {0}"
    )]
    Compressed(String),
    /// The compression method needs this Cargo feature, which is off.
    #[error("it is compressed with {0}, and this build lacks the feature of that name")]
    FeatureOff(&'static str),
    /// Parts of a compressed archive, or the changes from the WAL, could not be written to a
    /// temporary file.
    #[error(transparent)]
    TemporaryFile(TemporarySpace),
    /// The read stream for a compressed archive could not start, or failed as a whole.
    #[error(transparent)]
    Stream(#[from] readstream::Error),
    /// The [prior](crate::OpenOptions::prior) backups do not form a chain that ends in this backup.
    /// The text says why.
    #[error("the backups do not make a chain: {0}")]
    BrokenChain(String),
    /// No backup can be chosen. There is no backup with the given
    /// [label](crate::OpenOptions::backup), or the backup is not finished, or there are several
    /// stanzas or servers.
    #[error("{0}")]
    NoSuchBackup(String),
    /// The repository is missing a file or a backup that is needed to open this backup, or that
    /// file is damaged.
    #[error("{0}")]
    DamagedRepository(String),
    /// Barman keeps the files of its backups in another [folder](crate::OpenOptions::base_dir) than
    /// this one.
    #[error("the files of Barman's backups are not in {}", .0.display())]
    BackupsElsewhere(PathBuf),
    /// The backup is encrypted, and the key in the environment is missing or wrong.
    #[error("{0}")]
    EncryptionKey(String),
    /// The backup uses an unsupported compression method, cipher or format.
    #[error("{0}")]
    Unsupported(String),
    /// The path is in an object store that needs this Cargo feature, which is off.
    #[error("this build lacks the feature {0}")]
    CloudOff(&'static str),
    /// A request to an object store was refused, or failed repeatedly. This does not mean that the
    /// backup is damaged.
    #[error("{0}")]
    Remote(String),
    /// This part of the backup was there when the backup was opened, and is gone now. This does not
    /// mean that the backup was damaged.
    #[error("the backup was removed while it was being read: {} is gone", .0.display())]
    Removed(PathBuf),
    /// WAL replay was requested, but is not possible, for example because WAL is missing. The text
    /// gives the reason.
    #[error("its WAL cannot be replayed: {0}")]
    CannotReplay(String),
}

impl OpenCause {
    /// Refuses the file or folder at `path`, because it exceeds a limit.
    pub(crate) fn over_limit(path: &Path, why: impl fmt::Display) -> Self {
        Self::Unsupported(format!("{} exceeds a limit of pgscan: {why}", path.display()))
    }

    /// Returns the I/O error if a file of the copy can be blamed for it. A lack of memory or of
    /// temporary space is not damage, and comes back as `Err`, like every other cause.
    pub(crate) fn into_file_error(self) -> Result<io::Error, Self> {
        match self {
            Self::Io(error) if error.kind() != io::ErrorKind::OutOfMemory => Ok(error),
            other => Err(other),
        }
    }

    /// Converts an error in opening a chain of a repository. The user did not choose the parents
    /// there, so a broken chain means a damaged repository.
    pub(crate) fn in_chain((parent, cause): (Option<&Path>, Self)) -> Self {
        let of_parent = |path: &Path, why: &dyn fmt::Display| {
            format!("its parent {} cannot be read: {why}", path.display())
        };
        Self::DamagedRepository(match (parent, cause) {
            (_, Self::BrokenChain(why)) => why,
            (_, Self::Incremental { needs: Some(prior) }) => format!("it needs {prior}"),
            (Some(path), Self::Control(error)) => {
                of_parent(path, &format!("global/pg_control: {error}"))
            }
            (Some(path), Self::DamagedArchive(problems)) => of_parent(path, &problems),
            (Some(path), Self::NotADataDirectory(why)) => of_parent(path, &why),
            (_, cause) => return cause,
        })
    }
}

/// A full temporary directory and a failed read stream get causes of their own, so that they are
/// not blamed on the copy.
impl From<io::Error> for OpenCause {
    fn from(error: io::Error) -> Self {
        match error.downcast::<TemporarySpace>() {
            Ok(no_space) => Self::TemporaryFile(no_space),
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => Self::Io(error),
            Err(error) => stream_failure(error).map_or_else(Self::Io, Self::Stream),
        }
    }
}

/// Quotes the last problem, because that is the one that stopped the reading of the archive.
fn messages(problems: &Problems) -> String {
    let last = problems.listed().last().map_or("", |problem| &problem.message);
    match problems.count() {
        ..=1 => last.to_owned(),
        count => format!("it has {count} problems, including: {last}"),
    }
}

fn joined(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(", ")
}

/// Returns whether an error comes from a decoder or a parser, and so means that the file is
/// damaged. Any other error either has a complete message already, or is not caused by the file's
/// contents.
pub(crate) fn is_about_contents(error: &io::Error) -> bool {
    let is_internal =
        error.get_ref().is_some_and(|it| it.is::<readstream::Error>() || it.is::<TemporarySpace>());
    let is_system_error = error.raw_os_error().is_some()
        || matches!(
            error.kind(),
            io::ErrorKind::OutOfMemory | io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied
        );
    !is_internal && !is_system_error && !Fault::is_in(error)
}

/// Makes the error for input that exceeds one of our limits. Such input need not be damaged.
pub(crate) fn over_limit(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}

/// Adds the path to an error of the system, which does not name it.
pub(crate) fn at_path(path: &Path, error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(_) => io::Error::new(error.kind(), format!("{}: {error}", path.display())),
        None => error,
    }
}

/// Makes the problem for a file or folder that cannot be opened or read.
pub(crate) fn io_problem(path: impl Into<PathBuf>, error: &io::Error) -> Problem {
    Problem::of_file(path, error).with_kind(ProblemKind::of_io(error))
}
