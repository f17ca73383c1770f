//! The catalogs of one database.

pub(crate) mod by_key;
mod files;
mod index_facts;
mod link;
mod locale;
pub(crate) mod options;
mod orders;
mod parse;
mod paths;
pub(crate) mod schema;

use std::path::Path;
use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::release::catalogs::{
    PG_AM, PG_ATTRIBUTE, PG_CLASS, PG_INDEX, PG_INHERITS, PG_NAMESPACE,
};
use pagefile::{Findings, ProblemKind, ScanOptions};

use self::by_key::ByKey;

use self::link::{Name, Unlinked};
pub(crate) use self::locale::Locale;
pub(crate) use self::orders::OrderCache;
use self::parse::Parser;
use self::paths::RelationPaths;
use self::schema::Schema;
use crate::rows::Reader;
use crate::{DataDir, Database, Entry, Kind};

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
        let mut reader = Reader::new(self, options);
        let home = database.tablespace.directory_of(database.oid);
        let mut entries = Vec::new();
        if let Some(why) = &database.tablespace.unreachable {
            let message = format!("its tablespace cannot be reached: {why}");
            reader.findings.problems.push(reader.problem(&home, ProblemKind::Tablespace, message));
        } else if let Some(map) = reader.map(&home) {
            let paths = RelationPaths { dir: self, database, map };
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
    reader: &mut Reader<'_>,
    paths: &RelationPaths<'_>,
    columns: Columns,
) -> Result<Option<Unlinked>, Error> {
    let (release, encoding) = (paths.dir.release, paths.database.encoding);
    let Schema { pg_namespace, pg_am, pg_inherits, .. } = Schema::of(release.major);
    let parser = Parser::new(release, encoding);
    let classes = reader.rows(&PG_CLASS, &paths.of_pg_class(), |row| parser.class(row))?;
    let [Some(schemas), Some(methods), Some(indexes), Some(inherits), Some(attributes)] =
        [PG_NAMESPACE, PG_AM, PG_INDEX, PG_INHERITS, PG_ATTRIBUTE]
            .map(|catalog| paths.of_catalog(catalog.oid, &classes))
    else {
        if reader.findings == Findings::default() {
            reader.inconsistency(
                &paths.of_pg_class(),
                "pg_class has no rows for some of the other catalogs",
            );
        }
        return Ok(None);
    };

    let mut names = |catalog, path: &Path, columns| {
        let rows = reader.names(catalog, path, columns, |name| Name {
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

    let read_columns = |reader: &mut Reader<'_>| {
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
