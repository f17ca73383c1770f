//! io_uring.
//!
//! The kernel writes into a request's buffers from the moment its entry is submitted until its
//! completion is posted. For all that time the request lies in a slot, where nothing touches it.
//! Only `reap` takes it out, on seeing that completion; `drop` reaps all, or leaks.
//!
//! The ring is set up without `SINGLE_ISSUER` and `DEFER_TASKRUN`: a stream may move between
//! threads, and another stream may finish its reads.

use std::os::fd::AsRawFd;
use std::task::Waker;
use std::time::Duration;
use std::{fs, io, mem, thread};

use io_uring::{IoUring, Probe, opcode, types};
use nix::libc::{EAGAIN, EBUSY, EINTR, EINVAL, EPERM, iovec};

use super::shortcut::Shortcut;
use super::{Completion, Method, Request, Ticket};

/// How often, a millisecond apart, to offer a batch to a kernel that is short of memory.
const SUBMIT_ATTEMPTS: u32 = 1000;

pub(super) struct UringMethod {
    ring: IoUring,
    /// By ticket.
    slots: Vec<Slot>,
    /// Requests in slots.
    outstanding: usize,
    /// Requests that wait for room in the submission queue.
    batch: Vec<Ticket>,
    shortcut: Shortcut,
    /// Until the shortcut first misses, reads go that way, which is 2% faster than through the ring.
    expects_cached: bool,
    system_calls: u64,
}

#[derive(Default)]
struct Slot {
    request: Option<Request>,
    iovecs: Vec<iovec>,
}

// SAFETY: the pointers in `iovecs` are never dereferenced by this program, and lead only into the
// buffers of `request`, which is `Send` and moves with them.
unsafe impl Send for Slot {}

impl UringMethod {
    pub fn start(depth: u32, expects_cached: bool) -> io::Result<Self> {
        let ring = IoUring::new(depth.next_power_of_two()).map_err(explain_refusal)?;
        let mut probe = Probe::new();
        match ring.submitter().register_probe(&mut probe) {
            // Kernels before 5.6 do not know the probe, which then stays empty.
            Err(error) if error.raw_os_error() != Some(EINVAL) => {
                return Err(explain_refusal(error));
            }
            _ => {}
        }
        if !probe.is_supported(opcode::Read::CODE) {
            return Err(io::Error::other("this kernel's io_uring cannot read (Linux 5.6 can)"));
        }
        // A sandbox may allow the set-up and forbid the use.
        match ring.submit() {
            Err(error) if error.raw_os_error() != Some(EINTR) => Err(explain_refusal(error)),
            _ => Ok(Self {
                ring,
                slots: Vec::new(),
                outstanding: 0,
                batch: Vec::new(),
                shortcut: Shortcut::default(),
                expects_cached,
                system_calls: 1,
            }),
        }
    }

    /// Moves as much of the batch as fits into the submission queue.
    fn queue_batch(&mut self) {
        let mut queue = self.ring.submission();
        let room = queue.capacity() - queue.len();
        for ticket in self.batch.drain(..room.min(self.batch.len())) {
            let Slot { request, iovecs } = &mut self.slots[ticket];
            let request = request.as_mut().expect("a batched ticket has a request");
            let fd = types::Fd(request.descriptor.file().as_raw_fd());
            let position = request.position();
            iovecs.clear();
            iovecs.extend(
                request.slices().map(|slice| iovec {
                    iov_len: slice.len(),
                    iov_base: slice.as_mut_ptr().cast(),
                }),
            );
            // The settings keep a read below 4 GiB and 1,024 buffers.
            let entry = match &iovecs[..] {
                [one] => opcode::Read::new(fd, one.iov_base.cast(), one.iov_len as u32)
                    .offset(position)
                    .build(),
                many => opcode::Readv::new(fd, many.as_ptr(), many.len() as u32)
                    .offset(position)
                    .build(),
            };
            // SAFETY: the slot owns the descriptor, the buffers and the iovecs, and keeps them
            // untouched until the completion with this ticket is reaped. Buffers and iovecs are on
            // the heap, so they stay in place when `slots` grows or `self` moves.
            unsafe { queue.push(&entry.user_data(ticket as u64)) }.expect("room was measured");
        }
    }

    /// Submits everything, and waits until `completions` are ready or a signal arrives.
    fn enter(&mut self, completions: usize) -> io::Result<()> {
        let mut refusals = 0;
        loop {
            self.queue_batch();
            self.system_calls += 1;
            let entered = self.ring.submit_and_wait(completions);
            let progress = match entered {
                Ok(submitted) => submitted > 0,
                Err(error) if matches!(error.raw_os_error(), Some(EINTR)) => true,
                Err(error) if matches!(error.raw_os_error(), Some(EAGAIN | EBUSY)) => false,
                Err(error) => return Err(error),
            };
            if self.batch.is_empty() && self.ring.submission().is_empty() {
                return Ok(());
            }
            if !progress {
                refusals += 1;
                if refusals == SUBMIT_ATTEMPTS {
                    return Err(io::Error::from_raw_os_error(EAGAIN));
                }
                thread::sleep(Duration::from_millis(1));
            }
        }
    }

    fn wait_for_any(&mut self) -> io::Result<Completion> {
        loop {
            if let Some(completion) = self.reap(None) {
                return Ok(completion);
            }
            self.enter(1)?;
        }
    }
}

impl Method for UringMethod {
    fn submit(&mut self, mut request: Request) {
        if self.expects_cached {
            let Some(miss) = self.shortcut.attempt(request) else { return };
            (request, self.expects_cached) = (miss, false);
        }
        let ticket = request.ticket;
        if self.slots.len() <= ticket {
            self.slots.resize_with(ticket + 1, Slot::default);
        }
        // Replacing a request would free memory that the kernel may be writing.
        assert!(self.slots[ticket].request.is_none(), "ticket {ticket} is in flight");
        self.slots[ticket].request = Some(request);
        self.outstanding += 1;
        self.batch.push(ticket);
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.batch.is_empty() { Ok(()) } else { self.enter(0) }
    }

    fn reap(&mut self, _: Option<&Waker>) -> Option<Completion> {
        let Some(entry) = self.ring.completion().next() else { return self.shortcut.reap() };
        let request = self.slots[entry.user_data() as usize].request.take();
        self.outstanding -= 1;
        let result = usize::try_from(entry.result())
            .map_err(|_| io::Error::from_raw_os_error(-entry.result()));
        Some(Completion { request: request.expect("one completion for each entry"), result })
    }

    fn wait(&mut self, wanted: Ticket) -> io::Result<(Completion, bool)> {
        // Cached data is copied during submission, which is no wait.
        if self.batch.contains(&wanted) {
            self.enter(0)?;
            if let Some(completion) = self.reap(None) {
                return Ok((completion, false));
            }
        }
        Ok((self.wait_for_any()?, true))
    }

    fn withdraw(&mut self) -> Option<Request> {
        // The kernel has not heard of what is still in the batch.
        let request = self.slots[self.batch.pop()?].request.take();
        self.outstanding -= 1;
        request
    }

    fn system_calls(&self) -> u64 {
        self.system_calls + self.shortcut.system_calls
    }
}

impl Drop for UringMethod {
    fn drop(&mut self) {
        // Closing a ring does not stop its reads.
        while self.outstanding > 0 {
            if self.wait_for_any().is_err() {
                return mem::forget(mem::take(&mut self.slots));
            }
        }
    }
}

fn explain_refusal(error: io::Error) -> io::Error {
    if error.raw_os_error() != Some(EPERM) {
        return error;
    }
    let setting = fs::read_to_string("/proc/sys/kernel/io_uring_disabled").unwrap_or_default();
    let reason = match setting.trim() {
        "" | "0" => "a seccomp profile, such as Docker's, may forbid it".to_owned(),
        value => format!("the sysctl kernel.io_uring_disabled is {value}"),
    };
    io::Error::new(error.kind(), format!("{error}; {reason}"))
}
