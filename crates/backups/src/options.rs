//! How to open a backup.

use std::path::PathBuf;

use pagefile::{Oid, ScanOptions};

/// How to open a [`Backup`](crate::Backup).
#[derive(Clone, Debug)]
pub struct Options {
    /// How to read compressed archives in the pass that finds their members.
    pub scan: ScanOptions,
    /// Whether to refuse a compressed archive.
    pub random_access: bool,
    /// From where the copy says that a tablespace is, to where it is.
    pub mappings: Vec<(PathBuf, PathBuf)>,
    /// Whether the WAL may be needed.
    pub wants_wal: bool,
    /// The relations that will be read before the others.
    pub catalogs: Catalogs,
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
