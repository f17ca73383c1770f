//! `preadv` on the consumer's thread, with advice to the kernel in place of asynchrony.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Completion, Request, Ticket};
use crate::FileId;

/// `preadv` does not say whether it slept, so the clock has to. A copy from the kernel's cache takes
/// about 1 µs for 8 kB and 16 µs for 128 kB; a fast disk takes over 30 µs for either.
pub(crate) fn has_waited(began: Instant, bytes: usize) -> bool {
    began.elapsed() > Duration::from_nanos(15_000 + bytes as u64 / 2)
}

/// Reads that are put off until the consumer needs them.
#[derive(Default)]
pub(super) struct SyncReads {
    queue: VecDeque<Request>,
    advice_is_refused: bool,
    /// Where the last request ended.
    expected: Option<(FileId, u64)>,
    /// The advised read that began the current run. Until it is really read, the kernel's own
    /// read-ahead knows nothing of that run, so the advice goes on.
    run_start: Option<Ticket>,
    pub system_calls: u64,
}

impl SyncReads {
    pub fn outstanding(&self) -> usize {
        self.queue.len()
    }

    /// With `advise`, the kernel is asked to start on a read that its own read-ahead would not foresee.
    pub fn submit(&mut self, request: Request, advise: bool) {
        if advise && !self.advice_is_refused && request.descriptor.is_buffered_file() {
            let span = request.span;
            if self.expected.replace((span.file, span.end)) != Some((span.file, span.start)) {
                self.run_start = (!request.urgent).then_some(request.ticket);
            }
            if self.run_start.is_some() && !request.urgent {
                self.system_calls += 1;
                // Advice that is refused once will be refused again, and the read works without.
                let advice = request.descriptor.will_need(request.position(), request.window.len());
                self.advice_is_refused = advice.is_err();
            }
        }
        self.queue.push_back(request);
    }

    /// Carries out a read, and says whether that took a wait.
    pub fn read(&mut self, wanted: Ticket) -> (Completion, bool) {
        let found = self.queue.iter().position(|request| request.ticket == wanted);
        let mut request = found.and_then(|at| self.queue.remove(at)).expect("an outstanding read");
        self.run_start.take_if(|ticket| *ticket == wanted);
        self.system_calls += u64::from(request.descriptor.preference().is_none());
        let began = Instant::now();
        let result = request.read_now();
        let waited = has_waited(began, request.window.len());
        (Completion { request, result }, waited)
    }

    /// Gives back the oldest request.
    pub fn withdraw(&mut self) -> Option<Request> {
        self.run_start = None;
        self.queue.pop_front()
    }
}
