//! A queue through which other threads pass completions to a stream.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::task::Waker;

use super::Completion;
use crate::unpoisoned;

#[derive(Default)]
pub(super) struct Mailbox {
    state: Mutex<State>,
    arrived: Condvar,
}

#[derive(Default)]
struct State {
    completions: VecDeque<Completion>,
    /// The wakers of the stream's own task, and of other streams that wait for one of its frames.
    wakers: Vec<Waker>,
    thread_waits: bool,
    closed: bool,
}

impl Mailbox {
    pub fn post(&self, completion: Completion) {
        let mut state = unpoisoned(self.state.lock());
        if !state.closed {
            state.completions.push_back(completion);
            self.wake(state);
        }
    }

    pub fn take(&self, waker: Option<&Waker>) -> Option<Completion> {
        let mut state = unpoisoned(self.state.lock());
        let completion = state.completions.pop_front();
        if completion.is_none()
            && let Some(waker) = waker
            && !state.wakers.iter().any(|known| known.will_wake(waker))
        {
            state.wakers.push(waker.clone());
        }
        completion
    }

    pub fn wait(&self) -> Completion {
        let mut state = unpoisoned(self.state.lock());
        loop {
            if let Some(completion) = state.completions.pop_front() {
                return completion;
            }
            state.thread_waits = true;
            state = unpoisoned(self.arrived.wait(state));
        }
    }

    /// Drops all completions, including those that arrive later. That releases their frames.
    pub fn close(&self) {
        let mut state = unpoisoned(self.state.lock());
        state.closed = true;
        state.completions.clear();
        self.wake(state);
    }

    fn wake(&self, mut state: MutexGuard<'_, State>) {
        let wakers = mem::take(&mut state.wakers);
        let thread_waits = mem::take(&mut state.thread_waits);
        drop(state);
        if thread_waits {
            self.arrived.notify_one();
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}
