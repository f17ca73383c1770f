//! Reads the folder that Barman or barman-cloud keeps for one server.
//!
//! | Method | `base/ID/` holds |
//! |---|---|
//! | rsync, postgres | the data directory in `data/`, and a folder for each tablespace |
//! | postgres with compression | the archives of `pg_basebackup` in `data/` |
//! | barman-cloud | `data.tar` and `OID.tar`, continued in `data_0001.tar` and so on |

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::{Oid, Problem, ProblemKind};

use super::tool::{BackupInfo, BackupKind, Repository, parse_time};
use crate::error::OpenCause;
use crate::options::OpenOptions;
use crate::source::backup::Backup;
use crate::source::manifest::ManifestState;
use crate::source::paths::{FolderListing, quote, resolved};
use crate::source::store::Store;
use crate::source::tablespaces::CopyLocation;
use crate::source::tar::{Parts, locate_archive};
use crate::source::wal::WalArchive;

/// A `backup.info` usually has 1 kB, but its list of included configuration files can be long.
const MAX_INFO_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Server {
    store: Store,
    path: PathBuf,
}

/// Returns whether this is the ID of a backup, such as `20261220T020001`.
fn is_id(name: &str) -> bool {
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    name.len() == 15
        && name.split_once('T').is_some_and(|(day, time)| is_number(day) && is_number(time))
}

impl Server {
    pub fn at(store: &Store, path: &Path, names: &FolderListing) -> Option<Self> {
        let has_backups =
            || store.list(&path.join("base")).is_ok_and(|it| it.folders.iter().any(|it| is_id(it)));
        let is_server = names.has_folder("base")
            && !names.has_folder("global")
            && (names.has_folder("wals") || has_backups());
        is_server.then(|| Self { store: store.clone(), path: path.to_owned() })
    }

    /// Interprets a path within a server's folder. Returns `Some(None)` if it means the server, and
    /// `Some(Some(label))` if it means one backup.
    pub fn label_in<'a>(names: &[&'a str]) -> Option<Option<&'a str>> {
        match names {
            ["base"] => Some(None),
            ["base", id] | ["base", id, "data"] if is_id(id) => Some(Some(id)),
            _ => None,
        }
    }

    /// Reads a backup's `backup.info`, which Barman 3.13.2 moved to `meta`. If there is none, the
    /// result is empty, and the backup counts as unfinished.
    fn info(&self, id: &str) -> Result<BarmanInfo, OpenCause> {
        for path in [format!("meta/{id}-backup.info"), format!("base/{id}/backup.info")] {
            let path = self.path.join(path);
            match self.store.find_at_most(&path, MAX_INFO_BYTES).and_then(|it| it.read(0..u64::MAX))
            {
                Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                    return Err(OpenCause::over_limit(&path, error));
                }
                Ok(bytes) => return Ok(BarmanInfo::parse(&String::from_utf8_lossy(&bytes))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(BarmanInfo::default())
    }

    fn describe(&self, id: &str) -> Result<BackupInfo, OpenCause> {
        let info = self.info(id)?;
        let parent = info.get("parent_backup_id").map(str::to_owned);
        let kind = if parent.is_some() { BackupKind::Incremental } else { BackupKind::Full };
        Ok(BackupInfo {
            start: info.get("begin_time").and_then(parse_time),
            end: info.get("end_time").and_then(parse_time),
            size: info.get("cluster_size").or(info.get("size")).and_then(|it| it.parse().ok()),
            stored_size: info.get("deduplicated_size").and_then(|it| it.parse().ok()),
            parent,
            // With `WAITING_FOR_WALS`, all files are there, and the WAL may have arrived since.
            is_finished: matches!(info.get("status"), Some("DONE" | "WAITING_FOR_WALS")),
            ..self.unfinished(id, kind, self.path.join("base").join(id))
        })
    }

    fn location(&self, backup: &BackupInfo, restore: &str) -> Result<CopyLocation, OpenCause> {
        let (info, root) = (self.info(&backup.label)?, backup.path.join("data"));
        if info.get("encryption").is_some() {
            return Err(self.unsupported("GnuPG encryption", restore));
        } else if info.get("mode") == Some("snapshot-concurrent")
            || info.get("snapshots_info").is_some()
        {
            return Err(self.unsupported("snapshots of cloud disks", restore));
        } else if !self.store.is_folder(&root) {
            return Err(OpenCause::DamagedRepository(format!("{} is missing", root.display())));
        }
        if let Some(archive) = locate_archive(&self.store, &root)? {
            return Ok(CopyLocation::Archive(archive));
        }
        let folder = |oid: Oid| (oid, backup.path.join(oid.to_string()));
        Ok(CopyLocation::WithTablespaces(
            root,
            info.tablespaces().into_iter().map(folder).collect(),
        ))
    }

    /// Opens a backup of barman-cloud. `names` are the files in its folder.
    fn open_cloud(
        &self,
        backup: &BackupInfo,
        names: &[String],
        restore: String,
        options: &OpenOptions,
    ) -> Result<Backup, OpenCause> {
        let (mut paths, mut stems, mut is_packed) = (Vec::new(), Vec::new(), false);
        for name in names {
            let Some((stem, extension)) = name.split_once(".tar") else { continue };
            let compression = self.compression(extension, &restore)?;
            is_packed |= compression.is_some();
            let within = match stem.split('_').next().unwrap_or(stem) {
                "data" => PathBuf::new(),
                oid => Path::new("pg_tblspc").join(oid),
            };
            paths.push((within, backup.path.join(name)));
            stems.push(stem.to_owned());
        }
        if options.random_access && is_packed {
            return Err(OpenCause::Compressed(restore));
        }
        let mut parts = Parts::open(backup.path.clone(), &paths, None, options)?;
        let firsts = self.info(&backup.label)?.tablespaces().into_iter().map(|oid| oid.to_string());
        let before = |stem: &String| {
            let (first, number) = stem.split_once('_')?;
            match number.parse::<u32>().ok()?.checked_sub(1)? {
                0 => Some(first.to_owned()),
                number => Some(format!("{first}_{number:04}")),
            }
        };
        for stem in firsts.chain(stems.iter().filter_map(before)).filter(|it| !stems.contains(it)) {
            let problem =
                Problem::of_file(&backup.path, format!("the archive {stem}.tar is missing"));
            parts.record_loss(problem.with_kind(ProblemKind::Missing));
        }
        let parts = Arc::new(parts);
        let mut opened = Backup::with_own_tablespaces(parts.clone(), ManifestState::None, options);
        opened.add_problems(&parts.problems);
        opened.unpacking = is_packed.then(|| (backup.path.clone(), restore));
        Ok(opened)
    }
}

impl Repository for Server {
    fn tool(&self) -> &'static str {
        "Barman"
    }

    fn backups(&self) -> Result<Vec<BackupInfo>, OpenCause> {
        let folders = self.store.list_or_empty(&self.path.join("base"))?.folders;
        let described = self.store.list_or_empty(&self.path.join("meta"))?.files;
        let ids = described.iter().filter_map(|name| name.strip_suffix("-backup.info"));
        let ids: BTreeSet<_> = ids.chain(folders.iter().map(String::as_str)).collect();
        ids.into_iter().filter(|id| is_id(id)).map(|id| self.describe(id)).collect()
    }

    fn open(&self, chain: &[&BackupInfo], options: &OpenOptions) -> Result<Backup, OpenCause> {
        let (path, BackupInfo { label, .. }) = (resolved(&self.path), chain[0]);
        let server = quote(Path::new(path.file_name().unwrap_or_default()));
        let names = self.store.list_or_empty(&chain[0].path)?.files;
        let is_cloud = names.iter().any(|name| name.starts_with("data") && name.contains(".tar"));
        let restore = match is_cloud {
            true => format!(
                "barman-cloud-restore {} {server} {label} pgdata",
                quote(path.parent().unwrap_or(&path))
            ),
            false => format!("barman restore {server} {label} \"$PWD/pgdata\""),
        };
        let info = self.info(label)?;
        let needed = ["begin_wal", "end_wal"].map(|key| info.get(key).map(str::to_owned));
        let mut wal = WalArchive::new(&self.store, self.path.join("wals"), needed, None);
        wal.restore = Some(restore.clone());
        let backup = if is_cloud {
            self.open_cloud(chain[0], &names, restore, options)?
        } else {
            let locations = chain.iter().map(|backup| self.location(backup, &restore));
            Backup::open(&locations.collect::<Result<Vec<_>, _>>()?, options)
                .map_err(OpenCause::in_chain)?
        };
        backup.require_label()?.with_wal_archive(Ok(wal))
    }
}

/// A `backup.info`, which has lines of `key=value` with Python literals as values.
#[derive(Debug, Default)]
pub(crate) struct BarmanInfo(HashMap<String, String>);

impl BarmanInfo {
    pub fn parse(text: &str) -> Self {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Self(pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !matches!(*value, "" | "None"))
    }

    /// Returns the OIDs of the tablespaces. In a value such as `[('fast', 16400, '/srv/fast')]`,
    /// they are the only numbers outside quotes.
    pub fn tablespaces(&self) -> Vec<Oid> {
        let mut characters = self.get("tablespaces").unwrap_or_default().chars();
        let (mut unquoted, mut quote) = (String::new(), None);
        while let Some(character) = characters.next() {
            match (quote, character) {
                (None, '\'' | '"') => quote = Some(character),
                (None, _) => unquoted.push(character),
                (Some(_), '\\') => drop(characters.next()),
                (Some(opening), _) if opening == character => quote = None,
                (Some(_), _) => {}
            }
        }
        unquoted.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_in_names_are_not_tablespaces() {
        let info = BarmanInfo::parse(
            r#"tablespaces=[('a, 1', 16400, "/it's/2"), ('b\', 3', 16401, '/c')]"#,
        );
        assert_eq!(info.tablespaces(), [16400, 16401]);
        assert!(BarmanInfo::parse("tablespaces=None").tablespaces().is_empty());
    }
}
