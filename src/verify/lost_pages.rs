//! Detects that a table has lost pages.
//!
//! A table's file does not record its own length, and a page of zeros is valid. Lost pages can
//! therefore be detected only through references to them, which are in the visibility map and in
//! the table's indexes.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use btree_stats::AccessMethod;
use pagefile::{BlockNumber, Fork, ForkKind, IndexDescriptor, Problem, ProblemKind};

use super::fold::{AllVisible, ForkSummary, why_no_structure};
use super::index::EntryCheck;
use crate::plan::scratch::Scratch;
use crate::plan::{Step, Target, is_shorter_than_expected};

/// A reference from an index to a block of its table. Both are given as positions of targets.
#[derive(Clone, Copy)]
pub(crate) struct Reference {
    pub index: usize,
    pub table: usize,
    pub block: BlockNumber,
}

/// The evidence that the reading has collected. The keys are positions of targets.
#[derive(Default)]
pub(super) struct LostPages {
    /// The indexes of the tables that are shorter than `pg_class.relpages` says, each with its
    /// table. To save time, only these are searched for their highest reference.
    suspects: HashMap<usize, (usize, AccessMethod)>,
    highest: Vec<Reference>,
    /// References to rows that do not exist, which a deep check has found.
    dangling: Vec<Reference>,
    zero_runs: HashMap<usize, Vec<Range<BlockNumber>>>,
    all_visible: Vec<(usize, AllVisible)>,
}

impl LostPages {
    pub fn new(targets: &[Target]) -> Self {
        let short = targets.iter().enumerate().filter_map(|(position, target)| {
            let (entry, fork) = (target.subject.entry()?, undamaged_table(target)?);
            is_shorter_than_expected(entry, fork).then_some((entry.path.as_deref()?, position))
        });
        // Unlike an OID, a table's path is unique across databases.
        let short: HashMap<&Path, usize> = short.collect();
        let suspect = |(position, Target { subject, fork, .. }): (usize, &Target)| {
            let table = *short.get(subject.entry()?.table()?.path.as_deref()?)?;
            let is_evidence =
                fork.as_ref().ok()?.trust().is_exact() && why_no_structure(subject).is_none();
            is_evidence.then_some((position, (table, subject.index_method()?)))
        };
        Self {
            suspects: targets.iter().enumerate().filter_map(suspect).collect(),
            ..Self::default()
        }
    }

    /// Returns a check that visits the entries of an index, if its highest reference is needed.
    pub fn fold_for(&self, step: &Step, scratch: &Arc<Scratch>) -> Option<EntryCheck> {
        let (_, method) =
            self.suspects.get(&step.target).filter(|_| step.fork.kind() == ForkKind::Main)?;
        EntryCheck::new(*method, &IndexDescriptor::default(), scratch)
    }

    pub fn remember(&mut self, &Step { target, ref fork, .. }: &Step, summary: ForkSummary) {
        if let Some((&(table, _), block)) =
            self.suspects.get(&target).zip(summary.highest_reference)
        {
            self.highest.push(Reference { index: target, table, block });
        }
        self.all_visible.extend(summary.all_visible.map(|it| (target, it)));
        if fork.kind() == ForkKind::Main && !summary.zero_pages.is_empty() {
            self.zero_runs.insert(target, summary.zero_pages);
        }
    }

    pub fn add_dangling(&mut self, references: Vec<Reference>) {
        self.dangling.extend(references);
    }

    /// Adds a problem to each table that has lost pages and has no other problem.
    pub fn report(&self, targets: &mut [Target]) {
        let zero_runs = |table| self.zero_runs.get(&table).map_or(&[][..], Vec::as_slice);
        for &Reference { index, table, block } in &self.dangling {
            let evidence = format!("the index {}", targets[index].subject);
            add_problems(&mut targets[table], |fork| {
                contains(zero_runs(table), block).then(|| zeroed(&fork, block, &evidence))
            });
        }
        for &(table, ref visible) in &self.all_visible {
            let last = visible.last;
            add_problems(&mut targets[table], |fork| {
                let evidence = || format!("its visibility map refers to block {last}");
                (last >= fork.block_count().into()).then(|| truncated(&fork, &evidence()))
            });
            add_problems(&mut targets[table], |fork| {
                let lost =
                    zero_runs(table).iter().cloned().flatten().filter(|&it| visible.contains(it));
                lost.map(move |block| zeroed(&fork, block, "the visibility map"))
            });
        }
        for &Reference { index, table, block } in &self.highest {
            let evidence = format!("the index {} points to block {block}", targets[index].subject);
            add_problems(&mut targets[table], |fork| {
                (block >= fork.block_count()).then(|| truncated(&fork, &evidence))
            });
        }
    }
}

/// Returns the main fork of the target, if that is an exact heap table in which no problem has been
/// found yet.
fn undamaged_table(Target { subject, fork, findings, .. }: &Target) -> Option<&Arc<Fork>> {
    let is_table = subject.kind().is_some_and(|kind| kind.is_table()) && subject.may_be_heap();
    fork.as_ref().ok().filter(|fork| {
        is_table
            && fork.trust().is_exact()
            && fork.kind() == ForkKind::Main
            && findings.problems.is_empty()
    })
}

fn add_problems<I: IntoIterator<Item = Problem>>(
    table: &mut Target,
    find: impl FnOnce(Arc<Fork>) -> I,
) {
    for problem in undamaged_table(table).cloned().map(find).into_iter().flatten() {
        table.findings.problems.push(problem.if_exact());
    }
}

fn truncated(table: &Fork, evidence: &str) -> Problem {
    let blocks = table.block_count();
    let message = format!("the table is truncated: it has {blocks} blocks, but {evidence}");
    table.problem(None, message).with_kind(ProblemKind::FileLength)
}

fn zeroed(table: &Fork, block: BlockNumber, evidence: &str) -> Problem {
    let message = format!("the page is all zeros, but {evidence} shows that it was in use");
    table.problem(block, message).with_kind(ProblemKind::Structure)
}

/// Whether `block` is in one of `runs`, which must be in ascending order.
pub(super) fn contains(runs: &[Range<BlockNumber>], block: BlockNumber) -> bool {
    runs.get(runs.partition_point(|run| run.end <= block)).is_some_and(|run| run.contains(&block))
}
