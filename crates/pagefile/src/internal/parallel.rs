//! Work on each of many relations that is not reading: finding and measuring their files, or formatting their rows.

use std::{panic, thread};

/// Fewer are not worth a thread.
const LEAST_SHARE: usize = 256;
const MOST_THREADS: usize = 16;

/// Maps equal shares of `items` on up to `threads` threads, and keeps their order.
pub fn map<T: Sync, R: Send>(items: &[T], threads: usize, map: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let map_all = |share: &[T]| share.iter().map(&map).collect::<Vec<_>>();
    let mut shares =
        items.chunks(items.len().div_ceil(threads.clamp(1, MOST_THREADS)).max(LEAST_SHARE));
    let own = shares.next().unwrap_or_default();
    thread::scope(|scope| {
        let spawn =
            |share| (share, thread::Builder::new().spawn_scoped(scope, move || map_all(share)));
        let others: Vec<_> = shares.map(spawn).collect();
        let mut all = map_all(own);
        for (share, thread) in others {
            all.extend(match thread {
                Ok(thread) => thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)),
                Err(_) => map_all(share),
            });
        }
        all
    })
}

/// Does `other` on a second thread, if `threads` allow one and it can be had.
pub fn join<A, B: Send>(
    threads: usize,
    own: impl FnOnce() -> A,
    other: impl Fn() -> B + Sync,
) -> (A, B) {
    thread::scope(|scope| {
        let thread = (threads > 1).then(|| thread::Builder::new().spawn_scoped(scope, &other).ok());
        let own = own();
        let joined = thread
            .flatten()
            .map(|thread| thread.join().unwrap_or_else(|it| panic::resume_unwind(it)));
        (own, joined.unwrap_or_else(&other))
    })
}
