//! Sees each read through to its end, whatever the method.
//!
//! A short or interrupted read is resumed. A failed one is tried again block by block, so that only
//! the bad blocks fail. A read into pool frames is published by whoever handles its completion.
//!
//! That need not be its own stream. One that finds a frame in flight locks the owner's reader and
//! finishes the read, so an idle owner holds nobody up. This cannot deadlock: no thread holds two
//! readers, and one that holds a reader waits only for the disk or for a short pool lock.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use nix::libc::{EAGAIN, ECANCELED, EINTR, EINVAL};

use super::{Completion, Method, Request, Selected, Target, Ticket, Wait};
use crate::block::Run;
use crate::pool::Pool;
use crate::{
    BlockError, Cause, Counters, Descriptor, Error, Fallback, IoMethod, Storage, unpoisoned,
};

/// Interruptions in a row, with no byte read, after which a read counts as failed.
const MAX_INTERRUPTIONS: u32 = 1000;
const SMALLEST_SECTOR: usize = 512;

/// Streams of one domain can finish each other's reads. A task cannot block for a thread's read,
/// and a thread that blocked for a task's might be the one that has to run it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Domain {
    Threads,
    Tasks,
    #[cfg(with_tokio_uring)]
    TokioUring(std::thread::ThreadId),
}

pub(crate) struct SharedReader {
    pub domain: Domain,
    reader: Mutex<Reader>,
}

impl SharedReader {
    pub fn new(domain: Domain, reader: Reader) -> Arc<Self> {
        Arc::new(Self { domain, reader: Mutex::new(reader) })
    }

    pub fn lock(&self) -> MutexGuard<'_, Reader> {
        unpoisoned(self.reader.lock())
    }
}

pub(crate) struct Reader {
    method: Box<dyn Method>,
    name: IoMethod,
    storage: Arc<dyn Storage>,
    pool: Option<Arc<Pool>>,
    /// By ticket.
    jobs: Vec<Job>,
    /// Set if reads are to be timed.
    epoch: Option<Instant>,
    counters: Counters,
    fallbacks: Vec<Fallback>,
}

#[derive(Default)]
struct Job {
    /// Bytes of the run that have been read or given up on.
    settled: usize,
    block_by_block: bool,
    interruptions: u32,
    done: bool,
    outcome: Finished,
}

#[derive(Default)]
pub(crate) struct Finished {
    /// Empty if it was frames, which have been published.
    pub target: Target,
    /// `None` if the read was withdrawn.
    pub run: Option<Run>,
    pub failures: Vec<BlockError>,
    pub waited: bool,
    pub started: Duration,
    pub ended: Duration,
}

impl Reader {
    pub fn new(
        Selected { method, name, fallbacks, .. }: Selected,
        storage: Arc<dyn Storage>,
        pool: Option<Arc<Pool>>,
        timed: bool,
    ) -> Self {
        Self {
            method,
            name,
            storage,
            pool,
            jobs: Vec::new(),
            epoch: timed.then(Instant::now),
            counters: Counters::default(),
            fallbacks,
        }
    }

    pub fn counters(&self) -> Counters {
        let mut counters = self.counters;
        counters.system_calls = self.method.system_calls();
        counters
    }

    pub fn io_method(&self) -> IoMethod {
        self.method.choice().map_or(self.name, |(name, _)| name)
    }

    pub fn fallbacks(&self) -> Vec<Fallback> {
        [self.method.choice().map_or(&[][..], |(_, late)| late), &self.fallbacks].concat()
    }

    /// Names the method in a failure of it.
    pub fn failure(&self, cause: io::Error) -> Error {
        Error::Method { method: self.io_method(), cause }
    }

    pub fn start(&mut self, request: Request) {
        if self.jobs.len() <= request.ticket {
            self.jobs.resize_with(request.ticket + 1, Job::default);
        }
        let outcome = Finished { started: self.now(), ..Finished::default() };
        self.jobs[request.ticket] = Job { outcome, ..Job::default() };
        self.method.submit(request);
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.method.flush()
    }

    /// Handles completions until `ticket` is done.
    pub fn drive(&mut self, ticket: Ticket, wait: Wait<'_>) -> Poll<io::Result<()>> {
        while !self.jobs[ticket].done {
            let (completion, slept) = match wait {
                Wait::Task(waker) => match self.method.reap(Some(waker)) {
                    Some(completion) => (completion, false),
                    None => {
                        self.jobs[ticket].outcome.waited = true;
                        return Poll::Pending;
                    }
                },
                Wait::Thread => match self.method.reap(None) {
                    Some(completion) => (completion, false),
                    None => self.method.wait(ticket)?,
                },
            };
            self.jobs[ticket].outcome.waited |= slept;
            self.complete(completion);
        }
        Poll::Ready(Ok(()))
    }

    /// The outcome of a read that is done.
    pub fn take(&mut self, ticket: Ticket) -> Finished {
        std::mem::take(&mut self.jobs[ticket].outcome)
    }

    /// Calls off the reads that have not begun.
    pub fn withdraw_all(&mut self) {
        while let Some(Request { ticket, mut target, .. }) = self.method.withdraw() {
            target.release_frames();
            self.jobs[ticket].outcome.target = target;
            self.jobs[ticket].done = true;
        }
    }

    fn now(&self) -> Duration {
        let now = |epoch: Instant| self.method.virtual_time().unwrap_or_else(|| epoch.elapsed());
        self.epoch.map_or(Duration::ZERO, now)
    }

    fn complete(&mut self, Completion { mut request, result }: Completion) {
        let (run, block_size) = (request.run, request.block_size);
        let total = run.len as usize * block_size;
        let job = &mut self.jobs[request.ticket];
        let give_up = |job: &mut Job, cause: Cause| {
            let index = job.settled / block_size;
            let block = run.nth(index);
            job.outcome.failures.push(BlockError::new(block, self.storage.path(block), cause));
            job.settled = (index + 1) * block_size;
        };
        match result {
            Ok(bytes) => {
                job.settled += bytes;
                job.interruptions = 0;
                self.counters.bytes += bytes as u64;
                // A direct read ends inside a sector only at the end of the file, and could not be
                // resumed from there.
                let at_end = bytes == 0
                    || (request.descriptor.is_direct()
                        && bytes < request.window.len()
                        && bytes % SMALLEST_SECTOR != 0);
                while at_end && job.settled < total {
                    give_up(job, Cause::Truncated);
                }
            }
            // io_uring cancels the reads of a thread that has exited.
            Err(error)
                if matches!(error.raw_os_error(), Some(EINTR | EAGAIN | ECANCELED))
                    && job.interruptions < MAX_INTERRUPTIONS =>
            {
                job.interruptions += 1;
            }
            Err(error) if leave_direct(&request.descriptor, &error) => {}
            Err(_) if !job.block_by_block => job.block_by_block = true,
            Err(error) => give_up(job, error.into()),
        }
        if job.settled >= total {
            return self.conclude(request);
        }
        let block_end = (job.settled / block_size + 1) * block_size;
        request.window = job.settled..if job.block_by_block { block_end } else { total };
        request.urgent = true;
        self.method.submit(request);
    }

    fn conclude(&mut self, Request { ticket, run, descriptor, mut target, .. }: Request) {
        self.counters.reads += 1;
        self.counters.blocks += u64::from(run.len);
        if let Some(reason) = descriptor.direct_refusal()
            && !self.fallbacks.iter().any(|known| matches!(known, Fallback::Direct { .. }))
        {
            self.fallbacks.push(Fallback::Direct { reason: reason.to_owned() });
        }
        let ended = self.now();
        let job = &mut self.jobs[ticket];
        // Before the storage's check: if that panics in a helper, the owner must not wait for ever.
        (job.done, job.outcome.run, job.outcome.ended) = (true, Some(run), ended);
        if let Some(pool) = &self.pool {
            // A runtime that shuts down takes the buffers with it, and fails every block.
            target
                .buffers
                .resize_with(target.buffers.len().max(target.frames.len()), BytesMut::new);
            pool.publish(&mut target, &mut job.outcome.failures);
        }
        job.outcome.target = target;
    }
}

/// Turns to buffered reads if `error` is a refusal of direct ones.
fn leave_direct(descriptor: &Descriptor, error: &io::Error) -> bool {
    error.raw_os_error() == Some(EINVAL)
        && descriptor.is_direct()
        && descriptor.give_up_direct(error).is_ok()
}
