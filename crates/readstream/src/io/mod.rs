//! I/O methods: ways to turn a [`Request`] into a [`Completion`].

mod backends;
mod mailbox;
mod on_demand;
mod reader;
mod request;
mod select;
mod shortcut;
mod sync;
#[cfg(with_tokio_uring)]
pub(crate) mod tokio_uring;
#[cfg(with_io_uring)]
#[allow(unsafe_code)]
mod uring;
mod worker;

use std::io;
use std::task::Waker;
use std::time::Duration;

pub(crate) use self::reader::{Domain, Finished, Reader, SharedReader};
pub(crate) use self::request::{Request, Target};
pub(crate) use self::select::Selected;
pub use self::select::{IoMethod, ParseIoMethodError};
pub use self::worker::Workers;
use crate::Fallback;

/// Names a read among those of one stream. Tickets are small, and are used again.
pub(crate) type Ticket = usize;

/// A request that has come back, with the outcome of one system call.
pub(crate) struct Completion {
    pub request: Request,
    pub result: io::Result<usize>,
}

/// How a caller waits.
#[derive(Clone, Copy)]
pub(crate) enum Wait<'a> {
    /// By blocking its thread.
    Thread,
    /// By returning `Pending`.
    Task(&'a Waker),
}

/// Buffers move in with a request and out with its completion, so nothing else can reach them in
/// between. Completions may come in any order, and be short.
pub(crate) trait Method: Send {
    /// Accepts a request. It may lie in a batch until `flush` or `wait`.
    fn submit(&mut self, request: Request);

    /// Sends the batch on its way.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// A completion, if there is one. If not, the methods that serve tasks will wake `waker`.
    fn reap(&mut self, waker: Option<&Waker>) -> Option<Completion>;

    /// Blocks until some request completes, and says whether it had to sleep for that.
    /// `wanted` is outstanding.
    fn wait(&mut self, wanted: Ticket) -> io::Result<(Completion, bool)>;

    /// Gives back a request on which no work has been done.
    fn withdraw(&mut self) -> Option<Request> {
        None
    }

    fn system_calls(&self) -> u64;

    /// What a method that chooses late has chosen, and what it was refused.
    fn choice(&self) -> Option<(IoMethod, &[Fallback])> {
        None
    }

    /// The time, for a method that has a clock of its own.
    fn virtual_time(&self) -> Option<Duration> {
        None
    }
}
