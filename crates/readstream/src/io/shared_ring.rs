//! The io_uring of async streams, which needs nothing from their runtime.
//!
//! One background thread owns one ring for the whole process. Streams leave batches of requests for
//! it, and it posts each completion to its stream's mailbox, which wakes the task. So reads make
//! progress whether or not their stream is polled, and dropping a stream takes nothing away from the
//! kernel. The thread ends when no stream has used it for two seconds.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::{io, mem, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::mailbox::Mailbox;
use super::uring::Ring;
use super::{Completion, Device, Request, Ticket};
use crate::unpoisoned;

/// Twice as many reads can be in flight. Further ones wait for their turn.
const RING_ENTRIES: u32 = 512;
const IDLE_MILLISECONDS: u16 = 2000;

static CURRENT: Mutex<Option<Arc<Driver>>> = Mutex::new(None);

struct Driver {
    inbox: Mutex<Inbox>,
    doorbell: EventFd,
}

#[derive(Default)]
struct Inbox {
    requests: Vec<(Request, Arc<Mailbox>)>,
    /// The thread has to be woken by the doorbell.
    is_asleep: bool,
    /// Why the ring has stopped working.
    failure: Option<Errno>,
}

/// One stream's use of the ring.
pub(super) struct SharedRing {
    driver: Arc<Driver>,
    mailbox: Arc<Mailbox>,
    batch: Vec<Request>,
}

impl SharedRing {
    /// Starts the ring and its thread, unless they are running.
    pub fn join(mailbox: &Arc<Mailbox>) -> io::Result<Self> {
        let mut current = unpoisoned(CURRENT.lock());
        let driver = match &*current {
            Some(driver) => Arc::clone(driver),
            None => {
                let ring = Ring::start(RING_ENTRIES)?;
                let doorbell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
                let driver = Arc::new(Driver { inbox: Mutex::default(), doorbell });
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
        // Each stream sends its request again, and learns of the failure when it flushes.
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
                // Only this thread and `CURRENT` hold the driver, and the lock keeps streams from joining.
                let mut current = unpoisoned(CURRENT.lock());
                if Arc::strong_count(self) == 2 {
                    *current = None;
                    return Ok(());
                }
            }
        }
    }

    /// Sleeps until there is a completion or a request. `false` if the idle time has passed.
    fn sleep(&self, ring: &Ring<Arc<Mailbox>>) -> io::Result<bool> {
        let mut sources =
            [ring.as_fd(), self.doorbell.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        let is_woken = match poll(&mut sources, IDLE_MILLISECONDS) {
            Err(Errno::EINTR) => true,
            ready => ready? > 0,
        };
        unpoisoned(self.inbox.lock()).is_asleep = false;
        if sources[1].any() == Some(true) {
            self.doorbell.read()?;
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
            self.driver.doorbell.write(1)?;
        }
        Ok(())
    }

    /// Completions arrive in the mailbox.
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

    /// The thread's calls serve all streams, so none is charged with them.
    fn system_calls(&self) -> u64 {
        0
    }
}
