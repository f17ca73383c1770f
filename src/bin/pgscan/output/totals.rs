//! The totals of a database or a partitioned relation.

use std::sync::Arc;

use datadir::Entry;
use pagefile::two_decimals;
use pgscan::{Report, Row, Status, Subject};
use serde_json::Value;

use super::Figures;
use super::fields::{self, Fields, get};

/// How a figure is carried over into a total.
pub enum Total {
    Sum,
    /// The mean, weighted by the sum of these fields.
    MeanBy(&'static [&'static str]),
    /// The first field's sum as a percentage of the second's.
    Share(&'static str, &'static str),
}

pub fn of_databases<T: Figures>(report: &Report<T>) -> Vec<Fields> {
    let has_names = report.rows.iter().any(|row| row.subject.entry().is_some());
    let groups = report.by_database().into_iter().filter(|_| has_names);
    let describe = |(database, rows): (Option<&datadir::Database>, Vec<_>)| {
        [vec![("database", database.map(|it| &*it.name).into())], of(&rows)].concat()
    };
    groups.map(describe).collect()
}

pub fn of_parents<T: Figures>(report: &Report<T>) -> Vec<(&Entry, Fields)> {
    let parents = report.by_parent().into_iter().zip(&report.partitioned);
    let describe = |((entry, rows), shared): ((_, Vec<_>), _)| {
        (entry, fields::subject(&Subject::Relation(Arc::clone(shared))).chain(of(&rows)).collect())
    };
    parents.map(describe).collect()
}

/// The size is that of all the rows. A figure is left out if none of them has it.
fn of<T: Figures>(rows: &[&Row<T>]) -> Fields {
    let count = |is: fn(&Status) -> bool| rows.iter().filter(|row| is(&row.status)).count().into();
    let relations = rows.iter().filter(|row| !matches!(row.subject, Subject::Database(_)));
    let mut totals = vec![
        ("relations", relations.count().into()),
        ("skipped", count(|status| matches!(status, Status::Skipped { .. }))),
        ("damaged", count(|status| matches!(status, Status::Damaged(_)))),
        ("size", rows.iter().map(|row| row.size).sum::<u64>().into()),
    ];
    // Each is a dividend and a divisor. A double is exact up to 8 PB.
    let mut sums: Vec<Option<(f64, f64)>> = vec![None; T::TOTALS.len()];
    for figures in rows.iter().filter_map(|row| row.figures.as_ref()).map(T::fields) {
        let number = |name: &str| get(&figures, name).and_then(Value::as_f64).unwrap_or(0.0);
        // The two are mostly in one order, so each search goes on from the last find.
        let mut next = 0;
        for (name, value) in &figures {
            let mut places = (next..T::TOTALS.len()).chain(0..next);
            let Some(at) = places.find(|&at| T::TOTALS[at].0 == *name) else { continue };
            let (total, sum) = (&T::TOTALS[at].1, &mut sums[at]);
            next = at + 1;
            let (value, sum) = (value.as_f64().unwrap_or(0.0), sum.get_or_insert((0.0, 0.0)));
            let (dividend, divisor) = match total {
                Total::Sum => (value, 0.0),
                Total::MeanBy(weights) => {
                    let weight: f64 = weights.iter().map(|it| number(it)).sum();
                    (value * weight, weight)
                }
                Total::Share(part, whole) => (100.0 * number(part), number(whole)),
            };
            *sum = (sum.0 + dividend, sum.1 + divisor);
        }
    }
    totals.extend(T::TOTALS.iter().zip(sums).filter_map(|((name, total), sum)| {
        let (dividend, divisor) = sum?;
        Some((
            *name,
            match total {
                Total::Sum => Value::from(dividend as u64),
                Total::MeanBy(_) => two_decimals(dividend / divisor).into(),
                Total::Share(..) => two_decimals(dividend / divisor.max(1.0)).into(),
            },
        ))
    }));
    totals
}
