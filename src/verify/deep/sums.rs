//! The folds that collect the live rows of a table and the entries of an index, so that the two can
//! be compared.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use btree_stats::IndexPageError;
use heapscan::{HeapPageError, HeapTuple, RowState, Transactions, Verdict, Visibility};
use pagefile::{BlockNumber, Fold, Fork, Page, ProblemKind, Problems, Tid};

use super::keys::IndexKeys;
use super::mismatch::of_entries;
use super::plan::TablePlan;
use super::toast::{ToastCollector, ToastRole, full_chunk_size};
use crate::plan::lost_pages::contains;
use crate::plan::row_fold::{RowFold, RowVisitor};
use crate::plan::row_map::RowLookup;
use crate::verify::heap::TupleRules;
use crate::verify::index::{EntryCheck, UniqueCheck, hash, kind_of};

/// A table is divided into about this many ranges of blocks, and each range has its own sum.
const RANGES: BlockNumber = 256;
/// The maximum size of a range, so that its rows fit in memory. A large table has more ranges.
const MAX_RANGE_BLOCKS: BlockNumber = 2048;

/// A live row, or an index entry that points to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct KeyedRow {
    /// The root of the row's HOT chain.
    pub row: Tid,
    /// The hash of the key.
    pub key: u64,
    /// The location of the entry in the index. For a row, this is the same as `row`.
    pub place: Tid,
}

impl KeyedRow {
    pub const BYTES: usize = 16;

    /// Encodes the item of a row.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        (u128::from(self.key) << 64 | u128::from(self.row.to_number())).to_le_bytes()
    }

    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        let number = u128::from_le_bytes(*bytes);
        let row = Tid::from_number(number as u64);
        Self { row, key: (number >> 64) as u64, place: row }
    }
}

pub(super) enum Collector {
    /// For each range of `1 << shift` blocks, the sum of the hashes of its items. A sum does not
    /// depend on the order in which the items are added.
    Sums { shift: u32, sums: Vec<u64> },
    /// The items themselves, but only those in `blocks`, which is in ascending order.
    List { blocks: Vec<Range<BlockNumber>>, items: Vec<KeyedRow> },
}

impl Collector {
    pub fn sums(table_blocks: BlockNumber) -> Self {
        let range_blocks = table_blocks.div_ceil(RANGES).next_power_of_two().min(MAX_RANGE_BLOCKS);
        let sums = vec![0; table_blocks.div_ceil(range_blocks) as usize];
        Self::Sums { shift: range_blocks.ilog2(), sums }
    }

    pub fn list(blocks: &[Range<BlockNumber>]) -> Self {
        Self::List { blocks: blocks.to_vec(), items: Vec::new() }
    }

    /// Adds an item. Its row must be in a block that the table has.
    #[inline]
    pub fn add(&mut self, item: KeyedRow) {
        let block = item.row.block;
        match self {
            Self::Sums { shift, sums } => {
                let sum = &mut sums[(block >> *shift) as usize];
                *sum = sum.wrapping_add(hash((item.row.to_number(), item.key)));
            }
            Self::List { blocks, items } => {
                items.extend(contains(blocks, block).then_some(item));
            }
        }
    }

    pub fn merge(&mut self, next: Self) {
        match (self, next) {
            (Self::Sums { sums, .. }, Self::Sums { sums: next, .. }) => {
                sums.iter_mut().zip(next).for_each(|(sum, next)| *sum = sum.wrapping_add(next));
            }
            (Self::List { items, .. }, Self::List { items: next, .. }) => items.extend(next),
            _ => unreachable!("all chunks of a pass have the same kind of collector"),
        }
    }

    /// The ranges of blocks whose sums differ.
    pub fn differences(&self, other: &Self) -> Vec<Range<BlockNumber>> {
        let (Self::Sums { shift, sums }, Self::Sums { sums: other, .. }) = (self, other) else {
            unreachable!("a first pass makes sums");
        };
        let differing =
            (0..).zip(sums.iter().zip(other)).filter(|(_, (ours, theirs))| ours != theirs);
        let range = |start: BlockNumber| start..start.saturating_add(1 << shift);
        differing.map(|(number, _): (BlockNumber, _)| range(number << shift)).collect()
    }

    /// Returns the items of a `List`, sorted by row.
    pub fn into_items(self) -> Vec<KeyedRow> {
        let Self::List { mut items, .. } = self else { unreachable!("a second pass makes lists") };
        items.sort_unstable();
        items
    }
}

/// Adds each live row to one collector for each index of the table. A row whose key cannot be read
/// is marked in the row map, and its index entries are then matched by TID only.
pub(super) struct RowSums<'a> {
    table: &'a TablePlan,
    transactions: &'a Arc<Transactions>,
    visibility: Visibility,
    pub collectors: Vec<Option<Collector>>,
    column_hashes: Vec<u64>,
    pub has_marked_rows: bool,
    /// The live rows that a prepared transaction has written, or whose deletion may have committed.
    /// They are only listed for an exact table.
    pub undecided: Vec<Tid>,
    /// The role of the table and the size of a full chunk, if the table is exact.
    toast_rules: Option<(ToastRole<'a>, u32)>,
    pub toast: ToastCollector,
}

impl<'a> RowSums<'a> {
    /// `collector` receives the number of each index, and returns `None` to leave that index out.
    pub fn new(
        table: &'a TablePlan,
        transactions: &'a Arc<Transactions>,
        collector: impl Fn(usize) -> Option<Collector>,
        toast: ToastCollector,
    ) -> Self {
        Self {
            table,
            transactions,
            visibility: Visibility::new(transactions),
            collectors: (0..table.indexes.len()).map(collector).collect(),
            column_hashes: Vec::new(),
            has_marked_rows: false,
            undecided: Vec::new(),
            toast_rules: table.toast_role().zip(table.fork.as_deref().map(full_chunk_size)),
            toast,
        }
    }
}

impl RowVisitor for RowSums<'_> {
    fn checks_tuples(&self) -> bool {
        true
    }

    #[inline]
    fn check_page(&self, page: Page<'_>) -> Result<(), HeapPageError> {
        self.table.rules.check_headers(page)
    }

    #[inline]
    fn check_row(&self, number: u16, tuple: HeapTuple<'_>) -> Result<(), HeapPageError> {
        let is_prepared =
            || matches!(Visibility::new(self.transactions).verdict(tuple), Ok(Verdict::Prepared));
        self.table.rules.check_column_count(number, tuple, is_prepared)?;
        self.table.rules.check_values(number, tuple)
    }

    #[inline]
    fn visit(&mut self, row: Tid, tuple: HeapTuple<'_>) -> bool {
        if let Some((role, full_size)) = self.toast_rules {
            match self.visibility.verdict(tuple) {
                Ok(Verdict::Live) => self.toast.add(role, full_size, row, tuple),
                _ => self.undecided.push(row),
            }
        }
        let columns = self.table.keys.hash_columns(tuple, &mut self.column_hashes);
        for (index, collector) in self.table.indexes.iter().zip(&mut self.collectors) {
            if let Some((collector, key)) = collector.as_mut().zip(index.keys.of_row(columns)) {
                collector.add(KeyedRow { row, key, place: row });
            }
        }
        self.has_marked_rows |= columns.is_none();
        columns.is_none()
    }

    fn merge(&mut self, next: Self) {
        self.has_marked_rows |= next.has_marked_rows;
        self.undecided.extend(next.undecided);
        self.toast.merge(next.toast);
        let pairs = self.collectors.iter_mut().flatten().zip(next.collectors.into_iter().flatten());
        pairs.for_each(|(collector, next)| collector.merge(next));
    }
}

/// The fold over a table. It adds the row's ctid to the message of each problem.
pub(crate) struct RowCheck<'a>(pub(super) RowFold<RowSums<'a>>);

pub(crate) struct TableProblem {
    block: BlockNumber,
    error: HeapPageError,
    needs_exact_copy: bool,
}

impl fmt::Display for TableProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { block, error, .. } = self;
        match error.item() {
            Some(offset) => write!(f, "{error}; its ctid is {}", Tid { block: *block, offset }),
            None => error.fmt(f),
        }
    }
}

impl Fold for RowCheck<'_> {
    type Error = TableProblem;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), TableProblem> {
        self.0.add(block, page).map_err(|error| {
            // Without the facts from other files, the rules judge only the page itself.
            let is_valid_alone = || TupleRules::default().check_headers(page).is_ok();
            let needs_exact_copy = error.depends_on_transactions()
                || (matches!(error, HeapPageError::InvalidTuple(..)) && is_valid_alone());
            TableProblem { block, error, needs_exact_copy }
        })
    }

    fn skip(&mut self, block: BlockNumber) {
        self.0.skip(block);
    }

    fn merge(&mut self, next: Self) {
        self.0.merge(next.0);
    }

    fn problem_kind(problem: &TableProblem) -> ProblemKind {
        problem.error.kind()
    }

    fn needs_exact_copy(problem: &TableProblem) -> bool {
        problem.needs_exact_copy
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

    /// Adds `count` entries, of which the first is at `place`.
    #[cold]
    pub fn add(&mut self, place: Tid, row: Tid, count: u64) {
        self.count += count;
        if self.first.len() < Self::MAX_LISTED {
            self.first.push((place, row));
        }
    }

    pub fn problems(&self, index: &Fork, table_blocks: BlockNumber) -> Problems {
        let mut problems = Problems::default();
        let mut push = |block, message| problems.push(of_entries(index, block, message));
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
pub(crate) struct EntryFold<'a> {
    pub(super) check: EntryCheck,
    keys: &'a IndexKeys,
    rows: Option<RowLookup>,
    pub(super) sums: EntrySums,
    pub(super) unique: Option<UniqueCheck>,
}

impl<'a> EntryFold<'a> {
    pub(super) fn new(
        check: EntryCheck,
        keys: &'a IndexKeys,
        rows: Option<RowLookup>,
        collector: Collector,
        unique: Option<UniqueCheck>,
    ) -> Self {
        let sums =
            EntrySums { collector, dangling: DanglingEntries::default(), has_skipped: false };
        Self { check, keys, rows, sums, unique }
    }
}

impl Fold for EntryFold<'_> {
    type Error = IndexPageError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        self.check.add(block, page, |entry| {
            let Some(rows) = &self.rows else { return };
            let ([live_key, marked_key], place) = (self.keys.of_entry(entry.values), entry.place);
            for row in entry.rows() {
                let key = match rows.get(row) {
                    Some(RowState::Live) => live_key,
                    Some(RowState::Marked) => marked_key,
                    Some(RowState::Dead) | None => continue,
                    Some(RowState::Absent) => {
                        self.sums.dangling.add(place, row, 1);
                        continue;
                    }
                };
                if let Some(unique) = &mut self.unique {
                    unique.add(&entry, row);
                }
                if let Some(key) = key {
                    self.sums.collector.add(KeyedRow { row, key, place });
                }
            }
        })
    }

    fn skip(&mut self, _: BlockNumber) {
        self.sums.has_skipped = true;
    }

    fn merge(&mut self, Self { check, sums: next, unique, .. }: Self) {
        self.check.merge(check);
        self.unique.iter_mut().zip(unique).for_each(|(own, next)| own.merge(next));
        self.sums.collector.merge(next.collector);
        self.sums.has_skipped |= next.has_skipped;
        self.sums.dangling.count += next.dangling.count;
        self.sums.dangling.first.extend(next.dangling.first);
        self.sums.dangling.first.truncate(DanglingEntries::MAX_LISTED);
    }

    fn problem_kind(error: &IndexPageError) -> ProblemKind {
        kind_of(error)
    }
}
