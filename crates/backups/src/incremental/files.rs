//! A chain of backups as one [`Files`].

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
    /// The newest first, and a full backup last.
    backups: Vec<Arc<dyn Files>>,
    layout: Layout,
}

/// How one backup holds a file.
enum Held {
    Whole(FileSpan),
    Changes(Incremental),
}

/// Where a block comes from: a source's position, and the block's position in that source.
type Origin = Option<(u32, u32)>;

impl Chain {
    pub fn new(backups: Vec<Arc<dyn Files>>, layout: Layout) -> Self {
        Self { backups, layout }
    }

    /// An error names the file that is at fault, as that is not the one that was asked for.
    fn held(&self, age: usize, path: &Path, changes: &Path) -> io::Result<Held> {
        let backup = &self.backups[age];
        let naming = |path: &Path, error: io::Error| {
            let why = format!("{}: {error}", backup.full_path(path).display());
            let is_final = age == 0 && error.kind() == io::ErrorKind::NotFound;
            let is_ours = error.raw_os_error().is_some() && error.kind() != io::ErrorKind::NotFound;
            if is_final || is_ours { error } else { Fault::error(ProblemKind::of_io(&error), why) }
        };
        let mut failure = None;
        if age + 1 < self.backups.len() {
            match backup.find(changes) {
                Ok(file) => {
                    let header = Incremental::read(&file, self.layout);
                    return header.map(Held::Changes).map_err(|error| naming(changes, error));
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => failure = Some(naming(changes, error)),
            }
        }
        backup.find(path).map(Held::Whole).map_err(|error| match failure {
            Some(failure) => failure,
            None if age == 0 => error,
            None => naming(path, error),
        })
    }

    /// Follows `reconstruct_from_incremental_file`: each block below the newest truncation length
    /// comes from the newest backup that has it, and any other block that is missing is zeros.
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
        let mut sources = vec![newest.pages];
        for age in 1..self.backups.len() {
            let (origins, source) = (&mut origins[..inherited], sources.len() as u32);
            match self.held(age, path, changes)? {
                Held::Changes(older) => {
                    take_blocks(origins, source, older.blocks.into_iter());
                    sources.push(older.pages);
                }
                Held::Whole(file) => {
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

    /// Follows `write_backup_label`, which leaves out the lines about the prior backup.
    fn label(&self) -> io::Result<FileSpan> {
        let text = self.backups[0].read_small(Path::new(BackupLabel::PATH))?;
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        let kept = lines.filter(|line| !line.starts_with(b"INCREMENTAL FROM "));
        Ok(FileSpan::from_bytes(kept.flatten().copied().collect()))
    }
}

/// Gives `source` those of its `blocks` that have no origin yet.
fn take_blocks(origins: &mut [Origin], source: u32, blocks: impl Iterator<Item = u32>) {
    for (block, at) in blocks.zip(0..) {
        if let Some(origin @ None) = origins.get_mut(block as usize) {
            *origin = Some((source, at));
        }
    }
}

/// The path of the file with the changed blocks, if `path` is that of a relation's file.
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
            Some(changes) => match self.held(0, path, &changes)? {
                Held::Whole(file) => Ok(file),
                Held::Changes(newest) => self.reconstruct(newest, path, &changes),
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
