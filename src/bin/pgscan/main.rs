//! The `pgscan` command: flags in, a rendered report and an exit status out.

#![forbid(unsafe_code)]

mod args;
mod commands;
mod messages;
mod output;
mod progress;
mod size;

use std::error::Error;
use std::process::ExitCode;

use clap::Parser;

use crate::commands::Command;

/// Why the command could not run.
type Failure = Box<dyn Error>;

const DAMAGED: u8 = 1;
const COULD_NOT_RUN: u8 = 2;

const EXIT_STATUS: &str = "\
Exit status:
  0  everything was read, or skipped with a reason
  1  something is damaged or unreadable; all the rest is reported
  2  could not run";

/// Exact statistics from PostgreSQL's files, without a server
#[derive(Parser)]
#[command(version, after_help = EXIT_STATUS)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    ExitCode::from(Cli::parse().command.run().unwrap_or_else(|error| {
        messages::failure(&*error);
        COULD_NOT_RUN
    }))
}
