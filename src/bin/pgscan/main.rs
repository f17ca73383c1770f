//! The `pgscan` command: flags in, a rendered report and an exit status out.

#![forbid(unsafe_code)]

mod args;
mod commands;
mod exit;
mod hints;
mod limits;
mod messages;
mod output;
mod progress;
mod run;
mod signals;
mod size;

use std::process::ExitCode;

use clap::Parser;

use crate::commands::Cli;
use crate::exit::{Exit, Outcome};

fn main() -> ExitCode {
    signals::survive_file_size_limit();
    let exit = parse_and_run().unwrap_or_else(|error| {
        messages::failure(&*error);
        Exit::CouldNotRun
    });
    ExitCode::from(exit as u8)
}

fn parse_and_run() -> Outcome {
    match Cli::try_parse() {
        Ok(cli) => {
            messages::set_quiet(cli.quiet);
            cli.command.run()
        }
        Err(usage) if usage.use_stderr() => usage.exit(),
        // `exit` would call it a success even if the help could not be written.
        Err(help) => output::to_stdout(|_| help.print()).map(|()| Exit::Success),
    }
}
