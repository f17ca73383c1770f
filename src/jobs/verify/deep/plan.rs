//! Pairs each index with its table, and decides how much of the two can be compared.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use btree_stats::AccessMethod;
use datadir::{DataDir, Database, Entry, Index};
use heapscan::check::TupleRules;
use pagefile::{BlockNumber, Fork, IndexDescriptor};

use super::keys::{IndexKeys, TableKeys};
use crate::jobs::verify::OmittedCheck;
use crate::jobs::verify::passes::Verifier;
use crate::survey::{Target, target};
use crate::{Error, Status};

pub(super) struct TablePlan {
    pub position: usize,
    /// `None` if the table's rows cannot be read.
    pub fork: Option<Arc<Fork>>,
    pub size: u64,
    pub rules: Arc<TupleRules>,
    pub keys: TableKeys,
    pub indexes: Vec<IndexPlan>,
}

impl TablePlan {
    pub fn block_count(&self) -> BlockNumber {
        self.fork.as_ref().map_or(0, |fork| fork.block_count())
    }
}

pub(super) struct IndexPlan {
    pub position: usize,
    pub method: AccessMethod,
    pub descriptor: IndexDescriptor,
    pub keys: IndexKeys,
}

impl Verifier<'_> {
    /// Plans the deep check of all targets. If an index is selected and its table is not, the table
    /// is added as a target that gets a row only if it is damaged.
    pub(super) fn plan(&mut self, dir: &DataDir) -> Result<Vec<TablePlan>, Error> {
        let (mut tables, mut by_path) = (Vec::new(), HashMap::<PathBuf, usize>::new());
        let entries = self.survey.targets.iter().map(|target| target.subject.entry().cloned());
        let entries: Vec<_> = entries.enumerate().filter_map(|(at, it)| Some((at, it?))).collect();
        for (position, entry) in entries.iter().filter(|(_, entry)| entry.kind.is_table()) {
            by_path.extend(entry.path.clone().map(|path| (path, tables.len())));
            tables.push(self.plan_table(dir, *position, entry));
        }
        // Every database has the same definitions for the indexes of shared catalogs.
        let any_database =
            dir.databases(&self.job.scan)?.list.into_iter().find(|it| !it.is_half_dropped);
        for (position, entry) in &entries {
            let Target { subject, fork, .. } = &self.survey.targets[*position];
            // An index that is left out here is reported as skipped, as damaged, or as an omission
            // of the structure check.
            let (Some(index), Some(method), Ok(_)) = (&entry.index, subject.index_method(), fork)
            else {
                continue;
            };
            let Some((table, path)) = entry.table().and_then(|it| Some((it, it.path.clone()?)))
            else {
                let reason = "its table is not in the catalogs";
                self.coverage.omit(subject, OmittedCheck::IndexEntries, reason);
                continue;
            };
            if !index.valid || method == AccessMethod::Other {
                continue;
            }
            let at = *by_path.entry(path).or_insert_with(|| {
                self.survey.targets.push(Target { is_hidden_if_sound: true, ..target(dir, table) });
                tables.push(self.plan_table(dir, self.survey.targets.len() - 1, table));
                tables.len() - 1
            });
            let database = entry.database.as_ref().or(any_database.as_ref());
            let descriptor = self.describe(dir, database, index, method)?;
            let keys = match self.why_not_compared(&tables[at]) {
                Some(reason) => Err(reason),
                None => IndexKeys::new(method, index, &table.columns, &mut tables[at].keys),
            };
            let keys = keys.unwrap_or_else(|reason| {
                let subject = &self.survey.targets[*position].subject;
                self.coverage.omit(subject, OmittedCheck::IndexEntries, reason);
                IndexKeys::NotCompared
            });
            if let Some(reason) = keys.why_incomplete(method, &descriptor) {
                let subject = &self.survey.targets[*position].subject;
                self.coverage.omit(subject, OmittedCheck::KeyValues, reason);
            }
            tables[at].indexes.push(IndexPlan { position: *position, method, descriptor, keys });
        }
        Ok(tables)
    }

    fn plan_table(&mut self, dir: &DataDir, position: usize, entry: &Entry) -> TablePlan {
        let Target { subject, fork, size, .. } = &self.survey.targets[position];
        let mut fork = fork.as_ref().ok().cloned();
        if let Some(reason) = subject.why_not_heap().filter(|_| fork.is_some()) {
            self.coverage.omit(subject, OmittedCheck::Tuples, reason);
            fork = None;
        }
        // In a copy of a running server, the control file and the catalogs may be older or newer
        // than the table, so its tuples are not compared with them.
        let is_unchanged = fork.as_ref().is_some_and(|fork| !fork.may_have_changed());
        let rules = TupleRules {
            columns: (is_unchanged && !entry.columns.is_empty()).then(|| entry.columns.clone()),
            next_xid: is_unchanged.then_some(dir.cluster().control.next_xid),
            frozen_xid: is_unchanged.then_some(entry.frozen_xid),
        };
        let (rules, keys) = (Arc::new(rules), TableKeys::default());
        TablePlan { position, fork, size: *size, rules, keys, indexes: Vec::new() }
    }

    fn why_not_compared(&self, table: &TablePlan) -> Option<&'static str> {
        match self.survey.targets[table.position].fork {
            Err(Status::Damaged(_)) => Some("its table is damaged"),
            _ if table.fork.is_none() => Some("the rows of its table cannot be read"),
            _ => None,
        }
    }

    /// Returns the index's descriptor, with the sort order of each column if it is a B-tree. Damage
    /// in the catalogs that this reads is reported in the rows of those catalogs.
    fn describe(
        &self,
        dir: &DataDir,
        database: Option<&Arc<Database>>,
        index: &Index,
        method: AccessMethod,
    ) -> Result<IndexDescriptor, Error> {
        let mut descriptor = index.descriptor.clone();
        if let Some(database) = database.filter(|_| method == AccessMethod::Btree) {
            dir.resolve_orders(database, &mut descriptor, &self.job.scan)?;
        }
        Ok(descriptor)
    }
}
