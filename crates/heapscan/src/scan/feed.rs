//! The TIDs between an index and the table's read stream.
//!
//! ```text
//!              taken             named
//!                v                 v
//!   batches  [ 7 7 9 ] [ 9 9 4 ] [ 5 5 6 ]  <- the index
//!   blocks     7   9         4     5
//! ```
//!
//! The scan takes TIDs at the front. The stream runs ahead, and names a block wherever a TID's
//! differs from the one before. The scan asks for a page by the same rule, so the two stay in step,
//! and a run of TIDs on one block is one access even where it spans batches.
//!
//! The feed *pauses* the stream while it holds too many batches. It *yields* when look-ahead has
//! used up its [`credit`]. Only different blocks earn that: many hits on a few say nothing about how
//! long the scan will last.

use std::collections::VecDeque;

use pagefile::readstream::{BlockSource, BoxError, Next};
use pagefile::{BlockNumber, ReadError, Tid};

use super::credit;

/// Leaves of a well-correlated index lead to few blocks each, so deep look-ahead needs many.
const MOST_BATCHES: usize = 64;

pub(super) struct Feed<B> {
    /// `None` once it has ended or failed.
    index: Option<B>,
    /// Held back until the scan gets there, which it may never do.
    failure: Option<ReadError>,
    batches: VecDeque<Vec<Tid>>,
    /// The TIDs of the first batch that the scan has taken.
    taken: usize,
    /// The batch, and the place in it, of the first TID that the stream has not seen.
    named: (usize, usize),
    last_named: Option<BlockNumber>,
    /// Blocks named whose pages the scan has not had.
    ahead: u32,
    needed: DistinctBlocks,
    is_paused: bool,
}

impl<B: Iterator<Item = Result<Vec<Tid>, ReadError>>> Feed<B> {
    pub fn new(index: B) -> Self {
        Self {
            index: Some(index),
            failure: None,
            batches: VecDeque::new(),
            taken: 0,
            named: (0, 0),
            last_named: None,
            ahead: 0,
            needed: DistinctBlocks::new(),
            is_paused: false,
        }
    }

    /// The scan's next TID, unless it lies in another batch.
    #[inline]
    pub fn peek(&self) -> Option<Tid> {
        self.batches.front()?.get(self.taken).copied()
    }

    /// The TID that many after it, if that is in the same batch and on another block than the last.
    #[inline]
    pub fn peek_jump(&self, ahead: usize) -> Option<Tid> {
        let [before, tid] = *self.batches.front()?.get(self.taken + ahead - 1..)?.first_chunk()?;
        Some(tid).filter(|tid| tid.block != before.block)
    }

    #[inline]
    pub fn take(&mut self) {
        self.taken += 1;
    }

    /// Lets go of the batch that the scan has finished. `false` if there is no other.
    pub fn next_batch(&mut self) -> Result<bool, ReadError> {
        self.batches.pop_front();
        self.taken = 0;
        // What the stream had not seen of it was all on the block that it named last.
        self.named = self.named.0.checked_sub(1).map_or((0, 0), |batch| (batch, self.named.1));
        if !self.batches.is_empty() || self.read_batch() {
            return Ok(true);
        }
        self.failure.take().map_or(Ok(false), Err)
    }

    /// Whether the stream has been paused since this was last asked.
    pub fn take_pause(&mut self) -> bool {
        std::mem::take(&mut self.is_paused)
    }

    /// Notes that the scan has had the answer for this block.
    #[inline]
    pub fn delivered(&mut self, block: BlockNumber) {
        self.ahead -= 1;
        self.needed.add(block);
    }

    fn read_batch(&mut self) -> bool {
        match self.index.as_mut().and_then(Iterator::next) {
            Some(Ok(batch)) => self.batches.push_back(batch),
            Some(Err(error)) => (self.index, self.failure) = (None, Some(error)),
            None => self.index = None,
        }
        self.index.is_some()
    }
}

impl<B: Iterator<Item = Result<Vec<Tid>, ReadError>>> BlockSource for Feed<B> {
    type Data = ();

    #[inline]
    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        if self.ahead >= credit(self.needed.count) {
            return Ok(Next::Yield);
        }
        loop {
            let (batch, place) = self.named;
            if let Some(tids) = self.batches.get(batch) {
                let is_new = |tid: &Tid| Some(tid.block) != self.last_named;
                let Some(skipped) = tids[place..].iter().position(is_new) else {
                    self.named = (batch + 1, 0);
                    continue;
                };
                let block = tids[place + skipped].block;
                (self.named, self.last_named) = ((batch, place + skipped + 1), Some(block));
                self.ahead += 1;
                return Ok(Next::block(block, ()));
            } else if batch == MOST_BATCHES {
                self.is_paused = true;
                return Ok(Next::Pause);
            } else if !self.read_batch() {
                return Ok(Next::End);
            }
        }
    }
}

/// Counts different blocks in fixed space. Collisions make it count too few, never too many.
struct DistinctBlocks {
    seen: Box<[u64; Self::SLOTS / 64]>,
    count: u32,
}

impl DistinctBlocks {
    /// Several times the distance that a stream's default memory allows.
    const SLOTS: usize = 8192;

    fn new() -> Self {
        Self { seen: Box::new([0; _]), count: 0 }
    }

    #[inline]
    fn add(&mut self, block: BlockNumber) {
        // Multiplying by 2^32 over the golden ratio spreads blocks that lie at a regular stride.
        let slot = (block.wrapping_mul(0x9E37_79B9) >> (32 - Self::SLOTS.ilog2())) as usize;
        let (word, bit) = (&mut self.seen[slot / 64], 1 << (slot % 64));
        self.count += u32::from(*word & bit == 0);
        *word |= bit;
    }
}
