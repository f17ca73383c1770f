//! Hints that tell the user what to do about a warning or an error. The libraries' messages never
//! name a command-line option, so the options are added here.

use pagefile::{ControlError, ProblemKind};
use pgscan::{Error, Warning, WarningKind};

/// Returns the warning's message, followed by a hint if there is one.
pub fn with_warning(Warning { kind, message, .. }: &Warning) -> String {
    let hint = match kind {
        WarningKind::VersionAssumed => {
            "give --pg-version if it is older than 18, because 18 changed how free space is counted"
        }
        WarningKind::VersionOverruled => "leave out --pg-version",
        WarningKind::ChecksumsUnknown => "if the cluster has checksums, give --checksums on",
        WarningKind::TablespaceNotCopied(place) => {
            &format!("to read your copy of it, give --tablespace-mapping {}=COPY", place.display())
        }
        WarningKind::NotShutDown => {
            "exact figures need the whole data directory and its WAL; if the WAL is stored \
             elsewhere, give --wal-dir"
        }
        WarningKind::UnusedMapping => "check --tablespace-mapping",
        WarningKind::UnusedExclusion => "check --exclude",
        WarningKind::KeyBackslashes => "if they are part of the keys, give --keys-format csv",
        WarningKind::KeyQuotes => "if they are part of the keys, give --keys-format text",
        _ => return message.clone(),
    };
    format!("{message}; {hint}")
}

pub fn for_problem(kind: ProblemKind) -> Option<&'static str> {
    (kind == ProblemKind::Tablespace)
        .then_some("if a tablespace was copied elsewhere, give --tablespace-mapping OLD=NEW")
}

pub fn for_error(error: &Error) -> Option<&'static str> {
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
            datadir::OpenCause::NoS3 => {
                "install pgscan again, and add --features s3 to the cargo install command"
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
