//! Turns the results of the scans into advice.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use btree_stats::{IndexStats, Rebuild};
use datadir::Kind;
use pagefile::two_decimals;

use super::advice::{Action, Advice, IndexGain, TableGain, TableSpace, WasteCause};
use super::task::ScannedTable;
use super::{Key, ReportOptions, key, key_of};
use crate::Subject;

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
    pub tables: HashMap<Key, Box<ScannedTable>>,
    /// Maps each table to its TOAST table.
    pub toast_tables: HashMap<Key, Key>,
}

impl Advisor<'_> {
    /// `may_rebuild` is false if the index's table is damaged. A rebuild would then fail, or it
    /// would remove the only evidence that rows were lost.
    pub fn advise_index(
        &self,
        index: &Subject,
        size: u64,
        rebuild: Rebuild,
        may_rebuild: bool,
    ) -> Advice {
        let table = index.entry().and_then(|it| self.tables.get(&key(it.table()?)));
        let reclaimable = size.saturating_sub(rebuild.rebuilt_size);
        let is_worthwhile = may_rebuild && self.passes_thresholds(reclaimable, size);
        // The model has kept every entry that points to a page with unknown rows. Check whether the
        // index would be worth rebuilding if those entries were dead as often as the table's rows.
        let may_hide_bloat = table.is_some_and(|table| {
            let hidden = (rebuild.rebuilt_size as f64 * table.dead_share()) as u64;
            !table.may_have_changed
                && self.unknown_share(table) >= VACUUM_FIRST_SHARE
                && self.passes_thresholds(reclaimable + hidden, size)
        });
        let action = match is_worthwhile {
            _ if may_hide_bloat => Action::VacuumFirst,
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
        Advice { action, index: Some(index), ..Advice::default() }
    }

    /// `may_rewrite` is false if the table's TOAST table is damaged.
    pub fn advise_table(&mut self, table: &Subject, may_rewrite: bool) -> Option<Advice> {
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
        if may_rewrite && self.passes_thresholds(reclaimable, space.size) {
            estimate.recommended_bytes = reclaimable;
        }
        Some(Advice { with_toast: Some(space), rewrite: Some(estimate), ..advice })
    }

    /// Returns the table's size in bytes after a rewrite, and whether that size is approximate.
    ///
    /// Two kinds of page are assumed to stay as they are: a page whose rows are unknown, and a page
    /// of zeros that a running server may not have written yet.
    fn rewritten_size(&self, table: &ScannedTable) -> (u64, bool) {
        let unwritten = if table.may_have_changed { table.stats.zero_pages } else { 0 };
        let pages = table.rewritten.pages + table.unknown_pages + unwritten;
        let is_approximate = table.rewritten.approximate
            || self.is_uncertain(table)
            || unwritten as f64 > pages as f64 * MAX_UNKNOWN_SHARE;
        (pages * self.block_size, is_approximate)
    }

    /// Like [`Self::rewritten_size`], for a TOAST table. A rewrite copies the values that the
    /// owner's live rows point to, so the size is computed from those pointers.
    fn rewritten_toast_size(&self, owner: &ScannedTable, toast: &ScannedTable) -> (u64, bool) {
        let by_pointers = owner.rewritten.toast_pages * self.block_size;
        let (_, is_owner_approximate) = self.rewritten_size(owner);
        if !is_owner_approximate && owner.unknown_pages == 0 && !owner.may_have_changed {
            return (by_pointers, false);
        }
        // Some pointers may not have been seen, so assume that every live chunk stays.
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
