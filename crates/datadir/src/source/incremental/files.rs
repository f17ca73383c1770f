//! Presents a chain of incremental backups as one [`Files`].

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::{Fault, Splice};
use pagefile::{BackupLabel, FileName, FileSpan, Files, Layout, ProblemKind, ScanOptions, Sealed};

use super::header::Incremental;

const PREFIX: &str = "INCREMENTAL.";

#[derive(Debug)]
pub(crate) struct Chain {
    /// The backups, from the newest to the full one.
    backups: Vec<Arc<dyn Files>>,
    layout: Layout,
}

/// The form in which one backup stores a file.
enum StoredFile {
    Whole(FileSpan),
    Changes(Incremental),
}

impl StoredFile {
    /// Returns the length that the whole file had when this backup was made.
    fn block_count(&self, block_size: u64) -> u64 {
        match self {
            Self::Whole(file) => file.size() / block_size,
            Self::Changes(changes) => changes.length().into(),
        }
    }
}

/// Where a block comes from: the index of the source file, and the index of the block within it.
/// `None` means a block of zeros.
type Origin = Option<(u32, u32)>;

impl Chain {
    pub fn new(backups: Vec<Arc<dyn Files>>, layout: Layout) -> Self {
        Self { backups, layout }
    }

    /// Adds the path of a stored file to an error, because that differs from the path that the caller
    /// asked for.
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
    fn find_stored(&self, age: usize, path: &Path, changes: &Path) -> io::Result<StoredFile> {
        let backup = &self.backups[age];
        let with_path = |path: &Path, error| self.name_file(age, path, error);
        let mut failure = None;
        if age + 1 < self.backups.len() {
            match backup.find(changes) {
                Ok(file) => {
                    let header = Incremental::read(&file, self.layout);
                    return header
                        .map(StoredFile::Changes)
                        .map_err(|error| with_path(changes, error));
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => failure = Some(with_path(changes, error)),
            }
        }
        backup.find(path).map(StoredFile::Whole).map_err(|error| match failure {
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
        let mut origins: Vec<Origin> = vec![None; newest.length() as usize];
        take_blocks(&mut origins, 0, newest.blocks.into_iter());
        let (mut sources, mut has_shrunk) = (vec![newest.pages], false);
        for age in 1..self.backups.len() {
            let (origins, source) = (&mut origins[..inherited], sources.len() as u32);
            let stored = self.find_stored(age, path, changes)?;
            has_shrunk |= age == 1 && stored.block_count(block_size) > inherited as u64;
            match stored {
                StoredFile::Changes(older) => {
                    take_blocks(origins, source, older.blocks.into_iter());
                    sources.push(older.pages);
                }
                StoredFile::Whole(file) => {
                    take_blocks(
                        origins,
                        source,
                        0..(file.size() / block_size).min(inherited as u64) as u32,
                    );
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
fn take_blocks(origins: &mut [Origin], source: u32, blocks: impl Iterator<Item = u32>) {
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

impl Sealed for Chain {}

impl Files for Chain {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        match path_of_changes(path) {
            Some(changes) => match self.find_stored(0, path, &changes)? {
                StoredFile::Whole(file) => Ok(file),
                StoredFile::Changes(newest) => self.reconstruct(newest, path, &changes),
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
