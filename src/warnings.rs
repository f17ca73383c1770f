//! Turns what the other crates have noticed into warnings.

use datadir::{DataDir, Recovery};
use heapscan::Transactions;
use pagefile::{Cluster, ClusterState, MajorVersion, Note, Problem, Problems, Relation};

use crate::{Warning, WarningKind as Kind};

/// More doubts about one relation would hide those about the others.
const MAX_DOUBTS: usize = 10;

pub(crate) fn of_file(file: &Relation) -> Vec<Warning> {
    let version = file.version();
    let explain = |note: &Note| {
        Some(match note {
            Note::UnusableControlFile { path, cause, .. } => Warning::new(
                Kind::UnusableControlFile,
                format!("{} is not used: {cause}", path.display()),
            ),
            Note::VersionFrom(path) => Warning::new(
                Kind::VersionInferred,
                format!("assuming PostgreSQL {version}, from {}", path.display()),
            ),
            Note::VersionAssumed => Warning::new(
                Kind::VersionAssumed,
                format!("nothing says which version wrote the file: assuming PostgreSQL {version}"),
            ),
            Note::VersionOverruled(asked) => overruled(*asked, version),
            Note::ChecksumsUnknown => Warning::new(
                Kind::ChecksumsUnknown,
                "checksums are not verified, as no control file says that pages have them",
            ),
            _ => return None,
        })
    };
    let why = "no WAL is replayed for a single file";
    let state = file.cluster().and_then(|cluster| of_state(cluster, why));
    file.notes().iter().filter_map(explain).chain(state).collect()
}

pub(crate) fn of_data_dir(dir: &DataDir, asked: Option<MajorVersion>) -> Vec<Warning> {
    use datadir::Note;
    let explain = |note: &Note| {
        Some(match note {
            Note::FoundAt(root) => {
                let part = if dir.named_database().is_some() { "one database of " } else { "" };
                let message = format!("reading {part}the data directory {}", root.display());
                Warning::new(Kind::DirectoryFound, message)
            }
            Note::ServerRunning(pid) => Warning::new(
                Kind::ServerRunning,
                format!(
                    "a server (process {pid}) is running on this directory, so files change while \
                     they are read, and the reading loads its disk"
                ),
            ),
            Note::TablespaceNotCopied(place) => Warning::new(
                Kind::TablespaceNotCopied(place.clone()),
                format!(
                    "a tablespace is read from {}, which seems to hold the original cluster's \
                     files and not the copy's",
                    place.display()
                ),
            ),
            Note::UnusedMapping(old) => Warning::new(
                Kind::UnusedMapping,
                format!("a mapping is not used: no tablespace is in {}", old.display()),
            ),
            Note::StaleManifest(path) => Warning::new(
                Kind::StaleManifest,
                format!(
                    "{} is ignored, because a server has run on the copy since it was written",
                    path.display()
                ),
            ),
            Note::DamagedManifest(problem) => Warning::new(
                Kind::DamagedManifest,
                format!("{problem}; without the manifest, missing files may go unnoticed"),
            ),
            Note::BackupChosen(backup) => Warning::new(
                Kind::BackupChosen(backup.label.clone()),
                format!("reading the {} backup {}", backup.tool, backup.label),
            ),
            Note::UnfinishedBackup(label) => Warning::new(
                Kind::UnfinishedBackup,
                format!("the backup {label} is newer, but it is not finished"),
            ),
            _ => return None,
        })
    };
    let version = dir.cluster().control.version;
    let asked = asked.filter(|&asked| asked != version).map(|asked| overruled(asked, version));
    dir.notes().iter().filter_map(explain).chain(asked).chain(of_recovery(dir)).collect()
}

fn of_recovery(dir: &DataDir) -> Option<Warning> {
    match dir.recovery() {
        Recovery::NotNeeded => None,
        Recovery::NotReplayed(why) => of_state(dir.cluster(), why),
        // The problem is a row too, but a job that fails for want of catalogs has no rows.
        Recovery::Broken(problem) => of_state(dir.cluster(), &problem.to_string())
            .map(|warning| Warning { kind: Kind::Damage(problem.kind), ..warning }),
        Recovery::Replayed { early_end, .. } => early_end.as_ref().map(|fault| {
            let message = format!(
                "{fault}; replay stopped there, as a server's would, but more WAL follows, so \
                 transactions are probably lost"
            );
            Warning::new(Kind::Doubt(fault.kind), message)
        }),
    }
}

fn overruled(asked: MajorVersion, version: MajorVersion) -> Warning {
    let message = format!("version {asked} is ignored: the control file says PostgreSQL {version}");
    Warning::new(Kind::VersionOverruled, message)
}

/// `why` says why its WAL was not replayed.
fn of_state(cluster: &Cluster, why: &str) -> Option<Warning> {
    let state = cluster.control.state;
    let what = match state {
        _ if cluster.is_backup => "is a base backup".to_owned(),
        ClusterState::ShutDown => return None,
        state => format!("is \"{state}\""),
    };
    let message = format!(
        "the cluster {what} and was not recovered ({why}), so its figures may lack recent changes"
    );
    Some(Warning::new(Kind::NotShutDown, message))
}

/// For a job that has checked the visibility of tuples.
pub(crate) fn of_transactions(transactions: &Transactions) -> Vec<Warning> {
    let assumed = transactions.has_assumed().then(|| {
        "there is no pg_xact to read, so where hint bits do not tell, transactions are taken to have \
         committed; for exact figures, name the data directory"
            .to_owned()
    });
    let unread = transactions.problems().iter().map(|problem| {
        format!("{problem}; rows that prepared transactions inserted may count as dead")
    });
    unread.chain(assumed).map(|message| Warning::new(Kind::TransactionsAssumed, message)).collect()
}

/// `count` rows were written by transactions whose outcome the copy does not know.
pub(crate) fn of_unknown_rows(count: u64) -> Option<Warning> {
    let message = format!(
        "{count} rows belong to transactions that had not ended when their status was copied; without \
         the WAL it is unknown whether they are live, and they are counted as if those had rolled back"
    );
    (count > 0).then(|| Warning::new(Kind::UnknownRows, message))
}

/// `prefix` is empty, or the name of a relation and a colon.
pub(crate) fn of_doubts(prefix: &str, doubts: &Problems) -> Vec<Warning> {
    let warning =
        |doubt: &Problem| Warning::new(Kind::Doubt(doubt.kind), format!("{prefix}{doubt}"));
    let mut warnings: Vec<_> = doubts.listed().iter().take(MAX_DOUBTS).map(warning).collect();
    if let (more @ 1.., Some(last)) = (doubts.count() - warnings.len() as u64, warnings.last_mut())
    {
        last.message.push_str(&format!(" (and {more} more)"));
    }
    warnings
}

/// `prefix` says how the damage affects the job. The warning has the kind of the first problem.
pub(crate) fn of_damage(prefix: &str, problems: &Problems) -> Option<Warning> {
    let kind = Kind::Damage(problems.listed().first()?.kind);
    Some(Warning::new(kind, format!("{prefix}{problems}")))
}
