//! Reads single blocks through a pool, without a block source.

use crate::{
    AccessClass, BlockId, BlockRequest, BlockSource, BoxError, BufferPool, Counters, Error,
    IoMethod, Next, Page, PinnedPage, ReadStream, StreamOptions,
};

/// Reads single blocks into a [`BufferPool`], like `ReadBuffer` in PostgreSQL. Each thread needs its
/// own reader. To read several blocks together, open a stream on the pool.
#[derive(Debug)]
pub struct PoolReader {
    pool: BufferPool,
    stream: ReadStream<OneBlock>,
}

struct OneBlock(Option<BlockRequest<()>>);

impl BlockSource for OneBlock {
    type Data = ();

    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        Ok(self.0.take().map_or(Next::Pause, Next::Block))
    }
}

impl PoolReader {
    /// Creates a reader. It ignores the I/O method in `options`, because io_uring and threads cannot
    /// speed up a single block that is needed immediately.
    ///
    /// # Errors
    /// See [`StreamOptions::open`].
    pub fn new(pool: &BufferPool, options: &StreamOptions) -> Result<Self, Error> {
        let stream = options.clone().io_method(IoMethod::Sync).open(pool, OneBlock(None))?;
        Ok(Self { pool: pool.clone(), stream })
    }

    /// Returns one pinned page, and reads it first if it is not in the pool.
    ///
    /// # Errors
    /// See [`ReadStream::next_page`].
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
        loop {
            self.stream.source_mut().0 = Some(BlockRequest::new(block, ()).class(class));
            self.stream.resume();
            let pinned = self.stream.next_page().map(|page| page.and_then(Page::into_pin));
            match pinned.inspect_err(|_| self.stream.reset())? {
                Some(page) => return Ok(page),
                // An async stream is reading into the frame, so the page came in a private buffer.
                // That stream may be idle, so take its frame out of the pool and read the block again.
                None => {
                    self.pool.invalidate(block.file, block.number..block.number.saturating_add(1))
                }
            }
        }
    }

    /// Returns statistics about the reader's reads so far. Hits are counted only by the pool.
    pub fn counters(&self) -> Counters {
        self.stream.counters()
    }
}
