//! The errors in opening a data directory.

use std::path::PathBuf;
use std::{env, io};

use pagefile::{ControlError, Problems, readstream};

/// The error in opening a data directory. It has the `path` that was given, and the `cause`.
pub type OpenError = pagefile::OpenError<OpenCause>;

/// The reason why a path cannot be opened as a data directory.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenCause {
    /// The path could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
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
    #[error("this is an incremental backup, which holds only the blocks that changed")]
    Incremental,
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
    #[error("the temporary file in {} cannot be written: {}; set TMPDIR", env::temp_dir().display(), .0)]
    TemporaryFile(io::Error),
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
    /// The backup is encrypted, and the key in the environment is missing or wrong.
    #[error("{0}")]
    EncryptionKey(String),
    /// The backup uses an unsupported compression method, cipher or format.
    #[error("{0}")]
    Unsupported(String),
    /// The path is an S3 address, and the feature `s3` is off.
    #[error("this build lacks the feature s3")]
    NoS3,
    /// A request to S3 was refused, or failed repeatedly. This does not mean that the backup is
    /// damaged.
    #[error("{0}")]
    Remote(String),
    /// WAL replay was requested, but is not possible, for example because WAL is missing. The text
    /// gives the reason.
    #[error("its WAL cannot be replayed: {0}")]
    CannotReplay(String),
}

#[doc(hidden)]
impl From<crate::source::Error> for OpenCause {
    fn from(error: crate::source::Error) -> Self {
        use crate::source::Error;
        match error {
            Error::Io(error) => Self::Io(error),
            Error::NotADataDirectory(what) => Self::NotADataDirectory(what),
            Error::Several(paths) => Self::Several(paths),
            Error::Control(error) => Self::Control(error),
            Error::DamagedArchive(problems) => Self::DamagedArchive(problems),
            Error::Compressed(command) => Self::Compressed(command),
            Error::FeatureOff(feature) => Self::FeatureOff(feature),
            Error::TemporaryFile(error) => Self::TemporaryFile(error),
            Error::Stream(error) => Self::Stream(error),
            Error::NoPrior(_) => Self::Incremental,
            Error::Chain(why) => Self::BrokenChain(why),
            Error::NoSuchBackup(why) => Self::NoSuchBackup(why),
            Error::Damaged(why) => Self::DamagedRepository(why),
            Error::Key(why) => Self::EncryptionKey(why),
            Error::Unsupported(why) => Self::Unsupported(why),
            Error::NoS3 => Self::NoS3,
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
