//! Runs the futures of async backends, without a thread.
//!
//! A stream that is not being polled must not hold up the others by occupying the backend's depth
//! or its connections. So the futures belong to the [`Depth`], and any stream that uses it polls all
//! that are ready. When a future becomes ready, all streams that wait are woken, because any number
//! of them may have had their calls cancelled. The first to run does the work.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::{fmt, io, mem};

use rustc_hash::FxHashMap;

use super::mailbox::Mailbox;
use super::request::{Completion, Request};
use crate::descriptor::Medium;
use crate::{BackendRead, unpoisoned};

/// Limits the reads that [`AsyncBackend`](crate::AsyncBackend)s have in flight, over all streams.
/// Clones share one limit. Further reads start in the order in which they were requested.
#[derive(Clone)]
pub struct Depth {
    max_reads: u32,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The number of jobs that have one of the `max_reads` slots.
    running: usize,
    /// The jobs that wait for a slot.
    queued: VecDeque<Arc<Job>>,
    /// The running jobs that have to be polled.
    ready: VecDeque<Arc<Job>>,
    /// The mailboxes of streams that wait, by their addresses.
    waiting: FxHashMap<usize, Arc<Mailbox>>,
}

struct Job {
    depth: Depth,
    mailbox: Arc<Mailbox>,
    /// Whether a wake-up would be redundant, because the job is queued, ready or finished.
    is_scheduled: AtomicBool,
    work: Mutex<Work>,
}

struct Work {
    /// This is `None` once the read has completed or has been withdrawn.
    request: Option<Box<Request>>,
    future: Option<BackendRead>,
}

impl Depth {
    /// Creates a limit of `reads`. 0 is treated as 1.
    pub fn new(reads: u32) -> Self {
        Self { max_reads: reads.max(1), state: Arc::default() }
    }

    /// Returns the maximum number of reads in flight.
    pub fn get(&self) -> u32 {
        self.max_reads
    }

    fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        unpoisoned(self.state.lock())
    }

    /// Polls the jobs that are ready. A job that wakes itself is left for the next call, because
    /// that is how a future yields.
    fn run(&self) {
        let mut left = self.lock().ready.len();
        while left > 0 {
            let Some(job) = self.lock().ready.pop_front() else { break };
            left -= 1;
            if job.poll() {
                left += usize::from(self.lock().pass_slot_on());
            }
        }
    }
}

impl State {
    /// Gives the slot of a job that has ended to the next job, and returns whether there is one.
    fn pass_slot_on(&mut self) -> bool {
        let next = self.queued.pop_front();
        self.running -= usize::from(next.is_none());
        next.map(|next| self.ready.push_front(next)).is_some()
    }
}

fn wake_waiting(mut state: MutexGuard<'_, State>) {
    let waiting = mem::take(&mut state.waiting);
    drop(state);
    waiting.into_values().for_each(|mailbox| mailbox.wake());
}

impl fmt::Debug for Depth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Depth").field(&self.max_reads).finish()
    }
}

impl Job {
    /// Polls the read, and returns whether the job has now ended and gives up its slot.
    fn poll(self: &Arc<Self>) -> bool {
        let mut work = unpoisoned(self.work.lock());
        let Work { request: Some(request), future, .. } = &mut *work else { return false };
        let Medium::AsyncBackend(backend, _) = request.descriptor.medium() else {
            unreachable!("only an async backend has futures");
        };
        self.is_scheduled.swap(false, Ordering::AcqRel);
        let (start, waker) = (request.position(), Waker::from(Arc::clone(self)));
        let range = start..start + request.window.len() as u64;
        // Catch panics, because the caller may be another stream.
        let polled = panic::catch_unwind(AssertUnwindSafe(|| {
            let future = future.get_or_insert_with(|| backend.read_range(range));
            future.as_mut().poll(&mut Context::from_waker(&waker))
        }));
        let result = match polled {
            Ok(Poll::Pending) => return false,
            Ok(Poll::Ready(result)) => result.and_then(|bytes| request.receive(bytes)),
            Err(_) => Err(io::Error::other("the backend panicked")),
        };
        self.is_scheduled.store(true, Ordering::Release);
        work.future = None;
        let request = work.request.take().expect("it has just been polled");
        self.mailbox.post(Completion { request, result });
        true
    }
}

impl Wake for Job {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_scheduled.swap(true, Ordering::AcqRel) {
            let mut state = self.depth.lock();
            state.ready.push_back(Arc::clone(self));
            wake_waiting(state);
        }
    }
}

/// The reads that one stream has passed to async backends.
#[derive(Default)]
pub(super) struct Futures {
    /// The jobs whose completions the stream has not yet taken, indexed by ticket.
    jobs: Vec<Option<Arc<Job>>>,
    /// The depths of those jobs, each with their number.
    depths: Vec<(Depth, usize)>,
}

impl Futures {
    pub fn submit(&mut self, request: Box<Request>, depth: Depth, mailbox: &Arc<Mailbox>) {
        match self.depths.iter_mut().find(|(it, _)| it.is_same(&depth)) {
            Some((_, jobs)) => *jobs += 1,
            None => self.depths.push((depth.clone(), 1)),
        }
        let ticket = request.ticket;
        let work = Mutex::new(Work { request: Some(request), future: None });
        let (mailbox, is_scheduled) = (Arc::clone(mailbox), AtomicBool::new(true));
        let job = Arc::new(Job { depth, mailbox, is_scheduled, work });
        let mut state = job.depth.lock();
        if state.running < job.depth.max_reads as usize {
            state.running += 1;
            state.ready.push_back(Arc::clone(&job));
        } else {
            state.queued.push_back(Arc::clone(&job));
        }
        drop(state);
        self.jobs.resize(self.jobs.len().max(ticket + 1), None);
        self.jobs[ticket] = Some(job);
    }

    /// Starts new reads, and polls those that are ready.
    pub fn run(&self) {
        self.depths.iter().for_each(|(depth, _)| depth.run());
    }

    /// Offers to poll other streams' futures. Call this when `mailbox` has the caller's waker.
    pub fn wait(&self, mailbox: &Arc<Mailbox>) {
        for (depth, _) in &self.depths {
            let mut state = depth.lock();
            state.waiting.entry(Arc::as_ptr(mailbox).addr()).or_insert_with(|| Arc::clone(mailbox));
            let has_work = !state.ready.is_empty();
            drop(state);
            if has_work {
                mailbox.wake();
            }
        }
    }

    /// Forgets a job whose completion has arrived. Other tickets are ignored.
    pub fn forget(&mut self, ticket: usize) {
        let Some(job) = self.jobs.get_mut(ticket).and_then(Option::take) else { return };
        self.depths.retain_mut(|(depth, jobs)| {
            *jobs -= usize::from(depth.is_same(&job.depth));
            if *jobs == 0 {
                depth.lock().waiting.remove(&Arc::as_ptr(&job.mailbox).addr());
            }
            *jobs > 0
        });
    }

    /// Drops the futures of all unfinished reads, and returns their requests. The reads that get
    /// their slots are not started here, because their streams may be about to be dropped too.
    pub fn withdraw_all(&mut self, mailbox: &Arc<Mailbox>) -> Vec<Box<Request>> {
        let mut requests = Vec::new();
        for (depth, _) in &self.depths {
            let known = requests.len();
            for job in self.jobs.iter().flatten().filter(|job| job.depth.is_same(depth)) {
                let mut work = unpoisoned(job.work.lock());
                job.is_scheduled.store(true, Ordering::Release);
                work.future = None;
                requests.extend(work.request.take());
            }
            let mut state = depth.lock();
            let queued = state.queued.len();
            state.queued.retain(|job| !Arc::ptr_eq(&job.mailbox, mailbox));
            state.ready.retain(|job| !Arc::ptr_eq(&job.mailbox, mailbox));
            let slots = requests.len() - known - (queued - state.queued.len());
            if (0..slots).filter(|_| state.pass_slot_on()).count() > 0 {
                wake_waiting(state);
            }
        }
        requests.iter().for_each(|request| self.forget(request.ticket));
        requests
    }
}
