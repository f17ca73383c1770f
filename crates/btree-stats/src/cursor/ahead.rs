//! Reading leaves ahead of a long scan.
//!
//! A leaf names only its neighbour, but their parents name hundreds. So the downlinks of level 1
//! feed a read stream. They are mere hints: the scan still goes by the sibling links, and reads for
//! itself a leaf that was not foreseen.

use std::collections::VecDeque;

use pagefile::readstream::{
    self, BlockRequest, BlockSource, BoxError, Next, OwnedPage, ReadStream, StreamOptions,
};
use pagefile::{BlockNumber, IoReport, PageSource};

use super::accesses::LEAF;

/// The leaves that have been foreseen, and the stream that reads them.
#[derive(Debug)]
pub(super) struct LeavesAhead(ReadStream<Hints>);

#[derive(Default)]
struct Hints {
    /// Those that the scan has not reached.
    blocks: VecDeque<BlockNumber>,
    /// How many of them the stream has.
    named: usize,
    /// The leaves that were foreseen and reached. Look-ahead goes no further than that, so a scan
    /// that stops early wastes no more than it has used.
    used: usize,
}

impl BlockSource for Hints {
    type Data = ();

    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        let Some(&block) = self.blocks.get(self.named).filter(|_| self.named <= self.used) else {
            return Ok(Next::Yield);
        };
        self.named += 1;
        Ok(Next::Block(BlockRequest::new(block, ()).class(LEAF)))
    }
}

impl LeavesAhead {
    pub fn open(source: &PageSource, options: &StreamOptions) -> Result<Self, readstream::Error> {
        options.open(source, Hints::default()).map(Self)
    }

    /// How many leaves are foreseen.
    pub fn len(&self) -> usize {
        self.0.source().blocks.len()
    }

    pub fn foresee(&mut self, blocks: impl IntoIterator<Item = BlockNumber>) {
        self.0.source_mut().blocks.extend(blocks);
    }

    /// Forgets them.
    pub fn clear(&mut self) {
        self.0.reset();
        *self.0.source_mut() = Hints::default();
    }

    /// The page of `block`, if it is the next leaf foreseen and could be read.
    pub fn take(&mut self, block: BlockNumber) -> Option<OwnedPage> {
        self.0.source().blocks.front().filter(|&&next| next == block)?;
        let Ok(Some(page)) = self.0.next_page().map(|page| page.map(|it| it.into_owned())) else {
            self.clear();
            return None;
        };
        let hints = self.0.source_mut();
        hints.blocks.pop_front();
        (hints.named, hints.used) = (hints.named - 1, hints.used + 1);
        Some(page)
    }

    pub fn io(&self) -> IoReport {
        IoReport::of(&self.0)
    }
}
