//! Naming the rows on which an index and its table disagree.
//!
//! The sums have shown the ranges of the table's blocks in which they do. Both relations are read
//! again, and this time the rows and entries of the first few such ranges are listed and compared.

use std::ops::Range;

use btree_stats::check::EntryCheck;
use datadir::DataDir;
use heapscan::check::RowFold;
use pagefile::{BlockNumber, Fork, ProblemKind, Problems};

use super::IndexPass;
use super::folds::RowSums;
use super::ledger::{Item, Ledger, MAX_RANGE_BLOCKS};
use crate::Error;
use crate::jobs::verify::passes::{Verifier, batches};

/// The blocks of a table that are listed for one index, unless a single range has more.
const LISTED_BLOCKS: usize = 256;

/// An index whose sums differ from its table's.
pub(super) struct Mismatch<'a> {
    pass: &'a IndexPass<'a>,
    /// The check that visits each entry once, if the first one did not.
    recount: Option<EntryCheck>,
    listed: Vec<Range<BlockNumber>>,
    /// The first block of the next range that differs, and the number of those that are not listed.
    rest: Option<(BlockNumber, usize)>,
}

impl<'a> Mismatch<'a> {
    /// `None` if there are no `ranges` that differ.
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

    /// Both lists are in the order of their rows, and every entry leads to a live row.
    fn problems(&self, index: &Fork, rows: &[Item], entries: &[Item]) -> Problems {
        let mut problems = Problems::default();
        let mut push = |block: Option<BlockNumber>, message: String| {
            problems.push(index.problem(block, message).of_kind(ProblemKind::IndexEntries));
        };
        let mut entries = entries.iter().peekable();
        let mut next_entry =
            |is_due: &dyn Fn(&Item) -> bool| entries.next_if(|it| is_due(it)).copied();
        for row in rows.iter().map(Some).chain([None]) {
            let mut has_entry = false;
            while let Some(entry) = next_entry(&|entry| row.is_none_or(|it| entry.row <= it.row)) {
                let fault = match row.filter(|row| row.row == entry.row) {
                    None => "whose key is NULL",
                    Some(_) if std::mem::replace(&mut has_entry, true) => "which has another entry",
                    Some(row) if row.key != entry.key => "which has a different key",
                    Some(_) => continue,
                };
                let (item, row) = (entry.place.offset, entry.row);
                push(
                    Some(entry.place.block),
                    format!("item {item} leads to the row at {row}, {fault}"),
                );
            }
            if let Some(Item { row, .. }) = row.filter(|_| !has_entry) {
                push(None, format!("the table's row at {row} has no entry in the index"));
            }
        }
        if let Some((block, ranges)) = self.rest {
            let place = format!("{ranges} more ranges of the table, from its block {block} on");
            push(None, format!("the index also disagrees with {place}"));
        }
        if problems.is_empty() {
            let message = "the index disagreed with its table, and did not when it was read again";
            problems.push(index.problem(None, message).of_kind(ProblemKind::IndexEntries));
        }
        problems
    }
}

impl Verifier<'_> {
    pub(super) fn name_rows(&mut self, dir: &DataDir, all: &[Mismatch<'_>]) -> Result<(), Error> {
        for batch in batches(all, MAX_RANGE_BLOCKS.into(), Mismatch::blocks) {
            let forks = |position: fn(&IndexPass<'_>) -> usize| {
                let fork = |it: &Mismatch<'_>| self.main_fork(position(it.pass));
                batch.iter().map(|it| fork(it).expect("it has been read")).collect::<Vec<_>>()
            };
            let (tables, indexes) = (forks(|it| it.table.position), forks(|it| it.plan.position));

            let row_fold = |at: usize| {
                let Mismatch { pass, listed, .. } = &batch[at];
                let ledger = |number| (number == pass.number).then(|| Ledger::list(listed));
                let sums = RowSums::new(pass.table, ledger);
                RowFold::new(dir.transactions(), &tables[at].1, sums).checking(&pass.table.rules)
            };
            let rows = self.read_again(&tables, row_fold, |_, fold, _, _| {
                fold.finish().1.finish().flatten().flat_map(Ledger::into_items).collect::<Vec<_>>()
            })?;
            let entry_fold = |at: usize| {
                let Mismatch { pass, recount, listed, .. } = &batch[at];
                pass.fold(recount.as_ref().unwrap_or(&pass.check), Ledger::list(listed))
            };
            self.read_again(&indexes, entry_fold, |at, fold, fork, findings| {
                let entries = fold.into_ledger().into_items();
                findings.problems = batch[at].problems(fork, &rows[at], &entries);
            })?;
        }
        Ok(())
    }
}
