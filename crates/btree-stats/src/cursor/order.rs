//! Compares an index's tuples with search keys. The rules are those of `_bt_compare`.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;

use pagefile::{Column, IndexDescriptor, IndexKey, KeyOrder, KeyType, Value, ValueError, Values};

use super::compression::decompress;
use super::{Key, KeyError};
use crate::nbtree::page::HEAP_KEY_SPACE_VERSION;
use crate::nbtree::tuple::{Entry, Pivot};

type Comparison = Box<dyn Fn(&[u8], &[u8]) -> Ordering + Send + Sync>;

/// The start or the end of a scan: a position between two entries, in the index's order.
#[derive(Clone, Debug)]
pub(crate) struct ScanBound {
    pub key: Key,
    /// Whether the position is after the entries that begin with `key`, rather than before them.
    /// The server calls this `nextkey`.
    pub is_after: bool,
}

/// The error for a value that extends past the end of its tuple, or cannot be decompressed.
pub(crate) struct Malformed;

pub(crate) struct Order {
    columns: Vec<Column>,
    keys: Vec<IndexKey>,
    comparisons: Vec<Option<Comparison>>,
    /// Since version 4 (`heapkeyspace`), a pivot without a heap TID is greater than all entries to
    /// its left. In earlier versions, equal keys can lie on both sides of any pivot.
    has_strict_pivots: bool,
}

impl Order {
    pub fn new(index: &IndexDescriptor, version: u32) -> Self {
        let (columns, keys): (Vec<_>, Vec<_>) =
            index.columns.iter().cloned().zip(index.keys.iter().cloned()).unzip();
        let comparisons = keys.iter().map(|key| match key.order {
            KeyOrder::Known(key_type) => built_in(key_type),
            _ => None,
        });
        Self {
            comparisons: comparisons.collect(),
            columns,
            keys,
            has_strict_pivots: version >= HEAP_KEY_SPACE_VERSION,
        }
    }

    pub fn supply(&mut self, column: usize, comparison: Comparison) {
        self.comparisons[column] = Some(comparison);
    }

    pub fn keys(&self) -> &[IndexKey] {
        &self.keys
    }

    /// Returns the first key column whose order is not known.
    pub fn first_unknown(&self) -> Option<&IndexKey> {
        self.keys.get(self.comparisons.iter().position(Option::is_none)?)
    }

    pub fn name(&self, column: usize) -> String {
        self.columns[column].name.clone()
    }

    /// Checks that a key can be compared. Every key must pass this check first, except a key that
    /// consists of one NULL.
    pub fn check(&self, Key(values): &Key) -> Result<(), KeyError> {
        if !(1..=self.keys.len()).contains(&values.len()) {
            return Err(KeyError::Length { given: values.len(), columns: self.keys.len() });
        }
        for (number, (value, column)) in values.iter().zip(&self.columns).enumerate() {
            let Some(value) = value else { continue };
            if self.comparisons[number].is_none() {
                let order = match &self.keys[number].order {
                    KeyOrder::Foreign(name) => name.clone(),
                    _ => format!("operator class {}", self.keys[number].operator_class),
                };
                return Err(KeyError::Order { column: self.name(number), order });
            } else if column.fixed_size().is_some_and(|size| size != value.len()) {
                return Err(KeyError::Size(self.name(number)));
            }
        }
        Ok(())
    }

    /// Compares two values in ascending order, even if the column is `DESC`.
    #[inline]
    pub fn compare_values(&self, column: usize, a: &[u8], b: &[u8]) -> Ordering {
        self.comparisons[column].as_ref().expect("the key has been checked")(a, b)
    }

    /// Compares two stored values in the index's order. If the column's order is not known,
    /// identical values are still equal, and any other pair of values gives `None`.
    #[inline]
    pub fn compare_stored(
        &self,
        column: usize,
        a: Option<&[u8]>,
        b: Option<&[u8]>,
    ) -> Option<Ordering> {
        let how = &self.keys[column];
        let (ordering, is_reversed) = match (a, b, &self.comparisons[column]) {
            (Some(a), Some(b), Some(compare)) => (compare(a, b), how.descending),
            (Some(a), Some(b), None) => return (a == b).then_some(Ordering::Equal),
            _ => (a.is_none().cmp(&b.is_none()), how.nulls_first),
        };
        Some(if is_reversed { ordering.reverse() } else { ordering })
    }

    /// Returns the first value of an entry, or `None` if it is NULL.
    pub fn first_value<'a>(&self, entry: Entry<'a>) -> Result<Option<Cow<'a, [u8]>>, Malformed> {
        contents(entry.values(&self.columns).next().ok_or(Malformed)?)
    }

    /// Compares an entry with a key that has no NULLs, as SQL compares rows. Returns `None` if the
    /// result in SQL would be NULL.
    pub fn compare_rows(&self, entry: Entry<'_>, key: &Key) -> Result<Option<Ordering>, Malformed> {
        for (column, (wanted, stored)) in
            key.0.iter().flatten().zip(entry.values(&self.columns)).enumerate()
        {
            match contents(stored)?.map(|stored| self.compare_values(column, &stored, wanted)) {
                Some(Ordering::Equal) => {}
                decided => return Ok(decided),
            }
        }
        Ok(Some(Ordering::Equal))
    }

    #[inline]
    pub fn precedes(&self, entry: Entry<'_>, bound: &ScanBound) -> Result<bool, Malformed> {
        let ordering = self.compare(&mut entry.values(&self.columns), &bound.key)?;
        Ok(ordering.is_some_and(|it| it.is_lt() || it.is_eq() && bound.is_after))
    }

    /// Whether all entries to the left of `pivot` are certain to lie before `bound`.
    #[inline]
    pub fn left_precedes(&self, pivot: Pivot<'_>, bound: &ScanBound) -> Result<bool, Malformed> {
        let mut values = pivot.values(&self.columns);
        Ok(match self.compare(&mut values, &bound.key)? {
            Some(Ordering::Equal) if bound.is_after => true,
            // This avoids reading the left leaf when the key is the first one of the right leaf.
            Some(Ordering::Equal) => {
                self.has_strict_pivots && values.next().is_none() && pivot.heap_tid().is_none()
            }
            Some(ordering) => ordering.is_lt(),
            None => true,
        })
    }

    /// Whether all entries to the right of `pivot` are certain to lie after `bound`.
    #[inline]
    pub fn right_follows(&self, pivot: Pivot<'_>, bound: &ScanBound) -> Result<bool, Malformed> {
        let ordering = self.compare(&mut pivot.values(&self.columns), &bound.key)?;
        Ok(ordering.is_some_and(|it| it.is_gt() || it.is_eq() && !bound.is_after))
    }

    /// Compares a tuple with the columns of `key`, in the index's order. Returns `None` if the
    /// tuple is a truncated pivot whose remaining columns all equal the key's.
    #[inline]
    fn compare(
        &self,
        tuple: &mut Values<'_, '_>,
        key: &Key,
    ) -> Result<Option<Ordering>, Malformed> {
        for (column, (wanted, how)) in key.0.iter().zip(&self.keys).enumerate() {
            let Some(stored) = tuple.next() else { return Ok(None) };
            let (ordering, is_reversed) = match (contents(stored)?, wanted) {
                (Some(stored), Some(wanted)) => {
                    (self.compare_values(column, &stored, wanted), how.descending)
                }
                (stored, wanted) => (stored.is_none().cmp(&wanted.is_none()), how.nulls_first),
            };
            if ordering.is_ne() {
                return Ok(Some(if is_reversed { ordering.reverse() } else { ordering }));
            }
        }
        Ok(Some(Ordering::Equal))
    }
}

impl fmt::Debug for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Order").field("keys", &self.keys).finish_non_exhaustive()
    }
}

/// Returns the bytes of a value, decompressed if necessary, or `None` if it is NULL.
#[inline]
pub(crate) fn contents(
    value: Result<Option<Value<'_>>, ValueError>,
) -> Result<Option<Cow<'_, [u8]>>, Malformed> {
    let Some(value) = value.map_err(|_| Malformed)? else { return Ok(None) };
    let plain = value.contents().map(Cow::Borrowed);
    plain.or_else(|| decompress(value.raw()).map(Cow::Owned)).map(Some).ok_or(Malformed)
}

fn built_in(key_type: KeyType) -> Option<Comparison> {
    fn by<const N: usize, T: PartialOrd>(
        decode: impl Fn([u8; N]) -> T + Send + Sync + 'static,
    ) -> Comparison {
        Box::new(move |a, b| {
            // A value can have the wrong size for its type only if the catalog is damaged.
            let [a, b] = [a, b].map(|bytes| bytes.try_into().ok().map(&decode));
            // As in `float8_cmp_internal`, NaN equals itself and is greater than every other value.
            let is_nan = |it: &Option<T>| it.partial_cmp(it).is_none();
            a.partial_cmp(&b).unwrap_or_else(|| is_nan(&a).cmp(&is_nan(&b)))
        })
    }
    fn unpadded(text: &[u8]) -> &[u8] {
        &text[..text.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
    }
    Some(match key_type {
        KeyType::Int2 => by(i16::from_le_bytes),
        KeyType::Int4 | KeyType::Date => by(i32::from_le_bytes),
        KeyType::Int8 | KeyType::Timestamp | KeyType::TimestampTz => by(i64::from_le_bytes),
        KeyType::Oid => by(u32::from_le_bytes),
        KeyType::Float4 => by(f32::from_le_bytes),
        KeyType::Float8 => by(f64::from_le_bytes),
        KeyType::Bool | KeyType::Uuid | KeyType::Bytea | KeyType::Text => Box::new(<[u8]>::cmp),
        // Like `bpcharcmp`, this ignores trailing spaces.
        KeyType::PaddedText => Box::new(|a, b| unpadded(a).cmp(unpadded(b))),
        _ => return None,
    })
}
