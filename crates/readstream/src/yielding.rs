//! Makes async tasks yield to their runtime, although reads of cached data never have to wait.
//!
//! Each thread adds up the estimated time of the work that the crate does on it, over all streams.
//! A task yields once for each [`SLICE_NANOS`] of that time. So a long copy is followed by several
//! yields, which matters because runtimes count polls: Tokio looks at its timers after every 61.

use std::cell::Cell;
use std::task::{Poll, Waker};

use crate::StreamOptions;

/// Even with 100 tasks that only read, a timer then fires within 3 ms.
const SLICE_NANOS: usize = 16_000;
/// Blocking streams count too, but never yield, so the sum needs a limit.
const MAX_NANOS: usize = 2_000_000;
const NANOS_PER_RESULT: usize = 300;
const COPIED_BYTES_PER_NANO: usize = 8;
/// A task copies at most this many cached bytes in one read, which takes about 0.1 ms.
pub(crate) const MAX_COPY_BYTES: usize = 1 << 20;

thread_local! {
    static WORK_NANOS: Cell<usize> = const { Cell::new(0) };
}

#[inline]
fn count(nanos: usize) {
    WORK_NANOS.set(MAX_NANOS.min(WORK_NANOS.get() + nanos));
}

/// Counts the work of reading and delivering one result.
#[inline]
pub(crate) fn count_result(bytes: usize) {
    count(NANOS_PER_RESULT + bytes / COPIED_BYTES_PER_NANO);
}

/// Counts the page faults of new memory, which take about a nanosecond for each byte.
pub(crate) fn count_new_memory(bytes: usize) {
    count(bytes);
}

/// Returns whether a task may copy this many cached bytes now. If not, another thread must do it.
#[inline]
pub(crate) fn may_copy(bytes: usize) -> bool {
    bytes <= MAX_COPY_BYTES && WORK_NANOS.get() < MAX_NANOS
}

/// Returns `Pending`, and wakes the task, if it has to yield.
#[inline]
pub(crate) fn poll_proceed(options: &StreamOptions, waker: &Waker) -> Poll<()> {
    let work = WORK_NANOS.get();
    if work < SLICE_NANOS {
        return Poll::Ready(());
    }
    // With a fixed amount, the turn to proceed could fall to the same task in every round.
    WORK_NANOS.set(work.saturating_sub(fastrand::usize(SLICE_NANOS / 2..SLICE_NANOS * 3 / 2)));
    if options.tokio_uring {
        #[cfg(with_tokio_uring)]
        crate::io::tokio_ring::after_yield();
    }
    waker.wake_by_ref();
    Poll::Pending
}
