#![doc = include_str!("../README.md")]

mod async_stream;
mod backend;
mod block;
mod budget;
mod buffer;
mod counters;
mod descriptor;
mod engine;
mod error;
mod file_storage;
mod io;
#[allow(unsafe_code)]
mod kernel;
pub mod look_ahead;
mod memory;
mod options;
mod page;
mod pool;
mod prewarm;
mod ranges;
pub mod sim;
mod source;
mod storage;
mod stream;
mod threads;
mod wait;
mod yielding;

pub use bytes;

pub use crate::async_stream::AsyncReadStream;
pub use crate::backend::{AsyncBackend, Backend, BackendRead};
pub use crate::block::{AccessClass, BlockId, BlockNumber, FileId};
pub use crate::budget::MemoryBudget;
pub use crate::counters::{Counters, Fallback, ReadTrace};
pub use crate::descriptor::{Caching, Descriptor};
pub use crate::error::{BlockError, BoxError, Cause, Error};
pub use crate::file_storage::FileStorage;
pub use crate::io::{Depth, IoMethod, ParseIoMethodError, Workers};
pub use crate::options::StreamOptions;
pub use crate::page::{Event, OwnedPage, Page};
pub use crate::pool::{BufferPool, Origin, PinnedPage, PoolCounters, PoolReader};
pub use crate::prewarm::Prewarm;
pub use crate::ranges::{
    AsyncRangeStream, ByteRange, ByteReader, IntoRanges, RangeList, RangeStream,
};
pub use crate::source::{
    BlockRequest, BlockSource, FromFn, FromStream, IntoBlockRequest, Next, from_fn, from_stream,
};
pub use crate::storage::{Extent, Storage};
pub use crate::stream::ReadStream;
pub use crate::wait::{CancelToken, RateLimit};

/// Ignores the poisoning of a lock, because a panic in one user of a shared pool or simulated disk
/// should not stop the others.
///
/// The data behind the locks stays consistent. A panic under a lock can come from a `Storage`'s
/// check, and a read is marked as finished before that check runs.
#[inline]
fn unpoisoned<T>(result: std::sync::LockResult<T>) -> T {
    result.unwrap_or_else(std::sync::PoisonError::into_inner)
}
