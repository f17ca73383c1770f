//! The `verify` command: its options, and the output of its results.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};

use clap::Args;
use pgscan::{
    CheckStatus, Checks, Omission, OmittedCheck, Report, Status, Verified, VerifyOptions,
};
use serde_json::{Value, json};

use crate::args::Relations;
use crate::exit::{Exit, Outcome};
use crate::output::{self, Fields, Figures, count, fields_of, printable, sums_of, table};
use crate::run::Run;

/// The maximum number of relations that the text output names for each omission. JSON has all.
const MAX_NAMED: usize = 3;

#[derive(Args)]
pub struct VerifyArgs {
    #[command(flatten)]
    relations: Relations,

    /// Also check every tuple, as pg_amcheck does: the order of index keys, each index against its
    /// table, and HOT chains. This takes longer and needs more memory
    #[arg(long)]
    deep: bool,
}

/// The parts of a `Verification` other than its report.
struct Verdict {
    checks: Checks,
    omissions: Vec<Omission>,
    blocks: u64,
}

impl VerifyArgs {
    pub fn run(&self) -> Outcome {
        let mut verdict = None;
        let report = Run::of(&self.relations).report(|job| {
            let found = job.verify_with(&VerifyOptions::new().deep(self.deep))?;
            let (checks, omissions, blocks) = (found.checks, found.omissions, found.blocks);
            verdict = Some(Verdict { checks, omissions, blocks });
            Ok(found.report)
        })?;
        let (verdict, common) = (verdict.expect("the job has run"), &self.relations.common);
        let table = |out: &mut dyn Write| verdict.table(&report, out);
        output::print_with(&report, common.format, common.io_stats, &verdict.fields(), table)?;
        let exit = Exit::of(&report);
        // The process is about to exit, and freeing every row would only delay that.
        std::mem::forget(report);
        Ok(exit)
    }
}

impl Figures for Verified {
    const NAMES: &[&str] = &["forks", "blocks", "zero_pages", "doubts"];

    fn totals(all: &[&Self]) -> Fields {
        sums_of!(all => forks, blocks, zero_pages, doubts)
    }

    fn fields(&self) -> Fields {
        fields_of!(self => forks, blocks, zero_pages, doubts)
    }
}

fn reason(status: &CheckStatus) -> Option<&str> {
    match status {
        CheckStatus::NotChecked { reason, .. } => Some(reason),
        _ => None,
    }
}

impl Verdict {
    fn fields(&self) -> Fields {
        let check = |(name, status): (&'static str, &CheckStatus)| {
            (name, json!({"result": status.name(), "reason": reason(status)}))
        };
        let omission = |Omission { subject, check, reason, .. }: &Omission| {
            json!({
                "database": subject.database().map(|it| &it.name),
                "schema": subject.entry().map(|it| &*it.schema),
                "name": subject.entry().map(|it| &it.name),
                "path": subject.path().map(|it| it.to_string_lossy()),
                "check": check.name(),
                "reason": reason,
            })
        };
        vec![
            ("checks", Value::from_iter(self.checks.iter().map(check))),
            ("omissions", self.omissions.iter().map(omission).collect()),
        ]
    }

    /// Writes the text output. Relations without damage are counted, but not listed.
    fn table(&self, report: &Report<Verified>, out: &mut dyn Write) -> io::Result<()> {
        if table::exceptions(report, out)? {
            writeln!(out)?;
        }
        self.list_omissions(out)?;
        let read = || report.rows.iter().filter_map(|row| row.figures);
        let (mut damaged, mut problems) = (0, 0);
        for row in &report.rows {
            if let Status::Damaged(found) = &row.status {
                (damaged, problems) = (damaged + 1, problems + found.count());
            }
        }
        let problems = count(problems, "problem");
        let result = match damaged {
            0 => "no damage found".to_owned(),
            1 => format!("damage found: {problems} in 1 relation or file"),
            _ => format!("damage found: {problems} in {damaged} relations or files"),
        };
        let skipped = report.rows.iter().filter(|row| matches!(row.status, Status::Skipped { .. }));
        let sum = |field: fn(Verified) -> u64| read().map(field).sum::<u64>();
        let (doubts, zeros) = (sum(|it| it.doubts), sum(|it| it.zero_pages));
        writeln!(out, "Relations: {} read, {} skipped.", read().count(), skipped.count())?;
        writeln!(out, "Pages: {} read, {zeros} all zeros.", self.blocks)?;
        if doubts > 0 {
            writeln!(out, "Problems that may be harmless: {doubts}. See the warnings.")?;
        }
        writeln!(out, "Result: {result}.{}", printable(&self.summary()))
    }

    /// Writes one line for each omitted check and reason. System catalogs are named last.
    fn list_omissions(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for Omission { subject, check, reason, .. } in &self.omissions {
            groups.entry((check, reason)).or_default().push(subject);
        }
        for ((check, reason), mut subjects) in groups {
            subjects.sort_by_key(|it| it.entry().is_some_and(|entry| entry.is_system_catalog()));
            let mut names: Vec<_> =
                subjects.iter().take(MAX_NAMED).map(|it| it.to_string()).collect();
            if subjects.len() > MAX_NAMED {
                names.push(format!("and {} more", subjects.len() - MAX_NAMED));
            }
            let title = match check {
                OmittedCheck::KeyOrder => "Key order not checked",
                OmittedCheck::IndexEntries => "Not checked for missing entries",
                OmittedCheck::KeyValues => "Index keys not compared with table rows",
                OmittedCheck::Tuples => "Tuples not checked",
                _ => "Structure not checked",
            };
            writeln!(out, "{}", printable(&format!("{title} ({reason}): {}", names.join(", "))))?;
        }
        if self.omissions.is_empty() { Ok(()) } else { writeln!(out) }
    }

    /// Groups the checks by result, as in ` Passed: structure. Not checked: deep (not requested).`
    fn summary(&self) -> String {
        let describe = |(name, status): (&str, &CheckStatus)| {
            let is_part = |it: &&Omission| match it.check {
                OmittedCheck::Structure => name == "structure" || name == "deep",
                _ => name == "deep",
            };
            let omitted = self.omissions.iter().filter(is_part).map(|it| it.subject.path());
            let name = name.replace('_', " ").replace("wal", "WAL");
            match (reason(status), omitted.collect::<HashSet<_>>().len() as u64) {
                (Some(reason), _) => format!("{name} ({reason})"),
                (None, omitted @ 1..) if *status == CheckStatus::Passed => {
                    format!("{name} (incomplete for {})", count(omitted, "relation"))
                }
                _ => name,
            }
        };
        let sentence = |(status, title)| {
            let checks = self.checks.iter().filter(|(_, it)| it.name() == status);
            let names: Vec<_> = checks.map(describe).collect();
            (!names.is_empty()).then(|| format!(" {title}: {}.", names.join(", ")))
        };
        let titles = [("failed", "Failed"), ("passed", "Passed"), ("not_checked", "Not checked")];
        titles.into_iter().filter_map(sentence).collect()
    }
}
