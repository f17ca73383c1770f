//! Chooses a way to carry out each request.
//!
//! | The request is for | It goes to |
//! |---|---|
//! | anything, on a simulated disk | that disk |
//! | a backend of depth 1 | the consumer's thread, at once |
//! | another backend | worker threads, unless the method is `sync` |
//! | a file, if the kernel has its bytes cached | the consumer's thread, at once, by `RWF_NOWAIT` |
//! | a file | the ring, if there is one and it suits the file; otherwise the *plain* method, `sync` or `worker` |
//!
//! `auto` starts without a ring, unless the stream is a full scan, and takes one when enough reads
//! overlap. If the ring is refused or stops working, the plain method takes over.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use std::{io, iter};

use super::mailbox::Mailbox;
use super::sync::SyncReads;
use super::{Caller, Completion, Device, IoMethod, Request, Ticket, Workers};
use crate::{Caching, Descriptor, Error, Fallback, StreamOptions};

/// The buffered misses that `auto` leaves to the kernel's own overlapping. With a ring from the first
/// miss, a cold index scan of ten rows was a fifth slower than one without look-ahead.
const MISSES_BEFORE_RING: u32 = 64;

pub(super) struct Dispatcher {
    caller: Caller,
    /// The method that the user asked for, and the one to report as being in use.
    requested: IoMethod,
    pub in_use: IoMethod,
    /// `Sync` or `Worker`: the method for files that do not go through a ring.
    plain: IoMethod,
    ring: RingUse,
    /// Whether to try the kernel's cache first.
    tries_cache: bool,
    sequential: bool,
    concurrency: u32,
    workers: Option<Workers>,

    device: Option<Box<dyn Device>>,
    sync: SyncReads,
    /// For the completions from worker threads and from the ring that tasks share.
    mailbox: Option<Arc<Mailbox>>,
    /// Requests that were carried out at once.
    done: VecDeque<Completion>,
    /// By ticket: where the request went last.
    routes: Vec<Route>,
    system_calls: u64,
    pub fallbacks: Vec<Fallback>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RingUse {
    /// A ring may be started after this many more misses.
    Later(u32),
    Running,
    /// No new request goes to a ring.
    Never,
    /// The device is a simulated disk, which takes every request.
    Simulated,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    AtOnce,
    Sync,
    Workers,
    Device,
}

impl Dispatcher {
    pub fn new(options: &StreamOptions, caller: Caller) -> Result<Self, Error> {
        let (requested, is_direct) = (options.io_method, options.caching == Caching::Direct);
        let refusal = |cause| Error::Method { method: requested, cause };
        if caller == Caller::Task
            && (requested == IoMethod::Sync || options.simulated_disk.is_some())
        {
            let reason = "an async stream reads only by worker or io_uring, on a real disk";
            return Err(refusal(io::Error::new(io::ErrorKind::Unsupported, reason)));
        }
        let plain = match requested {
            IoMethod::Sync | IoMethod::Worker => requested,
            // Advice cannot make direct reads overlap.
            _ if caller == Caller::Task || is_direct => IoMethod::Worker,
            _ => IoMethod::Sync,
        };
        let mut new = Self {
            caller,
            requested,
            in_use: requested,
            plain,
            ring: RingUse::Never,
            tries_cache: caller == Caller::Task
                || matches!(requested, IoMethod::Auto | IoMethod::Worker),
            sequential: options.sequential,
            concurrency: options.concurrency(),
            workers: options.workers.clone(),
            device: None,
            sync: SyncReads::default(),
            mailbox: None,
            done: VecDeque::new(),
            routes: Vec::new(),
            system_calls: 0,
            fallbacks: Vec::new(),
        };
        match (requested, caller) {
            _ if options.simulated_disk.is_some() => {
                new.device = options.simulated_disk.as_ref().map(|disk| disk.attach());
                new.ring = RingUse::Simulated;
            }
            (IoMethod::Sync, _) => {}
            (IoMethod::Worker, _) => new.file_workers().ensure_thread().map_err(refusal)?,
            (IoMethod::IoUring, _) => new.start_ring().map_err(refusal)?,
            // Whoever gives an async stream threads means it to read on them.
            (IoMethod::Auto, Caller::Task) if new.workers.is_some() => new.in_use = plain,
            (IoMethod::Auto, Caller::Task) => new.start_ring_or_fall_back(),
            (IoMethod::Auto, Caller::Thread) if options.full_scan => new.start_ring_or_fall_back(),
            (IoMethod::Auto, Caller::Thread) => {
                new.in_use = IoMethod::Sync;
                new.ring = RingUse::Later(if is_direct { 0 } else { MISSES_BEFORE_RING });
            }
        }
        Ok(new)
    }

    pub fn submit(&mut self, mut request: Request) {
        let route = match request.descriptor.preference() {
            _ if self.ring == RingUse::Simulated => Route::Device,
            Some(preference) if preference.is_inline() => Route::AtOnce,
            Some(_) if self.requested == IoMethod::Sync => Route::Sync,
            Some(_) => Route::Workers,
            None if self.tries_cache && request.descriptor.may_try_nowait() => {
                self.system_calls += 1;
                if let Some(bytes) = request.read_cached() {
                    self.note_route(request.ticket, Route::AtOnce);
                    return self.done.push_back(Completion { request, result: Ok(bytes) });
                }
                // From Linux 5.9 the attempt has set the read going, and advice on top of it would
                // stop the kernel's read-ahead.
                let (route, was_refused) =
                    (self.route_miss(&request), !request.descriptor.may_try_nowait());
                return self.send(request, route, was_refused);
            }
            None => self.route_miss(&request),
        };
        self.send(request, route, true);
    }

    /// Chooses for a read of a file that is not known to be cached.
    fn route_miss(&mut self, request: &Request) -> Route {
        match self.ring {
            RingUse::Later(misses) => {
                self.ring = RingUse::Later(misses.saturating_sub(1));
                return Route::Sync;
            }
            RingUse::Running if request.avoids_ring => {}
            RingUse::Running if self.suits_ring(&request.descriptor) => {
                // A thread's own ring copies cached bytes as it is entered, which is nearly as fast.
                self.tries_cache &= self.caller == Caller::Task;
                self.in_use = IoMethod::IoUring;
                return Route::Device;
            }
            RingUse::Running => {
                self.in_use = self.plain;
                // For `auto` this is a choice, and only a method that was asked for is refused.
                if self.requested == IoMethod::IoUring {
                    self.note_fallback(IoMethod::IoUring, &"it can return wrong bytes on FUSE");
                }
            }
            RingUse::Never | RingUse::Simulated => {}
        }
        if self.plain == IoMethod::Worker { Route::Workers } else { Route::Sync }
    }

    /// Where a file system refuses `RWF_NOWAIT`, io_uring hands each read to a kernel thread. That
    /// gains nothing over `preadv`, and it fails under a limit on threads. On FUSE, Linux 7.3 also
    /// returns wrong bytes after a short direct read, so not even an explicit choice is followed there.
    fn suits_ring(&self, descriptor: &Descriptor) -> bool {
        descriptor.supports_nowait()
            || self.requested == IoMethod::IoUring && !descriptor.is_on_fuse()
    }

    fn send(&mut self, mut request: Request, route: Route, may_advise: bool) {
        self.note_route(request.ticket, route);
        match route {
            Route::AtOnce => {
                let result = request.read_now();
                self.done.push_back(Completion { request, result });
            }
            Route::Sync => self.sync.submit(request, may_advise && !self.sequential),
            Route::Workers => {
                let mailbox = Arc::clone(self.mailbox.get_or_insert_default());
                if request.descriptor.preference().is_some() {
                    self.workers.as_ref().unwrap_or(Workers::for_backends()).run(request, &mailbox);
                } else {
                    self.system_calls += 1;
                    self.file_workers().run(request, &mailbox);
                }
            }
            Route::Device => self.device.as_mut().expect("it has started").submit(request),
        }
    }

    fn note_route(&mut self, ticket: Ticket, route: Route) {
        if self.routes.len() <= ticket {
            self.routes.resize(ticket + 1, route);
        }
        self.routes[ticket] = route;
    }

    /// Whether a request that has just completed went through a ring.
    pub fn used_ring(&self, ticket: Ticket) -> bool {
        self.routes[ticket] == Route::Device && self.ring != RingUse::Simulated
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.start_ring_if_overlapping(1);
        match self.device.as_mut().map(|device| device.flush()) {
            Some(Err(error)) => self.abandon_ring(error),
            _ => Ok(()),
        }
    }

    /// A completion, if there is one. If not, `waker` is woken when another thread has posted one.
    pub fn reap(&mut self, waker: Option<&Waker>) -> Option<Completion> {
        self.done
            .pop_front()
            .or_else(|| self.device.as_mut()?.reap())
            .or_else(|| self.mailbox.as_ref()?.take(waker))
    }

    /// Blocks until some request completes, and says whether it had to sleep for that. `None` if
    /// requests have been sent another way, so that the caller must reap again.
    pub fn wait(&mut self, wanted: Ticket) -> io::Result<Option<(Completion, bool)>> {
        self.start_ring_if_overlapping(2);
        match self.routes[wanted] {
            Route::AtOnce => Ok(None),
            Route::Sync => {
                if self.device.is_some() {
                    self.flush()?;
                }
                Ok(Some(self.sync.read(wanted)))
            }
            Route::Workers => {
                self.flush()?;
                Ok(Some((self.mailbox.as_ref().expect("a worker was sent it").wait(), true)))
            }
            Route::Device => match self.device.as_mut().expect("it was sent there").wait(wanted) {
                Ok(completed) => Ok(Some(completed)),
                Err(error) => self.abandon_ring(error).map(|()| None),
            },
        }
    }

    /// Gives back a request on which no work has been done.
    pub fn withdraw(&mut self) -> Option<Request> {
        self.sync.withdraw().or_else(|| self.device.as_mut()?.withdraw())
    }

    fn start_ring_if_overlapping(&mut self, reads: usize) {
        if self.ring == RingUse::Later(0) && self.sync.outstanding() >= reads {
            self.start_ring_or_fall_back();
            let misses: Vec<_> = iter::from_fn(|| self.sync.withdraw()).collect();
            self.send_again(misses);
        }
    }

    fn send_again(&mut self, requests: Vec<Request>) {
        for request in requests {
            let route = self.route_miss(&request);
            self.send(request, route, true);
        }
    }

    fn start_ring_or_fall_back(&mut self) {
        if let Err(refusal) = self.start_ring() {
            // A method that was never built in has not been fallen back from.
            self.fall_back(cfg!(with_io_uring).then_some(&refusal));
        }
    }

    #[cfg(with_io_uring)]
    fn start_ring(&mut self) -> io::Result<()> {
        self.device = Some(match self.caller {
            Caller::Thread => Box::new(super::uring::OwnRing::start(self.concurrency)?),
            Caller::Task => Box::new(super::shared_ring::SharedRing::join(
                self.mailbox.get_or_insert_default(),
            )?),
        });
        (self.ring, self.in_use) = (RingUse::Running, IoMethod::IoUring);
        Ok(())
    }

    #[cfg(not(with_io_uring))]
    fn start_ring(&mut self) -> io::Result<()> {
        let _ = self.concurrency;
        Err(io::Error::new(io::ErrorKind::Unsupported, "it is not in this build"))
    }

    /// Sends no more requests to a ring that cannot carry them out, and returns `why` unless the
    /// method is `auto`. What the ring has already taken still completes there.
    pub fn stop_using_ring(&mut self, why: io::Error) -> io::Result<()> {
        if self.requested != IoMethod::Auto {
            return Err(why);
        }
        if self.ring == RingUse::Running {
            self.fall_back(Some(&why));
            let unsent: Vec<_> = iter::from_fn(|| self.device.as_mut()?.withdraw()).collect();
            self.send_again(unsent);
        }
        Ok(())
    }

    /// The same for a ring that can no longer be entered.
    fn abandon_ring(&mut self, why: io::Error) -> io::Result<()> {
        self.stop_using_ring(why)?;
        let device = self.device.take().expect("it has just failed");
        self.system_calls += device.system_calls();
        self.send_again(device.abandon());
        Ok(())
    }

    fn fall_back(&mut self, why: Option<&io::Error>) {
        let no_workers = match (self.plain, self.caller) {
            (IoMethod::Worker, Caller::Thread) => self.file_workers().ensure_thread().err(),
            _ => None,
        };
        if no_workers.is_some() {
            self.plain = IoMethod::Sync;
        }
        (self.ring, self.in_use) = (RingUse::Never, self.plain);
        self.tries_cache = self.plain == IoMethod::Worker;
        why.inspect(|why| self.note_fallback(IoMethod::IoUring, why));
        no_workers.inspect(|why| self.note_fallback(IoMethod::Worker, why));
    }

    fn note_fallback(&mut self, refused: IoMethod, why: &dyn std::fmt::Display) {
        let is_same = |it: &Fallback| matches!(it, Fallback::Method { refused: known, .. } if *known == refused);
        if !self.fallbacks.iter().any(is_same) {
            self.fallbacks.push(Fallback::Method {
                refused,
                used: self.plain,
                reason: why.to_string(),
            });
        }
    }

    fn file_workers(&self) -> &Workers {
        self.workers.as_ref().unwrap_or(Workers::for_files())
    }

    pub fn system_calls(&self) -> u64 {
        let on_device = self.device.as_ref().map_or(0, |device| device.system_calls());
        self.system_calls + self.sync.system_calls + on_device
    }

    pub fn virtual_time(&self) -> Option<Duration> {
        self.device.as_ref()?.virtual_time()
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        if let Some(mailbox) = &self.mailbox {
            mailbox.close();
        }
    }
}

#[cfg(test)]
impl Dispatcher {
    /// Lets a test's own device stand for a ring.
    pub fn use_as_ring(&mut self, device: Box<dyn Device>) {
        (self.device, self.ring, self.tries_cache) = (Some(device), RingUse::Running, false);
    }
}
