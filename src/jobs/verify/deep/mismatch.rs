//! Finds the rows in which an index differs from its table.
//!
//! The sums of the first pass show which ranges of the table's blocks differ. Both relations are
//! read again, and this time the rows and entries in the first few of those ranges are listed and
//! compared.

use std::ops::Range;

use btree_stats::check::EntryCheck;
use datadir::DataDir;
use heapscan::check::RowFold;
use pagefile::{BlockNumber, Fork, ProblemKind, Problems};

use super::IndexPass;
use super::collector::{Collector, Item, MAX_RANGE_BLOCKS};
use super::folds::RowSums;
use crate::Error;
use crate::jobs::verify::passes::{Verifier, batches};

/// The number of table blocks whose rows are listed for one index. At least one whole range is
/// listed, even if it is larger.
const LISTED_BLOCKS: usize = 256;

/// An index whose sums differ from its table's.
pub(super) struct Mismatch<'a> {
    pass: &'a IndexPass<'a>,
    /// A check that visits each entry exactly once, if the check of the first pass did not.
    recount: Option<EntryCheck>,
    /// The ranges whose rows are compared one by one.
    listed: Vec<Range<BlockNumber>>,
    /// If more ranges differ: the first block of the next one, and the number of such ranges.
    rest: Option<(BlockNumber, usize)>,
}

impl<'a> Mismatch<'a> {
    /// Returns `None` if `ranges`, the ranges whose sums differ, is empty.
    pub fn new(
        pass: &'a IndexPass<'a>,
        recount: Option<EntryCheck>,
        mut ranges: Vec<Range<BlockNumber>>,
    ) -> Option<Self> {
        let count = (LISTED_BLOCKS / ranges.first()?.len()).max(1);
        let rest = ranges.get(count).map(|next| (next.start, ranges.len() - count));
        ranges.truncate(count);
        Some(Self { pass, recount, listed: ranges, rest })
    }

    fn blocks(&self) -> u64 {
        self.listed.iter().map(|range| range.len() as u64).sum()
    }

    /// Compares `rows` with `entries`. Both are sorted by row, and every entry points to a live
    /// row.
    fn problems(&self, index: &Fork, rows: &[Item], entries: &[Item]) -> Problems {
        let mut problems = Problems::default();
        let mut push = |block: Option<BlockNumber>, message: String| {
            problems.push(index.problem(block, message).with_kind(ProblemKind::IndexEntries));
        };
        let mut entries = entries.iter().peekable();
        let mut next_entry =
            |is_due: &dyn Fn(&Item) -> bool| entries.next_if(|it| is_due(it)).copied();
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
            if let Some(Item { row, .. }) = row.filter(|_| !has_entry) {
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
            problems.push(index.problem(None, message).with_kind(ProblemKind::IndexEntries));
        }
        problems
    }
}

impl Verifier<'_> {
    pub(super) fn report_mismatches(
        &mut self,
        dir: &DataDir,
        all: &[Mismatch<'_>],
    ) -> Result<(), Error> {
        for batch in batches(all, MAX_RANGE_BLOCKS.into(), Mismatch::blocks) {
            let forks = |position: fn(&IndexPass<'_>) -> usize| {
                let fork = |it: &Mismatch<'_>| self.main_fork(position(it.pass));
                let forks = batch.iter().map(|it| fork(it).expect("the first pass read this fork"));
                forks.collect::<Vec<_>>()
            };
            let (tables, indexes) = (forks(|it| it.table.position), forks(|it| it.plan.position));

            let row_fold = |at: usize| {
                let Mismatch { pass, listed, .. } = &batch[at];
                let collector = |number| (number == pass.number).then(|| Collector::list(listed));
                let sums = RowSums::new(pass.table, collector);
                RowFold::new(dir.transactions(), &tables[at].1, sums).checking(&pass.table.rules)
            };
            let rows = self.read_again(&tables, row_fold, |_, fold, _, _| {
                fold.finish()
                    .1
                    .finish()
                    .flatten()
                    .flat_map(Collector::into_items)
                    .collect::<Vec<_>>()
            })?;
            let entry_fold = |at: usize| {
                let Mismatch { pass, recount, listed, .. } = &batch[at];
                pass.fold(recount.as_ref().unwrap_or(&pass.check), Collector::list(listed))
            };
            self.read_again(&indexes, entry_fold, |at, fold, fork, findings| {
                let entries = fold.into_collector().into_items();
                findings.problems = batch[at].problems(fork, &rows[at], &entries);
            })?;
        }
        Ok(())
    }
}
