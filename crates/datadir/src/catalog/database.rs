//! Databases and tablespaces, and what is kept from their catalogs.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use pagefile::release::{DEFAULT_TABLESPACE, GLOBAL_TABLESPACE, Release};
use pagefile::{Collation, Files, Findings, Oid};

use super::cache::CatalogCache;
use crate::Encoding;

/// A row of `pg_database`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Database {
    /// The database's OID.
    pub oid: Oid,
    /// The database's name.
    pub name: String,
    /// The encoding of the database's text, including the names in its catalogs.
    pub encoding: Encoding,
    /// The default tablespace of the database's relations.
    pub tablespace: Arc<Tablespace>,
    /// Whether clients may connect: `datallowconn`.
    pub allows_connections: bool,
    /// Whether a `DROP DATABASE` was interrupted. If so, any of the database's files may be
    /// missing.
    pub is_half_dropped: bool,
    /// The bytes of the name as they are stored in `pg_database`. A client must send these bytes to
    /// connect.
    pub raw_name: Box<[u8]>,
    /// The default collation, or `None` if its columns cannot be read.
    pub collation: Option<Arc<Collation>>,
    pub(crate) cache: Arc<CatalogCache>,
    pub(crate) shared: Arc<SharedCatalogs>,
}

/// A cluster's databases.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Databases {
    /// The databases that could be read, ordered by name.
    pub list: Vec<Arc<Database>>,
    /// The problems in the shared catalogs.
    pub findings: Findings,
}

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
        let directory = release.tablespace_directory(oid);
        let error = files
            .list(&directory)
            .err()
            .filter(|_| ![DEFAULT_TABLESPACE, GLOBAL_TABLESPACE].contains(&oid));
        let unreachable =
            error.map(|error| format!("{}: {error}", files.full_path(&directory).display()));
        Arc::new(Self { oid, name, unreachable, directory })
    }

    pub(crate) fn directory_of(&self, database: Oid) -> PathBuf {
        match self.oid {
            GLOBAL_TABLESPACE => self.directory.clone(),
            _ => self.directory.join(database.to_string()),
        }
    }
}

/// The data from the shared catalogs that all databases need.
#[derive(Debug)]
pub(crate) struct SharedCatalogs {
    pub map: RelationMap,
    pub tablespaces: HashMap<Oid, Arc<Tablespace>>,
}

impl SharedCatalogs {
    /// Returns the tablespace with this OID. If it has no row in `pg_tablespace`, its OID serves as
    /// its name.
    pub fn tablespace(&self, oid: Oid, files: &dyn Files, release: &Release) -> Arc<Tablespace> {
        let known = self.tablespaces.get(&oid).cloned();
        known.unwrap_or_else(|| Tablespace::new(oid, oid.to_string(), files, release))
    }
}

/// Maps the OID of a relation to its filenode.
pub(crate) type RelationMap = HashMap<Oid, Oid>;
