//! The io_uring instance that all async streams share. It is independent of their runtime.
//!
//! One background thread owns one ring for the whole process. Streams put batches of requests into
//! its inbox. The thread posts each completion to the mailbox of the request's stream, which wakes
//! the task. Reads therefore make progress even while their stream is not polled, and dropping a
//! stream never frees memory that the kernel is writing to. The thread exits when no stream has
//! used it for two seconds.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::{io, mem, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::request::{Completion, Device, Mailbox, Request};
use super::uring::Ring;
use crate::block::Ticket;
use crate::unpoisoned;

/// The size of the submission queue. Twice as many reads can be in flight, and further reads wait.
const RING_ENTRIES: u32 = 512;
const IDLE_MILLISECONDS: u16 = 2000;

static CURRENT: Mutex<Option<Arc<Driver>>> = Mutex::new(None);

struct Driver {
    inbox: Mutex<Inbox>,
    wakeup: EventFd,
}

#[derive(Default)]
struct Inbox {
    requests: Vec<(Request, Arc<Mailbox>)>,
    /// Whether the thread is sleeping, and must be woken through the eventfd.
    is_asleep: bool,
    /// This is set when the ring has stopped working.
    failure: Option<Errno>,
}

/// One stream's handle to the shared ring.
pub(super) struct SharedRing {
    driver: Arc<Driver>,
    mailbox: Arc<Mailbox>,
    batch: Vec<Request>,
}

impl SharedRing {
    /// Returns a handle to the ring. It starts the ring and its thread if they are not running.
    pub fn join(mailbox: &Arc<Mailbox>) -> io::Result<Self> {
        let mut current = unpoisoned(CURRENT.lock());
        let driver = match &*current {
            Some(driver) => Arc::clone(driver),
            None => {
                let ring = Ring::start(RING_ENTRIES)?;
                let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
                let driver = Arc::new(Driver { inbox: Mutex::default(), wakeup });
                let own = Arc::clone(&driver);
                thread::Builder::new()
                    .name("readstream-ring".into())
                    .spawn(move || own.run(ring))?;
                Arc::clone(current.insert(driver))
            }
        };
        Ok(Self { driver, mailbox: Arc::clone(mailbox), batch: Vec::new() })
    }
}

impl Driver {
    fn run(self: Arc<Self>, mut ring: Ring<Arc<Mailbox>>) {
        let Err(error) = self.serve(&mut ring) else { return };
        let failure = Errno::from_raw(error.raw_os_error().unwrap_or(nix::libc::EIO));
        unpoisoned(CURRENT.lock()).take();
        let mut inbox = unpoisoned(self.inbox.lock());
        inbox.failure = Some(failure);
        let unsent = mem::take(&mut inbox.requests);
        drop(inbox);
        // Each stream will resubmit its requests, and gets the error when it flushes them.
        for (request, mailbox) in ring.abandon().into_iter().chain(unsent) {
            mailbox.post(Completion { request, result: Err(Errno::ECANCELED.into()) });
        }
    }

    fn serve(self: &Arc<Self>, ring: &mut Ring<Arc<Mailbox>>) -> io::Result<()> {
        let mut arrived = Vec::new();
        loop {
            while let Some((completion, mailbox)) = ring.reap() {
                mailbox.post(completion);
            }
            let mut inbox = unpoisoned(self.inbox.lock());
            mem::swap(&mut inbox.requests, &mut arrived);
            let may_sleep = arrived.is_empty();
            inbox.is_asleep = may_sleep;
            drop(inbox);
            arrived.drain(..).for_each(|(request, mailbox)| ring.push(request, mailbox));
            ring.enter(false)?;
            if may_sleep && !self.sleep(ring)? && ring.outstanding() == 0 {
                // A count of 2 means that only this thread and `CURRENT` refer to the driver. The
                // lock prevents a new stream from joining.
                let mut current = unpoisoned(CURRENT.lock());
                if Arc::strong_count(self) == 2 {
                    *current = None;
                    return Ok(());
                }
            }
        }
    }

    /// Sleeps until there is a completion or a request. Returns false after the idle timeout.
    fn sleep(&self, ring: &Ring<Arc<Mailbox>>) -> io::Result<bool> {
        let mut sources =
            [ring.as_fd(), self.wakeup.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        let is_woken = match poll(&mut sources, IDLE_MILLISECONDS) {
            Err(Errno::EINTR) => true,
            ready => ready? > 0,
        };
        unpoisoned(self.inbox.lock()).is_asleep = false;
        if sources[1].any() == Some(true) {
            self.wakeup.read()?;
        }
        Ok(is_woken)
    }
}

impl Device for SharedRing {
    fn submit(&mut self, request: Request) {
        self.batch.push(request);
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let mut inbox = unpoisoned(self.driver.inbox.lock());
        if let Some(failure) = inbox.failure {
            return Err(failure.into());
        }
        inbox.requests.extend(self.batch.drain(..).map(|it| (it, Arc::clone(&self.mailbox))));
        let is_asleep = mem::take(&mut inbox.is_asleep);
        drop(inbox);
        if is_asleep {
            self.driver.wakeup.write(1)?;
        }
        Ok(())
    }

    /// Returns nothing, because completions arrive in the stream's mailbox.
    fn reap(&mut self) -> Option<Completion> {
        None
    }

    fn wait(&mut self, _: Ticket) -> io::Result<(Completion, bool)> {
        unreachable!("a task does not wait by blocking")
    }

    fn withdraw(&mut self) -> Option<Request> {
        self.batch.pop()
    }

    fn abandon(self: Box<Self>) -> Vec<Request> {
        self.batch
    }

    /// The thread's system calls serve all streams, so they are not counted for any of them.
    fn system_calls(&self) -> u64 {
        0
    }
}
