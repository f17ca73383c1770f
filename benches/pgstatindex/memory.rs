//! pgscan's peak resident memory.
//!
//! Linux starts a child's `ru_maxrss` at the size of the process that spawned it. So a fresh copy
//! of this program, which has allocated nothing, spawns pgscan and reports on its only child.

use std::env;
use std::ffi::OsString;
use std::process::{Command, ExitCode, Output};

use nix::sys::resource::{UsageWho, getrusage};

use crate::subject::Subject;

/// As the first argument, makes this program the launcher of the command that follows.
pub const LAUNCHER_FLAG: &str = "--report-peak-of";

const RUNS: usize = 3;
const OPTIONS: [&str; 11] = [
    "",
    "-j1",
    "-j64",
    "-j1024",
    "--io-method sync",
    "--io-method worker",
    "--io-method io_uring",
    "--io-method sync --direct",
    "--io-method worker --direct",
    "--io-method io_uring --direct",
    "-j1024 --direct",
];

/// The greatest resident size seen under one choice of options.
pub struct Peak {
    pub options: &'static str,
    pub bytes: u64,
}

/// Measures every choice of options that can run here.
pub fn peaks(subject: &Subject) -> Vec<Peak> {
    eprintln!("Measuring memory");
    let run_once = |options| {
        let (output, bytes) = run_launched(&subject.pgscan(options));
        subject.check(options, &output);
        bytes
    };
    let measure =
        |options| Peak { options, bytes: (0..RUNS).map(|_| run_once(options)).fold(0, u64::max) };
    OPTIONS.into_iter().filter(|options| subject.can_run(options)).map(measure).collect()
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
