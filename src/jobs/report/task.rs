//! Reading indexes and tables in one scan.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use btree_stats::{AccessMethod, IndexPageError, Rebuild, RebuildFold, RebuildOptions};
use datadir::{Entry, Kind};
use heapscan::{HeapPageError, TableFold, TableStats};
use pagefile::{BlockNumber, Findings, Fold, Fork, Oid, Page};

use super::options::ReportOptions;
use crate::jobs::index::IndexTask;
use crate::jobs::table::TableTask;
use crate::survey::{Target, Task};
use crate::{Input, Subject};

const MAP_CELLS: u32 = 1024;
/// A shorter index has nothing to see.
const LEAST_MAPPED_BLOCKS: BlockNumber = 128;

pub(super) enum Reading {
    Index(Box<Rebuild>),
    Table(TableStats),
}

pub(super) struct ReportTask {
    indexes: IndexTask,
    pub tables: TableTask,
    /// A lone file has no key.
    forks: HashMap<Option<Key>, Arc<Fork>>,
    mapped: HashSet<Option<Key>>,
}

pub(super) fn has_model(subject: &Subject) -> bool {
    matches!(subject.index_method(), Some(AccessMethod::Btree | AccessMethod::Hash))
}

/// A relation's database and its number there.
pub(super) type Key = (Option<Oid>, Oid);

pub(super) fn key(entry: &Entry) -> Key {
    (entry.database.as_ref().map(|database| database.oid), entry.oid)
}

pub(super) fn is_invalid(subject: &Subject) -> bool {
    subject.entry().and_then(|entry| entry.index.as_ref()).is_some_and(|index| !index.valid)
}

fn key_of(subject: &Subject) -> Option<Key> {
    subject.entry().map(|entry| key(entry))
}

impl ReportTask {
    pub fn new(input: &Input, targets: &[Target], options: &ReportOptions) -> Self {
        let opened = || targets.iter().filter_map(|it| Some((&it.subject, it.fork.as_ref().ok()?)));
        let mut large: Vec<_> = opened()
            .filter(|(subject, fork)| {
                has_model(subject) && fork.block_count() >= LEAST_MAPPED_BLOCKS
            })
            .map(|(subject, fork)| (fork.block_count(), key_of(subject)))
            .collect();
        large.sort_unstable();
        Self {
            indexes: IndexTask(input.version()),
            tables: TableTask(input.transactions()),
            forks: opened().map(|(subject, fork)| (key_of(subject), Arc::clone(fork))).collect(),
            mapped: large.into_iter().rev().take(options.block_maps).map(|it| it.1).collect(),
        }
    }

    fn rebuild_options(&self, subject: &Subject) -> RebuildOptions {
        let cells = if self.mapped.contains(&key_of(subject)) { MAP_CELLS } else { 0 };
        let mut options = RebuildOptions::new().map_cells(cells);
        let Some(entry) = subject.entry() else { return options };
        if let Some(index) = &entry.index {
            options = options.descriptor(index.descriptor.clone());
        }
        if let Some(rows) = entry.table().and_then(|table| self.planned_rows(table)) {
            options = options.table_rows(rows);
        }
        options.system_catalog(entry.is_system_catalog())
    }

    /// The planner scales the last count by the table's growth. `None` if there has been no count.
    fn planned_rows(&self, table: &Entry) -> Option<u64> {
        let blocks = f64::from(self.forks.get(&Some(key(table)))?.block_count());
        let (rows, pages) = (f64::from(table.estimated_rows), f64::from(table.estimated_pages));
        (rows >= 0.0 && pages > 0.0).then(|| (rows / pages * blocks).round() as u64)
    }
}

impl Task for ReportTask {
    type Fold = AnyFold;
    type Figures = Reading;

    fn plan(&self, subject: &Subject, fork: &Arc<Fork>) -> Result<Arc<Fork>, String> {
        match subject.access_method() {
            _ if subject.kind() != Some(Kind::Index) => self.tables.plan(subject, fork),
            Some(method) if !has_model(subject) && !is_invalid(subject) => {
                Err(format!("the rebuilt size of a {method} index cannot be estimated"))
            }
            _ => self.indexes.plan(subject, fork),
        }
    }

    fn fold(&self, subject: &Subject, fork: &Fork) -> AnyFold {
        let Some(method) = subject.index_method() else {
            return AnyFold::Table(Box::new(self.tables.fold(subject, fork)));
        };
        let (fork, options) = (&self.forks[&key_of(subject)], self.rebuild_options(subject));
        let fold = RebuildFold::new(method, fork, self.indexes.0, &options);
        AnyFold::Index(Box::new(fold.expect("it was not skipped")))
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
            AnyFold::Table(fold) => Some(Reading::Table(fold.finish(fork))),
        }
    }
}

pub(super) enum AnyFold {
    Index(Box<RebuildFold>),
    Table(Box<TableFold>),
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
