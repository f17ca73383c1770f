//! The settings of a report, and the types that hold its advice.

use std::fmt;
use std::sync::Arc;

use btree_stats::{BlockMap, IndexStats};
use datadir::Entry;
use heapscan::TableStats;

use super::loss::LossSign;
use super::statement::Statement;

/// The settings of [`Job::report`](crate::Job::report).
///
/// An index is worth rebuilding, and a table is worth rewriting, if its reclaimable space reaches
/// both [`min_size`](Self::min_size) and [`min_percent`](Self::min_percent).
#[derive(Clone, Debug)]
#[must_use]
pub struct ReportOptions {
    pub(super) min_size: u64,
    pub(super) min_percent: f64,
    pub(super) block_maps: usize,
}

impl ReportOptions {
    /// Returns the default settings.
    pub fn new() -> Self {
        Self { min_size: 1 << 20, min_percent: 20.0, block_maps: 0 }
    }

    /// Sets the minimum reclaimable space in bytes. The default is 1 MiB.
    pub fn min_size(self, bytes: u64) -> Self {
        Self { min_size: bytes, ..self }
    }

    /// Sets the minimum reclaimable space in percent of the relation's size. The default is 20.
    pub fn min_percent(self, percent: f64) -> Self {
        Self { min_percent: percent, ..self }
    }

    /// Makes a map of the blocks of the `count` largest indexes, and of the `count` largest tables.
    /// A relation of fewer than 128 blocks gets no map. The default is 0.
    pub fn block_maps(self, count: usize) -> Self {
        Self { block_maps: count, ..self }
    }
}

impl Default for ReportOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// The result of [`Job::report`](crate::Job::report) for one relation. A relation that was skipped
/// or is damaged has one too.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Advice {
    /// The action to take. A TOAST table has none, because it is rewritten with its owner.
    pub action: Action,
    /// The estimate for `REINDEX`, if the relation is an index that was read.
    pub index: Option<IndexGain>,
    /// The statistics, if the relation is a table that was read.
    pub table: Option<TableStats>,
    /// The space of a table together with its TOAST table. It is `None` for the TOAST table itself,
    /// so that no space is counted twice.
    pub with_toast: Option<TableSpace>,
    /// The estimate for `VACUUM FULL`, if the relation is a table that was read.
    pub rewrite: Option<TableGain>,
    /// Another selected index that makes this index redundant. A partition of an index can only be
    /// dropped with its parent, so for a partition this is a partitioned index.
    pub duplicate_of: Option<Arc<Entry>>,
    /// The SQL statements for an index, in the order in which to run them. They never rewrite a
    /// table. See also [`Report::psql_script`](crate::Report::psql_script).
    pub statements: Vec<Statement>,
    /// The change since an earlier report. `Baseline::compare` sets it if the baseline has this
    /// relation.
    pub change: Option<Change>,
    /// The reason why a relation with enough bloat gets no advice.
    pub(crate) withheld: Option<LossSign>,
}

impl Advice {
    /// Returns the reason why a rebuild or rewrite is not advised, although the relation has enough
    /// bloat. The text is for people to read.
    ///
    /// Advice is withheld if the table shows any sign that it may have lost rows, because a rebuild
    /// or rewrite would remove the last trace of them. A sound table can show such a sign too. A
    /// [deep check](crate::VerifyOptions::deep) can tell the two apart.
    pub fn why_withheld(&self) -> Option<&'static str> {
        self.withheld.map(LossSign::description)
    }
}

/// The change of a relation since a baseline. A positive number means growth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The change of the relation's size, in bytes.
    pub size: i64,
    /// The change of the reclaimable bytes of an index or of a table's main fork, if both reports
    /// have that figure.
    pub reclaimable_bytes: Option<i64>,
}

/// The action that a report advises for an index or a table. It is displayed in snake case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Action {
    /// No action is needed.
    #[default]
    None,
    /// Rebuild the index.
    Reindex,
    /// Vacuum the index's table. Many of the table's dead rows could not be identified, so the
    /// index may have more bloat than was estimated.
    VacuumFirst,
    /// The index is invalid or [redundant](Advice::duplicate_of). Consider dropping it, unless its
    /// build was still running when the copy was taken.
    Review,
    /// Rewrite the table with the statement in [`Advice::rewrite`].
    Rewrite,
}

/// The main cause of an index's bloat. It is displayed in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WasteCause {
    /// The index has pages that are no longer in use.
    DeletedPages,
    /// Its pages have more free space than the fillfactor requires. The pending list of a GIN index
    /// is counted here too.
    SparseLeaves,
    /// It has entries that point to dead rows.
    DeadEntries,
    /// It has equal keys that a rebuild would deduplicate.
    Duplicates,
}

/// An estimate of the space that `REINDEX` would reclaim from an index.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IndexGain {
    /// The current statistics of the index.
    pub stats: IndexStats,
    /// The size in bytes after a rebuild. It can be larger than the current size.
    pub rebuilt_size: u64,
    /// The number of bytes by which the index would shrink, or 0 if it would grow.
    pub reclaimable_bytes: u64,
    /// The reclaimable bytes as a percentage of the current size, rounded to two decimals.
    pub reclaimable_percent: f64,
    /// Whether the index is worth rebuilding: the reclaimable space reaches both thresholds of the
    /// [`ReportOptions`], and the advice is not [withheld](Advice::why_withheld).
    pub is_worthwhile: bool,
    /// Whether the estimate relies on an assumption, or depends on the server's memory or
    /// statistics.
    pub approximate: bool,
    /// The main cause of the bloat, or `None` if no space is reclaimable.
    pub cause: Option<WasteCause>,
    /// Whether keys seem to be inserted in random order. Further inserts then bring the bloat back
    /// after a rebuild.
    pub grows_back: bool,
    /// A map of the index's blocks, if [`block_maps`](crate::ReportOptions::block_maps) asks for
    /// one.
    pub map: Option<Box<BlockMap>>,
    /// Whether a rebuild only gives the estimated size after the table has been analyzed.
    pub(super) needs_analyze: bool,
}

impl IndexGain {
    /// Returns the reclaimable bytes if the index is worth rebuilding, and otherwise 0.
    pub fn recommended_bytes(&self) -> u64 {
        if self.is_worthwhile { self.reclaimable_bytes } else { 0 }
    }
}

/// An estimate of the space that `VACUUM FULL` would reclaim from a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TableGain {
    /// The size in bytes of the main fork after a rewrite. It can be larger than the current size.
    pub rewritten_size: u64,
    /// The number of bytes by which the main fork would shrink, or 0 if it would grow.
    pub reclaimable_bytes: u64,
    /// The size of the table and its TOAST table together after a rewrite. It is `None` for the
    /// TOAST table itself.
    pub rewritten_size_with_toast: Option<u64>,
    /// The number of bytes by which the table and its TOAST table would shrink together, if that
    /// reaches both thresholds of the [`ReportOptions`] and the advice is not
    /// [withheld](Advice::why_withheld). Otherwise it is 0, as it is for the TOAST table itself.
    pub recommended_bytes: u64,
    /// The bytes that a recommended rewrite also reclaims from those of the table's indexes that
    /// are not worth rebuilding by themselves. It is negative if they would grow.
    pub other_index_bytes: i64,
    /// Whether the estimate for the table or for its TOAST table relies on an assumption.
    pub approximate: bool,
    /// The statement that rewrites the table, if a rewrite is recommended and the table's name is
    /// known. The statement blocks readers and writers.
    pub statement: Option<Statement>,
    /// A map of the table's blocks, if [`block_maps`](crate::ReportOptions::block_maps) asks for
    /// one.
    pub map: Option<Box<BlockMap>>,
}

impl TableGain {
    pub(super) fn new(
        size: u64,
        rewritten_size: u64,
        approximate: bool,
        map: Option<Box<BlockMap>>,
    ) -> Self {
        Self {
            rewritten_size,
            reclaimable_bytes: size.saturating_sub(rewritten_size),
            rewritten_size_with_toast: None,
            recommended_bytes: 0,
            other_index_bytes: 0,
            approximate,
            statement: None,
            map,
        }
    }
}

/// The size of a table, and the parts of it that are dead or free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableSpace {
    /// The size in bytes.
    pub size: u64,
    /// The bytes that dead tuples occupy.
    pub dead_bytes: u64,
    /// The bytes of free space.
    pub free_bytes: u64,
}

impl TableSpace {
    pub(super) fn add(&mut self, table: &TableStats) {
        self.size += table.table_len;
        self.dead_bytes += table.dead_tuple_len;
        self.free_bytes += table.free_space;
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Reindex => "reindex",
            Self::VacuumFirst => "vacuum_first",
            Self::Review => "review",
            Self::Rewrite => "rewrite",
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
