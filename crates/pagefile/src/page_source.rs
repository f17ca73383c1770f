//! Reads the pages of a fork, with or without a buffer pool.

use std::sync::Arc;

use readstream::{
    AccessClass, BlockRequest, BlockSource, BoxError, BufferPool, Next, Origin, OwnedPage,
    ReadStream, StreamOptions,
};

use crate::{BlockNumber, Fork, IoReport, ReadError};

/// A fork with an optional buffer pool. Clones share the pool.
///
/// A read stream can be opened on a `&PageSource`.
#[derive(Clone, Debug)]
pub struct PageSource {
    fork: Arc<Fork>,
    pool: Option<BufferPool>,
}

impl From<Arc<Fork>> for PageSource {
    fn from(fork: Arc<Fork>) -> Self {
        Self { fork, pool: None }
    }
}

impl PageSource {
    /// Creates a source that reads `fork` through an empty pool of `frames` buffers.
    ///
    /// # Errors
    /// The same as for [`BufferPool::new`].
    pub fn pooled(fork: Arc<Fork>, frames: usize) -> Result<Self, readstream::Error> {
        Ok(Self { pool: Some(BufferPool::new(fork.clone(), frames)?), fork })
    }

    /// The fork.
    pub fn fork(&self) -> &Arc<Fork> {
        &self.fork
    }

    /// The buffer pool, if there is one.
    pub fn pool(&self) -> Option<&BufferPool> {
        self.pool.as_ref()
    }
}

impl From<&PageSource> for Origin {
    fn from(source: &PageSource) -> Self {
        source.pool().map_or_else(|| Arc::clone(&source.fork).into(), Self::from)
    }
}

/// Reads one block at a time. This suits a walk in which each page has the number of the next
/// block.
#[derive(Debug)]
pub struct PageReader {
    fork: Arc<Fork>,
    stream: ReadStream<NextBlock>,
}

struct NextBlock(Option<BlockRequest<()>>);

impl BlockSource for NextBlock {
    type Data = ();

    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        Ok(self.0.take().map_or(Next::Yield, Next::Block))
    }
}

impl PageReader {
    /// Opens a reader for `source`.
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened with these options.
    pub fn open(source: &PageSource, options: &StreamOptions) -> Result<Self, readstream::Error> {
        let stream = options.clone().without_look_ahead().open(source, NextBlock(None))?;
        Ok(Self { fork: Arc::clone(source.fork()), stream })
    }

    /// Reads and checks a block. If there is a buffer pool, it counts the access under `class`.
    ///
    /// # Errors
    /// Fails if the block is missing or damaged, or if the stream fails. Other blocks can still be
    /// read afterwards.
    #[allow(clippy::missing_panics_doc, reason = "the stream delivers the block that was named")]
    pub fn read(&mut self, block: BlockNumber, class: AccessClass) -> Result<OwnedPage, ReadError> {
        self.stream.source_mut().0 = Some(BlockRequest::new(block, ()).class(class));
        match self.stream.next_page() {
            Ok(page) => Ok(page.expect("a block was named").into_owned()),
            Err(error) => {
                // If the pool had no free buffer, the block is still queued and must be removed.
                self.stream.reset();
                Err(self.fork.read_error(error))
            }
        }
    }

    /// The I/O statistics so far.
    pub fn io(&self) -> IoReport {
        IoReport::of(&self.stream)
    }
}
