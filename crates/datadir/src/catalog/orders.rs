//! Looks up the operator classes and collations of an index's keys, which determine their order and
//! whether they can be deduplicated. Also finds the indexes that constraints depend on.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::release::catalogs::{
    PG_AMPROC, PG_COLLATION, PG_CONSTRAINT, PG_OPCLASS, PG_TYPE, SystemCatalog,
};
use pagefile::{
    FIRST_USER_OID, Findings, IndexDescriptor, IndexKey, KeyOrder, KeyType, Oid, ScanOptions,
};

use super::by_key::ByKey;
use super::database::{Cached, ClassOrder, Locale, OperatorClass};
use super::paths::RelationPaths;
use super::rows::CatalogReader;
use super::schema::{CatalogRow, Schema};
use crate::{DataDir, Database, Quoted};

const PG_CATALOG: Oid = 11;
const DEFAULT_COLLATION: Oid = 100;
const C_COLLATION: Oid = 950;
const BTEQUALIMAGE_PROC: i16 = 4;
/// The two built-in `equalimage` support functions.
const BTVARSTREQUALIMAGE: Oid = 5050;
const BTEQUALIMAGE: Oid = 5051;
const INTERVAL: Oid = 1186;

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
        let mut catalogs = CachedCatalogs::open(self, database, options)?;
        if catalogs.files.is_some() {
            for (key, column) in index.keys.iter_mut().zip(&index.columns) {
                key.order = catalogs.order(key, column.type_oid)?.unwrap_or_default();
            }
        }
        let mut all = Findings::default();
        catalogs.findings.into_iter().for_each(|findings| all.append(findings.clone()));
        Ok(all)
    }

    /// Whether equal keys of a B-tree always have identical bytes, which deduplication requires.
    /// Follows `_bt_allequalimage`. Returns `None` if the answer depends on an extension's code, or
    /// if a catalog is damaged.
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened with these options.
    pub fn has_equal_images(
        &self,
        database: &Arc<Database>,
        index: &IndexDescriptor,
        options: &ScanOptions,
    ) -> Result<Option<bool>, Error> {
        if index.columns.len() != index.keys.len() {
            // The index has INCLUDE columns, or its columns were not read.
            return Ok((!index.columns.is_empty()).then_some(false));
        }
        let mut catalogs = CachedCatalogs::open(self, database, options)?;
        let mut answer = Some(true);
        for key in &index.keys {
            match catalogs.has_equal_images(key)? {
                Some(true) => {}
                Some(false) => answer = Some(false),
                None => answer = answer.filter(|&is_equal| !is_equal),
            }
        }
        Ok(answer.filter(|_| catalogs.is_complete()))
    }

    /// Whether it is certain that no constraint uses the index. This includes the constraints of
    /// other tables.
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened with these options.
    pub fn is_free_of_constraints(
        &self,
        database: &Arc<Database>,
        index: Oid,
        options: &ScanOptions,
    ) -> Result<bool, Error> {
        let mut catalogs = CachedCatalogs::open(self, database, options)?;
        let conindid = catalogs.schema.pg_constraint.conindid;
        let used = catalogs.rows(&database.cache.constraint_indexes, &PG_CONSTRAINT, |row| {
            Some(Some((row.get(conindid)?, ())).filter(|&(index, ())| index != 0))
        })?;
        Ok(used.get(index).is_none() && catalogs.is_complete())
    }
}

/// Reads catalogs through the cache of a database.
struct CachedCatalogs<'a> {
    dir: &'a DataDir,
    database: &'a Arc<Database>,
    options: &'a ScanOptions,
    schema: &'static Schema,
    /// The file of each catalog by its OID. If any cannot be found, this is `None`, and all the
    /// catalogs count as empty.
    files: Option<&'a HashMap<Oid, PathBuf>>,
    /// The findings of each catalog that has been used.
    findings: Vec<&'a Findings>,
}

impl<'a> CachedCatalogs<'a> {
    fn open(
        dir: &'a DataDir,
        database: &'a Arc<Database>,
        options: &'a ScanOptions,
    ) -> Result<Self, Error> {
        let schema = Schema::of(dir.release.major);
        let mut catalogs =
            Self { dir, database, options, schema, files: None, findings: Vec::new() };
        let files = catalogs.cached(&database.cache.files, |reader| {
            let Some(paths) = RelationPaths::read(reader, database) else { return Ok(None) };
            let wanted =
                [PG_OPCLASS, PG_COLLATION, PG_AMPROC, PG_CONSTRAINT, PG_TYPE].map(|it| it.oid);
            Ok(Some(paths.of_catalogs(reader, &wanted)?).filter(|it| it.len() == wanted.len()))
        })?;
        Ok(Self { files: files.as_ref(), ..catalogs })
    }

    /// Whether the catalogs that have been used could be read completely.
    fn is_complete(&self) -> bool {
        let is_clean = |it: &&Findings| it.problems.is_empty() && it.doubts.is_empty();
        self.files.is_some() && self.findings.iter().all(is_clean)
    }

    fn order(&mut self, key: &IndexKey, type_oid: Oid) -> Result<Option<KeyOrder>, Error> {
        let Some(class) = self.classes()?.get(key.operator_class) else { return Ok(None) };
        let (pg_type, encoding) = (&self.schema.pg_type, self.database.encoding);
        Ok(match &class.order {
            &ClassOrder::Known(key_type, false) => Some(KeyOrder::Known(key_type)),
            &ClassOrder::Known(key_type, true) => self.text_order(key_type, key.collation)?,
            ClassOrder::Default => {
                let types = self.rows(&self.database.cache.types, &PG_TYPE, |row| {
                    let name = encoding.decode(row.name(pg_type.typname)?);
                    Some(Some((row.get(pg_type.oid)?, name.into())))
                })?;
                types.get(type_oid).map(|name| KeyOrder::Foreign(format!("type {name}")))
            }
            ClassOrder::Other(name) => {
                Some(KeyOrder::Foreign(format!("operator class {}", Quoted(name))))
            }
        })
    }

    fn text_order(&mut self, key_type: KeyType, collation: Oid) -> Result<Option<KeyOrder>, Error> {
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
            _ => self.collations()?.get(collation).map(|collation| match collation {
                None => bytewise,
                Some(name) => KeyOrder::Foreign(format!("collation \"{name}\"")),
            }),
        })
    }

    fn has_equal_images(&mut self, key: &IndexKey) -> Result<Option<bool>, Error> {
        let (classes, pg_amproc) = (self.classes()?, &self.schema.pg_amproc);
        let functions =
            self.rows(&self.database.cache.equal_image_functions, &PG_AMPROC, |row| {
                let family = (row.get(pg_amproc.amprocfamily)?, row.get(pg_amproc.amproclefttype)?);
                let is_wanted = row.get(pg_amproc.amprocnum)? == BTEQUALIMAGE_PROC
                    && row.get(pg_amproc.amprocrighttype)? == family.1;
                Some(Some((family, row.get(pg_amproc.amproc)?)).filter(|_| is_wanted))
            })?;
        let Some(class) = classes.get(key.operator_class) else { return Ok(None) };
        Ok(match functions.get(class.family).copied() {
            None => Some(false),
            // Older catalogs list this function for interval, but the minor releases since November
            // 2023 do not deduplicate that type.
            Some(BTEQUALIMAGE) => Some(class.family.1 != INTERVAL),
            Some(BTVARSTREQUALIMAGE) => Some(self.is_deterministic(key.collation)?),
            Some(_) => None,
        })
    }

    fn is_deterministic(&mut self, collation: Oid) -> Result<bool, Error> {
        if [DEFAULT_COLLATION, C_COLLATION].contains(&collation) {
            return Ok(true);
        }
        let (cache, pg_collation) = (&self.database.cache, &self.schema.pg_collation);
        let others = self.rows(&cache.nondeterministic_collations, &PG_COLLATION, |row| {
            let is_wanted = !row.get(pg_collation.collisdeterministic)?;
            Some(is_wanted.then_some((row.get(pg_collation.oid)?, ())))
        })?;
        Ok(others.get(collation).is_none())
    }

    fn classes(&mut self) -> Result<&'a ByKey<Oid, OperatorClass>, Error> {
        let (pg_opclass, encoding) = (&self.schema.pg_opclass, self.database.encoding);
        self.rows(&self.database.cache.classes, &PG_OPCLASS, |row| {
            let (oid, name) = (row.get(pg_opclass.oid)?, row.name(pg_opclass.opcname)?);
            let is_built_in =
                oid < FIRST_USER_OID && row.get(pg_opclass.opcnamespace)? == PG_CATALOG;
            let order = match KNOWN_CLASSES.iter().find(|it| is_built_in && it.0.as_bytes() == name)
            {
                Some(&(_, key_type, is_collated)) => ClassOrder::Known(key_type, is_collated),
                None if row.get(pg_opclass.opcdefault)? => ClassOrder::Default,
                None => ClassOrder::Other(encoding.decode(name).into()),
            };
            let family = (row.get(pg_opclass.opcfamily)?, row.get(pg_opclass.opcintype)?);
            Some(Some((oid, OperatorClass { family, order })))
        })
    }

    fn collations(&mut self) -> Result<&'a ByKey<Oid, Option<Box<str>>>, Error> {
        let (pg_collation, encoding) = (&self.schema.pg_collation, self.database.encoding);
        self.rows(&self.database.cache.collations, &PG_COLLATION, |row| {
            let name = match Locale::of_collation(row, pg_collation)?.is_bytewise {
                true => None,
                false => Some(encoding.decode(row.name(pg_collation.collname)?).into()),
            };
            Some(Some((row.get(pg_collation.oid)?, name)))
        })
    }

    /// Like [`CatalogReader::rows`], but the rows are kept in `cell`.
    fn rows<K: Ord + Copy + Send, T: Send>(
        &mut self,
        cell: &'a Cached<ByKey<K, T>>,
        catalog: &SystemCatalog,
        parse: impl Fn(CatalogRow<'_>) -> Option<Option<(K, T)>> + Sync,
    ) -> Result<&'a ByKey<K, T>, Error> {
        let Some(files) = self.files else { return self.cached(cell, |_| Ok(ByKey::default())) };
        self.cached(cell, |reader| reader.rows(catalog, &files[&catalog.oid], parse))
    }

    /// Returns the cached value, and reads it first if necessary. Concurrent threads may each read
    /// the catalog, but they all use the same result.
    fn cached<T>(
        &mut self,
        cell: &'a Cached<T>,
        read: impl FnOnce(&mut CatalogReader<'a>) -> Result<T, Error>,
    ) -> Result<&'a T, Error> {
        let (rows, findings) = match cell.get() {
            Some(kept) => kept,
            None => {
                let mut reader = CatalogReader::new(self.dir, self.options);
                let rows = read(&mut reader)?;
                cell.get_or_init(|| (rows, reader.findings))
            }
        };
        if !self.findings.iter().any(|&seen| std::ptr::eq(seen, findings)) {
            self.findings.push(findings);
        }
        Ok(rows)
    }
}
