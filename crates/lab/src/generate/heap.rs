//! A table of frozen rows of one size.

use std::path::Path;

use super::{HEADER_SIZE, LINE_POINTER_SIZE, Page, Tid, Writer, tid_bytes, words};
use crate::BLOCK_SIZE;

const TUPLE_HEADER_SIZE: usize = 24;
const PD_ALL_VISIBLE: u16 = 4;
/// `HEAP_XMIN_FROZEN` and `HEAP_XMAX_INVALID`.
const HINTS: u16 = 0x0B00;

/// A table's dimensions.
#[derive(Clone, Copy)]
pub(crate) struct Heap {
    pub rows: u64,
    /// The size of a row without its header. It is at least 4, the size of the key.
    pub data_size: usize,
}

impl Heap {
    /// Returns the TID of a row. Rows are numbered from 0.
    pub fn tid(self, row: u64) -> Tid {
        ((row / self.page_rows()) as u32, (row % self.page_rows()) as u16 + 1)
    }

    pub fn write(self, path: &Path, key_of: impl Fn(u64) -> u64) {
        let mut writer = Writer::create(path);
        let (transactions, [low, high]) = (words(&[1000, 0, 0]), HINTS.to_le_bytes());
        let rest_of_header = [1, 0, low, high, TUPLE_HEADER_SIZE as u8, 0];
        for first in (0..self.rows).step_by(self.page_rows() as usize) {
            let mut page = Page { flags: PD_ALL_VISIBLE, ..Page::new(&[]) };
            for row in first..self.rows.min(first + self.page_rows()) {
                let (ctid, key) = (tid_bytes(self.tid(row)), (key_of(row) as u32).to_le_bytes());
                page.add(self.tuple_size(), &[&transactions, &ctid, &rest_of_header, &key]);
            }
            writer.push(page);
        }
        writer.flush();
    }

    fn tuple_size(self) -> usize {
        TUPLE_HEADER_SIZE + self.data_size
    }

    fn page_rows(self) -> u64 {
        let row_space = self.tuple_size().next_multiple_of(8) + LINE_POINTER_SIZE;
        ((BLOCK_SIZE - HEADER_SIZE) / row_space) as u64
    }
}
