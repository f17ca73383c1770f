//! The totals of a database or a partitioned relation, as fields.

use std::sync::Arc;

use datadir::{Database, Entry};
use pgscan::{Report, Row, Subject, Totals};

use super::Figures;
use super::fields::{self, Fields, fields_of};

pub fn of_databases<T: Figures>(report: &Report<T>) -> Vec<Fields> {
    let has_names = report.rows.iter().any(|row| row.subject.entry().is_some());
    let groups = report.by_database().into_iter().filter(|_| has_names);
    let describe = |(database, rows): (Option<&Database>, Vec<_>)| {
        [vec![("database", database.map(|it| &*it.name).into())], of(&rows).1].concat()
    };
    groups.map(describe).collect()
}

pub fn of_parents<T: Figures>(report: &Report<T>) -> Vec<(&Entry, Totals, Fields)> {
    let parents = report.by_parent().into_iter().zip(&report.partitioned);
    let describe = |((entry, rows), shared): ((_, Vec<_>), _)| {
        let (subject, (totals, fields)) = (Subject::Relation(Arc::clone(shared)), of(&rows));
        (entry, totals, fields::subject(&subject).chain(fields).collect())
    };
    parents.map(describe).collect()
}

fn of<T: Figures>(rows: &[&Row<T>]) -> (Totals, Fields) {
    let totals = Totals::of(rows.iter().copied());
    let mut fields = fields_of!(totals => relations, skipped, damaged, size);
    let figures: Vec<_> = rows.iter().flat_map(|row| &row.figures).collect();
    if !figures.is_empty() {
        fields.extend(T::totals(&figures));
    }
    (totals, fields)
}
