//! Streams of byte ranges.
//!
//! They use the same engine as streams of blocks. If one read cannot cover a range, [`Pieces`]
//! splits the range, and [`Joiner`] joins the pieces again.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, future, mem};

use bytes::Bytes;
use futures_core::Stream;

use crate::block::{Span, Unit};
use crate::engine::{Answer, Engine, Extents, FeedPause, ItemSource, SourceItem};
use crate::wait::{Caller, Wait, YieldBudget};
use crate::{
    AccessClass, BlockError, BlockNumber, Counters, Error, Event, Fallback, FileId, IoMethod,
    Storage, StreamOptions,
};

/// A range of bytes in one file of a [`Storage`].
///
/// It converts from `(file, offset, length)`, from `(file, start..end)`, and from `start..end`,
/// which refers to the first file. A range whose end is before its start is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ByteRange {
    file: FileId,
    start: u64,
    end: u64,
}

impl From<(FileId, u64, u64)> for ByteRange {
    #[inline]
    fn from((file, offset, length): (FileId, u64, u64)) -> Self {
        Self { file, start: offset, end: offset.saturating_add(length) }
    }
}

impl From<(FileId, Range<u64>)> for ByteRange {
    #[inline]
    fn from((file, Range { start, end }): (FileId, Range<u64>)) -> Self {
        Self { file, start, end: end.max(start) }
    }
}

impl From<Range<u64>> for ByteRange {
    #[inline]
    fn from(bytes: Range<u64>) -> Self {
        (FileId::default(), bytes).into()
    }
}

impl StreamOptions {
    /// Opens a blocking stream that returns the bytes of each range, in order.
    ///
    /// Ranges may have any offset and length, and may overlap. The stream combines them and reads
    /// ahead as it does for blocks, and it aligns direct reads for you.
    ///
    /// A range is copied only if it needs several reads. That happens if it crosses the boundary of
    /// an extent, or if it is longer than a backend's read size or than half of the memory limit
    /// (rounded down to a power of two, and at most 256 MiB).
    ///
    /// # Errors
    /// See [`open`](Self::open).
    pub fn open_ranges<I: IntoIterator<Item: Into<ByteRange>>>(
        &self,
        storage: Arc<dyn Storage>,
        ranges: I,
    ) -> Result<RangeStream<I::IntoIter>, Error> {
        Joiner::new(self, storage, RangesFromIter(ranges.into_iter()), Caller::Thread)
            .map(RangeStream)
    }

    /// Like [`open_ranges`](Self::open_ranges), for any async runtime.
    ///
    /// The ranges come from a [`Stream`], such as a channel. To pass a list, use
    /// `futures::stream::iter`.
    ///
    /// # Errors
    /// See [`open_async`](Self::open_async).
    pub fn open_ranges_async<S: Stream<Item: Into<ByteRange>>>(
        &self,
        storage: Arc<dyn Storage>,
        ranges: S,
    ) -> Result<AsyncRangeStream<S>, Error> {
        let joiner = Joiner::new(self, storage, RangesFromStream(Box::pin(ranges)), Caller::Task)?;
        Ok(AsyncRangeStream { joiner, budget: YieldBudget::default() })
    }
}

/// An iterator over the bytes of ranges. Open it with [`StreamOptions::open_ranges`].
///
/// If a range cannot be read completely, the iterator returns an [`Error::Block`] for the first
/// block that failed, and continues with the next range. Any other error ends the iteration.
///
/// Each result keeps the buffer of its whole combined read alive, so copy a short range if you keep
/// it for a long time. Dropping the iterator waits for the reads in flight.
pub struct RangeStream<I: Iterator<Item: Into<ByteRange>>>(Joiner<RangesFromIter<I>>);

/// A [`RangeStream`] for async code. Open it with [`StreamOptions::open_ranges_async`].
///
/// Like an [`AsyncReadStream`](crate::AsyncReadStream), it is cancel safe, yields to other tasks
/// periodically, and does not block when it is dropped.
pub struct AsyncRangeStream<S: Stream<Item: Into<ByteRange>>> {
    joiner: Joiner<RangesFromStream<S>>,
    budget: YieldBudget,
}

/// Takes pieces from the engine and joins them into ranges.
struct Joiner<R: Ranges> {
    engine: Engine<Pieces<R>>,
    /// For a range with several pieces: the bytes received so far, or the first error.
    partial: Result<Vec<u8>, BlockError>,
    has_failed: bool,
}

impl<R: Ranges> Joiner<R> {
    fn new(
        options: &StreamOptions,
        storage: Arc<dyn Storage>,
        ranges: R,
        caller: Caller,
    ) -> Result<Self, Error> {
        let pieces = Pieces::new(ranges, options, storage.has_check());
        let engine = Engine::new(options, storage.into(), pieces, caller)?;
        Ok(Self { engine, partial: Ok(Vec::new()), has_failed: false })
    }

    #[inline]
    fn poll_range(&mut self, wait: Wait<'_>) -> Poll<Option<Result<Bytes, Error>>> {
        while !self.has_failed {
            let event = match self.engine.next_fast() {
                Some(found) => Event::Page(found),
                None => match ready!(self.engine.step(wait)) {
                    Ok(event) => event,
                    Err(error) => {
                        self.has_failed = true;
                        return Poll::Ready(Some(Err(error)));
                    }
                },
            };
            let is_last = match event.map_page(|found| self.engine.page(found)) {
                Event::Page(page) => match (page.data(), &mut self.partial) {
                    (Piece::Whole(bytes), _) => {
                        let bytes = bytes.clone();
                        return Poll::Ready(Some(Ok(page.keep_part(bytes))));
                    }
                    (Piece::Part(bytes, _), Ok(joined)) => {
                        joined.extend_from_slice(&page[bytes.clone()]);
                        page.data().is_last()
                    }
                    (Piece::Unreadable(error), partial @ Ok(_)) => {
                        *partial = Err(error.clone());
                        true
                    }
                    (piece, Err(_)) => piece.is_last(),
                },
                Event::Failed(error, piece) => {
                    if self.partial.is_ok() {
                        self.partial = Err(error);
                    }
                    piece.is_last()
                }
                Event::Yielded | Event::Paused | Event::End => break,
            };
            if is_last {
                let joined = mem::replace(&mut self.partial, Ok(Vec::new()));
                return Poll::Ready(Some(joined.map(Bytes::from).map_err(Error::from)));
            }
        }
        Poll::Ready(None)
    }
}

impl<I: Iterator<Item: Into<ByteRange>>> Iterator for RangeStream<I> {
    type Item = Result<Bytes, Error>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        match self.0.poll_range(Wait::THREAD) {
            Poll::Ready(next) => next,
            Poll::Pending => unreachable!("a blocking stream over an iterator is never pending"),
        }
    }
}

impl<I: Iterator<Item: Into<ByteRange>>> Drop for RangeStream<I> {
    fn drop(&mut self) {
        self.0.engine.close();
    }
}

// The source is boxed and no field is ever pinned, so the stream can be moved.
impl<S: Stream<Item: Into<ByteRange>>> Unpin for AsyncRangeStream<S> {}

impl<S: Stream<Item: Into<ByteRange>>> AsyncRangeStream<S> {
    /// Returns the bytes of the next range, or `None` at the end.
    ///
    /// # Errors
    /// See [`RangeStream`].
    pub async fn next_range(&mut self) -> Result<Option<Bytes>, Error> {
        future::poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await.transpose()
    }
}

impl<S: Stream<Item: Into<ByteRange>>> Stream for AsyncRangeStream<S> {
    type Item = Result<Bytes, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        ready!(self.budget.poll_proceed(context));
        let next = ready!(self.joiner.poll_range(Wait::task(context.waker())));
        self.budget.spend(next.iter().flatten().map(Bytes::len).sum());
        Poll::Ready(next)
    }
}

macro_rules! impl_status_methods {
    ($name:ident, $bound:ident, $joiner:tt) => {
        impl<S: $bound<Item: Into<ByteRange>>> $name<S> {
            /// Returns statistics about the stream's reads so far.
            pub fn counters(&self) -> Counters {
                self.$joiner.engine.counters()
            }

            /// Returns the I/O method in use. With [`IoMethod::Auto`] it can change while the
            /// stream runs.
            pub fn io_method(&self) -> IoMethod {
                self.$joiner.engine.io_method()
            }

            /// Returns the features that turned out to be unavailable, and what the stream uses
            /// instead.
            pub fn fallbacks(&self) -> Vec<Fallback> {
                self.$joiner.engine.fallbacks()
            }
        }

        impl<S: $bound<Item: Into<ByteRange>>> fmt::Debug for $name<S> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut stream = f.debug_struct(stringify!($name));
                stream.field("io_method", &self.io_method()).finish_non_exhaustive()
            }
        }
    };
}

impl_status_methods!(RangeStream, Iterator, 0);
impl_status_methods!(AsyncRangeStream, Stream, joiner);

/// This limit keeps a read far below 2 GiB, the maximum that Linux transfers in one call.
const MAX_PIECE_BYTES: usize = 256 << 20;

/// A source of byte ranges: an iterator or an async stream.
trait Ranges {
    fn poll_range(&mut self, waker: &Waker) -> Poll<Option<ByteRange>>;

    fn max_remaining(&self) -> Option<usize>;
}

struct RangesFromIter<I>(I);

impl<I: Iterator<Item: Into<ByteRange>>> Ranges for RangesFromIter<I> {
    #[inline]
    fn poll_range(&mut self, _: &Waker) -> Poll<Option<ByteRange>> {
        Poll::Ready(self.0.next().map(Into::into))
    }

    fn max_remaining(&self) -> Option<usize> {
        self.0.size_hint().1
    }
}

struct RangesFromStream<S>(Pin<Box<S>>);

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
enum Piece {
    Whole(Range<usize>),
    /// One of several pieces. The flag is set for the last one.
    Part(Range<usize>, bool),
    /// The storage could not locate the rest of the range. The item is empty.
    Unreadable(BlockError),
}

impl Piece {
    fn is_last(&self) -> bool {
        !matches!(self, Self::Part(_, false))
    }
}

struct Pieces<R> {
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
    fn new(ranges: R, options: &StreamOptions, whole_blocks: bool) -> Self {
        // Round down, because buffer sizes are powers of two.
        let max_len = 1 << (options.memory_limit / 2).clamp(1, MAX_PIECE_BYTES).ilog2();
        Self { ranges, rest: None, max_len, whole_blocks }
    }

    /// Returns the item for the first piece of a range. The range must not be empty.
    #[inline]
    fn first_item(
        &self,
        range: ByteRange,
        extents: &mut Extents,
    ) -> Result<SourceItem, BlockError> {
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
        Ok(SourceItem {
            span,
            number: block.number,
            blocks: blocks as u32,
            class: AccessClass(0),
            needs_fresh_read: false,
        })
    }
}

impl<R: Ranges> ItemSource for Pieces<R> {
    type Data = Piece;
    const UNIT: Unit = Unit::Bytes;

    #[inline]
    fn poll_item(&mut self, extents: &mut Extents, waker: &Waker) -> Answer<Piece> {
        let range = match self
            .rest
            .map_or_else(|| self.ranges.poll_range(waker), |it| Poll::Ready(Some(it)))
        {
            Poll::Ready(Some(range)) => range,
            Poll::Ready(None) => return Err(FeedPause::Ended),
            Poll::Pending => return Err(FeedPause::Waiting),
        };
        let empty = SourceItem {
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
