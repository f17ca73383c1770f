//! The statistics of `pgstattuple` for a table. They follow `pgstat_heap`.

use std::iter::Sum;
use std::sync::Arc;

use pagefile::release::Release;
use pagefile::{BlockNumber, Fold, Fork, ItemState, MajorVersion, Page, ProblemKind, two_decimals};

use crate::page::max_line_pointers;
use crate::plain::PlainPage;
use crate::visibility::is_hinted_live;
use crate::{HeapPage, HeapPageError, Transactions, UnknownRows, Verdict, Visibility};

const PD_HAS_FREE_LINES: u16 = 0x0001;

/// The columns of `pgstattuple`, under the server's names. Percentages are relative to `table_len`,
/// and are rounded to two decimals.
#[derive(Clone, Copy, Debug, PartialEq)]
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
        let tuple_len = self.tuple_len + self.unknown_dead_len;
        let dead_tuple_len = self.dead_tuple_len.saturating_sub(self.unknown_dead_len);
        Self {
            tuple_count: self.tuple_count + self.unknown.counted_dead,
            tuple_len,
            tuple_percent: percent(tuple_len, self.table_len),
            dead_tuple_count: self.dead_tuple_count.saturating_sub(self.unknown.counted_dead),
            dead_tuple_len,
            dead_tuple_percent: percent(dead_tuple_len, self.table_len),
            dead_hot_updated: self.dead_hot_updated.saturating_sub(self.unknown_hot_updated),
            unknown: UnknownRows { counted_live: self.unknown.total(), counted_dead: 0 },
            unknown_dead_len: 0,
            unknown_hot_updated: 0,
            ..self
        }
    }
}

/// Adds up the figures of several tables, such as the partitions of one.
impl<'a> Sum<&'a Self> for TableStats {
    fn sum<I: Iterator<Item = &'a Self>>(tables: I) -> Self {
        let tables = Vec::from_iter(tables);
        let sum = |field: fn(&Self) -> u64| tables.iter().copied().map(field).sum();
        let (table_len, tuple_len) = (sum(|it| it.table_len), sum(|it| it.tuple_len));
        let (dead_tuple_len, free_space) = (sum(|it| it.dead_tuple_len), sum(|it| it.free_space));
        Self {
            table_len,
            tuple_count: sum(|it| it.tuple_count),
            tuple_len,
            tuple_percent: percent(tuple_len, table_len),
            dead_tuple_count: sum(|it| it.dead_tuple_count),
            dead_tuple_len,
            dead_tuple_percent: percent(dead_tuple_len, table_len),
            free_space,
            free_percent: percent(free_space, table_len),
            dead_line_pointers: sum(|it| it.dead_line_pointers),
            dead_hot_updated: sum(|it| it.dead_hot_updated),
            zero_pages: sum(|it| it.zero_pages),
            unknown: UnknownRows {
                counted_live: sum(|it| it.unknown.counted_live),
                counted_dead: sum(|it| it.unknown.counted_dead),
            },
            unknown_dead_len: sum(|it| it.unknown_dead_len),
            unknown_hot_updated: sum(|it| it.unknown_hot_updated),
        }
    }
}

fn percent(bytes: u64, table_len: u64) -> f64 {
    two_decimals(100.0 * bytes as f64 / table_len.max(1) as f64)
}

/// Folds a table's pages into [`TableStats`].
#[derive(Clone, Debug)]
pub struct TableFold {
    version: MajorVersion,
    visibility: Visibility,
    sums: Sums,
}

#[derive(Clone, Copy, Debug, Default)]
struct Sums {
    live: u64,
    live_bytes: u64,
    dead: u64,
    dead_bytes: u64,
    free_bytes: u64,
    dead_pointers: u64,
    dead_hot_updated: u64,
    zero_pages: u64,
    unknown: UnknownRows,
    unknown_dead_bytes: u64,
    unknown_hot_updated: u64,
}

impl TableFold {
    /// Creates an empty fold.
    pub fn new(transactions: &Arc<Transactions>) -> Self {
        let (version, visibility) = (transactions.version(), Visibility::new(transactions));
        Self { version, visibility, sums: Sums::default() }
    }

    /// Returns the statistics. Call this after every block of `fork` has been added or merged in.
    pub fn finish(&self, fork: &Fork) -> TableStats {
        let (sums, table_len) = (self.sums, fork.size());
        let percent = |bytes: u64| percent(bytes, table_len);
        TableStats {
            table_len,
            tuple_count: sums.live,
            tuple_len: sums.live_bytes,
            tuple_percent: percent(sums.live_bytes),
            dead_tuple_count: sums.dead,
            dead_tuple_len: sums.dead_bytes,
            dead_tuple_percent: percent(sums.dead_bytes),
            free_space: sums.free_bytes,
            free_percent: percent(sums.free_bytes),
            dead_line_pointers: sums.dead_pointers,
            dead_hot_updated: sums.dead_hot_updated,
            zero_pages: sums.zero_pages,
            unknown: sums.unknown,
            unknown_dead_len: sums.unknown_dead_bytes,
            unknown_hot_updated: sums.unknown_hot_updated,
        }
    }

    /// Adds a page like [`Fold::add`], but without looking at its tuples again.
    #[doc(hidden)]
    #[inline]
    pub fn add_plain(&mut self, plain: &PlainPage<'_>) {
        self.sums.live += plain.count() as u64;
        self.sums.live_bytes += plain.bytes as u64;
        self.sums.free_bytes += self.free_space(plain.page) as u64;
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
            && page.line_pointers().len() >= max_line_pointers(page)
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
                sums.dead_pointers += u64::from(pointer.is_dead());
                continue;
            }
            let number = index as u16 + 1;
            let tuple = heap.tuple_at(number, pointer)?;
            // A fast path for the most common kind of tuple, which affects none of the other sums.
            if is_hinted_live(tuple) {
                sums.live += 1;
                sums.live_bytes += pointer.size() as u64;
                continue;
            }
            let verdict = self.visibility.verdict(tuple).map_err(|it| it.at(number))?;
            sums.unknown.count(verdict);
            if verdict.is_live() {
                sums.live += 1;
                sums.live_bytes += pointer.size() as u64;
            } else {
                sums.dead += 1;
                sums.dead_hot_updated += u64::from(tuple.is_hot_updated());
                sums.dead_bytes += pointer.size() as u64;
                if verdict == Verdict::InsertionUnknown {
                    sums.unknown_hot_updated += u64::from(tuple.is_hot_updated());
                    sums.unknown_dead_bytes += pointer.size() as u64;
                }
            }
        }
        sums.free_bytes += self.free_space(page) as u64;
        sums.zero_pages += u64::from(page.is_new());
        self.sums = sums;
        Ok(())
    }

    fn merge(&mut self, Self { sums: next, .. }: Self) {
        self.sums.live += next.live;
        self.sums.live_bytes += next.live_bytes;
        self.sums.dead += next.dead;
        self.sums.dead_bytes += next.dead_bytes;
        self.sums.free_bytes += next.free_bytes;
        self.sums.dead_pointers += next.dead_pointers;
        self.sums.dead_hot_updated += next.dead_hot_updated;
        self.sums.zero_pages += next.zero_pages;
        self.sums.unknown += next.unknown;
        self.sums.unknown_dead_bytes += next.unknown_dead_bytes;
        self.sums.unknown_hot_updated += next.unknown_hot_updated;
    }
}
