//! The commands `man` and `completions`, whose output is generated from the same text as `--help`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Command};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::output::{self, files};
use crate::process::{Exit, Failure, Outcome};

#[derive(Args)]
pub struct CompletionsArgs {
    /// The shell to print the script for
    shell: Shell,
}

impl CompletionsArgs {
    pub fn run(&self, mut pgscan: Command) -> Outcome {
        // `generate` panics if a write fails, so it writes to memory first.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut pgscan, "pgscan", &mut script);
        output::to_stdout(|out| out.write_all(&script))?;
        Ok(Exit::Success)
    }
}

#[derive(Args)]
pub struct ManArgs {
    /// The command whose page to print [default: the page of pgscan itself]
    command: Option<String>,

    /// Write all pages into this directory, which is created if it does not exist
    #[arg(long, value_name = "DIR", conflicts_with = "command")]
    output_dir: Option<PathBuf>,
}

impl ManArgs {
    pub fn run(&self, pgscan: Command) -> Outcome {
        let mut pgscan = pgscan.disable_help_subcommand(true);
        pgscan.build();
        if let Some(directory) = &self.output_dir {
            write_all(&pgscan, directory)?;
        } else {
            let command = self.command.as_ref().map_or(Ok(&pgscan), |name| find(&pgscan, name))?;
            output::to_stdout(|out| write(command, out))?;
        }
        Ok(Exit::Success)
    }
}

fn find<'a>(pgscan: &'a Command, name: &str) -> Result<&'a Command, String> {
    pgscan.find_subcommand(name).ok_or_else(|| {
        let names: Vec<_> = pgscan.get_subcommands().map(Command::get_name).collect();
        format!("there is no command {name}; the commands are {}", names.join(", "))
    })
}

fn write_all(pgscan: &Command, directory: &Path) -> Result<(), Failure> {
    fs::create_dir_all(directory).map_err(|error| files::cannot_write(directory, error))?;
    let commands = [pgscan].into_iter().chain(pgscan.get_subcommands());
    let pages: Vec<_> = commands.map(|it| (it, directory.join(page(it).get_filename()))).collect();
    files::write(&pages, write)
}

fn page(command: &Command) -> Man {
    Man::new(command.clone()).source(concat!("pgscan ", env!("CARGO_PKG_VERSION")))
}

fn write(command: &Command, mut out: &mut dyn Write) -> io::Result<()> {
    // `Man` would join the examples into one paragraph under the heading EXTRA, so the sections
    // after the options are written here.
    page(&command.clone().after_help(None::<&str>)).render(&mut out)?;
    let mut roff = Roff::new();
    let after_help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    for (title, lines) in after_help.split("\n\n").filter_map(|part| part.split_once(":\n")) {
        roff.control("SH", [&*title.to_uppercase()]).control("nf", []);
        for line in lines.lines() {
            roff.text([roman(line.trim_start())]);
        }
        roff.control("fi", []);
    }
    roff.to_writer(out)
}
