//! The folds that collect the live rows of a table and the entries of an index.

use std::fmt;

use btree_stats::IndexPageError;
use btree_stats::check::{EntryCheck, EntryOutcome};
use heapscan::HeapTuple;
use heapscan::check::{RowError, RowFold, RowMap, RowState, RowVisitor};
use pagefile::{BlockNumber, Findings, Fold, Fork, Page, ProblemKind, Problems, Tid};

use super::collector::{Collector, Item};
use super::keys::IndexKeys;
use super::plan::TablePlan;

/// Adds each live row to one collector for each index of the table. A row whose key cannot be read
/// is marked in the row map, and its index entries are then matched by TID only.
pub(super) struct RowSums<'a> {
    table: &'a TablePlan,
    collectors: Vec<Option<Collector>>,
    column_hashes: Vec<u64>,
    pub has_marked_rows: bool,
}

impl<'a> RowSums<'a> {
    /// `collector` receives the number of each index, and returns `None` to leave that index out.
    pub fn new(table: &'a TablePlan, collector: impl Fn(usize) -> Option<Collector>) -> Self {
        let collectors = (0..table.indexes.len()).map(collector).collect();
        Self { table, collectors, column_hashes: Vec::new(), has_marked_rows: false }
    }

    pub fn finish(self) -> impl Iterator<Item = Option<Collector>> + use<> {
        self.collectors.into_iter()
    }
}

impl RowVisitor for RowSums<'_> {
    #[inline]
    fn visit(&mut self, row: Tid, tuple: HeapTuple<'_>) -> bool {
        let columns = self.table.keys.hash_columns(tuple, &mut self.column_hashes);
        for (index, collector) in self.table.indexes.iter().zip(&mut self.collectors) {
            if let Some((collector, key)) = collector.as_mut().zip(index.keys.of_row(columns)) {
                collector.add(Item { row, key, place: row });
            }
        }
        self.has_marked_rows |= columns.is_none();
        columns.is_none()
    }

    fn merge(&mut self, next: Self) {
        self.has_marked_rows |= next.has_marked_rows;
        let pairs = self.collectors.iter_mut().flatten().zip(next.collectors.into_iter().flatten());
        pairs.for_each(|(collector, next)| collector.merge(next));
    }
}

/// The fold over a table. It adds the row's ctid to the message of each problem.
pub(super) struct TableFold<'a>(pub RowFold<RowSums<'a>>);

pub(super) struct TableProblem(BlockNumber, RowError);

impl fmt::Display for TableProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(block, error) = self;
        match error.item() {
            Some(offset) => write!(f, "{error}; its ctid is {}", Tid { block: *block, offset }),
            None => error.fmt(f),
        }
    }
}

impl Fold for TableFold<'_> {
    type Error = TableProblem;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), TableProblem> {
        self.0.add(block, page).map_err(|error| TableProblem(block, error))
    }

    fn skip(&mut self, block: BlockNumber) {
        self.0.skip(block);
    }

    fn merge(&mut self, next: Self) {
        self.0.merge(next.0);
    }

    fn problem_kind(problem: &TableProblem) -> ProblemKind {
        problem.1.kind()
    }
}

/// The index entries that point to no row. `VACUUM` removes an entry before it frees the line
/// pointer or truncates the table, so an undamaged index has no such entries.
#[derive(Default)]
pub(super) struct DanglingEntries {
    /// For each of the first few entries, its location in the index and the TID that it points to.
    pub first: Vec<(Tid, Tid)>,
    pub count: u64,
}

impl DanglingEntries {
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
            problems.push(index.problem(block, message).with_kind(ProblemKind::IndexEntries));
        };
        for (Tid { block, offset }, row) in &self.first {
            let cause = match row.block < table_blocks {
                true => "where the table has no row".to_owned(),
                false => format!("past the end of the table, which has {table_blocks} blocks"),
            };
            push(Some(*block), format!("item {offset} points to {row}, {cause}"));
        }
        if let more @ 1.. = self.count - self.first.len() as u64 {
            push(None, format!("{more} more entries point to rows that the table does not have"));
        }
        problems
    }
}

/// The result of a pass over the entries of an index.
pub(super) struct EntrySums {
    /// The entries that point to live rows.
    pub collector: Collector,
    pub dangling: DanglingEntries,
    /// Whether any page of the index was skipped, so that some entries are unknown.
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
        collector: Collector,
    ) -> Self {
        let sums =
            EntrySums { collector, dangling: DanglingEntries::default(), has_skipped: false };
        Self { check, keys, rows, sums }
    }

    /// Adds a problem to `findings` for each key that is out of order.
    pub fn finish(self, fork: &Fork, findings: &mut Findings) -> (EntryOutcome, EntrySums) {
        (self.check.finish(fork, findings), self.sums)
    }

    pub fn into_collector(self) -> Collector {
        self.sums.collector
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
                        self.sums.dangling.add(place, row);
                        None
                    }
                };
                if let Some(key) = key {
                    self.sums.collector.add(Item { row, key, place });
                }
            }
        })
    }

    fn skip(&mut self, _: BlockNumber) {
        self.sums.has_skipped = true;
    }

    fn merge(&mut self, Self { check, sums: next, .. }: Self) {
        self.check.merge(check);
        self.sums.collector.merge(next.collector);
        self.sums.has_skipped |= next.has_skipped;
        self.sums.dangling.count += next.dangling.count;
        self.sums.dangling.first.extend(next.dangling.first);
        self.sums.dangling.first.truncate(DanglingEntries::MAX_LISTED);
    }

    fn problem_kind(error: &IndexPageError) -> ProblemKind {
        match error {
            IndexPageError::Tuple(_) => ProblemKind::Tuple,
            _ => ProblemKind::InvalidPage,
        }
    }
}
