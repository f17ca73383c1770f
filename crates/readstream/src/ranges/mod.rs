//! Streams of byte ranges.
//!
//! They use the same engine as streams of blocks. If one read cannot cover a range, `pieces.rs`
//! splits the range into pieces, and this module joins them again.

mod pieces;

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, future, mem};

use bytes::Bytes;
use futures_core::Stream;

use self::pieces::{Piece, Pieces, Ranges, RangesFromIter, RangesFromStream};
use crate::async_stream::YieldBudget;
use crate::engine::Engine;
use crate::io::{Caller, Wait};
use crate::{
    BlockError, Counters, Error, Event, Fallback, FileId, IoMethod, Storage, StreamOptions,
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
