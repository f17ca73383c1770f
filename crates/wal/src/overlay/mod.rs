//! The files of a copy as they are after recovery.

mod database;
mod pages;
mod paths;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use pagefile::format::two_phase::xid_in_name;
use pagefile::{BackupLabel, ControlError, ControlFile, FileSpan, Files, Oid, ScanOptions};

use self::database::{ReplayedDatabases, not_found, optional};
use self::pages::PageKind;
pub(crate) use self::pages::Redo;
use self::paths::DirectoryKind;
pub(crate) use self::paths::{Paths, RelationFile};
use crate::history::FileTree;
use crate::read::CONTROL_FILE;
use crate::record::DatabaseDir;
use crate::transactions::{SlruHistory, TransactionLog};

pub(crate) struct ReplayedFiles {
    redo: Arc<Redo>,
    databases: ReplayedDatabases,
    transactions: TransactionLog,
    control_file: FileSpan,
    /// The next transaction ID, including its epoch. It is `None` if the version does not use the
    /// epoch in the file names of `pg_twophase`.
    next_full_xid: Option<u64>,
}

impl ReplayedFiles {
    pub fn new(
        redo: Redo,
        tree: FileTree,
        transactions: TransactionLog,
    ) -> Result<Self, ControlError> {
        let bytes = ControlFile::after_recovery(
            &redo.copy.read_small(Path::new(CONTROL_FILE))?,
            transactions.next_xid,
            transactions.next_multi,
            transactions.next_multi_offset,
        )?;
        let control = ControlFile::parse(&bytes)?;
        let next_full_xid =
            u64::from(control.recovery.xid_epoch) << 32 | u64::from(control.next_xid);
        let next_full_xid = redo.rules.format.prepared_names_have_epoch.then_some(next_full_xid);
        let (databases, control_file) =
            (ReplayedDatabases::new(redo, tree), FileSpan::from_bytes(bytes));
        let redo = Arc::clone(&databases.redo);
        Ok(Self { redo, databases, transactions, control_file, next_full_xid })
    }

    fn slru(&self, directory: &Path) -> Option<&SlruHistory> {
        let TransactionLog { statuses, offsets, members, .. } = &self.transactions;
        [statuses, offsets, members]
            .into_iter()
            .find(|it| directory == Path::new(it.layout.directory))
    }

    fn find_in_slru(&self, slru: &SlruHistory, segment: u64, path: &Path) -> io::Result<FileSpan> {
        let copied =
            if slru.was_removed(segment) { Err(not_found()) } else { self.redo.copy.find(path) };
        let Some(history) = slru.segments.get(&segment) else { return copied };
        let copied = optional(copied)?;
        let logged_size =
            u64::from(history.min_blocks) * self.redo.control.layout.block_size() as u64;
        let size = logged_size.max(copied.as_ref().map_or(0, FileSpan::size));
        Ok(self.redo.file(PageKind::Slru, history, 0, copied, size))
    }

    fn prepared_name(&self, xid: u32) -> String {
        match self.next_full_xid {
            Some(next) => {
                let age = (next as u32).wrapping_sub(xid);
                format!("{:016X}", next.wrapping_sub(age.into()))
            }
            None => format!("{xid:08X}"),
        }
    }

    fn is_dropped_tablespace(&self, kind: DirectoryKind) -> bool {
        use DirectoryKind::{Database, Databases, Tablespace};
        let (Database(DatabaseDir { tablespace, .. })
        | Databases(tablespace)
        | Tablespace(tablespace)) = kind
        else {
            return false;
        };
        self.databases.tree.tablespaces.get(&tablespace) == Some(&false)
    }

    /// Lists `directory` after replay: the names in the copy that `keep` accepts, plus `added`. The
    /// directory may be missing from the copy if `exists` is true or `added` is not empty.
    fn merge(
        &self,
        directory: &Path,
        exists: bool,
        keep: impl Fn(&str) -> bool,
        added: impl IntoIterator<Item = String>,
    ) -> io::Result<Vec<OsString>> {
        let mut names: BTreeSet<OsString> = added.into_iter().map(OsString::from).collect();
        let copied = match exists || !names.is_empty() {
            true => optional(self.redo.copy.list(directory))?.unwrap_or_default(),
            false => self.redo.copy.list(directory)?,
        };
        names.extend(copied.into_iter().filter(|name| name.to_str().is_none_or(&keep)));
        Ok(names.into_iter().collect())
    }

    fn list_databases(&self, directory: &Path, tablespace: Oid) -> io::Result<Vec<OsString>> {
        let FileTree { databases, tablespaces } = &self.databases.tree;
        let keep = |name: &str| {
            let dir = name.parse().ok().map(|database| DatabaseDir { tablespace, database });
            dir.and_then(|dir| databases.get(&dir)).is_none_or(|it| it.source.is_some())
        };
        let created =
            databases.iter().filter(|(dir, it)| dir.tablespace == tablespace && it.was_created);
        let added = created.map(|(dir, _)| dir.database.to_string());
        self.merge(directory, tablespaces.contains_key(&tablespace), keep, added)
    }

    /// Returns the path of the file in the copy on which the replayed file at `path` is based, if
    /// there is one.
    fn source_of(&self, path: &Path) -> Option<PathBuf> {
        match split(path).map(|(directory, name)| (self.databases.paths.kind_of(directory), name)) {
            Some((DirectoryKind::Database(dir), name)) => {
                self.databases.files_of(dir).source_of(name)
            }
            _ => Some(path.to_owned()),
        }
    }
}

fn split(path: &Path) -> Option<(&Path, &str)> {
    Some((path.parent()?, path.file_name()?.to_str()?))
}

impl Files for ReplayedFiles {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        let Some((directory, name)) = split(path) else { return self.redo.copy.find(path) };
        if path == Path::new(CONTROL_FILE) {
            return Ok(self.control_file.clone());
        }
        if let Some(slru) = self.slru(directory)
            && let Some(segment) = slru.layout.segment_named(name)
        {
            return self.find_in_slru(slru, segment, path);
        }
        match self.databases.paths.kind_of(directory) {
            kind if self.is_dropped_tablespace(kind) => Err(not_found()),
            DirectoryKind::Root if name == BackupLabel::PATH => Err(not_found()),
            DirectoryKind::Database(dir) => self.databases.files_of(dir).find(name),
            DirectoryKind::Prepared => {
                match xid_in_name(name).and_then(|xid| self.transactions.prepared.get(&xid)) {
                    Some(file) => Ok(FileSpan::from_bytes(file.clone())),
                    None if self.transactions.supersedes_prepared(name) => Err(not_found()),
                    None => self.redo.copy.find(path),
                }
            }
            _ => self.redo.copy.find(path),
        }
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        if let Some(slru) = self.slru(directory) {
            let keep = |name: &str| {
                !slru.layout.segment_named(name).is_some_and(|it| slru.was_removed(it))
            };
            let added = slru.segments.keys().map(|&segment| slru.layout.file_name(segment));
            return self.merge(directory, false, keep, added);
        }
        let tablespaces = &self.databases.tree.tablespaces;
        match self.databases.paths.kind_of(directory) {
            kind if self.is_dropped_tablespace(kind) => Err(not_found()),
            DirectoryKind::Root => {
                self.merge(directory, false, |name| name != BackupLabel::PATH, [])
            }
            DirectoryKind::Database(dir) => self.databases.files_of(dir).list(),
            DirectoryKind::Databases(tablespace) => self.list_databases(directory, tablespace),
            DirectoryKind::Tablespace(oid) => {
                let added =
                    tablespaces.get(&oid).map(|_| self.databases.paths.version_directory.clone());
                self.merge(directory, false, |_| true, added)
            }
            DirectoryKind::Tablespaces => {
                let keep =
                    |name: &str| !name.parse().is_ok_and(|it: Oid| tablespaces.contains_key(&it));
                let created = tablespaces.iter().filter(|(_, exists)| **exists);
                self.merge(directory, false, keep, created.map(|(oid, _)| oid.to_string()))
            }
            DirectoryKind::Prepared => {
                let keep = |name: &str| !self.transactions.supersedes_prepared(name);
                let added = self.transactions.prepared.keys().map(|&it| self.prepared_name(it));
                self.merge(directory, false, keep, added)
            }
            DirectoryKind::Other => self.redo.copy.list(directory),
        }
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.redo.copy.full_path(path)
    }

    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        let sources: Vec<_> = paths.iter().filter_map(|path| self.source_of(path)).collect();
        self.redo.copy.prefetch(&sources, options)
    }
}

impl fmt::Debug for ReplayedFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplayedFiles").field("copy", &self.redo.copy).finish_non_exhaustive()
    }
}
