//! Retries and splits reads until each byte has been read or has failed. This works in the same way
//! for all I/O methods.
//!
//! | Result of a request | Action |
//! |---|---|
//! | fewer bytes than requested | Read the rest, as `WaitReadBuffers` does in PostgreSQL. |
//! | 0 bytes | The rest fails, because the file is truncated. |
//! | any error from a ring | Retry, finally with `preadv`. A fault of io_uring itself must never be blamed on a block. |
//! | `EINTR`, `EAGAIN` or `ENOMEM` from a file | Retry. If the error persists, the I/O method has failed, not the block. |
//! | `O_DIRECT` is refused | Retry as a buffered read. |
//! | any other error | Read block by block. Only the blocks that fail again are reported. |
//!
//! The frames of a read into the pool are published by whichever stream handles the completion. A
//! stream that needs a frame that another stream is reading locks that stream's reader and finishes
//! the read, so an idle stream never blocks the others. This cannot deadlock: no thread locks two
//! readers, and a thread that has locked a reader waits only for the disk or for a pool lock that
//! is held briefly.

#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use nix::libc::{ECANCELED, EINVAL, EIO};

use super::dispatch::Dispatcher;
use super::request::{Completion, ReadTarget, Request, is_transient};
use crate::block::Ticket;
use crate::error::FailedRange;
use crate::pool::{Claimant, Frame, FrameStatus, Pool};
use crate::wait::{Caller, Wait};
use crate::{Cause, Counters, Descriptor, Error, Fallback, IoMethod, StreamOptions, unpoisoned};

/// The I/O method is considered to have failed after this many consecutive transient errors, or
/// when they have lasted for `MAX_INTERRUPTED_TIME`.
const MAX_INTERRUPTIONS: u32 = 1000;
const MAX_INTERRUPTED_TIME: Duration = Duration::from_secs(10);
const MIN_SECTOR_SIZE: usize = 512;

pub(crate) struct SharedReader {
    /// The kind of stream that may finish this one's reads. Only its own runtime can finish those on
    /// tokio-uring, and that might not be running.
    helpers: Option<Caller>,
    reader: Mutex<Reader>,
}

impl SharedReader {
    pub fn new(
        options: &StreamOptions,
        pool: Option<Arc<Pool>>,
        caller: Caller,
    ) -> Result<Arc<Self>, Error> {
        let helpers = (caller == Caller::Thread || !options.tokio_uring).then_some(caller);
        Ok(Arc::new(Self { helpers, reader: Mutex::new(Reader::new(options, pool, caller)?) }))
    }

    pub fn lock(&self) -> MutexGuard<'_, Reader> {
        unpoisoned(self.reader.lock())
    }
}

impl Claimant for SharedReader {
    fn finish_read_of(&self, frame: &Frame, wait: Wait<'_>) -> Poll<bool> {
        // Both streams must be of the same kind. A task must not block on a thread's read. A thread
        // must not block on a task's read, because it might be the thread that has to run the task.
        if self.helpers != Some(wait.caller) {
            return Poll::Ready(false);
        }
        let mut reader = self.lock();
        match frame.status() {
            FrameStatus::Reading(still, ticket) if ptr::addr_eq(still.as_ptr(), self) => {
                reader.drive(ticket, wait).map(|driven| driven.is_ok())
            }
            _ => Poll::Ready(true),
        }
    }
}

pub(crate) struct Reader {
    dispatcher: Dispatcher,
    pool: Option<Arc<Pool>>,
    /// The state of each read, indexed by ticket.
    reads: Vec<ReadProgress>,
    /// Requests that the I/O method failed to carry out. The consumer's next call retries them.
    stalled: Vec<Box<Request>>,
    /// The time at which the stream was opened. It is set only if reads are timed for a trace.
    epoch: Option<Instant>,
    counters: Counters,
    direct_refusal: Option<String>,
    /// The I/O method of the last request that failed, if its error has not been reported yet.
    failed_method: Option<IoMethod>,
}

#[derive(Default)]
struct ReadProgress {
    /// The number of bytes at the start of the target that have been read or have failed.
    done_bytes: usize,
    piece_by_piece: bool,
    /// The number of consecutive transient errors, and the time of the first one.
    interruptions: Option<(u32, Instant)>,
    /// The thread that resubmitted the request after a ring had cancelled it.
    resent_by: Option<ThreadId>,
    /// This is set when the read is done. For a read into frames it is empty, because the frames
    /// have been published.
    target: Option<ReadTarget>,
    failures: Vec<FailedRange>,
    outcome: ReadOutcome,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ReadOutcome {
    /// Whether the read was cancelled before it was submitted, so that it has no bytes.
    pub was_withdrawn: bool,
    pub waited: bool,
    pub started: Duration,
    pub ended: Duration,
}

impl Reader {
    fn new(
        options: &StreamOptions,
        pool: Option<Arc<Pool>>,
        caller: Caller,
    ) -> Result<Self, Error> {
        Ok(Self {
            dispatcher: Dispatcher::new(options, caller)?,
            pool,
            reads: Vec::new(),
            stalled: Vec::new(),
            epoch: options.trace.is_some().then(Instant::now),
            counters: Counters::default(),
            direct_refusal: None,
            failed_method: None,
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

    /// Wraps a failure of the I/O method in an [`Error`] that names the method.
    pub fn error(&mut self, cause: io::Error) -> Error {
        Error::Method { method: self.failed_method.take().unwrap_or(self.io_method()), cause }
    }

    pub fn start(&mut self, request: Request) {
        // A request is moved a dozen times, so boxing it is cheaper.
        let request = Box::new(request);
        if self.reads.len() <= request.ticket {
            self.reads.resize_with(request.ticket + 1, ReadProgress::default);
        }
        let outcome = ReadOutcome { started: self.now(), ..ReadOutcome::default() };
        self.reads[request.ticket] = ReadProgress { outcome, ..ReadProgress::default() };
        self.dispatcher.submit(request);
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.dispatcher.flush()
    }

    /// Handles completions until the read `ticket` is done. An error means that the I/O method has
    /// failed.
    pub fn drive(&mut self, ticket: Ticket, wait: Wait<'_>) -> Poll<io::Result<()>> {
        while let Some(request) = self.stalled.pop() {
            self.dispatcher.submit(request);
        }
        while self.reads[ticket].target.is_none() {
            let completed = match (self.dispatcher.reap(None), wait.caller) {
                (Some(completion), _) => Some((completion, false)),
                (None, Caller::Thread) => self.dispatcher.wait(ticket)?,
                (None, Caller::Task) => {
                    self.dispatcher.flush()?;
                    let Some(completion) = self.dispatcher.reap(Some(wait.waker)) else {
                        self.reads[ticket].outcome.waited = true;
                        return Poll::Pending;
                    };
                    Some((completion, false))
                }
            };
            if let Some((completion, waited)) = completed {
                self.reads[ticket].outcome.waited |= waited;
                self.complete(completion)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Moves the buffers and failures of a read that is done to the caller.
    pub fn take(
        &mut self,
        ticket: Ticket,
        target: &mut ReadTarget,
        failures: &mut Vec<FailedRange>,
    ) -> ReadOutcome {
        let read = &mut self.reads[ticket];
        mem::swap(target, read.target.as_mut().expect("the read is done"));
        failures.append(&mut read.failures);
        read.outcome
    }

    /// Cancels the reads that are not submitted at the moment.
    pub fn withdraw_all(&mut self) {
        let withdrawn = self.dispatcher.withdraw_all();
        for request in self.stalled.drain(..).chain(withdrawn) {
            let Request { ticket, mut target, .. } = *request;
            self.dispatcher.note_done(ticket);
            target.release_frames();
            self.reads[ticket].target = Some(target);
            self.reads[ticket].outcome.was_withdrawn = true;
        }
        // Another stream may be waiting for one of the frames.
        self.dispatcher.wake();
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
        let read = &self.reads[request.ticket];
        if read.done_bytes >= request.len {
            self.finish_read(*request);
            return Ok(());
        }
        let end =
            if read.piece_by_piece { request.end_of_piece(read.done_bytes) } else { request.len };
        (request.window, request.urgent) = (read.done_bytes..end, true);
        match method_works {
            Ok(()) => self.dispatcher.submit(request),
            Err(_) => self.stalled.push(request),
        }
        method_works
    }

    fn advance(&mut self, request: &Request, bytes: usize) {
        let read = &mut self.reads[request.ticket];
        (read.done_bytes, read.interruptions, read.resent_by) =
            (read.done_bytes + bytes, None, None);
        self.counters.bytes += bytes as u64;
        // A direct read that stops inside a sector has usually reached the end of the file. Reading
        // on would not confirm that, because some file systems refuse an unaligned direct read even
        // at the end. But FUSE also stops inside a sector long before the end, so the size of the
        // file has to decide.
        let is_at_end = bytes == 0
            || bytes < request.window.len()
                && !bytes.is_multiple_of(MIN_SECTOR_SIZE)
                && request.descriptor.is_direct()
                && request.descriptor.ends_at_or_before(request.position() + bytes as u64);
        if is_at_end {
            read.give_up(request, request.len, Cause::Truncated);
        }
    }

    /// Decides how to continue after an error. Returns the error if the I/O method has failed.
    #[cold]
    fn handle_error(&mut self, request: &mut Request, error: io::Error) -> io::Result<()> {
        let read = &mut self.reads[request.ticket];
        if let Some(backend) = request.descriptor.backend_limits()
            && self.dispatcher.asked_backend(request)
        {
            // If a remote store is unreachable or busy, each block would wait for the same timeout
            // again. So read block by block only if the error is about the data.
            let may_be_local = error.kind() == io::ErrorKind::InvalidData
                || error.raw_os_error() == Some(EIO)
                || backend.is_inline && !is_transient(&error);
            match (may_be_local, read.piece_by_piece) {
                (true, false) => read.piece_by_piece = true,
                (true, true) => read.give_up(request, request.window.end, error.into()),
                (false, _) => read.give_up(request, request.len, error.into()),
            }
            return Ok(());
        }
        let is_transient = is_transient(&error) || error.raw_os_error() == Some(ECANCELED);
        let method = self.dispatcher.method_of(request.ticket);
        let used_ring = method == IoMethod::IoUring;
        if used_ring && is_transient {
            // io_uring cancels the reads of a thread that has exited, and a retry solves that. If
            // the retry by this thread fails too, the ring does not work.
            let thread = thread::current().id();
            if read.resent_by.replace(thread) == Some(thread) {
                read.resent_by = None;
                return self.dispatcher.stop_using_ring(error);
            }
        } else if used_ring {
            request.avoids_ring = true;
        } else if is_transient {
            let (count, since) = read.interruptions.take().unwrap_or((0, Instant::now()));
            if count == MAX_INTERRUPTIONS || since.elapsed() > MAX_INTERRUPTED_TIME {
                self.failed_method = Some(method);
                return Err(error);
            }
            read.interruptions = Some((count + 1, since));
        } else if switch_to_buffered(&request.descriptor, &error) {
        } else if read.piece_by_piece {
            read.give_up(request, request.window.end, error.into());
        } else {
            read.piece_by_piece = true;
        }
        Ok(())
    }

    fn finish_read(&mut self, Request { ticket, blocks, descriptor, target, .. }: Request) {
        self.dispatcher.note_done(ticket);
        self.counters.reads += 1;
        self.counters.blocks += u64::from(blocks);
        if self.direct_refusal.is_none() {
            self.direct_refusal = descriptor.direct_refusal().map(str::to_owned);
        }
        let ended = self.now();
        let read = &mut self.reads[ticket];
        read.outcome.ended = ended;
        // Mark the read as done before the storage prepares its frames. If that panics while
        // another stream runs this code, the owner of the read must not wait forever. Dropping
        // `target` then releases the frames.
        let (done, mut target) = (read.target.insert(ReadTarget::default()), target);
        if let Some(pool) = &self.pool {
            pool.publish(&mut target, &read.failures);
        }
        *done = target;
    }
}

impl ReadProgress {
    /// Marks the target's bytes from `done_bytes` up to `end` as failed.
    fn give_up(&mut self, request: &Request, end: usize, cause: Cause) {
        let bytes = request.span_bytes(&(self.done_bytes..end));
        // The range is empty if only padding could not be read, which is not a failure.
        if !bytes.is_empty() {
            self.failures.push(FailedRange { bytes, cause: Arc::new(cause) });
        }
        self.done_bytes = end;
    }
}

/// Switches to buffered reads if `error` means that direct reads are refused. Returns whether it
/// did.
fn switch_to_buffered(descriptor: &Descriptor, error: &io::Error) -> bool {
    error.raw_os_error() == Some(EINVAL)
        && descriptor.is_direct()
        && descriptor.give_up_direct(error).is_ok()
}
