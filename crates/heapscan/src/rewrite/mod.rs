//! The size that `VACUUM FULL` would give a table and its TOAST table.
//!
//! A rewrite forms each live row anew (`reform_and_rewrite_tuple`) and appends it to the new file
//! (`raw_heap_insert`). It stores the row's TOAST values again as it goes. So the new TOAST table
//! follows from the pointers in the table's rows, and not from the chunks that the old one holds.

mod packer;

use std::sync::Arc;

use pagefile::{Column, LINE_POINTER_SIZE, PAGE_HEADER_SIZE, Tid};

use self::packer::Packer;
use crate::HeapTuple;
use crate::check::RowVisitor;

const ALIGNMENT: usize = 8;
const TUPLE_HEADER_SIZE: usize = 23;
const HEAP_HASEXTERNAL: u16 = 0x0004;
const HEAP_NATTS_MASK: u16 = 0x07FF;
const TOAST_POINTER_SIZE: usize = 18;
/// A chunk's tuple header, its `chunk_id` and `chunk_seq`, and the length of its data.
const CHUNK_OVERHEAD: usize = 36;
const VARLENA_HEADER_SIZE: usize = 4;
/// The longest value, with its header, whose length fits in one byte.
const MAX_SHORT_VARLENA: usize = 127;

/// What a rewrite depends on that the table's pages do not say.
#[derive(Clone, Debug, Default)]
pub struct TableDefinition {
    /// All its columns, dropped ones too. If it is empty, rows are taken to keep their size.
    pub columns: Vec<Column>,
    /// The position in `columns` and the stored size of each default that older rows lack. The size
    /// is `None` if it is not known.
    pub missing_values: Vec<(usize, Option<usize>)>,
    /// The option `fillfactor`, if it is set.
    pub fillfactor: Option<u8>,
    /// The option `toast_tuple_target`, if it is set.
    pub toast_tuple_target: Option<usize>,
}

/// What a rewrite would leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rewritten {
    /// The pages of the table.
    pub pages: u64,
    /// The pages of its TOAST table.
    pub toast_pages: u64,
    /// The definition is missing, or the new size of more than one row in a hundred is a guess.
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
    /// The current row's values that are not NULL, kept from row to row for the allocation.
    values: Vec<Stored>,
}

/// A value in the new tuple.
#[derive(Clone, Copy, Debug)]
struct Stored {
    size: usize,
    alignment: usize,
    /// Its bytes in the TOAST table, if it is there.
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
            // The two high bits of va_extinfo tell the method of compression.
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
    /// A rewrite of no rows.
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

    /// What the rows so far take where they are now, with their padding and line pointers.
    pub fn live_bytes(&self) -> u64 {
        self.live_bytes
    }

    /// The result, once every row has been visited.
    pub fn finish(&self) -> Rewritten {
        Rewritten {
            pages: self.table.pages(),
            toast_pages: self.toast.pages(),
            approximate: self.guessed_rows * 100 > self.rows
                || (self.definition.columns.is_empty() && self.rows > 0),
        }
    }

    /// Fills `values` and returns the size of the new header. `None` if the values cannot be read.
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
        Some((TUPLE_HEADER_SIZE + bitmap).next_multiple_of(ALIGNMENT))
    }

    fn tuple_size(&self, header: usize) -> usize {
        let add = |end: usize, value: &Stored| end.next_multiple_of(value.alignment) + value.size;
        self.values.iter().fold(header, add)
    }

    /// `heap_toast_insert_or_update` starts with all values in the row and moves the largest out
    /// until the row is small enough. So the smallest come back if the row has shrunk.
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

    fn new_size(&mut self, tuple: HeapTuple<'_>) -> usize {
        let (old_size, columns) = (tuple.bytes().len(), self.definition.columns.len());
        let is_unchanged = !self.has_dropped_columns
            && usize::from(tuple.infomask2() & HEAP_NATTS_MASK) == columns
            && tuple.infomask() & HEAP_HASEXTERNAL == 0;
        if is_unchanged || columns == 0 {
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

impl RowVisitor for Rewrite {
    #[inline]
    fn visit(&mut self, _: Tid, tuple: HeapTuple<'_>) -> bool {
        self.rows += 1;
        self.live_bytes +=
            (tuple.bytes().len().next_multiple_of(ALIGNMENT) + LINE_POINTER_SIZE) as u64;
        let size = self.new_size(tuple);
        self.table.add(size);
        false
    }

    fn merge(&mut self, next: Self) {
        self.table.merge(next.table);
        self.toast.merge(next.toast);
        self.rows += next.rows;
        self.guessed_rows += next.guessed_rows;
        self.live_bytes += next.live_bytes;
    }
}
