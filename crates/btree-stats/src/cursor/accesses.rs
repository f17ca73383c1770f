//! Hit ratios by the kind of page.

use pagefile::readstream::{AccessClass, BufferPool, FileId};

pub(super) const LEAF: AccessClass = AccessClass(1);
pub(super) const INTERNAL: AccessClass = AccessClass(2);

/// How often the searches of a [`Btree`](super::Btree) found their pages in its pool.
///
/// The few internal pages are nearly always there, so the overall ratio, which is all that a server
/// reports, hides how often the leaves are not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageAccesses {
    /// Leaves that were in the pool.
    pub leaf_hits: u64,
    /// Leaves that had to be read.
    pub leaf_reads: u64,
    /// Other pages that were in the pool.
    pub internal_hits: u64,
    /// Other pages that had to be read, the metapage among them.
    pub internal_reads: u64,
}

impl PageAccesses {
    /// The accesses so far of every tree that uses `pool`.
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

    /// The percentage of all accesses that were hits; NaN if there were none.
    pub fn hit_ratio(&self) -> f64 {
        percent(self.leaf_hits + self.internal_hits, self.leaf_reads + self.internal_reads)
    }

    /// The same for leaves alone.
    pub fn leaf_hit_ratio(&self) -> f64 {
        percent(self.leaf_hits, self.leaf_reads)
    }
}

fn percent(hits: u64, reads: u64) -> f64 {
    100.0 * hits as f64 / (hits + reads) as f64
}
