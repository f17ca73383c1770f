//! Which relations each list of an overview has, and in what order.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use datadir::{Entry, Quoted};
use pgscan::{Action, Advice, AdviceTotals, Baseline, Report, Row, Status, Subject};

use super::figures::{action, gain};
use super::listing::Content::{Detail, Number, Text};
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
    /// The selected parents, with the number of their partitions.
    parents: HashMap<*const Entry, usize>,
}

impl<'a> Lister<'a> {
    pub fn new(report: &'a Report<Advice>, limits: Limits) -> Self {
        let parents = report.by_parent().into_iter();
        let parents = parents.map(|(parent, rows)| (std::ptr::from_ref(parent), rows.len()));
        Self { report, limits, parents: parents.collect() }
    }

    /// Gathers the rows that have a class. Partitions of one class go under their highest parent.
    fn families<K: Hash + Eq>(&self, class: impl Fn(&Row<Advice>) -> Option<K>) -> Vec<Family<'a>> {
        let (mut families, mut places) = (Vec::new(), HashMap::new());
        for (position, row) in self.report.rows.iter().enumerate() {
            let Some(class) = class(row) else { continue };
            let ancestors = row.subject.entry().into_iter().flat_map(|entry| entry.ancestors());
            let parent = ancestors.filter(|it| self.parents.contains_key(&Arc::as_ptr(it))).last();
            let new = families.len();
            let place =
                parent.map_or(new, |it| *places.entry((Arc::as_ptr(it), class)).or_insert(new));
            if place == new {
                families.push(Family { parent, members: Vec::new() });
            }
            families[place].members.push((position, row));
        }
        families
    }

    fn name(&self, family: &Family<'_>) -> Cell {
        let (position, first) = family.members[0];
        let text = match family.parent {
            None => label(&first.subject),
            Some(parent) => {
                let (some, all) = (family.members.len(), self.parents[&Arc::as_ptr(parent)]);
                let some = if some < all { format!("{some} of ") } else { String::new() };
                format!("{parent} ({some}{})", count(all as u64, "partition"))
            }
        };
        Cell { row: Some(position), ..Cell::text(text) }
    }

    pub fn ranking(&self) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Index", Text),
            ("size", Detail),
            ("rebuilt", Detail),
            ("gain", Number),
            ("%", Number),
            ("cause", Text),
            ("action", Text),
        ];
        let mut families = self.families(|row| {
            let has_gain = gain(row)?.reclaimable_bytes > 0;
            Some(action(row))
                .filter(|&it| it != Action::None || (has_gain && self.limits.ranks_all))
        });
        let bytes = |family: &Family<'_>| family.sum(|row| Some(gain(row)?.reclaimable_bytes));
        families.sort_by_cached_key(|family| Reverse(bytes(family)));
        let is_rough = |it: &Family<'_>| it.rows().filter_map(gain).any(|it| it.approximate);
        // Rows come by their gain, so a family's first speaks for it.
        let leader = |family: &Family<'a>| family.members[0].1;
        let grows_back = |family: &Family<'a>| gain(leader(family)).is_some_and(|it| it.grows_back);
        let line = |family: &Family<'a>| {
            let (size, bytes) = (family.sum(|row| Some(row.size)), bytes(family));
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
        let shown = || families.iter().take(self.limits.ranked_rows);
        Listing::new("Indexes by gain", COLUMNS, families.iter().map(line), self.limits.ranked_rows)
            .note(shown().any(is_rough), "~ Approximate.")
            .note(shown().any(grows_back), "* Will grow back: random keys settle near 70% density.")
    }

    pub fn invalid(&self) -> Listing {
        const COLUMNS: &[Heading] = &[("Invalid index", Text), ("size", Number)];
        let mut rows = self.rows(|row| action(row) == Action::Review);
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

    pub fn tables(&self, least_bytes: u64) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Table, with its TOAST", Text),
            ("size", Number),
            ("dead", Number),
            ("free", Number),
            ("%", Detail),
        ];
        let families = self.families(|row| row.figures.as_ref()?.with_toast.map(drop));
        let mut tables: Vec<_> = families.iter().map(|it| (it, table_bytes(it.rows()))).collect();
        // One table is shown whatever it holds, as it is what was asked for.
        tables.retain(|(_, [_, dead, free])| {
            families.len() == 1 || dead + free >= least_bytes.max(1)
        });
        tables.sort_by_key(|(_, [_, dead, free])| Reverse(dead + free));
        let lines = tables.iter().map(|&(family, bytes @ [size, dead, free])| {
            let name = [self.name(family)].into_iter();
            name.chain(bytes.map(Cell::bytes)).chain([Cell::percent(dead + free, size)]).collect()
        });
        Listing::new("Tables by dead and free space", COLUMNS, lines, self.limits.other_rows)
    }

    pub fn databases(&self) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Database", Text),
            ("indexes", Number),
            ("to gain", Number),
            ("tables", Number),
            ("dead", Number),
            ("free", Number),
        ];
        let total = |(database, rows): (Option<&datadir::Database>, Vec<&Row<Advice>>)| {
            let is_index = |row: &&&Row<Advice>| row.subject.kind().is_some_and(|it| it.is_index());
            let indexes = rows.iter().filter(is_index).map(|row| row.size).sum();
            let gain = AdviceTotals::of(rows.iter().flat_map(|row| &row.figures)).recommended_bytes;
            let [size, dead, free] = table_bytes(rows.into_iter());
            let name = database.map_or("(shared)".into(), |it| Quoted(&it.name).to_string());
            (name, [indexes, gain, size, dead, free])
        };
        let has_names = self.report.rows.iter().any(|row| row.subject.entry().is_some());
        let groups = self.report.by_database().into_iter().filter(|_| has_names);
        let mut totals: Vec<_> = groups.map(total).collect();
        totals.sort_by_key(|(_, [indexes, gain, size, ..])| Reverse((*gain, indexes + size)));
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

/// The size, and the dead and the free bytes.
fn table_bytes<'a>(rows: impl Iterator<Item = &'a Row<Advice>>) -> [u64; 3] {
    let space = AdviceTotals::of(rows.flat_map(|row| &row.figures)).with_toast;
    [space.size, space.dead_bytes, space.free_bytes]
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
