//! Splits byte ranges into pieces that a single read can cover.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_core::Stream;

use super::ByteRange;
use crate::block::{Span, Unit};
use crate::engine::{Answer, Extents, Item, Source, Stop};
use crate::{AccessClass, BlockError, BlockNumber, StreamOptions};

/// This limit keeps a read far below 2 GiB, the maximum that Linux transfers in one call.
const MAX_PIECE_BYTES: usize = 256 << 20;

/// A source of byte ranges: an iterator or an async stream.
pub(super) trait Ranges {
    fn poll_range(&mut self, waker: &Waker) -> Poll<Option<ByteRange>>;

    fn max_remaining(&self) -> Option<usize>;
}

pub(super) struct RangesFromIter<I>(pub I);

impl<I: Iterator<Item: Into<ByteRange>>> Ranges for RangesFromIter<I> {
    #[inline]
    fn poll_range(&mut self, _: &Waker) -> Poll<Option<ByteRange>> {
        Poll::Ready(self.0.next().map(Into::into))
    }

    fn max_remaining(&self) -> Option<usize> {
        self.0.size_hint().1
    }
}

pub(super) struct RangesFromStream<S>(pub Pin<Box<S>>);

impl<S: Stream<Item: Into<ByteRange>>> Ranges for RangesFromStream<S> {
    fn poll_range(&mut self, waker: &Waker) -> Poll<Option<ByteRange>> {
        self.0.as_mut().poll_next(&mut Context::from_waker(waker)).map(|it| it.map(Into::into))
    }

    fn max_remaining(&self) -> Option<usize> {
        self.0.size_hint().1
    }
}

/// Describes which part of a byte range an item is. Each `Range` selects the requested bytes within
/// the item, which is larger than that if it was widened to whole blocks.
pub(super) enum Piece {
    Whole(Range<usize>),
    /// One of several pieces. The flag is set for the last one.
    Part(Range<usize>, bool),
    /// The storage could not locate the rest of the range. The item is empty.
    Unreadable(BlockError),
}

impl Piece {
    pub fn is_last(&self) -> bool {
        !matches!(self, Self::Part(_, false))
    }
}

pub(super) struct Pieces<R> {
    ranges: R,
    /// The remainder of a range whose first piece has already been returned.
    rest: Option<ByteRange>,
    /// The maximum length of a piece. It is at most half of the memory limit, so that one piece can
    /// be read while the previous one is consumed.
    max_len: usize,
    /// Whether pieces are widened to whole blocks, so that the storage can check them.
    whole_blocks: bool,
}

impl<R> Pieces<R> {
    pub fn new(ranges: R, options: &StreamOptions, whole_blocks: bool) -> Self {
        // Round down, because buffer sizes are powers of two.
        let max_len = 1 << (options.memory_limit / 2).clamp(1, MAX_PIECE_BYTES).ilog2();
        Self { ranges, rest: None, max_len, whole_blocks }
    }

    /// Returns the item for the first piece of a range. The range must not be empty.
    #[inline]
    fn first_item(&self, range: ByteRange, extents: &mut Extents) -> Result<Item, BlockError> {
        let block_size = extents.block_size as u64;
        // No extent can contain `BlockNumber::MAX`, so larger offsets are also reported as past the
        // end.
        let block_of = |byte: u64| {
            range.file.block((byte / block_size).try_into().unwrap_or(BlockNumber::MAX))
        };
        let block = block_of(range.start);
        let extent = extents.find(block)?;
        let read_size = extent.descriptor.backend_limits().map_or(usize::MAX, |it| it.read_size);
        let max_len = block_size.max(self.max_len.min(read_size) as u64);
        let block_start = u64::from(block.number) * block_size;
        let start = if self.whole_blocks { block_start } else { range.start };
        let mut end = range.end;
        let extent_end = extent.bytes(block_size as usize).end;
        if end > extent_end || end - start > max_len {
            // Check that the end of the range exists. Otherwise, an invalid length would fail only
            // after the whole file had been read.
            if self.rest.is_none() {
                extents.find(block_of(range.end - 1))?;
            }
            end = extent_end.min(block_start + max_len / block_size * block_size);
        } else if self.whole_blocks {
            end = end.next_multiple_of(block_size);
        }
        let (span, blocks) =
            (Span { file: range.file, start, end }, (end - start).div_ceil(block_size));
        Ok(Item {
            span,
            number: block.number,
            blocks: blocks as u32,
            class: AccessClass(0),
            needs_fresh_read: false,
        })
    }
}

impl<R: Ranges> Source for Pieces<R> {
    type Data = Piece;
    const UNIT: Unit = Unit::Bytes;

    #[inline]
    fn poll_item(&mut self, extents: &mut Extents, waker: &Waker) -> Answer<Piece> {
        let range = match self
            .rest
            .map_or_else(|| self.ranges.poll_range(waker), |it| Poll::Ready(Some(it)))
        {
            Poll::Ready(Some(range)) => range,
            Poll::Ready(None) => return Err(Stop::Ended),
            Poll::Pending => return Err(Stop::Waiting),
        };
        let empty = Item {
            span: Span::default(),
            number: 0,
            blocks: 1,
            class: AccessClass(0),
            needs_fresh_read: false,
        };
        if range.start == range.end {
            return Ok((empty, Piece::Whole(0..0)));
        }
        let item = self.first_item(range, extents);
        let is_first = self.rest.take().is_none();
        let item = match item {
            Ok(item) => item,
            Err(error) => return Ok((empty, Piece::Unreadable(error))),
        };
        let Span { start, end, .. } = item.span;
        let wanted = (range.start - start) as usize..(range.end.min(end) - start) as usize;
        let is_last = range.end <= end;
        self.rest = (!is_last).then_some(ByteRange { start: end, ..range });
        Ok((
            item,
            if is_first && is_last { Piece::Whole(wanted) } else { Piece::Part(wanted, is_last) },
        ))
    }

    fn known_len(&self) -> Option<usize> {
        self.ranges.max_remaining()
    }
}
