//! The `pgscan` command. It parses the options, runs one job of the library, prints the report and
//! chooses the exit status.

#![forbid(unsafe_code)]

mod age;
mod args;
mod commands;
mod messages;
mod output;
mod process;
mod size;

use std::process::ExitCode;

use crate::commands::Cli;
use crate::process::{Exit, Outcome};

fn main() -> ExitCode {
    process::survive_file_size_limit();
    let exit = parse_and_run().unwrap_or_else(|error| {
        messages::failure(&*error);
        Exit::CouldNotRun
    });
    ExitCode::from(exit as u8)
}

fn parse_and_run() -> Outcome {
    match Cli::from_arguments() {
        Ok(cli) => {
            messages::set_quiet(cli.quiet);
            cli.command.run()
        }
        Err(usage) if usage.use_stderr() => usage.exit(),
        // clap's own `exit` would report success even if the help could not be written.
        Err(help) => output::to_stdout(|_| help.print()).map(|()| Exit::Success),
    }
}
