//! The outputs of a command that can write several documents from one run.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use pgscan::Report;
use pgscan::json::Figures;

use super::{Format, files};
use crate::args::CommonArgs;
use crate::messages;
use crate::process::Failure;

/// The heading of these options in the help.
pub const HEADING: &str = "Output files (a FILE of - means stdout, instead of the table)";

#[derive(Clone, Copy)]
pub enum Document {
    Table,
    Json,
    Sql,
    Html,
    Prometheus,
}

/// The documents that the user has asked for.
pub struct Documents<'a> {
    common: &'a CommonArgs,
    to_stdout: Option<Document>,
    to_files: Vec<(Document, &'a PathBuf)>,
}

impl<'a> Documents<'a> {
    /// A scan can take hours, so this checks the files before it starts. None may replace the input
    /// or `other_input`.
    pub fn check(
        common: &'a CommonArgs,
        options: impl IntoIterator<Item = (Document, &'a Option<PathBuf>)>,
        other_input: Option<&Path>,
    ) -> Result<Self, Failure> {
        let given = options.into_iter().filter_map(|(document, it)| Some((document, it.as_ref()?)));
        let (to_stdout, to_files): (Vec<_>, Vec<_>) = given.partition(|it| it.1.as_os_str() == "-");
        if to_stdout.len() + usize::from(common.format != Format::Table) > 1 {
            return Err("only one of --format and the output files can write to stdout".into());
        }
        let inputs: Vec<_> = other_input.into_iter().chain([&*common.path]).collect();
        files::check(to_files.iter().map(|(_, path)| path.as_path()), &inputs)?;
        Ok(Self { common, to_stdout: to_stdout.first().map(|it| it.0), to_files })
    }

    /// Writes the files, and then prints the report.
    pub fn write<T: Figures>(
        &self,
        report: &Report<T>,
        write: impl Fn(Document, &mut dyn Write) -> io::Result<()>,
    ) -> Result<(), Failure> {
        let CommonArgs { format, io_stats, .. } = *self.common;
        files::write(&self.to_files, &write)?;
        let Some(document) = self.to_stdout else {
            let (table, json) = (Document::Table, Document::Json);
            return super::print(
                report,
                format,
                io_stats,
                |it| write(table, it),
                |it| write(json, it),
            );
        };
        super::to_stdout(|out| write(document, out))?;
        if io_stats {
            messages::io_stats(report);
        }
        Ok(())
    }
}
