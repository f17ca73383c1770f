//! The async stream of pages.

use std::future;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use crate::counters::impl_reports;
use crate::engine::{Blocks, Engine};
use crate::wait::{Backoff, Caller, Wait};
use crate::{BlockSource, Error, Event, Origin, OwnedPage, StreamOptions, yielding};

type OwnedEvent<D> = Event<OwnedPage<D>, D>;

/// A [`ReadStream`](crate::ReadStream) for async code. Open it with
/// [`StreamOptions::open_async`].
///
/// As a [`Stream`], it returns pages, and an [`Error::Block`] for each block that fails. It returns
/// `None` at a pause, at the end, and after any other error. [`resume`](Self::resume) and
/// [`reset`](Self::reset) start it again.
///
/// Its methods are cancel safe: if you drop a future before it completes, no page is lost. Dropping
/// the stream does not block. It cancels the reads that the kernel or a thread has not yet started.
///
/// Some work runs on the task itself: calling the source, opening files, checking pages, and
/// copying cached data from the kernel. Streams therefore yield to other tasks after every
/// 128 KiB or so on a thread, even if they never have to wait.
pub struct AsyncReadStream<S: BlockSource> {
    engine: Engine<Blocks<S>>,
    stopped: bool,
    backoff: Backoff,
}

// No field is ever pinned, so the stream can be moved even if its source is not `Unpin`.
impl<S: BlockSource> Unpin for AsyncReadStream<S> {}

impl StreamOptions {
    /// Opens an async stream, which works with any runtime. It is `Send` if its source and
    /// per-block data are.
    ///
    /// Data that is not cached is submitted to io_uring by the task's own thread, and a background
    /// thread wakes the task.
    /// [`IoMethod::Auto`](crate::IoMethod::Auto) uses [`Workers`](crate::Workers) instead if io_uring is not available,
    /// or if you have set [`workers`](Self::workers).
    ///
    /// # Errors
    /// Returns the errors of [`open`](Self::open). It also returns [`Error::Method`] if
    /// [`IoMethod::Sync`](crate::IoMethod::Sync) or a simulated disk was chosen.
    #[inline]
    pub fn open_async<S: BlockSource>(
        &self,
        origin: impl Into<Origin>,
        source: S,
    ) -> Result<AsyncReadStream<S>, Error> {
        Engine::open(self, origin.into(), Blocks(source), Caller::Task, |engine| AsyncReadStream {
            engine,
            stopped: false,
            backoff: Backoff::default(),
        })
    }

    /// Like [`open_async`](Self::open_async), but reads through the ring of a tokio-uring runtime,
    /// and starts no thread. It is short for setting [`tokio_uring`](Self::tokio_uring) first.
    ///
    /// # Errors
    /// See [`open_async`](Self::open_async).
    #[cfg(with_tokio_uring)]
    #[inline]
    pub fn open_tokio_uring<S: BlockSource>(
        &self,
        origin: impl Into<Origin>,
        source: S,
    ) -> Result<AsyncReadStream<S>, Error> {
        self.clone().tokio_uring(true).open_async(origin, source)
    }
}

impl<S: BlockSource> AsyncReadStream<S> {
    /// Returns the next page, or `None` if the source has ended or paused.
    ///
    /// # Errors
    /// See [`ReadStream::next_page`](crate::ReadStream::next_page).
    pub async fn next_page(&mut self) -> Result<Option<OwnedPage<S::Data>>, Error> {
        future::poll_fn(|context| self.poll_page(context)).await
    }

    /// Returns the next [`Event`]: a page, a failed block, a yield, a pause or the end.
    ///
    /// # Errors
    /// See [`ReadStream::next_event`](crate::ReadStream::next_event).
    pub async fn next_event(&mut self) -> Result<Event<OwnedPage<S::Data>, S::Data>, Error> {
        future::poll_fn(|context| self.poll_event(context)).await
    }

    #[inline]
    fn poll_event(&mut self, context: &Context<'_>) -> Poll<Result<OwnedEvent<S::Data>, Error>> {
        ready!(self.engine.poll_proceed(context.waker()));
        let event = match self.engine.next_fast() {
            Some(found) => Event::Page(found),
            None => ready!(self.engine.step(Wait::task(context.waker())))?,
        };
        let event = event.map_page(|found| self.engine.page(found).into_owned());
        yielding::count_result(if let Event::Page(page) = &event { page.len() } else { 0 });
        Poll::Ready(Ok(event))
    }

    #[inline]
    fn poll_page(
        &mut self,
        context: &Context<'_>,
    ) -> Poll<Result<Option<OwnedPage<S::Data>>, Error>> {
        let event = ready!(self.poll_event(context))?;
        if !matches!(event, Event::Yielded) {
            self.backoff = Backoff::default();
        }
        match event {
            Event::Page(page) => Poll::Ready(Ok(Some(page))),
            Event::Failed(error, _) => Poll::Ready(Err(error.into())),
            Event::Paused | Event::End => Poll::Ready(Ok(None)),
            Event::Yielded => {
                if let Some(delay) = self.backoff.after_yield() {
                    // If the timer's thread cannot be started, the only harm is that the source is
                    // asked again sooner.
                    let _ = ready!(self.engine.sleep(delay, Wait::task(context.waker())));
                }
                context.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    /// Makes the stream ask its source for blocks again after a pause or the end. The look-ahead
    /// distance is kept.
    pub fn resume(&mut self) {
        self.stopped = false;
        self.engine.resume();
    }

    /// Discards all queued blocks and resumes the stream. This does not block: the next call waits
    /// for the reads in flight.
    pub fn reset(&mut self) {
        self.stopped = false;
        self.engine.reset();
    }

    /// Returns the block source.
    pub fn source(&self) -> &S {
        &self.engine.source().0
    }

    /// Returns the block source, so that you can add blocks to it or reposition it.
    pub fn source_mut(&mut self) -> &mut S {
        &mut self.engine.source_mut().0
    }
}

impl_reports!(AsyncReadStream<S: BlockSource>, engine);

impl<S: BlockSource> Stream for AsyncReadStream<S> {
    type Item = Result<OwnedPage<S::Data>, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.stopped {
            return Poll::Ready(None);
        }
        let page = ready!(self.poll_page(context));
        self.stopped = !matches!(page, Ok(_) | Err(Error::Block(_)));
        Poll::Ready(page.transpose())
    }
}
