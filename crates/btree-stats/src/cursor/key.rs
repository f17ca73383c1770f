//! The keys that a B-tree is searched for, and the range of the index that a search covers.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::Bound;

use pagefile::format::btree::{HEAP_KEY_SPACE_VERSION, LeafTuple, Pivot};
use pagefile::{Column, Direction, IndexDescriptor, Value, ValueError, Values};

use crate::SortOrder;

/// The values to search for in an index's first columns. Each is in its stored form: little-endian,
/// in the database's encoding, and without a length header.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Key(Vec<Option<Box<[u8]>>>);

impl Key {
    /// Creates a key with no values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the next column's value.
    pub fn value(mut self, bytes: impl AsRef<[u8]>) -> Self {
        // Avoid spare capacity: keys are short, and a caller may hold millions of them.
        self.0.reserve_exact(1);
        self.0.push(Some(bytes.as_ref().into()));
        self
    }

    /// Adds a NULL as the next column's value.
    pub fn null(mut self) -> Self {
        self.0.reserve_exact(1);
        self.0.push(None);
        self
    }

    fn prefix(&self, columns: usize) -> Self {
        Self(self.0[..columns].to_vec())
    }
}

/// Why an index cannot be searched for a [`Key`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The key has no values, or more than the index has key columns.
    #[error("the key has {given} values, but the index has {columns} key columns")]
    #[non_exhaustive]
    Length {
        /// The number of values in the key.
        given: usize,
        /// The number of key columns in the index.
        columns: usize,
    },
    /// The sort order of this column is not known.
    #[error("cannot search by column \"{column}\": {why}")]
    #[non_exhaustive]
    Order {
        /// The column's name.
        column: String,
        /// The reason, which names the type, collation or operator class.
        why: String,
    },
    /// The value for this column does not have the size of the column's type.
    #[error("the value for column \"{0}\" has the wrong size")]
    Size(String),
    /// A range has NULL as a bound for this column.
    #[error("a range cannot begin or end at NULL in column \"{0}\"")]
    Null(String),
}

/// The start or the end of a scan: a position between two entries, in the index's order.
#[derive(Clone, Debug)]
pub(super) struct ScanBound {
    pub key: Key,
    /// Whether the position is after the entries that begin with `key`, rather than before them.
    /// The server calls this `nextkey`.
    pub is_after: bool,
}

/// The error for a value that extends past the end of its tuple, or cannot be decompressed.
pub(super) struct Malformed;

/// Compares an index's tuples with search keys.
#[derive(Debug)]
pub(super) struct SearchOrder {
    pub sort: SortOrder,
    columns: Vec<Column>,
    /// Since version 4 (`heapkeyspace`), a pivot without a heap TID is greater than all entries to
    /// its left. In earlier versions, equal keys can lie on both sides of any pivot.
    has_strict_pivots: bool,
}

impl SearchOrder {
    pub fn new(index: &IndexDescriptor, sort: SortOrder, version: u32) -> Self {
        let columns = index.columns[..sort.keys().len()].to_vec();
        Self { sort, columns, has_strict_pivots: version >= HEAP_KEY_SPACE_VERSION }
    }

    fn name(&self, column: usize) -> String {
        self.columns[column].name.clone()
    }

    /// Checks that a key can be compared. Every key must pass this check first, except a key that
    /// consists of one NULL.
    fn check(&self, Key(values): &Key) -> Result<(), KeyError> {
        if !(1..=self.sort.keys().len()).contains(&values.len()) {
            return Err(KeyError::Length { given: values.len(), columns: self.sort.keys().len() });
        }
        for (number, (value, column)) in values.iter().zip(&self.columns).enumerate() {
            let Some(value) = value else { continue };
            if let Some(why) = self.sort.why_unknown(number) {
                return Err(KeyError::Order { column: self.name(number), why: why.to_owned() });
            } else if column.fixed_size().is_some_and(|size| size != value.len()) {
                return Err(KeyError::Size(self.name(number)));
            }
        }
        Ok(())
    }

    /// Compares two values in ascending order, even if the column is `DESC`.
    #[inline]
    fn compare_values(&self, column: usize, a: &[u8], b: &[u8]) -> Ordering {
        let ordering = self.compare_column(column, Some(a), Some(b));
        if self.sort.keys()[column].descending { ordering.reverse() } else { ordering }
    }

    #[inline]
    fn compare_column(&self, column: usize, a: Option<&[u8]>, b: Option<&[u8]>) -> Ordering {
        self.sort.compare(column, a, b).expect("the key has been checked")
    }

    /// Returns the first value of an entry, or `None` if it is NULL.
    pub fn first_value<'a>(
        &self,
        entry: LeafTuple<'a>,
    ) -> Result<Option<Cow<'a, [u8]>>, Malformed> {
        contents(entry.values(&self.columns).next().ok_or(Malformed)?)
    }

    /// Compares an entry with a key that has no NULLs, as SQL compares rows. Returns `None` if the
    /// result in SQL would be NULL.
    fn compare_rows(&self, entry: LeafTuple<'_>, key: &Key) -> Result<Option<Ordering>, Malformed> {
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
    pub fn precedes(&self, entry: LeafTuple<'_>, bound: &ScanBound) -> Result<bool, Malformed> {
        let ordering = self.compare(&mut entry.values(&self.columns), &bound.key)?;
        Ok(ordering.is_some_and(|it| it.is_lt() || it.is_eq() && bound.is_after))
    }

    /// Whether all entries to the left of `pivot` are certain to lie before `bound`.
    #[inline]
    fn left_precedes(&self, pivot: Pivot<'_>, bound: &ScanBound) -> Result<bool, Malformed> {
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
    fn right_follows(&self, pivot: Pivot<'_>, bound: &ScanBound) -> Result<bool, Malformed> {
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
        for (column, wanted) in key.0.iter().enumerate() {
            let Some(stored) = tuple.next() else { return Ok(None) };
            let stored = contents(stored)?;
            let ordering = self.compare_column(column, stored.as_deref(), wanted.as_deref());
            if ordering.is_ne() {
                return Ok(Some(ordering));
            }
        }
        Ok(Some(Ordering::Equal))
    }
}

/// Returns the bytes of a value, decompressed if necessary, or `None` if it is NULL. An index has
/// no TOAST table, but `index_form_tuple` compresses a value of more than about 500 bytes.
#[inline]
fn contents(
    value: Result<Option<Value<'_>>, ValueError>,
) -> Result<Option<Cow<'_, [u8]>>, Malformed> {
    value.or(Err(Malformed))?.map(|it| it.decompressed().ok_or(Malformed)).transpose()
}

/// The entries between two bounds that pass all `tests`. The default is the whole index.
#[derive(Debug, Default)]
pub(super) struct KeyRange {
    pub start: Option<ScanBound>,
    pub end: Option<ScanBound>,
    /// The entries that satisfy a comparison of several columns are not always adjacent, because a
    /// later column may be NULL or be sorted in the opposite direction. So each entry between the
    /// bounds is also tested, as in `_bt_check_rowcompare`.
    tests: Vec<Condition>,
}

/// One side of a range condition, such as `(a, b) >= (1, 2)`.
#[derive(Debug)]
struct Condition {
    key: Key,
    is_inclusive: bool,
    /// How a matching entry compares with `key`.
    accepted: Ordering,
}

impl KeyRange {
    pub fn equal_to(key: &Key, order: &SearchOrder) -> Result<Self, KeyError> {
        order.check(key)?;
        let [start, end] =
            [false, true].map(|is_after| Some(ScanBound { key: key.clone(), is_after }));
        Ok(Self { start, end, tests: Vec::new() })
    }

    /// Returns the range of entries whose first column is not NULL.
    pub fn not_null(order: &SearchOrder) -> Self {
        let nulls_first = order.sort.keys()[0].nulls_first;
        let bound = Some(ScanBound { key: Key::new().null(), is_after: nulls_first });
        let (start, end) = if nulls_first { (bound, None) } else { (None, bound) };
        Self { start, end, tests: Vec::new() }
    }

    pub fn between(
        low: Bound<&Key>,
        high: Bound<&Key>,
        order: &SearchOrder,
    ) -> Result<Self, KeyError> {
        let low = Condition::new(low, Ordering::Greater, order)?;
        let high = Condition::new(high, Ordering::Less, order)?;
        // The leading columns in which both bounds are equal are constant in the range. The
        // direction of the next column decides which bound comes first in the index.
        let deciding = match (&low, &high) {
            (None, None) => return Ok(Self::default()),
            (Some(low), Some(high)) => shared_columns(&low.key, &high.key, order),
            _ => 0,
        };
        let is_descending = order.sort.keys()[deciding].descending;
        let same_way = order.sort.keys()[deciding..].iter();
        let columns = deciding + same_way.take_while(|key| key.descending == is_descending).count();
        let (first, last) = if is_descending { (&high, &low) } else { (&low, &high) };

        let open = Self::not_null(order);
        Ok(Self {
            start: first.as_ref().map(|condition| condition.bound(columns, false)).or(open.start),
            end: last.as_ref().map(|condition| condition.bound(columns, true)).or(open.end),
            tests: low
                .into_iter()
                .chain(high)
                .filter(|condition| condition.key.0.len() > 1)
                .collect(),
        })
    }

    /// Whether the first entry of a scan, if there is one, lies to the right of `pivot`.
    #[inline]
    pub fn begins_right_of(
        &self,
        pivot: Pivot<'_>,
        direction: Direction,
        order: &SearchOrder,
    ) -> Result<bool, Malformed> {
        match direction {
            Direction::Forward => self.ends_before(pivot, Direction::Backward, order),
            Direction::Backward => Ok(!self.ends_before(pivot, Direction::Forward, order)?),
        }
    }

    /// Whether a scan that reaches `pivot` can find no more entries beyond it.
    #[inline]
    pub fn ends_before(
        &self,
        pivot: Pivot<'_>,
        direction: Direction,
        order: &SearchOrder,
    ) -> Result<bool, Malformed> {
        match (direction, &self.start, &self.end) {
            (Direction::Forward, _, Some(end)) => order.right_follows(pivot, end),
            (Direction::Backward, Some(start), _) => order.left_precedes(pivot, start),
            _ => Ok(false),
        }
    }

    /// Whether an entry between the bounds satisfies the condition.
    #[inline]
    pub fn matches(&self, entry: LeafTuple<'_>, order: &SearchOrder) -> Result<bool, Malformed> {
        for Condition { key, is_inclusive, accepted } in &self.tests {
            let ordering = order.compare_rows(entry, key)?;
            if !ordering.is_some_and(|it| it == *accepted || it.is_eq() && *is_inclusive) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Condition {
    fn new(
        bound: Bound<&Key>,
        accepted: Ordering,
        order: &SearchOrder,
    ) -> Result<Option<Self>, KeyError> {
        let (Bound::Included(key) | Bound::Excluded(key)) = bound else { return Ok(None) };
        order.check(key)?;
        if let Some(column) = key.0.iter().position(Option::is_none) {
            return Err(KeyError::Null(order.name(column)));
        }
        let is_inclusive = matches!(bound, Bound::Included(_));
        Ok(Some(Self { key: key.clone(), is_inclusive, accepted }))
    }

    /// Returns a scan bound that uses at most `columns` columns of the key. If columns are left
    /// out, the bound includes every entry that they might accept.
    fn bound(&self, columns: usize, is_end: bool) -> ScanBound {
        let all = self.key.0.len();
        let keeps_equal = self.is_inclusive || columns < all;
        ScanBound { key: self.key.prefix(columns.min(all)), is_after: keeps_equal == is_end }
    }
}

/// Returns the number of leading columns in which two keys are equal. The last column that both
/// keys have is never counted.
fn shared_columns(Key(a): &Key, Key(b): &Key, order: &SearchOrder) -> usize {
    let pairs = a.iter().flatten().zip(b.iter().flatten()).take(a.len().min(b.len()) - 1);
    pairs.enumerate().take_while(|(at, (a, b))| order.compare_values(*at, a, b).is_eq()).count()
}
