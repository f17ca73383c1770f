//! What a report's scans do with the pages of tables and indexes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use btree_stats::{
    AccessMethod, BlockMap, DeadRows, IndexPageError, Rebuild, RebuildFold, RebuildOptions,
};
use datadir::{Entry, Kind};
use heapscan::check::{RowFold, RowMap, RowState};
use heapscan::rewrite::{Rewrite, Rewritten, TableDefinition};
use heapscan::{HeapPageError, TableFold, TableStats};
use pagefile::{BlockNumber, Findings, Fold, Fork, Oid, Page, Tid};

use crate::Subject;
use crate::jobs::index::IndexTask;
use crate::jobs::table::TableTask;
use crate::survey::Task;

const MAP_CELLS: u32 = 1024;

/// A relation's database and its number there. A single file has neither.
pub(super) type Key = (Option<Oid>, Oid);

pub(super) fn key(entry: &Entry) -> Key {
    (entry.database.as_ref().map(|database| database.oid), entry.oid)
}

pub(super) fn key_of(subject: &Subject) -> Key {
    subject.entry().map_or((None, 0), |entry| key(entry))
}

pub(super) fn has_model(subject: &Subject) -> bool {
    use AccessMethod::{Btree, Gin, Hash};
    matches!(subject.index_method(), Some(Btree | Hash | Gin))
}

pub(super) fn is_invalid(subject: &Subject) -> bool {
    subject.entry().and_then(|entry| entry.index.as_ref()).is_some_and(|index| !index.valid)
}

/// What the scan of a table has found.
pub(super) struct TableReading {
    pub stats: TableStats,
    pub rewritten: Rewritten,
    /// The pages on which live rows could not be told from dead ones.
    pub unknown_pages: u64,
    /// Whether it is from a running server and its WAL was not replayed.
    pub may_have_changed: bool,
    pub map: Option<BlockMap>,
    /// `None` if it has no dead rows, and once its indexes have been read.
    pub dead_rows: Option<Arc<dyn DeadRows>>,
}

#[derive(Debug)]
struct DeadInMap(RowMap);

impl DeadRows for DeadInMap {
    /// A row that is absent may have been inserted after a running server's table was copied.
    fn contains(&self, tid: Tid) -> bool {
        self.0.get(tid) == Some(RowState::Dead)
    }
}

pub(super) enum Reading {
    Table(Box<TableReading>),
    Index(Box<Rebuild>),
}

pub(super) struct ReportTask<'a> {
    pub tables: &'a TableTask,
    pub indexes: IndexTask,
    /// For each index that is to be read.
    pub options: HashMap<Key, RebuildOptions>,
    pub mapped: &'a HashSet<Key>,
}

impl Task for ReportTask<'_> {
    type Fold = AnyFold;
    type Figures = Reading;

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
            return AnyFold::Index(Box::new(fold.expect("it was not skipped")));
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
    ) -> Option<Reading> {
        match fold {
            AnyFold::Index(fold) => fold.finish(fork, findings).map(|it| Reading::Index(it.into())),
            AnyFold::Table(fold) => Some(Reading::Table(fold.finish(fork).into())),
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

pub(super) struct RewriteFold {
    stats: TableFold,
    rows: RowFold<Rewrite>,
    map: Option<BlockMap>,
}

impl Fold for RewriteFold {
    type Error = HeapPageError;

    /// A page is damaged if `table` would say so. If only its HOT chains cannot be followed, its
    /// rows are unknown, and `verify` is the job that tells why.
    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), HeapPageError> {
        self.stats.add(block, page)?;
        let (bytes_before, unknown_before) =
            (self.rows.visitor().live_bytes(), self.rows.unknown_pages());
        if self.rows.add(block, page).is_err() {
            self.rows.skip(block);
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
    fn finish(self, fork: &Fork) -> TableReading {
        let (stats, unknown_pages) = (self.stats.finish(fork), self.rows.unknown_pages());
        let (row_map, rewrite) = self.rows.finish();
        let has_dead_rows = stats.dead_tuple_count + stats.dead_line_pointers > 0;
        TableReading {
            stats,
            rewritten: rewrite.finish(),
            unknown_pages,
            may_have_changed: fork.may_have_changed(),
            map: self.map,
            dead_rows: has_dead_rows.then(|| Arc::new(DeadInMap(row_map)) as _),
        }
    }
}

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
            _ => unreachable!("a fork's folds are all of one kind"),
        }
    }
}
