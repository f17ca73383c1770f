//! Measures the live rows on a GIN page, and counts the pages that `ginbuild` would write for them.
//! The count assumes that all keys fit in `maintenance_work_mem`.

use pagefile::format::gin::{
    self, GinOpaque, POSTING_ITEM_SIZE, PostingList, RIGHT_BOUND_SIZE, SEGMENT_HEADER_SIZE,
};
use pagefile::format::index_tuple::{HEADER_SIZE, IndexTuple};
use pagefile::format::page::{ALIGNMENT, align};
use pagefile::{BlockNumber, LINE_POINTER_SIZE, PAGE_HEADER_SIZE, Page, Tid};

use crate::IndexPageError;
use crate::rebuild::model::{OptionalDeadRows, hash_of, is_dead};

const SPECIAL_SIZE: usize = size_of::<GinOpaque>();
/// `GinPostingListSegmentMaxSize`. `createPostingTree` fills the first page of a tree with segments
/// of this size.
const MAX_SEGMENT_SIZE: u64 = 384;
/// `GinPostingListSegmentTargetSize`. `leafRepackItems` divides the rows of later pages into
/// segments of about this size.
const TARGET_SEGMENT_SIZE: u64 = 256;

/// The number and the compressed size of the live rows in a posting list, or in a part of one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Postings {
    pub rows: u64,
    /// The total size of the deltas between TIDs, as `ginCompressPostingList` encodes them.
    pub bytes: u64,
    last: u64,
}

impl Postings {
    #[inline]
    pub fn push(&mut self, tid: Tid) {
        let number = gin::tid_number(tid);
        if self.rows > 0 {
            self.bytes += u64::from((number.abs_diff(self.last) | 1).ilog2() / 7 + 1);
        }
        (self.rows, self.last) = (self.rows + 1, number);
    }

    /// Adds the rows of another part. The delta between the two parts is not known, so it is
    /// assumed to have the average size.
    pub fn append(&mut self, other: Self) {
        if self.rows > 0 && other.rows > 0 {
            let (bytes, differences) = (self.bytes + other.bytes, self.rows + other.rows - 2);
            self.bytes += (bytes + differences / 2).checked_div(differences).unwrap_or(2);
        }
        self.rows += other.rows;
        self.bytes += other.bytes;
    }

    /// Adds pending rows. Those in blocks up to `last_block` have reused free space in the table,
    /// so they fall between the existing rows and make the deltas of both groups smaller.
    pub fn insert(&mut self, mut tids: Vec<Tid>, last_block: BlockNumber) {
        tids.sort_unstable_by_key(|tid| (tid.block, tid.offset));
        let (between, after) = tids.split_at(tids.partition_point(|tid| tid.block <= last_block));
        let [mut between, after] = [between, after].map(|tids| {
            let mut postings = Self::default();
            tids.iter().for_each(|&tid| postings.push(tid));
            postings
        });
        let all_rows = (self.rows + between.rows) as f64;
        for part in [&mut *self, &mut between].into_iter().filter(|part| part.rows > 1) {
            // Each byte holds seven bits, so a delta that is 128 times smaller takes one byte less
            // on average.
            let saved = (all_rows / part.rows as f64).log(128.0) * (part.rows - 1) as f64;
            part.bytes = part.bytes.saturating_sub(saved.round() as u64).max(part.rows - 1);
        }
        self.append(between);
        self.append(after);
    }

    pub fn of(rows: u64, bytes: u64) -> Self {
        Self { rows, bytes, last: 0 }
    }
}

/// The hash and the size of a key.
#[derive(Clone, Copy, Debug)]
pub(super) struct KeyHash {
    pub hash: u64,
    /// The size of a tuple that has this key and no rows.
    pub size: u16,
}

impl KeyHash {
    fn of(tuple: IndexTuple<'_>) -> Self {
        let bytes = &tuple.bytes()[HEADER_SIZE..];
        // Ignore trailing zeros, because a key is padded differently with and without a posting
        // list.
        let end = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        Self { hash: hash_of((tuple.has_nulls(), &bytes[..end])), size: tuple.bytes().len() as u16 }
    }
}

/// Where the rows of a key in the entry tree are stored.
#[derive(Clone, Copy, Debug)]
pub(super) enum StoredRows {
    List { rows: u16, bytes: u16 },
    Tree { root: BlockNumber },
}

/// The totals that are collected from every kind of page.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PageTotals {
    /// The number of bytes that dead rows take.
    pub dead_bytes: u64,
    /// The highest block of the table in which a posting list has a live row.
    pub last_block: BlockNumber,
}

pub(super) struct PageDecoder<'a> {
    pub page: Page<'a>,
    pub dead: &'a OptionalDeadRows,
    pub totals: &'a mut PageTotals,
}

impl<'a> PageDecoder<'a> {
    /// Returns the page's tuples. Overlapping items are an error, because they would let a small
    /// file take a lot of time and memory.
    fn tuples(&self) -> Result<Vec<IndexTuple<'a>>, IndexPageError> {
        let pointers = self.page.line_pointers();
        let count = pointers.len() as u16;
        if pointers.map(|it| it.size() + LINE_POINTER_SIZE).sum::<usize>() > self.page.bytes().len()
        {
            return Err(IndexPageError::Overlap);
        }
        (1..=count).map(|number| IndexTuple::at(self.page, number)).collect()
    }

    /// Returns the live entries of a page of the pending list.
    pub fn pending(&mut self) -> Result<Vec<(KeyHash, Tid)>, IndexPageError> {
        let mut live = Vec::new();
        for tuple in self.tuples()? {
            if is_dead(self.dead, tuple.tid()) {
                self.totals.dead_bytes += (tuple.bytes().len() + LINE_POINTER_SIZE) as u64;
            } else {
                live.push((KeyHash::of(tuple), tuple.tid()));
            }
        }
        Ok(live)
    }

    pub fn entries(&mut self) -> Result<Vec<(KeyHash, StoredRows)>, IndexPageError> {
        let numbered = self.tuples()?.into_iter().zip(1..);
        numbered.map(|(it, number)| self.entry(it).ok_or(IndexPageError::Tuple(number))).collect()
    }

    fn entry(&mut self, tuple: IndexTuple<'_>) -> Option<(KeyHash, StoredRows)> {
        if let Some(root) = gin::posting_tree(tuple) {
            return Some((KeyHash::of(tuple), StoredRows::Tree { root }));
        }
        let (key, list) = PostingList::of_entry(tuple)?;
        let (key, postings) = (KeyHash::of(key), self.measure(list)?);
        if postings.rows == 0 {
            // VACUUM never removes a key from the entry tree, even when its last row is gone.
            self.totals.dead_bytes += (align(usize::from(key.size)) + LINE_POINTER_SIZE) as u64;
        }
        Some((key, StoredRows::List { rows: postings.rows as u16, bytes: postings.bytes as u16 }))
    }

    pub fn measure(&mut self, list: PostingList<'_>) -> Option<Postings> {
        let mut postings = Postings::default();
        list.decode(|tid, stored_bytes| {
            if is_dead(self.dead, tid) {
                self.totals.dead_bytes += stored_bytes as u64;
            } else {
                postings.push(tid);
                self.totals.last_block = self.totals.last_block.max(tid.block);
            }
        })?;
        Some(postings)
    }
}

/// The space that some keys take in a new index. A key without rows takes none.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cost {
    pub keys: u64,
    pub rows: u64,
    /// The size of their tuples in the entry tree, including line pointers.
    pub entry_bytes: u64,
    pub tree_pages: u64,
}

impl Cost {
    pub fn add(&mut self, other: Self) {
        self.keys += other.keys;
        self.rows += other.rows;
        self.entry_bytes += other.entry_bytes;
        self.tree_pages += other.tree_pages;
    }
}

/// Follows `buildFreshLeafTuple`: the rows are stored in the key's tuple if that is no larger than
/// `GinMaxItemSize`, and otherwise in a posting tree.
pub(super) fn cost(block_size: usize, key_size: u16, postings: Postings) -> Cost {
    if postings.rows == 0 {
        return Cost::default();
    }
    let overhead = align(PAGE_HEADER_SIZE + 3 * LINE_POINTER_SIZE);
    let max_tuple = (block_size - overhead - SPECIAL_SIZE) / 3 / ALIGNMENT * ALIGNMENT;
    let with_list = u64::from(key_size) + SEGMENT_HEADER_SIZE as u64 + postings.bytes;
    let (size, tree_pages) = match with_list <= max_tuple as u64 {
        true => (with_list, 0),
        false => (key_size.into(), tree_pages(block_size, postings)),
    };
    let entry_bytes = size.next_multiple_of(ALIGNMENT as u64) + LINE_POINTER_SIZE as u64;
    Cost { keys: 1, rows: postings.rows, entry_bytes, tree_pages }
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
    levels: Vec<EntryLevel>,
}

#[derive(Default)]
struct EntryLevel {
    closed_pages: u64,
    /// For each tuple on the rightmost page: its size, and the size of a downlink with its key.
    open: Vec<(u64, u64)>,
    open_bytes: u64,
}

impl EntryTree {
    pub fn new(block_size: usize) -> Self {
        let space = (block_size - PAGE_HEADER_SIZE - SPECIAL_SIZE) as u64;
        Self { space, levels: vec![EntryLevel::default()] }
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
            self.levels.push(EntryLevel { closed_pages: 0, open, open_bytes });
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
