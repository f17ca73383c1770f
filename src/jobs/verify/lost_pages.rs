//! Detects that a table has lost pages.
//!
//! A table's file does not record its own length, and a page of zeros is valid. Lost pages can
//! therefore be detected only through references to them, which are in the visibility map and in
//! the table's indexes.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::Range;
use std::path::Path;

use btree_stats::IndexPageError;
use btree_stats::check::{EntryCheck, MemoryBudget};
use heapscan::check::all_visible_blocks;
use pagefile::{BlockNumber, Fold, Fork, ForkKind, IndexDescriptor, Page, Problem, ProblemKind};

use super::fold::why_no_structure;
use super::passes::Verifier;
use crate::survey::{Target, is_shorter_than_expected};
use crate::{Error, Subject};

impl Verifier<'_> {
    pub fn find_lost_pages(&mut self) -> Result<(), Error> {
        // WAL replay does not update the visibility maps, so they cannot be trusted after it.
        if self.job.input.cluster().is_none_or(|cluster| cluster.replayed_to.is_none()) {
            self.check_against_visibility_maps()?;
        }
        self.check_against_indexes()
    }

    /// Returns the main fork of the target, if that is a heap table which cannot have changed
    /// during the copy and in which no problem has been found yet.
    fn undamaged_table(&self, position: usize) -> Option<&Fork> {
        let Target { subject, fork, findings, .. } = &self.survey.targets[position];
        let is_table = subject.kind().is_some_and(|kind| kind.is_table()) && subject.may_be_heap();
        let fork = fork.as_deref().ok().filter(|fork| !fork.may_have_changed());
        fork.filter(|fork| {
            is_table && fork.kind() == ForkKind::Main && findings.problems.is_empty()
        })
    }

    /// Reports the blocks that a visibility map marks as all-visible but are missing or zeroed.
    fn check_against_visibility_maps(&mut self) -> Result<(), Error> {
        let (mut maps, mut zero_runs) = (Vec::new(), Vec::new());
        for (position, last) in std::mem::take(&mut self.last_all_visible) {
            let Some(fork) = self.undamaged_table(position) else { continue };
            let runs = self.zero_runs.get(&position);
            if last >= fork.block_count().into() {
                let evidence = format_args!("its visibility map refers to block {last}");
                let problem = truncated_table(fork, evidence);
                self.add_problems(position, problem.into());
            } else if let Some(runs) = runs.filter(|runs| u64::from(runs[0].start) <= last) {
                let mut forks = self.survey.targets[position].forks();
                let map = forks.find(|fork| fork.kind() == ForkKind::VisibilityMap);
                maps.push((position, map.expect("the first pass read the map").clone()));
                zero_runs.push(runs.clone());
            }
        }
        let new_fold =
            |at: usize| AllVisibleZeroPages { zero_runs: &zero_runs[at], blocks: Vec::new() };
        let found = self.read_again(&maps, new_fold, |_, fold, _, _| fold.blocks)?;
        for ((position, _), blocks) in maps.into_iter().zip(found) {
            let Some((_, fork)) = self.main_fork(position) else { continue };
            for block in blocks {
                self.add_problems(position, zeroed(&fork, block, "the visibility map").into());
            }
        }
        Ok(())
    }

    /// Reports the tables whose indexes point past their end. To save I/O, this reads only the
    /// indexes of tables that are shorter than `pg_class.relpages` says.
    fn check_against_indexes(&mut self) -> Result<(), Error> {
        let targets = &self.survey.targets;
        let short_table = |position: usize| {
            let (entry, fork) =
                (targets[position].subject.entry()?, self.undamaged_table(position)?);
            is_shorter_than_expected(entry, fork).then_some((entry.path.as_deref()?, position))
        };
        let short: HashMap<&Path, usize> = (0..targets.len()).filter_map(short_table).collect();
        if short.is_empty() {
            return Ok(());
        }
        let (mut forks, mut checks, budget) = (Vec::new(), Vec::new(), MemoryBudget::new(0));
        for (position, Target { subject, .. }) in targets.iter().enumerate() {
            if let Some(&table) = table_path(subject).and_then(|path| short.get(path))
                && let Some(method) = subject.index_method()
                && why_no_structure(subject).is_none()
                && let Some(check) = EntryCheck::new(method, &IndexDescriptor::default(), &budget)
                && let Some(fork) = self.main_fork(position).filter(|it| !it.1.may_have_changed())
            {
                forks.push(fork);
                checks.push((table, check));
            }
        }
        let new_fold = |at: usize| HighestTableBlock { check: checks[at].1.start(), block: None };
        let found = self.read_again(&forks, new_fold, |_, fold, _, _| fold.block)?;
        for (((index, _), (table, _)), last) in forks.into_iter().zip(checks).zip(found) {
            if let Some((fork, last)) = self.undamaged_table(table).zip(last)
                && last >= fork.block_count()
            {
                let index = &self.survey.targets[index].subject;
                let problem =
                    truncated_table(fork, format_args!("the index {index} points to block {last}"));
                self.add_problems(table, problem.into());
            }
        }
        Ok(())
    }
}

/// The path of an index's table. Unlike an OID, it is unique across databases.
fn table_path(index: &Subject) -> Option<&Path> {
    index.entry()?.table()?.path.as_deref()
}

fn truncated_table(table: &Fork, evidence: std::fmt::Arguments<'_>) -> Problem {
    let blocks = table.block_count();
    let message = format!("the table is truncated: it has {blocks} blocks, but {evidence}");
    table.problem(None, message).with_kind(ProblemKind::FileLength)
}

pub(super) fn zeroed(table: &Fork, block: BlockNumber, evidence: &str) -> Problem {
    let message = format!("the page is all zeros, but {evidence} shows that it was in use");
    table.problem(block, message).with_kind(ProblemKind::Structure)
}

/// Whether `block` is in one of `runs`, which must be in ascending order.
pub(super) fn contains(runs: &[Range<BlockNumber>], block: BlockNumber) -> bool {
    runs.get(runs.partition_point(|run| run.end <= block)).is_some_and(|run| run.contains(&block))
}

/// Finds the zero pages of a table that its visibility map marks as all-visible.
struct AllVisibleZeroPages<'a> {
    zero_runs: &'a [Range<BlockNumber>],
    blocks: Vec<BlockNumber>,
}

impl Fold for AllVisibleZeroPages<'_> {
    type Error = Infallible;

    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), Infallible> {
        let visible = all_visible_blocks(block, page).filter_map(|it| it.try_into().ok());
        self.blocks.extend(visible.filter(|&block| contains(self.zero_runs, block)));
        Ok(())
    }

    fn merge(&mut self, next: Self) {
        self.blocks.extend(next.blocks);
    }
}

/// Finds the highest table block that an index points to.
struct HighestTableBlock {
    check: EntryCheck,
    block: Option<BlockNumber>,
}

impl Fold for HighestTableBlock {
    type Error = IndexPageError;

    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        self.check.add(block, page, |entry| {
            self.block = self.block.max(entry.rows().map(|row| row.block).max());
        })
    }

    fn merge(&mut self, next: Self) {
        self.block = self.block.max(next.block);
    }
}
