//! Counting the pages that a B-tree build fills, by the rules of `nbtsort.c`.
//!
//! A build has one open page on each level, and adds items to it in order. When the page is full,
//! its last item moves on to start the next page, and that item's pivot goes up to the parent:
//!
//! ```text
//!                            [-∞ d]
//! [a b c d]  + e   =>   [a b c]  [d e]
//! ```

use super::{ALIGNMENT, LINE_POINTER_SIZE, item_space};

/// No option changes it.
const INTERNAL_FILLFACTOR: u8 = 70;

/// What a build needs to know of a tuple. All are aligned sizes in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Item {
    pub size: usize,
    /// The part of `size` that is a posting list.
    pub posting: usize,
    /// What goes to the parent if it starts a page.
    pub pivot: usize,
}

impl Item {
    /// An internal page's first item, which is only a header.
    const MINUS_INFINITY: Self = Self::downlink(ALIGNMENT);

    const fn downlink(size: usize) -> Self {
        Self { size, posting: 0, pivot: size }
    }
}

#[derive(Clone, Debug)]
struct Level {
    closed_pages: u64,
    /// The open page's items, each with how often it repeats.
    open: Vec<(Item, usize)>,
    /// The room for one more item, after its line pointer and the high key's.
    free: usize,
    /// What the fillfactor wants left free.
    reserve: usize,
    /// What a high key may grow by: a leaf's can gain a heap TID.
    margin: usize,
}

impl Level {
    fn is_full(&self, next: Item) -> bool {
        match self.open[..] {
            [] | [(_, 1)] => false,
            // The posting list will not be in the high key, so it counts as free already.
            [.., (last, _)] => {
                self.free < next.size + self.margin || self.free + last.posting < self.reserve
            }
        }
    }

    /// How many more of `item` are sure to fit after one of them.
    fn room_for(&self, item: Item) -> usize {
        let needed = (item.size + self.margin).max(self.reserve.saturating_sub(item.posting));
        self.free.checked_sub(needed).map_or(0, |spare| spare / (item.size + LINE_POINTER_SIZE) + 1)
    }

    fn push(&mut self, item: Item, count: usize) {
        self.free = self.free.saturating_sub((item.size + LINE_POINTER_SIZE) * count);
        self.open.push((item, count));
    }
}

/// The state of a build.
#[derive(Clone, Debug)]
pub(super) struct Packer {
    block_size: usize,
    fillfactor: u8,
    /// The leaves come first.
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

    /// Takes in a build that was given other items. Its closed pages stay as they are, which moves
    /// the result by less than a page a level.
    pub fn merge(&mut self, other: Self) {
        for (depth, level) in other.levels.into_iter().enumerate() {
            // Each of its internal levels began with a downlink for which ours already has one.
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

    /// The pages of all levels, without the metapage.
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
    fn adding_many_at_once_is_adding_them_one_by_one() {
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
    fn equal_items_fill_the_same_pages_wherever_they_are_cut() {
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
