//! Reading the blocks of a fork one by one.

use std::sync::Arc;

use readstream::{
    AccessClass, BlockRequest, BlockSource, BoxError, Next, OwnedPage, ReadStream, StreamOptions,
};

use crate::{BlockNumber, Fork, IoReport, PageSource, ReadError};

/// Reads one block at a time, for a walk in which each page tells which is next.
#[derive(Debug)]
pub struct PageReader {
    fork: Arc<Fork>,
    stream: ReadStream<Wanted>,
}

struct Wanted(Option<BlockRequest<()>>);

impl BlockSource for Wanted {
    type Data = ();

    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        Ok(self.0.take().map_or(Next::Yield, Next::Block))
    }
}

impl PageReader {
    /// Opens its stream.
    ///
    /// # Errors
    /// If the stream cannot be opened with these options.
    pub fn open(source: &PageSource, options: &StreamOptions) -> Result<Self, readstream::Error> {
        let stream = options.clone().without_look_ahead().open(source, Wanted(None))?;
        Ok(Self { fork: Arc::clone(source.fork()), stream })
    }

    /// Reads and checks a block. A pool counts the access under `class`.
    ///
    /// # Errors
    /// If the block is missing or damaged, or the stream fails. Other blocks can still be read.
    #[allow(clippy::missing_panics_doc, reason = "the stream delivers the block that was named")]
    pub fn read(&mut self, block: BlockNumber, class: AccessClass) -> Result<OwnedPage, ReadError> {
        self.stream.source_mut().0 = Some(BlockRequest::new(block, ()).class(class));
        match self.stream.next_page() {
            Ok(page) => Ok(page.expect("a block was named").into_owned()),
            Err(error) => {
                // An exhausted pool leaves the block queued.
                self.stream.reset();
                Err(self.fork.read_error(error))
            }
        }
    }

    /// The reading so far.
    pub fn io(&self) -> IoReport {
        IoReport::of(&self.stream)
    }
}
