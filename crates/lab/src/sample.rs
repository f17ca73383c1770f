//! What one run of one cell cost.

use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

/// The cost of one run.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sample {
    pub(crate) elapsed: Duration,
    /// User and system time, of all threads and child processes.
    pub(crate) cpu: Option<[Duration; 2]>,
    pub(crate) system_calls: Option<u64>,
}

impl Sample {
    /// Times `work`. Check its answer afterwards, so that the check is not timed.
    pub fn of<T>(work: impl FnOnce() -> T) -> (Self, T) {
        let (before, began) = (cpu_times(), Instant::now());
        let answer = work();
        let (elapsed, after) = (began.elapsed(), cpu_times());
        let cpu = Some([0, 1].map(|kind| after[kind].saturating_sub(before[kind])));
        (Self { elapsed, cpu, system_calls: None }, answer)
    }

    /// Wraps a time that something else measured: a server, fio or a simulated disk.
    pub fn reported(elapsed: Duration) -> Self {
        Self { elapsed, cpu: None, system_calls: None }
    }

    /// Adds the system calls that the reading took.
    pub fn system_calls(self, calls: u64) -> Self {
        Self { system_calls: Some(calls), ..self }
    }
}

fn cpu_times() -> [Duration; 2] {
    let usages = [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN]
        .map(|who| getrusage(who).expect("getrusage failed"));
    let [own, children] = usages.map(|it| [it.user_time(), it.system_time()]);
    [0, 1].map(|kind| Duration::from_micros((own[kind] + children[kind]).num_microseconds() as u64))
}
