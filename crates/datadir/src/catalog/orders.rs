//! Determines the sort order of an index's keys from their operator classes and collations.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use pagefile::readstream::Error;
use pagefile::release::catalogs::{
    PG_AMPROC, PG_CLASS, PG_COLLATION, PG_CONSTRAINT, PG_OPCLASS, PG_TYPE,
};
use pagefile::{FIRST_USER_OID, Findings, IndexDescriptor, KeyOrder, KeyType, Oid, ScanOptions};

use super::by_key::ByKey;
use super::index_facts::FactCache;
use super::parse::Parser;
use super::schema::Schema;
use super::{Locale, RelationPaths};
use crate::rows::Reader;
use crate::{DataDir, Database, Quoted};

const PG_CATALOG: Oid = 11;
pub(super) const DEFAULT_COLLATION: Oid = 100;
pub(super) const C_COLLATION: Oid = 950;

/// Built-in operator classes have no fixed OIDs, so they are identified by name. The flag tells
/// whether the order depends on the collation.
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

/// A cache of the catalogs that determine the order of keys. Each catalog is read when it is first
/// needed, and is stored together with its findings.
#[derive(Default)]
pub(crate) struct OrderCache {
    files: Cached<Option<CatalogFiles>>,
    classes: Cached<ByKey<Oid, OperatorClass>>,
    collations: Cached<ByKey<Oid, Collation>>,
    types: Cached<ByKey<Oid, Box<str>>>,
    pub(super) facts: FactCache,
}

/// The rows are left out, because they would flood the debug output of every `Entry`.
impl fmt::Debug for OrderCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OrderCache").finish_non_exhaustive()
    }
}

pub(super) type Cached<T> = OnceLock<(T, Findings)>;

pub(super) struct CatalogFiles {
    pub pg_opclass: PathBuf,
    pub pg_collation: PathBuf,
    pub pg_amproc: PathBuf,
    pub pg_constraint: PathBuf,
    pg_type: PathBuf,
}

enum OperatorClass {
    /// A class from [`KNOWN_CLASSES`]. The flag tells whether the order depends on the collation.
    Known(KeyType, bool),
    /// The default class of some other type.
    Default,
    Other(Box<str>),
}

enum Collation {
    Bytewise,
    Other(Box<str>),
}

impl DataDir {
    /// Sets the [`order`](pagefile::IndexKey::order) of each key of an index of `database`.
    ///
    /// Returns the problems in the catalogs that were needed. A key stays unresolved if its catalog
    /// rows cannot be read. The catalogs are read once and cached in `database`, so further calls
    /// are cheap.
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened with these options.
    pub fn resolve_orders(
        &self,
        database: &Arc<Database>,
        index: &mut IndexDescriptor,
        options: &ScanOptions,
    ) -> Result<Findings, Error> {
        let mut resolver = Resolver::new(self, database, options);
        if let Some(files) = resolver.files()? {
            for (key, column) in index.keys.iter_mut().zip(&index.columns) {
                let order =
                    resolver.order(files, key.operator_class, key.collation, column.type_oid)?;
                key.order = order.unwrap_or_default();
            }
        }
        let mut all = Findings::default();
        resolver.findings.into_iter().for_each(|findings| all.append(findings.clone()));
        Ok(all)
    }
}

/// Reads catalogs through the cache of a database.
pub(super) struct Resolver<'a> {
    dir: &'a DataDir,
    database: &'a Arc<Database>,
    options: &'a ScanOptions,
    /// The findings of each catalog that has been used.
    findings: Vec<&'a Findings>,
}

impl<'a> Resolver<'a> {
    pub fn new(dir: &'a DataDir, database: &'a Arc<Database>, options: &'a ScanOptions) -> Self {
        Self { dir, database, options, findings: Vec::new() }
    }

    /// Whether the catalogs that have been used could be read completely.
    pub fn is_complete(&self) -> bool {
        self.findings.iter().all(|it| it.problems.is_empty() && it.doubts.is_empty())
    }

    fn order(
        &mut self,
        files: &CatalogFiles,
        class: Oid,
        collation: Oid,
        type_oid: Oid,
    ) -> Result<Option<KeyOrder>, Error> {
        let foreign = match self.classes(files)?.get(class) {
            None => None,
            Some(&OperatorClass::Known(key_type, false)) => {
                return Ok(Some(KeyOrder::Known(key_type)));
            }
            Some(&OperatorClass::Known(key_type, true)) => {
                return self.text_order(files, key_type, collation);
            }
            Some(OperatorClass::Default) => {
                self.types(files)?.get(type_oid).map(|name| format!("type {name}"))
            }
            Some(OperatorClass::Other(name)) => Some(format!("operator class {}", Quoted(name))),
        };
        Ok(foreign.map(KeyOrder::Foreign))
    }

    fn text_order(
        &mut self,
        files: &CatalogFiles,
        key_type: KeyType,
        collation: Oid,
    ) -> Result<Option<KeyOrder>, Error> {
        let bytewise = KeyOrder::Known(key_type);
        Ok(match collation {
            // This case saves most databases from loading pg_collation, which has thousands of
            // rows.
            C_COLLATION => Some(bytewise),
            DEFAULT_COLLATION => self.database.locale.as_ref().map(|locale| match locale {
                Locale { is_bytewise: true, .. } => bytewise,
                Locale { name, .. } => {
                    KeyOrder::Foreign(format!("the database's collation \"{name}\""))
                }
            }),
            _ => self.collations(files)?.get(collation).map(|collation| match collation {
                Collation::Bytewise => bytewise,
                Collation::Other(name) => KeyOrder::Foreign(format!("collation \"{name}\"")),
            }),
        })
    }

    /// Returns the cached value, and reads it first if necessary. Concurrent threads may each read
    /// the catalog, but they all use the same result.
    pub fn cached<T>(
        &mut self,
        cell: &'a Cached<T>,
        read: impl FnOnce(&mut Reader<'a>) -> Result<T, Error>,
    ) -> Result<&'a T, Error> {
        let (rows, findings) = match cell.get() {
            Some(kept) => kept,
            None => {
                let mut reader = Reader::new(self.dir, self.options);
                let rows = read(&mut reader)?;
                cell.get_or_init(|| (rows, reader.findings))
            }
        };
        if !self.findings.iter().any(|&seen| std::ptr::eq(seen, findings)) {
            self.findings.push(findings);
        }
        Ok(rows)
    }

    pub fn files(&mut self) -> Result<&'a Option<CatalogFiles>, Error> {
        let (dir, database) = (self.dir, self.database);
        self.cached(&database.orders.files, |reader| {
            let Some(map) = reader.map(&database.tablespace.directory_of(database.oid)) else {
                return Ok(None);
            };
            let (paths, parser) =
                (RelationPaths { dir, database, map }, Parser::new(dir.release, database.encoding));
            let wanted =
                [PG_OPCLASS.oid, PG_COLLATION.oid, PG_AMPROC.oid, PG_CONSTRAINT.oid, PG_TYPE.oid];
            let classes = reader
                .rows(&PG_CLASS, &paths.of_pg_class(), |row| parser.class_among(row, &wanted))?;
            Ok(match wanted.map(|oid| paths.of_catalog(oid, &classes)) {
                [
                    Some(pg_opclass),
                    Some(pg_collation),
                    Some(pg_amproc),
                    Some(pg_constraint),
                    Some(pg_type),
                ] => Some(CatalogFiles {
                    pg_opclass,
                    pg_collation,
                    pg_amproc,
                    pg_constraint,
                    pg_type,
                }),
                _ => None,
            })
        })
    }

    fn classes(&mut self, files: &CatalogFiles) -> Result<&'a ByKey<Oid, OperatorClass>, Error> {
        let (pg_opclass, encoding) = (&self.schema().pg_opclass, self.database.encoding);
        self.cached(&self.database.orders.classes, |reader| {
            reader.rows(&PG_OPCLASS, &files.pg_opclass, |row| {
                let (oid, name) = (row.get(pg_opclass.oid)?, row.name(pg_opclass.opcname)?);
                let is_built_in =
                    oid < FIRST_USER_OID && row.get(pg_opclass.opcnamespace)? == PG_CATALOG;
                let class =
                    match KNOWN_CLASSES.iter().find(|it| is_built_in && it.0.as_bytes() == name) {
                        Some(&(_, key_type, is_collated)) => {
                            OperatorClass::Known(key_type, is_collated)
                        }
                        None if row.get(pg_opclass.opcdefault)? => OperatorClass::Default,
                        None => OperatorClass::Other(encoding.decode(name).into()),
                    };
                Some(Some((oid, class)))
            })
        })
    }

    fn collations(&mut self, files: &CatalogFiles) -> Result<&'a ByKey<Oid, Collation>, Error> {
        let (pg_collation, encoding) = (&self.schema().pg_collation, self.database.encoding);
        self.cached(&self.database.orders.collations, |reader| {
            reader.rows(&PG_COLLATION, &files.pg_collation, |row| {
                let collation = if Locale::of_collation(row, pg_collation)?.is_bytewise {
                    Collation::Bytewise
                } else {
                    Collation::Other(encoding.decode(row.name(pg_collation.collname)?).into())
                };
                Some(Some((row.get(pg_collation.oid)?, collation)))
            })
        })
    }

    fn types(&mut self, files: &CatalogFiles) -> Result<&'a ByKey<Oid, Box<str>>, Error> {
        let (pg_type, encoding) = (&self.schema().pg_type, self.database.encoding);
        self.cached(&self.database.orders.types, |reader| {
            let columns = (pg_type.oid, pg_type.typname);
            reader.names(&PG_TYPE, &files.pg_type, columns, |name| encoding.decode(name).into())
        })
    }

    pub fn schema(&self) -> &'static Schema {
        Schema::of(self.dir.release.major)
    }
}
