//! The rings that streams share. Async streams use them under any runtime, and so do blocking
//! streams that cannot have a ring of their own.
//!
//! Each calling thread is assigned one ring, and submits to it itself. Each ring has a background
//! thread, which only posts the completions to the streams' mailboxes and so wakes their tasks.
//! Reads therefore finish even while their stream is not polled, and dropping a stream never frees
//! memory that the kernel is writing to. A ring is closed when no stream has used it for two seconds.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::{io, iter, mem, process};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

use super::mailbox::Mailbox;
use super::request::{Completion, Device, Request};
use super::uring::Ring;
use crate::{threads, unpoisoned};

/// The size of a submission queue. Twice as many reads can be in flight, and further reads wait.
const RING_ENTRIES: u32 = 512;
const IDLE_MILLISECONDS: u16 = 2000;
/// If there are more calling threads than this, several use the same ring.
const MAX_RINGS: usize = 64;

static DRIVERS: [Mutex<Option<Arc<Driver>>>; MAX_RINGS] = [const { Mutex::new(None) }; MAX_RINGS];
static THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static INDEX: usize = THREADS.fetch_add(1, Ordering::Relaxed) % MAX_RINGS;
}

struct Driver {
    index: usize,
    process: u32,
    /// The ring, or the error with which it stopped working.
    ring: Mutex<Result<Ring<Arc<Mailbox>>, Errno>>,
}

/// One stream's handle to a shared ring.
pub(super) struct SharedRing {
    driver: Arc<Driver>,
    mailbox: Arc<Mailbox>,
    batch: Vec<Box<Request>>,
    system_calls: u64,
}

impl SharedRing {
    /// Returns a handle to this thread's ring, and starts the ring if it is not running.
    pub fn join(mailbox: &Arc<Mailbox>) -> io::Result<Self> {
        let index = INDEX.with(|index| *index);
        let mut current = unpoisoned(DRIVERS[index].lock());
        // After a `fork`, the ring and its reads still belong to the parent process.
        mem::forget(current.take_if(|driver| driver.process != process::id()));
        let driver = match &*current {
            Some(driver) => Arc::clone(driver),
            None => {
                let ring = Ring::start(RING_ENTRIES)?;
                // The thread waits without the lock, so it needs a descriptor of its own.
                let descriptor = ring.as_fd().try_clone_to_owned()?;
                let driver =
                    Arc::new(Driver { index, process: process::id(), ring: Mutex::new(Ok(ring)) });
                let own = Arc::clone(&driver);
                threads::spawn(move || own.serve(&descriptor))?;
                Arc::clone(current.insert(driver))
            }
        };
        Ok(Self { driver, mailbox: Arc::clone(mailbox), batch: Vec::new(), system_calls: 0 })
    }
}

impl Driver {
    fn serve(self: Arc<Self>, descriptor: &OwnedFd) {
        loop {
            let mut sources = [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)];
            let is_idle = poll(&mut sources, IDLE_MILLISECONDS) == Ok(0);
            if self.exchange(iter::empty()).is_err() {
                return;
            }
            if is_idle && unpoisoned(self.ring.lock()).as_ref().is_ok_and(Ring::is_idle) {
                // A count of 2 means that only this thread and `DRIVERS` refer to the driver. The
                // lock prevents a new stream from joining.
                let mut current = unpoisoned(DRIVERS[self.index].lock());
                if current.take_if(|_| Arc::strong_count(&self) == 2).is_some() {
                    return;
                }
            }
        }
    }

    /// Submits requests, and posts the completions that are ready. Returns the number of system
    /// calls. If the ring had already failed, this takes nothing from `requests`.
    fn exchange(
        &self,
        requests: impl Iterator<Item = (Box<Request>, Arc<Mailbox>)>,
    ) -> io::Result<u64> {
        let mut guard = unpoisoned(self.ring.lock());
        let ring = guard.as_mut().map_err(|failure| *failure)?;
        requests.for_each(|(request, mailbox)| ring.push(request, mailbox));
        let (calls_before, mut done) = (ring.system_calls, Vec::new());
        // Each completion makes room for a request that had to wait.
        let entered = loop {
            let (entered, known) = (ring.enter(false), done.len());
            done.extend(iter::from_fn(|| ring.reap()));
            if entered.is_err() || done.len() == known {
                break entered;
            }
        };
        let calls = ring.system_calls - calls_before;
        if let Err(error) = &entered {
            let failure = Errno::from_raw(error.raw_os_error().unwrap_or(nix::libc::EIO));
            unpoisoned(DRIVERS[self.index].lock()).take();
            // Each stream will resubmit its requests, and gets the error when it flushes them.
            let lost = mem::replace(&mut *guard, Err(failure)).into_iter().flat_map(Ring::abandon);
            let cancelled = |request| Completion { request, result: Err(Errno::ECANCELED.into()) };
            done.extend(lost.map(|(request, mailbox)| (cancelled(request), mailbox)));
        }
        drop(guard);
        done.into_iter().for_each(|(completion, mailbox)| mailbox.post(completion));
        entered.map(|()| calls)
    }
}

impl Device for SharedRing {
    fn submit(&mut self, request: Box<Request>) {
        self.batch.push(request);
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.batch.is_empty() {
            let requests = self.batch.extract_if(.., |_| true);
            self.system_calls +=
                self.driver.exchange(requests.map(|it| (it, Arc::clone(&self.mailbox))))?;
        }
        Ok(())
    }

    fn withdraw(&mut self) -> Option<Box<Request>> {
        self.batch.pop()
    }

    fn system_calls(&self) -> u64 {
        self.system_calls
    }
}
