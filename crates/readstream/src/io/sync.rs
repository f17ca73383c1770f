//! `preadv` on the consumer's thread, with advice to the kernel in place of asynchrony.

use std::collections::VecDeque;
use std::io;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{Completion, Method, Request, Ticket};
use crate::BlockId;

/// `preadv` does not say whether it slept, so the clock has to. A copy from the kernel's cache takes
/// about 1 µs for 8 kB and 16 µs for 128 kB; a fast disk takes over 30 µs for either.
fn slowest_copy(bytes: usize) -> Duration {
    Duration::from_nanos(15_000 + bytes as u64 / 2)
}

pub(super) struct SyncMethod {
    queue: VecDeque<Request>,
    pub advise: bool,
    /// The block after the last request.
    expected: Option<BlockId>,
    /// The advised read that began the current run. Until it is really read, the kernel's own
    /// read-ahead knows nothing of that run, so the advice goes on.
    run_start: Option<Ticket>,
    system_calls: u64,
}

impl SyncMethod {
    pub fn new(advise: bool) -> Self {
        Self { queue: VecDeque::new(), advise, expected: None, run_start: None, system_calls: 0 }
    }

    pub fn outstanding(&self) -> usize {
        self.queue.len()
    }
}

impl Method for SyncMethod {
    fn submit(&mut self, request: Request) {
        if self.advise && !request.descriptor.is_direct() {
            if self.expected != Some(request.run.first) {
                self.run_start = (!request.urgent).then_some(request.ticket);
            }
            self.expected = Some(request.run.nth(request.run.len as usize));
            if self.run_start.is_some() && !request.urgent {
                self.system_calls += 1;
                // Advice that is refused once will be refused again, and the read works without.
                let advice = request.descriptor.will_need(request.position(), request.window.len());
                self.advise = advice.is_ok();
            }
        }
        self.queue.push_back(request);
    }

    fn reap(&mut self, _: Option<&Waker>) -> Option<Completion> {
        None
    }

    fn wait(&mut self, wanted: Ticket) -> io::Result<(Completion, bool)> {
        let found = self.queue.iter().position(|request| request.ticket == wanted);
        let mut request = found.and_then(|at| self.queue.remove(at)).expect("an outstanding read");
        self.run_start.take_if(|ticket| *ticket == wanted);
        self.system_calls += 1;
        let began = Instant::now();
        let result = request.read_now();
        let slept = began.elapsed() > slowest_copy(request.window.len());
        Ok((Completion { request, result }, slept))
    }

    fn withdraw(&mut self) -> Option<Request> {
        self.run_start = None;
        self.queue.pop_back()
    }

    fn system_calls(&self) -> u64 {
        self.system_calls
    }
}
