//! `table --sample`.

use datadir::Columns;
use heapscan::{SampleOptions, Table};
use pagefile::{BlockNumber, Findings};

use super::why_not_heap;
use crate::survey::{Survey, Wanted};
use crate::{Error, Job, Report, Status, warnings};

/// What [`Job::sample`] found in one table. If all its blocks were sampled, the figures are exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Estimates {
    /// The blocks that they rest on.
    pub sampled_blocks: BlockNumber,
    /// Its rows.
    pub estimated_live_rows: u64,
    /// Its dead tuples and dead line pointers.
    pub estimated_dead_rows: u64,
}

impl Job<'_> {
    /// Estimates the rows of tables, materialized views and TOAST tables as `ANALYZE` does.
    ///
    /// # Errors
    /// As for [any job](Job).
    pub fn sample(&self, options: &SampleOptions) -> Result<Report<Estimates>, Error> {
        self.input.check_random_access()?;
        let mut survey = Survey::new(self, Wanted::Tables, Columns::None)?;
        let (transactions, options) = (self.input.transactions(), options.estimates_only());
        for mut target in std::mem::take(&mut survey.targets) {
            if let (Ok(_), Some(reason)) = (&target.fork, why_not_heap(&target.subject)) {
                target.fork = Err(Status::skipped(reason));
            }
            let Ok(fork) = target.fork.clone() else {
                survey.add_row(target, None, Findings::default());
                continue;
            };
            let sample =
                Table::new(fork, &transactions).sample(&options, self.scan.per_stream())?;
            let estimates = Estimates {
                sampled_blocks: sample.sampled_blocks,
                estimated_live_rows: sample.estimated_live_rows,
                estimated_dead_rows: sample.estimated_dead_rows,
            };
            let has_grounds = sample.sampled_blocks > 0 || target.size == 0;
            let figures = (has_grounds && sample.findings.problems.is_empty()).then_some(estimates);
            survey.add_io(Some(sample.io));
            survey.add_row(target, figures, sample.findings);
        }
        survey.report.warnings.extend(warnings::of_transactions(&transactions));
        Ok(survey.finish())
    }
}
