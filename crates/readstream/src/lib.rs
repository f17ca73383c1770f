#![doc = include_str!("../README.md")]

mod async_stream;
mod backend;
mod block;
mod buffer;
mod cancel;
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
mod nap;
mod options;
mod origin;
mod page;
mod pool;
mod prewarm;
mod ranges;
mod rate;
pub mod sim;
mod source;
mod storage;
mod stream;

pub use crate::async_stream::{AsyncReadStream, OwnedEvent};
pub use crate::backend::Backend;
pub use crate::block::{AccessClass, BlockId, BlockNumber, FileId};
pub use crate::cancel::CancelToken;
pub use crate::counters::{Counters, Fallback, ReadTrace};
pub use crate::descriptor::{Caching, Descriptor};
pub use crate::error::{BlockError, BoxError, Cause, Error};
pub use crate::file_storage::FileStorage;
pub use crate::io::{IoMethod, ParseIoMethodError, Workers};
pub use crate::options::StreamOptions;
pub use crate::origin::Origin;
pub use crate::page::{Event, OwnedPage, Page};
pub use crate::pool::{BufferPool, PinnedPage, PoolCounters, PoolReader};
pub use crate::prewarm::Prewarm;
pub use crate::ranges::{AsyncRangeStream, ByteRange, RangeStream};
pub use crate::rate::RateLimit;
pub use crate::source::{
    BlockRequest, BlockSource, FromFn, FromStream, IntoBlockRequest, Next, from_fn, from_stream,
};
pub use crate::storage::{Extent, Storage};
pub use crate::stream::ReadStream;

/// A panic in one user of a shared pool or disk should not stop the others. The only code of the
/// caller's that runs under a lock is a storage's, and a read that it interrupts is left finished.
#[inline]
fn unpoisoned<T>(result: std::sync::LockResult<T>) -> T {
    result.unwrap_or_else(std::sync::PoisonError::into_inner)
}
