//! Pairs each index with its table, and decides how much of the two can be compared.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use btree_stats::AccessMethod;
use datadir::{DataDir, Entry, Kind};
use pagefile::format::xact::precedes;
use pagefile::{BlockNumber, Fork};

use super::keys::{IndexKeys, TableKeys};
use super::toast::ToastRole;
use crate::plan::prepared::PendingDeletes;
use crate::plan::{Plan, Target};
use crate::verify::heap::TupleRules;
use crate::verify::index::{EntryCheck, KeyRules, Question};
use crate::verify::verdict::{Coverage, OmittedCheck};
use crate::{Error, Status, Subject, warnings};

pub(super) struct TablePlan {
    /// The position of the table's target.
    pub position: usize,
    pub subject: Subject,
    /// `None` if the table's rows cannot be read.
    pub fork: Option<Arc<Fork>>,
    /// Whether a prepared transaction has given the table a new file. `ATExecSetTableSpace` keeps
    /// the indexes, so their entries can point to rows that only the new file has.
    pub is_replaced: bool,
    pub rules: TupleRules,
    pub keys: TableKeys,
    pub indexes: Vec<IndexPlan>,
    /// The number of its TOAST table among the planned tables.
    pub toast: Option<usize>,
    /// Whether it is read only for the sake of an index.
    pub is_hidden: bool,
}

/// An index whose entries can be read.
pub(super) struct IndexPlan {
    pub position: usize,
    pub subject: Subject,
    pub fork: Arc<Fork>,
    pub keys: IndexKeys,
    /// This is `None` for a GIN index.
    pub check: Option<EntryCheck>,
    /// For a unique index: its keys, and whether its NULLs are equal.
    pub unique: Option<(Arc<KeyRules>, bool)>,
    /// How the collation libraries of this machine may differ from the server's.
    pub other_libraries: Vec<String>,
}

impl TablePlan {
    fn new(
        dir: &DataDir,
        position: usize,
        target: &Target,
        entry: &Entry,
        coverage: &Coverage,
    ) -> Self {
        let (subject, mut fork) = (target.subject.clone(), target.fork.as_ref().ok().cloned());
        if let Some(reason) = subject.why_not_heap().filter(|_| fork.is_some()) {
            coverage.omit(&subject, OmittedCheck::Tuples, reason);
            fork = None;
        }
        // Unless the table is exact, the control file and the catalogs may be older or newer than
        // it is, so its tuples are not compared with them.
        let is_exact = fork.as_ref().is_some_and(|fork| fork.trust().is_exact());
        let control = &dir.cluster().control;
        let oldest_multi = match (control.recovery.oldest_multi, entry.min_multixact) {
            (of_cluster, own @ 1..) if precedes(of_cluster, own) => own,
            (of_cluster, _) => of_cluster,
        };
        let rules = TupleRules {
            multixacts: is_exact.then_some(oldest_multi..control.next_multi),
            columns: (is_exact && !entry.columns.is_empty()).then(|| entry.columns.clone()),
            next_xid: is_exact.then_some(control.next_xid),
            frozen_xid: is_exact.then_some(entry.frozen_xid),
        };
        Self {
            position,
            subject,
            fork,
            is_replaced: false,
            rules,
            keys: TableKeys::default(),
            indexes: Vec::new(),
            toast: None,
            is_hidden: target.is_hidden_if_sound,
        }
    }

    /// Returns `None` unless the table is exact.
    pub fn toast_role(&self) -> Option<ToastRole<'_>> {
        let (entry, columns) = (self.subject.entry()?, self.rules.columns.as_ref()?);
        Some(match entry.kind {
            Kind::Toast => ToastRole::Chunks(entry.oid),
            _ => ToastRole::Owner(columns, entry.toast_oid),
        })
    }

    pub fn block_count(&self) -> BlockNumber {
        self.fork.as_ref().map_or(0, |fork| fork.block_count())
    }
}

/// Plans the deep check of all targets. If an index is selected and its table is not, the table is
/// added as a target that gets a row only if it is damaged.
pub(super) fn plan_tables(
    plan: &Plan<'_>,
    dir: &DataDir,
    targets: &mut Vec<Target>,
    coverage: &Coverage,
) -> Result<Vec<TablePlan>, Error> {
    let (mut tables, mut by_path) = (Vec::new(), HashMap::<PathBuf, usize>::new());
    let entries =
        targets.iter().enumerate().filter_map(|(at, it)| Some((at, it.subject.entry()?.clone())));
    let entries: Vec<_> = entries.collect();
    for (position, entry) in entries.iter().filter(|(_, entry)| entry.kind.is_table()) {
        by_path.extend(entry.path.clone().map(|path| (path, tables.len())));
        tables.push(TablePlan::new(dir, *position, &targets[*position], entry, coverage));
    }
    let any_database = plan.any_database(dir)?;
    let pending = PendingDeletes::read(dir);
    for &(position, ref entry) in &entries {
        let subject = targets[position].subject.clone();
        // An index that is left out here is reported as skipped, as damaged, or as an omission of
        // the structure check.
        let (Some(index), Some(method), Ok(fork)) =
            (&entry.index, subject.index_method(), targets[position].fork.clone())
        else {
            continue;
        };
        let Some((table, path)) = entry.table().and_then(|it| Some((it, it.path.clone()?))) else {
            coverage.omit(&subject, OmittedCheck::IndexEntries, "its table is not in the catalogs");
            continue;
        };
        if !index.valid || method == AccessMethod::Other {
            continue;
        }
        let at = *by_path.entry(path).or_insert_with(|| {
            let target = Target { is_hidden_if_sound: true, ..Target::of(dir, table) };
            tables.push(TablePlan::new(dir, targets.len(), &target, table, coverage));
            targets.push(target);
            tables.len() - 1
        });
        let (owner, mut descriptor) = (&mut tables[at], index.descriptor.clone());
        // Damage in the catalogs that this reads is reported in the rows of those catalogs.
        if let (Some(database), AccessMethod::Btree) =
            (entry.database.as_ref().or(any_database.as_ref()), method)
        {
            dir.resolve_orders(database, &mut descriptor, &plan.scan)?;
        }
        owner.is_replaced = pending.contains(table);
        let keys = match targets[owner.position].fork {
            Err(Status::Damaged(_)) => Err("its table is damaged"),
            _ if owner.fork.is_none() => Err("the rows of its table cannot be read"),
            _ if owner.is_replaced => {
                Err("a prepared transaction has dropped, moved or rewritten its table")
            }
            _ if pending.contains(entry) => {
                Err("a prepared transaction has dropped, moved or rebuilt it")
            }
            _ => IndexKeys::new(method, index, &table.columns, &mut owner.keys),
        };
        let keys = keys.unwrap_or_else(|reason| {
            coverage.omit(&subject, OmittedCheck::IndexEntries, reason);
            IndexKeys::NotCompared
        });
        if let Some(reason) = keys.why_incomplete(method, &descriptor) {
            coverage.omit(&subject, OmittedCheck::KeyValues, reason);
        }
        let (mut check, mut unique) = (None, None);
        if method == AccessMethod::Btree {
            let rules = Arc::new(KeyRules::new(&descriptor, plan.libraries, Question::IsDamaged));
            rules
                .unknown_order()
                .inspect(|why| coverage.omit(&subject, OmittedCheck::KeyOrder, why));
            check = Some(EntryCheck::of_btree(&rules, &plan.scratch));
            unique = rules.is_unique.then_some((rules, index.nulls_not_distinct));
        }
        let check = check.or_else(|| EntryCheck::new(method, &descriptor, &plan.scratch));
        if check.is_some() || method == AccessMethod::Gin {
            let other_libraries = warnings::other_libraries(&descriptor, plan.libraries);
            owner.indexes.push(IndexPlan {
                position,
                subject,
                fork,
                keys,
                check,
                unique,
                other_libraries,
            });
        }
    }
    for at in 0..tables.len() {
        let owner =
            tables[at].subject.entry().and_then(|it| by_path.get(it.toast_of()?.path.as_ref()?));
        if let Some(&owner) = owner {
            tables[owner].toast = Some(at);
        }
    }
    Ok(tables)
}
