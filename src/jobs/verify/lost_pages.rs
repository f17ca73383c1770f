//! Evidence that a table has lost pages.
//!
//! A table's file does not record its length, and a page of zeros is valid. So the loss shows only in
//! what else refers to those pages: the visibility map, and the table's indexes.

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
        // Replay does not keep the visibility maps up to date.
        if self.job.input.cluster().is_none_or(|cluster| cluster.replayed_to.is_none()) {
            self.ask_visibility_maps()?;
        }
        self.ask_indexes()
    }

    /// The main fork of a table that was at rest and has no problem so far.
    fn unblamed_table(&self, position: usize) -> Option<&Fork> {
        let Target { subject, fork, findings, .. } = &self.survey.targets[position];
        let is_table = subject.kind().is_some_and(|kind| kind.is_table()) && subject.may_be_heap();
        let fork = fork.as_deref().ok().filter(|fork| !fork.may_have_changed());
        fork.filter(|fork| {
            is_table && fork.kind() == ForkKind::Main && findings.problems.is_empty()
        })
    }

    fn ask_visibility_maps(&mut self) -> Result<(), Error> {
        let (mut maps, mut zero_runs) = (Vec::new(), Vec::new());
        for (position, last) in std::mem::take(&mut self.last_all_visible) {
            let Some(fork) = self.unblamed_table(position) else { continue };
            let runs = self.zero_runs.get(&position);
            if last >= fork.block_count().into() {
                let problem = cut_off(fork, format_args!("its visibility map has block {last}"));
                self.add_problems(position, problem.into());
            } else if let Some(runs) = runs.filter(|runs| u64::from(runs[0].start) <= last) {
                let mut forks = self.survey.targets[position].forks();
                let map = forks.find(|fork| fork.kind() == ForkKind::VisibilityMap);
                maps.push((position, map.expect("it has been read").clone()));
                zero_runs.push(runs.clone());
            }
        }
        let new_fold = |at: usize| VisibleZeros { zero_runs: &zero_runs[at], blocks: Vec::new() };
        let found = self.read_again(&maps, new_fold, |_, fold, _, _| fold.blocks)?;
        for ((position, _), blocks) in maps.into_iter().zip(found) {
            let Some((_, fork)) = self.main_fork(position) else { continue };
            for block in blocks {
                self.add_problems(position, zeroed(&fork, block, "the visibility map").into());
            }
        }
        Ok(())
    }

    /// Reads the indexes of the tables that are shorter than `relpages` says.
    fn ask_indexes(&mut self) -> Result<(), Error> {
        let targets = &self.survey.targets;
        let short_table = |position: usize| {
            let (entry, fork) =
                (targets[position].subject.entry()?, self.unblamed_table(position)?);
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
        let new_fold = |at: usize| LastRow { check: checks[at].1.start(), block: None };
        let found = self.read_again(&forks, new_fold, |_, fold, _, _| fold.block)?;
        for (((index, _), (table, _)), last) in forks.into_iter().zip(checks).zip(found) {
            if let Some((fork, last)) = self.unblamed_table(table).zip(last)
                && last >= fork.block_count()
            {
                let index = &self.survey.targets[index].subject;
                let problem =
                    cut_off(fork, format_args!("the index {index} leads to block {last}"));
                self.add_problems(table, problem.into());
            }
        }
        Ok(())
    }
}

/// The file of an index's table, which identifies the table among all databases.
pub(super) fn table_path(index: &Subject) -> Option<&Path> {
    index.entry()?.table()?.path.as_deref()
}

fn cut_off(table: &Fork, evidence: std::fmt::Arguments<'_>) -> Problem {
    let blocks = table.block_count();
    let message = format!("the table has lost its end: it has {blocks} blocks, but {evidence}");
    table.problem(None, message).of_kind(ProblemKind::FileLength)
}

pub(super) fn zeroed(table: &Fork, block: BlockNumber, witness: &str) -> Problem {
    let message = format!("the page is all zeros, but {witness} shows that it was in use");
    table.problem(block, message).of_kind(ProblemKind::Structure)
}

pub(super) fn contains(runs: &[Range<BlockNumber>], block: BlockNumber) -> bool {
    runs.get(runs.partition_point(|run| run.end <= block)).is_some_and(|run| run.contains(&block))
}

/// Finds the zero pages of a table that its visibility map marks as all-visible.
struct VisibleZeros<'a> {
    zero_runs: &'a [Range<BlockNumber>],
    blocks: Vec<BlockNumber>,
}

impl Fold for VisibleZeros<'_> {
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

/// Finds the last block of the table that an index leads to.
struct LastRow {
    check: EntryCheck,
    block: Option<BlockNumber>,
}

impl Fold for LastRow {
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
