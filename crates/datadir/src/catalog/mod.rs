//! Reads the shared catalogs, and the catalogs of one database.

mod by_key;
mod cache;
pub(crate) mod collations;
pub(crate) mod database;
pub(crate) mod entry;
mod expressions;
mod link;
mod orders;
mod parse;
mod paths;
pub(crate) mod rows;
pub(crate) mod schema;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::release::catalogs::{
    PG_AM, PG_ATTRIBUTE, PG_CLASS, PG_DATABASE, PG_INDEX, PG_INHERITS, PG_NAMESPACE, PG_TABLESPACE,
};
use pagefile::release::{DEFAULT_TABLESPACE, GLOBAL_TABLESPACE};
use pagefile::{Findings, ProblemKind, ScanOptions};

use self::by_key::ByKey;
use self::database::SharedCatalogs;
use self::link::{DecodedName, Unlinked};
use self::paths::RelationPaths;
use self::rows::CatalogReader;
use self::schema::{CatalogRow, Schema};
use crate::{DataDir, Database, Databases, Encoding, Entry, Kind, Tablespace};

/// `DATCONNLIMIT_INVALID_DB`, which `DROP DATABASE` stores before it removes any file.
const HALF_DROPPED: i32 = -2;
/// With fewer relations than this, starting a thread takes about as long as reading `pg_index`.
const MIN_RELATIONS_FOR_THREAD: usize = 1000;

/// Selects the relations whose columns are read. `pg_attribute` is the largest catalog, and few
/// jobs need it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Columns {
    /// Read no columns.
    None,
    /// Read the columns of indexes.
    OfIndexes,
    /// Read the columns of every relation.
    All,
}

/// The relations of one database.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Catalog {
    /// The relations that could be read, including the shared catalogs, ordered by OID.
    pub entries: Vec<Arc<Entry>>,
    /// The problems in the catalogs. If there is any finding, entries may be missing.
    pub findings: Findings,
}

impl DataDir {
    /// Reads the shared catalogs.
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened with these options. Damage is not an error: it is
    /// reported in [`Databases::findings`].
    pub fn databases(&self, options: &ScanOptions) -> Result<Databases, Error> {
        let (mut reader, global) = (CatalogReader::new(self, options), Path::new("global"));
        let Some(map) = reader.map(global) else {
            return Ok(Databases { list: Vec::new(), findings: reader.findings });
        };
        let path = |oid| global.join(map.get(&oid).unwrap_or(&oid).to_string());
        let (database_path, tablespace_path) = (path(PG_DATABASE.oid), path(PG_TABLESPACE.oid));
        self.announce(vec![database_path.clone(), tablespace_path.clone()], options);
        // A name in a shared catalog has the encoding of the database in which it was created. That
        // database is not known, so assume UTF-8.
        let pg_tablespace = &Schema::of(self.release.major).pg_tablespace;
        let columns = (pg_tablespace.oid, pg_tablespace.spcname);
        let names = reader
            .names(&PG_TABLESPACE, &tablespace_path, columns, |it| Encoding::UTF8.decode(it))?;
        let built_in = [(DEFAULT_TABLESPACE, "pg_default"), (GLOBAL_TABLESPACE, "pg_global")];
        let built_in = built_in.into_iter().map(|(oid, name)| (oid, name.to_owned()));
        let tablespaces = built_in
            .chain(names.into_rows())
            .map(|(oid, name)| (oid, Tablespace::new(oid, name, &*self.files, self.release)))
            .collect();
        let shared = Arc::new(SharedCatalogs { map, tablespaces });

        let parse = |row: CatalogRow<'_>| self.database(row, &shared).map(|it| Some((it.oid, it)));
        let rows = reader.rows(&PG_DATABASE, &database_path, parse)?;
        if rows.is_empty() && reader.findings.problems.is_empty() {
            reader.inconsistency(&database_path, "pg_database has no rows");
        }
        let mut list: Vec<_> = rows.into_rows().map(|(_, database)| Arc::new(database)).collect();
        list.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Databases { list, findings: reader.findings })
    }

    /// Lets an object store fetch these catalogs at the same time, and with them the status of the
    /// latest transactions. Any error is met again when they are read.
    fn announce(&self, mut paths: Vec<PathBuf>, options: &ScanOptions) {
        let status = Path::new("pg_xact");
        paths.extend(self.files.list(status).into_iter().flatten().max().map(|it| status.join(it)));
        _ = self.files.prefetch(&paths, options);
    }

    fn database(&self, row: CatalogRow<'_>, shared: &Arc<SharedCatalogs>) -> Option<Database> {
        let pg_database = &Schema::of(self.release.major).pg_database;
        let name = row.name(pg_database.datname)?;
        let encoding = Encoding(row.get(pg_database.encoding)?);
        let tablespace = row.get(pg_database.dattablespace)?;
        Some(Database {
            oid: row.get(pg_database.oid)?,
            name: str::from_utf8(name).map_or_else(|_| encoding.decode(name), str::to_owned),
            raw_name: name.into(),
            encoding,
            tablespace: shared.tablespace(tablespace, &*self.files, self.release),
            allows_connections: row.get(pg_database.datallowconn)?,
            is_half_dropped: row.get(pg_database.datconnlimit)? == HALF_DROPPED,
            collation: collations::of_database(row, self.release, encoding).map(Arc::new),
            cache: Arc::default(),
            shared: Arc::clone(shared),
        })
    }

    /// Reads a database's catalogs.
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened with these options. Damage is not an error: it is
    /// reported in [`Catalog::findings`].
    pub fn catalog(
        &self,
        database: &Arc<Database>,
        columns: Columns,
        options: &ScanOptions,
    ) -> Result<Catalog, Error> {
        let mut reader = CatalogReader::new(self, options);
        let home = database.tablespace.directory_of(database.oid);
        let mut entries = Vec::new();
        // Until a catalog is rewritten, its file is named after its OID.
        let catalogs = [PG_CLASS, PG_NAMESPACE, PG_AM, PG_INDEX, PG_INHERITS].into_iter();
        let catalogs = catalogs.chain((columns != Columns::None).then_some(PG_ATTRIBUTE));
        let names = catalogs.map(|it| it.oid.to_string()).chain(["pg_filenode.map".to_owned()]);
        self.announce(names.map(|name| home.join(name)).collect(), options);
        if let Some(why) = &database.tablespace.unreachable {
            let message = format!("its tablespace cannot be reached: {why}");
            reader.findings.problems.push(reader.problem(&home, ProblemKind::Tablespace, message));
        } else if let Some(paths) = RelationPaths::read(&mut reader, database) {
            // With many relations, listing the directory takes as long as reading the catalogs.
            let (unlinked, listing) =
                reader.join(true, |it| read(it, &paths, columns), |it| it.list(&home));
            if let Some(unlinked) = unlinked? {
                entries = unlinked.link(&mut reader, &paths, listing);
            }
        }
        Ok(Catalog { entries, findings: reader.findings })
    }
}

/// Returns `None` if the catalogs are so damaged that no relation can be named.
fn read(
    reader: &mut CatalogReader<'_>,
    paths: &RelationPaths<'_>,
    columns: Columns,
) -> Result<Option<Unlinked>, Error> {
    let (parser, encoding) = (paths.parser(), paths.database.encoding);
    let Schema { pg_namespace, pg_am, pg_inherits, .. } = parser.schema;
    let classes = reader.rows(&PG_CLASS, &paths.of_pg_class(), |row| parser.class(row))?;
    let [Some(schemas), Some(methods), Some(indexes), Some(inherits), Some(attributes)] =
        [PG_NAMESPACE, PG_AM, PG_INDEX, PG_INHERITS, PG_ATTRIBUTE]
            .map(|catalog| paths.of_catalog(catalog.oid, &classes))
    else {
        if reader.findings == Findings::default() {
            let message = "pg_class has no rows for some of the other catalogs";
            reader.inconsistency(&paths.of_pg_class(), message);
        }
        return Ok(None);
    };

    let mut names = |catalog, path: &Path, columns| {
        let rows = reader.names(catalog, path, columns, |name| DecodedName {
            text: encoding.decode(name).into(),
            raw: encoding.bytes_to_keep(name),
        })?;
        if rows.is_empty() && reader.findings == Findings::default() {
            reader.inconsistency(path, format_args!("{} has no rows", catalog.name));
        }
        Ok::<_, Error>(rows)
    };
    let schemas = names(&PG_NAMESPACE, &schemas, (pg_namespace.oid, pg_namespace.nspname))?;
    let methods = names(&PG_AM, &methods, (pg_am.oid, pg_am.amname))?;
    if schemas.is_empty() || methods.is_empty() {
        return Ok(None);
    }
    let parents = reader.rows(&PG_INHERITS, &inherits, |row| {
        Some(Some(((row.get(pg_inherits.inhrelid)?, row.get(pg_inherits.inhparent)?), ())))
    })?;

    let read_columns = |reader: &mut CatalogReader<'_>| {
        if columns == Columns::None {
            return Ok(ByKey::default());
        }
        let wanted =
            classes.iter().filter(|it| columns == Columns::All || it.1.kind == Kind::Index);
        let wanted: Vec<_> = wanted.map(|(oid, _)| oid).collect();
        let is_wanted = |oid| wanted.binary_search(&oid).is_ok();
        reader.rows(&PG_ATTRIBUTE, &attributes, |row| parser.attribute(row, is_wanted))
    };
    let (indexes, columns) = reader.join(
        columns != Columns::None && classes.len() >= MIN_RELATIONS_FOR_THREAD,
        |reader| reader.rows(&PG_INDEX, &indexes, |row| parser.index(row).map(Some)),
        read_columns,
    );
    Ok(Some(Unlinked { classes, schemas, methods, indexes: indexes?, parents, columns: columns? }))
}
