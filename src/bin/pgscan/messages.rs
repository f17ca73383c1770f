//! What goes to stderr.

use std::collections::BTreeSet;
use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};

use pgscan::{Report, Status};

use crate::hints;
use crate::output::{printable, table};

/// JSON has them all.
const MOST_WARNINGS: usize = 50;

fn say(label: &str, message: impl Display) {
    let line = format!("pgscan: {label}: {}\n", printable(&message.to_string()));
    // There is nowhere to report that stderr is closed.
    _ = io::stderr().write_all(line.as_bytes());
}

pub fn warning(message: impl Display) {
    say("warning", message);
}

/// For when stdout holds something that a program will read.
pub fn io_stats<T>(report: &Report<T>) {
    _ = table::io_stats(report, &mut io::stderr());
}

pub fn findings<T>(report: &Report<T>) {
    report.warnings.iter().take(MOST_WARNINGS).for_each(warning);
    if let Some(more @ 1..) = report.warnings.len().checked_sub(MOST_WARNINGS) {
        warning(format_args!("{more} more warnings; --format json has them all"));
    }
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
