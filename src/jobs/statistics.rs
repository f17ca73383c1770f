//! The jobs that make figures from each selected relation by itself.

use btree_stats::IndexStats;
use datadir::Columns;
use heapscan::{SampleOptions, Table, TableFold, TableStats};
use pagefile::{BlockNumber, Fold, Fork, ForkKind};

use crate::plan::{Plan, Step, Survey, Wanted, index_fold};
use crate::{Error, Job, Report, Row, Subject, WarningKind};

/// The result of [`Job::prewarm`] for one relation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prewarmed {
    /// The number of blocks that were read, which is what `pg_prewarm` returns.
    pub blocks: BlockNumber,
}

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
    /// Lists the selected relations with the sizes of their files. Only the catalogs are read.
    ///
    /// # Errors
    /// Returns the errors of [every job](Job).
    pub fn list(&self) -> Result<Report<()>, Error> {
        self.run(|plan| {
            let mut survey = Survey::new(plan, Wanted::All, Columns::None)?;
            for target in &mut survey.targets {
                if let Ok(fork) = &target.fork {
                    target.findings = fork.findings().clone();
                }
            }
            survey.needs_exact_pages = false;
            survey.finish_with(plan, |_, target| target.fork.is_ok().then_some(()))
        })
    }

    /// Returns the statistics that `pgstatindex`, `pgstathashindex` and `pgstatginindex` give.
    /// Indexes of other access methods are skipped.
    ///
    /// # Errors
    /// Returns the errors of [every job](Job).
    pub fn index(&self) -> Result<Report<IndexStats>, Error> {
        let version = self.input.version();
        let mut report = self.run(|plan| {
            Survey::new(plan, Wanted::Indexes, Columns::None)?.fold_each(
                plan,
                |subject| index_fold(subject, version).err(),
                |subject| {
                    index_fold(subject, version).unwrap_or_else(|_| unreachable!("it is skipped"))
                },
                |fold, fork, findings| fold.finish(fork, findings),
            )
        })?;
        let has_density = |row: &Row<_>| matches!(row.figures, Some(IndexStats::Btree(_)));
        if report.rows.iter().any(has_density) {
            report.require(|kind| *kind == WarningKind::VersionAssumed);
        }
        Ok(report)
    }

    /// Returns the statistics that `pgstattuple` gives for tables, materialized views and TOAST
    /// tables.
    ///
    /// # Errors
    /// Returns the errors of [every job](Job).
    pub fn table(&self) -> Result<Report<TableStats>, Error> {
        let transactions = self.input.transactions();
        let mut report = self.run(|plan| {
            Survey::new(plan, Wanted::Tables, Columns::None)?.fold_each(
                plan,
                Subject::why_not_heap,
                |_| TableFold::new(&transactions),
                |fold, fork, _| Some(fold.finish(fork)),
            )
        })?;
        let unknown = report.rows.iter().filter_map(|row| Some(row.figures?.unknown.total()));
        report.warn_about_rows(&transactions, unknown.sum(), "");
        report.require(|kind| *kind == WarningKind::VersionAssumed);
        Ok(report)
    }

    /// Estimates the row counts of tables, materialized views and TOAST tables as `ANALYZE` does
    /// (`acquire_sample_rows`).
    ///
    /// # Errors
    /// Returns the errors of [every job](Job).
    pub fn sample(&self, options: &SampleOptions) -> Result<Report<Estimates>, Error> {
        let (transactions, options) = (self.input.transactions(), options.estimates_only());
        let mut report = self.run(|plan| {
            plan.check_random_access()?;
            let mut survey = Survey::new(plan, Wanted::Tables, Columns::None)?;
            let (steps, mut figures) = (survey.main_forks(Subject::why_not_heap), Vec::new());
            for Step { target, fork, .. } in &steps {
                let table = Table::new(fork.clone(), &transactions);
                let sample = table.sample(&options, plan.scan.per_stream())?;
                let has_evidence = sample.sampled_blocks > 0 || fork.size() == 0;
                figures.push(has_evidence.then_some(Estimates {
                    sampled_blocks: sample.sampled_blocks,
                    estimated_live_rows: sample.estimated_live_rows,
                    estimated_dead_rows: sample.estimated_dead_rows,
                    estimated_unknown_rows: sample.estimated_unknown.total(),
                }));
                survey.targets[*target].is_read = true;
                survey.targets[*target].findings.append(sample.findings);
                survey.add_io(Some(sample.io));
            }
            survey.finish_with_statistics(plan, &steps, figures)
        })?;
        let unknown =
            report.rows.iter().filter_map(|row| Some(row.figures?.estimated_unknown_rows));
        report.warn_about_rows(&transactions, unknown.sum(), "");
        Ok(report)
    }

    /// Reads the main fork of each selected relation into the kernel's page cache, as `pg_prewarm`
    /// does in the mode `read`.
    ///
    /// # Errors
    /// Returns the errors of [every job](Job).
    pub fn prewarm(&self) -> Result<Report<Prewarmed>, Error> {
        self.run(|plan| {
            plan.check_random_access()?;
            let buffered = plan.scan.per_stream().clone().direct(false);
            let plan = Plan { scan: plan.scan.clone().stream_options(buffered), ..plan.clone() };
            let survey = Survey::new(&plan, Wanted::All, Columns::None)?;
            Survey { needs_exact_pages: false, ..survey }.fold_each(
                &plan,
                Subject::why_opaque,
                |_| (),
                |(), fork, _| Some(Prewarmed { blocks: fork.block_count() }),
            )
        })
    }

    /// Runs a [`Fold`] of your own over every fork of the selected relations. Each block is read
    /// once, and a compressed archive is decompressed once.
    ///
    /// `new_fold` returns an empty fold for a part of a fork. A row's figures are the merged fold of
    /// each of its forks. Unless the selection has patterns to include, the files that the catalogs
    /// do not mention have rows too.
    ///
    /// A fold does not receive damaged pages, so check the status of its row.
    ///
    /// ```
    /// use pgscan::{Input, Job};
    ///
    /// # let (copy, _) = testkit::cluster_fixtures::unpack(18);
    /// # let path = &copy.path;
    /// let input = Input::open(path)?;
    /// // The fold `()` computes nothing.
    /// let report = Job::new(&input).fold(|_relation, _fork| ())?;
    /// assert!(report.rows.iter().any(|row| row.figures.as_ref().is_some_and(|it| it.len() == 3)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// The same as for [`verify`](Self::verify).
    pub fn fold<F: Fold>(
        &self,
        new_fold: impl Fn(&Subject, &Fork) -> F + Sync,
    ) -> Result<Report<Vec<(ForkKind, F)>>, Error> {
        self.run(|plan| {
            let (mut survey, _) = Survey::of_all_forks(plan, Columns::None)?;
            survey.targets.iter_mut().for_each(|target| target.is_hidden_if_sound = false);
            let steps = survey.all_forks();
            let watched = survey.prepare(plan, &steps);
            let results = survey.read(
                plan,
                &steps,
                watched,
                |at| new_fold(&survey.targets[steps[at].target].subject, &steps[at].fork),
                |at, fold, _| (steps[at].fork.kind(), fold),
            )?;
            let mut folds = survey.absorb(&steps, results).into_iter();
            survey.finish_with(plan, |_, target| {
                let own: Vec<_> = folds.by_ref().take(target.forks().count()).collect();
                (!own.is_empty()).then_some(own)
            })
        })
    }
}
