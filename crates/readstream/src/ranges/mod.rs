//! Streams of byte ranges.
//!
//! They use the same engine as streams of blocks. If one read cannot cover a range, `pieces.rs`
//! splits the range and joins the pieces again. `gets.rs` and `reader.rs` are built on that.

mod gets;
mod pieces;
mod reader;

use std::future;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_core::Stream;

use self::pieces::Joiner;
pub use self::reader::ByteReader;
use crate::counters::impl_reports;
use crate::wait::{Caller, Wait, blocking};
use crate::{Error, FileId, Storage, StreamOptions};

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

/// The ranges for [`StreamOptions::open_ranges_async`]: a list or any other iterator, or a [`Stream`]
/// such as a channel. The compiler infers `Kind`, which only keeps the two cases apart.
pub trait IntoRanges<Kind> {
    /// The stream of ranges.
    type Stream: Stream<Item: Into<ByteRange>>;

    /// Converts the ranges into a stream.
    fn into_ranges(self) -> Self::Stream;
}

impl<S: Stream<Item: Into<ByteRange>>> IntoRanges<()> for S {
    type Stream = S;

    fn into_ranges(self) -> S {
        self
    }
}

impl<I: IntoIterator<Item: Into<ByteRange>>> IntoRanges<RangeList<()>> for I {
    type Stream = RangeList<I::IntoIter>;

    fn into_ranges(self) -> Self::Stream {
        RangeList(self.into_iter())
    }
}

/// An iterator of ranges as a [`Stream`] that never waits.
#[derive(Debug)]
pub struct RangeList<I>(I);

// The iterator is never pinned.
impl<I> Unpin for RangeList<I> {}

impl<I: Iterator> Stream for RangeList<I> {
    type Item = I::Item;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<I::Item>> {
        Poll::Ready(self.0.next())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl StreamOptions {
    /// Opens a blocking stream that returns the bytes of each range, in order.
    ///
    /// Ranges may have any offset and length, and may overlap. The stream combines them and reads
    /// ahead as it does for blocks, and it aligns direct reads for you.
    ///
    /// A range is copied only if it needs several reads. That happens if it crosses the boundary of
    /// an extent, or if it is longer than 256 MiB or than a backend's read size. A range that is
    /// longer than the memory limit is read only when it is the next one.
    ///
    /// # Errors
    /// See [`open`](Self::open).
    pub fn open_ranges<I: IntoIterator<Item: Into<ByteRange>>>(
        &self,
        storage: Arc<dyn Storage>,
        ranges: I,
    ) -> Result<RangeStream<I::IntoIter>, Error> {
        let ranges = RangeList(ranges.into_iter());
        Joiner::new(self, storage, ranges, Caller::Thread).map(RangeStream)
    }

    /// Like [`open_ranges`](Self::open_ranges), for any async runtime. The ranges may also come from
    /// a [`Stream`], such as a channel.
    ///
    /// # Errors
    /// See [`open_async`](Self::open_async).
    pub fn open_ranges_async<R: IntoRanges<Kind>, Kind>(
        &self,
        storage: Arc<dyn Storage>,
        ranges: R,
    ) -> Result<AsyncRangeStream<R::Stream>, Error> {
        let ranges = Box::pin(ranges.into_ranges());
        Joiner::new(self, storage, ranges, Caller::Task).map(AsyncRangeStream)
    }
}

/// An iterator over the bytes of ranges. Open it with [`StreamOptions::open_ranges`].
///
/// If a range cannot be read completely, the iterator returns an [`Error::Block`] that names the
/// range, and continues with the next range. Any other error ends the iteration.
///
/// You can keep the results, like those of [`Page::into_bytes`](crate::Page::into_bytes). Dropping the iterator waits for the reads in flight.
pub struct RangeStream<I: Iterator<Item: Into<ByteRange>>>(Joiner<RangeList<I>>);

/// A [`RangeStream`] for async code. Open it with [`StreamOptions::open_ranges_async`].
///
/// Like an [`AsyncReadStream`](crate::AsyncReadStream), it is cancel safe, yields to other tasks
/// periodically, and does not block when it is dropped.
pub struct AsyncRangeStream<S: Stream<Item: Into<ByteRange>>>(Joiner<Pin<Box<S>>>);

impl<I: Iterator<Item: Into<ByteRange>>> Iterator for RangeStream<I> {
    type Item = Result<Bytes, Error>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        blocking(|wait| self.0.poll_range(wait))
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
        self.0.poll_range(Wait::task(context.waker()))
    }
}

impl_reports!(RangeStream<S: Iterator<Item: Into<ByteRange>>>, 0 .engine);
impl_reports!(AsyncRangeStream<S: Stream<Item: Into<ByteRange>>>, 0 .engine);
