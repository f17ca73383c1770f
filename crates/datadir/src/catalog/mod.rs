//! The catalogs of one database.

mod by_oid;
mod files;
mod link;
mod locale;
pub(crate) mod options;
mod orders;
mod parse;
mod places;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::{Column, Findings, Oid, Problem, ScanOptions, parallel};

use self::by_oid::ByOid;
pub(crate) use self::files::CATALOGS;
use self::link::Unlinked;
pub(crate) use self::locale::Locale;
use self::parse::Parser;
use self::places::Places;
use crate::rows::Reader;
use crate::{DataDir, Database, Entry, Kind};

const PG_ATTRIBUTE: Oid = 1249;
const PG_CLASS: Oid = 1259;
const PG_AM: Oid = 2601;
const PG_INDEX: Oid = 2610;
const PG_INHERITS: Oid = 2611;
const PG_NAMESPACE: Oid = 2615;

/// Whose columns to read. `pg_attribute` is the largest catalog, and few jobs need it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Columns {
    /// Nobody's.
    None,
    /// Those of indexes.
    OfIndexes,
    /// Those of every relation.
    All,
}

/// The relations of one database.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Catalog {
    /// Those that could be read, the shared catalogs among them, ordered by OID.
    pub entries: Vec<Arc<Entry>>,
    /// What is wrong with the catalogs. Any finding can mean that entries are missing.
    pub findings: Findings,
}

impl DataDir {
    /// Reads a database's catalogs.
    ///
    /// # Errors
    /// If a stream cannot be opened with these options. Damage is a finding.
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
            reader.findings.problems.push(Problem::of_file(self.files.full_path(&home), message));
        } else if let Some(map) = reader.map(&home) {
            let places = Places { dir: self, database, map };
            // With many relations, listing the folder takes as long as reading pg_class.
            let (unlinked, listing) = parallel::join(
                options.most_threads(),
                || read(&mut reader, &places, columns),
                || places.list(&home),
            );
            if let Some(unlinked) = unlinked? {
                entries = unlinked.link(&mut reader, &places, (home, listing));
            }
        }
        Ok(Catalog { entries, findings: reader.findings })
    }
}

/// `None` if too little can be read to name anything.
fn read(
    reader: &mut Reader<'_>,
    places: &Places<'_>,
    columns: Columns,
) -> Result<Option<Unlinked>, Error> {
    let encoding = places.database.encoding;
    let parser = Parser::new(places.dir.release, encoding);
    let classes = reader.rows("pg_class", &places.of_pg_class(), |row| parser.class(row))?;
    let classes = ByOid::from(classes);
    let paths = [PG_NAMESPACE, PG_AM, PG_INDEX, PG_INHERITS, PG_ATTRIBUTE];
    let [Some(schemas), Some(methods), Some(indexes), Some(inherits), Some(attributes)] =
        paths.map(|oid| places.of_catalog(oid, &classes))
    else {
        if reader.findings == Findings::default() {
            reader.lacks(&places.of_pg_class(), "pg_class lacks the rows of other catalogs");
        }
        return Ok(None);
    };
    let decode = |name: &[u8]| Arc::from(encoding.decode(name));
    let mut names = |catalog, path: &PathBuf| {
        let rows = reader.names(catalog, path, decode)?;
        if rows.is_empty() && reader.findings == Findings::default() {
            reader.lacks(path, format_args!("{catalog} has no rows"));
        }
        Ok::<_, Error>(rows)
    };
    let (schemas, methods) = (names("pg_namespace", &schemas)?, names("pg_am", &methods)?);
    if schemas.is_empty() || methods.is_empty() {
        return Ok(None);
    }
    let indexes = reader.rows("pg_index", &indexes, |row| parser.index(row).map(Some))?;
    let parents =
        reader.rows("pg_inherits", &inherits, |it| Some(Some((it.u32(0)?, it.u32(4)?))))?;

    let mut described: HashMap<Oid, Vec<Column>> = HashMap::new();
    if columns != Columns::None {
        let is_wanted = |oid: Oid| {
            classes.get(oid).is_some_and(|it| columns == Columns::All || it.kind == Kind::Index)
        };
        let rows =
            reader.rows("pg_attribute", &attributes, |it| parser.attribute(it, is_wanted))?;
        for ((relation, _), column) in rows {
            described.entry(relation).or_default().push(column);
        }
        // With one missing, the values of the others would be sought in the wrong places.
        described.retain(|&oid, columns| {
            classes.get(oid).is_some_and(|it| it.column_count == columns.len())
        });
    }
    Ok(Some(Unlinked {
        classes,
        schemas: schemas.into_iter().collect(),
        methods: methods.into_iter().collect(),
        indexes: indexes.into(),
        parents: parents.into_iter().collect(),
        columns: described,
    }))
}
