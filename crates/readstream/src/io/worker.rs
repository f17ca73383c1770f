//! `preadv` on a pool of threads.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::{Arc, Condvar, LazyLock, Mutex};
use std::time::Duration;
use std::{fmt, io, thread};

use super::mailbox::Mailbox;
use super::{Completion, Request};
use crate::unpoisoned;

const IDLE_LIFETIME: Duration = Duration::from_secs(2);
const FILE_THREADS: NonZeroUsize = NonZeroUsize::new(32).unwrap();
/// A backend states its own depth, so this only keeps many streams from exhausting the system.
const BACKEND_THREADS: NonZeroUsize = NonZeroUsize::new(512).unwrap();

/// Threads that read for [`IoMethod::Worker`](crate::IoMethod::Worker) and for each
/// [`Backend`](crate::Backend). Clones share them.
///
/// A thread starts when a read finds none idle, and ends after two idle seconds. Streams that are
/// given no pool share one of at most 32 threads for files, and one of at most 512 for backends.
#[derive(Clone)]
pub struct Workers(Arc<Shared>);

struct Shared {
    max_threads: usize,
    state: Mutex<State>,
    work_arrived: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<(Request, Arc<Mailbox>)>,
    threads: usize,
    busy: usize,
    sleeping: usize,
}

impl Workers {
    /// A pool of at most `max_threads`, which bounds the reads in flight of all its streams.
    pub fn new(max_threads: NonZeroUsize) -> Self {
        Self(Arc::new(Shared {
            max_threads: max_threads.get(),
            state: Mutex::default(),
            work_arrived: Condvar::new(),
        }))
    }

    /// The process's common threads for files.
    pub(super) fn for_files() -> &'static Self {
        static COMMON: LazyLock<Workers> = LazyLock::new(|| Workers::new(FILE_THREADS));
        &COMMON
    }

    /// Backends have threads of their own, so that a slow one cannot hold up the reads of files.
    pub(super) fn for_backends() -> &'static Self {
        static COMMON: LazyLock<Workers> = LazyLock::new(|| Workers::new(BACKEND_THREADS));
        &COMMON
    }

    /// Fails if not even one thread can be had.
    pub(super) fn ensure_thread(&self) -> io::Result<()> {
        let mut state = unpoisoned(self.0.state.lock());
        if state.threads == 0 { self.spawn(&mut state) } else { Ok(()) }
    }

    fn spawn(&self, state: &mut State) -> io::Result<()> {
        let shared = Arc::clone(&self.0);
        thread::Builder::new().name("readstream".into()).spawn(move || shared.serve())?;
        state.threads += 1;
        Ok(())
    }

    /// Has a thread read and post the completion. If no thread can be had, the caller's does it.
    pub(super) fn run(&self, mut request: Request, mailbox: &Arc<Mailbox>) {
        let mut state = unpoisoned(self.0.state.lock());
        if state.jobs.len() + state.busy >= state.threads
            && state.threads < self.0.max_threads
            && self.spawn(&mut state).is_err()
            && state.threads == 0
        {
            drop(state);
            let result = request.read_now();
            return mailbox.post(Completion { request, result });
        }
        state.jobs.push_back((request, Arc::clone(mailbox)));
        let someone_sleeps = state.sleeping > 0;
        drop(state);
        if someone_sleeps {
            self.0.work_arrived.notify_one();
        }
    }
}

impl Shared {
    fn serve(&self) {
        let mut state = unpoisoned(self.state.lock());
        loop {
            if let Some((mut request, mailbox)) = state.jobs.pop_front() {
                state.busy += 1;
                drop(state);
                let result = request.read_now();
                // Idle before the consumer hears of it, or its next read would start a thread.
                unpoisoned(self.state.lock()).busy -= 1;
                mailbox.post(Completion { request, result });
                state = unpoisoned(self.state.lock());
                continue;
            }
            state.sleeping += 1;
            let (woken, timeout) = unpoisoned(self.work_arrived.wait_timeout(state, IDLE_LIFETIME));
            state = woken;
            state.sleeping -= 1;
            if timeout.timed_out() && state.jobs.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workers").field("max_threads", &self.0.max_threads).finish_non_exhaustive()
    }
}
