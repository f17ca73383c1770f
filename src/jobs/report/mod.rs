//! The `report` job: it estimates the bloat of indexes and tables, and advises what to do about it.
//!
//! `job` selects the relations, `read` and `task` scan them, and `advisor` and `redundant` turn the
//! results into `advice`. `statement` and `script` write the SQL for that advice, and `baseline`
//! compares it with an earlier report.

mod advice;
mod advisor;
#[cfg(feature = "baseline")]
mod baseline;
mod job;
mod read;
mod redundant;
mod script;
mod statement;
mod task;

use btree_stats::AccessMethod;
use datadir::Entry;
use pagefile::Oid;

pub use self::advice::{Action, Advice, Change, IndexGain, TableGain, TableSpace, WasteCause};
#[cfg(feature = "baseline")]
pub use self::baseline::Baseline;
pub use self::statement::{Statement, StatementKind};
use crate::Subject;

/// The settings of [`Job::report`](crate::Job::report).
///
/// An index is worth rebuilding, and a table is worth rewriting, if its reclaimable space reaches
/// both [`min_size`](Self::min_size) and [`min_percent`](Self::min_percent).
#[derive(Clone, Debug)]
#[must_use]
pub struct ReportOptions {
    min_size: u64,
    min_percent: f64,
    block_maps: usize,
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

/// Identifies a relation by the OID of its database and its own OID. A shared catalog has no
/// database, and a single file has the key `(None, 0)`.
type Key = (Option<Oid>, Oid);

fn key(entry: &Entry) -> Key {
    (entry.database.as_ref().map(|database| database.oid), entry.oid)
}

fn key_of(subject: &Subject) -> Key {
    subject.entry().map_or((None, 0), |entry| key(entry))
}

/// Returns whether this is a kind of index whose rebuilt size can be estimated.
fn has_model(subject: &Subject) -> bool {
    use AccessMethod::{Btree, Gin, Hash};
    matches!(subject.index_method(), Some(Btree | Hash | Gin))
}

fn is_invalid(subject: &Subject) -> bool {
    subject.entry().and_then(|entry| entry.index.as_ref()).is_some_and(|index| !index.valid)
}

/// Returns the table whose rewrite also rebuilds this index. For a TOAST index, that is the table
/// that owns the TOAST table.
fn owning_table(index: &Entry) -> Option<Key> {
    index.toast_of().or(index.table()).map(|table| key(table))
}
