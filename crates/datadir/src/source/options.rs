//! The options for opening a backup.

use std::path::PathBuf;

use pagefile::{Oid, ScanOptions};

use crate::source::error::Note;
use crate::source::storage::Storage;

/// The options for opening a [`Backup`](crate::source::Backup).
#[derive(Clone, Debug)]
pub struct Options {
    /// The storage that holds the files. Check [`Storage::failure`] before reporting damage.
    pub storage: Storage,
    /// The options for the first pass over compressed archives.
    pub scan: ScanOptions,
    /// Whether the caller needs random access. A compressed archive is then refused, and a file
    /// that is compressed by itself is unpacked to temporary space when it is first read.
    pub random_access: bool,
    /// The tablespace mappings, each from the path that the copy records to the real path.
    pub mappings: Vec<(PathBuf, PathBuf)>,
    /// Whether the WAL may be needed.
    pub wants_wal: bool,
    /// The catalogs, which are read before any other relation.
    pub catalogs: Catalogs,
}

impl Options {
    /// Returns a note for each mapping. This is for backups that hold their own tablespaces.
    pub(crate) fn unused_mappings(&self) -> Vec<Note> {
        self.mappings.iter().map(|(old, _)| Note::UnusedMapping(old.clone())).collect()
    }
}

/// Describes the files of the catalogs, so that the first pass over a compressed archive can copy
/// them to temporary space.
#[derive(Clone, Copy, Debug)]
pub struct Catalogs {
    /// The file numbers that the catalogs have until they are rewritten.
    pub filenodes: &'static [Oid],
    /// Returns whether a file with this first page is probably a rewritten catalog.
    pub looks_like_one: fn(&[u8]) -> bool,
}
