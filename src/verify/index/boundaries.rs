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
//! are dropped. The boundaries are then divided into partitions, and an extra pass checks each
//! partition.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use btree_stats::IndexPageError;
use foldhash::HashMap;
use pagefile::format::btree::{BtreePage, BtreeRole};
use pagefile::format::index_tuple::IndexTuple;
use pagefile::{BlockNumber, Tid};

use super::btree_order::{KeyPosition, KeyRules, Violation};
use super::evidence::{OrderProblem, OrderProblemKind, hash};

/// The memory that a waiting key needs in addition to its own bytes: its slot in a hash table that
/// has just doubled, its slot in the old table, and the allocator's header.
const OVERHEAD_BYTES: usize = 160;

/// A memory limit that the checks of several indexes share.
#[derive(Debug)]
pub struct MemoryBudget {
    limit: usize,
    used: AtomicUsize,
}

impl MemoryBudget {
    /// Creates a budget of `limit` bytes.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit: limit.max(1), used: AtomicUsize::new(0) })
    }
}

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
}

/// The boundaries that one pass checks: those whose hash modulo `count` equals `number`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Partition {
    pub number: u64,
    pub count: u64,
}

impl Partition {
    pub const ALL: Self = Self { number: 0, count: 1 };
}

#[derive(Debug)]
pub(super) struct Boundaries {
    partition: Partition,
    /// This is `None` in the extra passes, because their partitions are sized to fit the budget.
    budget: Option<Arc<MemoryBudget>>,
    /// The waiting keys, by the block on the right side of their boundary.
    waiting: HashMap<BlockNumber, WaitingKey>,
    waiting_bytes: usize,
    charged_bytes: usize,
    /// The size of all keys seen, whether or not they had to wait.
    total_bytes: u64,
    has_overflowed: bool,
    problems: Vec<OrderProblem>,
}

impl Boundaries {
    pub fn new(partition: Partition, budget: Option<Arc<MemoryBudget>>) -> Self {
        Self {
            partition,
            budget,
            waiting: HashMap::default(),
            waiting_bytes: 0,
            charged_bytes: 0,
            total_bytes: 0,
            has_overflowed: false,
            problems: Vec::new(),
        }
    }

    /// Returns an empty check with the same partition and budget.
    pub fn start(&self) -> Self {
        Self::new(self.partition, self.budget.clone())
    }

    pub fn is_extra_pass(&self) -> bool {
        self.budget.is_none()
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
        if node.left_sibling().is_some() && self.is_in_partition(block) {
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
            self.add_key(rules, block, lowest);
        }
        if let Some(right) = node.right_sibling().filter(|&right| self.is_in_partition(right)) {
            self.add_key(rules, right, high_key(None));
        }
        Ok(())
    }

    fn is_in_partition(&self, right: BlockNumber) -> bool {
        hash(right) % self.partition.count == self.partition.number
    }

    fn add_key(&mut self, rules: &KeyRules, right: BlockNumber, key: Option<WaitingKey>) {
        if let Some(key) = key {
            self.total_bytes += key.bytes() as u64;
            self.compare_or_store(rules, right, key);
        }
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
        if let Some(violation) =
            positions.and_then(|(low, high)| rules.violation(&low, &high, false))
        {
            self.problems.push(OrderProblem {
                place: Tid { block: right, offset },
                row: lowest.tid,
                kind: OrderProblemKind::BelowLeftSibling,
                is_tie: violation == Violation::Tie,
            });
        }
    }

    pub fn merge(&mut self, rules: &KeyRules, mut next: Self) {
        self.total_bytes += next.total_bytes;
        self.has_overflowed |= next.has_overflowed;
        if !self.has_overflowed {
            self.problems.append(&mut next.problems);
            next.waiting.drain().for_each(|(right, key)| self.compare_or_store(rules, right, key));
        }
        drop(next);
        if !self.charge(self.waiting_bytes) || self.has_overflowed {
            (self.has_overflowed, self.waiting, self.waiting_bytes) = (true, HashMap::default(), 0);
            self.charge(0);
        }
    }

    /// Sets this fold's use of the budget to `bytes`, and returns whether the total is within the
    /// limit.
    fn charge(&mut self, bytes: usize) -> bool {
        let Some(budget) = &self.budget else { return true };
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.charged_bytes, bytes));
        budget.used.fetch_add(change, Ordering::Relaxed).wrapping_add(change) <= budget.limit
    }

    /// Returns the problems found. If the keys did not fit in memory, returns the partitions for
    /// the extra passes instead.
    pub fn finish(mut self) -> Result<Vec<OrderProblem>, Vec<Partition>> {
        match &self.budget {
            Some(budget) if self.has_overflowed => {
                // Only one of the two keys of a boundary has to wait.
                let count = (self.total_bytes / 2).div_ceil(budget.limit as u64).max(1);
                Err((0..count).map(|number| Partition { number, count }).collect())
            }
            _ => Ok(std::mem::take(&mut self.problems)),
        }
    }
}

impl Drop for Boundaries {
    fn drop(&mut self) {
        self.charge(0);
    }
}
