//! The size that `VACUUM FULL` would give a table and its TOAST table.
//!
//! A rewrite builds each live row again (`reform_and_rewrite_tuple`) and appends it to the new file
//! (`raw_heap_insert`). It also stores the row's TOAST values again. The size of the new TOAST
//! table therefore follows from the TOAST pointers in the rows, not from the chunks in the old one.

use std::sync::Arc;

use pagefile::format::heap::{HEAP_HASEXTERNAL, HEAP_NATTS_MASK, bytes_on_page, header_size};
use pagefile::format::toast;
use pagefile::format::varlena::{self, Varlena};
use pagefile::{Column, PAGE_HEADER_SIZE};

use crate::{HeapTuple, PlainPage};

/// The facts from the catalogs that the size after a rewrite depends on.
#[derive(Clone, Debug, Default)]
pub struct TableDefinition {
    /// All columns, including dropped ones. If this is empty, rows are assumed to keep their size.
    pub columns: Vec<Column>,
    /// The position in `columns` and the stored size of each default that `ADD COLUMN` did not
    /// write into the older rows (`attmissingval`). The size is `None` if it is not known.
    pub missing_values: Vec<(usize, Option<usize>)>,
    /// The option `fillfactor`, if it is set.
    pub fillfactor: Option<u8>,
    /// The option `toast_tuple_target`, if it is set.
    pub toast_tuple_target: Option<usize>,
}

/// The size of a table after a rewrite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rewritten {
    /// The pages of the table.
    pub pages: u64,
    /// The pages of its TOAST table.
    pub toast_pages: u64,
    /// Is set if the definition is missing, if the new size of more than 1% of the rows is unknown,
    /// or if a column that is not in the definition may point to the TOAST table.
    pub approximate: bool,
}

/// Packs a table's live rows into new pages.
#[derive(Clone, Debug)]
pub struct Rewrite {
    definition: Arc<TableDefinition>,
    has_dropped_columns: bool,
    /// `TOAST_TUPLE_THRESHOLD`, which is also the size of a full chunk's tuple.
    toast_threshold: usize,
    table: Packer,
    toast: Packer,
    rows: u64,
    guessed_rows: u64,
    may_lack_pointers: bool,
    live_bytes: u64,
    /// The current row's values that are not NULL. The vector is reused to avoid allocations.
    values: Vec<Stored>,
}

/// A value in the new tuple.
#[derive(Clone, Copy, Debug)]
struct Stored {
    size: usize,
    alignment: usize,
    /// The value's size in the TOAST table, if it is stored there.
    external: Option<usize>,
}

impl Stored {
    /// A value of variable size. `heap_fill_tuple` gives a short one a header of one byte.
    fn varlena(size: usize, column: &Column) -> Self {
        match (size + 1).saturating_sub(varlena::HEADER_SIZE) {
            size @ ..=varlena::MAX_SHORT_SIZE => Self { size, alignment: 1, external: None },
            _ => Self { size, alignment: column.alignment(), external: None },
        }
    }

    fn of(raw: &[u8], column: &Column) -> Self {
        let form = if column.fixed_size().is_none() { Varlena::parse(raw) } else { None };
        let (alignment, external) = match form {
            Some(Varlena::Toast(pointer)) => (1, Some(pointer.stored_size as usize)),
            Some(Varlena::Short(_)) => (1, None),
            _ => (column.alignment(), None),
        };
        Self { size: raw.len(), alignment, external }
    }
}

impl Rewrite {
    /// Returns a rewrite that has no rows yet.
    pub fn new(definition: &Arc<TableDefinition>, block_size: usize) -> Self {
        let fillfactor = definition.fillfactor.filter(|it| (10..=100).contains(it)).unwrap_or(100);
        Self {
            definition: Arc::clone(definition),
            has_dropped_columns: definition.columns.iter().any(is_dropped),
            toast_threshold: toast::threshold(block_size),
            table: Packer::new(block_size, fillfactor),
            toast: Packer::new(block_size, 100),
            rows: 0,
            guessed_rows: 0,
            may_lack_pointers: false,
            live_bytes: 0,
            values: Vec::new(),
        }
    }

    /// Appends a live row.
    #[inline]
    pub fn add(&mut self, tuple: HeapTuple<'_>) {
        let old_size = tuple.bytes().len();
        let keeps_size = self.keeps_size(tuple.infomask(), tuple.infomask2());
        let new_size = if keeps_size { old_size } else { self.changed_size(tuple) };
        self.add_sizes(old_size, new_size);
    }

    /// Appends all rows of a page. This is faster than adding them one by one.
    #[inline]
    pub fn add_plain(&mut self, plain: &PlainPage<'_>) {
        if !plain.same_infomask2.is_some_and(|it| self.keeps_size(plain.any_infomask, it)) {
            plain.tuples().for_each(|(_, tuple)| self.add(tuple));
        } else if let Some(size) = plain.same_size {
            self.rows += plain.count() as u64;
            self.live_bytes += (plain.count() * bytes_on_page(size)) as u64;
            self.table.add_many(size, plain.count() as u64);
        } else {
            plain.page.line_pointers().for_each(|it| self.add_sizes(it.size(), it.size()));
        }
    }

    #[inline]
    fn add_sizes(&mut self, old_size: usize, new_size: usize) {
        self.rows += 1;
        self.live_bytes += bytes_on_page(old_size) as u64;
        self.table.add(new_size);
    }

    /// Appends the rows of `next`, which come from the blocks that follow.
    pub fn merge(&mut self, next: Self) {
        self.table.merge(next.table);
        self.toast.merge(next.toast);
        self.rows += next.rows;
        self.guessed_rows += next.guessed_rows;
        self.may_lack_pointers |= next.may_lack_pointers;
        self.live_bytes += next.live_bytes;
    }

    /// Returns the space that the rows added so far use in the old table, with padding and line
    /// pointers.
    pub fn live_bytes(&self) -> u64 {
        self.live_bytes
    }

    /// Returns the result, after every row has been added.
    pub fn finish(&self) -> Rewritten {
        Rewritten {
            pages: self.table.pages(),
            toast_pages: self.toast.pages(),
            approximate: self.guessed_rows * 100 > self.rows
                || self.may_lack_pointers
                || (self.definition.columns.is_empty() && self.rows > 0),
        }
    }

    /// Fills `values` and returns the size of the new header, or `None` if the values cannot be
    /// read.
    fn reform(&mut self, tuple: HeapTuple<'_>) -> Option<usize> {
        let TableDefinition { columns, missing_values, .. } = &*self.definition;
        self.values.clear();
        let mut stored = 0;
        for (value, column) in tuple.values(columns).zip(columns) {
            stored += 1;
            if let Some(value) = value.ok()?.filter(|_| !is_dropped(column)) {
                self.values.push(Stored::of(value.raw(), column));
            }
        }
        for &(position, size) in missing_values.iter().filter(|(position, _)| *position >= stored) {
            let column = columns.get(position)?;
            self.values.push(match column.fixed_size() {
                Some(size) => Stored { size, alignment: column.alignment(), external: None },
                None => Stored::varlena(size?, column),
            });
        }
        Some(header_size(if self.values.len() < columns.len() { columns.len() } else { 0 }))
    }

    fn tuple_size(&self, header: usize) -> usize {
        let add = |end: usize, value: &Stored| end.next_multiple_of(value.alignment) + value.size;
        self.values.iter().fold(header, add)
    }

    /// `heap_toast_insert_or_update` starts with all values in the row, and moves the largest to
    /// the TOAST table until the row is small enough. If the row has shrunk, its smallest TOAST
    /// values may therefore move back into it.
    fn toast_again(&mut self, header: usize) {
        let target = self.definition.toast_tuple_target.unwrap_or(self.toast_threshold);
        let sizes = |(position, value): (usize, &Stored)| Some((value.external?, position));
        while let Some((bytes, position)) = self.values.iter().enumerate().filter_map(sizes).min() {
            let pointer = self.values[position];
            self.values[position] =
                Stored { size: bytes + varlena::HEADER_SIZE, alignment: 4, external: None };
            if self.tuple_size(header) > target {
                self.values[position] = pointer;
                break;
            }
        }
        let chunk_bytes = self.toast_threshold - toast::CHUNK_OVERHEAD;
        for bytes in self.values.iter().filter_map(|value| value.external) {
            self.toast.add_many(self.toast_threshold, (bytes / chunk_bytes) as u64);
            if bytes % chunk_bytes > 0 {
                self.toast.add(toast::CHUNK_OVERHEAD + bytes % chunk_bytes);
            }
        }
    }

    /// Returns whether a rewrite leaves the size of a row with these header fields as it is.
    #[inline]
    fn keeps_size(&self, infomask: u16, infomask2: u16) -> bool {
        let columns = self.definition.columns.len();
        let is_unchanged = !self.has_dropped_columns
            && usize::from(infomask2 & HEAP_NATTS_MASK) == columns
            && infomask & HEAP_HASEXTERNAL == 0;
        is_unchanged || columns == 0
    }

    /// Returns the new size of a row that has TOAST values, or whose table has gained or lost
    /// columns.
    fn changed_size(&mut self, tuple: HeapTuple<'_>) -> usize {
        let old_size = tuple.bytes().len();
        // A transaction that has not committed, such as a prepared one, has added the other columns.
        if tuple.column_count() > self.definition.columns.len() {
            self.may_lack_pointers |= tuple.infomask() & HEAP_HASEXTERNAL != 0;
            return old_size;
        }
        let Some(header) = self.reform(tuple) else {
            self.guessed_rows += 1;
            return old_size;
        };
        // The server would compress a row that has grown this much, by an amount that is not known.
        if self.tuple_size(header) > self.toast_threshold.max(old_size) {
            self.guessed_rows += 1;
        }
        self.toast_again(header);
        self.tuple_size(header)
    }
}

fn is_dropped(column: &Column) -> bool {
    column.type_oid == 0
}

/// Counts the pages that tuples fill when each goes on the last page if it fits, or else on a new
/// one.
///
/// Follows `raw_heap_insert`. TOAST chunks are placed in the same way, because a rewrite does not
/// use the free space map.
#[derive(Clone, Debug)]
struct Packer {
    /// The bytes per page that the fillfactor leaves for tuples and their line pointers.
    space: usize,
    closed_pages: u64,
    /// The size of each tuple on the last page, and the sum of those sizes.
    open: Vec<usize>,
    used: usize,
}

impl Packer {
    fn new(block_size: usize, fillfactor: u8) -> Self {
        let reserve = block_size * (100 - usize::from(fillfactor)) / 100;
        let space = block_size - PAGE_HEADER_SIZE - reserve;
        Self { space, closed_pages: 0, open: Vec::new(), used: 0 }
    }

    #[inline]
    fn add(&mut self, tuple_size: usize) {
        self.add_bytes(bytes_on_page(tuple_size));
    }

    /// Adds `count` tuples of one size, in a time that does not grow with `count`.
    fn add_many(&mut self, tuple_size: usize, count: u64) {
        let bytes = bytes_on_page(tuple_size);
        // An empty page takes one tuple, even if that is larger than the fillfactor allows.
        let room = (self.space.saturating_sub(self.used) / bytes).max(self.open.is_empty().into());
        let mut on_last_page = count.min(room as u64);
        if let rest @ 1.. = count - on_last_page {
            let per_page = (self.space / bytes).max(1) as u64;
            self.closed_pages += rest.div_ceil(per_page);
            self.open.clear();
            (self.used, on_last_page) = (0, (rest - 1) % per_page + 1);
        }
        self.open.resize(self.open.len() + on_last_page as usize, bytes);
        self.used += on_last_page as usize * bytes;
    }

    /// Appends `next`. Its full pages are not packed again, which changes the result by less than a
    /// page.
    fn merge(&mut self, next: Self) {
        self.closed_pages += next.closed_pages;
        next.open.into_iter().for_each(|bytes| self.add_bytes(bytes));
    }

    fn pages(&self) -> u64 {
        self.closed_pages + u64::from(!self.open.is_empty())
    }

    #[inline]
    fn add_bytes(&mut self, bytes: usize) {
        if self.used + bytes > self.space && !self.open.is_empty() {
            self.closed_pages += 1;
            self.open.clear();
            self.used = 0;
        }
        self.open.push(bytes);
        self.used += bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adding_many_at_once_is_adding_them_one_by_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for fillfactor in [10, 70, 100] {
            let mut at_once = Packer::new(8192, fillfactor);
            let mut singly = at_once.clone();
            for _ in 0..2000 {
                let (size, count) = (random.usize(24..2100), random.u64(..40));
                at_once.add_many(size, count);
                (0..count).for_each(|_| singly.add(size));
                assert_eq!((at_once.pages(), at_once.used), (singly.pages(), singly.used));
                assert_eq!(at_once.open, singly.open);
            }
        }
    }
}
