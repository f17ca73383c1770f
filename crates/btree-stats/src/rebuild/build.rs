//! Turns leaf summaries into the tuples of a new index. It joins runs of equal keys across leaves,
//! and divides them into posting lists as `_bt_load` and `_bt_dedup_save_htid` do.

use std::collections::BTreeMap;
use std::mem;

use pagefile::BlockNumber;

use super::leaves::Leaf;
use super::packer::{Item, Packer};
use super::runs::Run;
use super::{ALIGNMENT, LINE_POINTER_SIZE};
use crate::nbtree::tuple::TID_SIZE;

/// One key with the number of its rows, which may come from several leaves.
#[derive(Clone, Copy, Debug)]
struct Key {
    size: usize,
    pivot: usize,
    rows: u64,
}

impl From<Run> for Key {
    fn from(run: Run) -> Self {
        Self { size: run.size.into(), pivot: run.pivot.into(), rows: run.rows.into() }
    }
}

/// The last key seen so far. The next leaf may have more rows for it.
#[derive(Clone, Copy, Debug)]
struct Tail {
    key: Key,
    fingerprint: u64,
    continues_on_next_leaf: bool,
}

/// A simulated build that receives leaves one by one. It is exact if they arrive in key order.
///
/// If they do not, a run that continues in another leaf is *deferred*, and is joined to the next
/// leaf that begins with a key of the same size. That is seldom the right leaf, but it keeps the
/// total number of keys correct.
#[derive(Clone, Debug)]
pub(super) struct Build {
    packer: Packer,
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
            packer: Packer::new(block_size, fillfactor),
            max_posting_size: if deduplicates { max_posting_size } else { 0 },
            tail: None,
            next_leaf: None,
            next_pivot: None,
            deferred: BTreeMap::new(),
            leaf_bytes: 0,
            uncertain_bytes: 0,
        }
    }

    pub fn add(&mut self, leaf: &Leaf, runs: &[Run]) {
        if mem::replace(&mut self.next_leaf, leaf.right) != Some(leaf.block) {
            self.end_chain();
        }
        let Some((&first, rest)) = runs.split_first() else { return };
        let mut key = self.first_key(leaf, first.into());
        let others = Run { repeat: first.repeat - 1, ..first };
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
            self.defer(Key { size, pivot: size, rows });
        }
    }

    pub fn finish(mut self) -> BuildResult {
        self.end_chain();
        for (size, rows) in mem::take(&mut self.deferred) {
            self.pack(Key { size, pivot: size, rows }, 1);
        }
        let (pages, leaf_pages) = (self.packer.pages(), self.packer.leaf_pages());
        let is_exact = self.uncertain_bytes <= self.leaf_bytes / 20;
        BuildResult { pages, leaf_pages, leaf_bytes: self.leaf_bytes, is_exact }
    }

    /// Returns the first key of a leaf, joined with any earlier rows of the same key.
    fn first_key(&mut self, leaf: &Leaf, run: Key) -> Key {
        let pivot = self.next_pivot.map_or(run.pivot, usize::from);
        match self.tail.take() {
            Some(Tail { key, fingerprint, .. }) if fingerprint == leaf.first_key => {
                Key { rows: key.rows + run.rows, ..key }
            }
            Some(tail) => {
                self.pack(tail.key, 1);
                Key { pivot, ..run }
            }
            None => {
                Key { pivot, rows: run.rows + self.deferred.remove(&run.size).unwrap_or(0), ..run }
            }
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

    fn defer(&mut self, key: Key) {
        let rows = key.rows + self.deferred.remove(&key.size).unwrap_or(0);
        let left_over = rows % self.rows_per_tuple(key);
        self.pack(Key { rows: rows - left_over, ..key }, 1);
        if left_over > 0 {
            self.deferred.insert(key.size, left_over);
        }
    }

    fn rows_per_tuple(&self, key: Key) -> u64 {
        (self.max_posting_size.saturating_sub(key.size) / TID_SIZE).max(1) as u64
    }

    /// Packs `repeat` keys that have the same size and number of rows as `key`.
    fn pack(&mut self, key: Key, repeat: u64) {
        if repeat == 0 || key.rows == 0 {
            return;
        }
        let max_rows = self.rows_per_tuple(key);
        if key.rows <= max_rows {
            return self.pack_tuples(key, repeat);
        }
        // A pivot between two tuples with the same key needs a heap TID (see `_bt_truncate`).
        let later = Key { pivot: key.size + ALIGNMENT, rows: max_rows, ..key };
        let (full, left_over) = (key.rows / max_rows, key.rows % max_rows);
        for _ in 0..repeat {
            self.pack_tuples(Key { rows: max_rows, ..key }, 1);
            self.pack_tuples(later, full - 1);
            self.pack_tuples(Key { rows: left_over, ..later }, u64::from(left_over > 0));
        }
    }

    fn pack_tuples(&mut self, Key { size, pivot, rows }: Key, count: u64) {
        let posting = if rows > 1 { rows as usize * TID_SIZE } else { 0 };
        let posting = posting.next_multiple_of(ALIGNMENT);
        self.leaf_bytes += (size + posting + LINE_POINTER_SIZE) as u64 * count;
        self.packer.add(Item { size: size + posting, posting, pivot }, count);
    }
}
