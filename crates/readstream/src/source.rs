//! Who says which block comes next.

use std::fmt;

use crate::{AccessClass, BlockId, BlockNumber, BoxError};

/// Names the blocks of a stream, one at a time and ahead of the consumer.
///
/// Any iterator of [`IntoBlockRequest`] items is a source, and [`from_fn`] makes one of a closure.
pub trait BlockSource {
    /// What travels with each block and comes back with its page.
    type Data;

    /// Says what the stream should do next.
    ///
    /// # Errors
    /// An error ends the stream, once the pages named so far have been delivered.
    fn next_block(&mut self) -> Result<Next<Self::Data>, BoxError>;
}

/// A [`BlockSource`]'s answer.
#[derive(Debug)]
#[non_exhaustive]
pub enum Next<D> {
    /// Read this block.
    Block(BlockRequest<D>),
    /// Let the consumer have a page now, and ask again when it comes for the next one.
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
