//! Reads a WAL-G repository.
//!
//! Each backup is a folder in `basebackups_005`. Its files are in tar archives, called parts, in
//! the subfolder `tar_partitions`. WAL-G records neither the size nor the offset of a file, so
//! opening a backup takes one pass over all its parts and over those of its parents.

mod cipher;
pub(crate) mod delta;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::{Lsn, Problem, ProblemKind, ScanOptions};
use serde::de::DeserializeOwned;

use self::cipher::{FILES_TRIED, cipher_of};
use self::delta::{
    DeltaBackup, Deltas, FileForm, FilesMetadata, MAX_JSON_BYTES, Sentinel, Times, read_json,
};
use super::tool::{BackupInfo, BackupKind, Repository, parse_time};
use crate::error::{OpenCause, at_path, is_about_contents};
use crate::options::OpenOptions;
use crate::source::backup::Backup;
use crate::source::codec::Codec;
use crate::source::manifest::ManifestState;
use crate::source::packing::Packing;
use crate::source::paths::{FolderListing, is_wal, quote, spellings};
use crate::source::store::{Address, Cloud, Store};
use crate::source::tar::{ArchiveHints, BLOCK, Parts, is_tar};
use crate::source::wal::WalArchive;

const BACKUPS: &str = "basebackups_005";
const WAL: &str = "wal_005";
const SENTINEL: &str = "_backup_stop_sentinel.json";

/// A repository, which is the folder that `WALG_FILE_PREFIX` or `WALG_S3_PREFIX` names.
#[derive(Debug)]
pub(super) struct Prefix {
    store: Store,
    path: PathBuf,
}

impl Prefix {
    pub fn at(store: &Store, path: &Path, names: &FolderListing) -> Option<Self> {
        let is_prefix = names.has_folder(BACKUPS) || names.has_folder(WAL);
        is_prefix.then(|| Self { store: store.clone(), path: path.to_owned() })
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
    fn read<T: DeserializeOwned>(&self, path: &Path) -> Result<Option<T>, OpenCause> {
        let file = self.store.find_at_most(path, MAX_JSON_BYTES);
        match file.and_then(|file| read_json(file.reader(&ScanOptions::new()))) {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                Err(OpenCause::over_limit(path, error))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) if is_about_contents(&error) => {
                Err(OpenCause::DamagedRepository(format!("{} is damaged: {error}", path.display())))
            }
            Err(error) => Err(at_path(path, error).into()),
        }
    }

    fn describe(&self, label: &str) -> Result<BackupInfo, OpenCause> {
        let kind = if label.contains("_D_") { BackupKind::Incremental } else { BackupKind::Full };
        let mut backup = self.unfinished(label, kind, self.path.join(BACKUPS).join(label));
        let sentinel: Sentinel = match self.read(&self.sentinel_path(label)) {
            Ok(Some(sentinel)) => sentinel,
            Ok(None) => return Ok(backup),
            // An unusable sentinel must not hide the other backups. It is reported if this backup
            // is opened.
            Err(OpenCause::DamagedRepository(_) | OpenCause::Unsupported(_)) => {
                return Ok(BackupInfo { is_finished: true, ..backup });
            }
            Err(error) => return Err(error),
        };
        let times = match (sentinel.start_time, sentinel.finish_time) {
            (None, _) => self.read(&backup.path.join("metadata.json")).ok().flatten(),
            (start_time, finish_time) => Some(Times { start_time, finish_time }),
        };
        if let Some(Times { start_time, finish_time }) = times {
            [backup.start, backup.end] = [start_time, finish_time].map(|it| parse_time(&it?));
        }
        backup.stored_size = sentinel.compressed_size.filter(|&it| it > 0);
        backup.size =
            sentinel.data_catalog_size.filter(|&it| it > 0).or(sentinel.uncompressed_size);
        Ok(BackupInfo { parent: sentinel.delta_from, is_finished: true, ..backup })
    }

    fn files_metadata(&self, backup: &BackupInfo) -> Result<FilesMetadata, OpenCause> {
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
        options: &OpenOptions,
    ) -> Result<Arc<DeltaBackup>, OpenCause> {
        if let Some(opened) = self.store.shared(&backup.path) {
            return Ok(opened);
        }
        let (listed, expected_parts) = self.files_metadata(backup)?.into_lists();
        let (folder, shown) = (backup.path.join("tar_partitions"), backup.path.display());
        let mut names = self.store.list_or_empty(&folder)?.files;
        names.retain(|name| name.contains(".tar") && !name.contains(".tmp"));
        // A remote push has `pg_control` both in a numbered part and in its own. The latter must
        // come last, so that it replaces the former.
        names.sort_by_key(|name| !name.starts_with("part_"));
        let Some((_, extension)) = names.last().and_then(|name| name.split_once(".tar")) else {
            return Err(OpenCause::DamagedRepository(format!("the parts of {shown} are missing")));
        };
        if backup.kind != BackupKind::Full && listed.is_empty() {
            return Err(OpenCause::DamagedRepository(format!(
                "{shown} is a delta, and its files_metadata.json is missing"
            )));
        }
        let compression = self.compression(extension, restore)?;
        let paths: Vec<_> = names.iter().map(|name| (PathBuf::new(), folder.join(name))).collect();
        let tried = Vec::from_iter(paths.iter().rev().take(FILES_TRIED).map(|it| it.1.clone()));
        let cipher = cipher_of(&self.store, &tried, compression, is_tar, Some(restore))?;
        let packing = Packing { compression, cipher };
        if options.random_access && !packing.is_plain() {
            return Err(OpenCause::Compressed(restore.to_owned()));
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
        Ok(self.store.share(&backup.path, DeltaBackup { parts, packing, listed }))
    }
}

/// Returns the WAL archive if `path` is a repository, its `wal_005`, or a copy of that which only
/// WAL-G's key can open.
pub(super) fn wal_archive_at(
    store: &Store,
    path: &Path,
    names: &FolderListing,
    start: Lsn,
) -> Result<Option<WalArchive>, OpenCause> {
    let folder = if names.has_folder(WAL) { path.join(WAL) } else { path.to_owned() };
    let is_named = folder.ends_with(WAL);
    let stem = |name: &String| name.split_once('.').map_or(name.len(), |it| it.0.len());
    let is_segment = |name: &String| is_wal(&name[..stem(name)]) && name.matches('.').count() <= 1;
    let segments = store.list(&folder)?.files.into_iter().filter(is_segment);
    let tried = Vec::from_iter(segments.rev().take(FILES_TRIED).map(|name| folder.join(name)));
    let compression = tried.first().and_then(|it| Codec::of_extension(it.extension()?.to_str()?));
    // In any other folder, a file that cannot be read may just be empty, zeroed or overwritten.
    // Encryption adds a random header to every file, and so changes the size of a segment.
    let may_be_encrypted = |path: &PathBuf| {
        let is_random = |head: Vec<u8>| head.iter().any(|it| *it != head[0]);
        let file = store.find(path).ok().filter(|it| !it.size().is_power_of_two());
        file.is_some_and(|it| it.read(0..24).is_ok_and(is_random))
    };
    let cipher = match cipher_of(store, &tried, compression, is_segment_start, None) {
        Err(error @ OpenCause::EncryptionKey(_)) if tried.iter().all(may_be_encrypted) => {
            return Err(error);
        }
        Ok(None) | Err(_) if !is_named => return Ok(None),
        cipher => cipher?,
    };
    Ok(Some(WalArchive::from_lsn(store, folder, start, cipher)))
}

/// Recognizes an `XLogLongPageHeaderData` by the high byte of its magic number, which is the same in
/// every supported version, and by its sizes of a segment and a page.
fn is_segment_start(head: &[u8; BLOCK]) -> bool {
    let mut sizes = head[32..40].as_chunks().0.iter().map(|it| u32::from_le_bytes(*it));
    head[1] == 0xD1 && sizes.all(u32::is_power_of_two)
}

impl Repository for Prefix {
    fn tool(&self) -> &'static str {
        "WAL-G"
    }

    fn backups(&self) -> Result<Vec<BackupInfo>, OpenCause> {
        let FolderListing { files, folders } =
            self.store.list_or_empty(&self.path.join(BACKUPS))?;
        let labels = files.iter().filter_map(|name| name.strip_suffix(SENTINEL));
        let labels: BTreeSet<_> = labels.chain(folders.iter().map(String::as_str)).collect();
        let labels = labels.iter().filter(|label| label.starts_with("base_"));
        self.store.announce_files(labels.clone().map(|label| self.sentinel_path(label)));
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

    fn open(&self, chain: &[&BackupInfo], options: &OpenOptions) -> Result<Backup, OpenCause> {
        let prefix = match Address::of(&self.path) {
            None => format!("WALG_FILE_PREFIX={}", quote(&spellings(&self.path)[0])),
            Some(Address { cloud, bucket, key, .. }) => {
                let (name, scheme) = match cloud {
                    Cloud::S3 => ("S3", "s3"),
                    Cloud::Azure => ("AZ", "azure"),
                    Cloud::Google => ("GS", "gs"),
                };
                format!(
                    "WALG_{name}_PREFIX={}",
                    quote(format!("{scheme}://{bucket}/{key}").as_ref())
                )
            }
        };
        let restore =
            format!("{prefix} wal-g backup-fetch pgdata {}", quote(chain[0].label.as_ref()));
        self.store.announce_files(chain.iter().map(|it| it.path.join("files_metadata.json")));
        self.store.announce_folders(chain.iter().map(|it| it.path.join("tar_partitions")));
        let layers = chain.iter().map(|backup| self.layer(backup, &restore, options));
        let deltas = Arc::new(Deltas(layers.collect::<Result<_, _>>()?));
        let packings = Vec::from_iter(deltas.0.iter().map(|layer| &layer.packing));
        let checked = if deltas.0[0].listed.is_empty() {
            "this WAL-G backup has no list of files, so missing files may go unnoticed"
        } else {
            "WAL-G records no checksums, so only the presence of the files was checked"
        };
        let manifest = ManifestState::NoChecksums(checked);
        let mut backup =
            Backup::with_own_tablespaces(deltas.clone(), manifest, options).require_label()?;
        deltas.0.iter().for_each(|layer| backup.add_problems(&layer.parts.problems));
        backup.add_problems(&deltas.missing_files());
        // A label is `base_` and the first segment, which a delta follows with `_D_` and more.
        let first_segment = chain[0].label.split('_').nth(1).map(str::to_owned);
        let (folder, cipher) = (self.path.join(WAL), packings[0].cipher.clone());
        let mut wal = WalArchive::new(&self.store, folder, [first_segment, None], cipher);
        wal.expected_extension = Some(packings[0].compression.map_or("", |it| it.extensions[0]));
        wal.restore = Some(restore.clone());
        backup.unpacking =
            packings.iter().any(|it| !it.is_plain()).then(|| (chain[0].path.clone(), restore));
        backup.may_wait_for_wal = backup.is_of_standby();
        backup.with_wal_archive(Ok(wal))
    }
}
