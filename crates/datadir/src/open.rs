//! Opens a copy of a cluster: finds it, replays its WAL, and extracts its catalogs if they are
//! compressed.

use std::path::{self, Path, PathBuf};
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use pagefile::{Cluster, Directory, Files, Oid, Relation, ScanOptions, Warning, WarningKind};

use crate::catalog::schema::NAME_SIZE;
use crate::data_dir::DataDir;
use crate::error::{OpenCause, OpenError};
use crate::options::OpenOptions;
use crate::source::repository::needless_base_dir;
use crate::source::{
    Address, Backup, BackupInfo, CopyLocation, Repositories, STATUS_FOLDERS, Store, first_files,
    is_same_place, is_url, locate_archive, looks_like_archive,
};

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
    let mut list = Repositories::expect(&store, path).and_then(|found| found.backups());
    for backup in list.iter_mut().flatten().filter(|it| it.is_finished && it.stored_size.is_none())
    {
        backup.stored_size = store.size_of_folder(&backup.path).ok();
    }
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
    /// [`open_file`](Self::open_file). That is the case for a directory, an archive and an address in
    /// the cloud, and for any path if a [backup](Self::backup) is selected.
    pub fn is_cluster(&self, path: impl AsRef<Path>) -> bool {
        let path = path.as_ref();
        path.is_dir() || is_url(path) || self.label.is_some() || is_archive(path)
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
    /// --format=tar`. Each compression method has a feature of its name. The catalogs of a compressed
    /// archive are copied to an unnamed temporary file.
    ///
    /// It can be a pgBackRest, WAL-G or Barman repository, a stanza, server or backup in such a
    /// repository, or a directory of base backups. With the feature `encryption`, keys are taken
    /// from the environment variables `PGBACKREST_REPO1_CIPHER_PASS` and `WALG_LIBSODIUM_KEY`.
    ///
    /// With the features `s3`, `azure` and `gcs`, the path can have the form `s3://BUCKET/PREFIX`,
    /// `az://CONTAINER/PREFIX` and `gs://BUCKET/PREFIX`. Each cloud's usual environment variables
    /// supply the endpoint and the keys. See [`DataDir::check_remote`].
    ///
    /// # Errors
    /// Fails if there is no data directory at `path`, or if its version or format is not supported.
    /// See [`OpenCause`].
    pub fn open(&self, path: impl AsRef<Path>) -> Result<DataDir, OpenError> {
        Self { store: Store::default(), ..self.clone() }.open_in_store(path.as_ref())
    }

    pub(crate) fn open_in_store(self, path: &Path) -> Result<DataDir, OpenError> {
        let in_repository = self.open_repository(path).map_err(|it| OpenError::new(path, it));
        let opened = in_repository.transpose().unwrap_or_else(|| self.open_copy(path));
        let mut dir = self.store.check_at_end(path).and(opened)?;
        dir.opened_as = (self, path.to_owned());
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
        let Some(repositories) = repositories else {
            return if self.base_dir.is_some() { Err(needless_base_dir()) } else { Ok(None) };
        };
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
            warnings.push(self.without_wal(Warning::new(WarningKind::ServerRunning, message)));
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
        let control = &cluster.control;
        if cluster.is_incremental {
            return Err(OpenCause::Incremental { needs: None });
        } else if control.name_size as usize != NAME_SIZE {
            return Err(OpenCause::NameSize(control.name_size));
        } else if self.checksums == Some(true) && !control.checksums {
            return Err(OpenCause::NoChecksums);
        }
        backup.warnings.extend(Warning::of_version(self.pg_version, cluster.control.version));
        let is_packed = backup.unpacking.is_some();
        if is_packed {
            prefetch_small_files(&*backup.files, &self.scan)?;
        }

        let replay = self.recover(&mut backup, &mut cluster, has_server)?;
        let verify = self.checksums.unwrap_or(cluster.control.checksums);
        let checks = cluster.page_checks().checksums(verify);
        let dir = DataDir::new(backup, cluster, checks, replay);
        if is_packed {
            dir.prefetch_catalogs(&self.scan)?;
        }
        Ok(dir)
    }
}

/// Extracts the shared relation map and the files with the status of transactions.
fn prefetch_small_files(files: &dyn Files, options: &ScanOptions) -> Result<(), OpenCause> {
    let within = |folder: &str| {
        let names = files.list(Path::new(folder)).unwrap_or_default();
        names.iter().map(|name| Path::new(folder).join(name)).collect::<Vec<_>>()
    };
    let paths = STATUS_FOLDERS.into_iter().flat_map(within);
    let paths: Vec<_> = paths.chain(["global/pg_filenode.map".into()]).collect();
    Ok(files.prefetch(&paths, options)?)
}

/// The search goes deep enough to find `var/lib/postgresql/18/main`.
const MAX_SEARCH_DEPTH: usize = 5;
/// Limits the search, so that a path such as `/` is refused quickly.
const MAX_SEARCHED_ENTRIES: usize = 5000;

/// Returns the location of the copy. If `given` is the directory of one database, also returns that
/// database's OID.
fn locate(store: &Store, given: &Path) -> Result<(CopyLocation, Option<Oid>), OpenCause> {
    if let Some(address) = Address::of(given) {
        address.check_feature()?;
        announce_data_directory(store, given);
    }
    if let Some(archive) = locate_archive(store, given)? {
        return Ok((CopyLocation::Archive(archive), None));
    } else if !is_url(given) {
        let (root, database) = locate_directory(given)?;
        return Ok((CopyLocation::Directory(root), database));
    }
    let what = if store.exists(&given.join("global/pg_control")) {
        return Ok((CopyLocation::Directory(given.to_owned()), None));
    } else if store.exists(given) {
        "it is one object, and not a tar archive; a single relation's file must be downloaded"
    } else {
        store.list(given)?;
        "there is no global/pg_control under this prefix, and no repository or base backup"
    };
    Err(OpenCause::NotADataDirectory(what.to_owned()))
}

/// Asks at once for what is read first, if the prefix `root` is a data directory.
fn announce_data_directory(store: &Store, root: &Path) {
    if store.list(root).is_ok_and(|it| it.has_folder("global")) {
        store.announce_files(first_files().map(|it| root.join(it)));
        store.announce_folders(["pg_tblspc", "pg_wal", "pg_xact"].map(|it| root.join(it)));
    }
}

fn is_data_directory(path: &Path) -> io::Result<bool> {
    match fs::metadata(path.join("global/pg_control")) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
        found => Ok(found.is_ok()),
    }
}

fn locate_directory(given: &Path) -> Result<(PathBuf, Option<Oid>), OpenCause> {
    if !fs::metadata(given)?.is_dir() {
        return Err(OpenCause::NotADataDirectory("it is a file".to_owned()));
    }
    if is_data_directory(given)? {
        return Ok((given.to_owned(), None));
    }
    if let Some((root, database)) = enclosing_data_directory(given)? {
        return Ok((root, Some(database)));
    }
    let has = |name: &str| given.join(name).exists();
    let what = if has("pg_filenode.map") && has("PG_VERSION") {
        "it is the directory of one database, and its catalogs cannot be read without the cluster's \
         global and pg_xact directories; copy the whole data directory, or name a single file"
    } else if has("PG_VERSION") && has("base") {
        "global/pg_control is missing, so the copy is incomplete or was cut short"
    } else if has("toc.dat") {
        "it is a pg_dump archive, which holds no pages; a physical copy is needed"
    } else {
        match data_directories_below(given) {
            several if several.len() > 1 => return Err(OpenCause::Several(several)),
            mut one if one.len() == 1 => return Ok((one.remove(0), None)),
            _ if has("postgresql.conf") => {
                "it holds only configuration files; give the path that their data_directory setting has"
            }
            _ => {
                Repositories::check_readable(&Store::default(), given)?;
                "there is no global/pg_control in it or beneath it"
            }
        }
    };
    Err(OpenCause::NotADataDirectory(what.to_owned()))
}

/// Looks for a data directory that contains `given`. The directory of a database selects that
/// database. Any other path inside a data directory is an error.
fn enclosing_data_directory(given: &Path) -> Result<Option<(PathBuf, Oid)>, OpenCause> {
    for inner in [fs::canonicalize(given)?, path::absolute(given)?] {
        let mut ancestors = inner.ancestors().skip(1).take(4);
        let Some(root) = ancestors.find(|it| is_data_directory(it).unwrap_or(false)) else {
            continue;
        };
        let within = inner.strip_prefix(root).unwrap_or(&inner).iter().map(|name| name.to_str());
        if let [Some("base"), Some(number)] | [Some("pg_tblspc"), _, _, Some(number)] =
            within.collect::<Vec<_>>()[..]
            && let Ok(database) = number.parse()
        {
            return Ok(Some((root.to_owned(), database)));
        }
        let what = format!("it is inside a data directory; name {}", root.display());
        return Err(OpenCause::NotADataDirectory(what));
    }
    Ok(None)
}

/// Looks for data directories below `top`. The search is breadth-first, so that the limit cuts off
/// the least likely paths.
fn data_directories_below(top: &Path) -> Vec<PathBuf> {
    let (mut level, mut found, mut budget) =
        (vec![top.to_owned()], Vec::new(), MAX_SEARCHED_ENTRIES);
    for _ in 0..MAX_SEARCH_DEPTH {
        let entries = level.iter().flat_map(fs::read_dir).flatten().flatten().take(budget);
        let paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        budget -= paths.len();
        let (clusters, others): (Vec<_>, _) =
            paths.into_iter().partition(|path| is_data_directory(path).unwrap_or(false));
        found.extend(clusters);
        level = others;
    }
    // A symbolic link such as `latest` must not count as a second cluster.
    found.sort_by_cached_key(|path| (fs::canonicalize(path).ok(), path.is_symlink()));
    found.dedup_by_key(|path| fs::canonicalize(path).ok());
    found
}

/// Returns the process ID of the server that is running on `root`, if any. A copy can contain the
/// `postmaster.pid` of the original, so the path in the file's second line must match too.
fn running_server(root: &Path) -> Option<u32> {
    let text = Directory::new(root).read_small(Path::new("postmaster.pid")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let mut lines = text.lines();
    // A server in single-user mode writes its process ID as a negative number.
    let pid = lines.next()?.trim().parse::<i32>().ok()?.checked_abs().filter(|&pid| pid > 0)?;
    let is_running = is_same_place(Path::new(lines.next()?), root)
        // Without a signal, kill() only checks whether the process exists.
        && matches!(kill(Pid::from_raw(pid), None), Ok(()) | Err(Errno::EPERM));
    is_running.then_some(pid as u32)
}
