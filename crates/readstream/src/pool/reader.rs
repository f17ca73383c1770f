//! Reading through a pool without a block source.

use std::collections::VecDeque;
use std::ops::Range;

use crate::look_ahead::Fixed;
use crate::{
    AccessClass, BlockId, BlockNumber, BlockRequest, BlockSource, BoxError, BufferPool, Counters,
    Error, FileId, IoMethod, Next, PinnedPage, ReadStream, StreamOptions,
};

/// One thread's handle for reading blocks and ranges into a [`BufferPool`].
///
/// [`start`](Self::start) sets reads going and [`wait`](Self::wait) collects them, so other work can
/// go in between. Neighbouring misses become one vectored read, and a hit ends a read.
#[derive(Debug)]
pub struct PoolReader {
    pool: BufferPool,
    stream: ReadStream<Spans>,
    /// What has been started and not waited for. The stream's source is a copy that runs ahead.
    started: Spans,
    /// For `read`, whose block cannot queue behind ranges that are under way.
    single: ReadStream<Spans>,
}

#[derive(Clone, Debug, Default)]
struct Spans(VecDeque<(FileId, Range<BlockNumber>, AccessClass)>);

impl BlockSource for Spans {
    type Data = ();

    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        while let Some((file, blocks, class)) = self.0.front_mut() {
            // The end wraps round to 0 after the greatest block number.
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
    /// A reader with these options. It starts as much as they allow, whatever their policy.
    ///
    /// # Errors
    /// As for [`StreamOptions::open`].
    pub fn new(pool: &BufferPool, options: &StreamOptions) -> Result<Self, Error> {
        let options = options.clone().look_ahead(Fixed(u32::MAX));
        let stream = options.open(pool, Spans::default())?;
        // One block that is needed at once gains nothing from a ring or a thread.
        let single = options.io_method(IoMethod::Sync).open(pool, Spans::default())?;
        Ok(Self { pool: pool.clone(), stream, started: Spans::default(), single })
    }

    /// Pins one block, reading it if need be.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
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

    /// Starts reading the missing blocks of a range. Several ranges may be under way.
    ///
    /// # Errors
    /// As for [`ReadStream::start_reads`].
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

    /// Waits for the oldest range that was started, and returns its pages in order; none if no
    /// range is under way.
    ///
    /// # Errors
    /// The first failure in the range, such as [`Error::Block`] or [`Error::PoolExhausted`]. Later
    /// ranges are not affected.
    pub fn wait(&mut self) -> Result<Vec<PinnedPage>, Error> {
        let len = self.started.0.pop_front().map_or(0, |(_, blocks, _)| blocks.len());
        (0..len).map(|_| next_pinned(&mut self.stream)).collect::<Result<_, _>>().inspect_err(
            |_| {
                // Drop the rest of this range, and begin again with the next.
                self.stream.reset();
                *self.stream.source_mut() = self.started.clone();
            },
        )
    }

    /// The reader's work so far. Hits of [`read`](Self::read) are counted by the pool alone.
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
