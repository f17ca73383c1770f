//! Presents a full WAL-G backup and the deltas that are based on it as one [`Files`].
//!
//! A delta lists each file as skipped, whole or incremented. An increment has a header with the
//! file's length and the numbers of the changed blocks, followed by the pages of those blocks.
//!
//! The JSON files that hold these lists are never compressed or encrypted.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, BufReader, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use pagefile::span::{Fault, Splice};
use pagefile::{FileSpan, Files, ProblemKind, Problems, ScanOptions};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::error::io_problem;
use crate::source::packing::Packing;
use crate::source::paths::distinct;
use crate::source::tar::Parts;

const MAGIC: &[u8] = b"wi1\x55";
const FIXED_BYTES: u64 = 16;
const PAGE_BYTES: u64 = 8192;
/// This is far more than the usual segment size of 1 GB.
const MAX_FILE_BYTES: u64 = 64 << 30;

/// One backup of a chain.
#[derive(Debug)]
pub(super) struct DeltaBackup {
    pub parts: Parts,
    pub packing: Packing,
    /// The files and folders that the backup lists. A full backup may have no such list.
    pub listed: BTreeMap<PathBuf, FileForm>,
}

/// The backups of a chain, from the newest to the full one.
#[derive(Debug)]
pub(super) struct Deltas(pub Vec<Arc<DeltaBackup>>);

impl Deltas {
    /// Returns the backups that hold a part of the file, newest first. The last one has the whole
    /// file, and the others have increments.
    fn versions(&self, path: &Path) -> io::Result<Vec<(&DeltaBackup, FileSpan)>> {
        let mut versions = Vec::new();
        for (age, layer) in self.0.iter().enumerate() {
            let stored = layer.listed.get(path).copied();
            if stored == Some(FileForm::Skipped) {
                continue;
            }
            let file = layer.parts.find(path).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound if age > 0 || stored.is_some() => missing(layer, path),
                _ => error,
            })?;
            versions.push((&**layer, file));
            if stored != Some(FileForm::Increment) {
                return Ok(versions);
            }
        }
        Err(missing(&self.0[self.0.len() - 1], path))
    }

    /// Returns a problem for each file that the newest backup lists but no part holds. If a part is
    /// damaged, that is reported instead.
    pub fn missing_files(&self) -> Problems {
        let mut problems = Problems::default();
        if self.0.iter().any(|layer| layer.parts.loss.is_some()) {
            return problems;
        }
        let is_folder = |path: &Path| self.0.iter().any(|layer| layer.parts.list(path).is_ok());
        for path in self.0[0].listed.keys().filter(|it| it.iter().count() <= Parts::MAX_DEPTH) {
            if let Err(error) = self.versions(path)
                && ProblemKind::of_io(&error) == ProblemKind::Missing
                && !is_folder(path)
            {
                problems.push(io_problem(self.full_path(path), &error));
            }
        }
        problems
    }
}

fn missing(layer: &DeltaBackup, path: &Path) -> io::Error {
    let path = layer.parts.full_path(path);
    let why = format!("{} is not in any part, but files_metadata.json lists it", path.display());
    Fault::error(ProblemKind::Missing, why)
}

/// Truncates or extends `older` to the length in the increment, and replaces the changed pages.
pub(crate) fn apply_increment(older: &FileSpan, increment: &FileSpan) -> io::Result<FileSpan> {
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

impl Files for Deltas {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        let mut files = self.versions(path)?.into_iter().rev().map(|(_, file)| file);
        let whole = files.next().expect("the last holder has the whole file");
        files.try_fold(whole, |older, increment| apply_increment(&older, &increment))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let DeltaBackup { parts, listed, .. } = &*self.0[0];
        let later = listed.range(directory.to_owned()..);
        let within = later.map_while(|(path, _)| path.strip_prefix(directory).ok());
        let mut names = Vec::from_iter(within.filter_map(|it| Some(it.iter().next()?.to_owned())));
        match parts.list(directory) {
            Ok(stored) => names.extend(stored),
            Err(error) if names.is_empty() && !listed.contains_key(directory) => return Err(error),
            Err(_) => {}
        }
        Ok(distinct(names))
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.0[0].parts.full_path(path)
    }

    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        self.0.iter().try_for_each(|layer| {
            let is_here = |path: &&PathBuf| {
                let versions = self.versions(path).unwrap_or_default();
                versions.iter().any(|(holder, _)| std::ptr::eq(*holder, &**layer))
            };
            layer.parts.prefetch(&Vec::from_iter(paths.iter().filter(is_here).cloned()), options)
        })
    }
}

/// This is enough for about five million files.
pub(super) const MAX_JSON_BYTES: u64 = 1 << 30;

/// The contents of `NAME_backup_stop_sentinel.json`, which WAL-G writes when the backup is
/// finished.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Sentinel {
    pub start_time: Option<String>,
    pub finish_time: Option<String>,
    pub delta_from: Option<String>,
    /// The size of the cluster in bytes. Old versions of WAL-G record only `uncompressed_size`.
    pub data_catalog_size: Option<u64>,
    pub uncompressed_size: Option<u64>,
    pub compressed_size: Option<u64>,
    #[serde(default)]
    pub files_metadata_disabled: bool,
}

/// The contents of `metadata.json`. Old versions of WAL-G record the times only there.
#[derive(Deserialize)]
pub(super) struct Times {
    pub start_time: Option<String>,
    pub finish_time: Option<String>,
}

/// The contents of `files_metadata.json`. Old versions of WAL-G have these fields in the sentinel.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct FilesMetadata {
    files: Option<BTreeMap<String, Flags>>,
    tar_file_sets: Option<BTreeMap<String, IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Flags {
    is_incremented: bool,
    is_skipped: bool,
}

/// The form in which a backup stores a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileForm {
    Whole,
    Increment,
    /// The file has not changed, so it comes from the parent.
    Skipped,
}

pub(crate) fn read_json<T: DeserializeOwned>(input: impl Read) -> io::Result<T> {
    Ok(serde_json::from_reader(BufReader::with_capacity(64 << 10, input))?)
}

impl FilesMetadata {
    /// Returns the files by their paths within the data directory, and the names of the parts.
    /// These names are only looked up in lists, so they cannot lead out of the repository.
    pub fn into_lists(self) -> (BTreeMap<PathBuf, FileForm>, BTreeSet<String>) {
        let file = |(name, flags): (String, Flags)| {
            let path = PathBuf::from(name);
            let path = path.components().filter(|it| matches!(it, Component::Normal(_))).collect();
            match flags {
                Flags { is_skipped: true, .. } => (path, FileForm::Skipped),
                Flags { is_incremented: true, .. } => (path, FileForm::Increment),
                _ => (path, FileForm::Whole),
            }
        };
        let parts = self.tar_file_sets.unwrap_or_default().into_keys().collect();
        (self.files.unwrap_or_default().into_iter().map(file).collect(), parts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_increment_may_describe_a_file_of_64_gigabytes() {
        let apply_increment = |size: u64| {
            let increment = [MAGIC, &size.to_le_bytes(), &[0; 4]].concat();
            apply_increment(&FileSpan::from_bytes(Vec::new()), &FileSpan::from_bytes(increment))
        };
        assert_eq!(apply_increment(64 << 30).unwrap().size(), 64 << 30);
        assert_eq!(
            apply_increment(65 << 30).unwrap_err().to_string(),
            "its increment is not valid"
        );
    }
}
