//! Estimating rows from a sample of blocks.

use datadir::Columns;
use heapscan::{SampleOptions, Table};
use pagefile::BlockNumber;

use crate::survey::{Survey, Wanted};
use crate::{Error, Job, Report, warnings};

/// The result of [`Job::sample`] for one table. The figures are exact if all its blocks were
/// sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Estimates {
    /// The number of blocks in the sample.
    pub sampled_blocks: BlockNumber,
    /// The estimated number of live rows.
    pub estimated_live_rows: u64,
    /// The estimated number of dead tuples and dead line pointers.
    pub estimated_dead_rows: u64,
    /// How many of those live and dead rows belong to transactions whose outcome is unknown.
    pub estimated_unknown_rows: u64,
}

impl Job<'_> {
    /// Estimates the row counts of tables, materialized views and TOAST tables as `ANALYZE` does
    /// (`acquire_sample_rows`).
    ///
    /// # Errors
    /// Returns the errors of [every job](Job).
    pub fn sample(&self, options: &SampleOptions) -> Result<Report<Estimates>, Error> {
        self.input.check_random_access()?;
        let mut survey = Survey::new(self, Wanted::Tables, Columns::None)?;
        let (transactions, options) = (self.input.transactions(), options.estimates_only());
        for target in &mut survey.targets {
            if let Some(reason) = target.subject.why_not_heap() {
                target.skip(reason);
            }
        }
        let mut report = survey.run_each(|fork, findings| {
            let table = Table::new(fork.clone(), &transactions);
            let sample = table.sample(&options, self.scan.per_stream())?;
            findings.append(sample.findings);
            let estimates = Estimates {
                sampled_blocks: sample.sampled_blocks,
                estimated_live_rows: sample.estimated_live_rows,
                estimated_dead_rows: sample.estimated_dead_rows,
                estimated_unknown_rows: sample.estimated_unknown.total(),
            };
            let has_evidence = sample.sampled_blocks > 0 || fork.size() == 0;
            Ok((has_evidence.then_some(estimates), sample.io))
        })?;
        report.add_warnings(warnings::of_transactions(&transactions));
        let unknown =
            report.rows.iter().filter_map(|row| Some(row.figures?.estimated_unknown_rows));
        report.add_warnings(warnings::of_unknown_rows(unknown.sum()));
        self.input.check_storage()?;
        Ok(report)
    }
}
