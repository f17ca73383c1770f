//! What goes to stderr.

use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};

use pagefile::ControlError;
use pgscan::{Report, Status};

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
    for row in &report.rows {
        let Status::Damaged(problems) = &row.status else { continue };
        let about = row.subject.entry().map(|entry| format!("{entry}: ")).unwrap_or_default();
        problems.listed().iter().for_each(|problem| say("error", format_args!("{about}{problem}")));
        if let unlisted @ 1.. = problems.count() - problems.listed().len() as u64 {
            say("error", format_args!("{}: {unlisted} more problems", row.subject));
        }
    }
}

pub fn failure(error: &(dyn Error + 'static)) {
    use pgscan::Error::{Directory, File, Index, NoDatabases};
    say("error", error);
    let hint = match error.downcast_ref() {
        Some(Index(btree_stats::Error::NotAnIndex { .. })) => {
            "name the data directory and the table to get its indexes, or the file that \
             pg_relation_filepath('my_index') gives"
        }
        Some(File(error)) if matches!(error.cause, pagefile::OpenCause::NotARelation(_)) => {
            "name a data directory, or the file that pg_relation_filepath('my_index') gives"
        }
        Some(Directory(error)) => match error.cause {
            datadir::OpenCause::Control(ControlError::Io(_)) => return,
            datadir::OpenCause::Control(_) | datadir::OpenCause::NameSize(_) => {
                "its relations can still be read one at a time: name a file such as base/5/16418"
            }
            datadir::OpenCause::DamagedArchive(_) => {
                "tar unpacks the files that are whole, and they can then be read one at a time"
            }
            _ => return,
        },
        Some(NoDatabases(_)) => {
            "an encrypted cluster cannot be read; a damaged one can be verified, and its single files read"
        }
        _ => return,
    };
    say("hint", hint);
}
