//! One limit on the memory of many streams.
//!
//! An idle stream keeps the blocks that it has read ahead for any length of time, so no stream may
//! ever wait for that memory. The budget therefore has two parts:
//!
//! - Streams *lease* memory for look-ahead from one part, or do without it.
//! - A stream that cannot lease enough for its very next read waits for a *turn* on the other part.
//!   The turn ends when that read is delivered, which needs nothing but its storage.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{fmt, mem, thread};

use crate::{threads, unpoisoned};

/// Each stream may use this much without asking, so that small reads never wait.
const FREE_BYTES: usize = 16 << 10;
/// If no turn has ended for this long, the tasks that have the turns are assumed to be idle.
const STALL_TIME: Duration = Duration::from_secs(1);

/// The budget of streams that have no budget, memory limit or rate limit.
pub(crate) static DEFAULT: LazyLock<MemoryBudget> = LazyLock::new(|| MemoryBudget::new(256 << 20));

/// Limits the buffers of many streams together. Clones share the same budget. Pass it to
/// [`StreamOptions::memory_budget`](crate::StreamOptions::memory_budget).
///
/// The streams share three quarters of it equally for their look-ahead. If a stream's share is too
/// small even for its next block or range, it waits for room in the last quarter, in order of
/// arrival. A stream never fails because of the budget.
///
/// So that every stream can always continue, the budget does not count 16 KiB for each stream, and
/// it allows one read that is larger than a quarter. If the streams in the last quarter make no
/// progress for a second, for example because their calls were cancelled, the others go ahead.
#[derive(Clone)]
pub struct MemoryBudget(Arc<Shared>);

struct Shared {
    max_leased: usize,
    leased: AtomicUsize,
    streams: AtomicUsize,
    turns: Mutex<Turns>,
}

#[derive(Default)]
struct Turns {
    max_bytes: usize,
    bytes: usize,
    /// The size and the waker of each stream that waits, by the number of its turn.
    waiting: BTreeMap<u64, (usize, Waker)>,
    next_number: u64,
    /// The turns before this number were given up after a stall.
    first_valid: u64,
    has_progress: bool,
    is_watched: bool,
}

impl MemoryBudget {
    /// Creates a budget of `bytes`.
    pub fn new(bytes: usize) -> Self {
        let turns = Mutex::new(Turns { max_bytes: bytes / 4, ..Turns::default() });
        let (leased, streams) = Default::default();
        Self(Arc::new(Shared { max_leased: bytes - bytes / 4, leased, streams, turns }))
    }

    /// Runs for as long as streams wait, and lets them go ahead after a stall.
    fn watch(&self) {
        let mut turns = loop {
            thread::sleep(STALL_TIME);
            let mut turns = unpoisoned(self.0.turns.lock());
            if !mem::take(&mut turns.has_progress) || turns.waiting.is_empty() {
                break turns;
            }
        };
        turns.is_watched = false;
        if !turns.waiting.is_empty() {
            (turns.first_valid, turns.bytes) = (turns.next_number, 0);
        }
        // Some of these may be idle too. The others ask again.
        let waiting = mem::take(&mut turns.waiting);
        drop(turns);
        waiting.into_values().for_each(|(_, waker)| waker.wake());
    }
}

impl Turns {
    fn has_room_for(&self, bytes: usize) -> bool {
        self.bytes == 0 || self.bytes + bytes <= self.max_bytes
    }
}

impl fmt::Debug for MemoryBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryBudget").field("leased", &self.0.leased).finish_non_exhaustive()
    }
}

/// One stream's use of a budget.
pub(crate) struct Lease {
    budget: Option<Cow<'static, MemoryBudget>>,
    /// The number of bytes that the stream may hold, including [`FREE_BYTES`].
    bytes: usize,
    /// Whether the stream is counted among those that share the budget.
    is_counted: bool,
    /// The size of the read for which the stream needs a turn, or 0.
    turn_bytes: usize,
    turn_number: Option<u64>,
    has_turn: bool,
}

impl Lease {
    #[inline]
    pub fn new(budget: Option<Cow<'static, MemoryBudget>>) -> Self {
        let bytes = if budget.is_some() { FREE_BYTES } else { usize::MAX };
        Self { budget, bytes, is_counted: false, turn_bytes: 0, turn_number: None, has_turn: false }
    }

    #[inline]
    pub fn covers(&self, bytes: usize) -> bool {
        bytes <= self.bytes
    }

    /// Returns whether the stream may hold `bytes` in all, and leases more if that is needed.
    #[inline]
    pub fn grow_to(&mut self, bytes: usize) -> bool {
        self.covers(bytes) || self.grow(bytes)
    }

    fn grow(&mut self, bytes: usize) -> bool {
        let Some(MemoryBudget(shared)) = self.budget.as_deref() else { return true };
        if !mem::replace(&mut self.is_counted, true) {
            shared.streams.fetch_add(1, Relaxed);
        }
        let add =
            |leased| Some(leased + bytes - self.bytes).filter(|&sum| sum <= shared.max_leased);
        let is_granted = bytes - FREE_BYTES <= shared.max_leased / shared.streams.load(Relaxed)
            && shared.leased.fetch_update(Relaxed, Relaxed, add).is_ok();
        self.bytes = if is_granted { bytes } else { self.bytes };
        is_granted
    }

    #[inline]
    pub fn shrink_to(&mut self, bytes: usize) {
        let bytes = bytes.max(FREE_BYTES);
        if let Some(budget) = self.budget.as_ref().filter(|_| bytes < self.bytes) {
            budget.0.leased.fetch_sub(mem::replace(&mut self.bytes, bytes) - bytes, Relaxed);
        }
    }

    /// Returns whether a stream that holds nothing may start a read of `bytes`. If not, it must call
    /// [`poll_turn`](Self::poll_turn). A read of more than `max_lease` bytes is never leased, so the
    /// stream releases its buffer as soon as the consumer has it.
    ///
    /// The default budget joins unrelated parts of a program, so a backend takes no turns on it. A
    /// slow store would otherwise delay the reads of files.
    pub fn allows_needed_read(&mut self, bytes: usize, max_lease: usize, is_backend: bool) -> bool {
        let is_default = |budget: &MemoryBudget| Arc::ptr_eq(&budget.0, &DEFAULT.0);
        let is_allowed = self.has_turn
            || self.covers(bytes)
            || bytes <= max_lease && self.grow(bytes)
            || is_backend && self.budget.as_deref().is_some_and(is_default);
        if !is_allowed && self.turn_number.is_none() {
            self.turn_bytes = bytes;
        }
        is_allowed
    }

    pub fn poll_turn(&mut self, waker: &Waker) -> Poll<()> {
        let budget = self.budget.as_deref().expect("only a budget refuses a read");
        let mut turns = unpoisoned(budget.0.turns.lock());
        match self.turn_number.filter(|&number| number >= turns.first_valid) {
            Some(number) => match turns.waiting.get_mut(&number) {
                Some((_, known)) => known.clone_from(waker),
                None => self.has_turn = true,
            },
            None => {
                let number = *self.turn_number.insert(turns.next_number);
                turns.next_number += 1;
                let must_wait = !turns.waiting.is_empty() || !turns.has_room_for(self.turn_bytes);
                if must_wait && !turns.is_watched {
                    let budget = budget.clone();
                    turns.is_watched = threads::spawn(move || budget.watch()).is_ok();
                }
                // Without the watching thread, a wait might never end.
                if must_wait && turns.is_watched {
                    turns.waiting.insert(number, (self.turn_bytes, waker.clone()));
                } else {
                    (turns.bytes, self.has_turn) = (turns.bytes + self.turn_bytes, true);
                }
            }
        }
        if self.has_turn { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Ends the stream's turn, or its wait for one.
    #[inline]
    pub fn end_turn(&mut self) {
        if let Some(number) = self.turn_number.take() {
            self.pass_turn_on(number);
        }
    }

    fn pass_turn_on(&mut self, number: u64) {
        self.has_turn = false;
        let Some(budget) = &self.budget else { return };
        let (mut turns, mut admitted) = (unpoisoned(budget.0.turns.lock()), Vec::new());
        if turns.waiting.remove(&number).is_none() && number >= turns.first_valid {
            (turns.bytes, turns.has_progress) = (turns.bytes - self.turn_bytes, true);
        }
        while turns.waiting.first_key_value().is_some_and(|(_, next)| turns.has_room_for(next.0))
            && let Some((_, (bytes, waker))) = turns.waiting.pop_first()
        {
            turns.bytes += bytes;
            admitted.push(waker);
        }
        drop(turns);
        admitted.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        self.end_turn();
        self.shrink_to(0);
        if let Some(budget) = self.budget.as_ref().filter(|_| self.is_counted) {
            budget.0.streams.fetch_sub(1, Relaxed);
        }
    }
}
