//! Reads the *witnesses* of a table: its visibility map and its indexes, which refer to its blocks.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use btree_stats::{AccessMethod, IndexPageError};
use datadir::{DataDir, Entry};
use pagefile::format::btree::{BtreePage, BtreeRole};
use pagefile::format::visibility_map::all_visible_blocks;
use pagefile::{BlockNumber, FileSpan, Findings, Fold, Fork, ForkKind, IndexDescriptor, Page};

use super::prepared::PendingDeletes;
use super::read::{Either, Plan, Results, Step};
use crate::Error;
use crate::verify::index::EntryCheck;

/// A witness, and the blocks of its table that it has referred to so far.
pub(crate) struct Witness {
    /// Its `target` is the table.
    pub step: Step,
    /// This is `None` for a visibility map.
    pub index: Option<(Arc<Entry>, AccessMethod)>,
    end: u64,
    /// A bit for each block below `end`. All chunks share it, because each can refer to any block.
    referred: Box<[AtomicU64]>,
    /// The lowest block from `end` on, or `u64::MAX`.
    first_beyond: AtomicU64,
    is_sound: AtomicBool,
}

impl Witness {
    pub fn new(table: &Fork, step: Step, index: Option<(Arc<Entry>, AccessMethod)>) -> Self {
        let end = u64::from(table.block_count());
        let referred = (0..end.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        Self { step, index, end, referred, first_beyond: u64::MAX.into(), is_sound: false.into() }
    }

    /// Returns the first block past the table's end that the witness refers to, and then those in
    /// `runs`. Returns `None` if the witness is damaged, because it then proves nothing.
    pub fn references(&self, runs: Vec<Range<BlockNumber>>) -> Option<impl Iterator<Item = u64>> {
        let beyond = Some(self.first_beyond.load(Relaxed)).filter(|&it| it != u64::MAX);
        let within = runs.into_iter().flatten().map(u64::from).filter(|&it| self.has(it));
        self.is_sound.load(Relaxed).then(|| beyond.into_iter().chain(within))
    }

    #[inline]
    fn has(&self, block: u64) -> bool {
        let word = self.referred.get((block / 64) as usize);
        word.is_some_and(|it| it.load(Relaxed) & 1 << (block % 64) != 0)
    }

    #[inline]
    fn note(&self, block: u64) {
        if block >= self.end {
            self.first_beyond.fetch_min(block, Relaxed);
        } else if !self.has(block) {
            self.referred[(block / 64) as usize].fetch_or(1 << (block % 64), Relaxed);
        }
    }

    fn fold(&self, plan: &Plan<'_>) -> WitnessFold<'_> {
        let method = self.index.as_ref().map(|it| it.1).filter(|&it| it != AccessMethod::Btree);
        let check = |method| EntryCheck::new(method, &IndexDescriptor::default(), &plan.scratch);
        WitnessFold { witness: self, entries: method.and_then(check).map(Box::new) }
    }
}

impl fmt::Display for Witness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.index {
            Some((index, _)) => write!(f, "the index {index}"),
            None => f.write_str("its visibility map"),
        }
    }
}

struct WitnessFold<'a> {
    witness: &'a Witness,
    /// This reads any index other than a B-tree.
    entries: Option<Box<EntryCheck>>,
}

impl Fold for WitnessFold<'_> {
    type Error = IndexPageError;

    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        let witness = self.witness;
        if let Some(entries) = &mut self.entries {
            entries
                .add(block, page, |it| it.rows().for_each(|row| witness.note(row.block.into())))?;
        } else if witness.index.is_none() {
            all_visible_blocks(block, page).for_each(|it| witness.note(it));
        } else if block > 0 && !page.is_new() {
            let node = BtreePage::parse(page)?;
            if node.role == BtreeRole::Leaf {
                node.for_each_row_block(|it| witness.note(it.into()))?;
            }
        }
        Ok(())
    }

    fn merge(&mut self, _: Self) {}
}

impl Plan<'_> {
    /// Like [`read`](Self::read), and reads `witnesses` in the same pass.
    pub(super) fn read_with_witnesses<F: Fold, T: Send>(
        &self,
        witnesses: &[Witness],
        steps: &[Step],
        watched: Vec<FileSpan>,
        new_fold: impl Fn(usize) -> F + Sync,
        finish: impl Fn(usize, F, &mut Findings) -> T + Sync,
    ) -> Result<Results<T>, Error> {
        let all = Vec::from_iter(steps.iter().chain(witnesses.iter().map(|it| &it.step)).cloned());
        let new_fold = |at: usize| match at.checked_sub(steps.len()) {
            None => Either::Left(new_fold(at)),
            Some(at) => Either::Right(witnesses[at].fold(self)),
        };
        let finish = |at, fold, findings: &mut Findings| match fold {
            Either::Left(fold) => Some(finish(at, fold, findings)),
            Either::Right(WitnessFold { witness, .. }) => {
                let is_sound = findings.problems.is_empty() && findings.doubts.is_empty();
                witness.is_sound.store(is_sound, Relaxed);
                None
            }
        };
        let Results { steps, io } = self.read(&all, watched, new_fold, finish)?;
        let steps = steps.into_iter().map_while(|(result, findings)| Some((result?, findings)));
        Ok(Results { steps: steps.collect(), io })
    }
}

/// Chooses the index that is a table's witness.
pub(super) struct IndexChoice<'a> {
    dir: &'a DataDir,
    /// The indexes that have an entry for every row, by the address of their table's entry.
    indexes: foldhash::HashMap<usize, Vec<(&'a Arc<Entry>, AccessMethod)>>,
    pending: PendingDeletes,
}

impl<'a> IndexChoice<'a> {
    pub fn new(dir: &'a DataDir, selected: &'a [Arc<Entry>]) -> Self {
        let method_of = |index: &Entry| {
            use AccessMethod::{Btree, Gist, Hash, Spgist};
            index.index.as_ref().filter(|it| it.valid && !it.descriptor.partial)?;
            let method = Some(AccessMethod::from_name(index.access_method.as_deref()?));
            method.filter(|it| matches!(it, Btree | Gist | Hash | Spgist))
        };
        let mut indexes = HashMap::<_, Vec<_>, _>::default();
        for index in selected {
            if let Some((table, method)) = index.table().zip(method_of(index)) {
                indexes.entry(Arc::as_ptr(table).addr()).or_default().push((index, method));
            }
        }
        Self { dir, indexes, pending: PendingDeletes::read(dir) }
    }

    /// Opens an index of the table at `target`, which no job reads.
    pub fn open(&self, index: &Arc<Entry>, target: usize) -> Option<Step> {
        let fork = Arc::new(self.dir.fork(index, ForkKind::Main).ok()?);
        Some(Step { target, fork, after: None })
    }

    /// Returns the smallest of the table's indexes for which `step_of` has a step.
    pub fn smallest(
        &self,
        (table, fork): (&Arc<Entry>, &Fork),
        step_of: impl Fn(&Arc<Entry>) -> Option<Step>,
    ) -> Option<Witness> {
        // After a prepared `SET TABLESPACE`, new entries point into the table's next file.
        let indexes = self
            .indexes
            .get(&Arc::as_ptr(table).addr())
            .filter(|_| !self.pending.contains(table))?;
        let is_usable = |it: &Step| it.fork.trust().is_exact() && it.fork.block_count() > 0;
        let candidates =
            indexes.iter().filter_map(|it| Some((step_of(it.0).filter(is_usable)?, it)));
        // A hash index has no entries for NULL.
        let (step, &(index, method)) =
            candidates.min_by_key(|(step, it)| (it.1 == AccessMethod::Hash, step.fork.size()))?;
        Some(Witness::new(fork, step, Some((Arc::clone(index), method))))
    }
}
