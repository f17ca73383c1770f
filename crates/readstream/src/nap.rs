//! Short sleeps, as a thread or as a task: for the rate limit, and for a source with nothing to say.

use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{io, mem};

use crate::io::{Caller, Wait};
use crate::unpoisoned;

/// So that a cancellation is soon noticed.
pub(crate) const LONGEST_NAP: Duration = Duration::from_millis(50);
/// A task's nap costs a thread, so it should be worth one.
const SHORTEST_TASK_NAP: Duration = Duration::from_millis(5);

/// Yields without a page in between are timed in rounds of this many.
const YIELDS_A_ROUND: u32 = 64;
/// A source that gets through a round faster than this is polling for input, not working.
const IDLE_ROUND: Duration = Duration::from_micros(500);
/// Its first rounds are free, so that a short pause in its input costs no latency.
const FREE_ROUNDS: u32 = 16;
const IDLE_NAP: Duration = Duration::from_millis(1);

/// No runtime is assumed, so there is no timer to ask. One thread at a time stands in for it.
#[derive(Default)]
pub(crate) struct Alarm(Option<Arc<Mutex<Option<Waker>>>>);

impl Alarm {
    /// May end early, so the caller looks at the clock again.
    pub fn nap(&mut self, delay: Duration, wait: Wait<'_>) -> Poll<io::Result<()>> {
        if wait.caller == Caller::Thread {
            thread::sleep(delay.min(LONGEST_NAP));
            return Poll::Ready(Ok(()));
        }
        let shared = self.0.get_or_insert_default();
        let mut sleeper = unpoisoned(shared.lock());
        if sleeper.is_none() {
            let sleeper = Arc::clone(shared);
            thread::Builder::new().spawn(move || {
                thread::sleep(delay.clamp(SHORTEST_TASK_NAP, LONGEST_NAP));
                let waker = unpoisoned(sleeper.lock()).take();
                waker.into_iter().for_each(Waker::wake);
            })?;
        }
        *sleeper = Some(wait.waker.clone());
        Poll::Pending
    }
}

/// Keeps a source that yields while it waits for input from using a whole core.
#[derive(Default)]
pub(crate) struct Backoff {
    yields: u32,
    round_began: Option<Instant>,
}

impl Backoff {
    /// Counts a yield with nothing queued, and says how long to sleep before asking again.
    pub fn after_yield(&mut self) -> Option<Duration> {
        self.yields = self.yields.wrapping_add(1);
        if self.yields < FREE_ROUNDS * YIELDS_A_ROUND {
            return None;
        }
        match self.yields % YIELDS_A_ROUND {
            0 => mem::take(&mut self.round_began)
                .filter(|began| began.elapsed() < IDLE_ROUND)
                .map(|_| IDLE_NAP),
            1 => {
                self.round_began = Some(Instant::now());
                None
            }
            _ => None,
        }
    }
}

/// A waker that unparks the current thread.
pub(crate) fn thread_waker() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Arc::new(Unpark(thread::current())).into()
}
