//! From what the scans have measured to what should be done.

use std::collections::HashMap;

use btree_stats::{IndexStats, Rebuild};
use datadir::{Entry, Kind};
use pagefile::two_decimals;

use super::advice::{Action, Advice, IndexGain, TableGain, TableSpace, WasteCause};
use super::options::ReportOptions;
use super::task::{Key, TableReading, key, key_of};
use crate::Subject;

/// A figure is approximate if more than this share of a table's rows may be live or dead.
const FEW_UNKNOWN: f64 = 0.01;
/// From this share of pages with unknown rows on, only `VACUUM` can show an index's real gain.
const MANY_UNKNOWN: f64 = 0.10;

/// Random inserts leave leaves ln 2, or 69%, full, and every second one out of order.
const RANDOM_DENSITY: std::ops::RangeInclusive<f64> = 60.0..=80.0;
const RANDOM_FRAGMENTATION: f64 = 25.0;

/// The tables that were read, and the thresholds.
pub(super) struct Evidence<'a> {
    pub options: &'a ReportOptions,
    pub block_size: u64,
    pub tables: HashMap<Key, Box<TableReading>>,
    /// Each TOAST table, by the table that it serves.
    pub toast_tables: HashMap<Key, Key>,
}

impl Evidence<'_> {
    /// `may_rebuild` is false if its table is damaged. A rebuild would then fail, or remove the
    /// evidence of lost rows.
    pub fn advise_index(
        &self,
        index: &Subject,
        size: u64,
        rebuild: Rebuild,
        may_rebuild: bool,
    ) -> Advice {
        let table = index.entry().and_then(|it| self.tables.get(&key(it.table()?)));
        let gain = size.saturating_sub(rebuild.rebuilt_size);
        let is_worthwhile = may_rebuild && self.passes_thresholds(gain, size);
        let may_hide_gain = table.is_some_and(|table| {
            let dead_rows = table.stats.dead_tuple_count + table.stats.dead_line_pointers;
            let share = dead_rows as f64 / (dead_rows + table.stats.tuple_count).max(1) as f64;
            !table.may_have_changed
                && self.unknown_share(table) >= MANY_UNKNOWN
                && self.passes_thresholds(gain + (rebuild.rebuilt_size as f64 * share) as u64, size)
        });
        let action = match is_worthwhile {
            _ if may_hide_gain => Action::VacuumFirst,
            true => Action::Reindex,
            false => Action::None,
        };
        let cause = (gain > 0).then(|| main_cause(&rebuild));
        let index = IndexGain {
            stats: rebuild.stats,
            rebuilt_size: rebuild.rebuilt_size,
            reclaimable_bytes: gain,
            reclaimable_percent: percent(gain, size),
            is_worthwhile,
            approximate: rebuild.approximate || table.is_none_or(|it| self.is_uncertain(it)),
            cause,
            grows_back: cause == Some(WasteCause::SparseLeaves) && looks_random(&rebuild.stats),
            map: rebuild.map.map(Box::new),
            needs_analyze: rebuild.needs_analyze,
        };
        Advice { action, index: Some(index), ..Advice::default() }
    }

    /// `may_rewrite` is false if its TOAST table is damaged.
    pub fn advise_table(&mut self, table: &Subject, may_rewrite: bool) -> Option<Advice> {
        let map = self.tables.get_mut(&key_of(table))?.map.take().map(Box::new);
        let reading = &self.tables[&key_of(table)];
        let mut advice = Advice { table: Some(reading.stats), ..Advice::default() };
        let size = reading.stats.table_len;
        if table.kind() == Some(Kind::Toast) {
            let owner = table.entry().and_then(|it| self.tables.get(&key(it.toast_of()?)));
            advice.rewrite = owner.map(|owner| {
                let (rewritten_size, approximate) = self.rewritten_toast(owner, reading);
                TableGain::new(size, rewritten_size, approximate, map)
            });
            return Some(advice);
        }

        let (rewritten_size, approximate) = self.rewritten(reading);
        let mut gain = TableGain::new(size, rewritten_size, approximate, map);
        let (mut space, mut rewritten_with_toast) = (TableSpace::default(), rewritten_size);
        space.add(&reading.stats);
        if let Some(toast) =
            self.toast_tables.get(&key_of(table)).and_then(|it| self.tables.get(it))
        {
            let (rewritten_size, approximate) = self.rewritten_toast(reading, toast);
            space.add(&toast.stats);
            rewritten_with_toast += rewritten_size;
            gain.approximate |= approximate;
        }
        let bytes = space.size.saturating_sub(rewritten_with_toast);
        gain.rewritten_size_with_toast = Some(rewritten_with_toast);
        if may_rewrite && self.passes_thresholds(bytes, space.size) {
            gain.recommended_bytes = bytes;
        }
        Some(Advice { with_toast: Some(space), rewrite: Some(gain), ..advice })
    }

    /// The size in bytes, and whether it is approximate. No gain is promised from a page whose rows
    /// are unknown, or which a running server may not have written yet.
    fn rewritten(&self, table: &TableReading) -> (u64, bool) {
        let unwritten = if table.may_have_changed { table.stats.zero_pages } else { 0 };
        let pages = table.rewritten.pages + table.unknown_pages + unwritten;
        let is_approximate = table.rewritten.approximate
            || self.is_uncertain(table)
            || unwritten as f64 > pages as f64 * FEW_UNKNOWN;
        (pages * self.block_size, is_approximate)
    }

    fn rewritten_toast(&self, owner: &TableReading, toast: &TableReading) -> (u64, bool) {
        let (by_pointers, (_, is_approximate)) =
            (owner.rewritten.toast_pages * self.block_size, self.rewritten(owner));
        if is_approximate || owner.unknown_pages > 0 || owner.may_have_changed {
            // Some pointers may be missing, so all live chunks are taken to stay.
            let (by_chunks, are_chunks_approximate) = self.rewritten(toast);
            let is_off = by_chunks as f64 > by_pointers as f64 * (1.0 + FEW_UNKNOWN);
            return (
                by_pointers.max(by_chunks),
                is_off || (by_chunks > 0 && (is_approximate || are_chunks_approximate)),
            );
        }
        (by_pointers, false)
    }

    fn unknown_share(&self, table: &TableReading) -> f64 {
        (table.unknown_pages * self.block_size) as f64 / table.stats.table_len.max(1) as f64
    }

    fn is_uncertain(&self, table: &TableReading) -> bool {
        self.unknown_share(table) > FEW_UNKNOWN
            || table.stats.unknown.total() as f64 > table.stats.tuple_count as f64 * FEW_UNKNOWN
    }

    fn passes_thresholds(&self, gain: u64, size: u64) -> bool {
        gain >= self.options.min_size.max(1) && percent(gain, size) >= self.options.min_percent
    }
}

/// The table whose rewrite would rebuild this index.
pub(super) fn rewritten_with(index: &Entry) -> Option<Key> {
    index.toast_of().or(index.table()).map(|table| key(table))
}

fn percent(gain: u64, size: u64) -> f64 {
    two_decimals(100.0 * gain as f64 / size.max(1) as f64)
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
            && it.leaf_fragmentation >= RANDOM_FRAGMENTATION)
}
