//! Block sources, which tell a stream which block to read next.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_core::Stream;

use crate::{AccessClass, BlockId, BlockNumber, BoxError};

/// Tells a stream which blocks to read. The stream asks for one block at a time, usually well
/// before the consumer needs that block.
///
/// Any iterator of [`IntoBlockRequest`] items is a source. [`from_fn`] makes a source from a
/// closure, and [`from_stream`] makes one from a channel or any other [`Stream`].
///
/// The counterpart in PostgreSQL is the callback `ReadStreamBlockNumberCB`.
pub trait BlockSource {
    /// Data that the source attaches to each block. The stream returns it with the block's page,
    /// like `per_buffer_data` in PostgreSQL.
    type Data;

    /// Returns the next block to read, or tells the stream to yield, pause or end.
    ///
    /// # Errors
    /// An error ends the stream. The blocks that were requested before it are delivered first, and
    /// then the consumer gets [`Error::Source`](crate::Error::Source).
    fn next_block(&mut self) -> Result<Next<Self::Data>, BoxError>;

    /// Like [`next_block`](Self::next_block), for a source that may have to wait for input. Streams
    /// always call this method. The default implementation calls `next_block`.
    ///
    /// While the source returns `Pending`, the stream still delivers the blocks that were already
    /// requested. When none are left, an async stream returns `Pending` too, and a blocking stream
    /// sleeps until the source wakes it.
    #[inline(always)]
    fn poll_block(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Next<Self::Data>, BoxError>> {
        let _ = context;
        Poll::Ready(self.next_block())
    }

    /// Returns an upper bound on the number of blocks that are still to come, if one is known.
    ///
    /// The stream calls this once, when it is opened. If the bound is at most 64, the default
    /// policy starts all reads at once instead of increasing the look-ahead distance step by step.
    fn max_remaining(&self) -> Option<usize> {
        None
    }
}

/// What a [`BlockSource`] tells the stream to do next.
#[derive(Debug)]
#[non_exhaustive]
pub enum Next<D> {
    /// Read this block.
    Block(BlockRequest<D>),
    /// Stop looking ahead for now, and ask the source again in the consumer's next call.
    ///
    /// To wait for input, use [`from_stream`] or [`BlockSource::poll_block`] instead. If a source
    /// yields repeatedly, the stream has to poll it, with short sleeps in between.
    Yield,
    /// Do not ask the source again until the consumer resumes the stream. Queued pages are still
    /// delivered. This corresponds to `read_stream_pause` in PostgreSQL 19.
    Pause,
    /// There are no more blocks.
    End,
}

impl<D> Next<D> {
    /// Returns a [`Next::Block`] with the default [`AccessClass`].
    #[inline]
    pub fn block(block: impl Into<BlockId>, data: D) -> Self {
        Self::Block(BlockRequest::new(block, data))
    }
}

/// A block to read, and the data to return with its page.
#[derive(Clone, Copy, Debug)]
pub struct BlockRequest<D> {
    pub(crate) block: BlockId,
    pub(crate) class: AccessClass,
    pub(crate) data: D,
}

impl<D> BlockRequest<D> {
    /// Creates a request with the default [`AccessClass`].
    #[inline]
    pub fn new(block: impl Into<BlockId>, data: D) -> Self {
        Self { block: block.into(), class: AccessClass::default(), data }
    }

    /// Sets the class under which a buffer pool counts this access.
    #[inline]
    #[must_use]
    pub fn class(self, class: AccessClass) -> Self {
        Self { class, ..self }
    }
}

/// The item type of an iterator that is a [`BlockSource`]: a block, a pair of a block and its data,
/// or a [`BlockRequest`].
pub trait IntoBlockRequest {
    /// The data that is attached to the block.
    type Data;

    /// Converts the item into a request.
    fn into_block_request(self) -> BlockRequest<Self::Data>;
}

impl IntoBlockRequest for BlockNumber {
    type Data = ();

    #[inline]
    fn into_block_request(self) -> BlockRequest<()> {
        BlockRequest::new(self, ())
    }
}

impl IntoBlockRequest for BlockId {
    type Data = ();

    #[inline]
    fn into_block_request(self) -> BlockRequest<()> {
        BlockRequest::new(self, ())
    }
}

impl<B: Into<BlockId>, D> IntoBlockRequest for (B, D) {
    type Data = D;

    #[inline]
    fn into_block_request(self) -> BlockRequest<D> {
        BlockRequest::new(self.0, self.1)
    }
}

impl<D> IntoBlockRequest for BlockRequest<D> {
    type Data = D;

    #[inline]
    fn into_block_request(self) -> Self {
        self
    }
}

impl<I: Iterator<Item: IntoBlockRequest>> BlockSource for I {
    type Data = <I::Item as IntoBlockRequest>::Data;

    #[inline]
    fn next_block(&mut self) -> Result<Next<Self::Data>, BoxError> {
        Ok(self.next().map_or(Next::End, |item| Next::Block(item.into_block_request())))
    }

    fn max_remaining(&self) -> Option<usize> {
        self.size_hint().1
    }
}

/// Creates a [`BlockSource`] that calls a closure for each block.
pub fn from_fn<D, F: FnMut() -> Result<Next<D>, BoxError>>(callback: F) -> FromFn<F> {
    FromFn(callback)
}

/// The source that [`from_fn`] returns.
#[derive(Clone)]
pub struct FromFn<F>(F);

impl<D, F: FnMut() -> Result<Next<D>, BoxError>> BlockSource for FromFn<F> {
    type Data = D;

    #[inline(always)]
    fn next_block(&mut self) -> Result<Next<D>, BoxError> {
        (self.0)()
    }
}

impl<F> fmt::Debug for FromFn<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromFn").finish_non_exhaustive()
    }
}

/// Creates a [`BlockSource`] from a [`Stream`], such as the receiving end of a channel. While no
/// item is available, the read stream waits without using the CPU.
pub fn from_stream<S: Stream<Item: IntoBlockRequest>>(stream: S) -> FromStream<S> {
    FromStream(Box::pin(stream))
}

/// The source that [`from_stream`] returns.
pub struct FromStream<S>(Pin<Box<S>>);

impl<S: Stream<Item: IntoBlockRequest>> BlockSource for FromStream<S> {
    type Data = <S::Item as IntoBlockRequest>::Data;

    /// Returns [`Next::Yield`] where [`poll_block`](Self::poll_block) would return `Pending`.
    fn next_block(&mut self) -> Result<Next<Self::Data>, BoxError> {
        match self.poll_block(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(next) => next,
            Poll::Pending => Ok(Next::Yield),
        }
    }

    fn poll_block(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Next<Self::Data>, BoxError>> {
        let block = |item: S::Item| Next::Block(item.into_block_request());
        self.0.as_mut().poll_next(context).map(|item| Ok(item.map_or(Next::End, block)))
    }

    fn max_remaining(&self) -> Option<usize> {
        self.0.size_hint().1
    }
}

impl<S> fmt::Debug for FromStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromStream").finish_non_exhaustive()
    }
}
