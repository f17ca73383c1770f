//! Opening a data directory.

use std::path::{Path, PathBuf};

use crate::source::{Backup, Location, Repositories, Storage};
use pagefile::{Cluster, ScanOptions};

use crate::data_dir::{DataDir, Note};
use crate::error::{OpenCause, OpenError};
use crate::find;
use crate::locate::running_server;
use crate::prefetch;
use crate::recovery::{ReplayStage, WalReplay};
use crate::rows::NAME_SIZE;

/// Whether [`OpenOptions::open`] treats this file as an archive.
///
/// That is the case if the file contains a tar archive or compressed data. It is also the case for
/// an empty file that is named like an archive, which a failed backup can leave behind.
pub fn is_archive(path: impl AsRef<Path>) -> bool {
    crate::source::is_archive(&Storage::default(), path.as_ref())
}

/// The options for opening a [`DataDir`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    checksums: Option<bool>,
    mappings: Vec<(PathBuf, PathBuf)>,
    priors: Vec<PathBuf>,
    label: Option<String>,
    wal: WalReplay,
    wal_dir: Option<PathBuf>,
    scan: ScanOptions,
    random_access: bool,
}

impl OpenOptions {
    /// Returns the default options.
    pub fn new() -> Self {
        Self::default()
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
    /// [`WalReplay::Auto`].
    pub fn wal(self, wal: WalReplay) -> Self {
        Self { wal, ..self }
    }

    /// Looks for WAL files in this directory or archive first, and then in the copy. Each file may
    /// be compressed.
    pub fn wal_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { wal_dir: Some(path.into()), ..self }
    }

    /// Sets the options for the reading that is done while opening: replaying the WAL, and the
    /// first pass over a compressed archive.
    pub fn scan_options(self, scan: ScanOptions) -> Self {
        Self { scan, ..self }
    }

    /// Sets whether the caller needs random access. If so, a compressed archive is refused at once,
    /// which saves a pass over it. See [`DataDir::check_random_access`].
    ///
    /// A pgBackRest backup is not refused. Each of its files is unpacked to temporary space when it
    /// is first read.
    pub fn random_access(self, random_access: bool) -> Self {
        Self { random_access, ..self }
    }

    /// Opens a copy of a cluster. No file of the copy is ever opened for writing.
    ///
    /// `path` can be a data directory, a directory that contains exactly one data directory, or the
    /// directory of one database.
    ///
    /// It can also be a tar archive of a data directory, or the output directory of `pg_basebackup
    /// --format=tar`. The features `bzip2`, `gzip`, `lz4` and `zstd` add support for these
    /// compression methods. The catalogs of a compressed archive are copied to an unnamed temporary
    /// file.
    ///
    /// It can be a pgBackRest, WAL-G or Barman repository, a stanza, server or backup in such a
    /// repository, or a directory of base backups. With the feature `encryption`, keys are taken
    /// from the environment variables `PGBACKREST_REPO1_CIPHER_PASS` and `WALG_LIBSODIUM_KEY`.
    ///
    /// With the feature `s3`, the path can have the form `s3://BUCKET/PREFIX`. The usual `AWS_`
    /// variables supply the endpoint and the keys. See [`DataDir::check_storage`].
    ///
    /// # Errors
    /// Fails if there is no data directory at `path`, or if its version or format is not supported.
    /// See [`OpenCause`].
    pub fn open(&self, path: impl AsRef<Path>) -> Result<DataDir, OpenError> {
        let (path, options) = (path.as_ref(), self.backup_options());
        let opened = match self.open_repository(path, &options) {
            Ok(Some(dir)) => Ok(dir),
            Ok(None) => self.open_copy(path, &options),
            Err(cause) => Err(OpenError::new(path, cause)),
        };
        let mut dir = find::unless_failed(&options.storage, path, opened)?;
        dir.storage = (options.storage, path.to_owned());
        Ok(dir)
    }

    /// Returns `None` if `path` is not a repository.
    fn open_repository(
        &self,
        path: &Path,
        options: &crate::source::Options,
    ) -> Result<Option<DataDir>, OpenCause> {
        let repositories = match (&self.label, &self.priors[..]) {
            (None, []) => Repositories::locate(&options.storage, path, false)?,
            (None, _) => None,
            (Some(_), []) => Some(find::expected_repositories(&options.storage, path)?),
            (Some(_), _) => {
                let why = "a backup that is chosen by its label finds its own prior backups, so none can be given";
                return Err(OpenCause::NoSuchBackup(why.to_owned()));
            }
        };
        let open = |it: Repositories| {
            self.open_backup(it.open(self.label.as_deref(), options)?, options, false)
        };
        repositories.map(open).transpose()
    }

    fn open_copy(
        &self,
        path: &Path,
        options: &crate::source::Options,
    ) -> Result<DataDir, OpenError> {
        let find = |path| find::copy(&options.storage, path);
        let (location, database) = find(path)?;
        let mut notes = Vec::new();
        if let Location::Directory(root) = &location {
            notes.extend((root != path).then(|| Note::FoundAt(root.clone())));
            notes.extend(running_server(root).map(Note::ServerRunning));
        }
        let priors = self.priors.iter().map(|prior| Ok(find(prior)?.0));
        let priors = priors.collect::<Result<_, OpenError>>()?;
        let backup = Backup::open(location, priors, options).map_err(|failure| match failure {
            (_, crate::source::Error::NoPrior(needed)) => {
                OpenError::new(path, OpenCause::Incremental).with_detail(&needed)
            }
            (prior, error) => OpenError::new(prior.as_deref().unwrap_or(path), error.into()),
        })?;
        let has_server = notes.iter().any(|note| matches!(note, Note::ServerRunning(_)));
        let mut dir = self
            .open_backup(backup, options, has_server)
            .map_err(|cause| OpenError::new(path, cause))?;
        dir.named_database = database;
        dir.notes.splice(..0, notes);
        Ok(dir)
    }

    fn backup_options(&self) -> crate::source::Options {
        crate::source::Options {
            storage: Storage::default(),
            scan: self.scan.clone(),
            random_access: self.random_access,
            mappings: self.mappings.clone(),
            wants_wal: self.wal != WalReplay::Off,
            catalogs: prefetch::WANTED,
        }
    }

    /// Runs the stages that follow the opening of the source: replays the WAL, and extracts the
    /// catalogs from a compressed archive.
    fn open_backup(
        &self,
        mut backup: Backup,
        options: &crate::source::Options,
        has_server: bool,
    ) -> Result<DataDir, OpenCause> {
        let mut cluster = Cluster::read(&*backup.files)?;
        self.check(&cluster)?;
        let is_packed = backup.unpacking.is_some();
        if is_packed {
            prefetch::small_files(&*backup.files, &self.scan)?;
        }
        let (mode, wal_dir) = (self.wal, self.wal_dir.as_deref());
        let recovery =
            ReplayStage { mode, wal_dir, options, has_server }.run(&mut backup, &mut cluster)?;
        let verify = self.checksums.unwrap_or(cluster.control.checksums);
        let checks = cluster.page_checks().checksums(verify);
        let dir = DataDir::new(backup, cluster, checks, recovery);
        if is_packed {
            prefetch::catalogs(&dir, &self.scan)?;
        }
        Ok(dir)
    }

    fn check(&self, cluster: &Cluster) -> Result<(), OpenCause> {
        let control = &cluster.control;
        if cluster.is_incremental {
            Err(OpenCause::Incremental)
        } else if control.name_size as usize != NAME_SIZE {
            Err(OpenCause::NameSize(control.name_size))
        } else if self.checksums == Some(true) && !control.checksums {
            Err(OpenCause::NoChecksums)
        } else {
            Ok(())
        }
    }
}
