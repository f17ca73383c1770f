//! Turns leaf summaries into the tuples of a new index. It joins runs of equal keys across leaves,
//! and divides them into posting lists as `_bt_load` and `_bt_dedup_save_htid` do.
//!
//! The pages are then filled by the rules of `_bt_buildadd` in `nbtsort.c`. A build never splits a
//! page, so `_bt_findsplitloc`, which chooses the split point for an insertion, plays no part here.
//!
//! A build has one open page on each level, and adds items to it in order. When the page is full,
//! its last item moves to the start of the next page, and a pivot for that item is added to the
//! parent:
//!
//! ```text
//!                            [-∞ d]
//! [a b c d]  + e   =>   [a b c]  [d e]
//! ```

use std::collections::BTreeMap;
use std::mem;

use pagefile::format::index_tuple::TID_SIZE;
use pagefile::format::page::{ALIGNMENT, align};
use pagefile::{BlockNumber, LINE_POINTER_SIZE};

use super::leaves::{KeyRun, Leaf};
use crate::rebuild::model::item_space;

/// One key with the number of its rows, which may come from several leaves.
#[derive(Clone, Copy, Debug)]
struct KeyRows {
    size: usize,
    pivot: usize,
    rows: u64,
}

impl From<KeyRun> for KeyRows {
    fn from(run: KeyRun) -> Self {
        Self { size: run.size.into(), pivot: run.pivot.into(), rows: run.rows.into() }
    }
}

/// The last key seen so far. The next leaf may have more rows for it.
#[derive(Clone, Copy, Debug)]
struct Tail {
    key: KeyRows,
    fingerprint: u64,
    continues_on_next_leaf: bool,
}

/// A simulated build that receives leaves one by one. It is exact if they arrive in key order.
///
/// If they do not, a run that continues in another leaf is *deferred*, and is joined to the next
/// leaf that begins with a key of the same size. That is seldom the right leaf, but it keeps the
/// total number of keys correct.
#[derive(Clone, Debug, Default)]
pub(super) struct Build {
    packer: TreePacker,
    /// The maximum size of a posting list tuple (`maxpostingsize` in `_bt_load`), or 0 if the build
    /// does not deduplicate.
    max_posting_size: usize,
    tail: Option<Tail>,
    next_leaf: Option<BlockNumber>,
    next_pivot: Option<u16>,
    /// For each key size, the deferred rows that are too few to fill a posting list.
    deferred: BTreeMap<usize, u64>,
    leaf_bytes: u64,
    /// Each deferred run can make the model count one tuple more or fewer than a real build. This
    /// is the total size of those tuples.
    uncertain_bytes: u64,
}

/// The result of a simulated build.
#[derive(Clone, Copy, Debug)]
pub(super) struct BuildResult {
    /// The number of pages on all levels, without the metapage.
    pub pages: u64,
    pub leaf_pages: u64,
    /// The total size of the entries and their line pointers.
    pub leaf_bytes: u64,
    /// Whether deferred runs can have changed the size by at most 5%.
    pub is_exact: bool,
}

impl Build {
    pub fn new(block_size: usize, fillfactor: u8, deduplicates: bool) -> Self {
        let align_down = |size: usize| size / ALIGNMENT * ALIGNMENT;
        let max_posting_size = align_down(align_down(block_size / 10) - LINE_POINTER_SIZE);
        Self {
            packer: TreePacker::new(block_size, fillfactor),
            max_posting_size: if deduplicates { max_posting_size } else { 0 },
            ..Self::default()
        }
    }

    pub fn add(&mut self, leaf: &Leaf, runs: &[KeyRun]) {
        if mem::replace(&mut self.next_leaf, leaf.right) != Some(leaf.block) {
            self.end_chain();
        }
        let Some((&first, rest)) = runs.split_first() else { return };
        let mut key = self.first_key(leaf, first.into());
        let others = KeyRun { repeat: first.repeat - 1, ..first };
        for &run in [others].iter().filter(|run| run.repeat > 0).chain(rest) {
            self.pack(key, 1);
            key = run.into();
            self.pack(key, u64::from(run.repeat) - 1);
        }
        self.tail = Some(Tail {
            key,
            fingerprint: leaf.last_key,
            continues_on_next_leaf: leaf.continues_on_next_leaf,
        });
        self.next_pivot = leaf.next_pivot;
    }

    /// Merges in a build that received other leaves.
    pub fn merge(&mut self, mut other: Self) {
        other.end_chain();
        self.packer.merge(other.packer);
        self.leaf_bytes += other.leaf_bytes;
        self.uncertain_bytes += other.uncertain_bytes;
        for (size, rows) in other.deferred {
            self.defer(KeyRows { size, pivot: size, rows });
        }
    }

    pub fn finish(mut self) -> BuildResult {
        self.end_chain();
        for (size, rows) in mem::take(&mut self.deferred) {
            self.pack(KeyRows { size, pivot: size, rows }, 1);
        }
        let (pages, leaf_pages) = (self.packer.pages(), self.packer.leaf_pages());
        let is_exact = self.uncertain_bytes <= self.leaf_bytes / 20;
        BuildResult { pages, leaf_pages, leaf_bytes: self.leaf_bytes, is_exact }
    }

    /// Returns the first key of a leaf, joined with any earlier rows of the same key.
    fn first_key(&mut self, leaf: &Leaf, run: KeyRows) -> KeyRows {
        let pivot = self.next_pivot.map_or(run.pivot, usize::from);
        match self.tail.take() {
            Some(Tail { key, fingerprint, .. }) if fingerprint == leaf.first_key => {
                KeyRows { rows: key.rows + run.rows, ..key }
            }
            Some(tail) => {
                self.pack(tail.key, 1);
                KeyRows { pivot, ..run }
            }
            None => KeyRows {
                pivot,
                rows: run.rows + self.deferred.remove(&run.size).unwrap_or(0),
                ..run
            },
        }
    }

    /// Ends the current chain of leaves, because the next leaf, if there is one, is not the sibling
    /// of the last.
    fn end_chain(&mut self) {
        match self.tail.take() {
            Some(Tail { key, continues_on_next_leaf: true, .. }) => {
                if self.rows_per_tuple(key) > 1 {
                    self.uncertain_bytes += (key.size + LINE_POINTER_SIZE) as u64;
                }
                self.defer(key);
            }
            Some(Tail { key, .. }) => self.pack(key, 1),
            None => {}
        }
    }

    fn defer(&mut self, key: KeyRows) {
        let rows = key.rows + self.deferred.remove(&key.size).unwrap_or(0);
        let left_over = rows % self.rows_per_tuple(key);
        self.pack(KeyRows { rows: rows - left_over, ..key }, 1);
        if left_over > 0 {
            self.deferred.insert(key.size, left_over);
        }
    }

    fn rows_per_tuple(&self, key: KeyRows) -> u64 {
        (self.max_posting_size.saturating_sub(key.size) / TID_SIZE).max(1) as u64
    }

    /// Packs `repeat` keys that have the same size and number of rows as `key`.
    fn pack(&mut self, key: KeyRows, repeat: u64) {
        if repeat == 0 || key.rows == 0 {
            return;
        }
        let max_rows = self.rows_per_tuple(key);
        if key.rows <= max_rows {
            return self.pack_tuples(key, repeat);
        }
        // A pivot between two tuples with the same key needs a heap TID (see `_bt_truncate`).
        let later = KeyRows { pivot: key.size + ALIGNMENT, rows: max_rows, ..key };
        let (full, left_over) = (key.rows / max_rows, key.rows % max_rows);
        for _ in 0..repeat {
            self.pack_tuples(KeyRows { rows: max_rows, ..key }, 1);
            self.pack_tuples(later, full - 1);
            self.pack_tuples(KeyRows { rows: left_over, ..later }, u64::from(left_over > 0));
        }
    }

    fn pack_tuples(&mut self, KeyRows { size, pivot, rows }: KeyRows, count: u64) {
        let posting = if rows > 1 { rows as usize * TID_SIZE } else { 0 };
        let posting = align(posting);
        self.leaf_bytes += (size + posting + LINE_POINTER_SIZE) as u64 * count;
        self.packer.add(TupleSizes { size: size + posting, posting, pivot }, count);
    }
}

/// `BTREE_NONLEAF_FILLFACTOR`. No storage parameter changes it.
const INTERNAL_FILLFACTOR: u8 = 70;

/// The sizes that a build needs to know about a tuple. All of them are aligned, and in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct TupleSizes {
    size: usize,
    /// The part of `size` that is a posting list.
    posting: usize,
    /// The size of the pivot that goes to the parent if this tuple starts a page.
    pivot: usize,
}

impl TupleSizes {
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
    open: Vec<(TupleSizes, usize)>,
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
    fn is_full(&self, next: TupleSizes) -> bool {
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
    fn room_for(&self, item: TupleSizes) -> usize {
        let needed = (item.size + self.margin).max(self.reserve.saturating_sub(item.posting));
        self.free.checked_sub(needed).map_or(0, |spare| spare / (item.size + LINE_POINTER_SIZE) + 1)
    }

    fn push(&mut self, item: TupleSizes, count: usize) {
        self.free = self.free.saturating_sub((item.size + LINE_POINTER_SIZE) * count);
        self.open.push((item, count));
    }
}

/// Counts the pages that a build fills.
#[derive(Clone, Debug, Default)]
struct TreePacker {
    block_size: usize,
    fillfactor: u8,
    /// The levels of the tree, beginning with the leaves.
    levels: Vec<Level>,
}

impl TreePacker {
    fn new(block_size: usize, fillfactor: u8) -> Self {
        Self { block_size, fillfactor, levels: Vec::new() }
    }

    /// Adds `count` equal items to the leaves.
    fn add(&mut self, item: TupleSizes, count: u64) {
        self.add_at(0, item, count);
    }

    /// Merges in a build that received other items. Its closed pages are not repacked, which
    /// changes the result by less than one page on each level.
    fn merge(&mut self, other: Self) {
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

    fn leaf_pages(&self) -> u64 {
        self.levels.first().map_or(0, |leaves| leaves.closed_pages + 1)
    }

    /// Returns the number of pages on all levels, without the metapage.
    fn pages(&self) -> u64 {
        self.levels.iter().map(|level| level.closed_pages + 1).sum()
    }

    fn add_at(&mut self, depth: usize, item: TupleSizes, mut count: u64) {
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
            level.push(TupleSizes::MINUS_INFINITY, 1);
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
        level.push(if depth == 0 { moved } else { TupleSizes::MINUS_INFINITY }, 1);
        self.add_at(depth + 1, TupleSizes::downlink(moved.pivot), 1);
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

    const BIGINT: TupleSizes = TupleSizes { size: 16, posting: 0, pivot: 16 };

    fn packed(fillfactor: u8, item: TupleSizes, count: u64) -> TreePacker {
        let mut packer = TreePacker::new(8192, fillfactor);
        packer.add(item, count);
        packer
    }

    #[test]
    fn adding_many_items_at_once_equals_adding_them_one_by_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut at_once = TreePacker::new(8192, random.u8(10..=100));
            let mut singly = at_once.clone();
            for _ in 0..20 {
                let (key, posting) = (8 * random.usize(2..200), 8 * random.usize(..100));
                let (item, count) =
                    (TupleSizes { size: key + posting, posting, pivot: key }, random.u64(..200));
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
