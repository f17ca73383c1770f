//! Who says which block comes next.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_core::Stream;

use crate::{AccessClass, BlockId, BlockNumber, BoxError};

/// Names the blocks of a stream, one at a time and ahead of the consumer.
///
/// Any iterator of [`IntoBlockRequest`] items is a source. [`from_fn`] makes one of a closure, and
/// [`from_stream`] of a channel or any other [`Stream`].
pub trait BlockSource {
    /// What travels with each block and comes back with its page.
    type Data;

    /// Says what the stream should do next.
    ///
    /// # Errors
    /// An error ends the stream, once the pages named so far have been delivered.
    fn next_block(&mut self) -> Result<Next<Self::Data>, BoxError>;

    /// [`next_block`](Self::next_block) for a source that may have to wait for its answer. This is
    /// what streams call, and the default never waits.
    ///
    /// While it is `Pending`, the pages named so far are still delivered. With none left, an async
    /// stream is `Pending` too, and a blocking one sleeps until it is woken.
    #[inline(always)]
    fn poll_block(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Next<Self::Data>, BoxError>> {
        let _ = context;
        Poll::Ready(self.next_block())
    }

    /// The most blocks that are still to come, if that is known. It is asked once, on opening. If it
    /// is at most 64, the default policy starts all their reads at once.
    fn max_remaining(&self) -> Option<usize> {
        None
    }
}

/// A [`BlockSource`]'s answer.
#[derive(Debug)]
#[non_exhaustive]
pub enum Next<D> {
    /// Read this block.
    Block(BlockRequest<D>),
    /// Let the consumer have a page now, and ask again when it comes for the next one.
    ///
    /// To wait for input, use [`from_stream`] or [`BlockSource::poll_block`] instead. A source that only
    /// yields has to be polled, with short sleeps in between.
    Yield,
    /// Do not ask again until the consumer resumes the stream. Queued pages are still delivered.
    Pause,
    /// There are no more blocks.
    End,
}

impl<D> Next<D> {
    /// Shorthand for [`Next::Block`] in the default class.
    #[inline]
    pub fn block(block: impl Into<BlockId>, data: D) -> Self {
        Self::Block(BlockRequest::new(block, data))
    }
}

/// A block to read, and the data to hand back with it.
#[derive(Clone, Copy, Debug)]
pub struct BlockRequest<D> {
    pub(crate) block: BlockId,
    pub(crate) class: AccessClass,
    pub(crate) data: D,
}

impl<D> BlockRequest<D> {
    /// A request in the default class.
    #[inline]
    pub fn new(block: impl Into<BlockId>, data: D) -> Self {
        Self { block: block.into(), class: AccessClass::default(), data }
    }

    /// Sets the class under which a pool counts this access.
    #[inline]
    #[must_use]
    pub fn class(self, class: AccessClass) -> Self {
        Self { class, ..self }
    }
}

/// What an iterator may yield to serve as a [`BlockSource`]: a block, a block paired with its data,
/// or a whole request.
pub trait IntoBlockRequest {
    /// What travels with the block.
    type Data;

    /// Converts the item.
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

/// Makes a [`BlockSource`] of a closure.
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

/// Makes a [`BlockSource`] of a [`Stream`], such as the receiving end of a channel. While that has
/// nothing to give, the read stream waits for it without using the CPU.
pub fn from_stream<S: Stream<Item: IntoBlockRequest>>(stream: S) -> FromStream<S> {
    FromStream(Box::pin(stream))
}

/// The source that [`from_stream`] returns.
pub struct FromStream<S>(Pin<Box<S>>);

impl<S: Stream<Item: IntoBlockRequest>> BlockSource for FromStream<S> {
    type Data = <S::Item as IntoBlockRequest>::Data;

    /// Yields where [`poll_block`](Self::poll_block) would be `Pending`.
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
