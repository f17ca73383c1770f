//! What `scan` is asked for.

use pagefile::Direction;

use crate::Pattern;

/// Which rows [`Job::scan`](crate::Job::scan) takes, and in what order. By default: all, as they lie.
#[derive(Clone, Debug)]
#[must_use]
pub struct Query {
    pub(super) index: Option<Pattern>,
    pub(super) from: Option<String>,
    pub(super) to: Option<String>,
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
            from: None,
            to: None,
            direction: Direction::Forward,
            limit: None,
            prefetch: true,
            pool_size: 128 << 20,
        }
    }

    /// A scan in the order of this B-tree of the table, over the keys `>= from` and `<= to`.
    ///
    /// A bound is written as the server prints it. Several columns are separated by commas, with
    /// CSV's quotes, and compare as a row does in SQL.
    pub fn by_index(index: Pattern, from: Option<&str>, to: Option<&str>) -> Self {
        let [from, to] = [from, to].map(|bound| bound.map(str::to_owned));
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
        self.from.is_some() || self.to.is_some()
    }
}

impl Default for Query {
    fn default() -> Self {
        Self::new()
    }
}
