//! Reading the blocks of a fork that a walk or a scan asks for.

use std::fmt;
use std::sync::Arc;

use readstream::{
    AccessClass, BlockRequest, BlockSource, BoxError, BufferPool, Next, OwnedPage, ReadStream,
    StreamOptions,
};

use crate::{BlockNumber, Findings, Fork, IoReport, Problem};

/// Why a scan could not go on to its next row or entry.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// A block cannot be read, or makes no sense where it was met.
    #[error("{0}")]
    Damaged(Problem),
    /// The same, but a server was writing while the files were copied, so recovery may mend it.
    #[error("{0}")]
    Doubtful(Problem),
    /// The read stream could not start, or failed as a whole.
    #[error(transparent)]
    Stream(#[from] readstream::Error),
}

impl ReadError {
    /// Adds the fault of a block to `findings`.
    ///
    /// # Errors
    /// The failure of the stream, if it is that.
    pub fn record(self, findings: &mut Findings) -> Result<(), readstream::Error> {
        match self {
            Self::Damaged(problem) => findings.problems.push(problem),
            Self::Doubtful(problem) => findings.doubts.push(problem),
            Self::Stream(error) => return Err(error),
        }
        Ok(())
    }
}

/// A fork, and perhaps a buffer pool in front of it. Clones share the pool.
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
    /// Puts an empty pool of this many blocks in front of `fork`.
    ///
    /// # Errors
    /// As for [`BufferPool::new`].
    pub fn pooled(fork: Arc<Fork>, frames: usize) -> Result<Self, readstream::Error> {
        Ok(Self { pool: Some(BufferPool::new(fork.clone(), frames)?), fork })
    }

    /// The fork.
    pub fn fork(&self) -> &Arc<Fork> {
        &self.fork
    }

    /// The pool.
    pub fn pool(&self) -> Option<&BufferPool> {
        self.pool.as_ref()
    }

    /// Opens a stream of the blocks that `source` names.
    ///
    /// # Errors
    /// As for [`StreamOptions::open`].
    pub fn stream<S: BlockSource>(
        &self,
        options: &StreamOptions,
        source: S,
    ) -> Result<ReadStream<S>, readstream::Error> {
        match &self.pool {
            Some(pool) => options.open(pool, source),
            None => options.open(Arc::clone(&self.fork), source),
        }
    }

    /// Opens a reader of single blocks.
    ///
    /// # Errors
    /// As for [`StreamOptions::open`].
    pub fn reader(&self, options: &StreamOptions) -> Result<PageReader, readstream::Error> {
        let stream = self.stream(&options.clone().without_look_ahead(), Wanted(None))?;
        Ok(PageReader { fork: Arc::clone(&self.fork), stream })
    }
}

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
    /// Reads and checks a block. A pool counts the access under `class`.
    ///
    /// # Errors
    /// If the block is missing or damaged, or the stream fails. Other blocks can still be read.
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

impl Fork {
    /// Tells the failure of one of its blocks from that of the stream.
    #[cold]
    pub fn read_error(&self, error: readstream::Error) -> ReadError {
        let readstream::Error::Block(error) = error else { return error.into() };
        let mut findings = Findings::default();
        self.record(&error, &mut findings);
        match (findings.problems.listed(), findings.doubts.listed()) {
            ([problem], _) => ReadError::Damaged(problem.clone()),
            (_, [doubt]) => ReadError::Doubtful(doubt.clone()),
            _ => unreachable!("a failed block is one finding"),
        }
    }

    /// A fault within one page.
    #[cold]
    pub fn page_fault(&self, block: BlockNumber, why: impl fmt::Display) -> ReadError {
        ReadError::Damaged(self.problem(block, why))
    }

    /// A disagreement between pages, which is no proof of damage if they were copied at different
    /// times.
    #[cold]
    pub fn link_fault(&self, block: BlockNumber, why: impl fmt::Display) -> ReadError {
        let kind = if self.may_have_changed() { ReadError::Doubtful } else { ReadError::Damaged };
        kind(self.problem(block, why))
    }
}
