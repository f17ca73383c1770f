//! The ways to get at a table's rows.

mod chain;
mod count;
mod feed;
mod fetch;
mod reader;
mod sample;
mod sequential;

use std::sync::Arc;

use pagefile::readstream::{self, BlockSource, OwnedPage, ReadStream, StreamOptions};
use pagefile::{Folded, IoReport, Page, PageSource, ReadError, ScanOptions, Tid};

pub use self::count::RowCount;
pub use self::fetch::TidScan;
pub use self::reader::RowReader;
pub use self::sample::{Sample, SampleOptions};
pub use self::sequential::SeqScan;
use crate::{HeapPage, HeapTuple, Transactions, Visibility};

/// A table's main fork, and the record of transactions by which its tuples are judged.
#[derive(Clone, Debug)]
pub struct Table {
    source: PageSource,
    transactions: Arc<Transactions>,
}

/// A tuple that a query would see.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Row<'a> {
    /// Where it lies: its `ctid`.
    pub tid: Tid,
    /// Its header and values.
    pub tuple: HeapTuple<'a>,
}

impl Table {
    /// `source` is an `Arc<Fork>`, or a [`PageSource`] with a pool.
    pub fn new(source: impl Into<PageSource>, transactions: &Arc<Transactions>) -> Self {
        Self { source: source.into(), transactions: Arc::clone(transactions) }
    }

    /// Counts the rows, on several threads and past the pool. Those of a damaged page are left
    /// out, and the page is among the findings.
    ///
    /// # Errors
    /// If a stream cannot be opened, or fails as a whole.
    pub fn count(
        &self,
        options: &ScanOptions,
    ) -> Result<(Folded<RowCount>, IoReport), readstream::Error> {
        self.source.fork().scan(options, || RowCount::new(&self.transactions))
    }

    /// Starts a scan in physical order. With a pool it keeps to a ring of frames.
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

    /// Starts a scan of the rows that an index's TIDs lead to, in the order of those TIDs. They
    /// come in `batches`, such as one for each leaf.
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

/// How many blocks a scan may have queued once it has `needed` this many. So one that stops early has
/// read at most twice what it needed, and need not know its limit. The first few earn nothing, as a
/// scan for one row often has to pass a dead one or two.
#[inline]
fn credit(needed: u32) -> u32 {
    needed.saturating_sub(3).max(1)
}

/// Waits for the reads in flight, so that they are counted.
fn drain<S: BlockSource>(mut stream: ReadStream<S>) -> IoReport {
    stream.reset();
    IoReport::of(&stream)
}

/// The header of a page that a fork has delivered.
#[inline]
fn checked(bytes: &[u8]) -> Page<'_> {
    Page::parse(bytes).expect("a fork delivers only sound pages")
}

/// The row at an `offset` where a tuple has been found.
#[inline]
fn row_at(page: &OwnedPage, offset: u16) -> Row<'_> {
    let tuple = HeapPage::parse(checked(page)).and_then(|heap| heap.tuple(offset));
    let tuple = tuple.ok().flatten().expect("the tuple has been judged");
    Row { tid: Tid { block: page.block(), offset }, tuple }
}
