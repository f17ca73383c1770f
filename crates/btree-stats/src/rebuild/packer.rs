//! Counts the pages that a B-tree build fills. The rules are those of `_bt_buildadd` in
//! `nbtsort.c`. A build never splits a page, so `_bt_findsplitloc`, which chooses the split point
//! for an insertion, plays no part here.
//!
//! A build has one open page on each level, and adds items to it in order. When the page is full,
//! its last item moves to the start of the next page, and a pivot for that item is added to the
//! parent:
//!
//! ```text
//!                            [-∞ d]
//! [a b c d]  + e   =>   [a b c]  [d e]
//! ```

use super::{ALIGNMENT, LINE_POINTER_SIZE, item_space};

/// `BTREE_NONLEAF_FILLFACTOR`. No storage parameter changes it.
const INTERNAL_FILLFACTOR: u8 = 70;

/// The sizes that a build needs to know about a tuple. All of them are aligned, and in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Item {
    pub size: usize,
    /// The part of `size` that is a posting list.
    pub posting: usize,
    /// The size of the pivot that goes to the parent if this tuple starts a page.
    pub pivot: usize,
}

impl Item {
    /// The first item of an internal page, which `_bt_sortaddtup` truncates to a header.
    const MINUS_INFINITY: Self = Self::downlink(ALIGNMENT);

    const fn downlink(size: usize) -> Self {
        Self { size, posting: 0, pivot: size }
    }
}

/// One level of the tree. It corresponds to `BTPageState`.
#[derive(Clone, Debug)]
struct Level {
    closed_pages: u64,
    /// The items on the open page, each with the number of times that it repeats.
    open: Vec<(Item, usize)>,
    /// The space for one more item, not counting its line pointer and the high key's. This is
    /// `pgspc` in `_bt_buildadd`.
    free: usize,
    /// The space that the fillfactor keeps free. This is `btps_full`, from `_bt_pagestate`.
    reserve: usize,
    /// The space that is kept for the high key to grow. On a leaf, `_bt_truncate` can add a heap
    /// TID.
    margin: usize,
}

impl Level {
    /// Whether the open page must be closed before `next` is added. Follows `_bt_buildadd`.
    fn is_full(&self, next: Item) -> bool {
        match self.open[..] {
            [] | [(_, 1)] => false,
            // The last item becomes the high key and loses its posting list, so that list already
            // counts as free space (`btps_lastextra`).
            [.., (last, _)] => {
                self.free < next.size + self.margin || self.free + last.posting < self.reserve
            }
        }
    }

    /// Returns how many more copies of `item` are certain to fit, after one has been added.
    fn room_for(&self, item: Item) -> usize {
        let needed = (item.size + self.margin).max(self.reserve.saturating_sub(item.posting));
        self.free.checked_sub(needed).map_or(0, |spare| spare / (item.size + LINE_POINTER_SIZE) + 1)
    }

    fn push(&mut self, item: Item, count: usize) {
        self.free = self.free.saturating_sub((item.size + LINE_POINTER_SIZE) * count);
        self.open.push((item, count));
    }
}

/// The state of a simulated build.
#[derive(Clone, Debug)]
pub(super) struct Packer {
    block_size: usize,
    fillfactor: u8,
    /// The levels of the tree, beginning with the leaves.
    levels: Vec<Level>,
}

impl Packer {
    pub fn new(block_size: usize, fillfactor: u8) -> Self {
        Self { block_size, fillfactor, levels: Vec::new() }
    }

    /// Adds `count` equal items to the leaves.
    pub fn add(&mut self, item: Item, count: u64) {
        self.add_at(0, item, count);
    }

    /// Merges in a build that received other items. Its closed pages are not repacked, which
    /// changes the result by less than one page on each level.
    pub fn merge(&mut self, other: Self) {
        for (depth, level) in other.levels.into_iter().enumerate() {
            // Each internal level of the other build begins with a downlink that this build already
            // has, so that item is skipped.
            for (item, count) in level.open.into_iter().skip(usize::from(depth > 0)) {
                self.add_at(depth, item, count as u64);
            }
            if let Some(ours) = self.levels.get_mut(depth) {
                ours.closed_pages += level.closed_pages;
            }
        }
    }

    pub fn leaf_pages(&self) -> u64 {
        self.levels.first().map_or(0, |leaves| leaves.closed_pages + 1)
    }

    /// Returns the number of pages on all levels, without the metapage.
    pub fn pages(&self) -> u64 {
        self.levels.iter().map(|level| level.closed_pages + 1).sum()
    }

    fn add_at(&mut self, depth: usize, item: Item, mut count: u64) {
        while count > 0 {
            if depth == self.levels.len() {
                self.add_level();
            }
            if self.levels[depth].is_full(item) {
                self.close_page(depth);
            }
            let level = &mut self.levels[depth];
            level.push(item, 1);
            count -= 1;
            let more = if count == 0 { 0 } else { count.min(level.room_for(item) as u64) };
            if more > 0 {
                level.push(item, more as usize);
                count -= more;
            }
        }
    }

    fn add_level(&mut self) {
        let is_leaf = self.levels.is_empty();
        let fillfactor = if is_leaf { self.fillfactor } else { INTERNAL_FILLFACTOR };
        let mut level = Level {
            closed_pages: 0,
            open: Vec::new(),
            free: self.free_on_new_page(),
            reserve: self.block_size * (100 - usize::from(fillfactor)) / 100,
            margin: if is_leaf { ALIGNMENT } else { 0 },
        };
        if !is_leaf {
            level.push(Item::MINUS_INFINITY, 1);
        }
        self.levels.push(level);
    }

    fn close_page(&mut self, depth: usize) {
        let free = self.free_on_new_page();
        let level = &mut self.levels[depth];
        let &(moved, _) = level.open.last().expect("a full page has items");
        level.closed_pages += 1;
        level.open.clear();
        level.free = free;
        level.push(if depth == 0 { moved } else { Item::MINUS_INFINITY }, 1);
        self.add_at(depth + 1, Item::downlink(moved.pivot), 1);
    }

    /// `_bt_blnewpage` reserves a line pointer for the high key, and `PageGetFreeSpace` subtracts
    /// another for the new item.
    fn free_on_new_page(&self) -> usize {
        item_space(self.block_size) - 2 * LINE_POINTER_SIZE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BIGINT: Item = Item { size: 16, posting: 0, pivot: 16 };

    fn packed(fillfactor: u8, item: Item, count: u64) -> Packer {
        let mut packer = Packer::new(8192, fillfactor);
        packer.add(item, count);
        packer
    }

    #[test]
    fn adding_many_items_at_once_equals_adding_them_one_by_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut at_once = Packer::new(8192, random.u8(10..=100));
            let mut singly = at_once.clone();
            for _ in 0..20 {
                let (key, posting) = (8 * random.usize(2..200), 8 * random.usize(..100));
                let (item, count) =
                    (Item { size: key + posting, posting, pivot: key }, random.u64(..200));
                at_once.add(item, count);
                (0..count).for_each(|_| singly.add(item, 1));
                assert_eq!(at_once.pages(), singly.pages());
            }
        }
    }

    #[test]
    fn merging_two_builds_of_equal_items_gives_the_pages_of_one_build() {
        let (count, mut random) = (3_000_000, fastrand::Rng::with_seed(2));
        for fillfactor in [10, 90, 100] {
            let whole = packed(fillfactor, BIGINT, count).pages();
            for cut in [0, 1, count].into_iter().chain((0..50).map(|_| random.u64(..count))) {
                let mut merged = packed(fillfactor, BIGINT, cut);
                merged.merge(packed(fillfactor, BIGINT, count - cut));
                assert_eq!(merged.pages(), whole, "fillfactor {fillfactor}, cut at {cut}");
            }
        }
    }
}
