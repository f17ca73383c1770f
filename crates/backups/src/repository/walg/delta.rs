//! A WAL-G backup with the deltas above it, as one [`Files`].
//!
//! A delta's list of files says for each whether it was skipped, is stored whole, or is an increment:
//! a header with the file's length and the numbers of the pages that changed, and then those pages.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use pagefile::span::{Fault, Splice};
use pagefile::{FileSpan, Files, Problem, ProblemKind, Problems, ScanOptions, Sealed};

use super::metadata::Stored;
use crate::tar::Parts;

const MAGIC: &[u8] = b"wi1\x55";
const FIXED_BYTES: u64 = 16;
const PAGE_BYTES: u64 = 8192;
/// Far more than a segment has.
const MAX_FILE_BYTES: u64 = 64 << 30;

/// One backup of a chain.
#[derive(Debug)]
pub(super) struct Layer {
    pub parts: Parts,
    /// Its files and folders. A full backup need not have this list.
    pub listed: BTreeMap<PathBuf, Stored>,
}

/// The newest backup comes first, and a full one last.
#[derive(Debug)]
pub(super) struct Deltas(pub Vec<Layer>);

impl Deltas {
    /// The backups that hold bytes of a file, the newest first. The last has the whole file.
    fn holders(&self, path: &Path) -> io::Result<Vec<(&Layer, FileSpan)>> {
        let mut holders = Vec::new();
        for (age, layer) in self.0.iter().enumerate() {
            let stored = layer.listed.get(path).copied();
            if stored == Some(Stored::Skipped) {
                continue;
            }
            let file = layer.parts.find(path).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound if age > 0 || stored.is_some() => missing(layer, path),
                _ => error,
            })?;
            holders.push((layer, file));
            if stored != Some(Stored::Increment) {
                return Ok(holders);
            }
        }
        Err(missing(&self.0[self.0.len() - 1], path))
    }

    /// The files that the newest backup lists and that no part holds. The relations among them are
    /// reported when they are read.
    pub fn missing_files(&self) -> Problems {
        let mut problems = Problems::default();
        if self.0.iter().any(|layer| layer.parts.has_lost_members()) {
            return problems;
        }
        let is_folder = |path: &Path| self.0.iter().any(|layer| layer.parts.list(path).is_ok());
        for path in self.0[0].listed.keys() {
            if let Err(error) = self.holders(path)
                && ProblemKind::of_io(&error) == ProblemKind::Missing
                && !is_folder(path)
            {
                problems.push(
                    Problem::of_file(self.full_path(path), error).of_kind(ProblemKind::Missing),
                );
            }
        }
        problems
    }
}

fn missing(layer: &Layer, path: &Path) -> io::Error {
    let path = layer.parts.full_path(path);
    Fault::error(
        ProblemKind::Missing,
        format!("{} is in no part, but files_metadata.json lists it", path.display()),
    )
}

/// Cuts or extends `older` to the increment's length, and lays the increment's pages over it.
pub(crate) fn apply(older: &FileSpan, increment: &FileSpan) -> io::Result<FileSpan> {
    let invalid = || Fault::error(ProblemKind::Archive, "its increment is not valid");
    let head = increment.read(0..FIXED_BYTES)?;
    let (size, count) =
        head.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).ok_or_else(invalid)?;
    let (size, count) = (u64::from_le_bytes(*size), count.try_into().map_err(|_| invalid())?);
    let count = u64::from(u32::from_le_bytes(count));
    let pages_start = FIXED_BYTES + 4 * count;
    if size > MAX_FILE_BYTES
        || count > size.div_ceil(PAGE_BYTES)
        || increment.size() != pages_start + count * PAGE_BYTES
    {
        return Err(invalid());
    }
    let mut splice = Splice::new();
    for (number, at) in increment.read(FIXED_BYTES..pages_start)?.as_chunks().0.iter().zip(0..) {
        let start = u64::from(u32::from_le_bytes(*number)) * PAGE_BYTES;
        if !(splice.size()..size).contains(&start) {
            return Err(invalid());
        }
        splice.push(older, splice.size()..start);
        let page = pages_start + at * PAGE_BYTES;
        splice.push(increment, page..page + PAGE_BYTES.min(size - start));
    }
    splice.push(older, splice.size()..size);
    Ok(splice.finish())
}

impl Sealed for Deltas {}

impl Files for Deltas {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        let mut files = self.holders(path)?.into_iter().rev().map(|(_, file)| file);
        let whole = files.next().expect("the last holder has the whole file");
        files.try_fold(whole, |older, increment| apply(&older, &increment))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let Layer { parts, listed } = &self.0[0];
        let within = listed
            .range(directory.to_owned()..)
            .map_while(|(path, _)| path.strip_prefix(directory).ok());
        let mut names: Vec<_> =
            within.filter_map(|rest| Some(rest.iter().next()?.to_owned())).collect();
        match parts.list(directory) {
            Ok(stored) => names.extend(stored),
            Err(error) if names.is_empty() && !listed.contains_key(directory) => return Err(error),
            Err(_) => {}
        }
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.0[0].parts.full_path(path)
    }

    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        self.0.iter().try_for_each(|layer| {
            let is_here = |path: &&PathBuf| {
                let holders = self.holders(path).unwrap_or_default();
                holders.iter().any(|(holder, _)| std::ptr::eq(*holder, layer))
            };
            layer.parts.prefetch(&Vec::from_iter(paths.iter().filter(is_here).cloned()), options)
        })
    }
}
