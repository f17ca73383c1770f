//! Passes completions to a stream from other threads and tasks.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;

use super::request::Completion;
use crate::unpoisoned;

#[derive(Default)]
pub(super) struct Mailbox(Mutex<State>);

#[derive(Default)]
struct State {
    completions: VecDeque<Completion>,
    waker: Option<Waker>,
    /// Several tasks can wait, because streams on a pool finish each other's reads.
    other_wakers: Vec<Waker>,
    is_closed: bool,
}

impl Mailbox {
    pub fn post(&self, completion: Completion) {
        let mut state = unpoisoned(self.0.lock());
        if !state.is_closed {
            state.completions.push_back(completion);
            wake(state);
        }
    }

    /// Returns a completion. If there is none, `waker` is woken when one arrives.
    pub fn take(&self, waker: Option<&Waker>) -> Option<Completion> {
        let mut state = unpoisoned(self.0.lock());
        let completion = state.completions.pop_front();
        if completion.is_none()
            && let Some(waker) = waker
            && !state.waker.iter().chain(&state.other_wakers).any(|it| it.will_wake(waker))
            && let Some(other) = state.waker.replace(waker.clone())
        {
            state.other_wakers.push(other);
        }
        completion
    }

    /// Wakes whoever waits for a completion.
    pub fn wake(&self) {
        wake(unpoisoned(self.0.lock()));
    }

    /// Drops all completions, including those that arrive later. That releases their frames.
    pub fn close(&self) {
        let mut state = unpoisoned(self.0.lock());
        state.is_closed = true;
        state.completions.clear();
        wake(state);
    }
}

fn wake(mut state: MutexGuard<'_, State>) {
    let Some(waker) = state.waker.take() else { return };
    let others = mem::take(&mut state.other_wakers);
    drop(state);
    waker.wake();
    others.into_iter().for_each(Waker::wake);
}
