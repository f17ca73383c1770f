//! The one place where jobs read whole forks, and where a failure of the storage stops them.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use btree_stats::CollationLibraries;
use datadir::{Columns, DataDir, Database, FileCheck};
use pagefile::parallel::lock;
use pagefile::span::TemporarySpace;
use pagefile::{
    BlockNumber, FileSpan, Findings, Fold, Folded, Fork, IoReport, Page, ProblemKind, Scan,
    ScanOptions, readstream,
};

use super::scratch::Scratch;
use crate::job::Opened;
use crate::selection::Selected;
use crate::{Error, Input, Job, Selection};

/// One run of one or more jobs.
#[derive(Clone)]
pub(crate) struct Plan<'a> {
    pub input: &'a Input,
    pub selection: &'a Selection,
    pub scan: ScanOptions,
    pub libraries: &'a CollationLibraries,
    pub scratch: Arc<Scratch>,
    /// While this exists, every read also feeds the manifest's checksums.
    pub file_check: Option<Arc<FileCheck<'a>>>,
}

/// A fold that a job wants on a fork.
#[derive(Clone)]
pub(crate) struct Step {
    /// The position of the fork's target in the job's survey.
    pub target: usize,
    pub fork: Arc<Fork>,
    /// The step that must be finished before this one starts.
    pub after: Option<usize>,
}

/// What the steps of a reading gave.
pub(crate) struct Results<T> {
    pub steps: Vec<(T, Findings)>,
    pub io: Option<IoReport>,
}

impl Job<'_> {
    /// Runs `work`, which is the body of a job.
    ///
    /// Most code treats a file that it cannot read as damaged. So if a request to a cloud or a write to
    /// the temporary file has failed, or the backup has expired, that is the result, whatever `work`
    /// returned.
    pub(crate) fn run<T>(
        &self,
        work: impl FnOnce(&Plan<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.run_with(false, work)
    }

    /// See [`datadir::Manifests::start_check`] for `is_thorough`.
    pub(crate) fn run_with<T>(
        &self,
        is_thorough: bool,
        work: impl FnOnce(&Plan<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let Self { input, selection, scan, libraries } = self;
        let scratch = Scratch::new(Scratch::MEMORY_BYTES);
        let mut plan =
            Plan { input, selection, scan: scan.clone(), libraries, scratch, file_check: None };
        if let Some(check) = plan.dir().map(|dir| dir.manifests().start_check(is_thorough)) {
            (plan.scan, plan.file_check) = (check.scan_options(scan), Some(Arc::new(check)));
        }
        let outcome = work(&plan).map_err(|error| match error {
            Error::Stream(readstream::Error::Source(cause)) => {
                match cause.downcast::<TemporarySpace>() {
                    Ok(no_space) => Error::TemporarySpace(*no_space),
                    Err(cause) => Error::Stream(readstream::Error::Source(cause)),
                }
            }
            other => other,
        });
        plan.dir().map_or(Ok(()), DataDir::check_still_there)?;
        plan.check_remote().and(outcome)
    }
}

impl<'a> Plan<'a> {
    /// Returns `None` if the input is a single file.
    pub fn dir(&self) -> Option<&'a DataDir> {
        match &self.input.opened {
            Opened::File(_) => None,
            Opened::Cluster(dir) => Some(dir),
        }
    }

    fn check_remote(&self) -> Result<(), Error> {
        self.dir().map_or(Ok(()), DataDir::check_remote)?;
        self.scratch.failure().map_or(Ok(()), |it| Err(it.into()))
    }

    /// Fails for a compressed archive. A job calls this unless it only reads whole forks.
    pub fn check_random_access(&self) -> Result<(), Error> {
        Ok(self.dir().map_or(Ok(()), DataDir::check_random_access)?)
    }

    /// Reads the catalogs, and fails if no database can be found.
    pub fn select(&self, dir: &DataDir, columns: Columns) -> Result<Selected, Error> {
        self.selection.resolve(dir, columns, &self.scan, false)?.require_databases()
    }

    /// Returns a database in whose catalogs the indexes of shared catalogs can be looked up. All have
    /// the same definitions for those.
    pub fn any_database(&self, dir: &DataDir) -> Result<Option<Arc<Database>>, Error> {
        Ok(dir.databases(&self.scan)?.list.into_iter().find(|it| !it.is_half_dropped))
    }

    /// Reads each fork once, however many steps want it. Both closures receive the position of a
    /// step. `watched` are files that a manifest's check needs to see.
    pub fn read<F: Fold, T: Send>(
        &self,
        steps: &[Step],
        watched: Vec<FileSpan>,
        new_fold: impl Fn(usize) -> F + Sync,
        finish: impl Fn(usize, F, &mut Findings) -> T + Sync,
    ) -> Result<Results<T>, Error> {
        if steps.is_empty() {
            return Ok(Results { steps: Vec::new(), io: None });
        }
        let (order, positions) = scan_order(steps);
        let forks: Vec<_> = order.iter().map(|&at| Arc::clone(&steps[at].fork)).collect();
        let (mut scan, has_failed) = (Scan::new(&forks), || self.check_remote().is_err());
        for (step, &position) in steps.iter().zip(&positions) {
            step.after.into_iter().for_each(|first| scan.wait(position, positions[first]));
        }
        scan.watch(watched);
        scan.stop_if(&has_failed);
        let finish = |position: usize, Folded { fold, mut findings, .. }: Folded<F>| {
            let result = finish(order[position], fold, &mut findings);
            Some((result, findings))
        };
        let (mut results, io) =
            scan.run(&self.scan, |position| new_fold(order[position]), finish)?;
        let steps = positions.iter().filter_map(|&position| results[position].take()).collect();
        Ok(Results { steps, io: Some(io) })
    }
}

/// Returns the step at each position of a scan, and the position of each step. A scan shares a fork
/// among consecutive positions.
fn scan_order(steps: &[Step]) -> (Vec<usize>, Vec<usize>) {
    let mut first_use =
        foldhash::HashMap::with_capacity_and_hasher(steps.len(), Default::default());
    let mut order = Vec::from_iter(0..steps.len());
    order.sort_by_cached_key(|&at| *first_use.entry(Arc::as_ptr(&steps[at].fork)).or_insert(at));
    let mut positions = vec![0; steps.len()];
    order.iter().enumerate().for_each(|(position, &at)| positions[at] = position);
    (order, positions)
}

/// Carries a value from a finished step to each step that waited for it. The value is dropped when
/// that step is finished too, so memory depends on what is waiting and not on the cluster's size.
pub(crate) struct Handover<T>(Mutex<HashMap<usize, Arc<T>>>);

impl<T> Handover<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn put(&self, step: usize, value: T) {
        lock(&self.0).insert(step, Arc::new(value));
    }

    pub fn get(&self, step: usize) -> Option<Arc<T>> {
        lock(&self.0).get(&step).cloned()
    }

    pub fn take(&self, step: usize) -> Option<Arc<T>> {
        lock(&self.0).remove(&step)
    }
}

/// Lets the steps of one reading have different folds, errors and results.
pub(crate) enum Either<L, R> {
    Left(L),
    Right(R),
}

impl<L: fmt::Display, R: fmt::Display> fmt::Display for Either<L, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Left(error) => error.fmt(f),
            Self::Right(error) => error.fmt(f),
        }
    }
}

impl<L: Fold, R: Fold> Fold for Either<L, R> {
    type Error = Either<L::Error, R::Error>;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), Self::Error> {
        match self {
            Self::Left(fold) => fold.add(block, page).map_err(Either::Left),
            Self::Right(fold) => fold.add(block, page).map_err(Either::Right),
        }
    }

    fn skip(&mut self, block: BlockNumber) {
        match self {
            Self::Left(fold) => fold.skip(block),
            Self::Right(fold) => fold.skip(block),
        }
    }

    fn merge(&mut self, next: Self) {
        match (self, next) {
            (Self::Left(fold), Self::Left(next)) => fold.merge(next),
            (Self::Right(fold), Self::Right(next)) => fold.merge(next),
            _ => unreachable!("all folds of one step have the same kind"),
        }
    }

    fn problem_kind(error: &Self::Error) -> ProblemKind {
        match error {
            Either::Left(error) => L::problem_kind(error),
            Either::Right(error) => R::problem_kind(error),
        }
    }

    fn needs_exact_copy(error: &Self::Error) -> bool {
        match error {
            Either::Left(error) => L::needs_exact_copy(error),
            Either::Right(error) => R::needs_exact_copy(error),
        }
    }
}
