//! Finds the live rows that would make the rebuild of a unique index fail.

use std::sync::Arc;

use datadir::DataDir;
use heapscan::{HeapTuple, RowState, Verdict, Visibility};
use pagefile::{Findings, Tid};

use super::order::{OrderCheck, OrderFold, OrderResult};
use crate::Error;
use crate::plan::row_fold::{RowFold, RowVisitor};
use crate::plan::{Either, Plan, Step, Survey, Target};

/// Marks the live rows that are not committed for certain.
struct MarkUndecided(Visibility);

impl RowVisitor for MarkUndecided {
    #[inline]
    fn visit(&mut self, _: Tid, tuple: HeapTuple<'_>) -> bool {
        !matches!(self.0.verdict(tuple), Ok(Verdict::Live))
    }

    fn merge(&mut self, _: Self) {}
}

/// Sets the duplicates of each result that lacks them, if the index's table can be read. That takes
/// one pass over those tables, and over the indexes that are out of order.
pub(super) fn find(
    plan: &Plan<'_>,
    dir: &DataDir,
    survey: &mut Survey,
    (indexes, checks): (&[Step], &[&OrderCheck]),
    results: &mut [OrderResult],
) -> Result<(), Error> {
    // Each step has the position of an index, unless it reads a table.
    let (mut steps, mut table_steps) = (Vec::new(), foldhash::HashMap::default());
    let mut waiting = Vec::new();
    for (at, result) in results.iter().enumerate().filter(|(_, it)| it.duplicates.is_none()) {
        let index = survey.targets[indexes[at].target].subject.entry();
        let Some(table) = index.and_then(|it| it.table()).cloned() else { continue };
        let table_step = *table_steps.entry(Arc::as_ptr(&table).addr()).or_insert_with(|| {
            let target = Target { is_hidden_if_sound: true, ..Target::of(dir, &table) };
            let fork = target
                .fork
                .clone()
                .ok()
                .filter(|it| it.trust().is_exact() && target.subject.may_be_heap())?;
            steps.push((Step { target: survey.targets.len(), fork, after: None }, None));
            survey.targets.push(target);
            Some(steps.len() - 1)
        });
        let Some(table_step) = table_step else { continue };
        waiting.push((at, table_step));
        steps.extend(result.outcome.recount.is_some().then(|| (indexes[at].clone(), Some(at))));
    }

    let (steps, roles): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
    let new_fold = |step: usize| match roles[step] {
        Some(at) => Either::Left(checks[at].recount(plan)),
        None => {
            let visitor = MarkUndecided(Visibility::new(dir.transactions()));
            Either::Right(RowFold::new(
                dir.transactions(),
                &steps[step].fork,
                &plan.scratch,
                visitor,
            ))
        }
    };
    let finish =
        |step: usize, fold: Either<OrderFold, RowFold<_>>, findings: &mut Findings| match fold {
            Either::Left(fold) => {
                // The first reading has reported the pages of this index.
                let result = fold.finish(&steps[step].fork, &mut std::mem::take(findings));
                (result.equal_keys, None)
            }
            Either::Right(fold) => (None, (fold.unknown_pages() == 0).then(|| fold.finish().0)),
        };
    let read = plan.read(&steps, Vec::new(), new_fold, finish)?;
    let (keys, maps): (Vec<_>, Vec<_>) = survey.absorb(&steps, read).into_iter().unzip();
    for (at, keys) in roles.into_iter().zip(keys).filter_map(|(at, keys)| Some((at?, keys))) {
        results[at].equal_keys = keys;
    }
    for (at, table_step) in waiting {
        let (keys, rows) = (results[at].equal_keys.take(), &maps[table_step]);
        results[at].duplicates = match keys {
            None => Some(Default::default()),
            Some(mut keys) => rows.as_ref().map(|rows| {
                let rows = rows.view().lookup();
                keys.duplicates(|row| rows.get(row) == Some(RowState::Live))
            }),
        };
    }
    Ok(())
}
