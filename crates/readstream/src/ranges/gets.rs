//! Reads a range or a list of ranges in one call.
//!
//! Opening a stream takes almost as long as a small cached read. So a call first copies what is
//! cached itself, and opens a stream only for the rest.

use std::io::IoSliceMut;
use std::iter::Peekable;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::{future, iter};

use bytes::Bytes;

use super::pieces::Joiner;
use super::{ByteRange, RangeList};
use crate::buffer::Buffer;
use crate::wait::{Caller, Wait, blocking};
use crate::{Caching, Error, Extent, FileId, IoMethod, Storage, StreamOptions, budget, yielding};

impl StreamOptions {
    /// Returns the bytes of one range.
    ///
    /// # Errors
    /// See [`read_ranges`](Self::read_ranges).
    pub fn read_range(
        &self,
        storage: Arc<dyn Storage>,
        range: impl Into<ByteRange>,
    ) -> Result<Bytes, Error> {
        let mut get = Get::new(self, storage, iter::once(range));
        blocking(|wait| get.poll_range(wait))
            .unwrap_or_else(|| unreachable!("a range has a result"))
    }

    /// Returns the bytes of each range. Their reads are combined and run concurrently, as in
    /// [`open_ranges`](Self::open_ranges). The caller needs all the bytes at once anyway, so by
    /// default only the [budget](Self::memory_budget) limits their memory.
    ///
    /// # Errors
    /// Returns the errors of [`open`](Self::open), or the error of the first range that fails.
    pub fn read_ranges(
        &self,
        storage: Arc<dyn Storage>,
        ranges: impl IntoIterator<Item: Into<ByteRange>>,
    ) -> Result<Vec<Bytes>, Error> {
        let mut get = Get::new(self, storage, ranges.into_iter());
        iter::from_fn(|| blocking(|wait| get.poll_range(wait))).collect()
    }

    /// Like [`read_range`](Self::read_range), for any async runtime.
    ///
    /// # Errors
    /// See [`read_ranges_async`](Self::read_ranges_async).
    pub async fn read_range_async(
        &self,
        storage: Arc<dyn Storage>,
        range: impl Into<ByteRange>,
    ) -> Result<Bytes, Error> {
        let mut get = Get::new(self, storage, iter::once(range));
        let bytes = future::poll_fn(|context| get.poll_range(Wait::task(context.waker()))).await;
        bytes.unwrap_or_else(|| unreachable!("a range has a result"))
    }

    /// Like [`read_ranges`](Self::read_ranges), for any async runtime. Dropping the future cancels
    /// the reads, as dropping a stream does. If the compiler does not let you spawn it, because
    /// `ranges` has a closure that takes a reference, collect the ranges first.
    ///
    /// # Errors
    /// Returns the errors of [`open_async`](Self::open_async), or the error of the first range that
    /// fails.
    pub async fn read_ranges_async(
        &self,
        storage: Arc<dyn Storage>,
        ranges: impl IntoIterator<Item: Into<ByteRange>>,
    ) -> Result<Vec<Bytes>, Error> {
        let ranges = ranges.into_iter();
        let mut results = Vec::with_capacity(ranges.size_hint().0);
        let mut get = Get::new(self, storage, ranges);
        while let Some(bytes) =
            future::poll_fn(|context| get.poll_range(Wait::task(context.waker()))).await
        {
            results.push(bytes?);
        }
        Ok(results)
    }
}

type Remaining<I> = Peekable<iter::Map<I, fn(<I as Iterator>::Item) -> ByteRange>>;
type Stream<I> = Joiner<RangeList<iter::Chain<iter::Once<ByteRange>, Remaining<I>>>>;

struct Get<'a, I: Iterator<Item: Into<ByteRange>>> {
    options: &'a StreamOptions,
    storage: Arc<dyn Storage>,
    /// The ranges, until the stream takes them over.
    ranges: Option<Remaining<I>>,
    /// The extent of the last range.
    extent: Option<(FileId, Extent)>,
    stream: Option<Box<Stream<I>>>,
}

impl<'a, I: Iterator<Item: Into<ByteRange>>> Get<'a, I> {
    #[inline(always)]
    fn new(options: &'a StreamOptions, storage: Arc<dyn Storage>, ranges: I) -> Self {
        let ranges = Some(ranges.map(Into::into as fn(_) -> _).peekable());
        Self { options, storage, ranges, extent: None, stream: None }
    }

    #[inline(always)]
    fn poll_range(&mut self, wait: Wait<'_>) -> Poll<Option<Result<Bytes, Error>>> {
        if let Some(ranges) = &mut self.ranges {
            if wait.caller == Caller::Task && ranges.peek().is_some() {
                ready!(yielding::poll_proceed(self.options, wait.waker));
            }
            let Some(range) = ranges.next() else { return Poll::Ready(None) };
            // A stream would combine such ranges into one read.
            let touches = |next: &ByteRange| next.start <= range.end && range.start <= next.end;
            let (is_alone, is_last) =
                (!ranges.peek().is_some_and(touches), ranges.peek().is_none());
            if is_alone && let Some(bytes) = self.read_cached(range, is_last, wait.caller) {
                return Poll::Ready(Some(Ok(bytes)));
            }
            self.open_stream(range, wait.caller)?;
        }
        self.stream.as_mut().map_or(Poll::Ready(None), |stream| stream.poll_range(wait))
    }

    #[inline(never)]
    fn open_stream(&mut self, first: ByteRange, caller: Caller) -> Result<(), Error> {
        let (mut options, storage) = (self.options.clone(), self.storage.clone());
        if options.uses_default_budget() {
            options = options.memory_limit(usize::MAX).memory_budget(&budget::DEFAULT);
        }
        let ranges = iter::once(first).chain(self.ranges.take().expect("a stream opens once"));
        self.stream = Some(Box::new(Joiner::new(&options, storage, RangeList(ranges), caller)?));
        Ok(())
    }

    /// Returns `None` if the range is not cached, or needs anything else that only a stream does.
    #[inline(always)]
    fn read_cached(&mut self, range: ByteRange, is_last: bool, caller: Caller) -> Option<Bytes> {
        let (options, block_size) = (self.options, self.storage.block_size());
        let len = usize::try_from(range.end - range.start).ok()?;
        let is_plain = options.io_method == IoMethod::Auto
            && options.allows_cached_path()
            && options.cancel.is_none()
            && options.memory_budget.is_none()
            && (1..=yielding::MAX_COPY_BYTES).contains(&len);
        let holds = |(file, extent): &(FileId, Extent)| {
            let bytes = extent.bytes(block_size);
            *file == range.file && bytes.start <= range.start && range.end <= bytes.end
        };
        if is_plain && !self.extent.as_ref().is_some_and(holds) {
            options.validate(block_size).ok().filter(|()| !self.storage.has_check())?;
            let block = range.file.block((range.start / block_size as u64).try_into().ok()?);
            self.extent = Some((range.file, self.storage.locate(block, Caching::Buffered).ok()?));
        }
        let (_, extent) = self.extent.as_ref().filter(|it| is_plain && holds(it))?;
        let (descriptor, position) =
            (&extent.descriptor, extent.position_of(range.start, block_size));
        // There is nothing to overlap with the last read of a thread, so that one may block.
        let may_block = is_last && caller == Caller::Thread && descriptor.is_buffered_file();
        if !may_block && (!descriptor.may_try_nowait() || descriptor.seems_cold()) {
            return None;
        }
        let mut buffer = Buffer::new(Buffer::size_for_range(len), false);
        let bytes = &mut buffer.bytes_mut()[..len];
        let is_read = match may_block {
            true => descriptor.read_whole(bytes, position),
            false => descriptor.read_cached(&mut [IoSliceMut::new(bytes)], position) == Some(len),
        };
        yielding::count_result(len);
        is_read.then(|| buffer.keep(0..len))
    }
}
