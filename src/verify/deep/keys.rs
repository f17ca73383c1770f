//! Hashes the key of a row and the key of its index entry, so that the two can be compared.
//!
//! For a plain column, a B-tree stores the same bytes as the table. Only the length header and the
//! compression can differ, so both are removed before hashing. amcheck's `bt_normalize_tuple`
//! solves the same problem. This works for any data type, even if its sort order is unknown.

use btree_stats::AccessMethod;

use datadir::Index;
use heapscan::HeapTuple;
use pagefile::format::varlena::Varlena;
use pagefile::{Column, IndexDescriptor, Oid, Value};

use crate::verify::index::{Datum, hash};

const NAME_TYPE: Oid = 19;
const CSTRING_TYPE: Oid = 2275;

/// The hash of a NULL, and of a key that is not compared.
const NO_KEY: u64 = 0;

/// How the entries of an index are matched with rows.
pub(super) enum IndexKeys {
    /// Some rows need no entry, and we cannot tell which.
    NotCompared,
    /// Every row has an entry. Each pair is an index column and the table column that it copies.
    Columns(Vec<(usize, usize)>),
    /// A row has an entry unless this table column is NULL. Hash indexes do not store NULLs.
    UnlessNull(usize),
    /// Every row has one or more entries, which are not summed.
    AtLeastOne,
}

impl IndexKeys {
    /// Decides how to match the index with its table, and records in `table` which columns that
    /// needs. The error is the reason why the two cannot be compared.
    pub fn new(
        method: AccessMethod,
        index: &Index,
        columns: &[Column],
        table: &mut TableKeys,
    ) -> Result<Self, &'static str> {
        // `pg_index.indkey` has 0 for an expression.
        let source = |&number: &i16| {
            usize::try_from(number).ok()?.checked_sub(1).filter(|&it| it < columns.len())
        };
        let mut sources = index.table_columns.iter().map(source);
        match method {
            AccessMethod::Brin => Err("a BRIN index has no entries for individual rows"),
            _ if index.descriptor.partial => Err("the index is partial"),
            AccessMethod::Gin => Ok(Self::AtLeastOne),
            AccessMethod::Hash => {
                let column = sources.next().flatten();
                let column = column.ok_or("the key is an expression that may be NULL")?;
                table.require(columns, column, Need::Nullness);
                Ok(Self::UnlessNull(column))
            }
            AccessMethod::Btree => {
                let pairs = index.descriptor.columns.iter().zip(sources).enumerate();
                let copies = pairs.filter_map(|(number, (stored, source))| {
                    let (source, original) = source.map(|it| (it, &columns[it]))?;
                    let need = match (original.type_oid, stored.type_oid) {
                        (NAME_TYPE, CSTRING_TYPE) => Need::Name,
                        (NAME_TYPE, _) => return None,
                        (original, stored) if original == stored => Need::Value,
                        _ => return None,
                    };
                    table.require(columns, source, need);
                    Some((number, source))
                });
                Ok(Self::Columns(copies.collect()))
            }
            _ => Ok(Self::Columns(Vec::new())),
        }
    }

    /// Returns the reason why entries are matched with rows without comparing their whole keys.
    pub fn why_incomplete(
        &self,
        method: AccessMethod,
        index: &IndexDescriptor,
    ) -> Option<&'static str> {
        match self {
            Self::NotCompared => None,
            _ if method != AccessMethod::Btree => Some("the index is not a B-tree"),
            _ if index.columns.is_empty() => Some("the index's columns are not in the catalogs"),
            Self::Columns(pairs) if pairs.len() == index.columns.len() => None,
            _ => Some("a key is an expression, or has a different type in the table"),
        }
    }

    /// Returns the hash of the key that a row's entry must have, or `None` to leave the row out.
    /// `columns` is the result of [`TableKeys::hash_columns`].
    #[inline]
    pub fn of_row(&self, columns: Option<&[u64]>) -> Option<u64> {
        match (self, columns) {
            (Self::Columns(pairs), Some(columns)) => {
                Some(combine(pairs.iter().map(|&(_, source)| columns[source])))
            }
            (Self::Columns(_), None) => Some(NO_KEY),
            (Self::UnlessNull(column), Some(columns)) if columns[*column] != NO_KEY => Some(NO_KEY),
            _ => None,
        }
    }

    /// Returns two hashes for an index entry. The first applies if the columns of its row were
    /// hashed, and the second if they could not be. `None` leaves the entry out.
    #[inline]
    pub fn of_entry(&self, values: &[Datum<'_>]) -> [Option<u64>; 2] {
        match self {
            Self::Columns(pairs) => {
                let value = |number: usize| values.get(number)?.as_deref().map(hash);
                let key = combine(pairs.iter().map(|&(number, _)| value(number).unwrap_or(NO_KEY)));
                [Some(key), Some(NO_KEY)]
            }
            Self::UnlessNull(_) => [Some(NO_KEY), None],
            Self::NotCompared | Self::AtLeastOne => [None, None],
        }
    }
}

#[inline]
fn combine(columns: impl Iterator<Item = u64>) -> u64 {
    columns.reduce(|key, column| hash((key, column))).unwrap_or(NO_KEY)
}

/// How much the indexes need to know about a column. Each variant includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Nothing,
    Nullness,
    Value,
    /// The table pads a `name` to 64 bytes, and a B-tree stores it as a C string.
    Name,
}

/// The columns of a table, up to the last one that an index needs.
#[derive(Default)]
pub(super) struct TableKeys {
    columns: Vec<Column>,
    needs: Vec<Need>,
}

impl TableKeys {
    fn require(&mut self, columns: &[Column], number: usize, need: Need) {
        if number >= self.columns.len() {
            self.columns = columns[..=number].to_vec();
            self.needs.resize(number + 1, Need::Nothing);
        }
        self.needs[number] = self.needs[number].max(need);
    }

    /// Fills `hashes` with a hash for each column. Returns `None` if a needed value is not in the
    /// tuple, because it is in the TOAST table or is the default of a column that was added later.
    #[inline]
    pub fn hash_columns<'h>(
        &self,
        tuple: HeapTuple<'_>,
        hashes: &'h mut Vec<u64>,
    ) -> Option<&'h [u64]> {
        hashes.clear();
        for (value, need) in tuple.values(&self.columns).zip(&self.needs) {
            hashes.push(match (value.ok()?, need) {
                (None, _) | (_, Need::Nothing) => NO_KEY,
                (Some(_), Need::Nullness) => !NO_KEY,
                (Some(value), Need::Value) => hash_value(value)?,
                (Some(value), Need::Name) => hash(value.raw().split(|&byte| byte == 0).next()?),
            });
        }
        (hashes.len() == self.needs.len()).then_some(hashes)
    }
}

#[inline]
fn hash_value(value: Value<'_>) -> Option<u64> {
    match value.decompressed() {
        Some(contents) => Some(hash(&*contents)),
        None if matches!(value.varlena(), Some(Varlena::Toast(_))) => None,
        // A value that cannot be decompressed is hashed as it is, so it matches no entry.
        None => Some(hash(value.raw())),
    }
}
