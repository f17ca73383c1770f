//! The `completions` command.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::Cli;
use crate::exit::{Exit, Outcome};
use crate::output;

#[derive(Args)]
pub struct CompletionsArgs {
    /// The shell to print the script for
    shell: Shell,
}

impl CompletionsArgs {
    pub fn run(&self) -> Outcome {
        // `generate` panics if a write fails, so it writes to memory first.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "pgscan", &mut script);
        output::to_stdout(|out| out.write_all(&script))?;
        Ok(Exit::Success)
    }
}
