//! Totals of several relations, such as those of a database or a partitioned table.

use btree_stats::IndexStats;
use heapscan::TableStats;
use pagefile::two_decimals;

use crate::{Advice, Row, Status, Subject, TableSpace};

/// Adds up one field of all items.
macro_rules! sum {
    ($items:ident.$field:ident) => {
        $items.iter().map(|item| u64::from(item.$field)).sum::<u64>()
    };
}

/// What can be said of the rows of any job. [`by_database`](crate::Report::by_database) and
/// [`by_parent`](crate::Report::by_parent) give the usual groups of rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// The number of relations, whether they were read or not.
    pub relations: u64,
    /// The number of skipped rows.
    pub skipped: u64,
    /// The number of damaged rows.
    pub damaged: u64,
    /// The bytes of all main forks.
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

/// The statistics of several indexes. A part is `None` if there is no index of its kind.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct IndexTotals {
    /// The B-trees.
    pub btree: Option<BtreeTotals>,
    /// The hash indexes.
    pub hash: Option<HashTotals>,
    /// The GIN indexes.
    pub gin: Option<GinTotals>,
}

/// The sums of the fields of [`BtreeStats`](btree_stats::BtreeStats) with the same names.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the type's documentation covers the sums")]
pub struct BtreeTotals {
    pub index_size: u64,
    pub internal_pages: u64,
    pub leaf_pages: u64,
    pub empty_pages: u64,
    pub deleted_pages: u64,
    /// The mean, weighted by leaf pages. It is NaN if there are none.
    pub avg_leaf_density: f64,
    /// The mean, weighted in the same way.
    pub leaf_fragmentation: f64,
    pub zero_pages: u64,
}

/// The sums of the fields of [`HashStats`](btree_stats::HashStats) with the same names.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the type's documentation covers the sums")]
pub struct HashTotals {
    pub bucket_pages: u64,
    pub overflow_pages: u64,
    pub bitmap_pages: u64,
    pub unused_pages: u64,
    pub live_items: u64,
    pub dead_items: u64,
    /// The mean, weighted by bucket, overflow and unused pages.
    pub free_percent: f64,
    pub zero_pages: u64,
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
        let btree = (!btrees.is_empty()).then(|| BtreeTotals {
            index_size: sum!(btrees.index_size),
            internal_pages: sum!(btrees.internal_pages),
            leaf_pages: sum!(btrees.leaf_pages),
            empty_pages: sum!(btrees.empty_pages),
            deleted_pages: sum!(btrees.deleted_pages),
            avg_leaf_density: mean(&btrees, |it| (it.avg_leaf_density, it.leaf_pages as f64)),
            leaf_fragmentation: mean(&btrees, |it| (it.leaf_fragmentation, it.leaf_pages as f64)),
            zero_pages: sum!(btrees.zero_pages),
        });
        let hash = (!hashes.is_empty()).then(|| HashTotals {
            bucket_pages: sum!(hashes.bucket_pages),
            overflow_pages: sum!(hashes.overflow_pages),
            bitmap_pages: sum!(hashes.bitmap_pages),
            unused_pages: sum!(hashes.unused_pages),
            live_items: sum!(hashes.live_items),
            dead_items: sum!(hashes.dead_items),
            free_percent: mean(&hashes, |it| {
                (it.free_percent, (it.bucket_pages + it.overflow_pages + it.unused_pages) as f64)
            }),
            zero_pages: sum!(hashes.zero_pages),
        });
        let gin = (!gins.is_empty()).then(|| GinTotals {
            pending_pages: sum!(gins.pending_pages),
            // The metapages can hold any number.
            pending_tuples: gins.iter().fold(0, |sum, it| sum.saturating_add(it.pending_tuples)),
        });
        Self { btree, hash, gin }
    }
}

/// The weighted mean of percentages. An index without leaves has NaN, and no weight.
fn mean<T>(items: &[T], value_and_weight: impl Fn(&T) -> (f64, f64)) -> f64 {
    let weighted = items.iter().map(value_and_weight).filter(|&(_, weight)| weight > 0.0);
    let (sum, weights) = weighted.fold((0.0, 0.0), |(sum, weights), (value, weight)| {
        (sum + value * weight, weights + weight)
    });
    two_decimals(sum / weights)
}

/// The sums of the fields of [`TableStats`] with the same names. Percentages are of `table_len`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the type's documentation covers the fields")]
pub struct TableTotals {
    pub table_len: u64,
    pub tuple_count: u64,
    pub tuple_len: u64,
    pub tuple_percent: f64,
    pub dead_tuple_count: u64,
    pub dead_tuple_len: u64,
    pub dead_tuple_percent: f64,
    pub free_space: u64,
    pub free_percent: f64,
    pub dead_line_pointers: u64,
    pub zero_pages: u64,
}

impl TableTotals {
    /// Adds up the tables.
    pub fn of<'a>(tables: impl IntoIterator<Item = &'a TableStats>) -> Self {
        let tables = Vec::from_iter(tables);
        let (table_len, tuple_len) = (sum!(tables.table_len), sum!(tables.tuple_len));
        let (dead_tuple_len, free_space) = (sum!(tables.dead_tuple_len), sum!(tables.free_space));
        let percent = |bytes: u64| two_decimals(100.0 * bytes as f64 / table_len.max(1) as f64);
        Self {
            table_len,
            tuple_count: sum!(tables.tuple_count),
            tuple_len,
            tuple_percent: percent(tuple_len),
            dead_tuple_count: sum!(tables.dead_tuple_count),
            dead_tuple_len,
            dead_tuple_percent: percent(dead_tuple_len),
            free_space,
            free_percent: percent(free_space),
            dead_line_pointers: sum!(tables.dead_line_pointers),
            zero_pages: sum!(tables.zero_pages),
        }
    }
}

/// The sums of the [`Advice`] on several relations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdviceTotals {
    /// The bytes of the indexes that were read, if all were rebuilt.
    pub rebuilt_size: u64,
    /// The bytes that they would shrink by.
    pub reclaimable_bytes: u64,
    /// The part of that in indexes that are worth rebuilding.
    pub recommended_bytes: u64,
    /// The tables. A TOAST table counts once, as part of its owner.
    pub with_toast: TableSpace,
    /// The bytes of the tables and TOAST tables that were read, if all were rewritten.
    pub rewritten_size: u64,
    /// The bytes that they would shrink by.
    pub rewrite_reclaimable_bytes: u64,
    /// The bytes that the tables worth rewriting would shrink by, with their TOAST tables.
    pub rewrite_recommended_bytes: u64,
    /// What those rewrites also reclaim from indexes that are not worth rebuilding by themselves.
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
