//! What to type next. The libraries know no flags, so their warnings and errors get them here.

use pagefile::{ControlError, ProblemKind};
use pgscan::{Error, Warning, WarningKind};

/// The warning's message, followed by the flag that deals with it.
pub fn with_warning(Warning { kind, message, .. }: &Warning) -> String {
    let hint = match kind {
        WarningKind::VersionAssumed => {
            "give --pg-version if it is older than 18, since 18 changed how free space is counted"
        }
        WarningKind::VersionOverruled => "leave out --pg-version",
        WarningKind::ChecksumsUnknown => "if they do, give --checksums on",
        WarningKind::TablespaceNotCopied(place) => {
            &format!("if so, give --tablespace-mapping {}=COPY", place.display())
        }
        WarningKind::NotShutDown => {
            "exact figures need a whole copy with its WAL; if that is kept elsewhere, give --wal-dir"
        }
        WarningKind::UnusedMapping => "check --tablespace-mapping",
        WarningKind::UnusedExclusion => "check --exclude",
        WarningKind::KeyBackslashes => "if they stand for themselves, give --keys-format csv",
        WarningKind::KeyQuotes => "if they stand for themselves, give --keys-format text",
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
            "name the data directory and the table to get its indexes, or the file that \
             pg_relation_filepath('my_index') gives"
        }
        Error::File(error) if matches!(error.cause, pagefile::OpenCause::NotARelation(_)) => {
            "name a data directory, or the file that pg_relation_filepath('my_index') gives"
        }
        Error::Directory(error) => match error.cause {
            datadir::OpenCause::Control(ControlError::Io(_)) => return None,
            datadir::OpenCause::Control(_) | datadir::OpenCause::NameSize(_) => {
                "its relations can still be read one at a time: name a file such as base/5/16418"
            }
            datadir::OpenCause::NoWal(_) => {
                "give --wal-dir with the folder of its WAL, or --wal off to read the files as they are"
            }
            datadir::OpenCause::DamagedArchive(_) => {
                "tar unpacks the files that are whole, and they can then be read one at a time"
            }
            datadir::OpenCause::NoS3 => {
                "install pgscan again, and add --features s3 to the cargo install command"
            }
            datadir::OpenCause::Incremental | datadir::OpenCause::Chain(_) => {
                "name the newest backup, and give --prior PATH for each earlier one that it needs, \
                 back to the full backup"
            }
            _ => return None,
        },
        Error::PriorWithFile(_) => "to read only this file, leave out --prior",
        Error::NoDatabases(_) => {
            "an encrypted cluster cannot be read; a damaged one can be verified, and its single files read"
        }
        Error::BadKey { has_unclosed_quote: true, .. } => {
            "if quotes stand for themselves, give --keys-format text"
        }
        _ => return None,
    })
}
