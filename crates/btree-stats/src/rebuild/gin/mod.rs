//! Estimates the size of a rebuilt GIN index.
//!
//! The rows of a key are stored in a posting list in the key's tuple, or in a posting tree. More
//! rows may be waiting in the pending list. `ginbuild` collects all rows of each key again, so the
//! model needs the compressed size of each key's live rows:
//!
//! - A posting list is measured when its page is read.
//! - For each leaf of a posting tree, 12 bytes are kept. At the end they are added up along the
//!   right links.
//! - Pending rows must be matched with keys from anywhere in the file. So the model keeps the
//!   hashes of all keys, or of a sample if there are too many. The sample also shows how full the
//!   pages of the entry tree will be.

mod postings;

use std::collections::BTreeMap;
use std::mem;

use pagefile::format::gin::{self, GinOpaque, GinRole, PostingList};
use pagefile::format::index_page::NO_BLOCK;
use pagefile::format::index_tuple::TID_SIZE;
use pagefile::{BlockNumber, Page, Tid};

use self::postings::{
    Cost, EntryTree, KeyHash, PageDecoder, PageTotals, Postings, StoredRows, cost,
};
use super::model::BlockUse;
use super::model::{IndexInfo, ModelResult, OptionalDeadRows, RebuildOptions, Waste};
use crate::IndexPageError;

/// The maximum number of keys that a fold keeps. They take about 2 MB.
const MAX_SAMPLE: usize = 1 << 16;
/// The maximum number of pending rows that a fold keeps. This is four times what the default
/// `gin_pending_list_limit` allows.
const MAX_PENDING_ROWS: usize = 1 << 20;
/// The sample is never thinned to less than one key in 2^24.
const MAX_SAMPLE_BITS: u32 = 24;
/// No valid posting tree is this deep. The limit ends a loop in a damaged tree.
const MAX_DEPTH: usize = 16;

/// The default of `maintenance_work_mem`. If a build needs more, `ginBuildCallback` writes the keys
/// in several rounds, and the size of the index then depends on the order of the table's rows.
const BUILD_MEMORY: u64 = 64 << 20;
/// The approximate memory that `ginInsertBAEntry` allocates for a key. The array of a key's rows
/// doubles when it is full, so a row takes about one and a half TIDs.
const MEMORY_PER_KEY: u64 = 128;
const MEMORY_PER_ROW: u64 = TID_SIZE as u64 * 3 / 2;

#[derive(Clone, Copy, Debug)]
struct TreeLeaf {
    block: BlockNumber,
    right: BlockNumber,
    rows: u16,
    bytes: u16,
}

/// The model of a GIN index. Its vectors are in block order.
#[derive(Clone, Debug, Default)]
pub(super) struct GinModel {
    block_size: usize,
    dead_rows: OptionalDeadRows,
    /// The totals of all keys that have a posting list.
    lists: Cost,
    /// The key size and the root block of each posting tree.
    trees: Vec<(u16, BlockNumber)>,
    /// Each internal page of a posting tree, with its first child.
    tree_parents: Vec<(BlockNumber, BlockNumber)>,
    tree_leaves: Vec<TreeLeaf>,
    /// A key is in the sample if its hash has at least this many leading zero bits.
    sample_bits: u32,
    sample: Vec<(KeyHash, StoredRows)>,
    /// The pending rows of the keys in the sample, by the key's hash.
    pending: BTreeMap<u64, (KeyHash, Vec<Tid>)>,
    sampled_pending_rows: usize,
    pending_rows: u64,
    unused_pages: u64,
    totals: PageTotals,
}

impl GinModel {
    pub fn new(info: IndexInfo, options: &RebuildOptions) -> Self {
        Self {
            block_size: info.block_size,
            dead_rows: options.dead_rows.clone(),
            ..Self::default()
        }
    }

    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<BlockUse, IndexPageError> {
        let opaque = match block {
            _ if page.is_new() => return Ok(self.add_unused()),
            0 => return Ok(BlockUse::INTERNAL),
            _ => GinOpaque::of(page)?,
        };
        // Each page is decoded completely before it is counted, so a damaged one changes nothing.
        let (mut totals, malformed) = (PageTotals::default(), IndexPageError::Tuple(1));
        let mut decoder = PageDecoder { page, dead: &self.dead_rows, totals: &mut totals };
        match opaque.role() {
            GinRole::Deleted => return Ok(self.add_unused()),
            GinRole::EntryInternal => return Ok(BlockUse::INTERNAL),
            GinRole::TreeInternal => {
                let first_child = gin::tree_children(page, 1).and_then(|mut it| it.next());
                self.tree_parents.push((block, first_child.ok_or(malformed)?));
                return Ok(BlockUse::INTERNAL);
            }
            GinRole::TreeLeaf => {
                let list = PostingList::of_tree_leaf(page, opaque).ok_or(malformed)?;
                let postings = decoder.measure(list).ok_or(malformed)?;
                let (rows, bytes) = (postings.rows as u16, postings.bytes as u16);
                self.tree_leaves.push(TreeLeaf {
                    block,
                    right: opaque.rightlink.get(),
                    rows,
                    bytes,
                });
            }
            GinRole::EntryLeaf => {
                decoder.entries()?.into_iter().for_each(|(key, rows)| self.add_entry(key, rows));
            }
            GinRole::Pending => {
                let (entries, bits) = (decoder.pending()?, self.sample_bits);
                self.pending_rows += entries.len() as u64;
                for (key, tid) in entries.into_iter().filter(|(key, _)| is_sampled(key, bits)) {
                    self.pending.entry(key.hash).or_insert((key, Vec::new())).1.push(tid);
                    self.sampled_pending_rows += 1;
                }
            }
        }
        self.add_totals(totals);
        self.limit_sample();
        Ok(BlockUse::leaf(page, totals.dead_bytes))
    }

    fn add_unused(&mut self) -> BlockUse {
        self.unused_pages += 1;
        BlockUse::UNUSED
    }

    fn add_totals(&mut self, other: PageTotals) {
        self.totals.dead_bytes += other.dead_bytes;
        self.totals.last_block = self.totals.last_block.max(other.last_block);
    }

    fn add_entry(&mut self, key: KeyHash, rows: StoredRows) {
        match rows {
            StoredRows::List { rows: 0, .. } => return,
            StoredRows::List { rows, bytes } => {
                let postings = Postings::of(rows.into(), bytes.into());
                self.lists.add(cost(self.block_size, key.size, postings));
            }
            StoredRows::Tree { root } => self.trees.push((key.size, root)),
        }
        if is_sampled(&key, self.sample_bits) {
            self.sample.push((key, rows));
        }
    }

    pub fn merge(&mut self, next: Self) {
        self.lists.add(next.lists);
        self.trees.extend(next.trees);
        self.tree_parents.extend(next.tree_parents);
        self.tree_leaves.extend(next.tree_leaves);
        self.sample.extend(next.sample);
        for (hash, (key, tids)) in next.pending {
            self.pending.entry(hash).or_insert((key, Vec::new())).1.extend(tids);
        }
        self.pending_rows += next.pending_rows;
        self.unused_pages += next.unused_pages;
        self.add_totals(next.totals);
        self.thin_sample(self.sample_bits.max(next.sample_bits));
        self.limit_sample();
    }

    fn limit_sample(&mut self) {
        while self.sample.len() + self.pending.len() > MAX_SAMPLE
            || self.sampled_pending_rows > MAX_PENDING_ROWS
        {
            // The sample can still be too large here only if a damaged file repeats one key many
            // times.
            if self.sample_bits == MAX_SAMPLE_BITS {
                self.sample.truncate(MAX_SAMPLE / 2);
                self.pending.clear();
                self.sampled_pending_rows = 0;
            } else {
                self.thin_sample(self.sample_bits + 1);
            }
        }
    }

    fn thin_sample(&mut self, bits: u32) {
        self.sample_bits = bits;
        self.sample.retain(|(key, _)| is_sampled(key, bits));
        self.pending.retain(|_, (key, _)| is_sampled(key, bits));
        self.sampled_pending_rows = self.pending.values().map(|(_, tids)| tids.len()).sum();
    }

    pub fn finish(mut self) -> ModelResult {
        let mut is_reached = vec![false; self.tree_leaves.len()];
        let (mut all, mut trees, mut is_complete) = (self.lists, BTreeMap::new(), true);
        for &(key_size, root) in &self.trees {
            let (postings, has_end) = self.read_tree(root, &mut is_reached);
            is_complete &= has_end;
            all.add(cost(self.block_size, key_size, postings));
            trees.insert(root, postings);
        }
        // A leaf that belongs to no known posting tree is not counted as reclaimable.
        let lost_pages = is_reached.iter().filter(|&&is_reached| !is_reached).count() as u64;

        let (entry_tree, before, after) = self.build_sample(&trees);
        let with_pending = |field: fn(&Cost) -> u64| {
            let added =
                (field(&after) as f64 - field(&before) as f64) * f64::from(1 << self.sample_bits);
            field(&all) as f64 + added
        };
        let scale = with_pending(|it| it.entry_bytes) / after.entry_bytes.max(1) as f64;
        let entry_pages = ((entry_tree.pages() as f64 * scale).round() as u64).max(1);
        let rows = all.rows + self.pending_rows;
        let memory = with_pending(|it| it.keys) as u64 * MEMORY_PER_KEY + rows * MEMORY_PER_ROW;
        ModelResult {
            pages: 1 + entry_pages + with_pending(|it| it.tree_pages) as u64 + lost_pages,
            entries: rows,
            is_exact: is_complete && lost_pages == 0 && memory <= BUILD_MEMORY,
            needs_analyze: false,
            waste: Waste {
                deleted_pages: self.unused_pages * self.block_size as u64,
                // The pages that hold these entries are between half full and full.
                dead_entries: self.totals.dead_bytes * 3 / 2,
                ..Waste::default()
            },
        }
    }

    /// Builds the entry tree of the sampled keys. Also returns the totals of those keys, first
    /// without and then with their pending rows.
    fn build_sample(&mut self, trees: &BTreeMap<BlockNumber, Postings>) -> (EntryTree, Cost, Cost) {
        let (block_size, mut pending) = (self.block_size, mem::take(&mut self.pending));
        let (mut before, mut after) = (Cost::default(), Cost::default());
        let mut entry_tree = EntryTree::new(block_size);
        let mut add = |key: KeyHash, mut postings: Postings, waiting: Vec<Tid>| {
            before.add(cost(block_size, key.size, postings));
            postings.insert(waiting, self.totals.last_block);
            let cost = cost(block_size, key.size, postings);
            after.add(cost);
            if postings.rows > 0 {
                entry_tree.add(key.size, cost.entry_bytes);
            }
        };
        for &(key, rows) in &self.sample {
            let postings = match rows {
                StoredRows::List { rows, bytes } => Postings::of(rows.into(), bytes.into()),
                StoredRows::Tree { root } => trees[&root],
            };
            add(key, postings, pending.remove(&key.hash).map(|it| it.1).unwrap_or_default());
        }
        pending.into_values().for_each(|(key, waiting)| add(key, Postings::default(), waiting));
        (entry_tree, before, after)
    }

    /// Returns the rows of a posting tree, and whether the right links led all the way to its last
    /// leaf.
    fn read_tree(&self, root: BlockNumber, is_reached: &mut [bool]) -> (Postings, bool) {
        let mut block = root;
        for _ in 0..MAX_DEPTH {
            match self.tree_parents.binary_search_by_key(&block, |parent| parent.0) {
                Ok(at) => block = self.tree_parents[at].1,
                Err(_) => break,
            }
        }
        let mut postings = Postings::default();
        while let Ok(at) = self.tree_leaves.binary_search_by_key(&block, |leaf| leaf.block)
            && !mem::replace(&mut is_reached[at], true)
        {
            let leaf = self.tree_leaves[at];
            postings.append(Postings::of(leaf.rows.into(), leaf.bytes.into()));
            block = leaf.right;
        }
        (postings, block == NO_BLOCK)
    }
}

fn is_sampled(key: &KeyHash, bits: u32) -> bool {
    key.hash.leading_zeros() >= bits
}
