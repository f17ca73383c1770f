//! The blocking stream of pages.

use std::thread;

use crate::counters::impl_reports;
use crate::engine::{Blocks, Engine, Found, StepResult};
use crate::wait::{Backoff, Caller, blocking};
use crate::{BlockSource, Error, Event, Origin, Page, StreamOptions};

/// Returns the pages of the blocks that a [`BlockSource`] requests, in the same order.
///
/// The stream asks the source for blocks ahead of the consumer, combines adjacent blocks into one
/// read, and keeps several reads in flight. Open it with [`ReadStream::open`] or
/// [`StreamOptions::open`].
///
/// It is `Send` if its source and per-block data are. Dropping it waits for the reads in flight,
/// like `read_stream_end` in PostgreSQL.
pub struct ReadStream<S: BlockSource>(Engine<Blocks<S>>);

impl StreamOptions {
    /// Opens a blocking stream. Nothing is read until you ask it for a page. This corresponds to
    /// `read_stream_begin_relation` in PostgreSQL.
    ///
    /// # Errors
    /// Returns [`Error::Setting`] if a setting is out of range, or [`Error::Method`] if an I/O
    /// method other than `Auto` was chosen and is not available.
    #[doc(alias = "read_stream_begin_relation")]
    #[inline]
    pub fn open<S: BlockSource>(
        &self,
        origin: impl Into<Origin>,
        source: S,
    ) -> Result<ReadStream<S>, Error> {
        Engine::open(self, origin.into(), Blocks(source), Caller::Thread, ReadStream)
    }
}

impl<S: BlockSource> ReadStream<S> {
    /// Opens a stream with the default [`StreamOptions`].
    ///
    /// # Errors
    /// See [`StreamOptions::open`].
    pub fn open(origin: impl Into<Origin>, source: S) -> Result<Self, Error> {
        StreamOptions::new().open(origin, source)
    }

    /// Returns the next page, or `None` if the source has ended or paused. This corresponds to
    /// `read_stream_next_buffer` in PostgreSQL.
    ///
    /// # Errors
    /// [`Error::Block`] means that one block failed, and the next call continues with the block
    /// after it. For the other errors, see [`next_event`](Self::next_event).
    #[inline(always)]
    pub fn next_page(&mut self) -> Result<Option<Page<'_, S::Data>>, Error> {
        let found = match self.0.next_fast() {
            Some(found) => found,
            None => match self.wait_for_page()? {
                Some(found) => found,
                None => return Ok(None),
            },
        };
        Ok(Some(self.0.page(found)))
    }

    #[inline(never)]
    fn wait_for_page(&mut self) -> Result<Option<Found<S::Data>>, Error> {
        let mut backoff = Backoff::default();
        loop {
            match self.step()? {
                Event::Page(found) => return Ok(Some(found)),
                Event::Failed(error, _) => return Err(error.into()),
                Event::Paused | Event::End => return Ok(None),
                Event::Yielded => backoff.after_yield().into_iter().for_each(thread::sleep),
            }
        }
    }

    /// Returns the next [`Event`]. Unlike [`next_page`](Self::next_page), this distinguishes a
    /// yield, a pause and the end, and it returns the per-block data of a block that failed.
    ///
    /// # Errors
    /// - [`Error::Source`] is returned once. After that, the stream is at its end.
    /// - [`Error::PoolExhausted`] is returned until a frame is free.
    /// - [`Error::Method`] is returned for as long as the I/O method fails.
    /// - [`Error::Cancelled`] is returned by every call after a cancellation.
    #[inline(always)]
    pub fn next_event(&mut self) -> Result<Event<Page<'_, S::Data>, S::Data>, Error> {
        let event = match self.0.next_fast() {
            Some(found) => Event::Page(found),
            None => self.step()?,
        };
        Ok(event.map_page(|found| self.0.page(found)))
    }

    #[inline(never)]
    fn step(&mut self) -> Result<StepResult<S::Data>, Error> {
        blocking(|wait| self.0.step(wait))
    }

    /// Looks ahead and starts reads as the next call would, but does not wait for them.
    ///
    /// # Errors
    /// Returns [`Error::Cancelled`], or [`Error::Method`] if the I/O method has stopped working.
    pub fn start_reads(&mut self) -> Result<(), Error> {
        self.0.start_reads()
    }

    /// Makes the stream ask its source for blocks again after a pause or the end. The look-ahead
    /// distance is kept, as by `read_stream_resume` in PostgreSQL 19.
    pub fn resume(&mut self) {
        self.0.resume();
    }

    /// Discards all queued blocks, waits for the reads in flight, and resumes the stream. This
    /// corresponds to `read_stream_reset` in PostgreSQL.
    ///
    /// The source has run ahead of the pages that were delivered, so reposition it before the next
    /// call. If the source has already returned an error, that error is still reported.
    pub fn reset(&mut self) {
        self.0.reset_and_wait();
    }

    /// Returns the block source.
    pub fn source(&self) -> &S {
        &self.0.source().0
    }

    /// Returns the block source, so that you can add blocks to it or reposition it.
    pub fn source_mut(&mut self) -> &mut S {
        &mut self.0.source_mut().0
    }
}

impl_reports!(ReadStream<S: BlockSource>, 0);

impl<S: BlockSource> Drop for ReadStream<S> {
    fn drop(&mut self) {
        self.0.close();
    }
}
