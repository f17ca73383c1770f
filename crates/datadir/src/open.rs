//! Opens a copy of a cluster: finds it, replays its WAL, and extracts its catalogs if they are
//! compressed.

use std::path::{Path, PathBuf};

use pagefile::{Cluster, Files, Relation, ScanOptions, Warning, WarningKind};

use crate::catalog::schema::NAME_SIZE;
use crate::data_dir::DataDir;
use crate::error::{OpenCause, OpenError};
use crate::locate::{locate, running_server};
use crate::options::OpenOptions;
use crate::recovery::ReplayStage;
use crate::source::{
    Backup, BackupInfo, CopyLocation, Repositories, STATUS_FOLDERS, Store, looks_like_archive,
};

const RELATION_MAP: &str = "pg_filenode.map";

/// Whether [`OpenOptions::open`] treats this file as an archive.
///
/// That is the case if the file contains a tar archive or compressed data. It is also the case for
/// an empty file that is named like an archive, which a failed backup can leave behind.
pub fn is_archive(path: impl AsRef<Path>) -> bool {
    looks_like_archive(&Store::default(), path.as_ref())
}

/// Lists the backups in a pgBackRest, WAL-G or Barman repository, or in a directory of base
/// backups.
///
/// `path` can be anything that [`OpenOptions::open`] accepts as a repository. Within each stanza
/// or server, the oldest backup comes first. Unfinished backups are included.
///
/// # Errors
/// Fails if there is no repository at `path`, or if its list of backups cannot be read.
pub fn list_backups(path: impl AsRef<Path>) -> Result<Vec<BackupInfo>, OpenError> {
    let (path, store) = (path.as_ref(), Store::default());
    let list = Repositories::expect(&store, path).and_then(|found| found.backups());
    store.check(path)?;
    list.map_err(|cause| OpenError::new(path, cause))
}

impl DataDir {
    /// Opens a data directory with the default [`OpenOptions`].
    ///
    /// # Errors
    /// The same as for [`OpenOptions::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        OpenOptions::new().open(path)
    }
}

impl OpenOptions {
    /// Returns whether `path` is for [`open`](Self::open), and not for
    /// [`open_file`](Self::open_file). That is the case for a directory, an archive and an S3
    /// address, and for any path if a [backup](Self::backup) is selected.
    pub fn is_cluster(&self, path: impl AsRef<Path>) -> bool {
        let path = path.as_ref();
        path.is_dir() || path.starts_with("s3:") || self.label.is_some() || is_archive(path)
    }

    /// Opens the file of one relation. Only [`pg_version`](Self::pg_version) and
    /// [`checksums`](Self::checksums) apply to it.
    ///
    /// # Errors
    /// The same as for [`Relation::open_with`].
    pub fn open_file(&self, path: impl AsRef<Path>) -> Result<Relation, pagefile::OpenError> {
        Relation::open_with(path, self.pg_version, self.checksums)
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
    /// variables supply the endpoint and the keys. See [`DataDir::check_remote`].
    ///
    /// # Errors
    /// Fails if there is no data directory at `path`, or if its version or format is not supported.
    /// See [`OpenCause`].
    pub fn open(&self, path: impl AsRef<Path>) -> Result<DataDir, OpenError> {
        let (path, options) = (path.as_ref(), Self { store: Store::default(), ..self.clone() });
        let opened = match options.open_repository(path) {
            Ok(Some(dir)) => Ok(dir),
            Ok(None) => options.open_copy(path),
            Err(cause) => Err(OpenError::new(path, cause)),
        };
        let mut dir = options.store.check(path).and(opened)?;
        dir.remote = (options.store, path.to_owned());
        Ok(dir)
    }

    /// Returns `None` if `path` is not a repository.
    fn open_repository(&self, path: &Path) -> Result<Option<DataDir>, OpenCause> {
        let repositories = match (&self.label, &self.priors[..]) {
            (None, []) => Repositories::locate(&self.store, path, false)?,
            (None, _) => None,
            (Some(_), []) => Some(Repositories::expect(&self.store, path)?),
            (Some(_), _) => {
                let why = "a backup that is chosen by its label finds its own prior backups, so \
                           none can be given";
                return Err(OpenCause::NoSuchBackup(why.to_owned()));
            }
        };
        let Some(repositories) = repositories else { return Ok(None) };
        let (info, backup) = repositories.open(self)?;
        let mut dir = self.open_backup(backup, false)?;
        dir.backup = Some(info);
        Ok(Some(dir))
    }

    fn open_copy(&self, path: &Path) -> Result<DataDir, OpenError> {
        let find = |path| locate(&self.store, path).map_err(|cause| OpenError::new(path, cause));
        let (location, database) = find(path)?;
        let (mut warnings, mut server) = (Vec::new(), None);
        if let CopyLocation::Directory(root) = &location {
            if root != path {
                let part = if database.is_some() { "one database of " } else { "" };
                let message = format!("reading {part}the data directory {}", root.display());
                warnings.push(Warning::new(WarningKind::DirectoryFound, message));
            }
            server = running_server(root);
        }
        if let Some(pid) = server {
            let message = format!(
                "a server (process {pid}) is running on this directory, so files can change while \
                 they are read, and pgscan competes with the server for I/O"
            );
            warnings.push(Warning::new(WarningKind::ServerRunning, message));
        }
        let mut locations = vec![location];
        for prior in &self.priors {
            locations.push(find(prior)?.0);
        }
        let mut backup = Backup::open(&locations, self)
            .map_err(|(prior, cause)| OpenError::new(prior.unwrap_or(path), cause))?;
        backup.warnings.splice(..0, warnings);
        let mut dir = self
            .open_backup(backup, server.is_some())
            .map_err(|cause| OpenError::new(path, cause))?;
        dir.named_database = database;
        Ok(dir)
    }

    /// Runs the stages that follow the opening of the source: replays the WAL, and extracts the
    /// catalogs from a compressed archive.
    fn open_backup(&self, mut backup: Backup, has_server: bool) -> Result<DataDir, OpenCause> {
        let mut cluster = Cluster::read(&*backup.files)?;
        self.check(&cluster)?;
        backup.warnings.extend(Warning::of_version(self.pg_version, cluster.control.version));
        let is_packed = backup.unpacking.is_some();
        if is_packed {
            prefetch_small_files(&*backup.files, &self.scan)?;
        }

        let replay = ReplayStage { options: self, has_server }.run(&mut backup, &mut cluster)?;
        let verify = self.checksums.unwrap_or(cluster.control.checksums);
        let checks = cluster.page_checks().checksums(verify);
        let dir = DataDir::new(backup, cluster, checks, replay);
        if is_packed {
            prefetch_catalogs(&dir, &self.scan)?;
        }
        Ok(dir)
    }

    fn check(&self, cluster: &Cluster) -> Result<(), OpenCause> {
        let control = &cluster.control;
        if cluster.is_incremental {
            Err(OpenCause::Incremental { needs: None })
        } else if control.name_size as usize != NAME_SIZE {
            Err(OpenCause::NameSize(control.name_size))
        } else if self.checksums == Some(true) && !control.checksums {
            Err(OpenCause::NoChecksums)
        } else {
            Ok(())
        }
    }
}

/// Extracts the shared relation map and the files with the status of transactions.
fn prefetch_small_files(files: &dyn Files, options: &ScanOptions) -> Result<(), OpenCause> {
    let within = |folder: &str| {
        let names = files.list(Path::new(folder)).unwrap_or_default();
        names.iter().map(|name| Path::new(folder).join(name)).collect::<Vec<_>>()
    };
    let paths = STATUS_FOLDERS.into_iter().flat_map(within);
    let paths: Vec<_> = paths.chain([Path::new("global").join(RELATION_MAP)]).collect();
    Ok(files.prefetch(&paths, options)?)
}

/// Extracts the catalogs that the first pass over a compressed archive did not recognize.
///
/// Each step reads only files that the earlier steps have extracted. If a step needs more files, it
/// takes one more pass for all databases together. Usually only the last step needs a pass, and
/// only after a `VACUUM FULL` of the catalogs.
fn prefetch_catalogs(dir: &DataDir, options: &ScanOptions) -> Result<(), OpenCause> {
    let fetch = |paths: Vec<PathBuf>| with_later_segments(&**dir.files(), paths, options);
    fetch(dir.shared_catalog_files(options))?;
    let databases = dir.databases(options)?.list;
    fetch(
        databases.iter().map(|it| it.tablespace.directory_of(it.oid).join(RELATION_MAP)).collect(),
    )?;
    fetch(databases.iter().filter_map(|it| dir.pg_class_file(it, options)).collect())?;
    let mut paths = Vec::new();
    for database in &databases {
        paths.extend(dir.catalog_files(database, options)?);
    }
    fetch(paths)
}

fn with_later_segments(
    files: &dyn Files,
    paths: Vec<PathBuf>,
    options: &ScanOptions,
) -> Result<(), OpenCause> {
    let segments = |first: PathBuf| {
        let later = (1..).map(|segment: u32| first.with_extension(segment.to_string()));
        let mut all: Vec<_> = later.take_while(|path| files.find(path).is_ok()).collect();
        all.push(first);
        all
    };
    let paths: Vec<_> = paths.into_iter().flat_map(segments).collect();
    Ok(files.prefetch(&paths, options)?)
}
