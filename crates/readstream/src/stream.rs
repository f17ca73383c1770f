//! The blocking front end.

use std::task::Poll;
use std::{fmt, thread};

use crate::engine::{Blocks, Engine, Found, Step};
use crate::io::Wait;
use crate::nap::{Backoff, LONGEST_NAP, thread_waker};
use crate::{BlockSource, Counters, Error, Event, Fallback, IoMethod, Origin, Page, StreamOptions};

/// Delivers the pages that a [`BlockSource`] names, in that order, and reads ahead.
///
/// It is `Send` if its source and data are. Dropping it waits for the reads in flight.
pub struct ReadStream<S: BlockSource>(pub(crate) Engine<Blocks<S>>);

impl<S: BlockSource> ReadStream<S> {
    /// Opens a stream with the default [`StreamOptions`].
    ///
    /// # Errors
    /// As for [`StreamOptions::open`].
    pub fn open(origin: impl Into<Origin>, source: S) -> Result<Self, Error> {
        StreamOptions::new().open(origin, source)
    }

    /// The next page; `None` at the end or at a pause.
    ///
    /// # Errors
    /// After [`Error::Block`] the stream goes on with the next block. The others are those of
    /// [`next_event`](Self::next_event).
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

    /// The next page, failed block, yield, pause or end.
    ///
    /// # Errors
    /// [`Error::Source`] once, and then the end; [`Error::PoolExhausted`] until a frame is free;
    /// [`Error::Cancelled`] for good; [`Error::Method`] for as long as the system refuses.
    #[inline(always)]
    pub fn next_event(&mut self) -> Result<Event<Page<'_, S::Data>, S::Data>, Error> {
        let event = match self.0.next_fast() {
            Some(found) => Event::Page(found),
            None => self.step()?,
        };
        Ok(event.map_page(|found| self.0.page(found)))
    }

    #[inline(never)]
    fn step(&mut self) -> Result<Step<S::Data>, Error> {
        match self.0.step(Wait::THREAD) {
            Poll::Ready(step) => step,
            Poll::Pending => self.wait_for_source(),
        }
    }

    #[cold]
    fn wait_for_source(&mut self) -> Result<Step<S::Data>, Error> {
        let waker = thread_waker();
        loop {
            if let Poll::Ready(step) = self.0.step(Wait { waker: &waker, ..Wait::THREAD }) {
                return step;
            }
            // A cancellation wakes nobody, so the sleep has a limit.
            thread::park_timeout(LONGEST_NAP);
        }
    }

    /// Starts the reads that the next call would start, and waits for none.
    ///
    /// # Errors
    /// [`Error::Cancelled`], or [`Error::Method`] if the I/O method has stopped working.
    pub fn start_reads(&mut self) -> Result<(), Error> {
        self.0.start_reads()
    }

    /// Lets the stream ask a source that has paused or ended again. The distance is as it was.
    pub fn resume(&mut self) {
        self.0.resume();
    }

    /// Drops everything that is queued, waits for the reads in flight, and resumes. Reposition the
    /// source before the next call: it has run ahead of the pages delivered. An error that it
    /// has returned on the way is still reported.
    pub fn reset(&mut self) {
        self.0.reset_and_wait();
    }

    /// The source.
    pub fn source(&self) -> &S {
        &self.0.source().0
    }

    /// The source, to feed or reposition it.
    pub fn source_mut(&mut self) -> &mut S {
        &mut self.0.source_mut().0
    }

    /// The stream's work so far.
    pub fn counters(&self) -> Counters {
        self.0.counters()
    }

    /// The method in use, which [`IoMethod::Auto`] may yet change. Unspecified on a simulated disk.
    pub fn io_method(&self) -> IoMethod {
        self.0.io_method()
    }

    /// What has been refused so far, and what is done instead.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.0.fallbacks()
    }
}

impl<S: BlockSource> Drop for ReadStream<S> {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl<S: BlockSource> fmt::Debug for ReadStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadStream").field("io_method", &self.io_method()).finish_non_exhaustive()
    }
}
