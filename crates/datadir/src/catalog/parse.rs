//! The rows of `pg_class`, `pg_index` and `pg_attribute`. `None` means that a row is malformed.

use pagefile::release::Release;
use pagefile::{Column, IndexDescriptor, IndexKey, Oid};

use super::options::{self, ARRAY_HEADER_SIZE};
use crate::rows::Row;
use crate::{Encoding, Index, Kind, Persistence};

const INDKEY: usize = 24;
const INDOPTION_DESC: u8 = 1;
const INDOPTION_NULLS_FIRST: u8 = 2;

pub(super) struct ClassRow {
    pub name: String,
    pub schema: Oid,
    pub access_method: Oid,
    /// 0 if a relation map has it.
    pub filenode: Oid,
    /// 0 for the database's.
    pub tablespace: Oid,
    pub pages: u32,
    pub tuples: f32,
    pub toast: Oid,
    pub is_shared: bool,
    pub persistence: Persistence,
    pub kind: Kind,
    pub is_partition: bool,
    pub column_count: usize,
    pub options: Vec<(String, String)>,
}

pub(super) struct Parser {
    release: &'static Release,
    encoding: Encoding,
    /// `relacl` and `reloptions`.
    class_tail: Vec<Column>,
    /// From `indkey` to `indpred`.
    index_tail: Vec<Column>,
}

impl Parser {
    pub fn new(release: &'static Release, encoding: Encoding) -> Self {
        let varlenas =
            |codes: &[u8]| codes.iter().filter_map(|&it| Column::new("", 0, -1, it)).collect();
        let class_tail = varlenas(&[release.relacl.2, b'i']);
        Self { release, encoding, class_tail, index_tail: varlenas(b"iiiiii") }
    }

    /// Views and the like, which have neither files nor partitions, are not wanted.
    pub fn class(&self, row: Row<'_>) -> Option<Option<(Oid, ClassRow)>> {
        let toast = self.release.reltoastrelid;
        let Some(kind) = Kind::from_relkind(row.byte(toast + 7)?) else { return Some(None) };
        let (position, number, _) = self.release.relacl;
        let mut tail = row.0.values_from(number, position, &self.class_tail);
        tail.next()?.ok()?;
        // Only a table's row can be long enough to have its options compressed.
        let options = tail.next()?.ok()?.and_then(|array| array.contents());
        let class = ClassRow {
            name: self.encoding.decode(row.name(4)?),
            schema: row.u32(68)?,
            access_method: row.u32(84)?,
            filenode: row.u32(88)?,
            tablespace: row.u32(92)?,
            pages: row.u32(96)?,
            tuples: f32::from_bits(row.u32(100)?),
            toast: row.u32(toast)?,
            is_shared: row.flag(toast + 5)?,
            persistence: match row.byte(toast + 6)? {
                b'p' => Persistence::Permanent,
                b'u' => Persistence::Unlogged,
                b't' => Persistence::Temporary,
                _ => return None,
            },
            kind,
            is_partition: row.flag(toast + 19)?,
            column_count: row.i16(toast + 8)?.try_into().ok()?,
            options: options.map_or(Some(Vec::new()), options::parse)?,
        };
        Some(Some((row.u32(0)?, class)))
    }

    /// By the index, with its table.
    pub fn index(&self, row: Row<'_>) -> Option<(Oid, (Oid, Box<Index>))> {
        let primary = self.release.indisprimary;
        // Four columns, and then one for each flag.
        let number = 4 + (primary + 9 - 12);
        let mut tail = row.0.values_from(number, INDKEY, &self.index_tail);
        let mut vector = || tail.next()?.ok()??.contents()?.get(ARRAY_HEADER_SIZE..);
        let (_, collations, classes, orders) = (vector()?, vector()?, vector()?, vector()?);
        let key = |key: usize| {
            let [order, _] = *orders.as_chunks().0.get(key)?;
            let mut described = IndexKey::default();
            described.operator_class = u32::from_le_bytes(*classes.as_chunks().0.get(key)?);
            described.collation = u32::from_le_bytes(*collations.as_chunks().0.get(key)?);
            described.descending = order & INDOPTION_DESC != 0;
            described.nulls_first = order & INDOPTION_NULLS_FIRST != 0;
            Some(described)
        };
        let mut descriptor = IndexDescriptor::default();
        descriptor.keys = (0..row.i16(10)?.try_into().ok()?).map(key).collect::<Option<_>>()?;
        descriptor.unique = row.flag(12)?;
        descriptor.partial = tail.nth(1)?.ok()?.is_some();
        let index = Index {
            primary: row.flag(primary)?,
            exclusion: row.flag(primary + 1)?,
            valid: row.flag(primary + 4)?,
            descriptor,
        };
        Some((row.u32(0)?, (row.u32(4)?, Box::new(index))))
    }

    /// By relation and number. System columns are not wanted.
    pub fn attribute(
        &self,
        row: Row<'_>,
        is_wanted: impl Fn(Oid) -> bool,
    ) -> Option<Option<((Oid, i16), Column)>> {
        let Release { attlen, attalign, .. } = *self.release;
        let (relation, number) = (row.u32(0)?, row.i16(attlen + 2)?);
        if number < 1 || !is_wanted(relation) {
            return Some(None);
        }
        let name = self.encoding.decode(row.name(4)?);
        let column = Column::new(name, row.u32(68)?, row.i16(attlen)?, row.byte(attalign)?)?;
        Some(Some(((relation, number), column)))
    }
}
