//! From an index's operator classes and collations to the order of its keys.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::{
    Column, FIRST_USER_OID, Findings, IndexDescriptor, IndexKey, KeyOrder, KeyType, Oid,
    ScanOptions,
};

use super::parse::Parser;
use super::{Locale, Places};
use crate::rows::{Reader, Row};
use crate::{DataDir, Database, Quoted};

const PG_TYPE: Oid = 1247;
const PG_OPCLASS: Oid = 2616;
const PG_COLLATION: Oid = 3456;
const PG_CATALOG: Oid = 11;
const DEFAULT_COLLATION: Oid = 100;

/// Built-in operator classes have no fixed numbers, so they are known by name. The flag tells
/// whether the collation has a say.
const KNOWN_CLASSES: [(&str, KeyType, bool); 19] = [
    ("bool_ops", KeyType::Bool, false),
    ("int2_ops", KeyType::Int2, false),
    ("int4_ops", KeyType::Int4, false),
    ("int8_ops", KeyType::Int8, false),
    ("oid_ops", KeyType::Oid, false),
    ("float4_ops", KeyType::Float4, false),
    ("float8_ops", KeyType::Float8, false),
    ("date_ops", KeyType::Date, false),
    ("timestamp_ops", KeyType::Timestamp, false),
    ("timestamptz_ops", KeyType::TimestampTz, false),
    ("uuid_ops", KeyType::Uuid, false),
    ("bytea_ops", KeyType::Bytea, false),
    ("text_ops", KeyType::Text, true),
    ("varchar_ops", KeyType::Text, true),
    ("name_ops", KeyType::Text, true),
    ("bpchar_ops", KeyType::PaddedText, true),
    ("text_pattern_ops", KeyType::Text, false),
    ("varchar_pattern_ops", KeyType::Text, false),
    ("bpchar_pattern_ops", KeyType::PaddedText, false),
];

struct OperatorClass {
    name: String,
    is_built_in: bool,
    is_default: bool,
}

/// The rows that one index refers to.
struct Definitions {
    classes: HashMap<Oid, OperatorClass>,
    collations: HashMap<Oid, (String, Locale)>,
    types: HashMap<Oid, String>,
}

impl DataDir {
    /// Fills in the [`order`](IndexKey::order) of each key of an index of `database`. Returns what
    /// is wrong with the catalogs; a key whose rows are lost stays unresolved.
    ///
    /// # Errors
    /// If a stream cannot be opened with these options.
    pub fn resolve_orders(
        &self,
        database: &Arc<Database>,
        index: &mut IndexDescriptor,
        options: &ScanOptions,
    ) -> Result<Findings, Error> {
        let mut reader = Reader::new(self, options);
        if let Some(map) = reader.map(&database.tablespace.directory_of(database.oid))
            && let Some(found) = read(&mut reader, &Places { dir: self, database, map }, index)?
        {
            for (key, column) in index.keys.iter_mut().zip(&index.columns) {
                key.order = found.order(key, column, database).unwrap_or_default();
            }
        }
        Ok(reader.findings)
    }
}

fn read(
    reader: &mut Reader<'_>,
    places: &Places<'_>,
    index: &IndexDescriptor,
) -> Result<Option<Definitions>, Error> {
    let (release, encoding) = (places.dir.release, places.database.encoding);
    let (parser, catalogs) = (Parser::new(release, encoding), [PG_OPCLASS, PG_COLLATION, PG_TYPE]);
    let classes = reader.rows("pg_class", &places.of_pg_class(), |row| {
        if catalogs.contains(&row.u32(0)?) { parser.class(row) } else { Some(None) }
    })?;
    let classes = classes.into();
    let [Some(classes), Some(collations), Some(types)] =
        catalogs.map(|oid| places.of_catalog(oid, &classes))
    else {
        return Ok(None);
    };
    let name = |row: Row<'_>, at| row.name(at).map(|name| encoding.decode(name));
    let class = |row: Row<'_>| {
        let is_built_in = row.u32(0)? < FIRST_USER_OID && row.u32(72)? == PG_CATALOG;
        Some(OperatorClass { name: name(row, 8)?, is_built_in, is_default: row.flag(88)? })
    };
    let collation = |row: Row<'_>| name(row, 4).zip(Locale::of_collation(row, release));
    let of_keys = |oid: fn(&IndexKey) -> Oid| index.keys.iter().map(oid).collect::<Vec<_>>();
    let column_types: Vec<_> = index.columns.iter().map(|column| column.type_oid).collect();
    Ok(Some(Definitions {
        classes: by_oid(reader, "pg_opclass", &classes, &of_keys(|it| it.operator_class), class)?,
        collations: by_oid(
            reader,
            "pg_collation",
            &collations,
            &of_keys(|it| it.collation),
            collation,
        )?,
        types: by_oid(reader, "pg_type", &types, &column_types, |row| name(row, 4))?,
    }))
}

fn by_oid<T: Send>(
    reader: &mut Reader<'_>,
    catalog: &'static str,
    path: &Path,
    wanted: &[Oid],
    parse: impl Fn(Row<'_>) -> Option<T> + Sync,
) -> Result<HashMap<Oid, T>, Error> {
    let rows = reader.rows(catalog, path, |row| match row.u32(0)? {
        oid if wanted.contains(&oid) => Some(Some((oid, parse(row)?))),
        _ => Some(None),
    })?;
    Ok(rows.into_iter().collect())
}

impl Definitions {
    fn order(&self, key: &IndexKey, column: &Column, database: &Database) -> Option<KeyOrder> {
        let class = self.classes.get(&key.operator_class)?;
        let known = KNOWN_CLASSES.iter().find(|it| class.is_built_in && it.0 == class.name);
        let foreign = match known {
            Some(&(_, key_type, false)) => return Some(KeyOrder::Known(key_type)),
            Some(&(_, key_type, true)) => {
                let (name, locale) = self.collation(key.collation, database)?;
                if locale.is_bytewise {
                    return Some(KeyOrder::Known(key_type));
                }
                name
            }
            None if class.is_default => format!("type {}", self.types.get(&column.type_oid)?),
            None => format!("operator class {}", Quoted(&class.name)),
        };
        Some(KeyOrder::Foreign(foreign))
    }

    fn collation<'a>(&'a self, oid: Oid, database: &'a Database) -> Option<(String, &'a Locale)> {
        if oid == DEFAULT_COLLATION {
            let locale = database.locale.as_ref()?;
            return Some((format!("the database's collation \"{}\"", locale.name), locale));
        }
        let (name, locale) = self.collations.get(&oid)?;
        Some((format!("collation \"{name}\""), locale))
    }
}
