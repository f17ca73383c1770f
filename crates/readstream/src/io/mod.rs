//! Carries out reads. This corresponds to PostgreSQL's asynchronous I/O layer (`storage/aio`).
//!
//! ```text
//! reader.rs      continues short reads, splits failed reads, and publishes frames
//!    |
//! dispatch.rs    chooses an I/O method for each request; this implements `auto`
//!    |
//! sync.rs   worker.rs   uring.rs   shared_ring.rs   ../sim.rs
//! ```
//!
//! A [`Request`] owns its buffers, and its [`Completion`] gives them back, so nothing else can
//! access them while the read is in flight. Requests may complete in any order, and may read fewer
//! bytes than they asked for.

mod dispatch;
mod mailbox;
mod method;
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

pub use self::method::{IoMethod, ParseIoMethodError};
pub(crate) use self::reader::{Failure, Outcome, Reader, SharedReader};
pub(crate) use self::request::{Request, Target};
pub(crate) use self::sync::has_waited;
pub use self::worker::Workers;

/// Identifies a read within one stream. Tickets are small indexes, and are reused.
pub(crate) type Ticket = usize;

/// A request together with the result of one attempt to read it.
pub(crate) struct Completion {
    pub request: Request,
    pub result: io::Result<usize>,
}

/// The kind of consumer that a stream has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    /// A thread, which waits for reads by blocking.
    Thread,
    /// An async task, which waits by returning `Pending`.
    Task,
}

/// Tells the engine how to wait during one call by the consumer.
#[derive(Clone, Copy)]
pub(crate) struct Wait<'a> {
    pub caller: Caller,
    /// For a thread, the waker is used only by a source that returns `Pending`.
    pub waker: &'a Waker,
}

impl<'a> Wait<'a> {
    pub const THREAD: Wait<'static> = Wait { caller: Caller::Thread, waker: Waker::noop() };

    pub fn task(waker: &'a Waker) -> Self {
        Self { caller: Caller::Task, waker }
    }
}

/// Something that works on many requests concurrently: an io_uring instance or the simulated disk.
pub(crate) trait Device: Send {
    /// Accepts a request. The device may hold it in a batch until `flush` or `wait` is called.
    fn submit(&mut self, request: Request);

    /// Submits the current batch.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Returns a completion if one is ready.
    fn reap(&mut self) -> Option<Completion>;

    /// Blocks until any request completes, and returns it together with whether this had to sleep.
    /// `wanted` is the request that the caller needs, and must not have completed yet.
    fn wait(&mut self, wanted: Ticket) -> io::Result<(Completion, bool)>;

    /// Takes back a request that has not been submitted yet.
    fn withdraw(&mut self) -> Option<Request> {
        None
    }

    /// Returns the requests that will never complete. It is called after `flush` or `wait` has
    /// failed.
    fn abandon(self: Box<Self>) -> Vec<Request> {
        Vec::new()
    }

    fn system_calls(&self) -> u64;

    /// Returns the current time, if the device has its own clock.
    fn virtual_time(&self) -> Option<Duration> {
        None
    }
}
