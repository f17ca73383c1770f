//! Tablespaces, and their directories within a data directory.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::release::Release;
use pagefile::{Files, Oid};

pub(crate) const DEFAULT: Oid = 1663;
pub(crate) const GLOBAL: Oid = 1664;

/// A row of `pg_tablespace`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tablespace {
    /// The tablespace's OID.
    pub oid: Oid,
    /// The tablespace's name.
    pub name: String,
    /// If the tablespace's directory cannot be read, the reason.
    pub unreachable: Option<String>,
    /// The path relative to the data directory: `base`, `global`, or this version's directory under
    /// `pg_tblspc`.
    pub(crate) directory: PathBuf,
}

impl Tablespace {
    pub(crate) fn new(oid: Oid, name: String, files: &dyn Files, release: &Release) -> Arc<Self> {
        let directory = directory(oid, release);
        let error = files.list(&directory).err().filter(|_| ![DEFAULT, GLOBAL].contains(&oid));
        let unreachable =
            error.map(|error| format!("{}: {error}", files.full_path(&directory).display()));
        Arc::new(Self { oid, name, unreachable, directory })
    }

    pub(crate) fn directory_of(&self, database: Oid) -> PathBuf {
        match self.oid {
            GLOBAL => self.directory.clone(),
            _ => self.directory.join(database.to_string()),
        }
    }
}

pub(crate) fn directory(oid: Oid, release: &Release) -> PathBuf {
    match oid {
        DEFAULT => "base".into(),
        GLOBAL => "global".into(),
        // `pg_upgrade` leaves the directories of older versions next to this one.
        _ => Path::new("pg_tblspc").join(oid.to_string()).join(release.tablespace_folder()),
    }
}
