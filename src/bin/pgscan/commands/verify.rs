//! The `verify` command: its options, and the output of its results.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use pgscan::json::timestamp;
use pgscan::{
    CheckStatus, Omission, OmittedCheck, Status, Verification, Verified, VerifyOptions, printable,
};

use crate::age::{self, MaxAge};
use crate::args::{IcuArgs, Relations, Runner};
use crate::output::documents::{Document, Documents, HEADING as OUTPUT};
use crate::output::prometheus::Metrics;
use crate::output::{count, table};
use crate::process::{Exit, Outcome};
use crate::{messages, process};

/// The maximum number of relations that the text output names for each omission. JSON has all.
const MAX_NAMED: usize = 3;

#[derive(Args)]
pub struct VerifyArgs {
    #[command(flatten)]
    relations: Relations,

    /// Also check every tuple, as pg_amcheck does: the order of index keys, unique keys, each index
    /// against its table, HOT chains, TOAST pointers and the visibility map. This takes longer and needs more memory
    #[arg(long)]
    deep: bool,

    #[command(flatten)]
    icu: IcuArgs,

    /// Check every finished backup of the repository, and the WAL from the oldest on. A relation
    /// that has not changed is read once, unless --deep is given
    #[arg(long, conflicts_with_all = ["backup", "prior"])]
    all: bool,

    /// Do not check the WAL after the backup's end
    #[arg(long)]
    no_archive: bool,

    /// Exit with status 3 if the copy is older than DURATION, such as 36h or 7d
    #[arg(long, value_name = "DURATION", value_parser = MaxAge::parse)]
    max_age: Option<MaxAge>,

    /// Write the result as JSON
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Write metrics in Prometheus's text format
    #[arg(help_heading = OUTPUT, long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
}

impl VerifyArgs {
    pub fn run(&self) -> Outcome {
        let options = VerifyOptions::new().deep(self.deep).archive(!self.no_archive);
        let files = [(Document::Json, &self.json), (Document::Prometheus, &self.prometheus)];
        let documents = Documents::check(&self.relations.common, files, None)?;
        let mut found = process::keep_signals_from_new_threads(|| {
            Runner::of(&self.relations)
                .icu(&self.icu)
                .job(|job| if self.all { job.verify_all(&options) } else { job.verify(&options) })
        })?;
        messages::announce(&mut found.report, &[]);
        let report = &found.report;
        documents.write(report, |document, out| match document {
            Document::Json => found.write_json(out),
            Document::Prometheus => Metrics::start("verify", report, Some(&found), out).map(drop),
            _ => {
                table::skipped(report, out)?;
                table::damaged(report, out)?;
                write_verdict(&found, out)
            }
        })?;
        let too_old = self.max_age.as_ref().and_then(|it| it.why_exceeded(report.cluster.as_ref()));
        too_old.iter().for_each(messages::alert);
        let exit = Exit::with_limits(report, too_old.as_slice());
        // The process is about to exit, and freeing every row would only delay that.
        std::mem::forget(found);
        Ok(exit)
    }
}

/// Writes what was checked and what was not, and then the result.
pub fn write_verdict(found: &Verification, out: &mut dyn Write) -> io::Result<()> {
    list_omissions(&found.omissions, out)?;
    let read = || found.report.rows.iter().filter_map(|row| row.figures);
    let skipped =
        found.report.rows.iter().filter(|row| matches!(row.status, Status::Skipped { .. }));
    let sum = |field: fn(Verified) -> u64| read().map(field).sum::<u64>();
    let (doubts, zeros) = (sum(|it| it.doubts), sum(|it| it.zero_pages));
    writeln!(out, "Relations: {} read, {} skipped.", read().count(), skipped.count())?;
    writeln!(out, "Pages: {} read, {zeros} all zeros.", found.blocks)?;
    if doubts > 0 {
        writeln!(out, "Problems that may be harmless: {doubts}. See the warnings.")?;
    }
    if found.backups.len() > 1 {
        list_backups(&found.backups, out)?;
    }
    writeln!(out, "Result: {}", printable(&result(found)))
}

/// Writes the result for each backup of `--all`.
fn list_backups(backups: &[Verification], out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "\nBackups, oldest first")?;
    for backup in backups {
        writeln!(out, "  {}", printable(&result(backup)))?;
    }
    writeln!(out)
}

/// A file that cannot be read, as for lack of a permission, is no evidence of damage.
fn what_is_wrong(found: &[Verification]) -> &'static str {
    let is_damaged = |status: &Status| {
        matches!(status, Status::Damaged(problems)
            if problems.listed().iter().any(|it| it.kind != pagefile::ProblemKind::Unreadable))
    };
    let mut rows = found.iter().flat_map(|it| &it.report.rows);
    if rows.any(|row| is_damaged(&row.status)) { "damage" } else { "unreadable files" }
}

/// Says how many of several backups have damage.
fn result_of_all(found: &Verification) -> String {
    let (all, checks) = (found.backups.len(), summarize_checks(found));
    let count =
        |test: fn(&Verification) -> bool| found.backups.iter().filter(|it| test(it)).count();
    match (
        count(|it| it.report.found_damage()),
        count(|it| it.report.not_verified().next().is_some()),
    ) {
        (0, 0) => format!("no damage found in {all} backups.{checks}"),
        (0, some) => {
            format!("no damage found, but not verified for {some} of {all} backups.{checks}")
        }
        (some, _) => {
            format!("{} found in {some} of {all} backups.{checks}", what_is_wrong(&found.backups))
        }
    }
}

/// Says which copy was checked, whether it has damage, and which checks were made.
pub fn result(found: &Verification) -> String {
    if found.backups.len() > 1 {
        return result_of_all(found);
    }
    let (mut damaged, mut problems) = (0, 0);
    for row in &found.report.rows {
        if let Status::Damaged(of_row) = &row.status {
            (damaged, problems) = (damaged + 1, problems + of_row.count());
        }
    }
    let recoverable = found.recoverable.map(|it| format!(" Recoverable {it}.")).unwrap_or_default();
    let (problems, checks) = (count(problems, "problem"), recoverable + &summarize_checks(found));
    let copy = match (&found.report.cluster, &found.report.backup) {
        (None, None) => "the file".to_owned(),
        (None, Some(label)) if damaged == 0 => return format!("backup {label} was not checked."),
        (None, Some(label)) => format!("backup {label}"),
        (Some(it), Some(label)) => format!("backup {label} ({})", age::describe(it)),
        (Some(it), None) => {
            let what = if it.is_backup { "backup" } else { "copy" };
            format!("the {what} of {} ({})", timestamp(it.as_of), age::describe(it))
        }
    };
    let what = what_is_wrong(std::slice::from_ref(found));
    match damaged {
        0 if found.report.not_verified().next().is_some() => {
            format!("{copy} is not verified.{checks}")
        }
        0 => format!("no damage found in {copy}.{checks}"),
        1 => format!("{what} found in {copy}: {problems} in 1 relation or file.{checks}"),
        _ => format!("{what} found in {copy}: {problems} in {damaged} relations or files.{checks}"),
    }
}

/// Writes one line for each omitted check and reason. System catalogs are named last.
fn list_omissions(omissions: &[Omission], out: &mut dyn Write) -> io::Result<()> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for Omission { subject, check, reason, .. } in omissions {
        groups.entry((check, reason)).or_default().push(subject);
    }
    for ((check, reason), mut subjects) in groups {
        subjects.sort_by_key(|it| it.entry().is_some_and(|entry| entry.is_system_catalog()));
        let mut names: Vec<_> = subjects.iter().take(MAX_NAMED).map(|it| it.to_string()).collect();
        if subjects.len() > MAX_NAMED {
            names.push(format!("and {} more", subjects.len() - MAX_NAMED));
        }
        let title = match check {
            OmittedCheck::KeyOrder => "Key order not checked",
            OmittedCheck::IndexEntries => "Not checked for missing entries",
            OmittedCheck::KeyValues => "Index keys not compared with table rows",
            OmittedCheck::Tuples => "Tuples not checked",
            OmittedCheck::Manifest => "Files not compared with the manifest",
            OmittedCheck::Wal => "WAL not fully replayed",
            _ => "Structure not checked",
        };
        writeln!(out, "{}", printable(&format!("{title} ({reason}): {}", names.join(", "))))?;
    }
    if omissions.is_empty() { Ok(()) } else { writeln!(out) }
}

/// Groups the checks by result, as in ` Passed: structure. Not checked: deep (not requested).`
fn summarize_checks(found: &Verification) -> String {
    let describe = |(name, status): (&str, &CheckStatus)| {
        let is_part = |it: &&Omission| match it.check {
            OmittedCheck::Structure => name == "structure" || name == "deep",
            OmittedCheck::Manifest | OmittedCheck::Wal => name == it.check.name(),
            _ => name == "deep",
        };
        let omissions =
            found.omissions.iter().chain(found.backups.iter().flat_map(|it| &it.omissions));
        let omitted = omissions.filter(is_part).map(|it| it.subject.path());
        let name = name.replace('_', " ").replace("wal", "WAL");
        match (status, omitted.collect::<HashSet<_>>().len() as u64) {
            (CheckStatus::NotChecked { reason, .. }, _) => format!("{name} ({reason})"),
            (CheckStatus::Passed, omitted @ 1..) => {
                format!("{name} (incomplete for {})", count(omitted, "relation"))
            }
            _ => name,
        }
    };
    let sentence = |(status, title)| {
        let checks = found.checks.iter().filter(|(_, it)| it.name() == status);
        let names: Vec<_> = checks.map(describe).collect();
        (!names.is_empty()).then(|| format!(" {title}: {}.", names.join(", ")))
    };
    let titles = [("failed", "Failed"), ("passed", "Passed"), ("not_checked", "Not checked")];
    titles.into_iter().filter_map(sentence).collect()
}
