//! The process's signals, limits and exit statuses.
//!
//! There are no signal handlers, so Ctrl-C ends the process immediately. That leaves no files
//! behind, because the libraries' temporary files have no names. Only an output file has a
//! temporary name, and the signals are blocked for as long as it does.
//!
//! The limits are on the files that the command loads into memory, and on its file descriptors.

use std::error::Error;
use std::fs::File;
use std::io::{Read, Take};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::mpsc;
use std::{io, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use pgscan::Report;

use crate::size::human;

/// This is longer than any key that can be compressed into a third of an 8 kB page, which is the
/// maximum size of a B-tree entry.
const MAX_LINE_BYTES: usize = 1 << 20;
/// This many keys take about 5 GB of memory.
const MAX_LINES: usize = 50_000_000;
const MAX_KEY_FILE_BYTES: u64 = 2 << 30;
/// This is enough for about five million relations.
const MAX_BASELINE_BYTES: u64 = 4 << 30;
/// A scan keeps about 200 files open at most. The rest is for all other purposes.
const OPEN_FILES: u16 = 256;

const TERMINATING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];

/// Turns a write beyond `ulimit -f` into an error, like a write to a full disk, instead of a core
/// dump.
pub fn survive_file_size_limit() {
    SigSet::from(Signal::SIGXFSZ).thread_block().expect("the signal is valid");
}

/// Blocks the signals that end the process until `work` is done.
///
/// The kernel delivers a signal to any thread that does not block it. All other threads must
/// therefore have been started within this function or [`keep_signals_from_new_threads`].
pub fn defer_signals<T>(work: impl FnOnce() -> T) -> T {
    let before = SigSet::from_iter(TERMINATING).thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let result = work();
    before.and_then(|mask| mask.thread_set_mask()).expect("the signals are valid");
    result
}

/// Runs `work` so that the threads that it starts block the signals, even those that outlive it. A
/// signal still ends the process at once while `work` runs.
pub fn keep_signals_from_new_threads<T>(work: impl FnOnce() -> T) -> T {
    let (done, wait) = mpsc::channel::<()>();
    // This thread only exists so that one thread does not block the signals.
    let Ok(receiver) = thread::Builder::new().spawn(move || _ = wait.recv()) else { return work() };
    let result = defer_signals(work);
    drop(done);
    receiver.join().expect("the thread cannot panic");
    result
}

/// Raises the limit on open files if necessary. Otherwise a failure to open a file could be
/// mistaken for damage.
pub fn reserve_descriptors() -> io::Result<()> {
    let (needed, (soft, hard)) = (OPEN_FILES.into(), getrlimit(Resource::RLIMIT_NOFILE)?);
    if hard < needed {
        let why = format!("{needed} open files are needed, and ulimit -n allows only {hard}");
        return Err(io::Error::other(why));
    } else if soft < needed {
        setrlimit(Resource::RLIMIT_NOFILE, needed, hard)?;
    }
    Ok(())
}

pub fn open_baseline(path: &Path) -> io::Result<Take<File>> {
    let file = File::open(path)?;
    check_size(file.metadata()?.len(), MAX_BASELINE_BYTES)?;
    Ok(file.take(MAX_BASELINE_BYTES))
}

/// Reads a list of keys. It stops as soon as a limit is exceeded, because a pipe may never end.
pub fn read_keys(input: impl AsFd) -> io::Result<Vec<u8>> {
    let mut file = File::from(input.as_fd().try_clone_to_owned()?);
    check_size(file.metadata()?.len(), MAX_KEY_FILE_BYTES)?;
    let (mut bytes, mut line_start) = (Vec::new(), 0);
    // Lines can end with LF, CR or CRLF, so the number of lines is the larger of these two counts.
    let (mut feeds, mut returns) = (0, 0);
    loop {
        let start = bytes.len();
        if file.by_ref().take(64 << 10).read_to_end(&mut bytes)? == 0 {
            return Ok(bytes);
        }
        for (at, &byte) in (start..).zip(&bytes[start..]) {
            match byte {
                b'\n' => (feeds, line_start) = (feeds + 1, at + 1),
                b'\r' => (returns, line_start) = (returns + 1, at + 1),
                _ if at - line_start < MAX_LINE_BYTES => {}
                _ => {
                    let (line, max) = (feeds.max(returns) + 1, human(MAX_LINE_BYTES as u64));
                    return Err(io::Error::other(format!("line {line} is longer than {max}")));
                }
            }
        }
        if feeds.max(returns) > MAX_LINES {
            let millions = MAX_LINES / 1_000_000;
            return Err(io::Error::other(format!("there are more than {millions} million lines")));
        }
        check_size(bytes.len() as u64, MAX_KEY_FILE_BYTES)?;
    }
}

fn check_size(bytes: u64, max_bytes: u64) -> io::Result<()> {
    if bytes > max_bytes {
        return Err(io::Error::other(format!("the file is larger than {}", human(max_bytes))));
    }
    Ok(())
}

/// The reason why the command could not run.
pub type Failure = Box<dyn Error>;

pub type Outcome = Result<Exit, Failure>;

/// The exit status. Scripts depend on the numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Damaged = 1,
    CouldNotRun = 2,
    AboveLimit = 3,
    NotVerified = 4,
}

impl Exit {
    pub const HELP: &str = "\
Exit status:
  0  success: every relation was read, or was skipped for a stated reason
  1  something is damaged or unreadable; the other relations are still reported
  2  pgscan could not run, or could not write its output
  3  a limit is exceeded (--fail-above, --max-age), or collations finds work to do
  4  not verified: no damage was found, but evidence that the result needs is missing";

    pub fn of<T>(report: &Report<T>) -> Self {
        Self::with_limits(report, &[])
    }

    /// `exceeded` describes each limit that was exceeded.
    pub fn with_limits<T>(report: &Report<T>, exceeded: &[String]) -> Self {
        match () {
            () if report.found_damage() => Self::Damaged,
            () if !exceeded.is_empty() => Self::AboveLimit,
            () if report.not_verified().next().is_some() => Self::NotVerified,
            () => Self::Success,
        }
    }
}
