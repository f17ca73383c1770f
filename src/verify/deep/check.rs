//! The steps of the deep check, and what follows from each.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use datadir::DataDir;
use heapscan::Transactions;
use pagefile::parallel::lock;
use pagefile::{BlockNumber, Findings, Fork, ForkKind, ProblemKind, Tid};

use super::gin::{GinFold, SeenRows};
use super::keys::IndexKeys;
use super::mismatch::{Mismatch, missing_entry, of_entries};
use super::plan::{IndexPlan, TablePlan, plan_tables};
use super::sums::{Collector, DanglingEntries, EntryFold, EntrySums, KeyedRow, RowCheck, RowSums};
use super::toast::{self, ToastCollector, ToastSums};
use crate::Error;
use crate::plan::row_fold::RowFold;
use crate::plan::row_map::RowView;
use crate::plan::scratch::{Kept, Scratch};
use crate::plan::sorter::Sorter;
use crate::plan::{Either, Handover, Plan, Step, Target};
use crate::verify::index::{EntryCheck, UniqueCheck};
use crate::verify::verdict::{Coverage, OmittedCheck};

/// The number of rows that are named if a GIN index lacks many.
const MAX_MISSING_ROWS: u64 = 20;

pub(crate) struct DeepCheck {
    tables: Vec<TablePlan>,
    /// For the position of each target: its table in `tables`, and its number among the indexes.
    places: HashMap<usize, (usize, Option<usize>)>,
    transactions: Arc<Transactions>,
    scratch: Arc<Scratch>,
    /// The keys of both are the positions of the indexes' targets.
    rows: Handover<TableRows>,
    lists: Handover<Kept>,
    /// The keys of both are positions in `tables`. The sums are `None` if some pages are unknown.
    toast_sums: Mutex<HashMap<usize, Option<ToastSums>>>,
    chunks: Mutex<HashMap<usize, Sorter>>,
}

/// What an index needs to know about its table.
pub(crate) struct TableRows {
    map: Arc<RowView>,
    sums: Collector,
    /// See [`RowSums::undecided`].
    undecided: Arc<[Tid]>,
    /// This is set for a GIN index.
    seen: Option<Arc<SeenRows>>,
}

/// A reading of a table, or of one of its indexes.
pub(crate) struct DeepStep {
    table: usize,
    /// The number of an index among those of the table.
    number: usize,
    task: Task,
}

enum Task {
    SumRows,
    /// An index is summed again if its first check has asked for a recount.
    SumEntries {
        again: Option<Arc<EntryCheck>>,
    },
    ListRows(Vec<Range<BlockNumber>>),
    ListEntries {
        again: Option<Arc<EntryCheck>>,
        mismatch: Mismatch,
    },
    MarkGinRows,
    /// Lists the chunks of a TOAST table, or the pointers of its owner, in these groups of values.
    ListToast(u64),
}

pub(crate) type DeepFold<'a> = Either<RowCheck<'a>, Either<EntryFold<'a>, GinFold>>;

/// A reference from an index to a block of its table. Both are given as positions of targets.
#[derive(Clone, Copy)]
pub(crate) struct Reference {
    pub index: usize,
    pub table: usize,
    pub block: BlockNumber,
}

#[derive(Default)]
pub(crate) struct DeepOutcome {
    pub dangling: Vec<Reference>,
    /// The further steps that are needed. Each waits for the one before it.
    pub next: Vec<(Step, DeepStep)>,
}

impl DeepOutcome {
    pub fn is_empty(&self) -> bool {
        self.dangling.is_empty() && self.next.is_empty()
    }
}

impl DeepCheck {
    pub(in crate::verify) fn new(
        plan: &Plan<'_>,
        dir: &DataDir,
        targets: &mut Vec<Target>,
        coverage: &Coverage,
    ) -> Result<Self, Error> {
        let (tables, mut places) = (plan_tables(plan, dir, targets, coverage)?, HashMap::new());
        for (at, table) in tables.iter().enumerate() {
            places.extend(table.fork.as_ref().map(|_| (table.position, (at, None))));
            let indexes = table.indexes.iter().enumerate();
            places.extend(indexes.map(|(number, index)| (index.position, (at, Some(number)))));
        }
        let (transactions, scratch) = (Arc::clone(dir.transactions()), Arc::clone(&plan.scratch));
        Ok(Self {
            tables,
            places,
            transactions,
            scratch,
            rows: Handover::new(),
            lists: Handover::new(),
            toast_sums: Mutex::default(),
            chunks: Mutex::default(),
        })
    }

    /// Makes the step of each index wait for that of its table.
    pub fn order(&self, steps: &mut [Step]) {
        let is_main = |step: &Step| step.fork.kind() == ForkKind::Main;
        let main_steps = steps.iter().enumerate().filter(|(_, step)| is_main(step));
        let main_steps: HashMap<_, _> = main_steps.map(|(at, step)| (step.target, at)).collect();
        for step in steps.iter_mut().filter(|step| is_main(step)) {
            if let Some(&(table, Some(_))) = self.places.get(&step.target) {
                step.after = main_steps.get(&self.tables[table].position).copied();
            }
        }
    }

    /// Returns the first step for the main fork of a target, if it has a deep check.
    pub fn first_step(&self, target: usize) -> Option<DeepStep> {
        Some(match *self.places.get(&target)? {
            (table, None) => DeepStep { table, number: 0, task: Task::SumRows },
            (table, Some(number)) if self.tables[table].indexes[number].check.is_none() => {
                DeepStep { table, number, task: Task::MarkGinRows }
            }
            (table, Some(number)) => {
                DeepStep { table, number, task: Task::SumEntries { again: None } }
            }
        })
    }

    pub fn fold(&self, step: &DeepStep) -> DeepFold<'_> {
        let table = &self.tables[step.table];
        let index = || &table.indexes[step.number];
        let of_rows = |collector: &dyn Fn(usize) -> Option<Collector>, toast| {
            let fork = table.fork.as_ref().expect("a table without a fork has no step");
            let sums = RowSums::new(table, &self.transactions, collector, toast);
            Either::Left(RowCheck(RowFold::new(&self.transactions, fork, &self.scratch, sums)))
        };
        let of_entries = |again: &Option<Arc<EntryCheck>>, collector, unique| {
            let rows = self.rows.get(index().position).map(|rows| rows.map.lookup());
            let check = again.as_deref().or(index().check.as_ref()).expect("it is not a GIN index");
            let fold = EntryFold::new(check.start(), &index().keys, rows, collector, unique);
            Either::Right(Either::Left(fold))
        };
        let sums = || Collector::sums(table.block_count());
        let toast_list =
            |groups| ToastCollector::List { groups, records: Sorter::new(&self.scratch) };
        match &step.task {
            Task::SumRows => of_rows(&|_| Some(sums()), ToastCollector::Sums(ToastSums::default())),
            Task::SumEntries { again } => {
                let unique = index().unique.as_ref();
                let unique =
                    unique.map(|(rules, nulls)| UniqueCheck::new(rules, *nulls, &self.scratch));
                of_entries(again, sums(), unique)
            }
            Task::ListRows(blocks) => {
                of_rows(&|it| (it == step.number).then(|| Collector::list(blocks)), toast_list(0))
            }
            Task::ListEntries { again, mismatch } => {
                of_entries(again, Collector::list(&mismatch.listed), None)
            }
            Task::MarkGinRows => {
                let seen = self.rows.get(index().position).and_then(|rows| rows.seen.clone());
                Either::Right(Either::Right(GinFold::new(seen, &self.scratch)))
            }
            &Task::ListToast(groups) => of_rows(&|_| None, toast_list(groups)),
        }
    }

    pub(in crate::verify) fn finish(
        &self,
        step: &DeepStep,
        fold: DeepFold<'_>,
        findings: &mut Findings,
        coverage: &Coverage,
    ) -> DeepOutcome {
        let table = &self.tables[step.table];
        let index = || &table.indexes[step.number];
        match (&step.task, fold) {
            (Task::SumRows, Either::Left(fold)) => self.finish_table(step.table, fold, coverage),
            (Task::SumEntries { again }, Either::Right(Either::Left(fold))) => {
                let outcome = self.finish_entries(step, fold, again, findings, coverage);
                if outcome.next.is_empty() {
                    self.rows.take(index().position);
                }
                return outcome;
            }
            (Task::MarkGinRows, Either::Right(Either::Right(fold))) => {
                self.rows.take(index().position);
                return finish_gin(table, index(), fold, findings, coverage);
            }
            (Task::ListRows(_), Either::Left(RowCheck(fold))) => {
                let rows = fold.finish().1.collectors.into_iter().flatten();
                let bytes = rows.flat_map(Collector::into_items).flat_map(KeyedRow::to_bytes);
                self.lists.put(index().position, self.scratch.keep(bytes.collect()));
            }
            (Task::ListEntries { mismatch, .. }, Either::Right(Either::Left(fold))) => {
                self.rows.take(index().position);
                let list = self.lists.take(index().position);
                let bytes = list.as_ref().map(|it| self.scratch.fetch(it)).unwrap_or_default();
                let rows: Vec<_> = bytes.as_chunks().0.iter().map(KeyedRow::from_bytes).collect();
                let entries = fold.sums.collector.into_items();
                findings.problems.append(mismatch.problems(&index().fork, &rows, &entries));
            }
            (Task::ListToast(_), Either::Left(RowCheck(fold))) => {
                let ToastCollector::List { mut records, .. } = fold.finish().1.toast else {
                    unreachable!("this task makes a list");
                };
                if table.subject.entry().is_some_and(|it| it.toast_of().is_some()) {
                    records.end_run();
                    lock(&self.chunks).insert(step.table, records);
                } else if let Some(fork) = &table.fork {
                    let chunks = table.toast.and_then(|toast| lock(&self.chunks).remove(&toast));
                    chunks.into_iter().for_each(|chunks| records.merge(chunks));
                    findings.problems.append(toast::problems(fork, &mut records));
                }
            }
            _ => unreachable!("a fold is of its task's kind"),
        }
        DeepOutcome::default()
    }

    fn finish_table(&self, at: usize, RowCheck(fold): RowCheck<'_>, coverage: &Coverage) {
        let (table, is_whole) = (&self.tables[at], fold.unknown_pages() == 0);
        if !is_whole && table.fork.iter().any(|it| !it.trust().is_exact()) {
            coverage.inconclusive(&table.subject, OmittedCheck::Tuples);
        }
        let (map, RowSums { collectors, has_marked_rows, undecided, toast, .. }) = fold.finish();
        if has_marked_rows {
            let reason = "some indexed values are TOASTed, or in a column that was added later";
            coverage.omit(&table.subject, OmittedCheck::KeyValues, reason);
        }
        if let ToastCollector::Sums(sums) = toast
            && !(sums.is_empty() && is_whole)
        {
            lock(&self.toast_sums).insert(at, is_whole.then_some(sums));
        }
        if table.is_replaced {
            return;
        }
        let undecided = Arc::from(undecided);
        for (index, sums) in table.indexes.iter().zip(collectors.into_iter().flatten()) {
            let (map, undecided) = (map.view(), Arc::clone(&undecided));
            let seen = || SeenRows::new(Arc::clone(&map), table.block_count(), &self.scratch);
            let seen = index.check.is_none().then(seen).map(Arc::new);
            self.rows.put(index.position, TableRows { map, sums, undecided, seen });
        }
    }

    /// Compares the TOAST pointers of each table with its chunks, after all tables have been read.
    pub(in crate::verify) fn compare_toast(&self, coverage: &Coverage) -> Vec<DeepOutcome> {
        let (all, none) = (mem::take(&mut *lock(&self.toast_sums)), Some(ToastSums::default()));
        let sums_of = |at| all.get(&at).unwrap_or(&none).as_ref();
        let compare = |(at, table): (usize, &TablePlan)| {
            let entry =
                table.subject.entry().filter(|it| it.toast_of().is_none() && !table.is_hidden)?;
            let pointers = sums_of(at).filter(|it| !it.is_empty())?;
            let is_readable = |&at: &usize| self.tables[at].toast_role().is_some();
            let chunks = match entry.toast_oid {
                // The chunks of a lost page of `pg_xact` would seem to be missing.
                _ if self.transactions.blank_page().is_some() => None,
                Some(_) => table.toast.filter(is_readable).and_then(sums_of),
                None => none.as_ref(),
            };
            let Some(chunks) = chunks else {
                let reason = "its TOAST pointers were not followed, because its TOAST table is \
                              excluded or not fully readable";
                coverage.omit(&table.subject, OmittedCheck::Tuples, reason);
                return None;
            };
            let groups = Some(pointers.differences(chunks)).filter(|&it| it != 0)?;
            let step = |table: usize| {
                let TablePlan { position, fork, .. } = &self.tables[table];
                let step = Step { target: *position, fork: fork.clone()?, after: None };
                Some((step, DeepStep { table, number: 0, task: Task::ListToast(groups) }))
            };
            let next = table.toast.into_iter().chain([at]).filter_map(step).collect();
            Some(DeepOutcome { dangling: Vec::new(), next })
        };
        self.tables.iter().enumerate().filter_map(compare).collect()
    }

    /// Judges the order of an index and its duplicates, and compares its sums with those of its table.
    /// `used` is the check that made them, if it was not the first.
    fn finish_entries(
        &self,
        &DeepStep { table: at, number, .. }: &DeepStep,
        EntryFold { check, sums: entries, unique, .. }: EntryFold<'_>,
        used: &Option<Arc<EntryCheck>>,
        findings: &mut Findings,
        coverage: &Coverage,
    ) -> DeepOutcome {
        let (table, mut outcome) = (&self.tables[at], DeepOutcome::default());
        let index @ IndexPlan { position, subject, fork, .. } = &table.indexes[number];
        let order = check.finish(fork, findings);
        if order.is_not_verified {
            coverage.inconclusive(subject, OmittedCheck::KeyOrder);
        } else if let Some((first, _)) = &order.by_library {
            coverage.blame_libraries(subject, first, &index.other_libraries);
        }
        let (Some(rows), Some(table_fork)) = (self.rows.get(*position), &table.fork) else {
            return outcome;
        };
        let step = |target, fork, task| {
            (
                Step { target, fork: Arc::clone(fork), after: None },
                DeepStep { table: at, number, task },
            )
        };
        // Equal sums prove nothing while stale copies of entries can stand in for lost ones.
        if let Some(recount) = order.recount {
            outcome.next.push(step(
                *position,
                fork,
                Task::SumEntries { again: Some(recount.into()) },
            ));
            return outcome;
        }
        let EntrySums { collector, dangling, has_skipped } = entries;
        let ranges = collector.differences(&rows.sums);
        let is_decided = |row| rows.undecided.binary_search(&row).is_err();
        let duplicates = unique.map(|mut it| it.duplicates(is_decided)).unwrap_or_default();
        let differs = !ranges.is_empty() || duplicates.count > 0;
        let Some(evidence) =
            judge(table, index, (&dangling, differs, has_skipped), findings, coverage)
        else {
            return outcome;
        };
        outcome.dangling = evidence;
        for message in duplicates.messages() {
            let problem = fork.problem(None, message).with_kind(ProblemKind::DuplicateKey);
            findings.problems.push(problem.if_exact());
        }
        if let Some(mismatch) = Mismatch::new(ranges).filter(|_| !has_skipped) {
            let list_rows = Task::ListRows(mismatch.listed.clone());
            outcome.next.push(step(table.position, table_fork, list_rows));
            outcome.next.push(step(
                *position,
                fork,
                Task::ListEntries { again: used.clone(), mismatch },
            ));
        }
        outcome
    }
}

/// Reports the entries that point to no row, and returns their references. Returns `None` if the
/// index agrees with its table, or if a disagreement proves nothing.
fn judge(
    table: &TablePlan,
    IndexPlan { position, subject, fork, .. }: &IndexPlan,
    (dangling, differs, has_skipped): (&DanglingEntries, bool, bool),
    findings: &mut Findings,
    coverage: &Coverage,
) -> Option<Vec<Reference>> {
    let is_exact = |it: &Arc<Fork>| it.trust().and(fork.trust()).is_exact();
    if dangling.count == 0 && !differs && !has_skipped {
        return None;
    } else if !is_exact(table.fork.as_ref()?) {
        coverage.inconclusive(subject, OmittedCheck::IndexEntries);
        return None;
    } else if has_skipped {
        coverage.omit(subject, OmittedCheck::IndexEntries, "the index has damaged pages");
    }
    findings.problems.append(dangling.problems(fork, table.block_count()));
    let reference = |&(_, row): &(Tid, Tid)| Reference {
        index: *position,
        table: table.position,
        block: row.block,
    };
    Some(dangling.first.iter().map(reference).collect())
}

fn finish_gin(
    table: &TablePlan,
    index: &IndexPlan,
    mut fold: GinFold,
    findings: &mut Findings,
    coverage: &Coverage,
) -> DeepOutcome {
    let (mut missing, mut count) = (Vec::new(), 0_u64);
    if matches!(index.keys, IndexKeys::AtLeastOne) && !fold.has_skipped {
        fold.for_each_missing(|row| {
            missing.extend((count < MAX_MISSING_ROWS).then(|| missing_entry(&index.fork, row)));
            count += 1;
        });
    }
    if count > MAX_MISSING_ROWS {
        let message = format!("{} more rows have no entry in the index", count - MAX_MISSING_ROWS);
        missing.push(of_entries(&index.fork, None, message));
    }
    let evidence = (&fold.dangling(), count > 0, fold.has_skipped);
    let Some(dangling) = judge(table, index, evidence, findings, coverage) else {
        return DeepOutcome::default();
    };
    missing.into_iter().for_each(|problem| findings.problems.push(problem));
    DeepOutcome { dangling, next: Vec::new() }
}
