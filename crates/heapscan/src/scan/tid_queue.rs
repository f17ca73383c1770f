//! The queue of TIDs between an index and the table's read stream.
//!
//! ```text
//!              taken           requested
//!                v                 v
//!   batches  [ 7 7 9 ] [ 9 9 4 ] [ 5 5 6 ]  <- the index
//!   blocks     7   9         4     5
//! ```
//!
//! The scan takes TIDs from the front of the queue. The stream runs ahead of it, and requests a
//! block whenever a TID is on a different block than the TID before it. The scan asks for the next
//! page by the same rule, so the two stay in step. Consecutive TIDs on one block cost one access,
//! even if they are in different batches.
//!
//! The queue *pauses* the stream while it holds too many batches. It *yields* when the look-ahead
//! distance reaches [`max_look_ahead`]. Only distinct blocks raise that limit, because many hits on
//! a few blocks do not show that the scan will be long.

use std::collections::VecDeque;

use pagefile::readstream::{BlockSource, BoxError, Next};
use pagefile::{BlockNumber, ReadError, Tid};

use super::table::max_look_ahead;

/// If an index is well correlated with its table, each leaf points to only a few blocks. A long
/// look-ahead distance then needs many batches.
const MAX_BATCHES: usize = 64;

pub(super) struct TidQueue<B> {
    /// The source of batches, or `None` after it has ended or failed.
    index: Option<B>,
    /// An error from the index. It is returned only when the scan reaches it, and the caller may
    /// stop before that.
    failure: Option<ReadError>,
    batches: VecDeque<Vec<Tid>>,
    /// The number of TIDs that the scan has taken from the first batch.
    taken: usize,
    /// The first TID that the stream has not seen, as a batch and a position in that batch.
    requested: (usize, usize),
    last_requested: Option<BlockNumber>,
    /// The number of blocks that the stream has requested and the scan has not yet received.
    ahead: u32,
    needed: DistinctBlocks,
    is_paused: bool,
}

impl<B: Iterator<Item = Result<Vec<Tid>, ReadError>>> TidQueue<B> {
    pub fn new(index: B) -> Self {
        Self {
            index: Some(index),
            failure: None,
            batches: VecDeque::new(),
            taken: 0,
            requested: (0, 0),
            last_requested: None,
            ahead: 0,
            needed: DistinctBlocks::new(),
            is_paused: false,
        }
    }

    /// Returns the scan's next TID, or `None` at the end of the current batch.
    #[inline]
    pub fn peek(&self) -> Option<Tid> {
        self.batches.front()?.get(self.taken).copied()
    }

    /// Returns the TID that comes `ahead` places after the next one, if it is in the same batch and
    /// on a different block than the TID before it.
    #[inline]
    pub fn peek_block_change(&self, ahead: usize) -> Option<Tid> {
        let [before, tid] = *self.batches.front()?.get(self.taken + ahead - 1..)?.first_chunk()?;
        Some(tid).filter(|tid| tid.block != before.block)
    }

    #[inline]
    pub fn take(&mut self) {
        self.taken += 1;
    }

    /// Drops the batch that the scan has finished. Returns `false` if no batch follows.
    pub fn next_batch(&mut self) -> Result<bool, ReadError> {
        self.batches.pop_front();
        self.taken = 0;
        // If the stream had not seen the end of that batch, the remaining TIDs were all on the
        // block that it requested last, so nothing is lost.
        self.requested =
            self.requested.0.checked_sub(1).map_or((0, 0), |batch| (batch, self.requested.1));
        if !self.batches.is_empty() || self.read_batch() {
            return Ok(true);
        }
        self.failure.take().map_or(Ok(false), Err)
    }

    /// Returns whether the stream has been paused since the last call.
    pub fn take_pause(&mut self) -> bool {
        std::mem::take(&mut self.is_paused)
    }

    /// Records that the scan has received the page, or the error, for this block.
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

impl<B: Iterator<Item = Result<Vec<Tid>, ReadError>>> BlockSource for TidQueue<B> {
    type Data = ();

    #[inline]
    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        if self.ahead >= max_look_ahead(self.needed.count) {
            return Ok(Next::Yield);
        }
        loop {
            let (batch, place) = self.requested;
            if let Some(tids) = self.batches.get(batch) {
                let is_new = |tid: &Tid| Some(tid.block) != self.last_requested;
                let Some(skipped) = tids[place..].iter().position(is_new) else {
                    self.requested = (batch + 1, 0);
                    continue;
                };
                let block = tids[place + skipped].block;
                (self.requested, self.last_requested) = ((batch, place + skipped + 1), Some(block));
                self.ahead += 1;
                return Ok(Next::block(block, ()));
            } else if batch == MAX_BATCHES {
                self.is_paused = true;
                return Ok(Next::Pause);
            } else if !self.read_batch() {
                return Ok(Next::End);
            }
        }
    }
}

/// Counts distinct blocks in a fixed amount of memory. Hash collisions can make the count too low,
/// but never too high.
struct DistinctBlocks {
    seen: Box<[u64; Self::SLOTS / 64]>,
    count: u32,
}

impl DistinctBlocks {
    /// This is several times the look-ahead distance that a stream's default memory limit allows.
    const SLOTS: usize = 8192;

    fn new() -> Self {
        Self { seen: Box::new([0; _]), count: 0 }
    }

    #[inline]
    fn add(&mut self, block: BlockNumber) {
        // Fibonacci hashing (the factor is 2^32 divided by the golden ratio) spreads out blocks
        // that are a regular distance apart.
        let slot = (block.wrapping_mul(0x9E37_79B9) >> (32 - Self::SLOTS.ilog2())) as usize;
        let (word, bit) = (&mut self.seen[slot / 64], 1 << (slot % 64));
        self.count += u32::from(*word & bit == 0);
        *word |= bit;
    }
}
