//! Waiting for the rate limit, as a thread or as a task.

use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{io, thread};

use crate::io::Wait;
use crate::unpoisoned;

/// So that a cancellation is soon noticed.
pub(crate) const LONGEST_NAP: Duration = Duration::from_millis(50);
/// A task's nap costs a thread, so it should be worth one.
const SHORTEST_TASK_NAP: Duration = Duration::from_millis(5);

/// No runtime is assumed, so there is no timer to ask. One thread at a time stands in for it.
#[derive(Default)]
pub(crate) struct Alarm(Arc<Mutex<Option<Waker>>>);

impl Alarm {
    /// May end early, so the caller looks at the clock again.
    pub fn nap(&self, delay: Duration, wait: Wait<'_>) -> Poll<io::Result<()>> {
        let Wait::Task(waker) = wait else {
            thread::sleep(delay.min(LONGEST_NAP));
            return Poll::Ready(Ok(()));
        };
        let mut sleeper = unpoisoned(self.0.lock());
        if sleeper.is_none() {
            let sleeper = Arc::clone(&self.0);
            thread::Builder::new().spawn(move || {
                thread::sleep(delay.clamp(SHORTEST_TASK_NAP, LONGEST_NAP));
                let waker = unpoisoned(sleeper.lock()).take();
                waker.into_iter().for_each(Waker::wake);
            })?;
        }
        *sleeper = Some(waker.clone());
        Poll::Pending
    }
}
