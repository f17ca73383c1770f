//! Reading the indexes and their tables, and giving each its advice.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use btree_stats::PageOwner;
use datadir::{Columns, DataDir, Kind};
use heapscan::TableStats;

use super::advice::{Action, Advice, TableSpace};
use super::evidence::Evidence;
use super::options::ReportOptions;
use super::script;
use super::task::{Key, Reading, ReportTask, has_model, is_invalid, key};
use crate::input::Source;
use crate::survey::{self, Survey, Target, Wanted};
use crate::{Error, Job, Report, Row, Status, Subject, Warning, WarningKind, warnings};

const NO_CATALOG: &str = "a file alone shows neither its index's definition nor its table's dead \
    rows: assuming the default fillfactor, no unique constraint and a vacuumed table; for exact \
    figures, name the data directory and the index";

impl Job<'_> {
    /// What `REINDEX` would give back of each B-tree and hash index, and the dead and free space of
    /// each table. Every row has figures, and the greatest gain comes first.
    ///
    /// An index's table is read even if it was not selected, as only the table shows dead rows.
    ///
    /// # Errors
    /// As for [any job](Job).
    pub fn report(&self, options: &ReportOptions) -> Result<Report<Advice>, Error> {
        let mut survey = Survey::new(self, self.wanted_in_report()?, Columns::OfIndexes)?;
        survey.targets.retain(|target| target.subject.kind() != Some(Kind::Sequence));
        let unselected = match &self.input.source {
            Source::Cluster(dir) => add_tables_of_indexes(dir, &mut survey.targets),
            Source::File(_) => HashSet::new(),
        };
        let task = ReportTask::new(self.input, &survey.targets, options);
        let mut report = survey.run(self, &task)?;
        report.add_warnings(warnings::of_transactions(&task.tables.0));
        if report.rows.iter().any(|row| row.subject.entry().is_none() && has_model(&row.subject)) {
            report.warn(WarningKind::NoCatalogs, NO_CATALOG);
        }

        let invalid =
            report.partitioned.iter().filter(|it| it.index.as_ref().is_some_and(|it| !it.valid));
        let mut noticed = Vec::from_iter(invalid.map(|index| {
            let message = format!(
                "{index} is an invalid partitioned index: some partition has no valid one attached"
            );
            Warning::new(WarningKind::InvalidPartitionedIndex, message)
        }));

        let tables = Tables::of(&report.rows);
        report.rows.retain(|row| {
            let is_extra = row.subject.entry().is_some_and(|it| unselected.contains(&key(it)));
            if let (Some(kind), Status::Damaged(problems)) = (row.subject.kind(), &row.status)
                && kind.is_table()
            {
                let prefix = format!(
                    "{} is damaged, so no rebuild of its indexes is advised: ",
                    row.subject
                );
                noticed.extend(warnings::of_damage(&prefix, problems));
            }
            !is_extra
        });
        report.add_warnings(noticed);
        let block_size = self.input.layout().block_size() as u64;
        let mut report = report.map(|subject, size, reading| {
            let mut advice = match reading {
                Some(Reading::Index(rebuild)) => {
                    tables.evidence(subject, size, block_size).advise(*rebuild, options)
                }
                Some(Reading::Table(stats)) => tables.describe(subject, stats),
                None if is_invalid(subject) => {
                    Advice { action: Action::Review, ..Advice::default() }
                }
                None => Advice::default(),
            };
            if let Some(entry) = subject.entry() {
                advice.statements = script::statements(entry, &advice);
            }
            Some(advice)
        });
        let gain =
            |row: &Row<Advice>| Some(row.figures.as_ref()?.index.as_ref()?.reclaimable_bytes);
        report.rows.sort_by_key(|row| Reverse(gain(row)));
        Ok(report)
    }

    /// A file whose first page is too damaged to tell is taken for an index.
    fn wanted_in_report(&self) -> Result<Wanted, Error> {
        let Source::File(file) = &self.input.source else { return Ok(Wanted::All) };
        let is_table = PageOwner::read(file, &self.scan)? == Some(PageOwner::Table);
        Ok(if is_table { Wanted::Tables } else { Wanted::Indexes })
    }
}

/// Returns those that it added.
fn add_tables_of_indexes(dir: &DataDir, targets: &mut Vec<Target>) -> HashSet<Key> {
    let selected: HashSet<_> =
        targets.iter().filter_map(|it| Some(key(it.subject.entry()?))).collect();
    let mut added = HashSet::new();
    let tables: Vec<_> = targets
        .iter()
        .filter(|it| it.fork.is_ok() && has_model(&it.subject) && !is_invalid(&it.subject))
        .filter_map(|index| index.subject.entry()?.table())
        .filter(|table| !selected.contains(&key(table)) && added.insert(key(table)))
        .map(|table| survey::target(dir, table))
        .collect();
    targets.extend(tables);
    added
}

/// The tables that were read.
#[derive(Default)]
struct Tables {
    stats: HashMap<Key, TableStats>,
    /// By the owner.
    toast: HashMap<Key, TableStats>,
    damaged: HashSet<Key>,
}

impl Tables {
    fn of(rows: &[Row<Reading>]) -> Self {
        let mut tables = Self::default();
        for row in rows {
            if let (Some(entry), Status::Damaged(_)) = (row.subject.entry(), &row.status) {
                tables.damaged.insert(key(entry));
            }
            if let (Some(entry), Some(Reading::Table(stats))) = (row.subject.entry(), &row.figures)
            {
                tables.stats.insert(key(entry), *stats);
                tables.toast.extend(entry.toast_of().map(|owner| (key(owner), *stats)));
            }
        }
        tables
    }

    fn evidence(&self, index: &Subject, size: u64, block_size: u64) -> Evidence<'_> {
        let entry = index.entry();
        let definition = entry.and_then(|entry| entry.index.as_ref());
        let table = entry.and_then(|entry| entry.table()).map(|table| key(table));
        Evidence {
            size,
            block_size,
            is_partial: definition.is_some_and(|index| index.descriptor.partial),
            table: table.and_then(|table| self.stats.get(&table)),
            is_table_damaged: table.is_some_and(|table| self.damaged.contains(&table)),
        }
    }

    fn describe(&self, table: &Subject, stats: TableStats) -> Advice {
        let mut space = TableSpace::default();
        let toast = table.entry().and_then(|entry| self.toast.get(&key(entry)));
        [&stats].into_iter().chain(toast).for_each(|part| space.add(part));
        let with_toast = Some(space).filter(|_| table.kind() != Some(Kind::Toast));
        Advice { table: Some(stats), with_toast, ..Advice::default() }
    }
}
