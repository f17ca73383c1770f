//! Totals of several relations, such as those of a database or a partitioned table.

use btree_stats::{BtreeStats, HashStats, IndexStats};
use pagefile::two_decimals;

use crate::{Advice, Row, Status, Subject, TableSpace};

/// The totals that the rows of every job have. [`by_database`](crate::Report::by_database) and
/// [`by_parent`](crate::Report::by_parent) return the usual groups of rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// The number of relations, whether they were read or not.
    pub relations: u64,
    /// The number of skipped rows.
    pub skipped: u64,
    /// The number of damaged rows.
    pub damaged: u64,
    /// The total size of the main forks, in bytes.
    pub size: u64,
}

impl Totals {
    /// Counts the rows.
    pub fn of<'a, T: 'a>(rows: impl IntoIterator<Item = &'a Row<T>>) -> Self {
        let mut totals = Self::default();
        for row in rows {
            totals.relations += u64::from(!matches!(row.subject, Subject::Database(_)));
            totals.skipped += u64::from(matches!(row.status, Status::Skipped { .. }));
            totals.damaged += u64::from(matches!(row.status, Status::Damaged(_)));
            totals.size += row.size;
        }
        totals
    }
}

/// The totals of several indexes, by access method. A field is `None` if no index has that method.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct IndexTotals {
    /// The totals of the B-tree indexes. The percentages are means, weighted by leaf pages, and are
    /// NaN if there are none. `version`, `tree_level` and `root_block_no` are the first index's.
    pub btree: Option<BtreeStats>,
    /// The totals of the hash indexes. `free_percent` is the mean, weighted by bucket, overflow and
    /// unused pages.
    pub hash: Option<HashStats>,
    /// The totals of the GIN indexes.
    pub gin: Option<GinTotals>,
}

/// The sums of the fields of [`GinStats`](btree_stats::GinStats) with the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the type's documentation covers the sums")]
pub struct GinTotals {
    pub pending_pages: u64,
    pub pending_tuples: i64,
}

impl IndexTotals {
    /// Adds up the indexes of each kind.
    pub fn of<'a>(indexes: impl IntoIterator<Item = &'a IndexStats>) -> Self {
        let (mut btrees, mut hashes, mut gins) = (Vec::new(), Vec::new(), Vec::new());
        for index in indexes {
            match index {
                IndexStats::Btree(stats) => btrees.push(stats),
                IndexStats::Hash(stats) => hashes.push(stats),
                IndexStats::Gin(stats) => gins.push(stats),
                _ => {}
            }
        }
        let btree = btrees.split_first().map(|(&&(mut sum), rest)| {
            rest.iter().for_each(|it| sum.add_counters(it));
            sum.avg_leaf_density = mean(&btrees, |it| (it.avg_leaf_density, it.leaf_pages));
            sum.leaf_fragmentation = mean(&btrees, |it| (it.leaf_fragmentation, it.leaf_pages));
            sum
        });
        let hash = hashes.split_first().map(|(&&(mut sum), rest)| {
            rest.iter().for_each(|it| sum.add_counters(it));
            let pages = |it: &HashStats| it.bucket_pages + it.overflow_pages + it.unused_pages;
            sum.free_percent = mean(&hashes, |it| (it.free_percent, pages(it)));
            sum
        });
        let gin = (!gins.is_empty()).then(|| GinTotals {
            pending_pages: gins.iter().map(|it| u64::from(it.pending_pages)).sum(),
            // A damaged metapage can hold any number, so the sum must not overflow.
            pending_tuples: gins.iter().fold(0, |sum, it| sum.saturating_add(it.pending_tuples)),
        });
        Self { btree, hash, gin }
    }
}

/// Returns the weighted mean of percentages. An index without leaves has NaN and a weight of zero,
/// and is left out.
fn mean<T>(items: &[T], value_and_weight: impl Fn(&T) -> (f64, u64)) -> f64 {
    let weighted = items.iter().map(value_and_weight).filter(|&(_, weight)| weight > 0);
    let (sum, weights) = weighted.fold((0.0, 0.0), |(sum, weights), (value, weight)| {
        (sum + value * weight as f64, weights + weight as f64)
    });
    two_decimals(sum / weights)
}

/// The sums of the [`Advice`] on several relations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdviceTotals {
    /// The size that the indexes that were read would have if all of them were rebuilt.
    pub rebuilt_size: u64,
    /// The reclaimable bytes of those indexes.
    pub reclaimable_bytes: u64,
    /// The reclaimable bytes of only the indexes that are worth rebuilding.
    pub recommended_bytes: u64,
    /// The space in the tables. A TOAST table is counted once, as part of its table.
    pub with_toast: TableSpace,
    /// The size that the tables and TOAST tables that were read would have if all of them were
    /// rewritten.
    pub rewritten_size: u64,
    /// The reclaimable bytes of those tables and TOAST tables.
    pub rewrite_reclaimable_bytes: u64,
    /// The reclaimable bytes of only the tables that are worth rewriting, with their TOAST tables.
    pub rewrite_recommended_bytes: u64,
    /// The bytes that those rewrites also reclaim from indexes that are not worth rebuilding by
    /// themselves.
    pub rewrite_other_index_bytes: i64,
}

impl AdviceTotals {
    /// Adds up the advice.
    pub fn of<'a>(all: impl IntoIterator<Item = &'a Advice>) -> Self {
        let mut totals = Self::default();
        for advice in all {
            if let Some(index) = &advice.index {
                totals.rebuilt_size += index.rebuilt_size;
                totals.reclaimable_bytes += index.reclaimable_bytes;
                totals.recommended_bytes += index.recommended_bytes();
            }
            if let Some(table) = &advice.rewrite {
                totals.rewritten_size += table.rewritten_size;
                totals.rewrite_reclaimable_bytes += table.reclaimable_bytes;
                totals.rewrite_recommended_bytes += table.recommended_bytes;
                totals.rewrite_other_index_bytes += table.other_index_bytes;
            }
            if let Some(table) = advice.with_toast {
                totals.with_toast.size += table.size;
                totals.with_toast.dead_bytes += table.dead_bytes;
                totals.with_toast.free_bytes += table.free_bytes;
            }
        }
        totals
    }
}
