//! Counting the pages that tuples fill when each is appended to the last page, or starts a new one.

use pagefile::{LINE_POINTER_SIZE, PAGE_HEADER_SIZE};

use super::ALIGNMENT;

/// Follows `raw_heap_insert`. TOAST chunks are placed in the same way, because a rewrite does not
/// use the free space map.
#[derive(Clone, Debug)]
pub(super) struct Packer {
    /// The room on a page that the fillfactor lets tuples and their line pointers take.
    space: usize,
    closed_pages: u64,
    /// What each tuple on the last page takes, and their sum.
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

    /// Takes no longer for a large `count` than for a few pages of tuples.
    pub fn add_many(&mut self, tuple_size: usize, count: u64) {
        let per_page = (self.space / bytes_on_page(tuple_size)).max(1) as u64;
        // Between the first page and the last, each page holds the same number of them.
        let whole_pages = (count / per_page).saturating_sub(2);
        self.closed_pages += whole_pages;
        (0..count - whole_pages * per_page).for_each(|_| self.add(tuple_size));
    }

    /// The closed pages of `next` stay as they are, which changes the result by less than a page.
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

#[inline]
fn bytes_on_page(tuple_size: usize) -> usize {
    tuple_size.next_multiple_of(ALIGNMENT) + LINE_POINTER_SIZE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adding_many_at_once_is_adding_them_one_by_one() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut at_once = Packer::new(8192, 100);
        let mut singly = at_once.clone();
        for _ in 0..2000 {
            let (size, count) = (random.usize(24..2100), random.u64(..40));
            at_once.add_many(size, count);
            (0..count).for_each(|_| singly.add(size));
            assert_eq!((at_once.pages(), at_once.used), (singly.pages(), singly.used));
        }
    }
}
