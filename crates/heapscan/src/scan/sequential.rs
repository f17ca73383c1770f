//! The sequential scan.

use std::ops::Range;
use std::sync::Arc;

use pagefile::readstream::{
    self, BlockSource, BoxError, Next, OwnedPage, ReadStream, StreamOptions,
};
use pagefile::{BlockNumber, Direction, Fork, IoReport, ReadError};

use super::count::for_each_visible;
use super::{Row, Table, checked, credit, drain, row_at};
use crate::{UnknownRows, Visibility};

/// A table's rows in physical order, either way. [`Table::scan`] starts one.
///
/// It moves as a scrollable cursor does: each row is the neighbour of the one before, whichever way
/// that was reached. A new scan begins at the end that its first direction leads away from.
/// Wherever the caller stops or turns, it has read at most twice the blocks that were needed.
#[derive(Debug)]
pub struct SeqScan {
    fork: Arc<Fork>,
    visibility: Visibility,
    stream: ReadStream<Blocks>,
    position: Position,
    /// `None` on a damaged block.
    page: Option<OwnedPage>,
    /// The line pointers of that page's rows.
    visible: Vec<u16>,
    unknown: UnknownRows,
}

#[derive(Clone, Copy, Debug)]
enum Position {
    Unstarted,
    /// On this block, and at this index of `visible` once one of its rows has been given.
    On(BlockNumber, Option<usize>),
    /// Past the last row in this direction.
    Beyond(Direction),
}

/// The blocks that the stream has yet to ask for.
struct Blocks {
    left: Range<BlockNumber>,
    direction: Direction,
    /// Blocks named whose pages the scan has not had, and those that it has.
    ahead: u32,
    delivered: u32,
}

impl Blocks {
    fn new(left: Range<BlockNumber>, direction: Direction) -> Self {
        Self { left, direction, ahead: 0, delivered: 0 }
    }
}

impl BlockSource for Blocks {
    type Data = ();

    #[inline]
    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        if self.ahead >= credit(self.delivered) {
            return Ok(Next::Yield);
        }
        let block = match self.direction {
            Direction::Forward => self.left.next(),
            Direction::Backward => self.left.next_back(),
        };
        self.ahead += u32::from(block.is_some());
        Ok(block.map_or(Next::End, |block| Next::block(block, ())))
    }
}

impl SeqScan {
    pub(super) fn open(table: &Table, options: &StreamOptions) -> Result<Self, readstream::Error> {
        let fork = Arc::clone(table.source.fork());
        let blocks = Blocks::new(0..fork.block_count(), Direction::Forward);
        Ok(Self {
            stream: options.clone().pool_ring(true).open(&table.source, blocks)?,
            fork,
            visibility: table.visibility(),
            position: Position::Unstarted,
            page: None,
            visible: Vec::new(),
            unknown: UnknownRows::default(),
        })
    }

    /// The next row in `direction`; `None` past the last.
    ///
    /// # Errors
    /// If a block is damaged. The scan can go on, without that block's rows.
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

    /// The tuples that may or may not be rows, on the pages that the scan has entered. A page that it
    /// enters again after a turn is counted again.
    pub fn unknown(&self) -> UnknownRows {
        self.unknown
    }

    /// The reading so far.
    pub fn io(&self) -> IoReport {
        IoReport::of(&self.stream)
    }

    /// Ends the scan, and returns all its reading: also what was read ahead in vain.
    pub fn finish(self) -> IoReport {
        drain(self.stream)
    }

    #[inline]
    fn step_on_page(&mut self, direction: Direction) -> Option<u16> {
        let Position::On(_, at) = &mut self.position else { return None };
        let next = match direction {
            Direction::Forward => at.map_or(0, |at| at + 1),
            Direction::Backward => at.unwrap_or(self.visible.len()).checked_sub(1)?,
        };
        let offset = *self.visible.get(next)?;
        *at = Some(next);
        Some(offset)
    }

    fn next_page(&mut self, direction: Direction) -> Result<bool, ReadError> {
        // Let go first, so that the buffer can serve the next read.
        self.page = None;
        self.visible.clear();
        if self.stream.source().direction != direction {
            self.turn(direction);
        }
        let (block, page) = match self.stream.next_page() {
            Ok(Some(page)) => (page.block(), Ok(page.into_owned())),
            Err(readstream::Error::Block(failed)) => (failed.block(), Err(failed)),
            Err(error) => return Err(error.into()),
            Ok(None) => {
                self.position = Position::Beyond(direction);
                return Ok(false);
            }
        };
        self.position = Position::On(block, None);
        let blocks = self.stream.source_mut();
        (blocks.ahead, blocks.delivered) = (blocks.ahead - 1, blocks.delivered + 1);

        let page = page.map_err(|failed| self.fork.read_error(failed.into()))?;
        let add = |offset| self.visible.push(offset);
        match for_each_visible(checked(&page), &mut self.visibility, add) {
            Ok(unknown) => self.unknown += unknown,
            Err(why) => {
                self.visible.clear();
                return Err(self.fork.page_fault(block, why));
            }
        }
        self.page = Some(page);
        Ok(true)
    }

    /// Drops what was read ahead the other way. A turn within a page never gets here.
    fn turn(&mut self, direction: Direction) {
        let all = 0..self.fork.block_count();
        let left = match (self.position, direction) {
            (Position::On(block, _), Direction::Forward) => block + 1..all.end,
            (Position::On(block, _), Direction::Backward) => 0..block,
            (Position::Beyond(end), _) if end == direction => 0..0,
            (Position::Beyond(_) | Position::Unstarted, _) => all,
        };
        self.stream.reset();
        *self.stream.source_mut() = Blocks::new(left, direction);
    }
}
