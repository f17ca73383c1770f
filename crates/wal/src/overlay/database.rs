//! The replayed files in the directories of databases.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::{HashMap, HashSet};
use pagefile::span::Fault;
use pagefile::{BlockNumber, FileSpan, ForkKind, Oid, ProblemKind};

use super::pages::{PageKind, Redo};
use super::paths::{Paths, RelationFile};
use crate::history::{DatabaseHistory, FileTree, History, RelationHistory};
use crate::record::DatabaseDir;

const RELATION_MAP: &str = "pg_filenode.map";
const VERSION_FILE: &str = "PG_VERSION";
/// The number of segments in the largest possible relation, with the default block and segment
/// sizes.
const MAX_LISTED_SEGMENTS: u32 = 1 << 15;

pub(super) fn not_found() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "no such file or directory after WAL replay")
}

pub(super) fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// The directories of all databases after replay.
pub(super) struct ReplayedDatabases {
    pub redo: Arc<Redo>,
    pub paths: Paths,
    pub tree: FileTree,
    /// The filenodes that have an init fork in each directory of the copy, or `None` if the
    /// directory cannot be listed.
    init_forks: Mutex<HashMap<DatabaseDir, Option<HashSet<Oid>>>>,
}

impl ReplayedDatabases {
    pub fn new(redo: Redo, tree: FileTree) -> Self {
        let paths = Paths::new(redo.control.version);
        Self { redo: Arc::new(redo), paths, tree, init_forks: Mutex::default() }
    }

    pub fn files_of(&self, dir: DatabaseDir) -> DatabaseFiles<'_> {
        let state = self.tree.databases.get(&dir);
        let source = state.map_or(Some(dir), |it| it.source).map(|it| self.paths.of_database(it));
        DatabaseFiles { all: self, state, source, dir }
    }
}

/// The directory of one database after replay.
pub(super) struct DatabaseFiles<'a> {
    all: &'a ReplayedDatabases,
    /// This is `None` if no record mentions the database.
    state: Option<&'a DatabaseHistory>,
    /// The directory of the copy that holds the database's files before replay.
    source: Option<PathBuf>,
    dir: DatabaseDir,
}

impl<'a> DatabaseFiles<'a> {
    fn relation(&self, filenode: Oid) -> Option<&'a RelationHistory> {
        self.state?.relations.get(&filenode)
    }

    fn history(&self, filenode: Oid, fork: ForkKind) -> Option<&'a History> {
        self.relation(filenode)?.forks[fork as usize].as_deref()
    }

    fn was_dropped(&self, filenode: Oid) -> bool {
        self.relation(filenode).is_some_and(|it| it.was_dropped)
    }

    fn copied_names(&self) -> io::Result<Vec<OsString>> {
        self.all.redo.copy.list(self.source.as_ref().ok_or_else(not_found)?)
    }

    /// A relation is unlogged if it has an init fork. Listing the directory once is cheaper than
    /// looking for the init fork of each relation.
    fn is_unlogged(&self, filenode: Oid) -> bool {
        let list = || {
            let names = self.copied_names().ok()?;
            let files = names.iter().filter_map(|name| RelationFile::parse(name.to_str()?));
            let forks = files.filter(|file| file.fork == ForkKind::Init);
            Some(forks.map(|file| file.filenode).collect())
        };
        let copy_has_init_fork = || {
            let mut known = self.all.init_forks.lock().unwrap_or_else(PoisonError::into_inner);
            let is_listed = known
                .entry(self.dir)
                .or_insert_with(list)
                .as_ref()
                .map(|it| it.contains(&filenode));
            drop(known);
            let init_fork = RelationFile { filenode, fork: ForkKind::Init, segment: 0 };
            is_listed.unwrap_or_else(|| self.copied(init_fork).is_ok())
        };
        self.history(filenode, ForkKind::Init).is_some()
            || !self.was_dropped(filenode) && copy_has_init_fork()
    }

    /// Returns the file that supplies the contents of `file` after recovery. An unlogged relation's
    /// main fork is replaced by its init fork, and its other forks are removed. Follows
    /// `ResetUnloggedRelations`.
    fn after_reset(&self, file: RelationFile) -> Option<RelationFile> {
        match file.fork {
            ForkKind::Init => Some(file),
            _ if !self.is_unlogged(file.filenode) => Some(file),
            ForkKind::Main => Some(RelationFile { fork: ForkKind::Init, ..file }),
            _ => None,
        }
    }

    /// Returns the path of the file in the copy on which the replayed file `name` is based, if
    /// there is one.
    pub fn source_of(&self, name: &str) -> Option<PathBuf> {
        match RelationFile::parse(name) {
            Some(file) => self.copied_path(self.after_reset(file)?),
            None => Some(self.source.as_ref()?.join(name)),
        }
    }

    fn copied_path(&self, file: RelationFile) -> Option<PathBuf> {
        let source = self.source.as_ref().filter(|_| !self.was_dropped(file.filenode))?;
        Some(source.join(file.name()))
    }

    fn copied(&self, file: RelationFile) -> io::Result<FileSpan> {
        self.all.redo.copy.find(&self.copied_path(file).ok_or_else(not_found)?)
    }

    pub fn find(&self, name: &str) -> io::Result<FileSpan> {
        if let Some(file) = RelationFile::parse(name) {
            let file = self.after_reset(file).ok_or_else(not_found)?;
            return match self.history(file.filenode, file.fork) {
                Some(history) => self.replayed(file, history),
                None => self.copied(file),
            };
        }
        match (name, self.state) {
            (RELATION_MAP, Some(DatabaseHistory { relation_map: Some(map), .. })) => {
                Ok(FileSpan::from_bytes(map.clone()))
            }
            (VERSION_FILE, Some(DatabaseHistory { has_version_file: true, .. })) => {
                Ok(FileSpan::from_bytes(format!("{}\n", self.all.redo.control.version).into()))
            }
            _ => self.all.redo.copy.find(&self.source_of(name).ok_or_else(not_found)?),
        }
    }

    fn replayed(&self, file: RelationFile, history: &History) -> io::Result<FileSpan> {
        let layout = self.all.redo.control.layout;
        let first = file.segment.checked_mul(layout.segment_blocks()).ok_or_else(not_found)?;
        let bytes_before = |block: BlockNumber| {
            let blocks = block.saturating_sub(first).min(layout.segment_blocks());
            u64::from(blocks) * layout.block_size() as u64
        };
        let mut copied = optional(self.copied(file))?;
        if let Some(limit) = history.truncated_to {
            copied = copied.map(|span| span.slice(0..bytes_before(limit)));
        }
        let copied_size = copied.as_ref().map_or(0, FileSpan::size);
        let mut size = copied_size.max(bytes_before(history.min_blocks));
        let copied_end = first.saturating_add((copied_size / layout.block_size() as u64) as u32);
        if size > copied_size && !self.may_extend(file, history, copied.is_some(), copied_end)? {
            size = copied_size;
        }
        let is_empty_but_there = file.segment == 0 && history.was_created;
        if copied.is_none() && size == 0 && !is_empty_but_there {
            return Err(not_found());
        }
        let kind = match file.fork {
            ForkKind::VisibilityMap => PageKind::VisibilityMap,
            _ => PageKind::Relation,
        };
        Ok(self.all.redo.file(kind, history, first, copied, size))
    }

    /// Whether the file may be padded with zeros up to the last block that a record refers to.
    ///
    /// A server always does this, in `XLogReadBufferExtended`. That would hide a file or segment
    /// that is missing from the copy, so we pad only if the WAL explains the growth.
    fn may_extend(
        &self,
        file: RelationFile,
        history: &History,
        is_copied: bool,
        copied_end: BlockNumber,
    ) -> io::Result<bool> {
        let segment_blocks = self.all.redo.control.layout.segment_blocks();
        let size_of = |segment| self.copied(RelationFile { segment, ..file }).map(|it| it.size());
        if !is_copied {
            // The creation of a main fork is always logged. If it was not, the copy must have the
            // file.
            let existed = file.fork == ForkKind::Main && !history.was_created;
            if existed && optional(size_of(0))?.is_none() {
                return Ok(false);
            }
            // Refuse a block number that the logged records cannot account for. The fastest growth
            // is that of a hash index, which can grow by a quarter with one record.
            let logged_segments = history.references.saturating_mul(2) / u64::from(segment_blocks);
            let reach = 1 + u64::from(file.segment / 4) + logged_segments;
            let nearest = u64::from(file.segment).saturating_sub(reach) as u32;
            if nearest > 0 && optional(size_of(nearest))?.is_none() {
                let block = history.min_blocks - 1;
                let message = format!("the WAL refers to block {block}, far beyond the file's end");
                return Err(Fault::error(ProblemKind::Wal, message));
            }
        }
        // If the copy has the next segment, this segment was full when that one was copied. The
        // blocks that this segment lacks must then appear in the WAL.
        let next = file.segment.saturating_add(1);
        let end = next.saturating_mul(segment_blocks);
        let next_is_copied = history.truncated_to.is_none_or(|limit| limit > end)
            && size_of(next).is_ok_and(|size| size > 0);
        Ok(!next_is_copied || self.all.redo.touches(history, copied_end..end)?)
    }

    pub fn list(&self) -> io::Result<Vec<OsString>> {
        let copied = match self.state.is_some_and(|it| it.was_created) {
            true => optional(self.copied_names())?.unwrap_or_default(),
            false => self.copied_names()?,
        };
        let (mut names, mut files) = (BTreeSet::new(), Vec::new());
        for name in copied {
            match name.to_str().and_then(RelationFile::parse) {
                Some(file) if self.was_dropped(file.filenode) => {}
                Some(file) => files.push(file),
                None => _ = names.insert(name),
            }
        }
        if let Some(state) = self.state {
            names.extend(state.relation_map.as_ref().map(|_| RELATION_MAP.into()));
            names.extend(state.has_version_file.then(|| VERSION_FILE.into()));
            state.relations.keys().for_each(|&filenode| self.list_logged(filenode, &mut files));
        }
        for file in files {
            if file.fork == ForkKind::Init {
                names.insert(RelationFile { fork: ForkKind::Main, ..file }.name().into());
            }
            if file.fork == ForkKind::Init || !self.is_unlogged(file.filenode) {
                names.insert(file.name().into());
            }
        }
        Ok(names.into_iter().collect())
    }

    /// Adds the segments that the WAL refers to. This includes a main fork that is missing from the
    /// copy, so that a caller who opens it finds out that it is missing.
    fn list_logged(&self, filenode: Oid, files: &mut Vec<RelationFile>) {
        for fork in ForkKind::ALL {
            let Some(history) = self.history(filenode, fork) else { continue };
            let count = history.min_blocks.div_ceil(self.all.redo.control.layout.segment_blocks());
            let segments = 0..count.clamp(history.was_created.into(), MAX_LISTED_SEGMENTS);
            files.extend(segments.map(|segment| RelationFile { filenode, fork, segment }));
        }
    }
}
