//! What `scan` is asked for.

use std::ops::{Bound, RangeBounds};

use pagefile::Direction;

use crate::Pattern;

/// Which rows [`Job::scan`](crate::Job::scan) takes, and in what order. By default: all, as they lie.
#[derive(Clone, Debug)]
#[must_use]
pub struct Query {
    pub(super) index: Option<Pattern>,
    pub(super) from: Bound<String>,
    pub(super) to: Bound<String>,
    pub(super) direction: Direction,
    pub(super) limit: Option<u64>,
    pub(super) prefetch: bool,
    pub(super) pool_size: u64,
}

impl Query {
    /// A sequential scan.
    pub fn new() -> Self {
        Self {
            index: None,
            from: Bound::Unbounded,
            to: Bound::Unbounded,
            direction: Direction::Forward,
            limit: None,
            prefetch: true,
            pool_size: 128 << 20,
        }
    }

    /// A scan in the order of this B-tree of the table, over the keys within `bounds`: `..` for all,
    /// or `"100"..="199"`.
    ///
    /// A bound is written as the server prints it. Several columns are separated by commas, with
    /// CSV's quotes, and compare as a row does in SQL.
    pub fn by_index<'a>(index: Pattern, bounds: impl RangeBounds<&'a str>) -> Self {
        let [from, to] =
            [bounds.start_bound(), bounds.end_bound()].map(|it| it.map(|&text| text.into()));
        Self { index: Some(index), from, to, ..Self::new() }
    }

    /// Default: forward.
    pub fn direction(self, direction: Direction) -> Self {
        Self { direction, ..self }
    }

    /// Stops after this many rows.
    pub fn limit(self, rows: u64) -> Self {
        Self { limit: Some(rows), ..self }
    }

    /// Without it, each block is read alone when it is needed. Default: with.
    pub fn prefetch(self, prefetch: bool) -> Self {
        Self { prefetch, ..self }
    }

    /// The bytes in which a scan by index keeps the table's pages. Default: 128 MiB, as for
    /// `shared_buffers`.
    pub fn pool_size(self, bytes: u64) -> Self {
        Self { pool_size: bytes, ..self }
    }

    pub(super) fn has_bounds(&self) -> bool {
        self.from != Bound::Unbounded || self.to != Bound::Unbounded
    }
}

impl Default for Query {
    fn default() -> Self {
        Self::new()
    }
}
