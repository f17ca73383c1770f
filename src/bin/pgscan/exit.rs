//! How a run ends.

use std::error::Error;

use pgscan::Report;

/// Why the command could not run.
pub type Failure = Box<dyn Error>;

pub type Outcome = Result<Exit, Failure>;

/// The exit status. Scripts depend on the numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Damaged = 1,
    CouldNotRun = 2,
    AboveLimit = 3,
}

impl Exit {
    pub const HELP: &str = "\
Exit status:
  0  everything was read, or skipped with a reason
  1  something is damaged or unreadable; all the rest is reported
  2  could not run
  3  report found more to reclaim than --fail-above allows, or a copy older than --max-age";

    pub fn of<T>(report: &Report<T>) -> Self {
        if report.found_damage() { Self::Damaged } else { Self::Success }
    }
}
