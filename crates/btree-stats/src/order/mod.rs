//! The sort orders of keys that can be compared without a server.

mod ffi;
#[cfg_attr(not(feature = "icu"), path = "no_icu.rs")]
mod icu;
mod libraries;
mod types;

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use pagefile::{IndexDescriptor, IndexKey, KeyOrder, KeyType};

pub use self::libraries::CollationLibraries;

type Compare = dyn Fn(&[u8], &[u8]) -> Ordering + Send + Sync;
type Normalize = dyn Fn(&[u8], &mut Vec<u8>) + Send + Sync;

/// The ascending order of values that are not NULL.
#[derive(Clone)]
struct ValueOrder {
    compare: Arc<Compare>,
    /// If values with different bytes can be equal, this writes the same bytes for those.
    normalize: Option<Arc<Normalize>>,
}

impl ValueOrder {
    fn new(compare: impl Fn(&[u8], &[u8]) -> Ordering + Send + Sync + 'static) -> Self {
        Self { compare: Arc::new(compare), normalize: None }
    }

    /// Returns the order of a deterministic collation, under which the bytes decide a tie.
    fn breaking_ties(compare: impl Fn(&[u8], &[u8]) -> Ordering + Send + Sync + 'static) -> Self {
        Self::new(move |a, b| match a == b {
            true => Ordering::Equal,
            false => compare(a, b).then_with(|| a.cmp(b)),
        })
    }

    fn normalizing(self, normalize: impl Fn(&[u8], &mut Vec<u8>) + Send + Sync + 'static) -> Self {
        Self { normalize: Some(Arc::new(normalize)), ..self }
    }

    /// The error says why the values cannot be compared.
    fn of(order: &KeyOrder, libraries: &CollationLibraries) -> Result<Self, String> {
        let unresolved = || "the catalogs do not have the definition of the key".to_owned();
        Ok(match order {
            KeyOrder::Known(key_type) => types::built_in(*key_type).ok_or_else(unresolved)?,
            KeyOrder::Collated(KeyType::PaddedText, it) => types::padded(libraries.order(it)?),
            KeyOrder::Collated(_, collation) => libraries.order(collation)?,
            // Follows `citextcmp`.
            KeyOrder::LowerCase(default, order) => {
                let both = Arc::new((libraries.lower(default)?, Self::of(order, libraries)?));
                let shared = Arc::clone(&both);
                Self::new(move |a, b| both.1.compare(&both.0(a), &both.0(b)))
                    .normalizing(move |value, out| shared.1.normalize(&shared.0(value), out))
            }
            KeyOrder::Enum(values) => types::of_enum(values),
            KeyOrder::Array(column, order) => types::of_array(column, Self::of(order, libraries)?),
            KeyOrder::Foreign(name) => {
                return Err(format!("the sort order of {name} is known only to a server"));
            }
            _ => return Err(unresolved()),
        })
    }

    #[inline]
    fn compare(&self, a: &[u8], b: &[u8]) -> Ordering {
        (self.compare)(a, b)
    }

    fn normalize(&self, value: &[u8], out: &mut Vec<u8>) {
        match &self.normalize {
            Some(normalize) => normalize(value, out),
            None => out.extend(value),
        }
    }

    /// Like [`normalize`](Self::normalize), and ends with the length, so that a list of values can
    /// be told from every other list.
    fn normalize_field(&self, value: Option<&[u8]>, out: &mut Vec<u8>) {
        let start = out.len();
        let length = value.map_or(u32::MAX, |value| {
            self.normalize(value, out);
            (out.len() - start) as u32
        });
        out.extend(length.to_le_bytes());
    }
}

/// Compares the stored values of a B-tree's key columns, by the rules of `_bt_compare`.
///
/// It knows each [`KeyOrder`] except a foreign one, if this machine has the collation.
#[derive(Clone)]
pub struct SortOrder {
    keys: Vec<IndexKey>,
    /// For each key, its order or the reason why that is not known.
    orders: Vec<Result<ValueOrder, String>>,
}

impl SortOrder {
    /// Returns the order of the keys of `index` whose columns are described. Text is compared by
    /// this machine's libraries.
    pub fn new(index: &IndexDescriptor) -> Self {
        Self::with_libraries(index, &CollationLibraries::new())
    }

    /// Like [`new`](Self::new), but text is compared by `libraries`.
    pub fn with_libraries(index: &IndexDescriptor, libraries: &CollationLibraries) -> Self {
        let keys = index.keys.iter().take(index.columns.len());
        let (keys, orders) =
            keys.map(|it| (it.clone(), ValueOrder::of(&it.order, libraries))).unzip();
        Self { keys, orders }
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
        self.orders[column] = Ok(ValueOrder::new(compare));
    }

    /// Returns the key columns.
    #[inline]
    pub fn keys(&self) -> &[IndexKey] {
        &self.keys
    }

    /// Returns the reason why the order of key `column` is not known, or `None` if it is.
    ///
    /// # Panics
    /// If the index has no such key column.
    pub fn why_unknown(&self, column: usize) -> Option<&str> {
        self.orders[column].as_ref().err().map(String::as_str)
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
        let (ordering, is_reversed) = match (a, b, &self.orders[column]) {
            (Some(a), Some(b), Ok(order)) => (order.compare(a, b), how.descending),
            (Some(a), Some(b), Err(_)) => return (a == b).then_some(Ordering::Equal),
            _ => (a.is_none().cmp(&b.is_none()), how.nulls_first),
        };
        Some(if is_reversed { ordering.reverse() } else { ordering })
    }

    /// Appends bytes to `out` that are the same for two values exactly if [`compare`](Self::compare)
    /// finds them equal, unless their order was [supplied](Self::compare_with).
    ///
    /// # Panics
    /// If the index has no such key column.
    pub fn normalize(&self, column: usize, value: &[u8], out: &mut Vec<u8>) {
        match &self.orders[column] {
            Ok(order) => order.normalize(value, out),
            Err(_) => out.extend(value),
        }
    }
}

impl fmt::Debug for SortOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SortOrder").field("keys", &self.keys).finish_non_exhaustive()
    }
}
