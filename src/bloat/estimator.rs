//! Lists the folds that a report needs, and assembles its rows.
//!
//! Each index waits for its table, so that its model can leave out the entries of dead rows.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use btree_stats::{AccessMethod, PageOwner, Rebuild, RebuildFold, RebuildOptions};
use datadir::{Columns, DataDir, Entry, Kind};
use heapscan::Transactions;
use pagefile::{BlockNumber, Findings, Fork, ProblemKind};

use super::advice::{Advice, ReportOptions};
use super::advisor::{Advisor, advise, lacks_records, warnings_about};
use super::key::{RelationId, has_model, is_invalid, key, key_of};
use super::loss::LossSigns;
use super::table::{MAP_CELLS, RewriteFold, ScannedTable};
use crate::job::Opened;
use crate::plan::row_map::{RowMap, RowView};
use crate::plan::{Either, Handover, Plan, Results, Step, Survey, Target, Wanted, index_fold};
use crate::{Error, Job, Report, Status, Subject, Verification, WarningKind};

/// Dead rows are ignored if they are less than this share of a table's rows, because the model of a
/// large index is not more exact than that.
const MIN_DEAD_SHARE: f64 = 0.001;
/// The memory for the models of all indexes that may have to wait for a later segment.
const WAITING_MODEL_BYTES: u64 = 96 << 20;
/// A block map of a smaller relation would show nothing useful.
const MIN_MAPPED_BLOCKS: BlockNumber = 128;

impl Job<'_> {
    /// Estimates the space that `REINDEX` would reclaim from each B-tree, hash and GIN index, and
    /// that `VACUUM FULL` would reclaim from each table. Every row has figures. Indexes come first,
    /// in descending order of reclaimable bytes.
    ///
    /// An index's table is read even if it was not selected, because only the table shows which
    /// rows are dead. The owner of a selected TOAST table is read too.
    ///
    /// # Errors
    /// As for [any job](Job).
    pub fn report(&self, options: &ReportOptions) -> Result<Report<Advice>, Error> {
        self.run(|plan| {
            let mut estimator = Estimator::new(plan, options)?;
            let watched = estimator.survey.prepare(plan, &estimator.steps);
            let results = estimator.survey.read(
                plan,
                &estimator.steps,
                watched,
                |at| estimator.fold(at),
                |at, fold, findings| estimator.finish(at, fold, findings),
            )?;
            estimator.conclude(results, None)
        })
    }
}

type EstimateFold = Either<RewriteFold, RebuildFold>;
type Estimate = Option<Either<Box<ScannedTable>, Box<Rebuild>>>;

/// The state of one report.
pub(crate) struct Estimator<'a> {
    plan: &'a Plan<'a>,
    options: &'a ReportOptions,
    survey: Survey,
    pub steps: Vec<Step>,
    transactions: Arc<Transactions>,
    /// The relations that get a row. Others are read only because these need them.
    selected: HashSet<RelationId>,
    /// The relations that get a block map.
    mapped: HashSet<RelationId>,
    /// For the step of each index, the result of `_bt_allequalimage` if it matters.
    equal_images: Vec<Option<bool>>,
    /// The steps of each table's indexes.
    indexes: HashMap<usize, Vec<usize>>,
    table_facts: Handover<TableFacts>,
    /// The number of indexes that share [`WAITING_MODEL_BYTES`].
    indexes_in_pieces: u64,
}

/// What the model of an index needs to know about its table.
struct TableFacts {
    planned_rows: Option<u64>,
    live_rows: Option<u64>,
    /// It is `None` if too few rows are dead to change the index's size.
    rows: Option<Arc<RowView>>,
}

impl<'a> Estimator<'a> {
    /// If the first page of a single file is too damaged to show its kind, the file is treated as
    /// an index.
    pub fn new(plan: &'a Plan<'a>, options: &'a ReportOptions) -> Result<Self, Error> {
        let wanted = match &plan.input.opened {
            Opened::Cluster(_) => Wanted::All,
            Opened::File(file) => match PageOwner::read(file, &plan.scan)? {
                Some(PageOwner::Table) => Wanted::Tables,
                _ => Wanted::Indexes,
            },
        };
        Self::of_survey(plan, options, Survey::new(plan, wanted, Columns::All)?)
    }

    pub fn of_survey(
        plan: &'a Plan<'a>,
        options: &'a ReportOptions,
        mut survey: Survey,
    ) -> Result<Self, Error> {
        survey.targets.retain(|target| target.subject.kind() != Some(Kind::Sequence));
        let selected: HashSet<_> = survey.targets.iter().map(|it| key_of(&it.subject)).collect();
        if let Some(dir) = plan.dir() {
            add_needed_tables(dir, &mut survey.targets, selected.clone());
        }
        let mut steps = survey.main_forks(|subject| match subject.access_method() {
            _ if !is_index(subject) => subject.why_not_heap(),
            Some(method) if !has_model(subject) && !is_invalid(subject) => {
                Some(format!("the rebuilt size of a {method} index cannot be estimated"))
            }
            _ => index_fold(subject, plan.input.version()).err(),
        });

        let subject = |step: &Step| &survey.targets[step.target].subject;
        let tables = steps.iter().map(subject).enumerate().filter(|(_, it)| !is_index(it));
        let tables: HashMap<_, _> = tables.map(|(at, it)| (key_of(it), at)).collect();
        let (mut indexes, mut equal_images) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for (at, step) in steps.iter_mut().enumerate() {
            let index = Some(subject(step)).filter(|it| is_index(it));
            step.after = index.and_then(|it| tables.get(&key(it.entry()?.table()?))).copied();
            step.after.into_iter().for_each(|table| indexes.entry(table).or_default().push(at));
            equal_images.push(index.map_or(Ok(None), |it| has_equal_images(plan, it))?);
        }
        let in_pieces =
            steps.iter().filter(|it| is_index(subject(it)) && it.fork.is_read_in_pieces());
        Ok(Self {
            indexes_in_pieces: in_pieces.count() as u64,
            mapped: largest(&survey.targets, options.block_maps),
            transactions: plan.input.transactions(),
            table_facts: Handover::new(),
            plan,
            options,
            survey,
            steps,
            selected,
            equal_images,
            indexes,
        })
    }

    /// Reads the forks that another job has opened, so that the plan sees that they are the same.
    pub fn share_forks(&mut self, other: &Survey) {
        let identity = |target: &Target| target.subject.entry().map(Arc::as_ptr);
        let forks =
            other.targets.iter().filter_map(|it| Some((identity(it)?, it.fork.as_ref().ok()?)));
        let forks: HashMap<_, _> = forks.collect();
        for step in &mut self.steps {
            if let Some(&fork) =
                identity(&self.survey.targets[step.target]).and_then(|it| forks.get(&it))
            {
                step.fork = Arc::clone(fork);
            }
        }
    }

    fn step(&self, at: usize) -> (&Subject, &Fork) {
        (&self.survey.targets[self.steps[at].target].subject, &self.steps[at].fork)
    }

    pub fn fold(&self, at: usize) -> EstimateFold {
        let (subject, fork) = self.step(at);
        let is_mapped = self.mapped.contains(&key_of(subject));
        let Some(method) = subject.index_method() else {
            let (transactions, scratch) = (&self.transactions, &self.plan.scratch);
            return Either::Left(RewriteFold::new(subject, fork, transactions, scratch, is_mapped));
        };
        let mut options = RebuildOptions::default();
        options.map_cells = if is_mapped { MAP_CELLS } else { 0 };
        options.max_bytes =
            fork.is_read_in_pieces().then(|| WAITING_MODEL_BYTES / self.indexes_in_pieces);
        if let Some(entry) = subject.entry() {
            options.system_catalog = entry.is_system_catalog();
            options.descriptor = entry.index.as_ref().map(|it| it.descriptor.clone());
            options.equal_images = self.equal_images[at];
        }
        if let Some(table) = self.table_facts.get(at) {
            (options.table_rows, options.live_rows) = (table.planned_rows, table.live_rows);
            options.dead_rows = table.rows.as_ref().map(|it| Arc::new(it.lookup()) as _);
        }
        let fold = RebuildFold::new(method, fork, self.plan.input.version(), &options);
        Either::Right(fold.expect("indexes without a model have no step"))
    }

    pub fn finish(&self, at: usize, fold: EstimateFold, findings: &mut Findings) -> Estimate {
        let (_, fork) = self.step(at);
        match fold {
            Either::Left(fold) => {
                let (table, rows) = fold.finish(fork);
                // If the table's problems are excused in the end, its dead rows must have counted.
                let indexes = self.indexes.get(&at).filter(|_| !findings.problems.is_certain());
                for &index in indexes.into_iter().flatten() {
                    self.table_facts.put(index, self.facts_for(index, &table, &rows));
                }
                Some(Either::Left(Box::new(table)))
            }
            Either::Right(fold) => {
                self.table_facts.take(at);
                Some(Either::Right(Box::new(fold.finish(fork, findings)?)))
            }
        }
    }

    fn facts_for(&self, index: usize, table: &ScannedTable, rows: &Arc<RowMap>) -> TableFacts {
        let (subject, fork) = self.step(index);
        let (entry, share) = (subject.entry(), table.dead_share());
        // Even a few dead rows can account for all entries of a partial index.
        let is_partial =
            entry.and_then(|it| it.index.as_ref()).is_some_and(|it| it.descriptor.partial);
        // The metapage and the root page remain even if every row is dead.
        let pages = fork.block_count().saturating_sub(2);
        let matters = is_partial || (share >= MIN_DEAD_SHARE && share * f64::from(pages) >= 1.0);
        let has_dead_rows = table.stats.dead_tuple_count + table.stats.dead_line_pointers > 0;
        let blocks = table.stats.table_len / fork.layout().block_size() as u64;
        TableFacts {
            planned_rows: entry.and_then(|it| planned_rows(it.table()?, blocks)),
            live_rows: table.trust.is_exact().then_some(table.stats.tuple_count),
            rows: (has_dead_rows && matters).then(|| rows.view()),
        }
    }

    /// Makes the report. It includes the damage that `checked` has found.
    pub fn conclude(
        self,
        results: Results<Estimate>,
        checked: Option<&Verification>,
    ) -> Result<Report<Advice>, Error> {
        let Self { plan, options, mut survey, steps, transactions, mut selected, .. } = self;
        let estimates = survey.absorb(&steps, results);
        if let Some(checked) = checked {
            survey.report.cluster.clone_from(&checked.report.cluster);
            survey.has_all_evidence = true;
        }
        survey.gather_evidence(plan)?;
        survey.settle(|_, _| {});
        if let Some(checked) = checked {
            add_damage(&mut survey.targets, &checked.report);
        }

        // Damage is reported wherever it was found, also in a catalog or in an unselected table.
        let damaged = survey.targets.iter().filter(|it| it.is_damaged());
        selected.extend(damaged.map(|it| key_of(&it.subject)));

        let (mut tables, mut indexes) = (HashMap::new(), HashMap::new());
        for (step, estimate) in steps.iter().zip(estimates) {
            let Target { subject, findings, .. } = &survey.targets[step.target];
            let trust = step.fork.trust().and(survey.trust());
            let is_too_new = findings.doubts.has_kind(ProblemKind::NewerPage);
            match estimate.filter(|_| findings.problems.is_empty() && !is_too_new) {
                Some(Either::Left(mut table)) => {
                    table.trust = trust;
                    tables.insert(key_of(subject), table);
                }
                Some(Either::Right(mut index)) => {
                    index.approximate |= lacks_records(trust);
                    indexes.insert(key_of(subject), index);
                }
                None => {}
            }
        }
        let signs = LossSigns::find(&survey.targets, &tables, plan.input.version(), checked);
        let unknown = tables.values().map(|table| table.stats.unknown.total());
        let effect = "; the estimates of bloat treat all of them as live";
        survey.report.warn_about_rows(&transactions, unknown.sum(), effect);
        let mut report = survey.finish_with(plan, |_, target| {
            let key = key_of(&target.subject);
            (tables.contains_key(&key) || indexes.contains_key(&key)).then_some(())
        })?;
        report.require(|kind| *kind == WarningKind::VersionAssumed);
        report.warnings.extend(warnings_about(&report, &tables, &selected));

        let entries = report.rows.iter().filter_map(|row| row.subject.entry());
        let toast_tables = entries.filter(|it| it.kind == Kind::Toast);
        let toast_tables = toast_tables.filter_map(|it| Some((key(it.toast_of()?), key(it))));
        let block_size = plan.input.layout().block_size() as u64;
        let advisor = Advisor { options, block_size, tables, toast_tables: toast_tables.collect() };
        advise(plan, report, advisor, indexes, &signs, &selected)
    }
}

/// Gives the targets the problems that another job found in them, and adds a target for anything
/// else that it found damaged.
fn add_damage<T>(targets: &mut Vec<Target>, checked: &Report<T>) {
    let identity = |it: &Subject| {
        (key_of(it), it.database().map(|it| it.oid), it.path().map(ToOwned::to_owned))
    };
    let damaged = checked.rows.iter().filter_map(|row| match &row.status {
        Status::Damaged(problems) => Some((row, problems.clone())),
        _ => None,
    });
    let mut positions = None::<HashMap<_, _>>;
    for (row, problems) in damaged {
        let known = positions.get_or_insert_with(|| {
            targets.iter().enumerate().map(|(at, it)| (identity(&it.subject), at)).collect()
        });
        match known.remove(&identity(&row.subject)).map(|at| &mut targets[at]) {
            Some(Target { fork: Ok(_), findings, .. }) => findings.problems = problems,
            Some(target) => {
                (target.fork, target.findings) = (Err(row.status.clone()), Findings::default())
            }
            None => targets.push(Target {
                size: row.size,
                ..Target::new(row.subject.clone(), Err(row.status.clone()))
            }),
        }
    }
}

fn is_index(subject: &Subject) -> bool {
    subject.kind() == Some(Kind::Index)
}

/// A rebuild decides on deduplication anew, as in `_bt_allequalimage`. The flag in the metapage can
/// be out of date, for example after pg_upgrade from PostgreSQL 12.
fn has_equal_images(plan: &Plan<'_>, index: &Subject) -> Result<Option<bool>, Error> {
    let definition = index.entry().and_then(|it| it.index.as_ref());
    match (plan.dir(), index.database(), definition, index.index_method()) {
        (Some(dir), Some(database), Some(it), Some(AccessMethod::Btree))
            if !it.descriptor.unique =>
        {
            Ok(dir.has_equal_images(database, &it.descriptor, &plan.scan)?)
        }
        _ => Ok(None),
    }
}

/// Returns the relations that get a block map: the `count` largest indexes and the `count` largest
/// tables.
fn largest(targets: &[Target], count: usize) -> HashSet<RelationId> {
    let can_be_mapped =
        |it: &&Target| it.fork.as_ref().is_ok_and(|it| it.block_count() >= MIN_MAPPED_BLOCKS);
    let mut candidates = Vec::from_iter(targets.iter().filter(can_be_mapped));
    candidates.sort_by_key(|it| Reverse((it.size, key_of(&it.subject))));
    let indexes = candidates.iter().filter(|it| is_index(&it.subject)).take(count);
    let tables = candidates.iter().filter(|it| !is_index(&it.subject)).take(count);
    indexes.chain(tables).map(|it| key_of(&it.subject)).collect()
}

/// Returns the number of rows that the planner expects, or `None` if the table has no statistics.
/// Follows `estimate_rel_size`, which scales `reltuples` by the table's growth.
fn planned_rows(table: &Entry, blocks: u64) -> Option<u64> {
    let (rows, pages) = (f64::from(table.estimated_rows), f64::from(table.estimated_pages));
    (rows >= 0.0 && pages > 0.0).then(|| (rows / pages * blocks as f64).round() as u64)
}

/// Adds the tables that the estimates depend on: the table of each index that has a model, and the
/// owner of each TOAST table.
fn add_needed_tables(dir: &DataDir, targets: &mut Vec<Target>, mut known: HashSet<RelationId>) {
    let needed = |Target { subject, .. }: &Target| {
        let entry = subject.entry()?;
        match entry.kind {
            Kind::Toast => entry.toast_of().cloned(),
            _ if has_model(subject) && !is_invalid(subject) => entry.table().cloned(),
            _ => None,
        }
    };
    let tables: Vec<Arc<Entry>> =
        targets.iter().filter(|it| it.fork.is_ok()).filter_map(needed).collect();
    let tables = tables.iter().filter(|table| known.insert(key(table)));
    targets.extend(tables.map(|it| Target::of(dir, it)));
}
