//! The fold that a report runs over the pages of a table.

use std::sync::Arc;

use btree_stats::{BlockMap, DeadRows};
use datadir::Entry;
use heapscan::rewrite::{Rewrite, Rewritten, TableDefinition};
use heapscan::{HeapPageError, PlainPage, RowState, TableFold, TableStats, Transactions};
use pagefile::{BlockNumber, Fold, Fork, Page, Tid, Trust};

use crate::Subject;
use crate::plan::row_fold::RowFold;
use crate::plan::row_map::{RowLookup, RowMap};
use crate::plan::scratch::Scratch;

/// The maximum number of cells in a block map.
pub(super) const MAP_CELLS: u32 = 1024;

/// The result of scanning a table.
pub(crate) struct ScannedTable {
    pub stats: TableStats,
    pub rewritten: Rewritten,
    /// The number of pages on which live rows could not be distinguished from dead rows.
    pub unknown_pages: u64,
    /// The number of all-zero pages after the last used page.
    pub zero_tail: u64,
    pub trust: Trust,
    pub map: Option<BlockMap>,
}

impl ScannedTable {
    /// Returns the number of all-zero pages below the last used page.
    pub fn inner_zero_pages(&self) -> u64 {
        self.stats.zero_pages.saturating_sub(self.zero_tail)
    }

    /// Returns the share of the table's rows that are known to be dead.
    pub fn dead_share(&self) -> f64 {
        let stats = self.stats.with_unknown_as_live();
        let dead = stats.dead_tuple_count + stats.dead_line_pointers;
        dead as f64 / (dead + stats.tuple_count).max(1) as f64
    }
}

impl DeadRows for RowLookup {
    /// A row that is not in the map is not treated as dead: a running server may have inserted it
    /// after the table was copied.
    fn contains(&self, tid: Tid) -> bool {
        self.get(tid) == Some(RowState::Dead)
    }
}

fn definition_of(table: &Entry) -> TableDefinition {
    TableDefinition {
        columns: table.columns.clone(),
        missing_values: table.missing_values.to_vec(),
        fillfactor: table.integer_option("fillfactor").and_then(|it| it.try_into().ok()),
        toast_tuple_target: table.integer_option("toast_tuple_target").map(usize::from),
    }
}

/// Computes a table's statistics, its size after a rewrite and its dead rows in one pass.
pub(crate) struct RewriteFold {
    stats: TableFold,
    rows: RowFold<Rewrite>,
    /// The block after the last one that is not known to be all zeros.
    used_end: BlockNumber,
    map: Option<BlockMap>,
}

impl Fold for RewriteFold {
    type Error = HeapPageError;

    /// Returns an error for the same pages as the `table` job. If only the HOT chains of a page
    /// cannot be followed, its rows count as unknown. The `verify` job reports the cause.
    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), HeapPageError> {
        let (bytes_before, unknown_before) =
            (self.rows.visitor().live_bytes(), self.rows.unknown_pages());
        if !page.is_new() {
            self.used_end = self.used_end.max(block + 1);
        }
        if let Some(plain) = PlainPage::of(page) {
            self.stats.add_plain(&plain);
            self.rows.add_plain(block, &plain);
        } else {
            self.stats.add(block, page)?;
            if self.rows.add(block, page).is_err() {
                self.rows.skip(block);
            }
        }
        match &mut self.map {
            Some(map) if self.rows.unknown_pages() > unknown_before => map.skip(block),
            Some(map) => {
                let live_bytes = self.rows.visitor().live_bytes() - bytes_before;
                map.add_table_page(block, page, live_bytes as usize);
            }
            None => {}
        }
        Ok(())
    }

    fn skip(&mut self, block: BlockNumber) {
        self.used_end = self.used_end.max(block + 1);
        self.stats.skip(block);
        self.rows.skip(block);
        self.map.iter_mut().for_each(|map| map.skip(block));
    }

    fn merge(&mut self, next: Self) {
        self.used_end = self.used_end.max(next.used_end);
        self.stats.merge(next.stats);
        self.rows.merge(next.rows);
        if let (Some(map), Some(next)) = (&mut self.map, next.map) {
            map.merge(next);
        }
    }
}

impl RewriteFold {
    pub fn new(
        table: &Subject,
        fork: &Fork,
        transactions: &Arc<Transactions>,
        scratch: &Arc<Scratch>,
        is_mapped: bool,
    ) -> Self {
        let definition = table.entry().map(|it| definition_of(it)).unwrap_or_default();
        let rewrite = Rewrite::new(&Arc::new(definition), fork.layout().block_size());
        Self {
            stats: TableFold::new(transactions),
            rows: RowFold::new(transactions, fork, scratch, rewrite).keeping_unknown_rows(),
            used_end: 0,
            map: is_mapped.then(|| BlockMap::new(fork.block_count(), MAP_CELLS)),
        }
    }

    pub fn finish(self, fork: &Fork) -> (ScannedTable, Arc<RowMap>) {
        let (stats, unknown_pages) = (self.stats.finish(fork), self.rows.unknown_pages());
        let ((rows, rewrite), trust) = (self.rows.finish(), fork.trust());
        (
            ScannedTable {
                stats,
                rewritten: rewrite.finish(),
                unknown_pages,
                zero_tail: fork.block_count().saturating_sub(self.used_end).into(),
                trust,
                map: self.map,
            },
            rows,
        )
    }
}
