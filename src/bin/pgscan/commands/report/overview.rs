//! What a person is shown, in the terminal and on the page alike.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::SystemTime;

use datadir::Kind;
use pagefile::Cluster;
use pgscan::{Action, Advice, AdviceTotals, Baseline, Report, Row, Status};

use super::figures::{action, duplicate_of, gain, is_invalid, rewrite};
use super::lister::Lister;
use super::listing::Listing;
use crate::output::count;
use crate::size::human;

/// How much to show.
#[derive(Clone, Copy)]
pub struct Limits {
    pub ranked_rows: usize,
    pub other_rows: usize,
    /// The page also has the gains that are too small for advice, and the SQL and the partitions.
    pub is_page: bool,
}

pub struct Overview {
    /// What was read. In the terminal it also says how old that is.
    pub copy: String,
    /// The answer first, and then what it leaves out.
    pub verdict: Vec<String>,
    pub listings: Vec<Listing>,
}

impl Overview {
    pub fn new(
        report: &Report<Advice>,
        baseline: Option<&Baseline>,
        (min_size, min_percent): (u64, f64),
        limits: Limits,
    ) -> Self {
        let is_index = |row: &&Row<Advice>| row.subject.kind() == Some(Kind::Index);
        let indexes: Vec<_> = report.rows.iter().filter(is_index).collect();
        let thresholds = format!("{} and {min_percent}%", human(min_size));
        let totals = AdviceTotals::of(report.rows.iter().flat_map(|row| &row.figures));
        let verdict = [
            Some(answer(&indexes, &thresholds)),
            answer_for_tables(report, &totals, &thresholds),
            grand_total(&totals),
            vacuum_first(&indexes),
            invalid(&indexes),
            redundant(&indexes),
            not_estimated(&indexes),
            damaged(report),
        ];
        let lister = Lister::new(report, limits);
        let ranking = lister.indexes(true, limits.ranked_rows);
        let rows_left = limits.ranked_rows - ranking.rows.len();
        let listings = [
            Some(ranking),
            Some(lister.partitions()),
            Some(lister.tables(true)),
            Some(lister.invalid()),
            Some(lister.redundant()),
            Some(lister.without_model(min_size)),
            baseline.map(|baseline| lister.growth(baseline)),
            limits.is_page.then(|| lister.indexes(false, rows_left)),
            limits.is_page.then(|| lister.tables(false)),
            Some(lister.databases()),
            Some(lister.damaged()),
        ];
        Self {
            copy: describe_copy(report.cluster.as_ref(), !limits.is_page),
            verdict: verdict.into_iter().flatten().collect(),
            listings: listings.into_iter().flatten().filter(|it| !it.is_empty()).collect(),
        }
    }
}

/// A name in snake case, as words.
pub fn words(name: impl Display) -> String {
    name.to_string().replace('_', " ")
}

/// A file that is read later must leave out the age, which would be wrong by then.
pub fn describe_copy(cluster: Option<&Cluster>, with_age: bool) -> String {
    let Some(cluster) = cluster else { return "A lone file, of unknown age.".to_owned() };
    let age = match SystemTime::now().duration_since(cluster.as_of).map(|it| it.as_secs() / 60) {
        Err(_) => "ahead of this machine's clock".to_owned(),
        Ok(minutes @ ..120) => format!("{} old", count(minutes, "minute")),
        Ok(minutes @ ..2880) => format!("{} old", count(minutes / 60, "hour")),
        Ok(minutes) => format!("{} old", count(minutes / 1440, "day")),
    };
    let as_of = humantime::format_rfc3339_seconds(cluster.as_of);
    let age = if with_age { format!(", {age}") } else { String::new() };
    format!("A copy of PostgreSQL {} as of {as_of}{age}.", cluster.control.version)
}

fn indexes(number: usize) -> String {
    format!("{number} {}", if number == 1 { "index" } else { "indexes" })
}

fn size(rows: &[&Row<Advice>]) -> String {
    human(rows.iter().map(|row| row.size).sum())
}

/// `None` if there are none.
fn those<'a>(
    rows: &[&'a Row<Advice>],
    is_one: impl Fn(&Row<Advice>) -> bool,
) -> Option<Vec<&'a Row<Advice>>> {
    Some(rows.iter().copied().filter(|row| is_one(row)).collect::<Vec<_>>())
        .filter(|rows| !rows.is_empty())
}

fn answer(all: &[&Row<Advice>], thresholds: &str) -> String {
    if all.iter().all(|row| gain(row).is_none()) {
        return "There is no index to estimate.".to_owned();
    }
    let (number, size) = (indexes(all.len()), size(all));
    let Some(chosen) = those(all, |row| gain(row).is_some_and(|it| it.is_worthwhile)) else {
        return format!(
            "Nothing to rebuild in {number} ({size}): none would shrink by {thresholds}."
        );
    };
    let gains = || chosen.iter().filter_map(|row| gain(row));
    format!(
        "Rebuild {} of {number} to get back {}{} of {size}.",
        chosen.len(),
        if gains().any(|it| it.approximate) { "about " } else { "" },
        human(gains().map(|it| it.reclaimable_bytes).sum()),
    )
}

fn answer_for_tables(
    report: &Report<Advice>,
    totals: &AdviceTotals,
    thresholds: &str,
) -> Option<String> {
    let tables = || {
        report.rows.iter().filter_map(rewrite).filter(|it| it.rewritten_size_with_toast.is_some())
    };
    let number = count(Some(tables().count() as u64).filter(|&number| number > 0)?, "table");
    let (chosen, size) =
        (|| tables().filter(|it| it.recommended_bytes > 0), human(totals.with_toast.size));
    Some(match chosen().count() {
        0 => format!("Nothing to rewrite in {number} ({size}): none would shrink by {thresholds}."),
        some => format!(
            "Rewrite {some} of {number} to get back {}{} of {size}.",
            if chosen().any(|it| it.approximate) { "about " } else { "" },
            human(totals.rewrite_recommended_bytes),
        ),
    })
}

fn grand_total(totals: &AdviceTotals) -> Option<String> {
    let (tables, others) = (totals.rewrite_recommended_bytes, totals.rewrite_other_index_bytes);
    let all = human((totals.recommended_bytes + tables).saturating_add_signed(others));
    let (by, others_size) =
        (if others < 0 { "grow" } else { "shrink" }, human(others.unsigned_abs()));
    match others {
        _ if tables == 0 || (others == 0 && totals.recommended_bytes == 0) => None,
        0 => Some(format!("In all: {all}.")),
        _ => Some(format!(
            "In all: {all}, as the other indexes of those tables {by} by {others_size}."
        )),
    }
}

fn redundant(all: &[&Row<Advice>]) -> Option<String> {
    let rows = those(all, |row| duplicate_of(row).is_some())?;
    Some(format!("Redundant, to review: {}, {}.", indexes(rows.len()), size(&rows)))
}

fn vacuum_first(all: &[&Row<Advice>]) -> Option<String> {
    let rows = those(all, |row| action(row) == Action::VacuumFirst)?;
    let (number, size) = (indexes(rows.len()), size(&rows));
    Some(format!("VACUUM first: {number}, {size}, where dead rows make the gain a guess."))
}

fn invalid(all: &[&Row<Advice>]) -> Option<String> {
    let rows = those(all, is_invalid)?;
    Some(format!("Invalid, to review: {}, {}.", indexes(rows.len()), size(&rows)))
}

fn not_estimated(all: &[&Row<Advice>]) -> Option<String> {
    let rows = those(all, |row| gain(row).is_none() && !is_invalid(row))?;
    let mut reasons = BTreeMap::<_, usize>::new();
    for row in &rows {
        let reason = match (&row.status, row.subject.access_method()) {
            (Status::Damaged(_), _) => "damaged".into(),
            (_, Some(method)) if !["btree", "hash", "gin"].contains(&&*method) => method,
            _ => "skipped".into(),
        };
        *reasons.entry(reason).or_default() += 1;
    }
    let reasons: Vec<_> = reasons.iter().map(|(why, number)| format!("{number} {why}")).collect();
    let (number, size) = (indexes(rows.len()), size(&rows));
    Some(format!("Not estimated: {number}, {size} ({}).", reasons.join(", ")))
}

fn damaged(report: &Report<Advice>) -> Option<String> {
    let rows = report.rows.iter().filter(|row| matches!(row.status, Status::Damaged(_)));
    let number = Some(rows.count() as u64).filter(|&number| number > 0)?;
    Some(format!("Damaged or unreadable: {}, listed below.", count(number, "item")))
}
