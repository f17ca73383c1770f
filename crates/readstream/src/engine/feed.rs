//! The source's end of a stream. Only this part of the engine, and the fast paths, depend on the
//! type of the source.

use std::collections::VecDeque;
use std::mem;
use std::task::{Context, Poll, Waker};

use super::Extents;
use crate::block::{Span, Unit};
use crate::{AccessClass, BlockId, BlockNumber, BlockRequest, BlockSource, BoxError, Next};

/// What a source asks for: a block, or a piece of a byte range that lies in one extent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Item {
    pub span: Span,
    /// The block in which it begins.
    pub number: BlockNumber,
    /// What it adds to the distance: its length in blocks, and at least 1.
    pub blocks: u32,
    pub class: AccessClass,
    /// The source stopped or was changed before it named this. The consumer may have written the
    /// block meanwhile, so it must not get the bytes that it has already seen.
    pub fresh: bool,
}

impl Item {
    #[inline]
    pub fn block(&self) -> BlockId {
        self.span.file.block(self.number)
    }
}

/// A source of either blocks or byte ranges.
pub(crate) trait Source {
    type Data;
    const UNIT: Unit;

    fn poll_item(&mut self, extents: &mut Extents, waker: &Waker) -> Answer<Self::Data>;

    /// The most items or ranges still to come, if that is known.
    fn known_len(&self) -> Option<usize>;
}

pub(crate) type Answer<D> = Result<(Item, D), Stop>;

/// Why a source is not to be asked now.
pub(crate) enum Stop {
    /// It returned `Pending`, and is polled again in the consumer's next call.
    Waiting,
    /// It is asked again once the consumer has had an answer.
    Yielded,
    Paused,
    Ended,
    Failed(BoxError),
}

/// A [`BlockSource`] as a [`Source`].
pub(crate) struct Blocks<S>(pub S);

impl<S: BlockSource> Source for Blocks<S> {
    type Data = S::Data;
    const UNIT: Unit = Unit::Blocks;

    #[inline(always)]
    fn poll_item(&mut self, extents: &mut Extents, waker: &Waker) -> Answer<S::Data> {
        Err(match self.0.poll_block(&mut Context::from_waker(waker)) {
            Poll::Ready(Ok(Next::Block(BlockRequest { block, class, data }))) => {
                let span = Span::of_block(block, extents.block_size);
                let item = Item { span, number: block.number, blocks: 1, class, fresh: false };
                return Ok((item, data));
            }
            Poll::Ready(Ok(Next::Yield)) => Stop::Yielded,
            Poll::Ready(Ok(Next::Pause)) => Stop::Paused,
            Poll::Ready(Ok(Next::End)) => Stop::Ended,
            Poll::Ready(Err(error)) => Stop::Failed(error),
            Poll::Pending => Stop::Waiting,
        })
    }

    fn known_len(&self) -> Option<usize> {
        self.0.max_remaining()
    }
}

/// What the queue needs of a [`Feed`].
pub(super) trait Items {
    /// The next item to be queued. It stays the next until it is accepted.
    fn peek(&mut self, extents: &mut Extents, waker: &Waker) -> Option<Item>;

    fn accept(&mut self);

    /// Whether no further item will come soon, so that nothing is gained by holding a read back.
    fn has_run_out(&self) -> bool;
}

pub(super) struct Feed<S: Source> {
    source: S,
    stop: Option<Stop>,
    /// Whether the next item will be [`fresh`](Item::fresh).
    was_interrupted: bool,
    /// Items that the source has named and the queue has not accepted.
    named: VecDeque<Item>,
    /// The data of the queued items, and then of the named ones.
    data: VecDeque<S::Data>,
}

impl<S: Source> Feed<S> {
    pub fn new(source: S) -> Self {
        let (named, data) = Default::default();
        Self { source, stop: None, was_interrupted: false, named, data }
    }

    /// Asks the source, unless it has stopped. The caller must deliver the item or [`keep`](Self::keep) it.
    #[inline(always)]
    pub fn ask(&mut self, extents: &mut Extents, waker: &Waker) -> Option<(Item, S::Data)> {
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

    /// Adds an item to the named ones.
    #[inline(always)]
    pub fn keep(&mut self, mut item: Item, data: S::Data) -> Item {
        item.fresh = mem::take(&mut self.was_interrupted);
        self.named.push_back(item);
        self.data.push_back(data);
        item
    }

    #[inline(always)]
    pub fn named(&self, index: usize) -> Option<Item> {
        self.named.get(index).copied()
    }

    /// Like [`peek`](Items::peek) for a later item. Those before it must have been named.
    #[inline(always)]
    pub fn peek_at(&mut self, index: usize, extents: &mut Extents, waker: &Waker) -> Option<Item> {
        if let Some(item) = self.named(index) {
            return Some(item);
        }
        let (item, data) = self.ask(extents, waker)?;
        Some(self.keep(item, data))
    }

    /// Takes the first named item, to deliver it without queueing it.
    #[inline(always)]
    pub fn take_named(&mut self) -> Item {
        self.named.pop_front().expect("an item has been named")
    }

    /// Whether [`peek`](Items::peek) could give an item.
    #[inline]
    pub fn may_have_more(&self) -> bool {
        matches!(self.stop, None | Some(Stop::Waiting)) || !self.named.is_empty()
    }

    /// The number of items that have been accepted and not delivered.
    pub fn accepted(&self) -> usize {
        self.data.len() - self.named.len()
    }

    /// Gives the data of the oldest item, which the consumer is about to get.
    #[inline(always)]
    pub fn delivered(&mut self) -> S::Data {
        if matches!(self.stop, Some(Stop::Yielded)) {
            self.stop = None;
        }
        self.data.pop_front().expect("each item has data")
    }

    pub fn poll_again(&mut self) {
        self.stop.take_if(|stop| matches!(stop, Stop::Waiting));
    }

    /// Says why the source has stopped. A yield is thereby answered, and an error is reported once.
    pub fn take_stop(&mut self) -> Stop {
        let stop = self.stop.take().expect("an empty queue asks until the source stops");
        self.stop = match stop {
            Stop::Waiting | Stop::Yielded => None,
            Stop::Paused => Some(Stop::Paused),
            Stop::Ended | Stop::Failed(_) => Some(Stop::Ended),
        };
        stop
    }

    pub fn resume(&mut self) {
        self.was_interrupted = true;
        self.stop.take_if(|stop| matches!(stop, Stop::Paused | Stop::Ended));
    }

    /// Forgets all items. An error of the source is still to be reported.
    pub fn reset(&mut self) {
        self.named.clear();
        self.data.clear();
        self.stop.take_if(|stop| !matches!(stop, Stop::Failed(_)));
    }

    pub fn source(&self) -> &S {
        &self.source
    }

    pub fn source_mut(&mut self) -> &mut S {
        self.was_interrupted = true;
        &mut self.source
    }
}

impl<S: Source> Items for Feed<S> {
    fn peek(&mut self, extents: &mut Extents, waker: &Waker) -> Option<Item> {
        self.peek_at(0, extents, waker)
    }

    fn accept(&mut self) {
        self.named.pop_front();
    }

    fn has_run_out(&self) -> bool {
        self.named.is_empty() && !matches!(self.stop, None | Some(Stop::Yielded))
    }
}
