//! Databases and tablespaces, and what is kept from their catalogs.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use pagefile::release::{DEFAULT_TABLESPACE, GLOBAL_TABLESPACE, Release};
use pagefile::{Files, Findings, KeyType, Oid};

use super::by_key::ByKey;
use super::schema::{CatalogRow, PgCollation, PgDatabase, VariableColumn};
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
    pub(crate) locale: Option<Locale>,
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

/// The values of `collprovider` for the C library and for the built-in provider.
const LIBC: u8 = b'c';
const BUILTIN: u8 = b'b';

/// The locale by which a database or a collation sorts.
#[derive(Clone, Debug)]
pub(crate) struct Locale {
    pub name: String,
    pub is_bytewise: bool,
}

impl Locale {
    pub fn of_database(row: CatalogRow<'_>, columns: &PgDatabase) -> Option<Self> {
        let provider = columns.datlocprovider.map_or(Some(LIBC), |column| row.get(column))?;
        let other = columns.datlocale.as_ref().or(columns.daticulocale.as_ref());
        Self::read(row, provider, &columns.datcollate, other)
    }

    pub fn of_collation(row: CatalogRow<'_>, columns: &PgCollation) -> Option<Self> {
        let other = columns.colllocale.as_ref().or(columns.colliculocale.as_ref());
        Self::read(row, row.get(columns.collprovider)?, &columns.collcollate, other)
    }

    /// Since PostgreSQL 15, providers other than the C library store their locale in a separate
    /// column.
    fn read(
        row: CatalogRow<'_>,
        provider: u8,
        libc: &VariableColumn,
        other: Option<&VariableColumn>,
    ) -> Option<Self> {
        let name = row.text(other.filter(|_| provider != LIBC).unwrap_or(libc))?;
        // All locales of the built-in provider sort by code point. The C library's C.UTF-8 does
        // that only in some versions of the library.
        let is_bytewise = matches!((provider, name), (BUILTIN, _) | (LIBC, b"C" | b"POSIX"));
        Some(Self { name: String::from_utf8_lossy(name).into(), is_bytewise })
    }
}

/// The catalogs that describe the keys of indexes. Each is read when it is first needed.
#[derive(Default)]
pub(crate) struct CatalogCache {
    /// The file of each of these catalogs by its OID, or `None` if one cannot be found.
    pub files: Cached<Option<HashMap<Oid, PathBuf>>>,
    pub classes: Cached<ByKey<Oid, OperatorClass>>,
    /// The name of each collation, or `None` if it sorts byte by byte.
    pub collations: Cached<ByKey<Oid, Option<Box<str>>>>,
    pub nondeterministic_collations: Cached<ByKey<Oid, ()>>,
    pub types: Cached<ByKey<Oid, Box<str>>>,
    pub equal_image_functions: Cached<ByKey<Family, Oid>>,
    pub constraint_indexes: Cached<ByKey<Oid, ()>>,
}

/// The rows are left out, because they would flood the debug output of every `Entry`.
impl fmt::Debug for CatalogCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CatalogCache").finish_non_exhaustive()
    }
}

/// The rows of a catalog, with the findings from reading it.
pub(crate) type Cached<T> = OnceLock<(T, Findings)>;

/// An operator family and the type that it is used for.
pub(crate) type Family = (Oid, Oid);

pub(crate) struct OperatorClass {
    pub family: Family,
    pub order: ClassOrder,
}

pub(crate) enum ClassOrder {
    /// A built-in class of this type. The flag tells whether the order depends on the collation.
    Known(KeyType, bool),
    /// The default class of some other type.
    Default,
    /// Any other class, with its name.
    Other(Box<str>),
}
