//! `auto` for a stream that may be short: no ring or thread until it will pay for itself.
//!
//! Setting up a ring and closing it costs as much as a hundred reads from the kernel's cache, or a few
//! from a disk. So this reads at once whatever is cached, and the first misses as `sync` does. Then it
//! starts the method that `auto` stands for, and hands all over to that.

use std::task::Waker;
use std::{io, iter};

use super::shortcut::Shortcut;
use super::sync::SyncMethod;
use super::{Completion, Method, Request, Selected, Ticket};
use crate::{Caching, Fallback, IoMethod, StreamOptions};

/// Buffered misses that the kernel overlaps well enough alone. With a ring from the first, a cold index scan of
/// ten rows was a fifth slower than one without look-ahead.
const PATIENCE: u32 = 64;

pub(super) struct OnDemand {
    options: StreamOptions,
    shortcut: Shortcut,
    sync: SyncMethod,
    /// Misses still to come before overlapping ones start the other method.
    patience: u32,
    started: Option<Selected>,
}

impl OnDemand {
    pub fn new(options: &StreamOptions) -> Self {
        Self {
            options: options.clone(),
            shortcut: Shortcut::default(),
            sync: SyncMethod::new(false),
            patience: if options.caching == Caching::Buffered { PATIENCE } else { 0 },
            started: None,
        }
    }

    /// The method to turn to, if at least this many misses make it worth starting the other.
    fn method_for(&mut self, overlapping: usize) -> &mut dyn Method {
        if self.patience == 0 && self.sync.outstanding() >= overlapping {
            let mut started = Selected::first_that_starts(&self.options);
            let newest_first: Vec<_> = iter::from_fn(|| self.sync.withdraw()).collect();
            newest_first.into_iter().rev().for_each(|miss| started.method.submit(miss));
            self.started = Some(started);
        }
        self.started.as_mut().map_or(&mut self.sync, |started| &mut *started.method)
    }
}

impl Method for OnDemand {
    fn submit(&mut self, request: Request) {
        if let Some(started) = &mut self.started {
            started.method.submit(request);
        } else if let Some(miss) = self.shortcut.attempt(request) {
            self.patience = self.patience.saturating_sub(1);
            // From Linux 5.9 the attempt has set the read going. Advice on top would stop read-ahead.
            self.sync.advise = self.shortcut.is_refused && !self.options.sequential;
            self.sync.submit(miss);
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.method_for(1).flush()
    }

    fn reap(&mut self, waker: Option<&Waker>) -> Option<Completion> {
        self.shortcut.reap().or_else(|| self.started.as_mut()?.method.reap(waker))
    }

    fn wait(&mut self, wanted: Ticket) -> io::Result<(Completion, bool)> {
        self.method_for(2).wait(wanted)
    }

    fn withdraw(&mut self) -> Option<Request> {
        self.sync.withdraw().or_else(|| self.started.as_mut()?.method.withdraw())
    }

    fn system_calls(&self) -> u64 {
        let later = self.started.as_ref().map_or(0, |started| started.method.system_calls());
        self.shortcut.system_calls + self.sync.system_calls() + later
    }

    fn choice(&self) -> Option<(IoMethod, &[Fallback])> {
        self.started.as_ref().map(|started| (started.name, &started.fallbacks[..]))
    }
}
