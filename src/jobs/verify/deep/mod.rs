//! The deep check: every tuple, and each index against its table.
//!
//! The pass over a table records which TIDs have a live row, and adds up a hash of the TID and key of
//! each such row, for each index (`ledger.rs`). The pass over an index adds up the same hash for its
//! entries that lead to live rows. If the two sums agree, every live row has one entry with the right
//! key. If they do not, both are read again to name the rows (`naming.rs`).
//!
//! Tables are taken in batches, so that only the row maps of one batch are in memory.

mod folds;
mod keys;
mod ledger;
mod naming;
mod plan;

use std::collections::HashMap;
use std::sync::Arc;

use btree_stats::check::{EntryCheck, EntryOutcome, MemoryBudget};
use datadir::DataDir;
use heapscan::check::{RowFold, RowMap};
use pagefile::{Findings, Fork};

use self::folds::{EntryFold, EntrySums, RowSums, TableFold};
use self::ledger::Ledger;
use self::naming::Mismatch;
use self::plan::{IndexPlan, TablePlan};
use super::OmittedCheck;
use super::lost_pages::{contains, zeroed};
use super::passes::{Verifier, batches};
use crate::Error;

/// A row map takes at most about this fraction of its table's size.
const TABLE_BYTES_PER_MAP_BYTE: u64 = 200;
/// The memory for the row maps of a batch, beside that for the largest table's.
const MAP_BYTES: u64 = 32 << 20;
/// The memory for keys that wait for a sibling page. They also get what the maps leave unused.
const KEY_BYTES: u64 = 32 << 20;

/// What the pass over a table leaves for its indexes.
struct TableRows {
    map: RowMap,
    /// For each index of the plan.
    sums: Vec<Ledger>,
}

/// An index that is ready to be read.
struct IndexPass<'a> {
    table: &'a TablePlan,
    plan: &'a IndexPlan,
    /// Its place among the table's indexes.
    number: usize,
    /// `None` if the table could not be read.
    rows: Option<&'a TableRows>,
    check: EntryCheck,
}

impl IndexPass<'_> {
    fn fold<'a>(&'a self, check: &EntryCheck, ledger: Ledger) -> EntryFold<'a> {
        EntryFold::new(check.start(), &self.plan.keys, self.rows.map(|it| &it.map), ledger)
    }
}

impl Verifier<'_> {
    /// Makes the first pass over all targets, with the deep checks.
    pub fn read_deeply(&mut self, dir: &DataDir) -> Result<(), Error> {
        let tables = self.plan(dir)?;
        let mut is_planned = vec![false; self.survey.targets.len()];
        for table in &tables {
            is_planned[table.position] = true;
            table.indexes.iter().for_each(|index| is_planned[index.position] = true);
        }
        let mut others: Vec<_> = (0..is_planned.len()).filter(|&at| !is_planned[at]).collect();

        let map_bytes = |table: &TablePlan| table.size / TABLE_BYTES_PER_MAP_BYTE;
        let map_limit = MAP_BYTES + tables.iter().map(map_bytes).max().unwrap_or(0);
        for batch in batches(&tables, map_limit, map_bytes) {
            let rows = self.read_tables(dir, batch, std::mem::take(&mut others))?;
            let used: usize = rows.values().map(|it| it.map.bytes()).sum();
            let budget = KEY_BYTES + map_limit.saturating_sub(used as u64);
            self.read_indexes(dir, batch, &rows, &MemoryBudget::new(budget as usize))?;
        }
        self.read_plainly(&others)
    }

    /// `others` are read in the same scan, which on a compressed archive saves a pass.
    fn read_tables(
        &mut self,
        dir: &DataDir,
        batch: &[TablePlan],
        mut others: Vec<usize>,
    ) -> Result<HashMap<usize, TableRows>, Error> {
        let plans: HashMap<_, _> = batch.iter().map(|table| (table.position, table)).collect();
        others.extend(batch.iter().map(|table| table.position));
        let new_fold = |position| {
            let table = plans.get(&position)?;
            let sums = RowSums::new(table, |_| Some(Ledger::sums(table.block_count())));
            let fold = RowFold::new(dir.transactions(), table.fork.as_ref()?, sums);
            Some(TableFold(fold.checking(&table.rules)))
        };
        let finish = |_, TableFold(fold): TableFold<'_>, fork: &Fork, _: &mut Findings| {
            let is_unsettled = fold.unknown_pages() > 0 && fork.may_have_changed();
            let (map, sums) = fold.finish();
            let has_marked_rows = sums.has_marked_rows;
            (
                is_unsettled,
                has_marked_rows,
                TableRows { map, sums: sums.finish().flatten().collect() },
            )
        };
        let mut all = HashMap::new();
        for (position, result) in self.first_pass(&others, new_fold, finish)? {
            let (is_unsettled, has_marked_rows, rows) = result;
            let subject = &self.survey.targets[position].subject;
            if is_unsettled {
                self.gaps.unsettled(subject, OmittedCheck::Tuples);
            }
            if has_marked_rows {
                let reason =
                    "some rows have an indexed value in TOAST, or are older than its column";
                self.gaps.omit(subject, OmittedCheck::KeyValues, reason);
            }
            all.insert(position, rows);
        }
        Ok(all)
    }

    fn read_indexes(
        &mut self,
        dir: &DataDir,
        batch: &[TablePlan],
        rows: &HashMap<usize, TableRows>,
        budget: &Arc<MemoryBudget>,
    ) -> Result<(), Error> {
        let (mut passes, mut positions) = (HashMap::new(), Vec::new());
        for table in batch {
            for (number, plan) in table.indexes.iter().enumerate() {
                positions.push(plan.position);
                let Some(check) = EntryCheck::new(plan.method, &plan.descriptor, budget) else {
                    continue;
                };
                if let Some(why) = check.unknown_order() {
                    let subject = &self.survey.targets[plan.position].subject;
                    self.gaps.omit(subject, OmittedCheck::KeyOrder, why);
                }
                let rows = rows.get(&table.position);
                passes.insert(plan.position, IndexPass { table, plan, number, rows, check });
            }
        }
        let new_fold = |position| {
            let pass = passes.get(&position)?;
            Some(pass.fold(&pass.check, Ledger::sums(pass.table.block_count())))
        };
        let finish = |_, fold: EntryFold<'_>, fork: &Fork, findings: &mut Findings| {
            fold.finish(fork, findings)
        };
        let mut mismatches = Vec::new();
        for (position, (outcome, sums)) in self.first_pass(&positions, new_fold, finish)? {
            mismatches.extend(self.judge_index(&passes[&position], outcome, sums)?);
        }
        self.name_rows(dir, &mismatches)
    }

    /// Makes any further passes that the index needs, and compares its sums with the table's.
    fn judge_index<'a>(
        &mut self,
        pass: &'a IndexPass<'a>,
        outcome: EntryOutcome,
        mut entries: EntrySums,
    ) -> Result<Option<Mismatch<'a>>, Error> {
        let position = pass.plan.position;
        let subject = self.survey.targets[position].subject.clone();
        let forks = [self.main_fork(position).expect("it has been read")];
        let fork = &forks[0].1;
        let mut read_again = |check: &EntryCheck| {
            let new_fold = |_| pass.fold(check, Ledger::sums(pass.table.block_count()));
            let finish = |_, fold: EntryFold<'_>, fork: &Fork, findings: &mut Findings| {
                let (outcome, sums) = fold.finish(fork, findings);
                (outcome.is_unsettled, sums)
            };
            self.read_again(&forks, new_fold, finish).map(|mut results| results.remove(0))
        };
        let mut is_unsettled = outcome.is_unsettled;
        for check in &outcome.more_passes {
            is_unsettled |= read_again(check)?.0;
        }
        if let Some(check) = &outcome.recount {
            entries = read_again(check)?.1;
        }
        if is_unsettled {
            self.gaps.unsettled(&subject, OmittedCheck::KeyOrder);
        }

        let Some(rows) = pass.rows else { return Ok(None) };
        let blocks = entries.ledger.differences(&rows.sums[pass.number]);
        if pass.table.fork.iter().chain([fork]).any(|fork| fork.may_have_changed()) {
            if entries.has_skipped || entries.strays.count > 0 || !blocks.is_empty() {
                self.gaps.unsettled(&subject, OmittedCheck::IndexEntries);
            }
            return Ok(None);
        }
        self.report_strays(pass, fork, &entries);
        if entries.has_skipped {
            self.gaps.omit(&subject, OmittedCheck::IndexEntries, "the index has damaged pages");
            return Ok(None);
        }
        Ok(Mismatch::new(pass, outcome.recount, blocks))
    }

    /// An entry that leads to a page of zeros is also evidence against the table.
    fn report_strays(&mut self, pass: &IndexPass<'_>, fork: &Fork, entries: &EntrySums) {
        let (index, table) = (pass.plan.position, pass.table.position);
        self.add_problems(index, entries.strays.problems(fork, pass.table.block_count()));
        let zero_runs = self.zero_runs.get(&table).map_or(&[][..], Vec::as_slice);
        let mut blocks = entries.strays.first.iter().map(|(_, row)| row.block);
        if let Some(block) = blocks.find(|&block| contains(zero_runs, block))
            && let Some(fork) = &pass.table.fork
            && self.survey.targets[table].findings.problems.is_empty()
        {
            let witness = format!("the index {}", self.survey.targets[index].subject);
            self.add_problems(table, zeroed(fork, block, &witness).into());
        }
    }
}
