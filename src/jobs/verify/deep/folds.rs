//! Filling ledgers from the pages of a table and of an index.

use std::fmt;

use btree_stats::IndexPageError;
use btree_stats::check::{EntryCheck, EntryOutcome};
use heapscan::HeapTuple;
use heapscan::check::{RowError, RowFold, RowMap, RowState, RowVisitor};
use pagefile::{BlockNumber, Findings, Fold, Fork, Page, ProblemKind, Problems, Tid};

use super::keys::IndexKeys;
use super::ledger::{Item, Ledger};
use super::plan::TablePlan;

/// Enters each live row in the ledgers of the table's indexes. It marks the rows whose keys cannot be
/// read, so that their entries are matched by TID alone.
pub(super) struct RowSums<'a> {
    table: &'a TablePlan,
    ledgers: Vec<Option<Ledger>>,
    column_hashes: Vec<u64>,
    pub has_marked_rows: bool,
}

impl<'a> RowSums<'a> {
    /// `ledger` is given the number of each index, and returns `None` to leave it out.
    pub fn new(table: &'a TablePlan, ledger: impl Fn(usize) -> Option<Ledger>) -> Self {
        let ledgers = (0..table.indexes.len()).map(ledger).collect();
        Self { table, ledgers, column_hashes: Vec::new(), has_marked_rows: false }
    }

    pub fn finish(self) -> impl Iterator<Item = Option<Ledger>> + use<> {
        self.ledgers.into_iter()
    }
}

impl RowVisitor for RowSums<'_> {
    #[inline]
    fn visit(&mut self, row: Tid, tuple: HeapTuple<'_>) -> bool {
        let columns = self.table.keys.hash_columns(tuple, &mut self.column_hashes);
        for (index, ledger) in self.table.indexes.iter().zip(&mut self.ledgers) {
            if let Some((ledger, key)) = ledger.as_mut().zip(index.keys.of_row(columns)) {
                ledger.add(Item { row, key, place: row });
            }
        }
        self.has_marked_rows |= columns.is_none();
        columns.is_none()
    }

    fn merge(&mut self, next: Self) {
        self.has_marked_rows |= next.has_marked_rows;
        let pairs = self.ledgers.iter_mut().flatten().zip(next.ledgers.into_iter().flatten());
        pairs.for_each(|(ledger, next)| ledger.merge(next));
    }
}

/// The pass over a table, with the row's ctid in the message of each fault.
pub(super) struct TableFold<'a>(pub RowFold<RowSums<'a>>);

pub(super) struct TableFault(BlockNumber, RowError);

impl fmt::Display for TableFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(block, error) = self;
        match error.item() {
            Some(offset) => write!(f, "{error}; its ctid is {}", Tid { block: *block, offset }),
            None => error.fmt(f),
        }
    }
}

impl Fold for TableFold<'_> {
    type Error = TableFault;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), TableFault> {
        self.0.add(block, page).map_err(|error| TableFault(block, error))
    }

    fn skip(&mut self, block: BlockNumber) {
        self.0.skip(block);
    }

    fn merge(&mut self, next: Self) {
        self.0.merge(next.0);
    }

    fn problem_kind(fault: &TableFault) -> ProblemKind {
        fault.1.kind()
    }
}

/// The entries that lead to no row at all. `VACUUM` removes an entry before it frees the line pointer
/// or cuts the table, so a sound index has none.
#[derive(Default)]
pub(super) struct Strays {
    /// The place and the TID of the first ones.
    pub first: Vec<(Tid, Tid)>,
    pub count: u64,
}

impl Strays {
    const MAX_LISTED: usize = 20;

    #[cold]
    fn add(&mut self, place: Tid, row: Tid) {
        self.count += 1;
        if self.first.len() < Self::MAX_LISTED {
            self.first.push((place, row));
        }
    }

    pub fn problems(&self, index: &Fork, table_blocks: BlockNumber) -> Problems {
        let mut problems = Problems::default();
        let mut push = |block, message: String| {
            problems.push(index.problem(block, message).of_kind(ProblemKind::IndexEntries));
        };
        for (Tid { block, offset }, row) in &self.first {
            let what = match row.block < table_blocks {
                true => "where the table has no row".to_owned(),
                false => format!("past the end of the table, which has {table_blocks} blocks"),
            };
            push(Some(*block), format!("item {offset} leads to {row}, {what}"));
        }
        if let more @ 1.. = self.count - self.first.len() as u64 {
            push(None, format!("{more} more entries lead to rows that the table does not have"));
        }
        problems
    }
}

/// What the entries of an index come to.
pub(super) struct EntrySums {
    /// Of the entries that lead to live rows.
    pub ledger: Ledger,
    pub strays: Strays,
    pub has_skipped: bool,
}

/// Checks the tuples of an index, and looks up each entry in the table's row map.
pub(super) struct EntryFold<'a> {
    check: EntryCheck,
    keys: &'a IndexKeys,
    rows: Option<&'a RowMap>,
    sums: EntrySums,
}

impl<'a> EntryFold<'a> {
    pub fn new(
        check: EntryCheck,
        keys: &'a IndexKeys,
        rows: Option<&'a RowMap>,
        ledger: Ledger,
    ) -> Self {
        let sums = EntrySums { ledger, strays: Strays::default(), has_skipped: false };
        Self { check, keys, rows, sums }
    }

    /// Adds the keys that are out of order to `findings`.
    pub fn finish(self, fork: &Fork, findings: &mut Findings) -> (EntryOutcome, EntrySums) {
        (self.check.finish(fork, findings), self.sums)
    }

    pub fn into_ledger(self) -> Ledger {
        self.sums.ledger
    }
}

impl Fold for EntryFold<'_> {
    type Error = IndexPageError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        self.check.add(block, page, |entry| {
            let Some(rows) = self.rows else { return };
            let ([live_key, marked_key], place) = (self.keys.of_entry(entry.values), entry.place);
            for row in entry.rows() {
                let key = match rows.get(row) {
                    Some(RowState::Live) => live_key,
                    Some(RowState::Marked) => marked_key,
                    Some(RowState::Dead) | None => None,
                    Some(RowState::Absent) => {
                        self.sums.strays.add(place, row);
                        None
                    }
                };
                if let Some(key) = key {
                    self.sums.ledger.add(Item { row, key, place });
                }
            }
        })
    }

    fn skip(&mut self, _: BlockNumber) {
        self.sums.has_skipped = true;
    }

    fn merge(&mut self, Self { check, sums: next, .. }: Self) {
        self.check.merge(check);
        self.sums.ledger.merge(next.ledger);
        self.sums.has_skipped |= next.has_skipped;
        self.sums.strays.count += next.strays.count;
        self.sums.strays.first.extend(next.strays.first);
        self.sums.strays.first.truncate(Strays::MAX_LISTED);
    }

    fn problem_kind(error: &IndexPageError) -> ProblemKind {
        match error {
            IndexPageError::Tuple(_) => ProblemKind::Tuple,
            _ => ProblemKind::InvalidPage,
        }
    }
}
