//! Reads a range or a list of ranges in one call.

use std::future;
use std::sync::Arc;

use bytes::Bytes;

use super::pieces::{Joiner, MAX_PIECE_BYTES};
use super::{ByteRange, RangeList};
use crate::wait::{Caller, Wait, blocking};
use crate::{Error, Storage, StreamOptions};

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
        let mut get = self.get(storage, [range.into()], Caller::Thread)?;
        blocking(|wait| get.poll_range(wait)).expect("a range has a result")
    }

    /// Returns the bytes of each range. Their reads are combined and run concurrently, as in
    /// [`open_ranges`](Self::open_ranges). The caller needs all the bytes at once anyway, so the
    /// default [`memory_limit`](Self::memory_limit) is 512 MiB here.
    ///
    /// # Errors
    /// Returns the errors of [`open`](Self::open), or the error of the first range that fails.
    pub fn read_ranges(
        &self,
        storage: Arc<dyn Storage>,
        ranges: impl IntoIterator<Item: Into<ByteRange>>,
    ) -> Result<Vec<Bytes>, Error> {
        let mut get = self.get(storage, ranges, Caller::Thread)?;
        std::iter::from_fn(|| blocking(|wait| get.poll_range(wait))).collect()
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
        let mut get = self.get(storage, [range.into()], Caller::Task)?;
        let bytes = future::poll_fn(|context| get.poll_range(Wait::task(context.waker()))).await;
        bytes.expect("a range has a result")
    }

    /// Like [`read_ranges`](Self::read_ranges), for any async runtime. Dropping the future cancels
    /// the reads, as dropping a stream does.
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
        let mut get = self.get(storage, ranges, Caller::Task)?;
        while let Some(bytes) =
            future::poll_fn(|context| get.poll_range(Wait::task(context.waker()))).await
        {
            results.push(bytes?);
        }
        Ok(results)
    }

    #[inline(always)]
    fn get<I: IntoIterator<Item: Into<ByteRange>>>(
        &self,
        storage: Arc<dyn Storage>,
        ranges: I,
        caller: Caller,
    ) -> Result<Joiner<RangeList<I::IntoIter>>, Error> {
        let options = self.clone().memory_limit(self.memory_limit.unwrap_or(2 * MAX_PIECE_BYTES));
        Joiner::new(options, storage, RangeList(ranges.into_iter()), caller)
    }
}
