//! Everything between a read's start and its end.
//!
//! ```text
//! reader.rs      sees each read through: resumes short ones, splits failed ones, publishes frames
//!    |
//! dispatch.rs    chooses a way for each request, and is all that `auto` means
//!    |
//! sync.rs   worker.rs   uring.rs   shared_ring.rs   ../sim.rs
//! ```
//!
//! Buffers move in with a [`Request`] and out with its [`Completion`], so nothing else can reach them
//! in between. Completions may come in any order, and may be short.

mod dispatch;
mod mailbox;
mod name;
mod reader;
mod request;
#[cfg(with_io_uring)]
mod shared_ring;
mod sync;
#[cfg(with_io_uring)]
#[allow(unsafe_code)]
mod uring;
mod worker;

use std::io;
use std::task::Waker;
use std::time::Duration;

pub use self::name::{IoMethod, ParseIoMethodError};
pub(crate) use self::reader::{Failure, Outcome, Reader, SharedReader};
pub(crate) use self::request::{Request, Target};
pub(crate) use self::sync::has_waited;
pub use self::worker::Workers;

/// Names a read among those of one stream. Tickets are small, and are used again.
pub(crate) type Ticket = usize;

/// A request that has come back, with the result of one system call.
pub(crate) struct Completion {
    pub request: Request,
    pub result: io::Result<usize>,
}

/// Who consumes a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    /// A thread, which waits for reads by blocking.
    Thread,
    /// An async task, which waits by returning `Pending`.
    Task,
}

/// How the consumer waits in one call.
#[derive(Clone, Copy)]
pub(crate) struct Wait<'a> {
    pub caller: Caller,
    /// A thread's waker serves only a source that returns `Pending`.
    pub waker: &'a Waker,
}

impl<'a> Wait<'a> {
    pub const THREAD: Wait<'static> = Wait { caller: Caller::Thread, waker: Waker::noop() };

    pub fn task(waker: &'a Waker) -> Self {
        Self { caller: Caller::Task, waker }
    }
}

/// Something that works on many requests at once: an io_uring, or the simulated disk.
pub(crate) trait Device: Send {
    /// Accepts a request. It may lie in a batch until `flush` or `wait`.
    fn submit(&mut self, request: Request);

    /// Sends the batch on its way.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// A completion, if there is one.
    fn reap(&mut self) -> Option<Completion>;

    /// Blocks until some request completes, and says whether it had to sleep for that.
    /// `wanted` is outstanding.
    fn wait(&mut self, wanted: Ticket) -> io::Result<(Completion, bool)>;

    /// Gives back a request on which no work has been done.
    fn withdraw(&mut self) -> Option<Request> {
        None
    }

    /// After a failure of `flush` or `wait`: gives back the requests that will not complete.
    fn abandon(self: Box<Self>) -> Vec<Request> {
        Vec::new()
    }

    fn system_calls(&self) -> u64;

    /// The time, for a device that has a clock of its own.
    fn virtual_time(&self) -> Option<Duration> {
        None
    }
}
