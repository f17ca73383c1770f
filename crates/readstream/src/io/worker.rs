//! The `worker` method, which calls `preadv` on a pool of threads.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::{Arc, Condvar, LazyLock, Mutex};
use std::time::Duration;
use std::{fmt, io, mem};

use super::mailbox::Mailbox;
use super::request::{Completion, Request};
use crate::{threads, unpoisoned};

const IDLE_LIFETIME: Duration = Duration::from_secs(2);
const FILE_THREADS: NonZeroUsize = NonZeroUsize::new(32).unwrap();
/// Each backend limits its own reads in flight. This limit only keeps a large number of streams
/// from creating too many threads.
const BACKEND_THREADS: NonZeroUsize = NonZeroUsize::new(512).unwrap();

/// A pool of threads that read for [`IoMethod::Worker`](crate::IoMethod::Worker) and for
/// [`Backend`](crate::Backend)s. Clones share the same threads.
///
/// A thread is started when a read finds no idle thread, and it exits after two idle seconds. By
/// default, all streams of a process share one pool of at most 32 threads for files, and one of at
/// most 512 threads for backends.
#[derive(Clone)]
pub struct Workers(Arc<WorkerShared>);

struct WorkerShared {
    max_threads: usize,
    state: Mutex<WorkerState>,
    work_arrived: Condvar,
}

#[derive(Default)]
struct WorkerState {
    jobs: VecDeque<(Box<Request>, Arc<Mailbox>)>,
    threads: usize,
    busy: usize,
    sleeping: usize,
}

impl Workers {
    /// Creates a pool of at most `max_threads` threads. This also limits the number of reads that
    /// run at the same time for all streams that use the pool.
    pub fn new(max_threads: NonZeroUsize) -> Self {
        Self(Arc::new(WorkerShared {
            max_threads: max_threads.get(),
            state: Mutex::default(),
            work_arrived: Condvar::new(),
        }))
    }

    /// Returns the process's default pool for files.
    pub(super) fn for_files() -> &'static Self {
        static COMMON: LazyLock<Workers> = LazyLock::new(|| Workers::new(FILE_THREADS));
        &COMMON
    }

    /// Returns the process's default pool for backends. It is separate so that a slow backend
    /// cannot delay the reads of files.
    pub(super) fn for_backends() -> &'static Self {
        static COMMON: LazyLock<Workers> = LazyLock::new(|| Workers::new(BACKEND_THREADS));
        &COMMON
    }

    /// Makes sure that at least one thread is running.
    pub(super) fn ensure_thread(&self) -> io::Result<()> {
        let mut state = unpoisoned(self.0.state.lock());
        if state.threads == 0 { self.spawn(&mut state) } else { Ok(()) }
    }

    fn spawn(&self, state: &mut WorkerState) -> io::Result<()> {
        let shared = Arc::clone(&self.0);
        threads::spawn(move || shared.serve())?;
        state.threads += 1;
        Ok(())
    }

    /// Passes a request to a thread, which reads it and posts the completion to `mailbox`. If no
    /// thread can be started, the calling thread does that itself.
    pub(super) fn run(&self, mut request: Box<Request>, mailbox: &Arc<Mailbox>) {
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

    /// Takes back the requests of one stream that no thread has started yet.
    pub(super) fn withdraw_all(
        &self,
        mailbox: &Arc<Mailbox>,
    ) -> impl Iterator<Item = Box<Request>> + use<> {
        let mut state = unpoisoned(self.0.state.lock());
        let (own, others): (VecDeque<_>, _) =
            mem::take(&mut state.jobs).into_iter().partition(|(_, it)| Arc::ptr_eq(it, mailbox));
        state.jobs = others;
        own.into_iter().map(|(request, _)| request)
    }
}

impl WorkerShared {
    fn serve(&self) {
        let mut state = unpoisoned(self.state.lock());
        loop {
            if let Some((mut request, mailbox)) = state.jobs.pop_front() {
                state.busy += 1;
                drop(state);
                let result = request.read_now();
                // Become idle before posting. Otherwise, the consumer's next read could find all
                // threads busy and start another one.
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
