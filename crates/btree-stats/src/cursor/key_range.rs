//! Turns a search condition into a range of the index.

use std::cmp::Ordering;
use std::ops::Bound;

use pagefile::Direction;

use super::order::{Malformed, Order, ScanBound};
use super::{Key, KeyError};
use crate::nbtree::tuple::{Entry, Pivot};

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
    pub fn equal_to(key: &Key, order: &Order) -> Result<Self, KeyError> {
        order.check(key)?;
        let [start, end] =
            [false, true].map(|is_after| Some(ScanBound { key: key.clone(), is_after }));
        Ok(Self { start, end, tests: Vec::new() })
    }

    /// Returns the range of entries whose first column is not NULL.
    pub fn not_null(order: &Order) -> Self {
        let nulls_first = order.keys()[0].nulls_first;
        let bound = Some(ScanBound { key: Key::new().null(), is_after: nulls_first });
        let (start, end) = if nulls_first { (bound, None) } else { (None, bound) };
        Self { start, end, tests: Vec::new() }
    }

    pub fn between(low: Bound<&Key>, high: Bound<&Key>, order: &Order) -> Result<Self, KeyError> {
        let low = Condition::new(low, Ordering::Greater, order)?;
        let high = Condition::new(high, Ordering::Less, order)?;
        // The leading columns in which both bounds are equal are constant in the range. The
        // direction of the next column decides which bound comes first in the index.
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
        order: &Order,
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
        order: &Order,
    ) -> Result<bool, Malformed> {
        match (direction, &self.start, &self.end) {
            (Direction::Forward, _, Some(end)) => order.right_follows(pivot, end),
            (Direction::Backward, Some(start), _) => order.left_precedes(pivot, start),
            _ => Ok(false),
        }
    }

    /// Whether an entry between the bounds satisfies the condition.
    #[inline]
    pub fn matches(&self, entry: Entry<'_>, order: &Order) -> Result<bool, Malformed> {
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
        order: &Order,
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
fn shared_columns(Key(a): &Key, Key(b): &Key, order: &Order) -> usize {
    let pairs = a.iter().flatten().zip(b.iter().flatten()).take(a.len().min(b.len()) - 1);
    pairs.enumerate().take_while(|(at, (a, b))| order.compare_values(*at, a, b).is_eq()).count()
}
