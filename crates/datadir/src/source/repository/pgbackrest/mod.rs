//! Reads a stanza of a pgBackRest repository in format 5.
//!
//! `backup/STANZA/backup.info` lists the finished backups. The manifest of each backup lists every
//! file of the cluster and the backup that holds it, so no chain has to be followed.
//!
//! In an encrypted repository, the user's passphrase decrypts the info files. `backup.info` holds
//! the key of the manifests, each manifest holds the key of its files, and `archive.info` holds the
//! key of the WAL.

pub(crate) mod block_map;
mod files;
pub(crate) mod manifest;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use pagefile::parallel::lock;
use pagefile::{Problem, ProblemKind, ScanOptions, Warning, WarningKind};
use serde::Deserialize;

use self::files::{BackupFiles, BackupSet};
use self::manifest::{Manifest, StoredAt, is_label, read_ini};
use super::tool::{BackupInfo, BackupKind, Repository, from_unix_seconds};
use crate::error::{OpenCause, is_about_contents};
use crate::options::OpenOptions;
use crate::source::backup::Backup;
use crate::source::manifest::{ManifestFiles, ManifestState};
use crate::source::packing::{AES_MAGIC, ByteStream, Cipher};
use crate::source::paths::{FolderListing, quote, resolved};
use crate::source::store::Store;
use crate::source::wal::WalArchive;

const PASSPHRASE: &str = "PGBACKREST_REPO1_CIPHER_PASS";
const INFO: &str = "backup.info";
/// `backup.info` has about 1 kB for each backup.
const MAX_INFO_BYTES: u64 = 64 << 20;
/// This is enough for about twelve million files.
const MAX_MANIFEST_BYTES: u64 = 4 << 30;
/// The length of `20261220-020001F`. Every label ends with its own time and kind in this form.
const LABEL_TIME_LEN: usize = 16;

#[derive(Debug)]
pub(super) struct Stanza {
    store: Store,
    /// The folder `ROOT/backup/STANZA`.
    path: PathBuf,
    /// The files whose `.copy` had to be read, with what is wrong with each.
    damaged_originals: Mutex<BTreeMap<PathBuf, String>>,
}

#[derive(Deserialize)]
struct FinishedBackup {
    #[serde(rename = "backup-type")]
    kind: String,
    #[serde(rename = "backup-prior")]
    parent: Option<String>,
    #[serde(rename = "backup-timestamp-start")]
    start: u32,
    #[serde(rename = "backup-timestamp-stop")]
    end: u32,
    #[serde(rename = "backup-info-size")]
    size: Option<u64>,
    #[serde(rename = "backup-info-repo-size-delta")]
    stored_size: Option<u64>,
}

/// The contents of `backup.info` or `archive.info`.
#[derive(Default)]
pub(crate) struct StanzaInfo {
    backups: BTreeMap<String, FinishedBackup>,
    /// The version and the system identifier of each cluster that the stanza has had, by its ID.
    clusters: BTreeMap<u32, (String, u64)>,
    passphrase: Option<String>,
}

impl StanzaInfo {
    pub fn read(input: impl BufRead) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Cluster {
            #[serde(rename = "db-version")]
            version: String,
            #[serde(rename = "db-id", alias = "db-system-id")]
            system_identifier: u64,
        }
        let mut info = Self::default();
        read_ini(input, |entry| {
            match (entry.section, entry.key) {
                ("backup:current", label) if is_label(label) => {
                    info.backups.insert(label.to_owned(), entry.value()?);
                }
                ("cipher", "cipher-pass") => info.passphrase = Some(entry.value()?),
                ("db:history", number) => {
                    let Cluster { version, system_identifier } = entry.value()?;
                    let number = number.parse().map_err(io::Error::other)?;
                    info.clusters.insert(number, (version, system_identifier));
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(info)
    }
}

impl Stanza {
    pub fn at(store: &Store, path: &Path, names: &FolderListing) -> Option<Self> {
        // A Barman backup has a `backup.info` too, but no `backup.info.copy`.
        let is_stanza = names.has_file("backup.info.copy")
            || (names.has_file(INFO) && path.parent().is_some_and(|it| it.ends_with("backup")));
        let (store, path) = (store.clone(), path.to_owned());
        is_stanza.then(|| Self { store, path, damaged_originals: Mutex::default() })
    }

    /// Returns the label if a path within a stanza means one backup.
    pub fn label_in<'a>(names: &[&'a str]) -> Option<Option<&'a str>> {
        match names {
            [label] | [label, "pg_data"] if is_label(label) => Some(Some(label)),
            _ => None,
        }
    }

    /// Reads an info file or a manifest. If it cannot be used, this reads its `.copy`, as
    /// pgBackRest does. An encrypted file is decrypted with `passphrase` or, if that is `None`,
    /// with the passphrase from the environment.
    fn read<T>(
        &self,
        path: &Path,
        max_bytes: u64,
        passphrase: Option<&str>,
        parse: impl Fn(ByteStream) -> io::Result<T>,
    ) -> Result<T, OpenCause> {
        let read = |path: &Path| {
            let file = self.store.find_at_most(path, max_bytes)?;
            let input: ByteStream = Box::new(file.reader(&ScanOptions::new()));
            if file.read(0..AES_MAGIC.len() as u64)? != AES_MAGIC {
                return Ok(parse(input)?);
            }
            Cipher::check_feature()?;
            let key = passphrase.map_or_else(passphrase_from_environment, |it| Ok(it.into()))?;
            let cipher = Cipher::Aes { passphrase: key.into(), has_magic: true };
            cipher.decrypt(input).and_then(&parse).map_err(|error| match error.kind() {
                // These errors show that the file was decrypted correctly.
                io::ErrorKind::Unsupported | io::ErrorKind::FileTooLarge => error.into(),
                _ if passphrase.is_none() && is_about_contents(&error) => {
                    OpenCause::EncryptionKey(format!(
                        "{PASSPHRASE} does not decrypt {}: the passphrase is wrong, or the \
                     file is damaged",
                        path.display()
                    ))
                }
                _ => error.into(),
            })
        };
        let mut copy = path.as_os_str().to_owned();
        copy.push(".copy");
        let read_copy = |error: OpenCause| {
            let Ok(contents) = read(Path::new(&copy)) else { return Err(error) };
            lock(&self.damaged_originals).insert(path.to_owned(), error.to_string());
            Ok(contents)
        };
        read(path).or_else(read_copy).map_err(|error| {
            let OpenCause::Io(error) = error else { return error };
            let shown = path.display();
            match error.kind() {
                io::ErrorKind::FileTooLarge => OpenCause::over_limit(path, error),
                io::ErrorKind::NotFound => OpenCause::DamagedRepository(format!(
                    "{shown} is missing, and it has no usable copy"
                )),
                io::ErrorKind::Unsupported => OpenCause::Unsupported(format!(
                    "{shown} has pgBackRest's {error}, and only format 5 is supported"
                )),
                _ if is_about_contents(&error) => OpenCause::DamagedRepository(format!(
                    "{shown} is damaged, and it has no usable copy: {error}"
                )),
                kind => io::Error::new(kind, format!("{shown}: {error}")).into(),
            }
        })
    }

    fn read_info(&self, path: &Path) -> Result<StanzaInfo, OpenCause> {
        self.read(path, MAX_INFO_BYTES, None, StanzaInfo::read)
    }

    /// Returns the root of the repository and the name of the stanza.
    fn root_and_name(&self) -> (PathBuf, PathBuf) {
        let path = resolved(&self.path);
        let root = path.ancestors().nth(2).unwrap_or(&path);
        (root.to_owned(), path.file_name().unwrap_or_default().into())
    }

    /// Finds the WAL of the manifest's cluster, which is in a folder such as `archive/STANZA/18-1`.
    fn wal_archive(&self, manifest: &Manifest) -> Result<WalArchive, OpenCause> {
        let (root, name) = self.root_and_name();
        let archive = root.join("archive").join(name);
        let info = self.read_info(&archive.join("archive.info"))?;
        let is_plain = |version: &str| version.bytes().all(|it| it.is_ascii_digit() || it == b'.');
        let mut clusters = info.clusters.iter().filter(|(_, (version, _))| is_plain(version));
        let Some((number, (version, _))) = clusters.rfind(|(_, it)| **it == manifest.cluster)
        else {
            let why = format!("{} has no WAL of this cluster", archive.display());
            return Err(OpenCause::DamagedRepository(why));
        };
        let cipher = info
            .passphrase
            .map(|it| Cipher::Aes { passphrase: it.as_bytes().into(), has_magic: true });
        let folder = archive.join(format!("{version}-{number}"));
        Ok(WalArchive::new(&self.store, folder, manifest.wal.clone(), cipher))
    }
}

fn passphrase_from_environment() -> Result<Vec<u8>, OpenCause> {
    let passphrase = std::env::var_os(PASSPHRASE).filter(|it| !it.is_empty());
    let advice =
        || format!("this pgBackRest repository is encrypted; set {PASSPHRASE} to its passphrase");
    passphrase.map(OsStringExt::into_vec).ok_or_else(|| OpenCause::EncryptionKey(advice()))
}

impl Repository for Stanza {
    fn tool(&self) -> &'static str {
        "pgBackRest"
    }

    fn backups(&self) -> Result<Vec<BackupInfo>, OpenCause> {
        let mut info = self.read_info(&self.path.join(INFO))?;
        let folders = self.store.list(&self.path)?.folders.into_iter().filter(|it| is_label(it));
        let labels: BTreeSet<_> = folders.chain(info.backups.keys().cloned()).collect();
        let describe = |label: String| {
            let listed = info.backups.remove(&label);
            let kind = match listed.as_ref().map_or(&label[label.len() - 1..], |it| &it.kind) {
                "full" | "F" => BackupKind::Full,
                "diff" | "D" => BackupKind::Differential,
                _ => BackupKind::Incremental,
            };
            let mut backup = self.unfinished(&label, kind, self.path.join(&label));
            if let Some(FinishedBackup { parent, start, end, size, stored_size, .. }) = listed {
                backup.stored_size = stored_size;
                (backup.start, backup.end) =
                    (Some(from_unix_seconds(start)), Some(from_unix_seconds(end)));
                (backup.parent, backup.size, backup.is_finished) = (parent, size, true);
            }
            backup
        };
        let mut backups: Vec<_> = labels.into_iter().map(describe).collect();
        // For an unfinished backup, only the local time at the end of its label is known. The
        // recorded start is better where all backups have one, because it is in UTC.
        backups.sort_by_cached_key(|it| it.label[it.label.len() - LABEL_TIME_LEN..].to_owned());
        if backups.iter().all(|it| it.is_finished) {
            backups.sort_by_key(|it| it.start);
        }
        Ok(backups)
    }

    fn open(&self, chain: &[&BackupInfo], options: &OpenOptions) -> Result<Backup, OpenCause> {
        let BackupInfo { label, path, .. } = chain[0];
        let info = self.read_info(&self.path.join(INFO))?;
        let (file, passphrase) = (path.join("backup.manifest"), info.passphrase.as_deref());
        let manifest = self.read(&file, MAX_MANIFEST_BYTES, passphrase, Manifest::read)?;
        let (root, name) = self.root_and_name();
        let (root, name) = (quote(&root), quote(&name));
        let restore = format!(
            "pgbackrest --repo1-path={root} --stanza={name} --set={label} \
             --pg1-path=\"$PWD/pgdata\" restore"
        );
        if manifest.label != *label {
            let why = format!("{} has the manifest of another backup", path.display());
            return Err(OpenCause::DamagedRepository(why));
        } else if manifest.has_beta_maps {
            return Err(self.unsupported("the block incremental format of version 2.45", &restore));
        }
        let compression = self.compression(&manifest.compression, &restore)?;
        let wal = self.wal_archive(&manifest);
        let is_in_blocks = manifest.places.iter().any(|place| place.blocks.is_some());
        let checks_itself = |it: &StoredAt| it.blocks.is_none() && it.stored_checksum.is_some();
        let mut checks_itself = Vec::from_iter(manifest.places.iter().map(checks_itself));
        let (files, store, stanza) =
            (Arc::clone(&manifest.files), self.store.clone(), self.path.clone());
        let set = BackupSet { store, stanza, manifest, compression, bundles: Mutex::default() };
        set.packing(false).check_feature()?;
        checks_itself.retain(|_| !set.packing(false).is_plain());
        let is_packed = (is_in_blocks || !set.packing(false).is_plain()) && !options.random_access;
        let stored = BackupFiles::new(set, options.random_access.then(|| options.scan.clone()));
        let listed =
            ManifestFiles::new(Arc::new(stored), files, checks_itself, |_| false, &options.scan);
        let listed = Arc::new(listed);
        let mut backup =
            Backup::with_own_tablespaces(listed.clone(), ManifestState::Usable(listed), options);
        backup.unpacking = is_packed.then(|| (path.clone(), restore));
        for (path, why) in lock(&self.damaged_originals).iter() {
            let message = format!("the file cannot be used, and only its copy is left: {why}");
            let problem = Problem::of_file(path, message).with_kind(ProblemKind::Manifest);
            backup.warnings.push(Warning::new(WarningKind::DamagedManifest, &problem));
            backup.manifests.damaged_originals.push(problem);
        }
        backup.with_wal_archive(wal)
    }

    /// A manifest names the backups that it needs. If one is missing, the other files can still be
    /// read.
    fn needs_parents(&self) -> bool {
        false
    }
}
