//! What a person is shown, in the terminal and on the page alike.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::SystemTime;

use datadir::Kind;
use pagefile::Cluster;
use pgscan::{Action, Advice, Baseline, Report, Row, Status};

use super::figures::{action, gain};
use super::lister::Lister;
use super::listing::Listing;
use crate::output::count;
use crate::size::human;

/// How much to show.
#[derive(Clone, Copy)]
pub struct Limits {
    pub ranked_rows: usize,
    pub other_rows: usize,
    /// Whether to rank the indexes whose gain is too small for advice as well.
    pub ranks_all: bool,
}

pub struct Overview {
    /// What was read, and how old it is.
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
        let verdict = [
            Some(answer(&indexes, &thresholds)),
            vacuum_first(&indexes),
            invalid(&indexes),
            not_estimated(&indexes),
            damaged(report),
        ];
        let lister = Lister::new(report, limits);
        let listings = [
            Some(lister.ranking()),
            Some(lister.invalid()),
            baseline.map(|baseline| lister.growth(baseline)),
            Some(lister.tables(min_size)),
            Some(lister.databases()),
            Some(lister.damaged()),
        ];
        Self {
            copy: describe_copy(report.cluster.as_ref()),
            verdict: verdict.into_iter().flatten().collect(),
            listings: listings.into_iter().flatten().filter(|it| !it.is_empty()).collect(),
        }
    }
}

/// A name in snake case, as words.
pub fn words(name: impl Display) -> String {
    name.to_string().replace('_', " ")
}

pub fn describe_copy(cluster: Option<&Cluster>) -> String {
    let Some(cluster) = cluster else { return "A lone file, of unknown age.".to_owned() };
    let age = match SystemTime::now().duration_since(cluster.as_of).map(|it| it.as_secs() / 60) {
        Err(_) => "ahead of this machine's clock".to_owned(),
        Ok(minutes @ ..120) => format!("{} old", count(minutes, "minute")),
        Ok(minutes @ ..2880) => format!("{} old", count(minutes / 60, "hour")),
        Ok(minutes) => format!("{} old", count(minutes / 1440, "day")),
    };
    let as_of = humantime::format_rfc3339_seconds(cluster.as_of);
    format!("A copy of PostgreSQL {} as of {as_of}, {age}.", cluster.control.version)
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
    let Some(read) = those(all, |row| gain(row).is_some()) else {
        return "There is no index to estimate.".to_owned();
    };
    let (number, size) = (indexes(read.len()), size(&read));
    let Some(chosen) = those(all, |row| gain(row).is_some_and(|it| it.is_worthwhile)) else {
        return format!("Nothing to rebuild in {number} ({size}): none gives back {thresholds}.");
    };
    let gains = || chosen.iter().filter_map(|row| gain(row));
    format!(
        "Rebuild {} of {number} to get back {}{} of {size}.",
        chosen.len(),
        if gains().any(|it| it.approximate) { "about " } else { "" },
        human(gains().map(|it| it.reclaimable_bytes).sum()),
    )
}

fn vacuum_first(all: &[&Row<Advice>]) -> Option<String> {
    let rows = those(all, |row| action(row) == Action::VacuumFirst)?;
    let (number, size) = (indexes(rows.len()), size(&rows));
    Some(format!("VACUUM first: {number}, {size}, where dead rows make the gain a guess."))
}

fn invalid(all: &[&Row<Advice>]) -> Option<String> {
    let rows = those(all, |row| action(row) == Action::Review)?;
    Some(format!("Invalid, to review: {}, {}.", indexes(rows.len()), size(&rows)))
}

fn not_estimated(all: &[&Row<Advice>]) -> Option<String> {
    let rows = those(all, |row| gain(row).is_none() && action(row) != Action::Review)?;
    let mut reasons = BTreeMap::<_, usize>::new();
    for row in &rows {
        let reason = match (&row.status, row.subject.access_method()) {
            (Status::Damaged(_), _) => "damaged".into(),
            (_, Some(method)) if !["btree", "hash"].contains(&&*method) => method,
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
