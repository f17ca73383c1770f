//! The order of keys from one leaf to the next.
//!
//! A leaf's first key must lie above the high key of its left sibling. Together with the order within
//! each page, and with high keys that match their parents' pivots, that puts every key in its place.
//!
//! The two pages of a boundary can be far apart in the file, so the key of whichever comes first waits
//! for the other. In an index that grew in random order, up to half of all boundaries wait at once. If
//! they outgrow their budget they are dropped, and further passes take a share of them each.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::HashMap;
use pagefile::{BlockNumber, Tid};

use super::btree_order::{Disorder, KeyRules, Position};
use super::entries::{Fault, OrderFault};
use super::hash;
use crate::IndexPageError;
use crate::nbtree::page::{BtreePage, Role};
use crate::tuple::IndexTuple;

/// What a waiting key costs beside its own bytes: a slot in a hash table that has just doubled, the
/// slot that it had before, and the allocator's header.
const OVERHEAD_BYTES: usize = 160;

/// Memory that the checks of several indexes share.
#[derive(Debug)]
pub struct MemoryBudget {
    limit: usize,
    used: AtomicUsize,
}

impl MemoryBudget {
    /// A budget of this many bytes.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit: limit.max(1), used: AtomicUsize::new(0) })
    }
}

/// One side of a boundary.
#[derive(Debug)]
struct WaitingKey {
    tuple: Box<[u8]>,
    tid: Option<Tid>,
    column_count: u8,
    /// Its number on the right page, or `None` for the high key of the left page.
    item: Option<u16>,
}

impl WaitingKey {
    fn bytes(&self) -> usize {
        self.tuple.len() + OVERHEAD_BYTES
    }

    fn position(&self, rules: &KeyRules) -> Option<Position<'_>> {
        let (tuple, mut position) = (IndexTuple::from_prefix(&self.tuple)?, Position::default());
        rules.decode(tuple, self.column_count.into(), self.tid, &mut position)?;
        Some(position)
    }
}

/// The boundaries that one pass checks: those whose hash leaves `number` when divided by `count`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub number: u64,
    pub count: u64,
}

impl Share {
    pub const ALL: Self = Self { number: 0, count: 1 };
}

#[derive(Debug)]
pub(super) struct Boundaries {
    share: Share,
    /// `None` in the further passes, whose shares are sized to fit.
    budget: Option<Arc<MemoryBudget>>,
    /// By the block on the right.
    waiting: HashMap<BlockNumber, WaitingKey>,
    waiting_bytes: usize,
    charged_bytes: usize,
    /// Of all keys, whether they had to wait or not.
    total_bytes: u64,
    has_overflowed: bool,
    faults: Vec<OrderFault>,
}

impl Boundaries {
    pub fn new(share: Share, budget: Option<Arc<MemoryBudget>>) -> Self {
        Self {
            share,
            budget,
            waiting: HashMap::default(),
            waiting_bytes: 0,
            charged_bytes: 0,
            total_bytes: 0,
            has_overflowed: false,
            faults: Vec::new(),
        }
    }

    /// The same share and budget, with no keys yet.
    pub fn start(&self) -> Self {
        Self::new(self.share, self.budget.clone())
    }

    pub fn is_further_pass(&self) -> bool {
        self.budget.is_none()
    }

    pub fn add(
        &mut self,
        rules: &KeyRules,
        block: BlockNumber,
        node: BtreePage<'_>,
    ) -> Result<(), IndexPageError> {
        // The keys of a half-dead leaf's range already belong to its right sibling.
        if node.role != Role::Leaf {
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
        if node.left_sibling().is_some() && self.is_in_share(block) {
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
                // This carries the order across an empty leaf.
                None => high_key(Some(1)),
            };
            self.add_key(rules, block, lowest);
        }
        if let Some(right) = node.right_sibling().filter(|&right| self.is_in_share(right)) {
            self.add_key(rules, right, high_key(None));
        }
        Ok(())
    }

    fn is_in_share(&self, right: BlockNumber) -> bool {
        hash(right) % self.share.count == self.share.number
    }

    fn add_key(&mut self, rules: &KeyRules, right: BlockNumber, key: Option<WaitingKey>) {
        if let Some(key) = key {
            self.total_bytes += key.bytes() as u64;
            self.meet(rules, right, key);
        }
    }

    fn meet(&mut self, rules: &KeyRules, right: BlockNumber, key: WaitingKey) {
        let other = match self.waiting.entry(right) {
            Entry::Occupied(slot) => slot.remove(),
            Entry::Vacant(slot) => return self.waiting_bytes += slot.insert(key).bytes(),
        };
        self.waiting_bytes -= other.bytes();
        let (high_key, lowest, offset) = match (key.item, other.item) {
            (None, Some(offset)) => (key, other, offset),
            (Some(offset), None) => (other, key, offset),
            // Two pages have the same right sibling, which the check of the links reports.
            _ => return,
        };
        let positions = high_key.position(rules).zip(lowest.position(rules));
        if let Some(disorder) = positions.and_then(|(low, high)| rules.disorder(&low, &high, false))
        {
            self.faults.push(OrderFault {
                place: Tid { block: right, offset },
                row: lowest.tid,
                fault: Fault::BelowLeftSibling,
                is_tie: disorder == Disorder::Tie,
            });
        }
    }

    pub fn merge(&mut self, rules: &KeyRules, mut next: Self) {
        self.total_bytes += next.total_bytes;
        self.has_overflowed |= next.has_overflowed;
        if !self.has_overflowed {
            self.faults.append(&mut next.faults);
            next.waiting.drain().for_each(|(right, key)| self.meet(rules, right, key));
        }
        drop(next);
        if !self.charge(self.waiting_bytes) || self.has_overflowed {
            (self.has_overflowed, self.waiting, self.waiting_bytes) = (true, HashMap::default(), 0);
            self.charge(0);
        }
    }

    /// Changes this fold's part of the budget to `bytes`, and returns whether the budget holds.
    fn charge(&mut self, bytes: usize) -> bool {
        let Some(budget) = &self.budget else { return true };
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.charged_bytes, bytes));
        budget.used.fetch_add(change, Ordering::Relaxed).wrapping_add(change) <= budget.limit
    }

    /// The faults, or the shares for further passes if the keys did not fit.
    pub fn finish(mut self) -> Result<Vec<OrderFault>, Vec<Share>> {
        match &self.budget {
            Some(budget) if self.has_overflowed => {
                // Of the two keys of a boundary, only one waits.
                let count = (self.total_bytes / 2).div_ceil(budget.limit as u64).max(1);
                Err((0..count).map(|number| Share { number, count }).collect())
            }
            _ => Ok(std::mem::take(&mut self.faults)),
        }
    }
}

impl Drop for Boundaries {
    fn drop(&mut self) {
        self.charge(0);
    }
}
