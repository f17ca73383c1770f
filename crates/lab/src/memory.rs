//! pgscan's peak resident memory.
//!
//! On Linux, a child's `ru_maxrss` starts at the size of its parent. To keep that small, pgscan is
//! started by a fresh copy of this program, which then reports the peak of its only child.

use std::env;
use std::ffi::OsString;
use std::process::{Command, ExitCode};

use nix::sys::resource::{UsageWho, getrusage};
use serde_json::Value;

use crate::{Lab, Table, process, verdict};

/// As the first argument, makes this program the launcher of the command that follows.
pub(crate) const LAUNCHER_FLAG: &str = "--report-peak-of";

impl Lab {
    /// Returns a command's peak resident memory over a few runs, in MiB. `check` receives its JSON.
    pub fn peak(&self, command: &Command, check: impl Fn(&Value)) -> f64 {
        let run = |_| {
            let mut launcher = Command::new(env::current_exe().expect("cannot find this program"));
            launcher.arg(LAUNCHER_FLAG).arg(command.get_program()).args(command.get_args());
            let (_, output) = process::time(&mut launcher);
            check(&process::json(&output));
            let stderr = String::from_utf8_lossy(&output.stderr);
            let kibibytes = stderr.lines().last().and_then(|line| line.parse::<f64>().ok());
            kibibytes.unwrap_or_else(|| panic!("the launcher gave no size: {stderr}")) / 1024.0
        };
        (0..self.size(1, 3, 3)).map(run).fold(0.0, f64::max)
    }

    /// Writes a table of named peaks, each beside the allowed maximum.
    pub fn peaks(&self, case: &str, most: f64, peaks: impl IntoIterator<Item = (String, f64)>) {
        let title = format!("{case}: peak resident memory");
        let mut table = Table::new(&title, ["cell", "MiB", "target", "result"]);
        for (name, peak) in peaks {
            let result = verdict(peak <= most).into();
            table.row([name, format!("{peak:.1}"), format!("{most:.1}"), result]);
        }
        self.table(&table);
    }
}

/// Runs a command, then prints its peak in KiB as the last line of stderr.
pub(crate) fn launch(command: &[OsString]) -> ExitCode {
    let status = Command::new(&command[0]).args(&command[1..]).status().expect("cannot launch");
    eprintln!("\n{}", getrusage(UsageWho::RUSAGE_CHILDREN).expect("getrusage failed").max_rss());
    if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
