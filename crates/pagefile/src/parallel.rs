//! Distributes work among threads. If the system refuses to start a thread, the calling thread does
//! that work.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::{iter, panic};

/// The minimum number of items that is worth a thread.
const MIN_ITEMS_PER_THREAD: usize = 256;
const MAX_THREADS: usize = 16;

/// Locks a mutex even if a thread has panicked with it. That panic is propagated by [`result`].
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread, and waits until it is running. Returns `None` if the system refuses.
///
/// Linux often queues a new thread on its parent's CPU, and takes up to 20 ms to move one of the
/// two to an idle CPU. Waiting avoids this delay, because a parent that has slept is woken on an
/// idle CPU.
pub fn spawn<'scope, R: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> R + Send + 'scope,
) -> Option<ScopedJoinHandle<'scope, R>> {
    let (waiting, start) = mpsc::channel::<()>();
    let thread = thread::Builder::new().spawn_scoped(scope, move || {
        drop(waiting);
        work()
    });
    _ = start.recv();
    thread.ok()
}

/// Waits for a thread and returns its result. If the thread panicked, the panic is propagated.
pub fn result<R>(thread: ScopedJoinHandle<'_, R>) -> R {
    thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
}

/// Maps `items` in equal shares on up to `threads` threads. The results keep the order of the
/// items.
pub fn map<T: Sync, R: Send>(items: &[T], threads: usize, map: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let map_all = |share: &[T]| share.iter().map(&map).collect::<Vec<_>>();
    let mut shares =
        items.chunks(items.len().div_ceil(threads.clamp(1, MAX_THREADS)).max(MIN_ITEMS_PER_THREAD));
    let own = shares.next().unwrap_or_default();
    thread::scope(|scope| {
        let others: Vec<_> =
            shares.map(|share| (share, spawn(scope, move || map_all(share)))).collect();
        let mut all = map_all(own);
        for (share, thread) in others {
            all.extend(thread.map_or_else(|| map_all(share), result));
        }
        all
    })
}

/// Runs `own` on this thread and `other` on a second thread. Both run on this thread if `threads`
/// is 1 or no thread can be started.
pub fn join<A, B: Send>(
    threads: usize,
    own: impl FnOnce() -> A,
    other: impl Fn() -> B + Sync,
) -> (A, B) {
    thread::scope(|scope| {
        let thread = if threads > 1 { spawn(scope, &other) } else { None };
        (own(), thread.map_or_else(&other, result))
    })
}

/// Maps `items` on up to `threads` threads. The results keep the order of the items. Each thread
/// takes the next item when it is free, which suits a few items of very different cost.
pub fn map_each<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    map: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take = || {
        let at = next.fetch_add(1, Ordering::Relaxed);
        items.get(at).map(|item| (at, map(item)))
    };
    let work = || iter::from_fn(take).collect::<Vec<_>>();
    let all = thread::scope(|scope| {
        let count = threads.min(items.len()).min(MAX_THREADS);
        let others: Vec<_> = (1..count).map_while(|_| spawn(scope, work)).collect();
        let mut all = work();
        all.extend(others.into_iter().flat_map(result));
        all
    });
    let mut ordered = Vec::from_iter(items.iter().map(|_| None));
    all.into_iter().for_each(|(at, mapped)| ordered[at] = Some(mapped));
    ordered.into_iter().flatten().collect()
}
