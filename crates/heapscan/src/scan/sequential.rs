//! The sequential scan, which corresponds to `heapgettup_pagemode`, and the count of its rows.

use std::ops::Range;
use std::sync::Arc;

use pagefile::readstream::{
    self, BlockSource, BoxError, Next, OwnedPage, ReadStream, StreamOptions,
};
use pagefile::{
    BlockNumber, Direction, Fold, Folded, Fork, IoReport, ItemState, Page, ProblemKind, ReadError,
    ScanOptions,
};

use super::{Row, Table, finish_stream, max_look_ahead, page_problem, parse_verified, row_at};
use crate::{HeapPage, HeapPageError, Transactions, UnknownRows, Visibility};

/// Returns a table's visible rows in physical order, forward or backward. [`Table::scan`] starts
/// one.
///
/// It moves like a scrollable cursor: each call returns the row next to the previous one, and the
/// direction can change at any time. A new scan begins at the first row if its first call goes
/// forward, and at the last row if it goes backward. When the caller stops or changes direction,
/// the scan has read at most twice as many blocks as were needed.
#[derive(Debug)]
pub struct SeqScan {
    fork: Arc<Fork>,
    visibility: Visibility,
    stream: ReadStream<RemainingBlocks>,
    position: ScanPosition,
    /// The current page, or `None` if its block is damaged.
    page: Option<OwnedPage>,
    /// The line pointers of the visible rows on the current page.
    visible: Vec<u16>,
    unknown: UnknownRows,
}

#[derive(Clone, Copy, Debug)]
enum ScanPosition {
    Unstarted,
    /// On this block. Once a row of the block has been returned, this also holds its index in
    /// `visible`.
    On(BlockNumber, Option<usize>),
    /// Past the last row in this direction.
    Beyond(Direction),
}

/// The blocks that the stream has not yet requested.
struct RemainingBlocks {
    remaining: Range<BlockNumber>,
    direction: Direction,
    /// The number of blocks that the stream has requested and the scan has not yet received.
    ahead: u32,
    /// The number of blocks that the scan has received.
    delivered: u32,
}

impl RemainingBlocks {
    fn new(remaining: Range<BlockNumber>, direction: Direction) -> Self {
        Self { remaining, direction, ahead: 0, delivered: 0 }
    }
}

impl BlockSource for RemainingBlocks {
    type Data = ();

    #[inline]
    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        if self.ahead >= max_look_ahead(self.delivered) {
            return Ok(Next::Yield);
        }
        let block = match self.direction {
            Direction::Forward => self.remaining.next(),
            Direction::Backward => self.remaining.next_back(),
        };
        self.ahead += u32::from(block.is_some());
        Ok(block.map_or(Next::End, |block| Next::block(block, ())))
    }
}

impl Table {
    /// Counts the visible rows on several threads, without using the buffer pool. A damaged page is
    /// reported in the findings, and its rows are not counted.
    ///
    /// # Errors
    /// If a stream cannot be opened, or fails as a whole.
    pub fn count(
        &self,
        options: &ScanOptions,
    ) -> Result<(Folded<RowCount>, IoReport), readstream::Error> {
        self.source.fork().scan(options, || RowCount::new(&self.transactions))
    }

    /// Starts a sequential scan, in physical order. If there is a buffer pool, the scan uses only a
    /// small ring of its frames, like the server's `BAS_BULKREAD` strategy.
    ///
    /// # Errors
    /// If the stream cannot be opened.
    pub fn scan(&self, options: &StreamOptions) -> Result<SeqScan, readstream::Error> {
        let fork = Arc::clone(self.source.fork());
        let blocks = RemainingBlocks::new(0..fork.block_count(), Direction::Forward);
        Ok(SeqScan {
            stream: options.clone().pool_ring(true).open(&self.source, blocks)?,
            fork,
            visibility: self.visibility(),
            position: ScanPosition::Unstarted,
            page: None,
            visible: Vec::new(),
            unknown: UnknownRows::default(),
        })
    }
}

impl SeqScan {
    /// Returns the next visible row in `direction`, or `None` if there are no more.
    ///
    /// # Errors
    /// If a block is damaged. The scan can continue, without the rows of that block.
    #[inline]
    pub fn next_row(&mut self, direction: Direction) -> Result<Option<Row<'_>>, ReadError> {
        let offset = loop {
            if let Some(offset) = self.step_on_page(direction) {
                break offset;
            } else if !self.next_page(direction)? {
                return Ok(None);
            }
        };
        Ok(self.page.as_ref().map(|page| row_at(page, offset)))
    }

    /// Returns the number of tuples whose visibility the copy does not show, on the pages that the
    /// scan has entered. If the scan enters a page again after changing direction, the page is
    /// counted again.
    pub fn unknown(&self) -> UnknownRows {
        self.unknown
    }

    /// Returns the I/O statistics so far.
    pub fn io(&self) -> IoReport {
        IoReport::of(&self.stream)
    }

    /// Ends the scan and returns its I/O statistics, including blocks that were read ahead but not
    /// used.
    pub fn finish(self) -> IoReport {
        finish_stream(self.stream)
    }

    #[inline]
    fn step_on_page(&mut self, direction: Direction) -> Option<u16> {
        let ScanPosition::On(_, at) = &mut self.position else { return None };
        let next = match direction {
            Direction::Forward => at.map_or(0, |at| at + 1),
            Direction::Backward => at.unwrap_or(self.visible.len()).checked_sub(1)?,
        };
        let offset = *self.visible.get(next)?;
        *at = Some(next);
        Some(offset)
    }

    fn next_page(&mut self, direction: Direction) -> Result<bool, ReadError> {
        // Release the current page first, so that the next read can use its buffer.
        self.page = None;
        self.visible.clear();
        if self.stream.source().direction != direction {
            self.change_direction(direction);
        }
        let (block, page) = match self.stream.next_page() {
            Ok(Some(page)) => (page.block(), Ok(page.into_owned())),
            Err(readstream::Error::Block(failed)) => (failed.block(), Err(failed)),
            Err(error) => return Err(error.into()),
            Ok(None) => {
                self.position = ScanPosition::Beyond(direction);
                return Ok(false);
            }
        };
        self.position = ScanPosition::On(block, None);
        let blocks = self.stream.source_mut();
        (blocks.ahead, blocks.delivered) = (blocks.ahead - 1, blocks.delivered + 1);

        let page = page.map_err(|failed| self.fork.read_error(failed.into()))?;
        let add = |offset| self.visible.push(offset);
        match for_each_visible(parse_verified(&page), &mut self.visibility, add) {
            Ok(unknown) => self.unknown += unknown,
            Err(why) => {
                self.visible.clear();
                return Err(ReadError::Damaged(page_problem(&self.fork, block, &why)));
            }
        }
        self.page = Some(page);
        Ok(true)
    }

    /// Discards the blocks that were read ahead in the old direction, and restarts the stream in
    /// the new one. This is not needed for a change of direction within a page.
    fn change_direction(&mut self, direction: Direction) {
        let all = 0..self.fork.block_count();
        let remaining = match (self.position, direction) {
            (ScanPosition::On(block, _), Direction::Forward) => block + 1..all.end,
            (ScanPosition::On(block, _), Direction::Backward) => 0..block,
            (ScanPosition::Beyond(end), _) if end == direction => 0..0,
            (ScanPosition::Beyond(_) | ScanPosition::Unstarted, _) => all,
        };
        self.stream.reset();
        *self.stream.source_mut() = RemainingBlocks::new(remaining, direction);
    }
}

/// Calls `visit` with the number of each line pointer that has a visible tuple, and returns the
/// page's unknown rows. Like `page_collect_tuples`, it skips the visibility checks on an
/// all-visible page.
#[inline]
fn for_each_visible(
    page: Page<'_>,
    visibility: &mut Visibility,
    mut visit: impl FnMut(u16),
) -> Result<UnknownRows, HeapPageError> {
    let heap = HeapPage::parse(page)?;
    let is_all_visible = heap.is_all_visible();
    let mut unknown = UnknownRows::default();
    for (index, pointer) in page.line_pointers().enumerate() {
        if pointer.state() == ItemState::Normal {
            let number = index as u16 + 1;
            let tuple = heap.tuple_at(number, pointer)?;
            if !is_all_visible {
                let verdict = visibility.verdict(tuple).map_err(|it| it.at(number))?;
                unknown.count(verdict);
                if !verdict.is_visible() {
                    continue;
                }
            }
            visit(number);
        }
    }
    Ok(unknown)
}

/// Folds a table's pages into the result of `count(*)`.
#[derive(Clone, Debug)]
pub struct RowCount {
    visibility: Visibility,
    rows: u64,
    unknown: UnknownRows,
}

impl RowCount {
    /// Creates an empty fold.
    pub fn new(transactions: &Arc<Transactions>) -> Self {
        Self { visibility: Visibility::new(transactions), rows: 0, unknown: UnknownRows::default() }
    }

    /// Returns the number of visible rows in the pages added so far.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Returns the number of tuples so far whose visibility the copy does not show.
    pub fn unknown(&self) -> UnknownRows {
        self.unknown
    }
}

impl Fold for RowCount {
    type Error = HeapPageError;

    fn problem_kind(error: &HeapPageError) -> ProblemKind {
        error.kind()
    }

    #[inline]
    fn add(&mut self, _: BlockNumber, page: Page<'_>) -> Result<(), HeapPageError> {
        let mut rows = 0;
        self.unknown += for_each_visible(page, &mut self.visibility, |_| rows += 1)?;
        self.rows += rows;
        Ok(())
    }

    fn merge(&mut self, next: Self) {
        self.rows += next.rows;
        self.unknown += next.unknown;
    }
}
