//! Maps paths within a data directory to tablespaces, databases and relations, and back.

use std::path::{Path, PathBuf};

use pagefile::format::two_phase;
use pagefile::release::{DEFAULT_TABLESPACE, GLOBAL_TABLESPACE, Release};
use pagefile::{FileName, ForkKind, MajorVersion, Oid};

use crate::record::DatabaseDir;

/// The kinds of directories whose contents the WAL can change.
#[derive(Clone, Copy, Debug)]
pub(super) enum DirectoryKind {
    Root,
    Database(DatabaseDir),
    /// The directory that holds the databases of a tablespace.
    Databases(Oid),
    /// `pg_tblspc/OID`.
    Tablespace(Oid),
    /// `pg_tblspc`.
    Tablespaces,
    Prepared,
    Other,
}

/// Builds and classifies paths. The paths within a tablespace depend on the version.
#[derive(Debug)]
pub(crate) struct Paths {
    /// `TABLESPACE_VERSION_DIRECTORY`.
    pub(super) version_directory: String,
    release: &'static Release,
}

/// Parses an OID only in the form in which the server writes it, so that no file has two names.
fn oid(name: &str) -> Option<Oid> {
    name.parse().ok().filter(|_| !name.starts_with(['0', '+']))
}

impl Paths {
    pub fn new(version: MajorVersion) -> Self {
        let release = Release::nearest(version);
        Self { version_directory: release.tablespace_folder(), release }
    }

    pub(super) fn kind_of(&self, path: &Path) -> DirectoryKind {
        let names = path.iter().map(|name| name.to_str().unwrap_or_default());
        let names: Vec<_> = names.filter(|&name| name != ".").collect();
        let database = |tablespace, name| {
            Some(DirectoryKind::Database(DatabaseDir { tablespace, database: oid(name)? }))
        };
        let kind = match names[..] {
            [] => Some(DirectoryKind::Root),
            ["global"] => Some(DirectoryKind::Database(DatabaseDir {
                tablespace: GLOBAL_TABLESPACE,
                database: 0,
            })),
            ["base"] => Some(DirectoryKind::Databases(DEFAULT_TABLESPACE)),
            ["base", name] => database(DEFAULT_TABLESPACE, name),
            [two_phase::DIRECTORY] => Some(DirectoryKind::Prepared),
            ["pg_tblspc"] => Some(DirectoryKind::Tablespaces),
            ["pg_tblspc", space] => oid(space).map(DirectoryKind::Tablespace),
            ["pg_tblspc", _, version, ..] if version != self.version_directory => None,
            ["pg_tblspc", space, _] => oid(space).map(DirectoryKind::Databases),
            ["pg_tblspc", space, _, name] => oid(space).and_then(|space| database(space, name)),
            _ => None,
        };
        kind.unwrap_or(DirectoryKind::Other)
    }

    /// Follows `GetDatabasePath`.
    pub fn of_database(&self, dir: DatabaseDir) -> PathBuf {
        let top = self.release.tablespace_directory(dir.tablespace);
        if dir.tablespace == GLOBAL_TABLESPACE { top } else { top.join(dir.database.to_string()) }
    }
}

/// One segment of one fork of a relation that is not temporary.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RelationFile {
    pub filenode: Oid,
    pub fork: ForkKind,
    pub segment: u32,
}

impl RelationFile {
    pub fn parse(name: &str) -> Option<Self> {
        let FileName { main, fork, segment } = FileName::parse(name)?;
        Some(Self { filenode: oid(main)?, fork, segment })
    }

    pub fn name(self) -> PathBuf {
        let first = self.fork.path(self.filenode.to_string().as_ref());
        if self.segment > 0 { first.with_extension(self.segment.to_string()) } else { first }
    }
}
