//! Selects the relations to read, and assembles the report.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use btree_stats::{IndexStats, PageOwner, Rebuild};
use datadir::{Columns, DataDir, Entry, Kind};
use pagefile::ProblemKind;

use super::advice::{Action, Advice};
use super::advisor::Advisor;
use super::read::{self, ScanResults};
use super::task::ScannedTable;
use super::{
    Key, ReportOptions, has_model, is_invalid, key, key_of, owning_table, redundant, statement,
};
use crate::input::Source;
use crate::survey::{self, Survey, Target, Wanted};
use crate::{Error, Job, Report, Row, Status, Subject, Warning, WarningKind, warnings};

const NO_CATALOGS_WARNING: &str = "a single file does not show the index's definition or its \
    table's dead rows, so the estimate assumes the default fillfactor, no unique constraint and a \
    vacuumed table; for exact figures, name the data directory and the index";

impl Job<'_> {
    /// Estimates the space that `REINDEX` would reclaim from each B-tree, hash and GIN index, and
    /// that `VACUUM FULL` would reclaim from each table. Every row has figures. Indexes come first,
    /// in descending order of reclaimable bytes.
    ///
    /// An index's table is read even if it was not selected, because only the table shows which
    /// rows are dead. The owner of a selected TOAST table is read too.
    ///
    /// # Errors
    /// As for [any job](Job).
    pub fn report(&self, options: &ReportOptions) -> Result<Report<Advice>, Error> {
        let mut survey = Survey::<()>::new(self, self.wanted_in_report()?, Columns::All)?;
        survey.targets.retain(|target| target.subject.kind() != Some(Kind::Sequence));
        let selected: HashSet<_> = survey.targets.iter().map(|it| key_of(&it.subject)).collect();
        if let Source::Cluster(dir) = &self.input.source {
            add_needed_tables(dir, &mut survey.targets, selected.clone());
        }
        let ScanResults { tables, mut indexes } =
            read::read(self, &mut survey, options.block_maps, read::BATCH_BYTES)?;
        let mut report = survey.finish_with(|_, target| {
            let key = key_of(&target.subject);
            (tables.contains_key(&key) || indexes.contains_key(&key)).then_some(())
        });

        let entries = || report.rows.iter().filter_map(|row| row.subject.entry());
        let toast_tables = entries().filter(|it| it.kind == Kind::Toast);
        let toast_tables: HashMap<_, _> =
            toast_tables.filter_map(|it| Some((key(it.toast_of()?), key(it)))).collect();
        let damaged = report.rows.iter().filter(|row| matches!(row.status, Status::Damaged(_)));
        let damaged: HashSet<_> = damaged.map(|row| key_of(&row.subject)).collect();
        report.add_warnings(warnings_about(&report, &tables, &selected));
        report.rows.retain(|row| selected.contains(&key_of(&row.subject)));
        let duplicates = match &self.input.source {
            Source::Cluster(dir) => {
                let sound = report.rows.iter().filter(|it| !damaged.contains(&key_of(&it.subject)));
                let all = sound.filter_map(|row| row.subject.entry()).chain(&report.partitioned);
                redundant::find(dir, all, &self.scan)?
            }
            Source::File(_) => HashMap::new(),
        };

        let block_size = self.input.layout().block_size() as u64;
        let mut advisor = Advisor { options, block_size, tables, toast_tables };
        let mut report = report.map(|subject, size, was_read| {
            let (own, entry) = (key_of(subject), subject.entry());
            let advice = was_read.and_then(|()| match indexes.remove(&own) {
                Some(mut rebuild) => {
                    if self.is_partly_replayed(subject) {
                        allow_for_skipped_records(&mut rebuild, block_size);
                    }
                    let table = entry.and_then(|it| it.table());
                    let may_rebuild = table.is_none_or(|it| !damaged.contains(&key(it)));
                    Some(advisor.advise_index(subject, size, *rebuild, may_rebuild))
                }
                None => {
                    let toast = advisor.toast_tables.get(&own);
                    let may_rewrite = toast.is_none_or(|it| !damaged.contains(it));
                    let mut advice = advisor.advise_table(subject, may_rewrite)?;
                    if let Some(estimate) = &mut advice.rewrite {
                        estimate.approximate |= self.is_partly_replayed(subject);
                    }
                    Some(advice)
                }
            });
            let mut advice = advice.unwrap_or_default();
            if let Some(entry) = entry {
                advice.duplicate_of = duplicates.get(&key(statement::root_index(entry))).cloned();
                if is_invalid(subject) {
                    advice.action = Action::Review;
                }
                statement::add_to(&mut advice, entry);
            }
            Some(advice)
        });
        add_indexes_to_rewrites(&mut report.rows);
        let reclaimable =
            |row: &Row<Advice>| Some(row.figures.as_ref()?.index.as_ref()?.reclaimable_bytes);
        report.rows.sort_by_key(|row| Reverse(reclaimable(row)));
        Ok(report)
    }

    /// Returns the kinds of relation to read. If the first page of a single file is too damaged to
    /// show its kind, the file is treated as an index.
    fn wanted_in_report(&self) -> Result<Wanted, Error> {
        let Source::File(file) = &self.input.source else { return Ok(Wanted::All) };
        let is_table = PageOwner::read(file, &self.scan)? == Some(PageOwner::Table);
        Ok(if is_table { Wanted::Tables } else { Wanted::Indexes })
    }

    /// Returns whether WAL replay skipped some of the relation's records.
    fn is_partly_replayed(&self, subject: &Subject) -> bool {
        let Source::Cluster(dir) = &self.input.source else { return false };
        subject.path().is_some_and(|path| dir.recovery().is_partial(path))
    }
}

/// Corrects the estimate for an index of which WAL replay skipped some records.
///
/// Replay keeps a GIN metapage exact, but does not fill new pages of the pending list. Those pages
/// look unused although they hold keys, so they must not be counted as bloat.
fn allow_for_skipped_records(rebuild: &mut Rebuild, block_size: u64) {
    rebuild.approximate = true;
    if let IndexStats::Gin(stats) = &rebuild.stats {
        let pending_bytes = u64::from(stats.pending_pages) * block_size;
        let unfilled_bytes = pending_bytes.min(rebuild.waste.deleted_pages);
        rebuild.rebuilt_size += unfilled_bytes;
        rebuild.waste.deleted_pages -= unfilled_bytes;
    }
}

/// Adds the tables that the estimates depend on: the table of each index that has a model, and the
/// owner of each TOAST table.
fn add_needed_tables(dir: &DataDir, targets: &mut Vec<Target>, mut known: HashSet<Key>) {
    let needed = |Target { subject, .. }: &Target| {
        let entry = subject.entry()?;
        match entry.kind {
            Kind::Toast => entry.toast_of().cloned(),
            _ if has_model(subject) && !is_invalid(subject) => entry.table().cloned(),
            _ => None,
        }
    };
    let tables: Vec<Arc<Entry>> =
        targets.iter().filter(|it| it.fork.is_ok()).filter_map(needed).collect();
    let tables = tables.iter().filter(|table| known.insert(key(table)));
    targets.extend(tables.map(|it| survey::target(dir, it)));
}

fn warnings_about(
    report: &Report<()>,
    tables: &HashMap<Key, Box<ScannedTable>>,
    selected: &HashSet<Key>,
) -> Vec<Warning> {
    let mut all = Vec::new();
    for index in
        report.partitioned.iter().filter(|it| it.index.as_ref().is_some_and(|it| !it.valid))
    {
        let message = format!(
            "{index} is an invalid partitioned index: some partition has no valid index attached"
        );
        all.push(Warning::new(WarningKind::InvalidPartitionedIndex, message));
    }
    for Row { subject, status, .. } in &report.rows {
        if let (Some(kind), Status::Damaged(problems)) = (subject.kind(), status)
            && kind.is_table()
        {
            let prefix = format!("{subject} is damaged, so no rebuild of its indexes is advised: ");
            all.extend(warnings::of_damage(&prefix, problems));
        }
        if let Some(table) = tables.get(&key_of(subject))
            && table.unknown_pages > 0
            && !table.may_have_changed
        {
            let message = format!(
                "{subject} may be damaged: the HOT chains on {} of its pages cannot be followed, so \
                 the estimates treat all rows there as live; verify it before you follow the advice",
                table.unknown_pages
            );
            all.push(Warning::new(WarningKind::Doubt(ProblemKind::Tuple), message));
        }
        match subject.entry() {
            None if has_model(subject) => {
                all.push(Warning::new(WarningKind::NoCatalogs, NO_CATALOGS_WARNING))
            }
            Some(entry) if selected.contains(&key(entry)) => {
                all.extend(warning_about_children(entry, selected))
            }
            _ => {}
        }
    }
    all
}

/// Warns if tables that inherit from `parent` were not selected. Such a parent, for example a
/// TimescaleDB hypertable, is often empty, so the report would wrongly suggest that it has no
/// bloat.
fn warning_about_children(parent: &Entry, selected: &HashSet<Key>) -> Option<Warning> {
    let (database, _) = key(parent);
    let mut unselected =
        parent.children.iter().filter(|(oid, _)| !selected.contains(&(database, *oid)));
    let ((_, first), others) = (unselected.next()?, unselected.count());
    let which = match others {
        0 => format!("{first} inherits from {parent} and was"),
        _ => format!("{first} and {others} more inherit from {parent} and were"),
    };
    let message = format!(
        "{which} not selected; a pattern selects a table's partitions but not the tables that \
         inherit from it, so add a pattern for those"
    );
    Some(Warning::new(WarningKind::ChildrenNotSelected, message))
}

/// Sets `other_index_bytes`. A rewrite rebuilds all indexes of its table, including those that are
/// not worth rebuilding by themselves.
fn add_indexes_to_rewrites(rows: &mut [Row<Advice>]) {
    let mut by_table = HashMap::<Key, i64>::new();
    for row in &*rows {
        if let Some(index) = row.figures.as_ref().and_then(|it| it.index.as_ref())
            && let Some(table) = row.subject.entry().and_then(|it| owning_table(it))
            && !index.is_worthwhile
        {
            *by_table.entry(table).or_default() += row.size as i64 - index.rebuilt_size as i64;
        }
    }
    for row in rows {
        if let Some(estimate) = row.figures.as_mut().and_then(|it| it.rewrite.as_mut())
            && estimate.recommended_bytes > 0
        {
            estimate.other_index_bytes = by_table.get(&key_of(&row.subject)).copied().unwrap_or(0);
        }
    }
}
