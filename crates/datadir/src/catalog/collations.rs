//! Reads collations, and finds those that an index or a partition depends on.

use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::release::Release;
use pagefile::release::catalogs::{PG_COLLATION, PG_NAMESPACE, PG_PARTITIONED_TABLE};
use pagefile::{Collation, FIRST_USER_OID, Findings, KeyOrder, Oid, Provider, ScanOptions};

use super::by_key::ByKey;
use super::cache::CachedCatalogs;
use super::expressions::{Use, collation_uses, without_locations};
use super::orders::{MAX_NESTED_TYPES, OperatorClass};
use super::schema::{CatalogRow, Schema, VariableColumn};
use crate::{DataDir, Database, Encoding, Entry, Index};

pub(super) const DEFAULT_COLLATION: Oid = 100;
pub(super) const C_COLLATION: Oid = 950;
const TEXT: Oid = 25;
const JSONB: Oid = 3802;
/// `record`, `anyarray`, `anyrange` and `anymultirange`.
const POLYMORPHIC: [Oid; 4] = [2249, 2277, 3831, 4537];

const INCOMPLETE: &str = "its definition cannot be read completely from the catalogs";

/// How an index or a partition depends on the C library's locales or on ICU.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CollationUse {
    /// The collations that it is known to depend on.
    pub collations: Vec<Arc<Collation>>,
    /// If a collation can affect more than the order of a B-tree's keys, this says how.
    pub beyond_order: Option<String>,
    /// The problems in the catalogs that were needed.
    pub findings: Findings,
}

impl CollationUse {
    /// Whether no change of a library can affect the relation.
    pub fn is_empty(&self) -> bool {
        self.collations.is_empty() && self.beyond_order.is_none()
    }

    fn add(&mut self, collation: &Arc<Collation>) {
        if !self.collations.contains(collation) {
            self.collations.push(Arc::clone(collation));
        }
    }

    fn note(&mut self, how: &str) {
        self.beyond_order.get_or_insert_with(|| how.to_owned());
    }
}

/// A row of `pg_partitioned_table`.
pub(super) struct PartitionKey {
    is_range: bool,
    /// For each column: its number in the table, its operator class and its collation.
    columns: Vec<(i16, (Oid, Oid))>,
    expressions: Option<Box<[u8]>>,
}

impl DataDir {
    /// Finds the collations that an index of `database` depends on. For a table, these are the
    /// collations that decide which rows belong in it as a partition.
    ///
    /// The catalog must have been read [with all columns](crate::Columns::All).
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened with these options.
    pub fn collation_use(
        &self,
        database: &Arc<Database>,
        entry: &Entry,
        options: &ScanOptions,
    ) -> Result<CollationUse, Error> {
        let catalogs = CachedCatalogs::open(self, database, options)?;
        let mut search = Search { catalogs, found: CollationUse::default() };
        match (&entry.index, entry.access_method.as_deref()) {
            (Some(index), Some(method)) => {
                search.index(index, entry.table().map(|it| &**it), method)?
            }
            _ if entry.kind.is_index() => search.found.note(INCOMPLETE),
            _ => entry.ancestors().try_for_each(|parent| search.partition_key(parent))?,
        }
        Ok(CollationUse { findings: search.catalogs.into_findings(), ..search.found })
    }
}

/// Returns `None` for the number 0, which stands for an expression.
fn column_type(table: &Entry, number: i16) -> Option<Oid> {
    Some(table.columns.get(usize::try_from(number).ok()?.checked_sub(1)?)?.type_oid)
}

struct Search<'a> {
    catalogs: CachedCatalogs<'a>,
    found: CollationUse,
}

impl Search<'_> {
    fn index(&mut self, index: &Index, table: Option<&Entry>, method: &str) -> Result<(), Error> {
        let (keys, columns) = (&index.descriptor.keys, &index.descriptor.columns);
        if columns.len() < keys.len() {
            self.found.note(INCOMPLETE);
        }
        for ((key, column), &number) in keys.iter().zip(columns).zip(&index.table_columns) {
            let Some(class) = self.catalogs.classes()?.get(key.operator_class) else {
                self.found.note(INCOMPLETE);
                continue;
            };
            let (collation, type_oid) = (key.collation, column.type_oid);
            if method != "btree" {
                // The built-in class of SP-GiST for text is a radix tree of bytes.
                let sorts = method != "hash" && (method != "spgist" || class.known().is_none());
                let how = format!("the keys of a {method} index cannot be tested");
                // Some classes store a polymorphic type, whatever the type of the column is.
                let of_table = table.and_then(|it| column_type(it, number));
                let own = of_table.filter(|_| POLYMORPHIC.contains(&type_oid)).unwrap_or(type_oid);
                self.opaque_key(class, collation, own, sorts, &how)?;
                // If a key has no collation, `initGinState` gives it the default one, as for hstore.
                if (method, collation, type_oid) == ("gin", 0, TEXT) && !class.is_built_in {
                    self.add_if(DEFAULT_COLLATION, Collation::sorts_by_library, &how)?;
                }
                continue;
            }
            match self.catalogs.order(class, collation, type_oid)? {
                None => self.found.note(INCOMPLETE),
                Some(KeyOrder::Foreign(name)) => {
                    let how = format!("the sort order of {name} is known only to a server");
                    self.opaque_key(class, collation, type_oid, true, &how)?;
                }
                Some(order) => order.collations().into_iter().for_each(|it| self.found.add(it)),
            }
        }
        let trees = index.trees.as_ref();
        self.expression(trees.map(|it| &*it.expressions), "an expression")?;
        self.expression(trees.map(|it| &*it.predicate), "the predicate")
    }

    fn partition_key(&mut self, table: &Entry) -> Result<(), Error> {
        let Self { catalogs, .. } = self;
        let columns = &catalogs.schema.pg_partitioned_table;
        let keys = catalogs.rows(
            &catalogs.database.cache.partition_keys,
            &PG_PARTITIONED_TABLE,
            |row| {
                let oids =
                    |column| Some(row.vector(column)?.iter().copied().map(Oid::from_le_bytes));
                let numbers =
                    row.vector(&columns.partattrs)?.iter().copied().map(i16::from_le_bytes);
                let key = PartitionKey {
                    is_range: row.get(columns.partstrat)? == b'r',
                    columns: numbers
                        .zip(oids(&columns.partclass)?.zip(oids(&columns.partcollation)?))
                        .collect(),
                    expressions: without_locations(row.value(&columns.partexprs)?),
                };
                Some(Some((row.get(columns.partrelid)?, key)))
            },
        )?;
        let Some(key) = keys.get(table.oid) else {
            self.found.note(INCOMPLETE);
            return Ok(());
        };
        let how = "the partition's bounds depend on a collation, so some of its rows may now \
                   belong in another partition";
        for &(number, (class, collation)) in &key.columns {
            match self.catalogs.classes()?.get(class) {
                Some(class) => self.opaque_key(
                    class,
                    collation,
                    column_type(table, number).unwrap_or(class.family.1),
                    key.is_range,
                    how,
                )?,
                None => self.found.note(INCOMPLETE),
            }
        }
        self.expression(key.expressions.as_deref(), "the partition key's expression")
    }

    /// Adds the collations of a key that we cannot compare. Unless its class `sorts` the values, it
    /// only tests them for equality or hashes them.
    fn opaque_key(
        &mut self,
        class: &OperatorClass,
        collation: Oid,
        type_oid: Oid,
        sorts: bool,
        how: &str,
    ) -> Result<(), Error> {
        match class.known() {
            _ if collation == 0 => {}
            Some((_, false)) => {}
            // Extensions such as citext and pg_trgm convert text to lower case.
            _ if !class.is_built_in => {
                self.add_if(collation, Collation::uses_library, how)?;
                self.add_default(how)?;
            }
            _ if sorts => self.add_if(collation, Collation::sorts_by_library, how)?,
            _ => self.add_if(collation, |it| !it.deterministic, how)?,
        }
        match class.known() {
            Some(_) => Ok(()),
            None => self.text_within(type_oid, sorts, how),
        }
    }

    /// Some types compare the text within their values, by a collation that the key does not name.
    fn text_within(&mut self, type_oid: Oid, sorts: bool, how: &str) -> Result<(), Error> {
        let mut next = Some(type_oid);
        for _ in 0..MAX_NESTED_TYPES {
            let Some(oid) = next else { break };
            let Some(own) = self.catalogs.base_type(oid)? else { break };
            let (oid, name) = (own.layout.type_oid, &own.layout.name);
            let is_user_range = oid >= FIRST_USER_OID && matches!(own.kind, b'r' | b'm');
            if own.kind == b'c' || is_user_range || POLYMORPHIC.contains(&oid) {
                self.found.note(&format!("the type {name} may hold text with any collation"));
            } else if oid == JSONB && sorts {
                self.add_if(DEFAULT_COLLATION, Collation::sorts_by_library, how)?;
            } else if name == "citext" {
                self.add_if(DEFAULT_COLLATION, Collation::uses_library, how)?;
            }
            next = own.element;
        }
        Ok(())
    }

    /// Text search and extensions can use the database's `LC_CTYPE` as well as its collation.
    fn add_default(&mut self, how: &str) -> Result<(), Error> {
        self.add_if(DEFAULT_COLLATION, |it| it.uses_library() || it.classifies_by_libc(), how)
    }

    fn expression(&mut self, tree: Option<&[u8]>, what: &str) -> Result<(), Error> {
        let Some(tree) = tree else {
            self.found.note(INCOMPLETE);
            return Ok(());
        };
        let how = &format!("{what} may depend on a collation, and only a server can evaluate it");
        collation_uses(tree).into_iter().try_for_each(|found| match found {
            Use::Equality(oid) => self.add_if(oid, |it| !it.deterministic, how),
            Use::Any(oid) => self.add_if(oid, Collation::uses_library, how),
            Use::Default => self.add_default(how),
            Use::Parts(type_oid) => self.text_within(type_oid, true, how),
            Use::UserFunction => {
                self.found.note(&format!("{what} calls a function that may use any collation"));
                self.add_default(how)
            }
        })
    }

    fn add_if(
        &mut self,
        oid: Oid,
        matters: fn(&Collation) -> bool,
        how: &str,
    ) -> Result<(), Error> {
        if oid == C_COLLATION {
            return Ok(());
        }
        match self.catalogs.collation(oid)? {
            Some(collation) if matters(&collation) => {
                self.found.add(&collation);
                self.found.note(how);
            }
            Some(_) => {}
            None => self.found.note(INCOMPLETE),
        }
        Ok(())
    }
}

impl<'a> CachedCatalogs<'a> {
    pub(super) fn collation(&mut self, oid: Oid) -> Result<Option<Arc<Collation>>, Error> {
        let default = match &self.database.collation {
            _ if oid != DEFAULT_COLLATION => return Ok(self.collations()?.get(oid).cloned()),
            Some(it)
                if it.provider == Provider::Libc && it.version.is_none() && it.uses_library() =>
            {
                it
            }
            other => return Ok(other.clone()),
        };
        // A database has no version before PostgreSQL 15, or for `C.UTF-8`. But `initdb` has recorded
        // the version of the C library with the locales that it found.
        let imported = self.collations()?.range(0..=FIRST_USER_OID - 1).map(|(_, it)| it);
        let version =
            imported.filter(|it| it.provider == Provider::Libc).find_map(|it| it.version.clone());
        let mut default = Collation::clone(default);
        default.version = version;
        Ok(Some(Arc::new(default)))
    }

    fn collations(&mut self) -> Result<&'a ByKey<Oid, Arc<Collation>>, Error> {
        let Schema { pg_namespace, pg_collation: columns, .. } = self.schema;
        let (cache, release, encoding) =
            (&self.database.cache, self.dir.release, self.database.encoding);
        let schemas = self.rows(&cache.schemas, &PG_NAMESPACE, |row| {
            let name = encoding.decode(row.name(pg_namespace.nspname)?);
            Some(Some((row.get(pg_namespace.oid)?, name)))
        })?;
        self.rows(&cache.collations, &PG_COLLATION, |row| {
            let locale = LocaleColumns {
                collate: &columns.collcollate,
                ctype: &columns.collctype,
                other: columns.colllocale.as_ref().or(columns.colliculocale.as_ref()),
                rules: columns.collicurules.as_ref(),
                version: Some(&columns.collversion),
            };
            // The row that stands for the default collation has no provider.
            let provider = row.get(columns.collprovider)?;
            let Some(mut collation) = locale.read(row, provider, release, encoding) else {
                return Some(None);
            };
            collation.schema =
                Some(schemas.get(row.get(columns.collnamespace)?).cloned().unwrap_or_default());
            collation.name = encoding.decode(row.name(columns.collname)?);
            collation.deterministic = row.get(columns.collisdeterministic)?;
            Some(Some((row.get(columns.oid)?, Arc::new(collation))))
        })
    }
}

/// Reads the default collation from a row of `pg_database`.
pub(super) fn of_database(
    row: CatalogRow<'_>,
    release: &Release,
    encoding: Encoding,
) -> Option<Collation> {
    let columns = &Schema::of(release.major).pg_database;
    let locale = LocaleColumns {
        collate: &columns.datcollate,
        ctype: &columns.datctype,
        other: columns.datlocale.as_ref().or(columns.daticulocale.as_ref()),
        rules: columns.daticurules.as_ref(),
        version: columns.datcollversion.as_ref(),
    };
    let provider = columns.datlocprovider.map_or(Some(b'c'), |column| row.get(column))?;
    let mut collation = locale.read(row, provider, release, encoding)?;
    (collation.name, collation.deterministic) = ("default".to_owned(), true);
    Some(collation)
}

/// The columns that `pg_database` and `pg_collation` have in common. Older versions lack some.
struct LocaleColumns<'a> {
    collate: &'a VariableColumn,
    ctype: &'a VariableColumn,
    /// Since PostgreSQL 15, providers other than the C library store their locale here.
    other: Option<&'a VariableColumn>,
    rules: Option<&'a VariableColumn>,
    version: Option<&'a VariableColumn>,
}

impl LocaleColumns<'_> {
    fn read(
        &self,
        row: CatalogRow<'_>,
        provider: u8,
        release: &Release,
        encoding: Encoding,
    ) -> Option<Collation> {
        let text =
            |column: Option<_>| column.map_or(Some(String::new()), |it| row.text(it, encoding));
        let mut it = Collation::default();
        (it.provider, it.locale) = match provider {
            b'c' => (Provider::Libc, text(Some(self.collate))?),
            b'i' => (Provider::Icu, text(self.other.or(Some(self.collate)))?),
            b'b' => (Provider::Builtin, text(self.other)?),
            _ => return None,
        };
        (it.ctype, it.rules) = (text(Some(self.ctype))?, text(self.rules));
        it.version = text(self.version).filter(|it| !it.is_empty());
        (it.rules_set_strength, it.encoding) = (release.icu_rules_set_strength, encoding.name());
        Some(it)
    }
}
