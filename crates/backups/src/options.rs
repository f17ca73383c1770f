//! How to open a backup.

use std::path::PathBuf;

use pagefile::{Oid, ScanOptions};

use crate::error::Note;
use crate::storage::Storage;

/// How to open a [`Backup`](crate::Backup).
#[derive(Clone, Debug)]
pub struct Options {
    /// What finds the files. Ask it for its [failure](Storage::failure) before reporting damage.
    pub storage: Storage,
    /// How to read compressed archives in the pass that finds their members.
    pub scan: ScanOptions,
    /// Whether to refuse a compressed archive. Files that are compressed one by one are then unpacked
    /// to temporary space when they are first read.
    pub random_access: bool,
    /// From where the copy says that a tablespace is, to where it is.
    pub mappings: Vec<(PathBuf, PathBuf)>,
    /// Whether the WAL may be needed.
    pub wants_wal: bool,
    /// The relations that will be read before the others.
    pub catalogs: Catalogs,
}

impl Options {
    /// For a backup that holds its own tablespaces, and so has no use for a mapping.
    pub(crate) fn unused_mappings(&self) -> Vec<Note> {
        self.mappings.iter().map(|(old, _)| Note::UnusedMapping(old.clone())).collect()
    }
}

/// How to tell the files of the catalogs, so that the first pass over a compressed archive can copy
/// them.
#[derive(Clone, Copy, Debug)]
pub struct Catalogs {
    /// The names of their files, until they are rewritten.
    pub filenodes: &'static [Oid],
    /// Whether a file with this first page is probably one that was rewritten.
    pub looks_like_one: fn(&[u8]) -> bool,
}
