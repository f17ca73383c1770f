//! From leaves to the tuples of a new index: joining runs across leaves, and cutting posting lists.

use std::collections::BTreeMap;
use std::mem;

use pagefile::BlockNumber;

use super::leaves::Leaf;
use super::packer::{Item, Packer};
use super::runs::Run;
use super::{ALIGNMENT, LINE_POINTER_SIZE};
use crate::nbtree::tuple::TID_SIZE;

/// The rows of one key, from any number of leaves.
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

/// The last key so far, which the next leaf may continue.
#[derive(Clone, Copy, Debug)]
struct Tail {
    key: Key,
    fingerprint: u64,
    is_open: bool,
}

/// A build that is given leaves. It is exact if they come in key order.
///
/// Where they do not, a run that goes on elsewhere is parked, and joined to the next leaf that begins
/// with a key of its size. That is seldom the right leaf, but it keeps the number of keys right.
#[derive(Clone, Debug)]
pub(super) struct Build {
    packer: Packer,
    /// The most that a posting list tuple may take; 0 without deduplication.
    largest_list: usize,
    tail: Option<Tail>,
    next_leaf: Option<BlockNumber>,
    next_pivot: Option<u16>,
    /// By key size, the rows that are too few for a full posting list.
    parked: BTreeMap<usize, u64>,
    leaf_bytes: u64,
    /// Each parked run can add a tuple that a real build lacks, or save one. These are their bytes.
    uncertain_bytes: u64,
}

/// What a build has made.
#[derive(Clone, Copy, Debug)]
pub(super) struct Built {
    /// Without the metapage.
    pub pages: u64,
    pub leaf_pages: u64,
    /// Of the entries and their line pointers.
    pub leaf_bytes: u64,
    /// Whether parked runs cannot have changed the size by more than 5%.
    pub is_exact: bool,
}

impl Build {
    pub fn new(block_size: usize, fillfactor: u8, deduplicates: bool) -> Self {
        let align_down = |size: usize| size / ALIGNMENT * ALIGNMENT;
        let largest_list = align_down(align_down(block_size / 10) - LINE_POINTER_SIZE);
        Self {
            packer: Packer::new(block_size, fillfactor),
            largest_list: if deduplicates { largest_list } else { 0 },
            tail: None,
            next_leaf: None,
            next_pivot: None,
            parked: BTreeMap::new(),
            leaf_bytes: 0,
            uncertain_bytes: 0,
        }
    }

    pub fn add(&mut self, leaf: &Leaf, runs: &[Run]) {
        if mem::replace(&mut self.next_leaf, leaf.right) != Some(leaf.block) {
            self.break_off();
        }
        let Some((&first, rest)) = runs.split_first() else { return };
        let mut key = self.first_key(leaf, first.into());
        let others = Run { repeat: first.repeat - 1, ..first };
        for &run in [others].iter().filter(|run| run.repeat > 0).chain(rest) {
            self.pack(key, 1);
            key = run.into();
            self.pack(key, u64::from(run.repeat) - 1);
        }
        self.tail = Some(Tail { key, fingerprint: leaf.last_key, is_open: leaf.is_open });
        self.next_pivot = leaf.next_pivot;
    }

    /// Takes in a build that was given other leaves.
    pub fn merge(&mut self, mut other: Self) {
        other.break_off();
        self.packer.merge(other.packer);
        self.leaf_bytes += other.leaf_bytes;
        self.uncertain_bytes += other.uncertain_bytes;
        for (size, rows) in other.parked {
            self.park(Key { size, pivot: size, rows });
        }
    }

    pub fn finish(mut self) -> Built {
        self.break_off();
        for (size, rows) in mem::take(&mut self.parked) {
            self.pack(Key { size, pivot: size, rows }, 1);
        }
        let (pages, leaf_pages) = (self.packer.pages(), self.packer.leaf_pages());
        let is_exact = self.uncertain_bytes <= self.leaf_bytes / 20;
        Built { pages, leaf_pages, leaf_bytes: self.leaf_bytes, is_exact }
    }

    /// Joins a leaf's first run to what came before.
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
                Key { pivot, rows: run.rows + self.parked.remove(&run.size).unwrap_or(0), ..run }
            }
        }
    }

    /// The next leaf, if any, is not the last one's sibling.
    fn break_off(&mut self) {
        match self.tail.take() {
            Some(Tail { key, is_open: true, .. }) => {
                if self.rows_per_tuple(key) > 1 {
                    self.uncertain_bytes += (key.size + LINE_POINTER_SIZE) as u64;
                }
                self.park(key);
            }
            Some(Tail { key, .. }) => self.pack(key, 1),
            None => {}
        }
    }

    fn park(&mut self, key: Key) {
        let rows = key.rows + self.parked.remove(&key.size).unwrap_or(0);
        let left_over = rows % self.rows_per_tuple(key);
        self.pack(Key { rows: rows - left_over, ..key }, 1);
        if left_over > 0 {
            self.parked.insert(key.size, left_over);
        }
    }

    fn rows_per_tuple(&self, key: Key) -> u64 {
        (self.largest_list.saturating_sub(key.size) / TID_SIZE).max(1) as u64
    }

    /// Packs `repeat` keys like this one.
    fn pack(&mut self, key: Key, repeat: u64) {
        if repeat == 0 || key.rows == 0 {
            return;
        }
        let most = self.rows_per_tuple(key);
        if key.rows <= most {
            return self.pack_tuples(key, repeat);
        }
        // Only a heap TID can separate two tuples of one key.
        let later = Key { pivot: key.size + ALIGNMENT, rows: most, ..key };
        let (full, left_over) = (key.rows / most, key.rows % most);
        for _ in 0..repeat {
            self.pack_tuples(Key { rows: most, ..key }, 1);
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
