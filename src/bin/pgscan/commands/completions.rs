//! `completions`.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::Cli;
use crate::exit::{Exit, Outcome};
use crate::output;

#[derive(Args)]
pub struct CompletionsArgs {
    /// The shell that will read the script
    shell: Shell,
}

impl CompletionsArgs {
    pub fn run(&self) -> Outcome {
        // `generate` panics if it cannot write.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "pgscan", &mut script);
        output::to_stdout(|out| out.write_all(&script))?;
        Ok(Exit::Success)
    }
}
