//! Fetches the rows that index entries point to.
//!
//! If an update changes no indexed column and the new version fits on the same page, the server
//! adds no index entry. The new version is a *heap-only tuple* (HOT), and a scan reaches it by
//! following a chain from the entry's line pointer. Pruning later turns that line pointer into a
//! redirect, or marks it dead.
//!
//! A queue of TIDs lies between the index and the table's read stream:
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
use std::fmt::Display;
use std::sync::Arc;

use pagefile::readstream::{
    AccessClass, BlockSource, BoxError, BufferPool, Next, OwnedPage, ReadStream, StreamOptions,
};
use pagefile::{
    BlockNumber, Fork, IoReport, ItemState, LINE_POINTER_SIZE, PAGE_HEADER_SIZE, Page, PageReader,
    ProblemKind, ReadError, Tid, readstream,
};

use super::{Row, Table, finish_stream, max_look_ahead, page_problem, parse_verified, row_at};
use crate::{HeapPage, HeapPageError, StatusError, UnknownRows, Verdict, Visibility};

/// The start of a tuple that is prefetched into the CPU cache: its header and its first value.
const TUPLE_PREFETCH_BYTES: usize = 32;

impl Table {
    /// Starts a scan of the rows that an index's TIDs point to, in the order of those TIDs. The
    /// TIDs come in `batches`, for example one batch for each leaf.
    ///
    /// For a scan that does not prefetch, use [`StreamOptions::without_look_ahead`].
    ///
    /// # Errors
    /// If the stream cannot be opened.
    pub fn fetch<B: IntoIterator<Item = Result<Vec<Tid>, ReadError>>>(
        &self,
        batches: B,
        options: &StreamOptions,
    ) -> Result<TidScan<B::IntoIter>, readstream::Error> {
        Ok(TidScan {
            rows: RowFinder::new(self),
            pool: self.source.pool().cloned(),
            stream: options.open(&self.source, TidQueue::new(batches.into_iter()))?,
            block: None,
            page: None,
        })
    }

    /// Opens a reader for TIDs that are not known in advance.
    ///
    /// # Errors
    /// If the stream cannot be opened.
    pub fn reader(&self, options: &StreamOptions) -> Result<RowReader, readstream::Error> {
        let reader = PageReader::open(&self.source, options)?;
        Ok(RowReader { rows: RowFinder::new(self), reader, page: None })
    }
}

/// The part of an index scan that reads the table. [`Table::fetch`] starts one.
///
/// It reads ahead across batches, but holds at most 64 of them. If the caller stops early, the scan
/// has read at most twice as many blocks as were needed.
#[derive(Debug)]
pub struct TidScan<B: Iterator<Item = Result<Vec<Tid>, ReadError>>> {
    rows: RowFinder,
    pool: Option<BufferPool>,
    stream: ReadStream<TidQueue<B>>,
    /// The block of the last TID. `page` holds its content, or `None` if the block is damaged.
    block: Option<BlockNumber>,
    page: Option<OwnedPage>,
}

impl<B: Iterator<Item = Result<Vec<Tid>, ReadError>>> TidScan<B> {
    /// Returns the next visible row, or `None` after the last one.
    ///
    /// # Errors
    /// If a TID has no valid target in the table, or its block is damaged. The scan can continue
    /// after such an error. An error from the batches is returned after the rows that precede it,
    /// and ends the scan.
    #[inline]
    pub fn next_row(&mut self) -> Result<Option<Row<'_>>, ReadError> {
        let offset = loop {
            let Some(tid) = self.stream.source().peek() else {
                if self.next_batch()? {
                    continue;
                }
                return Ok(None);
            };
            if self.block != Some(tid.block) {
                self.next_page(tid)?;
            }
            self.stream.source_mut().taken += 1;
            if let Some(page) = &self.page
                && let Some(offset) = self.rows.visible_version(page, tid)?
            {
                break offset;
            }
        };
        Ok(self.page.as_ref().map(|page| row_at(page, offset)))
    }

    /// Returns the number of TIDs so far whose row's visibility the copy does not show.
    pub fn unknown(&self) -> UnknownRows {
        self.rows.unknown
    }

    /// Ends the scan and returns its I/O statistics, including blocks that were read ahead but not
    /// used.
    pub fn finish(self) -> IoReport {
        finish_stream(self.stream)
    }

    fn next_batch(&mut self) -> Result<bool, ReadError> {
        if std::mem::take(&mut self.stream.source_mut().is_paused) {
            self.stream.resume();
        }
        self.stream.source_mut().next_batch()
    }

    /// Prefetches upcoming rows into the CPU cache. When rows are scattered, the CPU would
    /// otherwise wait for memory twice for each row: for the line pointer, and then for the tuple.
    /// So the line pointer is prefetched four rows ahead, and the tuple two rows ahead.
    #[inline]
    fn prefetch_into_cpu_cache(&self) {
        let (Some(pool), queue) = (&self.pool, self.stream.source()) else { return };
        if let Some(Tid { block, offset }) = queue.peek_block_change(4) {
            let pointer =
                PAGE_HEADER_SIZE + usize::from(offset.saturating_sub(1)) * LINE_POINTER_SIZE;
            pool.warm(block.into(), |page| [0, pointer, page.len() - 1]);
        }
        if let Some(Tid { block, offset }) = queue.peek_block_change(2) {
            let pointer = |page: &[u8]| Page::parse(page).ok()?.line_pointer(offset);
            pool.warm(block.into(), |page| {
                pointer(page)
                    .map_or([0; 2], |it| [it.offset(), it.offset() + TUPLE_PREFETCH_BYTES - 1])
            });
        }
    }

    fn next_page(&mut self, tid: Tid) -> Result<(), ReadError> {
        self.prefetch_into_cpu_cache();
        // Release the current page first, so that the next read can use its buffer.
        self.page = None;
        let outcome = match self.stream.next_page() {
            Ok(page) => {
                let page = page.expect("the queue requests the block of every TID");
                assert_eq!(page.block(), tid.block, "the stream and the scan are out of step");
                self.page = Some(page.into_owned());
                Ok(())
            }
            Err(error @ readstream::Error::Block(_)) => {
                self.rows.check_block(tid).and(Err(self.rows.fork.read_error(error)))
            }
            Err(error) => return Err(error.into()),
        };
        self.block = Some(tid.block);
        self.stream.source_mut().delivered(tid.block);
        outcome
    }
}

/// Fetches rows one TID at a time, without look-ahead. [`Table::reader`] opens one.
#[derive(Debug)]
pub struct RowReader {
    rows: RowFinder,
    reader: PageReader,
    page: Option<OwnedPage>,
}

impl RowReader {
    /// Returns the visible version of the row that an index entry with this TID points to, or
    /// `None` if no version is visible.
    ///
    /// # Errors
    /// If the TID has no valid target in the table, or its block is damaged.
    pub fn fetch(&mut self, tid: Tid) -> Result<Option<Row<'_>>, ReadError> {
        self.rows.check_block(tid)?;
        let held = self.page.take().filter(|page| page.block() == tid.block);
        let page = held.map_or_else(|| self.reader.read(tid.block, AccessClass::default()), Ok)?;
        let page = self.page.insert(page);
        Ok(self.rows.visible_version(page, tid)?.map(|offset| row_at(page, offset)))
    }

    /// Returns the number of TIDs so far whose row's visibility the copy does not show.
    pub fn unknown(&self) -> UnknownRows {
        self.rows.unknown
    }
}

/// Finds the visible version of the row that an index entry points to.
#[derive(Debug)]
struct RowFinder {
    fork: Arc<Fork>,
    visibility: Visibility,
    unknown: UnknownRows,
}

impl RowFinder {
    fn new(table: &Table) -> Self {
        let fork = Arc::clone(table.source.fork());
        Self { fork, visibility: table.visibility(), unknown: UnknownRows::default() }
    }

    /// Returns the line pointer of the visible tuple in the HOT chain that begins at `tid`, which
    /// is on `page`. Follows `heap_hot_search_buffer`.
    ///
    /// A chain is a single row, so it adds at most one to `unknown`.
    #[inline]
    fn visible_version(&mut self, page: &[u8], tid: Tid) -> Result<Option<u16>, ReadError> {
        let (Self { fork, visibility, unknown }, page) = (self, parse_verified(page));
        let damaged = |why: HeapPageError| ReadError::Damaged(page_problem(fork, tid.block, &why));
        // VACUUM removes index entries before it frees their line pointers, so an entry never
        // points to a line pointer that is missing or unused.
        let dangling = |what| {
            entry_error(fork, tid.block, format_args!("an index entry points to {tid}, {what}"))
        };
        let heap = HeapPage::parse(page).map_err(damaged)?;
        let Some(head) = page.line_pointer(tid.offset) else {
            return Err(dangling("which is past the page's last line pointer"));
        };
        let mut offset = match head.state() {
            ItemState::Normal => tid.offset,
            ItemState::Redirect => head.offset() as u16,
            ItemState::Dead => return Ok(None),
            ItemState::Unused => return Err(dangling("which is an unused line pointer")),
        };
        let mut tuple = match (head.state(), heap.tuple(offset).map_err(damaged)?) {
            (ItemState::Normal, Some(tuple)) if !tuple.is_heap_only() => tuple,
            (ItemState::Normal, _) => {
                return Err(dangling("which is a heap-only tuple and not the root of a HOT chain"));
            }
            (_, Some(tuple)) if tuple.is_heap_only() => tuple,
            _ => return Err(damaged(HeapPageError::Redirect(tid.offset))),
        };
        let mut may_be_visible = false;
        for _ in 0..page.line_pointers().len() {
            let unreadable = |why: StatusError| damaged(why.at(offset));
            let verdict = visibility.verdict(tuple).map_err(unreadable)?;
            may_be_visible |= verdict == Verdict::InsertionUnknown;
            if verdict.is_visible() {
                unknown.count(verdict);
                return Ok(Some(offset));
            }
            let mut newer = None;
            if tuple.is_hot_updated() {
                let (updater, next) =
                    (visibility.updater(tuple).map_err(unreadable)?, tuple.ctid());
                if updater.is_some() && next.block != tid.block {
                    return Err(damaged(HeapPageError::ChainLeavesPage(tid.offset)));
                }
                // If the update was rolled back, the new version may have been pruned and its line
                // pointer reused. As on the server, the chain ends where xmin does not match.
                newer = heap
                    .tuple(next.offset)
                    .map_err(damaged)?
                    .filter(|it| Some(it.xmin()) == updater);
            }
            let Some(newer) = newer else {
                unknown.counted_dead += u64::from(may_be_visible);
                return Ok(None);
            };
            (offset, tuple) = (tuple.ctid().offset, newer);
        }
        Err(damaged(HeapPageError::ChainLoops(tid.offset)))
    }

    /// Returns an error if the block of `tid` is past the end of the table.
    fn check_block(&self, tid: Tid) -> Result<(), ReadError> {
        let blocks = self.fork.block_count();
        if tid.block < blocks {
            return Ok(());
        }
        let why = format_args!(
            "an index entry points to {tid}, past the end of the table, which has {blocks} blocks"
        );
        Err(entry_error(&self.fork, tid.block, why))
    }
}

/// Returns the error for an index entry that disagrees with the table.
#[cold]
fn entry_error(fork: &Fork, block: BlockNumber, why: impl Display) -> ReadError {
    fork.contradiction(fork.problem(block, why).with_kind(ProblemKind::IndexEntries))
}

/// If an index is well correlated with its table, each leaf points to only a few blocks. A long
/// look-ahead distance then needs many batches.
const MAX_BATCHES: usize = 64;

struct TidQueue<B> {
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
