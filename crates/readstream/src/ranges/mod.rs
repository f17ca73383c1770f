//! Streams of byte ranges.
//!
//! They run on the same engine as streams of blocks. A range is cut into pieces only where one read
//! cannot cover it (`pieces.rs`), and those are joined again here.

mod pieces;

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, future, mem};

use bytes::Bytes;
use futures_core::Stream;

use self::pieces::{Awaited, Listed, Piece, Pieces, Ranges};
use crate::async_stream::Budget;
use crate::engine::Engine;
use crate::io::{Caller, Wait};
use crate::{
    BlockError, Counters, Error, Event, Fallback, FileId, IoMethod, Storage, StreamOptions,
};

/// Some bytes of one of a [`Storage`]'s files.
///
/// It converts from `(file, offset, length)`, from `(file, start..end)`, and from `start..end` for
/// the first file. A range that ends before it starts is empty.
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
    /// Opens a blocking stream that gives the bytes of each range, in order. Ranges may have any
    /// offset and length, and may overlap. They are merged and read ahead as blocks are, and direct
    /// reads are aligned for you.
    ///
    /// A range is not copied, unless it needs several reads: because it crosses an extent, or is
    /// longer than half the memory limit or than a backend's read size.
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    pub fn open_ranges<I: IntoIterator<Item: Into<ByteRange>>>(
        &self,
        storage: Arc<dyn Storage>,
        ranges: I,
    ) -> Result<RangeStream<I::IntoIter>, Error> {
        Joiner::new(self, storage, Listed(ranges.into_iter()), Caller::Thread).map(RangeStream)
    }

    /// [`open_ranges`](Self::open_ranges) for any async runtime. The ranges come from a [`Stream`],
    /// such as a channel; `futures::stream::iter` makes one of a list.
    ///
    /// # Errors
    /// As for [`open_async`](Self::open_async).
    pub fn open_ranges_async<S: Stream<Item: Into<ByteRange>>>(
        &self,
        storage: Arc<dyn Storage>,
        ranges: S,
    ) -> Result<AsyncRangeStream<S>, Error> {
        let joiner = Joiner::new(self, storage, Awaited(Box::pin(ranges)), Caller::Task)?;
        Ok(AsyncRangeStream { joiner, budget: Budget::default() })
    }
}

/// An iterator over the bytes of ranges, from [`StreamOptions::open_ranges`].
///
/// A range that cannot be read in full gives [`Error::Block`], with the first block that failed, and
/// the iterator goes on. Any other error ends it.
///
/// The bytes hold the buffer of their whole read, so copy a short range to keep it for long. Dropping
/// the iterator waits for the reads in flight.
pub struct RangeStream<I: Iterator<Item: Into<ByteRange>>>(Joiner<Listed<I>>);

/// A [`RangeStream`] for async code, from [`StreamOptions::open_ranges_async`]. It behaves on a task
/// as an [`AsyncReadStream`](crate::AsyncReadStream) does.
pub struct AsyncRangeStream<S: Stream<Item: Into<ByteRange>>> {
    joiner: Joiner<Awaited<S>>,
    budget: Budget,
}

/// Takes pieces from the engine, and gives ranges.
struct Joiner<R: Ranges> {
    engine: Engine<Pieces<R>>,
    /// The pieces so far of a range that has several, or the first error among them.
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
            Poll::Pending => unreachable!("a thread waits by blocking, and so does an iterator"),
        }
    }
}

impl<I: Iterator<Item: Into<ByteRange>>> Drop for RangeStream<I> {
    fn drop(&mut self) {
        self.0.engine.close();
    }
}

// The source is boxed, so nothing is pinned structurally.
impl<S: Stream<Item: Into<ByteRange>>> Unpin for AsyncRangeStream<S> {}

impl<S: Stream<Item: Into<ByteRange>>> AsyncRangeStream<S> {
    /// The bytes of the next range; `None` at the end.
    ///
    /// # Errors
    /// As for a [`RangeStream`].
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

macro_rules! reports {
    ($name:ident, $bound:ident, $joiner:tt) => {
        impl<S: $bound<Item: Into<ByteRange>>> $name<S> {
            /// The stream's work so far.
            pub fn counters(&self) -> Counters {
                self.$joiner.engine.counters()
            }

            /// The method in use, which [`IoMethod::Auto`] may yet change.
            pub fn io_method(&self) -> IoMethod {
                self.$joiner.engine.io_method()
            }

            /// What has been refused so far, and what is done instead.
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

reports!(RangeStream, Iterator, 0);
reports!(AsyncRangeStream, Stream, joiner);
