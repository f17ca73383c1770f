//! Short sleeps for threads and async tasks. A stream sleeps when it has reached its rate limit,
//! and when its source yields repeatedly.

use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{io, mem};

use crate::io::{Caller, Wait};
use crate::unpoisoned;

/// A sleep is never longer than this, so that a cancellation is noticed soon.
pub(crate) const MAX_SLEEP: Duration = Duration::from_millis(50);
/// Each sleep of a task starts a thread, which would be too expensive for shorter sleeps.
const MIN_TASK_SLEEP: Duration = Duration::from_millis(5);

/// Consecutive yields are timed in rounds of this many.
const YIELDS_PER_ROUND: u32 = 64;
/// A source that finishes a round faster than this is polling for input rather than doing work.
const IDLE_ROUND: Duration = Duration::from_micros(500);
/// The stream does not sleep during the first rounds, so that a short gap in the source's input
/// adds no latency.
const ROUNDS_BEFORE_SLEEP: u32 = 16;
const IDLE_SLEEP: Duration = Duration::from_millis(1);

/// Wakes a task after a delay. The crate does not depend on a runtime, so it cannot use a runtime's
/// timer. It starts a thread instead, and at most one at a time for each stream.
#[derive(Default)]
pub(crate) struct Timer(Option<Arc<Mutex<Option<Waker>>>>);

impl Timer {
    /// Sleeps for about `delay`. The sleep may end early, so the caller must check the time again.
    pub fn sleep(&mut self, delay: Duration, wait: Wait<'_>) -> Poll<io::Result<()>> {
        if wait.caller == Caller::Thread {
            thread::sleep(delay.min(MAX_SLEEP));
            return Poll::Ready(Ok(()));
        }
        let shared = self.0.get_or_insert_default();
        let mut sleeper = unpoisoned(shared.lock());
        if sleeper.is_none() {
            let sleeper = Arc::clone(shared);
            thread::Builder::new().spawn(move || {
                thread::sleep(delay.clamp(MIN_TASK_SLEEP, MAX_SLEEP));
                let waker = unpoisoned(sleeper.lock()).take();
                waker.into_iter().for_each(Waker::wake);
            })?;
        }
        *sleeper = Some(wait.waker.clone());
        Poll::Pending
    }
}

/// Prevents a source that yields while it waits for input from using a whole CPU core.
#[derive(Default)]
pub(crate) struct Backoff {
    yields: u32,
    round_began: Option<Instant>,
}

impl Backoff {
    /// Counts a yield with an empty queue. Returns how long to sleep before asking the source
    /// again.
    pub fn after_yield(&mut self) -> Option<Duration> {
        self.yields = self.yields.wrapping_add(1);
        if self.yields < ROUNDS_BEFORE_SLEEP * YIELDS_PER_ROUND {
            return None;
        }
        match self.yields % YIELDS_PER_ROUND {
            0 => mem::take(&mut self.round_began)
                .filter(|began| began.elapsed() < IDLE_ROUND)
                .map(|_| IDLE_SLEEP),
            1 => {
                self.round_began = Some(Instant::now());
                None
            }
            _ => None,
        }
    }
}

/// Returns a waker that unparks the current thread.
pub(crate) fn thread_waker() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Arc::new(Unpark(thread::current())).into()
}
