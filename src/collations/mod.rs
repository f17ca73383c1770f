//! The job behind [`Job::collations`](crate::Job::collations).
//!
//! The catalogs say which indexes and partitions depend on a collation. One reading compares the keys
//! of those that are B-trees (`order.rs`). Only if a unique index may have duplicates is its table
//! read too, to learn which rows are live (`duplicates.rs`). `script.rs` writes the SQL.

mod duplicates;
pub(crate) mod order;
mod script;

use std::sync::Arc;

use btree_stats::AccessMethod;
use datadir::{CollationUse, Columns, DataDir, Database, Entry, Persistence};
use pagefile::{Collation, FIRST_USER_OID, Findings, IndexDescriptor, KeyOrder, ProblemKind};

use self::order::{OrderCheck, OrderResult};
use crate::job::Opened;
use crate::plan::{Plan, Step, Survey, Target};
use crate::selection::Selected;
use crate::{Duplicates, Error, Job, Report, Status, Subject};

/// The result of [`Job::collations`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CollationReport {
    /// A row for each index and each partition that depends on a collation. Each has figures, whatever
    /// its status. Any other row is a database, a table or a file that could not be read.
    pub report: Report<CollationImpact>,
    /// The databases of which every relation was examined.
    whole_databases: Vec<Arc<Database>>,
}

/// What the collation libraries of this machine mean for one index or partition.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CollationImpact {
    /// The collations that it depends on, each with the version that it has on this machine.
    pub collations: Vec<(Arc<Collation>, Option<String>)>,
    /// Whether it works on this machine.
    pub verdict: CollationVerdict,
    /// The evidence for the verdict, as text for people to read.
    pub reason: String,
    /// The rows that would make a rebuild fail.
    pub duplicates: Duplicates,
}

/// Whether an index works with the collation libraries of this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CollationVerdict {
    /// All its keys were compared and are in order, and a collation affects nothing else.
    Unchanged,
    /// Its keys are out of order, or no longer unique.
    Rebuild,
    /// A collation affects it in a way that could not be tested.
    NotChecked,
}

impl CollationVerdict {
    /// Returns `unchanged`, `rebuild` or `not_checked`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unchanged => "unchanged",
            Self::Rebuild => "rebuild",
            Self::NotChecked => "not_checked",
        }
    }
}

impl Job<'_> {
    /// Finds the indexes that a server would have to rebuild if it ran with this job's
    /// [collation libraries](Self::collation_libraries). Also lists the partitions whose bounds depend
    /// on a collation.
    ///
    /// ```
    /// use pgscan::{CollationVerdict, Input, Job};
    ///
    /// # let (copy, _) = testkit::cluster_fixtures::unpack(18);
    /// # let path = &copy.path;
    /// let input = Input::open(path)?;
    /// for row in Job::new(&input).collations()?.report.rows {
    ///     if let Some(impact) = row.figures.filter(|it| it.verdict != CollationVerdict::Unchanged) {
    ///         println!("{}: {}", row.subject, impact.reason);
    ///     }
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// Returns the errors of [every job](Job), and [`Error::NoCatalogs`] for a single file.
    pub fn collations(&self) -> Result<CollationReport, Error> {
        self.run(|plan| match &plan.input.opened {
            Opened::Cluster(dir) => examine(plan, dir),
            Opened::File(file) => Err(Error::NoCatalogs(file.path().to_owned())),
        })
    }
}

/// A relation that depends on a collation.
struct Dependent {
    usage: CollationUse,
    /// This is set for a valid B-tree with a collated key.
    check: Option<OrderCheck>,
    found: Option<OrderResult>,
}

fn examine(plan: &Plan<'_>, dir: &DataDir) -> Result<CollationReport, Error> {
    let mut selected = plan.select(dir, Columns::All)?;
    let mut by_address = keep_dependents(plan, dir, &mut selected)?;
    let is_whole = |findings: &Findings| *findings == Findings::default();
    let whole = selected.databases.iter().filter(|it| it.is_readable && is_whole(&it.findings));
    let whole = whole.filter(|_| plan.selection.has_whole_databases());
    let whole_databases = whole.map(|it| Arc::clone(&it.database)).collect();

    let mut survey = Survey::of_selected(plan, dir, selected);
    let of_target = |it: &Target| by_address.remove(&Arc::as_ptr(it.subject.entry()?).addr());
    let mut dependents = Vec::from_iter(survey.targets.iter().map(of_target));
    let check_of = |target: usize| dependents[target].as_ref()?.check.as_ref();
    let steps = survey.targets.iter().enumerate().filter_map(|(target, it)| {
        let step = Step { target, fork: it.fork.clone().ok()?, after: None };
        Some((step, check_of(target)?))
    });
    let (steps, checks): (Vec<_>, Vec<_>) = steps.unzip();
    let watched = survey.prepare(plan, &steps);
    let results = survey.read(
        plan,
        &steps,
        watched,
        |at| checks[at].fold(plan),
        |at, fold, findings| fold.finish(&steps[at].fork, findings),
    )?;
    let mut results = survey.absorb(&steps, results);
    duplicates::find(plan, dir, &mut survey, (&steps, &checks), &mut results)?;
    for (step, found) in steps.iter().zip(results) {
        dependents[step.target]
            .iter_mut()
            .zip([found])
            .for_each(|(it, found)| it.found = Some(found));
    }

    survey.gather_evidence(plan)?;
    survey.settle(|_, _| {});
    let is_exact = survey.trust().is_exact();
    let report = survey.finish_with(plan, |position, target| {
        Some(dependents.get_mut(position)?.take()?.judge(plan, target, is_exact))
    })?;
    Ok(CollationReport { report, whole_databases })
}

/// Removes the other relations from `selected`. Returns those that remain, by their entry's address.
fn keep_dependents(
    plan: &Plan<'_>,
    dir: &DataDir,
    selected: &mut Selected,
) -> Result<foldhash::HashMap<usize, Dependent>, Error> {
    let mut found = foldhash::HashMap::default();
    // The system catalogs sort all text by the collation C.
    let is_candidate = |it: &&Arc<Entry>| {
        it.oid >= FIRST_USER_OID
            && !it.kind.is_partitioned()
            && it.persistence != Persistence::Temporary
            && (it.kind.is_index() || it.parent.is_some())
    };
    for entry in selected.entries.iter().filter(is_candidate) {
        let Some(database) = &entry.database else { continue };
        let usage = dir.collation_use(database, entry, &plan.scan)?;
        if usage.findings != Findings::default() {
            let own = selected.databases.iter_mut().filter(|it| it.database.oid == database.oid);
            own.filter(|it| it.findings.problems.is_empty())
                .for_each(|it| it.findings.clone_from(&usage.findings));
        }
        if usage.is_empty() {
            continue;
        }
        let subject = Subject::Relation(Arc::clone(entry));
        let is_btree =
            subject.index_method() == Some(AccessMethod::Btree) && subject.why_opaque().is_none();
        let mut check = None;
        if let Some(index) = entry.index.as_ref().filter(|it| it.valid && is_btree) {
            let mut descriptor = index.descriptor.clone();
            dir.resolve_orders(database, &mut descriptor, &plan.scan)?;
            // Without a rebuild, only keys that have become equal matter.
            let needs_duplicates = usage.beyond_order.is_some() || may_become_equal(&descriptor);
            check = OrderCheck::new(plan, &descriptor)
                .map(|it| it.with_duplicates(index, needs_duplicates));
        }
        found.insert(Arc::as_ptr(entry).addr(), Dependent { usage, check, found: None });
    }
    selected.entries.retain(|entry| found.contains_key(&Arc::as_ptr(entry).addr()));
    Ok(found)
}

/// Whether a library decides which keys are equal.
fn may_become_equal(index: &IndexDescriptor) -> bool {
    fn of_order(order: &KeyOrder) -> bool {
        match order {
            KeyOrder::Collated(_, collation) => !collation.deterministic,
            KeyOrder::Array(_, element) => of_order(element),
            order => matches!(order, KeyOrder::LowerCase(..)),
        }
    }
    index.keys.iter().any(|key| of_order(&key.order))
}

impl Dependent {
    fn judge(self, plan: &Plan<'_>, target: &Target, is_exact: bool) -> CollationImpact {
        let (verdict, reason) =
            match (self.why_rebuild(target), self.why_not_checked(target, is_exact)) {
                (Some(reason), _) => (CollationVerdict::Rebuild, reason),
                (None, Some(reason)) => (CollationVerdict::NotChecked, reason),
                (None, None) => {
                    (CollationVerdict::Unchanged, "all its keys are in order".to_owned())
                }
            };
        let with_version = |it: Arc<Collation>| (Arc::clone(&it), plan.libraries.version(&it));
        let collations = self.usage.collations.into_iter().map(with_version).collect();
        let duplicates = self.found.and_then(|it| it.duplicates).unwrap_or_default();
        CollationImpact { collations, verdict, reason, duplicates }
    }

    fn why_rebuild(&self, target: &Target) -> Option<String> {
        let found = self.found.as_ref()?;
        let disorder =
            match &found.outcome.by_library {
                Some((first, 1)) => Some(format!("a key is out of order ({first})")),
                Some((first, count)) => {
                    Some(format!("keys are out of order in {count} places ({first})"))
                }
                None => target.findings.problems.has_kind(ProblemKind::KeyOrder).then(|| {
                    "keys are out of order in a way that no collation explains".to_owned()
                }),
            };
        let duplicates = found.duplicates.as_ref().and_then(|it| {
            let (first, others) = (it.messages().next()?, it.count - 1);
            Some(if others == 0 {
                first
            } else {
                format!("{first}, and {others} more rows have a duplicate key")
            })
        });
        let reasons = Vec::from_iter(disorder.into_iter().chain(duplicates));
        (!reasons.is_empty()).then(|| reasons.join("; "))
    }

    fn why_not_checked(&self, target: &Target, is_exact: bool) -> Option<String> {
        let is_invalid =
            target.subject.entry().and_then(|it| it.index.as_ref()).is_some_and(|it| !it.valid);
        let unknown_order = self.check.as_ref().and_then(OrderCheck::unknown_order);
        let reason = match (&target.fork, &self.found) {
            _ if is_invalid => "the index is invalid, so no query uses it",
            _ if target.is_damaged() => "it is damaged",
            _ if unknown_order.is_some() => unknown_order?,
            _ if self.usage.beyond_order.is_some() => self.usage.beyond_order.as_ref()?,
            (Err(Status::Skipped { reason }), _) => reason,
            (Ok(fork), Some(found)) => match () {
                () if !is_exact || !fork.trust().is_exact() => "the copy may lack some of its keys",
                () if found.outcome.has_gaps || !target.findings.doubts.is_empty() => {
                    "some of its pages could not be compared with their neighbours, as after an \
                     interrupted VACUUM"
                }
                () if found.duplicates.is_none() => {
                    "some of its keys are equal, and its table does not show whether their rows are live"
                }
                () => return None,
            },
            _ => "its pages cannot be read",
        };
        Some(reason.to_owned())
    }
}
