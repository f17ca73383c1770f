//! Which relations each list of an overview has, and in what order.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datadir::{Entry, Quoted};
use pgscan::{Action, Advice, AdviceTotals, Baseline, Report, Row, Statement, Status, Subject};

use super::figures::{action, duplicate_of, gain, is_invalid, rewrite};
use super::listing::Content::{Detail, Number, Remark, Text};
use super::listing::{Cell, Heading, Listing};
use super::overview::{Limits, words};
use crate::output::count;
use crate::size::human;

/// One line of a list: a relation, or some partitions under their parent.
struct Family<'a> {
    parent: Option<&'a Arc<Entry>>,
    /// With their positions in the report.
    members: Vec<(usize, &'a Row<Advice>)>,
}

impl Family<'_> {
    fn rows(&self) -> impl Iterator<Item = &Row<Advice>> {
        self.members.iter().map(|(_, row)| *row)
    }

    fn sum(&self, of: impl Fn(&Row<Advice>) -> Option<u64>) -> u64 {
        self.rows().filter_map(of).sum()
    }
}

pub struct Lister<'a> {
    report: &'a Report<Advice>,
    limits: Limits,
    /// The selected parents, with their partitions.
    parents: HashMap<*const Entry, Vec<&'a Row<Advice>>>,
}

impl<'a> Lister<'a> {
    pub fn new(report: &'a Report<Advice>, limits: Limits) -> Self {
        let parents = report.by_parent().into_iter();
        let parents = parents.map(|(parent, rows)| (std::ptr::from_ref(parent), rows));
        Self { report, limits, parents: parents.collect() }
    }

    /// The highest selected relation that it is a partition of.
    fn parent_of<'r>(&self, row: &'r Row<Advice>) -> Option<&'r Arc<Entry>> {
        let ancestors = row.subject.entry()?.ancestors();
        ancestors.filter(|it| self.parents.contains_key(&Arc::as_ptr(it))).last()
    }

    /// Gathers the rows that are wanted. Partitions go under their highest parent.
    fn families(&self, is_wanted: impl Fn(&Row<Advice>) -> bool) -> Vec<Family<'a>> {
        let (mut families, mut places) = (Vec::new(), HashMap::new());
        for (position, row) in self.report.rows.iter().enumerate().filter(|(_, row)| is_wanted(row))
        {
            let (parent, new) = (self.parent_of(row), families.len());
            let place = parent.map_or(new, |it| *places.entry(Arc::as_ptr(it)).or_insert(new));
            if place == new {
                families.push(Family { parent, members: Vec::new() });
            }
            families[place].members.push((position, row));
        }
        families
    }

    fn name(&self, family: &Family<'_>) -> Cell {
        let (position, first) = family.members[0];
        let partitions = family.parent.map_or(&[][..], |it| &self.parents[&Arc::as_ptr(it)]);
        let text = match family.parent {
            None => label(&first.subject),
            Some(parent) => {
                let (some, all) = (family.members.len(), partitions.len());
                let some = if some < all { format!("{some} of ") } else { String::new() };
                format!("{parent} ({some}{})", count(all as u64, "partition"))
            }
        };
        let mut details = Vec::new();
        if self.limits.is_page {
            let mut seen = HashSet::new();
            let sql = family.rows().flat_map(statements).filter(|it| seen.insert(&it.sql));
            details.push(("SQL", Vec::from_iter(sql.map(|it| it.sql.clone()))));
            details
                .push(("Partitions", partitions.iter().map(|it| describe_partition(it)).collect()));
            details.retain(|(_, lines)| !lines.is_empty());
        }
        Cell { row: Some(position), details, ..Cell::text(text) }
    }

    /// The indexes that are worth rebuilding, or else the others that have a gain.
    pub fn indexes(&self, are_advised: bool, most: usize) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Index", Text),
            ("size", Detail),
            ("rebuilt", Detail),
            ("gain", Number),
            ("%", Number),
            ("cause", Remark),
            ("action", Text),
        ];
        let is_advised =
            |row: &Row<Advice>| matches!(action(row), Action::Reindex | Action::VacuumFirst);
        let bytes = |row: &Row<Advice>| Some(gain(row)?.reclaimable_bytes);
        let families = self.ranked(are_advised, is_advised, bytes);
        let is_rough = |it: &Family<'_>| it.rows().filter_map(gain).any(|it| it.approximate);
        // Rows come by their gain, so a family's first speaks for it.
        let leader = |family: &Family<'a>| family.members[0].1;
        let grows_back = |family: &Family<'a>| gain(leader(family)).is_some_and(|it| it.grows_back);
        let line = |family: &Family<'a>| {
            let (size, bytes) = (family.sum(|row| Some(row.size)), family.sum(bytes));
            let cause = gain(leader(family)).and_then(|it| it.cause).map(words).unwrap_or_default();
            let (rough, star) = (mark(is_rough(family), "~"), mark(grows_back(family), " *"));
            vec![
                self.name(family),
                Cell::bytes(size),
                Cell::bytes(family.sum(|row| Some(gain(row)?.rebuilt_size))),
                Cell::number(format!("{rough}{}", human(bytes)), bytes),
                Cell::percent(bytes, size),
                Cell::text(cause),
                Cell::text(format!("{}{star}", words(action(leader(family))))),
            ]
        };
        let shown = || families.iter().take(most);
        let has_parent = !self.limits.is_page && shown().any(|it| it.parent.is_some());
        let title = if are_advised { "Indexes to rebuild" } else { "Indexes with smaller gains" };
        Listing::new(title, COLUMNS, families.iter().map(line), most)
            .note(shown().any(is_rough), "~ Approximate.")
            .note(shown().any(grows_back), "* Will grow back: random keys settle near 70% density.")
            .note(
                has_parent && !self.shows_partitions(),
                "Name a partitioned index to see its partitions.",
            )
    }

    /// The families of the rows that are advised. Or else those of the other rows that have a gain,
    /// without the parents that the first list has.
    fn ranked(
        &self,
        are_advised: bool,
        is_advised: impl Fn(&Row<Advice>) -> bool,
        gain: impl Fn(&Row<Advice>) -> Option<u64>,
    ) -> Vec<Family<'a>> {
        let mut families = self.families(&is_advised);
        if !are_advised {
            let listed: HashSet<_> =
                families.iter().filter_map(|it| it.parent.map(Arc::as_ptr)).collect();
            families = self.families(|row| !is_advised(row) && gain(row) > Some(0));
            families
                .retain(|it| it.parent.is_none_or(|parent| !listed.contains(&Arc::as_ptr(parent))));
        }
        families.sort_by_cached_key(|family| Reverse(family.sum(&gain)));
        families
    }

    /// Whether partitioned indexes were selected without their tables.
    fn shows_partitions(&self) -> bool {
        !self.limits.is_page && self.report.partitioned.iter().all(|it| it.kind.is_index())
    }

    pub fn partitions(&self) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Partition", Text),
            ("size", Detail),
            ("rebuilt", Detail),
            ("reclaimable", Number),
            ("action", Text),
        ];
        let rows = self.rows(|row| self.shows_partitions() && self.parent_of(row).is_some());
        let lines = rows.iter().filter_map(|row| Some((row, gain(row)?))).map(|(row, gain)| {
            let sizes = [row.size, gain.rebuilt_size, gain.reclaimable_bytes].map(Cell::bytes);
            let name = [Cell::text(label(&row.subject))].into_iter();
            name.chain(sizes).chain([Cell::text(words(action(row)))]).collect()
        });
        Listing::new(
            "Partitions",
            COLUMNS,
            Vec::from_iter(lines).into_iter(),
            self.limits.other_rows,
        )
    }

    pub fn redundant(&self) -> Listing {
        const COLUMNS: &[Heading] =
            &[("Redundant index", Text), ("size", Number), ("covered by", Text)];
        let mut families = self.families(|row| duplicate_of(row).is_some());
        families.sort_by_cached_key(|family| Reverse(family.sum(|row| Some(row.size))));
        let line = |family: &Family<'a>| {
            let other = duplicate_of(family.members[0].1).map(|it| Quoted(&it.name).to_string());
            let size = Cell::bytes(family.sum(|row| Some(row.size)));
            vec![self.name(family), size, Cell::text(other.unwrap_or_default())]
        };
        Listing::new(
            "Redundant indexes",
            COLUMNS,
            families.iter().map(line),
            self.limits.other_rows,
        )
        .note(!families.is_empty(), "Before you drop one, see whether queries prefer it.")
    }

    /// The large relations that have no estimate, so that they are not overlooked.
    pub fn without_model(&self, min_size: u64) -> Listing {
        const COLUMNS: &[Heading] =
            &[("Not estimated", Text), ("size", Number), ("access method", Text)];
        let mut families = self.families(|row| {
            matches!(row.status, Status::Skipped { .. }) && row.size > 0 && !is_invalid(row)
        });
        let size = |family: &Family<'_>| family.sum(|row| Some(row.size));
        families.retain(|family| size(family) >= min_size || self.limits.is_page);
        families.sort_by_cached_key(|family| Reverse(size(family)));
        let line = |family: &Family<'a>| {
            let method = family.members[0].1.subject.access_method().unwrap_or_default();
            vec![self.name(family), Cell::bytes(size(family)), Cell::text(method)]
        };
        Listing::new("Not estimated", COLUMNS, families.iter().map(line), self.limits.other_rows)
    }

    pub fn invalid(&self) -> Listing {
        const COLUMNS: &[Heading] = &[("Invalid index", Text), ("size", Number)];
        let mut rows = self.rows(is_invalid);
        rows.sort_by_key(|row| Reverse(row.size));
        let lines =
            rows.iter().map(|row| vec![Cell::text(label(&row.subject)), Cell::bytes(row.size)]);
        Listing::new("Invalid indexes", COLUMNS, lines, self.limits.other_rows).note(
            !rows.is_empty(),
            "Only DROP INDEX frees them. See first that none is still being built.",
        )
    }

    pub fn growth(&self, baseline: &Baseline) -> Listing {
        const COLUMNS: &[Heading] =
            &[("Grown", Text), ("size", Number), ("more size", Number), ("more gain", Number)];
        let changes = |row: &Row<Advice>| {
            let change = row.figures.as_ref().and_then(|advice| advice.change);
            (change.map(|it| it.size), change.and_then(|it| it.reclaimable_bytes))
        };
        let growth = |row: &Row<Advice>| changes(row).0.max(changes(row).1);
        let mut rows = self.rows(|row| growth(row) > Some(0));
        rows.sort_by_key(|row| Reverse(growth(row)));
        let lines = rows.iter().map(|row| {
            let (name, (size, gain)) = (Cell::text(label(&row.subject)), changes(row));
            vec![name, Cell::bytes(row.size), Cell::change(size), Cell::change(gain)]
        });
        let since = baseline.as_of().map(|time| format!(" of {time}")).unwrap_or_default();
        let new = self.rows(|row| row.subject.path().is_some() && changes(row).0.is_none());
        let (number, size) =
            (count(new.len() as u64, "relation"), new.iter().map(|it| it.size).sum());
        let (verb, most) =
            (if rows.is_empty() { "Nothing grew" } else { "Growth" }, self.limits.other_rows);
        Listing::new("Growth", COLUMNS, lines, most)
            .note(true, format!("{verb} since the baseline{since}."))
            .note(!new.is_empty(), format!("Not in the baseline: {number}, {}.", human(size)))
    }

    /// The tables that are worth rewriting, or else the others that have a gain.
    pub fn tables(&self, are_advised: bool) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Table, with its TOAST", Text),
            ("size", Detail),
            ("rewritten", Detail),
            ("gain", Number),
            ("%", Number),
            ("dead", Detail),
            ("free", Detail),
            ("action", Text),
        ];
        let is_advised =
            |row: &Row<Advice>| rewrite(row).is_some_and(|it| it.recommended_bytes > 0);
        let space = |row: &Row<Advice>| row.figures.as_ref()?.with_toast;
        let rewritten = |row: &Row<Advice>| rewrite(row)?.rewritten_size_with_toast;
        let gain = |row: &Row<Advice>| Some(space(row)?.size.saturating_sub(rewritten(row)?));
        let mut families = self.ranked(are_advised, is_advised, gain);
        // One table is shown whatever it holds, as it is what was asked for.
        if families.is_empty() && !self.limits.is_page {
            families = Some(self.families(|row| space(row).is_some()))
                .filter(|it| it.len() == 1)
                .unwrap_or_default();
        }
        let is_rough = |it: &Family<'_>| it.rows().filter_map(rewrite).any(|it| it.approximate);
        let line = |family: &Family<'a>| {
            let (size, bytes) = (family.sum(|row| Some(space(row)?.size)), family.sum(gain));
            vec![
                self.name(family),
                Cell::bytes(size),
                Cell::bytes(family.sum(rewritten)),
                Cell::number(format!("{}{}", mark(is_rough(family), "~"), human(bytes)), bytes),
                Cell::percent(bytes, size),
                Cell::bytes(family.sum(|row| Some(space(row)?.dead_bytes))),
                Cell::bytes(family.sum(|row| Some(space(row)?.free_bytes))),
                Cell::text(if family.rows().any(is_advised) { "rewrite" } else { "none" }),
            ]
        };
        let (title, most) = (
            if are_advised { "Tables to rewrite" } else { "Tables with smaller gains" },
            self.limits.other_rows,
        );
        Listing::new(title, COLUMNS, families.iter().map(line), most)
            .note(families.iter().take(most).any(is_rough), "~ Approximate.")
    }

    pub fn databases(&self) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Database", Text),
            ("indexes", Detail),
            ("rebuild gain", Number),
            ("tables", Detail),
            ("rewrite gain", Number),
        ];
        let total = |(database, rows): (Option<&datadir::Database>, Vec<&Row<Advice>>)| {
            let is_index = |row: &&&Row<Advice>| row.subject.kind().is_some_and(|it| it.is_index());
            let indexes = rows.iter().filter(is_index).map(|row| row.size).sum();
            let sums = AdviceTotals::of(rows.iter().flat_map(|row| &row.figures));
            let name = database.map_or("(shared)".into(), |it| Quoted(&it.name).to_string());
            (
                name,
                [
                    indexes,
                    sums.recommended_bytes,
                    sums.with_toast.size,
                    sums.rewrite_recommended_bytes,
                ],
            )
        };
        let has_names = self.report.rows.iter().any(|row| row.subject.entry().is_some());
        let groups = self.report.by_database().into_iter().filter(|_| has_names);
        let mut totals: Vec<_> = groups.map(total).collect();
        totals.sort_by_key(|(_, [indexes, rebuild, tables, rewrite])| {
            Reverse((rebuild + rewrite, indexes + tables))
        });
        let lines = totals.into_iter().map(|(name, bytes)| {
            [Cell::text(name)].into_iter().chain(bytes.map(Cell::bytes)).collect()
        });
        Listing::new("Databases", COLUMNS, lines, self.limits.other_rows)
    }

    pub fn damaged(&self) -> Listing {
        const COLUMNS: &[Heading] = &[("Damaged", Text), ("problem", Text)];
        let line = |row: &Row<Advice>| match &row.status {
            Status::Damaged(why) => {
                Some(vec![Cell::text(label(&row.subject)), Cell::text(why.to_string())])
            }
            _ => None,
        };
        let lines: Vec<_> = self.report.rows.iter().filter_map(line).collect();
        Listing::new("Damaged or unreadable", COLUMNS, lines.into_iter(), self.limits.other_rows)
    }

    fn rows(&self, is_wanted: impl Fn(&Row<Advice>) -> bool) -> Vec<&'a Row<Advice>> {
        self.report.rows.iter().filter(|row| is_wanted(row)).collect()
    }
}

fn statements(row: &Row<Advice>) -> impl Iterator<Item = &Statement> {
    let of_table = rewrite(row).and_then(|it| it.statement.as_ref());
    row.figures.iter().flat_map(|advice| &advice.statements).chain(of_table)
}

fn describe_partition(row: &Row<Advice>) -> String {
    let after = gain(row).map(|it| it.rebuilt_size).or(rewrite(row).map(|it| it.rewritten_size));
    let after = after.map(|bytes| format!(", then {}", human(bytes))).unwrap_or_default();
    let name = row.subject.entry().map(|it| it.qualified_name()).unwrap_or_default();
    format!("{name}: {} now{after}", human(row.size))
}

fn mark(applies: bool, mark: &str) -> &str {
    if applies { mark } else { "" }
}

/// A TOAST relation's own name is only a number, so it goes by its owner's.
pub fn label(subject: &Subject) -> String {
    match subject.entry().and_then(|entry| Some((entry, entry.toast_of()?))) {
        Some((entry, owner)) if entry.kind.is_index() => format!("{owner} (TOAST index)"),
        Some((_, owner)) => format!("{owner} (TOAST)"),
        None => subject.to_string(),
    }
}
