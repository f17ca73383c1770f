//! From an index's rebuilt size and its table's dead rows to what should be done.

use btree_stats::{IndexStats, Rebuild};
use heapscan::TableStats;
use pagefile::two_decimals;

use super::advice::{Action, Advice, IndexGain, WasteCause};
use super::options::ReportOptions;

/// Dead rows are many from this share of an index's entries: half of what starts autovacuum.
const MANY_DEAD: f64 = 0.10;
/// Fewer than this share are left out of the figure, which then stays exact.
const FEW_DEAD: f64 = 0.01;

/// Random inserts leave leaves ln 2, or 69%, full, and every second one out of order.
const RANDOM_DENSITY: std::ops::RangeInclusive<f64> = 60.0..=80.0;
const RANDOM_FRAGMENTATION: f64 = 25.0;

/// An index that was read, and what is known around it.
pub(super) struct Evidence<'a> {
    pub size: u64,
    pub block_size: u64,
    pub is_partial: bool,
    /// `None` if it could not be read.
    pub table: Option<&'a TableStats>,
    /// A rebuild from it would fail, or wipe out the evidence of lost rows.
    pub is_table_damaged: bool,
}

/// Shares of an index's entries.
#[derive(Default)]
struct Stale {
    /// Those that probably lead to dead rows.
    likely: f64,
    /// Those that could.
    at_most: f64,
    /// The table's dead rows, whether this index has entries for them or not.
    in_table: f64,
}

impl Evidence<'_> {
    pub fn advise(&self, rebuild: Rebuild, options: &ReportOptions) -> Advice {
        let stale = self.stale(&rebuild);
        let is_rough = stale.likely >= FEW_DEAD;
        let rebuilt_size = self.without(&rebuild, if is_rough { stale.likely } else { 0.0 });
        let gain = self.size.saturating_sub(rebuilt_size);
        let percent = two_decimals(100.0 * gain as f64 / self.size.max(1) as f64);
        let least = options.min_size.max(1);
        let is_worthwhile =
            gain >= least && percent >= options.min_percent && !self.is_table_damaged;

        let may_hide_gain = stale.at_most >= MANY_DEAD
            && self.size.saturating_sub(self.without(&rebuild, stale.at_most)) >= least;
        let action = match is_worthwhile {
            _ if may_hide_gain => Action::VacuumFirst,
            true if stale.in_table >= MANY_DEAD => Action::VacuumFirst,
            true => Action::Reindex,
            false => Action::None,
        };
        let cause = (gain > 0).then(|| main_cause(&rebuild, rebuild.rebuilt_size - rebuilt_size));
        let index = IndexGain {
            stats: rebuild.stats,
            rebuilt_size,
            reclaimable_bytes: gain,
            reclaimable_percent: percent,
            is_worthwhile,
            approximate: rebuild.approximate
                || is_rough
                || self.table.is_none()
                || action == Action::VacuumFirst,
            cause,
            grows_back: cause == Some(WasteCause::SparseLeaves) && looks_random(&rebuild.stats),
            map: rebuild.map.map(Box::new),
        };
        Advice { action, index: Some(index), ..Advice::default() }
    }

    fn stale(&self, rebuild: &Rebuild) -> Stale {
        let Some(table) = self.table else { return Stale::default() };
        // Pruning leaves only a dead line pointer of a row, and all of its index entries.
        let dead = table.dead_tuple_count + table.dead_line_pointers;
        let share = |rows: u64| rows.min(rebuild.entries) as f64 / rebuild.entries.max(1) as f64;
        if matches!(rebuild.stats, IndexStats::Btree(_)) && !self.is_partial {
            // Each live row has one entry, so the rest are known. A HOT update adds none.
            let surplus = share(rebuild.entries.saturating_sub(table.tuple_count).min(dead));
            return Stale { likely: surplus, at_most: surplus, in_table: share(dead) };
        }
        // The entry of a row that had a HOT update still leads to its next version.
        let dead = dead - table.dead_hot_updated;
        let even = dead as f64 / (dead + table.tuple_count).max(1) as f64;
        Stale { likely: even.min(share(dead)), at_most: share(dead), in_table: share(dead) }
    }

    /// The rebuilt size if this share of the entries went.
    fn without(&self, rebuild: &Rebuild, share: f64) -> u64 {
        let pages = (rebuild.rebuilt_size / self.block_size).saturating_sub(1);
        rebuild.rebuilt_size - (pages as f64 * share) as u64 * self.block_size
    }
}

fn main_cause(Rebuild { waste, .. }: &Rebuild, stale_bytes: u64) -> WasteCause {
    let causes = [
        (WasteCause::SparseLeaves, waste.sparse_leaves),
        (WasteCause::DeletedPages, waste.deleted_pages),
        (WasteCause::DeadEntries, waste.dead_entries + stale_bytes),
        (WasteCause::Duplicates, waste.duplicates),
    ];
    causes.into_iter().max_by_key(|&(_, bytes)| bytes).map_or(WasteCause::SparseLeaves, |it| it.0)
}

fn looks_random(stats: &IndexStats) -> bool {
    matches!(stats, IndexStats::Btree(it)
        if RANDOM_DENSITY.contains(&it.avg_leaf_density)
            && it.leaf_fragmentation >= RANDOM_FRAGMENTATION)
}
