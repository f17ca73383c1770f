//! Reads a WAL-G repository.
//!
//! Each backup is a folder in `basebackups_005`. Its files are in tar archives, called parts, in
//! the subfolder `tar_partitions`. WAL-G records neither the size nor the offset of a file, so
//! opening a backup takes one pass over all its parts and over those of its parents.

pub(crate) mod delta;

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::{FileSpan, Problem, ProblemKind, ScanOptions};
use serde::de::DeserializeOwned;

use self::delta::{
    DeltaBackup, Deltas, FileForm, FilesMetadata, MAX_JSON_BYTES, Sentinel, Times, read_json,
};
use super::tool::{BackupInfo, BackupKind, Repository, parse_time};
use crate::error::{OpenCause, is_about_contents};
use crate::options::OpenOptions;
use crate::source::backup::Backup;
use crate::source::manifest::ManifestState;
use crate::source::packing::{Cipher, Compression, Packing};
use crate::source::paths::{FolderListing, is_url, quote, resolved};
use crate::source::store::Store;
use crate::source::tar::{ArchiveHints, Parts, packing_of};
use crate::source::wal::WalArchive;

const BACKUPS: &str = "basebackups_005";
const WAL: &str = "wal_005";
const SENTINEL: &str = "_backup_stop_sentinel.json";
/// The number of parts that are tried before the key is reported as wrong.
const PARTS_TRIED: usize = 3;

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
            Err(error) => Err(error.into()),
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
        let tried = paths.iter().rev().take(PARTS_TRIED).map(|(_, path)| self.store.find(path));
        let cipher = cipher_of(&tried.collect::<io::Result<Vec<_>>>()?, restore)?;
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

impl Repository for Prefix {
    fn tool(&self) -> &'static str {
        "WAL-G"
    }

    fn backups(&self) -> Result<Vec<BackupInfo>, OpenCause> {
        let FolderListing { files, folders } =
            self.store.list_or_empty(&self.path.join(BACKUPS))?;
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

    fn open(&self, chain: &[&BackupInfo], options: &OpenOptions) -> Result<Backup, OpenCause> {
        let variable = if is_url(&self.path) { "WALG_S3_PREFIX" } else { "WALG_FILE_PREFIX" };
        let (prefix, label) = (quote(&resolved(&self.path)), quote(Path::new(&chain[0].label)));
        let restore = format!("{variable}={prefix} wal-g backup-fetch pgdata {label}");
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
        wal.expected_extension = Some(packings[0].compression.map_or("", Compression::extension));
        wal.restore = Some(restore.clone());
        backup.unpacking =
            packings.iter().any(|it| !it.is_plain()).then(|| (chain[0].path.clone(), restore));
        backup.with_wal_archive(Ok(wal))
    }
}

const KEY: &str = "WALG_LIBSODIUM_KEY";
const TRANSFORM: &str = "WALG_LIBSODIUM_KEY_TRANSFORM";
/// This much of a part holds its header and its first encrypted chunk.
const PROBE_BYTES: u64 = 64 << 10;

/// Returns the cipher of these parts, or `None` if they are not encrypted. Neither their names nor
/// the metadata show that. One readable part is enough to decide, because the others may be
/// damaged.
fn cipher_of(parts: &[FileSpan], restore: &str) -> Result<Option<Cipher>, OpenCause> {
    for part in parts {
        if packing_of(part)?.is_some() {
            return Ok(None);
        }
    }
    let others = format!(
        "pgscan does not read WAL-G's other ciphers (GnuPG and cloud KMS); restore such a \
         backup with: {restore}"
    );
    Cipher::check_feature()?;
    let Some(key) = key_from_environment()? else {
        return Err(OpenCause::EncryptionKey(format!(
            "this WAL-G backup is encrypted; if it uses libsodium, set {KEY}. {others}"
        )));
    };
    let packing = Packing { compression: None, cipher: Some(Cipher::Sodium(key)) };
    for part in parts {
        let input = Box::new(part.slice(0..PROBE_BYTES).reader(&ScanOptions::new()));
        match packing.unpack(input).and_then(|mut plain| plain.read_exact(&mut [0])) {
            Ok(()) => return Ok(packing.cipher),
            Err(error) if is_about_contents(&error) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Err(OpenCause::EncryptionKey(format!(
        "{KEY} does not decrypt this WAL-G backup: the key is wrong, or the backup uses \
         another cipher. {others}"
    )))
}

/// Reads the key from the environment. Without a transform, WAL-G truncates the text to 32 bytes or
/// pads it with zeros.
fn key_from_environment() -> Result<Option<[u8; 32]>, OpenCause> {
    let Some(text) = env::var_os(KEY).filter(|it| !it.is_empty()) else { return Ok(None) };
    let mut text = text.into_vec().trim_ascii().to_vec();
    let invalid = OpenCause::EncryptionKey;
    let bytes = match env::var(TRANSFORM).unwrap_or_default().as_str() {
        "" | "none" => {
            text.resize(32, 0);
            Some(text)
        }
        "hex" => hex::decode(text).ok(),
        #[cfg(feature = "encryption")]
        "base64" => base64::Engine::decode(&base64::prelude::BASE64_STANDARD, text).ok(),
        _ => return Err(invalid(format!("{TRANSFORM} must be none, hex or base64"))),
    };
    let why = || format!("{KEY} is not 32 bytes in the encoding that {TRANSFORM} names");
    bytes.and_then(|it| it.try_into().ok()).map(Some).ok_or_else(|| invalid(why()))
}
