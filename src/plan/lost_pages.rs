//! Detects that a table has lost pages.
//!
//! A table's file does not record its own length, and a page of zeros is valid. Lost pages can
//! therefore be detected only through references to them, which are in the visibility map and in
//! the table's indexes (`witness.rs`). A job that reads a whole table always asks one index,
//! because nothing else shows every cut. The other witnesses are asked if the job passes them
//! anyway, or if the table gives a reason.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use datadir::{Entry, Persistence};
use itertools::{Either, Itertools};
use pagefile::release::Release;
use pagefile::release::catalogs::PG_CLASS;
use pagefile::{
    BlockNumber, Fork, ForkKind, IoReport, Problem, ProblemKind, Warning, WarningKind, parallel,
};

use super::read::{Plan, Step};
use super::target::Target;
use super::witness::{IndexChoice, Witness};
use crate::job::Opened;
use crate::{Error, Subject};

/// A relation lists no more problems than this.
const MAX_LOST_BLOCKS: usize = 100;

/// Whether `block` is in one of `runs`, which must be in ascending order.
pub(crate) fn contains(runs: &[Range<BlockNumber>], block: BlockNumber) -> bool {
    runs.get(runs.partition_point(|run| run.end <= block)).is_some_and(|run| run.contains(&block))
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

/// Adds a problem to a table for each of the `referred` blocks that it has lost. `witness` names the
/// file that refers to them.
pub(crate) fn report(
    table: &mut Target,
    referred: impl IntoIterator<Item = u64>,
    witness: impl Display,
) {
    let Some(fork) = undamaged_table(table).cloned() else { return };
    let (zero_pages, end) = (fork.zero_pages(), u64::from(fork.block_count()));
    let lost = referred.into_iter().filter(|&it| it >= end || contains(&zero_pages, it as u32));
    let (zeroed, cut): (BTreeSet<_>, _) = lost.partition(|&it| it < end);
    let zeroed = zeroed.into_iter().map(|block| {
        let message = format!("the page is all zeros, but {witness} shows that it was in use");
        fork.problem(block as BlockNumber, message).with_kind(ProblemKind::Structure)
    });
    let cut = cut.first().map(|block| {
        let message = format!(
            "the table is truncated: it has {end} blocks, but {witness} refers to block {block}"
        );
        fork.problem(None, message).with_kind(ProblemKind::FileLength)
    });
    let problems = cut.into_iter().chain(zeroed).map(Problem::if_exact);
    problems.for_each(|problem| table.findings.problems.push(problem));
}

/// The number of blocks by which a table is shorter than `relpages` says.
pub(crate) fn shortfall(subject: &Subject, table: &Fork) -> BlockNumber {
    // `VACUUM FULL pg_class` leaves that table's own `relpages` as it was (`copy_table_data`), and
    // recovery empties an unlogged table without changing it (`ResetUnloggedRelations`).
    let has_statistics =
        |it: &&Arc<Entry>| it.oid != PG_CLASS.oid && it.persistence == Persistence::Permanent;
    let expected = subject.entry().filter(has_statistics).map_or(0, |it| it.estimated_pages);
    expected.saturating_sub(table.block_count())
}

/// One job's questions to the witnesses.
#[derive(Default)]
pub(crate) struct Inquiry {
    /// The witnesses that are read together with the job's own steps.
    pub(super) witnesses: Vec<Witness>,
    /// Whether the job itself compares every index with its table.
    pub compares_indexes: bool,
    /// Whether the job has read its table whole without the help of [`Self::call_witnesses`].
    pub needs_index: bool,
}

impl Inquiry {
    /// Chooses the witnesses of each table, preferably among the forks that `steps` read.
    pub(super) fn call_witnesses(
        &mut self,
        plan: &Plan<'_>,
        (targets, selected): (&[Target], &[Arc<Entry>]),
        steps: &[Step],
    ) {
        let maps = steps.iter().filter(|it| it.fork.kind() == ForkKind::VisibilityMap);
        self.witnesses.extend(maps.filter(|it| it.fork.trust().is_exact()).filter_map(|step| {
            Some(Witness::new(undamaged_table(&targets[step.target])?, step.clone(), None))
        }));
        let Some(dir) = plan.dir().filter(|_| !self.compares_indexes) else { return };
        let choice = LazyLock::new(|| IndexChoice::new(dir, selected));
        let indexes = LazyLock::new(|| {
            let indexes = steps.iter().filter_map(|step| {
                let Target { subject, fork, .. } = &targets[step.target];
                fork.as_ref().ok().filter(|it| Arc::ptr_eq(it, &step.fork))?;
                Some((Arc::as_ptr(subject.entry().filter(|it| it.kind.is_index())?).addr(), step))
            });
            foldhash::HashMap::from_iter(indexes)
        });
        let witness_of = |&(position, target): &(usize, &Target)| {
            let fork = undamaged_table(target)?;
            let table = (target.subject.entry()?, &**fork);
            let shared = |index: &Arc<Entry>| {
                Some(Step {
                    target: position,
                    ..(*indexes.get(&Arc::as_ptr(index).addr())?).clone()
                })
            };
            let other = || choice.smallest(table, |index| choice.open(index, position));
            choice.smallest(table, shared).or_else(other)
        };
        let is_read_table = |it: &Target| it.is_read && undamaged_table(it).is_some();
        let tables = Vec::from_iter(targets.iter().enumerate().filter(|it| is_read_table(it.1)));
        let witnesses = parallel::map(&tables, plan.scan.max_threads(), witness_of);
        self.witnesses.extend(witnesses.into_iter().flatten());
    }

    /// Adds a problem to each table that has lost pages. Returns a warning for each suspect table
    /// that no index can speak for, and the I/O counters.
    pub(super) fn run(
        self,
        plan: &Plan<'_>,
        targets: &mut [Target],
        selected: &[Arc<Entry>],
    ) -> Result<(Vec<Warning>, Option<IoReport>), Error> {
        let choice = LazyCell::new(|| plan.dir().map(|dir| IndexChoice::new(dir, selected)));
        let (with_index, with_map): (foldhash::HashSet<_>, foldhash::HashSet<_>) =
            self.witnesses.iter().partition_map(|it| match it.index {
                Some(_) => Either::Left(it.step.target),
                None => Either::Right(it.step.target),
            });
        let (mut later, mut undecided) = (Vec::new(), Vec::new());
        for (position, target) in targets.iter().enumerate().filter(|(_, it)| it.is_read) {
            let Some(table) = undamaged_table(target) else { continue };
            if !with_map.contains(&position) {
                later.extend(visibility_map(plan, position, target, table));
            }
            let needs_index = self.needs_index || has_gaps(&target.subject, table);
            if with_index.contains(&position) || !needs_index {
                continue;
            }
            let index = target.subject.entry().zip(choice.as_ref()).and_then(|(entry, choice)| {
                choice.smallest((entry, table), |index| choice.open(index, position))
            });
            if index.is_none() && is_too_short(plan, &target.subject, table) {
                let why = format!(
                    "it has {} blocks, which is {} fewer than pg_class says, and no index that \
                     would show whether the rest is lost; if its statistics are out of date, run \
                     ANALYZE on it and take a new copy",
                    table.block_count(),
                    shortfall(&target.subject, table)
                );
                undecided.push((position, why));
            }
            later.extend(index.filter(|_| !self.compares_indexes));
        }
        let io = plan.read_with_witnesses(&later, &[], Vec::new(), |_| (), |_, (), _| ())?.io;
        for witness in later.iter().chain(&self.witnesses) {
            let target = &mut targets[witness.step.target];
            let Some(table) = undamaged_table(target) else { continue };
            match witness.references(table.zero_pages()) {
                Some(lost) => report(target, lost.take(MAX_LOST_BLOCKS), witness),
                None if witness.index.is_some() && has_gaps(&target.subject, table) => {
                    let why = format!(
                        "it has all-zero pages or fewer blocks than pg_class says, and {witness} \
                         cannot show whether rows are lost, because it is damaged"
                    );
                    undecided.push((witness.step.target, why));
                }
                None => {}
            }
        }
        let warning = |(position, why): (usize, String)| {
            undamaged_table(&targets[position])?;
            let message = format!("{}: {why}", targets[position].subject);
            Some(Warning::new(WarningKind::Doubt(ProblemKind::FileLength), message).not_verified())
        };
        Ok((undecided.into_iter().filter_map(warning).collect(), io))
    }
}

/// Whether the table has pages that are either unused or lost.
fn has_gaps(subject: &Subject, table: &Fork) -> bool {
    !table.zero_pages().is_empty() || shortfall(subject, table) > 0
}

/// Whether a table is shorter than `relpages` says, by more than recovery can explain.
fn is_too_short(plan: &Plan<'_>, subject: &Subject, table: &Fork) -> bool {
    let release = Release::nearest(plan.input.version());
    let has_maps = || subject.entry().is_some_and(|it| it.side_forks().next().is_some());
    match table.block_count() {
        // A dump without rows can restore `relpages`, but leaves no maps.
        0 => shortfall(subject, table) > 0 && (!release.restores_statistics || has_maps()),
        _ => shortfall(subject, table) > release.max_extension_blocks,
    }
}

/// Returns the visibility map of the table at `position`, if it could show a lost page.
fn visibility_map(
    plan: &Plan<'_>,
    position: usize,
    target: &Target,
    table: &Fork,
) -> Option<Witness> {
    let (entry, kind) = (target.subject.entry(), ForkKind::VisibilityMap);
    // `VACUUM` sets `relpages`, so the map of a table that has just this size ends there too.
    let has_vacuumed_size = entry.is_some_and(|it| it.estimated_pages == table.block_count());
    let map = match (&plan.input.opened, entry) {
        _ if has_vacuumed_size && table.zero_pages().is_empty() => None,
        (Opened::File(file), _) => file.side_forks().find(|it| it.kind() == kind),
        (Opened::Cluster(dir), Some(entry)) if entry.side_forks().any(|it| it == kind) => {
            dir.fork(entry, kind).ok()
        }
        _ => None,
    };
    let fork = Arc::new(map.filter(|map| map.trust().is_exact())?);
    Some(Witness::new(table, Step { target: position, fork, after: None }, None))
}
