//! Why a path is no data directory that can be read.

use std::path::PathBuf;
use std::{env, io};

use pagefile::{ControlError, Problems, readstream};

/// Why a data directory could not be opened: the `path` that was given, and its `cause`.
pub type OpenError = pagefile::OpenError<OpenCause>;

/// What is wrong with a path that was to be opened as a data directory.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenCause {
    /// It could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is something else, as described.
    #[error("not a PostgreSQL data directory: {0}")]
    NotADataDirectory(String),
    /// There are these data directories beneath it.
    #[error("there are several data directories here; name one of {}", joined(.0))]
    Several(Vec<PathBuf>),
    /// Its control file is unreadable, damaged, or from an unsupported version or platform.
    #[error("global/pg_control cannot be used: {0}")]
    Control(#[from] ControlError),
    /// Its server was compiled for names of this size, which moves every column of the catalogs.
    #[error("its server was built with a NAMEDATALEN of {0}, and only 64 is supported")]
    NameSize(u32),
    /// It is an incremental backup, and no [prior](crate::OpenOptions::prior) backup was given.
    #[error("this is an incremental backup, which holds only the blocks that changed")]
    Incremental,
    /// Checksums were to be verified, but the control file says that there are none.
    #[error("checksums cannot be verified, as its pages have none")]
    NoChecksums,
    /// It is an archive, and is damaged or cut off before its control file.
    #[error("{}; global/pg_control is lost, and the cluster cannot be read without it", messages(.0))]
    DamagedArchive(Problems),
    /// Random access is needed, and it is a compressed archive. This line for the shell unpacks it.
    #[error(
        "this needs random access, which a compressed archive does not allow; unpack it with: {0}"
    )]
    Compressed(String),
    /// It is compressed in a way that needs this feature.
    #[error("it is compressed with {0}, and this build lacks the feature of that name")]
    FeatureOff(&'static str),
    /// Parts of a compressed archive, or the WAL's changes, could not be put in a temporary file.
    #[error("the temporary file in {} cannot be written: {}; set TMPDIR", env::temp_dir().display(), .0)]
    TemporaryFile(io::Error),
    /// The read stream for a compressed archive could not start, or failed as a whole.
    #[error(transparent)]
    Stream(#[from] readstream::Error),
    /// The [prior](crate::OpenOptions::prior) backups do not make a chain with it, as described.
    #[error("the backups do not make a chain: {0}")]
    Chain(String),
    /// No backup can be chosen: there is none with that [label](crate::OpenOptions::backup), it is not
    /// finished, or there are several stanzas or servers.
    #[error("{0}")]
    NoSuchBackup(String),
    /// A repository has lost something without which the backup cannot be opened.
    #[error("{0}")]
    DamagedRepository(String),
    /// The backup is encrypted, and the environment has no key or a wrong one.
    #[error("{0}")]
    Key(String),
    /// The backup uses a compression, a cipher or a format that is not read.
    #[error("{0}")]
    Unsupported(String),
    /// The path is an S3 address, and the feature `s3` is off.
    #[error("this build lacks the feature s3")]
    NoS3,
    /// A request to S3 was refused, or kept failing. That says nothing about the backup.
    #[error("{0}")]
    Remote(String),
    /// Its WAL was to be replayed, but cannot be, for this reason.
    #[error("its WAL cannot be replayed: {0}")]
    NoWal(String),
}

#[doc(hidden)]
impl From<backups::Error> for OpenCause {
    fn from(error: backups::Error) -> Self {
        use backups::Error;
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
            Error::Chain(why) => Self::Chain(why),
            Error::NoSuchBackup(why) => Self::NoSuchBackup(why),
            Error::Damaged(why) => Self::DamagedRepository(why),
            Error::Key(why) => Self::Key(why),
            Error::Unsupported(why) => Self::Unsupported(why),
            Error::NoS3 => Self::NoS3,
        }
    }
}

/// A fault that ends the reading comes last.
fn messages(problems: &Problems) -> String {
    let last = problems.listed().last().map_or("", |problem| &problem.message);
    match problems.count() {
        ..=1 => last.to_owned(),
        count => format!("it has {count} faults, among them: {last}"),
    }
}

fn joined(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(", ")
}
