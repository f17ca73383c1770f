//! Reading through a pool without a block source.

use std::collections::VecDeque;
use std::ops::Range;

use crate::block::Run;
use crate::look_ahead::Fixed;
use crate::{
    AccessClass, BlockId, BlockNumber, BlockRequest, BlockSource, BoxError, BufferPool, Counters,
    Error, FileId, Next, PinnedPage, ReadStream, StreamOptions,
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
    /// Ranges that `read` had to finish to get at its own block.
    finished: VecDeque<Result<Vec<PinnedPage>, Error>>,
}

#[derive(Clone, Debug, Default)]
struct Spans(VecDeque<(Run, AccessClass)>);

impl BlockSource for Spans {
    type Data = ();

    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        while let Some((run, class)) = self.0.front_mut() {
            if run.len > 0 {
                let request = BlockRequest::new(run.first, ()).class(*class);
                run.first.number = run.first.number.wrapping_add(1);
                run.len -= 1;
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
        let stream = options.clone().look_ahead(Fixed(u32::MAX)).open(pool, Spans::default())?;
        Ok(Self {
            pool: pool.clone(),
            stream,
            started: Spans::default(),
            finished: VecDeque::new(),
        })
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
        while !self.started.0.is_empty() {
            let pages = self.collect();
            self.finished.push_back(pages);
        }
        self.enqueue(Run::single(block), class);
        self.collect().map(|mut pages| pages.swap_remove(0))
    }

    /// Starts reading the missing blocks of a range. Several ranges may be under way.
    ///
    /// # Errors
    /// [`Error::Method`] if the I/O method has stopped working.
    pub fn start(
        &mut self,
        file: FileId,
        blocks: Range<BlockNumber>,
        class: AccessClass,
    ) -> Result<(), Error> {
        self.enqueue(Run { first: file.block(blocks.start), len: blocks.len() as u32 }, class);
        self.stream.look_ahead()
    }

    /// Waits for the oldest range that was started, and returns its pages in order; none if no
    /// range is under way.
    ///
    /// # Errors
    /// The first failure in the range, such as [`Error::Block`] or [`Error::PoolExhausted`]. Later
    /// ranges are not affected.
    pub fn wait(&mut self) -> Result<Vec<PinnedPage>, Error> {
        self.finished.pop_front().unwrap_or_else(|| self.collect())
    }

    /// The reader's work so far. Hits of [`read`](Self::read) are counted by the pool alone.
    pub fn counters(&self) -> Counters {
        self.stream.counters()
    }

    fn enqueue(&mut self, run: Run, class: AccessClass) {
        self.started.0.push_back((run, class));
        self.stream.source_mut().0.push_back((run, class));
        self.stream.resume();
    }

    fn collect(&mut self) -> Result<Vec<PinnedPage>, Error> {
        let len = self.started.0.pop_front().map_or(0, |(run, _)| run.len);
        let next = |_| {
            let page = self.stream.next_page()?.and_then(|page| page.pin());
            Ok(page.expect("a pooled stream has a page for each block that was started"))
        };
        (0..len).map(next).collect::<Result<_, _>>().inspect_err(|_| {
            // Drop the rest of this range, and begin again with the next.
            self.stream.reset();
            *self.stream.source_mut() = self.started.clone();
        })
    }
}
