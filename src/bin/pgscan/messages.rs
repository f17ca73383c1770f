//! Everything that is printed to stderr: warnings, errors, hints and the progress bar.
//!
//! The libraries' messages never name a command-line option, so the hints add them here.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use pagefile::{ControlError, ProblemKind, ScanOptions};
use pgscan::{Error, Report, Status, Warning, WarningKind, printable};

use crate::output::table;

/// The maximum number of warnings that are printed. The JSON output has all of them.
const MAX_WARNINGS: usize = 50;

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// In quiet mode, the table, the progress bar and the warnings that cast no doubt on the result
/// are left out.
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

/// Prints a report's warnings and problems, and adds the hints to the warnings in the report.
/// `others` are the warnings of a second job, which are added unless the report has them.
pub fn announce<T>(report: &mut Report<T>, others: &[Warning]) {
    let known: HashSet<_> = report.warnings.iter().map(|it| it.message.clone()).collect();
    report.warnings.extend(others.iter().filter(|it| !known.contains(&it.message)).cloned());
    warnings(&report.warnings);
    problems(report);
    report.warnings.iter_mut().for_each(|it| it.message = with_hint(it));
}

pub fn warnings(all: &[Warning]) {
    let mut shown: Vec<_> = all.iter().filter(|it| !is_quiet() || casts_doubt(it)).collect();
    // The reasons for exit status 4 come first, so that no number of other warnings hides them.
    shown.sort_by_key(|it| !it.lacks_evidence);
    for warning in shown.iter().take(MAX_WARNINGS) {
        say(if warning.lacks_evidence { "not verified" } else { "warning" }, with_hint(warning));
    }
    if let Some(more @ 1..) = shown.len().checked_sub(MAX_WARNINGS) {
        alert(format_args!("{more} more warnings are not shown; --format json has them all"));
    }
}

/// Only the kinds that are known to be harmless are hidden, and those that `--wal off` accepts.
fn casts_doubt(warning: &Warning) -> bool {
    use WarningKind::*;
    warning.lacks_evidence
        || !matches!(
            warning.kind,
            DirectoryFound
                | VersionInferred
                | VersionOverruled
                | StaleManifest
                | UnfinishedBackup
                | BackupNotChecked
                | UnusedExclusion
                | IoFallback
                | InvalidPartitionedIndex
                | ServerRunning
                | NotShutDown
                | NoCheckpoint
                | UnknownRows
        )
}

/// Prints the I/O counters to stderr, for when stdout holds output that a program will read.
pub fn io_stats<T>(report: &Report<T>) {
    _ = table::io_stats(report, &mut io::stderr());
}

fn problems<T>(report: &Report<T>) {
    let mut hints = BTreeSet::new();
    for row in &report.rows {
        let Status::Damaged(problems) = &row.status else { continue };
        let about = row.subject.entry().map(|entry| format!("{entry}: ")).unwrap_or_default();
        problems.listed().iter().for_each(|problem| say("error", format_args!("{about}{problem}")));
        hints.extend(problems.listed().iter().filter_map(|it| hint_for_problem(it.kind)));
        if let unlisted @ 1.. = problems.count() - problems.listed().len() as u64 {
            say("error", format_args!("{}: {unlisted} more problems", row.subject));
        }
    }
    hints.into_iter().for_each(|hint| say("hint", hint));
}

pub fn failure(error: &(dyn std::error::Error + 'static)) {
    say("error", error);
    if let Some(hint) = error.downcast_ref().and_then(hint_for_error) {
        say("hint", hint);
    }
}

/// Returns the warning's message, followed by a hint if there is one.
fn with_hint(Warning { kind, message, lacks_evidence, .. }: &Warning) -> String {
    let hint = match kind {
        WarningKind::VersionAssumed => {
            "give --pg-version, because PostgreSQL 18 changed how free space is counted"
        }
        WarningKind::VersionOverruled => "leave out --pg-version",
        WarningKind::OtherCollationLibrary => {
            "verify it on a machine with the server's C library, give --icu-library with the \
             server's ICU, or leave it out with --exclude"
        }
        WarningKind::ChecksumsUnknown => "give --checksums on or --checksums off",
        WarningKind::TablespaceNotCopied(place) => {
            &format!("to read your copy of it, give --tablespace-mapping {}=COPY", place.display())
        }
        WarningKind::NotShutDown if *lacks_evidence => {
            "an exact result needs the data directory of a server that is not running, and its WAL: \
             give --wal-dir if that is stored elsewhere, or --wal off to accept the files as they are"
        }
        WarningKind::NoCheckpoint if *lacks_evidence => {
            "give --wal-dir if the WAL is stored elsewhere, or --wal off to check only the other files"
        }
        WarningKind::ServerRunning if *lacks_evidence => {
            "read a copy, or give --wal off to accept that"
        }
        WarningKind::WalTooShort => {
            "give --wal-dir with the later WAL, or --wal off to read the files as they are"
        }
        WarningKind::UnfinishedBackup if *lacks_evidence => {
            "give --backup with a label to check an older backup on purpose"
        }
        WarningKind::Doubt(ProblemKind::TornPage) => {
            "the page is left out until the WAL is replayed"
        }
        WarningKind::ArchiveNotRead => {
            "give --wal-dir if the archive is stored elsewhere, or --no-archive to check only the backup"
        }
        WarningKind::UnusedMapping => "check --tablespace-mapping",
        WarningKind::UnusedExclusion => "check --exclude",
        WarningKind::KeyBackslashes => "if they are part of the keys, give --keys-format csv",
        WarningKind::KeyQuotes => "if they are part of the keys, give --keys-format text",
        _ => return message.clone(),
    };
    format!("{message}; {hint}")
}

fn hint_for_problem(kind: ProblemKind) -> Option<&'static str> {
    Some(match kind {
        ProblemKind::Tablespace => {
            "if a tablespace was copied elsewhere, give --tablespace-mapping OLD=NEW"
        }
        ProblemKind::VisibilityMap => {
            "on the server, pg_truncate_visibility_map() of the extension pg_visibility removes a \
             wrong map, and VACUUM (DISABLE_PAGE_SKIPPING) then builds a new one"
        }
        ProblemKind::NewerPage => {
            "newer pages come from another copy or from the original cluster; if a link in \
             pg_tblspc still leads there, give --tablespace-mapping OLD=NEW"
        }
        _ => return None,
    })
}

fn hint_for_error(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::Index(btree_stats::Error::NotAnIndex { .. }) => {
            "to read the indexes of a table, name the data directory and the table; to read one \
             index, name the file that pg_relation_filepath('my_index') returns"
        }
        Error::File(error) if matches!(error.cause, pagefile::OpenCause::NotARelation(_)) => {
            "name a data directory, or the file that pg_relation_filepath('my_index') returns"
        }
        Error::Directory(error) => match error.cause {
            datadir::OpenCause::Control(ControlError::Io(_)) => return None,
            datadir::OpenCause::Control(_) | datadir::OpenCause::NameSize(_) => {
                "its relations can still be read one at a time: name a file such as base/5/16418"
            }
            datadir::OpenCause::CannotReplay(_) => {
                "give --wal-dir with the directory of the WAL, or --wal off to read the files as \
                 they are"
            }
            datadir::OpenCause::DamagedArchive(_) => {
                "tar can unpack the files that are intact, and pgscan can then read them one at a \
                 time"
            }
            datadir::OpenCause::BackupsElsewhere(_) => {
                "give --base-dir with the basebackups_directory that barman show-server prints"
            }
            datadir::OpenCause::CloudOff("s3") => {
                "install pgscan again, and add --features s3 to the cargo install command"
            }
            datadir::OpenCause::CloudOff(_) => {
                "install pgscan again, and add it to the cargo install command with --features"
            }
            datadir::OpenCause::Incremental { .. } | datadir::OpenCause::BrokenChain(_) => {
                "name the newest backup, and give --prior PATH for each earlier one that it needs, \
                 back to the full backup"
            }
            _ => return None,
        },
        Error::PriorWithFile(_) => "to read only this file, leave out --prior",
        Error::NoDatabases(_) => {
            "an encrypted cluster cannot be read; if this one is damaged, run pgscan verify on it, \
             or name the file of one relation"
        }
        Error::BadKey { has_unclosed_quote: true, .. } => {
            "if the quotes are part of the keys, give --keys-format text"
        }
        _ => return None,
    })
}

/// The bar appears only after this time, so that it does not flicker in short runs.
const PROGRESS_DELAY: Duration = Duration::from_millis(300);
const PROGRESS_TEMPLATE: &str =
    "{wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";

/// A progress bar that is shown on a terminal until it is dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn attach(options: ScanOptions) -> (Self, ScanOptions) {
        let bar = ProgressBar::hidden();
        if !io::stderr().is_terminal() || is_quiet() {
            return (Self(bar), options);
        }
        bar.set_style(
            ProgressStyle::with_template(PROGRESS_TEMPLATE).expect("the template is valid"),
        );
        let (shown, began) = (bar.clone(), Instant::now());
        let options = options.progress(move |done, total| {
            // A new scan, or a new pass over an archive, has started.
            if done == 0 || shown.length().is_some_and(|length| length != total) {
                shown.reset();
            }
            shown.set_length(total);
            if shown.is_hidden() && began.elapsed() > PROGRESS_DELAY {
                shown.set_draw_target(ProgressDrawTarget::stderr());
            }
            // Threads can report their progress out of order.
            shown.set_position(done.max(shown.position()));
        });
        (Self(bar), options)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
