//! Turns the estimates into advice.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use btree_stats::{IndexStats, Rebuild};
use datadir::{Entry, Kind};
use pagefile::{ProblemKind, Trust, Unverified, two_decimals};

use super::advice::{Action, Advice, IndexGain, ReportOptions, TableGain, TableSpace, WasteCause};
use super::key::{RelationId, has_model, is_invalid, key, key_of, owning_table};
use super::loss::{LossSign, LossSigns};
use super::redundant;
use super::statement::{Statement, StatementKind, root_index};
use super::table::ScannedTable;
use crate::plan::Plan;
use crate::{Error, Report, Row, Status, Subject, Warning, WarningKind, warnings};

const NO_CATALOGS_WARNING: &str = "a single file does not show the index's definition or its \
    table's dead rows, so the estimate assumes the default fillfactor, no unique constraint and a \
    vacuumed table; for exact figures, name the data directory and the index";
/// An estimate is approximate if the state of more than this share of a table's rows or pages is
/// unknown.
const MAX_UNKNOWN_SHARE: f64 = 0.01;
/// If at least this share of a table's pages has unknown rows, only `VACUUM` can show how much
/// bloat its indexes have.
const VACUUM_FIRST_SHARE: f64 = 0.10;

/// After random inserts, leaf pages are about 69% (ln 2) full, and about half of them are out of
/// order in the file. These limits, in percent, recognize such an index.
const RANDOM_DENSITY: RangeInclusive<f64> = 60.0..=80.0;
const MIN_RANDOM_FRAGMENTATION: f64 = 25.0;

/// Gives advice on one relation at a time, using the tables that were scanned.
pub(super) struct Advisor<'a> {
    pub options: &'a ReportOptions,
    pub block_size: u64,
    pub tables: HashMap<RelationId, Box<ScannedTable>>,
    /// Maps each table to its TOAST table.
    pub toast_tables: HashMap<RelationId, RelationId>,
}

impl Advisor<'_> {
    /// With a `sign` of loss in its table, the index gets no advice. That includes `VACUUM`, which
    /// also removes entries.
    pub fn advise_index(
        &self,
        index: &Subject,
        size: u64,
        rebuild: Rebuild,
        sign: Option<LossSign>,
    ) -> Advice {
        let table = index.entry().and_then(|it| self.tables.get(&key(it.table()?)));
        let reclaimable = size.saturating_sub(rebuild.rebuilt_size);
        let is_bloated = self.passes_thresholds(reclaimable, size);
        let is_worthwhile = is_bloated && sign.is_none();
        // The model has kept every entry that points to a page with unknown rows. Check whether the
        // index would be worth rebuilding if those entries were dead as often as the table's rows.
        let may_hide_bloat = table.is_some_and(|table| {
            let hidden = (rebuild.rebuilt_size as f64 * table.dead_share()) as u64;
            table.trust.is_exact()
                && self.unknown_share(table) >= VACUUM_FIRST_SHARE
                && self.passes_thresholds(reclaimable + hidden, size)
        });
        let action = match is_worthwhile {
            _ if may_hide_bloat && sign.is_none() => Action::VacuumFirst,
            true => Action::Reindex,
            false => Action::None,
        };
        let cause = (reclaimable > 0).then(|| main_cause(&rebuild));
        let index = IndexGain {
            stats: rebuild.stats,
            rebuilt_size: rebuild.rebuilt_size,
            reclaimable_bytes: reclaimable,
            reclaimable_percent: percent(reclaimable, size),
            is_worthwhile,
            approximate: rebuild.approximate || table.is_none_or(|it| self.is_uncertain(it)),
            cause,
            grows_back: cause == Some(WasteCause::SparseLeaves) && looks_random(&rebuild.stats),
            map: rebuild.map.map(Box::new),
            needs_analyze: rebuild.needs_analyze,
        };
        let withheld = sign.filter(|_| is_bloated || may_hide_bloat);
        Advice { action, index: Some(index), withheld, ..Advice::default() }
    }

    /// With a `sign` of loss, the table gets its estimates but no advice.
    pub fn advise_table(&mut self, table: &Subject, sign: Option<LossSign>) -> Option<Advice> {
        let map = self.tables.get_mut(&key_of(table))?.map.take().map(Box::new);
        let scanned = &self.tables[&key_of(table)];
        let mut advice = Advice { table: Some(scanned.stats), ..Advice::default() };
        let size = scanned.stats.table_len;
        if table.kind() == Some(Kind::Toast) {
            let owner = table.entry().and_then(|it| self.tables.get(&key(it.toast_of()?)));
            advice.rewrite = owner.map(|owner| {
                let (rewritten_size, approximate) = self.rewritten_toast_size(owner, scanned);
                TableGain::new(size, rewritten_size, approximate, map)
            });
            return Some(advice);
        }

        let (rewritten_size, approximate) = self.rewritten_size(scanned);
        let mut estimate = TableGain::new(size, rewritten_size, approximate, map);
        let (mut space, mut rewritten_with_toast) = (TableSpace::default(), rewritten_size);
        space.add(&scanned.stats);
        if let Some(toast) =
            self.toast_tables.get(&key_of(table)).and_then(|it| self.tables.get(it))
        {
            let (rewritten_size, approximate) = self.rewritten_toast_size(scanned, toast);
            space.add(&toast.stats);
            rewritten_with_toast += rewritten_size;
            estimate.approximate |= approximate;
        }
        let reclaimable = space.size.saturating_sub(rewritten_with_toast);
        estimate.rewritten_size_with_toast = Some(rewritten_with_toast);
        if self.passes_thresholds(reclaimable, space.size) {
            advice.withheld = sign;
            if sign.is_none() {
                (advice.action, estimate.recommended_bytes) = (Action::Rewrite, reclaimable);
            }
        }
        Some(Advice { with_toast: Some(space), rewrite: Some(estimate), ..advice })
    }

    /// Returns the table's size in bytes after a rewrite, and whether that size is approximate.
    ///
    /// Three kinds of page are assumed to stay as they are: a page whose rows are unknown, a page
    /// of zeros that a running server may not have written yet, and a page of zeros below the last
    /// used page, which may have held rows.
    fn rewritten_size(&self, table: &ScannedTable) -> (u64, bool) {
        let zero_pages =
            if table.trust.is_exact() { table.inner_zero_pages() } else { table.stats.zero_pages };
        let pages = table.rewritten.pages + table.unknown_pages + zero_pages;
        let is_approximate = table.rewritten.approximate
            || self.is_uncertain(table)
            || zero_pages as f64 > pages as f64 * MAX_UNKNOWN_SHARE;
        (pages * self.block_size, is_approximate)
    }

    /// Like [`Self::rewritten_size`], for a TOAST table. A rewrite copies the values that the
    /// owner's live rows point to, so the size is computed from those pointers.
    fn rewritten_toast_size(&self, owner: &ScannedTable, toast: &ScannedTable) -> (u64, bool) {
        let by_pointers = owner.rewritten.toast_pages * self.block_size;
        let (_, is_owner_approximate) = self.rewritten_size(owner);
        let kept_pages = owner.unknown_pages + owner.inner_zero_pages() + toast.inner_zero_pages();
        if !is_owner_approximate && kept_pages == 0 && owner.trust.is_exact() {
            return (by_pointers, false);
        }
        // Some pointers may not have been seen, so assume that every live chunk stays, and every
        // page of zeros among the chunks.
        let (by_chunks, are_chunks_approximate) = self.rewritten_size(toast);
        let sizes_differ = by_chunks as f64 > by_pointers as f64 * (1.0 + MAX_UNKNOWN_SHARE);
        let is_approximate =
            sizes_differ || (by_chunks > 0 && (is_owner_approximate || are_chunks_approximate));
        (by_pointers.max(by_chunks), is_approximate)
    }

    /// Returns the share of the table's pages whose rows are unknown.
    fn unknown_share(&self, table: &ScannedTable) -> f64 {
        (table.unknown_pages * self.block_size) as f64 / table.stats.table_len.max(1) as f64
    }

    fn is_uncertain(&self, table: &ScannedTable) -> bool {
        let (unknown_rows, live_rows) = (table.stats.unknown.total(), table.stats.tuple_count);
        self.unknown_share(table) > MAX_UNKNOWN_SHARE
            || unknown_rows as f64 > live_rows as f64 * MAX_UNKNOWN_SHARE
    }

    fn passes_thresholds(&self, reclaimable: u64, size: u64) -> bool {
        reclaimable >= self.options.min_size.max(1)
            && percent(reclaimable, size) >= self.options.min_percent
    }
}

fn percent(part: u64, size: u64) -> f64 {
    two_decimals(100.0 * part as f64 / size.max(1) as f64)
}

fn main_cause(Rebuild { waste, .. }: &Rebuild) -> WasteCause {
    let causes = [
        (WasteCause::SparseLeaves, waste.sparse_leaves),
        (WasteCause::DeletedPages, waste.deleted_pages),
        (WasteCause::DeadEntries, waste.dead_entries),
        (WasteCause::Duplicates, waste.duplicates),
    ];
    causes.into_iter().max_by_key(|&(_, bytes)| bytes).map_or(WasteCause::SparseLeaves, |it| it.0)
}

fn looks_random(stats: &IndexStats) -> bool {
    matches!(stats, IndexStats::Btree(it)
        if RANDOM_DENSITY.contains(&it.avg_leaf_density)
            && it.leaf_fragmentation >= MIN_RANDOM_FRAGMENTATION)
}

/// Gives each selected row its advice, and sorts the rows by their reclaimable bytes.
pub(super) fn advise(
    plan: &Plan<'_>,
    mut report: Report<()>,
    mut advisor: Advisor<'_>,
    mut indexes: HashMap<RelationId, Box<Rebuild>>,
    signs: &LossSigns,
    selected: &HashSet<RelationId>,
) -> Result<Report<Advice>, Error> {
    let damaged = report.rows.iter().filter(|row| matches!(row.status, Status::Damaged(_)));
    let damaged: HashSet<_> = damaged.map(|row| key_of(&row.subject)).collect();
    report.rows.retain(|row| selected.contains(&key_of(&row.subject)));
    let sound = report.rows.iter().filter(|it| !damaged.contains(&key_of(&it.subject)));
    let sound = sound.filter_map(|row| row.subject.entry()).chain(&report.partitioned);
    let duplicates = plan.dir().map(|dir| redundant::find(dir, sound, &plan.scan));
    let duplicates = duplicates.transpose()?.unwrap_or_default();

    let mut report = report.map(|subject, size, was_read| {
        let (own, entry) = (key_of(subject), subject.entry());
        let advice = was_read.and_then(|()| match indexes.remove(&own) {
            Some(rebuild) => Some(advisor.advise_index(subject, size, *rebuild, signs.of(subject))),
            None => advisor.advise_table(subject, signs.of(subject)),
        });
        let mut advice = advice.unwrap_or_default();
        if let Some(entry) = entry {
            advice.duplicate_of = duplicates.get(&key(root_index(entry))).cloned();
            let is_redundant = advice.duplicate_of.is_some();
            if is_invalid(subject) || is_redundant && advice.action != Action::VacuumFirst {
                advice.action = Action::Review;
            }
            add_statements(&mut advice, entry);
        }
        Some(advice)
    });
    for row in report.rows.iter_mut().filter(|row| lacks_records(row.trust)) {
        row.figures.iter_mut().flat_map(|it| &mut it.rewrite).for_each(|it| it.approximate = true);
    }
    add_indexes_to_rewrites(&mut report.rows);
    let reclaimable =
        |row: &Row<Advice>| Some(row.figures.as_ref()?.index.as_ref()?.reclaimable_bytes);
    report.rows.sort_by_key(|row| Reverse(reclaimable(row)));
    Ok(report)
}

/// Returns whether WAL replay skipped some of the relation's records.
pub(super) fn lacks_records(trust: Trust) -> bool {
    trust == Trust::NotVerified(Unverified::ExtensionNotReplayed)
}

/// Sets `other_index_bytes`. A rewrite rebuilds all indexes of its table, including those that are
/// not worth rebuilding by themselves.
fn add_indexes_to_rewrites(rows: &mut [Row<Advice>]) {
    let mut by_table = HashMap::<RelationId, i64>::new();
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

pub(super) fn warnings_about(
    report: &Report<()>,
    tables: &HashMap<RelationId, Box<ScannedTable>>,
    selected: &HashSet<RelationId>,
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
            && table.trust.is_exact()
        {
            let message = format!(
                "{subject} may be damaged: the HOT chains on {} of its pages cannot be followed, so \
                 the estimates treat all rows there as live; verify it before you follow the advice",
                table.unknown_pages
            );
            all.push(Warning::new(WarningKind::Doubt(ProblemKind::Tuple), message).not_verified());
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
fn warning_about_children(parent: &Entry, selected: &HashSet<RelationId>) -> Option<Warning> {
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

/// Adds the statements that carry out `advice`.
fn add_statements(advice: &mut Advice, entry: &Arc<Entry>) {
    use StatementKind as Kind;
    let statements = &mut advice.statements;
    let table = entry.toast_of().or(entry.table());
    if let Some(table) = table.filter(|_| advice.action == Action::VacuumFirst) {
        // Without this option, VACUUM skips the indexes if the table's `vacuum_index_cleanup` is
        // off or if there are few dead rows.
        statements.push(Statement::new(Kind::Vacuum, "VACUUM (INDEX_CLEANUP ON)", table));
    }
    if let Some(index) = advice.index.as_ref().filter(|index| index.is_worthwhile) {
        if let Some(table) = table.filter(|_| index.needs_analyze) {
            statements.push(Statement::new(Kind::Analyze, "ANALYZE", table));
        }
        statements.push(Statement::reindex(entry));
    }
    if entry.index.as_ref().is_some_and(|index| !index.valid) {
        statements.push(Statement::new(Kind::DropInvalid, "-- DROP INDEX CONCURRENTLY", entry));
    } else if advice.duplicate_of.is_some() {
        // A partitioned index cannot be dropped concurrently.
        let command =
            if entry.parent.is_some() { "-- DROP INDEX" } else { "-- DROP INDEX CONCURRENTLY" };
        statements.push(Statement::new(Kind::DropRedundant, command, root_index(entry)));
    }
    if let Some(estimate) =
        advice.rewrite.as_mut().filter(|estimate| estimate.recommended_bytes > 0)
    {
        estimate.statement = Some(Statement::new(Kind::Rewrite, "VACUUM FULL", entry));
    }
}
