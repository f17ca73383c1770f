//! Tablespaces, and their folders within a data directory.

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
    /// Its number.
    pub oid: Oid,
    /// Its name.
    pub name: String,
    /// Why its files cannot be reached, if they cannot.
    pub unreachable: Option<String>,
    /// Within the data directory: `base`, `global`, or this version's folder under `pg_tblspc`.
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
        // `pg_upgrade` leaves the folders of older versions beside this one.
        _ => Path::new("pg_tblspc").join(oid.to_string()).join(release.tablespace_folder()),
    }
}
