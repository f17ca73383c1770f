//! The `io_uring` method.
//!
//! The kernel may write into a request's buffers from the submission of its entry until its
//! completion is posted. During that time the request is stored in a slot, and nothing else
//! accesses it. Only `reap` removes it, when it sees the completion. If a ring is abandoned
//! earlier, the buffers are leaked rather than freed.
//!
//! The ring does not use `IORING_SETUP_SINGLE_ISSUER` or `IORING_SETUP_DEFER_TASKRUN`, because a
//! stream may move between threads, and another stream may finish its reads.

use std::cell::Cell;
use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io, iter, mem, process, thread};

use io_uring::{IoUring, Probe, opcode, squeue, types};
use nix::libc::{EAGAIN, EBUSY, EINTR, EINVAL, EPERM, iovec};
use nix::sys::resource::{Resource, getrlimit};

use super::request::{Completion, Device, Request};
use crate::block::Ticket;

/// How many times a submission is retried, 1 ms apart, while the kernel is short of resources.
const MAX_SUBMIT_RETRIES: u32 = 1000;
/// After this many `EINTR` errors in one call, signals are unlikely to be the cause.
const MAX_INTERRUPTIONS: u32 = 10_000;
/// How many times to check, 1 ms apart, for the last completions of a ring on which
/// `io_uring_enter` fails.
const MAX_FINAL_POLLS: u32 = 200;

/// An io_uring instance. Each request has a tag of type `T`, which is returned with its completion.
pub(super) struct Ring<T> {
    ring: IoUring,
    /// The index of a slot is used as the `user_data` of its submission queue entry.
    slots: Vec<Slot<T>>,
    free: Vec<usize>,
    /// The slots that are waiting for room in the submission queue.
    batch: VecDeque<usize>,
    /// The slots whose entries are in the submission queue, but not yet submitted to the kernel.
    queued: VecDeque<usize>,
    pub system_calls: u64,
}

struct Slot<T> {
    request: Option<(Box<Request>, T)>,
    iovecs: Iovecs,
}

#[derive(Default)]
pub(super) struct Iovecs(pub Vec<iovec>);

// SAFETY: this program never dereferences the pointers. They point only into the buffers of the
// request that is stored with them, which is `Send` and moves together with them.
unsafe impl Send for Iovecs {}

/// Returns the submission queue entry for a request, which points into the request and the iovecs.
/// This is a macro because tokio-uring needs the types of an older version of the io-uring crate.
macro_rules! read_entry {
    ($request:expr, $iovecs:expr) => {{
        let (request, Iovecs(iovecs)): (&mut Request, _) = ($request, $iovecs);
        let file = request.descriptor.file().expect("only files are read through a ring");
        let (fd, position) = (types::Fd(std::os::fd::AsRawFd::as_raw_fd(file)), request.position());
        let mut slices = request.target.slices(request.window.clone()).peekable();
        let first = slices.next().expect("a request is not empty");
        // The casts are safe, because the settings limit a read to less than 4 GiB and 1,024
        // buffers.
        let entry = if slices.peek().is_none() {
            opcode::Read::new(fd, first.as_mut_ptr(), first.len() as u32).offset(position).build()
        } else {
            iovecs.clear();
            iovecs.extend([first].into_iter().chain(slices).map(|slice| nix::libc::iovec {
                iov_len: slice.len(),
                iov_base: slice.as_mut_ptr().cast(),
            }));
            opcode::Readv::new(fd, iovecs.as_ptr(), iovecs.len() as u32).offset(position).build()
        };
        if request.is_offloaded { entry.flags(squeue::Flags::ASYNC) } else { entry }
    }};
}
#[cfg(with_tokio_uring)]
pub(super) use read_entry;

pub(super) fn bytes_read(result: i32) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
}

impl<T> Ring<T> {
    pub fn start(depth: u32) -> io::Result<Self> {
        let ring = IoUring::new(depth.next_power_of_two()).map_err(explain_refusal)?;
        let mut probe = Probe::new();
        match ring.submitter().register_probe(&mut probe) {
            // Kernels before 5.6 reject the probe with `EINVAL`. The probe then stays empty, and
            // the next check fails.
            Err(error) if error.raw_os_error() != Some(EINVAL) => {
                return Err(explain_refusal(error));
            }
            _ => {}
        }
        if !probe.is_supported(opcode::Read::CODE) {
            return Err(io::Error::other("reading with io_uring needs Linux 5.6 or later"));
        }
        // A sandbox may allow `io_uring_setup` and still forbid `io_uring_enter`.
        match ring.submit() {
            Err(error) if error.raw_os_error() != Some(EINTR) => Err(explain_refusal(error)),
            _ => {
                let (slots, free, batch, queued) = Default::default();
                Ok(Self { ring, slots, free, batch, queued, system_calls: 1 })
            }
        }
    }

    /// Returns the number of requests that have been pushed and not yet reaped.
    fn outstanding(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn is_idle(&self) -> bool {
        self.outstanding() == 0
    }

    /// Adds a request to the batch.
    pub fn push(&mut self, request: Box<Request>, tag: T) {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot { request: None, iovecs: Iovecs::default() });
            self.slots.len() - 1
        });
        self.slots[index].request = Some((request, tag));
        self.batch.push_back(index);
    }

    /// Moves requests from the batch into the submission queue, for as long as both that queue and
    /// the completion queue have room.
    fn queue_batch(&mut self) {
        let in_kernel = self.outstanding() - self.batch.len();
        let completion_room = self.ring.params().cq_entries() as usize - in_kernel;
        let mut queue = self.ring.submission();
        let room = completion_room.min(queue.capacity() - queue.len());
        for index in self.batch.drain(..room.min(self.batch.len())) {
            let Slot { request, iovecs } = &mut self.slots[index];
            let (request, _) = request.as_mut().expect("a batched slot has a request");
            let entry = read_entry!(request, iovecs);
            // SAFETY: the slot owns the descriptor, the buffers and the iovecs, and nothing
            // accesses them until the completion with this index is reaped. The buffers and iovecs
            // are on the heap, so they do not move when `slots` grows or `self` moves.
            unsafe { queue.push(&entry.user_data(index as u64)) }
                .expect("the submission queue has room");
            self.queued.push_back(index);
        }
    }

    /// Submits as many requests as there is room for. If `wait` is set, it then blocks until a
    /// completion is ready.
    pub fn enter(&mut self, wait: bool) -> io::Result<()> {
        let (mut refusals, mut interruptions) = (0, 0);
        loop {
            self.queue_batch();
            if self.queued.is_empty() && !(wait && self.ring.completion().is_empty()) {
                return Ok(());
            }
            self.system_calls += 1;
            let entered = self.ring.submit_and_wait(wait.into());
            let submitted = self.queued.len() - self.ring.submission().len();
            self.queued.drain(..submitted);
            let error = match entered {
                Ok(_)
                    if submitted > 0
                        || !self.ring.completion().is_empty() && self.queued.is_empty() =>
                {
                    continue;
                }
                Ok(_) => io::Error::from_raw_os_error(EAGAIN),
                Err(error) => error,
            };
            match error.raw_os_error() {
                Some(EINTR) if interruptions < MAX_INTERRUPTIONS => interruptions += 1,
                Some(EAGAIN | EBUSY) if refusals < MAX_SUBMIT_RETRIES => {
                    refusals += 1;
                    thread::sleep(Duration::from_millis(1));
                }
                _ => return Err(error),
            }
        }
    }

    pub fn reap(&mut self) -> Option<(Completion, T)> {
        let entry = self.ring.completion().next()?;
        let (request, tag) = self.take(entry.user_data() as usize);
        Some((Completion { request, result: bytes_read(entry.result()) }, tag))
    }

    fn take(&mut self, index: usize) -> (Box<Request>, T) {
        self.free.push(index);
        self.slots[index].request.take().expect("the slot is in use")
    }

    /// Takes back a request that is not yet in the submission queue.
    fn withdraw(&mut self) -> Option<(Box<Request>, T)> {
        self.batch.pop_front().map(|index| self.take(index))
    }

    /// Returns all requests of a ring on which `io_uring_enter` fails, so that they can be read in
    /// another way.
    pub fn abandon(mut self) -> Vec<(Box<Request>, T)> {
        // The entries in the submission queue can be taken back. The kernel reads that queue only
        // in `io_uring_enter`, and `drop` does not call it when no request is left.
        self.batch.append(&mut self.queued);
        let mut requests: Vec<_> = iter::from_fn(|| self.withdraw()).collect();
        // The kernel still posts completions whenever the submitting thread makes a system call.
        for _ in 0..MAX_FINAL_POLLS {
            requests.extend(iter::from_fn(|| self.reap()).map(|(done, tag)| (done.request, tag)));
            if self.outstanding() == 0 {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
        self.free.clear();
        for Slot { request, iovecs } in mem::take(&mut self.slots) {
            let Some((mut request, tag)) = request else { continue };
            mem::forget((request.replace_memory(), iovecs));
            requests.push((request, tag));
        }
        requests
    }
}

impl<T> AsFd for Ring<T> {
    /// `poll` reports the descriptor as readable while a completion is ready.
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self.ring` owns the descriptor, and keeps it open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        // Closing a ring does not stop its reads, so wait for them before their buffers are freed.
        while self.withdraw().is_some() {}
        while self.outstanding() > 0 {
            if self.reap().is_none() && self.enter(true).is_err() {
                return mem::forget(mem::take(&mut self.slots));
            }
        }
    }
}

/// Blocking streams use at most this fraction of the process's limit on open files for their rings.
const OPEN_FILES_DIVISOR: u64 = 16;

static OWN_RINGS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The ring of this thread's previous stream. Setting up and closing a ring takes as long as a
    /// few disk reads, which would slow down a short stream.
    static IDLE: Cell<Option<(Ring<()>, Registration)>> = const { Cell::new(None) };
}

/// Counts a ring in [`OWN_RINGS`].
struct Registration {
    process: u32,
}

impl Drop for Registration {
    fn drop(&mut self) {
        OWN_RINGS.fetch_sub(1, Relaxed);
    }
}

/// The ring of a blocking stream.
pub(super) struct OwnRing {
    /// This is `None` only while the value is being dropped.
    ring: Option<(Ring<()>, Registration)>,
    has_failed: bool,
}

impl OwnRing {
    /// Returns `None` if too many streams already have their own rings.
    pub fn start(depth: u32) -> io::Result<Option<Self>> {
        // After a `fork`, the idle ring's memory is shared with the parent process, so the child
        // must not use it.
        let suits = |(idle, registration): &(Ring<()>, Registration)| {
            registration.process == process::id() && idle.ring.params().sq_entries() >= depth
        };
        let ring = match IDLE.try_with(Cell::take).ok().flatten().filter(suits) {
            Some(idle) => idle,
            None => {
                let max_files = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
                let others = OWN_RINGS.fetch_add(1, Relaxed);
                let registration = Registration { process: process::id() };
                if others >= max_files / OPEN_FILES_DIVISOR {
                    return Ok(None);
                }
                (Ring::start(depth)?, registration)
            }
        };
        Ok(Some(Self { ring: Some(ring), has_failed: false }))
    }

    fn ring(&mut self) -> &mut Ring<()> {
        &mut self.ring.as_mut().expect("the ring is removed only on drop").0
    }

    fn enter(&mut self, wait: bool) -> io::Result<()> {
        self.ring().enter(wait).inspect_err(|_| self.has_failed = true)
    }
}

impl Device for OwnRing {
    fn submit(&mut self, request: Box<Request>) {
        self.ring().push(request, ());
    }

    fn flush(&mut self) -> io::Result<()> {
        self.enter(false)
    }

    fn reap(&mut self) -> Option<Completion> {
        self.ring().reap().map(|(completion, ())| completion)
    }

    fn wait(&mut self, wanted: Ticket) -> io::Result<Option<(Completion, bool)>> {
        // Cached data is copied during submission. Submit first without waiting, so that such a
        // read is not counted as a wait.
        let ring = self.ring();
        let oldest = ring.batch.front().and_then(|&index| ring.slots[index].request.as_ref());
        if oldest.is_some_and(|(it, ())| it.ticket == wanted && !it.descriptor.is_direct()) {
            self.enter(false)?;
            if let Some(completion) = self.reap() {
                return Ok(Some((completion, false)));
            }
        }
        self.enter(true)?;
        Ok(Some((self.reap().expect("a completion was waited for"), true)))
    }

    fn withdraw(&mut self) -> Option<Box<Request>> {
        self.ring().withdraw().map(|(request, ())| request)
    }

    fn abandon(mut self: Box<Self>) -> Vec<Box<Request>> {
        let requests = self.ring.take().into_iter().flat_map(|(ring, _)| ring.abandon());
        requests.map(|(request, ())| request).collect()
    }

    fn system_calls(&self) -> u64 {
        self.ring.as_ref().map_or(0, |(ring, _)| ring.system_calls)
    }
}

impl Drop for OwnRing {
    fn drop(&mut self) {
        if let Some((mut ring, registration)) =
            self.ring.take_if(|(ring, _)| ring.is_idle() && !self.has_failed)
        {
            ring.system_calls = 0;
            // If the thread is exiting, this fails, and the ring is closed.
            let _ = IDLE.try_with(|idle| idle.set(Some((ring, registration))));
        }
    }
}

/// Adds the likely cause to an `EPERM` error.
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
