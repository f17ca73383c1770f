//! The steps that most commands share: open the input, run one job on it, and print the report.

use pgscan::{Job, Pattern, Report};

use crate::args::{CommonArgs, Relations};
use crate::exit::{Exit, Failure, Outcome};
use crate::output::{self, Figures};
use crate::progress::Progress;
use crate::{hints, limits, messages};

/// The input and the patterns of a job, before anything is opened.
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

    /// Marks a job that cannot read a compressed archive. Such an archive is then refused at once,
    /// and not after a pass over all of it.
    pub fn random_access(self) -> Self {
        Self { random_access: true, ..self }
    }

    /// Runs the job with a progress bar, and prints its warnings and problems.
    pub fn report<T>(
        &self,
        job: impl FnOnce(&Job<'_>) -> JobResult<T>,
    ) -> Result<Report<T>, Failure> {
        limits::reserve_descriptors()?;
        let CommonArgs { path, input, io, .. } = self.args;
        let (progress, options) = Progress::attach(io.options_before_opening());
        let options = input.options().random_access(self.random_access).scan_options(options);
        let input = pgscan::Input::open_with(path, &options)?;
        drop(progress);
        let (progress, options) = Progress::attach(io.options(input.layout().block_size())?);
        let selection = self.args.selection(self.patterns);
        let report = job(&Job::new(&input).selection(selection).scan_options(options));
        drop(progress);
        // The input's warnings can explain a failure, for example why a name was not found.
        let mut report = report.inspect_err(|_| {
            messages::warnings(input.warnings());
        })?;
        let warnings = report.typed_warnings();
        messages::warnings(&warnings);
        messages::problems(&report);
        report.warnings = warnings.iter().map(hints::with_warning).collect();
        Ok(report)
    }

    /// Like [`report`](Self::report), and also prints the report.
    pub fn show<T: Figures>(&self, job: impl FnOnce(&Job<'_>) -> JobResult<T>) -> Outcome {
        let report = self.report(job)?;
        output::print(&report, self.args.format, self.args.io_stats)?;
        let exit = Exit::of(&report);
        // The process is about to end, and freeing every row would only delay that.
        std::mem::forget(report);
        Ok(exit)
    }
}
