//! The steps that most commands share: open the input, run one job on it, and print the report.

use pgscan::{Error, Job, Pattern, Report};

use crate::args::{CommonArgs, Relations};
use crate::exit::{Exit, Failure, Outcome};
use crate::messages::{self, Progress};
use crate::output::{self, Tabular};
use crate::process;

/// The input and the patterns of a job, before anything is opened.
pub struct Runner<'a> {
    args: &'a CommonArgs,
    patterns: &'a [Pattern],
    random_access: bool,
}

impl<'a> Runner<'a> {
    pub fn new(args: &'a CommonArgs, patterns: &'a [Pattern]) -> Self {
        Self { args, patterns, random_access: false }
    }

    pub fn of(relations: &'a Relations) -> Self {
        Self::new(&relations.common, &relations.patterns)
    }

    /// Marks a job that cannot read a compressed archive. Such an archive is then refused at once,
    /// and not after a pass over all of it.
    pub fn random_access(self) -> Self {
        Self { random_access: true, ..self }
    }

    /// Opens the input and runs the job, with a progress bar.
    pub fn job<T>(&self, job: impl FnOnce(&Job<'_>) -> Result<T, Error>) -> Result<T, Failure> {
        process::reserve_descriptors()?;
        let CommonArgs { path, input, io, .. } = self.args;
        let (progress, options) = Progress::attach(io.options_before_opening());
        let options = input.options().random_access(self.random_access).scan_options(options);
        let input = pgscan::Input::open_with(path, &options)?;
        drop(progress);
        let (progress, options) = Progress::attach(io.options(input.layout().block_size())?);
        let selection = self.args.selection(self.patterns);
        let result = job(&Job::new(&input).selection(selection).scan_options(options));
        drop(progress);
        // The input's warnings can explain a failure, for example why a name was not found.
        Ok(result.inspect_err(|_| messages::warnings(input.warnings()))?)
    }

    /// Runs the job, and prints its warnings, its problems and its report.
    pub fn show<T: Tabular>(
        &self,
        job: impl FnOnce(&Job<'_>) -> Result<Report<T>, Error>,
    ) -> Outcome {
        let mut report = self.job(job)?;
        messages::announce(&mut report, &[]);
        let CommonArgs { format, io_stats, .. } = *self.args;
        output::print(
            &report,
            format,
            io_stats,
            |out| T::table(&report, out),
            |out| report.write_json(out),
        )?;
        let exit = Exit::of(&report);
        // The process is about to end, and freeing every row would only delay that.
        std::mem::forget(report);
        Ok(exit)
    }
}
