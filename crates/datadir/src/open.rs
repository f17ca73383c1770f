//! Opening a data directory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use backups::{Backup, Location, Repositories, Storage};
use pagefile::{Cluster, Files, ScanOptions};

use crate::data_dir::{DataDir, Note};
use crate::error::{OpenCause, OpenError};
use crate::find;
use crate::locate::running_server;
use crate::prefetch;
use crate::recovery::{Recover, WalReplay};
use crate::rows::NAME_SIZE;

/// Whether [`OpenOptions::open`] takes a file for an archive: its content is a tar archive's or is
/// compressed, or it is named as one, though a failed backup has left it empty.
pub fn is_archive(path: impl AsRef<Path>) -> bool {
    backups::is_archive(&Storage::default(), path.as_ref())
}

/// How to open a [`DataDir`].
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
    /// Leaves everything to the copy.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to verify checksums. By default they are if the control file says that pages have them.
    pub fn checksums(self, verify: bool) -> Self {
        Self { checksums: Some(verify), ..self }
    }

    /// Looks in `new` for the tablespace that the copy says is in `old`. `new` is a directory or an
    /// archive.
    pub fn tablespace_mapping(mut self, old: impl Into<PathBuf>, new: impl Into<PathBuf>) -> Self {
        self.mappings.push((old.into(), new.into()));
        self
    }

    /// Adds an earlier backup that an incremental one needs. Give all of them, back to the full
    /// backup, in any order.
    pub fn prior(mut self, path: impl Into<PathBuf>) -> Self {
        self.priors.push(path.into());
        self
    }

    /// Which backup of a repository to open, by its tool's own label. Default: the newest finished one.
    pub fn backup(self, label: impl Into<String>) -> Self {
        Self { label: Some(label.into()), ..self }
    }

    /// Whether to replay the WAL of a copy that was not shut down. By default it is, if it is there.
    pub fn wal(self, wal: WalReplay) -> Self {
        Self { wal, ..self }
    }

    /// Looks for WAL in this folder or archive before the copy's own. Each file may be compressed.
    pub fn wal_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { wal_dir: Some(path.into()), ..self }
    }

    /// How to read the WAL in opening it, and a compressed archive, which takes a pass over all of it.
    pub fn scan_options(self, scan: ScanOptions) -> Self {
        Self { scan, ..self }
    }

    /// Whether to refuse a compressed archive, and so spare that pass. See
    /// [`DataDir::check_random_access`]. A pgBackRest backup is not refused: each of its files is then
    /// unpacked to temporary space when it is first read.
    pub fn random_access(self, random_access: bool) -> Self {
        Self { random_access, ..self }
    }

    /// Opens the data directory at `path`, or the only one beneath it, or the one in which it is a
    /// database's folder. Nothing of it is ever opened for writing.
    ///
    /// `path` may also be a tar archive of one, or the directory that `pg_basebackup --format=tar` has
    /// made. The features `bzip2`, `gzip`, `lz4` and `zstd` add those compressions. The catalogs of such
    /// an archive are copied to a temporary file that has no name.
    ///
    /// It may be a pgBackRest, WAL-G or Barman repository, a stanza or server in it, one of its backups,
    /// or a folder of base backups. With the feature `encryption`, keys are taken from the environment
    /// variables `PGBACKREST_REPO1_CIPHER_PASS` and `WALG_LIBSODIUM_KEY`.
    ///
    /// With the feature `s3`, any of these may be `s3://BUCKET/PREFIX`. The usual `AWS_` variables give
    /// the endpoint and the keys. See [`DataDir::check_storage`].
    ///
    /// # Errors
    /// If there is none, or it is of a version or kind that cannot be read.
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

    /// `None` if the path is not that of a repository.
    fn open_repository(
        &self,
        path: &Path,
        options: &backups::Options,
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

    fn open_copy(&self, path: &Path, options: &backups::Options) -> Result<DataDir, OpenError> {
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
            (_, backups::Error::NoPrior(needed)) => {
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

    /// Opens the data directory that `files` are. No tablespace is looked for elsewhere, and no manifest
    /// is read.
    ///
    /// # Errors
    /// If they are no data directory, or it is of a version or kind that cannot be read.
    pub fn open_files(&self, files: Arc<dyn Files>) -> Result<DataDir, OpenError> {
        let path = files.full_path(Path::new(""));
        self.open_backup(Backup::of_files(files), &self.backup_options(), false)
            .map_err(|cause| OpenError::new(path, cause))
    }

    fn backup_options(&self) -> backups::Options {
        backups::Options {
            storage: Storage::default(),
            scan: self.scan.clone(),
            random_access: self.random_access,
            mappings: self.mappings.clone(),
            wants_wal: self.wal != WalReplay::Off,
            catalogs: prefetch::WANTED,
        }
    }

    /// The stages after the source is open: replay its WAL, and have its catalogs at hand.
    fn open_backup(
        &self,
        mut backup: Backup,
        options: &backups::Options,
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
            Recover { mode, wal_dir, options, has_server }.run(&mut backup, &mut cluster)?;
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
