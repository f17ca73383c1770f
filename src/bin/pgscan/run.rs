//! What every command does: open the input, run one job on it, and show the report.

use pgscan::{Job, Pattern, Report};

use crate::args::{CommonArgs, Relations};
use crate::exit::{Exit, Failure, Outcome};
use crate::output::{self, Figures};
use crate::progress::Progress;
use crate::{hints, limits, messages};

/// A job's input and relations, before anything is opened.
pub struct Run<'a> {
    args: &'a CommonArgs,
    patterns: &'a [Pattern],
    random_access: bool,
}

type JobResult<T> = Result<Report<T>, pgscan::Error>;

impl<'a> Run<'a> {
    pub fn new(args: &'a CommonArgs, patterns: &'a [Pattern]) -> Self {
        Self { args, patterns, random_access: false }
    }

    pub fn of(relations: &'a Relations) -> Self {
        Self::new(&relations.common, &relations.patterns)
    }

    /// For a job that would refuse a compressed archive, so that it does before reading it.
    pub fn random_access(self) -> Self {
        Self { random_access: true, ..self }
    }

    /// Runs the job under a progress bar, and tells its warnings and problems.
    pub fn report<T>(
        &self,
        job: impl FnOnce(&Job<'_>) -> JobResult<T>,
    ) -> Result<Report<T>, Failure> {
        limits::reserve_descriptors()?;
        let CommonArgs { path, input, io, .. } = self.args;
        let (progress, options) = Progress::attach(io.options_before_opening());
        let input =
            input.options().random_access(self.random_access).scan_options(options).open(path)?;
        drop(progress);
        let (progress, options) = Progress::attach(io.options(input.layout().block_size())?);
        let selection = self.args.selection(self.patterns);
        let report = job(&Job::new(&input).selection(selection).scan_options(options));
        drop(progress);
        // The state of the copy may be why a name is not found.
        let mut report = report.inspect_err(|_| {
            messages::warnings(input.typed_warnings());
        })?;
        let warnings = report.typed_warnings();
        messages::warnings(&warnings);
        messages::problems(&report);
        report.warnings = warnings.iter().map(hints::with_warning).collect();
        Ok(report)
    }

    /// The same, and prints the report.
    pub fn show<T: Figures>(&self, job: impl FnOnce(&Job<'_>) -> JobResult<T>) -> Outcome {
        let report = self.report(job)?;
        output::print(&report, self.args.format, self.args.io_stats)?;
        let exit = Exit::of(&report);
        // The process ends here, and freeing each row would only delay that.
        std::mem::forget(report);
        Ok(exit)
    }
}
