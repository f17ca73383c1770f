//! The options for opening a copy of a cluster.

use std::path::PathBuf;

use pagefile::{MajorVersion, ScanOptions};

use crate::source::store::Store;

/// Whether to replay the WAL of a copy that was not shut down cleanly. Replay never writes to the
/// copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WalReplay {
    /// Replay the WAL if there is any. Otherwise read the files as they are. A gap in the WAL is
    /// reported as damage.
    #[default]
    Auto,
    /// Replay the WAL. Fail with [`CannotReplay`](crate::OpenCause::CannotReplay) if any WAL file
    /// that the copy needs is missing.
    On,
    /// Read the files as they are.
    Off,
}

/// The options for opening a [`DataDir`](crate::DataDir), or the file of one relation.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    pub(crate) pg_version: Option<MajorVersion>,
    pub(crate) checksums: Option<bool>,
    pub(crate) mappings: Vec<(PathBuf, PathBuf)>,
    pub(crate) priors: Vec<PathBuf>,
    pub(crate) label: Option<String>,
    pub(crate) wal: WalReplay,
    pub(crate) wal_dir: Option<PathBuf>,
    pub(crate) base_dir: Option<PathBuf>,
    pub(crate) scan: ScanOptions,
    pub(crate) random_access: bool,
    /// The connections and cached listings. Each call of `open` starts with new ones.
    pub(crate) store: Store,
}

impl OpenOptions {
    /// Returns the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the major version of a single file that has no usable control file.
    pub fn pg_version(self, version: MajorVersion) -> Self {
        Self { pg_version: Some(version), ..self }
    }

    /// Sets whether to verify page checksums. By default they are verified if the control file says
    /// that the cluster has them.
    pub fn checksums(self, verify: bool) -> Self {
        Self { checksums: Some(verify), ..self }
    }

    /// Reads the tablespace whose original location is `old` from `new` instead. `new` can be a
    /// directory or an archive.
    pub fn tablespace_mapping(mut self, old: impl Into<PathBuf>, new: impl Into<PathBuf>) -> Self {
        self.mappings.push((old.into(), new.into()));
        self
    }

    /// Adds an earlier backup that an incremental backup depends on. Add all of them, back to the
    /// full backup, in any order.
    pub fn prior(mut self, path: impl Into<PathBuf>) -> Self {
        self.priors.push(path.into());
        self
    }

    /// Selects a backup in a repository, by the label that the backup tool gave it. The default is
    /// the newest finished backup.
    pub fn backup(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Sets whether to replay the WAL of a copy that was not shut down cleanly. The default is
    /// [`WalReplay::Auto`]. The WAL is never replayed for a single file.
    pub fn wal(self, wal: WalReplay) -> Self {
        Self { wal, ..self }
    }

    /// Also looks for WAL files here: in a directory, in a tar archive, or in the WAL archive of
    /// pgBackRest, WAL-G or Barman. Each file may be compressed.
    pub fn wal_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { wal_dir: Some(path.into()), ..self }
    }

    /// Looks for the files of Barman's backups here, if its `basebackups_directory` is outside the
    /// server's folder.
    pub fn base_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { base_dir: Some(path.into()), ..self }
    }

    /// Sets the options for the reading that is done while opening: replaying the WAL, and the
    /// first pass over a compressed archive.
    pub fn scan_options(self, scan: ScanOptions) -> Self {
        Self { scan, ..self }
    }

    /// Sets whether the caller needs random access. If so, a compressed archive is refused at once,
    /// which saves a pass over it. See
    /// [`DataDir::check_random_access`](crate::DataDir::check_random_access).
    ///
    /// A pgBackRest backup is not refused. Each of its files is unpacked to temporary space when it
    /// is first read.
    pub fn random_access(self, random_access: bool) -> Self {
        Self { random_access, ..self }
    }

    /// Returns whether any [prior](Self::prior) backup was added.
    pub fn has_priors(&self) -> bool {
        !self.priors.is_empty()
    }

    /// Returns the setting of [`wal`](Self::wal).
    pub fn wal_replay(&self) -> WalReplay {
        self.wal
    }
}
