//! Builds the lists of an overview: which relations each list has, and in what order.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datadir::{Entry, Quoted};
use pgscan::{Action, Advice, AdviceTotals, Baseline, Report, Row, Statement, Status};

use super::listing::Content::{Number, OptionalNumber, OptionalText, Percent, Text};
use super::listing::{
    Cell, Heading, Listing, RECLAIMABLE, ShownRows, action, duplicate_of, index_estimate,
    is_invalid, label, size_and_bloat, table_estimate, why_withheld, words,
};
use crate::output::count;
use crate::size::human;

const APPROXIMATE_NOTE: &str = "~ The estimate is approximate.";
const GROWS_BACK_NOTE: &str =
    "* The bloat will grow back, because random inserts leave pages about 70% full.";

/// Which relations a ranking has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ranking {
    /// Those that are worth rebuilding or rewriting. They add up to the headline.
    Advised,
    /// The others that have reclaimable space.
    BelowThresholds,
}

/// One line of a list: either a single relation, or several partitions that are summed under their
/// parent.
struct Group<'a> {
    parent: Option<&'a Arc<Entry>>,
    /// The rows, each with its position in the report.
    members: Vec<(usize, &'a Row<Advice>)>,
}

impl Group<'_> {
    fn rows(&self) -> impl Iterator<Item = &Row<Advice>> {
        self.members.iter().map(|(_, row)| *row)
    }

    fn size(&self) -> u64 {
        self.sum(|row| Some(row.size))
    }

    fn sum(&self, of: impl Fn(&Row<Advice>) -> Option<u64>) -> u64 {
        self.rows().filter_map(of).sum()
    }
}

pub struct Lister<'a> {
    report: &'a Report<Advice>,
    limits: ShownRows,
    /// Each selected partitioned relation, with the rows of its partitions.
    parents: HashMap<*const Entry, Vec<&'a Row<Advice>>>,
}

impl<'a> Lister<'a> {
    pub fn new(report: &'a Report<Advice>, limits: ShownRows) -> Self {
        let parents = report.by_parent().into_iter();
        let parents = parents.map(|(parent, rows)| (std::ptr::from_ref(parent), rows));
        Self { report, limits, parents: parents.collect() }
    }

    /// Returns the topmost selected relation that the row is a partition of.
    fn parent_of<'r>(&self, row: &'r Row<Advice>) -> Option<&'r Arc<Entry>> {
        let ancestors = row.subject.entry()?.ancestors();
        ancestors.filter(|it| self.parents.contains_key(&Arc::as_ptr(it))).last()
    }

    /// Groups the rows that `is_wanted` accepts. Partitions are grouped under their topmost parent.
    fn groups(&self, is_wanted: impl Fn(&Row<Advice>) -> bool) -> Vec<Group<'a>> {
        let (mut groups, mut places) = (Vec::new(), HashMap::new());
        for (position, row) in self.report.rows.iter().enumerate().filter(|(_, row)| is_wanted(row))
        {
            let (parent, new) = (self.parent_of(row), groups.len());
            let place = parent.map_or(new, |it| *places.entry(Arc::as_ptr(it)).or_insert(new));
            if place == new {
                groups.push(Group { parent, members: Vec::new() });
            }
            groups[place].members.push((position, row));
        }
        groups
    }

    fn list(
        &self,
        title: &str,
        columns: &'static [Heading],
        lines: impl Iterator<Item = Vec<Cell>>,
    ) -> Listing {
        Listing::new(title, columns, lines, self.limits.other_rows)
    }

    /// Lists groups with their sizes, largest first. `more` gives the text of a third column.
    fn by_size(
        &self,
        title: &str,
        columns: &'static [Heading],
        mut groups: Vec<Group<'_>>,
        more: impl Fn(&Row<Advice>) -> Option<String>,
    ) -> Listing {
        groups.sort_by_cached_key(|group| Reverse(group.size()));
        let line = |group: &Group<'_>| {
            let cells = [self.name(group), Cell::bytes(group.size())];
            cells.into_iter().chain(more(group.members[0].1).map(Cell::text)).collect()
        };
        self.list(title, columns, groups.iter().map(line))
    }

    fn name(&self, group: &Group<'_>) -> Cell {
        let (position, first) = group.members[0];
        let partitions = group.parent.map_or(&[][..], |it| &self.parents[&Arc::as_ptr(it)]);
        let text = match group.parent {
            None => label(&first.subject),
            Some(parent) => {
                let (some, all) = (group.members.len(), partitions.len());
                let some = if some < all { format!("{some} of ") } else { String::new() };
                format!("{parent} ({some}{})", count(all as u64, "partition"))
            }
        };
        let mut details = Vec::new();
        if self.limits.is_page {
            let mut seen = HashSet::new();
            let sql = group.rows().flat_map(statements).filter(|it| seen.insert(&it.sql));
            details.push(("SQL", Vec::from_iter(sql.map(|it| it.sql.clone()))));
            details
                .push(("Partitions", partitions.iter().map(|it| describe_partition(it)).collect()));
            details.retain(|(_, lines)| !lines.is_empty());
        }
        Cell { row: Some(position), details, ..Cell::text(text) }
    }

    pub fn indexes(&self, ranking: Ranking, max_rows: usize) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Index", Text),
            ("size", OptionalNumber),
            ("rebuilt", OptionalNumber),
            (RECLAIMABLE, Number),
            ("bloat", Percent),
            ("cause", OptionalText),
            ("action", Text),
        ];
        let is_advised = |row: &Row<Advice>| index_estimate(row).is_some_and(|it| it.is_worthwhile);
        let bytes = |row: &Row<Advice>| Some(index_estimate(row)?.reclaimable_bytes);
        let groups = self.ranked(ranking, is_advised, bytes);
        let is_approximate =
            |it: &Group<'_>| it.rows().filter_map(index_estimate).any(|it| it.approximate);
        // Rows are sorted by reclaimable bytes, so a group shows the cause and action of its first
        // row.
        let largest = |group: &Group<'a>| group.members[0].1;
        let grows_back =
            |group: &Group<'a>| index_estimate(largest(group)).is_some_and(|it| it.grows_back);
        let line = |group: &Group<'a>| {
            let (size, bytes) = (group.size(), group.sum(bytes));
            let cause = index_estimate(largest(group)).and_then(|it| it.cause).map(words);
            let star = if grows_back(group) { "*" } else { "" };
            vec![
                self.name(group),
                Cell::bytes(size),
                Cell::bytes(group.sum(|row| Some(index_estimate(row)?.rebuilt_size))),
                Cell::estimate(bytes, is_approximate(group)),
                Cell::percent(bytes, size),
                Cell::text(cause.unwrap_or_default()),
                Cell::text(format!("{}{star}", words(action(largest(group))))),
            ]
        };
        let shown = || groups.iter().take(max_rows);
        let has_parent = !self.limits.is_page && shown().any(|it| it.parent.is_some());
        let title = match ranking {
            Ranking::Advised => "Indexes to rebuild",
            Ranking::BelowThresholds => "Indexes with less bloat",
        };
        Listing::new(title, COLUMNS, groups.iter().map(line), max_rows)
            .note(shown().any(is_approximate), APPROXIMATE_NOTE)
            .note(shown().any(grows_back), GROWS_BACK_NOTE)
            .note(
                has_parent && !self.shows_partitions(),
                "Name a partitioned index to see its partitions.",
            )
    }

    /// Returns the groups of a ranking, in descending order of reclaimable bytes. A partitioned
    /// relation that has advice is not repeated among those below the thresholds.
    fn ranked(
        &self,
        ranking: Ranking,
        is_advised: impl Fn(&Row<Advice>) -> bool,
        reclaimable: impl Fn(&Row<Advice>) -> Option<u64>,
    ) -> Vec<Group<'a>> {
        let mut groups = self.groups(&is_advised);
        if ranking == Ranking::BelowThresholds {
            let listed: HashSet<_> =
                groups.iter().filter_map(|it| it.parent.map(Arc::as_ptr)).collect();
            groups = self.groups(|row| {
                !is_advised(row) && why_withheld(row).is_none() && reclaimable(row) > Some(0)
            });
            groups
                .retain(|it| it.parent.is_none_or(|parent| !listed.contains(&Arc::as_ptr(parent))));
        }
        groups.sort_by_cached_key(|group| Reverse(group.sum(&reclaimable)));
        groups
    }

    /// The terminal lists partitions only if partitioned indexes were selected without their
    /// tables.
    fn shows_partitions(&self) -> bool {
        !self.limits.is_page && self.report.partitioned.iter().all(|it| it.kind.is_index())
    }

    pub fn partitions(&self) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Partition", Text),
            ("size", OptionalNumber),
            ("rebuilt", OptionalNumber),
            (RECLAIMABLE, Number),
            ("action", Text),
        ];
        let rows = self.rows(|row| self.shows_partitions() && self.parent_of(row).is_some());
        let line = |row: &Row<Advice>| {
            let index = index_estimate(row)?;
            let sizes = [row.size, index.rebuilt_size, index.reclaimable_bytes].map(Cell::bytes);
            let name = [Cell::text(label(&row.subject))].into_iter();
            Some(name.chain(sizes).chain([Cell::text(words(action(row)))]).collect())
        };
        self.list("Partitions", COLUMNS, rows.into_iter().filter_map(line))
    }

    /// Lists the indexes that are not worth rebuilding by their estimate, but may be after VACUUM.
    pub fn vacuum_first(&self) -> Listing {
        let groups = self.groups(|row| {
            action(row) == Action::VacuumFirst
                && index_estimate(row).is_some_and(|it| !it.is_worthwhile)
        });
        let columns = &[("Index to check after VACUUM", Text), ("size", Number)];
        self.by_size("Indexes that may have hidden bloat", columns, groups, |_| None)
            .footnote("Vacuum their tables, take a new copy, and run report again.")
    }

    /// Lists the relations that have enough bloat, but whose table should be checked first.
    pub fn withheld(&self) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Advice withheld", Text),
            ("size", OptionalNumber),
            (RECLAIMABLE, Number),
            ("reason", Text),
        ];
        let bloat = |group: &Group<'_>| group.sum(|row| Some(size_and_bloat(row)?.1));
        let mut groups = self.groups(|row| why_withheld(row).is_some());
        groups.sort_by_cached_key(|group| Reverse(bloat(group)));
        let line = |group: &Group<'_>| {
            vec![
                self.name(group),
                Cell::bytes(group.sum(|row| Some(size_and_bloat(row)?.0))),
                Cell::bytes(bloat(group)),
                Cell::text(why_withheld(group.members[0].1).unwrap_or_default()),
            ]
        };
        self.list("Advice withheld", COLUMNS, groups.iter().map(line)).footnote(
            "Check their tables first with pgscan verify --deep, or with report --verify.",
        )
    }

    pub fn redundant(&self) -> Listing {
        let groups = self.groups(|row| duplicate_of(row).is_some());
        let columns = &[("Redundant index", Text), ("size", Number), ("duplicate of", Text)];
        let other = |row: &Row<Advice>| duplicate_of(row).map(|it| Quoted(&it.name).to_string());
        self.by_size("Redundant indexes", columns, groups, other)
            .footnote("Before you drop one, check its use in pg_stat_user_indexes.")
    }

    /// Lists the large relations that have no estimate, so that they are not overlooked.
    pub fn not_estimated(&self, min_size: u64) -> Listing {
        let mut groups = self.groups(|row| {
            matches!(row.status, Status::Skipped { .. }) && row.size > 0 && !is_invalid(row)
        });
        groups.retain(|group| group.size() >= min_size || self.limits.is_page);
        let columns = &[("Not estimated", Text), ("size", Number), ("access method", Text)];
        let method =
            |row: &Row<Advice>| Some(row.subject.access_method().unwrap_or_default().into());
        self.by_size("Not estimated", columns, groups, method)
    }

    pub fn invalid(&self) -> Listing {
        let columns = &[("Invalid index", Text), ("size", Number)];
        self.by_size("Invalid indexes", columns, self.groups(is_invalid), |_| None)
            .footnote("Before you drop one, check that it is not still being built.")
    }

    pub fn growth(&self, baseline: &Baseline) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Grown", Text),
            ("size", OptionalNumber),
            ("size change", Number),
            ("bloat change", Number),
        ];
        let changes = |row: &Row<Advice>| {
            let change = row.figures.as_ref().and_then(|advice| advice.change);
            (change.map(|it| it.size), change.and_then(|it| it.reclaimable_bytes))
        };
        let growth = |row: &Row<Advice>| changes(row).0.max(changes(row).1);
        let mut rows = self.rows(|row| growth(row) > Some(0));
        rows.sort_by_key(|row| Reverse(growth(row)));
        let lines = rows.iter().map(|row| {
            let (name, (size, bloat)) = (Cell::text(label(&row.subject)), changes(row));
            vec![name, Cell::bytes(row.size), Cell::change(size), Cell::change(bloat)]
        });
        let since = baseline.as_of().map(|time| format!(" of {time}")).unwrap_or_default();
        let new = self.rows(|row| row.subject.path().is_some() && changes(row).0.is_none());
        let (number, size) =
            (count(new.len() as u64, "relation"), new.iter().map(|it| it.size).sum());
        let start = if rows.is_empty() { "Nothing grew" } else { "These relations grew" };
        self.list("Growth", COLUMNS, lines)
            .note(true, format!("{start} since the baseline{since}."))
            .note(!new.is_empty(), format!("Not in the baseline: {number}, {}.", human(size)))
    }

    pub fn tables(&self, ranking: Ranking) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Table with TOAST", Text),
            ("size", OptionalNumber),
            ("rewritten", OptionalNumber),
            (RECLAIMABLE, Number),
            ("bloat", Percent),
            ("dead", OptionalNumber),
            ("free", OptionalNumber),
            ("action", Text),
        ];
        let is_advised = |row: &Row<Advice>| action(row) == Action::Rewrite;
        let space = |row: &Row<Advice>| row.figures.as_ref()?.with_toast;
        let rewritten = |row: &Row<Advice>| table_estimate(row)?.rewritten_size_with_toast;
        let reclaimable = |row: &Row<Advice>| space(row).and(size_and_bloat(row)).map(|it| it.1);
        let mut groups = self.ranked(ranking, is_advised, reclaimable);
        // If the user selected a single table, show it even if it has little bloat.
        if groups.is_empty() && !self.limits.is_page {
            groups = Some(self.groups(|row| space(row).is_some()))
                .filter(|it| it.len() == 1)
                .unwrap_or_default();
        }
        let is_approximate =
            |it: &Group<'_>| it.rows().filter_map(table_estimate).any(|it| it.approximate);
        let line = |group: &Group<'a>| {
            let (size, bytes) = (group.sum(|row| Some(space(row)?.size)), group.sum(reclaimable));
            vec![
                self.name(group),
                Cell::bytes(size),
                Cell::bytes(group.sum(rewritten)),
                Cell::estimate(bytes, is_approximate(group)),
                Cell::percent(bytes, size),
                Cell::bytes(group.sum(|row| Some(space(row)?.dead_bytes))),
                Cell::bytes(group.sum(|row| Some(space(row)?.free_bytes))),
                Cell::text(if group.rows().any(is_advised) { "rewrite" } else { "none" }),
            ]
        };
        let max_rows = self.limits.other_rows;
        let title = match ranking {
            Ranking::Advised => "Tables to rewrite",
            Ranking::BelowThresholds => "Tables with less bloat",
        };
        Listing::new(title, COLUMNS, groups.iter().map(line), max_rows)
            .note(groups.iter().take(max_rows).any(is_approximate), APPROXIMATE_NOTE)
    }

    pub fn databases(&self) -> Listing {
        const COLUMNS: &[Heading] = &[
            ("Database", Text),
            ("indexes", OptionalNumber),
            ("index bloat", Number),
            ("tables", OptionalNumber),
            ("table bloat", Number),
        ];
        let total = |(database, rows): (Option<&datadir::Database>, Vec<&Row<Advice>>)| {
            let is_index = |row: &&&Row<Advice>| row.subject.kind().is_some_and(|it| it.is_index());
            let indexes = rows.iter().filter(is_index).map(|row| row.size).sum();
            let sums = AdviceTotals::of(rows.iter().flat_map(|row| &row.figures));
            let name = database.map_or("(shared)".into(), |it| Quoted(&it.name).to_string());
            let (rebuild, rewrite) = (sums.recommended_bytes, sums.rewrite_recommended_bytes);
            (name, [indexes, rebuild, sums.with_toast.size, rewrite])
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
        self.list("Databases", COLUMNS, lines)
    }

    pub fn damaged(&self) -> Listing {
        const COLUMNS: &[Heading] = &[("Damaged", Text), ("problem", Text)];
        let line = |row: &Row<Advice>| match &row.status {
            Status::Damaged(why) => {
                Some(vec![Cell::text(label(&row.subject)), Cell::text(why.to_string())])
            }
            _ => None,
        };
        self.list("Damaged or unreadable", COLUMNS, self.report.rows.iter().filter_map(line))
    }

    fn rows(&self, is_wanted: impl Fn(&Row<Advice>) -> bool) -> Vec<&'a Row<Advice>> {
        self.report.rows.iter().filter(|row| is_wanted(row)).collect()
    }
}

fn statements(row: &Row<Advice>) -> impl Iterator<Item = &Statement> {
    let of_table = table_estimate(row).and_then(|it| it.statement.as_ref());
    row.figures.iter().flat_map(|advice| &advice.statements).chain(of_table)
}

fn describe_partition(row: &Row<Advice>) -> String {
    let after = index_estimate(row)
        .map(|it| it.rebuilt_size)
        .or(table_estimate(row).map(|it| it.rewritten_size));
    let after = after.map(|bytes| format!(", {} without bloat", human(bytes))).unwrap_or_default();
    let name = row.subject.entry().map(|it| it.qualified_name()).unwrap_or_default();
    format!("{name}: {} now{after}", human(row.size))
}
