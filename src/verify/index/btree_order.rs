//! Checks the order of the keys within one B-tree page. The rules are those of amcheck's
//! `bt_target_page_check`.

use std::cmp::Ordering;
use std::mem;

use btree_stats::{CollationLibraries, IndexPageError, SortOrder};
use pagefile::format::btree::{
    BTP_HAS_FULLXID, BTP_HAS_GARBAGE, BtreePage, BtreeRole, Pivot, is_plain,
};
use pagefile::format::index_tuple::{IndexTuple, TID_SIZE};
use pagefile::{
    BlockNumber, Column, IndexDescriptor, IndexKey, ItemState, KeyOrder, LinePointer, Page, Tid,
    Value,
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
#[derive(Clone, Copy, Debug)]
pub(super) struct Violation {
    /// Whether their values are equal, and their heap TIDs are in the wrong order. That is normal
    /// before B-tree version 4.
    is_tie: bool,
    is_by_library: bool,
}

impl Violation {
    pub fn at(self, place: Tid, row: Option<Tid>, kind: OrderProblemKind) -> OrderProblem {
        OrderProblem { place, row, kind, is_tie: self.is_tie, is_by_library: self.is_by_library }
    }
}

/// What a job wants to learn from the order of the keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Question {
    /// Whether the index is damaged. Only the library that the server had can show that.
    IsDamaged,
    /// Whether the index works with the given libraries.
    FitsLibraries,
}

/// The columns of an index, and the sort order of those key columns whose order is known.
#[derive(Debug)]
pub(crate) struct KeyRules {
    order: SortOrder,
    columns: Vec<Column>,
    key_count: usize,
    question: Question,
    /// For each key, whether it is compared by a library that may differ from the server's.
    is_by_other_library: Vec<bool>,
    pub is_unique: bool,
}

impl KeyRules {
    pub fn new(
        index: &IndexDescriptor,
        libraries: &CollationLibraries,
        question: Question,
    ) -> Self {
        let order = SortOrder::with_libraries(index, libraries);
        let is_by_other_library = |key: &IndexKey| {
            let is_same = |it| question == Question::IsDamaged && libraries.is_recorded_version(it);
            key.order.collations().into_iter().any(|it| !is_same(it))
        };
        Self {
            key_count: order.keys().len(),
            is_by_other_library: order.keys().iter().map(is_by_other_library).collect(),
            order,
            columns: index.columns.clone(),
            question,
            is_unique: index.unique,
        }
    }

    /// If the order of some key column is not known, returns the reason. That column and the ones
    /// after it cannot be checked.
    pub fn unknown_order(&self) -> Option<&str> {
        let undefined = "the catalogs do not have the definition of its keys";
        let of_columns = (0..self.key_count).find_map(|column| self.order.why_unknown(column));
        of_columns.or((self.key_count == 0).then_some(undefined))
    }

    /// Whether the order depends on rows in the catalogs that may be older than the index.
    pub fn has_enum(&self) -> bool {
        self.order.keys().iter().any(|key| match &key.order {
            KeyOrder::Array(_, element) => matches!(**element, KeyOrder::Enum(_)),
            order => matches!(order, KeyOrder::Enum(_)),
        })
    }

    /// Appends the same bytes for equal keys, and other bytes for any other key.
    pub fn normalize(&self, key: &[Datum<'_>], out: &mut Vec<u8>) {
        for (column, value) in key.iter().enumerate() {
            // Values that only another library finds equal are no sign of damage.
            let needs_same_bytes =
                self.question == Question::IsDamaged && self.is_by_other_library[column];
            let start = out.len();
            match value {
                Some(value) if needs_same_bytes => out.extend_from_slice(value),
                Some(value) => self.order.normalize(column, value, out),
                None => {}
            }
            let length = value.as_ref().map_or(usize::MAX, |_| out.len() - start);
            out.extend(length.to_le_bytes());
        }
    }

    /// Returns the number of key columns that a pivot has.
    pub(super) fn column_count(&self, pivot: Pivot<'_>) -> usize {
        pivot.key_count().unwrap_or(self.key_count).min(self.key_count)
    }

    pub fn key_count(&self) -> usize {
        self.key_count
    }

    /// Reads the first `count` columns of a tuple. Returns `None` if one is malformed.
    #[inline]
    pub(super) fn decode<'a>(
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

    /// Checks that `low` sorts before `high`, and returns whether their values are equal. The check
    /// passes if the answer depends on a column whose order is not known.
    #[inline]
    pub(super) fn check_order(
        &self,
        low: &KeyPosition<'_>,
        high: &KeyPosition<'_>,
        may_be_equal: bool,
    ) -> Result<bool, Violation> {
        let pairs = || low.values.iter().zip(&high.values).take(self.key_count).enumerate();
        let violation = |columns: usize, is_tie| {
            let mut compared = pairs().take(columns);
            let is_by_library = compared.any(|(column, pair)| {
                self.is_by_other_library[column] && matches!(pair, (Some(a), Some(b)) if a != b)
            });
            Violation { is_tie, is_by_library }
        };
        for (column, (a, b)) in pairs() {
            match self.order.compare(column, a.as_deref(), b.as_deref()) {
                None | Some(Ordering::Less) => return Ok(false),
                Some(Ordering::Greater) => return Err(violation(column + 1, false)),
                Some(Ordering::Equal) => {}
            }
        }
        let keys = |position: &KeyPosition<'_>| position.values.len().min(self.key_count);
        match (keys(low), low.tid).cmp(&(keys(high), high.tid)) {
            _ if self.key_count == 0 => Ok(false),
            Ordering::Less => Ok(true),
            Ordering::Equal if may_be_equal => Ok(true),
            _ => Err(violation(self.key_count, true)),
        }
    }

    /// Checks a leaf or an internal page, and calls `visit` for each entry that is not marked dead.
    /// Returns the first item that is out of order.
    pub(super) fn check_page(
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
        // Only a leaf can have dead items, and only a deleted page has a full transaction ID.
        let impossible = BTP_HAS_FULLXID | if is_leaf { 0 } else { BTP_HAS_GARBAGE };
        if node.flags() & impossible != 0 {
            return Err(IndexPageError::Flags(node.flags()));
        }
        // Unused line pointers and redirects occur only in tables.
        let is_foreign =
            |it: LinePointer| matches!(it.state(), ItemState::Unused | ItemState::Redirect);
        if let Some(index) = page.line_pointers().position(is_foreign) {
            return Err(IndexPageError::Tuple(index as u16 + 1));
        }
        let mut first_problem: Option<OrderProblem> = None;
        // Returns whether the two keys may be equal.
        let mut note = |offset, row: Option<Tid>, kind, checked: Result<bool, Violation>| {
            checked.unwrap_or_else(|violation| {
                let found = violation.at(Tid { block, offset }, row.filter(|_| is_leaf), kind);
                let excuses = |it: OrderProblem| (it.is_tie, it.is_by_library);
                first_problem.take_if(|first| excuses(found) < excuses(*first));
                first_problem.get_or_insert(found);
                true
            })
        };
        // The first key of an internal page is minus infinity. Since version 4, it must be marked
        // as having no columns, as `_bt_check_natts` requires.
        if !is_leaf && let Some(number) = items.next() {
            let first = node.pivot(number)?;
            if first.key_count().is_some_and(|count| count > 0) || first.heap_tid().is_some() {
                return Err(IndexPageError::Tuple(number));
            } else if is_plain(first.base()) {
                let violation = Violation { is_tie: true, is_by_library: false };
                note(number, None, OrderProblemKind::NotMinusInfinity, Err(violation));
            }
        }
        let (mut previous, mut current) = (KeyPosition::default(), KeyPosition::default());
        // An entry is visited after it has been compared with both its neighbours. The first one may
        // equal the last of the left sibling.
        let mut waiting: Option<(u16, &[[u8; TID_SIZE]])> = None;
        let mut follows_equal = true;
        let mut visit = |waiting: Option<(u16, &[_])>, key: &KeyPosition<'_>, precedes_equal| {
            let has_equal = mem::replace(&mut follows_equal, precedes_equal) | precedes_equal;
            if let Some((offset, rows)) = waiting {
                let (place, may_repeat) = (Tid { block, offset }, has_equal || rows.len() > 1);
                visit(IndexEntry { place, values: &key.values, may_repeat, rows });
            }
        };
        for number in items.clone() {
            let malformed = IndexPageError::Tuple(number);
            let (mut last_tid, mut rows) = (None, None);
            if is_leaf {
                let entry = node.entry(number)?;
                let (first, last) = ascending_ends(entry.tids()).ok_or(malformed)?;
                self.decode_entry(entry.base(), &mut current).ok_or(malformed)?;
                (current.tid, last_tid) = (Some(first), Some(last));
                rows = (!node.is_dead(number)).then(|| (number, entry.raw_tids()));
            } else {
                self.decode_pivot(node.pivot(number)?, &mut current).ok_or(malformed)?;
            }
            if number > items.start {
                let checked = self.check_order(&previous, &current, false);
                let is_equal =
                    note(number, current.tid, OrderProblemKind::NotAfterPrevious, checked);
                visit(waiting, &previous, is_equal);
            }
            (current.tid, waiting) = (last_tid.or(current.tid), rows);
            mem::swap(&mut previous, &mut current);
        }
        let mut equals_high_key = false;
        if let Some(high_key) = node.high_key()? {
            self.decode_pivot(high_key, &mut current).ok_or(IndexPageError::Tuple(1))?;
            if let Some(last) = items.last() {
                let checked = self.check_order(&previous, &current, is_leaf);
                equals_high_key = note(last, previous.tid, OrderProblemKind::AboveHighKey, checked);
            }
        }
        visit(waiting, &previous, equals_high_key);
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
