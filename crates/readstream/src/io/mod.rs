//! Carries out reads. This corresponds to PostgreSQL's asynchronous I/O layer (`storage/aio`).
//!
//! ```text
//! reader.rs      continues short reads, splits failed reads, and publishes frames
//!    |
//! dispatch.rs    chooses an I/O method for each request; this implements `auto`
//!    |
//! sync.rs   uring.rs   ../sim.rs          the stream fetches their completions
//! worker.rs   shared_ring.rs   tokio_ring.rs   futures.rs      these post to its mailbox.rs
//! ```
//!
//! A [`Request`] owns its buffers, and its [`Completion`] gives them back, so nothing else can
//! access them while the read is in flight. Requests may complete in any order, and may read fewer
//! bytes than they asked for.

#![allow(clippy::vec_box, reason = "requests move between many lists")]

mod dispatch;
mod futures;
mod mailbox;
mod method;
mod reader;
mod request;
#[cfg(with_io_uring)]
mod shared_ring;
mod sync;
#[cfg(with_tokio_uring)]
pub(crate) mod tokio_ring;
#[cfg(with_io_uring)]
#[allow(unsafe_code)]
mod uring;
mod worker;

pub use self::futures::Depth;
pub use self::method::{IoMethod, ParseIoMethodError};
pub(crate) use self::reader::{ReadOutcome, SharedReader};
pub(crate) use self::request::{Completion, Device, MAX_BUFFERS_PER_READ, ReadTarget, Request};
pub(crate) use self::sync::has_waited;
pub use self::worker::Workers;
