//! The sort orders of keys that can be compared without a server.

use std::cmp::Ordering;
use std::fmt;

use pagefile::format::numeric;
use pagefile::{IndexDescriptor, IndexKey, KeyOrder, KeyType, Oid};

// The OIDs of the types in `pg_type`.
const CHAR: Oid = 18;
const OIDVECTOR: Oid = 30;
const MACADDR8: Oid = 774;
const MONEY: Oid = 790;
const MACADDR: Oid = 829;
const TIME: Oid = 1083;
const NUMERIC: Oid = 1700;

type Comparison = Box<dyn Fn(&[u8], &[u8]) -> Ordering + Send + Sync>;

/// Compares the stored values of a B-tree's key columns, by the rules of `_bt_compare`.
///
/// It knows the order of each [`KeyType`], and the default order of `"char"`, `oidvector`,
/// `macaddr`, `macaddr8`, `money`, `time` and `numeric`.
pub struct SortOrder {
    keys: Vec<IndexKey>,
    comparisons: Vec<Option<Comparison>>,
}

impl SortOrder {
    /// Returns the order of the keys of `index` whose columns are described.
    pub fn new(index: &IndexDescriptor) -> Self {
        let pairs = index.keys.iter().zip(&index.columns);
        let (keys, comparisons) =
            pairs.map(|(key, column)| (key.clone(), built_in(&key.order, column.type_oid))).unzip();
        Self { keys, comparisons }
    }

    /// Returns the order of only those keys that have a [`KeyType`]. A search key of any other type
    /// may be text that nobody has converted to the stored form, so such a search is refused.
    pub(crate) fn for_search(index: &IndexDescriptor) -> Self {
        let mut order = Self::new(index);
        for (key, comparison) in order.keys.iter().zip(&mut order.comparisons) {
            comparison.take_if(|_| !matches!(key.order, KeyOrder::Known(_)));
        }
        order
    }

    /// Supplies the ascending order of key `column`, counted from 0.
    ///
    /// # Panics
    /// If the index has no such key column.
    pub fn compare_with(
        &mut self,
        column: usize,
        compare: impl Fn(&[u8], &[u8]) -> Ordering + Send + Sync + 'static,
    ) {
        self.comparisons[column] = Some(Box::new(compare));
    }

    /// Returns the key columns.
    #[inline]
    pub fn keys(&self) -> &[IndexKey] {
        &self.keys
    }

    /// Whether the order of key `column` is known.
    pub fn is_known(&self, column: usize) -> bool {
        self.comparisons.get(column).is_some_and(Option::is_some)
    }

    /// Compares two values in the index's order, which includes `DESC` and `NULLS FIRST`. The
    /// values are not compressed and have no length header, and `None` means NULL.
    ///
    /// If the column's order is not known, identical values are still equal, and any other pair of
    /// values gives `None`.
    ///
    /// # Panics
    /// If the index has no such key column.
    #[inline]
    pub fn compare(&self, column: usize, a: Option<&[u8]>, b: Option<&[u8]>) -> Option<Ordering> {
        let how = &self.keys[column];
        let (ordering, is_reversed) = match (a, b, &self.comparisons[column]) {
            (Some(a), Some(b), Some(compare)) => (compare(a, b), how.descending),
            (Some(a), Some(b), None) => return (a == b).then_some(Ordering::Equal),
            _ => (a.is_none().cmp(&b.is_none()), how.nulls_first),
        };
        Some(if is_reversed { ordering.reverse() } else { ordering })
    }
}

impl fmt::Debug for SortOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SortOrder").field("keys", &self.keys).finish_non_exhaustive()
    }
}

fn built_in(order: &KeyOrder, type_oid: Oid) -> Option<Comparison> {
    Some(match order {
        KeyOrder::Known(key_type) => match key_type {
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
        },
        // The text begins with "type" only if the column has its type's default operator class.
        KeyOrder::Foreign(name) if name.starts_with("type ") => match type_oid {
            CHAR | MACADDR8 | MACADDR => Box::new(<[u8]>::cmp),
            OIDVECTOR => Box::new(oid_vectors),
            MONEY | TIME => by(i64::from_le_bytes),
            NUMERIC => Box::new(numeric::compare),
            _ => return None,
        },
        _ => return None,
    })
}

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

/// Follows `btoidvectorcmp`: a shorter vector sorts first, and vectors of equal length are compared
/// element by element.
fn oid_vectors(a: &[u8], b: &[u8]) -> Ordering {
    fn oids(vector: &[u8]) -> impl Iterator<Item = u32> {
        const ARRAY_HEADER_WORDS: usize = 5;
        vector.as_chunks().0.iter().skip(ARRAY_HEADER_WORDS).copied().map(u32::from_le_bytes)
    }
    a.len().cmp(&b.len()).then_with(|| oids(a).cmp(oids(b)))
}
