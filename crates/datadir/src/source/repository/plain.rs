//! Reads a folder of backups that `pg_basebackup` has made of one cluster. Each backup is a
//! subfolder, in plain or tar format.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use pagefile::{BackupLabel, ControlFile, FileSpan, Lsn, WalRange, Warning, WarningKind};

use super::tool::{BackupInfo, BackupKind, Repository, parse_time};
use super::{chain, is_denied};
use crate::error::OpenCause;
use crate::options::OpenOptions;
use crate::source::backup::Backup;
use crate::source::paths::{FolderListing, is_same_place};
use crate::source::store::Store;
use crate::source::tablespaces::CopyLocation;
use crate::source::tar::{label_in, locate_archive};

/// Every subfolder has to be opened to find the newest backup, so their number is limited.
const MAX_FOLDERS: usize = 2000;
/// This much of a manifest holds its first two lines.
const MANIFEST_HEAD_BYTES: u64 = 256;

#[derive(Clone, Debug)]
pub(super) struct BackupFolder {
    store: Store,
    path: PathBuf,
    /// The backups, oldest first.
    members: Vec<PlainBackup>,
    /// A warning for each subfolder that may not be listed.
    unreadable: Vec<Warning>,
}

#[derive(Clone, Debug)]
struct PlainBackup {
    name: String,
    location: CopyLocation,
    /// This is `None` if the label cannot be read.
    label: Option<BackupLabel>,
    system_identifier: Option<u64>,
    has_manifest: bool,
    /// The WAL that the manifest names, if there is no label to say where the backup starts.
    range: Option<WalRange>,
    /// Whether the folder has neither a control file nor a base archive with any content.
    is_fragment: bool,
}

impl BackupFolder {
    /// Returns the folder if it holds backups.
    ///
    /// Unless `is_expected` is set, three cases also give `None` and are left to the caller: one of
    /// the data directories is not a backup, the backups are of different clusters, or the only
    /// backup is a plain data directory.
    pub fn at(
        store: &Store,
        path: &Path,
        names: &FolderListing,
        is_expected: bool,
    ) -> Result<Option<Self>, OpenCause> {
        let (mut members, mut unreadable) = (Vec::new(), Vec::new());
        store.announce_folders(names.folders.iter().take(MAX_FOLDERS).map(|it| path.join(it)));
        for name in names.folders.iter().take(MAX_FOLDERS) {
            let folder = path.join(name);
            // Skip a link such as `latest` that leads to another of the subfolders.
            let is_duplicate = |other: &String| {
                !path.join(other).is_symlink() && is_same_place(&folder, &path.join(other))
            };
            let inner = match store.list(&folder) {
                Ok(inner) => inner,
                Err(error) if is_denied(&folder, &error) => {
                    let message =
                        format!("a folder that may hold a newer backup cannot be read: {error}");
                    unreadable.push(Warning::new(WarningKind::UnfinishedBackup, message));
                    continue;
                }
                Err(_) => continue,
            };
            if (folder.is_symlink() && names.folders.iter().any(is_duplicate))
                || !(inner.is_copy() || has_part_of_backup(&inner))
            {
                continue;
            }
            match PlainBackup::read(store, name, folder, &inner)? {
                Some(member) => members.push(member),
                None if is_expected => {}
                None => return Ok(None),
            }
        }
        let mut identifiers = members.iter().filter_map(|it| it.system_identifier);
        let is_one_cluster = identifiers.clone().min() == identifiers.by_ref().max();
        let is_one_directory = unreadable.is_empty()
            && matches!(&members[..], [PlainBackup { location: CopyLocation::Directory(_), .. }]);
        let has_no_backup = members.iter().all(|it| it.is_fragment && !it.has_manifest);
        if (members.is_empty() || !is_expected)
            && (has_no_backup || is_one_directory || !is_one_cluster)
        {
            return Ok(None);
        } else if names.folders.len() > MAX_FOLDERS {
            let why = format!("it has more than {MAX_FOLDERS} folders; name one backup");
            return Err(OpenCause::over_limit(path, why));
        }
        let folder = Self { store: store.clone(), path: path.to_owned(), members, unreadable };
        let lacks_parent = |it: &PlainBackup| {
            let prior = it.label.as_ref().and_then(BackupLabel::prior);
            prior.is_some() && folder.members.iter().all(|other| other.start() != prior)
        };
        let needs_labels = folder.members.iter().any(lacks_parent);
        Ok(Some(if needs_labels { folder.with_all_labels() } else { folder.sorted() }))
    }

    /// Describes the backups that are in `NAME/data` below `path`, as Barman stores them.
    pub fn of_barman(store: &Store, path: &Path, names: &[&str]) -> Result<Self, OpenCause> {
        let mut members = Vec::new();
        for name in names {
            let folder = path.join(name).join("data");
            let inner = store.list_or_empty(&folder)?;
            members.extend(PlainBackup::read(store, name, folder, &inner)?);
        }
        Ok(Self { store: store.clone(), path: path.to_owned(), members, unreadable: Vec::new() })
    }

    /// Reads the labels that are not at the start of their archives, which is the case if a backup
    /// was archived with `tar`. For a compressed archive, that can take a whole pass.
    fn with_all_labels(&self) -> Self {
        let mut all = self.clone();
        for member in all.members.iter_mut().filter(|it| it.label.is_none()) {
            let label = |path| label_in(self.store.find(path).ok()?, path, usize::MAX);
            member.label = member.location.archive().and_then(label);
        }
        all.sorted()
    }

    fn sorted(mut self) -> Self {
        let Self { path, members, .. } = &mut self;
        // A label's time can have an ambiguous zone name. In that case, order the backups by their
        // timelines and LSNs.
        // A backup that failed early has no label, but its folder shows when it was last written.
        let time_of = |it: &PlainBackup| match it.start() {
            Some(_) => it.start_time(),
            None => path.join(&it.name).metadata().and_then(|it| it.modified()).ok(),
        };
        let has_times = members.iter().all(|it| time_of(it).is_some());
        members.sort_by_cached_key(|it| {
            let position = it.start().map(|(lsn, timeline)| (timeline, lsn));
            (time_of(it).filter(|_| has_times), position.is_none(), position)
        });
        self
    }

    fn describe(&self, member: &PlainBackup) -> BackupInfo {
        let prior = member.label.as_ref().and_then(BackupLabel::prior);
        let kind = if prior.is_some() { BackupKind::Incremental } else { BackupKind::Full };
        let parent = prior.map(|prior| {
            let is_parent = |it: &&PlainBackup| it.start() == Some(prior) && it.name != member.name;
            let parent = self.members.iter().find(is_parent).map(|it| it.name.clone());
            parent.unwrap_or_else(|| format!("(the backup that started at {})", prior.0))
        });
        // `pg_basebackup` writes the control file last, and then renames the manifest to its final
        // name.
        let is_finished = match member.location {
            _ if member.is_fragment => false,
            CopyLocation::Archive(_) => {
                member.has_manifest || self.members.iter().all(|it| !it.has_manifest)
            }
            _ => member.has_manifest || member.system_identifier.is_some(),
        };
        let backup = self.unfinished(&member.name, kind, self.path.join(&member.name));
        BackupInfo { start: member.start_time(), parent, is_finished, ..backup }
    }
}

/// Whether a folder that is not a whole copy has something that only a base backup has.
fn has_part_of_backup(names: &FolderListing) -> bool {
    let is_part = |name: &String| {
        ["backup_label", "backup_manifest", "pg_wal.tar"].iter().any(|it| name.starts_with(it))
    };
    names.files.iter().any(is_part) || (names.has_folder("base") && names.has_folder("pg_xact"))
}

impl PlainBackup {
    /// Reads the description of one backup. Returns `None` for a data directory that is not a
    /// backup.
    fn read(
        store: &Store,
        name: &str,
        folder: PathBuf,
        names: &FolderListing,
    ) -> Result<Option<Self>, OpenCause> {
        let (files, has_manifest) = (store.folder(&folder), names.has_file("backup_manifest"));
        let manifest = || files.find(Path::new("backup_manifest")).ok();
        let is_fragment;
        let (location, label, system_identifier) = match locate_archive(store, &folder)? {
            Some(archive) => {
                let file = store.find(&archive).ok();
                is_fragment = file.as_ref().is_some_and(|it| it.size() == 0);
                // `pg_basebackup` writes the label first.
                let label = file.and_then(|it| label_in(it, &archive, 1));
                (
                    CopyLocation::Archive(archive),
                    label,
                    manifest().and_then(|it| identifier_in(&it)),
                )
            }
            None => {
                let path = Path::new("global/pg_control");
                is_fragment = files.find(path).is_err_and(|it| it.kind() == ErrorKind::NotFound);
                if !is_fragment && !names.has_file(BackupLabel::PATH) {
                    return Ok(None);
                }
                let control = ControlFile::read_in(&*files, path).ok();
                let label = BackupLabel::read(&*files).ok().flatten();
                (CopyLocation::Directory(folder), label, control.map(|it| it.system_identifier))
            }
        };
        let range = label.is_none().then(|| WalRange::of_manifest(&manifest()?)).flatten();
        let name = name.to_owned();
        Ok(Some(Self {
            name,
            location,
            label,
            system_identifier,
            has_manifest,
            range,
            is_fragment,
        }))
    }

    fn start(&self) -> Option<(Lsn, Option<u32>)> {
        let of_label =
            self.label.as_ref().and_then(|label| Some((label.start()?, label.timeline())));
        of_label.or(self.range.map(|range| (range.start, Some(range.timeline))))
    }

    fn start_time(&self) -> Option<std::time::SystemTime> {
        parse_time(self.label.as_ref()?.field("START TIME")?)
    }
}

/// Reads the system identifier, which is on a manifest's second line since PostgreSQL 17.
fn identifier_in(manifest: &FileSpan) -> Option<u64> {
    let head = manifest.read(0..MANIFEST_HEAD_BYTES).ok()?;
    let head = String::from_utf8_lossy(&head);
    let (_, rest) = head.split_once("\"System-Identifier\": ")?;
    rest.split_once(',')?.0.parse().ok()
}

impl Repository for BackupFolder {
    fn tool(&self) -> &'static str {
        "pg_basebackup"
    }

    fn backups(&self) -> Result<Vec<BackupInfo>, OpenCause> {
        Ok(self.members.iter().map(|member| self.describe(member)).collect())
    }

    fn described_backups(&self) -> Result<Vec<BackupInfo>, OpenCause> {
        self.with_all_labels().backups()
    }

    fn why_broken(&self, backup: &BackupInfo) -> Option<&'static str> {
        let member = self.members.iter().find(|it| it.name == backup.label)?;
        (member.is_fragment && member.has_manifest)
            .then_some("it has lost its base archive or its global/pg_control")
    }

    fn open(&self, known: &[&BackupInfo], options: &OpenOptions) -> Result<Backup, OpenCause> {
        let open = |chain: &[&BackupInfo]| {
            let member =
                |backup: &&BackupInfo| self.members.iter().find(|it| it.name == backup.label);
            let locations =
                Vec::from_iter(chain.iter().filter_map(member).map(|it| it.location.clone()));
            Backup::open(&locations, options).map_err(OpenCause::in_chain)
        };
        let mut backup = match open(known) {
            // The parents may be among the archives whose labels have not been read.
            Err(OpenCause::DamagedRepository(_))
                if self.members.iter().any(|it| it.label.is_none()) =>
            {
                let all = self.described_backups()?;
                let chosen = all.iter().find(|it| it.label == known[0].label).unwrap_or(known[0]);
                open(&chain(self, &all, chosen)?)?
            }
            opened => opened?,
        };
        backup.warnings.extend(self.unreadable.iter().filter(|_| options.label.is_none()).cloned());
        Ok(backup)
    }
}
