//! The deep check, which checks every tuple and compares each index with its table.
//!
//! The pass over a table records which TIDs have a live row (the row map). For each index, it also
//! sums a hash of the TID and key of every live row (`collector.rs`). The pass over an index sums
//! the same hash for every entry that points to a live row. If the sums are equal, every live row
//! has exactly one entry, with the right key. Otherwise, the table and the index are read again to
//! find the rows that differ (`mismatch.rs`).
//!
//! This corresponds to the `heapallindexed` option of amcheck's `bt_index_check`, which uses a
//! Bloom filter instead of sums.
//!
//! Tables are processed in batches, so that only the row maps of one batch are in memory.

mod collector;
mod folds;
mod keys;
mod mismatch;
mod plan;

use std::collections::HashMap;
use std::sync::Arc;

use btree_stats::check::{EntryCheck, EntryOutcome, MemoryBudget};
use datadir::DataDir;
use heapscan::check::{RowFold, RowMap};
use pagefile::{Findings, Fork};

use self::collector::Collector;
use self::folds::{EntryFold, EntrySums, RowSums, TableFold};
use self::mismatch::Mismatch;
use self::plan::{IndexPlan, TablePlan};
use super::OmittedCheck;
use super::lost_pages::{contains, zeroed};
use super::passes::{Verifier, batches};
use crate::Error;

/// A table is at least about this many times as large as its row map.
const TABLE_BYTES_PER_MAP_BYTE: u64 = 200;
/// The memory for the row maps of a batch, in addition to that for the largest table's map.
const MAP_BYTES: u64 = 32 << 20;
/// The memory for keys that are kept until their sibling page is read. Memory that the row maps do
/// not use is added to it.
const KEY_BYTES: u64 = 32 << 20;

/// The result of the pass over a table, which the passes over its indexes need.
struct TableRows {
    map: RowMap,
    /// One for each index in the table's plan.
    sums: Vec<Collector>,
}

/// An index that is ready to be read.
struct IndexPass<'a> {
    table: &'a TablePlan,
    plan: &'a IndexPlan,
    /// The position of the index in `table.indexes`.
    number: usize,
    /// `None` if the table could not be read.
    rows: Option<&'a TableRows>,
    check: EntryCheck,
}

impl IndexPass<'_> {
    fn fold<'a>(&'a self, check: &EntryCheck, collector: Collector) -> EntryFold<'a> {
        EntryFold::new(check.start(), &self.plan.keys, self.rows.map(|it| &it.map), collector)
    }
}

impl Verifier<'_> {
    /// Makes the first pass over all targets, with the deep checks.
    pub fn read_with_deep_check(&mut self, dir: &DataDir) -> Result<(), Error> {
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
        self.read_without_deep_check(&others)
    }

    /// Reads the tables of a batch. The targets in `others` are read in the same scan, because each
    /// scan has to decompress a compressed archive again.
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
            let sums = RowSums::new(table, |_| Some(Collector::sums(table.block_count())));
            let fold = RowFold::new(dir.transactions(), table.fork.as_ref()?, sums);
            Some(TableFold(fold.checking(&table.rules)))
        };
        let finish = |_, TableFold(fold): TableFold<'_>, fork: &Fork, _: &mut Findings| {
            let is_inconclusive = fold.unknown_pages() > 0 && fork.may_have_changed();
            let (map, sums) = fold.finish();
            let has_marked_rows = sums.has_marked_rows;
            (
                is_inconclusive,
                has_marked_rows,
                TableRows { map, sums: sums.finish().flatten().collect() },
            )
        };
        let mut all = HashMap::new();
        for (position, result) in self.first_pass(&others, new_fold, finish)? {
            let (is_inconclusive, has_marked_rows, rows) = result;
            let subject = &self.survey.targets[position].subject;
            if is_inconclusive {
                self.coverage.inconclusive(subject, OmittedCheck::Tuples);
            }
            if has_marked_rows {
                let reason = "some indexed values are TOASTed, or in a column that was added later";
                self.coverage.omit(subject, OmittedCheck::KeyValues, reason);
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
                    self.coverage.omit(subject, OmittedCheck::KeyOrder, why);
                }
                let rows = rows.get(&table.position);
                passes.insert(plan.position, IndexPass { table, plan, number, rows, check });
            }
        }
        let new_fold = |position| {
            let pass = passes.get(&position)?;
            Some(pass.fold(&pass.check, Collector::sums(pass.table.block_count())))
        };
        let finish = |_, fold: EntryFold<'_>, fork: &Fork, findings: &mut Findings| {
            fold.finish(fork, findings)
        };
        let mut mismatches = Vec::new();
        for (position, (outcome, sums)) in self.first_pass(&positions, new_fold, finish)? {
            mismatches.extend(self.finish_index(&passes[&position], outcome, sums)?);
        }
        self.report_mismatches(dir, &mismatches)
    }

    /// Makes any further passes that the index needs, and compares its sums with the table's.
    fn finish_index<'a>(
        &mut self,
        pass: &'a IndexPass<'a>,
        outcome: EntryOutcome,
        mut entries: EntrySums,
    ) -> Result<Option<Mismatch<'a>>, Error> {
        let position = pass.plan.position;
        let subject = self.survey.targets[position].subject.clone();
        let forks = [self.main_fork(position).expect("the first pass read this fork")];
        let fork = &forks[0].1;
        let mut read_again = |check: &EntryCheck| {
            let new_fold = |_| pass.fold(check, Collector::sums(pass.table.block_count()));
            let finish = |_, fold: EntryFold<'_>, fork: &Fork, findings: &mut Findings| {
                let (outcome, sums) = fold.finish(fork, findings);
                (outcome.is_not_verified, sums)
            };
            self.read_again(&forks, new_fold, finish).map(|mut results| results.remove(0))
        };
        let mut is_inconclusive = outcome.is_not_verified;
        for check in &outcome.more_passes {
            is_inconclusive |= read_again(check)?.0;
        }
        if let Some(check) = &outcome.recount {
            entries = read_again(check)?.1;
        }
        if is_inconclusive {
            self.coverage.inconclusive(&subject, OmittedCheck::KeyOrder);
        }

        let Some(rows) = pass.rows else { return Ok(None) };
        let blocks = entries.collector.differences(&rows.sums[pass.number]);
        if pass.table.fork.iter().chain([fork]).any(|fork| fork.may_have_changed()) {
            if entries.has_skipped || entries.dangling.count > 0 || !blocks.is_empty() {
                self.coverage.inconclusive(&subject, OmittedCheck::IndexEntries);
            }
            return Ok(None);
        }
        self.report_dangling_entries(pass, fork, &entries);
        if entries.has_skipped {
            self.coverage.omit(&subject, OmittedCheck::IndexEntries, "the index has damaged pages");
            return Ok(None);
        }
        Ok(Mismatch::new(pass, outcome.recount, blocks))
    }

    /// Reports the entries that point to no row. If one of them points to a page of zeros, the
    /// table is reported as damaged too.
    fn report_dangling_entries(&mut self, pass: &IndexPass<'_>, fork: &Fork, entries: &EntrySums) {
        let (index, table) = (pass.plan.position, pass.table.position);
        self.add_problems(index, entries.dangling.problems(fork, pass.table.block_count()));
        let zero_runs = self.zero_runs.get(&table).map_or(&[][..], Vec::as_slice);
        let mut blocks = entries.dangling.first.iter().map(|(_, row)| row.block);
        if let Some(block) = blocks.find(|&block| contains(zero_runs, block))
            && let Some(fork) = &pass.table.fork
            && self.survey.targets[table].findings.problems.is_empty()
        {
            let evidence = format!("the index {}", self.survey.targets[index].subject);
            self.add_problems(table, zeroed(fork, block, &evidence).into());
        }
    }
}
