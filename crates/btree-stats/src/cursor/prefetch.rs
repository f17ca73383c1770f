//! Prefetches leaves during a long scan.
//!
//! A leaf links only to its neighbours, but a parent links to hundreds of leaves. So the downlinks
//! on level 1 are used to predict the scan's leaves, and are fed to a read stream. They are only
//! hints: the scan still follows the sibling links, and directly reads any leaf that was not
//! predicted.

use std::collections::VecDeque;

use pagefile::readstream::{
    self, BlockRequest, BlockSource, BoxError, Next, OwnedPage, ReadStream, StreamOptions,
};
use pagefile::{BlockNumber, IoReport, PageSource};

use super::accesses::LEAF;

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
