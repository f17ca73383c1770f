//! The async front end.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, future};

use futures_core::Stream;

use crate::engine::{Blocks, Engine};
use crate::io::Wait;
use crate::nap::Backoff;
use crate::{BlockSource, Counters, Error, Event, Fallback, IoMethod, OwnedPage};

/// Makes a task give way to others now and then, even if it never has to wait.
#[derive(Default)]
pub(crate) struct Budget {
    spent_bytes: usize,
}

impl Budget {
    /// About half a millisecond of copying.
    const BYTES: usize = 2 << 20;
    /// What any answer counts as, however short.
    const MIN_BYTES: usize = 8 << 10;

    #[inline]
    pub fn poll_proceed(&mut self, context: &Context<'_>) -> Poll<()> {
        if self.spent_bytes < Self::BYTES {
            return Poll::Ready(());
        }
        self.spent_bytes = 0;
        context.waker().wake_by_ref();
        Poll::Pending
    }

    #[inline]
    pub fn spend(&mut self, bytes: usize) {
        self.spent_bytes += bytes.max(Self::MIN_BYTES);
    }
}

/// One answer of an [`AsyncReadStream`].
pub type OwnedEvent<D = ()> = Event<OwnedPage<D>, D>;

/// A [`ReadStream`](crate::ReadStream) for async code, from
/// [`StreamOptions::open_async`](crate::StreamOptions::open_async).
///
/// As a [`Stream`] it yields pages and [`Error::Block`]s, and `None` at a pause, at the end, and
/// after any other error. [`resume`](Self::resume) and [`reset`](Self::reset) start it again.
///
/// Cancelling at any `await` loses no page, and dropping the stream does not block: reads in flight
/// own their buffers. The source, the storage's check, the opening of files and copies from the kernel's
/// cache run on the task. It gives way to other tasks every few hundred pages, even if none has to be
/// waited for.
pub struct AsyncReadStream<S: BlockSource> {
    engine: Engine<Blocks<S>>,
    stopped: bool,
    budget: Budget,
    backoff: Backoff,
}

// Nothing is pinned structurally.
impl<S: BlockSource> Unpin for AsyncReadStream<S> {}

impl<S: BlockSource> AsyncReadStream<S> {
    pub(crate) fn new(engine: Engine<Blocks<S>>) -> Self {
        Self { engine, stopped: false, budget: Budget::default(), backoff: Backoff::default() }
    }

    /// The next page; `None` at the end or at a pause.
    ///
    /// # Errors
    /// As for [`ReadStream::next_page`](crate::ReadStream::next_page).
    pub async fn next_page(&mut self) -> Result<Option<OwnedPage<S::Data>>, Error> {
        future::poll_fn(|context| self.poll_page(context)).await
    }

    /// The next page, failed block, yield, pause or end.
    ///
    /// # Errors
    /// As for [`ReadStream::next_event`](crate::ReadStream::next_event).
    pub async fn next_event(&mut self) -> Result<OwnedEvent<S::Data>, Error> {
        future::poll_fn(|context| self.poll_event(context)).await
    }

    fn poll_event(&mut self, context: &Context<'_>) -> Poll<Result<OwnedEvent<S::Data>, Error>> {
        ready!(self.budget.poll_proceed(context));
        let event = match self.engine.next_fast() {
            Some(found) => Event::Page(found),
            None => ready!(self.engine.step(Wait::task(context.waker())))?,
        };
        let event = event.map_page(|found| self.engine.page(found).into_owned());
        self.budget.spend(if let Event::Page(page) = &event { page.len() } else { 0 });
        Poll::Ready(Ok(event))
    }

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
                    // If no thread can be had for the alarm, the source is merely asked again sooner.
                    let _ = ready!(self.engine.nap(delay, Wait::task(context.waker())));
                }
                context.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    /// Lets the stream ask a source that has paused or ended again. The distance is as it was.
    pub fn resume(&mut self) {
        self.stopped = false;
        self.engine.resume();
    }

    /// Drops everything that is queued, and resumes. The next call waits for the reads in flight.
    pub fn reset(&mut self) {
        self.stopped = false;
        self.engine.reset();
    }

    /// The source.
    pub fn source(&self) -> &S {
        &self.engine.source().0
    }

    /// The source, to feed or reposition it.
    pub fn source_mut(&mut self) -> &mut S {
        &mut self.engine.source_mut().0
    }

    /// The stream's work so far.
    pub fn counters(&self) -> Counters {
        self.engine.counters()
    }

    /// The method in use.
    pub fn io_method(&self) -> IoMethod {
        self.engine.io_method()
    }

    /// What has been refused so far, and what is done instead.
    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.engine.fallbacks()
    }
}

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

impl<S: BlockSource> fmt::Debug for AsyncReadStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut stream = f.debug_struct("AsyncReadStream");
        stream.field("io_method", &self.io_method()).finish_non_exhaustive()
    }
}
