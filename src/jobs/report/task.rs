//! The folds that a report runs over the pages of tables and indexes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use btree_stats::{BlockMap, DeadRows, IndexPageError, Rebuild, RebuildFold, RebuildOptions};
use datadir::{Entry, Kind};
use heapscan::check::{PlainPage, RowFold, RowMap, RowState};
use heapscan::rewrite::{Rewrite, Rewritten, TableDefinition};
use heapscan::{HeapPageError, TableFold, TableStats};
use pagefile::{BlockNumber, Findings, Fold, Fork, Page, Tid};

use super::{Key, has_model, is_invalid, key_of};
use crate::Subject;
use crate::jobs::index::IndexTask;
use crate::jobs::table::TableTask;
use crate::survey::Task;

/// The maximum number of cells in a block map.
const MAP_CELLS: u32 = 1024;

/// The result of scanning a table.
pub(super) struct ScannedTable {
    pub stats: TableStats,
    pub rewritten: Rewritten,
    /// The number of pages on which live rows could not be distinguished from dead rows.
    pub unknown_pages: u64,
    /// Whether the table was copied from a running server and its WAL was not replayed.
    pub may_have_changed: bool,
    pub map: Option<BlockMap>,
    /// It is `None` if the table has no dead rows, and after the table's indexes have been read.
    pub dead_rows: Option<Arc<dyn DeadRows>>,
}

impl ScannedTable {
    /// Returns the share of the table's rows that are known to be dead.
    pub fn dead_share(&self) -> f64 {
        let stats = self.stats.with_unknown_as_live();
        let dead = stats.dead_tuple_count + stats.dead_line_pointers;
        dead as f64 / (dead + stats.tuple_count).max(1) as f64
    }
}

#[derive(Debug)]
struct DeadRowMap(RowMap);

impl DeadRows for DeadRowMap {
    /// A row that is not in the map is not treated as dead: a running server may have inserted it
    /// after the table was copied.
    fn contains(&self, tid: Tid) -> bool {
        self.0.get(tid) == Some(RowState::Dead)
    }
}

pub(super) enum ScanResult {
    Table(Box<ScannedTable>),
    Index(Box<Rebuild>),
}

pub(super) struct ReportTask<'a> {
    pub tables: &'a TableTask,
    pub indexes: IndexTask,
    /// The options of each index in this scan.
    pub options: HashMap<Key, RebuildOptions>,
    /// The relations that get a block map.
    pub mapped: &'a HashSet<Key>,
}

impl Task for ReportTask<'_> {
    type Fold = AnyFold;
    type Figures = ScanResult;

    fn plan(&self, subject: &Subject, fork: &Arc<Fork>) -> Result<Arc<Fork>, String> {
        match subject.access_method() {
            _ if subject.kind() != Some(Kind::Index) => self.tables.plan(subject, fork),
            Some(method) if !has_model(subject) && !is_invalid(subject) => {
                Err(format!("the rebuilt size of a {method} index cannot be estimated"))
            }
            _ => self.indexes.try_fold(subject).map(|_| Arc::clone(fork)),
        }
    }

    fn fold(&self, subject: &Subject, fork: &Fork) -> AnyFold {
        let is_mapped = self.mapped.contains(&key_of(subject));
        if let Some(method) = subject.index_method() {
            let options = self.options[&key_of(subject)].clone();
            let options = options.map_cells(if is_mapped { MAP_CELLS } else { 0 });
            let fold = RebuildFold::new(method, fork, self.indexes.0, &options);
            return AnyFold::Index(Box::new(fold.expect("plan() skips indexes without a model")));
        }
        let definition = subject.entry().map(|it| definition_of(it)).unwrap_or_default();
        let rewrite = Rewrite::new(&Arc::new(definition), fork.layout().block_size());
        AnyFold::Table(Box::new(RewriteFold {
            stats: self.tables.fold(subject, fork),
            rows: RowFold::new(&self.tables.0, fork, rewrite).keeping_unknown_rows(),
            map: is_mapped.then(|| BlockMap::new(fork.block_count(), MAP_CELLS)),
        }))
    }

    fn finish(
        &self,
        _: &Subject,
        fork: &Fork,
        fold: AnyFold,
        findings: &mut Findings,
    ) -> Option<ScanResult> {
        match fold {
            AnyFold::Index(fold) => {
                fold.finish(fork, findings).map(|it| ScanResult::Index(it.into()))
            }
            AnyFold::Table(fold) => Some(ScanResult::Table(fold.finish(fork).into())),
        }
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
pub(super) struct RewriteFold {
    stats: TableFold,
    rows: RowFold<Rewrite>,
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
        self.stats.skip(block);
        self.rows.skip(block);
        self.map.iter_mut().for_each(|map| map.skip(block));
    }

    fn merge(&mut self, next: Self) {
        self.stats.merge(next.stats);
        self.rows.merge(next.rows);
        if let (Some(map), Some(next)) = (&mut self.map, next.map) {
            map.merge(next);
        }
    }
}

impl RewriteFold {
    fn finish(self, fork: &Fork) -> ScannedTable {
        let (stats, unknown_pages) = (self.stats.finish(fork), self.rows.unknown_pages());
        let (row_map, rewrite) = self.rows.finish();
        let has_dead_rows = stats.dead_tuple_count + stats.dead_line_pointers > 0;
        ScannedTable {
            stats,
            rewritten: rewrite.finish(),
            unknown_pages,
            may_have_changed: fork.may_have_changed(),
            map: self.map,
            dead_rows: has_dead_rows.then(|| Arc::new(DeadRowMap(row_map)) as _),
        }
    }
}

/// Lets one scan read both indexes and tables.
pub(super) enum AnyFold {
    Index(Box<RebuildFold>),
    Table(Box<RewriteFold>),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum AnyError {
    #[error(transparent)]
    Index(#[from] IndexPageError),
    #[error(transparent)]
    Table(#[from] HeapPageError),
}

impl Fold for AnyFold {
    type Error = AnyError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), AnyError> {
        match self {
            Self::Index(fold) => Ok(fold.add(block, page)?),
            Self::Table(fold) => Ok(fold.add(block, page)?),
        }
    }

    fn skip(&mut self, block: BlockNumber) {
        match self {
            Self::Index(fold) => fold.skip(block),
            Self::Table(fold) => fold.skip(block),
        }
    }

    fn merge(&mut self, next: Self) {
        match (self, next) {
            (Self::Index(fold), Self::Index(next)) => fold.merge(*next),
            (Self::Table(fold), Self::Table(next)) => fold.merge(*next),
            _ => unreachable!("all folds of one fork have the same kind"),
        }
    }
}
