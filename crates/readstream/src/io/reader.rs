//! Sees each read through to its end, whatever the method.
//!
//! | A request comes back | Then |
//! |---|---|
//! | short | the rest is read |
//! | with no bytes | the rest has failed: the file is truncated |
//! | with any error from a ring | it is tried again, at the latest by `preadv`, so a ring's own faults never count against a block |
//! | interrupted, or with `EAGAIN` or `ENOMEM` | it is tried again; if that goes on, the *method* has failed and the block has not |
//! | with `O_DIRECT` refused | it is read through the kernel's cache |
//! | with another error | it is read block by block, and the blocks that still fail have failed |
//!
//! A read into pool frames is published by whoever handles its completion. That need not be its own
//! stream: one that finds a frame in flight locks the owner's reader and finishes the read, so an idle
//! owner holds nobody up. This cannot deadlock, because no thread holds two readers, and one that holds
//! a reader waits only for the disk or for a short pool lock.

#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use std::{io, mem};

use nix::libc::{ECANCELED, EINVAL, EIO};

use super::dispatch::Dispatcher;
use super::{Caller, Completion, Request, Target, Ticket, Wait};
use crate::pool::Pool;
use crate::{Cause, Counters, Descriptor, Error, Fallback, IoMethod, StreamOptions, unpoisoned};

/// A read is given up for now after this many interruptions in a row, or after this long.
const MAX_INTERRUPTIONS: u32 = 1000;
const MAX_INTERRUPTED_TIME: Duration = Duration::from_secs(10);
const SMALLEST_SECTOR: usize = 512;

pub(crate) struct SharedReader {
    pub caller: Caller,
    reader: Mutex<Reader>,
}

impl SharedReader {
    pub fn new(caller: Caller, reader: Reader) -> Arc<Self> {
        Arc::new(Self { caller, reader: Mutex::new(reader) })
    }

    pub fn lock(&self) -> MutexGuard<'_, Reader> {
        unpoisoned(self.reader.lock())
    }
}

pub(crate) struct Reader {
    dispatcher: Dispatcher,
    pool: Option<Arc<Pool>>,
    /// By ticket.
    jobs: Vec<Job>,
    /// Requests that the method failed to carry out. The consumer's next call tries them again.
    stalled: Vec<Request>,
    /// Set if reads are to be timed.
    epoch: Option<Instant>,
    counters: Counters,
    direct_refusal: Option<String>,
}

#[derive(Default)]
struct Job {
    /// The bytes of the target that have been read or given up on.
    settled: usize,
    piece_by_piece: bool,
    /// The number of interruptions in a row, and the time of the first.
    interruptions: Option<(u32, Instant)>,
    /// The thread that sent the request again after a ring had cancelled it.
    resent_by: Option<ThreadId>,
    /// Set when it is done. It is empty if it held frames, which have been published.
    target: Option<Target>,
    failures: Vec<Failure>,
    outcome: Outcome,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Outcome {
    /// It was called off, and has no bytes.
    pub was_withdrawn: bool,
    pub waited: bool,
    pub started: Duration,
    pub ended: Duration,
}

/// Bytes that cannot be delivered, as the storage numbers them.
pub(crate) struct Failure {
    pub bytes: Range<u64>,
    pub cause: Arc<Cause>,
}

impl Reader {
    pub fn new(
        options: &StreamOptions,
        pool: Option<Arc<Pool>>,
        caller: Caller,
    ) -> Result<Self, Error> {
        Ok(Self {
            dispatcher: Dispatcher::new(options, caller)?,
            pool,
            jobs: Vec::new(),
            stalled: Vec::new(),
            epoch: options.trace.is_some().then(Instant::now),
            counters: Counters::default(),
            direct_refusal: None,
        })
    }

    pub fn counters(&self) -> Counters {
        let mut counters = self.counters;
        counters.system_calls = self.dispatcher.system_calls();
        counters
    }

    pub fn io_method(&self) -> IoMethod {
        self.dispatcher.in_use
    }

    pub fn fallbacks(&self) -> Vec<Fallback> {
        let direct = self.direct_refusal.clone().map(|reason| Fallback::Direct { reason });
        self.dispatcher.fallbacks.iter().cloned().chain(direct).collect()
    }

    /// Names the method in a failure of it.
    pub fn error(&self, cause: io::Error) -> Error {
        Error::Method { method: self.io_method(), cause }
    }

    pub fn start(&mut self, request: Request) {
        if self.jobs.len() <= request.ticket {
            self.jobs.resize_with(request.ticket + 1, Job::default);
        }
        let outcome = Outcome { started: self.now(), ..Outcome::default() };
        self.jobs[request.ticket] = Job { outcome, ..Job::default() };
        self.dispatcher.submit(request);
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.dispatcher.flush()
    }

    /// Handles completions until `ticket` is done. An error is a failure of the method.
    pub fn drive(&mut self, ticket: Ticket, wait: Wait<'_>) -> Poll<io::Result<()>> {
        while let Some(request) = self.stalled.pop() {
            self.dispatcher.submit(request);
        }
        while self.jobs[ticket].target.is_none() {
            let completed = match (self.dispatcher.reap(None), wait.caller) {
                (Some(completion), _) => Some((completion, false)),
                (None, Caller::Thread) => self.dispatcher.wait(ticket)?,
                (None, Caller::Task) => {
                    self.dispatcher.flush()?;
                    self.jobs[ticket].outcome.waited = true;
                    let Some(completion) = self.dispatcher.reap(Some(wait.waker)) else {
                        return Poll::Pending;
                    };
                    Some((completion, true))
                }
            };
            if let Some((completion, waited)) = completed {
                self.jobs[ticket].outcome.waited |= waited;
                self.complete(completion)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Hands over the results of a read that is done.
    pub fn take(
        &mut self,
        ticket: Ticket,
        target: &mut Target,
        failures: &mut Vec<Failure>,
    ) -> Outcome {
        let job = &mut self.jobs[ticket];
        mem::swap(target, job.target.as_mut().expect("it is done"));
        failures.append(&mut job.failures);
        job.outcome
    }

    /// Calls off the reads on which no work is being done.
    pub fn withdraw_all(&mut self) {
        while let Some(request) = self.stalled.pop().or_else(|| self.dispatcher.withdraw()) {
            let Request { ticket, mut target, .. } = request;
            target.release_frames();
            self.jobs[ticket].target = Some(target);
            self.jobs[ticket].outcome.was_withdrawn = true;
        }
    }

    fn now(&self) -> Duration {
        let now =
            |epoch: Instant| self.dispatcher.virtual_time().unwrap_or_else(|| epoch.elapsed());
        self.epoch.map_or(Duration::ZERO, now)
    }

    fn complete(&mut self, Completion { mut request, result }: Completion) -> io::Result<()> {
        let method_works = match result {
            Ok(bytes) => {
                self.advance(&request, bytes);
                Ok(())
            }
            Err(error) => self.handle_error(&mut request, error),
        };
        let job = &self.jobs[request.ticket];
        if job.settled >= request.len {
            self.conclude(request);
            return Ok(());
        }
        let end = if job.piece_by_piece { request.end_of_piece(job.settled) } else { request.len };
        (request.window, request.urgent) = (job.settled..end, true);
        match method_works {
            Ok(()) => self.dispatcher.submit(request),
            Err(_) => self.stalled.push(request),
        }
        method_works
    }

    fn advance(&mut self, request: &Request, bytes: usize) {
        let job = &mut self.jobs[request.ticket];
        (job.settled, job.interruptions, job.resent_by) = (job.settled + bytes, None, None);
        self.counters.bytes += bytes as u64;
        // Some file systems refuse a direct read that begins inside a sector, even at the end of the
        // file. Others, such as FUSE, stop inside one long before the end. So the length must decide.
        let is_at_end = bytes == 0
            || bytes < request.window.len()
                && !bytes.is_multiple_of(SMALLEST_SECTOR)
                && request.descriptor.is_direct()
                && request.descriptor.ends_by(request.position() + bytes as u64);
        if is_at_end {
            job.give_up(request, request.len, Cause::Truncated);
        }
    }

    /// Decides how to go on after an error. It is returned if the method has failed.
    #[cold]
    fn handle_error(&mut self, request: &mut Request, error: io::Error) -> io::Result<()> {
        use io::ErrorKind::{Interrupted, InvalidData, OutOfMemory, WouldBlock};
        let job = &mut self.jobs[request.ticket];
        let is_transient = matches!(error.kind(), Interrupted | WouldBlock | OutOfMemory)
            || error.raw_os_error() == Some(ECANCELED);
        let used_ring = self.dispatcher.used_ring(request.ticket);
        if used_ring && is_transient {
            // A ring cancels the reads of a thread that has exited, which is harmless. If this thread's
            // own attempt fails too, the ring cannot do its work.
            let thread = thread::current().id();
            if job.resent_by.replace(thread) == Some(thread) {
                job.resent_by = None;
                return self.dispatcher.stop_using_ring(error);
            }
        } else if used_ring {
            request.avoids_ring = true;
        } else if is_transient {
            let (count, since) = job.interruptions.take().unwrap_or((0, Instant::now()));
            if count == MAX_INTERRUPTIONS || since.elapsed() > MAX_INTERRUPTED_TIME {
                return Err(error);
            }
            job.interruptions = Some((count + 1, since));
        } else if leave_direct(&request.descriptor, &error) {
        } else if job.piece_by_piece {
            job.give_up(request, request.window.end, error.into());
        } else if request.descriptor.preference().is_some_and(|it| !it.is_inline())
            && error.kind() != InvalidData
            && error.raw_os_error() != Some(EIO)
        {
            // A remote store that cannot be reached would take as long to fail for each block.
            job.give_up(request, request.len, error.into());
        } else {
            job.piece_by_piece = true;
        }
        Ok(())
    }

    fn conclude(&mut self, Request { ticket, blocks, descriptor, target, .. }: Request) {
        self.counters.reads += 1;
        self.counters.blocks += u64::from(blocks);
        if self.direct_refusal.is_none() {
            self.direct_refusal = descriptor.direct_refusal().map(str::to_owned);
        }
        let ended = self.now();
        let job = &mut self.jobs[ticket];
        job.outcome.ended = ended;
        // The read is done before the storage checks its frames. If that check panics in another
        // stream, the owner must not wait for ever, and dropping `target` frees the frames.
        let (done, mut target) = (job.target.insert(Target::default()), target);
        if let Some(pool) = &self.pool {
            pool.publish(&mut target, &job.failures);
        }
        *done = target;
    }
}

impl Job {
    /// Fails the target's bytes from the last that was read up to `end`.
    fn give_up(&mut self, request: &Request, end: usize, cause: Cause) {
        let bytes = request.span_bytes(&(self.settled..end));
        // Padding that could not be read is no loss.
        if !bytes.is_empty() {
            self.failures.push(Failure { bytes, cause: Arc::new(cause) });
        }
        self.settled = end;
    }
}

/// Turns to buffered reads if `error` is a refusal of direct ones.
fn leave_direct(descriptor: &Descriptor, error: &io::Error) -> bool {
    error.raw_os_error() == Some(EINVAL)
        && descriptor.is_direct()
        && descriptor.give_up_direct(error).is_ok()
}
