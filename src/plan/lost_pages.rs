//! Detects that a table has lost pages.
//!
//! A table's file does not record its own length, and a page of zeros is valid. Lost pages can
//! therefore be detected only through references to them, which are in the visibility map and in
//! the table's indexes. After a job has read a table, these *witnesses* are read too if there is a
//! reason to ask them.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use btree_stats::{AccessMethod, IndexPageError};
use datadir::{Entry, Persistence};
use pagefile::format::visibility_map::all_visible_blocks;
use pagefile::release::Release;
use pagefile::release::catalogs::PG_CLASS;
use pagefile::{
    BlockNumber, Fold, Fork, ForkKind, IndexDescriptor, IoReport, Page, Problem, ProblemKind,
    Warning, WarningKind,
};

use super::prepared::PendingDeletes;
use super::read::{Plan, Step};
use super::target::Target;
use crate::job::Opened;
use crate::verify::index::EntryCheck;
use crate::{Error, Subject};

/// A relation lists no more problems than this.
const MAX_LOST_BLOCKS: usize = 100;
/// One `COPY` can leave this many unused pages before those of the next (`RelationAddBlocks`).
const MAX_UNUSED_RUN: usize = 64;

/// The blocks of a table that may be lost: those that are all zeros, and all from `end` on.
struct Gaps {
    zero_pages: Vec<Range<BlockNumber>>,
    end: BlockNumber,
}

impl Gaps {
    fn of(table: &Fork) -> Self {
        Self { zero_pages: table.zero_pages(), end: table.block_count() }
    }

    fn contains(&self, block: u64) -> bool {
        block >= self.end.into() || contains(&self.zero_pages, block as BlockNumber)
    }
}

/// Whether `block` is in one of `runs`, which must be in ascending order.
pub(crate) fn contains(runs: &[Range<BlockNumber>], block: BlockNumber) -> bool {
    runs.get(runs.partition_point(|run| run.end <= block)).is_some_and(|run| run.contains(&block))
}

/// Collects the references to a table's gaps from its visibility map or from one of its indexes.
struct Witness<'a> {
    gaps: &'a Gaps,
    /// This is `None` for a visibility map.
    entries: Option<EntryCheck>,
    lost: BTreeSet<u64>,
}

impl Fold for Witness<'_> {
    type Error = IndexPageError;

    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        let Self { gaps, entries, lost } = self;
        let mut note = |referred: u64| {
            if gaps.contains(referred) && lost.insert(referred) && lost.len() > MAX_LOST_BLOCKS {
                lost.pop_last();
            }
        };
        match entries {
            Some(entries) => {
                entries.add(block, page, |it| it.rows().for_each(|row| note(row.block.into())))?;
            }
            None => all_visible_blocks(block, page).for_each(note),
        }
        Ok(())
    }

    fn merge(&mut self, next: Self) {
        self.lost.extend(next.lost);
        while self.lost.len() > MAX_LOST_BLOCKS {
            self.lost.pop_last();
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

/// Adds a problem to a table for each of the `referred` blocks that it has lost. `witness` names the
/// file that refers to them.
pub(crate) fn report(table: &mut Target, referred: impl IntoIterator<Item = u64>, witness: &str) {
    let Some(fork) = undamaged_table(table).cloned() else { return };
    let gaps = Gaps::of(&fork);
    let (zeroed, cut): (BTreeSet<_>, _) =
        referred.into_iter().filter(|&it| gaps.contains(it)).partition(|&it| it < gaps.end.into());
    let zeroed = zeroed.into_iter().map(|block| {
        let message = format!("the page is all zeros, but {witness} shows that it was in use");
        fork.problem(block as BlockNumber, message).with_kind(ProblemKind::Structure)
    });
    let cut = cut.first().map(|block| {
        let message = format!(
            "the table is truncated: it has {} blocks, but {witness} refers to block {block}",
            gaps.end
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
pub(super) struct Inquiry<'a> {
    plan: &'a Plan<'a>,
    /// The selected relations, among which the indexes are found.
    selected: &'a [Arc<Entry>],
    /// The indexes of each table, by the address of its entry. This is filled when it is needed.
    indexes: Option<HashMap<*const Entry, Vec<&'a Arc<Entry>>>>,
    pending: Option<PendingDeletes>,
    steps: Vec<Step>,
    /// For each step: the gaps of its table, and the index that it reads, if any.
    questions: Vec<(Gaps, Option<IndexWitness<'a>>)>,
}

type IndexWitness<'a> = (&'a Arc<Entry>, AccessMethod);

impl<'a> Inquiry<'a> {
    pub fn new(plan: &'a Plan<'a>, selected: &'a [Arc<Entry>]) -> Self {
        Self {
            plan,
            selected,
            indexes: None,
            pending: None,
            steps: Vec::new(),
            questions: Vec::new(),
        }
    }

    /// Adds a problem to each table that has lost pages. Returns a warning for each table that is
    /// too short and has no witness, and the I/O counters.
    pub fn run(
        mut self,
        targets: &mut [Target],
    ) -> Result<(Vec<Warning>, Option<IoReport>), Error> {
        let mut undecided = BTreeSet::new();
        for (position, target) in targets.iter().enumerate().filter(|(_, it)| it.is_read) {
            if let Some(table) = undamaged_table(target) {
                self.ask_about(position, target, table);
                undecided.extend(self.is_too_short(target, table).then_some(position));
            }
        }
        let Self { plan, steps, questions, .. } = &self;
        let new_fold = |at: usize| {
            let (gaps, index) = &questions[at];
            let check =
                |(_, method)| EntryCheck::new(method, &IndexDescriptor::default(), &plan.scratch);
            Witness { gaps, entries: index.and_then(check), lost: BTreeSet::new() }
        };
        let results = plan.read(steps, Vec::new(), new_fold, |_, fold, _| fold.lost)?;
        for ((step, (_, index)), (lost, findings)) in steps.iter().zip(questions).zip(results.steps)
        {
            // A damaged witness proves nothing. A job that is about that file reports it.
            if findings.problems.is_empty() && findings.doubts.is_empty() {
                let name = index.map(|(index, _)| format!("the index {index}"));
                let name = name.as_deref().unwrap_or("its visibility map");
                report(&mut targets[step.target], lost, name);
                if index.is_some() {
                    undecided.remove(&step.target);
                }
            }
        }
        let warning = |position: usize| {
            let (table, subject) =
                (undamaged_table(&targets[position])?, &targets[position].subject);
            let (blocks, expected) = (table.block_count(), subject.entry()?.estimated_pages);
            let message = format!(
                "{subject}: it has {blocks} blocks, but pg_class says {expected}, and it has no \
                 index that would show whether the rest is lost; if its statistics were restored \
                 from a dump, run ANALYZE on it and take a new copy"
            );
            Some(Warning::new(WarningKind::Doubt(ProblemKind::FileLength), message).not_verified())
        };
        Ok((undecided.into_iter().filter_map(warning).collect(), results.io))
    }

    fn release(&self) -> &'static Release {
        Release::nearest(self.plan.input.version())
    }

    /// Whether a table is shorter than `relpages` says, by more than recovery can explain.
    fn is_too_short(&self, Target { subject, .. }: &Target, table: &Fork) -> bool {
        let has_maps = || subject.entry().is_some_and(|it| it.side_forks().next().is_some());
        match table.block_count() {
            // A dump without rows can restore `relpages`, but leaves no maps.
            0 => {
                shortfall(subject, table) > 0 && (!self.release().restores_statistics || has_maps())
            }
            _ => shortfall(subject, table) > self.release().max_extension_blocks,
        }
    }

    fn ask_about(&mut self, position: usize, target: &Target, table: &Fork) {
        let gaps = Gaps::of(table);
        // `VACUUM` sets `relpages`, so the map of a table that has just this size ends there too.
        let has_vacuumed_size =
            target.subject.entry().is_some_and(|it| it.estimated_pages == gaps.end);
        let wants_map = !gaps.zero_pages.is_empty() || !has_vacuumed_size;
        let map = wants_map.then(|| self.visibility_map(target)).flatten();
        let index = self.index_to_ask(&target.subject, table, &gaps);
        for (fork, index) in
            map.map(|it| (it, None)).into_iter().chain(index.map(|(it, index)| (it, Some(index))))
        {
            self.steps.push(Step { target: position, fork, after: None });
            self.questions.push((Gaps::of(table), index));
        }
    }

    fn visibility_map(&self, target: &Target) -> Option<Arc<Fork>> {
        let kind = ForkKind::VisibilityMap;
        let map = match (&self.plan.input.opened, target.subject.entry()) {
            (Opened::File(file), _) => file.side_forks().find(|it| it.kind() == kind),
            (Opened::Cluster(dir), Some(entry)) if entry.side_forks().any(|it| it == kind) => {
                dir.fork(entry, kind).ok()
            }
            _ => None,
        };
        map.filter(|map| map.trust().is_exact()).map(Arc::new)
    }

    /// Returns the smallest index that has an entry for every row, if it is worth reading.
    fn index_to_ask(
        &mut self,
        subject: &Subject,
        table: &Fork,
        gaps: &Gaps,
    ) -> Option<(Arc<Fork>, IndexWitness<'a>)> {
        // Most tables that were filled by `COPY` end in a few unused pages. Unused pages elsewhere
        // are rarer, but still no reason for another pass over a compressed archive.
        let (dir, usual) = (self.plan.dir()?, self.release().max_extension_blocks);
        let is_usual = |run: &Range<BlockNumber>| match run.end == gaps.end {
            _ if run.start == 0 => false,
            true => run.len() <= usual as usize,
            false => run.len() <= MAX_UNUSED_RUN && table.is_packed(),
        };
        let was_recovered = dir.cluster().replayed_to.is_some();
        let allowed_shortfall = if was_recovered && table.is_packed() { usual } else { 0 };
        if gaps.zero_pages.iter().all(is_usual) && shortfall(subject, table) <= allowed_shortfall {
            return None;
        }
        // After a prepared `SET TABLESPACE`, new entries point into the table's next file.
        if self.pending.get_or_insert_with(|| PendingDeletes::read(dir)).contains(subject.entry()?)
        {
            return None;
        }
        let indexes = self.indexes.get_or_insert_with(|| {
            let mut all = HashMap::<_, Vec<_>>::new();
            for (table, index) in self.selected.iter().filter_map(|it| Some((it.table()?, it))) {
                all.entry(Arc::as_ptr(table)).or_default().push(index);
            }
            all
        });
        let open = |&index: &&'a Arc<Entry>| {
            use AccessMethod::{Btree, Gist, Hash, Spgist};
            index.index.as_ref().filter(|it| it.valid && !it.descriptor.partial)?;
            let method = Some(AccessMethod::from_name(index.access_method.as_deref()?));
            let method = method.filter(|it| matches!(it, Btree | Gist | Hash | Spgist))?;
            let fork = dir.fork(index, ForkKind::Main).ok();
            let fork = fork.filter(|it| it.trust().is_exact() && it.block_count() > 0)?;
            Some((fork, index, method))
        };
        let candidates = indexes.get(&Arc::as_ptr(subject.entry()?))?.iter().filter_map(open);
        // A hash index has no entries for NULL.
        let cost = |(fork, _, method): &(Fork, _, _)| (*method == AccessMethod::Hash, fork.size());
        let (fork, index, method) = candidates.min_by_key(cost)?;
        Some((Arc::new(fork), (index, method)))
    }
}
