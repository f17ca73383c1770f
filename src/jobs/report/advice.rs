//! From an index's rebuilt size and its table's dead rows to what should be done.

use std::fmt;

use btree_stats::{BlockMap, IndexStats, Rebuild};
use heapscan::TableStats;
use pagefile::two_decimals;

use super::ReportOptions;

/// Dead rows are many from this share of an index's entries: half of what starts autovacuum.
const MANY_DEAD: f64 = 0.10;
/// Fewer than this share are left out of the figure, which then stays exact.
const FEW_DEAD: f64 = 0.01;

/// Random inserts leave leaves ln 2, or 69%, full, and every second one out of order.
const RANDOM_DENSITY: std::ops::RangeInclusive<f64> = 60.0..=80.0;
const RANDOM_FRAGMENTATION: f64 = 25.0;

/// What [`Job::report`](crate::Job::report) says of a relation, even of one that was not read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Advice {
    /// What to do.
    pub action: Action,
    /// For an index that was read.
    pub index: Option<IndexGain>,
    /// For a table that was read.
    pub table: Option<TableStats>,
    /// For such a table, unless it is a TOAST table: its space and that of its own TOAST table.
    pub with_toast: Option<TableSpace>,
}

/// What to do about a relation. It displays in snake case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Action {
    /// Nothing.
    #[default]
    None,
    /// Rebuild the index.
    Reindex,
    /// Vacuum the index's table. Until then entries of dead rows look live, so the gain is rough.
    VacuumFirst,
    /// The index is invalid. Drop it, unless its build was still running when the copy was taken.
    Review,
}

/// What most of a gain comes from. It displays in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WasteCause {
    /// Pages that are out of use.
    DeletedPages,
    /// Free space beyond what the fillfactor asks for.
    SparseLeaves,
    /// Entries of dead rows.
    DeadEntries,
    /// Equal keys that a build would merge.
    Duplicates,
}

/// What rebuilding an index would give.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IndexGain {
    /// Its statistics as it is.
    pub stats: IndexStats,
    /// Its size afterwards, in bytes. That can be more than it has now.
    pub rebuilt_size: u64,
    /// The bytes that it would shrink by.
    pub reclaimable_bytes: u64,
    /// Those as a percentage of its size, to two decimals.
    pub reclaimable_percent: f64,
    /// The gain passes both thresholds of the [`ReportOptions`].
    pub is_worthwhile: bool,
    /// The figure rests on a guess, such as at the entries of dead rows.
    pub approximate: bool,
    /// `None` if there is no gain.
    pub cause: Option<WasteCause>,
    /// Its keys seem to come in random order, and more of them will make it as sparse again.
    pub grows_back: bool,
    /// For the indexes that [`ReportOptions::block_maps`] picks.
    pub map: Option<Box<BlockMap>>,
}

impl IndexGain {
    /// The reclaimable bytes if the index is worth rebuilding, and otherwise 0.
    pub fn recommended_bytes(&self) -> u64 {
        if self.is_worthwhile { self.reclaimable_bytes } else { 0 }
    }
}

/// Bytes of a table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableSpace {
    /// All of them.
    pub size: u64,
    /// Those of dead tuples.
    pub dead_bytes: u64,
    /// Free ones.
    pub free_bytes: u64,
}

impl TableSpace {
    pub(super) fn add(&mut self, table: &TableStats) {
        self.size += table.table_len;
        self.dead_bytes += table.dead_tuple_len;
        self.free_bytes += table.free_space;
    }
}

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

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Reindex => "reindex",
            Self::VacuumFirst => "vacuum_first",
            Self::Review => "review",
        })
    }
}

impl fmt::Display for WasteCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DeletedPages => "deleted_pages",
            Self::SparseLeaves => "sparse_leaves",
            Self::DeadEntries => "dead_entries",
            Self::Duplicates => "duplicates",
        })
    }
}
