//! The scans that `verify` makes, and the state that it keeps between them.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use btree_stats::check::{StructureOutcome, StructureSearch};
use pagefile::{BlockNumber, Findings, Fold, Folded, Fork, ForkKind, Problems, scan_forks};

use super::fold::{ForkSummary, VerifyFold, why_no_structure};
use super::verdict::Coverage;
use super::{OmittedCheck, Verified};
use crate::survey::Survey;
use crate::{Error, Job};

/// A fork, with the position in the survey of the target that it belongs to.
pub(super) type OwnedFork = (usize, Arc<Fork>);

/// The state of one run of `verify`. A target is identified by its position in `survey.targets`.
pub(super) struct Verifier<'a> {
    pub job: &'a Job<'a>,
    pub survey: Survey<Verified>,
    pub coverage: Coverage,
    /// The runs of zero pages in each main fork that has any.
    pub zero_runs: BTreeMap<usize, Vec<Range<BlockNumber>>>,
    /// The number of zero pages in all forks of each target that has any.
    pub zero_counts: BTreeMap<usize, u64>,
    /// For each table, the last block that its visibility map marks as all-visible.
    pub last_all_visible: Vec<(usize, u64)>,
    /// The indexes whose links are inconsistent. They are read again to find the damaged pages.
    suspects: Vec<(OwnedFork, StructureSearch)>,
}

impl<'a> Verifier<'a> {
    pub fn new(job: &'a Job<'a>, survey: Survey<Verified>) -> Self {
        Self {
            job,
            survey,
            coverage: Coverage::default(),
            zero_runs: BTreeMap::new(),
            zero_counts: BTreeMap::new(),
            last_all_visible: Vec::new(),
            suspects: Vec::new(),
        }
    }

    /// Returns the main fork of a target, unless the target is skipped or cannot be opened.
    pub fn main_fork(&self, position: usize) -> Option<OwnedFork> {
        Some((position, Arc::clone(self.survey.targets[position].fork.as_ref().ok()?)))
    }

    pub fn add_problems(&mut self, position: usize, problems: Problems) {
        self.survey.targets[position].findings.problems.append(problems);
    }

    /// Reads all forks of these targets, without a deep check.
    pub fn read_without_deep_check(&mut self, positions: &[usize]) -> Result<(), Error> {
        self.first_pass(positions, |_| None::<()>, |_, (), _, _| ()).map(drop)
    }

    /// Reads all forks of the targets at `positions`.
    ///
    /// `deep_fold` may return an additional fold for the main fork of a target. `finish` turns each
    /// such fold into a result, which is returned with the target's position.
    pub fn first_pass<D: Fold, R: Send>(
        &mut self,
        positions: &[usize],
        deep_fold: impl Fn(usize) -> Option<D> + Sync,
        finish: impl Fn(usize, D, &Fork, &mut Findings) -> R + Sync,
    ) -> Result<Vec<(usize, R)>, Error> {
        let (targets, version) = (&self.survey.targets, self.job.input.version());
        let own_forks = |&at: &usize| targets[at].forks().map(move |fork| (at, Arc::clone(fork)));
        let (owners, forks): (Vec<_>, Vec<_>) = positions.iter().flat_map(own_forks).unzip();
        if forks.is_empty() {
            return Ok(Vec::new());
        }
        let new_fold = |at: usize| {
            let (position, fork) = (owners[at], &forks[at]);
            let deep = if fork.kind() == ForkKind::Main { deep_fold(position) } else { None };
            VerifyFold::new(&targets[position].subject, fork, version, deep)
        };
        let finish = |at: usize, Folded { fold, mut findings, .. }: Folded<VerifyFold<D>>| {
            let (summary, deep) = fold.finish(&forks[at], &mut findings);
            let result = deep.map(|deep| finish(owners[at], deep, &forks[at], &mut findings));
            // Most forks have no findings, and the box keeps their results small.
            (summary, result, (findings != Findings::default()).then(|| Box::new(findings)))
        };
        let (results, io) = scan_forks(&forks, &self.job.scan, new_fold, finish)?;
        self.survey.add_io(Some(io));

        let mut deep_results = Vec::new();
        for (fork, (summary, result, findings)) in owners.into_iter().zip(forks).zip(results) {
            if let Some(findings) = findings {
                self.survey.targets[fork.0].findings.append(*findings);
            }
            deep_results.extend(result.map(|result| (fork.0, result)));
            self.remember(fork, summary);
        }
        Ok(deep_results)
    }

    fn remember(&mut self, (position, fork): OwnedFork, summary: ForkSummary) {
        let ForkSummary { zero_pages, has_unread_pages, last_all_visible, outcome } = summary;
        let (subject, is_main) =
            (&self.survey.targets[position].subject, fork.kind() == ForkKind::Main);
        self.coverage.has_unread_pages |= has_unread_pages;
        self.last_all_visible.extend(last_all_visible.map(|block| (position, block)));
        if !zero_pages.is_empty() {
            let count: usize = zero_pages.iter().map(ExactSizeIterator::len).sum();
            *self.zero_counts.entry(position).or_default() += count as u64;
            self.zero_runs.extend(is_main.then_some((position, zero_pages)));
        }
        if let Some(reason) = why_no_structure(subject).filter(|_| is_main) {
            self.coverage.omit(subject, OmittedCheck::Structure, reason);
        }
        match outcome.map(|it| *it) {
            Some(StructureOutcome::NotVerified) => {
                self.coverage.inconclusive(subject, OmittedCheck::Structure)
            }
            Some(StructureOutcome::NeedsSecondPass(search)) => {
                self.suspects.push(((position, fork), search))
            }
            _ => {}
        }
    }

    /// Reads `forks` again with other folds. Both closures receive the fork's position in `forks`.
    /// The problems that `finish` adds are assigned to the fork's target.
    pub fn read_again<F: Fold, R: Send>(
        &mut self,
        forks: &[OwnedFork],
        new_fold: impl Fn(usize) -> F + Sync,
        finish: impl Fn(usize, F, &Fork, &mut Findings) -> R + Sync,
    ) -> Result<Vec<R>, Error> {
        let (owners, forks): (Vec<usize>, Vec<_>) = forks.iter().cloned().unzip();
        if forks.is_empty() {
            return Ok(Vec::new());
        }
        let finish = |at: usize, Folded { fold, findings, .. }: Folded<F>| {
            let mut added = Findings::default();
            (finish(at, fold, &forks[at], &mut added), findings.problems, added.problems)
        };
        let (results, io) = scan_forks(&forks, &self.job.scan, new_fold, finish)?;
        self.survey.add_io(Some(io));
        let keep_problems = |(position, (result, of_pages, added)): (usize, _)| {
            // The first pass has already reported these pages, unless the file changed since.
            if self.survey.targets[position].findings.problems.is_empty() {
                self.add_problems(position, of_pages);
            }
            self.add_problems(position, added);
            result
        };
        Ok(owners.into_iter().zip(results).map(keep_problems).collect())
    }

    /// Reads the indexes with inconsistent links again, and reports the pages that cause that.
    pub fn search_suspects(&mut self) -> Result<(), Error> {
        /// A search needs about 32 bytes for each block, so a batch needs 32 MiB.
        const MAX_BATCH_BLOCKS: u64 = 1 << 20;
        let suspects = mem::take(&mut self.suspects);
        for batch in
            batches(&suspects, MAX_BATCH_BLOCKS, |((_, fork), _)| fork.block_count().into())
        {
            let forks: Vec<_> = batch.iter().map(|(fork, _)| fork.clone()).collect();
            let finish = |_, search: StructureSearch, fork: &Fork, findings: &mut Findings| {
                search.finish(fork, findings);
            };
            self.read_again(&forks, |at| batch[at].1.clone(), finish)?;
        }
        Ok(())
    }
}

/// Splits `items` into consecutive batches that each cost at most `limit`. An item that costs more
/// than `limit` forms a batch by itself.
pub(super) fn batches<T>(
    mut items: &[T],
    limit: u64,
    cost: impl Fn(&T) -> u64,
) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut sum = 0;
        let fits = |item: &&T| {
            sum += cost(item);
            sum <= limit
        };
        let count = items.iter().take_while(fits).count();
        items.split_off(..count.max(1))
    })
}
