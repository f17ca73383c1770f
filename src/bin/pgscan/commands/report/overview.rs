//! The overview of a report, which both the terminal and the HTML page show, and the psql script.

use std::collections::BTreeMap;
use std::io::{self, Write};

use datadir::Kind;
use pagefile::Cluster;
use pgscan::json::timestamp;
use pgscan::{Action, Advice, AdviceTotals, Baseline, Report, Row, Status, printable};

use super::lister::{Lister, Ranking};
use super::listing::{
    Listing, ShownRows, about, action, duplicate_of, index_estimate, is_damaged, is_invalid,
    table_estimate, why_withheld, words,
};
use crate::age;
use crate::output::{Grid, count};
use crate::size::human;

pub struct Overview {
    /// Describes the copy that was read.
    pub copy: String,
    /// Says how much space is reclaimable.
    pub headline: Vec<String>,
    /// Sums up the relations that need attention for another reason.
    pub remarks: Vec<String>,
    pub listings: Vec<Listing>,
}

impl Overview {
    pub fn new(
        report: &Report<Advice>,
        baseline: Option<&Baseline>,
        (min_size, min_percent): (u64, f64),
        limits: ShownRows,
    ) -> Self {
        let is_index = |row: &&Row<Advice>| row.subject.kind() == Some(Kind::Index);
        let indexes: Vec<_> = report.rows.iter().filter(is_index).collect();
        let thresholds = format!("at least {} and {min_percent}%", human(min_size));
        let totals = AdviceTotals::of(report.rows.iter().flat_map(|row| &row.figures));
        let headline = [
            Some(index_bloat(&indexes, &thresholds)),
            table_bloat(report, &totals, &thresholds),
            total_bloat(&totals),
        ];
        let remarks = [
            summarize("Bloat is uncertain until VACUUM has run", &indexes, |row| {
                action(row) == Action::VacuumFirst
            }),
            withheld(report),
            summarize("Invalid", &indexes, is_invalid),
            summarize("Redundant", &indexes, |row| duplicate_of(row).is_some()),
            not_estimated(&indexes),
            damaged(report),
        ];
        let lister = Lister::new(report, limits);
        let ranking = lister.indexes(Ranking::Advised, limits.ranked_rows);
        let rows_left = limits.ranked_rows - ranking.rows.len();
        let listings = [
            Some(ranking),
            Some(lister.partitions()),
            Some(lister.vacuum_first()),
            Some(lister.tables(Ranking::Advised)),
            Some(lister.withheld()),
            Some(lister.invalid()),
            Some(lister.redundant()),
            Some(lister.not_estimated(min_size)),
            baseline.map(|baseline| lister.growth(baseline)),
            limits.is_page.then(|| lister.indexes(Ranking::BelowThresholds, rows_left)),
            limits.is_page.then(|| lister.tables(Ranking::BelowThresholds)),
            Some(lister.databases()),
            Some(lister.damaged()),
        ];
        Self {
            copy: describe_copy(report.cluster.as_ref(), !limits.is_page),
            headline: headline.into_iter().flatten().collect(),
            remarks: remarks.into_iter().flatten().collect(),
            listings: listings.into_iter().flatten().filter(|it| !it.is_empty()).collect(),
        }
    }

    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { copy, headline, remarks, listings } = self;
        for line in [copy].into_iter().chain(headline).chain(remarks) {
            writeln!(out, "{}", printable(line))?;
        }
        for listing in listings {
            writeln!(out)?;
            let columns = listing.columns.iter();
            let mut grid =
                Grid::new(columns.map(|&(title, it)| (title, it.is_number(), it.is_optional())));
            for row in &listing.rows {
                grid.push(row.iter().map(|cell| cell.text.clone()));
            }
            if grid.has_rows() {
                grid.write(out)?;
            }
            listing.notes.iter().try_for_each(|note| writeln!(out, "{}", printable(note)))?;
        }
        Ok(())
    }
}

/// `with_age` is false for a file, because the age would be wrong by the time that it is read.
fn describe_copy(cluster: Option<&Cluster>, with_age: bool) -> String {
    let Some(cluster) = cluster else { return "A single file of unknown age.".to_owned() };
    let as_of = timestamp(cluster.as_of);
    let age = if with_age { format!(", {}", age::describe(cluster)) } else { String::new() };
    format!("A copy of PostgreSQL {} as of {as_of}{age}.", cluster.control.version)
}

fn count_indexes(number: usize) -> String {
    format!("{number} {}", if number == 1 { "index" } else { "indexes" })
}

fn total_size(rows: &[&Row<Advice>]) -> String {
    human(rows.iter().map(|row| row.size).sum())
}

fn index_bloat(indexes: &[&Row<Advice>], thresholds: &str) -> String {
    let estimates = || indexes.iter().filter_map(|row| index_estimate(row));
    if estimates().next().is_none() {
        return "There is no index whose bloat can be estimated.".to_owned();
    }
    let (number, size) = (count_indexes(indexes.len()), total_size(indexes));
    let advised = || estimates().filter(|it| it.is_worthwhile);
    match advised().count() {
        0 if indexes.iter().any(|row| why_withheld(row).is_some()) => {
            format!("No rebuild is advised ({number}, {size}).")
        }
        0 => format!("No index would shrink by {thresholds} ({number}, {size})."),
        some => format!(
            "Index bloat: {}{} of {size} is reclaimable. Rebuild {some} of {number}.",
            about(advised().any(|it| it.approximate)),
            human(advised().map(|it| it.reclaimable_bytes).sum()),
        ),
    }
}

fn table_bloat(report: &Report<Advice>, totals: &AdviceTotals, thresholds: &str) -> Option<String> {
    // A TOAST table is counted as a part of its owner.
    let all = report.rows.iter().filter_map(table_estimate);
    let tables: Vec<_> = all.filter(|it| it.rewritten_size_with_toast.is_some()).collect();
    let (number, size) = (count(tables.len() as u64, "table"), human(totals.with_toast.size));
    let advised = || tables.iter().filter(|it| it.recommended_bytes > 0);
    let is_withheld = |row| table_estimate(row).and(why_withheld(row)).is_some();
    match advised().count() {
        _ if tables.is_empty() => None,
        0 if report.rows.iter().any(is_withheld) => {
            Some(format!("No rewrite is advised ({number}, {size})."))
        }
        0 => Some(format!("No table would shrink by {thresholds} ({number}, {size}).")),
        some => Some(format!(
            "Table bloat: {}{} of {size} is reclaimable. Rewrite {some} of {number}.",
            about(advised().any(|it| it.approximate)),
            human(totals.rewrite_recommended_bytes),
        )),
    }
}

/// Returns `None` if the total would only repeat the line about indexes or about tables.
fn total_bloat(totals: &AdviceTotals) -> Option<String> {
    let (tables, others) = (totals.rewrite_recommended_bytes, totals.rewrite_other_index_bytes);
    let total = human((totals.recommended_bytes + tables).saturating_add_signed(others));
    let size = human(others.unsigned_abs());
    let remark = match others {
        _ if tables == 0 || (others == 0 && totals.recommended_bytes == 0) => return None,
        0 => String::new(),
        1.. => format!(", including {size} from other indexes of those tables"),
        _ => format!(", because other indexes of those tables grow by {size}"),
    };
    Some(format!("Total reclaimable: {total}{remark}."))
}

/// Gives the number and size of the indexes that `is_wanted` accepts, or `None` if there are none.
fn summarize(
    title: &str,
    indexes: &[&Row<Advice>],
    is_wanted: impl Fn(&Row<Advice>) -> bool,
) -> Option<String> {
    let rows: Vec<_> = indexes.iter().copied().filter(|row| is_wanted(row)).collect();
    let (number, size) = (count_indexes(rows.len()), total_size(&rows));
    (!rows.is_empty()).then(|| format!("{title}: {number}, {size}."))
}

fn not_estimated(indexes: &[&Row<Advice>]) -> Option<String> {
    let has_no_estimate = |row: &Row<Advice>| index_estimate(row).is_none() && !is_invalid(row);
    let mut reasons = BTreeMap::<_, usize>::new();
    for row in indexes.iter().filter(|row| has_no_estimate(row)) {
        let reason = match (&row.status, row.subject.access_method()) {
            (Status::Damaged(_), _) => "damaged".into(),
            (_, Some(method)) if !["btree", "hash", "gin"].contains(&&*method) => method,
            _ => "skipped".into(),
        };
        *reasons.entry(reason).or_default() += 1;
    }
    let reasons: Vec<_> = reasons.iter().map(|(why, number)| format!("{number} {why}")).collect();
    let summary = summarize("Not estimated", indexes, has_no_estimate)?;
    Some(format!("{} ({}).", summary.trim_end_matches('.'), reasons.join(", ")))
}

fn withheld(report: &Report<Advice>) -> Option<String> {
    let number = report.rows.iter().filter_map(why_withheld).count() as u64;
    (number > 0).then(|| format!("Advice withheld: {}, listed below.", count(number, "relation")))
}

fn damaged(report: &Report<Advice>) -> Option<String> {
    let number = report.rows.iter().filter(|row| is_damaged(row)).count() as u64;
    (number > 0).then(|| format!("Damaged or unreadable: {}, listed below.", count(number, "item")))
}

pub fn write_script(report: &Report<Advice>, out: &mut dyn Write) -> io::Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    writeln!(out, "-- pgscan {version} wrote this script to remove bloat. Run it with psql -f.")?;
    writeln!(out, "-- {}", describe_copy(report.cluster.as_ref(), false))?;
    for reason in report.not_verified() {
        writeln!(out, "-- Not verified: {}.", printable(&reason.message))?;
    }
    out.write_all(report.psql_script(|row| Some(statement_comment(row))).as_bytes())
}

fn statement_comment(row: &Row<Advice>) -> String {
    let space = row.figures.as_ref().and_then(|it| it.with_toast);
    if let Some((table, space)) = table_estimate(row).zip(space) {
        let (size, about) = (human(space.size), about(table.approximate));
        let new_size = human(table.rewritten_size_with_toast.unwrap_or(table.rewritten_size));
        return format!(
            "shrinks from {size} to {about}{new_size}; needs that much free disk space, and more for \
             its indexes"
        );
    }
    let redundant = duplicate_of(row).map(|it| format!("; duplicate of {}", it.qualified_name()));
    let redundant = redundant.unwrap_or_default();
    let Some(index) = index_estimate(row).filter(|index| index.is_worthwhile) else {
        return human(row.size) + &redundant;
    };
    format!(
        "shrinks from {} to {}{}; cause of bloat: {}{}{redundant}",
        human(row.size),
        about(index.approximate),
        human(index.rebuilt_size),
        index.cause.map(words).unwrap_or_default(),
        if index.grows_back { "; will grow back" } else { "" },
    )
}
