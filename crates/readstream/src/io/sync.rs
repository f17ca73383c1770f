//! The `sync` method. It calls `preadv` on the consumer's thread, and uses `posix_fadvise` to make
//! the kernel start later reads early.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::request::{Completion, Request};
use crate::FileId;
use crate::block::Ticket;

/// Estimates from its duration whether a read waited for the disk, since `preadv` does not report
/// that. A copy from the page cache takes about 1 µs for 8 KiB and 16 µs for 128 KiB. A fast disk
/// takes more than 30 µs for either.
pub(crate) fn has_waited(began: Instant, bytes: usize) -> bool {
    const BASE_NANOS: u64 = 15_000;
    const BYTES_PER_NANO: u64 = 2;
    began.elapsed() > Duration::from_nanos(BASE_NANOS + bytes as u64 / BYTES_PER_NANO)
}

/// Reads that are deferred until the consumer needs them.
#[derive(Default)]
pub(super) struct SyncReads {
    queue: VecDeque<Box<Request>>,
    advice_is_refused: bool,
    /// The position at which the previous request ended.
    expected: Option<(FileId, u64)>,
    /// The first read of the current sequential run, until it has been carried out. The kernel's
    /// read-ahead cannot detect the run before that, so the following reads need advice too. This
    /// corresponds to `seq_until_processed` in PostgreSQL's `read_stream.c`.
    run_start: Option<Ticket>,
    pub system_calls: u64,
}

impl SyncReads {
    pub fn outstanding(&self) -> usize {
        self.queue.len()
    }

    /// Queues a request. If `advise` is set and the kernel's read-ahead would not predict the read,
    /// this also calls `POSIX_FADV_WILLNEED`.
    pub fn submit(&mut self, request: Box<Request>, advise: bool) {
        if advise && !self.advice_is_refused && request.descriptor.is_buffered_file() {
            let span = request.span;
            if self.expected.replace((span.file, span.end)) != Some((span.file, span.start)) {
                self.run_start = (!request.urgent).then_some(request.ticket);
            }
            if self.run_start.is_some() && !request.urgent {
                self.system_calls += 1;
                // After one failure, further advice would fail too. The read works without it.
                let advice = request.descriptor.will_need(request.position(), request.window.len());
                self.advice_is_refused = advice.is_err();
            }
        }
        self.queue.push_back(request);
    }

    /// Carries out the read `wanted`, and returns it together with whether it had to wait.
    pub fn read(&mut self, wanted: Ticket) -> (Completion, bool) {
        let found = self.queue.iter().position(|request| request.ticket == wanted);
        let mut request = found.and_then(|at| self.queue.remove(at)).expect("an outstanding read");
        self.run_start.take_if(|ticket| *ticket == wanted);
        self.system_calls += u64::from(request.descriptor.backend_limits().is_none());
        let began = Instant::now();
        let result = request.read_now();
        let waited = request.descriptor.is_direct() || has_waited(began, request.window.len());
        (Completion { request, result }, waited)
    }

    /// Takes back the oldest request.
    pub fn withdraw(&mut self) -> Option<Box<Request>> {
        self.run_start = None;
        self.queue.pop_front()
    }
}
