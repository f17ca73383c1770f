//! The warnings, errors and hints that are printed to stderr.

use std::collections::BTreeSet;
use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use pgscan::{Report, Status, Warning, WarningKind};

use crate::hints;
use crate::output::{printable, table};

/// The maximum number of warnings that are printed. The JSON output has all of them.
const MAX_WARNINGS: usize = 50;

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// In quiet mode, the table, the progress bar and all warnings that are not about damage are left
/// out.
pub fn set_quiet(is_quiet: bool) {
    IS_QUIET.store(is_quiet, Ordering::Relaxed);
}

pub fn is_quiet() -> bool {
    IS_QUIET.load(Ordering::Relaxed)
}

fn say(label: &str, message: impl Display) {
    let line = format!("pgscan: {label}: {}\n", printable(&message.to_string()));
    // A failure is ignored, because there is nowhere left to report it.
    _ = io::stderr().write_all(line.as_bytes());
}

pub fn warning(message: impl Display) {
    if !is_quiet() {
        alert(message);
    }
}

/// Prints a warning even with `--quiet`.
pub fn alert(message: impl Display) {
    say("warning", message);
}

pub fn warnings(all: &[Warning]) {
    let is_damage =
        |it: &Warning| matches!(it.kind, WarningKind::Damage(_) | WarningKind::DamagedManifest);
    let shown: Vec<_> = all.iter().filter(|it| !is_quiet() || is_damage(it)).collect();
    shown.iter().take(MAX_WARNINGS).map(|it| hints::with_warning(it)).for_each(alert);
    if let Some(more @ 1..) = shown.len().checked_sub(MAX_WARNINGS) {
        alert(format_args!("{more} more warnings are not shown; --format json has them all"));
    }
}

/// Prints the I/O counters to stderr, for when stdout holds output that a program will read.
pub fn io_stats<T>(report: &Report<T>) {
    _ = table::io_stats(report, &mut io::stderr());
}

pub fn problems<T>(report: &Report<T>) {
    let mut hints = BTreeSet::new();
    for row in &report.rows {
        let Status::Damaged(problems) = &row.status else { continue };
        let about = row.subject.entry().map(|entry| format!("{entry}: ")).unwrap_or_default();
        problems.listed().iter().for_each(|problem| say("error", format_args!("{about}{problem}")));
        hints.extend(problems.listed().iter().filter_map(|it| hints::for_problem(it.kind)));
        if let unlisted @ 1.. = problems.count() - problems.listed().len() as u64 {
            say("error", format_args!("{}: {unlisted} more problems", row.subject));
        }
    }
    hints.into_iter().for_each(|hint| say("hint", hint));
}

pub fn failure(error: &(dyn Error + 'static)) {
    say("error", error);
    if let Some(hint) = error.downcast_ref().and_then(hints::for_error) {
        say("hint", hint);
    }
}
