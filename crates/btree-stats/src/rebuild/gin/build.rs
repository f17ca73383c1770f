//! Counts the pages that `ginbuild` writes for keys whose rows are known. It assumes that all keys
//! fit in `maintenance_work_mem`.

use pagefile::PAGE_HEADER_SIZE;

use super::page::{Postings, SEGMENT_HEADER_SIZE};
use crate::gin::{POSTING_ITEM_SIZE, RIGHT_BOUND_SIZE, SPECIAL_SIZE};
use crate::rebuild::{ALIGNMENT, LINE_POINTER_SIZE};

/// `GinPostingListSegmentMaxSize`. `createPostingTree` fills the first page of a tree with segments
/// of this size.
const MAX_SEGMENT_SIZE: u64 = 384;
/// `GinPostingListSegmentTargetSize`. `leafRepackItems` divides the rows of later pages into
/// segments of about this size.
const TARGET_SEGMENT_SIZE: u64 = 256;

/// The space that one key takes in a new index.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cost {
    /// The size of the key's tuple in the entry tree, including its line pointer. It is 0 if the
    /// key has no rows.
    pub entry_bytes: u64,
    pub tree_pages: u64,
}

/// Follows `buildFreshLeafTuple`: the rows are stored in the key's tuple if that is no larger than
/// `GinMaxItemSize`, and otherwise in a posting tree.
pub(super) fn cost(block_size: usize, key_size: u16, postings: Postings) -> Cost {
    if postings.rows == 0 {
        return Cost::default();
    }
    let overhead = (PAGE_HEADER_SIZE + 3 * LINE_POINTER_SIZE).next_multiple_of(ALIGNMENT);
    let max_tuple = (block_size - overhead - SPECIAL_SIZE) / 3 / ALIGNMENT * ALIGNMENT;
    let with_list = u64::from(key_size) + SEGMENT_HEADER_SIZE as u64 + postings.bytes;
    let (size, tree_pages) = match with_list <= max_tuple as u64 {
        true => (with_list, 0),
        false => (key_size.into(), tree_pages(block_size, postings)),
    };
    let entry_bytes = size.next_multiple_of(ALIGNMENT as u64) + LINE_POINTER_SIZE as u64;
    Cost { entry_bytes, tree_pages }
}

/// Returns the number of pages in a new posting tree. During a build, `dataBeginPlaceToPageLeaf`
/// packs the leaves tightly.
fn tree_pages(block_size: usize, Postings { rows, bytes, .. }: Postings) -> u64 {
    let space = (block_size - PAGE_HEADER_SIZE - RIGHT_BOUND_SIZE - SPECIAL_SIZE) as u64;
    // The header of a segment holds its first TID, so that TID needs no delta.
    let header = (SEGMENT_HEADER_SIZE as u64).saturating_sub(bytes / rows);
    let on_first = space / MAX_SEGMENT_SIZE * (MAX_SEGMENT_SIZE - header);
    // On average, the space of half a segment remains unused at the end of a page.
    let on_later =
        (space - TARGET_SEGMENT_SIZE / 2) * (TARGET_SEGMENT_SIZE - header) / TARGET_SEGMENT_SIZE;
    let mut level = 1 + bytes.saturating_sub(on_first).div_ceil(on_later);
    let mut pages = level;
    while level > 1 {
        level = level.div_ceil(space / POSTING_ITEM_SIZE as u64);
        pages += level;
    }
    pages
}

/// A simulated entry tree that receives its keys in order. `entrySplitPage` splits a full page in
/// the middle even at the right end of the tree, so the pages end up little more than half full.
pub(super) struct EntryTree {
    space: u64,
    /// The levels of the tree, beginning with the leaves.
    levels: Vec<Level>,
}

#[derive(Default)]
struct Level {
    closed_pages: u64,
    /// For each tuple on the rightmost page: its size, and the size of a downlink with its key.
    open: Vec<(u64, u64)>,
    open_bytes: u64,
}

impl EntryTree {
    pub fn new(block_size: usize) -> Self {
        let space = (block_size - PAGE_HEADER_SIZE - SPECIAL_SIZE) as u64;
        Self { space, levels: vec![Level::default()] }
    }

    pub fn add(&mut self, key_size: u16, entry_bytes: u64) {
        // The server allows no longer key. The limit gives every page at least two children, so the
        // tree has a finite height even if the input is damaged.
        let key_size = u64::from(key_size).next_multiple_of(ALIGNMENT as u64).min(self.space / 4);
        self.add_at(0, entry_bytes, key_size + LINE_POINTER_SIZE as u64);
    }

    pub fn pages(&self) -> u64 {
        self.levels.iter().map(|level| level.closed_pages + 1).sum()
    }

    fn add_at(&mut self, depth: usize, bytes: u64, downlink: u64) {
        if depth == self.levels.len() {
            let (open, open_bytes) = (vec![(downlink, downlink)], downlink);
            self.levels.push(Level { closed_pages: 0, open, open_bytes });
        }
        let level = &mut self.levels[depth];
        level.open.push((bytes, downlink));
        level.open_bytes += bytes;
        if level.open_bytes <= self.space {
            return;
        }
        let (mut left_bytes, mut count) = (0, 0);
        while left_bytes <= level.open_bytes / 2 {
            left_bytes += level.open[count].0;
            count += 1;
        }
        let downlink = level.open[count - 1].1;
        level.open.drain(..count);
        level.open_bytes -= left_bytes;
        level.closed_pages += 1;
        self.add_at(depth + 1, downlink, downlink);
    }
}
