//! Ways to control running streams from outside: cancellation and a rate limit.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::unpoisoned;

/// Cancels streams from any thread. All clones of a token share one flag.
///
/// After a cancellation, every call to the stream returns
/// [`Error::Cancelled`](crate::Error::Cancelled). A call that is already waiting for the disk
/// returns when its read has finished.
#[derive(Clone, Debug, Default)]
pub struct CancelToken(Arc<AtomicBool>);

impl CancelToken {
    /// Creates a token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Cancels every stream that has this token. This cannot be undone.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Returns whether [`cancel`](Self::cancel) has been called.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Unused allowance is carried over for this long, so that sleeping too long does not lower the
/// rate.
const MAX_CARRY_OVER: Duration = Duration::from_millis(20);

/// Limits the number of bytes read per second. All clones share one allowance, across streams and
/// threads.
///
/// A read is charged after it has started, so each stream can be one read ahead of the limit.
#[derive(Clone, Debug)]
pub struct RateLimit {
    bytes_per_second: NonZeroU64,
    /// The time at which the reads so far will have been within the limit.
    paid_until: Arc<Mutex<Option<Instant>>>,
}

impl RateLimit {
    /// Creates a limit of `bytes_per_second`.
    pub fn new(bytes_per_second: NonZeroU64) -> Self {
        Self { bytes_per_second, paid_until: Arc::default() }
    }

    /// Returns how long the next read has to wait, or `None` if it may start now.
    pub(crate) fn delay(&self) -> Option<Duration> {
        (*unpoisoned(self.paid_until.lock()))?.checked_duration_since(Instant::now())
    }

    pub(crate) fn charge(&self, bytes: usize) {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get() as f64);
        let now = Instant::now();
        let mut paid_until = unpoisoned(self.paid_until.lock());
        let from =
            paid_until.map_or(now, |paid| paid.max(now.checked_sub(MAX_CARRY_OVER).unwrap_or(now)));
        *paid_until = Some(from + cost);
    }
}
