//! Reads a WAL-G repository.
//!
//! Each backup is a folder in `basebackups_005`. Its files are in tar archives, called parts, in
//! the subfolder `tar_partitions`. WAL-G records neither the size nor the offset of a file, so
//! opening a backup takes one pass over all its parts and over those of its parents.

pub(crate) mod delta;
mod key;
pub(crate) mod metadata;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::{Problem, ProblemKind, ScanOptions};
use serde::de::DeserializeOwned;

use self::delta::{Deltas, Layer};
use self::metadata::{FileForm, FilesMetadata, Sentinel, Times};
use super::{BackupInfo, BackupKind, Repository, WalArchive, quote, resolved, time};
use crate::source::backup::Backup;
use crate::source::compression::{Compression, Packing};
use crate::source::error::{Error, check_size, is_about_contents};
use crate::source::manifest::ManifestState;
use crate::source::options::Options;
use crate::source::storage::{Listing, Storage, is_url};
use crate::source::tar::{ArchiveHints, Parts};

const BACKUPS: &str = "basebackups_005";
const WAL: &str = "wal_005";
const SENTINEL: &str = "_backup_stop_sentinel.json";
/// The number of parts that are tried before the key is reported as wrong.
const PARTS_TRIED: usize = 3;

/// A repository, which is the folder that `WALG_FILE_PREFIX` or `WALG_S3_PREFIX` names.
#[derive(Debug)]
pub(super) struct Prefix {
    storage: Storage,
    path: PathBuf,
}

impl Prefix {
    pub fn at(storage: &Storage, path: &Path, names: &Listing) -> Option<Self> {
        let is_prefix = names.has_folder(BACKUPS) || names.has_folder(WAL);
        is_prefix.then(|| Self { storage: storage.clone(), path: path.to_owned() })
    }

    /// Interprets a path within a repository. Returns `Some(None)` if it means the repository, and
    /// `Some(Some(label))` if it means one backup.
    pub fn label_in<'a>(names: &[&'a str]) -> Option<Option<&'a str>> {
        match names {
            [BACKUPS] => Some(None),
            [BACKUPS, label] | [BACKUPS, label, "tar_partitions"] => Some(Some(label)),
            _ => None,
        }
    }

    fn sentinel_path(&self, label: &str) -> PathBuf {
        self.path.join(BACKUPS).join(format!("{label}{SENTINEL}"))
    }

    /// Parses a JSON file. Returns `None` if it does not exist.
    fn read<T: DeserializeOwned>(&self, path: &Path) -> Result<Option<T>, Error> {
        let read = |file| {
            check_size(&file, metadata::MAX_BYTES)?;
            metadata::read(file.reader(&ScanOptions::new()))
        };
        match self.storage.find(path).and_then(read) {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                Err(Error::over_limit(path, error))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) if is_about_contents(&error) => {
                Err(Error::Damaged(format!("{} is damaged: {error}", path.display())))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn describe(&self, label: &str) -> Result<BackupInfo, Error> {
        let kind = if label.contains("_D_") { BackupKind::Incremental } else { BackupKind::Full };
        let mut backup = BackupInfo::new(self, label, kind, self.path.join(BACKUPS).join(label));
        let sentinel: Sentinel = match self.read(&self.sentinel_path(label)) {
            Ok(Some(sentinel)) => sentinel,
            Ok(None) => return Ok(backup),
            // An unusable sentinel must not hide the other backups. It is reported if this backup
            // is opened.
            Err(Error::Damaged(_) | Error::Unsupported(_)) => {
                return Ok(BackupInfo { is_finished: true, ..backup });
            }
            Err(error) => return Err(error),
        };
        let times = match (sentinel.start_time, sentinel.finish_time) {
            (None, _) => self.read(&backup.path.join("metadata.json")).ok().flatten(),
            (start_time, finish_time) => Some(Times { start_time, finish_time }),
        };
        if let Some(Times { start_time, finish_time }) = times {
            [backup.start, backup.end] = [start_time, finish_time].map(|it| time::parse(&it?));
        }
        backup.size =
            sentinel.data_catalog_size.filter(|&it| it > 0).or(sentinel.uncompressed_size);
        Ok(BackupInfo { parent: sentinel.delta_from, is_finished: true, ..backup })
    }

    fn files_metadata(&self, backup: &BackupInfo) -> Result<FilesMetadata, Error> {
        let sentinel_path = self.sentinel_path(&backup.label);
        let sentinel: Option<Sentinel> = self.read(&sentinel_path)?;
        if sentinel.is_some_and(|it| it.files_metadata_disabled) {
            return Ok(FilesMetadata::default());
        }
        match self.read(&backup.path.join("files_metadata.json"))? {
            Some(metadata) => Ok(metadata),
            None => Ok(self.read(&sentinel_path)?.unwrap_or_default()),
        }
    }

    /// Opens one backup of a chain, which takes the first pass over its parts.
    fn layer(
        &self,
        backup: &BackupInfo,
        restore: &str,
        options: &Options,
    ) -> Result<(Layer, Packing), Error> {
        let (listed, expected_parts) = self.files_metadata(backup)?.into_lists();
        let (folder, shown) = (backup.path.join("tar_partitions"), backup.path.display());
        let mut names = self.storage.list_or_empty(&folder)?.files;
        names.retain(|name| name.contains(".tar") && !name.contains(".tmp"));
        // A remote push has `pg_control` both in a numbered part and in its own. The latter must
        // come last, so that it replaces the former.
        names.sort_by_key(|name| !name.starts_with("part_"));
        let Some((_, extension)) = names.last().and_then(|name| name.split_once(".tar")) else {
            return Err(Error::Damaged(format!("the parts of {shown} are missing")));
        };
        if backup.kind != BackupKind::Full && listed.is_empty() {
            return Err(Error::Damaged(format!(
                "{shown} is a delta, and its files_metadata.json is missing"
            )));
        }
        let compression = Compression::of_extension(extension.trim_start_matches('.'))
            .map_err(|name| self.unsupported(&format!("{name} compression"), restore))?;
        let paths: Vec<_> = names.iter().map(|name| (PathBuf::new(), folder.join(name))).collect();
        let tried = paths.iter().rev().take(PARTS_TRIED).map(|(_, path)| self.storage.find(path));
        let cipher = key::cipher_of(&tried.collect::<io::Result<Vec<_>>>()?, restore)?;
        let packing = Packing { compression, cipher };
        if options.random_access && !packing.is_plain() {
            return Err(Error::Compressed(restore.to_owned()));
        }

        // A scan reads the full backup's part forwards, so it needs the increments in temporary
        // space.
        let is_increment = |name: &[u8]| {
            let path = Path::new(OsStr::from_bytes(name));
            listed.get(path.strip_prefix("/").unwrap_or(path)) == Some(&FileForm::Increment)
        };
        let hints = ArchiveHints {
            packing: packing.clone(),
            must_copy: &is_increment,
            has_file_list: !listed.is_empty(),
        };
        let mut parts = Parts::open(backup.path.clone(), &paths, Some(&hints), options)?;
        for name in expected_parts.difference(&BTreeSet::from_iter(names)) {
            let problem = Problem::of_file(&folder, format!("the part {name} is missing"));
            parts.record_loss(problem.with_kind(ProblemKind::Missing));
        }
        Ok((Layer { parts, listed }, packing))
    }
}

impl Repository for Prefix {
    fn tool(&self) -> &'static str {
        "WAL-G"
    }

    fn path(&self) -> &Path {
        &self.path
    }

    fn backups(&self) -> Result<Vec<BackupInfo>, Error> {
        let Listing { files, folders } = self.storage.list_or_empty(&self.path.join(BACKUPS))?;
        let labels = files.iter().filter_map(|name| name.strip_suffix(SENTINEL));
        let labels: BTreeSet<_> = labels.chain(folders.iter().map(String::as_str)).collect();
        let labels = labels.into_iter().filter(|label| label.starts_with("base_"));
        let mut backups =
            labels.map(|label| self.describe(label)).collect::<Result<Vec<_>, _>>()?;
        // The labels are sorted by their first WAL segment. A backup without a time keeps its place
        // after the previous label.
        let mut latest = None;
        let times = backups.iter().map(|it| {
            latest = it.start.or(latest);
            (it.label.clone(), latest)
        });
        let times: std::collections::HashMap<_, _> = times.collect();
        backups.sort_by_key(|it| times[&it.label]);
        Ok(backups)
    }

    fn open(&self, chain: &[&BackupInfo], options: &Options) -> Result<Backup, Error> {
        let variable = if is_url(&self.path) { "WALG_S3_PREFIX" } else { "WALG_FILE_PREFIX" };
        let (prefix, label) = (quote(&resolved(&self.path)), quote(Path::new(&chain[0].label)));
        let restore = format!("{variable}={prefix} wal-g backup-fetch pgdata {label}");
        let layers = chain.iter().map(|backup| self.layer(backup, &restore, options));
        let (layers, packings): (Vec<_>, Vec<_>) = layers.collect::<Result<_, _>>()?;
        let deltas = Arc::new(Deltas(layers));
        let checked = if deltas.0[0].listed.is_empty() {
            "this WAL-G backup has no list of files, so missing files may go unnoticed"
        } else {
            "WAL-G records no checksums, so only the presence of the files was checked"
        };
        let mut backup = Backup::of_files(deltas.clone())
            .with_manifest(ManifestState::NoChecksums(checked))
            .require_label()?;
        let problems = deltas.0.iter().map(|layer| layer.parts.problems.clone());
        backup
            .problems
            .extend(problems.chain([deltas.missing_files()]).filter(|it| !it.is_empty()));
        // A label is `base_` and the first segment, which a delta follows with `_D_` and more.
        let first_segment = chain[0].label.split('_').nth(1).map(str::to_owned);
        let (folder, cipher) = (self.path.join(WAL), packings[0].cipher.clone());
        let wal = WalArchive::new(&self.storage, folder, [first_segment, None], cipher)
            .with_expected_extension(packings[0].compression.map_or("", Compression::extension))
            .restored_by(&restore);
        backup.notes = options.unused_mappings();
        backup.unpacking =
            packings.iter().any(|it| !it.is_plain()).then(|| (chain[0].path.clone(), restore));
        backup.with_wal_archive(Ok(wal))
    }
}
