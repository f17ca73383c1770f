//! Checks the order of keys across the boundary between two neighbouring leaves.
//!
//! The first key of a leaf must sort after the high key of its left sibling. If the keys within
//! each page are also in order, and every high key matches the pivot in the parent, then every key
//! is on the right page. amcheck's `bt_target_page_check` makes a similar comparison with
//! `bt_right_page_check_scankey`, but it reads the sibling page to do so.
//!
//! The two pages of a boundary can be far apart in the file, so the key from the page that is read
//! first waits in memory for the other. In an index that grew in random order, up to half of all
//! boundaries can be waiting at the same time. If the waiting keys exceed the memory budget, they
//! are sorted by boundary and written to the temporary file. These runs are merged at the end, which
//! brings the two keys of each boundary together.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::{iter, mem};

use btree_stats::IndexPageError;
use foldhash::HashMap;
use itertools::Itertools;
use pagefile::format::btree::{BtreePage, BtreeRole};
use pagefile::format::index_tuple::IndexTuple;
use pagefile::{BlockNumber, FileSpan, Tid};

use super::btree_order::{KeyPosition, KeyRules};
use super::evidence::{OrderProblem, OrderProblemKind};
use crate::plan::scratch::{Charge, Scratch};

/// The memory that a waiting key needs in addition to its own bytes: its slot in a hash table that
/// has just doubled, its slot in the old table, and the allocator's header.
const OVERHEAD_BYTES: usize = 160;

/// The size of a key in the file, apart from its tuple.
const HEADER_BYTES: usize = 16;
/// A run is read in pieces of this size. An index tuple has at most 8,191 bytes.
const READ_BYTES: u64 = 16 << 10;

/// The key on one side of a boundary.
#[derive(Debug)]
struct WaitingKey {
    tuple: Box<[u8]>,
    tid: Option<Tid>,
    column_count: u8,
    /// The key's item number on the right page, or `None` if it is the high key of the left page.
    item: Option<u16>,
}

impl WaitingKey {
    fn bytes(&self) -> usize {
        self.tuple.len() + OVERHEAD_BYTES
    }

    fn position(&self, rules: &KeyRules) -> Option<KeyPosition<'_>> {
        let (tuple, mut position) = (IndexTuple::from_prefix(&self.tuple)?, KeyPosition::default());
        rules.decode(tuple, self.column_count.into(), self.tid, &mut position)?;
        Some(position)
    }

    fn write(&self, right: BlockNumber, out: &mut Vec<u8>) {
        let tid = self.tid.unwrap_or(Tid { block: 0, offset: 0 });
        out.extend([right, tid.block].map(u32::to_le_bytes).as_flattened());
        let numbers = [tid.offset, self.item.unwrap_or(0), self.tuple.len() as u16];
        out.extend(numbers.map(u16::to_le_bytes).as_flattened());
        out.extend([self.column_count, self.tid.is_some().into()]);
        out.extend(&self.tuple);
    }

    /// Takes a key from the front of `bytes`, if a whole one is there.
    fn read(bytes: &mut &[u8]) -> Option<(BlockNumber, Self)> {
        let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let half = |at: usize| u16::from_le_bytes([header[at], header[at + 1]]);
        let word = |at: usize| u32::from(half(at)) | u32::from(half(at + 2)) << 16;
        let tuple;
        (tuple, *bytes) = rest.split_at_checked(half(12).into())?;
        let tid = (header[15] == 1).then(|| Tid { block: word(4), offset: half(8) });
        let item = Some(half(10)).filter(|&it| it > 0);
        Some((word(0), Self { tuple: tuple.into(), tid, column_count: header[14], item }))
    }
}

#[derive(Debug)]
pub(super) struct Boundaries {
    pub scratch: Arc<Scratch>,
    /// The waiting keys, by the block on the right side of their boundary.
    waiting: HashMap<BlockNumber, WaitingKey>,
    waiting_bytes: usize,
    charge: Option<Charge>,
    runs: Vec<FileSpan>,
    problems: Vec<OrderProblem>,
}

impl Boundaries {
    pub fn new(scratch: &Arc<Scratch>) -> Self {
        let (waiting, charge, runs, problems) = Default::default();
        Self { scratch: Arc::clone(scratch), waiting, waiting_bytes: 0, charge, runs, problems }
    }

    pub fn add(
        &mut self,
        rules: &KeyRules,
        block: BlockNumber,
        node: BtreePage<'_>,
    ) -> Result<(), IndexPageError> {
        // The key range of a half-dead leaf already belongs to its right sibling.
        if node.role != BtreeRole::Leaf {
            return Ok(());
        }
        let high_key = node.high_key()?;
        let high_key = |item| {
            high_key.map(|key| WaitingKey {
                tuple: key.base().bytes().into(),
                tid: key.heap_tid(),
                column_count: rules.column_count(key) as u8,
                item,
            })
        };
        if node.left_sibling().is_some() {
            let lowest = match node.data_items().next() {
                Some(number) => {
                    let entry = node.entry(number)?;
                    Some(WaitingKey {
                        tuple: entry.base().bytes().into(),
                        tid: entry.tids().next(),
                        column_count: rules.key_count() as u8,
                        item: Some(number),
                    })
                }
                // An empty leaf uses its high key instead, so that the order is checked across it.
                None => high_key(Some(1)),
            };
            lowest.into_iter().for_each(|key| self.compare_or_store(rules, block, key));
        }
        if let Some((right, key)) = node.right_sibling().zip(high_key(None)) {
            self.compare_or_store(rules, right, key);
        }
        Ok(())
    }

    /// Compares `key` with the key from the other side of its boundary, or stores it until that key
    /// arrives.
    fn compare_or_store(&mut self, rules: &KeyRules, right: BlockNumber, key: WaitingKey) {
        let other = match self.waiting.entry(right) {
            Entry::Occupied(slot) => slot.remove(),
            Entry::Vacant(slot) => return self.waiting_bytes += slot.insert(key).bytes(),
        };
        self.waiting_bytes -= other.bytes();
        let (high_key, lowest, offset) = match (key.item, other.item) {
            (None, Some(offset)) => (key, other, offset),
            (Some(offset), None) => (other, key, offset),
            // Two pages have the same right sibling. The check of the links reports that.
            _ => return,
        };
        let positions = high_key.position(rules).zip(lowest.position(rules));
        if let Some(Err(violation)) =
            positions.map(|(low, high)| rules.check_order(&low, &high, false))
        {
            let (place, kind) = (Tid { block: right, offset }, OrderProblemKind::BelowLeftSibling);
            self.problems.push(violation.at(place, lowest.tid, kind));
        }
    }

    pub fn merge(&mut self, rules: &KeyRules, next: Self) {
        self.problems.extend(next.problems);
        self.runs.extend(next.runs);
        next.waiting.into_iter().for_each(|(right, key)| self.compare_or_store(rules, right, key));
        drop((next.charge, self.charge.take()));
        self.charge = self.scratch.keys.charge(self.waiting_bytes);
        if self.charge.is_none() {
            self.write_run();
        }
    }

    fn write_run(&mut self) {
        let mut bytes = Vec::with_capacity(mem::take(&mut self.waiting_bytes));
        let keys =
            mem::take(&mut self.waiting).into_iter().sorted_unstable_by_key(|(right, _)| *right);
        keys.for_each(|(right, key)| key.write(right, &mut bytes));
        self.runs.push(self.scratch.spill(&bytes));
    }

    /// Returns the problems, and whether every key has met the one from the other side.
    pub fn finish(mut self, rules: &KeyRules) -> (Vec<OrderProblem>, bool) {
        if !self.runs.is_empty() {
            self.write_run();
        }
        let scratch = &Arc::clone(&self.scratch);
        let keys_of = |run: FileSpan| {
            let mut start = 0;
            let next_keys = move || {
                let piece = scratch.read(&run, start..start + READ_BYTES);
                let mut rest = &piece[..];
                let keys = Vec::from_iter(iter::from_fn(|| WaitingKey::read(&mut rest)));
                start += (piece.len() - rest.len()) as u64;
                Some(keys).filter(|keys| !keys.is_empty())
            };
            iter::from_fn(next_keys).flatten()
        };
        let runs = mem::take(&mut self.runs).into_iter().map(keys_of);
        let mut is_complete = true;
        for (right, key) in runs.kmerge_by(|a, b| a.0 < b.0) {
            // A key that is still waiting for an earlier boundary has no partner.
            is_complete &= self.waiting.extract_if(|&waiting, _| waiting != right).count() == 0;
            self.compare_or_store(rules, right, key);
        }
        (self.problems, is_complete && self.waiting.is_empty())
    }
}
