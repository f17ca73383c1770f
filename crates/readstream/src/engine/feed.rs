//! Takes items from the source, and holds them until the queue accepts them.
//!
//! The rest of the engine, except for the fast paths, does not depend on the type of the source. It
//! is therefore compiled only once.

use std::collections::VecDeque;
use std::mem;
use std::task::{Context, Poll, Waker};

use super::extents::Extents;
use crate::block::{Span, Unit};
use crate::{AccessClass, BlockId, BlockNumber, BlockRequest, BlockSource, BoxError, Next};

/// What a source requests: a block, or a piece of a byte range that is within one extent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SourceItem {
    pub span: Span,
    /// The block in which the item begins.
    pub number: BlockNumber,
    /// How much the item adds to the distance. This is its length in blocks, and at least 1.
    pub blocks: u32,
    pub class: AccessClass,
    /// This is set if the source stopped, or was changed, just before it requested this item. The
    /// consumer may have written to the block in the meantime, so it must not get the bytes that it
    /// has already seen.
    pub needs_fresh_read: bool,
}

impl SourceItem {
    #[inline]
    pub fn block(&self) -> BlockId {
        self.span.file.block(self.number)
    }
}

/// A source of either blocks or byte ranges.
pub(crate) trait ItemSource {
    type Data;
    const UNIT: Unit;

    fn poll_item(&mut self, extents: &mut Extents, waker: &Waker) -> Answer<Self::Data>;

    /// Returns an upper bound on the number of blocks or ranges to come, if one is known.
    fn known_len(&self) -> Option<usize>;
}

pub(crate) type Answer<D> = Result<(SourceItem, D), FeedPause>;

/// The reason why the source must not be asked for an item now.
pub(crate) enum FeedPause {
    /// The source returned `Pending`. It is polled again in the consumer's next call.
    Waiting,
    /// The source yielded. It is asked again after the consumer has received one event.
    Yielded,
    Paused,
    Ended,
    Failed(BoxError),
}

/// Adapts a [`BlockSource`] to the [`ItemSource`] trait.
pub(crate) struct Blocks<S>(pub S);

impl<S: BlockSource> ItemSource for Blocks<S> {
    type Data = S::Data;
    const UNIT: Unit = Unit::Blocks;

    #[inline(always)]
    fn poll_item(&mut self, extents: &mut Extents, waker: &Waker) -> Answer<S::Data> {
        Err(match self.0.poll_block(&mut Context::from_waker(waker)) {
            Poll::Ready(Ok(Next::Block(BlockRequest { block, class, data }))) => {
                let span = Span::of_block(block, extents.block_size);
                let item = SourceItem {
                    span,
                    number: block.number,
                    blocks: 1,
                    class,
                    needs_fresh_read: false,
                };
                return Ok((item, data));
            }
            Poll::Ready(Ok(Next::Yield)) => FeedPause::Yielded,
            Poll::Ready(Ok(Next::Pause)) => FeedPause::Paused,
            Poll::Ready(Ok(Next::End)) => FeedPause::Ended,
            Poll::Ready(Err(error)) => FeedPause::Failed(error),
            Poll::Pending => FeedPause::Waiting,
        })
    }

    fn known_len(&self) -> Option<usize> {
        self.0.max_remaining()
    }
}

/// The methods of a [`Feed`] that the queue uses. The trait hides the type of the source.
pub(super) trait Items {
    /// Returns the next item to be queued. It returns the same item until that is accepted.
    fn peek(&mut self, extents: &mut Extents, waker: &Waker) -> Option<SourceItem>;

    fn accept(&mut self);

    /// Returns whether no further item will arrive soon. There is then no reason to delay the
    /// pending read.
    fn has_run_out(&self) -> bool;
}

pub(super) struct Feed<S: ItemSource> {
    source: S,
    stop: Option<FeedPause>,
    /// Whether the next item gets [`needs_fresh_read`](SourceItem::needs_fresh_read).
    was_interrupted: bool,
    /// Items that the source has requested and that the queue has not yet accepted.
    unqueued: VecDeque<SourceItem>,
    /// The per-block data of the queued items, followed by that of the unqueued items.
    data: VecDeque<S::Data>,
}

impl<S: ItemSource> Feed<S> {
    #[inline(always)]
    pub fn new(source: S) -> Self {
        let (unqueued, data) = Default::default();
        Self { source, stop: None, was_interrupted: false, unqueued, data }
    }

    /// Asks the source for an item, unless it has stopped. The caller must either deliver the item
    /// or pass it to [`keep`](Self::keep).
    #[inline(always)]
    pub fn ask(&mut self, extents: &mut Extents, waker: &Waker) -> Option<(SourceItem, S::Data)> {
        if self.stop.is_some() {
            return None;
        }
        match self.source.poll_item(extents, waker) {
            Ok(answer) => Some(answer),
            Err(stop) => {
                (self.stop, self.was_interrupted) = (Some(stop), true);
                None
            }
        }
    }

    /// Appends an item to the unqueued items.
    #[inline(always)]
    pub fn keep(&mut self, mut item: SourceItem, data: S::Data) -> SourceItem {
        item.needs_fresh_read = mem::take(&mut self.was_interrupted);
        self.unqueued.push_back(item);
        self.data.push_back(data);
        item
    }

    #[inline(always)]
    pub fn unqueued(&self, index: usize) -> Option<SourceItem> {
        self.unqueued.get(index).copied()
    }

    /// Like [`peek`](Items::peek), for the unqueued item at `index`. All earlier items must have
    /// been peeked.
    #[inline(always)]
    pub fn peek_at(
        &mut self,
        index: usize,
        extents: &mut Extents,
        waker: &Waker,
    ) -> Option<SourceItem> {
        if let Some(item) = self.unqueued(index) {
            return Some(item);
        }
        let (item, data) = self.ask(extents, waker)?;
        Some(self.keep(item, data))
    }

    /// Removes the first unqueued item, so that a fast path can deliver it directly.
    #[inline(always)]
    pub fn take_unqueued(&mut self) -> SourceItem {
        self.unqueued.pop_front().expect("there is an unqueued item")
    }

    /// Returns whether [`peek`](Items::peek) might return an item.
    #[inline]
    pub fn may_have_more(&self) -> bool {
        matches!(self.stop, None | Some(FeedPause::Waiting)) || !self.unqueued.is_empty()
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        matches!(self.stop, Some(FeedPause::Ended)) && self.unqueued.is_empty()
    }

    /// Returns the number of items that have been accepted and not yet delivered.
    pub fn accepted(&self) -> usize {
        self.data.len() - self.unqueued.len()
    }

    /// Removes and returns the data of the oldest item, which is about to be delivered.
    #[inline(always)]
    pub fn delivered(&mut self) -> S::Data {
        if matches!(self.stop, Some(FeedPause::Yielded)) {
            self.stop = None;
        }
        self.data.pop_front().expect("each item has data")
    }

    pub fn poll_again(&mut self) {
        self.stop.take_if(|stop| matches!(stop, FeedPause::Waiting));
    }

    /// Returns the reason why the source has stopped. This clears a yield, and turns an error into
    /// the end, so that the error is reported only once.
    pub fn take_stop(&mut self) -> FeedPause {
        let stop = self.stop.take().expect("the queue is empty only if the source has stopped");
        self.stop = match stop {
            FeedPause::Waiting | FeedPause::Yielded => None,
            FeedPause::Paused => Some(FeedPause::Paused),
            FeedPause::Ended | FeedPause::Failed(_) => Some(FeedPause::Ended),
        };
        stop
    }

    pub fn resume(&mut self) {
        self.was_interrupted = true;
        self.stop.take_if(|stop| matches!(stop, FeedPause::Paused | FeedPause::Ended));
    }

    /// Discards all items. An error from the source is kept, because it still has to be reported.
    pub fn reset(&mut self) {
        self.unqueued.clear();
        self.data.clear();
        self.stop.take_if(|stop| !matches!(stop, FeedPause::Failed(_)));
    }

    pub fn source(&self) -> &S {
        &self.source
    }

    pub fn source_mut(&mut self) -> &mut S {
        self.was_interrupted = true;
        &mut self.source
    }
}

impl<S: ItemSource> Items for Feed<S> {
    fn peek(&mut self, extents: &mut Extents, waker: &Waker) -> Option<SourceItem> {
        self.peek_at(0, extents, waker)
    }

    fn accept(&mut self) {
        self.unqueued.pop_front();
    }

    fn has_run_out(&self) -> bool {
        self.unqueued.is_empty() && !matches!(self.stop, None | Some(FeedPause::Yielded))
    }
}
