//! The size that `VACUUM FULL` would give a table and its TOAST table.
//!
//! A rewrite builds each live row again (`reform_and_rewrite_tuple`) and appends it to the new file
//! (`raw_heap_insert`). It also stores the row's TOAST values again. The size of the new TOAST
//! table therefore follows from the TOAST pointers in the rows, not from the chunks in the old one.

mod packer;

use std::sync::Arc;

use pagefile::{Column, LINE_POINTER_SIZE, PAGE_HEADER_SIZE, Tid};

use self::packer::{Packer, bytes_on_page};
use crate::HeapTuple;
use crate::check::{PlainPage, RowVisitor};
use crate::tuple::{ALIGNMENT, HEADER_SIZE, HEAP_NATTS_MASK};

const HEAP_HASEXTERNAL: u16 = 0x0004;
const TOAST_POINTER_SIZE: usize = 18;
/// The size of a TOAST chunk's tuple header, `chunk_id`, `chunk_seq` and length word.
const CHUNK_OVERHEAD: usize = 36;
const VARLENA_HEADER_SIZE: usize = 4;
/// The longest value, with its header, whose length fits in one byte.
const MAX_SHORT_VARLENA: usize = 127;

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
pub struct Rewritten {
    /// The pages of the table.
    pub pages: u64,
    /// The pages of its TOAST table.
    pub toast_pages: u64,
    /// Is set if the definition is missing, or if the new size of more than 1% of the rows is
    /// unknown.
    pub approximate: bool,
}

/// Packs the rows that a [`RowFold`](crate::check::RowFold) visits into new pages.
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
        match (size + 1).saturating_sub(VARLENA_HEADER_SIZE) {
            size @ ..=MAX_SHORT_VARLENA => Self { size, alignment: 1, external: None },
            _ => Self { size, alignment: column.alignment(), external: None },
        }
    }

    fn of(raw: &[u8], column: &Column) -> Self {
        let (size, is_varlena) = (raw.len(), column.fixed_size().is_none());
        let external = match *raw {
            // The two high bits of `va_extinfo` hold the compression method.
            [1, _, _, _, _, _, a, b, c, d, ..] if is_varlena && size == TOAST_POINTER_SIZE => {
                Some((u32::from_le_bytes([a, b, c, d]) % (1 << 30)) as usize)
            }
            _ => None,
        };
        let is_packed = is_varlena && raw.first().is_some_and(|first| first & 1 == 1);
        Self { size, alignment: if is_packed { 1 } else { column.alignment() }, external }
    }
}

impl Rewrite {
    /// Returns a rewrite that has no rows yet.
    pub fn new(definition: &Arc<TableDefinition>, block_size: usize) -> Self {
        let fillfactor = definition.fillfactor.filter(|it| (10..=100).contains(it)).unwrap_or(100);
        let overhead = (PAGE_HEADER_SIZE + 4 * LINE_POINTER_SIZE).next_multiple_of(ALIGNMENT);
        Self {
            definition: Arc::clone(definition),
            has_dropped_columns: definition.columns.iter().any(is_dropped),
            toast_threshold: (block_size - overhead) / 4 / ALIGNMENT * ALIGNMENT,
            table: Packer::new(block_size, fillfactor),
            toast: Packer::new(block_size, 100),
            rows: 0,
            guessed_rows: 0,
            live_bytes: 0,
            values: Vec::new(),
        }
    }

    /// Returns the space that the visited rows use in the old table, with padding and line
    /// pointers.
    pub fn live_bytes(&self) -> u64 {
        self.live_bytes
    }

    /// Returns the result, after every row has been visited.
    pub fn finish(&self) -> Rewritten {
        Rewritten {
            pages: self.table.pages(),
            toast_pages: self.toast.pages(),
            approximate: self.guessed_rows * 100 > self.rows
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
        let bitmap = if self.values.len() < columns.len() { columns.len().div_ceil(8) } else { 0 };
        Some((HEADER_SIZE + bitmap).next_multiple_of(ALIGNMENT))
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
                Stored { size: bytes + VARLENA_HEADER_SIZE, alignment: 4, external: None };
            if self.tuple_size(header) > target {
                self.values[position] = pointer;
                break;
            }
        }
        let chunk_bytes = self.toast_threshold - CHUNK_OVERHEAD;
        for bytes in self.values.iter().filter_map(|value| value.external) {
            self.toast.add_many(self.toast_threshold, (bytes / chunk_bytes) as u64);
            if bytes % chunk_bytes > 0 {
                self.toast.add(CHUNK_OVERHEAD + bytes % chunk_bytes);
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

    /// Returns the new size of a row that has TOAST values, or whose table has gained or lost columns.
    fn changed_size(&mut self, tuple: HeapTuple<'_>) -> usize {
        let old_size = tuple.bytes().len();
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

impl RowVisitor for Rewrite {
    #[inline]
    fn visit(&mut self, _: Tid, tuple: HeapTuple<'_>) -> bool {
        let old_size = tuple.bytes().len();
        self.rows += 1;
        self.live_bytes += bytes_on_page(old_size) as u64;
        let keeps_size = self.keeps_size(tuple.infomask(), tuple.infomask2());
        let size = if keeps_size { old_size } else { self.changed_size(tuple) };
        self.table.add(size);
        false
    }

    #[inline]
    fn visit_all(&mut self, plain: &PlainPage<'_>) -> bool {
        if !plain.same_infomask2.is_some_and(|it| self.keeps_size(plain.any_infomask, it)) {
            return false;
        }
        self.rows += plain.count() as u64;
        if let Some(size) = plain.same_size {
            self.live_bytes += (plain.count() * bytes_on_page(size)) as u64;
            self.table.add_many(size, plain.count() as u64);
        } else {
            for pointer in plain.page.line_pointers() {
                self.live_bytes += bytes_on_page(pointer.size()) as u64;
                self.table.add(pointer.size());
            }
        }
        true
    }

    fn merge(&mut self, next: Self) {
        self.table.merge(next.table);
        self.toast.merge(next.toast);
        self.rows += next.rows;
        self.guessed_rows += next.guessed_rows;
        self.live_bytes += next.live_bytes;
    }
}
