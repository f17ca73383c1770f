//! pgscan's peak resident memory.
//!
//! Linux starts a child's `ru_maxrss` at the size of the process that spawned it. So a fresh copy
//! of this program, which has allocated nothing, spawns pgscan and reports on its only child.

use std::env;
use std::ffi::OsString;
use std::process::{Command, ExitCode, Output};

use nix::sys::resource::{UsageWho, getrusage};

/// As the first argument, makes this program the launcher of the command that follows.
pub const LAUNCHER_FLAG: &str = "--report-peak-of";

const RUNS: usize = 3;

/// The greatest resident size seen in one case.
pub struct Peak {
    pub case: String,
    pub bytes: u64,
}

impl Peak {
    /// Runs the command a few times, and has `check` look at each output.
    pub fn of(case: impl Into<String>, command: &Command, check: impl Fn(&Output)) -> Self {
        let run = |_| {
            let (output, bytes) = run_launched(command);
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            check(&output);
            bytes
        };
        Self { case: case.into(), bytes: (0..RUNS).map(run).fold(0, u64::max) }
    }
}

/// What this method reports for a program that does nothing.
pub fn floor_bytes() -> u64 {
    run_launched(&Command::new("true")).1
}

/// Runs a command, then prints its peak in bytes as the last line of stderr.
pub fn launch(command: &[OsString]) -> ExitCode {
    let status = Command::new(&command[0]).args(&command[1..]).status().expect("cannot launch");
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).expect("getrusage failed");
    eprintln!("\n{}", usage.max_rss() * 1024);
    if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run_launched(command: &Command) -> (Output, u64) {
    let mut launcher = Command::new(env::current_exe().expect("cannot find this program"));
    launcher.arg(LAUNCHER_FLAG).arg(command.get_program()).args(command.get_args());
    let output = launcher.output().expect("cannot run the launcher");
    let stderr = String::from_utf8_lossy(&output.stderr);
    let bytes = stderr.lines().last().and_then(|line| line.parse().ok());
    let bytes = bytes.unwrap_or_else(|| panic!("the launcher gave no size: {stderr}"));
    (output, bytes)
}
