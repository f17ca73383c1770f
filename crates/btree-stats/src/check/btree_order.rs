//! The order of the keys within a B-tree page. The rules are those of amcheck's
//! `bt_target_page_check`.

use std::cmp::Ordering;
use std::mem;

use pagefile::{BlockNumber, Column, IndexDescriptor, ItemState, KeyOrder, LinePointer, Page, Tid};

use super::entries::{Datum, Fault, IndexEntry, OrderFault};
use super::more_orders;
use crate::IndexPageError;
use crate::cursor::{Order, contents};
use crate::nbtree::page::{BtreePage, Role};
use crate::nbtree::tuple::{Entry, Pivot};
use crate::tuple::IndexTuple;

/// A place in the order of the index. Columns that were cut off, and a missing TID, stand for minus
/// infinity.
#[derive(Default)]
pub(super) struct Position<'a> {
    /// An entry has its included columns here too.
    values: Vec<Datum<'a>>,
    tid: Option<Tid>,
}

/// How two positions fail to be in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Disorder {
    /// Their values are in the wrong order.
    Values,
    /// Their values are equal, and their TIDs are in the wrong order. Before version 4 that is normal.
    Tie,
}

/// The columns of an index, and as much of their order as is known.
#[derive(Debug)]
pub(super) struct KeyRules {
    order: Order,
    columns: Vec<Column>,
    key_count: usize,
}

impl KeyRules {
    pub fn new(index: &IndexDescriptor) -> Self {
        let key_count = index.keys.len().min(index.columns.len());
        let mut order = Order::new(index, 4);
        for (number, (column, key)) in index.columns.iter().zip(&index.keys).enumerate() {
            if let Some(compare) = more_orders::order_of(column, key) {
                order.supply(number, Box::new(compare));
            }
        }
        Self { order, columns: index.columns.clone(), key_count }
    }

    /// Why the order cannot be checked from some column on, if that is so.
    pub fn unknown_order(&self) -> Option<String> {
        match self.order.first_unknown().map(|key| &key.order) {
            Some(KeyOrder::Foreign(name)) => {
                Some(format!("only a server knows the order of {name}"))
            }
            None if self.key_count > 0 => None,
            _ => Some("the catalogs lack the definition of its keys".to_owned()),
        }
    }

    /// The key columns that a pivot has.
    pub fn column_count(&self, pivot: Pivot<'_>) -> usize {
        pivot.key_count().unwrap_or(self.key_count).min(self.key_count)
    }

    pub fn key_count(&self) -> usize {
        self.key_count
    }

    /// Reads the first `count` columns of a tuple. `None` if one is malformed.
    #[inline]
    pub fn decode<'a>(
        &self,
        tuple: IndexTuple<'a>,
        count: usize,
        tid: Option<Tid>,
        into: &mut Position<'a>,
    ) -> Option<()> {
        into.values.clear();
        into.tid = tid;
        for value in tuple.values(&self.columns[..count]) {
            into.values.push(contents(value).ok()?);
        }
        Some(())
    }

    /// Like [`decode`](Self::decode) for all columns of a leaf's entry. It must also be exactly what
    /// `index_form_tuple` makes of its values, with the right flags and zeros as padding.
    #[inline]
    fn decode_entry<'a>(&self, tuple: IndexTuple<'a>, into: &mut Position<'a>) -> Option<()> {
        let (data, mut values) = (tuple.data(), tuple.values(&self.columns));
        let is_padding = |bytes: &[u8]| bytes.len() < 8 && bytes.iter().all(|&byte| byte == 0);
        let (mut end, mut null_bitmap, mut has_variable_widths) = (0, 0_u32, false);
        into.values.clear();
        for (number, column) in self.columns.iter().enumerate() {
            let value = values.next()?;
            if let Ok(Some(value)) = value {
                is_padding(&data[end..values.position() - value.raw().len()]).then_some(())?;
                end = values.position();
                null_bitmap |= 1_u32.checked_shl(number as u32)?;
                has_variable_widths |= column.fixed_size().is_none();
            }
            into.values.push(contents(value).ok()?);
        }
        let has_nulls = (null_bitmap.count_ones() as usize) < self.columns.len();
        let is_exact = is_padding(&data[end..])
            && tuple.has_variable_widths() == has_variable_widths
            && tuple.has_nulls() == has_nulls
            && (!has_nulls || tuple.null_bitmap() == null_bitmap);
        (is_exact || self.columns.is_empty()).then_some(())
    }

    fn decode_pivot<'a>(&self, pivot: Pivot<'a>, into: &mut Position<'a>) -> Option<()> {
        let is_known = self.key_count > 0;
        let has_too_many = is_known && pivot.key_count().is_some_and(|it| it > self.key_count);
        (!has_too_many).then_some(())?;
        self.decode(pivot.base(), self.column_count(pivot), pivot.heap_tid(), into)
    }

    /// `None` if `low` comes before `high`, or if that is for a column of unknown order to decide.
    #[inline]
    pub fn disorder(
        &self,
        low: &Position<'_>,
        high: &Position<'_>,
        may_be_equal: bool,
    ) -> Option<Disorder> {
        let keys = |position: &Position<'_>| position.values.len().min(self.key_count);
        for (column, (a, b)) in low.values.iter().zip(&high.values).take(self.key_count).enumerate()
        {
            match self.order.compare_stored(column, a.as_deref(), b.as_deref())? {
                Ordering::Less => return None,
                Ordering::Greater => return Some(Disorder::Values),
                Ordering::Equal => {}
            }
        }
        match (keys(low), low.tid).cmp(&(keys(high), high.tid)) {
            _ if self.key_count == 0 => None,
            Ordering::Less => None,
            Ordering::Equal if may_be_equal => None,
            _ => Some(Disorder::Tie),
        }
    }

    /// Checks a leaf or an internal page, and visits the entries that are not marked dead. Returns
    /// the first item that is out of order.
    pub fn check_page(
        &self,
        block: BlockNumber,
        page: Page<'_>,
        visit: &mut impl FnMut(IndexEntry<'_>),
    ) -> Result<Option<OrderFault>, IndexPageError> {
        let node = BtreePage::parse(page)?;
        let is_leaf = node.role == Role::Leaf;
        let mut items = node.data_items();
        if matches!(node.role, Role::Deleted | Role::HalfDead) {
            return Ok(None);
        }
        // Only a table has unused line pointers and redirects.
        let is_foreign =
            |it: LinePointer| matches!(it.state(), ItemState::Unused | ItemState::Redirect);
        if let Some(index) = page.line_pointers().position(is_foreign) {
            return Err(IndexPageError::Tuple(index as u16 + 1));
        }
        let mut first_fault: Option<OrderFault> = None;
        let mut note = |number, row: Option<Tid>, fault, disorder| {
            let (place, is_tie) = (Tid { block, offset: number }, disorder == Disorder::Tie);
            if first_fault.is_none_or(|first| first.is_tie && !is_tie) {
                first_fault =
                    Some(OrderFault { place, row: row.filter(|_| is_leaf), fault, is_tie });
            }
        };
        // The first key of an internal page is minus infinity. From version 4 on, it must say so.
        if !is_leaf && let Some(number) = items.next() {
            let first = node.pivot(number)?;
            if first.key_count().is_some_and(|count| count > 0) || first.heap_tid().is_some() {
                return Err(IndexPageError::Tuple(number));
            } else if Entry::is_plain(first.base()) {
                note(number, None, Fault::NotMinusInfinity, Disorder::Tie);
            }
        }
        let (mut previous, mut current) = (Position::default(), Position::default());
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
                && let Some(disorder) = self.disorder(&previous, &current, false)
            {
                note(number, current.tid, Fault::NotAfterPrevious, disorder);
            }
            current.tid = last_tid.or(current.tid);
            mem::swap(&mut previous, &mut current);
        }
        if let Some(high_key) = node.high_key()? {
            self.decode_pivot(high_key, &mut current).ok_or(IndexPageError::Tuple(1))?;
            if let Some(last) = items.last()
                && let Some(disorder) = self.disorder(&previous, &current, is_leaf)
            {
                note(last, previous.tid, Fault::AboveHighKey, disorder);
            }
        }
        Ok(first_fault)
    }
}

/// The first and last of a posting list's TIDs. `None` unless they are valid and ascending.
#[inline]
fn ascending_ends(mut tids: impl Iterator<Item = Tid>) -> Option<(Tid, Tid)> {
    let first = tids.next().filter(|tid| tid.offset != 0)?;
    let last = tids.try_fold(first, |last, tid| (last < tid && tid.offset != 0).then_some(tid))?;
    Some((first, last))
}
