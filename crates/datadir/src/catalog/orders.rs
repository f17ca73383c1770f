//! Looks up the operator classes and collations of an index's keys, which determine their order and
//! whether they can be deduplicated. Also finds the indexes that constraints depend on.

use std::iter;
use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::release::catalogs::{PG_AMPROC, PG_CONSTRAINT, PG_ENUM, PG_OPCLASS, PG_TYPE};
use pagefile::{
    Column, FIRST_USER_OID, Findings, IndexDescriptor, IndexKey, KeyOrder, KeyType, Oid,
    ScanOptions,
};

use super::by_key::ByKey;
use super::cache::CachedCatalogs;
use super::collations::{C_COLLATION, DEFAULT_COLLATION};
use crate::{DataDir, Database, Quoted};

const PG_CATALOG: Oid = 11;
const BTREE: Oid = 403;
const BTEQUALIMAGE_PROC: i16 = 4;
/// The two built-in `equalimage` support functions.
const BTVARSTREQUALIMAGE: Oid = 5050;
const BTEQUALIMAGE: Oid = 5051;

// The OIDs of types.
const NAME: Oid = 19;
const TEXT: Oid = 25;
const CIDR: Oid = 650;
const INET: Oid = 869;
const VARCHAR: Oid = 1043;
const INTERVAL: Oid = 1186;
const ANYENUM: Oid = 3500;

/// This ends a loop of domains or arrays in a damaged catalog.
pub(super) const MAX_NESTED_TYPES: usize = 100;

/// Built-in operator classes have no fixed OIDs, so they are identified by name. The flag tells
/// whether the order depends on the collation.
const KNOWN_CLASSES: [(&str, KeyType, bool); 30] = [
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
    ("char_ops", KeyType::Char, false),
    ("numeric_ops", KeyType::Numeric, false),
    ("money_ops", KeyType::Money, false),
    ("time_ops", KeyType::Time, false),
    ("timetz_ops", KeyType::TimeTz, false),
    ("interval_ops", KeyType::Interval, false),
    ("inet_ops", KeyType::Inet, false),
    ("cidr_ops", KeyType::Inet, false),
    ("macaddr_ops", KeyType::MacAddr, false),
    ("macaddr8_ops", KeyType::MacAddr8, false),
    ("oidvector_ops", KeyType::OidVector, false),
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
        for (key, column) in index.keys.iter_mut().zip(&index.columns) {
            if let Some(class) = catalogs.classes()?.get(key.operator_class) {
                key.order =
                    catalogs.order(class, key.collation, column.type_oid)?.unwrap_or_default();
            }
        }
        Ok(catalogs.into_findings())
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

/// An operator family and the type that it is used for.
pub(super) type Family = (Oid, Oid);

pub(super) struct OperatorClass {
    pub name: String,
    pub is_built_in: bool,
    /// Whether this is the default class of its type for B-trees.
    is_default: bool,
    pub family: Family,
}

impl OperatorClass {
    /// For one of [`KNOWN_CLASSES`], returns its type and whether it uses the collation.
    pub fn known(&self) -> Option<(KeyType, bool)> {
        let known = KNOWN_CLASSES.iter().find(|it| self.is_built_in && it.0 == self.name);
        known.map(|&(_, key_type, is_collated)| (key_type, is_collated))
    }
}

pub(super) struct Type {
    /// It has the name and the OID of the type.
    pub layout: Column,
    /// `typtype`.
    pub kind: u8,
    /// For an array, the type of its elements.
    pub element: Option<Oid>,
    /// For a domain, the type that it is based on.
    base: Oid,
}

impl<'a> CachedCatalogs<'a> {
    /// Returns `None` if the catalogs lack a row.
    pub(super) fn order(
        &mut self,
        class: &OperatorClass,
        collation: Oid,
        type_oid: Oid,
    ) -> Result<Option<KeyOrder>, Error> {
        if let Some((key_type, is_collated)) = class.known() {
            return self.text_order(key_type, if is_collated { collation } else { C_COLLATION });
        }
        let Some(own) = self.base_type(type_oid)? else { return Ok(None) };
        let of_type = || KeyOrder::Foreign(format!("type {}", own.layout.name));
        Ok(match (class.is_built_in, &*class.name, &*own.layout.name) {
            (true, "enum_ops", _) => self.enum_order(own.layout.type_oid)?,
            (true, "array_ops", _) => {
                Some(self.array_order(own, collation)?.unwrap_or_else(of_type))
            }
            (false, name @ ("citext_ops" | "citext_pattern_ops"), "citext") => {
                let collation = if name == "citext_ops" { collation } else { C_COLLATION };
                let order = self.text_order(KeyType::Text, collation)?;
                let both = self.collation(DEFAULT_COLLATION)?.zip(order);
                both.map(|(default, order)| KeyOrder::LowerCase(default, Box::new(order)))
            }
            _ if class.is_default => Some(of_type()),
            _ => Some(KeyOrder::Foreign(format!("operator class {}", Quoted(&class.name)))),
        })
    }

    fn text_order(&mut self, key_type: KeyType, collation: Oid) -> Result<Option<KeyOrder>, Error> {
        // This case saves most databases from loading pg_collation, which has thousands of rows.
        if collation == C_COLLATION {
            return Ok(Some(KeyOrder::Known(key_type)));
        }
        Ok(self.collation(collation)?.map(|it| match it.sorts_by_library() {
            true => KeyOrder::Collated(key_type, it),
            false => KeyOrder::Known(key_type),
        }))
    }

    fn enum_order(&mut self, type_oid: Oid) -> Result<Option<KeyOrder>, Error> {
        let (pg_enum, encoding) = (&self.schema.pg_enum, self.database.encoding);
        let all = self.rows(&self.database.cache.enums, &PG_ENUM, |row| {
            let key = (row.get(pg_enum.enumtypid)?, row.get(pg_enum.oid)?);
            let label = encoding.decode(row.name(pg_enum.enumlabel)?);
            Some(Some((key, (row.get(pg_enum.enumsortorder)?, label))))
        })?;
        let mut own = Vec::from_iter(all.range((type_oid, 0)..=(type_oid, Oid::MAX)));
        own.sort_by(|(_, a), (_, b)| a.0.total_cmp(&b.0));
        let values = own.into_iter().map(|((_, oid), (_, label))| (oid, label.clone()));
        // A value that is missing would look like a key that is out of order.
        Ok(self.is_complete().then(|| KeyOrder::Enum(values.collect())))
    }

    /// Follows `lookup_type_cache`: the elements have the default order of their type. Returns `None`
    /// if that is not known.
    fn array_order(&mut self, array: &Type, collation: Oid) -> Result<Option<KeyOrder>, Error> {
        let element = self.base_type(array.element.unwrap_or_default())?;
        // Unlike in an index, a name is padded in an array.
        let element = element.filter(|it| it.element.is_none() && it.layout.type_oid != NAME);
        let Some(Type { layout, kind, .. }) = element else { return Ok(None) };
        let classes = self.classes()?;
        let default_of =
            |oid| classes.iter().map(|it| it.1).find(|it| it.is_default && it.family.1 == oid);
        let class = default_of(layout.type_oid).or_else(|| match (layout.type_oid, kind) {
            (VARCHAR, _) => default_of(TEXT),
            (CIDR, _) => default_of(INET),
            (_, b'e') => default_of(ANYENUM),
            _ => None,
        });
        let Some(class) = class else { return Ok(None) };
        let order = self.order(class, collation, layout.type_oid)?;
        let order = order.filter(|it| !matches!(it, KeyOrder::Foreign(_)));
        Ok(order.map(|it| KeyOrder::Array(layout.clone(), Box::new(it))))
    }

    /// Follows `getBaseType`.
    pub(super) fn base_type(&mut self, oid: Oid) -> Result<Option<&'a Type>, Error> {
        let (pg_type, encoding) = (&self.schema.pg_type, self.database.encoding);
        let types = self.rows(&self.database.cache.types, &PG_TYPE, |row| {
            let (oid, name) = (row.get(pg_type.oid)?, encoding.decode(row.name(pg_type.typname)?));
            let (size, element) = (row.get(pg_type.typlen)?, row.get(pg_type.typelem)?);
            let parsed = Type {
                layout: Column::new(name, oid, size, row.get(pg_type.typalign)?)?,
                kind: row.get(pg_type.typtype)?,
                element: Some(element).filter(|&it| it != 0 && size == -1),
                base: row.get(pg_type.typbasetype)?,
            };
            Some(Some((oid, parsed)))
        })?;
        let chain = iter::successors(types.get(oid), |it| types.get(it.base));
        Ok(chain.take(MAX_NESTED_TYPES).find(|it| it.kind != b'd'))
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
        Ok([DEFAULT_COLLATION, C_COLLATION].contains(&collation)
            || self.collation(collation)?.is_none_or(|it| it.deterministic))
    }

    pub(super) fn classes(&mut self) -> Result<&'a ByKey<Oid, OperatorClass>, Error> {
        let (pg_opclass, encoding) = (&self.schema.pg_opclass, self.database.encoding);
        self.rows(&self.database.cache.classes, &PG_OPCLASS, |row| {
            let oid = row.get(pg_opclass.oid)?;
            let class = OperatorClass {
                name: encoding.decode(row.name(pg_opclass.opcname)?),
                is_built_in: oid < FIRST_USER_OID
                    && row.get(pg_opclass.opcnamespace)? == PG_CATALOG,
                is_default: row.get(pg_opclass.opcdefault)?
                    && row.get(pg_opclass.opcmethod)? == BTREE,
                family: (row.get(pg_opclass.opcfamily)?, row.get(pg_opclass.opcintype)?),
            };
            Some(Some((oid, class)))
        })
    }
}
