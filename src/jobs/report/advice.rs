//! What a report says of each relation.

use std::fmt;
use std::sync::Arc;

use btree_stats::{BlockMap, IndexStats};
use datadir::Entry;
use heapscan::TableStats;

use super::statement::Statement;

/// What [`Job::report`](crate::Job::report) says of a relation, even of one that was not read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Advice {
    /// What to do about an index. For a table, see [`rewrite`](Self::rewrite).
    pub action: Action,
    /// For an index that was read.
    pub index: Option<IndexGain>,
    /// For a table that was read.
    pub table: Option<TableStats>,
    /// For such a table, unless it is a TOAST table: its space and that of its own TOAST table.
    pub with_toast: Option<TableSpace>,
    /// For a table that was read: what `VACUUM FULL` would give.
    pub rewrite: Option<TableGain>,
    /// For a redundant index: another selected index that can do its work. For a partition of an
    /// index, which can only be dropped with its parent, this is a partitioned index.
    pub duplicate_of: Option<Arc<Entry>>,
    /// The SQL for an index, in the order to run it. It never rewrites a table. See also
    /// [`Report::psql_script`](crate::Report::psql_script).
    pub statements: Vec<Statement>,
    /// Set by `Baseline::compare`, if the baseline has this relation.
    pub change: Option<Change>,
}

/// How a relation has changed since a baseline. Growth is positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The change of its size, in bytes.
    pub size: i64,
    /// The change of its reclaimable bytes, if both reports have that figure.
    pub reclaimable_bytes: Option<i64>,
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
    /// Vacuum the index's table. Many of its dead rows could not be identified, so the gain is rough.
    VacuumFirst,
    /// Consider dropping the index. It is [redundant](Advice::duplicate_of), or it is invalid, as it
    /// also is while its build still runs.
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
    /// The gain passes both thresholds of the [`ReportOptions`](crate::ReportOptions).
    pub is_worthwhile: bool,
    /// The figure rests on a guess, or depends on the server's memory or statistics.
    pub approximate: bool,
    /// `None` if there is no gain.
    pub cause: Option<WasteCause>,
    /// Its keys seem to come in random order, and more of them will make it as sparse again.
    pub grows_back: bool,
    /// For the indexes that [`block_maps`](crate::ReportOptions::block_maps) picks.
    pub map: Option<Box<BlockMap>>,
    /// The size is that after `ANALYZE` of its table.
    pub(super) needs_analyze: bool,
}

impl IndexGain {
    /// The reclaimable bytes if the index is worth rebuilding, and otherwise 0.
    pub fn recommended_bytes(&self) -> u64 {
        if self.is_worthwhile { self.reclaimable_bytes } else { 0 }
    }
}

/// What rewriting a table with `VACUUM FULL` would give.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TableGain {
    /// The size of its main fork afterwards, in bytes. That can be more than it has now.
    pub rewritten_size: u64,
    /// The bytes that its main fork would shrink by.
    pub reclaimable_bytes: u64,
    /// Its size afterwards together with its TOAST table. `None` for a TOAST table.
    pub rewritten_size_with_toast: Option<u64>,
    /// The bytes that it and its TOAST table would shrink by, if that passes both thresholds of the
    /// [`ReportOptions`](crate::ReportOptions). Otherwise, and for a TOAST table, it is 0.
    pub recommended_bytes: u64,
    /// If a rewrite is recommended: the bytes that it also reclaims from the indexes that are not
    /// worth rebuilding by themselves. It is negative if they would grow.
    pub other_index_bytes: i64,
    /// One of these figures rests on a guess.
    pub approximate: bool,
    /// The rewrite, if it is recommended and the table has a name. It blocks readers and writers.
    pub statement: Option<Statement>,
    /// For the tables that [`block_maps`](crate::ReportOptions::block_maps) picks.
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
