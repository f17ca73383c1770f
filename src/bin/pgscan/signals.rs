//! Signals. There are no handlers: Ctrl-C ends the process where it stands.
//!
//! That leaves nothing behind, as the libraries' temporary files have no names. Only an output file
//! has a temporary name, and for as long as that lasts the signals wait.

use std::sync::mpsc;
use std::thread;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

const STOPPING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];

/// Makes a write past `ulimit -f` an error, like one to a full disk, in place of a core dump.
pub fn survive_file_size_limit() {
    SigSet::from(Signal::SIGXFSZ).thread_block().expect("the signal is valid");
}

/// Holds back the signals that end the process until `work` is done.
///
/// A signal goes to any thread that will take it, so all others must have been started here or
/// within [`keep_from_new_threads`].
pub fn deferred<T>(work: impl FnOnce() -> T) -> T {
    let before = SigSet::from_iter(STOPPING).thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let result = work();
    before.and_then(|mask| mask.thread_set_mask()).expect("the signals are valid");
    result
}

/// Runs `work`, which signals still end at once, so that the threads it leaves idle never take one.
pub fn keep_from_new_threads<T>(work: impl FnOnce() -> T) -> T {
    let (done, wait) = mpsc::channel::<()>();
    // It does nothing but be open to signals.
    let Ok(taker) = thread::Builder::new().spawn(move || _ = wait.recv()) else { return work() };
    let result = deferred(work);
    drop(done);
    taker.join().expect("it cannot panic");
    result
}
