//! Choosing what to read, and giving each relation its advice.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use btree_stats::PageOwner;
use datadir::{Columns, DataDir, Entry, Kind};

use super::advice::{Action, Advice};
use super::evidence::{Evidence, rewritten_with};
use super::options::ReportOptions;
use super::read::{self, Readings};
use super::task::{Key, has_model, is_invalid, key, key_of};
use super::{redundant, statement};
use crate::input::Source;
use crate::survey::{self, Survey, Target, Wanted};
use crate::{Error, Job, Report, Row, Status, Subject, Warning, WarningKind, warnings};

const NO_CATALOG: &str = "a file alone shows neither its index's definition nor its table's dead \
    rows: assuming the default fillfactor, no unique constraint and a vacuumed table; for exact \
    figures, name the data directory and the index";

impl Job<'_> {
    /// What `REINDEX` would reclaim from each B-tree, hash and GIN index, and `VACUUM FULL` from each
    /// table. Every row has figures. Indexes come first, with the greatest gain at the top.
    ///
    /// An index's table is read even if it was not selected, as only the table shows dead rows. So
    /// is the table that a TOAST table serves.
    ///
    /// # Errors
    /// As for [any job](Job).
    pub fn report(&self, options: &ReportOptions) -> Result<Report<Advice>, Error> {
        let mut survey = Survey::<()>::new(self, self.wanted_in_report()?, Columns::All)?;
        survey.targets.retain(|target| target.subject.kind() != Some(Kind::Sequence));
        let selected: HashSet<_> = survey.targets.iter().map(|it| key_of(&it.subject)).collect();
        if let Source::Cluster(dir) = &self.input.source {
            add_tables_that_are_needed(dir, &mut survey.targets, selected.clone());
        }
        let Readings { tables, mut indexes } =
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
        report.add_warnings(warnings_about(&report, &selected));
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
        let mut evidence = Evidence { options, block_size, tables, toast_tables };
        let mut report = report.map(|subject, size, was_read| {
            let (own, entry) = (key_of(subject), subject.entry());
            let advice = was_read.and_then(|()| match indexes.remove(&own) {
                Some(mut rebuild) => {
                    rebuild.approximate |= self.is_partly_replayed(subject);
                    let table = entry.and_then(|it| it.table());
                    let may_rebuild = table.is_none_or(|it| !damaged.contains(&key(it)));
                    Some(evidence.advise_index(subject, size, *rebuild, may_rebuild))
                }
                None => {
                    let toast = evidence.toast_tables.get(&own);
                    let may_rewrite = toast.is_none_or(|it| !damaged.contains(it));
                    evidence.advise_table(subject, may_rewrite)
                }
            });
            let mut advice = advice.unwrap_or_default();
            if let Some(entry) = entry {
                advice.duplicate_of = duplicates.get(&key(statement::topmost(entry))).cloned();
                if is_invalid(subject)
                    || (advice.duplicate_of.is_some() && advice.action == Action::None)
                {
                    advice.action = Action::Review;
                }
                statement::add_to(&mut advice, entry);
            }
            Some(advice)
        });
        add_indexes_to_rewrites(&mut report.rows);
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

    /// Whether WAL replay left out some of the relation's records.
    fn is_partly_replayed(&self, subject: &Subject) -> bool {
        let Source::Cluster(dir) = &self.input.source else { return false };
        subject.path().is_some_and(|path| dir.recovery().is_partial(path))
    }
}

/// Adds the table of each index that has a model, and the table that each TOAST table serves.
fn add_tables_that_are_needed(dir: &DataDir, targets: &mut Vec<Target>, mut known: HashSet<Key>) {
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

fn warnings_about(report: &Report<()>, selected: &HashSet<Key>) -> Vec<Warning> {
    let mut all = Vec::new();
    for index in
        report.partitioned.iter().filter(|it| it.index.as_ref().is_some_and(|it| !it.valid))
    {
        let message = format!(
            "{index} is an invalid partitioned index: some partition has no valid one attached"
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
        match subject.entry() {
            None if has_model(subject) => {
                all.push(Warning::new(WarningKind::NoCatalogs, NO_CATALOG))
            }
            Some(entry) if selected.contains(&key(entry)) => {
                all.extend(of_children(entry, selected))
            }
            _ => {}
        }
    }
    all
}

/// A table that others inherit from is often empty itself, as a TimescaleDB hypertable is.
fn of_children(parent: &Entry, selected: &HashSet<Key>) -> Option<Warning> {
    let (database, _) = key(parent);
    let mut left_out =
        parent.children.iter().filter(|(oid, _)| !selected.contains(&(database, *oid)));
    let ((_, first), others) = (left_out.next()?, left_out.count());
    let which = match others {
        0 => format!("{first} inherits from {parent} and was"),
        _ => format!("{first} and {others} more inherit from {parent} and were"),
    };
    let message = format!(
        "{which} not selected; only partitions come with their parent, so add a pattern to include such tables"
    );
    Some(Warning::new(WarningKind::ChildrenNotSelected, message))
}

/// A rewrite rebuilds all of its table's indexes, even those whose own gain is too small for advice.
fn add_indexes_to_rewrites(rows: &mut [Row<Advice>]) {
    let mut by_table = HashMap::<Key, i64>::new();
    for row in &*rows {
        if let Some(index) = row.figures.as_ref().and_then(|it| it.index.as_ref())
            && let Some(table) = row.subject.entry().and_then(|it| rewritten_with(it))
            && !index.is_worthwhile
        {
            *by_table.entry(table).or_default() += row.size as i64 - index.rebuilt_size as i64;
        }
    }
    for row in rows {
        if let Some(gain) = row.figures.as_mut().and_then(|it| it.rewrite.as_mut())
            && gain.recommended_bytes > 0
        {
            gain.other_index_bytes = by_table.get(&key_of(&row.subject)).copied().unwrap_or(0);
        }
    }
}
