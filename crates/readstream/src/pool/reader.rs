//! Reads blocks through a pool, without a block source.

use std::collections::VecDeque;
use std::ops::Range;

use crate::look_ahead::Fixed;
use crate::{
    AccessClass, BlockId, BlockNumber, BlockRequest, BlockSource, BoxError, BufferPool, Counters,
    Error, FileId, IoMethod, Next, PinnedPage, ReadStream, StreamOptions,
};

/// Reads single blocks and ranges of blocks into a [`BufferPool`]. Each thread needs its own
/// reader.
///
/// [`read`](Self::read) returns one block, like `ReadBuffer` in PostgreSQL. [`start`](Self::start)
/// begins to read a range and [`wait`](Self::wait) returns its pages, like `StartReadBuffers` and
/// `WaitReadBuffers`, so you can do other work in between. Adjacent blocks that are not in the pool
/// are combined into one vectored read.
#[derive(Debug)]
pub struct PoolReader {
    pool: BufferPool,
    stream: ReadStream<Spans>,
    /// The ranges that have been started and not yet waited for. The stream's source is a copy of
    /// this list that runs ahead of it.
    started: Spans,
    /// A separate stream for `read`, whose block must not queue behind the started ranges.
    single: ReadStream<Spans>,
}

#[derive(Clone, Debug, Default)]
struct Spans(VecDeque<(FileId, Range<BlockNumber>, AccessClass)>);

impl BlockSource for Spans {
    type Data = ();

    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        while let Some((file, blocks, class)) = self.0.front_mut() {
            // Compare with `!=`, because the end wraps around to 0 after `BlockNumber::MAX`.
            if blocks.start != blocks.end {
                let request = BlockRequest::new(file.block(blocks.start), ()).class(*class);
                blocks.start = blocks.start.wrapping_add(1);
                return Ok(Next::Block(request));
            }
            self.0.pop_front();
        }
        Ok(Next::Pause)
    }
}

impl PoolReader {
    /// Creates a reader. It ignores the look-ahead policy in `options`, and starts as many reads as
    /// the other settings allow.
    ///
    /// # Errors
    /// See [`StreamOptions::open`].
    pub fn new(pool: &BufferPool, options: &StreamOptions) -> Result<Self, Error> {
        let options = options.clone().look_ahead(Fixed(u32::MAX));
        let stream = options.open(pool, Spans::default())?;
        // io_uring and threads cannot speed up a single block that is needed immediately.
        let single = options.io_method(IoMethod::Sync).open(pool, Spans::default())?;
        Ok(Self { pool: pool.clone(), stream, started: Spans::default(), single })
    }

    /// Returns one pinned page, and reads it first if it is not in the pool.
    ///
    /// # Errors
    /// See [`wait`](Self::wait).
    #[inline]
    pub fn read(
        &mut self,
        block: impl Into<BlockId>,
        class: AccessClass,
    ) -> Result<PinnedPage, Error> {
        let block = block.into();
        self.pool.get(block, class).map_or_else(|| self.read_missing(block, class), Ok)
    }

    fn read_missing(&mut self, block: BlockId, class: AccessClass) -> Result<PinnedPage, Error> {
        self.single.source_mut().0.push_back((
            block.file,
            block.number..block.number.wrapping_add(1),
            class,
        ));
        self.single.resume();
        next_pinned(&mut self.single).inspect_err(|_| {
            self.single.reset();
            self.single.source_mut().0.clear();
        })
    }

    /// Starts to read the blocks of a range that are not in the pool. You can start several ranges
    /// before you wait for the first.
    ///
    /// # Errors
    /// See [`ReadStream::start_reads`].
    pub fn start(
        &mut self,
        file: FileId,
        blocks: Range<BlockNumber>,
        class: AccessClass,
    ) -> Result<(), Error> {
        let span = (file, blocks.start..blocks.end.max(blocks.start), class);
        self.started.0.push_back(span.clone());
        self.stream.source_mut().0.push_back(span);
        self.stream.resume();
        self.stream.start_reads()
    }

    /// Waits for the oldest started range, and returns its pages in order. The result is empty if
    /// no range has been started.
    ///
    /// # Errors
    /// Returns the first error in the range, such as [`Error::Block`] or [`Error::PoolExhausted`].
    /// Later ranges are not affected.
    pub fn wait(&mut self) -> Result<Vec<PinnedPage>, Error> {
        let len = self.started.0.pop_front().map_or(0, |(_, blocks, _)| blocks.len());
        (0..len).map(|_| next_pinned(&mut self.stream)).collect::<Result<_, _>>().inspect_err(
            |_| {
                // Discard the rest of this range, and restart the stream at the next range.
                self.stream.reset();
                *self.stream.source_mut() = self.started.clone();
            },
        )
    }

    /// Returns statistics about the reader's reads so far. Hits in [`read`](Self::read) are counted
    /// only by the pool.
    pub fn counters(&self) -> Counters {
        let mut counters = self.stream.counters();
        counters += self.single.counters();
        counters
    }
}

fn next_pinned(stream: &mut ReadStream<Spans>) -> Result<PinnedPage, Error> {
    let page = stream.next_page()?.and_then(|page| page.pin());
    Ok(page.expect("a pooled stream has a page for each block that it was given"))
}
