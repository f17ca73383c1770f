//! The exit statuses.

use std::error::Error;

use pgscan::Report;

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
}

impl Exit {
    pub const HELP: &str = "\
Exit status:
  0  success: every relation was read, or was skipped for a stated reason
  1  something is damaged or unreadable; the other relations are still reported
  2  pgscan could not run, or could not write its output
  3  report found more index bloat than --fail-above allows, or a copy older than --max-age";

    pub fn of<T>(report: &Report<T>) -> Self {
        if report.found_damage() { Self::Damaged } else { Self::Success }
    }
}
