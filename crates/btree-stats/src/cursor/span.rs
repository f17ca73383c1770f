//! From a condition on values to a stretch of the index.

use std::cmp::Ordering;
use std::ops::Bound;

use pagefile::Direction;

use super::order::{Cut, Malformed, Order};
use super::{Key, KeyError};
use crate::nbtree::tuple::{Entry, Pivot};

/// The entries between two cuts that pass all tests. The default is the whole index.
#[derive(Debug, Default)]
pub(super) struct Span {
    pub start: Option<Cut>,
    pub end: Option<Cut>,
    /// A bound of several columns need not select neighbours: a later column may be NULL, or be
    /// sorted the other way. So each entry between the cuts is put to it.
    tests: Vec<Limit>,
}

/// One bound of a range.
#[derive(Debug)]
struct Limit {
    key: Key,
    is_inclusive: bool,
    /// How the entries that it admits compare with `key`.
    admits: Ordering,
}

impl Span {
    pub fn equal_to(key: &Key, order: &Order) -> Result<Self, KeyError> {
        order.check(key)?;
        let [start, end] = [false, true].map(|is_after| Some(Cut { key: key.clone(), is_after }));
        Ok(Self { start, end, tests: Vec::new() })
    }

    /// The entries whose first column is not NULL.
    pub fn not_null(order: &Order) -> Self {
        let nulls_first = order.keys()[0].nulls_first;
        let cut = Some(Cut { key: Key::new().null(), is_after: nulls_first });
        let (start, end) = if nulls_first { (cut, None) } else { (None, cut) };
        Self { start, end, tests: Vec::new() }
    }

    pub fn between(low: Bound<&Key>, high: Bound<&Key>, order: &Order) -> Result<Self, KeyError> {
        let low = Limit::new(low, Ordering::Greater, order)?;
        let high = Limit::new(high, Ordering::Less, order)?;
        // Columns in which the bounds agree are fixed. The next one decides which comes first.
        let deciding = match (&low, &high) {
            (None, None) => return Ok(Self::default()),
            (Some(low), Some(high)) => shared_columns(&low.key, &high.key, order),
            _ => 0,
        };
        let is_descending = order.keys()[deciding].descending;
        let same_way = order.keys()[deciding..].iter();
        let columns = deciding + same_way.take_while(|key| key.descending == is_descending).count();
        let (first, last) = if is_descending { (&high, &low) } else { (&low, &high) };

        let open = Self::not_null(order);
        Ok(Self {
            start: first.as_ref().map(|limit| limit.cut(columns, false)).or(open.start),
            end: last.as_ref().map(|limit| limit.cut(columns, true)).or(open.end),
            tests: low.into_iter().chain(high).filter(|limit| limit.key.0.len() > 1).collect(),
        })
    }

    /// Whether a scan finds its first entry, if any, to the right of `pivot`.
    #[inline]
    pub fn begins_right_of(
        &self,
        pivot: Pivot<'_>,
        direction: Direction,
        order: &Order,
    ) -> Result<bool, Malformed> {
        match direction {
            Direction::Forward => self.ends_before(pivot, Direction::Backward, order),
            Direction::Backward => Ok(!self.ends_before(pivot, Direction::Forward, order)?),
        }
    }

    /// Whether a scan that comes to `pivot` has nothing to find beyond it.
    #[inline]
    pub fn ends_before(
        &self,
        pivot: Pivot<'_>,
        direction: Direction,
        order: &Order,
    ) -> Result<bool, Malformed> {
        match (direction, &self.start, &self.end) {
            (Direction::Forward, _, Some(end)) => order.right_follows(pivot, end),
            (Direction::Backward, Some(start), _) => order.left_precedes(pivot, start),
            _ => Ok(false),
        }
    }

    /// Whether an entry between the cuts is wanted.
    #[inline]
    pub fn admits(&self, entry: Entry<'_>, order: &Order) -> Result<bool, Malformed> {
        for Limit { key, is_inclusive, admits } in &self.tests {
            let ordering = order.compare_rows(entry, key)?;
            if !ordering.is_some_and(|it| it == *admits || it.is_eq() && *is_inclusive) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Limit {
    fn new(bound: Bound<&Key>, admits: Ordering, order: &Order) -> Result<Option<Self>, KeyError> {
        let (Bound::Included(key) | Bound::Excluded(key)) = bound else { return Ok(None) };
        order.check(key)?;
        if let Some(column) = key.0.iter().position(Option::is_none) {
            return Err(KeyError::Null(order.name(column)));
        }
        let is_inclusive = matches!(bound, Bound::Included(_));
        Ok(Some(Self { key: key.clone(), is_inclusive, admits }))
    }

    /// The cut by at most `columns`, which keeps all that the further ones might admit.
    fn cut(&self, columns: usize, is_end: bool) -> Cut {
        let all = self.key.0.len();
        let keeps_equal = self.is_inclusive || columns < all;
        Cut { key: self.key.prefix(columns.min(all)), is_after: keeps_equal == is_end }
    }
}

/// The leading columns in which two keys are equal, short of the last that both have.
fn shared_columns(Key(a): &Key, Key(b): &Key, order: &Order) -> usize {
    let pairs = a.iter().flatten().zip(b.iter().flatten()).take(a.len().min(b.len()) - 1);
    pairs.enumerate().take_while(|(at, (a, b))| order.compare_values(*at, a, b).is_eq()).count()
}
