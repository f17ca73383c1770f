//! Checks every tuple in an index, and passes the entries to the caller.
//!
//! The order of keys is also checked across the boundary between two neighbouring leaves.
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

use btree_stats::{AccessMethod, IndexPageError};
use foldhash::HashMap;
use itertools::Itertools;
use pagefile::format::btree::{BtreeMeta, BtreePage, BtreeRole, HEAP_KEY_SPACE_VERSION};
use pagefile::format::index_tuple::IndexTuple;
use pagefile::{BlockNumber, FileSpan, Findings, Fork, IndexDescriptor, Page, ProblemKind, Tid};

use super::btree_order::{KeyPosition, KeyRules, Violation};
use super::evidence::{IndexEntry, OrderProblem, OrderProblemKind};
use super::hash_buckets;
use super::hash_buckets::Splits;
use super::other_methods::for_each_row;
use crate::plan::scratch::{Charge, Scratch};

/// Checks the tuples of a B-tree, hash, GiST or SP-GiST index, and passes its entries to a visitor.
///
/// It is used like a [`Fold`](pagefile::Fold): call [`start`](Self::start) to get one for each
/// chunk.
#[derive(Debug)]
pub struct EntryCheck {
    method: MethodCheck,
    problems: Vec<OrderProblem>,
}

#[derive(Debug)]
enum MethodCheck {
    Btree { rules: Arc<KeyRules>, version: Option<u32>, boundaries: Boundaries },
    Hash { seen: Splits, known: Option<Arc<Splits>> },
    Unordered(AccessMethod),
}

/// The work that remains after a pass of [`EntryCheck`].
#[derive(Debug, Default)]
pub struct EntryOutcome {
    /// Some keys appear to be out of order, but a running server may have changed their pages
    /// during the copy. The order is therefore not verified.
    pub is_not_verified: bool,
    /// If this is set, some entries may have been visited twice. Run this pass to visit each of
    /// them exactly once.
    pub recount: Option<EntryCheck>,
}

impl EntryCheck {
    /// Creates a check, or returns `None` if the entries of `method` cannot be read. If the
    /// descriptor has no columns, a B-tree's entries are visited without their values, and no keys
    /// are compared.
    pub fn new(
        method: AccessMethod,
        index: &IndexDescriptor,
        scratch: &Arc<Scratch>,
    ) -> Option<Self> {
        Some(Self::of(match method {
            AccessMethod::Btree => MethodCheck::Btree {
                rules: Arc::new(KeyRules::new(index)),
                version: None,
                boundaries: Boundaries::new(scratch),
            },
            AccessMethod::Hash => MethodCheck::Hash { seen: Splits::default(), known: None },
            AccessMethod::Gist | AccessMethod::Spgist => MethodCheck::Unordered(method),
            _ => return None,
        }))
    }

    fn of(method: MethodCheck) -> Self {
        Self { method, problems: Vec::new() }
    }

    /// If the order of a B-tree's keys cannot be checked completely, returns the reason.
    pub fn unknown_order(&self) -> Option<String> {
        match &self.method {
            MethodCheck::Btree { rules, .. } => rules.unknown_order(),
            _ => None,
        }
    }

    /// Returns an empty check with the same settings.
    #[must_use]
    pub fn start(&self) -> Self {
        Self::of(match &self.method {
            MethodCheck::Btree { rules, boundaries, .. } => MethodCheck::Btree {
                rules: Arc::clone(rules),
                version: None,
                boundaries: Boundaries::new(&boundaries.scratch),
            },
            MethodCheck::Hash { known, .. } => {
                MethodCheck::Hash { seen: Splits::default(), known: known.clone() }
            }
            MethodCheck::Unordered(method) => MethodCheck::Unordered(*method),
        })
    }

    /// Checks the next page, and calls `visit` for each of its entries.
    ///
    /// # Errors
    /// If the page or one of its tuples is malformed. Some of its entries may already have been
    /// visited.
    #[inline]
    pub fn add(
        &mut self,
        block: BlockNumber,
        page: Page<'_>,
        mut visit: impl FnMut(IndexEntry<'_>),
    ) -> Result<(), IndexPageError> {
        match &mut self.method {
            _ if page.is_new() => {}
            MethodCheck::Btree { version, .. } if block == 0 => {
                *version = Some(BtreeMeta::parse(page)?.version);
            }
            MethodCheck::Btree { rules, boundaries, .. } => {
                self.problems.extend(rules.check_page(block, page, &mut visit)?);
                if rules.key_count() > 0 {
                    boundaries.add(rules, block, BtreePage::parse(page)?)?;
                }
            }
            MethodCheck::Hash { seen, known } => {
                let problem =
                    hash_buckets::check_page(block, page, seen, known.as_deref(), &mut visit)?;
                self.problems.extend(problem);
            }
            MethodCheck::Unordered(method) => for_each_row(*method, page, |offset, row| {
                let (place, rows) = (Tid { block, offset }, std::slice::from_ref(row));
                visit(IndexEntry { place, values: &[], rows });
            })?,
        }
        Ok(())
    }

    /// Merges in the check of the blocks that follow this check's blocks.
    pub fn merge(&mut self, next: Self) {
        self.problems.extend(next.problems);
        match (&mut self.method, next.method) {
            (
                MethodCheck::Btree { rules, version, boundaries },
                MethodCheck::Btree { version: next_version, boundaries: next, .. },
            ) => {
                *version = version.or(next_version);
                boundaries.merge(rules, next);
            }
            (MethodCheck::Hash { seen, .. }, MethodCheck::Hash { seen: next, .. }) => {
                seen.merge(next)
            }
            _ => {}
        }
    }

    /// Adds a problem to `findings` for each key that is out of order, and returns the remaining
    /// work.
    pub fn finish(self, fork: &Fork, findings: &mut Findings) -> EntryOutcome {
        let (mut problems, mut outcome, mut orders_ties) =
            (self.problems, EntryOutcome::default(), false);
        match self.method {
            MethodCheck::Btree { rules, version, boundaries } => {
                orders_ties = version.is_some_and(|version| version >= HEAP_KEY_SPACE_VERSION);
                problems.extend(boundaries.finish(&rules));
            }
            MethodCheck::Hash { known: Some(_), .. } => problems.clear(),
            MethodCheck::Hash { seen, known: None } if seen.any_unfinished => {
                let method =
                    MethodCheck::Hash { seen: Splits::default(), known: Some(Arc::new(seen)) };
                outcome.recount = Some(Self::of(method));
            }
            _ => {}
        }
        problems.retain(|it| orders_ties || !it.is_tie);
        problems.sort_by_key(|it| it.place);
        for found in problems {
            // In a copy of a running server, a problem is certain only if it lies within one page
            // and a checksum shows that the page is not torn.
            let is_certain =
                found.kind != OrderProblemKind::BelowLeftSibling && fork.verifies_checksums();
            let problem = fork.problem(found.place.block, found).with_kind(ProblemKind::KeyOrder);
            if is_certain {
                findings.problems.push(problem);
            } else if fork.trust().is_exact() {
                findings.problems.push(problem.if_exact());
            } else {
                outcome.is_not_verified = true;
            }
        }
        outcome
    }
}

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
struct Boundaries {
    scratch: Arc<Scratch>,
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

    pub fn finish(mut self, rules: &KeyRules) -> Vec<OrderProblem> {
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
        for (right, key) in runs.kmerge_by(|a, b| a.0 < b.0) {
            // A key that is still waiting for an earlier boundary has no partner.
            self.waiting.retain(|&waiting, _| waiting == right);
            self.compare_or_store(rules, right, key);
        }
        self.problems
    }
}
