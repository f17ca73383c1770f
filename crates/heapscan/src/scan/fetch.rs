//! Fetching rows by the TIDs of an index.

use std::fmt;
use std::sync::Arc;

use pagefile::readstream::{self, BufferPool, OwnedPage, ReadStream, StreamOptions};
use pagefile::{
    BlockNumber, Fork, IoReport, LINE_POINTER_SIZE, PAGE_HEADER_SIZE, Page, ReadError, Tid,
};

use super::chain::{check_block, visible_version};
use super::feed::Feed;
use super::{Row, Table, checked, drain, row_at};
use crate::{UnknownRows, Visibility};

/// The table's half of an index scan. [`Table::fetch`] starts one.
///
/// It reads ahead across batches, but holds no more than 64 of them. Wherever the caller stops, it
/// has read at most twice the blocks that were needed.
pub struct TidScan<B: Iterator<Item = Result<Vec<Tid>, ReadError>>> {
    fork: Arc<Fork>,
    pool: Option<BufferPool>,
    visibility: Visibility,
    unknown: UnknownRows,
    stream: ReadStream<Feed<B>>,
    /// The block of the last TID, and its page unless that is damaged.
    block: Option<BlockNumber>,
    page: Option<OwnedPage>,
}

impl<B: Iterator<Item = Result<Vec<Tid>, ReadError>>> TidScan<B> {
    pub(super) fn open(
        table: &Table,
        batches: B,
        options: &StreamOptions,
    ) -> Result<Self, readstream::Error> {
        Ok(Self {
            fork: Arc::clone(table.source.fork()),
            pool: table.source.pool().cloned(),
            visibility: table.visibility(),
            unknown: UnknownRows::default(),
            stream: options.open(&table.source, Feed::new(batches))?,
            block: None,
            page: None,
        })
    }

    /// The next row; `None` after the last.
    ///
    /// # Errors
    /// If a TID leads nowhere or to a damaged block, after which the scan can go on. An error among
    /// the batches comes after the rows before it, and ends the scan.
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
            self.stream.source_mut().take();
            if let Some(page) = &self.page
                && let Some(offset) = visible_version(
                    &self.fork,
                    checked(page),
                    tid,
                    &mut self.visibility,
                    &mut self.unknown,
                )?
            {
                break offset;
            }
        };
        Ok(self.page.as_ref().map(|page| row_at(page, offset)))
    }

    /// The TIDs so far that led to a tuple that may or may not be a row.
    pub fn unknown(&self) -> UnknownRows {
        self.unknown
    }

    /// The reading of the table so far. Reads that are still in flight are not counted.
    pub fn io(&self) -> IoReport {
        IoReport::of(&self.stream)
    }

    /// Ends the scan, and returns all its reading: also what was read ahead in vain.
    pub fn finish(self) -> IoReport {
        drain(self.stream)
    }

    fn next_batch(&mut self) -> Result<bool, ReadError> {
        if self.stream.source_mut().take_pause() {
            self.stream.resume();
        }
        self.stream.source_mut().next_batch()
    }

    /// In a scattered scan the CPU would wait for memory twice a row: for the line pointer, and then for
    /// the tuple. So each is asked for some rows ahead.
    #[inline]
    fn warm_later_rows(&self) {
        let (Some(pool), feed) = (&self.pool, self.stream.source()) else { return };
        if let Some(Tid { block, offset }) = feed.peek_jump(4) {
            let pointer =
                PAGE_HEADER_SIZE + usize::from(offset.saturating_sub(1)) * LINE_POINTER_SIZE;
            pool.warm(block.into(), |page| [0, pointer, page.len() - 1]);
        }
        if let Some(Tid { block, offset }) = feed.peek_jump(2) {
            let pointer = |page: &[u8]| Page::parse(page).ok()?.line_pointer(offset);
            pool.warm(block.into(), |page| {
                pointer(page).map_or([0; 2], |it| [it.offset(), it.offset() + 31])
            });
        }
    }

    fn next_page(&mut self, tid: Tid) -> Result<(), ReadError> {
        self.warm_later_rows();
        // Let go first, so that the buffer can serve the next read.
        self.page = None;
        let outcome = match self.stream.next_page() {
            Ok(page) => {
                let page = page.expect("the feed names every TID's block");
                assert_eq!(page.block(), tid.block, "the stream and the scan are out of step");
                self.page = Some(page.into_owned());
                Ok(())
            }
            Err(error @ readstream::Error::Block(_)) => {
                check_block(&self.fork, tid).and(Err(self.fork.read_error(error)))
            }
            Err(error) => return Err(error.into()),
        };
        self.block = Some(tid.block);
        self.stream.source_mut().delivered(tid.block);
        outcome
    }
}

impl<B: Iterator<Item = Result<Vec<Tid>, ReadError>>> fmt::Debug for TidScan<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TidScan").field("block", &self.block).finish_non_exhaustive()
    }
}
