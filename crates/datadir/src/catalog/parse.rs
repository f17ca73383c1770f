//! Parses the rows of `pg_class`, `pg_index` and `pg_attribute`.
//!
//! The functions return `None` for a malformed row, and `Some(None)` for a row that is skipped.

use heapscan::Xid;
use pagefile::format::array::Array;
use pagefile::format::varlena;
use pagefile::release::Release;
use pagefile::{Column, IndexDescriptor, IndexKey, Oid};

use super::entry::parse_options;
use super::expressions::without_locations;
use super::schema::{CatalogRow, Schema};
use crate::{Encoding, Index, IndexTrees, Kind, Persistence};

const INDOPTION_DESC: u8 = 1;
const INDOPTION_NULLS_FIRST: u8 = 2;

pub(super) struct ClassRow {
    pub name: String,
    /// See [`Encoding::bytes_to_keep`].
    pub raw_name: Option<Box<[u8]>>,
    pub schema: Oid,
    pub access_method: Oid,
    /// This is 0 if the filenode is in a relation map.
    pub filenode: Oid,
    /// This is 0 for the database's default tablespace.
    pub tablespace: Oid,
    pub pages: u32,
    pub tuples: f32,
    pub toast: Oid,
    pub frozen_xid: Xid,
    pub min_multixact: u32,
    pub is_shared: bool,
    pub persistence: Persistence,
    pub kind: Kind,
    pub is_partition: bool,
    pub column_count: u16,
    pub options: Vec<(String, String)>,
}

pub(super) struct AttributeRow {
    pub column: Column,
    /// This is set if the column has a non-NULL default that older rows do not store
    /// (`attmissingval`). The inner value is the size of the default, if it is known.
    pub missing_size: Option<Option<usize>>,
}

pub(super) struct IndexRow {
    pub table: Oid,
    pub index: Box<Index>,
}

pub(super) struct RowParser {
    pub release: &'static Release,
    pub schema: &'static Schema,
    pub encoding: Encoding,
}

impl RowParser {
    /// Skips relations that have neither files nor partitions, such as views.
    #[inline]
    pub fn class(&self, row: CatalogRow<'_>) -> Option<Option<(Oid, ClassRow)>> {
        let pg_class = &self.schema.pg_class;
        let Some(kind) = Kind::from_relkind(row.get(pg_class.relkind)?) else { return Some(None) };
        // Compressed options are ignored. Only the row of a table can be long enough for that.
        let options = row.value(&pg_class.reloptions)?.and_then(|array| array.contents());
        let name = row.name(pg_class.relname)?;
        let class = ClassRow {
            name: self.encoding.decode(name),
            raw_name: self.encoding.bytes_to_keep(name),
            schema: row.get(pg_class.relnamespace)?,
            access_method: row.get(pg_class.relam)?,
            filenode: row.get(pg_class.relfilenode)?,
            tablespace: row.get(pg_class.reltablespace)?,
            pages: row.get(pg_class.relpages)?,
            tuples: row.get(pg_class.reltuples)?,
            toast: row.get(pg_class.reltoastrelid)?,
            frozen_xid: row.get(pg_class.relfrozenxid)?,
            min_multixact: row.get(pg_class.relminmxid)?,
            is_shared: row.get(pg_class.relisshared)?,
            persistence: match row.get(pg_class.relpersistence)? {
                b'p' => Persistence::Permanent,
                b'u' => Persistence::Unlogged,
                b't' => Persistence::Temporary,
                _ => return None,
            },
            kind,
            is_partition: row.get(pg_class.relispartition)?,
            column_count: row.get(pg_class.relnatts)?.try_into().ok()?,
            options: options.map_or(Some(Vec::new()), parse_options)?,
        };
        Some(Some((row.get(pg_class.oid)?, class)))
    }

    /// The key is the index's OID.
    #[inline]
    pub fn index(&self, row: CatalogRow<'_>) -> Option<(Oid, IndexRow)> {
        let pg_index = &self.schema.pg_index;
        let table_columns = row.vector(&pg_index.indkey)?;
        let collations = row.vector(&pg_index.indcollation)?;
        let classes = row.vector(&pg_index.indclass)?;
        let orders = row.vector(&pg_index.indoption)?;
        let count = usize::try_from(row.get(pg_index.indnkeyatts)?).ok()?;
        let keys =
            classes.get(..count)?.iter().zip(collations.get(..count)?).zip(orders.get(..count)?);

        let mut descriptor = IndexDescriptor::default();
        descriptor.keys = keys
            .map(|((&class, &collation), &[order, _])| {
                let mut key = IndexKey::default();
                key.operator_class = u32::from_le_bytes(class);
                key.collation = u32::from_le_bytes(collation);
                key.descending = order & INDOPTION_DESC != 0;
                key.nulls_first = order & INDOPTION_NULLS_FIRST != 0;
                key
            })
            .collect();
        descriptor.unique = row.get(pg_index.indisunique)?;
        let (expressions, predicate) =
            (row.value(&pg_index.indexprs)?, row.value(&pg_index.indpred)?);
        descriptor.partial = predicate.is_some();
        descriptor.reverses_posting_lists = self.release.reverses_posting_lists;
        let index = Box::new(Index {
            primary: row.get(pg_index.indisprimary)?,
            exclusion: row.get(pg_index.indisexclusion)?,
            valid: row.get(pg_index.indisvalid)?,
            table_columns: table_columns.iter().copied().map(i16::from_le_bytes).collect(),
            trees: without_locations(expressions)
                .zip(without_locations(predicate))
                .map(|(expressions, predicate)| IndexTrees { expressions, predicate }),
            nulls_not_distinct: pg_index
                .indnullsnotdistinct
                .map_or(Some(false), |it| row.get(it))?,
            immediate: row.get(pg_index.indimmediate)?,
            clustered: row.get(pg_index.indisclustered)?,
            replica_identity: row.get(pg_index.indisreplident)?,
            descriptor,
        });
        let table = row.get(pg_index.indrelid)?;
        Some((row.get(pg_index.indexrelid)?, IndexRow { table, index }))
    }

    /// The key is the relation's OID and the column's number. System columns are skipped.
    #[inline]
    pub fn attribute(
        &self,
        row: CatalogRow<'_>,
        is_wanted: impl Fn(Oid) -> bool,
    ) -> Option<Option<((Oid, i16), AttributeRow)>> {
        let pg_attribute = &self.schema.pg_attribute;
        let (relation, number) = (row.get(pg_attribute.attrelid)?, row.get(pg_attribute.attnum)?);
        if number < 1 || !is_wanted(relation) {
            return Some(None);
        }
        let column = Column::new(
            self.encoding.decode(row.name(pg_attribute.attname)?),
            row.get(pg_attribute.atttypid)?,
            row.get(pg_attribute.attlen)?,
            row.get(pg_attribute.attalign)?,
        )?;
        let missing = match row.get(pg_attribute.atthasmissing)? {
            true => row.value(&pg_attribute.attmissingval)?,
            false => None,
        };
        // The value is an array with one element.
        let missing_size = missing.map(|array| {
            let element = Array::parse(array.contents()?)?.data();
            column.fixed_size().or_else(|| varlena::size(element))
        });
        Some(Some(((relation, number), AttributeRow { column, missing_size })))
    }
}
