//! Signal handling. There are no signal handlers, so Ctrl-C ends the process immediately.
//!
//! That leaves no files behind, because the libraries' temporary files have no names. Only an
//! output file has a temporary name, and the signals are blocked for as long as it does.

use std::sync::mpsc;
use std::thread;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

const TERMINATING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];

/// Turns a write beyond `ulimit -f` into an error, like a write to a full disk, instead of a core
/// dump.
pub fn survive_file_size_limit() {
    SigSet::from(Signal::SIGXFSZ).thread_block().expect("the signal is valid");
}

/// Blocks the signals that end the process until `work` is done.
///
/// The kernel delivers a signal to any thread that does not block it. All other threads must
/// therefore have been started within this function or [`keep_from_new_threads`].
pub fn deferred<T>(work: impl FnOnce() -> T) -> T {
    let before = SigSet::from_iter(TERMINATING).thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let result = work();
    before.and_then(|mask| mask.thread_set_mask()).expect("the signals are valid");
    result
}

/// Runs `work` so that the threads that it starts block the signals, even those that outlive it. A
/// signal still ends the process at once while `work` runs.
pub fn keep_from_new_threads<T>(work: impl FnOnce() -> T) -> T {
    let (done, wait) = mpsc::channel::<()>();
    // This thread only exists so that one thread does not block the signals.
    let Ok(receiver) = thread::Builder::new().spawn(move || _ = wait.recv()) else { return work() };
    let result = deferred(work);
    drop(done);
    receiver.join().expect("the thread cannot panic");
    result
}
