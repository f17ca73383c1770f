//! A limit on bytes read a second.

use std::num::NonZeroU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::unpoisoned;

/// Unused allowance is kept this long, so that oversleeping does not lower the rate.
const CARRY: Duration = Duration::from_millis(20);

/// Limits the bytes read a second. Clones share one allowance, whatever their streams and threads.
///
/// A read is paid for after it starts, so each stream can be one read ahead of the rate.
#[derive(Clone, Debug)]
pub struct RateLimit {
    bytes_per_second: NonZeroU64,
    paid_until: Arc<Mutex<Option<Instant>>>,
}

impl RateLimit {
    /// A limit of `bytes_per_second`.
    pub fn new(bytes_per_second: NonZeroU64) -> Self {
        Self { bytes_per_second, paid_until: Arc::default() }
    }

    /// How long until the next read may start; `None` if it may now.
    pub(crate) fn delay(&self) -> Option<Duration> {
        (*unpoisoned(self.paid_until.lock()))?.checked_duration_since(Instant::now())
    }

    pub(crate) fn charge(&self, bytes: usize) {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get() as f64);
        let now = Instant::now();
        let mut paid_until = unpoisoned(self.paid_until.lock());
        let from = paid_until.map_or(now, |paid| paid.max(now.checked_sub(CARRY).unwrap_or(now)));
        *paid_until = Some(from + cost);
    }
}
