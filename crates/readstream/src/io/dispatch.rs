//! Chooses how each request is carried out. The first row that matches applies.
//!
//! | The request is for | It is carried out by |
//! |---|---|
//! | an async backend | its future |
//! | a stream with a simulated disk | that disk |
//! | a backend of depth 1 | the consumer's thread, immediately |
//! | any other backend | worker threads, or the consumer's thread if the method is `sync` |
//! | cached bytes of a file, if `tries_cache` is set | the consumer's thread, immediately, with `RWF_NOWAIT` |
//! | a file for which io_uring is suitable | the ring, if one is running |
//! | any other file | the *fallback method*, which is `sync` or `worker` |
//!
//! With `auto`, a blocking stream starts without a ring unless it is a full scan. It sets one up
//! when enough reads are in flight together. If io_uring is not available or stops working, the
//! fallback method takes over.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{io, iter};

use super::futures::Futures;
use super::mailbox::Mailbox;
use super::request::{Completion, Device, Request};
use super::sync::SyncReads;
use crate::block::Ticket;
use crate::descriptor::Medium;
use crate::wait::{Caller, block_on};
use crate::{Caching, Descriptor, Error, Fallback, IoMethod, StreamOptions, Workers, yielding};

/// The number of buffered cache misses that `auto` reads with `sync` before it sets up a ring. With
/// a ring from the first miss, a cold index scan of ten rows was 20% slower than one without
/// look-ahead.
const MISSES_BEFORE_RING: u32 = 64;

/// Above this size, filling the page cache is enough work to be worth a kernel thread.
const MAX_INLINE_COLD_BYTES: usize = 128 << 10;

pub(super) struct Dispatcher {
    caller: Caller,
    /// The method that the user asked for.
    requested: IoMethod,
    /// The method that the stream reports as being in use.
    pub in_use: IoMethod,
    /// The method for files that are not read through a ring. It is `Sync` or `Worker`.
    fallback_method: IoMethod,
    ring: RingUse,
    /// Whether to try `RWF_NOWAIT` before any other way of reading a file.
    tries_cache: bool,
    sequential: bool,
    uses_tokio_uring: bool,
    concurrency: u32,
    workers: Option<Workers>,

    device: Option<Box<dyn Device>>,
    sync: SyncReads,
    futures: Futures,
    /// Receives the completions from worker threads, futures and shared rings.
    mailbox: Option<Arc<Mailbox>>,
    /// The completions of requests that were carried out immediately.
    done: VecDeque<Completion>,
    /// Where each request was last sent, indexed by ticket.
    routes: Vec<Route>,
    system_calls: u64,
    pub fallbacks: Vec<Fallback>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RingUse {
    /// A ring may be started after this many more cache misses.
    Later(u32),
    /// A ring is started for the first read of a file that is not cached.
    OnFirstMiss,
    Running,
    /// No new request is sent to a ring.
    Never,
    /// The device is a simulated disk, which gets all requests.
    Simulated,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// The request has completed.
    Immediate,
    Sync,
    FileWorkers,
    BackendWorkers,
    Futures,
    Device,
}

impl Dispatcher {
    /// This cannot fail if the method is `auto` and there is no simulated disk.
    pub fn new(options: &StreamOptions, caller: Caller) -> Result<Self, Error> {
        let (requested, is_direct) = (options.io_method, options.caching == Caching::Direct);
        let refusal = |cause| Error::Method { method: requested, cause };
        if caller == Caller::Task
            && (requested == IoMethod::Sync || options.simulated_disk.is_some())
        {
            let reason = "an async stream cannot use the sync method or a simulated disk";
            return Err(refusal(io::Error::new(io::ErrorKind::Unsupported, reason)));
        }
        let fallback_method = match requested {
            IoMethod::Sync | IoMethod::Worker => requested,
            // `sync` relies on `posix_fadvise` for concurrency, which has no effect on direct
            // reads. A task cannot use `sync` at all.
            _ if caller == Caller::Task || is_direct => IoMethod::Worker,
            _ => IoMethod::Sync,
        };
        let mut new = Self {
            caller,
            requested,
            in_use: requested,
            fallback_method,
            ring: RingUse::Never,
            tries_cache: caller == Caller::Task
                || matches!(requested, IoMethod::Auto | IoMethod::Worker),
            sequential: options.sequential,
            uses_tokio_uring: options.tokio_uring && caller == Caller::Task,
            concurrency: options.concurrency(),
            workers: options.workers.clone(),
            device: None,
            sync: SyncReads::default(),
            futures: Futures::default(),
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
            (IoMethod::Worker, _) => {
                new.workers(Route::FileWorkers).ensure_thread().map_err(refusal)?
            }
            (IoMethod::IoUring, _) => new.start_ring().map_err(refusal)?,
            // A caller that passes threads to an async stream wants them to be used.
            (IoMethod::Auto, Caller::Task) if new.workers.is_some() && !new.uses_tokio_uring => {
                new.in_use = fallback_method
            }
            (IoMethod::Auto, Caller::Task) if cfg!(with_io_uring) => {
                (new.ring, new.in_use) = (RingUse::OnFirstMiss, IoMethod::IoUring);
            }
            (IoMethod::Auto, Caller::Task) => new.in_use = fallback_method,
            (IoMethod::Auto, Caller::Thread) if options.full_scan => new.start_ring_or_fall_back(),
            (IoMethod::Auto, Caller::Thread) => {
                new.in_use = IoMethod::Sync;
                new.ring = RingUse::Later(if is_direct { 0 } else { MISSES_BEFORE_RING });
            }
        }
        Ok(new)
    }

    pub fn submit(&mut self, mut request: Box<Request>) {
        let tries_cache = request.descriptor.is_buffered_file() && self.tries_cache(&mut request);
        let route = match request.descriptor.medium() {
            Medium::AsyncBackend(..) => Route::Futures,
            _ if self.ring == RingUse::Simulated => Route::Device,
            _ if request.descriptor.backend_limits().is_some_and(|it| it.is_inline) => {
                Route::Immediate
            }
            Medium::Backend(_) if self.requested == IoMethod::Sync => Route::Sync,
            Medium::Backend(_) => Route::BackendWorkers,
            Medium::File(_) if tries_cache => {
                self.system_calls += 1;
                if let Some(bytes) = request.read_cached() {
                    self.note_route(request.ticket, Route::Immediate);
                    return self.done.push_back(Completion { request, result: Ok(bytes) });
                }
                // Since Linux 5.9, the failed attempt has already started the read. An additional
                // `posix_fadvise` would disturb the kernel's read-ahead.
                let (route, was_refused) =
                    (self.route_miss(&request), !request.descriptor.may_try_nowait());
                return self.send(request, route, was_refused);
            }
            Medium::File(_) => self.route_miss(&request),
        };
        self.send(request, route, true);
    }

    /// Returns whether to try `RWF_NOWAIT` for a buffered read of a file.
    fn tries_cache(&self, request: &mut Request) -> bool {
        let may_try = self.tries_cache && request.descriptor.may_try_nowait();
        if self.caller == Caller::Thread {
            return may_try;
        }
        request.is_offloaded = !yielding::may_copy(request.window.len());
        // A ring starts the disk reads of a batch together, which costs less than one by one.
        if self.in_use == IoMethod::IoUring && request.descriptor.seems_cold() {
            request.descriptor.count_miss();
            request.is_offloaded |= request.window.len() > MAX_INLINE_COLD_BYTES;
            return false;
        }
        may_try && !request.is_offloaded
    }

    /// Chooses the route for a read of a file whose bytes are not known to be cached.
    fn route_miss(&mut self, request: &Request) -> Route {
        match self.ring {
            RingUse::Later(misses) => {
                self.ring = RingUse::Later(misses.saturating_sub(1));
                return Route::Sync;
            }
            RingUse::OnFirstMiss => {
                self.start_ring_or_fall_back();
                return self.route_miss(request);
            }
            RingUse::Running if request.avoids_ring => {}
            RingUse::Running if self.suits_ring(&request.descriptor) => {
                // A blocking stream's ring copies cached bytes during submission, which is almost
                // as fast as `RWF_NOWAIT`.
                self.tries_cache &= self.caller == Caller::Task;
                self.in_use = IoMethod::IoUring;
                return Route::Device;
            }
            RingUse::Running => {
                self.in_use = self.fallback_method;
                // Report a fallback only if the user asked for io_uring. For `auto`, this is a
                // normal choice.
                if self.requested == IoMethod::IoUring {
                    self.note_fallback(IoMethod::IoUring, &"it can return wrong bytes on FUSE");
                }
            }
            RingUse::Never | RingUse::Simulated => {}
        }
        if self.fallback_method == IoMethod::Worker { Route::FileWorkers } else { Route::Sync }
    }

    /// Returns whether a file should be read through the ring.
    ///
    /// If a file system does not support `RWF_NOWAIT`, io_uring passes each read to a kernel
    /// thread. That is no faster than `preadv`, and it fails if the number of threads is limited,
    /// so `auto` avoids it. On FUSE, Linux 7.3 also returns wrong bytes after a short direct read,
    /// so the ring is not used there even if the user asked for it.
    fn suits_ring(&self, descriptor: &Descriptor) -> bool {
        descriptor.supports_nowait()
            || (self.requested == IoMethod::IoUring || self.uses_tokio_uring)
                && !descriptor.is_on_fuse()
    }

    fn send(&mut self, mut request: Box<Request>, route: Route, may_advise: bool) {
        self.note_route(request.ticket, route);
        match route {
            Route::Immediate => {
                let result = request.read_now();
                self.done.push_back(Completion { request, result });
            }
            Route::Sync => self.sync.submit(request, may_advise && !self.sequential),
            Route::FileWorkers | Route::BackendWorkers => {
                self.system_calls += u64::from(route == Route::FileWorkers);
                let mailbox = Arc::clone(self.mailbox.get_or_insert_default());
                self.workers(route).run(request, &mailbox);
            }
            Route::Futures => {
                let Medium::AsyncBackend(_, depth) = request.descriptor.medium() else {
                    unreachable!("only an async backend has futures");
                };
                let depth = depth.clone();
                self.futures.submit(request, depth, self.mailbox.get_or_insert_default());
            }
            Route::Device => {
                self.device.as_mut().expect("the device has been started").submit(request)
            }
        }
    }

    fn note_route(&mut self, ticket: Ticket, route: Route) {
        if self.routes.len() <= ticket {
            self.routes.resize(ticket + 1, route);
        }
        self.routes[ticket] = route;
    }

    /// Returns the I/O method that carried out a request for a file that has just completed.
    pub fn method_of(&self, ticket: Ticket) -> IoMethod {
        match self.routes[ticket] {
            Route::Device if self.ring != RingUse::Simulated => IoMethod::IoUring,
            Route::FileWorkers => IoMethod::Worker,
            _ => IoMethod::Sync,
        }
    }

    /// Returns whether the result of a request that has just completed came from a backend, and not
    /// from a file or a simulated disk.
    pub fn asked_backend(&self, request: &Request) -> bool {
        request.descriptor.file().is_none() && self.routes[request.ticket] != Route::Device
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.futures.run();
        self.start_ring_if_overlapping(1);
        match self.device.as_mut().map(|device| device.flush()) {
            Some(Err(error)) => self.abandon_ring(error),
            _ => Ok(()),
        }
    }

    /// Returns a completion if one is ready. Otherwise, `waker` is woken when it is time to call
    /// [`flush`](Self::flush) and this method again.
    pub fn reap(&mut self, waker: Option<&Waker>) -> Option<Completion> {
        let completion = self.done.pop_front().or_else(|| self.device.as_mut()?.reap());
        let Some(mailbox) = self.mailbox.as_ref().filter(|_| completion.is_none()) else {
            return completion;
        };
        let completion = mailbox.take(waker);
        match &completion {
            Some(Completion { request, .. }) => self.futures.forget(request.ticket),
            None if waker.is_some() => self.futures.wait(mailbox),
            None => {}
        }
        completion
    }

    /// Blocks until any request completes, and returns it together with whether this had to sleep.
    /// Returns `None` if the caller must call `reap` again, because requests were rerouted.
    pub fn wait(&mut self, wanted: Ticket) -> io::Result<Option<(Completion, bool)>> {
        self.start_ring_if_overlapping(2);
        match self.routes[wanted] {
            Route::Immediate => return Ok(None),
            Route::Sync => {
                if self.device.is_some() {
                    self.flush()?;
                }
                return Ok(Some(self.sync.read(wanted)));
            }
            Route::Device => {
                let device = self.device.as_mut().expect("the request was sent to the device");
                match device.wait(wanted) {
                    Ok(None) => {}
                    Err(error) => return self.abandon_ring(error).map(|()| None),
                    completed => return completed,
                }
            }
            Route::FileWorkers | Route::BackendWorkers | Route::Futures => {}
        }
        let route = self.routes[wanted];
        block_on(&mut |waker| match self.flush().map(|()| self.reap(Some(waker))) {
            Ok(None) if self.routes[wanted] == route => Poll::Pending,
            outcome => Poll::Ready(outcome.map(|completion| Some((completion?, true)))),
        })
    }

    /// Takes back the requests that have not been submitted yet, and cancels those of async
    /// backends.
    pub fn withdraw_all(&mut self) -> Vec<Box<Request>> {
        let next = || self.sync.withdraw().or_else(|| self.device.as_mut()?.withdraw());
        let mut requests: Vec<_> = iter::from_fn(next).collect();
        if let Some(mailbox) = &self.mailbox {
            requests.append(&mut self.futures.withdraw_all(mailbox));
            for route in [Route::FileWorkers, Route::BackendWorkers] {
                if self.routes.contains(&route) {
                    requests.extend(self.workers(route).withdraw_all(mailbox));
                }
            }
        }
        requests
    }

    /// Wakes the tasks that wait for a completion.
    pub fn wake(&self) {
        self.mailbox.iter().for_each(|mailbox| mailbox.wake());
    }

    /// Records that the stream has handled a request's completion.
    pub fn note_done(&mut self, ticket: Ticket) {
        self.routes[ticket] = Route::Immediate;
    }

    fn start_ring_if_overlapping(&mut self, reads: usize) {
        if self.ring == RingUse::Later(0) && self.sync.outstanding() >= reads {
            self.start_ring_or_fall_back();
            let misses: Vec<_> = iter::from_fn(|| self.sync.withdraw()).collect();
            self.send_again(misses);
        }
    }

    fn send_again(&mut self, requests: Vec<Box<Request>>) {
        for request in requests {
            let route = self.route_miss(&request);
            self.send(request, route, true);
        }
    }

    fn start_ring_or_fall_back(&mut self) {
        if let Err(refusal) = self.start_ring() {
            // If io_uring is not compiled in, there is no fallback to report.
            self.fall_back(cfg!(with_io_uring).then_some(&refusal));
        }
    }

    #[cfg(with_io_uring)]
    fn start_ring(&mut self) -> io::Result<()> {
        let own = match self.caller {
            Caller::Thread => super::uring::OwnRing::start(self.concurrency)?,
            Caller::Task => None,
        };
        self.device = Some(match own {
            Some(ring) => Box::new(ring),
            #[cfg(with_tokio_uring)]
            None if self.uses_tokio_uring => {
                Box::new(super::tokio_ring::TokioRing::new(self.mailbox.get_or_insert_default()))
            }
            None => Box::new(super::shared_ring::SharedRing::join(
                self.mailbox.get_or_insert_default(),
            )?),
        });
        (self.ring, self.in_use) = (RingUse::Running, IoMethod::IoUring);
        Ok(())
    }

    #[cfg(not(with_io_uring))]
    fn start_ring(&mut self) -> io::Result<()> {
        let _ = self.concurrency;
        Err(io::Error::new(io::ErrorKind::Unsupported, "this build has no io_uring support"))
    }

    /// Stops sending requests to a ring that cannot carry them out. Requests that the kernel
    /// already has still complete on the ring. Unless the method is `auto`, this only returns `why`
    /// as an error.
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

    /// Like `stop_using_ring`, for a ring on which `io_uring_enter` fails. All its requests are
    /// sent again by the fallback method.
    fn abandon_ring(&mut self, why: io::Error) -> io::Result<()> {
        self.stop_using_ring(why)?;
        let device = self.device.take().expect("the device that failed exists");
        self.system_calls += device.system_calls();
        self.send_again(device.abandon());
        Ok(())
    }

    fn fall_back(&mut self, why: Option<&io::Error>) {
        let no_workers = match (self.fallback_method, self.caller) {
            (IoMethod::Worker, Caller::Thread) => {
                self.workers(Route::FileWorkers).ensure_thread().err()
            }
            _ => None,
        };
        if no_workers.is_some() {
            self.fallback_method = IoMethod::Sync;
        }
        (self.ring, self.in_use) = (RingUse::Never, self.fallback_method);
        self.tries_cache = self.fallback_method == IoMethod::Worker;
        why.inspect(|why| self.note_fallback(IoMethod::IoUring, why));
        no_workers.inspect(|why| self.note_fallback(IoMethod::Worker, why));
    }

    fn note_fallback(&mut self, refused: IoMethod, why: &dyn std::fmt::Display) {
        let is_same = |it: &Fallback| matches!(it, Fallback::Method { refused: known, .. } if *known == refused);
        if !self.fallbacks.iter().any(is_same) {
            self.fallbacks.push(Fallback::Method {
                refused,
                used: self.fallback_method,
                reason: why.to_string(),
            });
        }
    }

    fn workers(&self, route: Route) -> &Workers {
        let common =
            if route == Route::FileWorkers { Workers::for_files } else { Workers::for_backends };
        self.workers.as_ref().unwrap_or(common())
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
        let withdrawn = self.withdraw_all();
        // The frames must be free before the streams that wait for them are woken.
        drop(withdrawn);
        if let Some(mailbox) = &self.mailbox {
            mailbox.close();
            // The futures of completions that were never taken are still known to their depths.
            (0..self.routes.len()).for_each(|ticket| self.futures.forget(ticket));
        }
    }
}

#[cfg(test)]
impl Dispatcher {
    /// Installs a test's device as the ring, as if the user had asked for the method `requested`.
    pub fn use_as_ring(&mut self, device: Box<dyn Device>, requested: IoMethod) {
        self.requested = requested;
        (self.device, self.ring, self.tries_cache) = (Some(device), RingUse::Running, false);
    }
}
