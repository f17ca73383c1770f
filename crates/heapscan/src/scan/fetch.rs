//! Fetches rows in the order of an index's TIDs.

use std::fmt;
use std::sync::Arc;

use pagefile::readstream::{self, BufferPool, OwnedPage, ReadStream, StreamOptions};
use pagefile::{
    BlockNumber, Fork, IoReport, LINE_POINTER_SIZE, PAGE_HEADER_SIZE, Page, ReadError, Tid,
};

use super::chain::{check_block, visible_version};
use super::tid_queue::TidQueue;
use super::{Row, Table, finish_stream, parse_verified, row_at};
use crate::{UnknownRows, Visibility};

/// The start of a tuple that is prefetched into the CPU cache: its header and its first value.
const TUPLE_PREFETCH_BYTES: usize = 32;

/// The part of an index scan that reads the table. [`Table::fetch`] starts one.
///
/// It reads ahead across batches, but holds at most 64 of them. If the caller stops early, the scan
/// has read at most twice as many blocks as were needed.
pub struct TidScan<B: Iterator<Item = Result<Vec<Tid>, ReadError>>> {
    fork: Arc<Fork>,
    pool: Option<BufferPool>,
    visibility: Visibility,
    unknown: UnknownRows,
    stream: ReadStream<TidQueue<B>>,
    /// The block of the last TID. `page` holds its content, or `None` if the block is damaged.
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
            stream: options.open(&table.source, TidQueue::new(batches))?,
            block: None,
            page: None,
        })
    }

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
            self.stream.source_mut().take();
            if let Some(page) = &self.page
                && let Some(offset) = visible_version(
                    &self.fork,
                    parse_verified(page),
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

    /// Returns the number of TIDs so far whose row's visibility the copy does not show.
    pub fn unknown(&self) -> UnknownRows {
        self.unknown
    }

    /// Returns the table's I/O statistics so far. Reads that are still in flight are not counted.
    pub fn io(&self) -> IoReport {
        IoReport::of(&self.stream)
    }

    /// Ends the scan and returns its I/O statistics, including blocks that were read ahead but not
    /// used.
    pub fn finish(self) -> IoReport {
        finish_stream(self.stream)
    }

    fn next_batch(&mut self) -> Result<bool, ReadError> {
        if self.stream.source_mut().take_pause() {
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
