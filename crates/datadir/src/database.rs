//! The shared catalogs: `pg_database` and `pg_tablespace`.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::release::catalogs::{PG_DATABASE, PG_TABLESPACE};
use pagefile::{Findings, Oid, ScanOptions};

use crate::catalog::schema::{Row, Schema};
use crate::catalog::{Locale, OrderCache};
use crate::relation_map::RelationMap;
use crate::rows::Reader;
use crate::tablespace::{DEFAULT, GLOBAL};
use crate::{DataDir, Encoding, Tablespace};

/// `DATCONNLIMIT_INVALID_DB`, which `DROP DATABASE` stores before it removes any file.
const HALF_DROPPED: i32 = -2;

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
    #[doc(hidden)]
    pub raw_name: Box<[u8]>,
    pub(crate) locale: Option<Locale>,
    pub(crate) orders: Arc<OrderCache>,
    pub(crate) shared: Arc<Shared>,
}

/// The data from the shared catalogs that all databases need.
#[derive(Debug)]
pub(crate) struct Shared {
    pub map: RelationMap,
    tablespaces: HashMap<Oid, Arc<Tablespace>>,
}

impl Shared {
    /// Returns the tablespace with this OID. If it has no row in `pg_tablespace`, its OID serves as
    /// its name.
    pub fn tablespace(&self, dir: &DataDir, oid: Oid) -> Arc<Tablespace> {
        self.tablespaces.get(&oid).cloned().unwrap_or_else(|| dir.tablespace(oid, oid.to_string()))
    }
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

impl DataDir {
    /// Reads the shared catalogs.
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened with these options. Damage is not an error: it is
    /// reported in [`Databases::findings`].
    pub fn databases(&self, options: &ScanOptions) -> Result<Databases, Error> {
        let (mut reader, global) = (Reader::new(self, options), Path::new("global"));
        let Some(map) = reader.map(global) else {
            return Ok(Databases { list: Vec::new(), findings: reader.findings });
        };
        let path = |oid| global.join(map.get(&oid).unwrap_or(&oid).to_string());
        let (database_path, tablespace_path) = (path(PG_DATABASE.oid), path(PG_TABLESPACE.oid));
        // A name in a shared catalog has the encoding of the database in which it was created. That
        // database is not known, so assume UTF-8.
        let pg_tablespace = &Schema::of(self.release.major).pg_tablespace;
        let columns = (pg_tablespace.oid, pg_tablespace.spcname);
        let names = reader
            .names(&PG_TABLESPACE, &tablespace_path, columns, |it| Encoding::UTF8.decode(it))?;
        let built_in = [(DEFAULT, "pg_default".to_owned()), (GLOBAL, "pg_global".to_owned())];
        let tablespaces = built_in.into_iter().chain(names.into_rows());
        let tablespaces =
            tablespaces.map(|(oid, name)| (oid, self.tablespace(oid, name))).collect();
        let shared = Arc::new(Shared { map, tablespaces });

        let parse = |row: Row<'_>| self.database(row, &shared).map(|it| Some((it.oid, it)));
        let rows = reader.rows(&PG_DATABASE, &database_path, parse)?;
        if rows.is_empty() && reader.findings.problems.is_empty() {
            reader.inconsistency(&database_path, "pg_database has no rows");
        }
        let mut list: Vec<_> = rows.into_rows().map(|(_, database)| Arc::new(database)).collect();
        list.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Databases { list, findings: reader.findings })
    }

    fn database(&self, row: Row<'_>, shared: &Arc<Shared>) -> Option<Database> {
        let pg_database = &Schema::of(self.release.major).pg_database;
        let name = row.name(pg_database.datname)?;
        let encoding = Encoding::from_id(row.get(pg_database.encoding)?);
        Some(Database {
            oid: row.get(pg_database.oid)?,
            name: str::from_utf8(name).map_or_else(|_| encoding.decode(name), str::to_owned),
            raw_name: name.into(),
            encoding,
            tablespace: shared.tablespace(self, row.get(pg_database.dattablespace)?),
            allows_connections: row.get(pg_database.datallowconn)?,
            is_half_dropped: row.get(pg_database.datconnlimit)? == HALF_DROPPED,
            locale: Locale::of_database(row, pg_database),
            orders: Arc::default(),
            shared: Arc::clone(shared),
        })
    }

    fn tablespace(&self, oid: Oid, name: String) -> Arc<Tablespace> {
        Tablespace::new(oid, name, &*self.files, self.release)
    }
}
