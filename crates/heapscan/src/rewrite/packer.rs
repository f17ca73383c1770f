//! Counts the pages that tuples fill when each goes on the last page if it fits, or else on a new
//! one.

use pagefile::{LINE_POINTER_SIZE, PAGE_HEADER_SIZE};

use crate::tuple::ALIGNMENT;

/// Follows `raw_heap_insert`. TOAST chunks are placed in the same way, because a rewrite does not
/// use the free space map.
#[derive(Clone, Debug)]
pub(super) struct Packer {
    /// The bytes per page that the fillfactor leaves for tuples and their line pointers.
    space: usize,
    closed_pages: u64,
    /// The size of each tuple on the last page, and the sum of those sizes.
    open: Vec<usize>,
    used: usize,
}

impl Packer {
    pub fn new(block_size: usize, fillfactor: u8) -> Self {
        let reserve = block_size * (100 - usize::from(fillfactor)) / 100;
        let space = block_size - PAGE_HEADER_SIZE - reserve;
        Self { space, closed_pages: 0, open: Vec::new(), used: 0 }
    }

    #[inline]
    pub fn add(&mut self, tuple_size: usize) {
        self.add_bytes(bytes_on_page(tuple_size));
    }

    /// Adds `count` tuples of one size, in a time that does not grow with `count`.
    pub fn add_many(&mut self, tuple_size: usize, count: u64) {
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
    pub fn merge(&mut self, next: Self) {
        self.closed_pages += next.closed_pages;
        next.open.into_iter().for_each(|bytes| self.add_bytes(bytes));
    }

    pub fn pages(&self) -> u64 {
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

/// Returns the space that a tuple takes, with its padding and its line pointer.
#[inline]
pub(super) fn bytes_on_page(tuple_size: usize) -> usize {
    tuple_size.next_multiple_of(ALIGNMENT) + LINE_POINTER_SIZE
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
