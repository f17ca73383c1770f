//! A common interface for blocking and async streams.

use std::collections::VecDeque;
use std::pin::pin;

use futures_lite::future;
use readstream::{
    AsyncReadStream, BlockId, BlockSource, BoxError, Counters, Error, Event, Next, OwnedPage,
    ReadStream,
};

#[derive(Clone, Copy, Debug)]
pub enum Item {
    Block(BlockId),
    Yield,
    Pause,
}

/// A source that follows a script. The data of each block is its position in the script.
pub struct Script(pub VecDeque<(usize, Item)>);

impl BlockSource for Script {
    type Data = usize;

    fn next_block(&mut self) -> Result<Next<usize>, BoxError> {
        Ok(match self.0.pop_front() {
            Some((position, Item::Block(block))) => Next::block(block, position),
            Some((_, Item::Yield)) => Next::Yield,
            Some((_, Item::Pause)) => Next::Pause,
            None => Next::End,
        })
    }
}

#[derive(Debug)]
pub enum Outcome {
    Page(BlockId, usize, Vec<u8>, Option<OwnedPage<usize>>),
    Failed(readstream::BlockError, usize),
    Yielded,
    Paused,
    End,
}

impl Outcome {
    fn new<P>(event: Event<P, usize>, page: impl FnOnce(P) -> Self) -> Self {
        match event {
            Event::Page(it) => page(it),
            Event::Failed(error, position) => Self::Failed(error, position),
            Event::Yielded => Self::Yielded,
            Event::Paused => Self::Paused,
            Event::End => Self::End,
            _ => unreachable!("a new kind of event"),
        }
    }

    fn owned(page: OwnedPage<usize>, keep: bool) -> Self {
        let (block, kept) = (page.file().block(page.block()), keep.then(|| page.clone()));
        let (bytes, position) = page.into_parts();
        Self::Page(block, position, bytes.to_vec(), kept)
    }
}

pub enum AnyStream {
    Blocking(ReadStream<Script>),
    Async(AsyncReadStream<Script>),
}

macro_rules! either {
    ($any:expr, $stream:ident => $call:expr) => {
        match $any {
            AnyStream::Blocking($stream) => $call,
            AnyStream::Async($stream) => $call,
        }
    };
}

impl AnyStream {
    pub async fn next(&mut self, keep: bool) -> Result<Outcome, Error> {
        Ok(match self {
            Self::Blocking(stream) => Outcome::new(stream.next_event()?, |page| match keep {
                true => Outcome::owned(page.into_owned(), true),
                false => {
                    let (block, bytes) = (page.file().block(page.block()), page.to_vec());
                    Outcome::Page(block, page.into_data(), bytes, None)
                }
            }),
            Self::Async(stream) => {
                // Each poll is of a new future, so the call is cancelled at every await.
                let event = future::poll_fn(|context| pin!(stream.next_event()).poll(context));
                Outcome::new(event.await?, |page| Outcome::owned(page, keep))
            }
        })
    }

    /// Begins a call without waiting for it. Returns the result only if it is available
    /// immediately.
    pub async fn abandon_call(&mut self) -> Option<Result<Outcome, Error>> {
        match self {
            Self::Blocking(stream) => stream.start_reads().err().map(Err),
            Self::Async(_) => future::poll_once(self.next(false)).await,
        }
    }

    pub fn resume(&mut self) {
        either!(self, stream => stream.resume());
    }

    pub fn reset(&mut self) {
        either!(self, stream => stream.reset());
    }

    pub fn script(&mut self) -> &mut Script {
        either!(self, stream => stream.source_mut())
    }

    pub fn counters(&self) -> Counters {
        either!(self, stream => stream.counters())
    }
}
