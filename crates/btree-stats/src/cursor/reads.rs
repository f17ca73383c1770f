//! Counts the pages that searches read, and prefetches leaves during a long scan.
//!
//! A leaf links only to its neighbours, but a parent links to hundreds of leaves. So the downlinks
//! on level 1 are used to predict the scan's leaves, and are fed to a read stream. They are only
//! hints: the scan still follows the sibling links, and directly reads any leaf that was not
//! predicted.

use std::collections::VecDeque;

use pagefile::readstream::{
    self, AccessClass, BlockRequest, BlockSource, BoxError, BufferPool, FileId, Next, OwnedPage,
    ReadStream, StreamOptions,
};
use pagefile::{BlockNumber, IoReport, PageSource};

pub(super) const LEAF: AccessClass = AccessClass(1);
pub(super) const INTERNAL: AccessClass = AccessClass(2);

/// How often the searches of a [`Btree`](crate::Btree) found their pages in its buffer pool.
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

/// The predicted leaves, and the stream that reads them.
#[derive(Debug)]
pub(super) struct LeafPrefetch(ReadStream<PredictedLeaves>);

#[derive(Default)]
struct PredictedLeaves {
    /// The predicted leaves that the scan has not yet reached.
    blocks: VecDeque<BlockNumber>,
    /// How many of `blocks` the stream has requested.
    requested: usize,
    /// The number of predicted leaves that the scan has reached. The look-ahead distance is limited
    /// to this, so a scan that stops early wastes no more reads than it has used.
    used: usize,
}

impl BlockSource for PredictedLeaves {
    type Data = ();

    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        let Some(&block) = self.blocks.get(self.requested).filter(|_| self.requested <= self.used)
        else {
            return Ok(Next::Yield);
        };
        self.requested += 1;
        Ok(Next::Block(BlockRequest::new(block, ()).class(LEAF)))
    }
}

impl LeafPrefetch {
    pub fn open(source: &PageSource, options: &StreamOptions) -> Result<Self, readstream::Error> {
        options.open(source, PredictedLeaves::default()).map(Self)
    }

    /// Returns the number of predicted leaves that the scan has not yet reached.
    pub fn len(&self) -> usize {
        self.0.source().blocks.len()
    }

    pub fn predict(&mut self, blocks: impl IntoIterator<Item = BlockNumber>) {
        self.0.source_mut().blocks.extend(blocks);
    }

    /// Discards all predictions.
    pub fn clear(&mut self) {
        self.0.reset();
        *self.0.source_mut() = PredictedLeaves::default();
    }

    /// Returns the page of `block`, if that is the next predicted leaf and it could be read.
    pub fn take(&mut self, block: BlockNumber) -> Option<OwnedPage> {
        self.0.source().blocks.front().filter(|&&next| next == block)?;
        let Ok(Some(page)) = self.0.next_page().map(|page| page.map(|it| it.into_owned())) else {
            self.clear();
            return None;
        };
        let predicted = self.0.source_mut();
        predicted.blocks.pop_front();
        (predicted.requested, predicted.used) = (predicted.requested - 1, predicted.used + 1);
        Some(page)
    }

    pub fn io(&self) -> IoReport {
        IoReport::of(&self.0)
    }
}
