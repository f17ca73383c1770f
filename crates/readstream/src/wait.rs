//! How threads and async tasks wait, and the two ways to control them from outside: cancellation
//! and a rate limit. A stream sleeps when it has reached that limit, and when its source yields
//! repeatedly.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{io, mem};

use crate::{threads, unpoisoned};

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
    /// For a thread, the waker is used only by a source that returns `Pending`, and by a budget.
    pub waker: &'a Waker,
}

impl<'a> Wait<'a> {
    pub const THREAD: Wait<'static> = Wait { caller: Caller::Thread, waker: Waker::noop() };

    pub fn task(waker: &'a Waker) -> Self {
        Self { caller: Caller::Task, waker }
    }
}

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
            threads::spawn(move || {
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

/// Runs one call of a blocking stream. Few calls are ever pending, so it first tries without a waker.
#[inline(always)]
pub(crate) fn blocking<T>(mut call: impl FnMut(Wait<'_>) -> Poll<T>) -> T {
    match call(Wait::THREAD) {
        Poll::Ready(result) => result,
        Poll::Pending => block_on(&mut |waker| call(Wait { waker, ..Wait::THREAD })),
    }
}

/// Blocks the current thread until `poll` is ready. It is also called without a wake-up from time
/// to time, because a cancellation wakes nobody.
#[inline(never)]
pub(crate) fn block_on<T>(poll: &mut dyn FnMut(&Waker) -> Poll<T>) -> T {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Arc::new(Unpark(thread::current())).into();
    loop {
        match poll(&waker) {
            Poll::Ready(result) => return result,
            Poll::Pending => thread::park_timeout(MAX_SLEEP),
        }
    }
}
