//! The `pgscan` command: flags in, a rendered report and an exit status out.

#![forbid(unsafe_code)]

mod args;
mod fields;
mod render;
mod size;

use std::error::Error;
use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use clap::Parser;
use pagefile::{OpenCause, OpenError};
use pgscan::{Report, Status};

use crate::args::{Cli, Command, Format, IndexArgs};

const DAMAGED: u8 = 1;
const COULD_NOT_RUN: u8 = 2;

fn main() -> ExitCode {
    let Command::Index(args) = Cli::parse().command;
    index(&args).unwrap_or_else(|error| {
        say("error", &error);
        if wants_file_hint(&*error) {
            say("hint", "SELECT pg_relation_filepath('my_index') gives an index's file");
        }
        ExitCode::from(COULD_NOT_RUN)
    })
}

fn index(args: &IndexArgs) -> Result<ExitCode, Box<dyn Error>> {
    let relation = args.input.options().open(&args.path)?;
    let options = args.io.options(relation.fork().layout().block_size())?;
    let report = pgscan::index_report(&relation, &options)?;
    tell_findings(&report);

    match print(&report, args) {
        // A reader that has seen enough, such as `head`, is no error.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write the results: {error}").into())
        }
        _ if report.found_damage() => Ok(ExitCode::from(DAMAGED)),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn print(report: &Report, args: &IndexArgs) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match args.format {
        Format::Table => render::table(report, &mut out)?,
        Format::Json => render::json(report, &mut out)?,
        Format::Csv => render::csv(report, &mut out)?,
    }
    match args.format {
        Format::Table if args.io_stats => render::io_stats(report, &mut out)?,
        Format::Csv if args.io_stats => render::io_stats(report, &mut io::stderr())?,
        _ => {}
    }
    out.flush()
}

fn tell_findings(report: &Report) {
    report.warnings.iter().for_each(|warning| say("warning", warning));
    for relation in &report.relations {
        let Status::Damaged(problems) = &relation.status else { continue };
        problems.listed().iter().for_each(|problem| say("error", problem));
        if let unlisted @ 1.. = problems.count() - problems.listed().len() as u64 {
            say("error", format_args!("{}: {unlisted} more problems", relation.path.display()));
        }
    }
}

fn wants_file_hint(error: &(dyn Error + 'static)) -> bool {
    matches!(error.downcast_ref(), Some(btree_stats::Error::NotAnIndex(..)))
        || matches!(
            error.downcast_ref(),
            Some(OpenError { cause: OpenCause::Directory | OpenCause::NotARelation(_), .. })
        )
}

fn say(label: &str, message: impl Display) {
    // There is nowhere to report that stderr is closed.
    let _ = writeln!(io::stderr(), "pgscan: {label}: {message}");
}
