//! The steps of the deep check, and what follows from each.
//!
//! The sums show which ranges of a table's blocks differ from an index. Both relations are then
//! read again, and the rows and entries in the first few of those ranges are listed and compared.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use datadir::DataDir;
use heapscan::Transactions;
use pagefile::{BlockNumber, Findings, Fork, ForkKind, ProblemKind, Problems};

use super::plan::{IndexPlan, TablePlan, plan_tables};
use super::sums::{Collector, EntryFold, EntrySums, KeyedRow, RowCheck, RowSums};
use crate::Error;
use crate::plan::row_fold::RowFold;
use crate::plan::row_map::RowView;
use crate::plan::scratch::{Kept, Scratch};
use crate::plan::{Either, Handover, Plan, Step, Target};
use crate::verify::index::EntryCheck;
use crate::verify::verdict::{Coverage, OmittedCheck};

/// The number of table blocks whose rows are listed for one index. At least one whole range is
/// listed, even if it is larger.
const LISTED_BLOCKS: usize = 256;

pub(crate) struct DeepCheck {
    tables: Vec<TablePlan>,
    /// For the position of each target: its table in `tables`, and its number among the indexes.
    places: HashMap<usize, (usize, Option<usize>)>,
    transactions: Arc<Transactions>,
    scratch: Arc<Scratch>,
    /// The keys of both are the positions of the indexes' targets.
    rows: Handover<TableRows>,
    lists: Handover<Kept>,
}

/// What an index needs to know about its table.
pub(crate) struct TableRows {
    map: Arc<RowView>,
    sums: Collector,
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
    /// An index is summed again if its first check may have visited some entries twice.
    SumEntries {
        again: Option<Arc<EntryCheck>>,
    },
    ListRows(Vec<Range<BlockNumber>>),
    ListEntries {
        again: Option<Arc<EntryCheck>>,
        mismatch: Mismatch,
    },
}

pub(crate) type DeepFold<'a> = Either<RowCheck<'a>, EntryFold<'a>>;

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
            (table, Some(number)) => {
                DeepStep { table, number, task: Task::SumEntries { again: None } }
            }
        })
    }

    pub fn fold(&self, step: &DeepStep) -> DeepFold<'_> {
        let table = &self.tables[step.table];
        let of_rows = |sums| {
            let fork = table.fork.as_ref().expect("a table without a fork has no step");
            Either::Left(RowCheck(RowFold::new(&self.transactions, fork, &self.scratch, sums)))
        };
        let of_entries = |again: &Option<Arc<EntryCheck>>, collector| {
            let index = &table.indexes[step.number];
            let rows = self.rows.get(index.position).map(|rows| rows.map.lookup());
            let check = again.as_deref().unwrap_or(&index.check).start();
            Either::Right(EntryFold::new(check, &index.keys, rows, collector))
        };
        let sums = || Collector::sums(table.block_count());
        match &step.task {
            Task::SumRows => of_rows(RowSums::new(table, &self.transactions, |_| Some(sums()))),
            Task::SumEntries { again } => of_entries(again, sums()),
            Task::ListRows(blocks) => of_rows(RowSums::new(table, &self.transactions, |it| {
                (it == step.number).then(|| Collector::list(blocks))
            })),
            Task::ListEntries { again, mismatch } => {
                of_entries(again, Collector::list(&mismatch.listed))
            }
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
            (Task::SumRows, Either::Left(fold)) => self.finish_table(table, fold, coverage),
            (Task::SumEntries { again }, Either::Right(fold)) => {
                let outcome = fold.check.finish(&index().fork, findings);
                if outcome.is_not_verified {
                    coverage.inconclusive(&index().subject, OmittedCheck::KeyOrder);
                }
                let recount = outcome.recount.map(Arc::new);
                let outcome = self.compare(step, fold.sums, again, recount, findings, coverage);
                if outcome.next.is_empty() {
                    self.rows.take(index().position);
                }
                return outcome;
            }
            (Task::ListRows(_), Either::Left(RowCheck(fold))) => {
                let rows = fold.finish().1.finish().flatten().flat_map(Collector::into_items);
                self.lists.put(
                    index().position,
                    self.scratch.keep(rows.flat_map(KeyedRow::to_bytes).collect()),
                );
            }
            (Task::ListEntries { mismatch, .. }, Either::Right(fold)) => {
                self.rows.take(index().position);
                let list = self.lists.take(index().position);
                let bytes = list.as_ref().map(|it| self.scratch.fetch(it)).unwrap_or_default();
                let rows: Vec<_> = bytes.as_chunks().0.iter().map(KeyedRow::from_bytes).collect();
                let entries = fold.sums.collector.into_items();
                findings.problems.append(mismatch.problems(&index().fork, &rows, &entries));
            }
            _ => unreachable!("a fold is of its task's kind"),
        }
        DeepOutcome::default()
    }

    fn finish_table(&self, table: &TablePlan, RowCheck(fold): RowCheck<'_>, coverage: &Coverage) {
        if fold.unknown_pages() > 0 && table.fork.iter().any(|it| !it.trust().is_exact()) {
            coverage.inconclusive(&table.subject, OmittedCheck::Tuples);
        }
        let (map, sums) = fold.finish();
        if sums.has_marked_rows {
            let reason = "some indexed values are TOASTed, or in a column that was added later";
            coverage.omit(&table.subject, OmittedCheck::KeyValues, reason);
        }
        if table.is_replaced {
            return;
        }
        for (index, sums) in table.indexes.iter().zip(sums.finish().flatten()) {
            self.rows.put(index.position, TableRows { map: map.view(), sums });
        }
    }

    /// Compares the sums of an index with those of its table. `used` is the check that made them, if
    /// it was not the first, and `recount` is one that could make better sums.
    fn compare(
        &self,
        &DeepStep { table: at, number, .. }: &DeepStep,
        entries: EntrySums,
        used: &Option<Arc<EntryCheck>>,
        recount: Option<Arc<EntryCheck>>,
        findings: &mut Findings,
        coverage: &Coverage,
    ) -> DeepOutcome {
        let (table, mut outcome) = (&self.tables[at], DeepOutcome::default());
        let IndexPlan { position, subject, fork, .. } = &table.indexes[number];
        let (Some(rows), Some(table_fork)) = (self.rows.get(*position), &table.fork) else {
            return outcome;
        };
        let step = |target, fork, task| {
            (
                Step { target, fork: Arc::clone(fork), after: None },
                DeepStep { table: at, number, task },
            )
        };
        let ranges = entries.collector.differences(&rows.sums);
        // Equal sums prove nothing while stale copies of entries can stand in for lost ones.
        if recount.is_some() {
            outcome.next.push(step(*position, fork, Task::SumEntries { again: recount }));
            return outcome;
        } else if !entries.has_skipped && entries.dangling.count == 0 && ranges.is_empty() {
            return outcome;
        } else if !fork.trust().and(table_fork.trust()).is_exact() {
            coverage.inconclusive(subject, OmittedCheck::IndexEntries);
            return outcome;
        }
        findings.problems.append(entries.dangling.problems(fork, table.block_count()));
        let reference = |block| Reference { index: *position, table: table.position, block };
        outcome.dangling.extend(entries.dangling.first.iter().map(|(_, row)| reference(row.block)));
        if entries.has_skipped {
            coverage.omit(subject, OmittedCheck::IndexEntries, "the index has damaged pages");
        } else if let Some(mismatch) = Mismatch::new(ranges) {
            outcome.next.push(step(
                table.position,
                table_fork,
                Task::ListRows(mismatch.listed.clone()),
            ));
            outcome.next.push(step(
                *position,
                fork,
                Task::ListEntries { again: used.clone(), mismatch },
            ));
        }
        outcome
    }
}

/// The ranges of a table's blocks in which an index has other sums.
struct Mismatch {
    /// The ranges whose rows are compared one by one.
    listed: Vec<Range<BlockNumber>>,
    /// If more ranges differ: the first block of the next one, and the number of such ranges.
    rest: Option<(BlockNumber, usize)>,
}

impl Mismatch {
    /// Returns `None` if `ranges` is empty.
    fn new(mut ranges: Vec<Range<BlockNumber>>) -> Option<Self> {
        let count = (LISTED_BLOCKS / ranges.first()?.len()).max(1);
        let rest = ranges.get(count).map(|next| (next.start, ranges.len() - count));
        ranges.truncate(count);
        Some(Self { listed: ranges, rest })
    }

    /// Compares `rows` with `entries`. Both are sorted by row, and every entry points to a live
    /// row.
    fn problems(&self, index: &Fork, rows: &[KeyedRow], entries: &[KeyedRow]) -> Problems {
        let mut problems = Problems::default();
        let mut push = |block: Option<BlockNumber>, message: String| {
            problems.push(
                index.problem(block, message).with_kind(ProblemKind::IndexEntries).if_exact(),
            );
        };
        let mut entries = entries.iter().peekable();
        let mut next_entry =
            |is_due: &dyn Fn(&KeyedRow) -> bool| entries.next_if(|it| is_due(it)).copied();
        for row in rows.iter().map(Some).chain([None]) {
            let mut has_entry = false;
            while let Some(entry) = next_entry(&|entry| row.is_none_or(|it| entry.row <= it.row)) {
                let problem = match row.filter(|row| row.row == entry.row) {
                    None => "whose key is NULL",
                    Some(_) if std::mem::replace(&mut has_entry, true) => "which has another entry",
                    Some(row) if row.key != entry.key => "which has a different key",
                    Some(_) => continue,
                };
                let (item, row) = (entry.place.offset, entry.row);
                push(
                    Some(entry.place.block),
                    format!("item {item} points to the row at {row}, {problem}"),
                );
            }
            if let Some(KeyedRow { row, .. }) = row.filter(|_| !has_entry) {
                push(None, format!("the table's row at {row} has no entry in the index"));
            }
        }
        if let Some((block, ranges)) = self.rest {
            let rest = format!("{ranges} more ranges of blocks, starting at table block {block}");
            push(None, format!("the index also differs from its table in {rest}"));
        }
        if problems.is_empty() {
            let message =
                "the index differed from its table on the first read, but not on the second";
            problems
                .push(index.problem(None, message).with_kind(ProblemKind::IndexEntries).if_exact());
        }
        problems
    }
}
