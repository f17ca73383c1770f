//! Reads the folder that Barman or barman-cloud keeps for one server.
//!
//! | Method | `base/ID/` holds |
//! |---|---|
//! | rsync, postgres | the data directory in `data/`, and a folder for each tablespace |
//! | postgres with compression | the archives of `pg_basebackup` in `data/` |
//! | any, in the cloud | `data.tar` and `OID.tar` |
//!
//! Barman's settings can put `base` and `wals` anywhere, and nothing in the server's folder says
//! where. The descriptions of the backups stay in its `meta`.

pub(crate) mod info;
mod parts;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use pagefile::{Lsn, Oid};

use self::info::BarmanInfo;
use self::parts::{has_parts, open_parts};
use super::plain::BackupFolder;
use super::tool::{BackupInfo, BackupKind, Repository, parse_time};
use crate::error::{OpenCause, at_path};
use crate::options::OpenOptions;
use crate::source::backup::Backup;
use crate::source::paths::{FolderListing, is_wal, quote, spellings};
use crate::source::store::{Address, Cloud, Store, is_url};
use crate::source::tablespaces::CopyLocation;
use crate::source::tar::locate_archive;
use crate::source::wal::WalArchive;

/// A `backup.info` usually has 1 kB, but its list of included configuration files can be long.
const MAX_INFO_BYTES: u64 = 1 << 20;
/// The folders in which WAL waits to be archived, in the order in which `barman get-wal` looks.
const WAITING: [&str; 2] = ["incoming", "streaming"];
/// Barman writes this into the server's folder with the first backup, and no setting moves it.
const IDENTITY: &str = "identity.json";

#[derive(Clone, Debug)]
pub(super) struct Server {
    store: Store,
    /// The server's folder. If only the folder of the backups is known, it is that one.
    path: PathBuf,
    /// The folder that has a subfolder for each backup.
    base: PathBuf,
}

/// Returns whether this is the ID of a backup, such as `20261220T020001`.
fn is_id(name: &str) -> bool {
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    name.len() == 15
        && name.split_once('T').is_some_and(|(day, time)| is_number(day) && is_number(time))
}

fn has_folder_for_wal(names: &FolderListing) -> bool {
    names.has_folder("wals") || WAITING.iter().any(|it| names.has_folder(it))
}

/// Returns the WAL archive if `path` is a server's folder, or has subfolders like its `wals`.
pub(super) fn wal_archive_at(
    store: &Store,
    path: &Path,
    names: &FolderListing,
    start: Lsn,
) -> Option<WalArchive> {
    let has_own_wal = names.files.iter().any(|it| it.split('.').next().is_some_and(is_wal));
    let (folder, server) = if WalArchive::has_layout(names) {
        (path.to_owned(), path.parent().filter(|_| path.ends_with("wals") && !is_url(path)))
    } else if has_own_wal {
        return None;
    } else if has_folder_for_wal(names) {
        (path.join("wals"), Some(path))
    } else if is_url(path) {
        // In the cloud, Barman adds the server's name and `wals` to its setting.
        let folders = names.folders.iter().map(|name| path.join(name).join("wals"));
        let [folder] = Vec::from_iter(folders.filter(|it| store.is_folder(it))).try_into().ok()?;
        (folder, None)
    } else {
        return None;
    };
    let mut archive = WalArchive::from_lsn(store, folder, start, None);
    archive.waiting.extend(server.into_iter().flat_map(|server| WAITING.map(|it| server.join(it))));
    Some(archive)
}

impl Server {
    /// Recognizes a server's folder, or the folder of its backups.
    pub fn at(store: &Store, path: &Path, names: &FolderListing) -> Option<Self> {
        let list = |folder: &str| store.list(&path.join(folder)).unwrap_or_default();
        let ids = || names.folders.iter().filter(|it| is_id(it));
        let has_data = |id: &String| {
            let files = list(&format!("{id}/data")).files;
            files.iter().any(|it| it == "backup_label" || it.starts_with("base.tar"))
        };
        let is_server = !names.has_folder("global")
            && (names.has_folder("base")
                && (names.has_folder("wals") || list("base").folders.iter().any(|it| is_id(it)))
                || names.has_file(IDENTITY) && has_folder_for_wal(names)
                || names.has_folder("meta")
                    && list("meta").files.iter().any(|it| it.ends_with("-backup.info")));
        let store = store.clone();
        if is_server {
            return Some(Self { store, path: path.to_owned(), base: path.join("base") });
        }
        ids().next()?;
        let server = spellings(path).into_iter().find(|it| it.ends_with("base"));
        let server = server.and_then(|it| Some(it.parent()?.to_owned()));
        let server = server.or_else(|| ids().rev().any(has_data).then(|| path.to_owned()))?;
        Some(Self { store, path: server, base: path.to_owned() })
    }

    /// Returns the label if a path within the folder of the backups means one backup.
    pub fn label_in<'a>(names: &[&'a str]) -> Option<Option<&'a str>> {
        match names {
            [id] | [id, "data"] if is_id(id) => Some(Some(id)),
            _ => None,
        }
    }

    /// Barman 3.13.2 moved a backup's `backup.info` to `meta`.
    fn info_paths(&self, id: &str) -> [PathBuf; 2] {
        [self.path.join(format!("meta/{id}-backup.info")), self.base.join(id).join("backup.info")]
    }

    /// Reads a backup's `backup.info`. If there is none, the result is empty.
    fn info(&self, id: &str) -> Result<BarmanInfo, OpenCause> {
        for path in self.info_paths(id) {
            match self.store.find_at_most(&path, MAX_INFO_BYTES).and_then(|it| it.read(0..u64::MAX))
            {
                Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                    return Err(OpenCause::over_limit(&path, error));
                }
                Ok(bytes) => return Ok(BarmanInfo::parse(&String::from_utf8_lossy(&bytes))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(at_path(&path, error).into()),
            }
        }
        Ok(BarmanInfo::default())
    }

    fn describe(&self, id: &str, info: &BarmanInfo) -> BackupInfo {
        let parent = info.get("parent_backup_id").map(str::to_owned);
        let kind = if parent.is_some() { BackupKind::Incremental } else { BackupKind::Full };
        // The method `postgres` uploads this file after the last archive, but before it sets the status.
        let is_uploaded = info.get("status") == Some("STARTED")
            && info.get("mode") == Some("postgres")
            && info.get("backup_label").is_some()
            && !self.store.exists(&self.info_paths(id)[0])
            && self.store.list_or_empty(&self.base.join(id)).is_ok_and(|it| has_parts(&it.files));
        BackupInfo {
            start: info.get("begin_time").and_then(parse_time),
            end: info.get("end_time").and_then(parse_time),
            size: info.get("cluster_size").or(info.get("size")).and_then(|it| it.parse().ok()),
            stored_size: info.get("deduplicated_size").and_then(|it| it.parse().ok()),
            parent,
            is_finished: info.is_finished() || is_uploaded,
            ..self.unfinished(id, kind, self.base.join(id))
        }
    }

    fn name(&self) -> PathBuf {
        spellings(&self.path)[0].file_name().unwrap_or_default().into()
    }

    fn restore_command(&self, label: &str, is_barman_cloud: bool) -> String {
        let (server, path) = (quote(&self.name()), spellings(&self.path).remove(0));
        if !is_barman_cloud {
            return format!("barman restore {server} {label} \"$PWD/pgdata\"");
        }
        let parent = path.parent().unwrap_or(&path);
        let place = match Address::of(parent) {
            Some(Address { cloud: Cloud::Azure, bucket, key, .. }) => format!(
                "--cloud-provider azure-blob-storage \
                 \"https://$AZURE_STORAGE_ACCOUNT.blob.core.windows.net/\"{}",
                quote(&Path::new(bucket).join(key))
            ),
            Some(Address { cloud: Cloud::Google, .. }) => {
                format!("--cloud-provider google-cloud-storage {}", quote(parent))
            }
            _ => quote(parent),
        };
        format!("barman-cloud-restore {place} {server} {label} pgdata")
    }

    /// Finds the backup `id`. If its files are in compressed parts, this also returns true.
    fn location(
        &self,
        id: &str,
        restore: &str,
        options: &OpenOptions,
    ) -> Result<(CopyLocation, bool), OpenCause> {
        let (info, folder) = (self.info(id)?, self.base.join(id));
        let (names, root) = (self.store.list_or_empty(&folder)?, folder.join("data"));
        if info.get("encryption").is_some() {
            return Err(self.unsupported("GnuPG encryption", restore));
        } else if info.get("mode") == Some("snapshot-concurrent")
            || info.get("snapshots_info").is_some()
        {
            return Err(self.unsupported("snapshots of cloud disks", restore));
        } else if has_parts(&names.files) {
            let mut is_packed = false;
            for (_, extension) in names.files.iter().filter_map(|it| it.split_once(".tar")) {
                is_packed |= self.compression(extension, restore)?.is_some();
            }
            if options.random_access && is_packed {
                return Err(OpenCause::Compressed(restore.to_owned()));
            }
            let parts = open_parts(&folder, &names.files, &info.tablespaces(), options)?;
            return Ok((CopyLocation::Parts(folder, parts), is_packed));
        } else if !names.has_folder("data") {
            return Err(OpenCause::DamagedRepository(format!("{} is missing", root.display())));
        } else if let Some(archive) = locate_archive(&self.store, &root)? {
            return Ok((CopyLocation::Archive(archive), false));
        }
        let beside = names.folders.iter().filter_map(|it| it.parse::<Oid>().ok());
        let tablespaces = info.tablespaces().into_iter().chain(beside);
        let folders = tablespaces.map(|oid| (oid, folder.join(oid.to_string()))).collect();
        Ok((CopyLocation::WithTablespaces(root, folders), false))
    }
}

impl Repository for Server {
    fn tool(&self) -> &'static str {
        "Barman"
    }

    fn backups(&self) -> Result<Vec<BackupInfo>, OpenCause> {
        let folders = self.store.list_or_empty(&self.base)?.folders;
        let meta = self.store.list_or_empty(&self.path.join("meta"))?.files;
        let ids = meta.iter().filter_map(|name| name.strip_suffix("-backup.info"));
        let ids = ids.chain(folders.iter().map(String::as_str)).filter(|id| is_id(id));
        let ids = BTreeSet::from_iter(ids);
        let info_path = |id: &&str| self.info_paths(id)[usize::from(meta.is_empty())].clone();
        self.store.announce_files(ids.iter().map(info_path));
        let (mut backups, mut undescribed) = (Vec::new(), Vec::new());
        for id in ids {
            let info = self.info(id)?;
            undescribed.extend((info.is_empty() && meta.is_empty()).then_some(id));
            backups.push(self.describe(id, &info));
        }
        // Away from the server's folder, only the backups themselves can tell what they are. Within
        // it, Barman would refuse to restore a backup that has no description.
        undescribed.retain(|_| !self.store.exists(&self.path.join(IDENTITY)));
        for found in BackupFolder::of_barman(&self.store, &self.base, &undescribed)?.backups()? {
            if let Some(backup) = backups.iter_mut().find(|it| it.label == found.label) {
                *backup = BackupInfo { tool: self.tool(), ..found };
            }
        }
        Ok(backups)
    }

    fn with_base_dir(&self, given: Option<&Path>) -> Result<Option<Rc<dyn Repository>>, OpenCause> {
        let given = given.unwrap_or(&self.base);
        if let Some(address) = Address::of(given) {
            address.check_feature()?;
        }
        // In the cloud, Barman adds the server's name and `base` to its setting.
        for base in [given.to_owned(), given.join(self.name()).join("base")] {
            if self.store.list_or_empty(&base)?.folders.iter().any(|it| is_id(it)) {
                return Ok(Some(Rc::new(Self { base, ..self.clone() })));
            }
        }
        let is_new = !self.store.exists(&self.path.join(IDENTITY)) && self.backups()?.is_empty();
        if is_new { Ok(None) } else { Err(OpenCause::BackupsElsewhere(given.to_owned())) }
    }

    fn open(&self, chain: &[&BackupInfo], options: &OpenOptions) -> Result<Backup, OpenCause> {
        let label = &chain[0].label;
        let (info, folder) = (self.info(label)?, self.base.join(label));
        // barman-cloud keeps no `meta`, and does not look whether a backup's WAL has arrived.
        let is_barman_cloud = has_parts(&self.store.list_or_empty(&folder)?.files)
            && !self.store.exists(&self.info_paths(label)[0]);
        let restore = self.restore_command(label, is_barman_cloud && info.is_finished());
        let needed = ["begin_wal", "end_wal"].map(|key| info.get(key).map(str::to_owned));
        let mut wal = WalArchive::new(&self.store, self.path.join("wals"), needed, None);
        wal.waiting.extend(WAITING.map(|it| self.path.join(it)));
        wal.restore = Some(restore.clone());

        let locations = chain.iter().map(|it| self.location(&it.label, &restore, options));
        let (locations, are_packed): (Vec<_>, Vec<_>) = locations.collect::<Result<_, _>>()?;
        let mut backup =
            Backup::open(&locations, options).map_err(OpenCause::in_chain)?.require_label()?;
        if are_packed.contains(&true) {
            backup.unpacking = Some((folder, restore));
        }
        backup.may_wait_for_wal = match info.get("status") {
            Some(status) => is_barman_cloud || status == "WAITING_FOR_WALS",
            None => backup.is_of_standby(),
        };
        // Nothing shows that Barman made such a backup, so no WAL archive is expected.
        if info.is_empty() && wal.is_elsewhere() {
            return Ok(backup);
        }
        backup.with_wal_archive(Ok(wal))
    }
}
