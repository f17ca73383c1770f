//! Reads the incremental backups of PostgreSQL 17 and later in place.
//!
//! Where a full backup has the file `16402`, an incremental one has `INCREMENTAL.16402`, which
//! holds only the changed blocks. [`chain_order`] sorts the backups back to a full one, and
//! [`Chain`] presents them as the directory that `pg_combinebackup` would write.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use pagefile::span::{Fault, Splice};
use pagefile::{
    BackupLabel, BlockNumber, ControlFile, Directory, FileName, FileSpan, Files, Layout, Lsn,
    ProblemKind, ScanOptions,
};

use crate::error::OpenCause;

/// Limits the search for a missing prior backup, which only serves to improve a message.
const MAX_SIBLINGS: usize = 2000;
/// This much of the end of a manifest holds its `WAL-Ranges`.
const MANIFEST_TAIL_BYTES: u64 = 4096;

/// The facts that determine a backup's place in a chain.
pub(crate) struct Link<'a> {
    /// The folder that holds the backup.
    pub path: &'a Path,
    pub control: &'a ControlFile,
    pub label: Option<&'a BackupLabel>,
}

/// Returns the indexes of `links` in order, from the newest backup to the full one. The newest must
/// be `links[0]`. The checks are those of `check_backup_label_files` and `check_control_files` in
/// `pg_combinebackup`.
pub(crate) fn chain_order(links: &[Link<'_>]) -> Result<Vec<usize>, OpenCause> {
    let (mut order, mut unused) = (vec![0], (1..links.len()).collect::<Vec<_>>());
    let mut newer = &links[0];
    while let Some(label) = newer.label.filter(|label| label.is_incremental()) {
        let Some((start, timeline)) = label.prior() else {
            let path = newer.path.display();
            return Err(OpenCause::BrokenChain(format!("the backup_label of {path} is damaged")));
        };
        let is_needed = |link: &Link<'_>| {
            let starts_there = |it: &BackupLabel| {
                it.start() == Some(start) && timeline.is_none_or(|_| it.timeline() == timeline)
            };
            link.label.is_some_and(starts_there) && is_same_cluster(link, newer)
        };
        let Some(at) = unused.iter().position(|&it| is_needed(&links[it])) else {
            let needed = describe_needed(newer, start, timeline);
            if links.len() == 1 {
                return Err(OpenCause::Incremental { needs: Some(needed) });
            }
            let others = unused.iter().map(|&it| format!("; {}", why_not(&links[it], newer)));
            let (path, others) = (newer.path.display(), others.collect::<String>());
            return Err(OpenCause::BrokenChain(format!(
                "{path} is incremental, and needs {needed}{others}"
            )));
        };
        order.push(unused.remove(at));
        newer = &links[order[order.len() - 1]];
    }
    // It is harmless if the user names a prior backup twice.
    let is_duplicate = |a: &Link<'_>, b: &Link<'_>| {
        let start = |link: &Link<'_>| link.label.and_then(BackupLabel::start);
        is_same_cluster(a, b) && start(a).is_some() && start(a) == start(b)
    };
    unused.retain(|&it| !order[1..].iter().any(|&used| is_duplicate(&links[it], &links[used])));
    match unused.first().map(|&it| links[it].path.display()) {
        None => Ok(order),
        Some(extra) if order.len() == 1 => Err(OpenCause::BrokenChain(format!(
            "this is not an incremental backup, so it does not need {extra}; name the \
             newest backup first"
        ))),
        Some(extra) => Err(OpenCause::BrokenChain(format!(
            "{extra} is not a part of its chain, which is complete without it and begins with {}",
            newer.path.display()
        ))),
    }
}

fn is_same_cluster(a: &Link<'_>, b: &Link<'_>) -> bool {
    let identity = |it: &ControlFile| (it.system_identifier, it.version, it.layout);
    identity(a.control) == identity(b.control)
}

fn describe_needed(newer: &Link<'_>, start: Lsn, timeline: Option<u32>) -> String {
    let timeline = timeline.map(|it| format!(" on timeline {it}")).unwrap_or_default();
    let found = sibling_starting_at(newer.path, start);
    let found =
        found.map(|path| format!(", which seems to be {}", path.display())).unwrap_or_default();
    format!("the backup that started at WAL location {start}{timeline}{found}")
}

fn why_not(link: &Link<'_>, newer: &Link<'_>) -> String {
    let path = link.path.display();
    match link.label.and_then(BackupLabel::start) {
        _ if !is_same_cluster(link, newer) => format!("{path} is a backup of another cluster"),
        Some(start) => format!("{path} started at {start}"),
        None => {
            format!("{path} has no backup_label, so it is not a backup or a server has run on it")
        }
    }
}

/// Looks beside `backup` for a backup whose WAL begins at `start`. It reads only the end of each
/// manifest, which also works for backups in tar format.
fn sibling_starting_at(backup: &Path, start: Lsn) -> Option<PathBuf> {
    let starts_there = |path: &PathBuf| {
        let manifest = Directory::new(path).find(Path::new("backup_manifest")).ok()?;
        let tail = manifest
            .read(manifest.size().saturating_sub(MANIFEST_TAIL_BYTES)..manifest.size())
            .ok()?;
        let tail = String::from_utf8_lossy(&tail);
        let starts = tail.split("\"Start-LSN\": \"").skip(1);
        starts.filter_map(|it| Lsn::parse(it.split_once('"')?.0)).min().filter(|&it| it == start)
    };
    let siblings = fs::read_dir(Path::new(".").join(backup.parent()?)).ok()?.flatten();
    let paths = siblings.take(MAX_SIBLINGS).map(|entry| backup.with_file_name(entry.file_name()));
    paths.filter(|path| starts_there(path).is_some()).min()
}

const MAGIC: u32 = 0xD3AE_1F0D;
const FIXED_BYTES: u64 = 12;

/// An `INCREMENTAL.` file, which PostgreSQL's `sendFile` writes, after its header has been checked.
///
/// The header consists of 32-bit numbers: a magic number, the count of blocks, the truncation
/// length, and the number of each block within the segment. If there are any blocks, the header is
/// padded to a multiple of the block size, and their pages follow.
#[derive(Debug)]
struct Incremental {
    /// The blocks that the file holds, in ascending order.
    pub blocks: Vec<BlockNumber>,
    /// A block below this length that the file does not hold comes from the prior backup.
    pub truncation_length: BlockNumber,
    /// The pages of `blocks`, one after another.
    pub pages: FileSpan,
}

impl Incremental {
    pub fn read(file: &FileSpan, layout: Layout) -> io::Result<Self> {
        let invalid =
            |why: &str| Fault::error(ProblemKind::Archive, format!("the incremental file {why}"));
        let (block_size, max_blocks) = (layout.block_size() as u64, layout.segment_blocks());
        let [magic, count, truncation_length] = numbers(&file.read(0..FIXED_BYTES)?)[..] else {
            return Err(invalid("is too short for its header"));
        };
        if magic != MAGIC {
            return Err(invalid("has a wrong magic number"));
        } else if count > max_blocks || truncation_length > max_blocks {
            return Err(invalid("has more blocks than a segment can have"));
        }
        let list_end = FIXED_BYTES + 4 * u64::from(count);
        let start = if count == 0 { list_end } else { list_end.next_multiple_of(block_size) };
        let (size, expected) = (file.size(), start + u64::from(count) * block_size);
        if size != expected {
            let why =
                format!("the incremental file has {size} bytes, but its header says {expected}");
            return Err(Fault::error(ProblemKind::FileLength, why));
        }
        let blocks =
            if count == 0 { Vec::new() } else { numbers(&file.read(FIXED_BYTES..list_end)?) };
        // `GetFileBackupMethod` sorts the block numbers.
        if !blocks.is_sorted_by(|a, b| a < b)
            || blocks.last().is_some_and(|&last| last >= max_blocks)
        {
            return Err(invalid("has an impossible list of blocks"));
        }
        Ok(Self { blocks, truncation_length, pages: file.slice(start..size) })
    }

    /// Returns the length of the whole file in blocks, as `find_reconstructed_block_length` does.
    pub fn length(&self) -> BlockNumber {
        self.blocks.last().map_or(0, |last| last + 1).max(self.truncation_length)
    }
}

fn numbers(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
}

const PREFIX: &str = "INCREMENTAL.";

#[derive(Debug)]
pub(crate) struct Chain {
    /// The backups, from the newest to the full one.
    pub backups: Vec<Arc<dyn Files>>,
    pub layout: Layout,
}

/// The form in which one backup stores a file.
enum ChainFile {
    Whole(FileSpan),
    Changes(Incremental),
}

/// Where a block comes from: the index of the source file, and the index of the block within it.
/// `None` means a block of zeros.
type BlockOrigin = Option<(u32, u32)>;

impl Chain {
    /// Adds the path of a stored file to an error, because that differs from the path that the
    /// caller asked for.
    fn name_file(&self, age: usize, path: &Path, error: io::Error) -> io::Error {
        let is_absent = age == 0 && error.kind() == io::ErrorKind::NotFound;
        let is_system_error =
            error.raw_os_error().is_some() && error.kind() != io::ErrorKind::NotFound;
        if is_absent || is_system_error {
            return error;
        }
        let why = format!("{}: {error}", self.backups[age].full_path(path).display());
        Fault::error(ProblemKind::of_io(&error), why)
    }

    /// Finds `path` in one backup of the chain, where `age` 0 is the newest. `changes` is the path
    /// of its `INCREMENTAL.` file, which is tried first.
    fn find_stored(&self, age: usize, path: &Path, changes: &Path) -> io::Result<ChainFile> {
        let backup = &self.backups[age];
        let with_path = |path: &Path, error| self.name_file(age, path, error);
        let mut failure = None;
        if age + 1 < self.backups.len() {
            match backup.find(changes) {
                Ok(file) => {
                    let header = Incremental::read(&file, self.layout);
                    return header
                        .map(ChainFile::Changes)
                        .map_err(|error| with_path(changes, error));
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => failure = Some(with_path(changes, error)),
            }
        }
        backup.find(path).map(ChainFile::Whole).map_err(|error| match failure {
            Some(failure) => failure,
            None if age == 0 => error,
            None => with_path(path, error),
        })
    }

    /// Builds the whole file, as `reconstruct_from_incremental_file` does. A block below the newest
    /// truncation length comes from the newest backup that has it. Any other block that the newest
    /// backup does not have is filled with zeros.
    fn reconstruct(
        &self,
        newest: Incremental,
        path: &Path,
        changes: &Path,
    ) -> io::Result<FileSpan> {
        let block_size = self.layout.block_size() as u64;
        let inherited = newest.truncation_length as usize;
        let mut origins: Vec<BlockOrigin> = vec![None; newest.length() as usize];
        take_blocks(&mut origins, 0, newest.blocks.into_iter());
        let (mut sources, mut has_shrunk) = (vec![newest.pages], false);
        for age in 1..self.backups.len() {
            let (origins, source) = (&mut origins[..inherited], sources.len() as u32);
            match self.find_stored(age, path, changes)? {
                ChainFile::Changes(older) => {
                    has_shrunk |= age == 1 && older.length() as usize > inherited;
                    take_blocks(origins, source, older.blocks.into_iter());
                    sources.push(older.pages);
                }
                ChainFile::Whole(file) => {
                    let length = file.size() / block_size;
                    has_shrunk |= age == 1 && length > inherited as u64;
                    take_blocks(origins, source, 0..length.min(inherited as u64) as u32);
                    sources.push(file);
                    break;
                }
            }
        }
        // No page checksum covers the truncation length. A wrong one cuts off blocks or adds zeros.
        // A sound file seldom does either, so only then is it compared with the manifest.
        if has_shrunk || origins.contains(&None) {
            sources[0].confirm(0).map_err(|error| self.name_file(0, changes, error))?;
        }
        let mut splice = Splice::new();
        for run in origins.chunk_by(|a, b| a.map(|(source, at)| (source, at + 1)) == *b) {
            let len = run.len() as u64 * block_size;
            match run[0] {
                Some((source, at)) => {
                    let start = u64::from(at) * block_size;
                    splice.push(&sources[source as usize], start..start + len);
                }
                None => splice.push_zeros(len),
            }
        }
        Ok(splice.finish())
    }

    /// Returns `backup_label` without the lines about the prior backup, as `write_backup_label`
    /// does.
    fn label(&self) -> io::Result<FileSpan> {
        let text = self.backups[0].read_small(Path::new(BackupLabel::PATH))?;
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        let kept = lines.filter(|line| !line.starts_with(b"INCREMENTAL FROM "));
        Ok(FileSpan::from_bytes(kept.flatten().copied().collect()))
    }
}

/// Records `source` as the origin of each of its `blocks` that has no origin yet.
fn take_blocks(origins: &mut [BlockOrigin], source: u32, blocks: impl Iterator<Item = u32>) {
    for (block, at) in blocks.zip(0..) {
        if let Some(origin @ None) = origins.get_mut(block as usize) {
            *origin = Some((source, at));
        }
    }
}

/// Returns the path of the `INCREMENTAL.` file for `path`, if `path` is a file of a relation.
fn path_of_changes(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.to_str()?;
    let has_relations = ["base", "global", "pg_tblspc"].iter().any(|top| path.starts_with(top));
    (has_relations && FileName::parse(name).is_some())
        .then(|| path.with_file_name([PREFIX, name].concat()))
}

impl Files for Chain {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        match path_of_changes(path) {
            Some(changes) => match self.find_stored(0, path, &changes)? {
                ChainFile::Whole(file) => Ok(file),
                ChainFile::Changes(newest) => self.reconstruct(newest, path, &changes),
            },
            None if path == Path::new(BackupLabel::PATH) => self.label(),
            None => self.backups[0].find(path),
        }
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let mut names = self.backups[0].list(directory)?;
        for name in &mut names {
            if let Some(rest) = name.as_bytes().strip_prefix(PREFIX.as_bytes()) {
                *name = OsStr::from_bytes(rest).to_owned();
            }
        }
        Ok(names)
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.backups[0].full_path(path)
    }

    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        let mut paths = paths.to_vec();
        for backup in &self.backups {
            backup.prefetch(&paths, options)?;
            paths.retain(|path| path_of_changes(path).is_some_and(|it| backup.find(&it).is_ok()));
        }
        Ok(())
    }
}
