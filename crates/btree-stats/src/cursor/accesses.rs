//! Buffer pool hit ratios, separately for leaves and internal pages.

use pagefile::readstream::{AccessClass, BufferPool, FileId};

pub(super) const LEAF: AccessClass = AccessClass(1);
pub(super) const INTERNAL: AccessClass = AccessClass(2);

/// How often the searches of a [`Btree`](super::Btree) found their pages in its buffer pool.
///
/// The few internal pages are nearly always in the pool. The overall hit ratio, which is all that a
/// server reports, therefore hides how often leaves have to be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageAccesses {
    /// The number of accesses to a leaf that was in the pool.
    pub leaf_hits: u64,
    /// The number of leaves that had to be read.
    pub leaf_reads: u64,
    /// The number of accesses to any other page that was in the pool.
    pub internal_hits: u64,
    /// The number of other pages that had to be read, including the metapage.
    pub internal_reads: u64,
}

impl PageAccesses {
    /// Returns the accesses so far of all trees that use `pool`.
    pub fn of(pool: &BufferPool) -> Self {
        let [leaf, internal] =
            [LEAF, INTERNAL].map(|it| pool.class_counters(FileId::default(), it));
        Self {
            leaf_hits: leaf.hits,
            leaf_reads: leaf.blocks_read,
            internal_hits: internal.hits,
            internal_reads: internal.blocks_read,
        }
    }

    /// Returns the percentage of all accesses that were hits, or NaN if there were no accesses.
    pub fn hit_ratio(&self) -> f64 {
        percent(self.leaf_hits + self.internal_hits, self.leaf_reads + self.internal_reads)
    }

    /// Returns the percentage of leaf accesses that were hits, or NaN if there were none.
    pub fn leaf_hit_ratio(&self) -> f64 {
        percent(self.leaf_hits, self.leaf_reads)
    }
}

fn percent(hits: u64, reads: u64) -> f64 {
    100.0 * hits as f64 / (hits + reads) as f64
}
