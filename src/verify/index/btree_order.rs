//! Checks the order of the keys within one B-tree page. The rules are those of amcheck's
//! `bt_target_page_check`.

use std::cmp::Ordering;
use std::mem;

use btree_stats::{IndexPageError, SortOrder};
use pagefile::format::btree::{BtreePage, BtreeRole, Pivot, is_plain};
use pagefile::format::index_tuple::IndexTuple;
use pagefile::{
    BlockNumber, Column, IndexDescriptor, ItemState, KeyOrder, LinePointer, Page, Tid, Value,
};

use super::evidence::{Datum, IndexEntry, OrderProblem, OrderProblemKind};

/// A position in the sort order of the index. As in `_bt_compare`, truncated columns and a missing
/// heap TID stand for minus infinity.
#[derive(Default)]
pub(super) struct KeyPosition<'a> {
    /// The column values. For a leaf entry, they include the `INCLUDE` columns.
    values: Vec<Datum<'a>>,
    tid: Option<Tid>,
}

/// The way in which two positions are out of order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Violation {
    /// Their values are in the wrong order.
    Values,
    /// Their values are equal, and their heap TIDs are in the wrong order. That is normal before
    /// B-tree version 4.
    Tie,
}

/// The columns of an index, and the sort order of those key columns whose order is known.
#[derive(Debug)]
pub(super) struct KeyRules {
    order: SortOrder,
    columns: Vec<Column>,
    key_count: usize,
}

impl KeyRules {
    pub fn new(index: &IndexDescriptor) -> Self {
        let order = SortOrder::new(index);
        Self { key_count: order.keys().len(), order, columns: index.columns.clone() }
    }

    /// If the order of some key column is not known, returns the reason. That column and the ones
    /// after it cannot be checked.
    pub fn unknown_order(&self) -> Option<String> {
        let unknown = (0..self.key_count).find(|&column| !self.order.is_known(column));
        match unknown.map(|column| &self.order.keys()[column].order) {
            Some(KeyOrder::Foreign(name)) => {
                Some(format!("the sort order of {name} is known only to a server"))
            }
            None if self.key_count > 0 => None,
            _ => Some("the catalogs do not have the definition of its keys".to_owned()),
        }
    }

    /// Returns the number of key columns that a pivot has.
    pub fn column_count(&self, pivot: Pivot<'_>) -> usize {
        pivot.key_count().unwrap_or(self.key_count).min(self.key_count)
    }

    pub fn key_count(&self) -> usize {
        self.key_count
    }

    /// Reads the first `count` columns of a tuple. Returns `None` if one is malformed.
    #[inline]
    pub fn decode<'a>(
        &self,
        tuple: IndexTuple<'a>,
        count: usize,
        tid: Option<Tid>,
        into: &mut KeyPosition<'a>,
    ) -> Option<()> {
        into.values.clear();
        into.tid = tid;
        for value in tuple.values(&self.columns[..count]) {
            into.values.push(datum(value.ok()?)?);
        }
        Some(())
    }

    /// Like [`decode`](Self::decode), but for all columns of a leaf entry. The entry must also be
    /// exactly what `index_form_tuple` would build from its values, with the right flags and with
    /// zeros as padding.
    #[inline]
    fn decode_entry<'a>(&self, tuple: IndexTuple<'a>, into: &mut KeyPosition<'a>) -> Option<()> {
        let (data, mut values) = (tuple.data(), tuple.values(&self.columns));
        let is_padding = |bytes: &[u8]| bytes.len() < 8 && bytes.iter().all(|&byte| byte == 0);
        let (mut end, mut null_bitmap, mut has_variable_widths) = (0, 0_u32, false);
        into.values.clear();
        for (number, column) in self.columns.iter().enumerate() {
            let value = values.next()?.ok()?;
            if let Some(value) = value {
                is_padding(&data[end..values.position() - value.raw().len()]).then_some(())?;
                end = values.position();
                null_bitmap |= 1_u32.checked_shl(number as u32)?;
                has_variable_widths |= column.fixed_size().is_none();
            }
            into.values.push(datum(value)?);
        }
        let has_nulls = (null_bitmap.count_ones() as usize) < self.columns.len();
        let is_exact = is_padding(&data[end..])
            && tuple.has_variable_widths() == has_variable_widths
            && tuple.has_nulls() == has_nulls
            && (!has_nulls || tuple.null_bitmap() == null_bitmap);
        (is_exact || self.columns.is_empty()).then_some(())
    }

    fn decode_pivot<'a>(&self, pivot: Pivot<'a>, into: &mut KeyPosition<'a>) -> Option<()> {
        let is_known = self.key_count > 0;
        let has_too_many = is_known && pivot.key_count().is_some_and(|it| it > self.key_count);
        (!has_too_many).then_some(())?;
        self.decode(pivot.base(), self.column_count(pivot), pivot.heap_tid(), into)
    }

    /// Checks that `low` sorts before `high`. Returns `None` if it does, or if the answer depends
    /// on a column whose order is not known.
    #[inline]
    pub fn violation(
        &self,
        low: &KeyPosition<'_>,
        high: &KeyPosition<'_>,
        may_be_equal: bool,
    ) -> Option<Violation> {
        let keys = |position: &KeyPosition<'_>| position.values.len().min(self.key_count);
        for (column, (a, b)) in low.values.iter().zip(&high.values).take(self.key_count).enumerate()
        {
            match self.order.compare(column, a.as_deref(), b.as_deref())? {
                Ordering::Less => return None,
                Ordering::Greater => return Some(Violation::Values),
                Ordering::Equal => {}
            }
        }
        match (keys(low), low.tid).cmp(&(keys(high), high.tid)) {
            _ if self.key_count == 0 => None,
            Ordering::Less => None,
            Ordering::Equal if may_be_equal => None,
            _ => Some(Violation::Tie),
        }
    }

    /// Checks a leaf or an internal page, and calls `visit` for each entry that is not marked dead.
    /// Returns the first item that is out of order.
    pub fn check_page(
        &self,
        block: BlockNumber,
        page: Page<'_>,
        visit: &mut impl FnMut(IndexEntry<'_>),
    ) -> Result<Option<OrderProblem>, IndexPageError> {
        let node = BtreePage::parse(page)?;
        let is_leaf = node.role == BtreeRole::Leaf;
        let mut items = node.data_items();
        if matches!(node.role, BtreeRole::Deleted | BtreeRole::HalfDead) {
            return Ok(None);
        }
        // Unused line pointers and redirects occur only in tables.
        let is_foreign =
            |it: LinePointer| matches!(it.state(), ItemState::Unused | ItemState::Redirect);
        if let Some(index) = page.line_pointers().position(is_foreign) {
            return Err(IndexPageError::Tuple(index as u16 + 1));
        }
        let mut first_problem: Option<OrderProblem> = None;
        let mut note = |number, row: Option<Tid>, kind, violation| {
            let (place, is_tie) = (Tid { block, offset: number }, violation == Violation::Tie);
            if first_problem.is_none_or(|first| first.is_tie && !is_tie) {
                first_problem =
                    Some(OrderProblem { place, row: row.filter(|_| is_leaf), kind, is_tie });
            }
        };
        // The first key of an internal page is minus infinity. Since version 4, it must be marked
        // as having no columns, as `_bt_check_natts` requires.
        if !is_leaf && let Some(number) = items.next() {
            let first = node.pivot(number)?;
            if first.key_count().is_some_and(|count| count > 0) || first.heap_tid().is_some() {
                return Err(IndexPageError::Tuple(number));
            } else if is_plain(first.base()) {
                note(number, None, OrderProblemKind::NotMinusInfinity, Violation::Tie);
            }
        }
        let (mut previous, mut current) = (KeyPosition::default(), KeyPosition::default());
        for number in items.clone() {
            let malformed = IndexPageError::Tuple(number);
            let mut last_tid = None;
            if is_leaf {
                let entry = node.entry(number)?;
                let (first, last) = ascending_ends(entry.tids()).ok_or(malformed)?;
                self.decode_entry(entry.base(), &mut current).ok_or(malformed)?;
                (current.tid, last_tid) = (Some(first), Some(last));
                if !node.is_dead(number) {
                    let place = Tid { block, offset: number };
                    visit(IndexEntry { place, values: &current.values, rows: entry.raw_tids() });
                }
            } else {
                self.decode_pivot(node.pivot(number)?, &mut current).ok_or(malformed)?;
            }
            if number > items.start
                && let Some(violation) = self.violation(&previous, &current, false)
            {
                note(number, current.tid, OrderProblemKind::NotAfterPrevious, violation);
            }
            current.tid = last_tid.or(current.tid);
            mem::swap(&mut previous, &mut current);
        }
        if let Some(high_key) = node.high_key()? {
            self.decode_pivot(high_key, &mut current).ok_or(IndexPageError::Tuple(1))?;
            if let Some(last) = items.last()
                && let Some(violation) = self.violation(&previous, &current, is_leaf)
            {
                note(last, previous.tid, OrderProblemKind::AboveHighKey, violation);
            }
        }
        Ok(first_problem)
    }
}

/// Returns the first and last TIDs of a posting list, or `None` unless all TIDs are valid and in
/// ascending order.
#[inline]
fn ascending_ends(mut tids: impl Iterator<Item = Tid>) -> Option<(Tid, Tid)> {
    let first = tids.next().filter(|tid| tid.offset != 0)?;
    let last = tids.try_fold(first, |last, tid| (last < tid && tid.offset != 0).then_some(tid))?;
    Some((first, last))
}

/// Returns `None` if the value cannot be decompressed.
#[inline]
fn datum(value: Option<Value<'_>>) -> Option<Datum<'_>> {
    value.map_or(Some(None), |it| it.decompressed().map(Some))
}
