//! The statistics of `pgstattuple` for a table. They follow `pgstat_heap`.

use std::iter::Sum;
use std::sync::Arc;

use pagefile::format::heap::{PD_HAS_FREE_LINES, max_line_pointers};
use pagefile::release::Release;
use pagefile::{BlockNumber, Fold, Fork, ItemState, MajorVersion, Page, ProblemKind, two_decimals};

use crate::visibility::is_hinted_live;
use crate::{HeapPage, HeapPageError, PlainPage, Transactions, UnknownRows, Verdict, Visibility};

/// The columns of `pgstattuple`, under the server's names. Percentages are relative to `table_len`,
/// and are rounded to two decimals.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TableStats {
    /// The size of the table in bytes.
    pub table_len: u64,
    /// The number of live tuples.
    pub tuple_count: u64,
    /// The total size of the live tuples in bytes.
    pub tuple_len: u64,
    /// The percentage of the table that live tuples take.
    pub tuple_percent: f64,
    /// The number of dead tuples.
    pub dead_tuple_count: u64,
    /// The total size of the dead tuples in bytes.
    pub dead_tuple_len: u64,
    /// The percentage of the table that dead tuples take.
    pub dead_tuple_percent: f64,
    /// The free space in bytes. As on the server, all-zero pages have none.
    pub free_space: u64,
    /// The percentage of the table that is free space.
    pub free_percent: f64,
    /// The number of dead line pointers. Their tuples have been pruned, but `VACUUM` has not yet
    /// removed their index entries. The server has no such column.
    pub dead_line_pointers: u64,
    /// The number of dead tuples that a HOT update has replaced. Their index entries are not dead,
    /// because they also serve the next version. The server has no such column.
    pub dead_hot_updated: u64,
    /// The number of pages that are all zeros, as they are when a table has just been extended. The
    /// server has no such column.
    pub zero_pages: u64,
    /// The number of tuples that may be live or dead. Each of them is also included in
    /// `tuple_count` or `dead_tuple_count`. The server has no such column.
    pub unknown: UnknownRows,
    /// The total size of the unknown tuples that are counted as dead.
    unknown_dead_len: u64,
    /// The number of unknown tuples that are included in `dead_hot_updated`.
    unknown_hot_updated: u64,
}

impl TableStats {
    /// Returns the same figures with every [unknown](Self::unknown) tuple counted as live. The
    /// tuples that remain dead are certainly dead, so base any advice about bloat on these figures.
    #[must_use]
    pub fn with_unknown_as_live(self) -> Self {
        let stats = Self {
            tuple_count: self.tuple_count + self.unknown.counted_dead,
            tuple_len: self.tuple_len + self.unknown_dead_len,
            dead_tuple_count: self.dead_tuple_count.saturating_sub(self.unknown.counted_dead),
            dead_tuple_len: self.dead_tuple_len.saturating_sub(self.unknown_dead_len),
            dead_hot_updated: self.dead_hot_updated.saturating_sub(self.unknown_hot_updated),
            unknown: UnknownRows { counted_live: self.unknown.total(), counted_dead: 0 },
            unknown_dead_len: 0,
            unknown_hot_updated: 0,
            ..self
        };
        stats.with_percentages()
    }

    fn with_percentages(self) -> Self {
        let percent =
            |bytes: u64| two_decimals(100.0 * bytes as f64 / self.table_len.max(1) as f64);
        Self {
            tuple_percent: percent(self.tuple_len),
            dead_tuple_percent: percent(self.dead_tuple_len),
            free_percent: percent(self.free_space),
            ..self
        }
    }

    /// Adds up everything but the percentages.
    fn add_counters(&mut self, other: &Self) {
        self.table_len += other.table_len;
        self.tuple_count += other.tuple_count;
        self.tuple_len += other.tuple_len;
        self.dead_tuple_count += other.dead_tuple_count;
        self.dead_tuple_len += other.dead_tuple_len;
        self.free_space += other.free_space;
        self.dead_line_pointers += other.dead_line_pointers;
        self.dead_hot_updated += other.dead_hot_updated;
        self.zero_pages += other.zero_pages;
        self.unknown += other.unknown;
        self.unknown_dead_len += other.unknown_dead_len;
        self.unknown_hot_updated += other.unknown_hot_updated;
    }
}

/// Adds up the figures of several tables, such as the partitions of one.
impl<'a> Sum<&'a Self> for TableStats {
    fn sum<I: Iterator<Item = &'a Self>>(tables: I) -> Self {
        let mut sum = Self::default();
        tables.for_each(|table| sum.add_counters(table));
        sum.with_percentages()
    }
}

/// Folds a table's pages into [`TableStats`].
#[derive(Clone, Debug)]
pub struct TableFold {
    version: MajorVersion,
    visibility: Visibility,
    /// The counters so far. The size of the table and the percentages are filled in at the end.
    sums: TableStats,
}

impl TableFold {
    /// Creates an empty fold.
    pub fn new(transactions: &Arc<Transactions>) -> Self {
        let (version, visibility) = (transactions.version(), Visibility::new(transactions));
        Self { version, visibility, sums: TableStats::default() }
    }

    /// Returns the statistics. Call this after every block of `fork` has been added or merged in.
    pub fn finish(&self, fork: &Fork) -> TableStats {
        TableStats { table_len: fork.size(), ..self.sums }.with_percentages()
    }

    /// Adds a page like [`Fold::add`], but without looking at its tuples again.
    #[inline]
    pub fn add_plain(&mut self, plain: &PlainPage<'_>) {
        self.sums.tuple_count += plain.count() as u64;
        self.sums.tuple_len += plain.bytes as u64;
        self.sums.free_space += self.free_space(plain.page) as u64;
    }

    /// Follows `PageGetHeapFreeSpace` or `PageGetExactFreeSpace`, whichever `pgstat_heap` calls in
    /// this version. The former reports no free space on a page that cannot get another line
    /// pointer.
    fn free_space(&self, page: Page<'_>) -> usize {
        let can_reuse_one = || {
            page.header().flags & PD_HAS_FREE_LINES != 0
                && page.line_pointers().any(|pointer| pointer.state() == ItemState::Unused)
        };
        let is_full = Release::nearest(self.version).reserves_line_pointer
            && page.line_pointers().len() >= max_line_pointers(page.bytes().len())
            && !can_reuse_one();
        if is_full { 0 } else { page.free_space(self.version) }
    }
}

impl Fold for TableFold {
    type Error = HeapPageError;

    fn problem_kind(error: &HeapPageError) -> ProblemKind {
        error.kind()
    }

    #[inline]
    fn add(&mut self, _: BlockNumber, page: Page<'_>) -> Result<(), HeapPageError> {
        let (heap, mut sums) = (HeapPage::parse(page)?, self.sums);
        for (index, pointer) in page.line_pointers().enumerate() {
            if pointer.state() != ItemState::Normal {
                sums.dead_line_pointers += u64::from(pointer.is_dead());
                continue;
            }
            let number = index as u16 + 1;
            let tuple = heap.tuple_at(number, pointer)?;
            // A fast path for the most common kind of tuple, which affects none of the other sums.
            if is_hinted_live(tuple) {
                sums.tuple_count += 1;
                sums.tuple_len += pointer.size() as u64;
                continue;
            }
            let verdict = self.visibility.verdict(tuple).map_err(|it| it.at(number))?;
            sums.unknown.count(verdict);
            if verdict.is_live() {
                sums.tuple_count += 1;
                sums.tuple_len += pointer.size() as u64;
            } else {
                sums.dead_tuple_count += 1;
                sums.dead_hot_updated += u64::from(tuple.is_hot_updated());
                sums.dead_tuple_len += pointer.size() as u64;
                if verdict == Verdict::InsertionUnknown {
                    sums.unknown_hot_updated += u64::from(tuple.is_hot_updated());
                    sums.unknown_dead_len += pointer.size() as u64;
                }
            }
        }
        sums.free_space += self.free_space(page) as u64;
        sums.zero_pages += u64::from(page.is_new());
        self.sums = sums;
        Ok(())
    }

    fn merge(&mut self, next: Self) {
        self.sums.add_counters(&next.sums);
    }
}
