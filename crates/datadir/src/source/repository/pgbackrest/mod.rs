//! Reads a stanza of a pgBackRest repository in format 5.
//!
//! `backup/STANZA/backup.info` lists the finished backups. The manifest of each backup lists every
//! file of the cluster and the backup that holds it, so no chain has to be followed.

mod archive;
pub(crate) mod block_map;
mod files;
pub(crate) mod info;
pub(crate) mod manifest;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use pagefile::parallel::lock;
use pagefile::{Problem, ProblemKind, Warning, WarningKind};

pub(super) use self::archive::wal_archive_at;
use self::archive::{ARCHIVE_INFO, folder_of_cluster};
use self::files::{BackupFiles, BackupSet};
use self::info::{FinishedBackup, InfoReader};
use self::manifest::{Manifest, StoredAt, is_label};
use super::tool::{BackupInfo, BackupKind, Repository, from_unix_seconds};
use crate::error::OpenCause;
use crate::options::{OpenOptions, WalReplay};
use crate::source::backup::Backup;
use crate::source::manifest::{ManifestFiles, ManifestState};
use crate::source::paths::{FolderListing, first_files, quote, spellings};
use crate::source::store::{Address, Cloud, Store};
use crate::source::wal::WalArchive;

const INFO: &str = "backup.info";
/// This is enough for about twelve million files.
const MAX_MANIFEST_BYTES: u64 = 4 << 30;
/// The length of `20261220-020001F`. Every label ends with its own time and kind in this form.
const LABEL_TIME_LEN: usize = 16;

#[derive(Debug)]
pub(super) struct Stanza {
    store: Store,
    /// The folder `ROOT/backup/STANZA`.
    path: PathBuf,
    reader: InfoReader,
}

impl Stanza {
    pub fn at(store: &Store, path: &Path, names: &FolderListing) -> Option<Self> {
        let has_manifest = |label: &String| store.exists(&path.join(label).join("backup.manifest"));
        // A Barman backup has a `backup.info` too, but no `backup.info.copy`.
        let is_stanza = names.has_file("backup.info.copy")
            || (names.has_file(INFO) && path.parent().is_some_and(|it| it.ends_with("backup")))
            || names.has_folder("backup.history")
            || names.folders.iter().rfind(|it| is_label(it)).is_some_and(has_manifest);
        is_stanza.then(|| Self {
            store: store.clone(),
            path: path.to_owned(),
            reader: InfoReader::new(store),
        })
    }

    /// Returns the label if a path within a stanza means one backup.
    pub fn label_in<'a>(names: &[&'a str]) -> Option<Option<&'a str>> {
        match names {
            [label] | [label, "pg_data"] if is_label(label) => Some(Some(label)),
            _ => None,
        }
    }

    /// Returns the root of the repository and the name of the stanza, for each way to this folder.
    fn roots_and_names(&self) -> Vec<(PathBuf, PathBuf)> {
        let mut paths = spellings(&self.path);
        paths.sort_by_key(|path| !path.parent().is_some_and(|it| it.ends_with("backup")));
        let split = |path: &PathBuf| {
            let root = path.ancestors().nth(2).unwrap_or(path);
            (root.to_owned(), path.file_name().unwrap_or_default().into())
        };
        paths.iter().map(split).collect()
    }

    fn archive_folders(&self) -> Vec<PathBuf> {
        self.roots_and_names().iter().map(|(root, name)| root.join("archive").join(name)).collect()
    }

    fn wal_archive(&self, manifest: &Manifest) -> Result<WalArchive, OpenCause> {
        let archive =
            |folder, cipher| WalArchive::new(&self.store, folder, manifest.wal.clone(), cipher);
        let mut folders = self.archive_folders();
        let Some(stanza) = folders.iter().find(|&it| !archive(it.clone(), None).is_elsewhere())
        else {
            return Ok(archive(folders.remove(0), None));
        };
        match folder_of_cluster(&self.reader, stanza, |it| *it == manifest.cluster)? {
            Some((folder, cipher)) => {
                let mut archive = archive(folder, cipher);
                archive.is_known_to_be_here = true;
                archive.announce();
                Ok(archive)
            }
            None => {
                let why = format!("{} has no WAL of this cluster", stanza.display());
                Err(OpenCause::DamagedRepository(why))
            }
        }
    }

    fn restore_command(&self, label: &str) -> String {
        let (root, name) = self.roots_and_names().remove(0);
        let repository = match Address::of(&root) {
            None => format!("--repo1-path={}", quote(&root)),
            Some(Address { cloud, bucket, key, .. }) => {
                let (kind, option) = match cloud {
                    Cloud::S3 => ("s3", "bucket"),
                    Cloud::Azure => ("azure", "container"),
                    Cloud::Google => ("gcs", "bucket"),
                };
                let path = quote(&Path::new("/").join(key));
                format!("--repo1-type={kind} --repo1-{kind}-{option}={bucket} --repo1-path={path}")
            }
        };
        let name = quote(&name);
        format!(
            "pgbackrest {repository} --stanza={name} --set={label} --pg1-path=\"$PWD/pgdata\" restore"
        )
    }
}

impl Repository for Stanza {
    fn tool(&self) -> &'static str {
        "pgBackRest"
    }

    fn backups(&self) -> Result<Vec<BackupInfo>, OpenCause> {
        let mut info = self.reader.read_info(&self.path.join(INFO))?;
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
        self.store.announce_files(self.archive_folders().iter().map(|it| it.join(ARCHIVE_INFO)));
        let info = self.reader.read_info(&self.path.join(INFO))?;
        let (file, passphrase) = (path.join("backup.manifest"), info.passphrase.as_deref());
        let manifest = self.reader.read(&file, MAX_MANIFEST_BYTES, passphrase, Manifest::read)?;
        let restore = self.restore_command(label);
        if manifest.label != *label {
            let why = format!("{} has the manifest of another backup", path.display());
            return Err(OpenCause::DamagedRepository(why));
        } else if manifest.has_beta_maps {
            return Err(self.unsupported("the block incremental format of version 2.45", &restore));
        }
        let compression = self.compression(&manifest.compression, &restore)?;
        // The user may have no right to read the archive, and then needs none.
        let wal = match options.wal {
            WalReplay::Off => Ok(WalArchive::default()),
            _ => self.wal_archive(&manifest),
        };
        let is_in_blocks = manifest.places.iter().any(|place| place.blocks.is_some());
        let checks_itself = |it: &StoredAt| it.blocks.is_none() && it.stored_checksum.is_some();
        let mut checks_itself = Vec::from_iter(manifest.places.iter().map(checks_itself));
        let (files, store, stanza) =
            (Arc::clone(&manifest.files), self.store.clone(), self.path.clone());
        let set = BackupSet { store, stanza, manifest, compression, bundles: Mutex::default() };
        set.packing(false).check_feature()?;
        first_files().filter_map(|it| files.position(&it)).for_each(|file| set.announce(file));
        checks_itself.retain(|_| !set.packing(false).is_plain());
        let is_packed = (is_in_blocks || !set.packing(false).is_plain()) && !options.random_access;
        let stored = BackupFiles::new(set, options.random_access.then(|| options.scan.clone()));
        let listed =
            ManifestFiles::new(Arc::new(stored), files, checks_itself, |_| false, &options.scan);
        let listed = Arc::new(listed);
        let mut backup =
            Backup::with_own_tablespaces(listed.clone(), ManifestState::Usable(listed), options);
        backup.unpacking = is_packed.then(|| (path.clone(), restore));
        for (path, why) in lock(&self.reader.damaged_originals).iter() {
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
