//! A WAL-G repository.
//!
//! Each backup is a folder of `basebackups_005` with tar archives, its parts, in `tar_partitions`. No
//! list gives the size or the offset of a file, so opening a backup takes a pass over all its parts
//! and over those of its parents.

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
use self::metadata::{FilesMetadata, Sentinel, Stored, Times};
use super::{BackupInfo, BackupKind, Repository, WalArchive, quote, resolved, time};
use crate::backup::Backup;
use crate::compression::{Compression, Packing};
use crate::error::{Error, is_about_contents};
use crate::manifest::Found;
use crate::options::Options;
use crate::storage::{Listing, Storage, is_url};
use crate::tar::{Known, Parts};

const BACKUPS: &str = "basebackups_005";
const WAL: &str = "wal_005";
const SENTINEL: &str = "_backup_stop_sentinel.json";
/// So many parts are tried before a key is called wrong.
const PARTS_TRIED: usize = 3;

/// What `WALG_FILE_PREFIX` or `WALG_S3_PREFIX` names.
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

    /// Whether a path within a repository stands for it or for one backup, and the label if so.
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

    /// `None` if there is no such file.
    fn read<T: DeserializeOwned>(&self, path: &Path) -> Result<Option<T>, Error> {
        let read =
            self.storage.find(path).and_then(|it| metadata::read(it.reader(&ScanOptions::new())));
        match read {
            Ok(value) => Ok(Some(value)),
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
            // It is reported if this backup is opened, and must not hide the others.
            Err(Error::Damaged(_)) => return Ok(BackupInfo { is_finished: true, ..backup }),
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

    /// Takes the first pass over one backup's parts.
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
        // A remote push has an early `pg_control` in a part too, and the later member wins.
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

        // The scan reads the parent's part forwards, and takes these pages from temporary space.
        let is_increment = |name: &[u8]| {
            let path = Path::new(OsStr::from_bytes(name));
            listed.get(path.strip_prefix("/").unwrap_or(path)) == Some(&Stored::Increment)
        };
        let known = Known { packing: packing.clone(), must_copy: &is_increment };
        let mut parts = Parts::open(backup.path.clone(), &paths, Some(&known), options)?;
        for name in expected_parts.difference(&BTreeSet::from_iter(names)) {
            let problem = Problem::of_file(&folder, format!("the part {name} is missing"));
            parts.lose(problem.of_kind(ProblemKind::Missing));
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
        // A label has the first segment, so a backup without a time goes after the label before it.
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
        let mut backup = Backup::of_files(deltas.clone()).with_manifest(Found::NoChecksums(
            "WAL-G records no checksums, so only the presence of the files was checked",
        ));
        let problems = deltas.0.iter().map(|layer| layer.parts.problems.clone());
        backup
            .problems
            .extend(problems.chain([deltas.missing_files()]).filter(|it| !it.is_empty()));
        let wal = WalArchive::new(
            &self.storage,
            self.path.join(WAL),
            [None, None],
            packings[0].cipher.clone(),
        );
        let wal = wal.restored_by(&restore);
        backup.notes = options.unused_mappings();
        backup.unpacking =
            packings.iter().any(|it| !it.is_plain()).then(|| (chain[0].path.clone(), restore));
        backup.with_wal_archive(Ok(wal))
    }
}
