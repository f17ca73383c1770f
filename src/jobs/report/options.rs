//! The settings of a report.

/// When an index is worth rebuilding, or a table rewriting: if that reclaims both a size and a
/// percentage.
#[derive(Clone, Debug)]
#[must_use]
pub struct ReportOptions {
    pub(super) min_size: u64,
    pub(super) min_percent: f64,
    pub(super) block_maps: usize,
}

impl ReportOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self { min_size: 1 << 20, min_percent: 20.0, block_maps: 0 }
    }

    /// The least gain in bytes. Default: 1 MiB.
    pub fn min_size(self, bytes: u64) -> Self {
        Self { min_size: bytes, ..self }
    }

    /// The least gain as a percentage of the relation's size. Default: 20.
    pub fn min_percent(self, percent: f64) -> Self {
        Self { min_percent: percent, ..self }
    }

    /// Maps the blocks of this many of the largest relations, if they have 128 or more. Default: 0.
    pub fn block_maps(self, indexes: usize) -> Self {
        Self { block_maps: indexes, ..self }
    }
}

impl Default for ReportOptions {
    fn default() -> Self {
        Self::new()
    }
}
