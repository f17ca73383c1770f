//! The ways to read a table's rows: counting, scanning, sampling and fetching by TID.

mod chain;
mod count;
mod fetch;
mod reader;
mod sample;
mod sequential;
mod tid_queue;

use std::sync::Arc;

use pagefile::readstream::{self, BlockSource, OwnedPage, ReadStream, StreamOptions};
use pagefile::{
    BlockNumber, Folded, Fork, IoReport, Page, PageSource, Problem, ReadError, ScanOptions, Tid,
};

pub use self::count::RowCount;
pub use self::fetch::TidScan;
pub use self::reader::RowReader;
pub use self::sample::{Sample, SampleOptions};
pub use self::sequential::SeqScan;
use crate::{HeapPage, HeapPageError, HeapTuple, Transactions, Visibility};

/// A table's main fork, together with the transaction status that decides which of its tuples are
/// visible.
#[derive(Clone, Debug)]
pub struct Table {
    source: PageSource,
    transactions: Arc<Transactions>,
}

/// A tuple that a query would see.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Row<'a> {
    /// The tuple's position in the table, which SQL calls `ctid`.
    pub tid: Tid,
    /// The tuple's header and values.
    pub tuple: HeapTuple<'a>,
}

impl Table {
    /// Creates a table that reads from `source`, which is an `Arc<Fork>` or a [`PageSource`] with a
    /// buffer pool.
    pub fn new(source: impl Into<PageSource>, transactions: &Arc<Transactions>) -> Self {
        Self { source: source.into(), transactions: Arc::clone(transactions) }
    }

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
        SeqScan::open(self, options)
    }

    /// Samples blocks and rows as `ANALYZE` does.
    ///
    /// # Errors
    /// If the stream cannot be opened, or fails as a whole.
    pub fn sample(
        &self,
        sample: &SampleOptions,
        options: &StreamOptions,
    ) -> Result<Sample, readstream::Error> {
        sample::take(self, sample, options)
    }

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
        TidScan::open(self, batches.into_iter(), options)
    }

    /// Opens a reader for TIDs that are not known in advance.
    ///
    /// # Errors
    /// If the stream cannot be opened.
    pub fn reader(&self, options: &StreamOptions) -> Result<RowReader, readstream::Error> {
        RowReader::open(self, options)
    }

    fn visibility(&self) -> Visibility {
        Visibility::new(&self.transactions)
    }
}

/// Returns the maximum look-ahead distance of a scan that has so far `needed` this many blocks.
///
/// With this limit, a scan that stops early has read at most twice the blocks that it needed,
/// although it does not know when the caller will stop. The first three blocks do not count,
/// because a scan for a single row often has to pass one or two dead rows first.
#[inline]
fn max_look_ahead(needed: u32) -> u32 {
    const UNCOUNTED_BLOCKS: u32 = 3;
    needed.saturating_sub(UNCOUNTED_BLOCKS).max(1)
}

/// Waits for the reads in flight, so that the returned statistics include them.
fn finish_stream<S: BlockSource>(mut stream: ReadStream<S>) -> IoReport {
    stream.reset();
    IoReport::of(&stream)
}

/// Describes an error on the page at `block`, with the same kind of problem in every scan.
#[cold]
fn page_problem(fork: &Fork, block: BlockNumber, error: &HeapPageError) -> Problem {
    fork.problem(block, error).with_kind(error.kind())
}

/// Parses a page that a fork has delivered, and whose header has therefore been verified.
#[inline]
fn parse_verified(bytes: &[u8]) -> Page<'_> {
    Page::parse(bytes).expect("a fork delivers only pages with a valid header")
}

/// Returns the row at `offset`, where a visible tuple has already been found.
#[inline]
fn row_at(page: &OwnedPage, offset: u16) -> Row<'_> {
    let tuple = HeapPage::parse(parse_verified(page)).and_then(|heap| heap.tuple(offset));
    let tuple = tuple.ok().flatten().expect("the tuple was parsed when its visibility was checked");
    Row { tid: Tid { block: page.block(), offset }, tuple }
}
